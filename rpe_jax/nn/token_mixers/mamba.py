"""Mamba's selective state-space layer, in one direction or in both. The scan's gradient keeps one state a chunk."""

import functools
import math
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import require_at_least, require_at_most, require_choice
from rpe_jax.functional import at_least_float32, with_gradient
from rpe_jax.nn.context import Context, Cursor
from rpe_jax.nn.layers import Dense, uniform
from rpe_jax.nn.mixer import Kept, OneToken, TokenMixer, Tokens
from rpe_jax.nn.token_mixers.base import reading_order

ScanMethod = Literal["sequential", "associative"]
_LONGEST_CHUNK = 32
_VALUES_A_CPU_CHUNK = 2**17  # so that its states stay in the core's cache


class ScanState(NamedTuple):
    """The inputs that the convolution still reads, and the state of the scan."""

    recent: Float[Array, "taps batch channels"]
    hidden: Float[Array, "batch states channels"]


class _Direction(nnx.Module):
    """One direction's convolution and state-space parameters."""

    def __init__(
        self, channels: int, states: int, taps: int, rank: int, dtype: DTypeLike | None, rngs: nnx.Rngs
    ) -> None:
        self.taps = nnx.Param(uniform(rngs, (taps, channels), taps**-0.5))
        self.taps_bias = nnx.Param(uniform(rngs, (channels,), taps**-0.5))
        self.select = Dense(channels, rank + 2 * states, use_bias=False, dtype=dtype, rngs=rngs)
        self.step = Dense(rank, channels, use_bias=False, dtype=dtype, rngs=rngs)
        first = jnp.exp(math.log(0.01) + uniform(rngs, (channels,), math.log(10)))  # from 0.001 to 0.1
        self.step_bias = nnx.Param(first + jnp.log(-jnp.expm1(-first)))
        self.log_rates = nnx.Param(jnp.tile(jnp.log(jnp.arange(1, states + 1, dtype=jnp.float32))[:, None], channels))
        self.skip = nnx.Param(jnp.ones(channels, jnp.float32))

    def __call__(
        self, x: Float[Array, "tokens batch channels"], real: Array | None, method: ScanMethod | None
    ) -> Float[Array, "tokens batch channels"]:
        (tokens, batch, channels), taps = x.shape, self.taps[...]
        # As a matrix: the CPU is slow to sum the weights' gradients over more axes.
        padded = jnp.pad(x.reshape(-1, channels), ((batch * (len(taps) - 1), 0), (0, 0)))
        u = self.taps_bias[...][None]
        for index, tap in enumerate(taps):
            u = u + tap[None] * padded[batch * index : batch * (index + tokens)]
        u = jax.nn.silu(u)
        delta, b, c = self._selected(u)
        delta = delta if real is None else jnp.where(real.reshape(-1, 1), delta, 0)
        signal, delta, b, c = (each.reshape(tokens, batch, -1) for each in (u, delta, b, c))
        y = selective_scan(signal, delta, -jnp.exp(self.log_rates[...]), b, c, method)
        return y + (self.skip[...][None] * u).reshape(x.shape)

    def _selected(self, u: Float[Array, "rows channels"]) -> tuple[Array, Array, Array]:
        """Return delta, B and C."""
        rank = self.step.kernel.shape[0]
        states = self.log_rates.shape[0]
        step, b, c = jnp.split(at_least_float32(self.select(u)), [rank, rank + states], axis=-1)
        return jax.nn.softplus(self.step(step) + self.step_bias[...][None]), b, c

    def advance(self, x: Float[Array, "batch channels"], state: ScanState) -> tuple[Array, ScanState]:
        """Return the output for one more token, and the state after it."""
        recent = jnp.concatenate([state.recent[1:], x[None]])
        u = jax.nn.silu(self.taps_bias[...][None] + (self.taps[...][:, None] * recent).sum(axis=0))
        delta, b, c = self._selected(u)
        decay = jnp.exp(-delta[:, None] * jnp.exp(self.log_rates[...])[None])
        hidden = decay * state.hidden + b[..., None] * (delta * u)[:, None]
        return (c[..., None] * hidden).sum(axis=1) + self.skip[...][None] * u, ScanState(recent, hidden)


