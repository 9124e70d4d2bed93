"""Sizes of images, volumes and patches: as users write them, and as they are chosen by default."""

import itertools
import math
import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rpe_jax._errors import UsageError

Size = tuple[int, ...]  # an image's height and width, or a volume's depth, height and width
PatchSize = int | tuple[int, ...]  # one side for all axes, or a side for each


def _parse_sides(size: object) -> Size:
    """Read `48x64` or (48, 64). The result is empty if that is no size."""
    if isinstance(size, tuple | list):
        size = size_spec(size)
    if not isinstance(size, str | numbers.Integral):
        return ()
    sides = [side.strip() for side in re.split("[xX\u00d7]", str(size))]
    if not all(re.fullmatch("[1-9][0-9]{0,3}", side) for side in sides):
        return ()
    return tuple(map(int, sides))


def parse_resolution(size: object) -> tuple[int, int]:
    """Read `48x64` or (48, 64) as height and width, and `48` or 48 as a square."""
    sides = _parse_sides(size)
    if len(sides) not in (1, 2):
        raise UsageError(f"A resolution is HEIGHTxWIDTH in pixels, from 1 to 9999, such as 48x64; got {size!r}.")
    return sides[0], sides[-1]


def parse_size(size: object) -> Size:
    """As `parse_resolution`, but a volume's `16x48x64` is read too."""
    sides = _parse_sides(size)
    return sides if len(sides) == 3 else parse_resolution(size)


def parse_patch_size(size: object) -> PatchSize:
    sides = _parse_sides(size)
    if len(sides) not in (1, 2, 3):
        raise UsageError(f"patch_size is a side from 1 to 9999, or one for each axis as in 2x4x4; got {size!r}.")
    return sides[0] if len(sides) == 1 else sides


def size_spec(sides: Iterable[object], separator: str = "x") -> str:
    return separator.join(map(str, sides))


def suitable_size(height: int, width: int, *, most: float = math.inf, patch_size: int | None = None) -> tuple[int, int]:
    """A size near this one, with the area of a square of side `most` or less, that patches divide into few tokens.

    Example:
        >>> suitable_size(28, 28), suitable_size(31, 37), suitable_size(3000, 4000, most=64)
        ((28, 28), (32, 36), (56, 72))
    """
    scale = min(1, most / math.sqrt(height * width))
    if patch_size is None and 9 <= height * width / small_patch_size(height, width) ** 2 <= 100 and scale == 1:
        return height, width
    patch = patch_size or max(1, round(scale * math.sqrt(height * width) / 8))
    rows, columns = (max(1, min(round(scale * each / patch), 9999 // patch)) for each in (height, width))
    return rows * patch, columns * patch


def small_patch_size(height: int, width: int) -> int:
    """The patch size that divides an image into the nearest to 36 tokens: 4 for 28 or 32 pixels."""
    return min(common_divisors((height, width)), key=lambda n: abs(math.log(height * width / n**2 / 36)))


def volume_patch_size(size: Size, tokens: int) -> Size:
    """The most nearly cubic patch that cuts a volume into about so many tokens. It need not divide the volume.

    A short clip or a thin stack keeps at least four patches along its first axis.

    Example:
        >>> volume_patch_size((28, 28, 28), 343), volume_patch_size((8, 64, 64), 256)
        ((4, 4, 4), (2, 8, 8))
    """

    def near(wanted: float, side: int) -> int:
        divisor = min(_divisors(side), key=lambda n: abs(math.log(n / wanted)))
        if 2 / 3 <= divisor / wanted <= 3 / 2:
            return divisor
        return min(side, max(1, round(wanted)))

    depth, height, width = size
    voxels = math.prod(size) / tokens
    thickness = near(min(voxels ** (1 / 3), depth / 4), depth)
    side = math.sqrt(voxels / thickness)
    return thickness, near(side, height), near(side, width)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def common_divisors(size: Sequence[int]) -> list[int]:
    """The sides of the square or cubic patches that divide this size."""
    return _divisors(math.gcd(*size))


def covering(image: Sequence[int], size: Sequence[int], crop: float | None) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size to scale an image to, and the top left corner of the part of this size that is then kept.

    Example:
        >>> covering((300, 400), (224, 224), 0.875), covering((300, 400), (224, 224), None)
        (((256, 341), (16, 58)), ((224, 224), (0, 0)))
    """
    if crop is None:
        return (size[0], size[1]), (0, 0)
    scale = max(size[0] / image[0], size[1] / image[1]) / crop
    height, width = (max(int(side * scale + 1e-6), least) for side, least in zip(image, size, strict=True))
    return (height, width), ((height - size[0]) // 2, (width - size[1]) // 2)


def patch_sides(patch_size: PatchSize, axes: int) -> Size:
    if isinstance(patch_size, numbers.Integral):
        return (int(patch_size),) * axes
    assert not isinstance(patch_size, int)
    if len(patch_size) != axes:
        example = "4x8" if axes == 2 else "2x4x4"
        raise UsageError(
            f"The patch size {size_spec(patch_size)} has {len(patch_size)} sides, but this data has {axes} axes. Give "
            f"one side, or one for each axis as in {example}."
        )
    return tuple(patch_size)


def nearest_multiple(size: Sequence[int], patch_size: PatchSize) -> Size:
    """The nearest size that this patch divides."""
    sides = patch_sides(patch_size, len(size))
    return tuple(max(1, round(length / side)) * side for length, side in zip(size, sides, strict=True))


def patch_grid(size: Sequence[int], patch_size: PatchSize) -> Size:
    """The patches along each axis of an image or a volume."""
    nearest = nearest_multiple(size, patch_size)
    sides = patch_sides(patch_size, len(size))
    if nearest != tuple(size):
        patch = size_spec(sides) if isinstance(patch_size, tuple) else patch_size
        thing, one = ("image", "an image") if len(size) == 2 else ("volume", "a volume")
        raise UsageError(
            f"The patch size {patch} does not divide a {size_spec(size, ' x ')} {thing}. Use {one} whose sides are "
            f"multiples of {patch}, such as {size_spec(nearest)}, or build the model with one of these patch sizes: "
            f"{size_spec(common_divisors(size), ', ')}."
        )
    return tuple(length // side for length, side in zip(size, sides, strict=True))


def patchify(images: Any, patch_size: PatchSize) -> Any:
    """Cut `[batch, *size, channels]` into `[batch, patches, pixels * channels]`, row by row."""
    batch, *size, channels = images.shape
    sides = patch_sides(patch_size, len(size))
    grid = patch_grid(size, patch_size)
    cut = images.reshape(batch, *itertools.chain(*zip(grid, sides, strict=True)), channels)
    last = cut.ndim - 1
    patches = cut.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
    return patches.reshape(batch, math.prod(grid), math.prod(sides) * channels)


def unpatchify(patches: Any, size: Sequence[int], patch_size: PatchSize) -> Any:
    """The inverse of `patchify`, for images of this size."""
    axes = len(size)
    cut = patches.reshape(len(patches), *patch_grid(size, patch_size), *patch_sides(patch_size, axes), -1)
    interleaved = itertools.chain(*((1 + axis, 1 + axes + axis) for axis in range(axes)))
    return cut.transpose(0, *interleaved, cut.ndim - 1).reshape(len(patches), *size, -1)
