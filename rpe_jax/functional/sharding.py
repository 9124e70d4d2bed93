"""Operations that must respect how an array is sharded, under explicit mesh axes or `shard_map`."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Tree = TypeVar("Tree")


def is_sharded(x: Array) -> bool:
    """Tell whether an array is split along explicit mesh axes."""
    return any(jax.typeof(x).sharding.spec)


def may_be_sharded(x: Array) -> bool:
    """Tell whether the compiler may split an array along automatic mesh axes, which its type does not show."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def varying_axes(tree: Any) -> frozenset[Any]:
    """Return the mesh axes of a `shard_map` over which any of these arrays varies."""
    return frozenset[Any]().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def varying_over(axes: frozenset[Any], x: Array) -> Array:
    """Let an array vary over these mesh axes too."""
    missing = axes - varying_axes(x)
    if not missing:
        return x
    return jax.lax.pcast(x, tuple(missing), to="varying")


def varying_alike(tree: Tree) -> Tree:
    """Under `shard_map`, let every array vary over the same mesh axes, as loops and primitives require.

    Python's own numbers stay known.
    """
    axes = varying_axes(tree)
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, int | float) else varying_over(axes, leaf), tree)


def take_rows(table: Float[Array, "rows width"], rows: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
    """Return `table[rows]`, sharded as the rows are. Under explicit mesh axes JAX does not work that out itself."""
    sharding = jax.typeof(rows).sharding
    if not any(sharding.spec):
        return table[rows]
    return jax.sharding.reshard(table, jax.NamedSharding(sharding.mesh, jax.P())).at[rows].get(out_sharding=sharding)


def identity_like(matrices: Float[Array, "*batch dim dim"]) -> Float[Array, "*batch dim dim"]:
    """Return identity matrices that are sharded as these are, which the start of a loop over them must be."""
    identity = jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return jnp.zeros_like(matrices) + jnp.expand_dims(identity, range(matrices.ndim - 2))
