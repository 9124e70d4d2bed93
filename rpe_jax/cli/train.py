"""`rpe-jax train`."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.cli.runtime import prepare_jax
from rpe_jax.encodings import encoding
from rpe_jax.nn.architectures import architecture_options
from rpe_jax.training import ExperimentConfig, join_hosts, run_experiment


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(ExperimentConfig):
    """Train one model. The same command resumes an interrupted run. An option left at None takes the preset's value."""

    coordinator: str | None = None
    """To train on several hosts: the host:port of process 0. Every process runs the same command."""
    num_processes: int | None = None
    """To train on several hosts: how many processes take part."""
    process_id: int | None = None
    """To train on several hosts: this process's number, from 0."""
    json: bool = False
    """Print result.json instead of a table."""


def run(arguments: Arguments) -> int:
    coordinator, count, number = arguments.coordinator, arguments.num_processes, arguments.process_id
    if coordinator is not None and count is not None and number is not None:
        join_hosts(coordinator, count, number)
    elif (coordinator, count, number) != (None, None, None):
        raise UsageError("--coordinator, --num-processes and --process-id go together. Give all three, or none.")
    _require_effect(arguments)
    prepare_jax()
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ExperimentConfig)}
    with _output_to_stderr():
        result = run_experiment(ExperimentConfig(**options))
    if arguments.json:
        print_json(result)
    else:
        print_table(f"{result['encoding']} on {result['dataset']}", ("", ""), _rows(result))
    return 0


def _require_effect(arguments: Arguments) -> None:
    """A study applies these options to the encodings that can use them. For a single run, no effect is a mistake."""
    if not (arguments.share_encoding or arguments.rotary_defaults):
        return
    default = architecture_options(arguments.architecture or "vit", {})["encoding"]
    spec = arguments.encoding or ("learned" if arguments.pretrained or arguments.preset == "kat-cifar" else default)
    with contextlib.redirect_stdout(sys.stderr):  # a user's own encoding may print as it is imported
        hooks = encoding(spec).hooks
    if arguments.share_encoding and hooks <= {"embed"}:
        raise UsageError(f"--share-encoding cannot apply: {spec} acts in no layer. Leave it out.")
    if arguments.rotary_defaults and "rotate" not in hooks:
        raise UsageError(f"--rotary-defaults cannot apply: {spec} has no rotation. Leave it out.")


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


def _rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if result["test_accuracy"] is not None:
        rows.append(("Test accuracy", f"{result['test_accuracy']:.2%} of {result['test_examples']:,} examples"))
        rows.append(("Test loss", f"{result['test_loss']:.4f}"))
    if result["validation_accuracy"] is not None:
        rows.append(("Validation accuracy", f"{result['validation_accuracy']:.2%}"))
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
