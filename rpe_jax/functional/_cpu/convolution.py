"""Convolutions, as sums of shifted arrays and matrix products. XLA's own have slow gradients on the CPU.

The 3 x 3 one is Winograd's F(4 x 4, 3 x 3) of Lavin and Gray, arXiv 1509.09308, with a quarter of the multiplications.
Each 4 x 4 tile of the output is A' ((G g G') * (B' d B)) A, for the kernel g and the 6 x 6 tile d of the input around
it. In float32 the error is about 1e-5 of the output's size.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax.functional._cpu.products import laid_out
from rpe_jax.functional.linear_map import with_gradient
from rpe_jax.functional.precision import at_least_float32

_OUTPUT_SIDE = 4
_INPUT_SIDE = 6

# B', G and A', from polynomial interpolation at 0, 1, -1, 2, -2 and infinity.
_OF_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OF_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TO_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])


def taps_of(images: Array, size: int, padding: int, stride: int = 1) -> list[Array]:
    """What each place of a square kernel sees, row by row. The last three axes are height, width and channels."""
    padded = jnp.pad(images, [(0, 0)] * (images.ndim - 3) + [(padding, padding)] * 2 + [(0, 0)])
    rows, columns = (side - size + 1 for side in padded.shape[-3:-1])
    return [
        jax.lax.slice_in_dim(jax.lax.slice_in_dim(padded, y, y + rows, stride, -3), x, x + columns, stride, -2)
        for y, x in itertools.product(range(size), repeat=2)
    ]


def _depthwise_forward(x: Array, kernel: Array) -> Array:
    weights = kernel.reshape(-1, *[1] * (x.ndim - 1), x.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, taps_of(x, len(kernel), len(kernel) // 2), weights))


def _depthwise_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """One more convolution, where automatic differentiation would pad an array for each tap."""
    (x, kernel), channels = saved, dy.shape[-1]
    taps = taps_of(x, len(kernel), len(kernel) // 2)
    sums = [(tap.reshape(-1, channels) * dy.reshape(-1, channels)).sum(axis=0) for tap in taps]
    return depthwise_conv(dy, kernel[::-1, ::-1]), jnp.stack(sums).reshape(kernel.shape)


depthwise_conv = with_gradient(_depthwise_forward, _depthwise_backward)


def _convolve(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    batch, height, width, inputs = x.shape
    outputs = kernel.shape[-1]
    tiles = _tiles(x)
    rows, columns = tiles.shape[2:4]

    tiles = _on_both_axes(_OF_INPUT, tiles.reshape(_INPUT_SIDE**2, batch * rows * columns, inputs))
    kernels = _on_both_axes(_OF_KERNEL, kernel.reshape(9, inputs, outputs))
    y = _on_both_axes(_TO_OUTPUT, jnp.matmul(tiles, kernels, precision="highest"))

    y = y.reshape(_OUTPUT_SIDE, _OUTPUT_SIDE, batch, rows, columns, outputs).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch, rows * _OUTPUT_SIDE, columns * _OUTPUT_SIDE, outputs)
    return y[:, :height, :width]


def _tiles(x: Array) -> Float[Array, "36 batch rows columns inputs"]:
    """Cut the images into overlapping tiles, with zeros beyond the edges. The first axis is the place in a tile."""
    height, width = (side + -side % _OUTPUT_SIDE for side in x.shape[1:3])
    padded = jnp.pad(x, [(0, 0), (1, 1 + height - x.shape[1]), (1, 1 + width - x.shape[2]), (0, 0)])
    return jnp.stack(taps_of(padded, _INPUT_SIDE, padding=0, stride=_OUTPUT_SIDE))


def _on_both_axes(matrix: np.ndarray, tiles: Array) -> Array:
    """Multiply each tile by a matrix from both sides. The first axis holds a tile, row by row."""
    both = jnp.asarray(np.kron(matrix, matrix), tiles.dtype)
    # An exported model may run where the default precision is far too low for these sums.
    product = jnp.matmul(both, jax.lax.collapse(tiles, 1), precision="highest")
    return product.reshape(len(both), *tiles.shape[1:])


def _convolve_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """The input's gradient is one more convolution, where automatic differentiation would pad 36 arrays."""
    x, kernel = saved
    dx = _convolve(dy, laid_out(kernel[::-1, ::-1].swapaxes(2, 3)))
    _, pull_back = jax.vjp(lambda kernel: _convolve(x, kernel), kernel)
    return dx, pull_back(dy)[0]


winograd_convolution = with_gradient(_convolve, _convolve_backward)


def conv3x3(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"], dtype: DTypeLike
) -> Float[Array, "batch height width outputs"]:
    """Convolve with stride 1 and zeros beyond the edges. A CPU computes in float32 or wider, and others in `dtype`."""

    def winograd(x: Array, kernel: Array) -> Array:
        wide = at_least_float32(x)  # half precision would lose the transforms' sums
        return winograd_convolution(wide, kernel.astype(wide.dtype)).astype(x.dtype)

    def direct(x: Array, kernel: Array) -> Array:
        axes = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x.astype(dtype), kernel.astype(dtype), (1, 1), "SAME", dimension_numbers=axes)
        return y.astype(x.dtype)

    return jax.lax.platform_dependent(x, kernel, cpu=winograd, default=direct)
