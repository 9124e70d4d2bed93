"""Linear attention, plain or gated, causal or bidirectional. The causal forms run in chunks."""

import dataclasses
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.encodings import Dims, Encoding, Rotary, parts_of
from rpe_jax.functional import at_least_float32
from rpe_jax.nn.context import Context, Cursor
from rpe_jax.nn.layers import Dense, DepthwiseConv, RMSNorm
from rpe_jax.nn.mixer import Kept, OneToken, Tokens
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers.base import HeadedMixer, reading_order, rotated

_FEATURE_MAPS = {
    "elu": lambda x: jnp.where(x > 0, x + 1, jnp.exp(jnp.where(x > 0, 0, x))),  # elu + 1, without its cancellation
    "relu": jax.nn.relu,
    "softmax": jax.nn.softmax,
}
_GATE_RANK = 16
_GATE_TEMPERATURE = 16
# No exponent inside a chunk then exceeds 80, which float32 holds.
CHUNK = 16
LEAST_LOG_GATE = -5.0


class RunningSums(NamedTuple):
    """Over the tokens so far: the rotated keys times their values, and the keys."""

    products: Float[Array, "batch heads dim dim"]
    keys: Float[Array, "batch 1 heads dim"]


class LinearAttention(HeadedMixer):
    """o_i = phi(q_i) sum_j phi(k_j)^T v_j / (phi(q_i) . sum_j phi(k_j) + 1e-6), in time linear in the tokens.

    An encoding's P and rotation follow phi, in the numerator alone. That keeps it exactly relative, and P cannot fold.

    Args:
        feature_map: phi; "elu" is elu + 1.
        causal: each token reads those up to itself. A class token reads all.

    Source: Katharopoulos et al., Transformers are RNNs, arXiv 2006.16236.
    """

    hooks = frozenset({"rotate"})
    non_causal_reason = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        feature_map: Literal["elu", "relu", "softmax"] = "elu",
        causal: bool = False,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice("feature map", feature_map, _FEATURE_MAPS)
        self.feature_map, self.causal = feature_map, causal
        self._set_heads(embed_dim, num_heads, positional)
        self._set_projections(lambda: Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs))

    def accept(self, positional: PositionalModule) -> None:
        super().accept(positional)
        if self.feature_map == "relu" and "rotate" in positional.encoding.hooks:
            raise UsageError(
                "Under feature_map=relu the denominator can be 0 where a rotated numerator is not. With "
                f"{positional.encoding}, choose feature_map=elu or softmax."
            )

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        x, phi = context.without_padding(x), _FEATURE_MAPS[self.feature_map]
        layers = (self.query(x if self.causal else x[:, :keep]), self.key(x), self.value(x))
        q, k, v = (at_least_float32(self._heads(each)) for each in layers)
        q, k = phi(q), context.without_padding(phi(k))
        rotated_q, rotated_k = rotated(self.positional or context.positional, q, k, context)
        if self.causal:
            there, back, _ = reading_order(context, x.shape[1], middle=False)
            sums = back(gated_attention(there(rotated_q), there(rotated_k), there(v), jnp.zeros_like(k)))
            keys = back(jnp.cumsum(there(k), axis=1))
        else:
            sums, keys = summarised(rotated_q, rotated_k, v), k.sum(axis=1, keepdims=True)
        mixed = sums / ((q * keys).sum(axis=-1, keepdims=True) + 1e-6)
        return self.output(mixed[:, :keep].reshape(len(x), keep, -1))

    def empty_state(self, batch: int, capacity: int) -> RunningSums:
        return RunningSums(
            jnp.zeros((batch, self.num_heads, self.head_dim, self.head_dim), jnp.float32),
            jnp.zeros((batch, 1, self.num_heads, self.head_dim), jnp.float32),
        )

    def step(self, x: OneToken, state: RunningSums, context: Context, cursor: Cursor) -> tuple[OneToken, RunningSums]:
        phi = _FEATURE_MAPS[self.feature_map]
        q, k, v = (at_least_float32(self._heads(layer(x))) for layer in (self.query, self.key, self.value))
        q = phi(q)
        k = phi(k)
        rotated_q, rotated_k = rotated(self.positional or context.positional, q, k, context)
        sums, products = gated_step(state.products, rotated_q, rotated_k, v, jnp.zeros_like(k))
        keys = state.keys + k
        mixed = sums / ((q * keys).sum(axis=-1, keepdims=True) + 1e-6)
        return self.output(mixed.reshape(x.shape)), RunningSums(products, keys)


