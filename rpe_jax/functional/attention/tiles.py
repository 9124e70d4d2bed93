"""A part of the logits, whose axes are [batch, heads, queries, keys], and the parts of other arrays that go with it."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array


class Span(NamedTuple):
    """A run of indices along one axis. Its start may be traced."""

    start: int | Array
    size: int

    def indices(self) -> Array:
        """[1, size]"""
        return self.start + jnp.arange(self.size, dtype=jnp.int32)[None]

    def shifted(self, by: int | Array) -> "Span":
        return Span(self.start + by, self.size)


class Gathered(NamedTuple):
    """Lists of any tokens of one example, [lists, size]. The lists take the place of the batch.

    An index past the end fills a list up. Reading it gives the last token, and writing it does nothing.
    """

    tokens: Array

    @property
    def size(self) -> int:
        return self.tokens.shape[1]

    def indices(self) -> Array:
        return self.tokens

    def shifted(self, by: int | Array) -> "Gathered":
        return Gathered(self.tokens + by)


Tokens = Span | Gathered


class Origin(NamedTuple):
    """The indices, in the whole call, of the first head, query and key that one device holds."""

    head: int | Array = 0
    query: int | Array = 0
    key: int | Array = 0


class Tile(NamedTuple):
    """Some examples, heads, queries and keys.

    Attributes:
        counted: masks of the tile's own size, False at fillers and at the pairs that another tile holds.
    """

    examples: Span
    heads: Span
    queries: Tokens
    keys: Tokens
    counted: tuple[Array, ...] = ()

    @classmethod
    def whole(cls, batch: int, heads: int, queries: int, keys: int) -> Self:
        return cls(Span(0, batch), Span(0, heads), Span(0, queries), Span(0, keys))

    def shifted(self, origin: Origin) -> Self:
        """Count a device's tile over the whole call."""
        return self._replace(
            heads=self.heads.shifted(origin.head),
            queries=self.queries.shifted(origin.query),
            keys=self.keys.shifted(origin.key),
        )

    @property
    def axes(self) -> tuple[Span, Span, Tokens, Tokens]:
        return self.examples, self.heads, self.queries, self.keys

    @property
    def query_index(self) -> Array:
        """[#batch, 1, queries, 1]"""
        return self.queries.indices()[:, None, :, None]

    @property
    def key_index(self) -> Array:
        """[#batch, 1, 1, keys]"""
        return self.keys.indices()[:, None, None, :]


class PerExample:
    """Marks a term whose arrays, scalars aside, start with the batch axis. That has size 1 if all examples share it."""


def slice_tile(x: Array, *axes: Tokens) -> Array:
    """Take these parts of an array's leading axes. An axis of size 1 is shared, and stays as it is."""
    if any(isinstance(along, Gathered) for along in axes):
        return x.at[_gather_index(x, axes)].get(mode="clip", wrap_negative_indices=False)
    starts = [jnp.int32(0)] * x.ndim
    sizes = list(x.shape)
    for axis, span in enumerate(axes):
        assert isinstance(span, Span)
        if x.shape[axis] not in (1, span.size):
            starts[axis] = jnp.asarray(span.start, jnp.int32)
            sizes[axis] = span.size
    if sizes == list(x.shape):
        return x
    return jax.lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def update_tile(x: Array, part: Array, *axes: Tokens) -> Array:
    """Write `part` where `slice_tile` would take it from."""
    if any(isinstance(along, Gathered) for along in axes):
        return x.at[_gather_index(x, axes)].set(part, mode="drop", wrap_negative_indices=False)
    starts = [jnp.asarray(span.start, jnp.int32) for span in axes if isinstance(span, Span)]
    starts += [jnp.int32(0)] * (x.ndim - len(axes))
    return jax.lax.dynamic_update_slice(x, part, starts, allow_negative_indices=False)


def add_tile(x: Array, part: Array, *axes: Tokens) -> Array:
    """Add `part` where `slice_tile` would take it from. A token may be in several lists."""
    if any(isinstance(along, Gathered) for along in axes):
        return x.at[_gather_index(x, axes)].add(part, mode="drop", wrap_negative_indices=False)
    return update_tile(x, slice_tile(x, *axes) + part, *axes)


def _gather_index(x: Array, axes: tuple[Tokens, ...]) -> tuple[Array, ...]:
    """Index the axes up to the last gathered one. Such a tile holds every head, so later axes are taken whole."""
    last = max(axis for axis, along in enumerate(axes) if isinstance(along, Gathered))
    index = []
    for axis, along in enumerate(axes[: last + 1]):
        indices = along.indices()
        if x.shape[axis] == 1:
            indices = jnp.zeros((1, 1), jnp.int32)
        shape = [len(indices)] + [1] * last
        if axis > 0:
            shape[axis] = indices.shape[1]
        index.append(indices.reshape(shape))
    return tuple(index)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Tell whether an array of this shape broadcasts to the target."""
    if len(shape) > len(target):
        return False
    return all(size in (1, whole) for size, whole in zip(shape[::-1], target[::-1], strict=False))


def merge_batch(array: Array, batch: tuple[int, ...], kept: int) -> Array:
    """Merge the axes before the last `kept`, which broadcast to `batch`. If all examples share them, the size is 1."""
    array = jnp.expand_dims(array, range(len(batch) + kept - array.ndim))
    rest = array.shape[len(batch) :]
    if math.prod(array.shape[: len(batch)]) == 1:
        return array.reshape(1, *rest)
    return jnp.broadcast_to(array, (*batch, *rest)).reshape(math.prod(batch), *rest)
