"""The layers with which a stem turns patches, token features or ids into tokens."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from rpe_jax._errors import UsageError, require_at_least, require_choice
from rpe_jax._sizes import PatchSize, Size, patch_grid, patch_sides, patchify, size_spec
from rpe_jax.functional import EXACT, at_least_float32, nan_unless
from rpe_jax.functional._cpu import taps_of
from rpe_jax.nn.layers import Conv3x3, Dense, ImageNorm, LayerNorm, gelu

# About how much fainter these are than brightness, in CIFAR-10's training images.
_COLOUR_GAIN = 4.0
_EDGE_GAIN = 5.0
_DIAGONAL_GAIN = 12.0
_SERIES_TAPS = 5
_ID_INIT_STD = 0.25  # so that neither a sinusoid nor the first blocks drown the token
_MOST_ONE_HOT = 512


class ImageEmbedding(nnx.Module):
    """Makes a token for each patch of an image, row by row. A patch size with three sides is for volumes."""

    patch_size: PatchSize
    in_channels: int

    @property
    def sides(self) -> Size:
        """The patch's side along each axis."""
        return self.patch_size if isinstance(self.patch_size, tuple) else patch_sides(self.patch_size, 2)

    def grid(self, shape: tuple[int, ...]) -> Size:
        """The patches along each axis, in a batch of this shape."""
        require_images(shape, len(self.sides), self.in_channels)
        return patch_grid(shape[1:-1], self.patch_size)


def require_images(shape: tuple[int, ...], axes: int, channels: int, layout: str = "channels last") -> None:
    if len(shape) != axes + 2 or shape[-1] != channels:
        name, size = ("Images", "height, width") if axes == 2 else ("Volumes", "depth, height, width")
        raise UsageError(f"{name} must have shape [batch, {size}, {channels}], with {layout}, got {list(shape)}.")


