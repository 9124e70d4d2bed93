"""The formats of runs and studies. Files of an earlier one are upgraded as they are read, and never rewritten.

Format 2 stores every option, so the code's defaults are free to change. A file of format 1 may lack some options,
which then have the values below.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from rpe_jax._errors import UsageError
from rpe_jax.data import SCHEMAS
from rpe_jax.encodings import format_part, parse_spec

FORMAT_VERSION = 2
Record = dict[str, Any]
FileKind = Literal["config", "result", "epoch", "checkpoint", "study", "folds", "probes", "jackknife"]

_PLAN_PARTS: dict[str, Record] = {
    "model": {
        "series_patch": 0,
        "register_tokens": 0,
        "register_beside_class": False,
        "per_token": False,
        "per_pixel": False,
        "depth_as": None,
        "depth_adapter": False,
    },
    "augmentation": {"rotate": False, "random_erasing": 0.0, "mixup": 0.0, "cutmix": 0.0, "mix_probability": 1.0},
    "preprocessing": {"offsets": None, "depth_map": False},
    "dataset": {"task": "classification", "fold": None},
}
_ROTARY_OPTIONS: Record = {
    "speeds": None,
    "sections": None,
    "section_order": "runs",
    "rotary_offset": 0,
    "turn_prefix": True,
    "coordinates": "given",
    "attention_scale": None,
    "softcap": None,
    "length": None,
    "turns": None,
    "truncate": None,
    "gain": None,
    "proportion": None,
    "short_factors": None,
    "long_factors": None,
}


def upgraded(record: Any, kind: FileKind, path: Path) -> Record:
    """Return a file's JSON in today's format.

    Raises:
        UsageError: if a newer rpe_jax wrote it.
        ValueError: if it is no such file.
    """
    version = record.get("format_version") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this rpe_jax reads up to {FORMAT_VERSION}. Upgrade rpe_jax."
        )
    if version == FORMAT_VERSION:
        return record
    if version != 1:
        raise ValueError("it has no format_version")
    try:
        return _FROM_FORMAT_1[kind](record) | {"format_version": FORMAT_VERSION}
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"an option is missing or damaged: {error}") from error


def _config(record: Record) -> Record:
    record = {"constant": None, "metric": None} | _plan(record)
    return record | {"reading": _reading(record)}


def _plan(record: Record) -> Record:
    parts = {name: defaults | record[name] for name, defaults in _PLAN_PARTS.items()}
    parts["model"]["encoding"] = _encoding(parts["model"]["encoding"])
    return {"task_fields": None, "keep": "last"} | record | parts


def _encoding(spec: str) -> str:
    parts = []
    for name, given in parse_spec(spec):
        options = {}
        for key, value in given.items():
            options[key] = value
            if key == "ladder":
                options |= _ROTARY_OPTIONS
        if options.get("scaling") in ("dynamic", "longrope") and options.get("length") is None:
            options["length"] = options["trained_length"]  # the positions had no say in it
        parts.append(format_part(name, options))
    return "+".join(parts)


def _reading(config: Record) -> Record:
    """Format 1 had one schema for all data, and left some of its shapes to the plan."""
    reading = config["reading"]
    shape = config["dataset"]["input_shape"]
    model = config["model"]
    if len(shape) == 1:
        holds = "text"
        added = {"vocabulary_size": len(config["dataset"]["class_names"])}
    elif len(shape) == 3:
        holds = "images"
        added = {"shape": shape, "depth_channel": model["depth_channel"]}
    else:
        holds = "tables" if reading["separator"] else "tokens with positions"
        if reading.get("elements"):
            holds = "molecules"
        features = len(reading["centres"] or ()) or shape[-1]
        if reading["offsets_as_features"]:
            features = 0
        added = {"coords": model["coords"], "features": features, "missing_words": []}
    known = [field.name for field in dataclasses.fields(SCHEMAS[holds])]
    return {"holds": holds, "revision": 1} | {name: value for name, value in (added | reading).items() if name in known}


def _result(record: Record) -> Record:
    record = {"task": "classification", "baseline_metrics": None} | record
    record |= {"kept_step": record["steps"], "logit_scale": 1.0, "linear_baseline": None}
    return _with_metrics(_with_metrics(record, "validation"), "test")


def _epoch(row: Record) -> Record:
    return _with_metrics(row, "validation")


def _with_metrics(record: Record, split: str) -> Record:
    metrics = None
    if record.get(f"{split}_accuracy") is not None:
        metrics = {"accuracy": record[f"{split}_accuracy"], "loss": record[f"{split}_loss"]}
    return {f"{split}_metrics": metrics} | record


def _checkpoint(record: Record) -> Record:
    """`record` has the checkpoint's `progress`, and its arrays as `params` and `optimizer`."""
    progress = record["progress"]
    with_penalties = [[*step, 0.0][:3] for step in progress["this_epoch"]]
    progress = progress | {"epochs": list(map(_epoch, progress["epochs"])), "this_epoch": with_penalties}
    return record | {"progress": progress, "optimizer": _optimizer(record["optimizer"])}


def _optimizer(arrays: Record) -> Record:
    """Muon's state had the layout of Optax's: an idle Adam beside it, and a step without state before the schedule."""
    kept = {}
    for name, array in arrays.items():
        if ".inner_states.adam." not in name:
            name = name.replace(".inner_states.muon.inner_state.3.", ".2.")
            kept[name.replace(".inner_states.muon.inner_state.", ".")] = array
    return kept


def _study(record: Record) -> Record:
    variants = [variant | {"plan": _plan(variant["plan"])} for variant in record["variants"]]
    return {"metric": None} | record | {"variants": variants}


_FROM_FORMAT_1: dict[FileKind, Callable[[Record], Record]] = {
    "config": _config,
    "result": _result,
    "epoch": _epoch,
    "checkpoint": _checkpoint,
    "study": _study,
    "folds": dict,
    "probes": lambda record: {"metric": "accuracy"} | record,
}


@contextlib.contextmanager
def with_merged_trees(checkpoint: Path, version: object) -> Iterator[Path]:
    """Yield a checkpoint's folder, or a repaired copy: under some paths, format 1 left trees unmerged."""
    unmerged = [tree for tree in ("params", "optimizer") if not (checkpoint / tree / "manifest.ocdbt").exists()]
    if version != 1 or not unmerged:
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(checkpoint, Path(temporary, "checkpoint"), copy_function=shutil.copyfile)
        for tree in unmerged:
            shutil.copytree(checkpoint / tree / "ocdbt.process_0", copy / tree, dirs_exist_ok=True)
        yield copy
