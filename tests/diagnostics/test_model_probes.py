"""The probes on the transformer: the laws, and agreement with the model called directly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh
from scipy.spatial.distance import cdist
from scipy.special import softmax

import rpe_jax
from rpe_jax import diagnostics as probes
from rpe_jax.data import Split
from rpe_jax.diagnostics.attention import mean_distances, offset_profile
from rpe_jax.diagnostics.changes import Change
from rpe_jax.diagnostics.probed import probed_model
from rpe_jax.nn import VisionTransformer

pytestmark = pytest.mark.usefixtures("quick_compile")
RNG = np.random.RandomState(0)
IMAGES = Split(RNG.standard_normal((40, 4, 6, 1)).astype(np.float32), np.arange(40) % 3)
TOKENS = Split(
    RNG.standard_normal((9, 5, 1)).astype(np.float32),
    np.arange(9) % 3,
    RNG.uniform(0, 9, (9, 5, 3)).astype(np.float32),
    np.arange(5) < RNG.randint(2, 6, (9, 1)),
)


@functools.cache
def build(encoding, **options):
    """Every parameter is random, except that ALiBi's models have no queries, and so only the bias for logits."""
    sizes = {"img_size": (4, 6), "patch_size": 2, "in_channels": 1, "num_classes": 3, "embed_dim": 8, "num_heads": 2}
    options = sizes | {"depth": 1, "encoding": encoding} | options
    graphdef, shapes = nnx.split(nnx.eval_shape(lambda: VisionTransformer(**options, rngs=nnx.Rngs(0))))
    rng = np.random.RandomState(1)

    def fill(path, shape):
        silent = encoding.startswith("alibi") and "query" in jax.tree_util.keystr(path)
        return jax.device_put(np.float32(rng.standard_normal(shape.shape) * (0 if silent else 0.5)))

    return nnx.merge(graphdef, jax.tree.map_with_path(fill, shapes))


def logits(model, change, split=IMAGES, mesh=None):
    probed = probed_model(model, split, 0, 1, mesh=mesh)
    change = probed.admit(change)
    changed = probed.inputs.changed(split, change, np.random.RandomState(0))
    return np.asarray(probed.outputs(changed, change))[: len(split)]


@pytest.mark.parametrize(
    ("encoding", "shuffle_matters", "place_matters"),
    [("none", False, False), ("cayley+t5", True, False), ("rotational", True, True)],
)
def test_what_shuffles_and_translations_change(encoding, shuffle_matters, place_matters):
    changes = Change(), Change(shuffle=0), Change(offset=(2, 1)), Change(radius=5**0.5), Change(radius=2)
    before, *after = (logits(build(encoding), change) for change in changes)
    moved = [np.abs(each - before).max() > 1e-4 for each in after]
    assert moved[:3] == [shuffle_matters, place_matters, False]
    if not place_matters:
        assert probes.translated_accuracy(build(encoding), IMAGES) == (before.argmax(axis=1) == IMAGES.labels).mean()


@pytest.mark.slow
def test_a_limit_is_the_training_option_on_any_number_of_devices():
    limited = build("rope", stem="tokens", coords=3, num_heads=1, attention_radius=6, attention_neighbours=3)
    expected = jax.jit(lambda: limited(TOKENS.inputs, TOKENS.positions, mask=TOKENS.mask))()
    full, mesh = build("rope", stem="tokens", coords=3, num_heads=1, pool="mean"), Mesh(jax.devices()[:2], ("data",))
    np.testing.assert_allclose(logits(full, Change(radius=6, neighbours=3), TOKENS, mesh), expected, atol=1e-4)
    assert np.abs(logits(full, Change(), TOKENS, mesh) - expected).max() > 0.01


