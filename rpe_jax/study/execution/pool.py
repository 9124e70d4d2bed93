"""This machine's worker processes, from both sides: which cores or GPU each one gets, and which job it takes next."""

import collections
import contextlib
import json
import logging
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from rpe_jax._cores import core_ids
from rpe_jax._memory import host_memory
from rpe_jax.engine import may_have_accelerator
from rpe_jax.study.execution.jobs import Job, JobOutcome, RunJob
from rpe_jax.training import Interrupted, stop_requests, use_compile_cache

logger = logging.getLogger("rpe_jax")

_WORKER_BYTES = 2 << 30  # a worker's compiler and model, beside its data
# One device and one thread, however many workers there are, so that their number never changes a result.
_ONE_THREAD = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# The caller, a notebook perhaps, or a second worker may be using the same GPU.
_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Pins the process before any library counts the cores, and takes both pipes away from the standard streams. Users' code
# may print, and on Windows importing NumPy or SciPy deadlocks while a thread reads standard input (numpy issue 24290).
_BOOTSTRAP = """
import gc, json, os, signal, sys
gc.set_threshold(100_000)  # as in the commands
signal.signal(signal.SIGINT, signal.SIG_DFL)
if hasattr(signal, "SIGUSR2"):
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
cores, sys.path[:] = json.loads(sys.argv[1])
if cores:
    os.sched_setaffinity(0, cores)
events = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
requests = os.fdopen(os.dup(0), "rb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
import numpy, scipy.linalg
from rpe_jax.study.execution.pool import serve
serve(requests, events)
"""


class WorkerSlot(NamedTuple):
    """A worker's own environment variables, and the cores that it is pinned to, if any."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()


CPU_SLOT = WorkerSlot(_ONE_THREAD)
GPU_SLOT = WorkerSlot({})  # SLURM shows a job only its own GPUs


def next_job(waiting: Sequence[Job], own: str | None, taken: Iterable[str | None]) -> Job:
    """More of what a worker has compiled; else a group that nobody has begun; else help with the longest queue."""
    left, busy = collections.Counter(job.group for job in waiting), collections.Counter(taken)
    return min(
        waiting, key=lambda job: (job.group != own, busy[job.group] > 0, -left[job.group] / (busy[job.group] + 1))
    )


class Pool:
    """Workers start when there is work for them, and last until the pool is closed."""

    def __init__(self, slots: list[WorkerSlot]) -> None:
        self.slots = slots
        self.workers: dict[int, Worker] = {}
        self.events: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shrink(0)

    def shrink(self, count: int) -> None:
        """End all workers but this many. Those that have compiled the most stay."""
        for index in sorted(self.workers, key=lambda index: -len(self.workers[index].run_groups))[count:]:
            self.workers.pop(index).close()

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobOutcome]]:
        """Yield each job as it ends. At SIGINT or SIGTERM, wait for the checkpoints and raise `Interrupted`."""
        waiting = list(jobs)
        with stop_requests() as stop:
            while (waiting and not stop()) or any(worker.job for worker in self.workers.values()):
                if stop():
                    for worker in self.workers.values():
                        worker.stop()
                else:
                    self._assign(waiting)
                try:
                    worker, content = self.events.get(timeout=0.1)
                except queue.Empty:
                    continue
                if content is None:
                    self.workers = {index: other for index, other in self.workers.items() if other is not worker}
                    worker.close()
                    content = None if stop() else worker.crash_outcome()
                job = worker.job
                if job is None or content is None:
                    continue
                if isinstance(content, JobOutcome):
                    worker.job = None
                    job.record(content)
                    yield job, content
                else:
                    logger.log(content[0], "%s: %s", job.name, content[1])
        if stop():
            raise Interrupted("Stopped. Run the same command to go on.", stop.signal_number or signal.SIGINT)

    def _assign(self, waiting: list[Job]) -> None:
        for index in sorted(range(len(self.slots)), key=lambda index: index not in self.workers):
            if waiting and index not in self.workers:
                self.workers[index] = Worker(self.slots[index], self.events)
            if waiting and (worker := self.workers[index]).job is None:
                job = next_job(waiting, worker.group, [other.group for other in self.workers.values() if other.job])
                waiting.remove(job)
                worker.start(job)


def local_slots(workers: int | None, data_bytes: int) -> list[WorkerSlot]:
    """One slot a GPU or, without any, one a core. `workers` sets another number."""
    platform, count = find_accelerators()
    if platform == "gpu":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(count)))
        on_demand = {name: os.environ.get(name, value) for name, value in _ON_DEMAND.items()}
        return [WorkerSlot(on_demand | {"CUDA_VISIBLE_DEVICES": names[i % count]}) for i in range(workers or count)]
    if platform != "cpu":  # a TPU belongs to one process
        return [WorkerSlot({})] * (workers or 1)
    cores = core_ids()
    workers = workers or max(1, int(min(len(cores), _core_quota(), host_memory() / (_WORKER_BYTES + 2 * data_bytes))))
    if not hasattr(os, "sched_getaffinity") or workers > len(cores):
        return [CPU_SLOT] * workers
    # With cores to spare, a worker may move among its share, and so out of the way of other programs.
    return [WorkerSlot(_ONE_THREAD, tuple(cores[index::workers])) for index in range(workers)]


def find_accelerators() -> tuple[str, int]:
    """JAX's default platform and its number of devices, as another process sees them."""
    if not may_have_accelerator():
        return "cpu", 1
    code = "import jax; print(jax.default_backend(), jax.local_device_count())"
    done = subprocess.run([sys.executable, "-Pc", code], env=os.environ | _ON_DEMAND, stdout=subprocess.PIPE, text=True)
    if done.returncode:  # JAX has said why on standard error. A worker left to itself will report it too.
        return "unknown", 1
    platform, count = done.stdout.split()[-2:]
    return platform, int(count)


