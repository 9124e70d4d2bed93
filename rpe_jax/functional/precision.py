"""The precision in which angles and bases are computed."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

# Accelerators round float32 products to TF32 or bfloat16 unless asked not to.
EXACT = jax.lax.Precision.HIGHEST


def at_least_float32(x: ArrayLike) -> Array:
    """Widen integers and half-precision floats to float32; leave wider floats alone."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.finfo(x.dtype).bits >= 32:
        return x
    return x.astype(jnp.float32)


def floating(x: ArrayLike) -> Array:
    """Floats keep their dtype. Integers become float32, since a rotation of them is not an integer."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
