"""Do default runs on small real tables give usable probabilities? Each draw is a new sample, with its own splits."""

import dataclasses
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import datasets

from experiments import physionet
from rpe_jax._errors import UsageError
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json
from rpe_jax.training import ExperimentConfig, run_experiment

_BUNDLED: dict[str, Any] = {"breast-cancer": datasets.load_breast_cancer, "digits": datasets.load_digits}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Train on samples of scikit-learn's tables and of PhysioNet 2012's set B, and print the test losses as JSON."""

    tables: tuple[str, ...] = (*_BUNDLED, "physionet")
    """PhysioNet is read from physionet2012/, as in experiments.physionet."""
    sizes: tuple[int, ...] = (100, 300, 1000)
    """The examples in a sample, before it is split. A table that has fewer is left out."""
    draws: int = 10
    """Samples of each size."""


def write_sample(table: str, size: int, draw: int, folder: Path) -> dict[str, Any] | None:
    """Return the options that read the sample, or None if the table is too small."""
    rng = np.random.default_rng(draw)
    if table == "physionet":
        stays = sorted(Path(physionet.OPTIONS["data"], "set-b").glob("*.txt"))
        if len(stays) < size:
            raise UsageError("Unpack PhysioNet 2012's sets into physionet2012/, or leave it out of --tables.")
        (folder / "stays").mkdir()
        for index in rng.permutation(len(stays))[:size]:
            shutil.copy(stays[index], folder / "stays")
        return physionet.OPTIONS | {"data": str(folder / "stays")}
    frame = _BUNDLED[table](as_frame=True).frame
    if len(frame) < size:
        return None
    frame.sample(size, random_state=rng).assign(time=0).to_csv(folder / "table.csv", index_label="id")
    return {"data": str(folder / "table.csv")}


def measure(table: str, size: int, draws: int) -> dict[str, Any] | None:
    results = []
    for draw in range(draws):
        with tempfile.TemporaryDirectory() as folder:
            options = write_sample(table, size, draw, Path(folder))
            if options is None:
                return None
            config = ExperimentConfig(**options, seed=draw, out=Path(folder, "run"), devices=1)
            results.append(run_experiment(config, progress=False))
    keys = {"model": "test_metrics", "constant": "baseline_metrics", "linear": "linear_baseline"}
    losses = {name: [round(result[key]["loss"], 4) for result in results] for name, key in keys.items()}
    return {
        "table": table,
        "examples": size,
        "below_constant": int(np.less(losses["model"], losses["constant"]).sum()),
        "mean_loss": {name: round(statistics.fmean(own), 3) for name, own in losses.items()},
        "losses": losses,
    }


def run(arguments: Arguments) -> int:
    prepare_jax()
    rows = [measure(table, size, arguments.draws) for table in arguments.tables for size in arguments.sizes]
    print_json([row for row in rows if row is not None])
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.small_tables", Arguments, run))
