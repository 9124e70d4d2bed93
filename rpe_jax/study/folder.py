"""The files of a study, and which runs are seeds of one variant. Nothing here imports a module that a file names."""

import contextlib
import dataclasses
import json
import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from rpe_jax._errors import UsageError
from rpe_jax._files import as_stored, locked, make_folder, reading, require_own_folder, user_path, write_json
from rpe_jax.study.config import MOST_FOLDS
from rpe_jax.training import FORMAT_VERSION, Plan, read_record

# These name or repeat a run, and leave the variant as it is.
_NOT_OF_A_VARIANT = ("seed", "encoding", "preset", "skip_test")
_MARKS = ("study.json", "folds.json")


@dataclasses.dataclass(kw_only=True)
class VariantEntry:
    """A variant, as `study.json` holds it."""

    folder: str
    encoding: str
    architecture: str
    label: str | None
    options: dict[str, Any]
    seeds: int  # how many have been asked for
    learning_rate: float | None = None  # the sweep's choice, once made
    plan: dict[str, Any]  # of seed 0, before the sweep

    def tuned_plan(self) -> dict[str, Any]:
        """Return the plan, with the sweep's learning rate if it has chosen one."""
        if self.learning_rate is None:
            return self.plan
        return self.plan | {"optimization": self.plan["optimization"] | {"learning_rate": self.learning_rate}}


@dataclasses.dataclass(kw_only=True)
class Manifest:
    """`study.json`: what was asked for. Results are only ever read from the run folders."""

    dataset: str
    fingerprint: str
    default_data: bool  # no data was named, so `dataset` is what the default came to
    settings: dict[str, Any]
    learning_rates: list[float]
    variants: list[VariantEntry]
    metric: str | None = None  # judges the variants and chose their learning rates; None is the task's first

    def labels(self) -> dict[str, str]:
        """Return each variant's label, by its folder."""
        several = len({entry.architecture for entry in self.variants}) > 1
        return {
            entry.folder: entry.label
            or default_label(entry.encoding, entry.architecture if several else None, entry.options)
            for entry in self.variants
        }


class StepTimes(NamedTuple):
    """A variant's medians in an interleaved timing."""

    train_step_ms: float
    inference_ms: float
    startup_seconds: float
    device: str


class Failure(NamedTuple):
    """Why a run's last attempt failed. `stage` is "training" or "probes"."""

    stage: str
    error: str
    diverged: bool = False
    traceback: str | None = None


def default_label(encoding: str, architecture: str | None, options: dict[str, Any]) -> str:
    """A variant's name, with whatever tells it from the others."""
    shown = {name: " ".join(value) if isinstance(value, list | tuple) else value for name, value in options.items()}
    extra = ", ".join(f"{name}={value}" for name, value in shown.items())
    return encoding + (f" / {architecture}" if architecture else "") + (f" [{extra}]" if extra else "")


