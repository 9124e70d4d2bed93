"""The dense layer, norms, convolutions and activation. Each equals its Flax counterpart in values and gradients.

They are here to use the faster forms in `functional/_cpu`; docs/performance.md says what each is worth.
"""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_at_most
from rpe_jax.functional import at_least_float32
from rpe_jax.functional._cpu import contract, conv3x3, depthwise_conv, matmul, standardise
from rpe_jax.functional._cpu import gelu as gelu
from rpe_jax.nn.context import Context

_SHARED_DRAW = 2**16


class Dense(nnx.Module):
    """y = x W + b, with float32 parameters. A half-precision `dtype` rounds x and W, but not y."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        use_bias: bool = True,
        bound: float | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(uniform(rngs, (inputs, outputs), bound or inputs**-0.5))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if use_bias else None
        self.dtype = dtype

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel = self.kernel[...]
        y = product(as_rows(x, len(kernel)), kernel, self.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)[None]
        return y.reshape(*x.shape[:-1], kernel.shape[1])


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], bound: float) -> Array:
    """Starting weights between -bound and bound.

    JAX compiles its sampler for each shape. Threefry's draws start alike at any size, so small arrays share one.
    """
    key = rngs.params()
    extends = jax.threefry_partitionable.value and jax.random.key_impl(key) == "threefry2x32"
    if not extends or math.prod(shape) > _SHARED_DRAW:
        return jax.random.uniform(key, shape, jnp.float32, -bound, bound)
    return _leading(jax.random.uniform(key, (_SHARED_DRAW,), jnp.float32, -bound, bound), shape)


@functools.partial(jax.jit, static_argnums=1)
def _leading(values: Array, shape: tuple[int, ...]) -> Array:
    return values[: math.prod(shape)].reshape(shape)


def as_rows(x: ArrayLike, channels: int) -> Float[Array, "rows channels"]:
    """A layer's input with its leading axes merged, which makes its products faster."""
    if jnp.shape(x)[-1:] != (channels,):
        raise UsageError(f"This layer takes {channels} channels, got an array of shape {list(jnp.shape(x))}.")
    return jnp.reshape(x, (-1, channels))


def product(rows: Float[Array, "rows inputs"], kernel: Array, dtype: DTypeLike | None) -> Float[Array, "rows outputs"]:
    """The matrix product in `dtype`, by default the wider of its factors'. In half precision the result is float32."""
    if dtype is not None and jnp.finfo(dtype).bits < 32:
        return contract("ri,io->ro", rows.astype(jnp.float32), kernel.astype(jnp.float32), dtype)
    dtype = dtype or jnp.result_type(rows, kernel)
    return matmul(rows.astype(dtype), kernel.astype(dtype))


class LayerNorm(nnx.Module):
    """Layer normalisation over the last axis, in float32 or wider."""

    def __init__(self, width: int, *, epsilon: float = 1e-6) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        rows = standardise(at_least_float32(x).reshape(-1, x.shape[-1]), self.epsilon)
        return (rows * self.scale[...][None] + self.bias[...][None]).reshape(x.shape)


class ImageNorm(LayerNorm):
    """Group normalisation with one group: over all pixels and channels of each image, in float32 or wider."""

    def __call__(self, x: Float[Array, "batch *size channels"]) -> Float[Array, "batch *size channels"]:
        images = standardise(at_least_float32(x).reshape(-1, math.prod(x.shape[1:])), self.epsilon)
        pixels = images.reshape(-1, x.shape[-1])
        return (pixels * self.scale[...][None] + self.bias[...][None]).reshape(x.shape)


class RMSNorm(nnx.Module):
    """Division by the root mean square over the last axis, in float32 or wider."""

    def __init__(self, width: int, *, epsilon: float = 1e-6) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        rows = at_least_float32(x).reshape(-1, x.shape[-1])
        gain = jax.lax.rsqrt((rows * rows).mean(axis=-1, keepdims=True) + self.epsilon)
        return (rows * gain * self.scale[...][None]).reshape(x.shape)


NORMS: dict[str, type[LayerNorm | RMSNorm]] = {"layer": LayerNorm, "rms": RMSNorm}


class DepthwiseConv(nnx.Module):
    """Correlate each channel with a square kernel of its own, with zeros beyond the edges."""

    def __init__(self, channels: int, size: int = 3, *, use_bias: bool = True, rngs: nnx.Rngs) -> None:
        if size < 1 or size % 2 == 0:
            raise UsageError(f"kernel_size must be odd and at least 1, got {size}.")
        require_at_most(63, kernel_size=size)  # each tap adds operations to the compiled program
        self.kernel = nnx.Param(uniform(rngs, (size, size, channels), 1 / size))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32)) if use_bias else None

    def __call__(self, x: Float[Array, "*batch height width channels"]) -> Float[Array, "*batch height width channels"]:
        y = depthwise_conv(x, self.kernel[...].astype(x.dtype))
        if self.bias is None:
            return y
        return (y.reshape(-1, x.shape[-1]) + self.bias[...][None].astype(x.dtype)).reshape(x.shape)

    def on_patches(
        self, x: Float[Array, "batch tokens channels"], context: Context, user: str
    ) -> tuple[Float[Array, "batch prefix channels"], Float[Array, "batch patches channels"]]:
        """The prefix tokens as they are, and the others convolved on their grid. `user` names the layer in errors."""
        prefix, grid = context.patches(x.shape[1], user)
        patches = context.without_padding(x)[:, prefix:]
        return x[:, :prefix], self(patches.reshape(len(x), *grid, -1)).reshape(patches.shape)


class Conv3x3(nnx.Module):
    """A 3 x 3 convolution with stride 1, zeros beyond the edges and no bias. The kernel is a matrix, for Muon."""

    def __init__(self, inputs: int, outputs: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(uniform(rngs, (9 * inputs, outputs), (9 * inputs) ** -0.5))
        self.dtype = dtype

    def __call__(self, x: Float[Array, "batch height width inputs"]) -> Float[Array, "batch height width outputs"]:
        return conv3x3(x, self.kernel[...].reshape(3, 3, x.shape[-1], -1), self.dtype or x.dtype)
