"""Many images, decoded once into a file that is memory-mapped. Only changed ones are decoded again."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from rpe_jax._cores import usable_cores
from rpe_jax._errors import UsageError
from rpe_jax._progress import ProgressBar
from rpe_jax._sizes import parse_resolution, size_spec, suitable_size
from rpe_jax._text import format_list
from rpe_jax.data.images.files import ImageFile, Shape, Trait, Unreadable, as_grey, decode, quietly, upright_size
from rpe_jax.data.images.matching import match_images
from rpe_jax.data.lazy import LazyRows, MappedFile
from rpe_jax.data.readers.cache import Cached, CacheEntry, file_stamp
from rpe_jax.data.schema import ImageSchema, Request

logger = logging.getLogger("rpe_jax")
_CHUNK = 64
_FRAMES = "it has several frames or pages; save the one that you mean, or give all as arrays in an .npz file"


class Decoded(NamedTuple):
    """The readable images, their rows in the list, and their stored labels."""

    pixels: LazyRows
    rows: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass
class Decoder:
    """Infers a size and channels for images in a fixed order, and reads them. Both share one decoding.

    Attributes:
        place: identifies the cache's entry. None keeps nothing on the disk.
        stamps: for each image, a number that changes with it.
        fetch: the images of some rows, each with its label if that is stored beside it.
        name: a row's, for messages.
    """

    place: str | None
    stamps: np.ndarray
    fetch: Callable[[np.ndarray], list[tuple[ImageFile, int]]]
    name: Callable[[int], str]
    _entries: dict[Shape, "_Entry"] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_files(cls, paths: Sequence[str], place: str | None) -> Self:
        stamps = np.array(list(map(file_stamp, paths)) if place else range(len(paths)), np.uint64)
        return cls(place, stamps, lambda rows: [(paths[int(row)], 0) for row in rows], paths.__getitem__)

    def infer(self, request: Request, side: int = 64) -> ImageSchema:
        """Choose the user's resolution or one of up to about this side, and grey or 16 bits if all images are."""
        wanted = request.options.resolution
        if wanted:
            size = parse_resolution(wanted)
        else:
            size = suitable_size(*self.typical_size, most=side, patch_size=request.patch_size)
        schema = request.schema(ImageSchema, shape=(*size, 3), bit_depth=8, **request.resizing)
        schema = schema.resolved(resolution=size)
        if (self._entry(schema).traits & Trait.DEEP).all():
            logger.info("The images keep their 16 bits, and are scaled by the training split.")
            schema = dataclasses.replace(schema, bit_depth=16, floats=True, white=None)
        colour = (self._entry(schema).traits & Trait.COLOUR).any()
        sizes = f"{size_spec(self.typical_size, ' x ')} pixels are read at {size_spec(size, ' x ')}"
        advice = "" if wanted else " --resolution chooses another size."
        logger.info("Images of typically %s, in %s.%s", sizes, "colour" if colour else "grey", advice)
        return dataclasses.replace(schema, shape=(*size, 3 if colour else 1))

    def read(self, schema: ImageSchema, place: str) -> Decoded:
        if schema.has_volumes:
            raise UsageError(f"This run takes volumes, as arrays in an .npz or .npy file, but {place} is image files.")
        entry = self._entry(schema)
        if entry.faults:
            logger.warning("%sThey are left out.", self._describe_faults(entry, 100))
        self._check_bit_depth(entry, schema, place)
        kept = entry.kept
        convert = as_grey
        if schema.shape[-1] != 1:
            convert = functools.partial(np.asarray, dtype=np.float32 if schema.bit_depth == 16 else np.uint8)
        pixels = LazyRows.of(entry.pixels, rows=kept, convert=convert)
        return Decoded(match_images(pixels, schema, place, from_files=True), kept, entry.labels[kept])

    def readable(self, schema: ImageSchema) -> np.ndarray:
        """Return the rows that `read` keeps."""
        return self._entry(schema).kept

    @functools.cached_property
    def typical_size(self) -> tuple[int, int]:
        count = len(self.stamps)
        sample = self.fetch(np.arange(0, count, math.ceil(count / 200)))
        with quietly():
            sizes = list(filter(None, (upright_size(image) for image, _ in sample)))
        height, width = np.median(sizes or [(64, 64)], axis=0).round().astype(int).tolist()
        return height, width

    def _entry(self, schema: ImageSchema) -> "_Entry":
        shape = Shape(schema.shape[:2], schema.kernel, schema.crop, np.uint16 if schema.bit_depth == 16 else np.uint8)
        if shape not in self._entries:
            with quietly():
                entry = _decoded(self, shape)
            if schema.revision > 1:
                animated = np.flatnonzero(entry.all_traits & Trait.FRAMES).tolist()
                entry.faults.update(dict.fromkeys(animated, _FRAMES))
            if len(entry.faults) == len(entry.labels):
                raise UsageError(self._describe_faults(entry, 10) + "Fix or remove them.")
            if entry.faults and not schema.options.skip_unreadable:
                raise UsageError(self._describe_faults(entry, 10) + "Fix or remove them, or add --skip-unreadable.")
            self._entries[shape] = entry
        return self._entries[shape]

    def _describe_faults(self, entry: "_Entry", most: int) -> str:
        faults = (f"{self.name(row)}: {why}" for row, why in sorted(entry.faults.items()))
        lines = format_list(faults, most, "\n  ")
        return f"{len(entry.faults):,} of {len(entry.labels):,} images cannot be read:\n  {lines}\n"

    def _check_bit_depth(self, entry: "_Entry", schema: ImageSchema, place: str) -> None:
        """Refuse to make bytes of deep images if none fills its range, as with 12 bits that are stored in 16."""
        deep = entry.kept[(entry.traits & Trait.DEEP) != 0]
        if schema.bit_depth == 16 or not deep.size or not (entry.all_traits[deep] & Trait.DIM).all():
            return
        if schema.bit_depth is None and schema.options.resolution is not None:
            logger.warning("This run reads 16-bit images as bytes, so those of %s keep few levels.", place)
            return
        raise UsageError(
            f"{place} has 16-bit images that use under a quarter of their range, such as "
            f"{self.name(deep[0])}. Beside 8-bit images, or for a run on those, they would be nearly black. "
            "Save all images with one bit depth."
        )


