import jax
import numpy as np
import pytest
from hypothesis import given

from rpe_jax import Positions, UsageError, as_positions, grid_positions
from tests.functional.oracles import close, normal, seeds

with_two_prefix_tokens = jax.jit(lambda values, mask=None: Positions(values).with_prefix(2, mask))


def test_a_grid_is_x_then_y_row_by_row():
    assert grid_positions(2, 3).tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]]
    assert Positions.for_grid(2, 3, 4).values.tolist()[1 * 12 + 2 * 4 + 3] == [3, 2, 1]


@given(seed=seeds)
def test_prefix_tokens_sit_at_the_centroid_of_each_example(seed):
    (values,) = normal(seed, (2, 5, 3))
    positions = with_two_prefix_tokens(values)
    centroid = values.mean(axis=1, keepdims=True)
    assert positions.prefix == 2
    close(positions.values, np.concatenate([centroid, centroid, values], axis=1))


def test_padding_does_not_move_the_centroid():
    (values,) = normal(0, (5, 3))
    mask = np.arange(5) < np.array([[5], [2], [0]])
    found = np.asarray(with_two_prefix_tokens(values, mask).values)
    close(found[:, 0], [values.mean(axis=0), values[:2].mean(axis=0), np.zeros(3)])
    close(found[:, 2:], np.stack([values] * 3))


def test_the_grid_and_the_prefix_are_static_under_jit():
    positions = jax.jit(lambda p: p.with_prefix(1).with_prefix(2).first(4))(Positions.for_grid(2, 3))
    assert (positions.grid, positions.prefix) == ((2, 3), 3)
    assert positions.values.tolist() == [[1, 0.5]] * 3 + [[0, 0]]


@pytest.mark.parametrize("given_as", [[0, 1, 257], np.array([0, 1, 257]), np.float16([[0], [1], [257]])])
def test_positions_become_a_float32_column(given_as):
    values = as_positions(given_as).values
    assert (values.dtype, values.tolist()) == (np.float32, [[0], [1], [257]])


@pytest.mark.parametrize("given_as", [np.array([0, 1, 999_999_999]), np.float32([0, 1.7e9, 1.8e9]), [0, 2**25, 2**26]])
def test_far_positions_are_taken_as_padding_or_when_nothing_is_lost(given_as):
    assert np.array_equal(as_positions(given_as).values, np.float32(given_as)[:, None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_positions(np.array([0.0, np.nan])), "NaN or infinity"),
        (lambda: as_positions(np.array([0.0, np.inf])), "NaN or infinity"),
        (lambda: as_positions([0.0, np.nan]), "NaN or infinity"),
        (lambda: as_positions(((0.0, 1.0), (2.0, -np.inf))), "NaN or infinity"),
        (lambda: jax.jit(lambda t: as_positions([t, np.nan]))(1.0), "NaN or infinity"),
        (lambda: as_positions(np.array([2**32 + 1, 2**32 + 2])), "4294967297 does not fit in int32"),
        (lambda: as_positions([1_700_000_000_000]), "does not fit in int32"),
        (lambda: as_positions(np.array([0, 1_700_000_000, 1_700_000_030])), "round the position 1700000030"),
        (lambda: as_positions([1_700_000_030.5]), "Subtract an origin"),
        (lambda: as_positions(np.float32([[0, 1.7e9], [1, 1.8e9]])), "all beyond 16,777,216"),
        (lambda: as_positions(np.array(["2020-01-01"], "datetime64[D]")), "must be numbers"),
        (lambda: as_positions(3.0), "got a scalar"),
        (lambda: as_positions(Positions(np.ones((6, 1)), grid=(2, 3))), "2 axes, but the positions have 1"),
        (lambda: as_positions(Positions(np.ones((6, 1)), prefix=7)), "prefix must be between"),
        (lambda: grid_positions(0, 3), "at least one cell"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
