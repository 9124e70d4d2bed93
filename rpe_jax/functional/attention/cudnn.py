"""cuDNN's fused attention for NVIDIA GPUs, through `jax.nn.dot_product_attention`.

A key mask and causal ALiBi go in as extra channels of the queries and keys.
"""

import concurrent.futures
import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from rpe_jax.functional.attention.biases import Bias, DistanceFunction, PositionBias
from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.fused import FusedKernel, leaf_indices, on_each_device, padded, without_lse
from rpe_jax.functional.attention.reduction import Leaves
from rpe_jax.functional.attention.scoring import Attended, Visibility
from rpe_jax.functional.attention.tiled import tiled_attention
from rpe_jax.functional.attention.tiles import slice_tile
from rpe_jax.functional.attention.tiling import is_decoding
from rpe_jax.functional.sharding import may_be_sharded, varying_alike

# The logit of a hidden key. A kernel's backward pass could round a far lower one, less its log-sum-exp, to infinity.
_HIDDEN = -(2.0**24)
# A float32 logit of this size is still right to 0.004, which is what bfloat16 makes of a logit of 2.
_LARGEST_BIAS = 2.0**15
# The pieces of the slope and of the position whose products are above float32's rounding.
_PIECES = [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (2, 0)]


class _Operands(NamedTuple):
    """The arrays of `jax.nn.dot_product_attention`. `lengths` is [batch, 2], of the queries and the keys."""

    q: Array
    k: Array
    v: Array
    lengths: Array | None
    bias: Array | None


