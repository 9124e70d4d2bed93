"""A report's plots."""

import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rpe_jax._plots import label_contexts, label_steps, plot_text, subplots
from rpe_jax.study.folder import settings_of
from rpe_jax.study.reporting.statistics import Interval, half_width
from rpe_jax.study.reporting.summary import Cost, StudySummary, VariantSummary
from rpe_jax.tasks import Metric

_WIDTH = 9.5
_HEIGHT = 3.8
_MOST_SERIES = 20
_MOST_ROWS = 40
_MOST_MARKERS = 20
_VERDICT_COLOURS = {"better": "#007a5e", "worse": "#c24400"}
_MARKERS = "os^Dv<>PX"
_NEUTRAL = "#4d5660"


class PlotSeries(NamedTuple):
    """A variant that has results, and how every plot draws it. `mean` and `error` are in the units of a plot."""

    variant: VariantSummary
    name: str
    mean: float
    error: float | None
    cost: Cost
    colour: Any
    marker: str
    dashes: str


def draw(name: str, summary: StudySummary) -> Figure | None:
    """Draw one of the plots, or return None if the results do not allow it."""
    series = []
    for index, variant in enumerate(summary.variants):
        if variant.test.mean is None or variant.cost is None:
            continue
        mean = summary.metric.scale * variant.test.mean
        error = _error_bar(variant.test.interval, summary.metric)
        style = (colormaps["tab10"](index % 10), _MARKERS[index % 9], "--" if index % 20 > 9 else "-")
        series.append(PlotSeries(variant, plot_text(variant.label), mean, error, variant.cost, *style))
    plots = {"forest": _forest, "curves": _curves, "time": _time, "sparsity": _sparsity, "contexts": _contexts}
    return plots[name](series, summary) if series else None


def _error_bar(interval: Interval | None, metric: Metric) -> float | None:
    return None if interval is None else metric.scale * half_width(interval)


def _figure(title: str, columns: int, shown: int = 0, total: int = 0) -> tuple[Figure, list[Axes]]:
    if shown < total:
        title += f" (the baseline and the best {shown - 1} of {total})"
    figure, (panels,) = subplots(title, 1, columns, (_WIDTH, _HEIGHT))
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.ticklabel_format(useOffset=False)
    return figure, panels


def _best(series: list[PlotSeries], metric: Metric, most: int = _MOST_SERIES) -> list[PlotSeries]:
    """Return the first series and the best of the others, in their order."""
    ranked = sorted(range(1, len(series)), key=lambda index: -metric.merit(series[index].mean))
    return [series[index] for index in sorted([0, *ranked[: most - 1]])]


def _legend(figure: Figure, axes: Axes) -> None:
    """Put a legend under the panels, which keep their height."""
    handles, labels = axes.get_legend_handles_labels()
    columns = 3 if max(map(len, labels)) > 22 else 4
    lines = math.ceil(len(labels) / columns) * _most_lines(labels)
    figure.set_figheight(_HEIGHT + 0.2 * lines)
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def _most_lines(labels: Iterable[str]) -> int:
    return max(label.count("\n") + 1 for label in labels)


def _forest(series: list[PlotSeries], summary: StudySummary) -> Figure | None:
    paired = [each for each in series if each.variant.test.pairs]
    if len(paired) < 2:
        return None
    metric = summary.metric
    baseline, *rows = _best(paired, metric, _MOST_ROWS)
    names = [each.name for each in rows]
    figure, (axes,) = _figure(f"Paired difference in test {metric.title}", 1, len(rows) + 1, len(paired))
    figure.set_figheight(1.4 + 0.17 * len(rows) * (1 + _most_lines(names)))
    axes.axvline(0, color="black", linewidth=1)
    reference = baseline.variant.pooled.runs
    for y, each in enumerate(rows):
        test = each.variant.test
        assert test.difference is not None
        colour = _VERDICT_COLOURS.get(test.verdict, _NEUTRAL)
        runs = each.variant.pooled.runs
        differences = [metric.scale * (runs[key].score - reference[key].score) for key in runs if key in reference]
        axes.plot(differences, [y + 0.25] * len(differences), ".", color=colour, alpha=0.45, markersize=5)
        error = _error_bar(test.difference_interval, metric)
        axes.errorbar(metric.scale * test.difference, y, xerr=error, fmt="s", color=colour, capsize=3)
        axes.text(1.01, y, test.verdict, color=colour, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(rows)), names)
    measure = f"{'points' if metric.is_share else metric.title} above {baseline.name}"
    if not metric.higher_is_better:
        measure += " (lower is better)"
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{measure}\nmean, 95% interval and single runs")
    axes.yaxis.grid(False)
    return figure


