"""A folder `images/` beside `masks/` or `depth/`, in which each image has a file of the same name."""

import collections
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import clean_name
from rpe_jax._text import format_list
from rpe_jax.data.images.decoding import Decoder
from rpe_jax.data.images.files import quietly, upright_size
from rpe_jax.data.images.folders import ImageFolder, Search, number_classes
from rpe_jax.data.images.legend import Legend, Masks, has_colours, mask_labels, read_class_list, with_legend
from rpe_jax.data.images.maps import Pair, read_depth_maps, read_mask_files, shared_palette
from rpe_jax.data.images.matching import with_depth
from rpe_jax.data.options import SPLIT_OPTIONS, DataOptions, require_effect, task_of
from rpe_jax.data.readers.folders import entries_of, is_our_output, require_all_named, split_in, stem_of
from rpe_jax.data.readers.reader import Collection, Reader, parsed_once, role_of
from rpe_jax.data.schema import ImageSchema, Request, Schema, require_schema
from rpe_jax.tasks import RawLabels

logger = logging.getLogger("rpe_jax")
_FOLDERS = {
    "image": ("images", "image", "imgs", "rgb"),
    "mask": ("masks", "mask", "labels", "annotations"),
    "depth map": ("depth", "depths", "depth_maps", "depthmaps"),
}
_KIND_WORDS = re.compile(r"(?i)(?<![a-z])(images?|imgs?|rgb|colou?r|masks?|seg|segmentation|gt|labels?|depth)(?![a-z])")
_CLASS_LISTS = ("classes.txt", "classes.csv", "_classes.csv", "class_dict.csv", "class_names.txt")
_MOST_SEARCHED = 2000  # folders
_SEGMENTATION_SIDE = 128


def _folder_in(parent: Path, kind: str) -> Path | None:
    spellings = (parent / spelt for name in _FOLDERS[kind] for spelt in (name, name.title(), name.upper()))
    return next(filter(os.path.isdir, spellings), None)


def _homes(folder: Path, kinds: Sequence[str], levels: int = 2) -> Iterator[Path]:
    """Yield the folders that have one of images beside one of these kinds: this one, or those of splits or classes."""
    if _folder_in(folder, "image") and any(_folder_in(folder, kind) for kind in kinds):
        yield folder
    elif levels:
        for entry in entries_of(folder)[:_MOST_SEARCHED]:
            inner = Path(entry.path)
            if entry.is_dir() and not is_our_output(inner):
                yield from _homes(inner, kinds, levels - 1)


def _pairs(images: Sequence[str], kind: str) -> list[Pair]:
    """Find each image's file of this kind, at the same path in the folder of that kind."""
    folder_for = functools.cache(_partner_folder)
    files_in = functools.cache(_files_by_key)
    pairs = []
    for image in images:
        path = Path(image).absolute()
        folder = folder_for(path.parent, kind)
        if folder is None:
            expected = f"{_FOLDERS[kind][0]}/{stem_of(path.name)}.png"
            raise UsageError(f"{image} has no {kind}. Put it in images/, with {expected} beside that folder.")
        files = files_in(folder)
        found = next((files[key] for key in _keys(path.name) if key in files), [])
        if len(found) > 1:
            raise UsageError(f"{image} has more than one {kind}: {format_list(found)}. Keep one.")
        if not found:
            raise UsageError(f"{image} has no {kind} of its name in {folder}. Add one as PNG, or remove the image.")
        pairs.append(Pair(image, found[0]))
    return pairs


def _warn_of_unpaired(images: Sequence[str], kind: str) -> None:
    paired = {pair.map for pair in _pairs(images, kind)}
    beside = {entry.path for folder in set(map(os.path.dirname, paired)) for entry in Search().images(Path(folder))}
    if unpaired := sorted(beside - paired):
        logger.warning("These files are no image's %s, and are left out: %s.", kind, format_list(unpaired, 3))


def _partner_folder(of_images: Path, kind: str) -> Path | None:
    for above in of_images, *of_images.parents:
        beside = _folder_in(above.parent, kind) if above.name.casefold() in _FOLDERS["image"] else None
        if beside is not None:
            return beside / of_images.relative_to(above)
    return None


def _files_by_key(folder: Path) -> dict[object, list[str]]:
    files = collections.defaultdict(list)
    for entry in Search().images(folder) if folder.is_dir() else ():
        for key in _keys(entry.name):
            files[key].append(entry.path)
    return files


def _keys(name: str) -> tuple[object, object]:
    """A file's name without its ending, and that without such words as in `7_mask.png` and `rgb_7.jpg`."""
    stem = stem_of(name).casefold()
    return stem, tuple(re.findall(r"[^\W_]+", _KIND_WORDS.sub("", stem)))


class _Listing(NamedTuple):
    """The images, with the split of each, and the other folders that it is in."""

    paths: list[str]
    decoder: Decoder
    roles: np.ndarray | None
    folders: list[list[str]]


