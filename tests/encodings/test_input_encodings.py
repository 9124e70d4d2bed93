"""The encodings that act on tokens, against formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from rpe_jax import Dims, Positions, encoding
from tests.encodings.hooks import KEY, assert_close, compiled, normal, random_params

DIMS = Dims(1, 14, coords=3)
TOKENS, POINTS = normal(2, 5, 14), 3 * normal(2, 5, 3)


def embed(spec, dims, tokens, positions):
    enc = encoding(spec)
    params = random_params(enc.init_embedding, dims)
    return np.asarray(compiled(enc.embed, params, tokens, positions)), params


def waves(speeds, half=False):
    channels = []
    for values in np.moveaxis(POINTS.astype(float), -1, 0):
        run = [[wave(speed * values) for wave in (np.sin, np.cos)] for speed in speeds]
        channels += [wave for group in (zip(*run, strict=True) if half else run) for wave in group]
    return np.stack([*channels, *np.zeros((2, 2, 5))], axis=-1)


def test_sinusoidal_test_vector():
    result, _ = embed("sinusoidal", Dims(1, 4), np.zeros((1, 4)), np.ones(1))
    assert_close(result[0], [0.841471, 0.540302, 0.010000, 0.999950])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("sinusoidal", TOKENS + waves([1, 0.01])),
        ("sinusoidal(layout=half,wavelengths=(2,50))", TOKENS + waves([np.pi, np.pi / 25], half=True)),
        ("multiplicative(amplitude=0.3)", TOKENS * (1 + 0.3 * waves([1, 0.1]))),
    ],
)
def test_waves_along_three_axes(spec, expected):
    assert_close(embed(spec, DIMS, TOKENS, POINTS)[0], expected)


def test_rotational_is_the_exponential_of_a_skew_generator():
    angles = np.concatenate([np.kron(POINTS, [1, 0.1]), np.zeros((2, 5, 1))], axis=-1)
    turns = scipy.linalg.expm(np.kron(angles[..., None] * np.eye(7), [[0, -1], [1, 0]]))
    assert_close(embed("rotational", DIMS, TOKENS, POINTS)[0], np.einsum("btij,btj->bti", turns, TOKENS))


def test_continuous_is_a_two_layer_network():
    result, p = embed("continuous(hidden=6,scale=0.5)", DIMS, TOKENS, POINTS)
    hidden = np.tanh(0.5 * POINTS.astype(float) @ p["hidden_kernel"] + p["hidden_bias"])
    assert_close(result, TOKENS + hidden @ p["output_kernel"])


def test_continuous_starts_able_to_tell_large_values_apart():
    enc = encoding("continuous")
    times = np.float32([1, 2, 80, 100])
    added = np.asarray(
        compiled(lambda k: enc.embed(enc.init_embedding(k, Dims(1, 64)), jnp.zeros((4, 64)), times), KEY)
    )
    assert min(np.std(added[1] - added[0]), np.std(added[3] - added[2])) > 0.02


@pytest.mark.parametrize("grid", [(3, 4), (400, 401)], ids=["product", "gather"])
def test_learned_looks_up_by_value_and_gives_prefix_tokens_row_zero(grid):
    values = np.float32([[[0.5, 0.5], [9.5, -1], [3, 0], [0, 2]], [[0.5, 0.5], [0, 0], [1, 1], [1, 1]]])
    result, params = embed("learned", Dims(1, 2, grid=grid), np.zeros((2, 4, 2)), Positions(values, prefix=2))
    width = grid[1]
    assert_close(result, params["table"][np.array([[0, 0, 4, 1 + 2 * width], [0, 0, 2 + width, 2 + width]])])


@pytest.mark.parametrize("table", ["full", "axial"])
def test_learned_is_resized_to_a_grid_of_the_same_size_and_another_shape(table):
    positions = Positions.for_grid(4, 3).with_prefix(1)
    result, params = embed(f"learned(table={table})", Dims(1, 5, grid=(3, 4)), np.zeros((13, 5)), positions)
    rows = params["table"]
    image = rows[1:].reshape(3, 4, 5) if table == "full" else rows[1:4, None] + rows[None, 4:]
    assert_close(result[1:], np.reshape(jax.image.resize(image, (4, 3, 5), "cubic"), (12, 5)))
    assert_close(result[0], rows[0])