def summarised(
    q: Float[Array, "batch queries heads dim"], k: Float[Array, "batch keys heads dim"], v: Array
) -> Float[Array, "batch queries heads dim"]:
    """q (k^T v) in each head, which is (q k^T) v without the matrix of queries x keys."""
    return (q.swapaxes(1, 2) @ (k.transpose(0, 2, 3, 1) @ v.swapaxes(1, 2))).swapaxes(1, 2)


class GatedLinearAttention(HeadedMixer):
    """Linear attention whose state decays, channel by channel, at rates that each token chooses.

    Keys and queries are half as wide as the model, and so must be an encoding's heads. Under a rotation the two
    channels of a pair share one gate, which keeps it exactly relative.

    Args:
        causal: the language model's layer, in which a class token reads all. Otherwise ViG-T's, in both directions.
        convolution: whether ViG's layer starts with its depthwise convolution, which needs the patches' grid.

    Sources: Yang et al., arXiv 2312.06635; Liao et al., ViG, arXiv 2405.18425.
    """

    hooks = frozenset({"rotate"})
    non_causal_reason = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        convolution: bool = True,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        def dense(inputs: int, outputs: int, use_bias: bool = False) -> Dense:
            bound = 2**-2.5 * (6 / (inputs + outputs)) ** 0.5
            return Dense(inputs, outputs, use_bias=use_bias, bound=bound, dtype=dtype, rngs=rngs)

        self._set_heads(embed_dim, num_heads, positional)
        self.causal = causal
        self.convolution = DepthwiseConv(embed_dim, use_bias=False, rngs=rngs) if convolution and not causal else None
        self.query, self.key = dense(embed_dim, embed_dim // 2), dense(embed_dim, embed_dim // 2)
        self.value, self.output = dense(embed_dim, embed_dim), dense(embed_dim, embed_dim)
        self.decay_down = dense(embed_dim, _GATE_RANK)
        self.decay_up = dense(_GATE_RANK, embed_dim // 2 if causal else embed_dim, use_bias=True)
        self.gate = dense(embed_dim, embed_dim, use_bias=not causal)
        self.norm = RMSNorm(embed_dim // num_heads, epsilon=1e-5)
        self.local_norm = None if causal else RMSNorm(embed_dim // num_heads, epsilon=1e-5)

    @classmethod
    def encoding_dims(cls, dims: Dims) -> Dims:
        if dims.head_dim % 2:
            raise UsageError(f"gla halves its heads for queries and keys, but they are {dims.head_dim} channels wide.")
        return dataclasses.replace(dims, head_dim=dims.head_dim // 2)

    def with_basis(self, basis: Array) -> Self:
        return self._with_based_weights(basis)

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        x = context.without_padding(x)
        if self.convolution is not None:
            prefix, near = self.convolution.on_patches(x, context, "gla, unless convolution=false,")
            x = jnp.concatenate([prefix, jax.nn.silu(near)], axis=1)
        mixed, x = self.norm(self._scanned(x, context)[:, :keep]), x[:, :keep]
        if self.local_norm is None:
            return self.output(mixed.reshape(x.shape) * jax.nn.silu(self.gate(x)))
        share = self._heads(jax.nn.sigmoid(self.gate(x)))
        return self.output(jax.nn.silu(share * mixed + (1 - share) * self.local_norm(self._heads(x))).reshape(x.shape))

    def empty_state(self, batch: int, capacity: int) -> Float[Array, "batch heads key_dim value_dim"]:
        return jnp.zeros((batch, self.num_heads, self.head_dim, 2 * self.head_dim), jnp.float32)

    def step(self, x: OneToken, state: Array, context: Context, cursor: Cursor) -> tuple[OneToken, Array]:
        q, k, v, gates = self._projected(x, context)
        mixed, state = gated_step(state, q, k, v, gates[:, :, 0])
        return self.output(self.norm(mixed).reshape(x.shape) * jax.nn.silu(self.gate(x))), state

    def _projected(self, x: Array, context: Context) -> tuple[Array, Array, Array, Array]:
        """Return the rotated queries and keys, the values, and the logarithms of each direction's gates."""
        layer, positional = self._folded(context)
        q, k, v = (at_least_float32(self._heads(each(x))) for each in (layer.query, layer.key, self.value))
        q, k = rotated(positional, q * self.head_dim**-0.5, context.without_padding(k), context)
        logits = at_least_float32(self.decay_up(self.decay_down(x))).reshape(*x.shape[:2], -1, *q.shape[2:])
        if positional is not None and "rotate" in positional.encoding.hooks:
            logits = logits @ _tying(positional.encoding, self.head_dim).astype(logits.dtype)
        return q, k, v, context.without_padding(jax.nn.log_sigmoid(logits) / _GATE_TEMPERATURE)

    def _scanned(self, x: Array, context: Context) -> Float[Array, "batch tokens heads value_dim"]:
        q, k, v, gates = self._projected(x, context)
        if self.causal:
            there, back, _ = reading_order(context, x.shape[1], middle=False)
            return back(gated_attention(there(q), there(k), there(v), there(gates[:, :, 0])))
        pairs = (q, q), (k, k), (v, v), (gates[:, :, 0], gates[:, :, 1])
        both = gated_attention(*(jnp.concatenate([forward, backward[:, ::-1]]) for forward, backward in pairs))
        return (both[: len(x)] + both[len(x) :, ::-1]) / 2


def _tying(encoding: Encoding, channels: int) -> np.ndarray:
    """The matrix that averages over channels which rotate into each other: pairs or, if those are not known, all."""
    linked = np.eye(channels)
    for part in (part for part in parts_of(encoding) if "rotate" in part.hooks):
        if not isinstance(part, Rotary):
            return np.full((channels, channels), 1 / channels)
        paired = np.arange(channels)[part._channels(channels)]
        if part.layout == "interleaved":
            linked[paired, paired.reshape(-1, 2)[:, ::-1].ravel()] = 1
        else:
            linked[paired, np.roll(paired, len(paired) // 2)] = 1
    return linked / linked.sum(axis=0)


def gated_attention(
    q: Float[Array, "batch tokens heads key_dim"],
    k: Float[Array, "batch tokens heads key_dim"],
    v: Float[Array, "batch tokens heads value_dim"],
    log_gate: Float[Array, "batch tokens heads key_dim"],
) -> Float[Array, "batch tokens heads value_dim"]:
    """o_t = q_t S_t, where S_t = diag(exp g_t) S_(t-1) + k_t^T v_t and g is `log_gate`, at most 0 and clamped at -5.

    Source: Yang et al., Gated Linear Attention Transformers, arXiv 2312.06635.
    """
    batch, tokens, heads, _ = q.shape
    count = -(-tokens // CHUNK)
    size = -(-tokens // count)  # the least padding

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, count * size - tokens), (0, 0), (0, 0)))
        return x.reshape(batch, count, size, heads, -1).transpose(1, 0, 3, 2, 4)

    q, k, v = chunked(q), chunked(k), chunked(v)
    decay = jnp.cumsum(chunked(jnp.where(log_gate < LEAST_LOG_GATE, LEAST_LOG_GATE, log_gate)), axis=-2)
    half = decay[..., -1:, :] / 2
    # Both factors are measured from the middle of the chunk's decay.
    q, k, rest = q * jnp.exp(decay - half), k * jnp.exp(half - decay), jnp.exp(half)
    outputs = jnp.tril(q @ k.mT) @ v
    if count > 1:

        def carry(state: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            return chunk[0] * state + chunk[1], state

        added = (k * rest).mT @ v
        _, incoming = jax.lax.scan(carry, jnp.zeros_like(added[0]), ((rest * rest).mT, added))
        outputs += (q * rest) @ incoming
    return outputs.transpose(1, 0, 3, 2, 4).reshape(batch, count * size, heads, -1)[:, :tokens]


def gated_step(
    state: Float[Array, "batch heads key_dim value_dim"],
    q: Float[Array, "batch 1 heads key_dim"],
    k: Float[Array, "batch 1 heads key_dim"],
    v: Float[Array, "batch 1 heads value_dim"],
    log_gate: Float[Array, "batch 1 heads key_dim"],
) -> tuple[Float[Array, "batch 1 heads value_dim"], Float[Array, "batch heads key_dim value_dim"]]:
    """Return `gated_attention`'s o_t and S_t for one token, given S_(t-1)."""
    decay = jnp.exp(jnp.maximum(log_gate[:, 0], LEAST_LOG_GATE))
    state = decay[..., None] * state + k[:, 0, :, :, None] * v[:, 0, :, None, :]
    return (q[:, 0, :, :, None] * state).sum(axis=-2)[:, None], state
