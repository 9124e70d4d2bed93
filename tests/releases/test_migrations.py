"""What the journeys do not reach: default folders, callers' own data sets, folds without runs, and newer formats."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from rpe_jax import UsageError
from rpe_jax.cli import main
from rpe_jax.data import load_dataset
from rpe_jax.training import evaluate_run, load_model
from tests.releases import record
from tests.releases.stored import FOLDER, TOLERANCE, observe, read_record

RELEASE = "9e31705"
JOURNEYS = read_record(RELEASE, "journeys.json")


@pytest.fixture(autouse=True)
def stored_files(tmp_path, monkeypatch):
    shutil.unpack_archive(FOLDER / RELEASE / "files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("table/config.json", "evaluate table"),
        ("study/study.json", "report study"),
        ("folds/folds.json", "report folds"),
    ],
)
def test_a_newer_format_is_refused_by_name(capsys, file, command):
    edit(file, lambda content: content.update(format_version=3))
    assert main(shlex.split(command)) == 2
    assert "has format version 3" in capsys.readouterr().err


def test_a_newer_checkpoint_is_refused_and_not_taken_for_a_damaged_one():
    (file,) = Path("table/checkpoints").glob("*/progress.json")
    edit(file, lambda content: content.update(format_version=3))
    with pytest.raises(UsageError, match="has format version 3"):
        load_model("table")


def test_a_scaling_that_ignored_the_positions_still_does():
    def scale(config):
        spec = config["model"]["encoding"].replace("scaling=none,factor=none", "scaling=dynamic,factor=2.0")
        config["model"]["encoding"] = spec.replace("trained_length=none", "trained_length=4.0")

    edit("text/config.json", scale)
    assert load_model("text").encoding.length == 4


@pytest.mark.slow
def test_the_same_command_finds_its_default_folder():
    Path("runs").mkdir()
    folder = JOURNEYS["train-table"][record.TABLE]["printed"]["run"]
    shutil.move("table", folder)
    assert observe(record.TABLE)["printed"]["run"] == folder


@pytest.mark.slow
def test_a_callers_data_set_is_split_as_the_run_split_it():
    scores = evaluate_run("series", dataset=load_dataset("train.ts"))
    expected = JOURNEYS["series"]["evaluate series"]["printed"]
    assert scores["test_loss"] == pytest.approx(expected["test_loss"], rel=TOLERANCE)


@pytest.mark.slow
def test_a_fold_without_runs_goes_on_as_the_others_began():
    shutil.rmtree("folds/fold1/runs")
    command = f"{record.FOLDS} --seeds 1 --out folds"
    assert main(shlex.split(command)) == 0
    assert len(list(Path("folds/fold1").glob("runs/*/seed0/result.json"))) == 2


def test_a_run_on_positions_that_float32_runs_together_is_refused_and_not_scored_zero():
    edit("table/config.json", lambda config: config["reading"]["options"].update(position_origin="zero"))
    with pytest.raises(UsageError, match="None of the model's outputs is finite"):
        evaluate_run("table", data="new.csv", group_column="none")


def test_other_data_is_not_scored_unchecked_when_a_runs_own_is_gone():
    Path("events.csv").rename("gone.csv")
    with pytest.raises(UsageError, match=r"has changed or is gone.*--group-column none"):
        evaluate_run("table", data="new.csv")
    assert evaluate_run("table", data="new.csv", group_column="none")["test_examples"] > 0
