"""The scale of the training images and their depth, and other images made to match. In depth, 0 is a hole."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from PIL import Image

from rpe_jax._errors import UsageError
from rpe_jax._sizes import Size
from rpe_jax.data.images.files import Shape, resize
from rpe_jax.data.lazy import LazyRows, row_blocks
from rpe_jax.data.schema import ImageSchema

_MOST_UNIT_RATIO = 30  # beyond it, new depth is in another unit, as millimetres are to metres


def value_range(images: Any, *, depth: bool = False) -> tuple[float, float]:
    """Return the lowest and the highest value, but for a last channel of `depth`, reading a block of rows at a time."""
    channels = slice(-1 if depth else None)
    blocks = (images[rows][..., channels] for rows in row_blocks(images))
    ends = np.array([(block.min(), block.max()) for block in blocks])
    return float(ends.min()), float(ends.max())


def with_scale(schema: ImageSchema, images: Any) -> ImageSchema:
    """Note what a white pixel is in these training images, so that new ones can be scaled to match."""
    if schema.depth_map:
        schema = dataclasses.replace(schema, mean_depth=depth_moments(images)[0])
    if images.dtype == np.uint8 or (schema.depth_map and not schema.floats):
        return schema
    low, high = value_range(images, depth=schema.depth_channel or schema.depth_map)
    white = None
    if schema.bit_depth == 16:
        white = high
    elif low >= 0 and high <= 1:
        white = 1.0
    elif low >= 0 and 127 < high <= 255:
        white = 255.0
    return dataclasses.replace(schema, floats=True, white=white, span=(low, high))


def match_images(images: LazyRows, schema: ImageSchema, place: str, *, from_files: bool) -> LazyRows:
    """Return the images at the schema's size and on its scale. Those from files were cropped as they were decoded."""
    *size, channels = schema.shape
    if images.shape[-1] != channels:
        raise UsageError(f"This run takes {channels} channels, and the images of {place} have {images.shape[-1]}.")
    if schema.bit_depth == 16 and images.dtype == np.uint8:
        raise UsageError(f"This run was trained on 16-bit images, but {place} holds bytes. Give it all 16 bits.")
    scale = 1.0
    if images.dtype == np.uint8 and schema.floats and schema.white is not None:
        scale = schema.white / 255
    elif schema.floats and from_files and schema.bit_depth != 16:
        raise UsageError(
            "This run was trained on floats whose scale is not that of images, so image files cannot be made "
            "to match. Give an .npz file with arrays that are prepared as the training ones were."
        )
    else:
        _require_similar_range(images, schema, place)
    shape = Shape(tuple(size), schema.kernel, None if from_files else schema.crop)
    if images.shape[1:-1] != shape.size or shape.crop is not None:
        images = LazyRows.of(images, convert=functools.partial(_resized, shape=shape))
    if scale != 1:
        images = LazyRows.of(images, convert=functools.partial(np.multiply, np.float32(scale)))
    return images


def _require_similar_range(images: LazyRows, schema: ImageSchema, place: str) -> None:
    if images.dtype != np.uint8 and schema.white is not None:
        least, most = 0, schema.white
        low, high = value_range(images, depth=schema.depth_channel)
        differs = low < -most / 10 or high > 2 * most or 0 < high <= 1 < most
    elif schema.span is not None:
        least, most = schema.span
        low, high = value_range(images, depth=schema.depth_channel)
        differs = max(least - low, high - most) > 10 * (most - least)
    else:
        return
    if differs:
        raise UsageError(
            f"This run was trained on values from {least:g} to {most:g}, but those of {place} run from {low:g} to "
            f"{high:g}. Scale them as the training images were."
        )


def _resized(images: np.ndarray, *, shape: Shape) -> np.ndarray:
    new_shape = (len(images), *shape.size, images.shape[-1])
    if len(shape.size) == 3:
        resized = np.asarray(jax.image.resize(images, new_shape, "linear"))
        return resized.round().astype(np.uint8) if images.dtype == np.uint8 else resized
    resized = np.empty(new_shape, images.dtype)
    for index, channel in np.ndindex(len(images), images.shape[-1]):
        resized[index, ..., channel] = resize(Image.fromarray(images[index, ..., channel]), shape)
    return resized


def resize_nearest(maps: np.ndarray, size: Size) -> np.ndarray:
    """Resize `[examples, *size]` without blending any values."""
    for axis, (old, new) in enumerate(zip(maps.shape[1:], size, strict=True), 1):
        if old != new:
            maps = maps.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return maps


def _rgbd(images: Any, depth: Any, rows: np.ndarray) -> np.ndarray:
    """Return these images with their depth as a last channel. Without maps, all is a hole."""
    pixels = images[rows]
    maps = np.zeros(pixels.shape[:-1]) if depth is None else depth[rows]
    return np.concatenate([pixels, maps[..., None]], axis=-1, dtype=np.float32)


def with_depth(images: Any, depth: Any, schema: ImageSchema, place: str) -> LazyRows:
    """Append depth maps that `checked_depth` has passed, unless they are in another unit than the run's."""
    rgbd = LazyRows.of(np.arange(len(images)), convert=functools.partial(_rgbd, images, depth))
    if depth is not None and schema.mean_depth:
        mean, _ = depth_moments(rgbd)
        if mean and not 1 / _MOST_UNIT_RATIO < mean / schema.mean_depth < _MOST_UNIT_RATIO:
            raise UsageError(
                f"This run was trained on a mean depth of {schema.mean_depth:.4g}, but that of {place} is {mean:.4g}. "
                "Give depth in the unit of training."
            )
    return rgbd


def checked_depth(depth: np.ndarray, name: str) -> np.ndarray:
    """Return depth as float32, with 0 at its holes."""
    if depth.dtype.kind == "u" and depth.itemsize == 2:
        depth = np.where(depth == 2**16 - 1, 0, depth)  # out of the sensor's range
    with np.errstate(over="ignore"):
        depth = depth.astype(np.float32)
    wrong = depth[np.isinf(depth) | (depth < 0)]
    if wrong.size:
        raise UsageError(f"{name} has the depth {wrong[0]:g}. Depth is above 0, with 0 or NaN where it is unknown.")
    return np.nan_to_num(depth)


def depth_moments(rgbd: Any) -> tuple[float, float]:
    """Return the mean and the standard deviation of depth, without its holes. A deviation of 0 is returned as 1."""
    count = total = squares = 0.0
    for rows in row_blocks(rgbd):
        depth = rgbd[rows][..., -1].astype(np.float64)
        count += np.count_nonzero(depth)
        total += float(depth.sum())
        squares += float(np.square(depth).sum())
    mean = total / max(count, 1)
    variance = squares / max(count, 1) - mean**2
    return mean, math.sqrt(variance) if variance > 1e-12 * mean**2 else 1.0
