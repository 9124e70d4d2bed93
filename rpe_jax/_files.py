"""Files and folders. A write leaves either the old file or the new one, whenever the process dies."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rpe_jax._errors import RunError, UsageError

PARTIAL = ".partial"


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return the path with any `~` expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises at a name like ~draft


@contextlib.contextmanager
def reading(path: Path, advice: str = "") -> Iterator[None]:
    """Turn whatever a damaged file raises in the block into an error that names the file."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"{path} cannot be read ({type(error).__name__}: {error}). {advice}".strip()) from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write beside the file, flush to the disk, then rename."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error.strerror or str(error)) from error


def flush_folder(path: Path) -> None:
    """Make the names in a folder survive a power cut, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically."""
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(path, error.strerror or str(error)) from error


def require_own_folder(folder: Path, kind: str, marks: tuple[str, ...], allowed: tuple[str, ...] = ()) -> None:
    """Refuse a folder that has files but none of the `marks`. Hidden files and the `allowed` endings do not count."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. A {kind} needs a folder of its own.")
    with reading(folder, "Choose another folder."):
        names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    others = [name for name in names if not name.startswith(".") and not name.endswith((PARTIAL, *allowed))]
    if others and set(marks).isdisjoint(others):
        raise UsageError(
            f"{folder} holds {others[0]} but no {marks[0]}, so it is not a {kind}. Choose a new or empty folder."
        )


@contextlib.contextmanager
def locked(folder: Path, busy_message: str) -> Iterator[None]:
    """Create a folder, and hold it against other processes. The lock ends with the process, however it dies.

    If the block fails before it has written anything, the folders that were created are removed again.
    """
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(busy_message) from None
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            if [path.name for path in folder.iterdir()] == [".lock"]:
                (folder / ".lock").unlink()
                for path in created:
                    path.rmdir()
        raise
    finally:
        lock.release()


def cannot_write(path: Path, reason: str) -> RunError:
    """The error for a full or unwritable disk."""
    return RunError(
        f"Cannot write {path}: {reason}. What was saved before is intact. Free some space or fix the folder's "
        "permissions, then run the same command to go on."
    )


def as_stored(value: Any) -> Any:
    """The value as a JSON file would give it back, with lists for tuples."""
    return json.loads(json.dumps(value))
