"""Runs a study's jobs as a SLURM array, through submitit. The jobs outlive the process that submitted them."""

import contextlib
import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rpe_jax._cores import usable_cores
from rpe_jax._errors import RunError, UsageError, require_extra
from rpe_jax._files import make_folder, write_json
from rpe_jax.study.config import StudyConfig
from rpe_jax.study.execution import slurm
from rpe_jax.study.execution.jobs import Job, JobOutcome
from rpe_jax.study.execution.pool import CPU_SLOT, GPU_SLOT, Pool, WorkerSlot, find_accelerators
from rpe_jax.study.folder import read_optional
from rpe_jax.training import Interrupted, stop_requests

logger = logging.getLogger("rpe_jax")
_WARNING_SECONDS = 90  # between SLURM's warning and the time limit
_SECONDS_TO_SAVE = 60
_MOST_TIMEOUTS = 20
_LACKS_GPUS = re.compile(r"generic resource|\bgres\b|node configuration is not available", re.IGNORECASE)
_NO_GPU = "The job holds a GPU, but JAX finds none. Install the cuda extra where the jobs run, or use --gpus 0."


class ArrayTask:
    """One element of the array. It watches a worker process, so that it can requeue even while that is busy."""

    def __init__(self, job: Job, slot: WorkerSlot) -> None:
        self.job = job
        self.slot = slot
        self._pool: Pool | None = None

    def __call__(self) -> JobOutcome:
        from submitit import JobEnvironment

        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.setLevel(logging.INFO)
        with contextlib.suppress(Interrupted):
            return self._perform()
        # SLURM does not requeue a job that ends in its grace time, under PreemptMode=CANCEL or at its time limit.
        if slurm.own_status().evicted:
            signal.raise_signal(signal.Signals[f"SIG{JobEnvironment.USR_SIG}"])  # calls `checkpoint`
        raise SystemExit(128 + signal.SIGTERM)

    def _perform(self) -> JobOutcome:
        with stop_requests() as stop:
            lacks_gpu = self.slot == GPU_SLOT and find_accelerators()[0] != "gpu"
        if stop():  # which has also ended the search for a GPU
            raise Interrupted("Stopped.")
        if lacks_gpu:
            self.job.record(outcome := JobOutcome(error=_NO_GPU))
            return outcome
        with Pool([self.slot]) as self._pool:
            ((_, outcome),) = self._pool.run([self.job])
        return outcome

    def checkpoint(self) -> Any:
        """Submitit calls this at a pre-emption or near the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        for worker in self._pool.workers.values() if self._pool else ():
            worker.stop()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(_SECONDS_TO_SAVE)
        status = slurm.own_status()
        if not status.running and not status.evicted:  # to requeue it would undo a scancel
            raise SystemExit(128 + signal.SIGTERM)
        return DelayedSubmission(ArrayTask(self.job, self.slot))


class Cluster:
    """Submits jobs and waits for them. A job that an earlier call left in the queue is awaited, not submitted again."""

    def __init__(self, config: StudyConfig, study: Path) -> None:
        require_extra("submitit", "slurm")
        self.on_slurm = config.executor == "slurm"
        if self.on_slurm:
            slurm.require_slurm()
        self.config = config
        self.queue = slurm.SlurmQueue()
        self.folder = study.absolute() / "slurm"
        if re.search(r"[%\\'\n]", str(self.folder)):
            raise UsageError(f"SLURM cannot log to {self.folder}. Choose a folder with no %, \\ or ' in its path.")
        gpus = int(self.on_slurm) if config.gpus is None else config.gpus
        self.slot = GPU_SLOT if gpus else CPU_SLOT
        minutes = slurm.minutes_of(config.time or "60")
        self.parameters: dict[str, Any] = {"timeout_min": minutes, "gpus_per_node": gpus}
        if self.on_slurm:
            self.parameters = {
                "job_name": "rpe-jax",
                "time": minutes,
                "partition": config.partition,
                "account": config.account,
                "gpus_per_node": gpus or None,
                "cpus_per_task": 4 * gpus or 1,
                "mem": config.memory_gb and f"{config.memory_gb}G",
                "array_parallelism": config.workers or 256,
                "signal_delay_s": min(_WARNING_SECONDS, 20 * minutes),
            }

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        """Yield each job as it ends. A signal ends the waiting, and leaves SLURM's jobs running."""
        make_folder(self.folder)
        live = self._adopt(jobs)
        waiting = [job for job in jobs if job.key not in live]
        by_key = {job.key: job for job in jobs}
        # Submitit's local executor has no queue, and would start every job at once.
        room = len(jobs) if self.on_slurm else self.config.workers or usable_cores()
        with stop_requests() as stop:
            while (waiting or live) and not stop():
                batch, waiting = waiting[: room - len(live)], waiting[room - len(live) :]
                if batch:
                    live |= self._submit(batch, _arrays_of(live))
                for key in [key for key, handle in live.items() if self._has_ended(handle) and not stop()]:
                    yield by_key[key], self._outcome(by_key[key], live.pop(key))
                time.sleep(0.2)
        if stop():
            arrays = " ".join(_arrays_of(live))
            for handle in () if self.on_slurm else live.values():
                with contextlib.suppress(OSError):
                    os.kill(int(handle.job_id), signal.SIGTERM)
            going = f"The jobs go on; `scancel {arrays}` ends them. " if self.on_slurm and live else ""
            raise Interrupted(f"Stopped. {going}Run the same command to go on.", stop.signal_number or signal.SIGINT)

    def _adopt(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Return handles on the jobs that an earlier call left in the queue."""
        from submitit import SlurmJob

        earlier = read_optional(self.folder / "jobs.json") or {}
        ids = {job.key: earlier[job.key] for job in jobs if job.key in earlier}
        if not self.on_slurm or not ids:
            return {}
        try:
            queued = self.queue.live_jobs()
        except RunError as error:
            raise RunError(f"{error} Earlier jobs may be in the queue, so none was submitted. Try again.") from error
        live = {key: SlurmJob(self.folder, job_id) for key, job_id in ids.items() if job_id in queued}
        for handle in live.values():
            self.queue.watch(handle.job_id)
        if live:
            logger.info("Waiting for %d jobs that are already in the queue.", len(live))
        return live

    def _submit(self, jobs: list[Job], earlier: list[str]) -> dict[str, Any]:
        """Submit arrays of a size that the cluster takes. With a limit on workers, each waits for the earlier ones."""
        size = slurm.max_array_size() if self.on_slurm else len(jobs)
        submitted: dict[str, Any] = {}
        for start in range(0, len(jobs), size):
            array = jobs[start : start + size]
            flags: dict[str, Any] = {"requeue": True}
            if self.config.workers is not None and earlier:
                flags["dependency"] = ":".join(["afterany", *earlier])
            handles = dict(zip([job.key for job in array], self._submit_array(array, flags), strict=True))
            ids = {key: handle.job_id for key, handle in handles.items()}
            write_json(self.folder / "jobs.json", (read_optional(self.folder / "jobs.json") or {}) | ids)
            for job_id in ids.values():
                self.queue.watch(job_id)
            earlier = _arrays_of(handles)
            logger.info("Submitted job %s. Its logs are in %s.", earlier[0], self.folder)
            submitted |= handles
        return submitted

    def _submit_array(self, jobs: list[Job], flags: dict[str, Any]) -> list[Any]:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        kind = submitit.SlurmExecutor if self.on_slurm else submitit.LocalExecutor
        executor = kind(self.folder, max_num_timeout=_MOST_TIMEOUTS)
        executor.update_parameters(**{name: value for name, value in self.parameters.items() if value is not None})
        if self.on_slurm:
            executor.update_parameters(additional_parameters=flags)
        try:
            with slurm.submission_environment(self.config):
                return executor.submit_array([ArrayTask(job, self.slot) for job in jobs])
        except (FailedJobError, FailedSubmissionError) as error:
            if self.slot == GPU_SLOT and _LACKS_GPUS.search(str(error)) and "Memory" not in str(error):
                raise UsageError(
                    f"sbatch refused the jobs, which ask for GPUs: {str(error).strip().rstrip('.')}. Name a "
                    "--partition that has enough, or add --gpus 0 to train on CPUs."
                ) from error
            raise RunError(f"sbatch refused the jobs: {error}") from error

    def _has_ended(self, handle: Any) -> bool:
        if not self.on_slurm:
            return handle.done()
        # A failure may be the work of the signal that requeues the job, so then the queue decides. Submitit's own
        # answer would come from sacct, and takes a suspended job for a failed one.
        result = _result_of(handle)
        succeeded = isinstance(result, JobOutcome) and result.error is None
        return succeeded or self.queue.has_ended(handle.job_id)

    def _outcome(self, job: Job, handle: Any) -> JobOutcome:
        """Return the job's own outcome, or record that it was cancelled, ran out of memory or lost its node."""
        result = _result_of(handle)
        if isinstance(result, JobOutcome):
            return result
        state = self.queue.ending(handle.job_id) if self.on_slurm else handle.state
        ended = "ended" if state is None else f"ended as {state},"
        failure = f"Job {handle.job_id} {ended} with no result. Its logs are in slurm/."
        if result is not None and "timed-out too many times" in result:
            failure = f"Job {handle.job_id} reached its time limit {_MOST_TIMEOUTS + 1} times. Raise --time."
        outcome = JobOutcome(error=failure, traceback=result)
        job.record(outcome)
        return outcome


def _result_of(handle: Any) -> JobOutcome | str | None:
    """Return a job's outcome, the traceback of an error around it, or None if it has left neither."""
    try:
        _, content = pickle.loads(handle.paths.result_pickle.read_bytes())
    except FileNotFoundError:
        return None
    return content


def _arrays_of(handles: dict[str, Any]) -> list[str]:
    return sorted({slurm.array_of(handle.job_id) for handle in handles.values()})
