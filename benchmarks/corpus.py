"""Time and memory against the size of a text: `python -m benchmarks.corpus --help`."""

import concurrent.futures
import dataclasses
import logging
import multiprocessing
import os
import string
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.machine import peak_memory
from rpe_jax._errors import UsageError
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import load_dataset
from rpe_jax.training import ExperimentConfig, run_experiment

logger = logging.getLogger("rpe_jax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Write random texts, then read each and make a whole run of a few steps on it, in a fresh process."""

    megabytes: tuple[int, ...] = (100, 1000)
    """The size of each text. With its cache, it takes twice that of the temporary folder's disk."""
    steps: int = 20
    """Train steps."""
    depth: int | None = None
    """The model's blocks. Default: the preset's."""
    json: bool = False
    """Print JSON instead of a table."""

    def __post_init__(self) -> None:
        if min(self.megabytes, default=0) < 1:
            raise UsageError("Give at least one size, each of 1 or more.")


def _write(path: Path, megabytes: int) -> None:
    """The same megabyte again and again. The reader does not look for repeats."""
    alphabet = np.frombuffer(f"{string.ascii_letters} .,\n".encode(), np.uint8)
    block = np.random.default_rng(0).choice(alphabet, 10**6).tobytes()
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(block)


def _trial(text: Path, steps: int, depth: int | None) -> dict[str, Any]:
    """Times are of the CPU, over all threads, so that other programs and the disk do not count."""
    os.environ["RPE_JAX_CACHE_DIR"] = str(text.parent / "cache")
    prepare_jax()
    start = time.process_time()
    load_dataset(text)
    encoded = time.process_time()
    dataset = load_dataset(text)
    opened = time.process_time()
    dataset.fingerprint  # noqa: B018 - a run needs it, whether the text was encoded or opened
    hashed = time.process_time()
    config = ExperimentConfig(max_steps=steps, depth=depth, out=text.parent / "run")
    run_experiment(config, dataset=dataset, progress=False)
    return {
        "encoding_seconds": encoded - start,
        "opening_seconds": opened - encoded,
        "fingerprint_seconds": hashed - opened,
        "run_seconds": time.process_time() - hashed,
        "peak_bytes": peak_memory(),
    }


def run(arguments: Arguments) -> int:
    rows = []
    spawn = multiprocessing.get_context("spawn")
    for megabytes in arguments.megabytes:
        logger.info("Writing and reading %s MB", f"{megabytes:,}")
        with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            text = Path(folder, "text.txt")
            _write(text, megabytes)
            rows.append({"megabytes": megabytes} | pool.submit(_trial, text, arguments.steps, arguments.depth).result())
    if arguments.json:
        print_json(rows)
        return 0
    cells = []
    for row in rows:
        times = [f"{row[f'{step}_seconds']:.2f}" for step in ("encoding", "opening", "fingerprint", "run")]
        cells.append((f"{row['megabytes']:,}", *times, f"{row['peak_bytes'] / 1e6:,.0f}"))
    headers = ("MB", "Encoding, s", "Opening, s", "Fingerprint, s", "Run, s", "Peak, MB")
    print_table("Texts, in CPU time", headers, cells)
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.corpus", Arguments, run))
