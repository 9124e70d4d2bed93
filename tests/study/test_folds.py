"""Cross-validation: its statistics, its folders and its report."""

import json
import logging
import shutil

import numpy as np
import pytest
from scipy import stats

from rpe_jax._errors import UsageError
from rpe_jax.cli import main
from rpe_jax.data import load_dataset
from rpe_jax.study import Report, StudyConfig, compare, dry_run
from rpe_jax.study.plan import plan_study
from rpe_jax.study.reporting.statistics import compare_scores
from rpe_jax.study.runner import _claimed
from rpe_jax.training.options.resolution import make_plan
from tests.data.files import write_mnist
from tests.data.samples import as_csv, events
from tests.study.made_up import DATASET, write_run

TINY = {"depth": 1, "embed_dim": 8, "num_heads": 2, "batch_size": 8, "optimizer": "adamw", "epochs": 1}


def by_fold(scores):
    """From an array of variants x folds x seeds."""
    return [dict(np.ndenumerate(own)) for own in np.asarray(scores)]


def corrected(values, test_examples, other_examples):
    """Nadeau and Bengio's corrected resampled t, as the distribution of the true mean."""
    variance = (1 / len(values) + test_examples / other_examples) * np.var(values, ddof=1)
    return stats.t(len(values) - 1, np.mean(values), np.sqrt(variance))


def test_the_statistics_are_nadeau_and_bengios():
    scores = 0.8 + np.random.default_rng(0).normal(0, 0.02, (3, 5, 2)) + np.array([0, 0.1, -0.01])[:, None, None]
    rows = compare_scores(by_fold(scores), folds=5)
    means = scores.mean(axis=2)
    for row, own in zip(rows, means, strict=True):
        assert row.interval == pytest.approx(corrected(own, 20, 80).interval(0.95))
    for row, own in zip(rows[1:], means[1:], strict=True):
        difference = corrected(own - means[0], 20, 80)
        assert row.difference_interval == pytest.approx(difference.interval(0.95))
        assert row.p_value == pytest.approx(2 * min(difference.cdf(0), difference.sf(0)))
        shift = row.detectable_difference / difference.args[2]
        assert stats.nct.sf(stats.t.isf(0.05 / 4, 4), 4, shift) == pytest.approx(0.8, abs=1e-3)
    assert [row.verdict for row in rows] == ["baseline", "better", "no detectable difference"]


def test_only_runs_that_both_variants_have_are_paired():
    baseline = {(0, 0): 0.5, (0, 1): 0.9, (1, 0): 0.6, (2, 0): 0.7}
    _, row, single = compare_scores(
        [baseline, {(0, 0): 0.6, (1, 0): 0.8, (3, 0): 0.0}, {(0, 0): 1, (0, 1): 1}], folds=4
    )
    assert row.pairs == 2
    assert row.difference_interval == pytest.approx(corrected([0.1, 0.2], 1, 3).interval(0.95))
    assert single.verdict == "one fold cannot tell"


@pytest.mark.slow
def test_equal_learners_are_rarely_called_different_where_the_plain_test_often_does():
    """Each learner labels by its nearest training example along a feature of its own. Both are equally telling."""
    rng = np.random.default_rng(0)
    count, folds = 1500, 10
    fold_of = np.arange(60) % folds
    labels = np.arange(60) // 30
    ours = []
    plain = []
    for _ in range(count):
        features = rng.normal(size=(2, 60)) + labels
        distances = np.abs(features[:, :, None] - features[:, None, :])
        distances[:, fold_of[:, None] == fold_of] = np.inf
        right = labels[distances.argmin(axis=2)] == labels
        scores = right.reshape(2, -1, folds).mean(axis=1)
        ours.append(compare_scores(by_fold(scores[..., None]), folds=folds, resolution=1 / 6)[1].p_value)
        plain.append(compare_scores([dict(enumerate(own)) for own in scores], resolution=1 / 6)[1].p_value)
    assert 0.005 < np.mean(np.array(ours) < 0.05) < 0.05
    assert np.mean(np.array(plain) < 0.05) > 0.075


@pytest.fixture
def table(tmp_path):
    """Each of 20 patients has two examples."""
    rows = [(*row, f"p{int(row[0][1:]) // 2}") for row in events(40)]
    path = tmp_path / "events.csv"
    path.write_text(as_csv(rows, ("id", "time", "kind", "value", "label", "patient")), "utf-8")
    return path


def config_for(table, **options):
    usual = {"data": str(table), "group_column": "patient", "encodings": ["none", "rope"], "folds": 3, "seeds": 2}
    return StudyConfig(**TINY | usual | {"out": table.parent / "study"} | options)


def made_up(config, accuracies):
    """`accuracies` is folds x variants x seeds."""
    study = plan_study(config, None)
    with _claimed(study, config.folds):
        for plan, own in zip(study.folds, accuracies, strict=True):
            for job, accuracy in zip(plan.pending(), np.ravel(own), strict=True):
                write_run(job.config, accuracy, plan.dataset, test_examples=len(plan.dataset.test))
    return study


