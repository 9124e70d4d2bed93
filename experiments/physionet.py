"""Predict death in hospital from PhysioNet 2012's own files. It takes `rpe-jax train`'s flags.

Unpack the three sets into `physionet2012/`, beside their tables of outcomes.
"""

import sys
from pathlib import Path
from typing import Any

from rpe_jax.cli import train
from rpe_jax.cli.entry import run_command


def options(folder: Path) -> dict[str, Any]:
    """Return the options that read the three sets in this folder."""
    return {
        "data": str(folder),
        "labels": tuple(str(folder / f"Outcomes-{name}.txt") for name in "abc"),
        "label_column": "In-hospital_death",
        "variable_column": "Parameter",
        "value_column": "Value",
        "time_format": "elapsed",
        "missing_values": ("-1",),
        "metric": "auroc",
    }


OPTIONS = options(Path("physionet2012"))

if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.physionet", train.TrainArguments, train.run_train, **OPTIONS))