class _Entry(NamedTuple):
    """The pixels, traits and stored labels of all rows, and why some are unreadable."""

    pixels: MappedFile
    all_traits: np.ndarray
    labels: np.ndarray
    faults: dict[int, str]

    @classmethod
    def of(cls, cached: Cached, shape: Shape) -> "_Entry":
        facts = cached.facts
        pixels = MappedFile(cached.path, (len(facts["stamps"]), *shape.size, 3), shape.dtype)
        return cls(pixels, np.array(facts["traits"]), np.array(facts["labels"], np.int32), dict(facts["faults"]))

    @property
    def kept(self) -> np.ndarray:
        return np.delete(np.arange(len(self.labels)), list(self.faults))

    @property
    def traits(self) -> np.ndarray:
        """Those of the rows that are kept."""
        return self.all_traits[self.kept]


class _Row(NamedTuple):
    pixels: np.ndarray
    traits: int
    label: int
    fault: str | None = None


def _decoded(images: Decoder, shape: Shape) -> _Entry:
    def is_current(facts: dict[str, Any]) -> bool:
        """An image may have become readable without changing."""
        failed = np.array([row for row, _ in facts["faults"]], int)
        return all(_decode_row(fetched, shape).fault for fetched in images.fetch(failed))

    stamps = images.stamps.tolist()
    size = len(stamps) * math.prod(shape.size) * 3 * np.dtype(shape.dtype).itemsize
    with contextlib.ExitStack() as stack:
        if images.place is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            entry = CacheEntry(Path(folder), stamps)
        else:
            entry = CacheEntry.of((images.place, shape), stamps)
        write = functools.partial(_write, images, shape, entry)
        return _Entry.of(entry.get(write, size, is_current), shape)


def _write(images: Decoder, shape: Shape, entry: CacheEntry, file: IO[bytes]) -> dict[str, Any]:
    facts: dict[str, Any] = {"stamps": images.stamps.tolist(), "traits": [], "labels": [], "faults": []}
    logged_at = time.monotonic()
    with ProgressBar("Decoding", len(images.stamps)) as bar:
        for index, row in enumerate(_rows(images, shape, entry.previous())):
            file.write(row.pixels.tobytes())
            facts["traits"].append(row.traits)
            facts["labels"].append(row.label)
            if row.fault is not None:
                facts["faults"].append((index, row.fault))
            if index % _CHUNK == 0:
                bar.update(index)
            if not bar.visible and time.monotonic() - logged_at > 30:
                logged_at = time.monotonic()
                logger.info("Decoded %s of %s images", f"{index:,}", f"{len(images.stamps):,}")
    return facts


def _rows(images: Decoder, shape: Shape, previous: Cached | None) -> Iterator[_Row]:
    """Yield each image's row: that of the previous entry if it has not changed, or else a new one."""
    old = None
    old_rows = {}
    if previous is not None:
        old = _Entry.of(previous, shape)
        old_rows = {previous.facts["stamps"][row]: row for row in old.kept.tolist()}
    threads = 1  # small images spend their time in Python, where threads only wait for each other
    if math.prod(images.typical_size) > 128**2:
        threads = min(usable_cores(), 8)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        apply = map if threads == 1 else pool.map
        for start in range(0, len(images.stamps), _CHUNK):
            earlier = np.array([old_rows.get(stamp, -1) for stamp in images.stamps[start : start + _CHUNK].tolist()])
            fetched = images.fetch(start + np.flatnonzero(earlier < 0))
            decoded = apply(functools.partial(_decode_row, shape=shape), fetched)
            for row in earlier.tolist():
                if old is None or row < 0:
                    yield next(decoded)
                else:
                    yield _Row(old.pixels[np.array([row])], int(old.all_traits[row]), int(old.labels[row]))


def _decode_row(fetched: tuple[ImageFile, int], shape: Shape) -> _Row:
    image, label = fetched
    try:
        pixels, traits = decode(image, shape)
    except Unreadable as reason:
        return _Row(np.zeros((*shape.size, 3), shape.dtype), 0, label, str(reason))
    return _Row(np.asarray(pixels, shape.dtype), traits, label)
