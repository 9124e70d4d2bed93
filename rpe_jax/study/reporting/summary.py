"""The statistics of a study, from which every table and plot is made, and their JSON."""

import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._files import as_stored
from rpe_jax.diagnostics import ContextPoint
from rpe_jax.study.folder import changed_settings
from rpe_jax.study.reporting.pooling import StudyRuns, VariantRuns, find_variant
from rpe_jax.study.reporting.statistics import Comparison, Interval, Jackknives, compare_scores
from rpe_jax.tasks import METRICS, Metric
from rpe_jax.training import FORMAT_VERSION

RUNS_FAILED = "cannot tell, since runs failed"
_FREQUENCY_OPTIONS = ("learned", "base", "wavelengths", "directions", "ladder", "speeds", "sections", "rotary_dim")


class Cost(NamedTuple):
    """A variant's size and times. `compile_seconds` is the sum over its runs."""

    parameters: int
    steps: int
    batch_size: int
    train_seconds: float
    train_step_ms: float
    inference_ms_per_batch: float
    compile_seconds: float


class ContextScore(NamedTuple):
    """A language model at one context length: the statistics of that probe, and the mean loss by position."""

    probe: str
    context: int
    scaling: str | None
    mean: float
    interval: Interval | None
    loss_by_position: list[list[float]]


class VariantSummary:
    """One variant's statistics.

    Attributes:
        confounds: what else differs from the baseline.
        cost: None if no run has finished.
        sweep: the validation score at each learning rate, as the mean over folds.
    """

    def __init__(self, pooled: VariantRuns, baseline: VariantRuns, test: Comparison, interleaved: bool) -> None:
        self.pooled = pooled
        self.label = pooled.label
        self.test = test
        winner = {"better": pooled, "worse": baseline}.get(test.verdict)
        if winner is not None and winner.failed_runs:  # its mean has only the lucky ones
            test.verdict = RUNS_FAILED
        self.confounds = _confounds(pooled, baseline)
        self.cost = _cost(pooled, interleaved)
        self.sweep = _mean_over_folds(sweep.scores for sweep in pooled.sweeps.values())
        self.probes: dict[str, Comparison] = {}

    @functools.cached_property
    def contexts(self) -> list[ContextScore]:
        by_point: dict[ContextPoint, list[np.ndarray]] = {}
        for run in self.pooled.runs.values():
            for point, curve in run.probes.loss_by_position.items():
                by_point.setdefault(point, []).append(curve)
        scores = []
        for point, curves in by_point.items():
            probe = self.probes.get(point.name)
            if probe is not None and probe.mean is not None:
                losses = np.mean([curve for curve in curves if curve.shape == curves[0].shape], axis=0)
                scores.append(ContextScore(point.name, *point, probe.mean, probe.interval, losses.round(5).tolist()))
        return sorted(scores, key=lambda score: (score.scaling or "", score.context))


