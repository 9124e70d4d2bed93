"""Finds a published data set: in the data folder, else in the cache, else at its host."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from rpe_jax._cache import cache_folder
from rpe_jax._errors import UsageError

PROBE_SECONDS = 5.0  # for the name look-up, any proxy, the connection and the first bytes together
STALL_SECONDS = 30.0
RETRY_PAUSES = (0.5, 2.0, 8.0)  # seconds, between attempts that bring no new bytes
_CHUNK_BYTES = 2**13

logger = logging.getLogger("rpe_jax")


class DownloadError(UsageError):
    """A host did not deliver a file."""


class RemoteFile(NamedTuple):
    """A published file, with the size and checksum that it must have."""

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_in(self, folder: Path) -> bool:
        """Whether the folder has a copy with the published checksum."""
        try:
            with (folder / self.name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        except OSError:
            return False


@dataclasses.dataclass(frozen=True)
class Published:
    """Loads a data set whose files can be downloaded.

    Attributes:
        name: Its folder, in the data folder and in the cache alike.
        read: Turns that folder into the train and test splits, or into the path of a text.
        holds: Says whether a folder has files of this format directly in it.
        files: What to download.
        torchvision: Where that library keeps it, under its root folder.
    """

    name: str
    read: Callable[[Path], Any]
    holds: Callable[[Path], bool]
    files: tuple[RemoteFile, ...]
    torchvision: str = ""

    def __call__(self, data_dir: Path | None) -> Any:
        try:
            return self.read(self._own_copy(data_dir) or self._cached_copy(data_dir))
        except PermissionError as error:
            raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error

    def _own_copy(self, data_dir: Path | None) -> Path | None:
        if data_dir is None:
            return None
        folder = data_dir / self.name
        if folder.is_dir():
            return folder / "raw" if self.holds(folder / "raw") else folder  # torchvision's, where case is ignored
        if os.path.lexists(folder):
            raise UsageError(f"{folder} is a file or a broken link. It must be the folder of {self.name}.")
        if self.torchvision and self.holds(data_dir / self.torchvision):
            return data_dir / self.torchvision
        if self.holds(data_dir):
            raise UsageError(
                f"The data folder {data_dir} holds a data set's files directly, but {self.name} is read from "
                f"a subfolder called {self.name}. Name the folder above that one, or move the files into it."
            )
        return None

    def _cached_copy(self, data_dir: Path | None) -> Path:
        folder = cache_folder("data") / self.name
        try:
            download(self.files, folder)
        except DownloadError as error:
            absent = "on disk" if data_dir is None else f"in {data_dir}"
            where = (data_dir or Path("DIR")) / self.name
            raise DownloadError(
                f"{self.name} is not {absent} and could not be downloaded: {error}. "
                f"To work offline, put {', '.join(file.name for file in self.files)} into {where}"
                + (" and set RPE_JAX_DATA_DIR or --data-dir to DIR." if data_dir is None else ".")
            ) from error
        if data_dir is not None:
            logger.info("%s has no folder %s; using the downloaded copy in %s.", data_dir, self.name, folder)
        return folder


def download(files: Sequence[RemoteFile], folder: Path) -> None:
    """Make the folder hold an intact copy of every file. If it does already, nothing is asked or written."""
    missing = [file for file in files if not file.is_in(folder)]
    if not missing:
        return
    _probe(missing[0].url)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in missing:
            _retrieve(file, folder)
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
                next(response.iter_content(_CHUNK_BYTES), None)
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


def _retrieve(file: RemoteFile, folder: Path) -> None:
    """Have pooch fetch a file, verify it and move it into place. Pooch's own downloader cannot resume."""
    import pooch

    partial = folder / f"{file.name}.partial"
    resumed = partial.exists()

    def resume(url: str, output_file: str, registry: object) -> None:
        temporary = Path(output_file)
        temporary.unlink()  # only its owner could read it
        with contextlib.suppress(FileNotFoundError):
            partial.replace(temporary)  # by renaming it, so that two processes never append to one file
        temporary.touch()
        try:
            _complete(file, temporary)
        except BaseException:
            if 0 < temporary.stat().st_size < file.size:
                temporary.replace(partial)
            raise

    try:
        pooch.retrieve(file.url, file.sha256, file.name, folder, downloader=cast(Any, resume))
    except DownloadError:
        raise
    except ValueError:
        if not resumed:
            raise DownloadError(f"{file.url} arrived with the wrong checksum and was discarded") from None
        _retrieve(file, folder)  # the fault may be in the earlier bytes


def _complete(file: RemoteFile, path: Path) -> None:
    """Request the missing bytes again and again, for as long as that makes the file longer."""
    import requests

    size = longest = path.stat().st_size
    pauses = list(RETRY_PAUSES)
    while size < file.size:
        fault = "ended early"
        try:
            _append(file, path)
        except requests.RequestException as error:
            fault = f"failed ({_root_cause(error)})"
        size = path.stat().st_size
        if size > longest:
            longest = size
            pauses = list(RETRY_PAUSES)
        elif pauses:
            time.sleep(pauses.pop(0))
        else:
            kept = f"; its first {size:,} bytes are kept for the next try" if size else ""
            raise DownloadError(f"{file.url} {fault}{kept}")


def _append(file: RemoteFile, path: Path) -> None:
    """Make one range request. A host that does not support those sends the whole file."""
    import requests

    from rpe_jax._progress import ProgressBar

    headers = {"Range": f"bytes={path.stat().st_size}-", "Accept-Encoding": "identity"}
    with requests.get(file.url, headers=headers, stream=True, timeout=STALL_SECONDS) as response:
        response.raise_for_status()
        mode = "ab" if response.status_code == requests.codes.partial_content else "wb"
        with path.open(mode) as output, ProgressBar(file.name, file.size, done=output.tell(), in_bytes=True) as bar:
            for chunk in response.iter_content(_CHUNK_BYTES):
                output.write(chunk)
                bar.update(output.tell())
                if output.tell() > file.size:
                    raise DownloadError(f"{file.url} is larger than the published file")
