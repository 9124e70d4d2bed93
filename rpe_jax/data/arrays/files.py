"""Files of NumPy arrays. Nothing is unpickled, and large arrays stay on the disk."""

import contextlib
import functools
import math
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._memory import size_text
from rpe_jax.data import split
from rpe_jax.data.arrays.named import NamedArrays, is_wanted, meaning_of
from rpe_jax.data.lazy import LazyRows, MappedFile
from rpe_jax.data.options import DataOptions
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.cache import CacheEntry, file_stamp
from rpe_jax.data.readers.files import damaged, first_bytes
from rpe_jax.data.readers.folders import count_endings, files_to_read, split_in, training_files
from rpe_jax.data.readers.reader import ROLES, Collection, Reader, parsed_once
from rpe_jax.data.schema import Request, Schema

_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, OSError)
_STARTS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUMPY")
_ZIPPED_TABLES = (".xlsx", ".xlsm", ".xlsb", ".ods", ".numbers")


class ArrayFile(Reader):
    """An `.npz` or `.npy` file, with any beside it for the other splits. Or a folder with one for training."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if path.is_dir():
            return len(training_files(path, ["npz"])) == 1 and count_endings(path).total() <= 10
        start = first_bytes(path)
        ending = path.suffix.lower()
        if start.startswith(_STARTS):
            return ending not in _ZIPPED_TABLES
        return path.is_file() and ending in (".npz", ".npy")

    def infer(self, request: Request) -> Schema:
        return self._open(request.schema(), labelled=True).infer(request)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        return self._open(schema, labelled=labelled).read(schema, labelled=labelled)

    @parsed_once
    def _open(self, schema: Schema, *, labelled: bool) -> NamedArrays:
        training_file = training_files(self.path, ["npz"])[0] if self.path.is_dir() else None
        files = files_to_read(self.path, schema, labelled=labelled, file=training_file)
        arrays = {}
        for file, role in files.items():
            with open_arrays(file) as stored:
                for key, open_array in stored.items():
                    name = key
                    if role is not None and split_in(key) is None and meaning_of(key).kind != "class_names":
                        name = f"{ROLES[role]}_{key}"
                    arrays[name] = _read_values(file, key, open_array()) if is_wanted(key, schema) else None
        return NamedArrays(arrays, " and ".join(map(str, files)))


class StoredArray(NamedTuple):
    """An array's header, and its open file, of which `nbytes` are left to read."""

    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype
    file: IO[bytes]
    nbytes: int


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Callable[[], StoredArray]]]:
    """Yield a function that opens each array of a file, by its key. That of an `.npy` file is `arr_0`."""
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            if file.peek(6).startswith(b"\x93NUMPY"):
                yield {"arr_0": lambda: _read_header(file, path.stat().st_size)}
                return
            archive = stack.enter_context(zipfile.ZipFile(file))
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if not members:
                raise UsageError(
                    f"{path} is an archive without NumPy arrays. Unpack it or, if it is a workbook, end its name in "
                    ".xlsx."
                )
            _require_size(path, sum(member.file_size for member in members))

            def open_member(member: zipfile.ZipInfo) -> StoredArray:
                return _read_header(stack.enter_context(archive.open(member)), member.file_size)

            yield {each.filename.removesuffix(".npy"): functools.partial(open_member, each) for each in members}
    except UsageError:
        raise
    except _FAULTS as error:
        raise damaged(path, f"it is truncated, or is not a file of NumPy arrays ({error})") from error


def _read_header(file: IO[bytes], size: int) -> StoredArray:
    read = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(file) == (1, 0):
        read = np.lib.format.read_array_header_1_0
    return StoredArray(*read(file), file, size - file.tell())


def _require_size(path: Path, size: int) -> None:
    if size > limits.ARCHIVE_BYTES:
        raise UsageError(
            f"{path} unpacks to {size_text(size)}, and the limit is {size_text(limits.ARCHIVE_BYTES)}. "
            "Use a folder of images, or give memory-mapped arrays to Dataset.from_arrays."
        )


def _read_values(path: Path, key: str, array: StoredArray) -> Any:
    shape, by_columns, dtype, file, stored = array
    if dtype.hasobject:
        raise UsageError(
            f"{key} in {path} holds Python objects, which are never unpickled, since that can run code. Save plain "
            "arrays: text with astype(str), and examples of different lengths padded, with their lengths beside them."
        )
    size = math.prod(shape) * dtype.itemsize
    _require_size(path, size)
    if size != stored:
        raise damaged(path, f"{key} has {stored:,} bytes, where its shape {shape} needs {size:,}")
    order = "F" if by_columns else "C"
    if size < split.LARGE_BYTES:
        return np.frombuffer(file.read(), dtype).reshape(shape, order=order)
    entry = CacheEntry.of((str(path.resolve()), key), [file_stamp(path)])
    copy = entry.get(functools.partial(shutil.copyfileobj, file), size)
    return LazyRows.of(MappedFile(copy.path, shape, dtype, order))
