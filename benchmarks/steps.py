"""Time the compiled train and eval steps that training uses: `python -m benchmarks.steps --help`."""

import dataclasses
import logging
import os
import sys
from typing import Any, Literal

import numpy as np

from benchmarks.flops import peak_trials
from benchmarks.machine import describe_machine, machine_line
from benchmarks.peers.entries import peer_entries, require_peers
from benchmarks.targets import HEADERS, OURS_IN_FLOAT32, step_targets
from benchmarks.workload import Entry, our_entry, random_dataset
from rpe_jax._errors import UsageError
from rpe_jax._fields import require_positive
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.engine import time_interleaved
from rpe_jax.engine.devices import make_mesh
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.resolution import make_plan

logger = logging.getLogger("rpe_jax")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Time the train and eval steps on whatever device JAX has, all variants interleaved. It needs no data set."""

    data: str = "mnist"
    """The data set whose shape is used. Its images are replaced by noise."""
    preset: str = "reference"
    """The model and the optimiser."""
    encodings: tuple[str, ...] = ("none", "rope-mixed", "cayley")
    """Encoding specs, or default for each architecture's own."""
    architectures: tuple[str, ...] = ("vit",)
    """Each is timed with each encoding."""
    batch_size: int | None = None
    """By default the preset's."""
    embed_dim: int | None = None
    """By default the preset's."""
    num_heads: int | None = None
    """By default the preset's."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of matrix products. In bfloat16 the peers use autocast, and our float32 step joins them."""
    devices: int | None = None
    """By default one accelerator, or the CPU's cores."""
    rounds: int = 11
    """Timed rounds, after one of warm-up."""
    repeats: int = 2
    """Dispatches in a row in each measurement."""
    peers: bool = False
    """Also time the first architecture, vit or mamba, in PyTorch, and other libraries' rotations. Needs the extra."""
    json: bool = False
    """Print a list with an object for each variant, in the order asked, and then for each peer."""

    def __post_init__(self) -> None:
        require_positive(self, "rounds", "repeats")
        if not self.encodings or not self.architectures:
            raise UsageError("Name at least one encoding and one architecture.")


def measure(arguments: Arguments) -> list[dict[str, Any]]:
    """Compile everything, then time everything in turn, round after round."""
    mesh, dataset = make_mesh(arguments.devices), random_dataset(arguments.data, 2048)
    options = ("preset", "batch_size", "embed_dim", "num_heads", "dtype")
    shared = ExperimentConfig(**{name: getattr(arguments, name) for name in options})
    plans = [
        make_plan(dataclasses.replace(shared, architecture=architecture, encoding=encoding), dataset)
        for architecture in arguments.architectures
        for encoding in (None if spec == "default" else spec for spec in arguments.encodings)
    ]
    if arguments.peers:
        require_peers(plans[0], mesh)
    entries: list[Entry] = []
    for plan in plans:
        logger.info("Compiling %s with %s", plan.architecture, plan.encoding)
        entries.append(our_entry(plan, dataset, mesh))
    if arguments.peers:
        logger.info("Compiling the peers")
        entries += peer_entries(plans[0], dataset.train, mesh)
    if arguments.peers and plans[0].model.dtype != "float32":
        single = dataclasses.replace(plans[0], model=dataclasses.replace(plans[0].model, dtype="float32"))
        entry = our_entry(single, dataset, mesh)
        entries.append(dataclasses.replace(entry, facts=entry.facts | {"implementation": OURS_IN_FLOAT32}))

    logger.info("Timing %d rounds", arguments.rounds)
    products, operations = zip(*peak_trials(mesh, plans[0].model.dtype), strict=True)
    rounds, pause = arguments.rounds, 0.02 if arguments.peers else 0.0
    calls = [*(entry.train for entry in entries), *products]
    train = np.array(time_interleaved(calls, rounds=rounds, repeats=arguments.repeats, pause=pause))
    calls = [entry.infer for entry in entries]
    infer = np.array(time_interleaved(calls, rounds=rounds, repeats=2 * arguments.repeats, pause=pause))
    peak = float(np.max(np.array(operations) / train[len(entries) :].min(axis=1))) / 1e6  # the best round
    setting = {"data": dataset.name, "preset": arguments.preset, "batch_size": plans[0].batch_size}
    setting |= {"dtype": plans[0].model.dtype, "matmul_peak_gflops": peak} | describe_machine(mesh)
    return [_row(entry, train[index], infer[index], peak) | setting for index, entry in enumerate(entries)]


def _row(entry: Entry, train: np.ndarray, infer: np.ndarray, peak: float) -> dict[str, Any]:
    row = dict(entry.facts)
    for step, times in (("train", train / entry.steps), ("eval", infer / entry.steps)):
        low, median, high = np.percentile(times, [25, 50, 75]).tolist()
        row |= {f"{step}_step_ms": median, f"{step}_quartiles_ms": [low, high]}
        row[f"{step}_rounds_ms"] = times.round(4).tolist()
        if f"{step}_flops" in row:
            row[f"{step}_gflops"] = row[f"{step}_flops"] / median / 1e6
    if "train_gflops" in row:
        row["peak_share"] = row["train_gflops"] / peak
        row["best_round_peak_share"] = row["peak_share"] * row["train_step_ms"] / min(row["train_rounds_ms"])
    return row


def show(rows: list[dict[str, Any]]) -> None:
    """Print the rows of `measure` as tables."""

    def spread(row: dict[str, Any], step: str) -> str:
        return "{:.2f} ({:.2f} to {:.2f})".format(row[f"{step}_step_ms"], *row[f"{step}_quartiles_ms"])

    def optional(row: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return "" if row.get(key) is None else format(row[key] / unit, form)

    first = rows[0]
    print_table(
        f"{first['data']}, {first['preset']} preset, batch {first['batch_size']}, {first['dtype']}: median (quartiles)",
        ("Model", "Encoding", "Train ms", "Eval ms", "Compile s", "MB a device", "GFLOP/s", "Of peak"),
        [
            (
                row["architecture"] if row["implementation"] == "rpe_jax" else row["implementation"],
                row["encoding"],
                spread(row, "train"),
                spread(row, "eval"),
                optional(row, "compile_seconds", ".1f"),
                optional(row, "train_memory_bytes", ".0f", 1e6),
                optional(row, "train_gflops", ".0f"),
                optional(row, "peak_share", ".0%"),
            )
            for row in rows
            if row["subject"] == "model"
        ],
    )
    if rotations := [row for row in rows if row["subject"] == "rotation"]:
        print_table(
            f"The bare rotation of a float32 array of shape {rotations[0]['shape']}",
            ("Library", "With gradient, ms", "Forward, ms"),
            [(row["implementation"], spread(row, "train"), spread(row, "eval")) for row in rotations],
        )
    if targets := step_targets(rows):
        print_table("Ratios, paired by round", HEADERS, [target.row() for target in targets])
    print(f"Matmul peak {first['matmul_peak_gflops']:.0f} GFLOP/s. {machine_line(first)}")


def run(arguments: Arguments) -> int:
    if arguments.peers:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU's memory too
    prepare_jax()
    (print_json if arguments.json else show)(measure(arguments))
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.steps", Arguments, run))
