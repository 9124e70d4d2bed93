"""The back ends of attention, and the choice among them."""

import dataclasses
import logging
from typing import Literal

import jax

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.functional.attention.biases import ArrayBias
from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.cudnn import Cudnn
from rpe_jax.functional.attention.fused import Attend, Fused, FusedKernel
from rpe_jax.functional.attention.native import Native
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.attention.splash import Splash
from rpe_jax.functional.attention.tiled import tiled_attention
from rpe_jax.functional.sharding import varying_alike, varying_axes

Implementation = Literal["plain", "tiled", "native", "cudnn", "splash"]

# The plain back end is chosen for up to this many pairs of a query and a key, ...
MOST_PLAIN_PAIRS = 224**2
# ... unless the whole batch has more logits than this, which would not stay in a CPU's cache.
_MOST_PLAIN_LOGITS = 2**21

logger = logging.getLogger("rpe_jax")


def plain_attention(call: AttentionCall) -> Attended:
    """Attend with all the logits at once, or in a ring with all those of one device's keys."""
    if call.ring_axis is not None and call.q.size and call.k.size:
        return tiled_attention(call, one_tile=True)
    return call.sums(call.whole_tile).attended()


IN_PLAIN_JAX: dict[str, Attend] = {"plain": plain_attention, "tiled": tiled_attention}
KERNELS: dict[str, type[FusedKernel]] = {"native": Native, "cudnn": Cudnn, "splash": Splash}
# Each takes the place of those before it, when the program is compiled for its platform.
_DEFAULT_KERNELS = ("native", "cudnn")


def run_backend(call: AttentionCall, implementation: Implementation | None) -> Attended:
    """Attend on one device, in float32 or wider."""
    if implementation is not None:
        require_choice("implementation", implementation, IN_PLAIN_JAX | KERNELS)
    attend = _chosen(call, implementation)
    if attend is not plain_attention or call.ring_axis is not None:
        call = varying_alike(call)
    return attend(_with_traced_mask(call))


def _chosen(call: AttentionCall, implementation: Implementation | None) -> Attend:
    if call.q.size == 0 or call.k.size == 0:
        return plain_attention
    if implementation in IN_PLAIN_JAX:
        return IN_PLAIN_JAX[implementation]
    attend = plain_attention if _suits_plain(call) else tiled_attention
    if implementation is not None:
        if refusal := _refusal(implementation, call):
            raise UsageError(
                f'implementation="{implementation}" {refusal}. Use "tiled" or "plain", or leave implementation out.'
            )
        return Fused(KERNELS[implementation].of(call), attend, by_name=implementation)
    for name in _DEFAULT_KERNELS:
        if reason := _refusal(name, call) or KERNELS[name].drawback(call):
            logger.debug('attend passes over implementation="%s", which %s.', name, reason)
        else:
            logger.debug('attend takes implementation="%s" on its platform, unless the program is exported.', name)
            attend = Fused(KERNELS[name].of(call), attend)
    return attend


def _refusal(name: str, call: AttentionCall) -> str | None:
    if any(map(jax.export.is_symbolic_dim, call.sizes)):
        return "needs known shapes"
    return KERNELS[name].refusal(call)


def _with_traced_mask(call: AttentionCall) -> AttentionCall:
    visibility = call.scoring.visibility
    if visibility.index_mask is None:
        return call
    visibility = dataclasses.replace(visibility, index_mask=visibility.index_mask.traced(varying_axes(call)))
    return dataclasses.replace(call, scoring=dataclasses.replace(call.scoring, visibility=visibility))


def _suits_plain(call: AttentionCall) -> bool:
    batch, heads, queries, keys, _, head_dim = call.sizes
    if any(isinstance(bias, ArrayBias) for bias in call.scoring.biases):  # each tile would add to all of its gradient
        return True
    if jax.export.is_symbolic_dim(queries * keys):
        return True
    if call.may_skip_keys:
        return False
    if queries <= head_dim // 4:  # as in decoding: the logits are far smaller than the keys
        return True
    if jax.export.is_symbolic_dim(batch):
        return queries * keys <= MOST_PLAIN_PAIRS
    return queries * keys <= MOST_PLAIN_PAIRS and batch * heads * queries * keys <= _MOST_PLAIN_LOGITS
