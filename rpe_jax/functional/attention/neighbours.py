"""Tiles for attention within a radius, in time that follows the neighbours.

Median splits, as in a k-d tree, deal the tokens into small, compact leaves. A leaf of queries visits the leaves of keys
whose bounding boxes are within its reach, however many those are, and `Radius` then tests each pair. To find them, the
boxes of whole branches of the tree are tested first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpe_jax.functional.attention.call import Sizes
from rpe_jax.functional.attention.reduction import Operands, Reduction, add
from rpe_jax.functional.attention.scoring import Visibility
from rpe_jax.functional.attention.tiles import Gathered, Origin, Span, Tile, add_tile, slice_tile, update_tile

FEWEST_SORTED_TOKENS = 1024
QUERY_LEAF = 32
KEY_LEAF = 8
LEAVES_IN_BRANCH = 32


class Step(NamedTuple):
    """How many leaves of queries a tile holds, how many leaves of keys for each, and from how many branches."""

    query_leaves: int
    key_leaves: int
    branches: int


CPU_STEP = Step(4, 32, 48)
_ACCELERATOR_STEP = Step(256, 32, 256)


def pays_to_sort(sizes: Sizes) -> bool:
    """For fewer tokens, it is quicker to test every pair."""
    return sizes.keys >= FEWEST_SORTED_TOKENS and sizes.queries >= FEWEST_SORTED_TOKENS // 4


class _Boxes(NamedTuple):
    """The corners of bounding boxes, each [..., boxes, coords]."""

    low: Array
    high: Array

    def joined(self, count: int) -> "_Boxes":
        """The box around each run of so many."""
        low, high = (x.reshape(*x.shape[:-2], x.shape[-2] // count, count, x.shape[-1]) for x in self)
        return _Boxes(low.min(axis=-2), high.max(axis=-2))

    def take(self, examples: Span, boxes: Span | Gathered) -> "_Boxes":
        return _Boxes(*(slice_tile(corner, examples, boxes)[0] for corner in self))

    def within(self, reach: Array, others: "_Boxes") -> Array:
        """Tell which of the others may hold a point within each box's reach of it, [boxes, others]."""
        squares = 0
        for axis in range(self.low.shape[-1]):
            above = others.low[None, :, axis] - self.high[:, None, axis]
            below = self.low[:, None, axis] - others.high[None, :, axis]
            squares += jnp.maximum(jnp.maximum(above, below), 0) ** 2
        return ~(squares > reach[:, None] ** 2)  # two infinite sides give NaN


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NeighbourWalk:
    """The leaves of one device's queries and keys. Every array starts with the axis of examples, or one of size 1.

    Attributes:
        queries: the tokens of each leaf, [#batch, leaves, size].
        keys: likewise.
        reach: the largest radius in each leaf of queries.
    """

    queries: Array
    keys: Array
    query_boxes: _Boxes
    key_boxes: _Boxes
    reach: Array
    origin: Origin
    sizes: Sizes = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sizes: Sizes, visibility: Visibility, origin: Origin) -> Self:
        radius = visibility.radius
        assert radius is not None
        tile = Tile.whole(*sizes[:4]).shifted(origin)
        query_points = slice_tile(radius.queries, tile.examples, tile.queries)
        key_points = slice_tile(radius.key_coordinates, tile.examples, tile.keys)
        real = True
        if visibility.key_padding is not None:
            real = visibility.key_padding.visible(tile)[:, 0, 0]

        keys = _median_splits(key_points, KEY_LEAF)
        if radius.keys is None and sizes.queries == sizes.keys and origin.query is origin.key:
            merged = QUERY_LEAF // KEY_LEAF
            queries = keys.reshape(keys.shape[0], keys.shape[1] // merged, keys.shape[2] * merged)
        else:
            queries = _median_splits(query_points, QUERY_LEAF)
        query_boxes = _bounding_boxes(queries, query_points, True, tile.queries.indices() < radius.prefixes[0])
        key_boxes = _bounding_boxes(keys, key_points, real, tile.keys.indices() < radius.prefixes[1])
        limits = _in_leaves(slice_tile(radius.limits, tile.examples, tile.queries), queries)
        reach = jnp.nanmax(limits, axis=-1, initial=0) * (1 + 1e-5)  # the two tests of a distance may round differently
        return cls(queries, keys, query_boxes, key_boxes, reach, origin, sizes)

    def reduce(self, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        # Under `vmap`, a loop whose length differs by example would copy all the totals at each step.
        @jax.custom_batching.sequential_vmap
        def one_by_one(walk: NeighbourWalk, operands: Operands, totals: Operands) -> Operands:
            on_cpu = functools.partial(walk._reduce, CPU_STEP, reduction)
            on_accelerator = functools.partial(walk._reduce, _ACCELERATOR_STEP, reduction)
            return jax.lax.platform_dependent(operands, totals, cpu=on_cpu, default=on_accelerator)

        return one_by_one(self, operands, totals)

    def _reduce(self, step: Step, reduction: Reduction, operands: Operands, totals: Operands) -> Operands:
        at_once = min(step.query_leaves, self.queries.shape[1])
        runs = self.queries.shape[1] // at_once
        in_branch = min(LEAVES_IN_BRANCH, self.keys.shape[1])
        branch_boxes = self.key_boxes.joined(in_branch)
        all_branches = Span(0, self.keys.shape[1] // in_branch)

        def visit_queries(index: Array, totals: Operands) -> Operands:
            example, run = jnp.divmod(index, runs)
            examples = Span(example, 1)
            own = Span(run * at_once, at_once)
            queries = Gathered(slice_tile(self.queries, examples, own)[0])
            boxes = self.query_boxes.take(examples, own)
            reach = slice_tile(self.reach, examples, own)[0]
            rows, rows_so_far = jax.tree.map(lambda x: slice_tile(x, examples, queries), (operands.rows, totals.rows))

            def visit_branches(branches: Array, totals: Operands) -> Operands:
                leaves = (branches[0, :, None] * in_branch + jnp.arange(in_branch)[None]).reshape(1, -1)
                near = boxes.within(reach, self.key_boxes.take(examples, Gathered(leaves)))
                return _for_each_run(
                    near & (leaves < self.keys.shape[1]),
                    step.key_leaves,
                    lambda chosen: self._keys_in(examples, leaves[0], chosen),
                    functools.partial(self._visit_keys, reduction, operands._replace(rows=rows), examples, queries),
                    totals,
                )

            near = boxes.joined(at_once).within(reach.max(keepdims=True), branch_boxes.take(examples, all_branches))
            count = min(step.branches, all_branches.size)
            done = _for_each_run(near, count, lambda chosen: chosen, visit_branches, totals._replace(rows=rows_so_far))
            merged = jax.tree.map(lambda total, new: update_tile(total, new, examples, queries), totals.rows, done.rows)
            return done._replace(rows=merged)

        return jax.lax.fori_loop(0, self.sizes.batch * runs, visit_queries, totals)

    def _keys_in(self, examples: Span, leaves: Array, chosen: Array) -> Array:
        """List the tokens of the chosen ones among these leaves, [lists, tokens]."""
        tokens = slice_tile(self.keys, examples, Gathered(leaves.take(chosen, mode="clip")))
        tokens = jnp.where((chosen < len(leaves))[..., None], tokens, self.sizes.keys)
        return tokens.reshape(len(tokens), -1)

    def _visit_keys(
        self,
        reduction: Reduction,
        operands: Operands,
        examples: Span,
        queries: Gathered,
        tokens: Array,
        totals: Operands,
    ) -> Operands:
        """Add one tile to totals whose rows, like those of the operands, are already the tile's."""
        keys = Gathered(tokens)
        tile = Tile(examples, Span(0, self.sizes.heads), queries, keys)
        tile = tile._replace(counted=(tile.query_index < self.sizes.queries, tile.key_index < self.sizes.keys))
        columns = jax.tree.map(lambda x: slice_tile(x, examples, keys), operands.columns)
        part = reduction.function(operands._replace(columns=columns), tile.shifted(self.origin))
        return Operands(
            reduction.merge_rows(totals.rows, part.rows),
            jax.tree.map(lambda total, new: add_tile(total, new, examples, keys), totals.columns, part.columns),
            add(totals.shared, part.shared),
        )


def _for_each_run(
    wanted: Array,
    size: int,
    look_up: Callable[[Array], Array],
    visit: Callable[[Array, Operands], Operands],
    totals: Operands,
) -> Operands:
    """Visit what `look_up` makes of the indices at which each row is True, `size` of them at a time.

    A row that has run out is filled up with its length.
    """
    ranks = jnp.cumsum(wanted, axis=1, dtype=jnp.int32)

    def run(index: Array | int) -> Array:
        next_ranks = index * size + 1 + jnp.arange(size, dtype=jnp.int32)
        return look_up(jax.vmap(lambda row: jnp.searchsorted(row, next_ranks, method="scan_unrolled"))(ranks))

    # Each step looks up the next one's run. XLA would otherwise search again wherever an index is used.
    def step(index: Array, state: tuple[Array, Operands]) -> tuple[Array, Operands]:
        return run(index + 1), visit(*state)

    return jax.lax.fori_loop(0, (ranks[:, -1].max() + size - 1) // size, step, (run(0), totals))[1]


@functools.partial(jax.jit, static_argnames="largest_leaf")
def _median_splits(points: Array, largest_leaf: int) -> Array:
    """Halve points [batch, tokens, coords] along their widest axis until they fit, and return [batch, leaves, size].

    The leaves are a power of two, and indices past the end fill them up.
    """
    batch, count, _ = points.shape
    levels = max(math.ceil(math.log2(count / largest_leaf)), 0)
    padded = math.ceil(count / 2**levels) * 2**levels
    points = jax.lax.optimization_barrier(jnp.nan_to_num(points))  # the compiler is very slow to sort constants
    tokens = jnp.broadcast_to(jnp.arange(padded, dtype=jnp.int32), (batch, padded))
    for level in range(levels):
        tokens = tokens.reshape(batch, 2**level, padded // 2**level)
        coordinates = jnp.stack([_in_leaves(along, tokens) for along in jnp.unstack(points, axis=-1)])
        widest = jnp.ptp(coordinates, axis=-1, keepdims=True).argmax(axis=0, keepdims=True)
        _, tokens = jax.lax.sort_key_val(jnp.take_along_axis(coordinates, widest, axis=0)[0], tokens)
    return tokens.reshape(batch, 2**levels, padded // 2**levels)


def _in_leaves(values: Array, tokens: Array) -> Array:
    """From a value for each token, [#batch, #tokens], to [#batch, leaves, size]."""
    return jnp.take_along_axis(values[:, None], tokens, axis=-1, mode="clip")


def _bounding_boxes(tokens: Array, points: Array, real: Any, is_prefix: Array) -> _Boxes:
    """Padding takes up no room in a box, and a prefix token fills all space."""
    lows, highs = [], []
    for along in jnp.unstack(points, axis=-1):
        counts = real & ~jnp.isnan(along)
        low = jnp.where(is_prefix, -jnp.inf, jnp.where(counts, along, jnp.inf))
        high = jnp.where(is_prefix, jnp.inf, jnp.where(counts, along, -jnp.inf))
        lows.append(_in_leaves(low, tokens).min(axis=-1))
        highs.append(_in_leaves(high, tokens).max(axis=-1))
    return _Boxes(jnp.stack(lows, axis=-1), jnp.stack(highs, axis=-1))