class StudyFolder:
    """`study.json`, `runs/VARIANT/seedN/`, `sweep/VARIANT/lrRATE/`, `timing.json` and `report/`.

    A cross-validation has `folds.json`, `report/` and such a folder for each fold, `foldN/`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.timing = self.path / "timing.json"

    def run(self, entry: VariantEntry, seed: int) -> Path:
        return self.path / "runs" / entry.folder / f"seed{seed}"

    def trial(self, entry: VariantEntry, rate: float) -> Path:
        return self.path / "sweep" / entry.folder / f"lr{rate!r}"

    def fold(self, index: int | None) -> "StudyFolder":
        """Return a fold's folder. A study without cross-validation is its own fold None."""
        return self if index is None else StudyFolder(self.path / f"fold{index}")

    def folds(self) -> int | None:
        """The number of folds, or None if this is no cross-validation."""
        advice = "Restore it from a copy."
        record = read_record(self.path, "folds", advice, "folds")
        if record is not None and record["folds"] not in range(2, MOST_FOLDS + 1):
            raise UsageError(f"{self.path / 'folds.json'} is damaged. {advice}")
        return None if record is None else int(record["folds"])

    def write_folds(self, count: int) -> None:
        if self.folds() is None:
            write_json(self.path / "folds.json", {"format_version": FORMAT_VERSION, "folds": count})

    def manifest(self) -> Manifest | None:
        """`study.json`, or None if there is none."""
        advice = "Restore it from a copy, or move it away: a report needs only the run folders."
        record = read_record(self.path, "study", advice, "variants")
        if record is None:
            return None
        with reading(self.path / "study.json", advice):
            del record["format_version"]
            record["variants"] = [VariantEntry(**entry) for entry in record["variants"]]
            manifest = Manifest(**record)
            if any(entry.folder != Path(entry.folder).name.lstrip(".") for entry in manifest.variants):
                raise ValueError("a variant's folder is not a plain name")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifest():
            write_json(self.path / "study.json", {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)})

    def step_times(self) -> dict[str, StepTimes]:
        """Return `timing.json` by the variants' folders, or nothing if it is missing or damaged."""
        try:
            return median_times(read_optional(self.timing) or {})
        except (LookupError, TypeError, ValueError, AttributeError):
            return {}

    def require_free(self, folds: int | None = None) -> None:
        """Refuse to start a study among other files, or with other folds. Hidden and TOML files do not count."""
        require_own_folder(self.path, "study", _MARKS, allowed=(".toml",))
        if is_study(self.path) and self.folds() != folds:
            there = f"with --folds {self.folds()}" if self.folds() else "without --folds"
            raise UsageError(
                f"{self.path} holds a study {there}. Go on with it so, or choose another folder with --out."
            )

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Create the folder, and hold it against other processes."""
        advice = "Wait for it, stop it, or choose another folder. `rpe-jax report` shows its results so far."
        return locked(self.path, f"Another process is running the study in {self.path}. {advice}")


def is_study(path: str | os.PathLike[str]) -> bool:
    return any((user_path(path) / name).exists() for name in _MARKS)


def read_optional(path: Path) -> dict[str, Any] | None:
    """A JSON object that can be made again, or None if it is missing or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def median_times(timing: dict[str, Any]) -> dict[str, StepTimes]:
    """Summarise the samples of a `TimingJob`."""
    device = f"{timing['devices']} x {timing['device']}"
    times = {}
    for name, samples in timing["variants"].items():
        train, inference = (statistics.median(map(float, samples[key])) for key in ("train_step_ms", "inference_ms"))
        times[name] = StepTimes(train, inference, float(samples["startup_seconds"]), device)
    return times


def read_probes(run: Path) -> dict[str, Any] | None:
    """Return a run's `probes.json`, or None if it has not been probed."""
    return read_record(run / "probes", "probes", "Run rpe-jax probe again.", "scores")


def read_failure(run: Path) -> Failure | None:
    record = read_optional(_failure_file(run))
    if record is None:
        return None
    return Failure(str(record.get("stage")), str(record.get("error")), bool(record.get("diverged")))


def record_failure(run: Path, failure: Failure | None) -> None:
    """Store why the run's last attempt failed, or that it did not."""
    path = _failure_file(run)
    if failure is None:
        path.unlink(missing_ok=True)
        return
    make_folder(path.parent)
    write_json(path, failure._asdict())


def _failure_file(run: Path) -> Path:
    """Beside the run folder, since a run may fail before it has one."""
    return run.with_name(f"{run.name}.failed.json")


def settings_of(record: dict[str, Any]) -> dict[str, Any]:
    """All that decides a variant, under dotted names, from a `config.json` or a plan's JSON."""
    flat = {}
    for field in dataclasses.fields(Plan):
        if isinstance(value := record.get(field.name), dict):
            flat |= {f"{field.name}.{name}": item for name, item in value.items()}
        elif field.name in record:
            flat[field.name] = value
    # The fingerprint covers the data and how it is split.
    flat = {k: v for k, v in flat.items() if k == "dataset.fingerprint" or not k.startswith("dataset.")}
    return as_stored({name: value for name, value in flat.items() if name not in _NOT_OF_A_VARIANT})


def changed_settings(record: dict[str, Any], baseline: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values of each setting that differs, beside the encoding and what follows from the architecture."""
    ours = settings_of(record)
    theirs = settings_of(baseline)
    implied = ["architecture", "model.encoding"]
    if ours["architecture"] != theirs["architecture"]:
        implied += ["model.token_mixer", "model.channel_mixer"]
    changed = [name for name in ours if ours[name] != theirs.get(name) and name not in implied]
    return {name: (ours[name], theirs.get(name)) for name in changed}


def identity(record: dict[str, Any]) -> str:
    """Text that is equal for the seeds of one variant, however its options were spelt."""
    return json.dumps(settings_of(record), sort_keys=True)
