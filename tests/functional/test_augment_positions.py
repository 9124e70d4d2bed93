"""Shift, jitter and rescale."""

import jax
import numpy as np
import pytest

from rpe_jax import Positions, UsageError, augment_positions

POINTS = np.float32([[[0, 0], [1, 1]], [[2, -3], [5, 7]]])


def draws(**options):
    """Each draw's shift and factor for each axis, checked to be those of every token."""
    sample = jax.jit(jax.vmap(lambda seed: augment_positions(jax.random.key(seed), POINTS, **options)))
    moved = np.asarray(sample(np.arange(1000)))
    factor = moved[:, 0, 1] - moved[:, 0, 0]
    shift = moved[:, 0, 0] / factor
    np.testing.assert_allclose(moved, (POINTS + shift[:, None, None]) * factor[:, None, None], atol=1e-4)
    return shift, np.log2(factor)


def assert_uniform(values, bound):
    np.testing.assert_allclose(np.quantile(values / bound, [0, 0.25, 0.5, 1]), [-1, -0.5, 0, 1], atol=0.1)


def test_shift_comes_before_jitter_and_each_axis_has_its_own_draws():
    shift, log_factor = draws(shift=3.0, jitter=4.0)
    assert_uniform(shift, 3)
    assert_uniform(log_factor, 2)
    assert np.abs(np.corrcoef(np.c_[shift, log_factor].T) - np.eye(4)).max() < 0.15


def test_rescale_is_one_draw_for_all_axes():
    shift, log_factor = draws(rescale=2.0)
    assert_uniform(log_factor, 1)
    np.testing.assert_allclose(*log_factor.T)
    assert not shift.any()


def test_the_defaults_change_nothing_and_the_kind_is_kept():
    both = jax.jit(lambda key, *given: [augment_positions(key, each) for each in given])
    positions, array = both(jax.random.key(0), Positions(POINTS, (8, 6), 1), np.arange(3))
    assert (positions.values.tolist(), positions.grid, positions.prefix) == (POINTS.tolist(), (8, 6), 1)
    assert array.tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{"shift": -1}, {"jitter": 0.5}, {"rescale": np.nan}])
def test_ranges_that_mean_nothing_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        augment_positions(jax.random.key(0), POINTS, **options)
