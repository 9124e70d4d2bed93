"""Softmax self-attention: plain, beside a depthwise convolution, or with Kolmogorov-Arnold projections."""

import math
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.encodings import Encoding, NoEncoding
from rpe_jax.functional.attention import Options, front
from rpe_jax.nn.context import Context, Cursor
from rpe_jax.nn.kan import Basis, kan_layer
from rpe_jax.nn.layers import Dense, DepthwiseConv
from rpe_jax.nn.mixer import Kept, OneToken, Tokens
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers.base import HeadedMixer, positions_in, rotated


class KVCache(NamedTuple):
    """Rotated keys and their values, each `[batch, capacity, heads, head_dim]`."""

    keys: Array
    values: Array


class MultiHeadSelfAttention(HeadedMixer):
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
    non_causal_reason = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._set_heads(embed_dim, num_heads, positional)
        self._set_projections(lambda: Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs))

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        return self.output(self._attended(x, self.value(x), context, keep))

    def empty_state(self, batch: int, capacity: int) -> KVCache:
        shape = (batch, capacity, self.num_heads, self.head_dim)
        return KVCache(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def step(self, x: OneToken, state: KVCache, context: Context, cursor: Cursor) -> tuple[OneToken, KVCache]:
        def appended(cached: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(cached, new.astype(cached.dtype), cursor.offset, axis=1)

        layer, positional = self._folded(context)
        k = self._heads(layer.key(x))
        _, k = rotated(positional, k, k, context)
        cache = KVCache(appended(state.keys, k), appended(state.values, self._heads(self.value(x))))
        options = self._options()._replace(
            key_positions=cursor.key_positions,
            causal=True,
            query_offset=cursor.offset,
            window=cursor.window,
            keys_rotated=True,
            compute_dtype=self.value.dtype,
        )
        heads = front.attend(*_arguments(positional, self._heads(layer.query(x)), *cache, context, options)).output
        return self.output(heads.reshape(x.shape)), cache

    def logits(self, x: Tokens, context: Context) -> Float[Array, "batch heads tokens tokens"]:
        layer, positional = self._folded(context)
        q, k = self._heads(layer.query(x)), self._heads(layer.key(x))
        return front.attention_logits(*_arguments(positional, q, k, k, context, self._options()))

    def with_basis(self, basis: Array) -> Self | None:
        return self._with_based_weights(basis)

    def _options(self) -> Options:
        """How this layer scores a pair."""
        return Options()

    def _attended(self, x: Array, values: Array, context: Context, keep: int) -> Array:
        """The heads' outputs side by side, for the first `keep` tokens. A causal model keeps every token."""
        layer, positional = self._folded(context)
        q, k = self._heads(layer.query(x[:, :keep])), self._heads(layer.key(x))
        options = self._options()._replace(
            key_positions=context.positions,
            mask=context.mask,
            causal=context.causal,
            neighbourhood=None if context.neighbourhood is None else context.neighbourhood.radius(),
            compute_dtype=self.value.dtype,
        )
        heads = front.attend(*_arguments(positional, q, k, self._heads(values), context, options)).output
        return heads.reshape(len(x), keep, -1)


def _arguments(
    positional: PositionalModule | None, q: Array, k: Array, v: Array, context: Context, options: Options
) -> tuple[Encoding, front.Inputs]:
    """What the front of attention takes, for queries that are the context's first tokens."""
    if positional is None:
        return NoEncoding(), front.Inputs({}, q, k, v, None, options)
    return positional.encoding, positional._inputs(q, k, v, positions_in(context).first(q.shape[1]), options)


class HybridAttention(MultiHeadSelfAttention):
    """A patch gets output(balance * attention(x) + (1 - balance) * convolution(x)), and a class token attention alone.

    It needs the patches' grid, as in `layer(x, Positions.for_grid(height, width))`.

    Args:
        balance: attention's share, from 0 to 1.
        learned: learn the balance, through a sigmoid.
        convolve: with "values", the values are convolved and added without weights, which is CSWin's LePE.
        kernel_size: the convolution's side.
    """

    constrainable = False
    non_causal_reason = "its convolution reads the tokens on both sides"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        balance: float = 0.5,
        learned: bool = False,
        convolve: Literal["input", "values"] = "input",
        kernel_size: int = 3,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice("value of convolve", convolve, ("input", "values"))
        if not 0 <= balance <= 1 or (learned and balance in (0, 1)):
            raise UsageError(f"balance must be from 0 to 1, and strictly between them if learned; got {balance}.")
        if convolve == "values" and (learned or balance != 0.5):
            raise UsageError("convolve=values adds the two branches without a balance. Leave balance and learned out.")
        super().__init__(embed_dim, num_heads, positional=positional, dtype=dtype, rngs=rngs)
        self.convolution = DepthwiseConv(embed_dim, kernel_size, rngs=rngs)
        self.balance, self.convolve = balance, convolve
        self.balance_logit = nnx.Param(jnp.float32(math.log(balance / (1 - balance)))) if learned else None

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        values = self.value(x)
        far = self._attended(x, values, context, keep)
        prefix, near = self.convolution.on_patches(x if self.convolve == "input" else values, context, "hybrid")
        alone, far = far[:, : prefix.shape[1]], far[:, prefix.shape[1] :]
        near = near[:, : far.shape[1]]
        balance = self.balance if self.balance_logit is None else jax.nn.sigmoid(self.balance_logit[...])
        both = balance * far + (1 - balance) * near if self.convolve == "input" else far + near
        return self.output(jnp.concatenate([alone, both], axis=1))


class KANAttention(MultiHeadSelfAttention):
    """Softmax attention whose query, key, value and output layers are `KANLinear` or, with `basis="sine"`, `SineKAN`.

    The other options are those layers'. Once compiled, queries, keys and values share one evaluation of the splines.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        basis: Basis = "spline",
        grid_size: int | None = None,
        spline_order: int | None = None,
        grid_range: tuple[float, float] | None = None,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = {"grid_size": grid_size, "spline_order": spline_order, "grid_range": grid_range}
        self._set_heads(embed_dim, num_heads, positional)
        self._set_projections(lambda: kan_layer(basis, embed_dim, embed_dim, dtype, rngs, **options))

    def with_basis(self, basis: Array) -> None:
        """P is applied to each token, which costs little beside these layers."""
