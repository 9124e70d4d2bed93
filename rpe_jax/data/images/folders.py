"""Folders of images: one for each class, perhaps inside one for each split."""

import collections
import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import clean_name, merge_spellings, natural_order, words_of
from rpe_jax._text import format_list
from rpe_jax.data.images.decoding import Decoder
from rpe_jax.data.images.files import ENDINGS, quietly, upright_size
from rpe_jax.data.options import SPLIT_OPTIONS, DataOptions, require_effect
from rpe_jax.data.readers.files import refuse_other_format
from rpe_jax.data.readers.folders import (
    commonest_ending,
    entries_of,
    find_splits,
    is_our_output,
    require_all_named,
    split_in,
)
from rpe_jax.data.readers.reader import TRAIN, Collection, Reader, parsed_once, role_of
from rpe_jax.data.schema import ImageSchema, Request, Schema, require_schema
from rpe_jax.tasks import RawLabels

logger = logging.getLogger("rpe_jax")
_MASK = re.compile(r"(?i)(?<![a-z])(masks?|seg|segmentations?|gt|labels?|annotations?|anno)([\W_]\d{1,2}$)?(?![a-z])")
_NOT_OF_A_NAME = re.compile(r"(?i)(?<![a-z])(images?|imgs?)(?![a-z])")
_LAYOUT = "Put each class's images in a folder of its own, as in cats/1.jpg or train/cats/1.jpg."


class _Listing(NamedTuple):
    """A folder's images, with the class and the split of each, and the training folders that have none.

    `subfolders` has the folder of each in that of its class, if all have one.
    """

    paths: list[str]
    decoder: Decoder
    labels: np.ndarray
    class_names: tuple[str, ...]
    roles: np.ndarray | None
    empty: list[Path]
    subfolders: np.ndarray | None


class ImageFolder(Reader):
    """Every image under a class's folder, at any depth, in the order of their names."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        return path.is_dir() or path.suffix[1:].lower() in ENDINGS

    def infer(self, request: Request) -> Schema:
        require_effect(request.options, ("skip_unreadable", "spellings", "group_column", *SPLIT_OPTIONS), "images")
        listing = self._list(request.schema())
        if listing.empty:
            raise UsageError(f"The folder {listing.empty[0]} is empty of images. Add its class's, or remove it.")
        if len(listing.class_names) == 1:  # before the time that decoding takes
            raise UsageError(
                f"{self.path} has only one class, {listing.class_names[0]!r}. A classifier needs at least two. "
                f"{_LAYOUT}"
            )
        schema = listing.decoder.infer(request)
        return schema.resolved(group_column=self._group_column(listing, request.options))

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, ImageSchema, self.path)
        require_effect(DataOptions(task=schema.options.task), (), "images")
        listing = self._list(schema)
        decoded = listing.decoder.read(schema, str(self.path))
        labels = listing.labels[decoded.rows]
        lost = np.setdiff1d(np.arange(len(listing.class_names)), labels)
        if lost.size:
            name = listing.class_names[lost[0]]
            raise UsageError(f"No image of the class {name!r} can be read. Fix them, or remove it.")
        roles = None if listing.roles is None else listing.roles[decoded.rows]
        groups = None
        if schema.options.subject_column is not None and listing.subfolders is not None:
            groups = listing.subfolders[decoded.rows]
        raw_labels = RawLabels({str(self.path): labels}, listing.class_names)
        paths = [listing.paths[row].removeprefix(f"{self.path}{os.sep}") for row in decoded.rows]
        return Collection(decoded.pixels, raw_labels, roles, groups, paths=paths)

    def _group_column(self, listing: _Listing, options: DataOptions) -> str | None:
        """Take the classes' subfolders for subjects, if there are several in each class."""
        subfolders = listing.subfolders
        if options.subject_column not in (None, "folder") or (options.subject_column and subfolders is None):
            raise UsageError("For images, --group-column is none, or folder if each is in a subfolder of its class.")
        if options.group_column is not None or subfolders is None:
            return options.group_column
        fewest = min(len(set(subfolders[listing.labels == label])) for label in range(len(listing.class_names)))
        if fewest < 3 or len(set(subfolders)) < 5:
            return None
        logger.info("A subfolder is taken for one subject's. If images are independent, add --group-column none.")
        return "folder"

    @parsed_once
    def _list(self, schema: Schema) -> _Listing:
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is one image. Name the folder that has a folder of images for each class.")
        return _list_images(self.path, schema)


