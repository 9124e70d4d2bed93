"""Terms that are added to the logits. Each is a pytree that answers for one tile."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rpe_jax.functional._cpu import mix_planes
from rpe_jax.functional.attention.tiles import Gathered, PerExample, Span, Tile, Tokens, slice_tile
from rpe_jax.functional.positions import Positions, is_prefix
from rpe_jax.functional.precision import nan_unless

# Takes queries [*batch, queries, heads, head_dim], their positions and the keys' positions, as `Encoding.bias` does.
BiasFunction = Callable[[Array, Positions, Positions], Array | None]

# The Gaussians are summed a few at a time, so that no array holds all of them for every pair.
_GROUP = 4


class Bias(Protocol):
    def term(self, q: Array, tile: Tile) -> Array:
        """Return an array that broadcasts to the tile's logits, and has all four axes.

        The tile holds all the heads of its device, and `q` is its queries, [batch, queries, heads, head_dim].
        """
        ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArrayBias(PerExample):
    """A bias that is given as an array, [#batch, #heads, #queries, #keys]."""

    values: Array

    def term(self, q: Array, tile: Tile) -> Array:
        return slice_tile(self.values, *tile.axes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PositionBias:
    """A bias that is worked out from the positions, for one tile at a time.

    Attributes:
        function: a `DistanceFunction`, which a kernel can fuse, or a `jax.tree_util.Partial` with its parameters.
        queries: the queries' positions, [#batch, tokens, coords].
        keys: the keys' positions.
        heads: of the whole layer.
        reads_queries: whether the function needs more of the queries than their shape.
    """

    function: BiasFunction
    queries: Positions
    keys: Positions
    heads: int = dataclasses.field(metadata={"static": True})
    reads_queries: bool = dataclasses.field(metadata={"static": True})

    def term(self, q: Array, tile: Tile) -> Array:
        rows, own_rows = _behind_prefix(self.queries, tile.examples, tile.queries)
        columns, own_columns = _behind_prefix(self.keys, tile.examples, tile.keys)
        queries = jnp.zeros((q.shape[0], rows.values.shape[-2], self.heads, q.shape[-1]), q.dtype)
        if self.reads_queries:
            queries = _placed(q, queries, own_rows)
        term = jnp.asarray(self.function(queries, rows, columns))
        term = jnp.expand_dims(term, range(4 - term.ndim))
        for axis, own in enumerate([tile.heads, own_rows, own_columns], 1):
            term = _taken(term, own, axis)
        return term


def _behind_prefix(positions: Positions, examples: Span, tokens: Tokens) -> tuple[Positions, Tokens]:
    """Return positions that hold a tile's tokens, and where in them these lie.

    The number of prefix tokens is static, but which of them a tile holds is not. So its tokens are put behind all the
    prefix tokens, and those that are among them are read from there.
    """
    prefix = positions.prefix
    if isinstance(tokens, Span) and prefix + tokens.size >= positions.values.shape[1]:
        values = slice_tile(positions.values, examples)
        return _with_values(positions, values), tokens
    if prefix == 0:
        return _with_values(positions, slice_tile(positions.values, examples, tokens)), Span(0, tokens.size)
    if isinstance(tokens, Span):
        body = Span(jnp.maximum(tokens.start, prefix), tokens.size)
        own = Span(jnp.minimum(tokens.start, prefix), tokens.size)
    else:
        indices = tokens.indices()
        body = Gathered(jnp.maximum(indices, prefix))
        own = Gathered(jnp.where(indices < prefix, indices, Span(prefix, tokens.size).indices()))
    values = slice_tile(positions.values, examples, body)
    first = slice_tile(positions.values[:, :prefix], examples)
    first = jnp.broadcast_to(first, (values.shape[0], *first.shape[1:]))
    return _with_values(positions, jnp.concatenate([first, values], axis=1)), own


def _with_values(positions: Positions, values: Array) -> Positions:
    """Positions that all examples share get no batch axis."""
    return dataclasses.replace(positions, values=values[0] if values.shape[0] == 1 else values)


def _placed(q: Array, room: Array, own: Tokens) -> Array:
    if room.shape == q.shape:
        return q
    if isinstance(own, Span):
        return jax.lax.dynamic_update_slice_in_dim(room, q, own.start, axis=1)
    return room.at[jnp.arange(len(q))[:, None], own.indices()].set(q)


def _taken(term: Array, own: Tokens, axis: int) -> Array:
    if term.shape[axis] in (1, own.size):
        return term
    if isinstance(own, Span):
        return jax.lax.dynamic_slice_in_dim(term, own.start, own.size, axis)
    indices = jnp.moveaxis(own.indices()[:, None, None], -1, axis)
    return jnp.take_along_axis(term, indices, axis, mode="promise_in_bounds")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DistanceFunction:
    """A weighted sum of Gaussians of the Euclidean distance, less a slope times it. A prefix token gets no bias.

    Attributes:
        slopes: [heads].
        weights: [heads, gaussians], or None. Gaussian i has its centre at i spacings, and a deviation of one.
        inverse_spacing: spacings in a unit of distance.
        causal: also mask the keys at later positions.
    """

    slopes: Array
    weights: Array | None = None
    inverse_spacing: float = dataclasses.field(default=1.0, metadata={"static": True})
    causal: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, q: Array, queries: Positions, keys: Positions) -> Array:
        values = [jnp.expand_dims(each.values, range(q.ndim - 1 - each.values.ndim)) for each in (queries, keys)]
        queries = dataclasses.replace(queries, values=values[0])
        keys = dataclasses.replace(keys, values=values[1])
        has_prefix = is_prefix(queries)[..., :, None] | is_prefix(keys)[..., None, :]
        distance = _pair_distances(queries.values, keys.values, has_prefix)[..., None, :, :]
        bias = -_before_pairs(self.slopes, distance) * distance
        if self.weights is not None:
            learned = _sum_of_gaussians(self.weights, distance * self.inverse_spacing)
            bias += jnp.where(has_prefix[..., None, :, :], 0, learned)
        bias = bias.astype(q.dtype)
        if self.causal:
            return hide_future(bias, queries, keys)
        return bias


def _pair_distances(queries: Array, keys: Array, has_prefix: Array) -> Float[Array, "*batch queries keys"]:
    """A distance is 0 for a pair with a prefix token, and NaN where a position is not finite."""
    steps = [keys[..., None, :, axis] - queries[..., :, None, axis] for axis in range(keys.shape[-1])]
    squared = jnp.asarray(sum(step**2 for step in steps))
    # The square root's gradient at 0 is infinite, so keep 0 out of it.
    zero = (squared == 0) | has_prefix
    distance = jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))
    return nan_unless(jnp.isfinite(squared), distance)


