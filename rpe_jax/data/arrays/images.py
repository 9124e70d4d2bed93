"""Arrays of images or volumes in any layout and type, and those of their masks and depth maps."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._sizes import Size, common_divisors, patch_grid, size_spec
from rpe_jax.data.images.legend import COLOUR, Masks, colour_codes, require_few_codes
from rpe_jax.data.images.matching import checked_depth, match_images, resize_nearest, value_range
from rpe_jax.data.lazy import Joined, LazyRows
from rpe_jax.data.options import DataOptions, task_of
from rpe_jax.data.readers import limits
from rpe_jax.data.schema import ImageSchema, Request, Schema
from rpe_jax.data.split import Split, require_finite
from rpe_jax.tasks import MISSING

_MOST_COLOURS = 4


class ImageArrays(NamedTuple):
    """All parts' images with their channels last, how many each part has, and their size before any resizing."""

    images: LazyRows
    counts: list[int]
    size: Size


def infer_images(parts: dict[str, dict[str, Any]], request: Request) -> ImageSchema:
    options = request.options
    arrays = _batches(parts, None)
    place, first = next(iter(arrays.items()))
    axes = _spatial_axes(first.shape, np.shape(parts[place]["labels"]), options, place)
    axis = None
    if first.ndim == axes + 2:
        axis = options.channel_axis or _channel_axis(first.shape[1:], place)
    shape = _channels_last(first.shape[1:], axis)
    if axes == 2 and axis is None and max(shape[:2]) > 20 * min(shape[:2]):
        axis = options.channel_axis
        if axis is None:
            raise UsageError(
                f"The inputs of {place} would be images of {shape[0]} x {shape[1]} pixels. If they are series or "
                "points, add their times or coordinates as positions, [examples, tokens, coordinates]. If they are "
                "grey images, add --channel-axis last."
            )
    schema = request.schema(ImageSchema, shape=shape).resolved(channel_axis=axis)
    if all(map(_fits_bytes, arrays.values())):
        return schema
    return dataclasses.replace(schema, floats=True, white=None)  # their scale is taken from the training split, later


def _spatial_axes(shape: tuple[int, ...], of_labels: tuple[int, ...], options: DataOptions, place: str) -> int:
    """Return 2 for images, and 3 for volumes."""
    if options.volumes and (len(shape) == 3 or (len(shape) == 4 and options.channel_axis)):
        raise UsageError(
            f"The inputs of {place} have the shape {shape}, which leaves no axis for a volume's slices. Leave out "
            f"{'--volumes or --channel-axis' if options.channel_axis else '--volumes'}."
        )
    has_3d_masks = task_of(options).per_pixel and of_labels == shape and len(shape) == 4
    if len(shape) == 5 or options.volumes or (has_3d_masks and min(shape[1:]) > _MOST_COLOURS):
        return 3
    return 2


def read_images(parts: dict[str, dict[str, Any]], schema: ImageSchema) -> ImageArrays:
    """Return the images as bytes or float32, at the schema's size."""
    arrays = _batches(parts, schema.shape)
    place, first = next(iter(arrays.items()))
    axes = len(schema.shape) - 1
    if first.ndim not in (axes + 1, axes + 2):
        kind = "images" if axes == 2 else "volumes"
        raise UsageError(f"This run takes {kind} of {list(schema.shape)}, but {place} has the shape {first.shape}.")
    axis = None
    if first.ndim == axes + 2:
        axis = schema.options.channel_axis
        if axis is None or _channels_last(first.shape[1:], axis) != schema.shape:
            axis = _channel_axis(first.shape[1:], place, schema)
    size = _channels_last(first.shape[1:], axis)[:-1]
    if math.prod(size) > limits.PIXELS:
        raise UsageError(f"The images of {place} have more than the limit of {limits.PIXELS:,} pixels each.")
    dtype = np.uint8 if all(map(_fits_bytes, arrays.values())) else np.float32
    convert = functools.partial(_converted, channel_axis=axis, dtype=dtype)
    for own_place, array in arrays.items():
        part: Any = LazyRows.of(array, convert=convert)
        require_finite(Split(part, np.zeros(len(part), int)), own_place)
    images = LazyRows.of(Joined(list(arrays.values())), convert=convert)
    return ImageArrays(match_images(images, schema, place, from_files=False), list(map(len, arrays.values())), size)


