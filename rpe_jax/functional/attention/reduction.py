"""A sum over tiles in linear memory, whose derivatives of every order are again such sums.

JAX never differentiates the loop itself, which may therefore run for a traced number of steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jaxtyping import Array

from rpe_jax.functional.attention.tiles import Tile
from rpe_jax.functional.linear_map import linear_map


class Operands(NamedTuple):
    """Pytrees of arrays, by how a tile reads or writes them."""

    rows: Any  # [batch, queries, heads, ...]
    columns: Any  # [batch, keys, kv_heads, ...]
    shared: Any  # every tile has all of these


# From a tile's part of the operands to its part of the result.
TileFunction = Callable[[Operands, Tile], Operands]


def add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


class Reduction(NamedTuple):
    """What each tile contributes, and how its rows join those so far. Columns and shared results are added up."""

    function: TileFunction
    merge_rows: Callable[[Any, Any], Any] = add


class Walk(Protocol):
    """A pytree that knows which tiles to visit."""

    def reduce(self, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        """Merge every tile's result into the totals."""
        ...


class Leaves(NamedTuple):
    """Some of a pytree's leaves, by their indices among all."""

    indices: list[int]

    @classmethod
    def where(cls, test: Callable[[Any], bool], tree: Any) -> Self:
        return cls([index for index, leaf in enumerate(jax.tree.leaves(tree)) if test(leaf)])

    def leaves(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [leaves[index] for index in self.indices]

    def replaced(self, tree: Any, values: list[Any]) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        for index, value in zip(self.indices, values, strict=True):
            leaves[index] = value
        return structure.unflatten(leaves)

    def restrict(self, function: Callable[[Any], Any], tree: Any) -> Callable[[list[Any]], Any]:
        """Return a function of the tree as one of these leaves alone. The others stay as they are, and known."""
        return lambda values: function(self.replaced(tree, values))


def sum_tiles(function: TileFunction, walk: Walk, operands: Operands, types: Operands) -> Operands:
    """Add up the function's results, which have these abstract types in all."""

    @jax.custom_jvp
    def total(walk: Walk, operands: Operands) -> Operands:
        return walk.reduce(Reduction(function), operands, jax.tree.map(ad.zeros_like_aval, types))

    def rule(primals: tuple[Walk, Operands], tangents: tuple[Any, Operands]) -> tuple[Operands, Operands]:
        return total(*primals), tangent_of_sum(function, *primals, tangents[1], types)

    total.defjvp(rule, symbolic_zeros=True)
    return total(walk, operands)


def tangent_of_sum(
    function: TileFunction, walk: Walk, operands: Operands, tangents: Operands, types: Operands
) -> Operands:
    """Return the tangent of `sum_tiles`, in a form that reverse mode can transpose. Each tile is worked out again."""
    indices = [Leaves.where(is_moving, part) for part in tangents]

    def moving(operands: Operands) -> Operands:
        return Operands(*map(Leaves.leaves, indices, operands))

    def of_moving(primals: Operands, tile: Tile) -> Callable[[Operands], Operands]:
        return lambda moved: function(Operands(*map(Leaves.replaced, indices, primals, moved)), tile)

    def tile_jvp(both: Operands, tile: Tile) -> Operands:
        primals, changes = _unzip(both)
        return jax.jvp(of_moving(primals, tile), (moving(primals),), (changes,))[1]

    def tile_vjp(both: Operands, tile: Tile) -> Operands:
        primals, cotangents = _unzip(both)
        _, pull_back = jax.vjp(of_moving(primals, tile), moving(primals))
        return pull_back(cotangents)[0]

    def summed(function: TileFunction, source: Operands, target: Operands) -> Callable[..., list[Array]]:
        def linear(constants: tuple[Walk, Operands], arrays: list[Array]) -> list[Array]:
            walk, operands = constants
            both = Operands(*zip(operands, jax.tree.structure(source).unflatten(arrays), strict=True))
            return jax.tree.leaves(sum_tiles(function, walk, both, target))

        return linear

    input_types = jax.tree.map(jax.typeof, moving(operands))
    forward = summed(tile_jvp, input_types, types)
    transposed = summed(tile_vjp, types, input_types)
    change = linear_map(forward, transposed, (walk, operands), jax.tree.leaves(moving(tangents)))
    return jax.tree.structure(types).unflatten(change)


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _unzip(both: Operands) -> tuple[Operands, Operands]:
    first, second = zip(*both, strict=True)
    return Operands(*first), Operands(*second)
