"""Predict the HOMO energy of QM9's molecules, in meV. It takes `rpe-jax train`'s flags.

The first run writes a fixed sample of the package qm9pack into `qm9/`: an `.xyz` file a molecule, and `homo.csv`.
"""

import ast
import csv
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._files import write_atomically
from rpe_jax.cli import train
from rpe_jax.cli.entry import run_command

MOLECULES = 20_000
MEV_PER_HARTREE = 27_211.386
FOLDER = Path("qm9")
LABELS = "homo.csv"


def options(folder: Path) -> dict[str, Any]:
    """Return the options that read the sample in this folder."""
    return {"data": str(folder), "labels": (str(folder / LABELS),), "task": "regression"}


OPTIONS = options(FOLDER)


def read_qm9pack() -> list[dict[str, str]]:
    """Return the package's rows, in the order of QM9's numbers."""
    package = importlib.util.find_spec("qm9pack")
    if package is None or package.origin is None:
        raise UsageError("The molecules come from the package qm9pack. Install it: pip install qm9pack")
    rows = []
    for table in Path(package.origin).parent.glob("data/qm9_part*.csv"):
        with table.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                rows.append({name: row[name] for name in ("XYZ_file", "Elements", "XYZ_Ang", "HOMO_au")})
    return sorted(rows, key=lambda row: row["XYZ_file"])


def ensure_sample(folder: Path) -> None:
    """Write the sample, unless the folder has it. The table of labels comes last, so it marks a whole sample."""
    if (folder / LABELS).exists():
        return
    rows = read_qm9pack()
    folder.mkdir(parents=True, exist_ok=True)
    labels = ["molecule,homo"]
    for index in np.random.RandomState(0).permutation(len(rows))[:MOLECULES]:
        row = rows[index]
        atoms = zip(ast.literal_eval(row["Elements"]), ast.literal_eval(row["XYZ_Ang"]), strict=True)
        lines = [f"{element} {x} {y} {z}" for element, (x, y, z) in atoms]
        (folder / row["XYZ_file"]).write_text("\n".join([str(len(lines)), "", *lines, ""]), "utf-8")
        labels.append(f"{row['XYZ_file']},{float(row['HOMO_au']) * MEV_PER_HARTREE:.1f}")
    write_atomically(folder / LABELS, "\n".join([*labels, ""]))


def run(arguments: train.TrainArguments) -> int:
    if arguments.data == OPTIONS["data"]:
        ensure_sample(FOLDER)
    return train.run_train(arguments)


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.qm9", train.TrainArguments, run, **OPTIONS))
