"""The disk cache: decoded images, unpacked arrays and a text's ids, each in a file that is memory-mapped."""

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock

from rpe_jax._cache import cache_folder
from rpe_jax._errors import UsageError
from rpe_jax._memory import size_text

_FORMAT = 3  # raise it when a writer gives other bytes


class Cached(NamedTuple):
    """A file in the cache, and the JSON value that its writer returned."""

    path: Path
    facts: Any


class CacheEntry:
    """What is made from some files in one way. It is made again when they change, or if it is damaged.

    What is whole is read without a lock, so from a read-only cache too.
    """

    def __init__(self, folder: Path, stamps: Iterable[int]) -> None:
        self.folder = folder
        self.version = _digest(list(stamps))

    @classmethod
    def of(cls, key: tuple[object, ...], stamps: Iterable[int]) -> "CacheEntry":
        """Return the entry for this source and way of reading, whose files now have these stamps."""
        return cls(cache_folder("decoded") / _digest((_FORMAT, *key)), stamps)

    def get(
        self, write: Callable[[IO[bytes]], Any], size: int = 0, is_current: Callable[[Any], bool] = lambda facts: True
    ) -> Cached:
        """Return the stored file, or have `write` fill a new one of about this size."""
        found = self._intact(self.version)
        if found is not None and is_current(found.facts):
            return found
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / ".lock"):
                found = self._intact(self.version)  # another process may have made it meanwhile
                if found is not None and is_current(found.facts):
                    return found
                return self._write(write, size)
        except OSError as error:
            raise UsageError(
                f"Cannot use the cache in {self.folder}: {error.strerror or error}. Free some space, or set "
                "RPE_JAX_CACHE_DIR to a folder that you can write in."
            ) from error

    def previous(self) -> Cached | None:
        """Return what was made from any version of the files, of which a writer may reuse a part."""
        return next(filter(None, (self._intact(path.stem) for path in self.folder.glob("*.json"))), None)

    def _intact(self, version: str) -> Cached | None:
        path = self.folder / f"{version}.data"
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(path.with_suffix(".json").read_bytes())
            if record["checksum"] == _checksum(path, record["facts"]):
                return Cached(path, record["facts"])
        return None

    def _write(self, write: Callable[[IO[bytes]], Any], size: int) -> Cached:
        free = shutil.disk_usage(self.folder).free
        if size > free:
            raise UsageError(
                f"This data needs {size_text(size)} in {self.folder}, which has {size_text(free)} free. Free some "
                "space, or set RPE_JAX_CACHE_DIR to a folder on a larger disk."
            )
        partial = self.folder / ".partial"
        try:
            with partial.open("wb") as file:
                facts = write(file)
            for stale in self.folder.glob("[!.]*"):
                with contextlib.suppress(OSError):  # a process that has it open can still read it
                    stale.unlink()
            path = partial.replace(self.folder / f"{self.version}.data")
        finally:
            partial.unlink(missing_ok=True)
        path.with_suffix(".json").write_text(json.dumps({"facts": facts, "checksum": _checksum(path, facts)}), "ascii")
        return Cached(path, facts)


def file_stamp(path: str | Path) -> int:
    """Return a number that changes with a file. Its ctime cannot be set back, unlike its mtime."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files is slow
    except OSError:
        return 0  # reading it will say what is wrong
    return int(_digest((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)), 16)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _checksum(path: Path, facts: Any) -> int:
    checksum = zlib.crc32(json.dumps(facts).encode())
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