@dataclasses.dataclass(frozen=True)
class Cudnn(FusedKernel):
    """How a call's rules reach cuDNN.

    Attributes:
        causal: cuDNN's own causal mask serves the call's.
        window: with that, how many keys a query sees.
        offset: cuDNN aligns the first query with the first key, so this many empty queries go in front.
        alibi: the bias goes in as channels, as a key mask does.
    """

    platform = "cuda"

    causal: bool = False
    window: int | None = None
    offset: int = 0
    alibi: bool = False

    @classmethod
    def of(cls, call: AttentionCall) -> Self:
        band = call.known_band
        if band is None or not band.causal or band.offset > call.sizes.queries:
            return cls()
        window: Any = band.window
        if window is not None and window >= call.sizes.keys:
            window = None
        return cls(True, window, int(band.offset), _is_alibi(call.scoring.biases))

    @staticmethod
    def refusal(call: AttentionCall) -> str | None:
        scoring = call.scoring
        if scoring.compute_dtype is None:
            return "needs q, k and v in bfloat16 or float16"
        if scoring.score_fn is not None:
            return "computes only dot products"
        if scoring.softcap is not None or scoring.dropout is not None or scoring.visibility.index_mask is not None:
            return "has no softcap, dropout or mask_fn"
        if call.needs_lse or call.ring_axis is not None:
            return "gives no log-sum-exp, which sinks, return_lse and split keys need"
        kernel = Cudnn.of(call)
        if kernel.holds_pairs(call) and may_be_sharded(call.q):
            return "cannot take this bias or mask on automatic mesh axes"
        return kernel._compiler_refusal(call, with_gradient=False)

    @staticmethod
    def drawback(call: AttentionCall) -> str | None:
        if Cudnn.of(call).holds_pairs(call):
            return "would hold this bias or mask for all pairs"
        if call.may_skip_keys and is_decoding(call.sizes):
            return "would read the whole KV cache"
        return None

    def gradient_refusal(self, call: AttentionCall, moving: Leaves) -> str | None:
        reads_queries = any(isinstance(bias, PositionBias) and bias.reads_queries for bias in call.scoring.biases)
        if reads_queries or set(moving.indices) & set(jax.tree.leaves(leaf_indices(call).scoring.biases)):
            return "has no gradient through a bias"
        return self._compiler_refusal(call, with_gradient=True)

    def holds_pairs(self, call: AttentionCall) -> bool:
        return bool(self._other_rules(call).rules) or (bool(call.scoring.biases) and not self.alibi)

    def attend(self, call: AttentionCall) -> Attended:
        if not self.alibi:
            return without_lse(self._output(call))
        _, _, is_exact = _alibi_channels(call, self.offset)
        return without_lse(jax.lax.cond(is_exact, self._output, lambda call: tiled_attention(call).output, call))

    def _output(self, call: AttentionCall) -> Array:
        output = on_each_device(lambda *arrays: _mappable_kernel(self, _Operands(*arrays)), *self._operands(call))
        output = output[:, self.offset : self.offset + call.sizes.queries, :, : call.v.shape[-1]].astype(call.dtype)
        if not self._other_rules(call).rules:
            return output
        visible: Any = call.scoring.visibility.visible(call.whole_tile)
        return jnp.where(visible.any(axis=-1, keepdims=True).swapaxes(1, 2), output, 0)

    def _other_rules(self, call: AttentionCall) -> Visibility:
        visibility = dataclasses.replace(call.scoring.visibility, key_padding=None)
        return dataclasses.replace(visibility, band=None) if self.causal else visibility

    def _operands(self, call: AttentionCall) -> _Operands:
        """Heads are padded to a multiple of 8 channels, and tokens to the even number that the gradient needs."""
        batch, heads, queries, keys, kv_heads, _ = call.sizes
        dtype = call.scoring.compute_dtype
        encoded = call.encoded(call.whole_tile)
        q, k, v = (x.astype(dtype) for x in (encoded.q * call.scoring.scale, encoded.k, encoded.v))
        if self.alibi:
            of_queries, of_keys, _ = _alibi_channels(call, self.offset)
            q, k = _appended(q, of_queries), _appended(k, of_keys)
        if call.scoring.visibility.key_padding is not None:
            # A query whose keys are all hidden gets the mean of their values, which are zeros.
            root = (-_HIDDEN) ** 0.5  # so that each factor fits float16
            q = _appended(q, jnp.full((1, 1, 1, 1), root))
            k = _appended(k, jnp.where(call.key_mask, 0.0, -root)[:, :, None, None])
        q = jnp.pad(q, [(0, 0), (self.offset, 0), (0, 0), (0, 0)])
        queries += self.offset
        rows, columns = queries + queries % 2, keys + keys % 2
        width = 8 * math.ceil(max(q.shape[-1], v.shape[-1]) / 8)

        lengths = bias = None
        if keys % 2 or (queries % 2 and self.causal):
            lengths = jnp.tile(jnp.array([[queries, keys]], jnp.int32), (batch, 1))
        if self.holds_pairs(call):
            bias = self._whole_bias(call).astype(dtype)
            bias = jnp.pad(bias, [(0, 0), (0, 0), (self.offset, rows - queries), (0, columns - keys)])
        q = padded(q, rows, heads, width)
        k, v = (padded(x, columns, kv_heads, width) for x in (k, v))
        return varying_alike(_Operands(q, k, v, lengths, bias))

    def _whole_bias(self, call: AttentionCall) -> Array:
        """Return all that has no other way in, [#batch, #heads, queries, keys]."""
        tile = call.whole_tile
        bias = jnp.zeros((1, 1, call.sizes.queries, call.sizes.keys))
        for each in () if self.alibi else call.scoring.biases:
            bias += each.term(call.with_encoded_queries(tile).q, tile)
        visible = self._other_rules(call).visible(tile)
        if visible is not None:
            bias = jnp.where(visible, bias, -jnp.inf)
        return jnp.maximum(bias, max(_HIDDEN, float(jnp.finfo(call.scoring.compute_dtype).min) / 2))

    def _kernel(self, operands: _Operands) -> Array:
        q, k, v, lengths, bias = operands
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias,
            scale=1.0,
            is_causal=self.causal,
            query_seq_lengths=None if lengths is None else lengths[:, 0],
            key_value_seq_lengths=None if lengths is None else lengths[:, 1],
            local_window_size=None if self.window is None else (self.window - 1, 0),
            implementation="cudnn",
        )

    def _compiler_refusal(self, call: AttentionCall, *, with_gradient: bool) -> str | None:
        operands = _traced_operands.eval_shape(self, call)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        return _try_kernel(self, shapes, with_gradient)


def _appended(x: Array, channels: Array) -> Array:
    channels = jnp.broadcast_to(channels, (*x.shape[:-1], channels.shape[-1]))
    return jnp.concatenate([x, channels.astype(x.dtype)], axis=-1)


def _is_alibi(biases: tuple[Bias, ...]) -> bool:
    """Tell whether these are one ALiBi along a line, with no prefix tokens."""
    if len(biases) != 1 or not isinstance(biases[0], PositionBias):
        return False
    bias = biases[0]
    if not isinstance(bias.function, DistanceFunction) or bias.function.weights is not None:
        return False
    return bias.queries.values.shape[-1] == 1 and bias.queries.prefix == bias.keys.prefix == 0


