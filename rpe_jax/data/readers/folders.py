"""The files of a user's folder, and the splits that names say: of folders, files, sheets or an archive's keys."""

import collections
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import clean_name, key_of, natural_order, words_of
from rpe_jax._text import format_list
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import ending_of, too_large
from rpe_jax.data.readers.reader import ROLES, TRAIN, role_of
from rpe_jax.data.schema import Schema

logger = logging.getLogger("rpe_jax")
SplitFiles = dict[Path, int | None]  # with the index of each in `ROLES`, or None if they name no splits
_SAMPLE = 2000  # files that tell what a folder holds
_LITTER = re.compile(
    r"\..*|~\$.*|.*:zone\.identifier|(eh)?thumbs\.db|desktop\.ini|icon\r|__macosx|__pycache__|@eadir"
    r"|\$recycle\.bin|#recycle|system volume information|lost\+found",
    re.IGNORECASE | re.DOTALL,
)
_FILLERS = re.compile(r"(?:data)?set$|data$")  # as in testset
_SPLIT_WORDS = re.compile(r"train(ing)?|val(id(ation)?)?|dev|test(ing)?", re.IGNORECASE)


def is_our_output(folder: Path) -> bool:
    """Tell whether a folder holds runs or studies, whose files are no data, as after `train --data .`."""
    marks = ("metrics.jsonl", "study.json", ".lock")
    with contextlib.suppress(OSError):
        inner = list(folder.iterdir()) if folder.name in ("runs", "studies") else []
        return any((each / mark).exists() for each in (folder, *inner[:20]) for mark in marks)
    return False


def count_endings(folder: Path, most: int = _SAMPLE) -> collections.Counter[str]:
    """Count the endings of a folder's first files, at any depth."""
    return collections.Counter(ending_of(entry.name) for entry in itertools.islice(walk_files(folder), most))


def commonest_ending(folder: Path) -> str | None:
    endings = count_endings(folder)
    return max(sorted(endings), key=endings.__getitem__, default=None)


def list_files(folder: Path, endings: Container[str] | None, excluded: Sequence[str] = ()) -> list[Path]:
    """Return the files at any depth that have these endings, or any. `excluded` are the tables of labels."""
    labels = {Path(file).expanduser().resolve() for file in excluded}
    label_names = {Path(file).name for file in excluded}
    files = []
    others = []
    for entry in walk_files(folder):
        path = Path(entry.path)
        if entry.name in label_names and path.resolve() in labels:
            continue
        if endings is not None and ending_of(entry.name) not in endings:
            others.append(entry.path)
            continue
        if not entry.is_file():
            raise UsageError(f"{path} is not an ordinary file, or is a link to nothing. Fix or remove it.")
        files.append(path)
        if len(files) > limits.FILES:
            raise UsageError(f"{folder} has more than the limit of {limits.FILES:,} files. Join them into fewer.")
    if not files:
        raise UsageError(f"The folder {folder} is empty, or has no files of examples.")
    if others:
        logger.info("Files of other kinds are left out: %s.", format_list(sorted(others), 3))
    return files


def list_examples(folder: Path, endings: Container[str], excluded: Sequence[str]) -> dict[str, Path]:
    """Return `list_files` by their examples' names, in order.

    A name is the file's stem or, if stems repeat, its path in the folder without the ending.
    """
    files = list_files(folder, endings, excluded)
    if sum(file.stat().st_size for file in files) > limits.TEXT_BYTES:
        raise too_large(folder)
    names = [stem_of(path.name) for path in files]
    if len(set(names)) < len(names):
        names = [stem_of(path.relative_to(folder).as_posix()) for path in files]
    twice, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{folder} has {count} files for the example {twice!r}. Keep one.")
    return dict(sorted(zip(names, files, strict=True), key=lambda item: natural_order(item[0])))


def stem_of(name: str) -> str:
    """Return a file's name without its ending."""
    return clean_name(re.sub(r"(?i)\.[^./]*(\.gz)?$", "", name))


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's own files and folders by name, without hidden ones and those that a system makes."""
    try:
        with os.scandir(folder) as listing:
            return sorted((entry for entry in listing if not _LITTER.fullmatch(entry.name)), key=lambda e: e.name)
    except OSError as error:
        raise UsageError(f"The folder {folder} cannot be read: {error.strerror}.") from error


def walk_files(folder: Path, visited: set[Path] | None = None) -> Iterator[os.DirEntry[str]]:
    """Yield the files at any depth. A folder that links lead to twice is entered once."""
    visited = visited or set()
    real = folder.resolve()
    if real in visited:
        return
    visited.add(real)
    for entry in entries_of(folder):
        if not entry.is_dir():
            yield entry
        elif not is_our_output(Path(entry.path)):
            yield from walk_files(Path(entry.path), visited)


