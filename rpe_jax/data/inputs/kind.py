"""The kinds of input, each with its own preprocessing, augmentation, token count and exported arguments."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax._sizes import PatchSize, Size, covering, parse_size, patch_grid, size_spec
from rpe_jax.data.inputs.augmentation import Augmentation, rotate_about_centroid
from rpe_jax.data.lazy import LazyRows, Windows
from rpe_jax.functional import Positions

Shape = tuple[int, ...]
_USUAL_TOKENS = 64  # for a caller's model that does not say what its patches are
_PIXEL_OPTIONS = (
    *("resolution", "patch_size", "stem", "pool"),
    *("crop_padding", "flip", "random_erasing", "mixup", "cutmix", "mix_probability"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How stored inputs become the model's: `(inputs - mean) / std` for each channel, after any resizing.

    With `crop`, images are scaled to cover resolution / crop, and their centre is kept. A grey image is repeated for
    each of the means. `offsets` says that tokens' features are their offsets from the centroid, which are taken as
    "vectors" that rotate with the positions, or by their "lengths" alone. With `depth_map`, the last channel is
    depth: it is resized by nearest neighbour, and its zeros become NaN, which the model takes for holes.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    resolution: tuple[int, ...] | None = None
    kernel: Literal["bilinear", "bicubic"] = "bilinear"
    crop: float | None = None
    offsets: Literal["vectors", "lengths"] | None = None
    depth_map: bool = False

    def __post_init__(self) -> None:
        normalise_fields(self)

    def resized(self, images: Array | np.ndarray) -> Array:
        """Return images as floats, at the model's size and with its channels."""
        x = jnp.asarray(images, jnp.float32)
        colour = self._at_size(x[..., :-1] if self.depth_map else x, self.kernel)
        channels = len(self.mean) - self.depth_map
        if colour.shape[-1] == 1 < channels:
            colour = colour.repeat(channels, axis=-1)
        if not self.depth_map:
            return colour
        return jnp.concatenate([colour, self._at_size(x[..., -1:], "nearest")], axis=-1)

    def _at_size(self, x: Array, kernel: str) -> Array:
        if self.resolution is None:
            return x
        if self.crop is None:
            return jax.image.resize(x, (len(x), *self.resolution, x.shape[-1]), kernel)
        height, width = self.resolution
        size, (top, left) = covering(x.shape[1:3], self.resolution, self.crop)
        x = jax.image.resize(x, (len(x), *size, x.shape[-1]), kernel)
        return x[:, top : top + height, left : left + width]

    def normalised(self, inputs: Array | np.ndarray) -> Array:
        x = jnp.asarray(inputs, jnp.float32)
        return (x - np.array(self.mean, np.float32, ndmin=x.ndim)) / np.array(self.std, np.float32, ndmin=x.ndim)


class Examples(NamedTuple):
    """A split's arrays, or some rows of them, as a pytree. `positions` may be anything that the model takes as such."""

    inputs: Any
    targets: Any
    positions: Any
    mask: Any

    def take(self, rows: Array | np.ndarray) -> Self:
        return jax.tree.map(lambda array: array[rows], self)


class AugmentationKeys(NamedTuple):
    """Keys for each example's pixels, erasing and positions, and one for the whole batch."""

    pixels: Array
    erasing: Array
    positions: Array
    batch: Array


class ExportedArray(NamedTuple):
    """One argument of an exported file, without the batch axis."""

    name: str
    shape: Shape
    dtype: type


class ExportRequest(NamedTuple):
    """What decides an exported file's arguments.

    Attributes:
        shape: of one stored input.
        coords: coordinates in a position, if the data has any.
        schema: how the run's data was read.
        padded: whether the model can ignore padding.
        resolution: the user's, if any. Likewise `tokens`.
    """

    shape: Shape
    coords: int | None
    schema: Any
    padded: bool
    resolution: object
    tokens: int | None


