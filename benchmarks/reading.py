"""Time and memory against the size of tables, series and molecules: `python -m benchmarks.reading --help`."""

import concurrent.futures
import dataclasses
import logging
import multiprocessing
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.machine import peak_memory
from rpe_jax._errors import require_at_least, require_choice
from rpe_jax.cli.entry import run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import load_dataset, unlogged

logger = logging.getLogger("rpe_jax")
Keywords = dict[str, Any]  # of load_dataset
_SMALLEST = 20
_ROUNDS = 10


def _table(rows: int, features: int, length: int) -> pd.DataFrame:
    values = np.random.default_rng(0).normal(size=(rows, features)).round(3)
    ids, times = np.divmod(np.arange(rows), length)
    return pd.DataFrame(values).add_prefix("f").assign(id=ids, time=times, label=ids % 2)


def _write_rows(folder: Path, count: int) -> Keywords:
    _table(count, 10, min(100, count // 10)).to_csv(folder / "table.csv", index=False)
    return {"name": folder / "table.csv"}


def _write_parquet(folder: Path, count: int) -> Keywords:
    _table(count, 10, min(100, count // 10)).to_parquet(folder / "table.parquet")
    return {"name": folder / "table.parquet"}


def _write_columns(folder: Path, count: int) -> Keywords:
    _table(100, count, 5).to_csv(folder / "table.csv", index=False)
    return {"name": folder / "table.csv"}


def _write_files(folder: Path, count: int, ending: str, texts: list[str]) -> Keywords:
    """Write the texts in turn, and a table of labels."""
    (folder / "files").mkdir()
    for index in range(count):
        (folder / f"files/e{index}.{ending}").write_text(texts[index % len(texts)])
    labels = pd.DataFrame({"id": [f"e{index}" for index in range(count)], "label": np.arange(count) % 2})
    labels.to_csv(folder / "labels.csv", index=False)
    return {"name": folder / "files", "labels": folder / "labels.csv"}


def _write_records(folder: Path, count: int) -> Keywords:
    """Each has 400 measurements of 40 variables, at 80 times."""
    rng = np.random.default_rng(0)
    texts = []
    for _ in range(min(count, 199)):
        minutes = np.sort(rng.choice(2880, 80, replace=False)).repeat(5)
        rows = zip(minutes, rng.integers(40, size=400), rng.normal(80, 10, 400), strict=True)
        lines = [f"{minute // 60:02}:{minute % 60:02},v{name},{value:.1f}" for minute, name, value in rows]
        texts.append("\n".join(["Time,Parameter,Value", *lines]))
    return _write_files(folder, count, "txt", texts)


def _write_molecules(folder: Path, count: int) -> Keywords:
    """Each has 18 atoms."""
    texts = []
    for atoms in np.random.default_rng(0).normal(size=(min(count, 199), 18, 3)):
        lines = [f"{'HCNO'[index % 4]} {x:.6f} {y:.6f} {z:.6f}" for index, (x, y, z) in enumerate(atoms)]
        texts.append("\n".join(["18", "", *lines]))
    return _write_files(folder, count, "xyz", texts)


def _write_series(folder: Path, count: int) -> Keywords:
    """Each has 500 steps."""
    series = np.random.default_rng(0).normal(size=(min(count, 199), 500)).round(4)
    texts = [",".join(map(str, values)) for values in series.tolist()]
    lines = [f"{texts[index % len(texts)]}:{index % 2}" for index in range(count)]
    (folder / "series.ts").write_text("\n".join(["@classLabel true 0 1", "@data", *lines]))
    return {"name": folder / "series.ts"}


class _Case(NamedTuple):
    write: Callable[[Path, int], Keywords]
    usual: int


CASES = {
    "csv-rows": _Case(_write_rows, 100_000),
    "csv-columns": _Case(_write_columns, 1_000),
    "parquet-rows": _Case(_write_parquet, 100_000),
    "record-files": _Case(_write_records, 4_000),
    "xyz-files": _Case(_write_molecules, 20_000),
    "ts-series": _Case(_write_series, 1_000),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Write files of a usual size and of a multiple of it, and load each in a fresh process."""

    cases: tuple[str, ...] = tuple(CASES)
    """What grows."""
    factor: int = 10
    """The multiple."""
    against_pandas: bool = False
    """Instead, load a table of 300,000 rows from a CSV file and from a DataFrame, in turns with `pandas.read_csv`."""
    json: bool = False
    """Print JSON instead of a table."""

    def __post_init__(self) -> None:
        require_at_least(2, factor=self.factor)
        for case in self.cases:
            require_choice("case", case, CASES)


def _trial(keywords: Keywords, small: Keywords) -> dict[str, float]:
    logging.disable(logging.WARNING)  # the files repeat, which loading remarks on
    load_dataset(**small)  # imports what reading needs
    start = time.process_time()
    load_dataset(**keywords)
    return {"cpu_seconds": time.process_time() - start, "peak_bytes": peak_memory()}


def _measure(case: _Case, count: int) -> dict[str, float]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as small,
        concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        keywords = pool.submit(case.write, Path(folder), count).result()  # a child would inherit this process's peak
        return pool.submit(_trial, keywords, case.write(Path(small), _SMALLEST)).result()


def _against_pandas(count: int) -> list[dict[str, Any]]:
    """Return the best wall time of each way to load a table of ids, dates, numbers and words."""
    frame = _table(count, 5, 50)
    frame["id"] = "p" + frame["id"].astype(str)
    frame["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(61 * frame.index, unit="s")
    frame["site"] = np.random.default_rng(0).choice(["north", "south", "east"], count)
    with tempfile.TemporaryDirectory() as folder, unlogged():
        path = Path(folder, "table.csv")
        frame.to_csv(path, index=False)
        loaders = {
            "pandas.read_csv": lambda: pd.read_csv(path),
            "csv": lambda: load_dataset(path),
            "dataframe": lambda: load_dataset(frame),
        }
        rounds = [[timeit.timeit(load, number=1) for load in loaders.values()] for _ in range(_ROUNDS)]
    best = np.min(rounds, axis=0).tolist()
    return [{"case": name, "seconds": own, "ratio": own / best[0]} for name, own in zip(loaders, best, strict=True)]


def run(arguments: Arguments) -> int:
    if arguments.against_pandas:
        timings = _against_pandas(300_000)
        if arguments.json:
            print_json(timings)
            return 0
        cells = [(row["case"], f"{row['seconds']:.3f}", f"{row['ratio']:.1f}") for row in timings]
        print_table("300,000 rows", ("Case", "Seconds", "Over pandas"), cells)
        return 0
    rows: list[dict[str, Any]] = []
    for name in arguments.cases:
        case = CASES[name]
        for count in case.usual, arguments.factor * case.usual:
            rows.append({"case": name, "count": count} | _measure(case, count))
            logger.info("%s: %s took %.1f s", name, f"{count:,}", rows[-1]["cpu_seconds"])
    if arguments.json:
        print_json(rows)
        return 0
    cells = [(r["case"], f"{r['count']:,}", f"{r['cpu_seconds']:.1f}", f"{r['peak_bytes'] / 1e6:,.0f}") for r in rows]
    print_table("Reading", ("Case", "Count", "CPU, s", "Peak, MB"), cells)
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.reading", Arguments, run))
