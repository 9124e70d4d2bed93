"""The kernel as a back end."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.fused import FusedKernel, leaf_indices
from rpe_jax.functional.attention.masks import Segments
from rpe_jax.functional.attention.native.arguments import Work, buffers, distance_bias
from rpe_jax.functional.attention.native.build import Kernel, kernel
from rpe_jax.functional.attention.reduction import Leaves
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.attention.tiles import Origin, slice_tile
from rpe_jax.functional.attention.tiling import spare_cores
from rpe_jax.functional.positions import Positions
from rpe_jax.functional.sharding import may_be_sharded, varying_alike


@dataclasses.dataclass(frozen=True)
class Native(FusedKernel):
    """Our C++ kernel, and how it cuts a call into work for its threads."""

    platform = "cpu"

    handlers: Kernel
    work: Work

    @classmethod
    def of(cls, call: AttentionCall) -> Self:
        return cls(kernel(), Work.of(call.sizes, spare_cores()))

    @staticmethod
    def refusal(call: AttentionCall) -> str | None:
        scoring = call.scoring
        visibility = scoring.visibility
        if jax.default_backend() != "cpu":
            return f"needs a CPU, but JAX runs on the {jax.default_backend().upper()}"
        if scoring.score_fn is not None or scoring.dropout is not None or visibility.index_mask is not None:
            return "has no dropout, no mask_fn and no score but the dot product"
        if scoring.biases and distance_bias(call) is None:
            return "has no bias but one alibi, without causal=true, or one distance"
        if not all(isinstance(mask, Segments) and mask.keys.dtype.itemsize <= 4 for mask in visibility.others):
            return "has no mask of pairs, and no segments of 64 bits"
        if not isinstance(call.origin.query, int):
            return "cannot serve tokens that are split among devices"
        if _has_float64(call):
            return "needs arrays and positions in float32 or narrower, and int64 positions count as float64"
        for rotation in filter(None, (call.query_rotation, call.key_rotation)):
            group = call.sizes.heads // call.sizes.kv_heads
            if rotation.frequencies.ndim != 3 or any(rotation.heads // group % count for count in rotation.groups):
                return "needs the query heads that share a key head to share a rotation"
        return kernel().missing

    @staticmethod
    def drawback(call: AttentionCall) -> str | None:
        if may_be_sharded(call.q):
            return "would gather the arrays from their automatic mesh axes"
        return None

    def attend(self, call: AttentionCall) -> Attended:
        call = _with_own_heads(call)
        jax.eval_shape(lambda call: call.encoded(call.whole_tile), call)  # the kernel relies on its checks of shapes
        rows = call.q.shape[:-1]
        shapes = [(*rows, call.v.shape[-1]), (*rows, 1)]
        if work := self.work.for_decoding(call.sizes):
            output, lse = _run(self.handlers.decode, shapes, buffers(call, work))
        else:
            output, lse = _run(self.handlers.forward, shapes, buffers(call, self.work))
        return Attended(output, lse[..., 0])

    def gradient_refusal(self, call: AttentionCall, moving: Leaves) -> str | None:
        if not set(moving.indices) <= set(_Inputs.of(leaf_indices(call))):
            return "has no gradient for the positions, the slopes, the scale or the softcap"
        return None

    def forward(self, call: AttentionCall, moving: Leaves) -> list[Array]:
        return list(self.attend(call))

    def backward(self, call: AttentionCall, moving: Leaves, saved: list[Array], cotangents: list[Array]) -> list[Array]:
        indices = _Inputs.of(leaf_indices(call))
        wanted = _Inputs(*(index in moving.indices for index in indices))

        def own_leaves(call: AttentionCall) -> list[Array]:
            return moving.leaves(_with_own_heads(call))

        gradients = _gradients(self, wanted, _with_own_heads(call), Attended(*saved), cotangents)
        _, to_all_heads = jax.vjp(moving.restrict(own_leaves, call), moving.leaves(call))
        return to_all_heads([gradients[indices.index(index)] for index in moving.indices])[0]


def _has_float64(call: AttentionCall) -> bool:
    nodes = jax.tree.leaves(call, is_leaf=lambda node: isinstance(node, Positions))
    positions = [node.values for node in nodes if isinstance(node, Positions)]
    return any(x.dtype == jnp.float64 for x in [*positions, *jax.tree.leaves(call.scoring.visibility.radius), call])


def _with_own_heads(call: AttentionCall) -> AttentionCall:
    """Keep only the parameters of this device's heads, with a rotation for each key head or one for all."""
    heads = call.whole_tile.heads
    rotations = [
        each and each.for_heads(heads, call.sizes.kv_heads) for each in (call.query_rotation, call.key_rotation)
    ]
    scoring = call.scoring
    if found := distance_bias(call):
        bias, function = found
        own = dataclasses.replace(
            bias, function=jax.tree.map(lambda x: slice_tile(x, heads), function), heads=heads.size
        )
        scoring = dataclasses.replace(scoring, biases=(own,))
    return dataclasses.replace(
        call, scoring=scoring, query_rotation=rotations[0], key_rotation=rotations[1], origin=Origin()
    )


