"""Time and memory against token count, batch size and the size of the data: `python -m benchmarks.scaling --help`."""

import concurrent.futures
import dataclasses
import functools
import logging
import multiprocessing
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.machine import describe_machine, machine_line, peak_memory
from benchmarks.peers import require_installed
from benchmarks.peers.mamba import mambapy_gradient
from benchmarks.scaling_plot import draw_scaling
from benchmarks.workload import compiled_bytes, random_dataset
from rpe_jax import Dims, Positions, encoding
from rpe_jax._errors import UsageError
from rpe_jax._files import write_atomically
from rpe_jax.cli.entry import prepare_jax, run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.engine import time_interleaved
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.engine.compiling import compiler_options
from rpe_jax.engine.devices import make_mesh
from rpe_jax.engine.trainer import Trainer
from rpe_jax.nn import PositionalModule
from rpe_jax.nn.block import token_slot
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.building import build_model, build_trainer

logger = logging.getLogger("rpe_jax")
WIDTH, HEADS = 192, 3
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Measure how time and memory grow. An empty list skips its sweep. It needs no data set."""

    tokens: tuple[int, ...] = (16, 64, 256, 1024, 4096)
    """Token counts for one mixer layer: width 192, 3 heads, batch 1, forward and backward."""
    mixers: tuple[str, ...] = ("softmax",)
    """The token mixers of that layer, such as linear or 'mamba(d_state=8)'."""
    encodings: tuple[str, ...] = ("none", "cayley", "alibi")
    """The encodings of that layer."""
    batch_sizes: tuple[int, ...] = (16, 64, 256, 1024)
    """Batch sizes for a train step of cayley on MNIST's shape, with the reference preset."""
    examples: tuple[int, ...] = (60_000, 600_000)
    """Sizes of a data set of MNIST's shape, each tried with that step in a process of its own."""
    rounds: int = 5
    """Timed rounds, after one of warm-up."""
    peers: bool = False
    """Also time mambapy's bidirectional layer at each token count. Needs the peers extra."""
    plot: Path = Path("scaling.png")
    """Where the plot goes."""
    json: bool = False
    """Print JSON instead of tables."""

    def __post_init__(self) -> None:
        if min(*self.tokens, *self.batch_sizes, *self.examples, self.rounds, 1) < 1:
            raise UsageError("Token counts, batch sizes, data sizes and rounds must be at least 1.")
        if not self.plot.parent.is_dir():
            raise UsageError(f"The plot's folder {self.plot.parent} does not exist.")
        for mixer in self.mixers:
            for spec in self.encodings:
                if not encoding(spec).hooks <= token_slot(mixer).cls.hooks:
                    raise UsageError(f"{spec} does not act wholly inside a {mixer} layer, so it cannot be timed there.")


def token_sweep(arguments: Arguments) -> list[Row]:
    rows, calls = [], []
    for mixer in arguments.mixers:
        for spec in arguments.encodings:
            for tokens in arguments.tokens:
                compiled, inputs = _layer_gradient(mixer, spec, tokens)
                names = {"series": f"{mixer}, {spec}", "mixer": mixer, "encoding": spec}
                rows.append(names | {"size": tokens, "bytes": compiled_bytes(compiled)})
                calls.append(functools.partial(compiled, *inputs))
    for tokens in arguments.tokens if arguments.peers else ():
        rows.append({"series": "mambapy", "mixer": "mambapy", "encoding": "none", "size": tokens, "bytes": None})
        calls.append(mambapy_gradient(WIDTH, tokens))
    rows = _timed(rows, calls, arguments.rounds)
    softmax = {(row["encoding"], row["size"]): row["ms"] for row in rows if row["mixer"] == "softmax"}
    for row in rows:
        if baseline := softmax.get((row["encoding"], row["size"])):
            row["speed_over_softmax"] = baseline / row["ms"]
    return rows


