"""Orthogonal matrices as products of reflections."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rpe_jax.functional.precision import at_least_float32


def reflection_product(normals: Float[Array, "*batch count dim"]) -> Float[Array, "*batch dim dim"]:
    """H(u_0) H(u_1) ..., where H(u) = I - 2 u u^T / |u|^2. A zero normal reflects nothing."""
    normals = at_least_float32(normals)
    squared = (normals**2).sum(axis=-1, keepdims=True)
    units = normals / jnp.sqrt(jnp.where(squared < 1e-30, 1, squared))

    def reflect(product: Array, unit: Array) -> tuple[Array, None]:
        row = unit[..., None, :]
        return product - 2 * (product * row).sum(axis=-1, keepdims=True) * row, None

    *batch, _, dim = normals.shape
    identity = jnp.broadcast_to(jnp.eye(dim, dtype=normals.dtype), (*batch, dim, dim))
    return jax.lax.scan(reflect, identity, jnp.moveaxis(units, -2, 0))[0]