class PatchEmbedding(ImageEmbedding):
    """Cut images into patches, row by row, and project each to a token. A patch with three sides cuts volumes.

    Example:
        >>> stem = PatchEmbedding(patch_size=4, in_channels=3, embed_dim=16, rngs=nnx.Rngs(0))
        >>> images = jnp.zeros((2, 8, 12, 3))
        >>> stem(images).shape, stem.grid(images.shape)
        ((2, 6, 16), (2, 3))
    """

    def __init__(
        self, patch_size: PatchSize, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.patch_size, self.in_channels = patch_size, in_channels
        self.projection = Dense(math.prod(self.sides) * in_channels, embed_dim, dtype=dtype, rngs=rngs)

    def __call__(self, images: Float[ArrayLike, "batch *size channels"]) -> Float[Array, "batch tokens dim"]:
        images = jnp.asarray(images)
        self.grid(images.shape)
        return self.projection(patchify(images, self.patch_size))


class DepthAdapter(PatchEmbedding):
    """A pretrained projection of the colours, and beside it one of the last channel, depth, which starts at zero.

    That one averages over a patch's pixels. As a sum, a few steps of Adam would drown the pretrained tokens.
    """

    def __init__(
        self, patch_size: PatchSize, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        super().__init__(patch_size, in_channels - 1, embed_dim, dtype=dtype, rngs=rngs)
        self.depth_projection = Dense(math.prod(self.sides), embed_dim, use_bias=False, dtype=dtype, rngs=rngs)
        self.depth_projection.kernel[...] = jnp.zeros_like(self.depth_projection.kernel[...])

    def __call__(self, images: Float[ArrayLike, "batch *size channels"]) -> Float[Array, "batch tokens dim"]:
        images = jnp.asarray(images)
        depth = patchify(images[..., -1:], self.patch_size)
        return super().__call__(images[..., :-1]) + self.depth_projection(depth / depth.shape[-1])


class ConvStem(ImageEmbedding):
    """Stages of convolution, norm and ReLU whose strides multiply to the patch size, then a projection.

    Args:
        patch_size: the side of the square of pixels that gives one token.
        in_channels: channels in a pixel.
        embed_dim: channels in a token.
        strides: by default the patch size's prime factors. A kernel is 3 wide, or from a stride s of 3, s + 2.
        widths: each stage's channels. By default they double up to `embed_dim`.
        norm: "layer" and "group" have no state. "batch" is the paper's, for a training loop of your own.
        dtype: of the matrix products.

    Example:
        >>> ConvStem(4, 3, 16, rngs=nnx.Rngs(0))(jnp.zeros((2, 8, 12, 3))).shape
        (2, 6, 16)

    Source: Xiao et al., Early Convolutions Help Transformers See Better, arXiv 2106.14881.
    """

    def __init__(
        self,
        patch_size: int,
        in_channels: int,
        embed_dim: int,
        *,
        strides: Sequence[int] | None = None,
        widths: Sequence[int] | None = None,
        norm: Literal["layer", "group", "batch"] = "layer",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        _require_square(patch_size)
        require_at_least(1, patch_size=patch_size, in_channels=in_channels, embed_dim=embed_dim)
        require_choice("norm", norm, ("layer", "group", "batch"))
        self.patch_size, self.in_channels = patch_size, in_channels
        self.strides = tuple(strides or prime_factors(patch_size) or [1])
        widths = tuple(widths or doubling_widths(len(self.strides), embed_dim))
        if math.prod(self.strides) != patch_size or len(widths) != len(self.strides) or min(*widths, *self.strides) < 1:
            raise UsageError(
                f"strides must multiply to the patch size {patch_size}, with one width for each, and all be at least "
                f"1; got the strides {self.strides} and the widths {widths}."
            )
        self.stages = nnx.List(
            Dense(_kernel_size(stride) ** 2 * inputs, outputs, use_bias=False, dtype=dtype, rngs=rngs)
            for stride, inputs, outputs in zip(self.strides, (in_channels, *widths[:-1]), widths, strict=True)
        )
        self.norms = nnx.List(_norm(norm, width, rngs) for width in widths)
        self.projection = Dense(widths[-1], embed_dim, dtype=dtype, rngs=rngs)

    def __call__(self, images: Float[ArrayLike, "batch height width channels"]) -> Float[Array, "batch tokens dim"]:
        x = jnp.asarray(images)
        rows, columns = self.grid(x.shape)
        for stride, stage, norm in zip(self.strides, self.stages, self.norms, strict=True):
            seen = jnp.concatenate(taps_of(x, _kernel_size(stride), 1, stride), axis=-1)
            x = jax.nn.relu(norm(at_least_float32(stage(seen))))
        return self.projection(x.reshape(len(x), rows * columns, x.shape[-1]))


def _require_square(patch_size: PatchSize) -> None:
    if isinstance(patch_size, tuple):
        raise UsageError(
            f"This stem takes square patches of images, not {size_spec(patch_size)}. Choose the stem patch or conv."
        )


class _StridedLevel(nnx.Module):
    def __init__(self, strides: Size, inputs: int, width: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.strides = strides
        taps = math.prod(map(_kernel_size, strides))
        self.convolution = Dense(taps * inputs, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = ImageNorm(width)

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(self.norm(self.convolution(_im2col(x, self.strides))))


class StridedEmbedding(ImageEmbedding):
    """`ConvStem` for volumes and oblong patches, with a stride for each axis.

    Its norm is over a whole example, so that a sparse volume's few filled patches stand out from its background.
    """

    def __init__(
        self, patch_size: Size, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.patch_size = patch_size
        self.in_channels = in_channels
        strides = list(itertools.zip_longest(*(prime_factors(side) or [1] for side in patch_size), fillvalue=1))
        widths = [in_channels, *doubling_widths(len(strides), embed_dim)]
        self.levels = nnx.List()
        for own, (inputs, outputs) in zip(strides, itertools.pairwise(widths), strict=True):
            self.levels.append(_StridedLevel(own, inputs, outputs, dtype, rngs))
        self.projection = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)

    def __call__(self, images: Float[ArrayLike, "batch *size channels"]) -> Float[Array, "batch tokens dim"]:
        x = jnp.asarray(images)
        tokens = math.prod(self.grid(x.shape))
        for level in self.levels:
            x = level(x)
        return self.projection(x.reshape(len(x), tokens, x.shape[-1]))


def _im2col(x: Array, strides: Size) -> Array:
    """Return all that a kernel sees at each of its places, row by row along the last axis."""
    x = jnp.pad(x, [(0, 0), *[(1, 1)] * len(strides), (0, 0)])
    for axis in range(len(strides), 0, -1):
        stride = strides[axis - 1]
        taps = _kernel_size(stride)
        span = x.shape[axis] - taps + 1
        x = jnp.concatenate([jax.lax.slice_in_dim(x, tap, tap + span, stride, axis) for tap in range(taps)], axis=-1)
    return x


def _norm(kind: str, width: int, rngs: nnx.Rngs) -> LayerNorm | nnx.GroupNorm | nnx.BatchNorm:
    if kind == "batch":
        return nnx.BatchNorm(width, momentum=0.9, epsilon=1e-5, rngs=rngs)
    if kind == "group":
        return nnx.GroupNorm(width, num_groups=math.gcd(width, 8), epsilon=1e-5, rngs=rngs)
    return LayerNorm(width, epsilon=1e-5)


def _kernel_size(stride: int) -> int:
    return 3 if stride <= 2 else stride + 2


def doubling_widths(count: int, last: int) -> list[int]:
    """Return widths that double up to the last. None is below 8, unless the last is."""
    return [max(last >> halvings, min(last, 8)) for halvings in reversed(range(count))]


def prime_factors(number: int) -> list[int]:
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if least is None else [least, *prime_factors(number // least)]


class MultiLevelEmbedding(ImageEmbedding):
    """A level for each prime factor of the patch size. The widths double up to `embed_dim`."""

    level_class: ClassVar[Callable[..., Any]]
    features_per_channel: ClassVar[int]
    projection_bound: ClassVar[float | None] = None

    def __init__(
        self, patch_size: int, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        _require_square(patch_size)
        self.patch_size = patch_size
        self.in_channels = in_channels
        sides = prime_factors(patch_size) or [1]
        widths = doubling_widths(len(sides) + 1, embed_dim)
        features = self.features_per_channel * in_channels
        self.pixels = Dense(features, widths[0], bound=self.projection_bound, dtype=dtype, rngs=rngs)
        self.levels = nnx.List()
        for side, (inputs, outputs) in zip(sides, itertools.pairwise(widths), strict=True):
            self.levels.append(type(self).level_class(side, inputs, outputs, dtype, rngs))

    def __call__(self, images: Float[ArrayLike, "batch height width channels"]) -> Float[Array, "batch tokens dim"]:
        images = jnp.asarray(images)
        rows, columns = self.grid(images.shape)
        x = gelu(self.pixels(self._features(images)))
        for level in self.levels:
            x = level(x)
        return x.reshape(len(x), rows * columns, x.shape[-1])

    @abc.abstractmethod
    def _features(self, images: Array) -> Array:
        """Return what the projection reads at each pixel."""


class _ResidualLevel(nnx.Module):
    def __init__(self, side: int, inputs: int, width: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.side = side
        self.merge = Dense(side * side * inputs, width, dtype=dtype, rngs=rngs)
        self.norm = LayerNorm(width)
        self.first = Conv3x3(width, width, dtype=dtype, rngs=rngs)
        self.second = Conv3x3(width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        batch, rows, columns = len(x), x.shape[1] // self.side, x.shape[2] // self.side
        x = self.merge(x.reshape(batch, rows, self.side, columns, -1).swapaxes(2, 3).reshape(batch, rows, columns, -1))
        return x + self.second(gelu(self.first(self.norm(x))))


class ResidualEmbedding(MultiLevelEmbedding):
    """A 3 x 3 convolution of the pixels, then a level for each prime factor of the patch size.

    A level merges squares of that side, widens the channels, and applies one residual block. The widths double up to
    `embed_dim`. It suits training from scratch on little data.
    """

    level_class = _ResidualLevel
    features_per_channel = 9

    def _features(self, images: Array) -> Array:
        return jnp.concatenate(taps_of(images, 3, 1), axis=-1)


class _PoolingLevel(nnx.Module):
    def __init__(self, side: int, inputs: int, width: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> None:
        self.side = side
        self.first = Conv3x3(inputs, width, dtype=dtype, rngs=rngs)
        self.first_norm = ImageNorm(width)
        self.second = Conv3x3(width, width, dtype=dtype, rngs=rngs)
        self.second_norm = ImageNorm(width)
        self.third = Conv3x3(width, width, dtype=dtype, rngs=rngs)
        self.third_norm = ImageNorm(width)

    def __call__(self, x: Array) -> Array:
        x = gelu(self.first_norm(_max_pooled(self.first(x), self.side)))
        inner = gelu(self.second_norm(self.second(x)))
        return x + gelu(self.third_norm(self.third(inner)))


class PoolingEmbedding(MultiLevelEmbedding):
    """A whitening filter and a projection of each pixel, then a level for each prime factor of the patch size.

    A level is a convolution that widens the channels, max pooling over squares of that side, and a residual block
    of two more. The widths double up to `embed_dim`.

    The design follows Jordan, 94% on CIFAR-10 in 3.29 Seconds on a Single GPU, arXiv 2404.00498, and learns photographs
    in few epochs. A fixed filter stands in for its fitted whitening, and each image's statistics for its batch norm.
    """

    level_class = _PoolingLevel
    features_per_channel = 4
    projection_bound = 0.5

    def _features(self, images: Array) -> Array:
        """Whiten: the mean and the three differences of the 2 x 2 square at each pixel, at about equal strength."""
        brightness = images.mean(axis=-1, keepdims=True)
        images = brightness + _COLOUR_GAIN * (images - brightness)
        padded = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)), mode="edge")
        here, right, below, opposite = taps_of(padded, 2, 0)
        parts = [
            here + right + below + opposite,
            _EDGE_GAIN * (here + right - below - opposite),
            _EDGE_GAIN * (here - right + below - opposite),
            _DIAGONAL_GAIN * (here - right - below + opposite),
        ]
        return jnp.concatenate(parts, axis=-1) / 4


def _max_pooled(x: Array, side: int) -> Array:
    """Return each square's maximum, as maxima of whole slices, whose gradient is fast on a CPU."""
    batch, height, width, channels = x.shape
    rows = height // side
    columns = width // side
    squares = x.reshape(batch * rows, side, columns, side * channels)
    over_rows = functools.reduce(jnp.maximum, jnp.split(squares, side, axis=1))
    over_both = functools.reduce(jnp.maximum, jnp.split(over_rows, side, axis=3))
    return over_both.reshape(batch, rows, columns, channels)


class TokenEmbedding(nnx.Module):
    """Project the caller's own token features, each alone, so that the mask makes no difference."""

    def __init__(self, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs) -> None:
        self.projection = Dense(in_channels, embed_dim, dtype=dtype, rngs=rngs)

    def __call__(self, features: Float[Array, "batch tokens channels"], mask: Array | None = None) -> Array:
        return self.projection(features)


class SeriesEmbedding(nnx.Module):
    """Make a token of every `stride` steps: stages of convolution, norm, GELU and pooling, then a projection.

    The first stage sees each step's change beside its value, since a smooth signal's fine detail is too faint to be
    learned from few examples. No token depends on how much padding follows the series.

    Example:
        >>> SeriesEmbedding(4, 3, 16, rngs=nnx.Rngs(0))(jnp.zeros((2, 10, 3))).shape
        (2, 3, 16)
    """

    def __init__(
        self, stride: int, in_channels: int, embed_dim: int, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.pools = tuple(prime_factors(stride) or [1])
        widths = [embed_dim] * len(self.pools)
        if len(widths) > 1:
            widths[0] = max(1, embed_dim // 2)  # the first stage has the most steps
        self.stages = nnx.List(
            Dense(_SERIES_TAPS * inputs, outputs, dtype=dtype, rngs=rngs)
            for inputs, outputs in zip([2 * in_channels, *widths[:-1]], widths, strict=True)
        )
        self.norms = nnx.List(LayerNorm(width, epsilon=1e-5) for width in widths)
        self.projection = Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs)

    def __call__(
        self, features: Float[ArrayLike, "batch steps channels"], mask: Bool[Array, "batch steps"] | None = None
    ) -> Float[Array, "batch tokens dim"]:
        x = at_least_float32(jnp.asarray(features))
        real = jnp.ones((*x.shape[:2], 1), x.dtype) if mask is None else mask[..., None].astype(x.dtype)
        x = jnp.concatenate([x, _changes(x, real)], axis=-1)
        for size, stage, norm in zip(self.pools, self.stages, self.norms, strict=True):
            x = jax.nn.gelu(norm(at_least_float32(stage(_taps(x * real)))))
            x = _sums(x * real, size)
            real = _sums(real, size)
            x = x / jnp.maximum(real, 1)
            real = jnp.minimum(real, 1)
        return self.projection(x)


def _changes(x: Array, real: Array) -> Array:
    """Return the change since the step before, over its root mean square in that series and channel."""
    paired = jnp.pad(real[:, 1:] * real[:, :-1], ((0, 0), (1, 0), (0, 0)))
    changes = jnp.diff(x, axis=1, prepend=x[:, :1]) * paired
    power = (changes**2).sum(axis=1, keepdims=True) / jnp.maximum(paired.sum(axis=1, keepdims=True), 1)
    return changes * jax.lax.rsqrt(power + 1e-6)


def _taps(x: Array) -> Array:
    """Return each step with its neighbours on both sides, and zeros beyond the ends."""
    padded = jnp.pad(x, ((0, 0), (_SERIES_TAPS // 2, _SERIES_TAPS // 2), (0, 0)))
    return jnp.concatenate([padded[:, tap : tap + x.shape[1]] for tap in range(_SERIES_TAPS)], axis=-1)


def _sums(x: Array, size: int) -> Array:
    """Return the sum of each run of `size` steps. The last may be shorter."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0)))
    return padded.reshape(len(x), -1, size, x.shape[-1]).sum(axis=2)


class IdEmbedding(nnx.Module):
    """A learned vector for each id of a vocabulary. An id outside it gives NaN."""

    def __init__(self, vocabulary: int, embed_dim: int, *, rngs: nnx.Rngs) -> None:
        self.vectors = nnx.Param(_ID_INIT_STD * jax.random.normal(rngs.params(), (vocabulary, embed_dim), jnp.float32))

    def __call__(self, ids: Int[ArrayLike, "batch tokens"]) -> Float[Array, "batch tokens width"]:
        ids = jnp.asarray(ids).astype(jnp.int32)
        vectors = self.vectors[...]
        if len(vectors) <= _MOST_ONE_HOT:  # the gradient of a gather is a scatter, which is slow on the CPU
            found = jnp.matmul(jax.nn.one_hot(ids, len(vectors), dtype=vectors.dtype), vectors, precision=EXACT)
        else:
            found = vectors[ids]
        return nan_unless(((ids >= 0) & (ids < len(vectors)))[..., None], found)