class InputKind(abc.ABC):
    """Images, volumes, points with features, or text. A kind has no state. A `shape` is that of one stored example.

    Attributes:
        name: the plural, for messages and tables.
        options: those of a run's options that apply to this kind and not to all.
        refusals: for some of the other kinds' options, a clause that says why they cannot apply.
        is_stream: whether the examples are consecutive windows of one stream of ids, which can be cut to other lengths.
    """

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    refusals: ClassVar[Mapping[str, str]] = {}
    is_stream: ClassVar[bool] = False

    @abc.abstractmethod
    def check(self, examples: Examples) -> None:
        """Refuse arrays of the wrong shape or type."""

    @abc.abstractmethod
    def stem_options(self, examples: Examples, grid: Shape | None, resolution: Size | None) -> dict[str, Any]:
        """Return the options of `ModelConfig` that follow from the data."""

    def image_size(self, shape: Shape, resolution: Size | None = None) -> Size | None:
        """Return an example's sides after any resizing, or None if it has no pixels."""
        return None

    def at_resolution(self, preprocessing: Preprocessing, shape: Shape, resolution: Size) -> Preprocessing:
        """Return the preprocessing that resizes examples to this size."""
        raise self._no_resolution()

    def _no_resolution(self) -> UsageError:
        return UsageError(f"A resolution applies to images, but this run's data is {self.name}.")

    def count_tokens(self, shape: Shape, preprocessing: Preprocessing, patch_size: PatchSize | None) -> int:
        """Return the tokens in one example. `patch_size` is the model's, if it has one."""
        return shape[0]

    def for_epoch(self, examples: Examples, seed: int, epoch: int) -> Examples:
        """Return a training split as this epoch reads it, in arrays of the same shapes."""
        return examples

    def prepared(self, examples: Examples, preprocessing: Preprocessing) -> Examples:
        """Return the examples as the model takes them."""
        return examples

    def check_augmentation(self, options: Augmentation, *, per_token: bool) -> None:
        """Refuse to move pixels that the examples do not have, or whose targets would stay behind."""
        if options.moves_pixels:
            raise UsageError(f"crop_padding and flip apply to images, but this data is {self.name}. Leave them out.")

    def augmented(
        self, examples: Examples, preprocessing: Preprocessing, options: Augmentation, keys: AugmentationKeys
    ) -> Examples:
        """Return `prepared` examples whose inputs have been changed at random."""
        return self.prepared(examples, preprocessing)

    def augmented_targets(self, targets: Array, options: Augmentation, keys: Array) -> Array:
        """Return the targets of `augmented`, whose `keys.pixels` these are."""
        return targets

    def augmented_positions(self, examples: Examples, options: Augmentation, keys: AugmentationKeys, model: Any) -> Any:
        """Return positions moved at random. One draw serves a batch, so that it still shares its sines and cosines."""
        return options.positions(keys.batch, model.grid_positions(examples.inputs.shape))

    def from_exported(self, arrays: Sequence[Array], request: ExportRequest) -> Examples:
        """Bring an exported file's arguments to the stored shape as reading a file does, but for rounding to bytes."""
        inputs, positions, mask = (*arrays, None, None)[:3]
        return Examples(inputs, None, positions, mask)

    @abc.abstractmethod
    def exported_arrays(self, request: ExportRequest) -> list[ExportedArray]:
        """Return an exported file's arguments: the inputs, then any positions, then any mask."""


def _require_measurements(inputs: np.ndarray, axes: int, remark: str) -> None:
    if inputs.ndim != axes or 0 in inputs.shape[1:]:
        raise UsageError(
            "inputs must be images [n, height, width, channels] without positions, or tokens [n, tokens, features] "
            f"with positions; got shape {inputs.shape} {remark}"
        )
    if inputs.dtype not in (np.uint8, np.float32):
        raise UsageError(f"inputs must be uint8 or float32, got {inputs.dtype}. Convert them with astype.")


