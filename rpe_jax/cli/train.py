"""`rpe-jax train`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax.cli.entry import prepare_jax
from rpe_jax.cli.output import print_json, print_scores
from rpe_jax.tasks import Metric, task_class
from rpe_jax.training import ExperimentConfig, described_defaults, join_hosts, run_experiment


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainArguments(ExperimentConfig):
    """Train one model. The same command resumes an interrupted run.

    Example: rpe-jax train --data cifar10 --encoding cayley --out runs/first

    Defaults depend on the data and the preset. A run's config.json records what it used.
    """

    described_defaults = staticmethod(described_defaults)

    coordinator: str | None = None
    """To train on several hosts: the host:port of process 0. Every process runs the same command."""
    num_processes: int | None = None
    """To train on several hosts: how many processes take part."""
    process_id: int | None = None
    """To train on several hosts: this process's number, from 0."""
    folds: int | None = None
    """Refused here: a cross-validation trains several models, which is what `rpe-jax compare --folds` does."""
    json: bool = False
    """Print result.json instead of a table."""


def run_train(arguments: TrainArguments) -> int:
    if arguments.folds is not None:
        raise UsageError(
            "train makes one model, and --folds needs one for each fold. Use rpe-jax compare with --folds and "
            f"one or more --encodings, or train on a single fold with --fold 0 {arguments.folds}."
        )
    coordinator = arguments.coordinator
    count = arguments.num_processes
    number = arguments.process_id
    if coordinator is not None and count is not None and number is not None:
        join_hosts(coordinator, count, number)
    elif (coordinator, count, number) != (None, None, None):
        raise UsageError("--coordinator, --num-processes and --process-id go together. Give all three, or none.")
    prepare_jax()
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ExperimentConfig)}
    with _output_to_stderr():
        result = run_experiment(ExperimentConfig(**options))
    if arguments.json:
        print_json(result)
    else:
        metric = task_class(result["task"]).metric(arguments.metric)
        print_scores(f"{result['encoding']} on {result['dataset']}", result, metric.name, _rows(result, metric))
    return 0


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the result. Gloo, which connects CPU hosts, prints there, as may a user's encoding."""
    with contextlib.ExitStack() as restore:
        print(end="", flush=True)
        with contextlib.suppress(OSError):  # a stream is closed
            original = os.dup(1)
            restore.callback(os.close, original)
            restore.callback(os.dup2, original, 1)
            os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield


def _rows(result: dict[str, Any], metric: Metric) -> list[tuple[str, str]]:
    rows = []
    validation = (result["validation_metrics"] or {}).get(metric.name)
    if validation is not None:
        rows.append((f"Validation {metric.title}", metric.format(validation)))
    if result["kept_step"] != result["steps"]:
        rows.append(("Weights", f"those of step {result['kept_step']:,}, the best on validation"))
    resumed = f", resumed after step {result['resumed_from_step']:,}" if result["resumed_from_step"] else ""
    return [
        *rows,
        ("Training time", f"{result['train_seconds']:.1f} s for {result['steps']:,} steps{resumed}"),
        ("Inference time", f"{result['inference_ms_per_batch']:.1f} ms for a batch of {result['batch_size']}"),
        ("Compile time", f"{result['compile_seconds']:.1f} s"),
        ("Model", f"{result['architecture']}, {result['parameters']:,} parameters, seed {result['seed']}"),
        ("Device", f"{result['devices']} x {result['device']}"),
        ("Run folder", result["run"]),
    ]
