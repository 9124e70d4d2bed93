"""A report's tables as plain text, which each format then escapes in its own way."""

import math
from typing import Any, Literal, NamedTuple

from rpe_jax._text import format_list
from rpe_jax.study.reporting.pooling import UNDEFINED
from rpe_jax.study.reporting.statistics import TOO_FEW_EXAMPLES, Comparison, half_width
from rpe_jax.study.reporting.summary import RUNS_FAILED, StudySummary, VariantSummary
from rpe_jax.tasks import Metric, task_class

_MOST_LISTED = 8
_OPENINGS = {
    "better": "Better than",
    "worse": "Worse than",
    "no detectable difference": "No detectable difference from",
    RUNS_FAILED: "No verdict, since failed runs flatter the mean, against",
    TOO_FEW_EXAMPLES: "Too few test examples for a comparison with",
}


class ReportTable(NamedTuple):
    """`align` has an l or an r for each column."""

    title: str
    headers: tuple[str, ...]
    align: str
    rows: list[tuple[str, ...]]
    note: str = ""

    def split_to_fit(self, width: int) -> "list[ReportTable]":
        """Return parts of a table of numbers that fit a terminal without wrapping, each with the first column."""
        if "r" not in self.align:
            return [self]
        widths = [3 + max(map(len, column)) for column in zip(self.headers, *self.rows, strict=True)]
        widths[0] = min(widths[0], width // 2)
        parts = [[0, 1]]
        for index in range(2, len(widths)):
            if sum(widths[each] for each in parts[-1]) + widths[index] > width:
                parts.append([0])
            parts[-1].append(index)
        tables = []
        for part in parts:
            headers, *rows = (tuple(row[index] for index in part) for row in [self.headers, *self.rows])
            title = f"{self.title}, continued" if tables else self.title
            tables.append(ReportTable(title, headers, "".join(self.align[index] for index in part), rows))
        return tables


def headline(summary: StudySummary) -> str:
    """Return the answer, in a sentence or two."""
    baseline, *others = summary.variants
    name = _names([baseline])
    if baseline.test.mean is None:
        if any(variant.test.mean is not None for variant in others) or not _undefined(summary):
            return f"The baseline, {name}, has no finished run. Choose another with report --baseline."
        return f"The {summary.metric.title} is undefined on these test examples. Choose another with report --metric."
    sentences = []
    if not others:
        sentences.append(f"{name} is the only variant, so there is nothing to compare.")
    for verdict, opening in _OPENINGS.items():
        if found := [variant for variant in others if variant.test.verdict == verdict]:
            sentences.append(f"{opening} {name}: {_names(found)}.")
    untested = [variant for variant in others if variant.test.verdict not in _OPENINGS]
    if found := [variant for variant in untested if variant.test.pairs]:
        advice = "Finish the other folds." if summary.study.folds else "Train more seeds, as with compare --seeds 5."
        sentences.append(f"One {summary.unit} is not enough to compare {_names(found)} with {name}. {advice}")
    if found := [variant for variant in untested if variant.test.seeds and not variant.test.pairs]:
        sentences.append(f"No {summary.unit} has finished for both {name} and: {_names(found)}.")
    if found := [variant for variant in untested if variant.test.mean is None]:
        sentences.append(f"No run has a result, so nothing can be told of: {_names(found)}.")
    if found := [variant for variant in others if variant.confounds and variant.test.verdict in ("better", "worse")]:
        sentences.append(f"More than one thing differs from {name} in: {_names(found)}.")
    if _undefined(summary):
        sentences.append(f"Folds in which the {summary.metric.title} is undefined are left out.")
    if baseline.test.interval is not None or baseline.test.seed_interval is None:  # or there are too few examples
        sentences += _against_baselines(summary)
    return " ".join(sentences)


def _against_baselines(summary: StudySummary) -> list[str]:
    """Name the variants that do not beat the constant or the linear model, or whose interval holds its score."""
    metric = summary.metric
    scored = [variant for variant in summary.variants if variant.test.mean is not None]
    sentences = []
    if summary.constant_score is not None:
        constant = f"a constant prediction, whose {metric.title} is {metric.format(summary.constant_score)}"
        leads = [_lead(variant, summary.constant_score, metric) for variant in scored]
        for lead, opening in ("none", "No better than"), ("unclear", "Not clearly better than"):
            if found := [variant for variant, own in zip(scored, leads, strict=True) if own == lead]:
                sentences.append(f"{opening} {constant}: {_names(found)}.")
    if summary.linear_score is not None:
        leads = [_lead(variant, summary.linear_score, metric) for variant in scored]
        beats = "clearly beats" if "unclear" in leads else "beats"
        if "clear" not in leads:
            score = metric.format(summary.linear_score)
            sentences.append(f"No variant {beats} the linear baseline, whose {metric.title} is {score}.")
    return sentences


def _lead(variant: VariantSummary, score: float, metric: Metric) -> Literal["none", "unclear", "clear"]:
    test = variant.test
    assert test.mean is not None
    lead = metric.merit(test.mean) - metric.merit(score)
    if lead <= 0:
        return "none"
    return "unclear" if test.interval and lead <= half_width(test.interval) else "clear"


def _undefined(summary: StudySummary) -> bool:
    return any(problem.detail.endswith(UNDEFINED) for problem in summary.study.problems)


def _names(variants: list[VariantSummary]) -> str:
    """List labels. The encoding none is quoted, or "Worse than rope: none." would say that no variant is."""
    return format_list(["'none'" if each.label == "none" else each.label for each in variants], _MOST_LISTED)


def main_tables(summary: StudySummary) -> list[ReportTable]:
    """Return the scores, then whichever of confounds, problems, cost and sweep have rows."""
    tables = [_scores(summary), _confounds(summary), _problems(summary), _cost(summary), _sweep(summary)]
    return [table for table in tables if table.rows]


def probe_tables(summary: StudySummary) -> list[ReportTable]:
    """Return a table for each probe, and one of those that were skipped."""
    tables = []
    for name, metric in summary.probes.items():
        comparisons = [variant.probes[name] for variant in summary.variants]
        tables.append(_comparison_table(f"Probe: {name}", summary, comparisons, metric))
    if tables:
        note = f"The probes' intervals are over {summary.unit}s alone. "
        tables[-1] = tables[-1]._replace(note=f"{note}Holm's correction is over the variants of each, not over probes.")
    skipped = [(each.label, *item) for each in summary.variants for item in each.pooled.skipped_probes().items()]
    if skipped:
        tables.append(ReportTable("Skipped probes", ("Variant", "Probe", "Reason"), "lll", skipped))
    return tables


def _scores(summary: StudySummary) -> ReportTable:
    metric = summary.metric
    study = summary.study
    unit = summary.unit
    comparisons = [variant.test for variant in summary.variants]
    title = f"Test {metric.title} on {study.data.name}"
    sentences = []
    if summary.constant_score is not None:
        sentences.append(f"A constant prediction scores {metric.format(summary.constant_score)}.")
    if summary.linear_score is not None:
        sentences.append(
            f"The linear baseline, on summaries of each example, scores {metric.format(summary.linear_score)}."
        )
    if not metric.higher_is_better:
        sentences.append("Lower is better.")
    sentences.append(
        f"Differences are {'in points, ' if metric.is_share else ''}variant minus baseline, paired by {unit}."
    )
    if summary.covers_examples:
        examples = "groups" if summary.is_grouped else "examples"
        sentences.append(f"The 95% intervals cover both the {unit}s and the choice of test {examples}.")
    else:
        sentences.append(
            f"The 95% intervals are over {unit}s alone, since some runs have no stored predictions. They leave out the "
            "choice of test examples, and may be far too narrow."
        )
    sentences.append(
        f"After ± stands half of such an interval. Intervals need two {unit}s or more, and are not corrected for the "
        "number of variants. The verdict follows Holm's corrected p at 0.05. Detectable is the true difference that "
        "such a study would find 80% of the time."
    )
    if study.folds:
        title += f", in {study.folds} folds"
        sentences.append(
            "A fold's score is the mean over its seeds. Folds share their training data, so their spread counts with "
            "Nadeau and Bengio's larger variance."
        )
    if metric.is_share and not summary.covers_examples and any(comparison.constant for comparison in comparisons):
        sentences.append(
            f"Where all {unit}s gave one difference, p is taken as if one {unit} had differed by one test example."
        )
    if summary.test_examples:
        title += f" ({summary.test_examples:,} {task_class(study.task).examples_name})"
    return _comparison_table(title, summary, comparisons, metric)._replace(note=" ".join(sentences))


def _confounds(summary: StudySummary) -> ReportTable:
    rows = [(variant.label, "; ".join(variant.confounds)) for variant in summary.variants if variant.confounds]
    headers = ("Variant", f"Also differs from {summary.variants[0].label} in")
    note = "Any of these could explain a difference. To see what STRING's basis adds, compare it with rope-mixed."
    if not any("frequencies" in text for _, text in rows):
        note = "Any of these could explain a difference."
    return ReportTable("Confounds", headers, "ll", rows, note)


def _decimals(metric: Metric | None, values: list[float | None]) -> int:
    """Return the decimals for a column: two for percentages, and else enough for four digits of the smallest value."""
    if metric is None:
        return 3
    if metric.is_share:
        return 2
    least = min((abs(value) for value in values if value), default=1)
    return min(max(3 - math.floor(math.log10(least)), 0), 12)


def _comparison_table(
    title: str, summary: StudySummary, scores: list[Comparison], metric: Metric | None
) -> ReportTable:
    scale = 1 if metric is None else metric.scale
    digits = _decimals(metric, [score.mean for score in scores])

    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value * scale:{sign}z.{digits}f}"

    rows = []
    for variant, score in zip(summary.variants, scores, strict=True):
        count = str(score.seeds)
        if score.pairs != score.seeds:
            count += f" ({score.pairs} paired)"
        mean = number(score.mean)
        if score.interval:
            mean += f" ± {number(half_width(score.interval))}"
        difference = number(score.difference, "+") if rows else ""
        interval = ""
        if score.difference_interval:
            interval = f"[{', '.join(number(bound, '+') for bound in score.difference_interval)}]"
        p_value = _format_p(score.holm_p_value)
        detectable = number(score.detectable_difference)
        rows.append((variant.label, count, mean, difference, interval, p_value, detectable, score.verdict))
    name = "Mean" if metric is None else metric.heading[0].upper() + metric.heading[1:]
    headers = ("Variant", f"{summary.unit.title()}s", name, "Difference", "95% interval", "Holm p", "Detectable")
    return ReportTable(title, (*headers, "Verdict"), "lrrrrrrl", rows)


