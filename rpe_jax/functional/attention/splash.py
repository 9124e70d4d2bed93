"""Splash attention, the Pallas kernel for TPUs that comes with JAX. Any other platform interprets it, slowly."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.fused import FusedKernel, on_each_device, padded, without_lse
from rpe_jax.functional.attention.masks import Segments
from rpe_jax.functional.attention.reduction import Leaves
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.positions import is_traced
from rpe_jax.functional.sharding import varying_axes, varying_over

_NO_SEGMENT = np.iinfo(np.int32).min


@dataclasses.dataclass(frozen=True)
class Splash(FusedKernel):
    """Query i sees the keys from i + offset - behind to i + offset + ahead, where None means no limit."""

    platform = None

    softcap: Any
    behind: int | None = None
    ahead: int | None = None
    offset: int = 0

    @classmethod
    def of(cls, call: AttentionCall) -> Self:
        band: Any = call.known_band
        if band is None:
            return cls(call.scoring.softcap)
        behind = None if band.window is None else min(band.window - 1, call.sizes.keys)
        return cls(call.scoring.softcap, behind, 0 if band.causal else behind, band.offset)

    @staticmethod
    def refusal(call: AttentionCall) -> str | None:
        scoring = call.scoring
        visibility = scoring.visibility
        if scoring.biases or scoring.score_fn is not None or scoring.dropout is not None:
            return "has no bias, no dropout and no score but the dot product"
        if visibility.index_mask is not None or visibility.radius is not None:
            return "has no mask_fn and no radius"
        if not all(isinstance(mask, Segments) and mask.keys.dtype.itemsize <= 4 for mask in visibility.others):
            return "has no mask of pairs, and no segments of 64 bits"
        if visibility.others and visibility.key_padding is not None:
            return "takes a mask or segments, not both: give the padding a segment of its own"
        if call.needs_lse or call.ring_axis is not None or not isinstance(call.origin.query, int):
            return "gives no log-sum-exp, which sinks, return_lse and split tokens need"
        if is_traced(scoring.softcap) or (visibility.band is not None and call.known_band is None):
            return "needs a softcap, a window and a query_offset that are not traced, with each query among the keys"
        if call.dtype == jnp.float64:
            return "needs arrays in float32 or narrower"
        return None

    def attend(self, call: AttentionCall) -> Attended:
        return _without_vma_check(self._attend, call)

    def forward(self, call: AttentionCall, moving: Leaves) -> list[Array]:
        return _without_vma_check(functools.partial(super().forward, moving=moving), call)

    def backward(self, call: AttentionCall, moving: Leaves, saved: list[Array], cotangents: list[Array]) -> list[Array]:
        gradients = super().backward
        return _without_vma_check(lambda call, *arrays: gradients(call, moving, *arrays), call, saved, cotangents)

    def _attend(self, call: AttentionCall) -> Attended:
        batch, heads, queries, keys, kv_heads, head_dim = call.sizes
        rows, columns = _whole_blocks(queries), _whole_blocks(keys)
        dtype = jnp.bfloat16 if call.scoring.compute_dtype == jnp.bfloat16 else jnp.float32
        encoded = call.encoded(call.whole_tile)
        q = padded(encoded.q * call.scoring.scale, rows, heads, head_dim).astype(dtype)
        k, v = (padded(x, columns, kv_heads, x.shape[-1]).astype(dtype) for x in (encoded.k, encoded.v))

        segments = []
        if columns > keys or call.real_keys is not None or call.scoring.visibility.others:
            segments = [jnp.broadcast_to(x, (batch, x.shape[1])) for x in _segments(call, rows, columns)]
        output = on_each_device(self._on_any_platform, q, k, v, *segments, check_vma=False)
        output = output[:, :queries].astype(call.dtype)
        if call.real_keys is not None:
            output = jnp.where(self._sees_a_key(call)[:, :, None, None], output, 0)
        return without_lse(output)

    def _on_any_platform(self, *arrays: Array) -> Array:
        compiled, interpreted = (functools.partial(self._kernel, interpret=flag) for flag in (False, True))
        return jax.lax.platform_dependent(*arrays, tpu=compiled, default=interpreted)

    def _kernel(self, q: Array, k: Array, v: Array, *segments: Array, interpret: bool) -> Array:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to import

        shape = q.shape[1], k.shape[1]
        mask = splash.FullMask(shape)
        if self.ahead is not None:
            mask = splash.LocalMask(shape, (self.behind, self.ahead), self.offset)
        rows, columns = (_block(size) for size in shape)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]),
            block_sizes=splash.BlockSizes(
                rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
            ),
            attn_logits_soft_cap=self.softcap,
            interpret=interpret,
        )
        ids = splash.SegmentIds(*segments) if segments else None
        output: Any = jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v)), ids)
        return output.swapaxes(1, 2)

    def _sees_a_key(self, call: AttentionCall) -> Array:
        """Return [#batch, queries]. The kernel gives a query that sees none the mean of some hidden values."""
        _, _, queries, keys, _, _ = call.sizes
        own = np.arange(queries) + self.offset
        first = np.zeros_like(own) if self.behind is None else np.maximum(own - self.behind, 0)
        end = np.full_like(own, keys) if self.ahead is None else np.minimum(own + self.ahead + 1, keys)
        real_before = jnp.cumulative_sum(call.key_mask, axis=1, dtype=jnp.int32, include_initial=True)
        return real_before[:, end] > real_before[:, first]


def _without_vma_check(function: Callable[..., Any], *arguments: Any) -> Any:
    """Splash's Pallas calls do not say over which mesh axes their results vary, as a `shard_map` asks by default."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    if not manual_axes or not varying_axes(jax.lax.axis_index(manual_axes)):
        return function(*arguments)

    def on_copies(*arguments: Any) -> Any:
        """Arguments keep their varying axes, and nothing that is computed here has any."""
        return function(*jax.tree.map(lambda x: jnp.maximum(x, x), arguments))

    whole = jax.P()
    unchecked = jax.shard_map(on_copies, in_specs=whole, out_specs=whole, axis_names=set(manual_axes), check_vma=False)
    return jax.tree.map(functools.partial(varying_over, varying_axes(arguments)), unchecked(*arguments))


def _segments(call: AttentionCall, rows: int, columns: int) -> tuple[Array, Array]:
    """Number the padded queries and keys, so that hidden keys are in no query's segment."""
    queries, keys = (jnp.zeros((1, size), jnp.int32) for size in (call.sizes.queries, call.sizes.keys))
    for each in call.scoring.visibility.others:
        assert isinstance(each, Segments)
        queries, keys = each.queries.astype(jnp.int32), each.keys.astype(jnp.int32)
    return padded(queries, rows), jnp.where(padded(call.key_mask, columns), padded(keys, columns), _NO_SEGMENT)


def _block(tokens: int) -> int:
    """Larger blocks keep the matrix unit busier, and add more padding."""
    return 512 if tokens > 2048 else 128


def _whole_blocks(tokens: int) -> int:
    return _block(tokens) * math.ceil(tokens / _block(tokens))
