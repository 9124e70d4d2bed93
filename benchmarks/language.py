"""Time a language model's train step against a GPT in PyTorch: `python -m benchmarks.language --help`."""

import dataclasses
import logging
import os
import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.machine import describe_machine, machine_line
from benchmarks.peers import require_installed
from benchmarks.targets import ratio
from benchmarks.workload import Entry
from rpe_jax._cores import usable_cores
from rpe_jax._errors import UsageError
from rpe_jax._fields import require_positive
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.data import Dataset
from rpe_jax.engine import time_interleaved
from rpe_jax.engine.devices import make_mesh, on_cpu
from rpe_jax.training import ExperimentConfig, Plan, build_model, build_trainer, make_plan

logger = logging.getLogger("rpe_jax")
_VOCABULARY = 65  # Shakespeare's


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Time train steps on random ids, ours and PyTorch's interleaved. The defaults are nanoGPT's sizes for a CPU."""

    context: int = 64
    """Tokens in a window."""
    batch_size: int = 12
    """Windows in a step."""
    embed_dim: int = 128
    """Channels in a token."""
    depth: int = 4
    """Blocks."""
    rounds: int = 15
    """Timed rounds, after one of warm-up."""
    repeats: int = 5
    """Steps in a row in each measurement."""
    json: bool = False
    """Print a list with an object for each variant."""

    def __post_init__(self) -> None:
        require_positive(self, "context", "batch_size", "rounds", "repeats")


def _our_entry(plan: Plan, dataset: Dataset, mesh: Mesh) -> Entry:
    """Each step reads its windows, as in training."""
    trainer = build_trainer(plan, build_model(plan), dataset.train, mesh)
    steps = trainer.prefetch.steps
    trainer.compiled(steps)
    rows = np.tile(np.arange(plan.batch_size, dtype=np.int32), (steps, 1))
    facts = {
        "implementation": "rpe_jax",
        "encoding": plan.encoding,
        "optimizer": plan.optimization.optimizer,
        "parameters": sum(each.size for each in jax.tree.leaves(trainer.params())),
        "compile_seconds": trainer.compile_seconds,
    }
    return Entry(facts, lambda: trainer.dispatch(rows, 0), lambda: None, steps)


def _peer_entries(plan: Plan, dataset: Dataset, mesh: Mesh) -> list[Entry]:
    import torch  # pyright: ignore[reportMissingImports]

    from benchmarks.peers.torch_gpt import gpt_entry

    if not on_cpu(mesh) and not torch.cuda.is_available():
        raise UsageError("Beside an accelerator, the peer needs a CUDA build of PyTorch.")
    torch.set_num_threads(usable_cores())
    device = "cpu" if on_cpu(mesh) else "cuda"
    return [gpt_entry(plan, dataset.train, device, compiled=compiled) for compiled in (False, True)]


def measure(arguments: Arguments) -> list[dict[str, Any]]:
    """Return a row for each variant. `speed` is the compiled peer's time over the row's, paired by round."""
    require_installed("torch")
    mesh = make_mesh()
    count = 4 * arguments.batch_size * arguments.context + _VOCABULARY
    ids = np.random.default_rng(0).permutation(count) % _VOCABULARY
    dataset = Dataset.from_arrays(ids, context=arguments.context)
    sizes = ExperimentConfig(batch_size=arguments.batch_size, embed_dim=arguments.embed_dim, depth=arguments.depth)
    plans = [
        make_plan(dataclasses.replace(sizes, encoding=encoding, optimizer=optimizer), dataset)
        for encoding, optimizer in (("learned", "adamw"), ("cayley", "adamw"), ("cayley", "muon"))
    ]
    logger.info("Compiling")
    entries = [_our_entry(plan, dataset, mesh) for plan in plans] + _peer_entries(plans[0], dataset, mesh)
    logger.info("Timing %d rounds", arguments.rounds)
    calls = [entry.train for entry in entries]
    times = time_interleaved(calls, rounds=arguments.rounds, repeats=arguments.repeats, pause=0.02)
    rows = []
    for entry, own in zip(entries, times, strict=True):
        rounds = np.divide(own, entry.steps)
        rows.append(entry.facts | {"train_step_ms": np.median(rounds), "train_rounds_ms": rounds.round(3).tolist()})
    setting = {name: getattr(arguments, name) for name in ("context", "batch_size", "embed_dim", "depth")}
    return [row | {"speed": ratio(rows[-1], row, "train")} | setting | describe_machine(mesh) for row in rows]


def run(arguments: Arguments) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU's memory too
    prepare_jax()
    rows = measure(arguments)
    if arguments.json:
        print_json(rows)
        return 0
    cells = []
    for row in rows:
        names = (row["implementation"], row["encoding"], row["optimizer"])
        cells.append((*names, f"{row['parameters']:,}", f"{row['train_step_ms']:.1f}", f"{row['speed']:.2f}"))
    headers = ("Model", "Encoding", "Optimiser", "Parameters", "Train ms", "Speed against torch.compile")
    print_table(f"Context {arguments.context}, batch {arguments.batch_size}: medians", headers, cells)
    print(machine_line(rows[0]))
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.language", Arguments, run))
