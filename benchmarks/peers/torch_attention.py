# pyright: reportMissingImports=false
"""PyTorch's fused attention: with rotary-embedding-torch, with ALiBi's bias as an array, or on lists of neighbours."""

import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from rotary_embedding_torch import RotaryEmbedding
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from benchmarks.attention.cases import Case, Contestant
from benchmarks.peers.torch_running import wait
from rpe_jax import encoding
from rpe_jax.functional import alibi_slopes

_QUERIES_AT_ONCE = 512


def torch_contestant(case: Case, device: str) -> Contestant:
    """The tensors are in PyTorch's own layout, and the bias and the angles are worked out beforehand."""
    dtype = getattr(torch, case.dtype)
    q, k, v, pull = (torch.tensor(x).transpose(1, 2).contiguous().to(device, dtype) for x in case.arrays())
    inputs = [x.requires_grad_(case.gradient) for x in (q, k, v)]
    hooks = encoding(case.encoding).hooks
    rotate: Callable[[Tensor], Tensor] = torch.nn.Identity()
    if "rotate" in hooks:
        rotate = RotaryEmbedding(case.head_dim, cache_max_seq_len=case.tokens).to(device).rotate_queries_or_keys
    bias = None
    if "bias" in hooks:
        bias = _alibi(case).to(device, dtype)

    def call() -> tuple[Tensor, ...]:
        causal = case.causal and bias is None
        output = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, attn_mask=bias, is_causal=causal)
        gradients = torch.autograd.grad(output, inputs, pull) if case.gradient else ()
        wait(device)
        return output, *gradients

    results = sum(x.nbytes for x in call())
    held = 0 if bias is None else bias.nbytes
    return Contestant(call, held + max(_peak_bytes(call, device) - results, 0))


def decoding(q: np.ndarray, cache: list[np.ndarray], filled: int) -> Callable[[], object]:
    """One token against a slice of a cache in PyTorch's layout. A key head's query heads go in as its queries.

    There is no rotation, which favours this peer.
    """
    k, v = (torch.tensor(x).transpose(0, 1).contiguous()[None] for x in cache)
    grouped = torch.tensor(q).reshape(1, k.shape[1], -1, k.shape[-1])
    return lambda: functional.scaled_dot_product_attention(grouped, k[:, :, :filled], v[:, :, :filled])


def neighbour_list_attention(arrays: list[np.ndarray], points: np.ndarray, radius: float) -> Callable[[], object]:
    """A k-d tree's lists of neighbours, and a gather of their keys and values, for the value and its gradients.

    Each call builds the tree, as ours does. The queries go in runs of similar list lengths, so that little is padding,
    and a run's gathered arrays stay small. There is no rotation, which favours this peer.
    """
    q, k, v, pull = map(torch.tensor, arrays)

    def call() -> tuple[Tensor, ...]:
        tree = KDTree(points)
        counts = tree.query_ball_point(points, radius, return_length=True, workers=-1)
        results = [torch.zeros_like(q) for _ in range(4)]
        output, q_gradient, k_gradient, v_gradient = results
        for rows in np.array_split(np.argsort(counts, kind="stable"), math.ceil(len(points) / _QUERIES_AT_ONCE)):
            bound = np.nextafter(radius, np.inf)
            _, lists = tree.query(points[rows], counts[rows].max(), distance_upper_bound=bound, workers=-1)
            lists = np.reshape(lists, (len(rows), -1))
            real = torch.from_numpy(lists < len(points))
            lists = torch.from_numpy(lists).clamp(max=len(points) - 1)
            inputs = [x.requires_grad_() for x in (q[rows, None], k[lists], v[lists])]
            heads_first = [x.transpose(1, 2) for x in inputs]
            own = functional.scaled_dot_product_attention(*heads_first, attn_mask=real[:, None, None])[:, :, 0]
            gradients = torch.autograd.grad(own, inputs, pull[rows])
            output[rows] = own.detach()
            q_gradient[rows] = gradients[0][:, 0]
            k_gradient.index_add_(0, lists.ravel(), gradients[1].flatten(0, 1))
            v_gradient.index_add_(0, lists.ravel(), gradients[2].flatten(0, 1))
        return tuple(results)

    return call


def _alibi(case: Case) -> Tensor:
    points = torch.from_numpy(case.positions())
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    bias = -torch.tensor(np.array(alibi_slopes(case.heads)))[None, :, None, None] * distances
    if case.causal:
        return bias.masked_fill(torch.ones_like(distances, dtype=torch.bool).triu(1), -math.inf)
    return bias


def _peak_bytes(call: Callable[[], object], device: str) -> int:
    """The most bytes that the tensors which a call makes take at one time."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = cast(list[Any], profile.kineto_results.events())  # pyright: ignore[reportOptionalMemberAccess]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))
