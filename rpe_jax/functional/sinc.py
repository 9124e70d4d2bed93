"""FourierFormer's kernel, as a logarithm, without an array of tokens x tokens x channels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_SMALL = 0.1  # below this, series replace quotients that would cancel
_FACTORS_A_LOG = 4


def log_sinc_kernel(
    q: Float[Array, "*batch queries channels"], k: Float[Array, "*batch keys channels"]
) -> Float[Array, "*batch queries keys"]:
    """The sum over channels of log |sinc(q - k)|, where sinc u = sin u / u. It has reverse-mode derivatives only.

    Example:
        >>> log_sinc_kernel(jnp.ones((1, 3)), jnp.ones((2, 3))).tolist()
        [[0.0, 0.0]]

    Source: Nguyen et al., FourierFormer, arXiv 2206.00206.
    """
    shape = (*q.shape[:-1], k.shape[-2])
    q, k = (x.reshape(-1, *x.shape[-2:]) for x in (q, k))
    # The last axis is the one that is vectorised, so it gets the longer of the batch and the keys.
    if len(q) >= k.shape[1]:
        return _summed(q.T[:, :, None], k.T[:, None]).transpose(2, 0, 1).reshape(shape)
    return _summed(q.transpose(2, 0, 1)[..., None], k.transpose(2, 0, 1)[:, :, None]).reshape(shape)


def _with_waves(x: Array) -> tuple[Array, Array, Array]:
    return x, jnp.sin(x), jnp.cos(x)


@jax.custom_vjp
def _summed(q: Array, k: Array) -> Array:
    """The channels come first, and the other axes broadcast."""

    def grouped(x: Array) -> Array:
        x = jnp.pad(x, [(0, -len(x) % _FACTORS_A_LOG)] + [(0, 0)] * (x.ndim - 1))  # sinc 0 = 1
        return x.reshape(-1, _FACTORS_A_LOG, *x.shape[1:])

    def add(total: Array, group: tuple[Array, ...]) -> tuple[Array, None]:
        product = jnp.ones_like(total)
        for q, sin_q, cos_q, k, sin_k, cos_k in zip(*group, strict=True):
            u = q - k
            small, square = jnp.abs(u) < _SMALL, u * u
            series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
            product *= jnp.where(small, series, (sin_q * cos_k - cos_q * sin_k) / jnp.where(small, 1, u))
        return total + jnp.log(jnp.maximum(jnp.abs(product), 1e-36)), None

    start = jnp.zeros(jnp.broadcast_shapes(q.shape[1:], k.shape[1:]), q.dtype)
    return jax.lax.scan(add, start, (*_with_waves(grouped(q)), *_with_waves(grouped(k))))[0]


def _summed_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    def onto(x: Array, like: Array) -> Array:
        return x.sum([axis for axis, size in enumerate(like.shape) if size == 1], keepdims=True)

    def channel(values: tuple[Array, ...]) -> tuple[Array, Array]:
        q, sin_q, cos_q, k, sin_k, cos_k = values
        u, sin, cos = q - k, sin_q * cos_k - cos_q * sin_k, cos_q * cos_k + sin_q * sin_k
        small, square = jnp.abs(u) < _SMALL, u * u
        regular = ~small & (jnp.abs(sin) >= 1e-12)
        slope = jnp.where(regular, (u * cos - sin) / jnp.where(regular, u * sin, 1), 0)  # cot u - 1 / u
        weighted = cotangent * jnp.where(small, -u / 3 * (1 + square / 15 * (1 + square * 2 / 21)), slope)
        return onto(weighted, q), -onto(weighted, k)

    return jax.lax.map(channel, (*_with_waves(saved[0]), *_with_waves(saved[1])))


_summed.defvjp(lambda q, k: (_summed(q, k), (q, k)), _summed_backward)
