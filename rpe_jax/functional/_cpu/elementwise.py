"""Sines, the GELU and the norm, in forms that XLA's CPU compiler vectorises and computes once."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rpe_jax.functional.precision import at_least_float32

_PI_HEAD = 3.140625  # so few bits that its multiples are exact


@jax.custom_jvp
def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """Both tables, each computed once however many examples share it."""
    return _tables(angles)


@cos_and_sin.defjvp
def _cos_and_sin_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    cos, sin = cos_and_sin(primals[0])
    return (cos, sin), (-sin * tangents[0], cos * tangents[0])


@jax.jit
def _tables(angles: Array) -> tuple[Array, Array]:
    def plain(a: Array) -> tuple[Array, Array]:
        return jnp.cos(a), jnp.sin(a)

    def behind_branch(a: Array) -> tuple[Array, Array]:
        # XLA's CPU compiler would fuse the sines into the loop over examples, and so compute them again for each.
        # It fuses across an optimization barrier, but not across a branch. Both branches give the same values.
        return jax.lax.cond(jnp.isnan(a).all(), lambda nans: (nans, nans), plain, a)

    return jax.lax.platform_dependent(angles, cpu=behind_branch, default=plain)


def stored(x: Array) -> Array:
    """The same array, written to memory. On a CPU, a slice that XLA fuses with a rotation is not vectorised."""

    def behind_branch(x: Array) -> Array:
        first = (0,) * x.ndim
        return jax.lax.cond(jnp.isnan(x[first]), lambda x: x.at[first].multiply(2), lambda x: x, x)

    return jax.lax.platform_dependent(x, cpu=behind_branch, default=lambda x: x)


@jax.custom_jvp
def sine(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """sin x. XLA's is not vectorised on a CPU, so in float32 it is a polynomial there, within 1e-6 up to 1,000."""
    return _wave(x, jnp.sin, first_power=1)


@sine.defjvp
def _sine_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sine(primals[0]), tangents[0] * _wave(primals[0], jnp.cos, first_power=0)


@functools.partial(jax.jit, static_argnames=("plain", "first_power"))
def _wave(x: Array, plain: Callable[[Array], Array], first_power: int) -> Array:
    if x.dtype != jnp.float32:
        return plain(x)
    return jax.lax.platform_dependent(x, cpu=lambda x: _taylor_series(x, first_power), default=plain)


def _taylor_series(x: Array, first_power: int) -> Array:
    """The sine if the series starts at the power 1, the cosine if at 0."""
    half_periods = jnp.floor(x / math.pi + 0.5)
    rest = jnp.clip((x - half_periods * _PI_HEAD) - half_periods * (math.pi - _PI_HEAD), -1.6, 1.6)
    total = jnp.zeros_like(x)
    for term in range(6, -1, -1):
        total = total * (rest * rest) + (-1) ** term / math.factorial(2 * term + first_power)
    sign = 1 - 2 * (half_periods - 2 * jnp.floor(half_periods / 2))
    return sign * (total * rest if first_power else total)


def _standardised(x: Array, epsilon: float) -> tuple[Array, Array]:
    centred = x - x.mean(axis=-1, keepdims=True)
    gain = jax.lax.rsqrt((centred * centred).mean(axis=-1, keepdims=True) + epsilon)
    return centred * gain, gain


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def standardise(x: Array, epsilon: float) -> Array:
    """Give each row mean 0 and variance 1. The derivative is written in terms of the result, in fewer passes."""
    return _standardised(x, epsilon)[0]


@standardise.defjvp
def _standardise_jvp(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y, gain = _standardised(primals[0], epsilon)
    dx = gain * tangents[0]
    return y, dx - dx.mean(axis=-1, keepdims=True) - y * (dx * y).mean(axis=-1, keepdims=True)


@jax.custom_jvp
def gelu(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """The exact GELU, x Phi(x). `jax.nn.gelu` gets there through erfc, which is several times slower on the CPU."""
    return (x * _normal_cdf(at_least_float32(x))).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    x = at_least_float32(primals[0])
    slope = _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return gelu(primals[0]), tangents[0] * slope.astype(primals[0].dtype)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))