def _curves(series: list[PlotSeries], summary: StudySummary) -> Figure | None:
    metric = summary.metric
    shown = _best(series, metric)
    title = "Learning curves: mean and range over runs"
    figure, (loss, validation_loss, validation) = _figure(title, 3, len(shown), len(series))
    for each in shown:
        runs = each.variant.pooled.runs.values()
        _band(loss, each, [point for run in runs for point in run.loss_curve], markers=False)
        _band(validation_loss, each, [point for run in runs for point in run.validation_loss_curve], markers=True)
        scores = [(step, metric.scale * score) for run in runs for step, score in run.validation_curve]
        _band(validation, each, scores, markers=True)
    if not loss.lines:
        return None
    label_steps(loss, "training loss")
    for axes, name in (validation_loss, "loss"), (validation, metric.heading):
        label_steps(axes, f"validation {name}")
        axes.set_xlim(loss.get_xlim())
        if not axes.lines:
            axes.text(0.5, 0.5, "no validation split", ha="center", transform=axes.transAxes)
    _legend(figure, validation if validation.lines else loss)
    return figure


def _band(axes: Axes, each: PlotSeries, points: list[tuple[int, float]], *, markers: bool) -> None:
    """Draw the mean and the range of the values at each step."""
    by_step: dict[int, list[float]] = {}
    for step, value in sorted(points):
        by_step.setdefault(step, []).append(value)
    if not by_step:
        return
    steps = list(by_step)
    low, mean, high = np.array([(min(values), np.mean(values), max(values)) for values in by_step.values()]).T
    axes.fill_between(steps, low, high, color=each.colour, alpha=0.15, linewidth=0)
    marker = each.marker if (markers and len(steps) <= _MOST_MARKERS) or len(steps) == 1 else ""
    axes.plot(steps, mean, each.dashes, color=each.colour, marker=marker, ms=4, lw=1.3, label=each.name)


def _time(series: list[PlotSeries], summary: StudySummary) -> Figure:
    metric = summary.metric
    shown = _best(series, metric)
    kind = "interleaved" if summary.interleaved else "not interleaved"
    figure, panels = _figure(f"Test {metric.title} against time, {kind}", 2, len(shown), len(series))
    columns = {
        "training time, s": [each.cost.train_seconds for each in shown],
        "inference time, ms a batch": [each.cost.inference_ms_per_batch for each in shown],
    }
    for axes, (name, times) in zip(panels, columns.items(), strict=True):
        for each, time in zip(shown, times, strict=True):
            axes.errorbar(time, each.mean, yerr=each.error, fmt="none", color=each.colour, capsize=3, alpha=0.6)
            axes.plot(time, each.mean, each.marker, color=each.colour, label=each.name)
        # From zero, so that the noise between equal times does not look like a gap.
        axes.set(xlabel=name, xlim=(0, 1.1 * max(times) or 1))
    panels[0].set_ylabel(f"test {metric.heading}, with 95% interval")
    _legend(figure, panels[0])
    return figure


