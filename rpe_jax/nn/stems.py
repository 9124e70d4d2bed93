"""Stems: what a model takes as its input, how that becomes tokens, and where those tokens are."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_at_least, require_at_most
from rpe_jax._sizes import PatchSize, Size, patch_grid, patch_sides, patchify, size_spec, unpatchify
from rpe_jax.encodings import Dims, Encoding, Learned, RelativeBias, Rotary, parts_of
from rpe_jax.functional import Positions, PositionsLike, as_positions, at_least_float32, masked_positions
from rpe_jax.nn.neighbourhood import Neighbourhood
from rpe_jax.nn.positional import EncodingParam
from rpe_jax.nn.stem_layers import (
    ConvStem,
    DepthAdapter,
    IdEmbedding,
    PatchEmbedding,
    PoolingEmbedding,
    ResidualEmbedding,
    SeriesEmbedding,
    StridedEmbedding,
    TokenEmbedding,
    require_images,
)

Shape = tuple[int, ...]  # of a batch
DepthUse = Literal["none", "channel", "coordinate", "both"]
IMAGE_LAYERS: dict[str, Any] = {
    "patch": PatchEmbedding,
    "conv": ConvStem,
    "residual": ResidualEmbedding,
    "pooling": PoolingEmbedding,
}


class Placement(NamedTuple):
    """The positions for the encoding's `embed`, those for its other hooks, and any limit on attention."""

    at_input: Positions
    in_attention: Positions
    neighbourhood: Neighbourhood | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stem(abc.ABC):
    """Base class for stems. A field takes the value of `ModelConfig`'s attribute of that name. It holds no weights.

    Attributes:
        causal: whether no token may read a later one.
        near_by_position: whether limits on attention are measured between the positions that the caller gives.
        rescales: whether the patches of any image are fitted into the coordinates of the training grid.
    """

    causal: ClassVar[bool] = False
    near_by_position: ClassVar[bool] = False

    in_channels: int
    rescales: bool = False

    @property
    @abc.abstractmethod
    def reads(self) -> str:
        """The name of the input kind."""

    @abc.abstractmethod
    def build(self, embed_dim: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> Any:
        """Return the layer that makes the tokens."""

    def build_depth_scale(self) -> EncodingParam | None:
        """Return the learned factor of a coordinate that comes from the input, if there is one."""
        return None

    @abc.abstractmethod
    def dims(self, num_heads: int, head_dim: int) -> Dims:
        """Return the sizes for which the encoding's parameters are made."""

    def attention_dims(self, dims: Dims, encoding: Encoding) -> Dims:
        """Return the sizes for the encoding's rotation and bias. Refuse one that cannot take their positions."""
        return dims

    @property
    def convolves(self) -> bool:
        """Whether a token depends on its neighbours' inputs."""
        return False

    @property
    def stride(self) -> int:
        """How many of the caller's tokens make one of the model's."""
        return 1

    def describe(self) -> str | None:
        """Return a line for a run's log, if the input's size was a choice."""
        return None

    def rescaled(self) -> Self:
        """Return the stem of `VisionTransformer.rescaled`."""
        raise UsageError("Rescaling applies to the grid of an image. Scale the positions of tokens yourself.")

    def check_inputs(self, inputs: Array) -> None:
        """Refuse inputs of the wrong type."""
        if not jnp.issubdtype(inputs.dtype, jnp.floating):
            raise UsageError(f"The model takes normalised floats, got {inputs.dtype}. Pass (inputs - mean) / std.")

    def patches(self, shape: Shape) -> tuple[int, ...] | None:
        """Return the patches along each axis in a batch of this shape, or None if it has no patches."""
        return None

    def position_grid(self, patches: tuple[int, ...]) -> tuple[int, ...]:
        """Return the grid that positions index, for this grid of patches."""
        return patches

    def mask_shape(self, shape: Shape) -> tuple[int, int]:
        """Return the examples and the tokens for which a caller gives a mask and positions."""
        return shape[0], math.prod(self.patches(shape) or shape[1:2])

    def zero_masked(self, inputs: Array, mask: Array) -> Array:
        """Return the inputs with zeros in place of masked tokens or patches, which may hold anything."""
        return jnp.where(jnp.expand_dims(mask, range(2, inputs.ndim)), inputs, 0)

    def tokens(self, layer: Callable[..., Array], inputs: Array, mask: Array | None) -> Array:
        """Apply the layer from `build`."""
        return layer(inputs)

    def token_mask(self, mask: Any) -> Any:
        """Return the mask of the model's tokens. One that joins several steps is real if its first step is."""
        return None if mask is None else mask[:, :: self.stride]

    def given_positions(self, positions: PositionsLike, shape: Shape, token_mask: Array | None) -> Positions:
        """Check a caller's positions. A token that joins several steps is where its first step is."""
        as_positions(positions, self.mask_shape(shape))
        given = as_positions(positions)
        if self.stride > 1:
            given = dataclasses.replace(given, values=given.values[..., :: self.stride, :])
        return as_positions(masked_positions(given, (shape[0], given.values.shape[-2]), token_mask))

    @abc.abstractmethod
    def default_positions(self, encoding: Encoding, shape: Shape) -> tuple[Positions, Positions]:
        """Return the positions at the input and in attention, for a caller who gives none."""

    def grid_positions(self, encoding: Encoding, shape: Shape) -> Positions | None:
        """Return the positions that follow from the shape alone, if any do."""
        return None

    def attention_positions(self, positions: Positions, inputs: Array, depth_scale: EncodingParam | None) -> Positions:
        """Return the positions with any coordinate that comes from the inputs."""
        return positions

    def distance_positions(self, shape: Shape, in_attention: Positions) -> Positions:
        """Return the positions between which a limit on attention is measured."""
        return in_attention


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageStem(Stem):
    """Makes a token of each patch of an image or a volume, row by row."""

    stem: str
    image_shape: Size
    patch_size: PatchSize
    positions: str
    depth_channel: bool
    depth_as: DepthUse | None
    depth_adapter: bool

    def __post_init__(self) -> None:
        if self.has_depth and (self.in_channels < 2 or len(self.image_shape) == 3):
            raise UsageError(REFUSALS["depth_as" if self.depth_as else "depth_channel"])
        if self.depth_adapter and not (self.stem == "patch" and self.depth_is_channel):
            raise UsageError(REFUSALS["depth_adapter"])
        if self.depth_is_coordinate and self.positions == "raster":
            raise UsageError("Depth as a coordinate needs grid positions, and positions='raster' has one index.")

    @property
    def reads(self) -> str:
        return "images" if len(self.image_shape) == 2 else "volumes"

    @property
    def has_depth(self) -> bool:
        """Whether the last channel of the input is depth."""
        return self.depth_channel or self.depth_as is not None

    @property
    def depth_is_coordinate(self) -> bool:
        return self.has_depth and self.depth_as not in ("none", "channel")

    @property
    def depth_is_channel(self) -> bool:
        return self.depth_as in ("channel", "both")

    @property
    def channels(self) -> int:
        """Of `pixels`."""
        return self.in_channels - self.has_depth + self.depth_is_channel

    @property
    def trained_patches(self) -> Size:
        return patch_grid(self.image_shape, self.patch_size)

    @property
    def convolves(self) -> bool:
        return self.stem != "patch"

    def build(self, embed_dim: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> Any:
        patch_size = self.patch_size if len(self.image_shape) == 2 else patch_sides(self.patch_size, 3)
        layer: Any = IMAGE_LAYERS[self.stem]
        if self.depth_adapter:
            layer = DepthAdapter
        if self.stem == "conv" and isinstance(patch_size, tuple):
            layer = StridedEmbedding
        return layer(patch_size, self.channels, embed_dim, dtype=dtype, rngs=rngs)

    def build_depth_scale(self) -> EncodingParam | None:
        return EncodingParam(jnp.ones((), jnp.float32)) if self.depth_is_coordinate else None

    def dims(self, num_heads: int, head_dim: int) -> Dims:
        return Dims(num_heads, head_dim, grid=self.position_grid(self.trained_patches))

    def attention_dims(self, dims: Dims, encoding: Encoding) -> Dims:
        if not self.depth_is_coordinate:
            return dims
        if not takes_depth(encoding):
            raise UsageError(
                f"Depth as a coordinate needs a rotation or a bias of real positions, such as cayley; got {encoding}."
            )
        return Dims(dims.num_heads, dims.head_dim, 3)

    def describe(self) -> str:
        patch = self.patch_size if isinstance(self.patch_size, int) else size_spec(self.patch_size, " x ")
        line = f"{self.reads.capitalize()} of {size_spec(self.image_shape, ' x ')} pixels, in patches of {patch}"
        if self.depth_as is not None:
            line += f"; --depth-as is {self.depth_as}"
        return line

    def rescaled(self) -> Self:
        return dataclasses.replace(self, rescales=True)

    def patches(self, shape: Shape) -> Size:
        layout = "depth as the last channel" if self.has_depth else "channels last"
        require_images(shape, len(self.image_shape), self.in_channels, layout)
        return patch_grid(shape[1:-1], self.patch_size)

    def position_grid(self, patches: tuple[int, ...]) -> tuple[int, ...]:
        return patches if self.positions == "grid" else (math.prod(patches),)

    def zero_masked(self, inputs: Array, mask: Array) -> Array:
        patches = super().zero_masked(patchify(inputs, self.patch_size), mask)
        return unpatchify(patches, inputs.shape[1:-1], self.patch_size)

    def pixels(self, inputs: Array) -> Array:
        """Return the channels that layers see. A hole in depth gets its patch's mean."""
        if not self.depth_is_channel:
            return inputs[..., : self.channels]
        depth = patchify(inputs[..., -1:], self.patch_size)
        filled = jnp.where(jnp.isnan(depth), _mean_depth(depth), depth).astype(inputs.dtype)
        return jnp.concatenate([inputs[..., :-1], unpatchify(filled, inputs.shape[1:-1], self.patch_size)], axis=-1)

    def tokens(self, layer: Callable[..., Array], inputs: Array, mask: Array | None) -> Array:
        return layer(self.pixels(inputs))

    def default_positions(self, encoding: Encoding, shape: Shape) -> tuple[Positions, Positions]:
        grid = self.position_grid(self.patches(shape))
        if self.rescales:
            return rescaled_positions(encoding, grid, self.position_grid(self.trained_patches))
        positions = Positions.for_grid(*grid)
        return positions, positions

    def grid_positions(self, encoding: Encoding, shape: Shape) -> Positions:
        return Positions.for_grid(*self.position_grid(self.patches(shape)))

    def attention_positions(self, positions: Positions, inputs: Array, depth_scale: EncodingParam | None) -> Positions:
        """A patch's mean depth is its third coordinate."""
        if depth_scale is None:
            return positions
        z = depth_scale[...] * _mean_depth(patchify(inputs[..., -1:], self.patch_size))
        return Positions(jnp.concatenate([jnp.broadcast_to(positions.values, (*z.shape[:2], 2)), z], axis=-1))

    def distance_positions(self, shape: Shape, in_attention: Positions) -> Positions:
        """The image's grid, so that neither raster indices nor augmented positions change who is near."""
        patches = self.patches(shape)
        return rescaled_grid(patches, self.trained_patches if self.rescales else patches)


def takes_depth(encoding: Encoding) -> bool:
    """Tell whether an encoding can have depth as a third coordinate."""
    inside = [part for part in parts_of(encoding) if part.hooks - {"embed"}]
    return bool(inside) and not any(part.integer_positions for part in inside)


def _mean_depth(patches: Float[Array, "batch patches pixels"]) -> Float[Array, "batch patches 1"]:
    """NaN is a hole, and is left out. A patch that is all holes gets its image's mean."""
    patches = at_least_float32(patches)
    of_patch = jnp.nanmean(patches, axis=2, keepdims=True)
    of_image = jnp.nan_to_num(jnp.nanmean(patches, axis=(1, 2), keepdims=True))
    return jnp.where(jnp.isnan(of_patch), of_image, of_patch)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenStem(Stem):
    """Takes the caller's own tokens and positions, each alone or joined by convolutions along time."""

    near_by_position = True

    coords: int | None
    grid: tuple[int, ...] | None
    series_patch: int

    def __post_init__(self) -> None:
        if self.coords is None:
            raise UsageError(REFUSALS["coords"])
        require_at_least(0, series_patch=self.series_patch)
        require_at_most(2**16, series_patch=self.series_patch)
        if self.series_patch and self.coords != 1:
            raise UsageError(REFUSALS["series_patch"])

    @property
    def reads(self) -> str:
        return "tokens"

    @property
    def convolves(self) -> bool:
        return self.series_patch > 0

    @property
    def stride(self) -> int:
        return self.series_patch or 1

    def build(self, embed_dim: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> Any:
        if self.series_patch:
            return SeriesEmbedding(self.series_patch, self.in_channels, embed_dim, dtype=dtype, rngs=rngs)
        return TokenEmbedding(self.in_channels, embed_dim, dtype=dtype, rngs=rngs)

    def dims(self, num_heads: int, head_dim: int) -> Dims:
        return Dims(num_heads, head_dim, self.coords, grid=self.grid)

    def check_inputs(self, inputs: Array) -> None:
        super().check_inputs(inputs)
        if inputs.ndim != 3:
            raise UsageError(f"Tokens must have shape [batch, tokens, features], got {list(inputs.shape)}.")

    def tokens(self, layer: Callable[..., Array], inputs: Array, mask: Array | None) -> Array:
        return layer(inputs, mask)

    def default_positions(self, encoding: Encoding, shape: Shape) -> tuple[Positions, Positions]:
        raise UsageError("This model takes tokens, so it needs their positions: model(features, positions).")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdStem(Stem):
    """Looks up the ids of a text, for a causal model. `stretched_to` tokens span the positions of the trained ones."""

    causal = True

    grid: tuple[int, ...]
    stretched_to: int | None = None

    def __post_init__(self) -> None:
        if len(self.grid or ()) != 1 or self.grid[0] < 1:
            raise UsageError(f"stem='ids' needs grid=(context,), the tokens in a training window; got {self.grid}.")

    @property
    def reads(self) -> str:
        return "text"

    def build(self, embed_dim: int, dtype: DTypeLike | None, rngs: nnx.Rngs) -> Any:
        return IdEmbedding(self.in_channels, embed_dim, rngs=rngs)

    def dims(self, num_heads: int, head_dim: int) -> Dims:
        return Dims(num_heads, head_dim, grid=self.grid)

    def check_inputs(self, inputs: Array) -> None:
        if inputs.ndim != 2 or not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise UsageError(f"This model takes integer ids [batch, tokens], got {inputs.dtype}{list(inputs.shape)}.")

    def default_positions(self, encoding: Encoding, shape: Shape) -> tuple[Positions, Positions]:
        tokens = shape[1]
        length = self.stretched_to or self.grid[0]
        tables = [part for part in parts_of(encoding) if isinstance(part, Learned | RelativeBias)]
        if tables and tokens > length:
            raise UsageError(
                f"{tables[0]} is a table for {length:,} tokens, and cannot go further to {tokens:,}. "
                "To stretch it over a longer context, add --scaling linear."
            )
        if self.stretched_to is None:
            positions = dataclasses.replace(Positions.for_grid(tokens), grid=self.grid)
            return positions, positions
        if tokens > length:
            raise UsageError(f"This model's positions are stretched over {length:,} tokens, but it got {tokens:,}.")
        at_input, in_attention = rescaled_positions(encoding, (length,), self.grid)
        return at_input.first(tokens), in_attention.first(tokens)

    def grid_positions(self, encoding: Encoding, shape: Shape) -> Positions:
        return self.default_positions(encoding, shape)[0]

    def distance_positions(self, shape: Shape, in_attention: Positions) -> Positions:
        return Positions.for_grid(shape[1])


STEMS: dict[str, type[Stem]] = {**dict.fromkeys(IMAGE_LAYERS, ImageStem), "tokens": TokenStem, "ids": IdStem}

# The options of `ModelConfig` that only some stems have, and what the others say to them.
REFUSALS = {
    "coords": "coords and stem='tokens' go together: patches have the coordinates of their grid.",
    "positions": "positions='raster' numbers patches, but this model is given its tokens' positions.",
    "grid": "grid is for stem='tokens'. The grid of patches follows from img_size and patch_size.",
    "series_patch": "series_patch convolves along time, so it needs tokens with one coordinate. Leave it out.",
    "depth_channel": "depth_channel needs images with a channel of depth after the others.",
    "depth_adapter": "depth_adapter needs stem='patch', and depth as a channel.",
    "depth_as": "depth_as needs images with a channel of depth after the others.",
}


def rescaled_grid(grid: tuple[int, ...], trained: tuple[int, ...]) -> Positions:
    """The cells of `grid` in the coordinates of `trained`, when both cover the same image.

    Example:
        >>> rescaled_grid((4,), (2,)).values[:, 0].tolist()
        [-0.25, 0.25, 0.75, 1.25]
    """
    cells = np.indices(grid).reshape(len(grid), -1).T
    return Positions(jnp.asarray(((cells + 0.5) * trained / grid - 0.5)[:, ::-1], jnp.float32), grid=grid)


def fits_any_grid(part: Encoding) -> bool:
    """Tell whether an encoding itself maps the cells of every grid to the same square, as DINOv3's does."""
    return isinstance(part, Rotary) and part.coordinates == "unit-grid"


def rescaled_positions(
    encoding: Encoding, grid: tuple[int, ...], trained: tuple[int, ...]
) -> tuple[Positions, Positions]:
    """The rescaled positions at the input and in attention.

    A table that is resized to the new grid is rescaled by that, so it is given the new grid's whole-number cells.
    """
    chosen = []
    for hooks in ({"embed"}, {"rotate", "bias"}):
        parts = [part for part in parts_of(encoding) if part.hooks & hooks and grid != trained]
        tables = [part for part in parts if part.integer_positions or fits_any_grid(part)]
        if rigid := [part for part in tables if not isinstance(part, Learned | RelativeBias | Rotary)]:
            raise UsageError(
                f"{rigid[0]} needs whole-number positions and has no table to interpolate, so its coordinates "
                "cannot be rescaled. Extend them instead."
            )
        if tables and (real := [part for part in parts if part not in tables]):
            raise UsageError(
                f"{tables[0]} needs whole-number positions and reads the same ones as {real[0]}, so they cannot be "
                "rescaled. Extend them instead."
            )
        chosen.append(rescaled_grid(grid, trained) if parts and not tables else Positions.for_grid(*grid))
    return chosen[0], chosen[1]
