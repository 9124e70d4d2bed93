"""What test_slurm.py's cluster cannot show: rare states, accounting, and submitit's local executor."""

import concurrent.futures
import importlib.util
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from rpe_jax import UsageError
from rpe_jax.study import StudyConfig
from rpe_jax.study.execution import slurm
from rpe_jax.study.runner import run_study
from tests.study.made_up import DATASET, planned
from tests.study.test_runner import LONG, newest_step, wait_for

pytest.importorskip("submitit")

# Every state in squeue's manual, and one that a later SLURM might add.
LIVE = "PENDING CONFIGURING RUNNING COMPLETING SUSPENDED STOPPED RESIZING SIGNALING STAGE_OUT REQUEUED REQUEUE_FED"
LIVE += " REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT POWER_UP_NODE UPDATE_DB SOMETHING_NEW"
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"


def watching(monkeypatch, **answers):
    """A queue that watches the job 77_0, where SLURM's commands give these answers."""
    monkeypatch.setattr(slurm, "_output_of", lambda command: answers[command[0]])
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_QUERIES", 0)
    queue = slurm.SlurmQueue()
    queue.watch("77_0")
    return queue


@pytest.mark.parametrize("state", LIVE.split())
def test_a_job_that_may_still_run_is_awaited(monkeypatch, state, caplog):
    queue = watching(monkeypatch, squeue=f"5|PENDING|JobHeldUser\n77_0|{state}|None\n")
    assert not any(queue.has_ended("77_0") for _ in range(6))
    assert ("scontrol release" in caplog.text) == (state in ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"))


@pytest.mark.parametrize("state", ENDED.split())
@pytest.mark.parametrize("command", ["squeue", "sacct"])
def test_a_job_has_ended_after_three_answers_that_say_so(monkeypatch, state, command):
    answers = {"squeue": "", "sacct": ""} | {command: f"5|RUNNING|None\n77_0|{state}|None\n"}
    queue = watching(monkeypatch, **answers)
    assert [queue.has_ended("77_0") for _ in range(3)] == [False, False, True]
    assert queue.ending("77_0") == state


def test_each_run_splits_its_batches_over_the_gpus_of_its_job(tmp_path):
    plan = planned(tmp_path, executor="slurm", gpus=2, **LONG)
    assert {job.config.devices for job in plan.pending()} == {2}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the task in /proc")
def test_a_local_job_near_its_time_limit_is_requeued_and_resumes(tmp_path):
    def warn():
        wait_for(lambda: newest_step(tmp_path))
        (controller,) = json.loads((tmp_path / "slurm/jobs.json").read_text()).values()
        (task,) = Path(f"/proc/{controller}/task/{controller}/children").read_text().split()
        os.kill(int(task), signal.SIGUSR2)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        signalled = threads.submit(warn)
        run_study(StudyConfig(out=tmp_path, executor="submitit-local", **LONG | {"seeds": 1}), DATASET, False)
        signalled.result()
    result = json.loads(next(tmp_path.glob("runs/*/seed0/result.json")).read_text())
    assert 0 < result["resumed_from_step"] < result["steps"]
    assert "Requeued job" in next(tmp_path.glob("slurm/*.out")).read_text()


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("10:30", 11), ("2:00:00", 120), ("1-2", 1560)])
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes):
    assert slurm.minutes_of(text) == minutes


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
