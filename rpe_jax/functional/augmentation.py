"""Random changes of coordinates, for training."""

import dataclasses
import math
from typing import overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax.functional.positions import Positions, PositionsLike, as_positions


@overload
def augment_positions(
    key: PRNGKeyArray, positions: Positions, *, shift: float = ..., jitter: float = ..., rescale: float = ...
) -> Positions: ...
@overload
def augment_positions(
    key: PRNGKeyArray, positions: ArrayLike, *, shift: float = ..., jitter: float = ..., rescale: float = ...
) -> Array: ...
def augment_positions(
    key: PRNGKeyArray, positions: PositionsLike, *, shift: float = 0.0, jitter: float = 1.0, rescale: float = 1.0
) -> Positions | Array:
    """Shift, then stretch each axis, then scale all axes. One draw serves every token of every example.

    The results are fractional, so encodings with `integer_positions` cannot take them. For a draw an example,
    `vmap` over keys.

    Args:
        key: the source of the draw.
        positions: a `Positions` or an array. The result is of the same kind and shape.
        shift: add a number from U[-shift, shift] to each coordinate.
        jitter: multiply each coordinate by a log-uniform factor between 1 / jitter and jitter.
        rescale: multiply all coordinates by one log-uniform factor between 1 / rescale and rescale.

    Example:
        >>> moved = augment_positions(jax.random.key(0), jnp.array([0.0, 1.0]), shift=5.0)
        >>> round(float(moved[1] - moved[0]), 4)
        1.0

    Source: DINOv3's coordinate augmentation, as timm implements it.
    """
    for name, value, least in (("shift", shift, 0), ("jitter", jitter, 1), ("rescale", rescale, 1)):
        if not least <= value < math.inf:
            raise UsageError(f"{name} must be finite and at least {least}, which switches it off, got {value}.")
    values = as_positions(positions).values
    shape = (*[1] * (values.ndim - 1), 2 * values.shape[-1] + 1)
    draws = jax.random.uniform(key, shape, values.dtype, -1, 1)
    offset, stretch, zoom = draws[..., 0:-1:2], draws[..., 1:-1:2], draws[..., -1:]
    values = (values + shift * offset) * jnp.exp(math.log(jitter) * stretch + math.log(rescale) * zoom)
    if isinstance(positions, Positions):
        return dataclasses.replace(positions, values=values.reshape(jnp.asarray(positions.values).shape))
    return values.reshape(jnp.asarray(positions).shape)
