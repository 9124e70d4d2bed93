"""`radius`, against the dense mask, however the points lie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import rpe_jax
from rpe_jax.functional.attention import neighbours
from tests.attention.oracle import assert_same, expected_results, ours, problem, results
from tests.encodings.hooks import assert_close, normal

NONE = rpe_jax.encoding("none")
TOKENS = 101


def clouds(coords):
    """An example for each way in which points can lie."""
    rng = np.random.default_rng(coords)
    uniform = rng.uniform(-3, 3, (TOKENS, coords))
    clustered = rng.choice(uniform[:3], TOKENS) + rng.normal(size=uniform.shape) * rng.choice([0.01, 1], (TOKENS, 1))
    duplicates = rng.choice(uniform[:7], TOKENS)
    lattice = rng.integers(4, size=uniform.shape)
    outliers = uniform * rng.choice([1, 1e5], (TOKENS, 1), p=[0.9, 0.1])
    return np.float32([uniform, clustered, duplicates, lattice, outliers, np.ones_like(uniform)])


@jax.jit
def seen_keys(points, radius, mask=None, key_points=None):
    """Read the pairs that attention weighs from equal weights on one-hot values."""
    keys = (points if key_points is None else key_points).shape[-2]
    q, k = (jnp.zeros((len(points), tokens, 1, 1)) for tokens in (points.shape[1], keys))
    v = jnp.broadcast_to(jnp.eye(keys)[None, :, None], (len(points), keys, 1, keys))
    options = {"key_positions": key_points, "mask": mask, "radius": radius, "implementation": "tiled"}
    return NONE.attend({}, q, k, v, points, **options)[:, :, 0]


def assert_sees(found, near):
    assert_close(found, near / np.maximum(near.sum(axis=-1, keepdims=True), 1))


@pytest.mark.slow
@pytest.mark.parametrize("coords", [1, 3, 5])
def test_every_neighbour_is_seen_once(coords):
    points = clouds(coords)
    distances = np.stack([cdist(each, each) for each in points])
    for radius in 0.0, 1.0, 2**0.5, 1e7, np.inf:
        assert_sees(seen_keys(points, radius), distances <= radius)


@pytest.mark.slow
@pytest.mark.parametrize("filler", [0, 1e9, np.nan])
def test_padding_is_no_neighbour_wherever_it_lies(filler):
    points = clouds(2)
    real = np.random.default_rng(0).random(points.shape[:2]) < np.linspace(0, 0.9, len(points))[:, None]
    points = np.where(real[..., None], points, np.float32(filler))
    assert_sees(seen_keys(points, 1.0, real), np.stack([cdist(each, each) <= 1 for each in points]) & real[:, None])


@pytest.mark.slow
def test_queries_may_have_their_own_points_and_keys_shared_ones():
    queries, keys = clouds(2)[:, :29], clouds(2)[1]
    assert_sees(seen_keys(queries, 1.0, None, keys), np.stack([cdist(each, keys) <= 1 for each in queries]))


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "prefix"), [(None, 0), (53, 3)])
def test_values_and_gradients_equal_the_oracle(keys, prefix):
    arrays = problem(43, keys, coords=3)
    options = {"radius": 1.1, "prefix": prefix}
    found = results(functools.partial(ours, implementation="tiled", **options), arrays)
    assert_same(found, expected_results(arrays, **options))


@pytest.mark.slow
def test_an_accelerators_steps_and_vmap_give_the_same(monkeypatch):
    arrays = problem(43)
    expected = expected_results(arrays, radius=0.8)
    monkeypatch.setattr(neighbours, "CPU_STEP", neighbours._ACCELERATOR_STEP)

    def mapped(params, **examples):
        return jax.vmap(lambda each: ours(params, **each, radius=0.8, implementation="tiled"))(examples)

    assert_same(results(mapped, arrays), expected)


def test_positions_that_float32_has_spoiled_give_nan():
    x = normal(9, 1, 4)
    assert np.isnan(jax.jit(lambda times: NONE.attend({}, x, x, x, times, radius=5))(1.7e9 + np.arange(9.0))).all()


@pytest.mark.slow
def test_it_exports_for_any_batch_size():
    def attend(x, points):
        return NONE.attend({}, x, x, x, points, radius=1.0, implementation="tiled")

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, 37, *rest), np.float32) for rest in ((1, 4), (2,))]
    exported = jax.export.export(jax.jit(attend), platforms=("cpu", "cuda"))(*shapes)
    arguments = normal(3, 37, 1, 4), normal(3, 37, 2)
    assert_close(exported.call(*arguments), jax.jit(attend)(*arguments))


@pytest.mark.slow
def test_memory_is_linear_with_every_option(monkeypatch):
    monkeypatch.undo()

    def memory(tokens, **options):
        arrays = problem(tokens, batch=1) | {"sinks": normal(4)}
        options |= {"softcap": 5.0, "dropout_rate": 0.1, "dropout_key": jax.random.key(0)}
        gradient = jax.grad(lambda arrays: ours(**arrays, mask_fn=lambda i, j: i % 3 != j % 2, **options)[0].sum())
        return jax.jit(gradient).lower(arrays).compile().memory_analysis().temp_size_in_bytes

    assert memory(32768) < 32768**2 / 8
    assert memory(32768, radius=0.1) < 32768**2 / 8