def require_depth_channel(schema: Schema, channels: int, name: str) -> None:
    """Refuse to take the images' last channel for depth where it is evidently something else."""
    if isinstance(schema, ImageSchema) and schema.depth_map:
        raise UsageError(
            f"{name} has depth maps of its own, so give --depth-as coordinate in place of --depth-channel."
        )
    if channels == 3 and schema.revision > 1:
        raise UsageError(
            f"{name} has three channels, so --depth-channel would take blue for depth. Store depth as an array called "
            "depth, and choose its use with --depth-as."
        )


def patch_labels(parts: dict[str, np.ndarray], schema: ImageSchema) -> dict[str, np.ndarray]:
    """Return each part's labels as `[images, patches]`, a row of patches after another."""
    size = schema.shape[:-1]
    grids = [patch_grid(size, side) for side in common_divisors(size)]
    shapes = {shape for grid in grids for shape in (grid, (*grid, 1), (math.prod(grid),))}
    flat = {}
    for place, labels in parts.items():
        if labels.shape[1:] not in shapes:
            choices = ", ".join(size_spec(grid, " x ") for grid in grids)
            raise UsageError(
                f"This task needs a label for each square patch, [images, rows, columns], but the labels of {place} "
                f"have the shape {labels.shape}. Images of {size_spec(size, ' x ')} pixels have {choices} patches. For "
                "a target for each image, use --task classification, regression or multi-label."
            )
        flat[place] = labels.reshape(len(labels), -1)
    if len({labels.shape[1] for labels in flat.values()}) > 1:
        raise UsageError(f"The labels of {' and '.join(flat)} are for different numbers of patches.")
    return flat


def _batches(parts: dict[str, dict[str, Any]], expected: tuple[int, ...] | None) -> dict[str, Any]:
    """Return each part's images as they are stored, with an axis of examples."""
    arrays = {}
    for place, part in parts.items():
        for kind in "lengths", "mask":
            if kind in part:
                raise UsageError(
                    f"The {kind} of {place} is for tokens, which need an array of positions too. To predict masks, "
                    "make them the labels, and add --task segmentation."
                )
        images = part["inputs"]
        if expected is not None and "labels" not in part:
            images = _with_batch_axis(images, expected, place)
        if images.ndim not in (3, 4, 5) or 0 in images.shape or images.dtype.kind not in "buif":
            raise UsageError(
                f"The inputs of {place} are {images.dtype} {images.shape}. Images are numbers of shape [examples, "
                "height, width], with or without an axis of channels, and volumes have one for depth too. Tokens need "
                "an array of positions too."
            )
        arrays[place] = images
    (place, first), *others = arrays.items()
    for other, array in others:
        if array.shape[1:] != first.shape[1:] or (array.dtype.kind == "f") != (first.dtype.kind == "f"):
            raise UsageError(
                f"The images of {place} are {first.dtype} {first.shape[1:]}, but those of {other} are {array.dtype} "
                f"{array.shape[1:]}. Store and scale all splits alike."
            )
    return arrays


def _with_batch_axis(images: Any, expected: tuple[int, ...], place: str) -> Any:
    """One new image may come without the axis of examples."""
    *size, channels = expected
    if images.ndim == 2 and images.shape[1] == math.prod(expected) and images.shape != tuple(size):
        raise UsageError(f"The images of {place} are flattened. Reshape them to [examples, *{list(expected)}].")
    with_channels = images.ndim == len(expected) and (images.shape[-1] == channels or images.shape == (channels, *size))
    if images.ndim == len(size) or with_channels:
        return np.asarray(images)[None]
    return images


def _channels_last(shape: tuple[int, ...], axis: str | None) -> tuple[int, ...]:
    if axis is None:
        return (*shape, 1)
    if axis == "first":
        return (*shape[1:], shape[0])
    return shape


