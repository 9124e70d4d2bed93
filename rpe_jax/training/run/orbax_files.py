"""Trees of arrays in Orbax's format, in a folder of any name. No other module imports Orbax."""

import contextlib
import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

Arrays = dict[str, np.ndarray]

# Orbax and TensorStore read brackets as a pattern, a backslash as a separator and `gs:` as a bucket. A path with any
# part that is not plainly harmless goes through a temporary folder.
_PLAIN_PART = re.compile(r"(?!.*\.__lock$)[\w .,+=@()~-]+")


def write_trees(path: Path, trees: dict[str, Arrays]) -> None:
    """Create the folder `path`, with one checkpointable for each tree."""
    if _is_plain(path):
        _save(path, trees)
        return
    with tempfile.TemporaryDirectory() as temporary:
        plain = Path(temporary, "checkpoint")
        _save(plain, trees)
        shutil.move(plain, path)


def read_trees(path: Path, names: Sequence[str]) -> dict[str, Arrays]:
    """Read these checkpointables as NumPy arrays."""
    if _is_plain(path):
        return _load(path, names)
    with tempfile.TemporaryDirectory() as temporary:
        return _load(shutil.copytree(path, Path(temporary, "checkpoint"), copy_function=shutil.copyfile), names)


def _is_plain(path: Path) -> bool:
    return all(_PLAIN_PART.fullmatch(part) for whole in (path, path.resolve()) for part in whole.parts[1:])


def _load(path: Path, names: Sequence[str]) -> dict[str, Arrays]:
    with _orbax() as ocp:
        return jax.tree.map(np.asarray, ocp.load_checkpointables(path, dict.fromkeys(names)))


def _save(path: Path, trees: dict[str, Arrays]) -> None:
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
    # When one array fails, Orbax abandons the others, and each would warn as it ends, at some later time.
    warnings.filterwarnings("ignore", "coroutine 'PyTreeHandler.*never awaited", RuntimeWarning)
    try:
        with context:
            yield ocp
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
