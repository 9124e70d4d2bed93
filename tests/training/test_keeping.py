"""Which weights a run keeps, its calibration, its predictions, and the linear baseline."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import expit, softmax
from sklearn import metrics

from rpe_jax import UsageError
from rpe_jax.data import Dataset, load_dataset
from rpe_jax.tasks import TASKS, LossOptions
from rpe_jax.training import ExperimentConfig, evaluate_run, make_plan, predict, run_experiment, saved_steps
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.linear_baseline import score_linear_baseline
from tests.data.samples import as_csv
from tests.training.runs import outcome, stopping_at

TINY = {"encoding": "rope", "embed_dim": 16, "depth": 1, "num_heads": 2, "optimizer": "adamw", "learning_rate": 0.005}


def write_patients(path, count=120):
    """Each patient has two stays of uneven length. The features say little of the outcome, and can be memorised."""
    rng = np.random.default_rng(0)
    rows = []
    for stay in range(count):
        label = rng.integers(2)
        level = rng.normal(size=12) + 0.15 * label
        for time in range(rng.integers(2, 5)):
            values = (level + rng.normal(0, 0.1, 12)).round(3)
            rows.append((f"=s{stay}", f"p{stay // 2}", time, *values, ["lived", "verstarb ß"][label]))
    path.write_text(as_csv(rows, ("id", "patient_id", "time", *"abcdefghijkl", "label")), "utf-8")
    return path


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("keeping") / "stays.csv")


def train(table, out, **options):
    usual = TINY | {"data": str(table), "epochs": 20, "label_smoothing": 0.0, "devices": 1}
    return run_experiment(ExperimentConfig(**usual | options, out=out))


@pytest.fixture(scope="module")
def run(table):
    train(table, table.parent / "run")
    return RunFolder(table.parent / "run")


@pytest.mark.slow
def test_a_run_that_memorises_keeps_its_best_weights_and_calibrates_them(run, table, tmp_path):
    result = run.result()
    last = train(table, tmp_path / "last", keep="last")
    assert result["kept_step"] == min(run.metrics(), key=lambda row: row["validation_loss"])["step"] < result["steps"]
    assert (last["kept_step"], last["logit_scale"]) == (last["steps"], 1)
    constant = result["baseline_metrics"]["loss"]
    assert last["test_loss"] > 1.5 * constant
    assert result["test_loss"] < 1.2 * constant
    scored = evaluate_run(run.path, devices=1)
    assert scored["test_metrics"] == pytest.approx(result["test_metrics"])
    assert (scored["kept_step"], scored["linear_baseline"]) == (result["kept_step"], result["linear_baseline"])


@pytest.mark.slow
def test_resuming_after_the_best_epoch_or_after_the_end_is_exact(run, table, tmp_path):
    with stopping_at(run.result()["kept_step"] + 15):
        train(table, tmp_path / "run")
    train(table, tmp_path / "run")
    np.testing.assert_equal(outcome(tmp_path / "run"), outcome(run.path))
    (tmp_path / "run/result.json").unlink()
    again = train(table, tmp_path / "run")
    for key in "test_metrics", "validation_metrics", "kept_step", "logit_scale":
        assert again[key] == run.result()[key]


@pytest.mark.slow
def test_the_predictions_have_names_and_give_the_scores(run, table):
    stored = pd.read_csv(run.path / "predictions.csv")
    splits = pd.read_csv(run.path / "splits.csv")
    truth = pd.read_csv(table).groupby("id").first()
    assert stored.example.tolist() == splits.example[splits.split == "test"].tolist()
    assert splits.groupby("group").split.nunique().max() == 1
    names = stored.example.str.removeprefix("'")
    assert stored.target.tolist() == truth.label[names].tolist()
    assert stored.group.tolist() == truth.patient_id[names].tolist()
    probability = stored["probability of verstarb ß"]
    assert metrics.log_loss(stored.target, probability) == pytest.approx(run.result()["test_loss"])
    predicted = {row["example"]: row["probabilities"]["verstarb ß"] for row in predict(run.path, table, devices=1)}
    assert probability.tolist() == pytest.approx([predicted[name] for name in names], abs=1e-5)
    jackknife = json.loads((run.path / "jackknife.json").read_text())
    right = stored.target == stored.prediction
    without_each = [right[stored.group != group].mean() for group in stored.group.unique()]
    assert sorted(jackknife["metrics"]["accuracy"]["scores"]) == pytest.approx(sorted(without_each))


@pytest.mark.slow
def test_losing_the_best_weights_damages_a_checkpoint(table, tmp_path, caplog):
    with stopping_at(25):
        train(table, tmp_path / "run")
    newest = max(saved_steps(tmp_path / "run/checkpoints"))
    shutil.rmtree(tmp_path / f"run/checkpoints/{newest}/best")
    train(table, tmp_path / "run")
    assert f"{newest}.damaged" in caplog.text


def test_only_own_data_with_a_validation_split_keeps_the_best_by_default(table):
    assert make_plan(ExperimentConfig(), load_dataset(table)).keep == "best"
    assert make_plan(ExperimentConfig(), load_dataset("points-3d")).keep == "last"
    whole = load_dataset(table, validation_fraction=0)
    assert make_plan(ExperimentConfig(), whole).keep == "last"
    with pytest.raises(UsageError, match="validation split, which is empty"):
        make_plan(ExperimentConfig(keep="best"), whole)


def fitted_task(name, labels):
    return TASKS[name](names=("a", "b", "c")).fitted(labels, LossOptions())


@pytest.mark.parametrize("overconfidence", [0.5, 1, 4])
def test_with_many_examples_calibration_finds_the_true_probabilities(overconfidence):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(20_000, 3)) + np.array([1, 0, -1])
    classes = (true + rng.gumbel(size=true.shape)).argmax(axis=1)
    columns = (rng.random(true.shape) < expit(true)).astype(np.int32)
    columns[::7, 1] = -1
    cases = [("classification", classes, lambda x: softmax(x, axis=1), np.log), ("multi-label", columns, expit, None)]
    for name, labels, link, inverse in cases:
        task = fitted_task(name, labels)
        shares = np.array(task.constant(labels))
        constant = inverse(shares) if inverse else np.log(shares / (1 - shares))
        logits = constant + overconfidence * (true - constant)
        scale, shift = task.calibration(task.outcomes(logits, labels), labels)
        assert np.abs(link(scale * logits + shift) - link(true)).max() < 0.02


def test_a_dozen_right_answers_give_no_certainty_and_a_dozen_guesses_no_confidence():
    labels = np.arange(12) % 2
    task = fitted_task("classification", labels)
    right = 12.0 * np.eye(3)[labels] - [0, 0, 20]
    for logits, least, most in (right, 0.75, 0.97), (right[np.arange(12) // 2], 0.4, 0.6):
        scale, shift = task.calibration(task.outcomes(logits, labels), labels)
        assert least < softmax(scale * logits + shift, axis=1).max() < most


@pytest.mark.parametrize("task", ["classification", "regression", "multi-label"])
def test_the_linear_baseline_reads_the_last_measured_value(task):
    """Visits come in any order, the last ones often lack the value, and the target follows the last that has it."""
    rng = np.random.default_rng(0)
    values = [rng.normal(size=(length, 2)) for length in rng.integers(4, 9, 400)]
    times = [rng.permutation(len(own)).astype(float) for own in values]
    for own in values:
        own[1:, 0][rng.random(len(own) - 1) < 0.5] = np.nan
    last = np.array(
        [own[np.where(np.isnan(own[:, 0]), -1, at).argmax(), 0] for own, at in zip(values, times, strict=True)]
    )
    labels = {"classification": last > 0, "regression": 100 + 5 * last, "multi-label": last[:, None] > [0, 1]}[task]
    data = Dataset.from_arrays(
        values, labels.astype(float if task == "regression" else int), positions=times, task=task
    )
    scores = score_linear_baseline(data, data.make_task().fitted(data.train.labels, LossOptions()))
    assert scores.get("auroc", scores.get("r2")) > 0.98


def test_images_and_folds_of_named_data_have_names(tmp_path):
    for index in range(10):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("L", (8, 8), index).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    data = load_dataset(tmp_path)
    columns = data._index.split_columns()
    tested = [name for name, split in zip(columns["example"], columns["split"], strict=True) if split == "test"]
    assert tested == [f"{'ab'[value % 2]}/{value}.png" for value in data.test.inputs[:, 0, 0, 0]]

    whole = load_dataset("points-3d", validation_fraction=0)
    fold = load_dataset("points-3d", fold=(1, 3))
    rows = pd.DataFrame(fold._index.split_columns()).query("split == 'validation'")
    published, number = rows.example.iloc[-1].split()
    assert np.array_equal(getattr(whole, published).positions[int(number)], fold.validation.positions[-1])