class SceneFolder(Reader):
    """Splits and classes may be folders around `images/` or inside it."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        return path.is_dir() and (task_of(options).per_pixel or any(_homes(path, ["depth map"])))

    def infer(self, request: Request) -> Schema:
        options = request.options
        per_pixel = task_of(options).per_pixel
        usable = ("task", "ignore_class", "text_encoding") if per_pixel else ("spellings",)
        require_effect(options, (*usable, "skip_unreadable", *SPLIT_OPTIONS), "images")
        listing = self._list(per_pixel)
        if not per_pixel:
            self._classes(listing, request.schema())  # before the time that decoding takes
        decoder = listing.decoder
        schema = decoder.infer(request, _SEGMENTATION_SIDE) if per_pixel else decoder.infer(request)
        schema = dataclasses.replace(schema, depth_map=any(_homes(self.path, ["depth map"])))
        paths = [listing.paths[row] for row in decoder.readable(schema)]
        if schema.depth_map:
            _warn_of_unpaired(paths, "depth map")
        if not per_pixel:
            return schema
        _warn_of_unpaired(paths, "mask")
        listed = self._class_list(schema)
        masks, palette = self._masks(paths, schema, listed)
        schema = dataclasses.replace(schema, palette=palette and palette.hex())
        return with_legend(schema, masks, listed, str(self.path))

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, ImageSchema, self.path)
        if schema.revision == 1:
            return ImageFolder(self.path).read(schema)
        per_pixel = task_of(schema.options).per_pixel
        listing = self._list(per_pixel)
        decoded = listing.decoder.read(schema, str(self.path))
        paths = [listing.paths[row] for row in decoded.rows]
        inputs = decoded.pixels
        if schema.depth_map:
            depth = read_depth_maps(_pairs(paths, "depth map"), schema, str(self.path))
            inputs = with_depth(inputs, depth, schema, str(self.path))
        if per_pixel:
            listed = self._class_list(schema)
            masks, _ = self._masks(paths, schema, listed)
            labels = mask_labels(masks, schema, listed, str(self.path))
        else:
            classes, names = self._classes(listing, schema)
            labels = RawLabels({str(self.path): classes[decoded.rows]}, names)
        roles = None if listing.roles is None else listing.roles[decoded.rows]
        inner_paths = [path.removeprefix(f"{self.path}{os.sep}") for path in paths]
        return Collection(inputs, labels, roles, files=paths, paths=inner_paths)

    @parsed_once
    def _list(self, per_pixel: bool) -> _Listing:
        if per_pixel and not any(_homes(self.path, ["mask"])):
            raise UsageError(
                f"{self.path} has no folder masks/ beside a folder images/. Segmentation needs both, with a mask of "
                "each image's name, as in images/7.jpg and masks/7.png."
            )
        search = Search()
        paths = []
        folders = []
        top = search.inner(self.path)
        for home in _homes(top, ["image"]):  # also those that lack their maps, which is then an error
            images = _folder_in(home, "image") or home
            for entry in search.under(images):
                paths.append(entry.path)
                folders.append([*home.relative_to(top).parts, *Path(entry.path).parent.relative_to(images).parts])
        if not paths:
            raise UsageError(f"The folder of images in {self.path} is empty.")
        search.report()
        roles = [next((split_in(name) for name in own if _is_split(name)), None) for own in folders]
        folders = [[clean_name(name) for name in own if not _is_split(name)] for own in folders]
        named_roles = None if set(roles) == {None} else require_all_named(roles, paths, self.path)
        return _Listing(paths, Decoder.of_files(paths, str(self.path)), named_roles, folders)

    def _classes(self, listing: _Listing, schema: Schema) -> tuple[np.ndarray, tuple[str, ...]]:
        """An image's class is the first folder that it is in, other than a split's and `images/`."""
        for path, own in zip(listing.paths, listing.folders, strict=True):
            if not own:
                raise UsageError(
                    f"{path} is in no folder of a class, as images/cat/1.png is. For masks, add --task segmentation."
                )
        return number_classes([own[0] for own in listing.folders], schema)

    def _class_list(self, schema: ImageSchema) -> Legend | None:
        for folder in self.path, next(_homes(self.path, ["mask"])):
            for entry in entries_of(folder):
                if entry.name.casefold() in _CLASS_LISTS:
                    return read_class_list(Path(entry.path), schema.options.text_encoding)
        return None

    @parsed_once
    def _masks(self, paths: list[str], schema: ImageSchema, listed: Legend | None) -> tuple[Masks, bytes | None]:
        pairs = _pairs(paths, "mask")
        known = listed or dict(schema.legend)
        palette = None if has_colours(known) else shared_palette([pair.map for pair in pairs])
        return read_mask_files(pairs, schema, str(self.path), by_colour=palette is None, listed=bool(known)), palette


def _is_split(name: str) -> bool:
    """Tell whether a folder is called as a split, and no more than that, as `val2017` is and `train_station` is not."""
    return role_of(re.sub(r"(?i)[\W\d_]*(data|set|images)?[\W\d_]*$", "", name)) is not None


def read_image_files(files: Sequence[str], schema: ImageSchema) -> Collection:
    """Read images, and those at any depth in folders, without labels and without the cache."""
    search = Search()
    paths = []
    for file in files:
        found = [file]
        if Path(file).is_dir():
            homes = _homes(Path(file), ["mask", "depth map"])
            folders = [_folder_in(home, "image") or home for home in homes] or [Path(file)]
            found = [entry.path for folder in folders for entry in search.under(folder)]
        if not found:
            raise UsageError(f"The folder {file} has no images.")
        paths += found
    search.report()
    decoded = Decoder.of_files(paths, None).read(schema, paths[0])
    paths = [paths[row] for row in decoded.rows]
    inputs = decoded.pixels
    if schema.depth_map:
        depth = read_depth_maps(_pairs(paths, "depth map"), schema, None) if schema.needs_depth else None
        inputs = with_depth(inputs, depth, schema, paths[0])
    sizes = None
    if schema.legend:
        with quietly():
            sizes = [upright_size(path) or schema.shape[:-1] for path in paths]
    return Collection(inputs, files=paths, sizes=sizes)
