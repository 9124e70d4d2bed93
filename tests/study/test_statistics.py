import numpy as np
import pytest
from scipy import stats

from rpe_jax.study.reporting.statistics import compare_scores, detectable_effect, holm


def by_seed(rows):
    return [dict(enumerate(row)) for row in np.asarray(rows).tolist()]


def test_the_statistics_are_scipys():
    scores = 0.9 + np.random.default_rng(0).normal(0, 0.01, (3, 6)) + [[0], [0.05], [-0.04]]
    baseline, *others = compare_scores(by_seed(scores))
    assert baseline.interval == pytest.approx(stats.ttest_1samp(scores[0], 0).confidence_interval())
    tests = [stats.ttest_rel(own, scores[0]) for own in scores[1:]]
    for row, own, test in zip(others, scores[1:], tests, strict=True):
        assert (row.mean, row.difference) == pytest.approx((own.mean(), own.mean() - scores[0].mean()))
        assert row.difference_interval == pytest.approx(test.confidence_interval())
        assert row.p_value == pytest.approx(test.pvalue)
    assert min(row.holm_p_value for row in others) == pytest.approx(2 * min(test.pvalue for test in tests))
    assert [row.verdict for row in (baseline, *others)] == ["baseline", "better", "worse"]


def test_holm_never_reorders_and_stops_at_one():
    assert holm([0.011, 0.01, 0.7, 0.6]) == pytest.approx([0.04, 0.04, 1, 1])


@pytest.mark.parametrize("seeds", [2, 5])
def test_in_simulation_intervals_cover_and_equal_variants_are_rarely_called_different(seeds):
    rng, count = np.random.default_rng(seeds), 2000
    scores = 0.9 + rng.normal(0, 0.01, (count, 1, seeds)) + rng.normal(0, 0.004, (count, 4, seeds))
    studies = [compare_scores(by_seed(study.round(4)), resolution=1e-4) for study in scores]
    margin = 3 * np.sqrt(0.05 * 0.95 / count)
    for truth, intervals in ((0.9, [s[1].interval for s in studies]), (0, [s[1].difference_interval for s in studies])):
        assert np.mean([low <= truth <= high for low, high in intervals]) == pytest.approx(0.95, abs=margin)
    alarms = np.mean([any(row.verdict in ("better", "worse") for row in study) for study in studies])
    assert 0.02 < alarms < 0.05 + margin


@pytest.mark.parametrize(("seeds", "alpha"), [(2, 0.05), (2, 0.001), (3, 0.05 / 7), (5, 0.05), (40, 0.01)])
def test_the_detectable_difference_is_found_four_times_in_five(seeds, alpha):
    gaps = np.random.default_rng(1).normal(detectable_effect(seeds, alpha), 1, (20_000, seeds))
    assert (stats.ttest_1samp(gaps, 0, axis=1).pvalue < alpha).mean() == pytest.approx(0.8, abs=0.01)


def test_the_detectable_difference_uses_the_pairs_spread_and_holms_level():
    rows = compare_scores(by_seed([[0.1, 0.5, 0.9], [0.11, 0.52, 0.93], [0.1, 0.6, 0.7]]))
    assert rows[1].detectable_difference == pytest.approx(0.01 * detectable_effect(3, 0.025))


def test_only_common_seeds_are_paired():
    _, row = compare_scores([{0: 0.5, 1: 0.6, 2: 0.9}, {3: 0.1, 1: 0.63, 0: 0.51}])
    assert (row.seeds, row.pairs, row.mean, row.difference) == pytest.approx((3, 2, 1.24 / 3, 0.02))


@pytest.mark.parametrize(
    ("baseline", "own", "verdict"),
    [
        ({0: 0.5}, {0: 0.6}, "one seed cannot tell"),
        ({}, {0: 0.6, 1: 0.7}, "no baseline to compare with"),
        ({0: 0.5}, {1: 0.6}, "no seed in common with the baseline"),
        ({0: 0.5}, {}, "no result"),
    ],
)
def test_what_cannot_be_tested_says_so(baseline, own, verdict):
    _, row = compare_scores([baseline, own])
    assert (row.verdict, row.difference_interval, row.holm_p_value) == (verdict, None, None)
    assert (row.interval is None) == (len(own) < 2)


def test_differences_without_spread():
    base = np.array([0.1, 0.23, 0.37])
    _, same, slight, large = compare_scores(by_seed([base, base, base + 0.01, base + 0.5]), resolution=0.01)
    assert (same.p_value, same.difference_interval, same.verdict) == (1, (0, 0), "no detectable difference")
    assert slight.constant and slight.verdict == "no detectable difference"  # one example each is no evidence
    assert large.verdict == "better" and large.difference_interval == pytest.approx((0.5, 0.5))
    assert [row.p_value for row in compare_scores(by_seed([base, base, base + 1]))] == [None, 1, 0]
