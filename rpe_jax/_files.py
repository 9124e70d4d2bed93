"""Writes that leave either the old file or the new one, whenever the process dies."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from rpe_jax._errors import RunError

PARTIAL = ".partial"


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


def cannot_write(path: Path, reason: str) -> RunError:
    """The error for a full or unwritable disk."""
    return RunError(
        f"Cannot write {path}: {reason}. What was saved before is intact. Free some space or mend the folder's "
        "permissions, then run the same command to go on."
    )


def as_stored(value: Any) -> Any:
    """The value as a JSON file would give it back, with lists for tuples."""
    return json.loads(json.dumps(value))
