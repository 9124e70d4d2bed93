"""Orbax checkpoints that are either whole or recognised as damaged.

`checkpoints/<step>/` holds the Orbax checkpointables `params` and `optimizer`, each a flat mapping from a leaf's path
to its array, and `progress.json`, which has a digest of everything. While a run that keeps its best weights is
unfinished, it also has those as `best`. In the last checkpoint they are the `params`.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from rpe_jax._errors import RunError, UsageError
from rpe_jax._files import PARTIAL, cannot_write, flush_folder
from rpe_jax.training.migrations import FORMAT_VERSION, upgraded, with_merged_trees
from rpe_jax.training.run.orbax_files import read_trees, write_trees

logger = logging.getLogger("rpe_jax")
KEPT = 2
_DISK_FULL = "No space left on device"


class DamagedCheckpoint(Exception):
    """A checkpoint that cannot be read, or is not what was written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Host arrays, so that it resumes on any number of devices."""

    params: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray]
    progress: dict[str, Any]
    best: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.progress, sort_keys=True).encode())
        for arrays in (self.params, self.optimizer, self.best):
            for name, array in sorted(arrays.items()):
                digest.update(f"{name} {array.dtype} {array.shape}".encode())
                digest.update(array.tobytes())
        return digest.hexdigest()


def named_arrays(tree: Any) -> dict[str, Any]:
    """Return a tree's arrays, in its order, by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in leaves}


def restore_weights(model: nnx.Module, checkpoint: Checkpoint) -> None:
    nnx.update(model, jax.device_put(restored(nnx.as_pure(nnx.state(model, nnx.Param)), checkpoint.params)))


def restored(tree: Any, stored: dict[str, np.ndarray]) -> Any:
    """Return the tree with the stored arrays in place of its own, if they are exactly the expected ones."""
    expected = {name: array.shape for name, array in named_arrays(tree).items()}
    found = {name: array.shape for name, array in stored.items()}
    if wrong := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise UsageError(
            f"The checkpoint does not fit the model of config.json: {wrong[0]} has the shape {found.get(wrong[0])} "
            f"where {expected.get(wrong[0])} is expected ({len(wrong)} arrays differ). Was config.json, or the code "
            "of your own encoding, changed after training?"
        )
    return jax.tree.structure(tree).unflatten([stored[name] for name in expected])


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def save_checkpoint(folder: Path, step: int, checkpoint: Checkpoint) -> None:
    """Write under another name, flush, read back, rename, and only then delete older checkpoints."""
    partial = folder.absolute() / f"{step}{PARTIAL}"
    record = {"format_version": FORMAT_VERSION, "digest": checkpoint.digest(), "progress": checkpoint.progress}
    trees = {"params": checkpoint.params, "optimizer": checkpoint.optimizer}
    if checkpoint.best:
        trees["best"] = checkpoint.best
    try:
        folder.mkdir(exist_ok=True)
        _remove_partial(folder)
        write_trees(partial, trees)
        (partial / "progress.json").write_text(json.dumps(record), encoding="utf-8")
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        _read(partial, step)
        partial.rename(folder / str(step))
        flush_folder(folder)
    except MemoryError:
        _remove_partial(folder)
        raise
    except Exception as error:  # a full disk reaches us from TensorStore as a ValueError, among others
        _remove_partial(folder)
        raise cannot_write(folder / str(step), _reason(error)) from error
    for old in saved_steps(folder)[:-KEPT]:
        with contextlib.suppress(OSError):  # one too many does no harm
            (folder / str(old)).rename(folder / f"{old}{PARTIAL}")  # so that a half-deleted one is never read
    _remove_partial(folder)


def load_checkpoint(folder: Path, step: int) -> Checkpoint:
    """Read one step and verify its digest."""
    return _read(folder.absolute() / str(step), step)


def newest_intact(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that verifies. Damaged newer ones are set aside under another name, not deleted."""
    for step in reversed(saved_steps(folder)):
        try:
            return load_checkpoint(folder, step)
        except DamagedCheckpoint as error:
            aside = folder / f"{step}.damaged"
            while aside.exists():
                aside = aside.with_name(aside.name + ".again")
            try:
                (folder / str(step)).rename(aside)
            except OSError as refusal:
                raise cannot_write(aside, _reason(refusal)) from error
            then = "goes on from an earlier step" if saved_steps(folder) else "starts again, as no earlier one is left"
            logger.warning("%s It is kept as %s, and training %s.", error, aside.name, then)
    return None


def _read(path: Path, step: int) -> Checkpoint:
    try:
        _open_every_file(path)
        record = json.loads((path / "progress.json").read_text(encoding="utf-8"))
        names = ("params", "optimizer", "best") if (path / "best").exists() else ("params", "optimizer")
        with with_merged_trees(path, record["format_version"]) as readable:
            arrays = {"best": {}} | read_trees(readable, names)
        digest = Checkpoint(**arrays, progress=record["progress"]).digest()
        intact = digest == record["digest"] and record["progress"]["step"] == step
        record = upgraded(record | arrays, "checkpoint", path)
    except (MemoryError, ImportError, UsageError):
        raise
    except PermissionError as error:  # not damage, so training must not set it aside and start again
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Change its permissions.") from error
    except Exception as error:  # damage surfaces as many kinds of error, from JSON, Orbax and TensorStore
        if _reason(error) == _DISK_FULL:
            raise RunError(f"Reading {path} needs room in the temporary folder, which is full.") from error
        raise DamagedCheckpoint(f"The checkpoint {path} cannot be read ({_reason(error)}).") from error
    if not intact:
        raise DamagedCheckpoint(f"The checkpoint {path} has changed since it was written.")
    return Checkpoint(record["params"], record["optimizer"], record["progress"], record["best"])


def _open_every_file(folder: Path) -> None:
    """Raise the system's own error for a file that may not be read. Orbax would report it like damage."""
    for path in folder.iterdir():
        if path.is_dir():
            _open_every_file(path)
        else:
            path.open("rb").close()


def _remove_partial(folder: Path) -> None:
    for path in folder.glob(f"*{PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)


def _reason(error: BaseException) -> str:
    if "No space left" in str(error):
        return _DISK_FULL
    if "Failed to load checkpointable" in str(error):  # Orbax goes on to blame its handlers, whatever the cause
        return "its arrays are damaged"
    return getattr(error, "strerror", None) or (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
