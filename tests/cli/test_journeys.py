"""Users' own files, from the command line to a label or a report."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from rpe_jax import UsageError
from rpe_jax.cli import main
from rpe_jax.data import Dataset, Split
from rpe_jax.training import ExperimentConfig, evaluate_run, predict, run_experiment
from tests.data.samples import as_csv, clouds, events, write_molecules, write_pictures, write_stays

pytestmark = pytest.mark.usefixtures("quick_compile")
SMALL = {"embed_dim": 16, "num_heads": 1, "depth": 1, "optimizer": "adamw", "learning_rate": 0.01}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words, status=0):
        found = main(list(map(str, words)))
        out, err = capfd.readouterr()
        assert found == status, err
        return json.loads(out) if "--json" in words and not status else err if status else out

    return command


@pytest.mark.slow
def test_a_folder_is_compared_reported_scored_and_used(command, tmp_path):
    write_pictures(tmp_path / "pets", {"=cat": 20, "[b]dog": 20})
    study = ["--data=pets", "--encodings=rope", "--seeds=1", "--epochs=4", "--patch-size=4", "--no-timing"]
    command("compare", *study, *FLAGS, "--out=study")
    report = command("report", "study", "--json")
    assert (report["dataset"], report["variants"][0]["mean"]) == ("pets", 1)

    (run,) = tmp_path.glob("study/runs/*/seed0")
    assert command("evaluate", run, "--json")["confusion_matrix"] == [[4, 0], [0, 4]]
    shutil.move("pets", "moved")
    assert "Give its path with --data" in command("evaluate", run, status=2)
    assert "[b]dog" in command("evaluate", run, "--data=moved")
    sweeps = ["--no-pictures", "--shifts", "--resolutions", "--radii", "--neighbours"]
    assert command("probe", run, "--data=moved", "--json", *sweeps)["examples"] == 8

    other = write_pictures(tmp_path / "other", {"=cat": 0, "[b]dog": 3}, (20, 30))
    Image.new("RGB", (50, 20), (10, 30, 20)).save(other / "[b]dog/dark.jpg")
    scores = command("evaluate", run, "--data=other", "--json")
    assert scores["confusion_matrix"] == [[0, 0], [1, 3]]
    assert scores["per_class_accuracy"] == {"=cat": None, "[b]dog": 0.75}

    files = ["other/[b]dog/dark.jpg", "moved/[b]dog/000.png", "other/[b]dog/dark.jpg"]
    rows = command("predict", run, *files, "--json")
    assert [(row["file"], row["label"]) for row in rows] == list(zip(files, ["=cat", "[b]dog", "=cat"], strict=True))
    assert all(0.5 < row["probability"] <= 1 for row in rows)
    table = list(csv.DictReader(io.StringIO(command("predict", run, "other", "--csv"))))
    assert [row["label"] for row in table] == ["[b]dog"] * 3 + ["'=cat"]
    (other / "bad.png").touch()
    assert "bad.png" in command("predict", run, "other", status=2)
    assert "missing.png cannot be read" in command("predict", run, "missing.png", status=2)


@pytest.mark.slow
def test_events_in_a_csv_are_learned_and_labelled(command, tmp_path):
    (tmp_path / "events.csv").write_text(as_csv(events(400), ("Case", "When", "kind", "value", "Outcome")), "utf-8")
    columns = ["--example-column=case", "--position-columns=when", "--label-column=outcome"]
    result = command("train", "--data=events.csv", *columns, *FLAGS, "--epochs=25", "--out=run", "--json")
    assert result["test_accuracy"] > 0.95

    new = events(12, seed=1, start=1_900_000_000)[::-1]
    text = as_csv([(r[3], r[2], r[1], r[0]) for r in new], ("VALUE", "Kind", "when", "case"), ";").replace(".", ",")
    (tmp_path / "new.csv").write_text(text, "utf-8")
    rows = command("predict", "run", "new.csv", "--json")
    assert [(row["example"], row["label"]) for row in rows] == list({r[0]: r[4] for r in new}.items())
    (tmp_path / "new.csv").write_text(text.replace("other", "C"), "utf-8")
    assert len(command("predict", "run", "new.csv", "--json")) == 12  # an unknown category counts as missing


@pytest.mark.slow
def test_clinical_records_are_compared_scored_and_labelled(command, tmp_path):
    write_stays(tmp_path / "stays", tmp_path / "outcomes.txt", 120)
    data = ["--data=stays", "--labels=outcomes.txt", "--label-column=In-hospital_death", "--missing-values", "-1"]
    study = ["--encodings", "none", "rope", "--seeds=1", "--epochs=8", "--metric=auroc", "--no-timing", "--out=study"]
    report = command("compare", *data, "--max-tokens=6", *study, *FLAGS, "--json")
    assert report["metric"] == "auroc"
    assert min(variant["mean"] for variant in report["variants"]) > 0.95

    run = min(tmp_path.glob("study/runs/*/seed0"))
    outcomes = write_stays(tmp_path / "new", tmp_path / "new.txt", 8, seed=1)
    rows = command("predict", run, "new", "--json")
    assert {int(row["example"]): int(row["label"]) for row in rows} == outcomes
    (alone,) = command("predict", run, "new/2004.txt", "--json")
    assert alone["probabilities"] == pytest.approx(rows[4]["probabilities"], abs=1e-5)
    assert "name it with --labels" in command("evaluate", run, "--data=new", status=2)
    assert command("evaluate", run, "--data=new", "--labels=new.txt", "--json")["test_metrics"]["auroc"] == 1


@pytest.mark.slow
def test_molecules_are_compared_and_predicted(command, tmp_path):
    write_molecules(tmp_path / "molecules", tmp_path / "homo.csv", 200)
    data = ["--data=molecules", "--labels=homo.csv"]
    assert "--task regression" in command("train", *data, *FLAGS, status=2)
    study = ["--encodings", "none", "distance", "--seeds=1", "--epochs=15", "--no-timing", "--out=study"]
    report = command("compare", *data, "--task=regression", *study, *FLAGS, "--json")
    assert report["metric"] == "mae"

    (run,) = tmp_path.glob("study/runs/*distance*/seed0")
    scores = command("evaluate", run, "--json")
    assert scores["test_metrics"]["mae"] < scores["baseline_metrics"]["mae"] / 2
    targets = write_molecules(tmp_path / "new", tmp_path / "new.csv", 8, seed=1)
    rows = command("predict", run, "new", "--json")
    assert {row["example"]: row["value"] for row in rows} == pytest.approx(targets, abs=0.5)


@pytest.mark.slow
def test_points_are_learned_and_padding_changes_no_label(command, tmp_path):
    points, labels = clouds(100)
    np.savez("clouds.npz", points=np.concatenate(points), lengths=list(map(len, points)), labels=labels)
    assert command("train", "--data=clouds.npz", *FLAGS, "--epochs=10", "--out=run", "--json")["test_accuracy"] > 0.9
    points, labels = clouds(4, seed=1)
    np.save("one.npy", points[1] - 5e6)
    together = predict("run", positions=[*points, np.tile(points[0], (5, 1))])
    (alone,) = command("predict", "run", "one.npy", "--json")
    with pytest.raises(UsageError, match="but the run's are"):
        evaluate_run("run", dataset=Dataset.from_arrays(None, labels, positions=points, position_unit=77))
    assert [row["label"] for row in together[:4]] == labels
    assert (alone["label"], alone["probability"]) == ("tall", pytest.approx(together[1]["probability"], abs=1e-5))


@pytest.mark.slow
def test_arrays_train_alike_in_memory_and_streamed(tmp_path, monkeypatch):
    labels = np.arange(60) % 2
    images = np.random.default_rng(0).uniform(0, 0.3, (60, 3, 8, 8)) + 0.6 * labels[:, None, None, None]

    def train(out):
        data = Dataset.from_arrays(images, labels, class_names=["dark", "light"])
        return run_experiment(ExperimentConfig(**SMALL, patch_size=4, epochs=3, out=tmp_path / out), dataset=data)

    whole = train("whole")
    monkeypatch.setattr("rpe_jax.data.split.LARGE_BYTES", 1)
    assert train("streamed")["test_loss"] == whole["test_loss"]

    Image.new("L", (5, 9), 200).save(tmp_path / "light.png")
    (picture,), (array,) = (
        predict(tmp_path / "whole", x) for x in (tmp_path / "light.png", np.full((8, 8, 3), 200 / 255))
    )
    assert (picture["label"], picture["probability"]) == ("light", pytest.approx(array["probability"]))
    with pytest.raises(UsageError, match="trained on values from 0 to 1"):
        predict(tmp_path / "whole", 255 * images)
    swapped = Dataset.from_arrays(images, 1 - labels, class_names=["light", "dark"])
    assert evaluate_run(tmp_path / "whole", dataset=swapped)["confusion_matrix"] == [[6, 0], [0, 6]]
    with pytest.raises(UsageError, match="trained on arrays from Python"):
        evaluate_run(tmp_path / "whole")


def test_a_dataset_that_was_built_by_hand_is_checked_too(tmp_path):
    good = Split(np.zeros((2, 4, 4, 1), np.float32), np.arange(2))
    for train, test, message in (
        (good.take([0]), good.take([0]), "only one class"),
        (good, Split(good.inputs, np.array([0, 2])), "'c' .* not in training"),
        (good, Split(good.inputs + np.nan, good.labels), "test split of mine contain NaN"),
    ):
        with pytest.raises(UsageError, match=message):
            run_experiment(
                ExperimentConfig(out=tmp_path), dataset=Dataset("mine", train, good.take([]), test, tuple("abc"))
            )