class Images(InputKind):
    """`[examples, height, width, channels]`, without positions."""

    name = "images"
    axes: ClassVar[int] = 2
    options = (*_PIXEL_OPTIONS, "pretrained", "depth_as", "depth_channel")

    def check(self, examples: Examples) -> None:
        remark = "without positions. Grey images need a last axis of size 1."
        _require_measurements(examples.inputs, self.axes + 2, remark)
        if examples.mask is not None:
            raise UsageError("A mask marks the padding among tokens, and images have none. Leave it out.")

    def stem_options(self, examples: Examples, grid: Shape | None, resolution: Size | None) -> dict[str, Any]:
        shape = examples.inputs.shape[1:]
        return {"img_size": self.image_size(shape, resolution), "in_channels": shape[-1]}

    def image_size(self, shape: Shape, resolution: Size | None = None) -> Size:
        """A height and a width alone leave a volume its slices."""
        resolution = resolution or ()
        if len(resolution) > self.axes:
            raise UsageError(f"The resolution of images is HEIGHTxWIDTH, got {size_spec(resolution)}.")
        return (*shape[: self.axes - len(resolution)], *resolution)

    def at_resolution(self, preprocessing: Preprocessing, shape: Shape, resolution: Size) -> Preprocessing:
        size = self.image_size(preprocessing.resolution or shape, resolution)
        return dataclasses.replace(preprocessing, resolution=size)

    def count_tokens(self, shape: Shape, preprocessing: Preprocessing, patch_size: PatchSize | None) -> int:
        if patch_size is None:
            return _USUAL_TOKENS
        return math.prod(patch_grid(self.image_size(shape, preprocessing.resolution), patch_size))

    def prepared(self, examples: Examples, preprocessing: Preprocessing) -> Examples:
        x = preprocessing.resized(examples.inputs)
        if preprocessing.depth_map:
            depth = x[..., -1:]
            x = jnp.concatenate([x[..., :-1], jnp.where(depth > 0, depth, jnp.nan)], axis=-1)
        return examples._replace(inputs=preprocessing.normalised(x))

    def _movement(self, options: Augmentation) -> Callable[[Array, Array], Array] | None:
        """Return the function of a key and an example that moves its pixels, if any are moved."""
        return options.pixels if options.moves_pixels else None

    def check_augmentation(self, options: Augmentation, *, per_token: bool) -> None:
        if per_token and self._movement(options):
            raise UsageError(
                "crop_padding, flip and rotate would move patches away from their targets. Set 0 and --no-flip."
            )

    def augmented(
        self, examples: Examples, preprocessing: Preprocessing, options: Augmentation, keys: AugmentationKeys
    ) -> Examples:
        if move := self._movement(options):
            examples = examples._replace(
                inputs=jax.vmap(move)(keys.pixels, jnp.asarray(examples.inputs)),
                targets=self.augmented_targets(examples.targets, options, keys.pixels),
            )
        examples = self.prepared(examples, preprocessing)
        if options.random_erasing:
            examples = examples._replace(inputs=jax.vmap(options.erase)(keys.erasing, examples.inputs))
        return examples

    def augmented_targets(self, targets: Array, options: Augmentation, keys: Array) -> Array:
        """Masks move with their images. Where a shift fills in zeros, pixels have no class."""
        move = self._movement(options)
        if move is None or targets.ndim <= self.axes:
            return targets
        from_one = jnp.asarray(targets, jnp.int32)[..., None] + 1
        return jax.vmap(move)(keys, from_one)[..., 0] - 1

    def from_exported(self, arrays: Sequence[Array], request: ExportRequest) -> Examples:
        schema = request.schema
        images = arrays[0]
        if schema.depth_map:
            depth = arrays[1] if schema.needs_depth else jnp.zeros(images.shape[:-1])
            images = jnp.concatenate([images, depth[..., None]], axis=-1, dtype=jnp.float32)
        steps = {"kernel": schema.kernel, "crop": schema.crop, "depth_map": schema.depth_map}
        resizing = Preprocessing(mean=(0.0,), std=(1.0,), resolution=self.image_size(request.shape), **steps)
        return Examples(resizing.resized(images), None, None, None)

    def exported_arrays(self, request: ExportRequest) -> list[ExportedArray]:
        if request.tokens is not None:
            raise UsageError(f"tokens is for token data, but this run takes {self.name}. Leave it out.")
        schema = request.schema
        before_crop = [round(side / (schema.crop or 1)) for side in request.shape[:-1]]
        size = self.image_size(request.shape, parse_size(request.resolution or before_crop))
        channels = request.shape[-1] - schema.depth_map
        arrays = [ExportedArray("images", (*size, channels), np.float32 if schema.floats else np.uint8)]
        if schema.depth_map and schema.needs_depth:
            arrays.append(ExportedArray("depth", size, np.float32))
        return arrays


class Volumes(Images):
    """`[examples, depth, height, width, channels]`. The frames of a video are its slices."""

    name = "volumes"
    axes = 3
    options = (*_PIXEL_OPTIONS, "rotate")

    def _movement(self, options: Augmentation) -> Callable[[Array, Array], Array] | None:
        return options.voxels if options.moves_pixels or options.rotate else None


