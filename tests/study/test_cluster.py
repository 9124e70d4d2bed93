"""SLURM is played by small scripts, and the jobs themselves run under submitit's local executor."""

import concurrent.futures
import importlib.util
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from rpe_jax import UsageError
from rpe_jax.study import Report, StudyConfig, cluster
from rpe_jax.study.runner import data_source, run_study
from tests.study.made_up import DATASET, planned
from tests.study.test_runner import LONG, newest_step, wait_for

submitit = pytest.importorskip("submitit")


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A folder of commands. `sbatch` keeps its script, and `sacct` prints the file `states`."""
    (folder := tmp_path / "bin").mkdir()
    here = shlex.quote(str(folder))
    bodies = {"sbatch": f'cat "$1" >> {here}/script; echo Submitted batch job 77', "sacct": f"cat {here}/states"}
    for name, body in (bodies | {"srun": "exit 1"}).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    yield folder
    submitit.SlurmJob.watcher.clear()


def set_states(slurm, state):
    (slurm / "states").write_text(f"JobID|State|NodeList\n77_0|{state}|a\n77_1|{state}|a\n")
    submitit.SlurmJob.watcher.clear()


def test_an_array_is_submitted_once_and_lost_jobs_are_reported(tmp_path, slurm, monkeypatch):
    options = {"partition": "a100", "account": "lab", "gpus": 2, "time": "1-02:00", "memory_gb": 8, "workers": 5}
    plan = planned(tmp_path / "my scratch", executor="slurm", **LONG | options)
    executor = cluster.Cluster(plan.config, plan.folder.path, data_source(plan, plan.folder.path))
    monkeypatch.setattr(cluster.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
    set_states(slurm, "PENDING")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt, match="scancel 77"):
            executor.run(plan.pending(), print)
    lines = (slurm / "script").read_text().splitlines()
    flags = ["array=0-1%2", "partition=a100", "account=lab", "gpus-per-node=2", "time=1560", "mem=8G", "requeue"]
    assert [lines.count(f"#SBATCH --{flag}") for flag in [*flags, "signal=USR2@90"]] == [1] * 8
    assert shlex.split(next(line for line in lines if line.startswith("srun")))[-1] == str(executor.folder)
    assert {job.config.devices for job in plan.pending()} == {2}

    monkeypatch.setattr(cluster.time, "sleep", lambda _: None)
    monkeypatch.setattr(submitit.SlurmJob, "_results_timeout_s", 0)
    set_states(slurm, "OUT_OF_MEMORY")
    executor.run(plan.pending(), print)
    assert ["OUT_OF_MEMORY" in row["detail"] for row in Report(plan.folder.path).to_json()["problems"]] == [True] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="finds the task in /proc")
def test_a_preempted_run_is_requeued_and_resumes(tmp_path):
    def preempt():
        wait_for(lambda: newest_step(tmp_path))
        (controller,) = json.loads((tmp_path / "slurm/jobs.json").read_text()).values()
        (task,) = Path(f"/proc/{controller}/task/{controller}/children").read_text().split()
        for number in (signal.SIGTERM, signal.SIGUSR2):
            os.kill(int(task), number)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        signalled = threads.submit(preempt)
        run_study(StudyConfig(out=tmp_path, executor="submitit-local", **LONG | {"seeds": 1}), DATASET, False)
        signalled.result()
    result = json.loads(next(tmp_path.glob("runs/*/seed0/result.json")).read_text())
    assert 0 < result["resumed_from_step"] < result["steps"]
    assert "Requeued job" in next(tmp_path.glob("slurm/*.out")).read_text()


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("10:30", 11), ("2:00:00", 120), ("1-2", 1560)])
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes):
    assert cluster._minutes(text) == minutes


def test_what_is_missing_is_named_before_anything_is_written(tmp_path, monkeypatch):
    def refused(message, **options):
        with pytest.raises(UsageError, match=message):
            run_study(StudyConfig(out=tmp_path / "study", **LONG | options), DATASET, False)

    monkeypatch.setenv("PATH", str(tmp_path))
    refused("no sbatch", executor="slurm")
    refused("time must be", executor="submitit-local", time="2h")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refused(r"pip install '.\[slurm\]'", executor="slurm")
    assert not (tmp_path / "study").exists()
