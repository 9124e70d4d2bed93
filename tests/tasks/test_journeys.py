"""Every task goes through every command."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from rpe_jax._text import csv_text
from rpe_jax.cli import main
from rpe_jax.nn.architectures import ARCHITECTURES
from rpe_jax.study import Report
from rpe_jax.tasks import TASKS
from tests.releases.samples import write_backbone
from tests.releases.stored import printed
from tests.tasks.problems import TASK_NAMES, markers_problem, pictures_problem

SMALL = "--embed-dim 8 --num-heads 1 --depth 1 --mlp-ratio 1 --batch-size 16"
each_task = pytest.mark.parametrize("task", TASK_NAMES)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    return json.loads(printed(f"{command} --json"))


def predicted_numbers(task, row):
    """Return what `predict` says of one example, in the form of an exported file's output."""
    if "value" in row:
        return np.reshape(row["value"], (-1, 1) if TASKS[task].per_token else -1)
    return np.array(list(row["probabilities"].values())).T


@pytest.mark.slow
@each_task
@pytest.mark.parametrize("problem", [markers_problem, pictures_problem])
def test_train_evaluate_predict_probe_and_export(task, problem):
    arrays = problem(task, 80)
    np.savez("data.npz", **arrays)
    trained = run(f"train --data data.npz --task {task} --encoding learned+rope {SMALL} --epochs 2 --out run")
    names = [metric.name for metric in TASKS[task].metrics]
    assert trained["task"] == task
    assert list(trained["test_metrics"]) == list(trained["baseline_metrics"]) == names

    evaluated = run("evaluate run")
    assert evaluated["test_metrics"] == pytest.approx(trained["test_metrics"])
    assert evaluated["baseline_metrics"] == pytest.approx(trained["baseline_metrics"])
    assert Path(evaluated["picture"]).read_bytes().startswith(b"\x89PNG")
    assert "onstant" in printed("evaluate run")

    probed = run("probe run --no-pictures")
    assert probed["metric"] == names[0]
    assert pytest.approx(trained["test_metrics"][names[0]], rel=1e-4) in list(probed["scores"].values())

    new = {name: array[:3] for name, array in arrays.items() if name != "labels"}
    np.savez("new.npz", **new)
    rows = run("predict run new.npz")
    run("export run --out model.jax")
    arguments = [new["inputs"]]
    if "positions" in new:
        arguments += [new["positions"][..., None].astype(np.float32), np.ones((3, 8), bool)]
    outputs = jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(*arguments)
    if task.endswith("classification"):
        outputs = jax.nn.softmax(outputs)
    if task == "multi-label":
        outputs = jax.nn.sigmoid(outputs)
    np.testing.assert_allclose(outputs, [predicted_numbers(task, row) for row in rows], rtol=1e-4, atol=1e-5)
    assert len(printed("predict run new.npz --csv").splitlines()) > 3


@pytest.mark.slow
@each_task
def test_an_encoding_solves_what_none_cannot_and_the_study_says_so(task):
    np.savez("data.npz", **markers_problem(task, 3000))
    model = "--embed-dim 32 --num-heads 2 --depth 1 --batch-size 32 --epochs 3 --learning-rate 0.01 --workers 1"
    study = run(f"compare --data data.npz --task {task} --encodings none rope {model} --no-timing --out study")
    metric = TASKS[task].metrics[0]
    none, rope = study["variants"]
    assert study["metric"] == metric.name
    assert rope["difference"] == pytest.approx(rope["mean"] - none["mean"])
    if metric.higher_is_better:
        assert none["mean"] < 0.75 < 0.95 < rope["mean"]
    else:
        assert rope["mean"] < 0.3 * none["mean"]
    assert rope["verdict"] == "better"

    other = TASKS[task].metrics[-1]  # which has the other direction
    assert other.higher_is_better != metric.higher_is_better
    report = run(f"report study --metric {other.name} --baseline rope")
    assert [variant["verdict"] for variant in report["variants"] if variant["label"] == "none"] == ["worse"]


@pytest.mark.slow
@each_task
def test_a_pretrained_backbone_learns_every_task(task):
    np.savez("data.npz", **pictures_problem(task, 200))
    write_backbone(Path("backbone"))
    options = "--pretrained backbone --encoding cayley --epochs 20 --batch-size 16 --learning-rate 0.01 --no-flip"
    result = run(f"train --data data.npz --task {task} {options} --crop-padding 0 --out run")
    metric = TASKS[task].metrics[0]
    assert metric.merit(result["test_metrics"][metric.name]) > metric.merit(result["baseline_metrics"][metric.name])
    assert run("evaluate run")["test_metrics"] == pytest.approx(result["test_metrics"])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_has_an_output_for_each_patch(architecture):
    np.savez("data.npz", **pictures_problem("token-regression", 40))
    model = f"--architecture {architecture} {SMALL} --num-heads 2"
    run(f"train --data data.npz --task token-regression {model} --epochs 1 --out run")
    assert np.shape([row["value"] for row in run("predict run data.npz")]) == (40, 4)


