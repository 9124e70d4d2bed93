"""The constant matrices that resize tables."""

import jax
import numpy as np
import pytest
import scipy.interpolate

from rpe_jax.functional.tables import resize_matrix

SIZES = [(4, 9), (7, 3), (1, 3)]


def test_cubic_test_vector():
    expected = [-0.088235, 0.167883, 0.709924, 1.25, 1.75, 2.290076, 2.832117, 3.088236]
    np.testing.assert_allclose(resize_matrix(4, 8, "cubic") @ np.arange(4), expected, atol=1e-5)


def test_the_smooth_kernels_are_those_of_jax():
    cases = [(old, new, method) for old, new in SIZES for method in ("cubic", "linear")]
    expected = jax.jit(lambda: [jax.image.resize(np.eye(old), (new, old), method) for old, new, method in cases])()
    for case, matrix in zip(cases, expected, strict=True):
        np.testing.assert_allclose(resize_matrix(*case), matrix, atol=1e-5)


@pytest.mark.parametrize(("old", "new"), SIZES)
def test_torch_cubic_is_a_hermite_spline_through_the_repeated_border(old, new):
    # Keys's kernel with coefficient a is the Hermite spline whose slopes are -a times the central differences.
    padded = np.eye(old)[np.clip(np.arange(-2, old + 2), 0, old - 1)]
    spline = scipy.interpolate.CubicHermiteSpline(
        np.arange(-1, old + 1), padded[1:-1], 0.75 * (padded[2:] - padded[:-2])
    )
    expected = spline((np.arange(new) + 0.5) * old / new - 0.5)
    np.testing.assert_allclose(resize_matrix(old, new, "torch-cubic"), expected, atol=1e-12)
