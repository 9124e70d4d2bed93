"""Whole studies, in real worker processes. They share one model shape, so the compilation cache serves most."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rpe_jax import UsageError
from rpe_jax.study import Report, StudyConfig, compare
from rpe_jax.study.execution import pool
from rpe_jax.study.runner import run_study
from tests.study.made_up import DATASET, TINY

ROOT = Path(__file__).parents[2]
# Enough steps that a signal finds the run unfinished.
LONG = TINY | {"encodings": ["none"], "epochs": 8, "seeds": 2, "timing": False}
SCRIPT = """
import sys
from jax._src import xla_bridge
from rpe_jax.study import StudyConfig
from rpe_jax.study.runner import run_study
from tests.study.made_up import DATASET
try:
    run_study(StudyConfig(out=sys.argv[1], workers=1, **{options!r}), DATASET, False)
finally:
    print("JAX started:", xla_bridge.backends_are_initialized())
"""


def ends(study):
    results = [json.loads(path.read_text()) for path in sorted(study.glob("runs/*/*/result.json"))]
    return [(result["test_accuracy"], result["test_loss"]) for result in results]


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def newest_step(study):
    return max((int(path.name) for path in study.glob("runs/*/seed0/checkpoints/*") if path.name.isdigit()), default=0)


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_a_study_survives_a_killed_worker_a_stop_and_a_kill_with_the_same_accuracies(tmp_path, monkeypatch):
    study, start = tmp_path / "study", pool.Worker.start

    def kill_at_seed_0(self, job):
        if job.name.endswith("seed 0"):
            os.kill(self.process.pid, signal.SIGKILL)
        start(self, job)

    with monkeypatch.context() as patch:
        patch.setattr(pool.Worker, "start", kill_at_seed_0)
        run_study(StudyConfig(out=study, workers=1, **LONG), DATASET, False)
    summary = Report(study).to_json()
    (problem,) = summary["problems"]
    assert problem["status"] == "failed" and "signal 9" in problem["detail"]
    assert [run["seed"] for run in summary["variants"][0]["runs"]] == [1]

    (script := tmp_path / "unguarded.py").write_text(SCRIPT.format(options=LONG))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for number in (signal.SIGTERM, signal.SIGKILL):
        before, pipe = newest_step(study), subprocess.PIPE
        with subprocess.Popen([sys.executable, script, study], stdout=pipe, stderr=pipe, text=True) as parent:
            wait_for(lambda: newest_step(study) > before or parent.poll() is not None)  # noqa: B023
            (child,) = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            parent.send_signal(number)
            output, errors = parent.communicate()
        wait_for(lambda: not alive(child))  # noqa: B023
        assert len(ends(study)) == 1 and not list(study.rglob("*.failed.json"))
        if number == signal.SIGTERM:
            assert output == "JAX started: False\n" and "Run the same command" in errors
    run_study(StudyConfig(out=study, workers=1, **LONG), DATASET, False)
    run_study(StudyConfig(out=tmp_path / "whole", workers=2, **LONG), DATASET, False)
    assert ends(study) == ends(tmp_path / "whole") and len(set(ends(study))) == 2
    assert json.loads(next(study.glob("runs/*/seed0/result.json")).read_text())["resumed_from_step"] > 0
    assert not (study / ".dataset").exists()


@pytest.mark.slow
def test_a_model_that_cannot_be_built_stops_the_study_before_it_writes(tmp_path):
    config = StudyConfig(out=tmp_path / "study", encodings=["none", "rope(rotary_dim=64)"], workers=1, **TINY)
    with pytest.raises(UsageError, match=r"The variant rope\(rotary_dim=64\)"):
        compare(config, dataset=DATASET)
    assert not (tmp_path / "study").exists()
