"""Time and memory against the number of picture files: `python -m benchmarks.pictures --help`."""

import concurrent.futures
import dataclasses
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.machine import peak_memory
from rpe_jax._errors import UsageError
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import load_dataset
from rpe_jax.training import ExperimentConfig, run_experiment

logger = logging.getLogger("rpe_jax")
_CLASSES = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Write folders of 32 x 32 colour PNG files, then decode each and train on it for an epoch in a fresh process."""

    counts: tuple[int, ...] = (50_000, 500_000)
    """Pictures in each folder. Each takes about 7 kB of the temporary folder's disk, with its cache."""
    json: bool = False
    """Print JSON instead of a table."""

    def __post_init__(self) -> None:
        if min(self.counts, default=0) < 100:
            raise UsageError("Give at least one count, each of 100 or more.")


def _write(root: Path, count: int) -> None:
    """A thousand different pictures, again and again. The reader does not look for repeats."""
    rng, files = np.random.default_rng(0), []
    for index in range(1000):
        pixels = rng.integers(0, 60, (32, 32, 3), np.uint8) + np.uint8(20 * (index % _CLASSES))
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    for label in range(_CLASSES):
        (folder := root / str(label)).mkdir(parents=True)
        for index in range(label, count, _CLASSES):
            (folder / f"{index}.png").write_bytes(files[index % len(files)])


def _trial(folder: Path) -> dict[str, Any]:
    os.environ["RPE_JAX_CACHE_DIR"] = str(folder / "cache")
    prepare_jax()
    clock = [time.perf_counter()]
    for _ in ("decoding", "from the cache"):
        load_dataset(folder / "pictures")
        clock.append(time.perf_counter())
    config = ExperimentConfig(data=str(folder / "pictures"), patch_size=8, epochs=1, out=folder / "run")
    result = run_experiment(config, progress=False)
    return {
        "first_load_seconds": clock[1] - clock[0],
        "cached_load_seconds": clock[2] - clock[1],
        "epoch_seconds": result["train_seconds"],
        "test_accuracy": result["test_accuracy"],
        "peak_bytes": peak_memory(),
    }


def run(arguments: Arguments) -> int:
    rows, spawn = [], multiprocessing.get_context("spawn")
    for count in arguments.counts:
        logger.info("Writing and reading %s pictures", f"{count:,}")
        with tempfile.TemporaryDirectory() as folder, concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
            _write(Path(folder, "pictures"), count)
            rows.append({"pictures": count} | pool.submit(_trial, Path(folder)).result())
    if arguments.json:
        print_json(rows)
        return 0
    times = ("first_load_seconds", "cached_load_seconds", "epoch_seconds")
    cells = [(f"{r['pictures']:,}", *(f"{r[key]:.1f}" for key in times), f"{r['peak_bytes'] / 1e6:,.0f}") for r in rows]
    print_table("Picture folders", ("Pictures", "First load, s", "From the cache, s", "Epoch, s", "Peak, MB"), cells)
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.pictures", Arguments, run))
