"""Simulated studies with a known truth: false verdicts, coverage, and the power that keeps wide intervals from passing.

`python -m tests.study.test_simulation` prints the table of docs/studies.md, from many more studies.
"""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from rpe_jax.study.reporting.statistics import compare_scores
from rpe_jax.tasks import METRICS, Jackknife, Outcomes, deal_blocks, leave_blocks_out

# A run is right on an example if a sum of normal effects is positive. These are their standard deviations.
EXAMPLE, EXAMPLE_AND_VARIANT, NOISE = 1.0, 0.4, 0.4
SKILL = 1.2


class Design(NamedTuple):
    """`luck` is the deviation of a run's own skill. Examples of a group share their effects."""

    runs: int
    examples: int
    luck: float = 0.03
    has_folds: bool = False
    group_size: int = 1


class Rates(NamedTuple):
    verdicts: float
    mean_coverage: float
    difference_coverage: float


def true_accuracy(design, skill):
    return stats.norm.cdf(skill / np.sqrt(EXAMPLE**2 + EXAMPLE_AND_VARIANT**2 + NOISE**2 + design.luck**2))


def jackknife_of_mean(right, blocks):
    sums, counts = np.bincount(blocks, right), np.bincount(blocks)
    return Jackknife.of_share(((sums.sum() - sums) / (counts.sum() - counts)).tolist(), 1 / len(right))


def simulate(design, gain, studies, with_jackknife=True):
    """The second variant's skill is `gain` above the first's."""
    rng = np.random.default_rng(0)
    splits = design.runs if design.has_folds else 1
    groups = np.arange(design.examples // splits) // design.group_size
    blocks = deal_blocks(groups)
    keys = [(fold, 0) for fold in range(splits)] if design.has_folds else range(design.runs)
    skills = np.array([SKILL, SKILL + gain])
    first, second = true_accuracy(design, skills)
    found = []
    for _ in range(studies):
        shape = (splits, groups[-1] + 1)
        effects = rng.normal(0, EXAMPLE, shape) + rng.normal(0, EXAMPLE_AND_VARIANT, (2, *shape))
        margins = effects[..., groups] + rng.normal(skills[:, None, None], design.luck, (2, design.runs, 1))
        right = margins + NOISE * rng.standard_normal(margins.shape, np.float32) > 0
        scores = [dict(zip(keys, own.mean(axis=1).tolist(), strict=True)) for own in right]
        jackknives = [
            {key: jackknife_of_mean(run, blocks) for key, run in zip(keys, own, strict=True)} for own in right
        ]
        options = {"folds": splits if design.has_folds else None, "resolution": 1 / len(groups)}
        _, row = compare_scores(scores, jackknives=jackknives if with_jackknife else None, **options)
        (low, high), (least, most) = row.interval, row.difference_interval
        verdicts = ("better",) if gain else ("better", "worse")
        found.append((row.verdict in verdicts, low <= second <= high, least <= second - first <= most))
    return Rates(*np.mean(found, axis=0))


def designs(sizes):
    for runs, examples, has_folds in itertools.product((2, 3, 5), sizes, (False, True)):
        yield Design(runs, examples, has_folds=has_folds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [*designs((50, 10_000)), Design(2, 1000, luck=0.3), Design(5, 1000, luck=0), Design(5, 1000, group_size=20)],
    ids=str,
)
def test_equal_variants_are_rarely_called_different_and_intervals_cover(design):
    rates = simulate(design, gain=0, studies=500)
    assert rates.verdicts <= 0.06
    assert min(rates.mean_coverage, rates.difference_coverage) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "gain"),
    [(Design(5, 50), 1.6), (Design(5, 10_000), 0.1), (Design(3, 1000), 0.4), (Design(5, 1000, has_folds=True), 0.5)],
    ids=str,
)
def test_a_real_difference_is_found(design, gain, record_property):
    rates = simulate(design, gain, studies=300)
    record_property("power", float(rates.verdicts))
    assert rates.verdicts > 0.75
    assert rates.difference_coverage >= 0.92


