"""Paired comparisons of variants, and their verdicts. What cannot be computed is None, never NaN.

Seeds and examples are crossed, as readers and cases are in the model of Obuchowski and Rockette (1995), whose
covariances come from the jackknife. Satterthwaite's degrees of freedom fail when a few seeds happen to agree, so each
source keeps its own t quantile, as in Banerjee (1961). docs/studies.md has the formulas.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rpe_jax.tasks import Jackknife

ALPHA = 0.05
POWER = 0.8
TOO_FEW_EXAMPLES = "too few test examples to tell"
_ROUNDING = 1e-12
_LEAST_P = 1e-100

Interval = tuple[float, float]
Jackknives = Mapping[Any, Jackknife]


@dataclasses.dataclass(kw_only=True)
class Comparison:
    """One variant's score, and its difference from the baseline's on the seeds that both have.

    Attributes:
        seeds: how many have a score. In a cross-validation this counts folds, and so does `pairs`.
        interval: the 95% interval of the mean. It covers the test examples too, if there are jackknives.
        seed_interval: the 95% t interval over seeds, or folds, alone.
        difference: variant minus baseline. Its two intervals are likewise, and uncorrected.
        holm_p_value: the two-sided p of `difference_interval`, corrected for all variants that have one.
        detectable_difference: the true difference that these pairs, at their observed spread, would show with 80%
            probability at the strictest of Holm's levels.
        constant: every seed gave the same difference.
    """

    seeds: int
    mean: float | None = None
    interval: Interval | None = None
    seed_interval: Interval | None = None
    pairs: int = 0
    difference: float | None = None
    difference_interval: Interval | None = None
    seed_difference_interval: Interval | None = None
    p_value: float | None = None
    holm_p_value: float | None = None
    detectable_difference: float | None = None
    constant: bool = False
    verdict: str


def compare_scores(
    scores: Sequence[Mapping[Any, float]],
    *,
    jackknives: Sequence[Jackknives] | None = None,
    folds: int | None = None,
    resolution: float = 0.0,
    words: tuple[str, str] = ("worse", "better"),
) -> list[Comparison]:
    """Compare each variant with the first.

    Args:
        scores: for each variant, its score by seed or, in a cross-validation, by (fold, seed).
        jackknives: of the same runs. Without them, the statistics are over seeds or folds alone.
        folds: of a cross-validation. A fold's seeds are averaged.
        resolution: without jackknives, the least by which two scores can differ: one test example, for an accuracy.
            Differences with no spread are tested as if one seed had differed by this much.
        words: the verdicts for a lower and for a higher score.

    Example:
        >>> baseline, variant = {0: 0.90, 1: 0.92, 2: 0.91}, {0: 0.93, 1: 0.96, 2: 0.94}
        >>> compare_scores([baseline, variant])[1].verdict
        'better'
    """
    baseline = scores[0]
    rows = []
    tests: dict[int, Estimate] = {}
    for index, own in enumerate(scores):
        gaps = {key: own[key] - baseline[key] for key in own if key in baseline}
        pairs = len(grouped(gaps, folds))
        verdict = _untested_verdict(index, own, baseline, pairs, "seed" if folds is None else "fold")
        row = Comparison(seeds=len(grouped(own, folds)), pairs=pairs, difference=0.0 if gaps else None, verdict=verdict)
        rows.append(row)
        if own:
            runs = over_runs(own, folds)
            row.mean = runs.mean
            row.interval = row.seed_interval = runs.interval()
            if jackknives is not None:
                row.interval = with_examples(runs, jackknives[index], folds).interval()
        if index and gaps:
            runs = over_runs(gaps, folds)
            row.difference = runs.mean
            row.difference_interval = row.seed_difference_interval = runs.interval()
            row.constant = bool(runs.sources) and not runs.half_width()
            if jackknives is None:
                tests[index] = over_runs(gaps, folds, resolution)
            else:
                tests[index] = with_examples(runs, _paired(jackknives[index], jackknives[0]), folds)
                row.difference_interval = tests[index].interval()

    p_values = {index: test.p_value() for index, test in tests.items() if test.sources}
    for index, corrected in zip(p_values, holm(list(p_values.values())), strict=True):
        row = rows[index]
        row.p_value = p_values[index]
        row.holm_p_value = corrected
        row.detectable_difference = tests[index].detectable(ALPHA / len(p_values)) or None
        row.verdict = words[tests[index].mean > 0] if corrected < ALPHA else "no detectable difference"
    return rows


def _paired(own: Jackknives, baseline: Jackknives) -> Jackknives:
    paired = {}
    for key in (key for key in own if key in baseline):
        differences = np.subtract(own[key].scores, baseline[key].scores).tolist()
        paired[key] = Jackknife(differences, (own[key].resolution + baseline[key].resolution) / 2)
    return paired


def half_width(interval: Interval) -> float:
    return (interval[1] - interval[0]) / 2


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down correction.

    Example:
        >>> holm([0.04, 0.01, 0.25])
        [0.08, 0.03, 0.25]
    """
    corrected, highest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return corrected


