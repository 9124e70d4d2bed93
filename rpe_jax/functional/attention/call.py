"""A call of attention as every back end gets it: the caller's own arrays, and terms that say what they are."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpe_jax.functional._cpu import stored
from rpe_jax.functional.attention.masks import ArrayMask, Band
from rpe_jax.functional.attention.scoring import Scoring, Sums
from rpe_jax.functional.attention.tiles import Origin, Span, Tile, Tokens, slice_tile
from rpe_jax.functional.orthogonal import apply_basis
from rpe_jax.functional.positions import Positions
from rpe_jax.functional.precision import at_least_float32
from rpe_jax.functional.rotary import Layout, apply_rope

# A longer KV cache is read in tiles, up to where it is filled.
LONGEST_WHOLE_CACHE = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PairRotation:
    """The form of all commuting rotary encodings: a basis, a gain, and then a rotation of pairs of channels.

    Attributes:
        positions: what the frequencies multiply.
        frequencies: [#groups, pairs, coords]. A group is a run of adjacent heads.
        basis: the orthogonal matrix P, in any shape that `apply_basis` takes.
        gains: a factor for each channel.
        offset: the first channel that rotates.
        heads: the query heads of the whole layer, which `on_tile` needs.
    """

    positions: Positions
    frequencies: Array
    basis: Array | None = None
    gains: tuple[float, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    offset: int = dataclasses.field(metadata={"static": True})
    heads: int = dataclasses.field(default=0, metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        """Encode an array [*batch, tokens, heads, head_dim], in float32 or wider."""
        x = at_least_float32(x)
        if self.basis is not None:
            x = apply_basis(self.basis, x)
        if self.gains is not None:
            x *= jnp.expand_dims(jnp.asarray(self.gains, x.dtype), range(x.ndim - 1))
        if not self.offset:
            return apply_rope(x, self.positions, self.frequencies, layout=self.layout)
        skipped, rest = jnp.split(x, [self.offset], axis=-1)
        rest = apply_rope(rest, self.positions, self.frequencies, layout=self.layout)
        return jnp.concatenate([skipped, rest], axis=-1)

    def mixes_heads(self, head_dim: int) -> bool:
        """Tell whether P acts across the heads, so that no tile can encode some of them alone."""
        return self.basis is not None and self.basis.shape[-1] != head_dim

    def on_tile(self, x: Array, examples: Span, tokens: Tokens, heads: Span) -> Array:
        """Encode a tile's queries, or its keys, each of whose heads serves some of these query heads."""
        values = slice_tile(self.positions.values, examples, tokens)
        own = dataclasses.replace(self, positions=dataclasses.replace(self.positions, values=values, prefix=0))
        if heads.size == self.heads:
            return own(x)
        return own.for_heads(heads, x.shape[2])(x)

    @property
    def groups(self) -> list[int]:
        """How many sets of frequencies there are, and how many bases."""
        return [len(x) for x in (self.frequencies, self.basis) if x is not None and x.ndim == 3]

    def for_heads(self, heads: Span, groups: int) -> Self:
        """Return the rotation of only these query heads, as so many groups."""
        if heads.size == self.heads and set(self.groups) <= {1, groups}:
            return self
        first_heads = heads.start + jnp.arange(groups) * (heads.size // groups)

        def own(x: Array | None) -> Array | None:
            if x is None or x.ndim == 2 or len(x) == 1:
                return x
            return x[first_heads // (self.heads // len(x))]

        return dataclasses.replace(self, frequencies=own(self.frequencies), basis=own(self.basis), heads=heads.size)


class Sizes(NamedTuple):
    """The sizes of one device's part of a call."""

    batch: int
    heads: int
    queries: int
    keys: int
    kv_heads: int
    head_dim: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """Queries, keys and values, each [batch, tokens, heads, head_dim], unrotated and in the caller's dtype.

    The arrays may be one device's part. The terms always describe the whole call, and tiles count over it.

    Attributes:
        real_keys: False at padding and at the unfilled end of a KV cache, where keys and values may hold NaN.
        origin: where this device's part begins.
        ring_axis: the mesh axis around which the other keys lie.
        needs_lse: whether anything reads the log-sum-exp.
    """

    q: Array
    k: Array
    v: Array
    scoring: Scoring
    query_rotation: PairRotation | None = None
    key_rotation: PairRotation | None = None
    real_keys: ArrayMask | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)
    ring_axis: Hashable | None = dataclasses.field(default=None, metadata={"static": True})
    needs_lse: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def sizes(self) -> Sizes:
        batch, queries, heads, head_dim = self.q.shape
        return Sizes(batch, heads, queries, self.k.shape[1], self.k.shape[2], head_dim)

    @property
    def whole_tile(self) -> Tile:
        return Tile.whole(*self.sizes[:4]).shifted(self.origin)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the softmax and of the result."""
        if jnp.float64 in (self.q.dtype, self.k.dtype, self.v.dtype):
            return jnp.dtype(jnp.float64)
        return jnp.dtype(jnp.float32)

    @property
    def known_band(self) -> Band | None:
        """The band, if nothing in it is traced and each query has an index among the keys."""
        band = self.scoring.visibility.band
        if band is None or not all(isinstance(leaf, int) for leaf in jax.tree.leaves((band, self.origin.query))):
            return None
        return band if 0 <= band.offset <= self.sizes.keys - self.sizes.queries else None

    @property
    def key_mask(self) -> Array:
        """[#batch, keys], False where `real_keys` is."""
        if self.real_keys is None:
            return jnp.ones((1, self.sizes.keys), bool)
        return self.real_keys.visible(self.whole_tile)[:, 0, 0]

    @property
    def may_skip_keys(self) -> bool:
        """Whether a long KV cache could be read in part."""
        visibility = self.scoring.visibility
        has_window = visibility.band is not None and visibility.band.window is not None
        has_rule = has_window or self.real_keys is not None or visibility.index_mask is not None
        return has_rule and self.sizes.keys > LONGEST_WHOLE_CACHE

    def with_encoded_queries(self, tile: Tile) -> Self:
        """Widen and rotate the queries, which are those of this tile."""
        q = self.q
        if self.query_rotation is not None:
            q = self.query_rotation.on_tile(q, tile.examples, tile.queries, tile.heads)
        return dataclasses.replace(self, q=q.astype(self.dtype), query_rotation=None)

    def with_encoded_keys(self, tile: Tile) -> Self:
        """Widen and rotate the keys, and put zeros in those that are not real: a weight of 0 would not stop a NaN."""
        k, v = self.k, self.v
        if self.real_keys is not None:
            real = self.real_keys.visible(tile)[:, 0, 0, :, None, None]
            k = jnp.where(real, k, 0)
            v = jnp.where(real, v, 0)
        if self.key_rotation is not None:
            if tile.keys.size < self.key_rotation.positions.values.shape[1] and self.ring_axis is None:
                k = stored(k)
            k = self.key_rotation.on_tile(k, tile.examples, tile.keys, tile.heads)
        k = k.astype(self.dtype)
        v = v.astype(self.dtype)
        return dataclasses.replace(self, k=k, v=v, key_rotation=None, real_keys=None)

    def encoded(self, tile: Tile) -> Self:
        return self.with_encoded_queries(tile).with_encoded_keys(tile)

    def logits(self, tile: Tile) -> Array:
        """Return the logits, [batch, heads, queries, keys], when the arrays are those of this tile."""
        call = self.encoded(tile)
        return call.scoring.logits(call.q, call.k, tile)

    def sums(self, tile: Tile, row_max: Array | None = None) -> Sums:
        """Return the softmax's sums, when the arrays are those of this tile."""
        call = self.encoded(tile)
        return call.scoring.sums(call.logits(tile), call.v, tile, row_max)
