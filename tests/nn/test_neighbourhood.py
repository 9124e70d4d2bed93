"""Constrained attention, against distances in float64 and against what a change of one token can reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.spatial.distance import cdist
from scipy.special import softmax

from rpe_jax import Positions, UsageError, encoding, grid_positions
from rpe_jax.functional.attention import backends, front, neighbours, tiling
from rpe_jax.functional.attention.arguments import Options
from rpe_jax.nn import ModelConfig, VisionTransformer
from rpe_jax.nn import neighbourhood as module
from rpe_jax.nn.neighbourhood import Neighbourhood

pytestmark = pytest.mark.usefixtures("quick_compile")
SMALL = {"img_size": (6, 8), "patch_size": 2, "in_channels": 1, "num_classes": 3, "embed_dim": 8, "depth": 1}
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 8, 1)).astype(np.float32)


def oracle(places, radius=None, neighbours=None, real=slice(None)):
    distances = cdist(places, places)
    limits = np.full(len(places), np.inf if radius is None else radius)
    if neighbours is not None:
        limits = np.minimum(limits, np.sort(distances[:, real])[:, :neighbours].max(axis=1))
    return distances <= limits[:, None] + 1e-9


@jax.jit(static_argnums=(1, 2))
def allowed(places, radius, neighbours, mask=None):
    return Neighbourhood.everything(places).within(radius, neighbours, mask).allows(jnp.arange(places.shape[-2]))


@pytest.mark.parametrize(("radius", "neighbours"), [(0, None), (2**0.5, None), (None, 2), (None, 99), (1, 7)])
def test_ties_are_kept_at_any_scale_and_origin(radius, neighbours):
    grid = np.asarray(grid_positions(4, 5), np.float64)
    places = np.stack([0.1 * grid + origin for origin in (0, -0.3, 1234.567)])
    got = allowed(places.astype(np.float32), radius and 0.1 * radius, neighbours)
    assert (np.asarray(got) == oracle(grid, radius, neighbours)).all()


def test_padding_is_never_a_neighbour():
    places = np.random.default_rng(1).normal(size=(3, 7, 3)).astype(np.float32)
    mask = np.arange(7) < np.array([[7], [5], [2]])
    places[1, 5:], places[2, 2:] = places[1, 0], 1e12
    for got, own, real in zip(np.asarray(allowed(places, None, 3, mask)), places, mask, strict=True):
        assert (got == oracle(own, None, 3, real))[np.ix_(real, real)].all()


@pytest.mark.parametrize("at_once", [1024, 4])
def test_attention_keeps_to_the_neighbourhood_also_in_blocks(at_once, monkeypatch):
    monkeypatch.setenv("CXX", "")
    monkeypatch.setattr(backends, "MOST_PLAIN_PAIRS", at_once)
    monkeypatch.setattr(neighbours, "FEWEST_SORTED_TOKENS", at_once)
    monkeypatch.setattr(neighbours, "QUERY_LEAF", 4)
    monkeypatch.setattr(neighbours, "KEY_LEAF", 2)
    monkeypatch.setattr(tiling, "CPU_SIDE", 4)
    monkeypatch.setattr(module, "_ROWS_AT_ONCE", at_once)
    rng = np.random.default_rng(2)
    (q, k, v), places = rng.normal(size=(3, 2, 11, 3, 4)), rng.normal(size=(2, 11, 2))

    @jax.jit
    def run(q, k, v, at):
        options = Options(neighbourhood=Neighbourhood.everything(at).within(1.5, 4).radius())
        return front.attend(encoding("none"), front.Inputs({}, q, k, v, None, options)).output

    near = np.stack([oracle(own, 1.5, 4) for own in places])[:, None]
    weights = softmax(np.where(near, np.einsum("bqhd,bkhd->bhqk", q, k) / 2, -np.inf), axis=-1)
    np.testing.assert_allclose(run(q, k, v, places), np.einsum("bhqk,bkhd->bqhd", weights, v), atol=1e-5)


@pytest.mark.slow
def test_a_radius_that_covers_the_grid_is_full_attention():
    def logits(**options):
        return jax.jit(lambda: VisionTransformer(**SMALL, encoding="rope", **options, rngs=nnx.Rngs(0))(IMAGES))()

    full = logits(pool="mean")
    np.testing.assert_allclose(logits(attention_radius=13**0.5), full, atol=1e-6)
    assert np.abs(logits(attention_radius=3.5) - full).max() > 1e-4  # only opposite corners are cut off


def test_a_patch_reaches_its_neighbours_on_the_image_whatever_its_positions():
    @jax.jit
    def tokens(images):
        model = VisionTransformer(**SMALL, encoding="rope", positions="raster", attention_radius=1, rngs=nnx.Rngs(0))
        x, context = model._embed(images, Positions(7.5 * jnp.arange(12.0)), None, None)
        return model.blocks[0].apply(x, context, 12)

    changed = IMAGES.copy()
    changed[:, 2:4, 6:] += 1  # the patch at the end of the middle row
    moved = np.abs(tokens(changed) - tokens(IMAGES)).max(axis=(0, 2)) > 0
    assert np.flatnonzero(moved).tolist() == [3, 6, 7, 11]


def test_a_constraint_implies_mean_pooling():
    assert (ModelConfig().pool, ModelConfig(attention_neighbours=5).pool) == ("class", "mean")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_radius": 0, "pool": "class"}, "class token"),
        ({"attention_radius": -1}, "at least 0"),
        ({"attention_neighbours": 0}, "from 1"),
        ({"grid": (2, 2)}, "stem='tokens'"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig(**options)
