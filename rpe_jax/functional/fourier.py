"""FNet's mixing: the real part of the Fourier transform over tokens and channels."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax.functional.precision import EXACT, at_least_float32

# Up to this length two matrix products are quick, and they keep the FFT's own threads out of a CPU step.
_LONGEST_MATRIX = 1024


def fourier_mix(x: Float[Array, "*batch tokens width"]) -> Float[Array, "*batch tokens width"]:
    """`numpy.fft.fft2(x).real`, in float32 or wider.

    Source: Lee-Thorp et al., FNet, arXiv 2105.03824.
    """
    x = at_least_float32(x)
    if max(x.shape[-2:]) > _LONGEST_MATRIX:
        return jnp.fft.fft2(x).real
    over_tokens, over_channels = (_waves(size).astype(x.dtype) for size in x.shape[-2:])
    halves = jnp.einsum(
        "...me,wec->...wmc", x, over_channels * np.array([1, -1], x.dtype)[:, None, None], precision=EXACT
    )
    return jnp.einsum("wnm,...wmc->...nc", over_tokens, halves, precision=EXACT)


def _waves(size: int) -> np.ndarray:
    angles = np.outer(np.arange(size), np.arange(size)) % size * (2 * np.pi / size)
    return np.stack([np.cos(angles), np.sin(angles)])
