"""What a run costs beside its steps: feeding, validation, checkpoints and starting up."""

import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from benchmarks.machine import describe_machine, machine_line
from benchmarks.targets import HEADERS, Target
from rpe_jax._errors import RunError
from rpe_jax._fields import require_positive
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import Dataset, load_dataset
from rpe_jax.engine import time_interleaved
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.engine.devices import make_mesh
from rpe_jax.tasks import METRICS
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.loop import Loop, StopRequest
from rpe_jax.training.run.monitor import Monitor

# The real command, ended as soon as its first step has finished.
_UNTIL_FIRST_STEP = """
import os, sys
from rpe_jax.cli import main
from rpe_jax.training.run.monitor import Monitor
Monitor.stepped = lambda *arguments: os._exit(0)
main(sys.argv[1:])
os._exit(1)
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Measure an epoch's wall time over its steps' time, and a command's second start. It reads the real data."""

    data: str = "mnist"
    """The data set."""
    preset: str = "reference"
    """The model and the optimiser."""
    encoding: str = "cayley"
    """An encoding spec."""
    steps: int = 8
    """Steps in each measurement."""
    rounds: int = 9
    """Timed rounds."""
    json: bool = False
    """Print JSON instead of a table."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rounds")


def epoch_overhead(plan: Plan, dataset: Dataset, mesh: Mesh, steps: int, rounds: int) -> dict[str, float]:
    """Time an epoch's parts, and add them up for a whole epoch.

    Steps with the loop's feeding and bookkeeping are interleaved with bare dispatches. The end of an epoch is a real
    one, with the whole validation split and a checkpoint, reached through an epoch cut to a few steps.
    """
    with tempfile.TemporaryDirectory() as folder:
        loop = Loop(dataclasses.replace(plan, max_steps=steps), dataset, RunFolder(folder), mesh)
        trainer, count = loop.trainer, loop.trainer.prefetch.steps
        loop.validate()
        rows = np.resize(epoch_rows(len(dataset.train), plan.batch_size, 0, 0), (steps * count, plan.batch_size))
        with Monitor(0, len(rows), METRICS["accuracy"], bar=True, tensorboard=None) as monitor:

            def fed() -> None:
                for figures in trainer.run(rows, 0):
                    monitor.stepped(1, figures.loss)

            fed_ms, bare_ms = time_interleaved(
                [fed, lambda: [trainer.dispatch(rows[:count], 0) for _ in range(steps)]], rounds=rounds
            )
            import orbax.checkpoint  # noqa: F401 - once a run, not once an epoch

            compiling, start = trainer.compile_seconds, time.perf_counter()
            loop.train(StopRequest(), monitor)
            ending = time.perf_counter() - start - loop.progress.train_seconds - (trainer.compile_seconds - compiling)
    bare = statistics.median(bare_ms) / len(rows) / 1000 * plan.steps_per_epoch
    feeding = float(np.median(np.divide(fed_ms, bare_ms)))
    return {
        "epoch_steps_seconds": bare,
        "feeding_ratio": feeding,
        "epoch_end_seconds": ending,
        "epoch_ratio": feeding + ending / bare,
    }


def start_seconds(arguments: Arguments) -> float:
    """The wall time from launching `rpe-jax train` to the end of its first step."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--data", arguments.data, "--preset", arguments.preset, "--encoding", arguments.encoding]
        command = [sys.executable, "-c", _UNTIL_FIRST_STEP, "train", *flags, "--out", str(Path(folder, "run"))]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RunError(f"The timed command failed:\n{done.stderr}")
        return time.perf_counter() - start


def run(arguments: Arguments) -> int:
    dataset = load_dataset(arguments.data)
    config = ExperimentConfig(preset=arguments.preset, encoding=arguments.encoding)
    plan = make_plan(config, dataset)
    # Before this process takes an accelerator. The first start fills the compilation cache.
    starts = [start_seconds(arguments) for _ in range(4)]
    prepare_jax()
    mesh = make_mesh()
    result: dict[str, Any] = {"data": dataset.name, "preset": plan.preset, "encoding": plan.encoding}
    result |= epoch_overhead(plan, dataset, mesh, arguments.steps, arguments.rounds)
    result |= {"second_start_seconds": statistics.median(starts[1:])} | describe_machine(mesh)
    if arguments.json:
        print_json(result)
        return 0
    targets = [
        Target("an epoch's wall time / its steps' time", result["epoch_ratio"], 1.05),
        Target("seconds from a second start to the first step", result["second_start_seconds"], 6),
    ]
    print_table(f"{plan.encoding} on {dataset.name}, {plan.preset} preset", HEADERS, [t.row() for t in targets])
    print(
        "An epoch's steps take {epoch_steps_seconds:.1f} s, feeding them multiplies that by {feeding_ratio:.3f}, "
        "and validation and the checkpoint add {epoch_end_seconds:.2f} s.".format(**result)
    )
    print(machine_line(result))
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.overheads", Arguments, run))
