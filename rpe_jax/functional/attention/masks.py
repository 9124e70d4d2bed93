"""Rules for which keys a query sees, and dropout. Each is a pytree that answers for one tile."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention.tiles import PerExample, Tile, slice_tile
from rpe_jax.functional.sharding import varying_over

MaskFunction = Callable[[Array, Array], Array]


class Mask(Protocol):
    def visible(self, tile: Tile) -> Array:
        """Return booleans that broadcast to the tile's [batch, heads, queries, keys], and have all four axes."""
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArrayMask(PerExample):
    """A mask that is given as an array, [#batch, #heads, #queries, #keys]."""

    values: Array

    def visible(self, tile: Tile) -> Array:
        return slice_tile(self.values, *tile.axes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments(PerExample):
    """Packed sequences: a query sees the keys with its own number. Both arrays are [#batch, tokens]."""

    queries: Array
    keys: Array

    def visible(self, tile: Tile) -> Array:
        queries = slice_tile(self.queries, tile.examples, tile.queries)
        keys = slice_tile(self.keys, tile.examples, tile.keys)
        return queries[:, None, :, None] == keys[:, None, None, :]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band:
    """Causal and sliding-window attention. The offset and the window may be traced.

    Attributes:
        offset: the index among the keys of the first query.
        causal: a query sees no key after its own index.
        window: a query sees only keys fewer than this many indices from its own.
    """

    offset: int | Array
    causal: bool = dataclasses.field(metadata={"static": True})
    window: int | Array | None = None

    def visible(self, tile: Tile) -> Array:
        ahead = tile.key_index - tile.query_index
        return self.reaches(ahead, ahead)

    def reaches(self, least: Any, most: Any) -> Any:
        """Tell whether any pair is seen whose key's index minus its query's lies from `least` to `most`.

        The result is a NumPy array if the arguments are, and nothing is traced.
        """
        seen = least <= most
        if self.causal:
            seen = seen & (least <= self.offset)
        if self.window is not None:
            seen = seen & (least - self.offset < self.window) & (self.offset - most < self.window)
        return seen


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexMask:
    """A user's `mask_fn`, which must be `traced` before it is used.

    Attributes:
        function: takes the constants, the queries' indices and the keys'.
        offset: the index among the keys of the first query.
        constants: the arrays that `mask_fn` closes over.
    """

    function: Callable[..., Array] = dataclasses.field(metadata={"static": True})
    offset: int | Array
    constants: tuple[Array, ...] = ()

    def traced(self, mesh_axes: frozenset[Any]) -> Self:
        """Trace the function now, for one pair, with indices that vary over these axes of a `shard_map`.

        A derivative is traced later, when the Python variables and the tracers in a closure may be gone.
        """
        program = trace_mask(self.function, varying_over(mesh_axes, jnp.zeros((1, 1), jnp.int32)))
        jaxpr = program.jaxpr

        def of_pairs(constants: tuple[Array, ...], queries: Array, keys: Array) -> Array:
            def of_pair(*pair: Array) -> Array:
                indices = [varying_over(mesh_axes, each.reshape(1, 1)) for each in pair]
                return jnp.reshape(jax.core.eval_jaxpr(jaxpr, constants, *indices)[0], ())

            return jax.vmap(jax.vmap(jax.vmap(of_pair, (None, 0)), (0, None)))(queries, keys)

        constants = jax.lax.stop_gradient(tuple(map(jnp.asarray, program.consts)))
        return dataclasses.replace(self, function=of_pairs, constants=constants)

    def visible(self, tile: Tile) -> Array:
        queries = jnp.asarray(tile.queries.indices() + self.offset, jnp.int32)
        keys = jnp.asarray(tile.keys.indices(), jnp.int32)
        return self.function(self.constants, queries, keys)[:, None]


def trace_mask(mask_fn: MaskFunction, index: Array) -> ClosedJaxpr:
    """Trace a user's function for one pair of indices like this one."""
    try:
        program = jax.make_jaxpr(lambda i, j: mask_fn(i, j))(index, index)  # a new function is not cached
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise UsageError(
            "mask_fn gets JAX arrays of indices, whose values are not known. Write &, | and jnp.where in place of "
            "and, or and if, and index jnp.asarray(table) in place of a NumPy array."
        ) from error
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise UsageError(f"mask_fn must take two arguments, the query's index and the key's: {error}.") from error
    if [(each.dtype, each.size) for each in program.out_avals] != [(bool, 1)]:
        raise UsageError(
            "mask_fn must return one boolean for each pair of indices, such as lambda i, j: j <= i. For one pair "
            f"it returned {', '.join(each.str_short() for each in program.out_avals) or None}."
        )
    return program


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Radius(PerExample):
    """A query sees the keys within a Euclidean distance. Prefix tokens see, and are seen by, all.

    Attributes:
        queries: the queries' coordinates, [#batch, queries, coords].
        keys: the keys' coordinates, or None if they are the queries'.
        limits: the distance for each query, [#batch, #queries].
        prefixes: how many leading queries, and how many leading keys, are prefix tokens.
    """

    queries: Array
    keys: Array | None
    limits: Array
    prefixes: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def key_coordinates(self) -> Array:
        return self.queries if self.keys is None else self.keys

    def visible(self, tile: Tile) -> Array:
        queries = slice_tile(self.queries, tile.examples, tile.queries)
        keys = slice_tile(self.key_coordinates, tile.examples, tile.keys)
        limits = slice_tile(self.limits, tile.examples, tile.queries)
        near = (euclidean_distances(queries, keys) <= limits[..., None])[:, None]
        if self.prefixes == (0, 0):
            return near
        return near | (tile.query_index < self.prefixes[0]) | (tile.key_index < self.prefixes[1])


def euclidean_distances(queries: Array, keys: Array) -> Array:
    """From coordinates [#batch, tokens, coords] to distances [#batch, queries, keys]."""
    squares = [(keys[:, None, :, axis] - queries[:, :, None, axis]) ** 2 for axis in range(keys.shape[-1])]
    return jnp.sqrt(sum(squares))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout(PerExample):
    """Dropout of the weights. A pair's draw is a hash of its indices, so it is the same in any tile and on any device.

    Attributes:
        seeds: two random 32-bit words for each example, [#batch, 2].
        by_head: whether each head has draws of its own.
    """

    rate: float | Array
    seeds: Array
    by_head: bool = dataclasses.field(metadata={"static": True})

    def apply(self, weights: Array, tile: Tile) -> Array:
        seeds = slice_tile(self.seeds, tile.examples)[:, :, None, None]
        rows, columns = seeds[:, :1], seeds[:, 1:]
        if self.by_head:
            rows = _hash(rows, tile.heads.indices()[:, :, None, None])
        bits = _hash(_hash(rows, tile.query_index), _hash(columns, tile.key_index))
        kept = (bits >> 8).astype(jnp.int32) >= self.rate * 2**24
        return jnp.where(kept, weights * (1 / (1 - self.rate)), 0)


def _hash(seed: Array, index: Array) -> Array:
    """MurmurHash3's finaliser, in which each bit of the input flips half of the output's."""
    x = seed ^ index.astype(jnp.uint32)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