def _sparsity(series: list[PlotSeries], summary: StudySummary) -> Figure | None:
    """Plot the differences from the baseline, since pairing removes what the variants' own intervals share."""
    lines: dict[str, list[tuple[float, PlotSeries]]] = {}
    references = []
    for each in series:
        if each.variant.test.difference is None:
            continue
        if found := _sparse_fraction(each.variant):
            fraction, other_settings = found
            lines.setdefault(other_settings, []).append((fraction, each))
        elif each.variant is summary.variants[0] or each.variant.pooled.plan["encoding"] in ("cayley", "rope-mixed"):
            references.append(each)
    if not lines:
        return None
    metric = summary.metric

    def difference(each: PlotSeries) -> float:
        return metric.scale * (each.variant.test.difference or 0)

    figure, (axes,) = _figure(f"Paired difference in test {metric.title} against sparsity", 1)
    for points in list(lines.values())[:_MOST_SERIES]:
        fractions, members = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        errors = [_error_bar(each.variant.test.difference_interval, metric) or np.nan for each in members]
        errors = None if np.isnan(errors).all() else errors
        first = members[0]
        name, colour = ("sparse-cayley", _NEUTRAL) if len(lines) == 1 else (f"as {first.name}", first.colour)
        means = list(map(difference, members))
        axes.errorbar(fractions, means, yerr=errors, marker=first.marker, color=colour, capsize=3, label=name)
    for each in references[:4]:
        axes.axhline(difference(each), color=each.colour, linestyle=":", label=each.name)
    measure = f"{'points' if metric.is_share else metric.title} above {series[0].name}"
    axes.set(xlabel="f, the share of S that is learned", ylabel=f"{measure}\nwith 95% interval", xlim=(-0.03, 1.03))
    _legend(figure, axes)
    return figure


def _sparse_fraction(variant: VariantSummary) -> tuple[float, str] | None:
    """Return a sparse variant's f, and text that is equal for variants that differ in nothing else."""
    settings = settings_of(variant.pooled.plan)
    parts = variant.pooled.encoding_parts()
    fractions = [part.options.pop("fraction", None) for part in parts if part.name == "sparse-cayley"]
    if len(fractions) != 1 or fractions[0] is None:
        return None
    if variant.sweep:
        del settings["optimization.learning_rate"]
    return fractions[0], json.dumps(settings | {"model.encoding": parts}, sort_keys=True)


def _contexts(series: list[PlotSeries], summary: StudySummary) -> Figure | None:
    swept = [each for each in series if each.variant.contexts]
    if not swept:
        return None
    metric = summary.probe_metric
    shown = _best(swept, summary.metric)
    figure, (by_length, by_position) = _figure(f"Test {metric.title} against context", 2, len(shown), len(swept))
    trained = shown[0].variant.pooled.plan["dataset"]["input_shape"][0]
    for each in shown:
        for scaling in dict.fromkeys(score.scaling for score in each.variant.contexts):
            scores = [score for score in each.variant.contexts if score.scaling == scaling or score.context == trained]
            contexts = [score.context for score in scores]
            means = [metric.scale * score.mean for score in scores]
            errors = [_error_bar(score.interval, metric) or 0 for score in scores]
            label = each.name
            dashes = each.dashes
            if scaling is not None:
                label += f", {plot_text(str(scaling))} scaling"
                dashes = "-."
            by_length.plot(contexts, means, dashes, color=each.colour, marker=each.marker, ms=4, label=label)
            if any(errors):
                by_length.errorbar(contexts, means, errors, fmt="none", color=each.colour, capsize=3, alpha=0.6)
            by_position.plot(*np.transpose(scores[-1].loss_by_position), dashes, color=each.colour, lw=1.3)
    contexts = [score.context for each in shown for score in each.variant.contexts]
    label_contexts(by_length, by_position, contexts, trained)
    repeated = any(len(each.variant.pooled.runs) > 1 for each in shown)
    by_length.set(ylabel=metric.heading, title="Mean over seeds, with 95% interval" if repeated else "One seed")
    _legend(figure, by_length)
    return figure