def _channel_axis(shape: tuple[int, ...], place: str, schema: ImageSchema | None = None) -> str:
    """Return the side on which the first telling clue puts the channels."""
    first, middle, last = shape[0], shape[1], shape[-1]
    clues = [(first <= _MOST_COLOURS, last <= _MOST_COLOURS)]
    if len(shape) == 4 and schema is None and middle <= _MOST_COLOURS < last:
        raise UsageError(
            f"The volumes of {place} have the shape {shape}. If their second axis is channels, move it to the end. If "
            "the first is, add --channel-axis first."
        )
    if len(shape) == 4:  # a clip may have few frames
        clues.append((False, last <= _MOST_COLOURS))
    elif schema is not None or min(first, last) <= _MOST_COLOURS:  # else it may be a volume
        clues.append((first != middle == last, first == middle != last))
    if schema is not None:
        channels = schema.shape[-1]
        axis = schema.options.channel_axis
        clues = [(first == channels, last == channels), *clues, (axis == "first", axis == "last")]
    for says_first, says_last in clues:
        if says_first != says_last:
            return "first" if says_first else "last"
    if schema is not None and len(shape) == 3 and schema.shape[-1] not in shape:
        raise UsageError(f"This run takes images of {list(schema.shape)}, but those of {place} have the shape {shape}.")
    advice = " If they are volumes or video, add --volumes." if len(shape) == 3 else ""
    raise UsageError(
        f"The images of {place} have the shape {shape}, which leaves open where their channels are. Add "
        f"--channel-axis first or last.{advice}"
    )


def _fits_bytes(array: Any) -> bool:
    if array.dtype.kind == "f":
        return False
    if array.dtype.kind != "i" and array.dtype.itemsize == 1:
        return True
    low, high = value_range(array)
    return low >= 0 and high <= 255


def _converted(images: np.ndarray, *, channel_axis: str | None, dtype: Any) -> np.ndarray:
    if channel_axis is None:
        images = images[..., None]
    elif channel_axis == "first":
        images = np.moveaxis(images, 1, -1)
    if images.dtype == bool:
        images = images * np.uint8(255)
    with np.errstate(over="ignore"):  # the infinity is refused
        return np.ascontiguousarray(images, dtype)


def read_depth(parts: dict[str, Any], counts: list[int], size: Size, wanted: Size) -> LazyRows:
    """Return the parts' depth maps for so many images of this size, at the wanted one."""
    arrays = []
    for (place, depth), count in zip(parts.items(), counts, strict=True):
        arrays.append(_maps(depth, count, size, f"The depth of {place}"))
        for row in range(count):
            checked_depth(arrays[-1][row], f"Example {row} of {place}")
    return LazyRows.of(Joined(arrays), convert=functools.partial(_depth_at, size=wanted))


def _depth_at(depth: np.ndarray, size: Size) -> np.ndarray:
    return checked_depth(resize_nearest(depth, size), "A depth map")


def read_masks(parts: dict[str, Any], counts: list[int], size: Size, wanted: Size) -> Masks:
    """As `read_depth`, for the codes of `legend.py`."""
    arrays = []
    firsts = {}
    for (place, masks), count in zip(parts.items(), counts, strict=True):
        if masks.shape == (count, *size, 3) and masks.dtype == np.uint8 and np.max(masks[0]) > 1:
            masks = LazyRows.of(masks, convert=colour_codes)
        masks = _maps(masks, count, size, f"The masks of {place}")
        for row in range(count):
            values = np.unique(masks[row]).astype(np.float64)
            values = values[values >= 0]
            wrong = values[(values != values.round()) | (values >= 2 * COLOUR)]
            if wrong.size:
                raise UsageError(f"Mask {row} of {place} has the value {wrong[0]:g}, but a class is a whole number.")
            for code in values.astype(int).tolist():
                firsts.setdefault(code, f"Mask {row} of {place}")
            require_few_codes(firsts, f"The masks of {place}")
        arrays.append(masks)
    return Masks(LazyRows.of(Joined(arrays), convert=functools.partial(_codes_at, size=wanted)), firsts)


def _codes_at(masks: np.ndarray, size: Size) -> np.ndarray:
    masks = resize_nearest(masks, size)
    return np.where(masks >= 0, masks, np.int32(MISSING)).astype(np.int32)


def _maps(array: Any, count: int, size: Size, what: str) -> LazyRows:
    """Return `[examples, *size]`, without any axis for a single channel."""
    if count == 1 and array.shape in (size, (*size, 1)):
        array = np.asarray(array)[None]
    if array.shape not in ((count, *size), (count, *size, 1), (count, 1, *size)) or array.dtype.kind not in "buif":
        raise UsageError(
            f"{what} must be numbers of the shape {(count, *size)}, one for each pixel of {count:,} images of "
            f"{size_spec(size, ' x ')}; got {array.dtype} {array.shape}."
        )
    return LazyRows.of(array, convert=functools.partial(_reshaped, size=size))


def _reshaped(maps: np.ndarray, size: Size) -> np.ndarray:
    return maps.reshape(len(maps), *size)
