import jax
import numpy as np
import pytest

from rpe_jax import UsageError, grid_positions
from rpe_jax.nn import add_depth, add_encoding
from rpe_jax.nn.conversion import set_weights, weights_of
from tests.functional.oracles import normal
from tests.nn.oracle import call, random_model

pytestmark = pytest.mark.usefixtures("quick_compile")
IMAGES, DEPTH = normal(0, (2, 4, 6, 3), (2, 4, 6, 1))
DEEP = np.concatenate([IMAGES, DEPTH], axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["circulant", "liere+t5"])
def test_an_added_encoding_does_nothing_while_closed_and_all_when_open(spec):
    model = random_model(encoding="learned", depth=1)
    added = add_encoding(model, spec)
    np.testing.assert_allclose(call(added, IMAGES), call(model, IMAGES), atol=1e-5)
    added.blocks[0].token_mixer.positional.gate[...] = np.float32(1)
    plain = random_model(encoding=f"learned+{spec}", depth=1)
    set_weights(plain, {path: value for path, value in weights_of(added).items() if path[-1] != "gate"})
    np.testing.assert_allclose(call(added, IMAGES), call(plain, IMAGES), atol=1e-5)
    assert np.abs(call(added, IMAGES) - call(model, IMAGES)).max() > 1e-3
    with pytest.raises(UsageError, match="in its attention already"):
        add_encoding(added, "alibi")


@pytest.mark.slow
def test_depth_is_added_without_a_change_and_can_learn():
    model = random_model(encoding="learned+cayley", depth=1)
    deep = add_depth(model)
    np.testing.assert_allclose(call(deep, DEEP), call(model, IMAGES), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda model: model(DEEP).sum()))(deep)
    assert np.abs(gradient.blocks[0].token_mixer.positional.params[1]["frequencies"][..., 2]).min() > 0
    with pytest.raises(UsageError, match="depth as the last channel"):
        deep(IMAGES)
    with pytest.raises(UsageError, match="third coordinate would change"):
        add_depth(random_model(encoding="rope", depth=1))


def test_depth_is_added_to_any_closed_encoding():
    model = random_model(encoding="learned", depth=1)
    np.testing.assert_allclose(call(add_depth(add_encoding(model, "circulant")), DEEP), call(model, IMAGES), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "spec", "message"),
    [
        ({"token_mixer": "gla"}, "cayley", "gla blocks"),
        ({"token_mixer": "fourier"}, "circulant", "fourier blocks"),
        ({"positions": "raster"}, "alibi(causal=true)", "causal mask"),
        ({}, "learned(table=axial)", "acts on the input"),
    ],
)
def test_what_would_change_the_outputs_is_not_added(options, spec, message):
    with pytest.raises(UsageError, match=message):
        add_encoding(random_model(encoding="learned", depth=1, **options), spec)


@pytest.mark.slow
def test_a_patchs_mean_depth_is_its_third_coordinate():
    deep = random_model(in_channels=4, depth_channel=True, depth=1)
    tokens = random_model(stem="tokens", in_channels=12, coords=3, depth=1)
    weights = weights_of(deep)
    z = weights.pop(("depth_scale",)) * DEPTH.reshape(2, 2, 2, 3, 2).mean(axis=(2, 4)).reshape(2, 6, 1)
    set_weights(tokens, weights)
    patches = IMAGES.reshape(2, 2, 2, 3, 6).swapaxes(2, 3).reshape(2, 6, 12)
    positions = np.concatenate([np.tile(grid_positions(2, 3), (2, 1, 1)), z], axis=-1)
    np.testing.assert_allclose(call(deep, DEEP), call(tokens, patches, positions), atol=1e-5)
