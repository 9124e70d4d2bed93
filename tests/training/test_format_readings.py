"""Runs on users' own files must keep reading them, and new ones, in the same way.

`format-1-readings.tar.xz` holds two finished runs with their generated data and predictions: a KAT on a CSV file,
and a fine-tuned model on pictures. `python -m tests.training.test_format_readings` wrote it. If this test fails, mend
the code, not the archive.
"""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from rpe_jax.training import ExperimentConfig, evaluate_run, predict, run_experiment
from tests.data.own.samples import as_csv, events, write_pictures
from tests.pretrained.checkpoints import write_checkpoint
from tests.training.runs import edit_json

ARCHIVE = Path(__file__).with_name("format-1-readings.tar.xz")
RUNS = {
    "events.csv": {"architecture": "kat", "embed_dim": 8, "num_heads": 1, "depth": 1, "optimizer": "adamw"},
    "pets": {"pretrained": "dino", "encoding": "cayley", "tune": "encoding", "learning_rate": 0.05},
}


def figures(data):
    scores = evaluate_run(f"run-{data}", data=data)
    return [scores["test_examples"], scores["test_loss"], *(row["probability"] for row in predict(f"run-{data}", data))]


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("data", RUNS)
def test_it_scores_and_labels_as_it_did(tmp_path, monkeypatch, data):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert figures(data) == pytest.approx(json.loads(Path("expected.json").read_text())[data], abs=1e-4)


def write_archive():
    Path("events.csv").write_text(as_csv(events(10), separator=";").replace(".", ","), "utf-8")
    write_pictures(Path("pets"), {"cat": 4, "dog": 4})
    write_checkpoint(Path("dino"), "dinov2")
    for data, options in RUNS.items():
        run = Path(f"run-{data}")
        run_experiment(ExperimentConfig(data=data, out=run, max_steps=3, **options))
        edit_json(run / "config.json", lambda record, data=data: record["reading"].update(source=data))
        for name in (".lock", "curves.png", *(f"checkpoints/{step}" for step in (1, 2))):
            shutil.rmtree(run / name, ignore_errors=True)
            (run / name).unlink(missing_ok=True)
    shutil.rmtree("dino")
    for path in Path().rglob("commit_success.txt"):
        path.write_text("")  # it names the temporary folder
    Path("expected.json").write_text(json.dumps({data: figures(data) for data in RUNS}))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_archive()
