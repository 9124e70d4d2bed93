"""Cutting the logits into a grid of tiles, and visiting those that hold a visible pair."""

import dataclasses
import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax._cores import usable_cores
from rpe_jax.functional.attention.call import Sizes
from rpe_jax.functional.attention.reduction import Operands, Reduction, add
from rpe_jax.functional.attention.scoring import Visibility
from rpe_jax.functional.attention.tiles import Origin, Span, Tile, add_tile, slice_tile, update_tile

# On a CPU a tile should stay in the core's cache. An accelerator needs large tiles to be busy.
CPU_SIDE = 512
ACCELERATOR_SIDE = 1024
_MOST_ACCELERATOR_LOGITS = 2**24
_SMALLEST_SIDE = 128
FEW_QUERIES = 32


def is_decoding(sizes: Sizes) -> bool:
    """Tell whether there are so few queries that reading the keys and values is most of the work."""
    return sizes.queries <= FEW_QUERIES


class Needs(NamedTuple):
    """One device's sizes, and what a tile must hold.

    Attributes:
        all_heads: since a bias comes for all at once.
        whole_batch: all examples and heads, as when the compiler may have split them among devices.
        one_tile: all queries and keys too.
    """

    sizes: Sizes
    all_heads: bool
    whole_batch: bool
    one_tile: bool