def _layer_gradient(mixer: str, spec: str, tokens: int) -> tuple[jax.stages.Compiled, tuple[Any, ...]]:
    height = max(n for n in range(1, int(tokens**0.5) + 1) if tokens % n == 0)
    grid, rngs = (height, tokens // height), nnx.Rngs(0)
    slot = token_slot(mixer)
    dims = slot.cls.encoding_dims(Dims(HEADS, WIDTH // HEADS, grid=grid))
    positional = PositionalModule(spec, dims, rngs=rngs) if encoding(spec).hooks else None
    graphdef, state = nnx.split(slot.build(embed_dim=WIDTH, num_heads=HEADS, positional=positional, rngs=rngs))

    def loss(state: nnx.State, x: jax.Array, positions: Positions) -> jax.Array:
        return jnp.square(nnx.merge(graphdef, state)(x, positions)).sum()

    inputs = state, jax.random.normal(rngs(), (1, tokens, WIDTH)), Positions.for_grid(*grid)
    return jax.jit(jax.grad(loss, argnums=(0, 1))).lower(*inputs).compile(compiler_options(make_mesh())), inputs


def batch_sweep(arguments: Arguments) -> list[Row]:
    rows, calls = [], []
    for size in arguments.batch_sizes:
        trainer = _trainer(size, size)
        rows.append({"series": "train step", "size": size, "bytes": compiled_bytes(trainer.compiled())})
        calls.append(functools.partial(trainer.dispatch, epoch_rows(size, size, 0, 0), 0))
    return _timed(rows, calls, arguments.rounds)


def _trainer(examples: int, batch_size: int) -> Trainer:
    dataset = random_dataset("mnist", examples)
    plan = make_plan(ExperimentConfig(preset="reference", encoding="cayley", batch_size=batch_size), dataset)
    return build_trainer(plan, build_model(plan), dataset.train, make_mesh())


def _timed(rows: list[Row], calls: list[Any], rounds: int) -> list[Row]:
    times = time_interleaved(calls, rounds=rounds) if calls else []
    return [row | {"ms": statistics.median(samples)} for row, samples in zip(rows, times, strict=True)]


def _data_trial(examples: int, rounds: int) -> Row:
    """In a fresh process: the time of a fed step, and the process's peak memory."""
    prepare_jax()
    start = time.perf_counter()
    trainer = _trainer(examples, 128)
    rows = epoch_rows(examples, 128, 0, 0)[:16]
    setup = time.perf_counter() - start
    (times,) = time_interleaved([lambda: list(trainer.run(rows, 0))], rounds=rounds)
    ms = statistics.median(times) / len(rows)
    return {"series": "train step", "size": examples, "bytes": peak_memory(), "ms": ms, "setup_seconds": setup}


def data_sweep(arguments: Arguments) -> list[Row]:
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return [pool.submit(_data_trial, examples, arguments.rounds).result() for examples in arguments.examples]


def run(arguments: Arguments) -> int:
    if arguments.peers:
        require_installed("torch", "mambapy")
    logger.info("Sweeping the size of the data")
    sweeps = {"examples": data_sweep(arguments)}  # first, while this process holds no accelerator
    prepare_jax()
    logger.info("Sweeping tokens and batch sizes")
    sweeps = {"tokens": token_sweep(arguments), "batch size": batch_sweep(arguments)} | sweeps
    sweeps = {name: rows for name, rows in sweeps.items() if rows}
    if not sweeps:
        raise UsageError("Every sweep is empty. Give --tokens, --batch-sizes or --examples some values.")
    machine = describe_machine(make_mesh())
    write_atomically(arguments.plot, draw_scaling(sweeps))
    logger.info("The plot is in %s", arguments.plot)
    if arguments.json:
        print_json({"sweeps": sweeps} | machine)
        return 0
    for name, rows in sweeps.items():
        memory = "Process peak, MB" if name == "examples" else "Compiled memory, MB"
        cells = [
            (r["series"], f"{r['size']:,}", f"{r['ms']:.2f}", f"{r['bytes'] / 1e6:.1f}" if r["bytes"] else "")
            for r in rows
        ]
        print_table(f"Against {name}", ("", name.capitalize(), "Median ms", memory), cells)
    print(machine_line(machine))
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m benchmarks.scaling", Arguments, run))