class Points(InputKind):
    """`[examples, tokens, features]`, with positions and perhaps a mask."""

    name = "tokens"
    options = ("pool", "series_patch", "rotate")

    def check(self, examples: Examples) -> None:
        inputs, _, positions, mask = examples
        _require_measurements(inputs, 3, "with positions.")
        count, tokens, _ = inputs.shape
        if positions.shape[:-1] != (count, tokens) or positions.shape[-1] == 0 or positions.dtype != np.float32:
            raise UsageError(
                f"positions must be float32 [{count}, {tokens}, coords], got {positions.dtype} {list(positions.shape)}."
            )
        if mask is None:
            return
        if mask.shape != (count, tokens) or mask.dtype != np.bool_:
            raise UsageError(f"mask must be bool [{count}, {tokens}], got {mask.dtype} {list(mask.shape)}.")
        empty = np.flatnonzero(~mask.any(axis=1))
        if empty.size:
            raise UsageError(f"Example {empty[0]} has no real token. The mask is True where a token is real.")

    def stem_options(self, examples: Examples, grid: Shape | None, resolution: Size | None) -> dict[str, Any]:
        features = examples.inputs.shape[-1]
        return {"stem": "tokens", "in_channels": features, "coords": examples.positions.shape[-1], "grid": grid}

    def prepared(self, examples: Examples, preprocessing: Preprocessing) -> Examples:
        inputs = examples.inputs
        if preprocessing.offsets == "lengths":
            inputs = jnp.broadcast_to(jnp.linalg.norm(inputs, axis=-1, keepdims=True), inputs.shape)
        return examples._replace(inputs=preprocessing.normalised(inputs))

    def augmented(
        self, examples: Examples, preprocessing: Preprocessing, options: Augmentation, keys: AugmentationKeys
    ) -> Examples:
        if options.rotate:
            rotate = functools.partial(jax.vmap(rotate_about_centroid), keys.pixels)  # points have no pixels
            examples = examples._replace(positions=rotate(examples.positions, examples.mask))
            if preprocessing.offsets == "vectors":
                examples = examples._replace(inputs=rotate(examples.inputs, examples.mask))
        return self.prepared(examples, preprocessing)

    def augmented_positions(self, examples: Examples, options: Augmentation, keys: AugmentationKeys, model: Any) -> Any:
        return jax.vmap(options.positions)(keys.positions, Positions(jnp.asarray(examples.positions)))

    def exported_arrays(self, request: ExportRequest) -> list[ExportedArray]:
        if request.resolution is not None:
            raise self._no_resolution()
        tokens = request.tokens or request.shape[0]
        arrays = [
            ExportedArray("features", (tokens, request.shape[1]), np.float32),
            ExportedArray("positions", (tokens, request.coords or 0), np.float32),
        ]
        if request.padded:
            arrays.append(ExportedArray("mask", (tokens,), np.bool_))
        return arrays


class TokenIds(InputKind):
    """Integers `[examples, tokens]`, whose positions are their indices."""

    name = "text"
    refusals: ClassVar[Mapping[str, str]] = {
        "stem": ", where a stem that joins neighbours would see the future",
        "pool": ", where a class token or a mean would see the future",
    }
    is_stream = True

    def check(self, examples: Examples) -> None:
        inputs = examples.inputs
        if inputs.dtype != np.int32 or inputs.shape[1] == 0 or examples.targets.shape != inputs.shape:
            raise UsageError(
                "Windows of text are int32 [n, tokens], with labels of that shape; got inputs "
                f"{inputs.dtype} {list(inputs.shape)} and labels {list(examples.targets.shape)}. Images are "
                "[n, height, width, channels], and tokens with features need positions."
            )
        if examples.mask is not None:
            raise UsageError("Windows of text take no mask. Give padding the label -1.")

    def stem_options(self, examples: Examples, grid: Shape | None, resolution: Size | None) -> dict[str, Any]:
        return {"stem": "ids", "grid": examples.inputs.shape[1:]}

    def for_epoch(self, examples: Examples, seed: int, epoch: int) -> Examples:
        """Cut the text at other places in each epoch, so that no token always stands at the start of a window."""
        inputs = examples.inputs
        if not isinstance(inputs, LazyRows) or not isinstance(inputs.source, Windows):
            return examples
        shift = int(np.random.RandomState([seed, epoch, 1]).randint(inputs.shape[1]))

        def shifted(rows: LazyRows) -> LazyRows:
            return dataclasses.replace(rows, source=dataclasses.replace(rows.source, shift=shift))

        return examples._replace(inputs=shifted(inputs), targets=shifted(examples.targets))

    def exported_arrays(self, request: ExportRequest) -> list[ExportedArray]:
        if request.resolution is not None:
            raise self._no_resolution()
        return [ExportedArray("ids", (request.tokens or request.shape[0],), np.int32)]
