"""Reads run folders, and pools them into variants. Their own files decide, never their place or their name."""

import contextlib
import dataclasses
import math
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError, unknown_name
from rpe_jax._fields import checked_value
from rpe_jax._files import reading
from rpe_jax._names import natural_order
from rpe_jax.diagnostics import ContextPoint
from rpe_jax.encodings import parse_spec
from rpe_jax.study.folder import (
    Manifest,
    StepTimes,
    StudyFolder,
    VariantEntry,
    changed_settings,
    default_label,
    identity,
    read_failure,
    read_probes,
)
from rpe_jax.tasks import Jackknife, Metric, task_class
from rpe_jax.training import RunFolder, read_record

Curve = tuple[tuple[int, float], ...]  # (step, value)
Config = dict[str, Any]  # a run's config.json
UNDEFINED = "is undefined on the test split, whose targets may be all alike."
_TIMES = ("train_seconds", "compile_seconds", "inference_ms_per_batch")


class DataId(NamedTuple):
    """The data of a run. The fingerprint covers its content and its splits."""

    name: str
    fingerprint: str

    @classmethod
    def of(cls, config: Config) -> "DataId":
        return cls(str(config["dataset"]["name"]), str(config["dataset"]["fingerprint"]))


@dataclasses.dataclass(frozen=True)
class ProbeScores:
    """A run's `probes.json`. Only runs that were probed with the same `options` can be pooled."""

    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    loss_by_position: dict[ContextPoint, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(kw_only=True)
class RunResult:
    """A finished run. `path` is relative to the study, and `score` is its test metric."""

    path: str
    score: float
    test_examples: int
    baseline_metrics: dict[str, float | None] | None
    linear_baseline: dict[str, float | None] | None
    parameters: int
    steps: int
    train_seconds: float
    compile_seconds: float
    inference_ms_per_batch: float
    device: str
    jackknife: Jackknife | None = None
    is_grouped: bool = False
    loss_curve: Curve = ()
    validation_loss_curve: Curve = ()
    validation_curve: Curve = ()
    probes: ProbeScores = ProbeScores()


class FinishedRun(NamedTuple):
    """A run that can predict, whether or not its test metric is defined."""

    path: str
    validation_score: float | None
    validation_loss: float | None


class RunKey(NamedTuple):
    """What pairs the runs of two variants. A study without cross-validation has the single fold None."""

    fold: int | None
    seed: int


class Sweep(NamedTuple):
    """A learning-rate sweep in one fold: the validation score at each rate, and the choice, once it is made."""

    scores: dict[float, float | None]
    chosen: float | None


class Problem(NamedTuple):
    """A run that failed, is unfinished, or was left out for another reason."""

    variant: str | None
    run: str
    status: str
    detail: str = ""


@dataclasses.dataclass
class VariantRuns:
    """The runs of one variant, and its sweeps by fold. `entry` is None for runs that `study.json` does not know."""

    label: str
    plan: dict[str, Any]
    entry: VariantEntry | None = None
    interleaved: StepTimes | None = None
    failed_runs: set[Path] = dataclasses.field(default_factory=set)
    runs: dict[RunKey, RunResult] = dataclasses.field(default_factory=dict)
    finished: dict[RunKey, FinishedRun] = dataclasses.field(default_factory=dict)
    sweeps: dict[int | None, Sweep] = dataclasses.field(default_factory=dict)

    def probe_scores(self, name: str) -> dict[RunKey, float]:
        return {key: run.probes.scores[name] for key, run in self.runs.items() if name in run.probes.scores}

    def skipped_probes(self) -> dict[str, str]:
        return {name: reason for run in self.runs.values() for name, reason in run.probes.skipped.items()}

    def encoding_parts(self) -> list[Any]:
        """Return the name and all options of each part of the encoding, or nothing if its spec is damaged."""
        try:
            return list(parse_spec(self.plan["model"]["encoding"]))
        except UsageError:
            return []


def read_study(path: str | os.PathLike[str], data: str | None, metric: str | None) -> "StudyRuns":
    """Read a cross-validation, a study, or any folder of runs. Folds are joined by the labels of their variants."""
    root = StudyFolder(path)
    count = root.folds()
    if count is None:
        return StudyRuns(root, None, data, metric)
    folds = []
    unreadable = []
    for index in range(count):
        try:
            folds.append(StudyRuns(root, index, None, metric))
        except UsageError as error:
            unreadable.append(Problem(None, root.fold(index).path.name, "unreadable", str(error)))
    if not folds:
        raise UsageError(f"No fold of {root.path} can be reported. {unreadable[0].detail}")
    study = folds[0]
    if data not in (None, *study.data):
        raise UsageError(f"{root.path} is a cross-validation on {study.data.name}, not {data}. Leave --data out.")
    by_label = {variant.label: variant for variant in study.variants}
    for variant in (variant for fold in folds[1:] for variant in fold.variants):
        joined = by_label.setdefault(variant.label, variant)
        joined.failed_runs |= variant.failed_runs
        joined.runs |= variant.runs
        joined.finished |= variant.finished
        joined.sweeps |= variant.sweeps
    study.variants = list(by_label.values())
    study.problems = unreadable + [problem for fold in folds for problem in fold.problems]
    return study


def find_variant(variants: list[VariantRuns], name: str, role: str) -> VariantRuns:
    """Return the variant with this label, or else with this encoding. `role` is what an error calls it."""
    found = [variant for variant in variants if variant.label == name]
    found = found or [variant for variant in variants if variant.plan["encoding"] == name]
    if not found:
        raise unknown_name(role, name, [variant.label for variant in variants])
    if len(found) > 1:
        raise UsageError(f"Several variants use {name}. Choose from: {'; '.join(each.label for each in found)}.")
    return found[0]


class StudyRuns:
    """All that a report needs of a fold. Each run that is there or was asked for is in `variants` or in `problems`."""

    def __init__(self, root: StudyFolder, fold: int | None, data: str | None, metric: str | None) -> None:
        self.path = root.path
        self.folds = root.folds()
        self.problems: list[Problem] = []
        self._fold = fold
        self._folder = root.fold(fold)
        self._explained: set[Path] = set()
        if not self._folder.path.is_dir():
            raise UsageError(f"{self._folder.path} is not a folder. Name the one that compare wrote.")
        manifest = self._folder.manifest()
        configs: dict[Path, Config] = {}
        for run in _find_runs(self._folder.path):
            with self._noting(run, "config.json", "unreadable"):
                config = _read_config(run)
                if config.get("skip_test"):
                    self._note(None, run, "left out", "It was trained with skip_test, and has no test score.")
                else:
                    configs[run] = config
        self.data = self._choose_data(manifest, configs, data)
        configs = {run: own for run, own in configs.items() if DataId.of(own).fingerprint == self.data.fingerprint}
        if manifest is not None and manifest.fingerprint != self.data.fingerprint:
            manifest = None

        by_identity = self._pool(manifest, configs)
        self.variants = list(by_identity.values())
        self.task: str = self.variants[0].plan["dataset"]["task"]
        self.sweep_metric = task_class(self.task).metric(manifest.metric if manifest else None)
        self.metric = task_class(self.task).metric(metric or _stored_metric(manifest, configs))
        for run, config in configs.items():
            with self._noting(run, "result.json", "unreadable"):
                self._add_run(by_identity[identity(config)], run, RunKey(fold, config["seed"]))
        for variant in self.variants:
            variant.runs = dict(sorted(variant.runs.items()))
            if manifest is not None and variant.entry is not None:
                self._add_sweep(variant, variant.entry, manifest.learning_rates)
                self._check_seeds(variant, variant.entry)
        self._keep_comparable_probes()

    def _choose_data(self, manifest: Manifest | None, configs: dict[Path, Config], name: str | None) -> DataId:
        path = self._folder.path
        if manifest is not None and self._fold is not None:
            name = manifest.fingerprint
        found = {DataId.of(config): run for run, config in reversed(configs.items())}
        if manifest is not None:
            found[DataId(manifest.dataset, manifest.fingerprint)] = path / "study.json"
        if not found:
            reasons = "".join(f"\n  {problem.run}: {problem.detail}" for problem in self.problems[:5])
            raise UsageError(f"{path} holds no run to report. Name a study, or a folder of runs.{reasons}")
        chosen = [data for data in found if name is None or name in data]
        if len({data.fingerprint for data in chosen}) == 1:
            return chosen[0]
        lines = "".join(
            f"\n  {data.name}, fingerprint {data.fingerprint}, as in {found[data]}" for data in sorted(found)
        )
        fault = "runs on different data, which are never pooled" if chosen else f"no run on {name}"
        raise UsageError(f"{path} holds {fault}:{lines}\nChoose with --data NAME or --data FINGERPRINT.")

    def _pool(self, manifest: Manifest | None, configs: dict[Path, Config]) -> dict[str, VariantRuns]:
        """Return the variants by their identity, as yet without runs. Those of `study.json` come first."""
        variants = {}
        if manifest is not None:
            times = self._folder.step_times()
            labels = manifest.labels()
            for entry in manifest.variants:
                plan = entry.tuned_plan()
                variants[identity(plan)] = VariantRuns(labels[entry.folder], plan, entry, times.get(entry.folder))
        for config in configs.values():
            variants.setdefault(identity(config), VariantRuns("", config))
        count = self.folds
        if count and any(variant.plan["dataset"]["fold"] != [self._fold, count] for variant in variants.values()):
            raise UsageError(f"{self._folder.path} holds other runs than those of fold {self._fold} of {count}.")
        _label_by_differences(list(variants.values()))
        return variants

    def _add_run(self, variant: VariantRuns, run: Path, key: RunKey) -> None:
        metric = self.metric
        record = RunFolder(run).result()
        if record is None:
            self._explain_missing(variant, run)
            if variant.entry is None:  # outside a study, nothing tells a run that diverged from one that was stopped
                variant.failed_runs.add(run)
            return
        validation = checked_value(metric.name, (record.get("validation_metrics") or {}).get(metric.name), float | None)
        loss = checked_value("validation_loss", record.get("validation_loss"), float | None)
        variant.finished.setdefault(key, FinishedRun(self._name(run), validation, loss))
        if metric.name not in (record["test_metrics"] or {}):
            advice = "Delete its result.json and run its command again, which only scores it."
            self._note(None, run, "left out", f"Its {metric.title} was not recorded. {advice}")
        elif record["test_metrics"][metric.name] is None:
            self._note(variant.label, run, "left out", f"Its {metric.title} {UNDEFINED}")
        elif key in variant.runs:
            self._note(None, run, "left out", f"It repeats the options and the seed of {variant.runs[key].path}.")
        else:
            result = variant.runs[key] = _run_result(record, self._name(run), metric)
            with self._noting(run, "metrics.jsonl", "no curves"):
                result.loss_curve, result.validation_loss_curve, result.validation_curve = _read_curves(run, metric)
            with self._noting(run, "jackknife.json", "no jackknife"):
                result.jackknife, result.is_grouped = _read_jackknife(run, metric)
            with self._noting(run, "probes/probes.json", "no probes"):
                result.probes = _read_probe_scores(run)

    def _add_sweep(self, variant: VariantRuns, entry: VariantEntry, rates: list[float]) -> None:
        scores: dict[float, float | None] = dict.fromkeys(rates)
        for rate in rates:
            trial = self._folder.trial(entry, rate)
            with contextlib.suppress(UsageError), reading(trial):
                result = RunFolder(trial).result() or {}
                scores[rate] = checked_value("score", result["validation_metrics"][self.sweep_metric.name], float)
            if scores[rate] is None:
                self._explain_missing(variant, trial)
        if rates:
            variant.sweeps[self._fold] = Sweep(scores, entry.learning_rate)

    def _check_seeds(self, variant: VariantRuns, entry: VariantEntry) -> None:
        for seed in range(entry.seeds):
            run = self._folder.run(entry, seed)
            result = variant.runs.get(RunKey(self._fold, seed))
            failure = read_failure(run)
            if result is None:
                self._explain_missing(variant, run)
                if failure is not None and failure.stage != "probes":
                    variant.failed_runs.add(run)
            elif not result.probes.scores and failure is not None and failure.stage == "probes":
                self._note(variant.label, run, "probes failed", failure.error)

    def _keep_comparable_probes(self) -> None:
        """Leave out the probes that had another value of an option than most, since they measure something else."""
        by_grid: dict[str, list[VariantRuns]] = {}
        for variant in self.variants:
            model = variant.plan["model"]
            by_grid.setdefault(str([model.get("patch_size"), model.get("positions")]), []).append(variant)
        checks = [("metric", self.variants), ("sweep_examples", self.variants)]
        checks += [("offset", alike) for alike in by_grid.values()]  # the default offset follows the grid
        for option, alike in checks:
            runs = [(each.label, run) for each in alike for run in each.runs.values()]
            probed = [(label, run) for label, run in runs if run.probes.options.get(option)]
            values = [str(run.probes.options[option]) for _, run in probed]
            usual = statistics.mode(values or [None])
            for (label, run), value in zip(probed, values, strict=True):
                if value != usual:
                    run.probes = ProbeScores()
                    detail = f"Probed with {option} {value}, and others with {usual}. Run rpe-jax probe alike on all."
                    self.problems.append(Problem(label, run.path, "probes left out", detail))

    def _explain_missing(self, variant: VariantRuns, run: Path) -> None:
        if run in self._explained:
            return
        failure = read_failure(run)
        if failure is not None:
            self._note(variant.label, run, "failed", failure.error)
        elif (run / "result.json").exists():
            self._note(variant.label, run, "left out", "The folder holds another run than the study put there.")
        elif (run / "config.json").exists():
            self._note(variant.label, run, "unfinished")
        else:
            self._note(variant.label, run, "not started")

    @contextlib.contextmanager
    def _noting(self, run: Path, file: str, status: str) -> Iterator[None]:
        try:
            with reading(run / file):
                yield
        except UsageError as error:
            self._note(None, run, status, str(error))

    def _note(self, label: str | None, run: Path, status: str, detail: str = "") -> None:
        self._explained.add(run)
        self.problems.append(Problem(label, self._name(run), status, detail))

    def _name(self, run: Path) -> str:
        return run.relative_to(self.path).as_posix()


def _read_config(run: Path) -> Config:
    """Raise an error here if a part by which runs are pooled is damaged."""
    config = RunFolder(run).config() or {}
    config["dataset"] |= DataId.of(config)._asdict()
    config["model"]["encoding"] = str(config["model"]["encoding"])
    return config | {name: str(config[name]) for name in ("encoding", "architecture")} | {"seed": int(config["seed"])}


def _run_result(record: dict[str, Any], name: str, metric: Metric) -> RunResult:
    return RunResult(
        path=name,
        score=checked_value(metric.name, record["test_metrics"][metric.name], float),
        baseline_metrics=_checked_metrics(record["baseline_metrics"]),
        linear_baseline=_checked_metrics(record.get("linear_baseline")),
        device=f"{record['devices']} x {record['device']}",
        **{key: checked_value(key, record[key], int) for key in ("test_examples", "parameters", "steps")},
        **{key: checked_value(key, record[key], float) for key in _TIMES},
    )


def _checked_metrics(metrics: dict[str, Any] | None) -> dict[str, float | None] | None:
    return metrics and {name: checked_value(name, value, float | None) for name, value in metrics.items()}


def _read_jackknife(run: Path, metric: Metric) -> tuple[Jackknife | None, bool]:
    """Return the metric's jackknife, if the run has one, and whether it left out whole groups."""
    advice = "Delete the run's result.json and run its command again, which only scores it."
    record = read_record(run, "jackknife", advice, "metrics")
    if record is None:
        return None, False
    own = record["metrics"][metric.name]
    scores = [math.nan if score is None else float(score) for score in own["scores"]]
    return Jackknife(scores, float(own["resolution"])), bool(record["grouped"])


def _read_curves(run: Path, metric: Metric) -> list[Curve]:
    """Return the training loss, the validation loss and the validation score."""
    epochs = RunFolder(run).metrics()
    curves = [
        [point for epoch in epochs for point in epoch.get("loss_curve", [])],
        [(epoch["step"], epoch.get("validation_loss")) for epoch in epochs],
        [(epoch["step"], (epoch["validation_metrics"] or {}).get(metric.name)) for epoch in epochs],
    ]
    return [checked_value("a curve", [point for point in curve if point[1] is not None], Curve) for curve in curves]


def _read_probe_scores(run: Path) -> ProbeScores:
    probes = read_probes(run)
    if probes is None:
        return ProbeScores()
    curves = {}
    for row in probes.get("contexts", ()):
        point = ContextPoint(int(row["context"]), row["scaling"])
        curves[point] = np.array(row["loss_by_position"], float).reshape(-1, 2)
    return ProbeScores(
        scores={name: checked_value(name, score, float) for name, score in probes["scores"].items()},
        skipped={name: str(reason) for name, reason in probes["skipped"].items()},
        options={name: probes.get(name) for name in ("metric", "sweep_examples", "offset")},
        loss_by_position=curves,
    )


def _find_runs(top: Path) -> Iterator[Path]:
    """Yield the run folders at any depth, but for a study's sweep. Links are followed, each folder once."""
    seen = set()
    for root, folders, files in os.walk(top, followlinks=True):
        path = Path(root)
        real = os.path.realpath(root)
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=natural_order)
        if real in seen or (path == top / "sweep" and (top / "study.json").exists()):
            folders.clear()
        elif "config.json" in files and (path != top or "checkpoints" in folders or not folders):
            folders.clear()
            yield path
        seen.add(real)


def _stored_metric(manifest: Manifest | None, configs: dict[Path, Config]) -> str | None:
    """Return the metric that the study was given, or else the one that all runs were."""
    if manifest is not None:
        return manifest.metric
    first, *others = (config.get("metric") for config in configs.values())
    return first if all(other == first for other in others) else None


def _label_by_differences(variants: list[VariantRuns]) -> None:
    """Name the variants that have no entry by every setting in which they differ from the first."""
    several = len({variant.plan["architecture"] for variant in variants}) > 1
    taken = {variant.label for variant in variants}
    for variant in variants:
        if variant.entry is not None:
            continue
        changes = changed_settings(variant.plan, variants[0].plan)
        options = {name.rpartition(".")[2]: ours for name, (ours, _) in changes.items()}
        label = default_label(variant.plan["encoding"], variant.plan["architecture"] if several else None, options)
        variant.label = label
        number = 1
        while variant.label in taken:
            number += 1
            variant.label = f"{label} #{number}"
        taken.add(variant.label)
