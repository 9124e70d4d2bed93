"""Studies on a real SLURM. Every test trains the same tiny run, or leaves its jobs in a partition that starts none."""

import contextlib
import itertools
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.study import Report, StudyConfig
from rpe_jax.study.execution import cluster
from rpe_jax.study.execution.jobs import JobOutcome
from rpe_jax.study.plan import FoldPlan
from rpe_jax.training import RunError, RunFolder, saved_steps
from tests.study import slurm
from tests.study.slurm import details, queue, run, wait_for
from tests.training.runs import OPTIONS, ROOT, flag, outcome

pytest.importorskip("submitit")
pytestmark = pytest.mark.slow

STUDY = {name: value for name, value in OPTIONS.items() if name != "encoding"}
STUDY |= {"executor": "slurm", "gpus": 0, "seeds": 1, "timing": False}
ENCODING = "rope-mixed+tests.study.gated:Gated"
COMMAND = """
import sys
from rpe_jax.cli import main
from rpe_jax.study.execution import slurm
slurm.SECONDS_BETWEEN_QUERIES = 0.3
sys.exit(main(sys.argv[1:]))
"""


class Study:
    """A study that is started as a command or, which is quicker, from the executor on."""

    def __init__(self, folder, tiny):
        self.folder = folder
        self.path = folder / "my scratch"
        self.dataset = tiny.dataset
        self.options = STUDY | {"data_dir": tiny.data_dir, "out": self.path}
        self.log = folder / "log"

    @contextlib.contextmanager
    def command(self, **changes):
        flags = [flag(name.replace("_", "-"), value) for name, value in (self.options | changes).items()]
        python = ["setpriv", "--pdeathsig=KILL", sys.executable]  # which never outlives the tests
        words = [*python, "-c", COMMAND, "compare", "--encodings", ENCODING, *flags]
        with self.log.open("a") as log, subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log) as process:
            try:
                yield process
            finally:
                process.kill()

    def perform(self, meanwhile=lambda: None, **changes):
        """Submit what the study lacks, and return the errors of its jobs. The executor's pauses call `meanwhile`."""
        plan = FoldPlan(StudyConfig(encodings=[ENCODING], **self.options | changes), None)
        with plan.folder.locked():
            plan.folder.write_manifest(plan.manifest)
        deadline = time.monotonic() + 2 * slurm.PATIENCE_SECONDS

        def sleep(seconds):
            assert time.monotonic() < deadline
            time.sleep(seconds)
            meanwhile()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cluster, "time", types.SimpleNamespace(sleep=sleep))
            return [ending.error for _, ending in cluster.Cluster(plan.config, self.path).run(plan.pending())]

    def submit(self, until=lambda: True, **changes):
        """Perform it, and press Ctrl-C once the condition holds."""
        with pytest.raises(KeyboardInterrupt, match="The jobs go on"):
            self.perform(lambda: until() and signal.raise_signal(signal.SIGINT), **changes)

    def jobs(self):
        return list(json.loads((self.path / "slurm/jobs.json").read_text()).values())

    def job_logs(self):
        return "".join(log.read_text() for log in sorted(self.path.glob("slurm/*_log.*")))

    def first_run(self):
        return next(self.path.glob("runs/*/seed0"))

    def problems(self):
        return [row["detail"] for row in Report(self.path).to_json()["problems"]]