class _Inputs(NamedTuple):
    """The leaves of a call whose gradients the kernel computes, in the order of its results."""

    q: Any
    k: Any
    v: Any
    weights: Any
    query_frequencies: Any
    query_basis: Any
    key_frequencies: Any
    key_basis: Any

    @classmethod
    def of(cls, call: AttentionCall) -> "_Inputs":
        bias = distance_bias(call)
        rotations = []
        for rotation in call.query_rotation, call.key_rotation:
            rotations += [None, None] if rotation is None else [rotation.frequencies, rotation.basis]
        return cls(call.q, call.k, call.v, bias and bias[1].weights, *rotations)


def _run(name: str, shapes: list[tuple[int, ...]], arguments: list[Any]) -> list[Array]:
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    results = jax.ffi.ffi_call(name, types, vmap_method="sequential")(*varying_alike(arguments))
    return varying_alike((list(results), arguments[0]))[0]


def _gradients(
    native: Native, wanted: _Inputs, call: AttentionCall, attended: Attended, cotangents: list[Array]
) -> list[Any]:
    """The kernel gives the parameters' gradients for each work item, and those of k and v for each split."""
    _, shares, splits = native.work
    batch, heads, _, _, kv_heads, _ = call.sizes
    inputs = _Inputs.of(call)
    shapes = [call.q.shape, *((splits * batch, *x.shape[1:]) for x in (call.k, call.v))]
    for name in _Inputs._fields[3:]:
        own = (0, 0)
        if getattr(wanted, name):
            own = getattr(inputs, name).shape[-2:]
        if name == "weights" and wanted.weights:
            own = (heads // kv_heads, own[1])
        shapes.append((shares * kv_heads * splits, *own))
    arrays = [attended.output, attended.lse[..., None], cotangents[0], cotangents[1][..., None]]
    dq, dk, dv, *of_items = _run(native.handlers.backward, shapes, [*buffers(call, native.work), *arrays])

    gradients = [dq, *(functools.reduce(jnp.add, jnp.split(x, splits)) for x in (dk, dv))]
    for parameter, parts in zip(inputs[3:], of_items, strict=True):
        of_heads = parts.reshape(shares, kv_heads, splits, *parts.shape[1:]).sum(axis=(0, 2))
        if parameter is not None and parameter.size < of_heads.size:  # all heads share it
            of_heads = of_heads.sum(axis=0)
        gradients.append(of_heads)
    return [
        gradient.reshape(x.shape).astype(x.dtype) if is_wanted else None
        for gradient, x, is_wanted in zip(gradients, inputs, wanted, strict=True)
    ]
