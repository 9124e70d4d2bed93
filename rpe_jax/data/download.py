"""Verified downloads that cannot hang.

The download manager of tensorflow-datasets has no time-out, retries a dead host for minutes, and works in
threads that cannot be stopped. So a short probe goes first, and the manager runs in a process of its own,
which is ended when no more bytes arrive.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rpe_jax._errors import UsageError

PROBE_SECONDS = 5.0  # for the name look-up, any proxy, the connection and the first bytes together
START_SECONDS = 120.0  # for importing tensorflow-datasets, which is slow on a network file system
STALL_SECONDS = 30.0
_POLL_SECONDS = 0.1
_STAGING = ".partial"

logger = logging.getLogger("rpe_jax")


class DownloadError(UsageError):
    """A host did not deliver a file."""


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """A published file, with the size and checksum that it must have."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_in(self, folder: Path) -> bool:
        """Whether the folder has an intact copy."""
        try:
            with (folder / self.name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except OSError:
            return False


def download(files: Sequence[RemoteFile], folder: Path) -> None:
    """Make the folder hold an intact copy of every file. If it does already, nothing is asked or written."""
    missing = [file for file in files if not file.is_in(folder)]
    if not missing:
        return
    _probe(missing[0].url)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _only_downloader(folder):
            if missing := [file for file in missing if not file.is_in(folder)]:
                _fetch(missing, folder)
    except OSError as error:
        raise UsageError(
            f"Cannot download into {folder}: {error.strerror or error}. "
            "Set RPE_JAX_CACHE_DIR to a writable folder with free space."
        ) from error


def _probe(url: str) -> None:
    """Fail quickly unless the file's first bytes arrive, by the proxies and certificates of the download."""
    import requests

    outcome: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=2 * PROBE_SECONDS) as response:
                if response.status_code != 200:
                    outcome.put(f"answered with HTTP status {response.status_code}")
                    return
                next(response.iter_content(2**13), None)
            outcome.put(None)
        except Exception as error:
            route = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
            outcome.put(f"cannot be reached{route} ({_root_cause(error)})")

    # No socket time-out covers a name look-up. A daemon thread can be left behind in one.
    threading.Thread(target=ask, daemon=True).start()
    try:
        fault = outcome.get(timeout=PROBE_SECONDS)
    except queue.Empty:
        fault = f"did not answer within {PROBE_SECONDS:g} s"
    if fault:
        raise DownloadError(f"{url} {fault}")


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)


class _Activity:
    """How many bytes lie under a folder, and for how long that has been so."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.size, self.changed = folder, -1, time.monotonic()

    def idle_seconds(self) -> float:
        with contextlib.suppress(FileNotFoundError):  # a file was moved while being counted
            size = sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())
            if size != self.size:
                self.size, self.changed = size, time.monotonic()
        return time.monotonic() - self.changed


@contextlib.contextmanager
def _only_downloader(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, waiting for another holder for as long as it makes progress."""
    import filelock

    lock, activity, announced = filelock.FileLock(folder / ".lock"), _Activity(folder), False
    while True:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=_POLL_SECONDS)
            break
        if not announced:
            logger.info("Waiting for another process that is downloading into %s.", folder)
            announced = True
        if activity.idle_seconds() > START_SECONDS + STALL_SECONDS:
            raise DownloadError(f"another process is downloading into {folder} and has stopped")
    try:
        yield
    finally:
        lock.release()


def _fetch(files: Sequence[RemoteFile], folder: Path) -> None:
    """Run the worker. A file gets its final name only after it has been verified."""
    for file in files:
        if (folder / file.name).exists():
            logger.warning("%s has the wrong checksum and is downloaded again.", folder / file.name)
            (folder / file.name).unlink()
    total = sum(file.size for file in files)
    logger.info("Downloading %d MB into %s.", math.ceil(total / 1e6), folder)
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a killed download left
    staging.mkdir(exist_ok=True)
    job = {
        "staging": str(staging),
        "started": str(staging / "started"),
        "files": [{**dataclasses.asdict(file), "target": str(folder / file.name)} for file in files],
    }
    # -P keeps this package's modules from shadowing others in the worker.
    command = [sys.executable, "-P", str(Path(__file__).with_name("_download_worker.py")), json.dumps(job)]
    try:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as worker:
            try:
                with _progress_bar(total) as show:
                    _watch(worker, files, folder, show)
            finally:
                worker.kill()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _watch(
    worker: subprocess.Popen[bytes], files: Sequence[RemoteFile], folder: Path, show: Callable[[int], None]
) -> None:
    """Return when the worker has succeeded, and raise when it fails, stalls or receives too much."""
    deadline = time.monotonic() + START_SECONDS
    while worker.poll() is None and not (folder / _STAGING / "started").exists():
        if time.monotonic() > deadline:
            raise DownloadError(f"tensorflow-datasets did not start within {START_SECONDS:g} s")
        time.sleep(_POLL_SECONDS)
    activity = _Activity(folder / _STAGING)
    while worker.poll() is None:
        waiting = [file for file in files if not (folder / file.name).exists()]
        url = (waiting or files)[0].url
        if activity.idle_seconds() > STALL_SECONDS:
            raise DownloadError(f"{url} sent nothing for {STALL_SECONDS:g} s")
        if activity.size > sum(file.size for file in files) + 2**20:
            raise DownloadError(f"{url} is larger than the published file")
        show(activity.size + sum(file.size for file in files if file not in waiting))
        time.sleep(_POLL_SECONDS)
    if worker.returncode:
        output = worker.stdout.read().decode(errors="replace") if worker.stdout else ""
        raise DownloadError(output.rpartition("\n")[2] or f"the download ended with code {worker.returncode}")


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("Downloading", total=total)
        yield lambda done: progress.update(task, completed=min(done, total))