def test_every_example_is_tested_once_and_variants_are_paired(table, caplog):
    with caplog.at_level(logging.INFO, "rpe_jax"):
        study = plan_study(config_for(table), None)
    assert caplog.text.count("to test on") == 1
    assert sum(len(plan.dataset.test) for plan in study.folds) == 40
    assert len({plan.dataset.fingerprint for plan in study.folds}) == 3
    streams = [[make_plan(job.config, plan.dataset).stream_seed for job in plan.pending()] for plan in study.folds]
    by_variant = np.reshape(streams, (3, 2, 2)).swapaxes(0, 1).reshape(2, 6).tolist()
    assert by_variant[0] == by_variant[1]
    assert len(set(by_variant[0])) == 6


def test_a_named_data_set_is_dealt_whole(tmp_path):
    write_mnist(tmp_path / "mnist", train=50, test=20, size=(8, 8))
    whole = load_dataset("mnist", data_dir=tmp_path, validation_fraction=0)
    folds = [load_dataset("mnist", data_dir=tmp_path, validation_fraction=0, fold=(index, 3)) for index in range(3)]
    everything = sorted(image.tobytes() for split in (whole.train, whole.test) for image in split.inputs)
    assert sorted(image.tobytes() for fold in folds for image in fold.test.inputs) == everything
    assert sorted(image.tobytes() for split in (folds[1].train, folds[1].test) for image in split.inputs) == everything


def test_the_report_joins_the_folds_and_outlives_a_lost_one(table):
    accuracies = np.random.default_rng(0).uniform(0.6, 0.9, (3, 2, 2))
    folder = made_up(config_for(table), accuracies).folder.path
    report = Report(folder)
    summary = report.to_json()
    gaps = (accuracies[:, 1] - accuracies[:, 0]).mean(axis=1)
    rope = summary["variants"][1]
    assert (summary["folds"], summary["test_examples"], rope["folds"], rope["seeds"]) == (3, 40, 3, 2)
    assert rope["difference_interval"] == pytest.approx(corrected(gaps, 1, 2).interval(0.95))
    assert all((folder / run["run"] / "result.json").exists() for run in rope["runs"])
    assert "Nadeau and Bengio" in report.to_markdown()
    assert Report(folder / "fold1").to_json()["variants"][1]["mean"] == pytest.approx(accuracies[1, 1].mean())

    shutil.rmtree(folder / "fold0")
    shutil.copytree(folder / "fold1", folder / "fold0")
    summary = Report(folder).to_json()
    assert [(problem["run"], problem["status"]) for problem in summary["problems"]] == [("fold0", "unreadable")]
    assert summary["variants"][1]["difference_interval"] == pytest.approx(corrected(gaps[1:], 1, 2).interval(0.95))


def test_a_study_goes_on_only_with_its_own_folds(table):
    made_up(config_for(table), np.full((3, 2, 2), 0.5))
    assert plan_study(config_for(table), None).pending() == []
    assert len(plan_study(config_for(table, seeds=3), None).pending()) == 6
    for folds in (None, 4):
        with pytest.raises(UsageError, match="holds a study with --folds 3"):
            plan_study(config_for(table, folds=folds), None)
    with pytest.raises(UsageError, match="holds a study without --folds"):
        plan_study(config_for(table, out=table.parent / "study/fold0"), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be from 2 to 100"),
        ({"fold": (0, 3)}, "so fold does not apply"),
        ({"test_fraction": 0.3}, "so test_fraction does not apply"),
        ({"folds": 21}, "too few groups in 'patient' to hold any out for each of 21 folds"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(table, options, message):
    with pytest.raises(UsageError, match=message):
        compare(config_for(table, **options))
    assert not (table.parent / "study").exists()


def test_prepared_data_and_a_single_run_cannot_be_cross_validated(tmp_path, capsys):
    with pytest.raises(UsageError, match="a Dataset is split and prepared already"):
        compare(StudyConfig(encodings=["rope"], folds=3, out=tmp_path), dataset=DATASET)
    assert main(["train", "--folds", "5"]) == 2
    assert "rpe-jax compare" in capsys.readouterr().err


@pytest.mark.slow
def test_each_fold_chooses_its_own_rate_and_trains_on_its_own_data(table, monkeypatch):
    monkeypatch.chdir(table.parent)
    config = config_for(table, out=None, encodings=["rope"], folds=2, seeds=1, learning_rates=[1e-3, 1e-2], workers=1)
    report = compare(config, progress=False)
    summary = report.to_json()
    (variant,) = summary["variants"]
    assert summary["problems"] == []
    assert summary["timing"] == "interleaved"
    for run, rate in zip(variant["runs"], variant["learning_rate_by_fold"], strict=True):
        record = json.loads((report.folder / run["run"] / "config.json").read_text())
        dataset = load_dataset(table, group_column="patient", fold=(run["fold"], 2))
        assert record["dataset"]["fingerprint"] == dataset.fingerprint
        assert record["optimization"]["learning_rate"] == rate
    estimate = dry_run(config)
    assert (estimate["study"], len(estimate["runs"]), estimate["runs_to_do"]) == (str(report.folder), 6, 0)
