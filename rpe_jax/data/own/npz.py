"""The arrays in an `.npz` or `.npy` file. Nothing is unpickled, and large ones stay on the disk."""

import math
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax.data import split
from rpe_jax.data.lazy import LazyRows, MappedFile
from rpe_jax.data.own import limits
from rpe_jax.data.own.cache import cache_entry, remove_others, stamp
from rpe_jax.data.reading import damaged

_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError, OSError)


def read_arrays(path: Path, wanted: Callable[[str], bool]) -> dict[str, Any]:
    """Each array by its key. Those that are not `wanted` are None. An `.npy` file's has the key `arr_0`."""
    try:
        with path.open("rb") as file:
            if file.peek(6).startswith(b"\x93NUMPY"):
                return {"arr_0": _array(path, "arr_0", file, path.stat().st_size)}
            with zipfile.ZipFile(file) as archive:
                return _members(path, archive, wanted)
    except UsageError:
        raise
    except _FAULTS as error:
        raise damaged(path, f"it is truncated, or is not a file of NumPy arrays ({error})") from error


def _members(path: Path, archive: zipfile.ZipFile, wanted: Callable[[str], bool]) -> dict[str, Any]:
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise UsageError(
            f"{path} is an archive without NumPy arrays. Unpack it or, if it is a workbook, save it as CSV."
        )
    _require_size(path, sum(member.file_size for member in members))
    arrays = {}
    for member in members:
        arrays[key := member.filename.removesuffix(".npy")] = None
        if wanted(key):
            with archive.open(member) as file:
                arrays[key] = _array(path, key, file, member.file_size)
    return arrays


def _require_size(path: Path, size: int) -> None:
    if size > limits.ARCHIVE_BYTES:
        raise UsageError(
            f"{path} unpacks to {limits.size_text(size)}, and the limit is {limits.size_text(limits.ARCHIVE_BYTES)}. "
            "Use a folder of pictures, or give memory-mapped arrays to Dataset.from_arrays."
        )


def _array(path: Path, key: str, file: IO[bytes], stored: int) -> Any:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, by_columns, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise UsageError(
            f"{key} in {path} holds Python objects, which are never unpickled, since that can run code. Save plain "
            "arrays: text with astype(str), and examples of different lengths padded, with their lengths beside them."
        )
    _require_size(path, size := math.prod(shape) * dtype.itemsize)
    if size != stored - file.tell():
        raise damaged(path, f"{key} has {stored - file.tell():,} bytes, where its shape {shape} needs {size:,}")
    order = "F" if by_columns else "C"
    if size < split.LARGE_BYTES:
        return np.frombuffer(file.read(), dtype).reshape(shape, order=order)
    version = f"{stamp(str(path), path.stat()):016x}"
    with cache_entry(str(path.resolve()), key) as folder:
        if not (unpacked := folder / version).is_file() or unpacked.stat().st_size != size:
            remove_others(folder, version)
            limits.require_room(folder, size)
            with (folder / "partial").open("wb") as copy:
                shutil.copyfileobj(file, copy, 2**22)
                copy.flush()
                os.fsync(copy.fileno())
            (folder / "partial").replace(unpacked)
        return LazyRows.of(MappedFile(unpacked, shape, dtype, order))