def split_in(name: str) -> int | None:
    """Return the split that a name such as `wiki.valid.txt` or `TestSet/7.csv` has a word for, first folder first.

    Of two words the last counts, as in `blood_test_train.csv`. But `train_test.csv` holds both splits.

    Example:
        >>> [split_in(name) for name in ("UnitTest_TRAIN.ts", "UnitTest_TEST.ts", "train_and_test.csv")]
        [0, 2, None]
    """
    for part in name.split("/"):
        roles = [role_of(_FILLERS.sub("", word)) for word in words_of(part)]
        roles = [role for role in roles if role is not None]
        if len(set(roles)) == 1 or (roles and TRAIN not in roles[:-1]):
            return roles[-1]
    return None


def find_splits(names: Sequence[str]) -> list[int | None] | None:
    """Return the split of each name, or None if the names do not say splits.

    They do if one is for training, another is for another split, and at least half have a split. So a recording may
    be called `test1`, and one story among many `train`.
    """
    roles = list(map(split_in, names))
    named = set(roles) - {None}
    if TRAIN in named and len(named) > 1 and 2 * roles.count(None) <= len(roles):
        return roles
    return None


def require_all_named(roles: Sequence[int | None], names: Sequence[str], where: object) -> np.ndarray:
    """Return the roles, unless a name is in no split."""
    strays = [name for name, role in zip(names, roles, strict=True) if role is None]
    if strays:
        raise UsageError(
            f"{where} names its splits, but {format_list(map(repr, strays))} is in none of them. Move it into one, or "
            "take it away."
        )
    return np.array(roles)


def roles_of_files(folder: Path, files: Sequence[Path], schema: Schema) -> np.ndarray | None:
    """Return each file's split, if the files or their folders are named so. A folder called `test` always is one."""
    names = [file.relative_to(folder).as_posix() for file in files]
    roles = None
    if schema.revision > 1:
        roles = find_splits(names)
    if roles is None:
        roles = [role_of(name.partition("/")[0]) for name in names]
    if set(roles) == {None}:
        return None
    return require_all_named(roles, names, folder)


def training_files(folder: Path, endings: Container[str]) -> list[Path]:
    """Return the files with these endings, directly in a folder, that are named for training."""
    return [file for file in _files_in(folder) if ending_of(file.name) in endings and split_in(file.name) == TRAIN]


def split_files(path: Path) -> dict[Path, int]:
    """Return a training file, and those beside it whose names differ only in the split, with the split of each."""
    if split_in(path.name) != TRAIN:
        return {path: TRAIN}
    found = {key_of(stem_of(path.name)): path}  # so that a file and its gzipped copy count once
    for file in _files_in(path.parent):
        is_alike = ending_of(file.name) == ending_of(path.name) and _without_split(file) == _without_split(path)
        if is_alike and split_in(file.name) not in (None, TRAIN):
            found.setdefault(key_of(stem_of(file.name)), file)
    roles = {file: split_in(file.name) or TRAIN for file in found.values()}
    return dict(sorted(roles.items(), key=lambda item: item[1]))


def files_to_read(path: Path, schema: Schema, *, labelled: bool = True, file: Path | None = None) -> SplitFiles:
    """Return a file, or the training `file` of a folder, with those of its other splits.

    A file stays alone if the test split is to be drawn from it, or if it was itself named to be labelled.
    """
    file = file or path
    is_alone = schema.options.test_fraction is not None if labelled else not path.is_dir()
    files = {} if is_alone else split_files(file)
    if schema.revision == 1:  # it knew only NAME_TRAIN.ts and NAME_TEST.ts
        spelt = re.fullmatch(r"(.*_)(TRAIN|train)((?:_\w+)?\.ts(?:\.gz)?)", file.name)
        test = spelt and f"{spelt[1]}{'TEST' if spelt[2].isupper() else 'test'}{spelt[3]}"
        files = {each: role for each, role in files.items() if each.name in (file.name, test)}
    elif labelled:
        for other, role in list(files.items())[1:]:
            logger.info("%s is the %s split. With --test-fraction, only %s is read.", other, ROLES[role], file.name)
    return dict(files) if len(files) > 1 else {file: None}


def _without_split(file: Path) -> str:
    return key_of(_SPLIT_WORDS.sub("", stem_of(file.name)))


def _files_in(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries_of(folder) if entry.is_file()]
