"""The logits of a tile, its weights, and the online softmax that joins tiles."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rpe_jax.functional._cpu import contract
from rpe_jax.functional.attention.biases import Bias
from rpe_jax.functional.attention.masks import ArrayMask, Band, Dropout, IndexMask, Mask, Radius
from rpe_jax.functional.attention.tiles import Tile
from rpe_jax.functional.precision import EXACT

# Given queries and keys, each [batch, heads, tokens, head_dim]: their scores, in place of the dot product.
ScoreFunction = Callable[[Array, Array], Array]


class Attended(NamedTuple):
    """What a back end returns. A query that sees no key has zeros, and a log-sum-exp of minus infinity."""

    output: Array  # [batch, queries, heads, value_dim]
    lse: Array  # [batch, queries, heads]

    def with_sinks(self, sinks: Array) -> "Attended":
        """Let a logit for each head, which has no value, join the softmax."""
        sinks = sinks.astype(self.lse.dtype)[None, None, :, None]
        lse = self.lse[..., None]
        row_max = jax.lax.stop_gradient(jnp.maximum(lse, sinks).clip(jnp.finfo(lse.dtype).min))
        weight = jnp.exp(lse - row_max)
        return Sums(self.output * weight, weight + jnp.exp(sinks - row_max), row_max).attended()


class Sums(NamedTuple):
    """The state of an online softmax: sums over some keys, with the weights exp(logit - row_max)."""

    numerator: Array  # [batch, queries, heads, value_dim]
    denominator: Array  # [batch, queries, heads, 1]
    row_max: Array  # likewise. It is finite, and it cancels, so it has no derivative

    def merged(self, other: Self) -> "Sums":
        """The sums over the keys of both."""
        row_max = jnp.maximum(self.row_max, other.row_max)
        own_gain = jnp.exp(self.row_max - row_max)
        other_gain = jnp.exp(other.row_max - row_max)
        numerator = own_gain * self.numerator + other_gain * other.numerator
        return Sums(numerator, own_gain * self.denominator + other_gain * other.denominator, row_max)

    def attended(self) -> Attended:
        sees_nothing = self.denominator == 0
        denominator = jnp.where(sees_nothing, 1, self.denominator)
        # As a product: the sum in its gradient is then up to ten times faster on a CPU.
        output = jnp.einsum("bqhd,bqh->bqhd", self.numerator, (1 / denominator)[..., 0], precision=EXACT)
        lse = jnp.where(sees_nothing, -jnp.inf, self.row_max + jnp.log(denominator))
        return Attended(output, lse[..., 0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Visibility:
    """Which keys each query sees. The rules under which whole tiles are skipped have fields of their own."""

    band: Band | None = None
    index_mask: IndexMask | None = None
    radius: Radius | None = None
    key_padding: ArrayMask | None = None
    others: tuple[Mask, ...] = ()

    @property
    def rules(self) -> list[Mask]:
        rules = [self.band, self.index_mask, self.radius, self.key_padding, *self.others]
        return [rule for rule in rules if rule is not None]

    def visible(self, tile: Tile) -> Array | None:
        """Return which pairs of a tile pass every rule, or None if there is no rule."""
        visible = None
        for own in [*(rule.visible(tile) for rule in self.rules), *tile.counted]:
            visible = own if visible is None else visible & own
        return visible


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring:
    """How a query and a key give a weight.

    Attributes:
        scale: multiplies their dot product.
        score_fn: replaces the dot product. It is a `jax.tree_util.Partial` that holds its parameters.
        softcap: the scaled product s becomes softcap * tanh(s / softcap).
        biases: are added after that.
        compute_dtype: the half-precision type to which the operands of matrix products may be rounded.
    """

    scale: float | Array
    score_fn: ScoreFunction | None = None
    softcap: float | Array | None = None
    biases: tuple[Bias, ...] = ()
    visibility: Visibility
    dropout: Dropout | None = None
    compute_dtype: DTypeLike | None = dataclasses.field(default=None, metadata={"static": True})

    def logits(self, q: Array, k: Array, tile: Tile) -> Array:
        """Return a tile's logits, which are minus infinity where a key is hidden.

        Its queries and keys are [batch, tokens, heads, head_dim], and the logits [batch, heads, queries, keys].
        """
        queries, keys = q.swapaxes(1, 2), k.swapaxes(1, 2)
        if self.score_fn is None:
            logits = self._product((queries * self.scale).astype(q.dtype), keys, "bhqd,bhkd->bhqk")
        else:
            logits = self.scale * self.score_fn(queries, keys)
        if self.softcap is not None:
            logits = (self.softcap * jnp.tanh(logits / self.softcap)).astype(logits.dtype)
        for bias in self.biases:
            logits += bias.term(q, tile).astype(logits.dtype)
        visible = self.visibility.visible(tile)
        if visible is None:
            return logits
        return jnp.where(visible, logits, -jnp.inf)

    def sums(self, logits: Array, v: Array, tile: Tile, row_max: Array | None = None) -> Sums:
        """Weigh a tile's values, relative to a given `row_max` or else to the tile's own."""
        if row_max is None:
            lowest = jnp.finfo(logits.dtype).min
            row_max = jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True, initial=lowest).swapaxes(1, 2)
        weights = jnp.exp(logits - row_max.swapaxes(1, 2))
        denominator = weights.sum(axis=-1, keepdims=True)
        if self.dropout is not None:
            weights = self.dropout.apply(weights, tile).astype(logits.dtype)
        numerator = self._product(weights, v.swapaxes(1, 2), "bhqk,bhkd->bhqd")
        return Sums(numerator.swapaxes(1, 2), denominator.swapaxes(1, 2), row_max)

    def _product(self, a: Array, b: Array, formula: str) -> Array:
        """Multiply head by head. Each head of b serves a run of adjacent heads of a, and is not copied for them."""
        batch, heads, rows, inner = a.shape
        groups = b.shape[1]
        stacked = a.reshape(batch, groups, heads // groups * rows, inner)
        result = contract(formula, stacked, b, self.compute_dtype)
        return result.reshape(batch, heads, rows, result.shape[-1])
