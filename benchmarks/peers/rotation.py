# pyright: reportMissingImports=false
"""The bare rotation of one array by fixed one-dimensional RoPE. "Train" is the result and its gradient."""

from collections.abc import Callable

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import torch
from rotary_embedding_torch import RotaryEmbedding

import rpe_jax
from benchmarks.peers.torch_vit import wait
from benchmarks.workload import Entry

BATCH, TOKENS, HEADS, HEAD_DIM = SHAPE = (8, 512, 8, 64)


def rotation_entries(device: str) -> list[Entry]:
    """Ours in both layouts, Equinox (half) and rotary-embedding-torch (interleaved), each in its own axis order."""
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    positions, frequencies = jnp.arange(TOKENS), 10_000.0 ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    heads_first = np.ascontiguousarray(x.swapaxes(1, 2))
    return [
        _jax_entry("rpe_jax, interleaved", lambda x: rpe_jax.apply_rope(x, positions, frequencies), x),
        _jax_entry("rpe_jax, half", lambda x: rpe_jax.apply_rope(x, positions, frequencies, layout="half"), x),
        _jax_entry("equinox", jax.vmap(jax.vmap(equinox.nn.RotaryPositionalEmbedding(HEAD_DIM))), heads_first),
        _torch_entry(heads_first, device),
    ]


def _facts(implementation: str) -> dict[str, object]:
    return {"subject": "rotation", "implementation": implementation, "encoding": "rope", "shape": list(SHAPE)}


def _jax_entry(name: str, rotate: Callable[[jax.Array], jax.Array], values: np.ndarray) -> Entry:
    def both(x: jax.Array, cotangent: jax.Array) -> object:
        y, pull = jax.vjp(rotate, x)
        return y, pull(cotangent)

    x, forward, backward = jnp.asarray(values), jax.jit(lambda x: rotate(x)), jax.jit(both)
    return Entry(_facts(name), lambda: backward(x, x), lambda: forward(x))


def _torch_entry(values: np.ndarray, device: str) -> Entry:
    rotary, x = RotaryEmbedding(HEAD_DIM).to(device), torch.tensor(values, device=device, requires_grad=True)

    def both() -> None:
        torch.autograd.grad(rotary.rotate_queries_or_keys(x), x, x.detach())
        wait(device)

    def forward() -> None:
        with torch.no_grad():
            rotary.rotate_queries_or_keys(x)
        wait(device)

    return Entry(_facts("rotary-embedding-torch"), both, forward)
