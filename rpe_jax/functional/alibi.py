"""ALiBi's slopes."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError


def alibi_slopes(num_heads: int) -> Float[Array, " heads"]:
    """The rate at which each head's logits fall with distance.

    With n the largest power of two up to `num_heads`, the first n slopes are 2^(-8 (h + 1) / n). Any further
    heads take the slopes that lie between those, steepest first.

    Example:
        >>> (1 / alibi_slopes(6)).tolist()
        [4.0, 16.0, 64.0, 256.0, 2.0, 8.0]

    Source: Press et al., arXiv 2108.12409.
    """
    if num_heads < 1 or num_heads % 1:
        raise UsageError(f"num_heads must be a whole number, at least 1, got {num_heads}.")
    n = 1 << (int(num_heads).bit_length() - 1)
    steps = np.concatenate([np.arange(1, n + 1), np.arange(num_heads - n) + 0.5])
    return jnp.asarray(2.0 ** (-8 * steps / n), jnp.float32)