class StudySummary:
    """The statistics of the metric, the cost and the probes. The first of `variants` is the baseline.

    Attributes:
        unit: what the statistics count.
        test_examples: of all folds together.
        baseline_metrics: the test metrics of a constant prediction, as means over folds.
        linear_baseline: likewise, of a linear model.
        constant_score: the compared one of `baseline_metrics`, as `linear_score` is of `linear_baseline`.
        covers_examples: whether all runs have a jackknife, so that the intervals cover the test examples too.
        is_grouped: whether that left out whole groups.
        probes: the metric of each probe, or None for a distance.
        interleaved: whether the times are those of one interleaved timing of all variants, and not each run's own.
    """

    def __init__(self, study: StudyRuns, baseline: str | None) -> None:
        self.study = study
        self.metric = study.metric
        self.unit = "fold" if study.folds else "seed"
        first = study.variants[0] if baseline is None else find_variant(study.variants, baseline, "baseline")
        variants = [first, *(variant for variant in study.variants if variant is not first)]
        keyed = [item for variant in variants for item in variant.runs.items()]
        runs = [run for _, run in keyed]

        examples = {key.fold: run.test_examples for key, run in reversed(keyed)}
        self.test_examples = sum(examples.values()) or None
        constants = {key.fold: run.baseline_metrics for key, run in reversed(keyed) if run.baseline_metrics}
        self.baseline_metrics = _mean_over_folds(constants.get(fold, {}) for fold in examples) or None
        linear = {key.fold: run.linear_baseline for key, run in reversed(keyed) if run.linear_baseline}
        self.linear_baseline = _mean_over_folds(linear.get(fold, {}) for fold in examples) or None
        self.constant_score = (self.baseline_metrics or {}).get(self.metric.name)
        self.linear_score = (self.linear_baseline or {}).get(self.metric.name)

        times = [variant.interleaved for variant in variants if variant.runs]
        self.interleaved = bool(times) and None not in times
        timed = times if self.interleaved else runs
        self.timed_on = sorted({each.device for each in timed if each is not None})

        probed_with = next((run.probes.options["metric"] for run in runs if run.probes.scores), None)
        self.probe_metric = METRICS.get(str(probed_with), self.metric)
        self.probes: dict[str, Metric | None] = {}
        for run in runs:
            for name in run.probes.scores:
                self.probes[name] = None if name.startswith("attention distance") else self.probe_metric

        split_size = runs[0].test_examples if runs else None
        scores = [{key: run.score for key, run in variant.runs.items()} for variant in variants]
        jackknives = _jackknives(variants)
        self.covers_examples = jackknives is not None
        self.is_grouped = any(run.is_grouped for run in runs)
        tests = compare_by_metric(scores, self.metric, split_size, study.folds, jackknives)
        self.variants = [
            VariantSummary(variant, first, test, self.interleaved)
            for variant, test in zip(variants, tests, strict=True)
        ]
        for name, metric in self.probes.items():
            resolution = _resolution(metric, split_size)
            scores = [variant.probe_scores(name) for variant in variants]
            tests = compare_scores(scores, folds=study.folds, resolution=resolution, words=("lower", "higher"))
            for variant, test in zip(self.variants, tests, strict=True):
                variant.probes[name] = test

    def to_json(self) -> dict[str, Any]:
        study = self.study
        record = {
            "format_version": FORMAT_VERSION,
            "study": str(study.path),
            "dataset": study.data.name,
            "fingerprint": study.data.fingerprint,
            "task": study.task,
            "metric": self.metric.name,
            "sweep_metric": study.sweep_metric.name,
            "probe_metric": self.probe_metric.name,
            "folds": study.folds,
            "test_examples": self.test_examples,
            "baseline_metrics": self.baseline_metrics,
            "linear_baseline": self.linear_baseline,
            "intervals_cover_examples": self.covers_examples,
            "baseline": self.variants[0].label,
            "timing": "interleaved" if self.interleaved else "separate",
            "timed_on": self.timed_on,
            "variants": [self._variant_json(variant) for variant in self.variants],
            "probes": list(self.probes),
            "problems": [problem._asdict() for problem in study.problems],
        }
        return as_stored(record)

    def _variant_json(self, variant: VariantSummary) -> dict[str, Any]:
        pooled = variant.pooled
        chosen = {fold: sweep.chosen for fold, sweep in pooled.sweeps.items()}
        rates = [pooled.plan["optimization"]["learning_rate"]]
        if chosen:
            rates = list(map(chosen.get, range(self.study.folds) if self.study.folds else [None]))
        score_name = f"validation_{self.study.sweep_metric.name}"
        record = {
            "label": variant.label,
            "encoding": pooled.plan["encoding"],
            "architecture": pooled.plan["architecture"],
            "options": pooled.entry.options if pooled.entry else {},
            "learning_rate": rates[0] if len(set(rates)) == 1 else None,
            "sweep": [{"learning_rate": rate, score_name: score} for rate, score in variant.sweep.items()],
            "runs": [{"seed": key.seed, "run": run.path, "score": run.score} for key, run in pooled.runs.items()],
            "failed_runs": len(pooled.failed_runs),
            "confounds": variant.confounds,
            "probes": {name: vars(comparison) for name, comparison in variant.probes.items()},
            "skipped_probes": pooled.skipped_probes(),
            **vars(variant.test),
            **(variant.cost._asdict() if variant.cost else dict.fromkeys(Cost._fields)),
        }
        if variant.contexts:
            record["contexts"] = [context._asdict() for context in variant.contexts]
        if self.study.folds:
            record["folds"] = variant.test.seeds
            record["seeds"] = len({key.seed for key in pooled.runs})
            record["runs"] = [{"fold": key.fold} | run for key, run in zip(pooled.runs, record["runs"], strict=True)]
        if self.study.folds and chosen:
            record["learning_rate_by_fold"] = rates
        return record


