"""A script that fetches and verifies files with tensorflow-datasets; `download.py` starts and watches it.

Its one argument is JSON: `staging`, a folder to work in; `started`, a file to create before the first
request; and `files`, each with `url`, `size`, `sha256` and `target`. A fault goes to standard output.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any


def _fetch(job: dict[str, Any]) -> str | None:
    """Put each verified file at its target, and return the first fault."""
    from tensorflow_datasets.core.download import checksums, download_manager
    from tensorflow_datasets.core.utils import Size

    manager = download_manager.DownloadManager(
        download_dir=job["staging"],
        url_infos={
            file["url"]: checksums.UrlInfo(size=Size(file["size"]), checksum=file["sha256"], filename=None)
            for file in job["files"]
        },
        force_checksums_validation=True,
    )
    Path(job["started"]).touch()
    for file in job["files"]:
        try:
            Path(manager.download(file["url"])).replace(file["target"])
        except download_manager.NonMatchingChecksumError:
            return f"{file['url']} arrived with the wrong checksum and was discarded"
        except Exception as error:
            return f"{file['url']} failed ({error})"
    return None


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, as it does even after SIGKILL
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        fault = _fetch(json.loads(sys.argv[1]))
    except Exception as error:
        fault = f"tensorflow-datasets could not start ({type(error).__name__}: {error})"
    if fault:
        os.write(1, f"\n{' '.join(fault.split())[:1000]}".encode(errors="replace"))
    os._exit(1 if fault else 0)  # an ordinary exit would wait for the download manager's threads


if __name__ == "__main__":
    _main()