def _sum_of_gaussians(weights: Array, distance: Array) -> Array:
    centres = np.arange(weights.shape[1])
    groups = [slice(start, start + _GROUP) for start in range(0, len(centres), _GROUP)]
    return jnp.asarray(sum(_weighted_gaussians(weights[:, group], centres[group], distance) for group in groups))


@jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
def _weighted_gaussians(weights: Array, centres: ArrayLike, distance: Array) -> Array:
    gaussians = jnp.exp(-0.5 * (distance - _before_pairs(centres, distance)) ** 2)
    return mix_planes(weights, gaussians)


def _before_pairs(values: ArrayLike, like: Array) -> Array:
    """Lay a list along the axis that comes before those of the queries and the keys."""
    return jnp.asarray(values, like.dtype).reshape(*[1] * (like.ndim - 3), -1, 1, 1)


def hide_future(
    bias: Float[Array, "*batch heads queries keys"], queries: Positions, keys: Positions
) -> Float[Array, "*batch heads queries keys"]:
    """Mask the keys at later positions than their query.

    Prefix tokens read every token, so other tokens must not read them: the future would leak through. The mask is
    finite, and half the dtype's range, so that adding another mask or bias gives no NaN.
    """
    later = keys.values[..., None, :, 0] > queries.values[..., :, None, 0]
    hidden = (later | is_prefix(keys)[..., None, :]) & ~is_prefix(queries)[..., :, None]
    return jnp.where(hidden[..., None, :, :] & ~jnp.isnan(bias), jnp.finfo(bias.dtype).min / 2, bias).astype(bias.dtype)