def _untested_verdict(
    index: int, own: Mapping[Any, float], baseline: Mapping[Any, float], pairs: int, unit: str
) -> str:
    if not own:
        return "no result" if index else "baseline, no result"
    if not index:
        return "baseline"
    if not baseline:
        return "no baseline to compare with"
    if pairs > 1:
        return TOO_FEW_EXAMPLES
    return f"one {unit} cannot tell" if pairs else f"no {unit} in common with the baseline"


class Source(NamedTuple):
    """A part of the standard error, and the number of independent values that it was estimated from."""

    standard_error: float
    sample_size: int


class Estimate(NamedTuple):
    """A mean. Without `sources`, its uncertainty cannot be told."""

    mean: float
    sources: tuple[Source, ...] = ()

    def half_width(self, alpha: float = ALPHA) -> float:
        return math.hypot(*(_critical_t(count, alpha) * error for error, count in self.sources))

    def interval(self) -> Interval | None:
        return (self.mean - self.half_width(), self.mean + self.half_width()) if self.sources else None

    def p_value(self) -> float:
        """The level at which the interval just reaches zero. With one source, this is the t test's."""
        from scipy import optimize

        def excess(log_alpha: float) -> float:
            return self.half_width(math.exp(log_alpha)) - abs(self.mean)

        if abs(self.mean) < _ROUNDING:
            return 1.0
        if excess(math.log(_LEAST_P)) < 0:
            return 0.0
        return math.exp(optimize.brentq(excess, math.log(_LEAST_P), 0))  # pyright: ignore[reportArgumentType]

    def detectable(self, alpha: float) -> float:
        """The true mean that the test would tell from zero with 80% probability."""
        return math.hypot(
            *(error * math.sqrt(count) * detectable_effect(count, alpha) for error, count in self.sources)
        )


def grouped(values: Mapping[Any, Any], folds: int | None) -> list[list[Any]]:
    """Return the values of each unit that is tested: each seed's one, or those of each fold's seeds."""
    units: dict[Any, list[Any]] = {}
    for key, value in values.items():
        units.setdefault(key if folds is None else key[0], []).append(value)
    return list(units.values())


def over_runs(scores: Mapping[Any, float], folds: int | None, resolution: float = 0.0) -> Estimate:
    """Return the mean over seeds or folds. Scores with no spread count as if one had differed by `resolution`.

    Folds share their training data, so their mean has the variance s² (1 / count + 1 / (folds - 1)): Nadeau and Bengio,
    Inference for the Generalization Error, Machine Learning 52, 2003.
    """
    values = [math.fsum(own) / len(own) for own in grouped(scores, folds)]
    count = len(values)
    mean = math.fsum(values) / count
    if count < 2:
        return Estimate(mean)
    deviation = float(np.std(values, ddof=1))
    if deviation < _ROUNDING:
        deviation = resolution / math.sqrt(count)
    shared = 0 if folds is None else 1 / (folds - 1)
    return Estimate(mean, (Source(deviation * math.sqrt(1 / count + shared), count),))


