"""The CPU's convolution equals the direct one, and so do its gradients."""

import jax
import numpy as np
import pytest

from rpe_jax.functional._cpu.convolution import winograd_convolution
from tests.functional.oracles import normal

pytestmark = pytest.mark.usefixtures("quick_compile")


def direct(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def value_and_gradients(convolve, x, kernel, dy):
    y, pull_back = jax.vjp(convolve, x, kernel)
    return y, *pull_back(dy)


@pytest.mark.parametrize("size", [(8, 12), (7, 9), (1, 2)], ids=["whole tiles", "part tiles", "less than a tile"])
def test_it_equals_the_direct_convolution(size):
    arrays = normal(0, (2, *size, 5), (3, 3, 5, 6), (2, *size, 6))
    run = jax.jit(value_and_gradients, static_argnums=0)
    for ours, expected in zip(run(winograd_convolution, *arrays), run(direct, *arrays), strict=True):
        np.testing.assert_allclose(ours, expected, atol=3e-5 * np.abs(expected).max())
