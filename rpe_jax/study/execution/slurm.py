"""SLURM's commands: what they say of the queue and of one job, and the environment variables that mislead them."""

import contextlib
import logging
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from rpe_jax._errors import RunError, UsageError
from rpe_jax.study.config import StudyConfig

logger = logging.getLogger("rpe_jax")
SECONDS_BETWEEN_QUERIES = 10.0
_COMMAND_SECONDS = 120
_DEFAULT_ARRAY_SIZE = 1001
# In any other state, one that a later SLURM adds included, a job may still run.
_ENDED = ("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED")
_ENDED += ("REVOKED", "TIMEOUT")
# States and reasons with which a job stays in the queue until somebody acts.
_HELD = re.compile(r"_HOLD|SPECIAL_EXIT|held", re.IGNORECASE)
_BLOCKED = re.compile(r"Partition|Invalid|Max\w+PerJob|BadConstraints")
# Sbatch prefers these variables to the lines of its script.
_OVERRIDES = {
    "partition": ("SBATCH_PARTITION",),
    "account": ("SBATCH_ACCOUNT",),
    "time": ("SBATCH_TIMELIMIT",),
    "gpus": ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE"),
    "memory_gb": ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"),
}
_HOW_TO_CONNECT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmQueue:
    """The user's jobs, as `squeue` shows them. `sacct` is only asked for a reason, since a cluster need not have it."""

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._absences: dict[str, int] = {}  # for each watched job, the latest answers in a row without it
        self._warnings: set[str] = set()
        self._asked = -math.inf

    def live_jobs(self) -> set[str]:
        """Return the ids of the jobs that may still run, or raise a RunError."""
        command = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%T|%r"]
        self._asked = time.monotonic()
        output = _output_of([*command, f"--user={os.getuid()}"])
        live = set()
        for job, state, reason in re.findall(r"(?m)^\s*(\S+?)\|([A-Z_]+)\|(.*)", output):
            self._states[job] = state
            if state not in _ENDED:
                live.add(job)
                self._warn_if_stuck(job, state, reason)
        return live

    def watch(self, job: str) -> None:
        self._absences[job] = 0

    def has_ended(self, job: str) -> bool:
        """Tell whether a watched job has left the queue for good.

        One answer is not enough: a job passes through an ending as it is requeued, and its files reach this node late.
        """
        if time.monotonic() - self._asked >= SECONDS_BETWEEN_QUERIES:
            self._count_absences()
        return self._absences[job] >= 3

    def ending(self, job: str) -> str | None:
        """Return the state in which a job ended, if SLURM still knows it."""
        if self._states.get(job) in _ENDED:
            return self._states[job]
        try:
            output = _output_of(["sacct", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={job}"])
        except RunError:
            return None
        return dict(re.findall(r"(?m)^(\S+?)\|([A-Z_]+)", output)).get(job)

    def _count_absences(self) -> None:
        try:
            live = self.live_jobs()
        except RunError as error:  # a busy controller says nothing about the jobs
            logger.warning("%s Still waiting.", error)
            return
        for job in self._absences:
            self._absences[job] = 0 if job in live else self._absences[job] + 1

    def _warn_if_stuck(self, job: str, state: str, reason: str) -> None:
        if job not in self._absences:
            return
        array = array_of(job)
        if _HELD.search(f"{state} {reason}"):
            warning = f"Job {array} is held ({reason}). `scontrol release {array}` lets it run."
        elif _BLOCKED.match(reason):
            warning = f"Job {array} cannot start ({reason}). To submit it with other options, first `scancel {array}`."
        else:
            return
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)


class JobStatus(NamedTuple):
    """What a job needs to know of itself after a signal. One that SLURM is ending no longer counts as running."""

    running: bool = True
    evicted: bool = False  # by a pre-emption or its time limit


def own_status() -> JobStatus:
    from submitit import JobEnvironment

    environment = JobEnvironment()
    if environment.cluster != "slurm":
        return JobStatus()
    try:
        output = _output_of(["scontrol", "show", "job", environment.job_id])
    except RunError:
        return JobStatus()
    eviction = re.search(r"PreemptTime=(?!None)|Reason=TimeLimit", output)
    return JobStatus(running="JobState=RUNNING" in output, evicted=eviction is not None)


def array_of(job: str) -> str:
    """Return the id of a job's array, or its own if it is in none."""
    return job.partition("_")[0]


@contextlib.contextmanager
def submission_environment(config: StudyConfig) -> Iterator[None]:
    """Hide the variables that would overrule the study's options, and those of a job in which the study itself runs."""
    names = [name for option in _OVERRIDES if getattr(config, option) is not None for name in _OVERRIDES[option]]
    if "SLURM_JOB_ID" in os.environ:
        names += [name for name in os.environ if name.startswith(("SLURM_", "SRUN_")) and name not in _HOW_TO_CONNECT]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def require_slurm() -> None:
    for command in ("sbatch", "srun", "squeue"):
        if shutil.which(command) is None:
            raise UsageError(
                f"There is no {command} here. Run this on a login node, or try it with --executor submitit-local."
            )


def max_array_size() -> int:
    """Return the most jobs that one array may have."""
    try:
        settings = _output_of(["scontrol", "show", "config"])
    except RunError:
        return _DEFAULT_ARRAY_SIZE
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", settings)
    return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_SIZE))


def minutes_of(text: str) -> int:
    """Read a time limit in any of sbatch's forms, rounded up."""
    found = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if found:
        days, clock = found.groups()
        numbers = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
        seconds = 86400 * int(days or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False))
        if seconds:
            return math.ceil(seconds / 60)
    raise UsageError(f"time must be above 0, as minutes, hours:minutes:seconds or days-hours, got {text!r}.")


def _output_of(command: list[str]) -> str:
    # With a user's own filter, such as SQUEUE_PARTITION, jobs would seem to have ended.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_COMMAND_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} did not answer: {error}.") from error
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip().rstrip('.') or done.returncode}.")
    return done.stdout