def _alibi_channels(call: AttentionCall, offset: int) -> tuple[Array, Array, Array]:
    """Return the queries' and the keys' channels, and whether they are exact, if query i sees keys up to i + offset.

    Where no visible key lies after its query, ALiBi is the slope times the key's position, plus a term that is the same
    for all of a query's keys and so leaves the softmax as it is. Each factor is split into three half-precision pieces.
    """
    bias = call.scoring.biases[0]
    assert isinstance(bias, PositionBias)
    assert isinstance(bias.function, DistanceFunction)
    slopes = slice_tile(bias.function.slopes, call.whole_tile.heads)
    queries, keys = bias.queries.values[..., 0], bias.keys.values[..., 0]
    real = call.key_mask

    latest = jax.lax.cummax(jnp.where(real, keys, -jnp.inf), axis=1)
    earliest = jnp.where(real, keys, jnp.inf).min(axis=1, keepdims=True)
    steepest = jnp.abs(slopes).max().clip(jnp.finfo(slopes.dtype).tiny)
    centred = jnp.where(real, keys - (earliest + latest[:, -1:]) / 2, 0) * steepest
    rises = latest[:, offset : offset + call.sizes.queries] <= queries
    is_finite = jnp.isfinite(queries).all() & jnp.isfinite(keys).all()
    is_exact = rises.all() & is_finite & (jnp.abs(centred).max() <= _LARGEST_BIAS)

    of_slopes = _pieces(slopes / steepest, call.scoring.compute_dtype)
    of_keys = _pieces(centred, call.scoring.compute_dtype)
    for_queries = jnp.stack([of_slopes[piece] for piece, _ in _PIECES], axis=-1)
    for_keys = jnp.stack([of_keys[piece] for _, piece in _PIECES], axis=-1)
    return for_queries[None, None], for_keys[:, :, None], is_exact


def _pieces(x: Array, dtype: DTypeLike | None) -> list[Array]:
    """Return three numbers of this type that add up to x. XLA may skip a cast, but never `reduce_precision`."""
    pieces = []
    for _ in range(3):
        pieces.append(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant))
        x = x - pieces[-1]
    return pieces


_traced_operands = jax.jit(Cudnn._operands, static_argnums=0)  # which remembers the shapes that it found


@functools.cache
def _try_kernel(kernel: Cudnn, shapes: _Operands, with_gradient: bool) -> str | None:
    """Ask JAX, and the compiler if there is a card: the remaining limits depend on it and on cuDNN's version."""

    def gradient(operands: _Operands) -> Any:
        output, pull_back = jax.vjp(kernel._kernel, operands)
        return pull_back(output)[0][:3]

    def build() -> None:
        traced = jax.jit(gradient if with_gradient else kernel._kernel).trace(shapes)
        if _has_gpu():
            traced.lower().compile()

    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # a new one is outside the caller's `shard_map`
            thread.submit(build).result()
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        return f"needs an NVIDIA GPU whose cuDNN takes this call ({reason})"
    return None


def _has_gpu() -> bool:
    return jax.local_devices()[0].platform == "gpu"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mappable_kernel(kernel: Cudnn, operands: _Operands) -> Array:
    """Under `vmap`, JAX's rule for cuDNN needs every array to be mapped, and along its first axis."""
    return kernel._kernel(_all_mapped(operands))


def _forward(kernel: Cudnn, operands: _Operands) -> tuple[Array, Any]:
    return jax.vjp(kernel._kernel, _all_mapped(operands))


def _backward(kernel: Cudnn, pull_back: Any, cotangent: Array) -> Any:
    pull_back, cotangent = _all_mapped((pull_back, cotangent))
    return pull_back(cotangent)


_mappable_kernel.defvjp(_forward, _backward)


@jax.custom_batching.custom_vmap
def _all_mapped(tree: Any) -> Any:
    return tree


@_all_mapped.def_vmap
def _broadcast(size: int, are_mapped: Any, tree: Any) -> tuple[Any, Any]:
    def mapped(x: Array, is_mapped: bool) -> Array:
        return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

    return _all_mapped(jax.tree.map(mapped, tree, are_mapped[0])), jax.tree.map(lambda _: True, tree)