def test_rescaled_coordinates_cover_the_trained_range():
    model, wide = build("rope", pool="mean"), jax.image.resize(IMAGES.inputs, (40, 4, 12, 1), "linear")
    fitted = np.array([(x, y) for y in (0, 1) for x in (-0.25, 0.25, 0.75, 1.25, 1.75, 2.25)])
    call = jax.jit(lambda positions: model(wide, positions))
    for rescaled, positions in (True, fitted), (False, np.asarray(rpe_jax.grid_positions(2, 6))):
        got = logits(model, Change(resolution=(4, 12), rescaled=rescaled))
        np.testing.assert_allclose(got, call(positions), atol=1e-4)


def test_tables_are_interpolated_or_the_probe_says_why_not():
    larger = Change(resolution=(8, 6), rescaled=True)
    first, later, _ = build("learned+rope").rescaled().place((1, 8, 6, 1), None, None)
    assert (first.grid, first.values[-1].tolist(), later.values[-1].tolist()) == ((4, 3), [2, 3], [2, 1.25])
    assert probed_model(build("learned"), IMAGES, 0, 1).admit(larger) == Change(resolution=(8, 6))
    for encoding, change, reason in [
        ("learned", Change(offset=(1, 0)), "leaves its table"),
        ("cayley+t5", Change(offset=(0.5, 0)), "must be whole"),
        ("cayley+t5", larger, "no table to interpolate"),
        ("relative-bias+rope", larger, "the same ones as rope"),
    ]:
        with pytest.raises(probes.NotApplicable, match=reason):
            probed_model(build(encoding), IMAGES, 0, 1).admit(change)


def alibi_distance(places, slope):
    distances = cdist(places, places)
    return (softmax(-slope * distances, axis=1) * distances).sum(axis=1).mean()


def test_attention_distance_and_offsets_on_a_grid():
    model, grid, slopes = build("alibi(scale=16)", depth=2), np.asarray(rpe_jax.grid_positions(2, 3)), (1, 1 / 16)
    from_centre = cdist(grid, [grid.mean(axis=0)]).mean()  # ALiBi gives the class token no bias
    expected = [[alibi_distance(grid, slope) for slope in slopes], [from_centre] * 2]
    np.testing.assert_allclose(probes.attention_distance(model, IMAGES), expected, atol=1e-5)
    uniform = mean_distances(probed_model(model, IMAGES, 0, 1), IMAGES)[1]
    np.testing.assert_allclose(uniform, [cdist(grid, grid).mean(), from_centre], atol=1e-5)
    profile, centres = offset_profile(probed_model(model, IMAGES, 0, 1), IMAGES)
    centred = cdist(grid, grid).mean(axis=1, keepdims=True) - cdist(grid, grid)
    assert centres.tolist() == [-2, -1, 0, 1, 2]
    assert np.isnan(profile[0, 0, [0, 4]]).all()  # two rows of patches are never two apart
    assert profile[0, 0, 3, 4] == pytest.approx(centred[0, 5], abs=1e-5)


@pytest.mark.slow
def test_all_probes_on_padded_tokens(tmp_path):
    model = build("alibi(scale=16)", stem="tokens", coords=3, pool="mean")
    result = probes.probe_model(model, TOKENS, pictures=tmp_path)
    real = [places[mask] for places, mask in zip(TOKENS.positions, TOKENS.mask, strict=True)]
    expected = [np.mean([alibi_distance(places, slope) for places in real]) for slope in (1, 1 / 16, 0)]
    found = [*result["attention_distance"][0], *result["uniform_attention_distance"]]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert result["translated_accuracy"] == result["accuracy"]
    assert set(result["skipped"]) == {"shifted pixels", "other resolutions", "basis distance", "frequencies"}
    assert sorted(result["pictures"]) == sorted(path.name for path in tmp_path.iterdir())


def test_the_rotations_are_read_from_the_parameters():
    model = build("cayley+t5")
    params = model.blocks[0].token_mixer.positional.params[0]
    np.testing.assert_array_equal(probes.rotary_frequencies(model), [params["frequencies"]])
    traces = jnp.trace(rpe_jax.encoding("cayley").basis(params), axis1=1, axis2=2)  # |P - I|^2 = 2 d - 2 tr P
    np.testing.assert_allclose(probes.basis_distance(model) ** 2, [2 - traces / 2], atol=1e-5)