def _list_images(root: Path, schema: Schema) -> _Listing:
    search = Search()
    top = search.inner(root)
    splits = _checked_splits(search, top)
    homes = {top: TRAIN}  # the folders that hold those of the classes
    loose = list(search.images(top))
    if splits:
        homes = {search.inner(folder): splits[folder] for folder in sorted(splits, key=splits.__getitem__)}
        loose += [entry for home in homes for entry in search.images(home)]

    paths = []
    inner_paths = []  # below the class's folder
    masks = []
    names = []
    roles = []
    empty = []
    for home, role in homes.items():
        for folder in search.folders(home):
            own = [entry.path for entry in search.under(folder)]
            if schema.revision > 1:
                own, own_masks = _without_masks(own, folder)
                masks += own_masks
            paths += own
            inner_paths += [path[len(str(folder)) + 1 :].replace(os.sep, "/") for path in own]
            names += [clean_name(folder.name)] * len(own)
            roles += [role] * len(own)
            if not own and role == TRAIN:
                empty.append(folder)
    ending = None if paths or loose else commonest_ending(root)
    if ending is not None:
        refuse_other_format(root, ending)
        named = f"end in .{ending}" if ending else "have no ending"
        raise UsageError(
            f"{root} has no images. Most of its files {named}. If each is a table, name their labels with --labels or "
            "--label-column."
        )
    if not paths and not empty:
        raise UsageError(f"{root} has {'no folders for classes' if loose else 'no images: it is empty'}. {_LAYOUT}")
    if not paths:
        raise UsageError(f"The folder {empty[0]} is empty of images. {_LAYOUT}")
    search.report()
    if masks:
        logger.info("%s masks of other images are left out: %s.", f"{len(masks):,}", format_list(masks, 3))
    named_roles = np.array(roles) if splits else None
    if not splits and schema.revision > 1:
        inner_roles = find_splits(inner_paths)
        if inner_roles is None:
            _refuse_doubtful_classes(search, top, schema)
        else:
            named_roles = require_all_named(inner_roles, paths, top)
    if loose:
        logger.warning("Images that are in no class's folder are left out: %s.", format_list(e.path for e in loose))

    subfolders = None
    if all("/" in path for path in inner_paths):
        subfolders = np.array([clean_name(path.partition("/")[0]) for path in inner_paths])
    labels, class_names = number_classes(names, schema)
    return _Listing(paths, Decoder.of_files(paths, str(root)), labels, class_names, named_roles, empty, subfolders)


def number_classes(names: Sequence[str], schema: Schema) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each image's label, given the name of its folder, and the names of the classes."""
    merged = merge_spellings(collections.Counter(names), "classes", schema.spellings)
    class_names = tuple(sorted(set(merged.values()), key=natural_order))
    indices = {name: index for index, name in enumerate(class_names)}
    return np.array([indices[merged[name]] for name in names], np.int32), class_names


def _without_masks(paths: list[str], folder: Path) -> tuple[list[str], list[str]]:
    """Part a class's images from their masks, as `7_mask.png` or `masks/7.png` is of `7.png` or `images/7.png`."""
    stems = [os.path.splitext(path[len(str(folder)) + 1 :])[0] for path in paths]  # noqa: PTH122 - faster than a Path
    marked = [_MASK.search(stem) is not None for stem in stems]
    if not any(marked):
        return paths, []
    keys = [tuple(re.findall(r"[^\W_]+", _NOT_OF_A_NAME.sub("", _MASK.sub("", stem)))) for stem in stems]
    images = {key for key, is_marked in zip(keys, marked, strict=True) if not is_marked}
    masks = {path for path, key, is_marked in zip(paths, keys, marked, strict=True) if is_marked and key in images}
    return [path for path in paths if path not in masks], sorted(masks)


def _checked_splits(search: "Search", top: Path) -> dict[Path, int]:
    splits = _split_folders(search, top)
    if not any(map(search.folders, splits)):  # a class may be called train
        if splits and all(role_of(folder.name) is not None for folder in search.folders(top)):
            raise UsageError(f"The splits in {top} have no folders for their classes. {_LAYOUT}")
        return {}
    strays = [folder.name for folder in search.folders(top) if folder not in splits and any(search.under(folder))]
    if strays:
        raise UsageError(
            f"{top} has folders for splits, and beside them images in {format_list(strays)}. Move those into a "
            "split, or out of the folder."
        )
    if len(set(splits.values())) < len(splits):
        names = format_list(folder.name for folder in splits)
        raise UsageError(f"{top} has two folders for one split, among {names}. Join them.")
    return splits


