"""FNet's Fourier transform, and FourierFormer's attention, which holds no array of tokens x tokens x channels."""

import warnings

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, UsageWarning
from rpe_jax.functional import at_least_float32, with_gradient
from rpe_jax.functional.attention import Options
from rpe_jax.nn.context import Context
from rpe_jax.nn.mixer import Kept, TokenMixer, Tokens
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers.softmax import MultiHeadSelfAttention

_SMALL = 0.1  # below this, series replace quotients that would cancel
_FACTORS_A_LOG = 4


class FourierMixing(TokenMixer):
    """The real part of the Fourier transform over tokens and channels. It has no parameters.

    Args:
        orthonormal: divide by the square root of tokens x width, as a pre-norm block needs. The paper does not.

    Source: Lee-Thorp et al., FNet, arXiv 2105.03824.
    """

    non_causal_reason = "its Fourier transform mixes every token with every other"

    def __init__(self, *, orthonormal: bool = True) -> None:
        self.orthonormal, self.positional = orthonormal, None

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        if context.mask is not None:
            raise UsageError("fnet cannot ignore padding: its transform depends on the length. Choose another mixer.")
        mixed = jnp.fft.fft2(at_least_float32(x)).real
        return mixed[:, :keep] * ((x.shape[1] * x.shape[2]) ** -0.5 if self.orthonormal else 1)


class FourierAttention(MultiHeadSelfAttention):
    """Attention whose weights are the product over channels of sinc(R (q - k))^power, normalised to sum to 1.

    It is slower than softmax attention. A bias is added to the weights' logarithm. A rotation is allowed with a
    warning: the kernel depends on the axes, so no rotation is relative under it.

    Args:
        power: even.
        radius: the learned R's starting value. The default gives small differences the temperature of softmax.
        per_channel: learn an R for each of a head's channels, rather than one for the layer.

    Source: Nguyen et al., FourierFormer, arXiv 2206.00206.
    """

    isotropic = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        power: int = 4,
        radius: float | None = None,
        per_channel: bool = False,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if power < 2 or power % 2:
            raise UsageError(f"power must be even and at least 2, so that no weight is negative; got {power}.")
        if radius is not None and radius <= 0:
            raise UsageError(f"radius must be above 0, got {radius}.")
        super().__init__(embed_dim, num_heads, positional=positional, dtype=dtype, rngs=rngs)
        start = (3 / (power * self.head_dim**0.5)) ** 0.5 if radius is None else radius
        self.power = power
        self.radius = nnx.Param(jnp.full(self.head_dim if per_channel else 1, start, jnp.float32))

    def accept(self, positional: PositionalModule) -> None:
        super().accept(positional)
        if "rotate" in positional.encoding.hooks:
            warnings.warn(
                f"{positional.encoding} is not relative under Fourier attention, whose kernel depends on the axes: "
                "moving all tokens together changes the output. A bias, such as alibi, stays relative.",
                UsageWarning,
                stacklevel=1,
            )

    def _options(self) -> Options:
        score_fn = jax.tree_util.Partial(_log_weights, self.power, self.radius[...].reshape(1, 1, 1, -1))
        return Options(score_fn=score_fn, scale=1.0)


def _log_weights(power: int, radius: Array, q: Array, k: Array) -> Array:
    return power * log_sinc_kernel(radius * at_least_float32(q), radius * at_least_float32(k))


def log_sinc_kernel(
    q: Float[Array, "*batch queries channels"], k: Float[Array, "*batch keys channels"]
) -> Float[Array, "*batch queries keys"]:
    """The sum over channels of log |sinc(q - k)|, where sinc u = sin u / u.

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


def _summed_forward(q: Array, k: Array) -> Array:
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


_summed = with_gradient(_summed_forward, _summed_backward)