def _format_p(value: float | None) -> str:
    if value is None:
        return ""
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _cost(summary: StudySummary) -> ReportTable:
    rows = []
    for variant in summary.variants:
        if cost := variant.cost:
            times = map(_three_digits, (cost.train_seconds, cost.train_step_ms, cost.inference_ms_per_batch))
            sizes = (f"{cost.parameters:,}", f"{cost.steps:,}", str(cost.batch_size))
            rows.append((variant.label, *sizes, *times, f"{cost.compile_seconds:,.1f}"))
    where = " and ".join(summary.timed_on)
    if summary.interleaved:
        note = f"Interleaved times, on {where}: the variants took turns in one process while no run was training. "
        note += "Training time is the median step times the steps."
    else:
        note = f"Each run's own times, on {where}, as medians over a variant's runs. "
        note += "They are not interleaved, so a busy or drifting machine may favour some variants."
    note += (
        " Compiling is the sum over a variant's runs. A program that variants share counts for the first to need it."
    )
    headers = ("Variant", "Parameters", "Steps", "Batch", "Training, s", "Step, ms", "Inference, ms a batch")
    return ReportTable("Cost", (*headers, "Compiling, s"), "lrrrrrrr", rows, note)


def _three_digits(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def _sweep(summary: StudySummary) -> ReportTable:
    swept = [variant for variant in summary.variants if variant.sweep]
    rates = list(swept[0].sweep) if swept else []
    metric = summary.study.sweep_metric
    digits = _decimals(metric, [score for variant in swept for score in variant.sweep.values()])
    rows = []
    for variant in swept:
        scores = variant.sweep.values()
        cells = ["no result" if score is None else f"{metric.scale * score:.{digits}f}" for score in scores]
        chosen = sorted({sweep.chosen for sweep in variant.pooled.sweeps.values() if sweep.chosen is not None})
        shown = [f"{rate:g} (edge)" if rate in (rates[0], rates[-1]) else f"{rate:g}" for rate in chosen]
        rows.append((variant.label, *cells, ", ".join(shown)))
    note = "One run for each rate, with a seed of its own. Beyond an edge of the range there may be a better rate."
    if summary.study.folds:
        note += " Each fold chooses on its own validation split, and these are the means over folds."
    headers = ("Variant", *(f"{rate:g}" for rate in rates), "Chosen")
    return ReportTable(f"Validation {metric.heading}, by learning rate", headers, f"l{'r' * len(rates)}l", rows, note)


def _problems(summary: StudySummary) -> ReportTable:
    """Runs with the same problem share a row. Their paths leave out what the variant's label says."""
    merged: dict[tuple[str, str, str], list[str]] = {}
    for problem in summary.study.problems:
        name = problem.run
        if problem.variant:
            folders = name.split("/")
            name = f"{folders[0]} {folders[-1]}" if summary.study.folds else folders[-1]
        merged.setdefault((problem.variant or "", problem.status, problem.detail), []).append(name)
    rows = [(label, format_list(runs, _MOST_LISTED), *reason) for (label, *reason), runs in merged.items()]
    note = ""
    if any(problem.status != "left out" for problem in summary.study.problems):
        note = "The same compare command tries failed and unfinished runs again."
    return ReportTable("Failed, unfinished or left out", ("Variant", "Runs", "Status", "Reason"), "llll", rows, note)


def flat_rows(summary: StudySummary) -> list[dict[str, Any]]:
    """Return each variant's JSON as a row of plain values. A probe's columns are named `PROBE: STATISTIC`."""
    record = summary.to_json()
    shared = {name: record[name] for name in ("dataset", "timing", "metric")}
    rows = []
    for variant in record["variants"]:
        row = _flatten(variant) | shared | {"constant_prediction": summary.constant_score}
        row["linear_baseline"] = summary.linear_score
        for probe, values in variant["probes"].items():
            row |= {f"{probe}: {name}": value for name, value in _flatten(values).items()}
        rows.append(row)
    return rows


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        if name.endswith("interval"):
            stem = name.removesuffix("interval")
            flat[f"{stem}low"], flat[f"{stem}high"] = value or (None, None)
        elif not isinstance(value, list | dict) and name != "constant":
            flat[name] = value
    return flat