def with_examples(runs: Estimate, jackknives: Jackknives, folds: int | None) -> Estimate:
    """Return the same mean, whose uncertainty also covers the choice of test examples."""
    if not runs.sources:
        return runs
    if folds is None:
        return _with_shared_examples(runs, list(jackknives.values()))
    return _with_own_examples(runs, grouped(jackknives, folds))


def _with_shared_examples(runs: Estimate, jackknives: list[Jackknife]) -> Estimate:
    """All seeds meet the same examples, so their spread lacks the part of the examples' error that they share."""
    covariance, blocks = _covariance(jackknives)
    if blocks < 2:
        return Estimate(runs.mean)
    seeds = len(jackknives)
    shared = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
    unshared = max(covariance.trace() / seeds - shared, 0)
    # Seeds that disagree on single examples vary by at least that much, even if their totals happen to agree.
    seed_error = max(runs.sources[0].standard_error, math.sqrt(unshared / seeds))
    example_error = math.sqrt(max(shared, 0) + _unseen_variance(_mean_resolution(jackknives)))
    return Estimate(runs.mean, (Source(seed_error, seeds), Source(example_error, blocks)))


def _with_own_examples(runs: Estimate, by_fold: list[list[Jackknife]]) -> Estimate:
    """The spread of folds includes the examples' error, unless the folds happen to agree. So take the wider of both."""
    covariances, blocks = zip(*map(_covariance, by_fold), strict=True)
    count = len(by_fold)
    freedom = sum(max(own - 1, 0) for own in blocks)
    if not freedom:
        return Estimate(runs.mean)
    resolution = sum(map(_mean_resolution, by_fold)) / count**2
    variance = sum(covariance.mean() for covariance in covariances) / count**2 + _unseen_variance(resolution)
    examples = Estimate(runs.mean, (Source(math.sqrt(variance), freedom + 1),))
    return max(runs, examples, key=Estimate.half_width)


def _covariance(jackknives: list[Jackknife]) -> tuple[np.ndarray, int]:
    """Return the covariance of the runs' scores over draws of the test split, and the blocks that show it."""
    scores = np.array([own.scores for own in jackknives], float)
    scores = scores[:, np.isfinite(scores).all(axis=0)]
    blocks = scores.shape[1]
    if blocks < 2:
        return np.zeros((len(scores), len(scores))), blocks
    deviations = scores - scores.mean(axis=1, keepdims=True)
    return deviations @ deviations.T * (blocks - 1) / blocks, blocks


def _mean_resolution(jackknives: list[Jackknife]) -> float:
    return sum(own.resolution for own in jackknives) / len(jackknives)


def _unseen_variance(resolution: float) -> float:
    """A share gets one more example on each side, as in Agresti and Caffo (2000), or 100% would seem certain."""
    return 2 * resolution**2


@functools.cache
def detectable_effect(pairs: int, alpha: float) -> float:
    """The mean difference, in its standard deviations, that the two-sided paired t test finds with 80% probability."""
    from scipy import optimize, stats

    critical = _critical_t(pairs, alpha)

    def excess(shift: float) -> float:
        tails = stats.nct.sf(critical, pairs - 1, [shift, -shift])
        return float(np.nansum(tails)) - POWER  # SciPy gives NaN for a far tail that underflows

    return float(optimize.brentq(excess, 0, 2 * critical + 2)) / math.sqrt(pairs)  # pyright: ignore[reportArgumentType]


def _critical_t(count: int, alpha: float) -> float:
    from scipy import special

    return abs(float(special.stdtrit(count - 1, alpha / 2)))