class Axis(NamedTuple):
    """An axis, cut into runs of one size. The last run is moved back to fit, so it may overlap the one before."""

    length: int
    size: int

    @property
    def runs(self) -> int:
        if self.length == self.size:  # which holds for a symbolic size too
            return 1
        return math.ceil(self.length / self.size)

    @property
    def overlaps(self) -> bool:
        return self.length % self.size > 0

    def span(self, index: Array) -> Span:
        if self.runs == 1:
            return Span(0, self.size)
        return Span(jnp.minimum(index * self.size, self.length - self.size), self.size)

    def is_new(self, index: Array) -> Array:
        """Tell which indices of a run were not in the run before, [1, size]."""
        return self.span(index).indices() >= index * self.size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """The tiles of one platform.

    Attributes:
        axes: the examples, heads, queries and keys.
        pairs: the numbers of a run of queries and a run of keys, for each tile of one example and head.
    """

    axes: tuple[Axis, Axis, Axis, Axis] = dataclasses.field(metadata={"static": True})
    pairs: Array | np.ndarray

    def tile(self, item: Array | int, pair: Array) -> Tile:
        """Return a pair's tile, in the runs of examples and heads with this number."""
        examples, heads, queries, keys = self.axes
        example, head = jnp.divmod(item, heads.runs)
        row, column = pair
        counted = []
        if queries.overlaps:
            counted.append(queries.is_new(row)[:, None, :, None])
        if keys.overlaps:
            counted.append(keys.is_new(column)[:, None, None, :])
        return Tile(examples.span(example), heads.span(head), queries.span(row), keys.span(column), tuple(counted))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GridWalk:
    """A grid of tiles for a CPU and one for an accelerator, of which the compiler keeps one.

    Attributes:
        skipping: the rules whose hidden tiles are known only when the program runs.
        group: query heads for each key head.
    """

    cpu: Grid
    accelerator: Grid
    skipping: Visibility
    origin: Origin
    group: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, needs: Needs, visibility: Visibility, origin: Origin) -> Self:
        sizes = needs.sizes
        accelerator = _accelerator_axes(needs, visibility)
        cpu = accelerator if needs.whole_batch else _cpu_axes(needs, visibility)
        band = visibility.band
        is_known = all(isinstance(leaf, int) for leaf in jax.tree.leaves((band, origin.query, origin.key)))
        grids = []
        for axes in cpu, accelerator:
            pairs = np.indices((axes[2].runs, axes[3].runs), np.int32).reshape(2, -1).T
            if band is not None and is_known:
                seen = band.reaches(*_index_differences(axes, pairs, origin))
                pairs = pairs[seen] if seen.any() else pairs[:1]
            grids.append(Grid(axes, pairs))
        skipping = Visibility(
            band=None if is_known else band,
            index_mask=visibility.index_mask,
            key_padding=visibility.key_padding if is_decoding(sizes) else None,
        )
        return cls(grids[0], grids[1], skipping, origin, sizes.heads // sizes.kv_heads)

    def reduce(self, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        on_cpu = functools.partial(self._reduce, self.cpu, reduction)
        if self.cpu.axes == self.accelerator.axes:
            return on_cpu(operands, totals)
        on_accelerator = functools.partial(self._reduce, self.accelerator, reduction)
        return jax.lax.platform_dependent(operands, totals, cpu=on_cpu, default=on_accelerator)

    def _reduce(self, grid: Grid, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        pairs, count = self._visible_pairs(grid)

        def step(index: Array, totals: Operands) -> Operands:
            item, pair = jnp.divmod(index, count)
            tile = grid.tile(item, pairs[pair])
            kv_heads = Span(tile.heads.start // self.group, max(tile.heads.size // self.group, 1))
            rows = tile.examples, tile.queries, tile.heads
            columns = tile.examples, tile.keys, kv_heads
            own_rows, rows_so_far = jax.tree.map(lambda x: slice_tile(x, *rows), (operands.rows, totals.rows))
            own_columns = jax.tree.map(lambda x: slice_tile(x, *columns), operands.columns)
            part = reduction.function(Operands(own_rows, own_columns, operands.shared), tile.shifted(self.origin))
            merged = reduction.merge_rows(rows_so_far, part.rows)
            return Operands(
                jax.tree.map(lambda total, new: update_tile(total, new, *rows), totals.rows, merged),
                jax.tree.map(lambda total, new: add_tile(total, new, *columns), totals.columns, part.columns),
                add(totals.shared, part.shared),
            )

        examples, heads, _, _ = grid.axes
        return jax.lax.fori_loop(0, examples.runs * heads.runs * count, step, totals)

    def _visible_pairs(self, grid: Grid) -> tuple[Array, int | Array]:
        """Return the pairs with the visible ones first, and how many these are."""
        pairs = jnp.asarray(grid.pairs)
        band = self.skipping.band
        if not self.skipping.rules:
            return pairs, len(pairs)

        def has_visible_pair(pair: Array) -> Array:
            tile = grid.tile(0, pair)._replace(examples=Span(0, grid.axes[0].length))
            return jnp.any(self.skipping.visible(tile.shifted(self.origin)))  # pyright: ignore[reportArgumentType]

        if band is not None and len(self.skipping.rules) == 1:
            seen = band.reaches(*_index_differences(grid.axes, pairs, self.origin))
        else:
            seen = jax.lax.map(has_visible_pair, pairs)
        return pairs[jnp.argsort(~seen)], seen.sum(dtype=jnp.int32)


def _index_differences(axes: tuple[Axis, ...], pairs: Array | np.ndarray, origin: Origin) -> tuple[Array, Array]:
    """The least and the greatest key index minus query index in each pair's tile."""
    _, _, queries, keys = axes
    corner = (origin.key + pairs[:, 1] * keys.size) - (origin.query + pairs[:, 0] * queries.size)
    return corner - (queries.size - 1), corner + (keys.size - 1)  # pyright: ignore[reportReturnType]


def _accelerator_axes(needs: Needs, visibility: Visibility) -> tuple[Axis, Axis, Axis, Axis]:
    sizes = needs.sizes
    side = _side(ACCELERATOR_SIDE, sizes.keys, visibility, across=4)
    if needs.one_tile:
        side = max(sizes.queries, sizes.keys)
    queries, keys = _even_runs(sizes.queries, side), _even_runs(sizes.keys, side)
    examples = Axis(sizes.batch, sizes.batch)
    if not needs.whole_batch:
        examples = _equal_runs(sizes.batch, _MOST_ACCELERATOR_LOGITS // (sizes.heads * queries.size * keys.size))
    return examples, Axis(sizes.heads, sizes.heads), queries, keys


def _cpu_axes(needs: Needs, visibility: Visibility) -> tuple[Axis, Axis, Axis, Axis]:
    sizes = needs.sizes
    # XLA shares only large operations among cores, so tiles grow where the device has more than one.
    growth = min(spare_cores(), 2)
    key_side = _side(CPU_SIDE, sizes.keys, visibility, across=4 // growth)
    if needs.all_heads or is_decoding(sizes):
        key_side = min(key_side, CPU_SIDE // 2)
    query_side = key_side
    if visibility.band is None and visibility.index_mask is None:
        query_side *= growth
    queries = _even_runs(sizes.queries, query_side)
    keys = _even_runs(sizes.keys, key_side)
    room = CPU_SIDE**2 // (queries.size * keys.size)
    heads = Axis(sizes.heads, sizes.heads)
    if is_decoding(sizes):  # the keys and values fill the cache, and not the logits
        room = CPU_SIDE**2 * sizes.heads // (sizes.kv_heads * sizes.head_dim * keys.size)
    elif not needs.all_heads:
        heads = _head_runs(sizes, room)
    return _equal_runs(sizes.batch, room // heads.size), heads, queries, keys


def _side(largest: int, keys: int, visibility: Visibility, across: int) -> int:
    """Tiles on the edge of a band are partly wasted, so let `across` of them fit in its width."""
    window = None if visibility.band is None else visibility.band.window
    if visibility.index_mask is not None or not isinstance(window, int | None):  # the width is not known
        return largest // 2
    if visibility.band is None:
        return largest
    width = min(keys, window or keys)
    return min(largest, max(width // across, _SMALLEST_SIDE))


def _even_runs(length: int, most: int) -> Axis:
    """The fewest runs of at most this size, with the least overlap."""
    return Axis(length, math.ceil(length / math.ceil(length / most)))


def _equal_runs(length: int, most: int) -> Axis:
    """The longest runs of at most this size that do not overlap."""
    sizes = [size for size in range(1, min(length, most) + 1) if length % size == 0]
    return Axis(length, max(sizes, default=1))


def _head_runs(sizes: Sizes, most: int) -> Axis:
    """Equal runs of query heads: whole groups that share a key head, or parts of one."""
    group = sizes.heads // sizes.kv_heads
    if most < group:
        return Axis(sizes.heads, _equal_runs(group, most).size)
    return Axis(sizes.heads, group * _equal_runs(sizes.kv_heads, most // group).size)


def spare_cores() -> int:
    """The cores that one CPU device has to itself."""
    return max(usable_cores() // jax.local_device_count(), 1)
