"""Orbax checkpoints that are either whole or recognised as damaged. No other module imports Orbax.

`checkpoints/<step>/` holds the Orbax checkpointables `params` and `optimizer`, each a flat mapping from a leaf's path
to its array, and `progress.json`, which has a digest of everything.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rpe_jax._files import PARTIAL, cannot_write, flush_folder
from rpe_jax.training.run_folder import FORMAT_VERSION

logger = logging.getLogger("rpe_jax")
KEPT = 2


class DamagedCheckpoint(Exception):
    """A checkpoint that cannot be read, or is not what was written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Host arrays, so that it resumes on any number of devices."""

    params: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray]
    progress: dict[str, Any]

    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.progress, sort_keys=True).encode())
        for arrays in (self.params, self.optimizer):
            for name, array in sorted(arrays.items()):
                digest.update(f"{name} {array.dtype} {array.shape}".encode())
                digest.update(array.tobytes())
        return digest.hexdigest()


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def save_checkpoint(folder: Path, step: int, checkpoint: Checkpoint) -> None:
    """Write under another name, flush, rename, and only then delete older checkpoints."""
    partial = folder.absolute() / f"{step}{PARTIAL}"
    record = {"format_version": FORMAT_VERSION, "digest": checkpoint.digest(), "progress": checkpoint.progress}
    try:
        folder.mkdir(exist_ok=True)
        _remove_partial(folder)
        _write_trees(partial, {"params": checkpoint.params, "optimizer": checkpoint.optimizer})
        (partial / "progress.json").write_text(json.dumps(record), encoding="utf-8")
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.rename(folder / str(step))
        flush_folder(folder)
    except Exception as error:  # a full disk reaches us from TensorStore as a ValueError, among others
        _remove_partial(folder)
        raise cannot_write(folder / str(step), _reason(error)) from error
    for old in saved_steps(folder)[:-KEPT]:
        with contextlib.suppress(OSError):  # one too many does no harm
            (folder / str(old)).rename(folder / f"{old}{PARTIAL}")  # so that a half-deleted one is never read
    _remove_partial(folder)


def load_checkpoint(folder: Path, step: int) -> Checkpoint:
    """Read one step and verify its digest."""
    path = folder.absolute() / str(step)
    try:
        record = json.loads((path / "progress.json").read_text(encoding="utf-8"))
        with _orbax() as ocp:
            trees = ocp.load_checkpointables(path, {"params": None, "optimizer": None})
        arrays = jax.tree.map(np.asarray, trees)
        checkpoint = Checkpoint(arrays["params"], arrays["optimizer"], record["progress"])
        intact = checkpoint.digest() == record["digest"] and checkpoint.progress["step"] == step
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # damage surfaces as many kinds of error, from JSON, Orbax and TensorStore
        raise DamagedCheckpoint(f"The checkpoint {path} cannot be read ({_reason(error)}).") from error
    if not intact:
        raise DamagedCheckpoint(f"The checkpoint {path} has changed since it was written.")
    return checkpoint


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


def _write_trees(path: Path, trees: dict[str, Any]) -> None:
    with _orbax() as ocp:
        if jax.process_count() == 1:
            ocp.save_checkpointables(path, trees)
            return
        # That call waits for every host, whatever its options say. The older interface lets one write alone.
        import orbax.checkpoint as older

        alone = older.options.MultiprocessingOptions(primary_host=0, active_processes={0})
        registry = older.handlers.DefaultCheckpointHandlerRegistry()
        for name in trees:
            registry.add(name, older.args.PyTreeSave, older.PyTreeCheckpointHandler(multiprocessing_options=alone))
        handler = older.CompositeCheckpointHandler(
            handler_registry=registry, composite_options=older.CompositeOptions(multiprocessing_options=alone)
        )
        with older.Checkpointer(handler, multiprocessing_options=alone) as writer:
            writer.save(path, older.args.Composite(**{name: older.args.PyTreeSave(trees[name]) for name in trees}))


def _remove_partial(folder: Path) -> None:
    for path in folder.glob(f"*{PARTIAL}*"):
        shutil.rmtree(path, ignore_errors=True)


def _reason(error: BaseException) -> str:
    if "No space left" in str(error):
        return "No space left on device"
    return getattr(error, "strerror", None) or (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax, for this process alone, and without the pages of logs that it writes beside an error."""
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.active_processes = {0}
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.CRITICAL)
    try:
        with context:
            yield ocp
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