def compare_by_metric(
    scores: Sequence[Mapping[Any, float]],
    metric: Metric,
    examples: int | None,
    folds: int | None = None,
    jackknives: Sequence[Jackknives] | None = None,
) -> list[Comparison]:
    """Compare each variant's test scores with the first's, with verdicts in the metric's direction."""
    words = ("worse", "better") if metric.higher_is_better else ("better", "worse")
    return compare_scores(
        scores, jackknives=jackknives, folds=folds, resolution=_resolution(metric, examples), words=words
    )


def _jackknives(variants: list[VariantRuns]) -> list[Jackknives] | None:
    """Return those of all runs, or None unless every run has one, with as many blocks as the others of its fold."""
    found = [{key: run.jackknife for key, run in each.runs.items() if run.jackknife} for each in variants]
    blocks = {(key.fold, len(jackknife.scores)) for own in found for key, jackknife in own.items()}
    if sum(map(len, found)) < sum(len(variant.runs) for variant in variants) or len(blocks) > len(dict(blocks)):
        return None
    return list(found)


def _resolution(metric: Metric | None, examples: int | None) -> float:
    """Return the least by which two scores of a share can differ: one test example."""
    return 1 / examples if examples and metric and metric.is_share else 0.0


def _mean_over_folds(folds: Iterable[Mapping[Any, float | None]]) -> dict[Any, float | None]:
    """Average each key's values. One that any fold lacks is None."""
    tables = list(folds)
    means = {}
    for key in dict.fromkeys(key for table in tables for key in table):
        values: list[Any] = [table.get(key) for table in tables]
        means[key] = None if None in values else statistics.fmean(values)
    return means


def _cost(variant: VariantRuns, interleaved: bool) -> Cost | None:
    runs = list(variant.runs.values())
    if not runs:
        return None
    steps = runs[0].steps
    if interleaved and variant.interleaved:
        step_ms = variant.interleaved.train_step_ms
        inference_ms = variant.interleaved.inference_ms
    else:
        step_ms = statistics.median(run.train_seconds for run in runs) * 1000 / max(steps, 1)
        inference_ms = statistics.median(run.inference_ms_per_batch for run in runs)
    return Cost(
        parameters=runs[0].parameters,
        steps=steps,
        batch_size=variant.plan["batch_size"],
        train_seconds=step_ms * steps / 1000,
        train_step_ms=step_ms,
        inference_ms_per_batch=inference_ms,
        compile_seconds=sum(run.compile_seconds for run in runs),
    )


def _confounds(variant: VariantRuns, baseline: VariantRuns) -> list[str]:
    """Return a phrase for each difference that could explain a result in place of the encoding or the architecture."""
    implied = ["preprocessing.mean", "preprocessing.std", "model.depth_adapter"]
    if variant.sweeps:  # each variant has its own best rate
        implied.append("optimization.learning_rate")
    changes = changed_settings(variant.plan, baseline.plan)
    phrases = [_against(name.rpartition(".")[2], *values) for name, values in changes.items() if name not in implied]
    ours, theirs = _frequency_options(variant), _frequency_options(baseline)
    frequencies = [_against(name, ours[name], theirs[name]) for name in ours if theirs and ours[name] != theirs[name]]
    if frequencies:
        phrases.insert(0, f"the rotary frequencies ({'; '.join(frequencies)})")
    is_other_architecture = variant.plan["architecture"] != baseline.plan["architecture"]
    is_other_encoding = [p.name for p in variant.encoding_parts()] != [p.name for p in baseline.encoding_parts()]
    if is_other_architecture and is_other_encoding:
        phrases.insert(0, _against("encoding", variant.plan["encoding"], baseline.plan["encoding"]))
    if is_other_architecture or is_other_encoding or len(phrases) > 1:
        return phrases
    return []  # a single difference is what the study is about


def _frequency_options(variant: VariantRuns) -> dict[str, Any]:
    for _, options in variant.encoding_parts():
        if options.keys() >= set(_FREQUENCY_OPTIONS):
            return {name: options[name] for name in _FREQUENCY_OPTIONS}
    return {}


def _against(name: str, ours: Any, theirs: Any) -> str:
    return f"{name}={_shown(ours)}, not {_shown(theirs)}"


def _shown(value: Any) -> str:
    if value is None:
        return "default"
    return str(value).lower() if isinstance(value, bool) else str(value)