def _refuse_doubtful_classes(search: "Search", top: Path, schema: Schema) -> None:
    folders = search.folders(top)
    names = sorted(folder.name.casefold() for folder in folders)
    if len(names) == 2 and _NOT_OF_A_NAME.fullmatch(names[0]) and _MASK.fullmatch(names[1]):
        raise UsageError(f"{top} holds images and their masks, not classes. Add --task segmentation.")
    inner = [[each.name for each in search.folders(folder)] for folder in folders]
    are_alike = len(inner) > 1 and inner.count(inner[0]) == len(inner)
    if are_alike and sum(not _MASK.fullmatch(name) for name in inner[0]) > 1 and schema.options.group_column is None:
        raise UsageError(
            f"Each folder in {top} has the same subfolders, {format_list(inner[0])}. If those are the classes, call "
            "the folders above them train, val and test. If they are subjects, add --group-column folder, or if the "
            "images are independent, --group-column none."
        )


def _split_folders(search: "Search", top: Path) -> dict[Path, int]:
    """Return the folders that are splits, with their roles. A name such as train_station may be a class's."""
    roles = {}
    rests = []
    for folder in search.folders(top):
        role = split_in(folder.name)
        if role is not None:
            roles[folder] = role
            rests.append([word for word in words_of(folder.name) if split_in(word) is None])
    plainly_named = any(set(rest) <= {"set", "data", "images"} for rest in rests)
    named_alike = any(rests.count(rest) > 1 for rest in rests)
    classes = [inner.name for folder in roles for inner in search.folders(folder)]
    share_classes = len(set(classes)) < len(classes)
    if plainly_named or named_alike or share_classes:
        return roles
    filled = [folder for folder in search.folders(top) if any(search.under(folder))] if roles else []
    return roles if len(filled) == 1 else {}


class Search:
    """Lists folders without their litter, and remembers the other files that it passed over."""

    def __init__(self) -> None:
        self.others: set[str] = set()

    def _entries(self, folder: Path, *, folders: bool) -> list[os.DirEntry[str]]:
        found = [entry for entry in entries_of(folder) if entry.is_dir() == folders]
        # By stem, so that the order and the split do not depend on the images' formats.
        return sorted(found, key=lambda e: (clean_name(e.name.rpartition(".")[0] or e.name).casefold(), e.name))

    def folders(self, folder: Path) -> list[Path]:
        paths = [Path(entry.path) for entry in self._entries(folder, folders=True)]
        return [path for path in paths if not is_our_output(path)]

    def images(self, folder: Path) -> Iterator[os.DirEntry[str]]:
        """Those directly in it. A file with an unknown ending counts if its content is an image's."""
        for entry in self._entries(folder, folders=False):
            if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
                raise UsageError(f"{entry.path} is a link to something that is not there. Fix or remove it.")
            if entry.is_file() and (entry.name.rpartition(".")[2].strip().lower() in ENDINGS or _is_image(entry.path)):
                yield entry
            else:
                self.others.add(entry.path)

    def under(self, folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[os.DirEntry[str]]:
        """The images at any depth."""
        real = folder.resolve()
        if real in above:
            raise UsageError(f"{folder} is a link to a folder above it. Remove the link.")
        yield from self.images(folder)
        for inner in self.folders(folder):
            yield from self.under(inner, above | {real})

    def inner(self, folder: Path) -> Path:
        """Skip the single folder that unpacking an archive wraps around the data."""
        while True:
            inside = self.folders(folder)
            if len(inside) != 1 or inside[0].is_symlink() or not self.folders(inside[0]):
                return folder
            if role_of(inside[0].name) is not None or any(self.images(inside[0])) or any(self.images(folder)):
                return folder
            folder = inside[0]
            logger.info("Reading the folder %s.", folder)

    def report(self) -> None:
        if self.others:
            logger.info("Files that are not images are left out: %s.", format_list(sorted(self.others), 3))


def _is_image(path: str) -> bool:
    with quietly():
        return upright_size(path) is not None