def _core_quota() -> float:
    """A container may see more cores than it is allowed to keep busy."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    return math.inf


class WorkerEvent(NamedTuple):
    """A worker's log line as (level, text), the `JobOutcome` of its job, or None when the process has ended."""

    worker: "Worker"
    content: tuple[int, str] | JobOutcome | None


class Worker:
    """The study's handle on a worker process. Jobs go to its standard input, and events come back on its output.

    It is a fresh interpreter, not a `multiprocessing` child, so it never imports the caller's script again. The study's
    own process never starts a JAX backend, so it holds no GPU memory.
    """

    def __init__(self, slot: WorkerSlot, events: "queue.SimpleQueue[WorkerEvent]") -> None:
        self.job: Job | None = None
        self.group: str | None = None
        self.run_groups: set[str] = set()
        self.stopping = False
        command = [sys.executable, "-Puc", _BOOTSTRAP, json.dumps([slot.cores, list(map(str, sys.path))])]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | slot.environment)
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def _listen(self, events: "queue.SimpleQueue[WorkerEvent]") -> None:
        assert self.process.stdout is not None
        with self.process.stdout as stream:
            _receive(stream, lambda content: events.put(WorkerEvent(self, content)))
        self.process.wait()
        events.put(WorkerEvent(self, None))

    def start(self, job: Job) -> None:
        assert self.process.stdin is not None
        self.job, self.group = job, job.group
        if isinstance(job, RunJob):
            self.run_groups.add(job.group)
        with contextlib.suppress(OSError):  # if it has died, an event says so
            _send(self.process.stdin, job)

    def stop(self) -> None:
        """Ask it to save a checkpoint and end. Only once, since a second signal would end it at once."""
        if not self.stopping:
            self.stopping = True
            self.process.terminate()

    def close(self) -> None:
        assert self.process.stdin is not None
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def crash_outcome(self) -> JobOutcome:
        """The outcome of the job during which the process ended."""
        status = self.process.wait()
        if status >= 0:
            return JobOutcome(error=f"The worker process exited with status {status}.")
        hint = " The machine may have run out of memory: try fewer --workers." if status == -9 else ""
        return JobOutcome(
            error=f"The worker process was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
        )


def serve(requests: IO[bytes], events: IO[bytes]) -> None:
    """Perform jobs for as long as the study's process lives."""
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    lock = threading.Lock()

    def listen() -> None:
        try:
            _receive(requests, jobs.put)
        finally:
            os._exit(1)  # the pipe closes however the study dies, and this frees the run's lock for its restart

    def reply(content: object) -> None:
        with lock, contextlib.suppress(OSError):
            _send(events, content)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply((record.levelno, record.getMessage()))

    threading.Thread(target=listen, daemon=True).start()
    logger = logging.getLogger("rpe_jax")
    logger.addHandler(Forward())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    use_compile_cache()
    while True:
        job = jobs.get()
        try:
            reply(JobOutcome(job.perform()))
        except Exception as error:
            reply(JobOutcome.of(error))
        except SystemExit as error:
            os._exit(error.code if isinstance(error.code, int) else 1)
        except KeyboardInterrupt as stop:  # training has saved its checkpoint
            reply((logging.INFO, str(stop).removesuffix(" Run the same command to go on.")))
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)


def _send(stream: IO[bytes], content: object) -> None:
    stream.write(pickle.dumps(content))
    stream.flush()


def _receive(stream: IO[bytes], deliver: Callable[[Any], None]) -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            deliver(pickle.load(stream))
