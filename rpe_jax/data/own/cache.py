"""The folders in which decoded pictures and unpacked arrays are kept."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from rpe_jax._cache import cache_folder
from rpe_jax._errors import UsageError


@contextlib.contextmanager
def cache_entry(*key: object) -> Iterator[Path]:
    """The folder of this key, held against other processes."""
    folder = cache_folder("decoded") / hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            yield folder
    except OSError as error:
        raise UsageError(
            f"Cannot use the cache in {folder}: {error.strerror or error}. Free some space, or set RPE_JAX_CACHE_DIR "
            "to a folder that you can write in."
        ) from error


def stamp(name: str, status: os.stat_result) -> int:
    """A number that changes with a file. The time of its last change cannot be set back, unlike that of its content."""
    facts = ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return int.from_bytes(hashlib.blake2b(facts.encode(), digest_size=8).digest())


def remove_others(folder: Path, prefix: str) -> None:
    """Delete what was made from earlier versions of the files. A process that has one open can still read it."""
    for path in folder.iterdir():
        if not path.name.startswith((prefix, ".")):
            with contextlib.suppress(OSError):
                path.unlink()
