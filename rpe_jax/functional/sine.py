"""A sine for large arrays. XLA's own is not vectorised on the CPU."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_PI_HEAD = 3.140625  # so few bits that its multiples are exact


@jax.custom_jvp
def sine(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """sin x. In float32 on a CPU it is a polynomial, within 1e-6 for arguments up to 1,000."""
    return _wave(x, 1)


@sine.defjvp
def _sine_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sine(primals[0]), tangents[0] * _wave(primals[0], 0)


def _wave(x: Array, first_power: int) -> Array:
    """The sine if the series starts at the power 1, the cosine if at 0."""
    if x.dtype != jnp.float32 or jax.default_backend() != "cpu":
        return jnp.sin(x) if first_power else jnp.cos(x)
    half_turns = jnp.floor(x / math.pi + 0.5)
    rest = jnp.clip((x - half_turns * _PI_HEAD) - half_turns * (math.pi - _PI_HEAD), -1.6, 1.6)
    total = jnp.zeros_like(x)
    for term in range(6, -1, -1):
        total = total * (rest * rest) + (-1) ** term / math.factorial(2 * term + first_power)
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    return sign * (total * rest if first_power else total)