@pytest.fixture(scope="module", autouse=True)
def real_slurm():
    with slurm.running(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setattr("rpe_jax.study.execution.slurm.SECONDS_BETWEEN_QUERIES", 0.3)
        yield


@pytest.fixture
def study(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = Study(tmp_path, tiny)
    study.log.touch()
    yield study
    print(study.log.read_text(), study.job_logs())  # pytest shows this if the test has failed
    slurm.cancel_all()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tiny):
    """The weights, the optimiser's state, every epoch's results and the scores of a run that nothing interrupts."""
    study = Study(tmp_path_factory.mktemp("undisturbed"), tiny)
    assert study.perform() == [None]
    assert RunFolder(study.first_run()).result()["resumed_from_step"] == 0
    return outcome(study.first_run())


def step_at_the_gate():
    return int(wait_for(lambda: Path("waiting").exists() and Path("waiting").read_text()))


def let_it_save():
    """Let the run at the gate save its checkpoint, once it has been asked to."""
    wait_for(Path("stopping").exists)
    Path("stopping").unlink()


def requeue(job):
    run("scontrol", "requeue", job)


def preempt_with_grace_time(job):
    run("scontrol", "update", "PartitionName=main", "GraceTime=3600", "PreemptMode=REQUEUE")
    run("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def preempt_by_cancelling(job):
    run("scontrol", "update", "PartitionName=main", "GraceTime=0", "PreemptMode=CANCEL")
    run("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def approach_the_time_limit(job):
    """SLURM looks every 30 seconds for jobs that are due their warning before it looks again."""
    run("scontrol", "update", f"JobId={job}", "EndTime=now+119")


def test_a_requeued_run_ends_with_the_same_result_as_an_undisturbed_one(study, undisturbed):
    disturbances = [requeue, preempt_with_grace_time, preempt_by_cancelling, approach_the_time_limit]

    def disturb_in_turn():
        job = study.jobs()[0]
        if not disturbances:
            return
        step = step_at_the_gate()
        assert details(job)["PreemptTime"] == "None"  # or the job would take a later scancel for a pre-emption
        disturbances.pop(0)(job)
        let_it_save()
        assert slurm.state_after_stopping(job) == "PENDING"
        assert saved_steps(study.first_run() / "checkpoints")[-1] >= step
        if disturbances:
            Path("gate").touch()
        wait_for(lambda: list(queue()) == [job])  # an urgent job has had its turn
        slurm.restart(job)

    Path("gate").touch()
    assert study.perform(disturb_in_turn) == [None]
    assert study.job_logs().count("Resuming, after step") == 4
    np.testing.assert_equal(outcome(study.first_run()), undisturbed)


def test_the_command_adopts_its_jobs_reports_cancelled_ones_and_then_resumes(study, undisturbed):
    Path("gate").touch()
    with study.command(seeds=2, workers=1) as first:
        step = step_at_the_gate()
        first.send_signal(signal.SIGINT)
        assert first.wait(slurm.PATIENCE_SECONDS) == 130
    running, queued = study.jobs()
    array = running.removesuffix("_0")
    assert f"`scancel {array}` ends them" in study.log.read_text()

    with study.command(seeds=2, workers=1) as second:
        wait_for(lambda: "Waiting for 2 jobs that are already in the queue" in study.log.read_text())
        assert queue() == {running: "RUNNING", queued: "PENDING"}
        run("scancel", array)
        let_it_save()
        assert second.wait(slurm.PATIENCE_SECONDS) == 1
    assert queue() == {}
    assert f"Job {running} ended as CANCELLED" in study.problems()[0]
    assert f"Job {queued} ended" in study.problems()[1]

    with study.command() as third:
        assert third.wait(slurm.PATIENCE_SECONDS) == 0
    assert RunFolder(study.first_run()).result()["resumed_from_step"] >= step
    np.testing.assert_equal(outcome(study.first_run()), undisturbed)
    assert len(study.problems()) == 1


def job_at_the_gate(study):
    Path("gate").touch()
    study.submit(time="10")  # submitit counts every signal to so short a job as a time-out
    step_at_the_gate()
    return study.jobs()[0]


def test_a_job_that_is_cancelled_while_it_saves_does_not_requeue_itself(study):
    job = job_at_the_gate(study)
    run("scancel", "--signal=USR2", job)  # the warning of the time limit
    wait_for(Path("stopping").exists)
    run("scancel", job)
    let_it_save()
    assert slurm.state_after_stopping(job) == "CANCELLED"


def test_a_job_that_passes_its_time_limit_too_often_says_so(study, monkeypatch):
    monkeypatch.setattr(cluster, "_MOST_TIMEOUTS", 0)
    job = job_at_the_gate(study)
    end_now = ["scontrol", "update", f"JobId={job}", "EndTime=now+1"]
    wait_for(lambda: subprocess.run(end_now).returncode == 0)  # it is refused if it arrives after that second
    wait_for(lambda: queue()[job] == "COMPLETING")
    study.perform(lambda: Path("stopping").unlink(missing_ok=True))
    assert details(job)["JobState"] == "TIMEOUT"
    (problem,) = study.problems()
    assert "reached its time limit 1 times. Raise --time" in problem


def test_a_study_within_a_job_gets_jobs_of_its_own_and_one_that_finds_no_gpu_fails(study, monkeypatch):
    outer = {"JOB_ID": "900", "ARRAY_JOB_ID": "899", "ARRAY_TASK_ID": "1", "NTASKS": "2", "MEM_PER_NODE": "1000"}
    for name, value in outer.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (error,) = study.perform(gpus=None)
    assert "JAX finds none" in error
    assert study.problems() == [error]
    assert os.environ["SLURM_NTASKS"] == "2"


def test_the_options_reach_slurm_whatever_defaults_the_user_has(study, monkeypatch):
    defaults = {"PARTITION": "short", "ACCOUNT": "other", "TIMELIMIT": "5", "GPUS_PER_NODE": "1", "MEM_PER_NODE": "1G"}
    for name, value in (defaults | {"JOB_NAME": "mine"}).items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    study.submit(partition="closed", account="lab", gpus=2, time="1-02:00", memory_gb=8)
    expected = {"Partition": "closed", "Account": "lab", "TimeLimit": "1-02:00:00", "MinMemoryNode": "8G"}
    expected |= {"TresPerNode": "gres:gpu:2", "CPUs/Task": "8", "Requeue": "1", "JobName": "mine"}
    found = details(study.jobs()[0])
    assert {name: found[name].replace("gres/", "gres:") for name in expected} == expected
    assert "#SBATCH --signal=USR2@90" in next(study.path.glob("slurm/*_submission.sh")).read_text()


def test_arrays_stay_under_the_clusters_limit_and_within_the_workers_over_several_starts(study):
    study.submit(partition="closed", seeds=5, workers=2)
    study.submit(partition="closed", seeds=7, workers=2)
    jobs = study.jobs()
    assert sorted(queue()) == sorted(jobs)
    assert [job.partition("_")[2] for job in jobs] == list("0120101")
    first, second, third = (details(jobs[index]) for index in (0, 3, 5))
    assert first["ArrayTaskThrottle"] == "2"
    assert re.findall(r"afterany:(\d+)", second["Dependency"]) == [first["ArrayJobId"]]
    assert set(re.findall(r"afterany:(\d+)", third["Dependency"])) == {first["ArrayJobId"], second["ArrayJobId"]}


def test_a_users_filter_for_squeue_hides_no_job(study, monkeypatch):
    study.submit(partition="closed")
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "main")
        study.submit(partition="closed")
    assert len(queue()) == 1


def test_a_job_that_cannot_start_is_named_once_with_the_reason(study, caplog):
    study.submit(lambda: "cannot start (PartitionTimeLimit)" in caplog.text, partition="short", time="31", seeds=2)
    assert caplog.text.count("cannot start (PartitionTimeLimit)") == 1
    array = study.jobs()[0].removesuffix("_0")
    run("scontrol", "hold", array)
    study.submit(lambda: f"`scontrol release {array}` lets it run" in caplog.text, seeds=2)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"gpus": 3}, UsageError, "ask for GPUs.*--gpus 0"),
        ({"gpus": 1, "memory_gb": 100}, RunError, "refused the jobs: .*Memory specification"),
        ({"partition": "missing"}, RunError, "refused the jobs: .*invalid partition"),
    ],
)
def test_a_refusal_names_its_cause(study, options, kind, message):
    with pytest.raises(kind, match=message):
        study.perform(**options)


def test_a_queue_that_does_not_answer_ends_no_job_and_causes_no_submission(study, monkeypatch, caplog):
    def loses_slurm():
        patch.setenv("SLURM_CONF", "broken.conf")
        return caplog.text.count("squeue failed") > 3

    Path("broken.conf").write_text("nonsense\n")
    with monkeypatch.context() as patch:
        study.submit(loses_slurm, partition="closed")
        with pytest.raises(RunError, match="none was submitted"):
            study.perform()
    assert len(queue()) == 1


@pytest.mark.parametrize("left", [("error", "scontrol was killed"), ("success", JobOutcome(error="signal 15"))])
def test_a_failure_that_a_requeued_job_left_behind_is_not_its_end(study, left):
    study.submit(partition="closed")
    result = study.path / "slurm" / f"{study.jobs()[0]}_0_result.pkl"
    result.write_bytes(pickle.dumps(left))
    pauses = itertools.count()
    study.submit(lambda: next(pauses) == 3)
    result.write_bytes(pickle.dumps(("success", JobOutcome("done"))))
    assert study.perform() == [None]
