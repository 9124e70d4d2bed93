"""Mamba's selective scan, a chunk of tokens at a time. The gradient keeps one state a chunk."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

ScanMethod = Literal["sequential", "associative"]
_LONGEST_CHUNK = 32
_VALUES_A_CPU_CHUNK = 2**17  # so that its states stay in the core's cache


def selective_scan(
    u: Float[Array, "tokens batch channels"],
    delta: Float[Array, "tokens batch channels"],
    a: Float[Array, "states channels"],
    b: Float[Array, "tokens batch states"],
    c: Float[Array, "tokens batch states"],
    method: ScanMethod | None = None,
) -> Float[Array, "tokens batch channels"]:
    """y_t = sum over states of c_t h_t, where h_t = exp(delta_t a) h_(t-1) + delta_t b_t u_t and h_0 = 0.

    `method` says how a chunk is scanned, which changes the cost and not the result. The default is "sequential" on a
    CPU and "associative" elsewhere. It has reverse-mode derivatives only.

    Source: Gu and Dao, Mamba, arXiv 2312.00752.
    """
    tokens, on_cpu = len(u), jax.default_backend() == "cpu"
    longest = min(_LONGEST_CHUNK, max(2, _VALUES_A_CPU_CHUNK // (u.shape[1] * a.size))) if on_cpu else _LONGEST_CHUNK
    fewest = math.ceil(tokens / longest)
    count = min(range(fewest, 2 * fewest), key=lambda count: -tokens % count)  # the least padding

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, ((0, -tokens % count), (0, 0), (0, 0)))  # delta = 0 leaves the state as it is
        return x.reshape(count, -1, *x.shape[1:])

    parallel = (method or ("sequential" if on_cpu else "associative")) == "associative"
    y = _scan(parallel, a, tuple(map(chunked, (delta * u, delta, b, c))))
    return jnp.reshape(y, (-1, *u.shape[1:]))[:tokens]  # pyright: ignore[reportArgumentType]


def _filter(parallel: bool, start: Array, a: Array, delta: Array, left: Array, right: Array, reverse: bool) -> Array:
    """Each h = exp(delta a) h' + left (x) right of one chunk, where h' is the one before, or with `reverse` after."""

    def terms(delta: Array, left: Array, right: Array) -> tuple[Array, Array]:
        gain = jnp.exp(delta[..., None, :] * jnp.expand_dims(a, range(delta.ndim - 1)))
        return gain, left[..., None] * right[..., None, :]

    def step(state: Array, token: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        gain, added = terms(*token)
        state = gain * state + added
        return state, state

    if not parallel:
        return jax.lax.scan(step, start, (delta, left, right), reverse=reverse)[1]
    gain, added = jax.lax.associative_scan(
        lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), terms(delta, left, right), reverse=reverse
    )
    return gain * start[None] + added


def _over_states(x: Float[Array, "tokens batch states channels"], weights: Array) -> Array:
    """The weighted sum over states. Written out it is one loop, which the CPU runs faster than a reduction."""
    return functools.reduce(jnp.add, (x[:, :, s] * weights[:, :, s] for s in range(x.shape[2])))


def _forward(
    parallel: bool, a: Array, chunks: tuple[Array, ...]
) -> tuple[Array, tuple[Array, tuple[Array, ...], Array]]:
    def chunk(start: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        pushed, delta, b, c = inputs
        states = _filter(parallel, start, a, delta, b, pushed, False)
        return states[-1], (_over_states(states, c[..., None]), start)

    y, starts = jax.lax.scan(chunk, jnp.zeros((chunks[0].shape[2], *a.shape), chunks[0].dtype), chunks)[1]
    return y, (a, chunks, starts)


def _backward(
    parallel: bool, saved: tuple[Array, tuple[Array, ...], Array], dy: Array
) -> tuple[Array, tuple[Array, ...]]:
    a, chunks, starts = saved
    # The gradient of a state is the next one's, decayed by the next token's delta, plus its own output's.
    deltas = chunks[1].reshape(-1, *chunks[1].shape[2:])
    next_deltas = jnp.roll(deltas, -1, axis=0).reshape(chunks[1].shape)

    def chunk(carried: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (later, da), (pushed, delta, b, c, next_delta, start, dy) = carried, inputs
        states = _filter(parallel, start, a, delta, b, pushed, False)
        gradients = _filter(parallel, later, a, next_delta, c, dy, True)
        to_exponent = gradients * (states - b[..., None] * pushed[:, :, None])
        da = sum((each * step[:, None] for each, step in zip(to_exponent, delta, strict=True)), da)
        return (gradients[0], da), (
            _over_states(gradients, b[..., None]),
            _over_states(to_exponent, a[None, None]),
            jnp.einsum("tbsc,tbc->tbs", gradients, pushed),
            jnp.einsum("tbsc,tbc->tbs", states, dy),
        )

    nothing = jnp.zeros_like(starts[0]), jnp.zeros_like(starts[0])
    (_, da), to_chunks = jax.lax.scan(chunk, nothing, (*chunks, next_deltas, starts, dy), reverse=True)
    return da.sum(axis=0), to_chunks


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(parallel: bool, a: Array, chunks: tuple[Array, ...]) -> Array:
    return _forward(parallel, a, chunks)[0]


_scan.defvjp(_forward, _backward)