class SelectiveScan(TokenMixer):
    """Mamba's layer. Each token reads those up to itself, and a class token reads all.

    Args:
        embed_dim: channels in a token.
        d_state: states for each inner channel.
        d_conv: the causal convolution's length.
        expand: inner channels over `embed_dim`.
        scan: "sequential" or "associative", which differ only in cost. By default the first on a CPU.
        depth: the model's blocks. The output weights start smaller by its square root.
        dtype: of the matrix products. The scan is in float32.

    Source: Gu and Dao, Mamba, arXiv 2312.00752.
    """

    non_causal_reason = None
    _directions: ClassVar[int] = 1

    def __init__(
        self,
        embed_dim: int,
        *,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        scan: ScanMethod | None = None,
        depth: int = 1,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_at_least(1, embed_dim=embed_dim, d_state=d_state, d_conv=d_conv, expand=expand, depth=depth)
        require_at_most(4096, d_conv=d_conv)  # each tap adds operations to the compiled program
        require_choice("scan", scan or "sequential", ("sequential", "associative"))
        inner, rank = expand * embed_dim, math.ceil(embed_dim / 16)
        self.positional = None
        self.scan: ScanMethod | None = scan
        self.input = Dense(embed_dim, inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.gate = Dense(embed_dim, inner, use_bias=False, dtype=dtype, rngs=rngs)
        self.directions = nnx.List(
            _Direction(inner, d_state, d_conv, rank, dtype, rngs) for _ in range(self._directions)
        )
        self.output = Dense(inner, embed_dim, use_bias=False, bound=(inner * depth) ** -0.5, dtype=dtype, rngs=rngs)

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        x = context.without_padding(x)
        there, back, real = reading_order(context, x.shape[1], middle=self._directions == 2)
        inner, real = at_least_float32(self.input(there(x).swapaxes(0, 1))), None if real is None else real.T
        y = self.directions[0](inner, real, self.scan)
        if self._directions == 2:
            y = (y + self.directions[1](inner[::-1], None if real is None else real[::-1], self.scan)[::-1]) / 2
        return self.output(back(y.swapaxes(0, 1))[:, :keep] * jax.nn.silu(self.gate(x[:, :keep])))

    def empty_state(self, batch: int, capacity: int) -> ScanState:
        taps, channels = self.directions[0].taps.shape
        recent = jnp.zeros((taps, batch, channels), jnp.float32)
        return ScanState(recent, jnp.zeros((batch, *self.directions[0].log_rates.shape), jnp.float32))

    def step(self, x: OneToken, state: ScanState, context: Context, cursor: Cursor) -> tuple[OneToken, ScanState]:
        y, state = self.directions[0].advance(at_least_float32(self.input(x[:, 0])), state)
        return self.output(y[:, None] * jax.nn.silu(self.gate(x))), state


class BidirectionalMamba(SelectiveScan):
    """Vision Mamba's layer: the mean of a forward and a backward `SelectiveScan` that share their outer weights.

    A class token is read in the middle of the other tokens.

    Source: Zhu et al., Vision Mamba, arXiv 2401.09417.
    """

    causal_twin = "selective-scan"
    _directions = 2


@functools.partial(jax.jit, static_argnames="method")  # so that all layers share one trace of both forms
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
    CPU and "associative" elsewhere.

    Source: Gu and Dao, Mamba, arXiv 2312.00752.
    """
    cached = min(_LONGEST_CHUNK, max(2, _VALUES_A_CPU_CHUNK // (u.shape[1] * a.size)))
    on_cpu = functools.partial(_chunked_scan, method == "associative", cached)
    elsewhere = functools.partial(_chunked_scan, method != "sequential", _LONGEST_CHUNK)
    return jax.lax.platform_dependent(u, delta, a, b, c, cpu=on_cpu, default=elsewhere)


def _chunked_scan(parallel: bool, longest: int, u: Array, delta: Array, a: Array, b: Array, c: Array) -> Array:
    tokens = len(u)
    fewest = math.ceil(tokens / longest)
    count = min(range(fewest, 2 * fewest), key=lambda count: -tokens % count)  # the least padding

    def chunked(x: Array) -> Array:
        x = jnp.pad(x, ((0, -tokens % count), (0, 0), (0, 0)))  # delta = 0 leaves the state as it is
        return x.reshape(count, -1, *x.shape[1:])

    forward = functools.partial(_forward, parallel)
    scan = with_gradient(lambda a, chunks: forward(a, chunks)[0], functools.partial(_backward, parallel), forward)
    y = scan(a, tuple(map(chunked, (delta * u, delta, b, c))))
    return y.reshape(-1, *u.shape[1:])[:tokens]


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
