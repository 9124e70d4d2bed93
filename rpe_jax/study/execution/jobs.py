"""The work that a worker process is given."""

import dataclasses
import functools
import math
import pickle
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import jax

import rpe_jax.training
from rpe_jax._errors import OUT_OF_MEMORY, Diverged, RunError, UsageError, is_out_of_memory
from rpe_jax._files import write_atomically, write_json
from rpe_jax.data import Dataset, Schema, load_again
from rpe_jax.diagnostics import ProbeOptions
from rpe_jax.engine import describe_device, epoch_rows, make_mesh, time_interleaved
from rpe_jax.nn import ContextScaling
from rpe_jax.study.folder import Failure, record_failure
from rpe_jax.training import (
    FORMAT_VERSION,
    ExperimentConfig,
    Plan,
    build_evaluator,
    build_model,
    build_trainer,
    require_room,
)

_SAMPLE_MILLISECONDS = 30  # shorter calls are repeated within a sample


@dataclasses.dataclass(frozen=True)
class DataSource:
    """How a worker gets the study's data: as the study read it, or from the file in which the study put a `Dataset`."""

    fingerprint: str
    reading: Schema
    data_dir: str | Path | None
    validation_fraction: float
    file: Path | None

    def share(self, dataset: Dataset) -> None:
        """Put a caller's own data where the workers find it."""
        if self.file is not None:
            write_atomically(self.file, pickle.dumps(dataset))

    def unshare(self) -> None:
        if self.file is not None:
            self.file.unlink(missing_ok=True)


@functools.lru_cache(maxsize=1)
def _load(source: DataSource) -> Dataset:
    if source.file is not None:
        dataset = pickle.loads(source.file.read_bytes())
    else:
        dataset = load_again(source.reading, source.reading.source, source.data_dir, source.validation_fraction)
    if dataset.fingerprint != source.fingerprint:
        raise UsageError(f"This worker's {dataset.name} is not the study's: the data has changed since it began.")
    return dataset


class JobOutcome(NamedTuple):
    """What a job returned, or why it failed."""

    value: Any = None
    error: str | None = None
    diverged: bool = False
    traceback: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "JobOutcome":
        if isinstance(error, UsageError | RunError):
            return cls(error=str(error), diverged=isinstance(error, Diverged))
        if is_out_of_memory(error):
            return cls(error=f"{OUT_OF_MEMORY} Fewer --workers leave more for each.")
        return cls(error=f"{type(error).__name__}: {error}", traceback="".join(traceback.format_exception(error)))


@dataclasses.dataclass(frozen=True)
class Job:
    """Base class for a worker's jobs. Those of one group share their compiled steps."""

    name: str
    group: str

    @property
    def key(self) -> str:
        """What identifies it in a cluster's queue."""
        return self.name

    def perform(self) -> Any:
        raise NotImplementedError

    def record(self, outcome: JobOutcome) -> None:
        """Keep what the report needs of the outcome."""


@dataclasses.dataclass(frozen=True)
class RunJob(Job):
    """Train a run, probe it, or both."""

    source: DataSource
    config: ExperimentConfig
    variant: str  # its folder's name, after any fold's
    train: bool = True
    probe: bool = False
    scaling: ContextScaling | None = None  # for the probes

    @property
    def run(self) -> Path:
        assert self.config.out is not None
        return Path(self.config.out)

    @property
    def key(self) -> str:
        return f"{self.variant}/{self.run.name}"

    def perform(self) -> str:
        """Return the words for the log."""
        record_failure(self.run, None)
        dataset = _load(self.source)
        scores = None
        if self.train:
            scores = rpe_jax.training.run_experiment(self.config, dataset=dataset, progress=False)["test_metrics"]
        if self.probe:
            options = ProbeOptions(metric=self.config.metric, scaling=self.scaling)
            encoding = self.config.encoding
            rpe_jax.training.probe_run(self.run, dataset=dataset, encoding=encoding, options=options, pictures=False)
        metric = dataset.make_task().metric(self.config.metric)
        score = (scores or {}).get(metric.name)
        return "done" if score is None else f"test {metric.title} {metric.format(score)}"

    def record(self, outcome: JobOutcome) -> None:
        if outcome.error is not None:
            stage = "probes" if (self.run / "result.json").exists() else "training"
            record_failure(self.run, Failure(stage, outcome.error, outcome.diverged, outcome.traceback))


@dataclasses.dataclass(frozen=True)
class CheckJob(Job):
    """Build a variant's model without arrays, which finds the sizes that its encoding or the memory refuses."""

    plan: dict[str, Any]
    runs_here: bool  # a cluster's jobs have other memory than this machine

    def perform(self) -> None:
        plan = _resolve(self.plan)
        if self.runs_here:
            require_room(plan, make_mesh(1), training=True)
        jax.eval_shape(lambda: jax.tree.leaves(build_model(plan)))


@dataclasses.dataclass(frozen=True)
class TimingJob(Job):
    """Time the train and inference steps of several variants in turns, and store the samples in `file`."""

    source: DataSource
    plans: dict[str, dict[str, Any]]
    devices: int
    rounds: int
    file: Path | None = None

    def perform(self) -> dict[str, Any]:
        dataset = _load(self.source)
        mesh = make_mesh(self.devices)
        calls = []
        variants = {}
        for name, record in self.plans.items():
            plan, start = _resolve(record), time.perf_counter()
            # Enough for a dispatch. An accelerator would otherwise hold the whole split once for each variant.
            model, split = build_model(plan), dataset.train.take(slice(0, 16 * plan.batch_size))
            trainer, evaluator = build_trainer(plan, model, split, mesh), build_evaluator(plan, model, mesh)
            rows = epoch_rows(len(split), plan.batch_size, 0, 0)[:1].repeat(trainer.prefetch.steps, axis=0)
            trainer.compiled(len(rows))
            calls.append(functools.partial(trainer.dispatch, rows, 0))
            calls.append(evaluator.inference_call(split, plan.task))
            variants[name] = {"startup_seconds": time.perf_counter() - start, "steps_a_call": len(rows)}
        for key, chosen in (("train_step_ms", calls[::2]), ("inference_ms", calls[1::2])):
            slowest = max(sample for (sample,) in time_interleaved(chosen, rounds=1))
            repeats = min(math.ceil(_SAMPLE_MILLISECONDS / slowest), 20)
            samples = time_interleaved(chosen, rounds=self.rounds, repeats=repeats)
            for variant, values in zip(variants.values(), samples, strict=True):
                steps = variant.pop("steps_a_call", 1)
                variant[key] = [value / steps for value in values]
        result = {
            "format_version": FORMAT_VERSION,
            "device": describe_device(mesh),
            "devices": mesh.size,
            "variants": variants,
        }
        if self.file is not None:
            write_json(self.file, result)
        return result


def _resolve(record: dict[str, Any]) -> Plan:
    # The study hands out only plans whose modules the user has named in this request.
    return Plan.from_json(record, named=[record["encoding"]])
