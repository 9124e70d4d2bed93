"""Any name that the system allows works for a folder, a file or a class, and stays text."""

import json
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image

from rpe_jax._plots import plot_text, try_drawing
from rpe_jax.cli import main
from rpe_jax.study import Report
from rpe_jax.training import RunError
from rpe_jax.training.run import checkpoints
from rpe_jax.training.run.checkpoints import Checkpoint, load_checkpoint, save_checkpoint, saved_steps
from tests.study.made_up import tiny_dataset, write_study

PIECES = [
    *"[]{}()*?\\$%#&'\"`:;<>|~^_-. \n\t\x1b",
    *["[1]", "$5_to_$10", r"$\frac$", "%s", "{0}", "gs:", ".__lock", "=1+1", "<b>", "[red]", "\x1b[2J"],
    *["a", "\u00e9", "\u732b", "\U0001f408", "\u202e"],
]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(lambda name: name.strip("."))
CHECKPOINT = Checkpoint({"w": np.arange(6.0).reshape(2, 3)}, {"count": np.array(3)}, {"step": 7})


@pytest.mark.slow
@settings(max_examples=8)
@given(names)
@example("exp[1]")
@example("back\\slash")
@example("not utf-8 \udcff")
def test_a_checkpoint_reads_back_from_any_folder(name):
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, name, "checkpoints")
        folder.parent.mkdir()
        save_checkpoint(folder, 7, CHECKPOINT)
        assert load_checkpoint(folder, 7).digest() == CHECKPOINT.digest()
        assert [path.name for path in Path(root).iterdir()] == [name]


def test_a_save_that_cannot_be_read_back_fails_at_once(tmp_path, monkeypatch):
    write_trees = checkpoints.write_trees

    def losing_the_weights(path, trees):
        write_trees(path, trees)
        shutil.rmtree(path / "params")

    monkeypatch.setattr(checkpoints, "write_trees", losing_the_weights)
    with pytest.raises(RunError, match="cannot be read"):
        save_checkpoint(tmp_path, 7, CHECKPOINT)
    assert list(tmp_path.iterdir()) == []


@settings(max_examples=15)
@given(names)
@example("$5_to_$10")
def test_a_name_is_drawn_as_text(name):
    def draw():
        figure = Figure(figsize=(1, 1))
        figure.text(0, 0, plot_text(name))
        return figure

    assert try_drawing("name.png", draw).startswith(b"\x89PNG")


def test_a_plot_that_fails_costs_no_result(tiny, tmp_path, monkeypatch, caplog):
    run = tiny.copy("finished", tmp_path)
    (run / "result.json").unlink()
    monkeypatch.setattr("rpe_jax.training.run.results.draw_curves", lambda *_, **__: 1 / 0)
    tiny.train(run)
    assert (run / "result.json").exists()
    assert "curves.png could not be drawn" in caplog.text


def write_pictures(folder, classes, stem):
    random = np.random.default_rng(0)
    for index, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(12):
            pixels = random.integers(0, 100, (8, 8), np.uint8) + 150 * index
            Image.fromarray(pixels).save(folder / name / f"{number}{stem}.png")


@pytest.mark.slow
@settings(max_examples=4)
@given(names, names, names, names)
@example("$5_to_$10", "exp[1]", "\x1b[2J", "=1+1")
def test_a_whole_run_under_awkward_names(capfd, data_name, run_name, class_name, file_name):
    with tempfile.TemporaryDirectory() as root:
        data, run = Path(root, "data", f"d{data_name}"), Path(root, "runs", run_name)
        write_pictures(data, ["plain", f"c{class_name}c"], file_name)
        sizes = ["--num-heads=2", "--embed-dim=8", "--depth=1", "--patch-size=4", "--max-steps=2", "--optimizer=adamw"]
        assert main(["train", f"--data={data}", f"--out={run}", *sizes]) == 0
        assert saved_steps(run / "checkpoints") == [2]
        assert Image.open(run / "curves.png").width > 500
        assert main(["evaluate", str(run)]) == 0
        assert main(["report", str(run.parent)]) == 0
        assert "\x1b" not in "".join(capfd.readouterr())
        assert main(["predict", str(run), str(data / "plain"), "--json"]) == 0
        files = {Path(row["file"]).name for row in json.loads(capfd.readouterr().out)}
        assert len(files) == 12


@pytest.mark.slow
@settings(max_examples=2)
@given(names, names)
def test_a_report_and_its_plots_are_written_under_awkward_names(caplog, folder_name, data_name):
    with tempfile.TemporaryDirectory() as root:
        study = Path(root, folder_name)
        write_study(study, [[0.8, 0.82], [0.9, 0.91]], tiny_dataset(f"d{data_name}"), encodings=("none", "rope"))
        page = Report(study).write()
        assert {path.name for path in page.parent.glob("*.png")} == {"forest.png", "curves.png", "time.png"}
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