def test_a_model_that_does_not_beat_a_constant_is_named(capsys):
    np.savez("data.npz", **markers_problem("regression", 80))
    run(f"train --data data.npz --task regression --encoding none {SMALL} --epochs 1 --learning-rate 0.5 --out run")
    assert "does not beat a constant" in capsys.readouterr().err


@pytest.mark.slow
def test_class_weights_move_the_predictions_towards_the_heavy_class():
    np.savez("data.npz", **markers_problem("classification", 200))
    options = f"--encoding none {SMALL} --epochs 5 --learning-rate 0.03 --label-smoothing 0"
    run(f"train --data data.npz {options} --class-weights 1 9 --out run")
    shares = [row["probabilities"]["1"] for row in run("predict run data.npz")]
    assert np.mean(shares) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ("token-regression", "", "--task"),
        ("regression", "--task regression --label-smoothing 0.1", "label_smoothing does not apply"),
        ("regression", "--task regression --class-weights balanced", "class_weights does not apply"),
        ("regression", "--task regression --metric auroc", "mae, rmse, r2"),
        ("classification", "--class-weights 1 2 3", "each of the 2 classes"),
        ("classification", "--task token-classification", "token"),
        ("classification", "--patch-size 2", "patch_size applies to images"),
        ("classification", "--resolution 8", "applies to images"),
    ],
)
def test_options_that_do_not_suit_the_task_are_refused(problem, options, message, capsys):
    np.savez("data.npz", **markers_problem(problem, 40))
    assert main(["train", "--data", "data.npz", "--out", "run", *options.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run/config.json").exists()


def test_a_run_is_judged_by_its_own_metric(capsys):
    labels = np.arange(200) % 10 == 0
    images = np.random.default_rng(0).normal(size=(200, 4, 4)) + 0.7 * labels[:, None, None]
    np.savez("data.npz", x=images, y=labels)
    options = f"--encoding none {SMALL} --optimizer adamw --max-steps 20 --learning-rate 0.01 --class-weights 1 0.1"
    run(f"train --data data.npz {options} --metric auroc --out runs/first")
    capsys.readouterr()
    assert run("evaluate runs/first")["metric"] == "auroc"
    assert "its test accuracy" not in capsys.readouterr().err
    assert run("evaluate runs/first --metric accuracy")["metric"] == "accuracy"
    assert "does not beat a constant prediction: its test accuracy" in capsys.readouterr().err
    assert Report("runs").to_json()["metric"] == "auroc"


def test_csv_has_a_column_for_each_class_and_keeps_numbers():
    names = ["-1", "+2.5", "-1+cmd", "=A1"]
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(40, 4, 4)), y=np.array(names * 10))
    run(f"train --data data.npz --encoding none {SMALL} --optimizer adamw --max-steps 1 --out run")
    lines = csv.DictReader(printed("predict run data.npz --csv").splitlines())
    for line, row in zip(lines, run("predict run data.npz"), strict=True):
        assert {name: float(line[f"probability of {name}"]) for name in names} == row["probabilities"]
    written = csv_text([{"label": name} for name in names])
    assert [cell for (cell,) in csv.reader(written.splitlines())] == ["label", "-1", "+2.5", "'-1+cmd", "'=A1"]


def test_csv_names_the_targets():
    rng = np.random.default_rng(0)
    np.savez("data.npz", x=rng.normal(size=(40, 4, 4)), y=rng.normal(size=(40, 2)), target_names=["age", "weight"])
    run(f"train --data data.npz --task regression --encoding none {SMALL} --optimizer adamw --max-steps 1 --out run")
    lines = csv.DictReader(printed("predict run data.npz --csv").splitlines())
    for line, row in zip(lines, run("predict run data.npz"), strict=True):
        assert [float(line["value of age"]), float(line["value of weight"])] == row["value"]


@pytest.mark.parametrize("architecture", ["mamba", pytest.param("gla", marks=pytest.mark.slow)])
def test_an_architecture_with_a_table_of_positions_trains_on_dates(architecture):
    rng = np.random.default_rng(0)
    dates = np.datetime64("2024-01-01") + rng.choice(3000, 160, replace=False)
    table = {"id": np.arange(160) // 4, "date": dates, "dose": rng.normal(size=160), "label": np.arange(160) // 80}
    pd.DataFrame(table).to_csv("visits.csv", index=False)
    options = f"--architecture {architecture} {SMALL} --optimizer adamw --max-steps 1"
    assert run(f"train --data visits.csv {options} --out run")["encoding"] == "sinusoidal"


@pytest.mark.parametrize(
    ("channels", "depth", "message"),
    [(3, True, "give --depth-as coordinate"), (4, True, "depth maps of its own"), (3, False, "take blue for depth")],
)
def test_a_colour_is_not_taken_for_depth(channels, depth, message, capsys):
    images = np.random.default_rng(0).random((40, 8, 8, channels))
    np.savez("data.npz", images=images, labels=np.arange(40) % 2, **({"depth": images[..., 0]} if depth else {}))
    assert main(["train", "--data", "data.npz", "--depth-channel", "--out", "run"]) == 2
    assert message in capsys.readouterr().err