@pytest.mark.slow
def test_intervals_over_seeds_alone_fail_the_same_simulation():
    rates = simulate(Design(5, 200), gain=0, studies=300, with_jackknife=False)
    assert rates.verdicts > 0.1
    assert rates.mean_coverage < 0.8


def binary_outcomes(labels, logits):
    scores = stats.logistic.cdf(np.stack([-logits, logits], axis=1))
    return Outcomes(labels, (logits > 0).astype(int), -np.log(scores[np.arange(len(labels)), labels]), scores)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auroc", "loss"])
def test_intervals_of_other_metrics_cover_with_rare_positives(name):
    rng = np.random.default_rng(0)
    metric = METRICS[name]

    def runs(count, seeds):
        labels = (np.arange(count) % 6 == 0).astype(int)
        shared = 1.5 * labels - 2 + rng.normal(size=count)
        variants = shared + rng.normal(0, 0.4, (2, 1, count)) + rng.normal(0, 0.4, (2, seeds, count))
        return [[binary_outcomes(labels, logits) for logits in own] for own in variants]

    truth = metric.compute(runs(600_000, 1)[0][0])
    blocks = deal_blocks(np.arange(60))
    found = []
    for _ in range(100):
        variants = runs(60, 3)
        scores = [dict(enumerate(map(metric.compute, own))) for own in variants]
        jackknives = [
            dict(enumerate(leave_blocks_out(run, blocks, (metric,))[name] for run in own)) for own in variants
        ]
        _, row = compare_scores(scores, jackknives=jackknives)
        found.append((row.interval[0] <= truth <= row.interval[1], row.p_value >= 0.05))
    assert np.mean(found, axis=0).min() >= 0.93


def test_the_jackknife_of_a_mean_is_its_standard_error():
    right = np.random.default_rng(0).random(40) < 0.7
    outcomes = Outcomes(np.ones(40, int), right.astype(int), np.zeros(40))
    blocks = deal_blocks(np.arange(40))
    found = leave_blocks_out(outcomes, blocks, (METRICS["accuracy"],))["accuracy"]
    assert 39 * np.var(found.scores) == pytest.approx(stats.sem(right) ** 2)
    assert np.allclose(found.scores, jackknife_of_mean(right, blocks).scores)


def test_two_seeds_that_happen_to_agree_prove_nothing():
    rng = np.random.default_rng(0)
    right = [[rng.permutation(1000) < count for _ in range(2)] for count in (800, 864)]
    blocks = deal_blocks(np.arange(1000))
    scores = [{seed: run.mean() for seed, run in enumerate(own)} for own in right]
    jackknives = [{seed: jackknife_of_mean(run, blocks) for seed, run in enumerate(own)} for own in right]
    _, row = compare_scores(scores, jackknives=jackknives)
    assert row.seed_difference_interval == pytest.approx((0.064, 0.064))
    assert row.difference_interval[0] < 0
    assert row.verdict == "no detectable difference"


def test_folds_that_happen_to_agree_keep_the_error_of_their_examples():
    errors = np.random.default_rng(0).exponential(size=(3, 194))
    errors /= errors.mean(axis=1, keepdims=True)
    blocks = deal_blocks(np.arange(194))
    jackknives = {(fold, 0): jackknife_of_mean(own, blocks)._replace(resolution=0) for fold, own in enumerate(errors)}
    (row,) = compare_scores([dict.fromkeys(jackknives, 1.0)], jackknives=[jackknives], folds=3)
    assert row.interval[1] - 1 == pytest.approx(1.96 * stats.sem(errors.ravel()), rel=0.15)


if __name__ == "__main__":
    print("| Runs | Test examples | False verdicts | Coverage | Found with 3 points | with 10 points |")
    for design in [*designs((50, 1000, 10_000)), Design(5, 1000, group_size=50)]:
        null = simulate(design, 0, 2000)
        powers = [f"{simulate(design, gain, 300).verdicts:.0%}" for gain in (0.165, 0.68)]
        runs = f"{design.runs} {'folds' if design.has_folds else 'seeds'}"
        if design.group_size > 1:
            runs += f", {design.examples // design.group_size} groups"
        print(f"| {runs} | {design.examples:,} | {null.verdicts:.1%} | {min(null[1:]):.1%} | {' | '.join(powers)} |")
