"""Attention within a radius, over a KV cache and in a ring. Each suite yields rows for one table."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree

from benchmarks.attention.cases import working_bytes
from rpe_jax import Dims, encoding
from rpe_jax._errors import UsageError
from rpe_jax.engine import time_interleaved

NEIGHBOURS = 64
RING = 4
_CLOUD_HEADS = (4, 24)
_MOST_POINTS_FOR_ALL_PAIRS = 32768
_CAYLEY = encoding("cayley")


class Row(NamedTuple):
    """A program's median time, and the bytes on one device: those that it works in, and all."""

    case: str
    ms: float | None
    working_bytes: int | None
    total_bytes: int | None


class Program(NamedTuple):
    """A call to time, and what XLA or PyTorch says of its memory."""

    case: str
    call: Callable[[], Any]
    working_bytes: int | None = None
    total_bytes: int | None = None


def compiled(case: str, function: Callable[..., Any], *arguments: Any) -> Program:
    """The last argument but one is a list of arrays [tokens, heads, head_dim]."""
    executable = jax.jit(function).lower(*arguments).compile()
    memory: Any = executable.memory_analysis()
    keys, _, head_dim = arguments[-2][0].shape
    working = working_bytes(executable, keys, head_dim)
    total = working + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Program(case, lambda: executable(*arguments), working, total)


def in_turns(programs: list[Program], rounds: int, repeats: int = 1) -> Iterator[Row]:
    times: list[Any] = [None] * len(programs)
    if rounds:
        samples = time_interleaved([each.call for each in programs], rounds=rounds, repeats=repeats, pause=0.02)
        times = [round(statistics.median(own), 3) for own in samples]
    for program, ms in zip(programs, times, strict=True):
        yield Row(program.case, ms, program.working_bytes, program.total_bytes)


def with_gradients(attend: Callable[..., jax.Array]) -> Callable[..., Any]:
    """From `attend(params, q, k, v, positions)` to its value and the gradients of the first four."""

    def both(params: Any, arrays: list[jax.Array], positions: jax.Array) -> Any:
        output, pull_back = jax.vjp(lambda *moving: attend(*moving, positions), params, *arrays[:3])
        return output, pull_back(arrays[3])

    return both


def _arguments(points: np.ndarray, heads: int, head_dim: int) -> tuple[Any, list[jax.Array], jax.Array]:
    params = jax.jit(_CAYLEY.init_attention)(jax.random.key(0), Dims(heads, head_dim, points.shape[1]))
    arrays = np.random.default_rng(0).standard_normal((4, len(points), heads, head_dim), np.float32)
    return params, list(map(jnp.asarray, arrays)), jnp.asarray(points, jnp.float32)


def _on_cloud(case: str, points: np.ndarray, radius: float | None) -> Program:
    attend = with_gradients(lambda *arguments: _CAYLEY.attend(*arguments, radius=radius))
    return compiled(case, attend, *_arguments(points, *_CLOUD_HEADS))


def radius_suite(sizes: tuple[int, ...], rounds: int) -> Iterator[Row]:
    """Points in random order, at a density of one in a cube, with a radius that holds 64 of them."""
    radius = (3 * NEIGHBOURS / (4 * math.pi)) ** (1 / 3)
    programs = []
    for size in sizes:
        points = np.random.default_rng(0).random((size, 3)) * size ** (1 / 3)
        programs.append(_on_cloud(f"{size:,} points, radius", points, radius))
        if size <= _MOST_POINTS_FOR_ALL_PAIRS:
            programs.append(_on_cloud(f"{size:,} points, all pairs", points, None))
    return in_turns(programs, rounds)


def cloud_suite(file: Path, key: str, rounds: int, peers: bool) -> Iterator[Row]:
    """A real cloud, with the radius at which its median point has 64 neighbours."""
    with np.load(file) as arrays:
        if key not in arrays:
            raise UsageError(f"{file} has no array {key!r}. Give --cloud-key one of {', '.join(arrays)}.")
        points = np.asarray(arrays[key] - arrays[key].min(axis=0), np.float32)
    distances, _ = KDTree(points).query(points[:: max(len(points) // 2000, 1)], NEIGHBOURS)
    radius = float(np.median(np.max(distances, axis=1)))
    programs = [_on_cloud(f"{len(points):,} points, radius {radius:.3g}", points, radius)]
    if peers:
        from benchmarks.peers.torch_attention import neighbour_list_attention

        arrays = [np.array(each) for each in _arguments(points, *_CLOUD_HEADS)[1]]
        programs.append(Program("PyTorch, with neighbour lists", neighbour_list_attention(arrays, points, radius)))
    return in_turns(programs, rounds)


def cache_suite(capacity: int, rounds: int, peers: bool) -> Iterator[Row]:
    """One query, with 32 heads of 64 and 8 key heads, against a cache that is filled to some length."""
    params = jax.jit(_CAYLEY.init_attention)(jax.random.key(0), Dims(32, 64, kv_heads=8))
    cache = list(map(jnp.asarray, np.random.default_rng(0).standard_normal((2, capacity, 8, 64), np.float32)))
    q = jnp.ones((1, 32, 64))

    def decode(params: Any, q: jax.Array, cache: list[jax.Array], last: jax.Array) -> jax.Array:
        folded: Any = _CAYLEY.fold(params)  # P is in the projections, as in a model that generates
        options = {"causal": True, "query_offset": last, "keys_rotated": True}
        return folded.encoding.attend(folded.params, q, *cache, last[None], **options)

    for filled in (max(capacity // share, 1) for share in (32, 8, 2, 1)):
        programs = [compiled(f"{filled:,} of {capacity:,} keys", decode, params, q, cache, jnp.int32(filled - 1))]
        if peers:
            from benchmarks.peers.torch_attention import decoding

            programs.append(Program("PyTorch, on those", decoding(np.array(q), list(map(np.array, cache)), filled)))
        yield from in_turns(programs, rounds, repeats=20)


def ring_suite(tokens: int, rounds: int) -> Iterator[Row]:
    """Causal attention with 3 heads of 64, on one device and on four."""
    if jax.device_count() < RING or tokens % RING:
        raise UsageError(
            f"The ring needs {RING} devices, and tokens that they divide. On a CPU, set JAX_NUM_CPU_DEVICES=4."
        )
    params, arrays, positions = _arguments(np.arange(tokens)[:, None], 3, 64)
    mesh = jax.make_mesh((RING,), ("sequence",), devices=jax.devices()[:RING])
    split = jax.P("sequence")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), split, split, split, split), out_specs=split)
    def in_ring(*arguments: Any) -> jax.Array:
        return _CAYLEY.attend(*arguments, causal=True, sequence_axis="sequence")

    programs = []
    for name in None, "tiled":
        alone = with_gradients(functools.partial(_CAYLEY.attend, causal=True, implementation=name))
        programs.append(
            compiled(f"{tokens:,} tokens, one device, {name or 'default'}", alone, params, arrays, positions)
        )
    with jax.set_mesh(mesh):
        placed = jax.device_put(params, jax.P()), *jax.device_put((arrays, positions), split)
        programs.append(compiled(f"{tokens:,} tokens, a ring of {RING}", with_gradients(in_ring), *placed))
    return in_turns(programs, rounds)
