"""Files of masks and of depth maps, whose values are read as they are and never blended."""

import functools
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from rpe_jax._errors import UsageError
from rpe_jax._progress import ProgressBar
from rpe_jax.data.images.files import (
    Shape,
    Unreadable,
    deep_colour_mode,
    exif_orientation,
    opened,
    quietly,
    resize,
    upright_size,
)
from rpe_jax.data.images.legend import Masks, colour_codes, require_few_codes
from rpe_jax.data.images.matching import checked_depth
from rpe_jax.data.lazy import LazyRows, MappedFile
from rpe_jax.data.readers.cache import CacheEntry, file_stamp
from rpe_jax.data.schema import ImageSchema

_MOST_THIN_CLASSES = 2


class Pair(NamedTuple):
    """An image's file, and that of its mask or its depth map."""

    image: str
    map: str


def read_depth_maps(pairs: Sequence[Pair], schema: ImageSchema, place: str | None) -> Any:
    """Return `[images, height, width]`. `place` identifies the cache's entry, and None keeps nothing on the disk."""
    shape = Shape(schema.shape[:2], "nearest", schema.crop)
    files_by_type: dict[str, str] = {}

    def read(pair: Pair) -> np.ndarray:
        depth = _read_map(pair, "depth map", _depth_values)
        kind = "floats" if depth.dtype.kind == "f" else f"{min(8 * depth.itemsize, 16)} bits"
        files_by_type.setdefault(kind, pair.map)
        if len(files_by_type) > 1:
            listing = ", and ".join(f"{file} has {kind}" for kind, file in files_by_type.items())
            raise UsageError(f"The depth maps are not on one scale: {listing}. Save all in one way.")
        return _resized(checked_depth(depth, pair.map), shape)

    if place is None:
        return np.stack(list(map(read, pairs)))
    return _cached(pairs, (place, "depth", shape), read, np.float32, shape, dict)[0]


def read_mask_files(pairs: Sequence[Pair], schema: ImageSchema, place: str, *, by_colour: bool, listed: bool) -> Masks:
    """With `by_colour`, a palette gives colours, not indices. Unless the classes are `listed`, blur is refused."""
    shape = Shape(schema.shape[:2], "nearest", schema.crop)
    files: dict[int, str] = {}
    solid: set[int] = set()  # the codes that fill a square of 2 x 2 pixels somewhere, which a blurred edge does not

    def read(pair: Pair) -> np.ndarray:
        codes = _read_map(pair, "mask", functools.partial(_mask_codes, by_colour=by_colour))
        for code in np.unique(codes).tolist():
            files.setdefault(code, pair.map)
        require_few_codes(files, f"The masks up to {pair.map}")
        corner = codes[1:, 1:]
        fills = (corner == codes[:-1, 1:]) & (corner == codes[1:, :-1]) & (corner == codes[:-1, :-1])
        solid.update(np.unique(corner[fills]).tolist())
        return _resized(codes.astype(np.int32), shape)

    def facts() -> dict[str, Any]:
        return {"files": list(files.items()), "solid": sorted(solid)}

    codes, found = _cached(pairs, (place, "masks", shape, by_colour), read, np.int32, shape, facts)
    firsts = dict(found["files"])
    thin = sorted(firsts.keys() - found["solid"])
    if not listed and len(thin) > _MOST_THIN_CLASSES:
        raise UsageError(
            f"{len(thin):,} values or colours in the masks of {place} occur only in thin lines, as in "
            f"{firsts[thin[0]]}, so the edges seem to be blurred. Resize masks by nearest neighbour. If these are "
            "classes, list all in a file classes.txt."
        )
    return Masks(codes, {code: f"The mask {file}" for code, file in firsts.items() if code >= 0})


