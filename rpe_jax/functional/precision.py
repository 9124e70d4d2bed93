"""The precision in which angles and bases are computed."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from rpe_jax._errors import UsageError

# Accelerators round float32 products to TF32 or bfloat16 unless asked not to.
EXACT = jax.lax.Precision.HIGHEST


def at_least_float32(x: ArrayLike) -> Array:
    """Widen integers and half-precision floats to float32; leave wider floats alone."""
    x = floating(x)
    if is_half_precision(x):
        return x.astype(jnp.float32)
    return x


def floating(x: ArrayLike) -> Array:
    """Floats keep their dtype. Integers become float32, since a rotation of them is not an integer."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise UsageError(
            f"Expected real numbers, got {x.dtype}. Give the real and the imaginary part as a pair of channels."
        )
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x.astype(jnp.float32)


def is_half_precision(x: Array) -> bool:
    """Tell whether an array holds floats of fewer than 32 bits."""
    return jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits < 32


def nan_unless(valid: ArrayLike, x: Array) -> Array:
    """Return `x` where `valid` is True, and NaN elsewhere.

    The NaN is computed from `x`. XLA's CPU compiler treats the exponential of a constant NaN as undefined, so after
    `jnp.where(valid, x, jnp.nan)` a softmax returns whatever was in memory.
    """
    fixed = jax.lax.stop_gradient(x)
    return jnp.where(valid, x, (fixed - fixed) * jnp.inf)


def widened_frequencies(frequencies: ArrayLike) -> Array:
    """Return `at_least_float32` of values that multiply positions, unless they have been rounded already."""
    frequencies = jnp.asarray(frequencies)
    if is_half_precision(frequencies):
        raise UsageError(
            f"An encoding's frequencies are stored as {frequencies.dtype}. Their rounding error is multiplied by the "
            "position, so angles far from the origin are wrong. Keep the encoding's parameters in float32 when you "
            "cast a model; in Flax they are the variables of type rpe_jax.nn.EncodingParam."
        )
    return at_least_float32(frequencies)
