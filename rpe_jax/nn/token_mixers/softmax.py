"""Softmax self-attention."""

from typing import Self

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax.functional.basis import apply_basis
from rpe_jax.nn.attend import BiasFunction, attend, attention_logits
from rpe_jax.nn.context import Context
from rpe_jax.nn.layers import Dense
from rpe_jax.nn.mixer import TokenMixer
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.views import replaced


class MultiHeadSelfAttention(TokenMixer):
    """Softmax attention with any encoding's rotation and bias. A basis P is folded into the weights.

    Example:
        >>> import jax.numpy as jnp, rpe_jax
        >>> rngs = nnx.Rngs(0)
        >>> cayley = PositionalModule("cayley", rpe_jax.Dims(num_heads=2, head_dim=8, coords=2), rngs=rngs)
        >>> attention = MultiHeadSelfAttention(16, 2, positional=cayley, rngs=rngs)
        >>> attention(jnp.ones((1, 6, 16)), rpe_jax.grid_positions(2, 3)).shape
        (1, 6, 16)
    """

    hooks = frozenset({"rotate", "bias"})
    constrainable = True

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads, self.head_dim = num_heads, head_width(embed_dim, num_heads)
        if positional is not None:
            if not isinstance(positional, PositionalModule):
                raise UsageError(f"positional must be a PositionalModule(spec, dims, rngs=rngs), got {positional!r}.")
            dims = positional.dims
            if (dims.num_heads, dims.kv_heads, dims.head_dim) != (num_heads, num_heads, self.head_dim):
                raise UsageError(f"This layer has {num_heads} heads of width {self.head_dim}; its encoding has {dims}.")
        self.positional = nnx.data(positional)
        self.query = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)
        self.key = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)
        self.value = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)
        self.output = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)

    def mix(
        self, x: Float[Array, "batch tokens width"], context: Context, keep: int
    ) -> Float[Array, "batch keep width"]:
        q, k, bias = self._encoded(x, context, keep)
        positions = context.positions.first(keep) if context.positions and bias else None
        v = self._heads(self.value(x))
        mixed = attend(q, k, v, mask=context.mask, bias=bias, positions=positions, neighbourhood=context.neighbourhood)
        return self.output(mixed.reshape(len(x), keep, -1))

    def logits(
        self, x: Float[Array, "batch tokens width"], context: Context
    ) -> Float[Array, "batch heads tokens tokens"]:
        q, k, bias = self._encoded(x, context, x.shape[1])
        term = bias(q, context.positions) if context.positions and bias else None
        return attention_logits(q.swapaxes(1, 2), k.swapaxes(1, 2), term)

    def _encoded(self, x: Array, context: Context, keep: int) -> tuple[Array, Array, BiasFunction | None]:
        """The first `keep` queries and all keys, rotated, and the encoding's term for their logits."""
        layer, positional = self, self.positional or context.positional
        if positional is not None and (folded := positional.fold()):
            layer, positional = self.with_basis(folded[0]), folded[1]
        q, k = self._heads(layer.query(x[:, :keep])), self._heads(layer.key(x))
        if positional is None:
            return q, k, None

        positions = context.positions
        if positions is None:
            raise UsageError("This layer has an encoding, so it needs the tokens' positions: layer(x, positions).")
        bias = (lambda q, at: positional.bias(q, at, positions)) if "bias" in positional.encoding.hooks else None
        return *positional(q, k, positions.first(keep), positions), bias

    def with_basis(self, basis: Array) -> Self:
        def fold(weights: nnx.Param) -> nnx.Param:
            return nnx.Param(apply_basis(basis, self._heads(weights[...])).reshape(weights.shape))

        def folded(dense: Dense) -> Dense:
            assert dense.bias is not None
            return replaced(dense, kernel=fold(dense.kernel), bias=fold(dense.bias))

        return replaced(self, query=folded(self.query), key=folded(self.key))

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)


def head_width(embed_dim: int, num_heads: int) -> int:
    """The channels in one head."""
    if num_heads < 1 or embed_dim % num_heads:
        raise UsageError(f"num_heads={num_heads} must divide embed_dim={embed_dim}. Change one of them.")
    return embed_dim // num_heads