def shared_palette(files: Sequence[str]) -> bytes | None:
    """Return the palette, if all of these files have the same. Only then does an index mean the same in each."""
    longest = b""
    for file in files:
        try:
            with quietly(), opened(file) as image:
                if image.mode != "P" or image.palette is None:
                    return None
                palette = bytes(image.getpalette() or ())
        except Unreadable:
            return None  # reading it will say what is wrong
        shorter, longest = sorted([palette, longest], key=len)
        if not longest.startswith(shorter):
            return None
    return longest


def _read_map(pair: Pair, kind: str, values_of: Callable[[Image.Image], np.ndarray]) -> np.ndarray:
    try:
        with quietly(), opened(pair.map) as image:
            orientation = exif_orientation(image)
            values = values_of(image)
            size = upright_size(pair.image)
    except Unreadable as reason:
        raise UsageError(f"The {kind} {pair.map} cannot be read: {reason}.") from None
    if size is None:
        return values
    if values.shape != size:
        raise UsageError(
            f"The {kind} {pair.map} has {values.shape[0]} x {values.shape[1]} pixels, but its image {pair.image} has "
            f"{size[0]} x {size[1]}. Give both one size."
        )
    # A map without its image's EXIF rotation may follow the stored pixels or the shown ones. Its size may tell.
    with quietly(), opened(pair.image) as image:
        of_image = exif_orientation(image)
    is_told_by_size = of_image >= 5 and size[0] != size[1]
    if of_image in range(2, 9) and of_image != orientation and not is_told_by_size:
        raise UsageError(
            f"{pair.image} has an EXIF rotation that its {kind} {pair.map} lacks, so they may not be the same way up. "
            "Save the image without that tag."
        )
    return values


def _depth_values(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image))
    is_deep = deep_colour_mode(image) is not None
    rgb = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    if is_deep or np.ptp(rgb, axis=-1).any():
        raise Unreadable("it has several channels or colours; save the distances in one channel of 16 bits")
    return rgb[..., 0]


def _mask_codes(image: Image.Image, *, by_colour: bool) -> np.ndarray:
    if image.format in ("JPEG", "MPO"):
        raise Unreadable("it is a JPEG file, whose compression has changed the classes at edges; save masks as PNG")
    if deep_colour_mode(image) is not None:
        raise Unreadable("it has several channels of 16 bits; save it with one, or with 8 bits")
    image = ImageOps.exif_transpose(image)
    if image.mode == "L" or image.mode.startswith(("I", "F")) or (image.mode == "P" and not by_colour):
        values = np.asarray(image)
        if (values % 1 != 0).any() or values.max() >= 2**24:
            raise Unreadable("its values are not whole numbers below 16 million")
        if values.dtype == np.uint8:
            return values
        return np.where(values == 2**16 - 1, -1, values.astype(np.int32).clip(-1))  # as -1 is saved in 16 bits
    rgba = np.asarray(image.convert("RGBA"))
    return colour_codes(np.where(rgba[..., 3:] == 0, 0, rgba[..., :3]))


def _resized(values: np.ndarray, shape: Shape) -> np.ndarray:
    return np.asarray(resize(Image.fromarray(values), shape))


def _cached(
    pairs: Sequence[Pair],
    key: tuple[object, ...],
    read: Callable[[Pair], np.ndarray],
    dtype: type,
    shape: Shape,
    facts: Callable[[], dict[str, Any]],
) -> tuple[LazyRows, dict[str, Any]]:
    """Return all maps, memory-mapped, and what `facts` gave once they had been read."""

    def write(file: IO[bytes]) -> dict[str, Any]:
        with ProgressBar(f"Decoding {key[1]}", len(pairs)) as bar:
            for index, pair in enumerate(pairs):
                file.write(read(pair).astype(dtype).tobytes())
                bar.update(index)
        return facts()

    height, width = shape.size
    entry = CacheEntry.of(key, [file_stamp(file) for pair in pairs for file in pair])
    cached = entry.get(write, len(pairs) * height * width * np.dtype(dtype).itemsize)
    return LazyRows.of(MappedFile(cached.path, (len(pairs), height, width), dtype)), cached.facts
