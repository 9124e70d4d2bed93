"""Resizing a table as an image, by constant matrices."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax.functional.precision import EXACT

Interpolation = Literal["cubic", "torch-cubic", "linear"]


def resize_matrix(old: int, new: int, method: Interpolation) -> Float[np.ndarray, "new old"]:
    """The weights that resample one axis, with cell centres at half-integers.

    "cubic" and "linear" are those of `jax.image.resize`, and of PyTorch with `antialias=True`: the kernel widens
    when the axis shrinks, and is renormalised at the border. "torch-cubic" is PyTorch's default bicubic: a sharper
    kernel that never widens, with the border cell repeated.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if method == "torch-cubic":
        weights = _keys_kernel(np.abs(centres - np.arange(-2, old + 2)), -0.75)
        inside = weights[:, 2:-2].copy()
        inside[:, 0] += weights[:, :2].sum(axis=1)
        inside[:, -1] += weights[:, -2:].sum(axis=1)
        return inside
    distance = np.abs(centres - np.arange(old)) / max(old / new, 1)
    weights = _keys_kernel(distance, -0.5) if method == "cubic" else np.maximum(1 - distance, 0)
    return weights / weights.sum(axis=1, keepdims=True)


def resize_rows(
    table: Float[Array, "old_cells channels"], old: tuple[int, ...], new: tuple[int, ...], method: Interpolation
) -> Float[Array, "new_cells channels"]:
    """Resample a table whose rows are the cells of a grid, in row-major order."""
    image = table.reshape(*old, -1)
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            weights = jnp.asarray(resize_matrix(before, after, method), table.dtype)
            image = jnp.moveaxis(jnp.tensordot(weights, image, (1, axis), precision=EXACT), 0, axis)
    return image.reshape(-1, table.shape[-1])


def _keys_kernel(x: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * x - (a + 3)) * x**2 + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))
