"""What is timed: training's own steps, on random data of the real shape."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.flops import model_flops
from rpe_jax._errors import require_choice
from rpe_jax.data import DATASETS, Dataset, Split, load_dataset
from rpe_jax.engine.batches import epoch_rows
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.run.building import build_evaluator, build_model, build_trainer


@dataclasses.dataclass(frozen=True)
class Entry:
    """One contestant. `train` and `infer` each take `steps` steps, and return what must be waited for."""

    facts: dict[str, Any]
    train: Callable[[], object]
    infer: Callable[[], object]
    steps: int = 1


def random_dataset(name: str, examples: int, held_out: int = 1) -> Dataset:
    """Noise with a data set's name, shape and classes. A step costs the same on it, and nothing is downloaded."""
    require_choice("data set", name, DATASETS)
    source, generator = DATASETS[name], np.random.default_rng(0)
    if source.image_shape is None:
        return load_dataset(name)  # a generated task
    shape = source.image_shape

    def split(count: int) -> Split:
        return Split(
            generator.integers(0, 256, (count, *shape), np.uint8), generator.integers(0, source.num_classes, count)
        )

    return Dataset(name, split(examples), split(held_out), split(1), tuple(map(str, range(source.num_classes))))


def our_entry(plan: Plan, dataset: Dataset, mesh: Mesh) -> Entry:
    """The trainer and the evaluator of this plan, compiled."""
    model = build_model(plan)
    trainer = build_trainer(plan, model, dataset.train, mesh)
    steps = trainer.prefetch.steps
    compiled = trainer.compiled(steps)
    start = time.perf_counter()
    evaluator = build_evaluator(plan, model, mesh)
    infer = evaluator.inference_call(dataset.train)
    compile_seconds = trainer.compile_seconds + time.perf_counter() - start
    rows = np.resize(epoch_rows(len(dataset.train), plan.batch_size, 0, 0), (steps, plan.batch_size))
    train_flops, eval_flops = model_flops(dataset.train, plan)
    facts = {
        "subject": "model",
        "implementation": "rpe_jax",
        "encoding": plan.encoding,
        "architecture": plan.architecture,
        "parameters": sum(x.size for x in jax.tree.leaves(trainer.params())),
        "compile_seconds": compile_seconds,
        "train_memory_bytes": compiled_bytes(compiled),
        "eval_memory_bytes": compiled_bytes(cast(jax.stages.Compiled, infer.func)),
        "train_flops": train_flops,
        "eval_flops": eval_flops,
    }
    return Entry(facts, lambda: trainer.dispatch(rows, 0), lambda: [infer() for _ in range(steps)], steps)


def compiled_bytes(compiled: jax.stages.Compiled) -> int | None:
    """The memory that a program needs on each device: arguments, results and temporaries."""
    use: Any = compiled.memory_analysis()
    if use is None:
        return None
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes
