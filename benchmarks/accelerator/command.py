"""The command: what it measures, in which order, and the report."""

import dataclasses
import functools
import importlib.util
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import steps
from benchmarks.accelerator.checks import CHECKS, check_backend
from benchmarks.attention.cases import Case, Contestant, our_contestant, stock_contestant
from benchmarks.attention.command import peer_contestant, time_contestants
from benchmarks.machine import describe_machine, machine_line
from rpe_jax._errors import UsageError
from rpe_jax._files import write_atomically, write_json
from rpe_jax.cli.entry import prepare_jax
from rpe_jax.engine.devices import make_mesh
from rpe_jax.functional.attention import Implementation
from rpe_jax.study.reporting.report import markdown_table, markdown_text
from rpe_jax.study.reporting.tables import ReportTable

logger = logging.getLogger("rpe_jax")
Row = dict[str, Any]

# Nothing starts after this. The longest part, the steps, takes a minute or two.
_SECONDS_TO_START = 8 * 60
_KERNELS: dict[str, Implementation] = {"cpu": "native", "gpu": "cudnn", "tpu": "splash"}
_NOTES = {"attention": "Times are for the value and the gradients. A ratio of times above 1 means that ours is faster."}
_CASES = (
    Case("cayley", heads=12, head_dim=64, causal=False, tokens=197, batch=128, dtype="bfloat16"),
    Case("rope", heads=16, head_dim=128, causal=True, tokens=4096, batch=4, dtype="bfloat16"),
    Case("cayley", heads=16, head_dim=128, causal=True, tokens=4096, batch=4, dtype="bfloat16"),
    Case("alibi", heads=8, head_dim=64, causal=True, tokens=8192, batch=1, dtype="bfloat16"),
    Case("cayley", heads=8, head_dim=64, causal=True, tokens=32768, batch=1, dtype="bfloat16"),
    Case("cayley", heads=8, head_dim=64, causal=False, tokens=2048, batch=4, dtype="float32"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Check attention's back ends on this machine's card, then time attention and our steps. It needs no data."""

    out: Path = Path("accelerator")
    """The folder for report.md and report.json. They are rewritten after each measurement."""
    small: bool = False
    """A few tiny cases, which a CPU can run."""


class _Part(NamedTuple):
    """A measurement, and the table that its row goes in."""

    table: str
    name: str
    measure: Callable[[], Row]


def _parts(small: bool) -> Iterator[_Part]:
    kernel = _KERNELS[jax.default_backend()]
    for check in CHECKS[:1] if small else CHECKS:
        for name in None, "tiled", kernel:
            yield _Part("checks", check.name, functools.partial(check_backend, check, name))
    cases = _CASES
    if small:
        cases = [case._replace(heads=2, head_dim=8, tokens=33, batch=1) for case in (_CASES[0], _CASES[3])]
    for case in cases:
        yield _Part("attention", f"{case.encoding} at {list(case.shape)}", functools.partial(_time_attention, case))
    for dtype in ("bfloat16",) if small else ("bfloat16", "float32"):
        options = steps.Arguments(data="cifar10", encodings=("cayley",), dtype=dtype, devices=1, rounds=7)
        if small:
            options = dataclasses.replace(options, data="mnist", batch_size=4, embed_dim=16, num_heads=2, rounds=1)
        yield _Part("steps", f"the steps in {dtype}", functools.partial(_time_steps, options))


def _time_attention(case: Case) -> Row:
    """Time the value and the gradients. A contestant that cannot run here is named with its reason."""
    makers = {"stock": stock_contestant, "torch": _torch_contestant}
    contestants = {"ours": our_contestant(case, "splash" if _is_for_splash(case) else None)}
    missing = []
    for name, make in makers.items():
        try:
            contestants[name] = make(case)
        except (RuntimeError, ValueError, ImportError, OSError) as error:
            missing.append(f"{name}: {str(error).splitlines()[0]}")
    times = dict(zip(contestants, time_contestants(case, list(contestants.values()), rounds=7), strict=True))
    row: Row = {"encoding": case.encoding, "causal": case.causal, "shape": list(case.shape), "dtype": case.dtype}
    row["ms"] = round(statistics.median(times["ours"]), 3)
    row["working_mb"] = round((contestants["ours"].working_bytes or 0) / 1e6, 1)
    for name in makers:
        ratios = np.divide(times[name], times["ours"]) if name in times else None
        row[f"{name}_over_ours"] = None if ratios is None else round(float(np.median(ratios)), 2)
    return row | {"missing": "; ".join(missing)}


def _is_for_splash(case: Case) -> bool:
    return jax.default_backend() == "tpu" and case.encoding != "alibi"


def _torch_contestant(case: Case) -> Contestant:
    if not all(map(importlib.util.find_spec, ("torch", "rotary_embedding_torch"))):
        raise UsageError("pip install '.[peers]'")
    return peer_contestant(case)


def _time_steps(options: steps.Arguments) -> Row:
    (row,) = steps.measure(options)
    times = {name: round(row[name], 2) for name in ("train_step_ms", "eval_step_ms", "compile_seconds")}
    return {name: row[name] for name in ("data", "preset", "batch_size", "dtype")} | times


def _markdown(report: dict[str, Any]) -> str:
    parts = [f"# {markdown_text(machine_line(report['machine']))}\n"]
    for title, rows in report.items():
        if title != "machine" and rows:
            headers = tuple(name.replace("_", " ") for name in rows[0])
            cells = [tuple("" if cell is None else str(cell) for cell in row.values()) for row in rows]
            table = ReportTable(title.capitalize(), headers, "l" * len(headers), cells, _NOTES.get(title, ""))
            parts.append(markdown_table(table))
    return "\n".join(parts)


def run(arguments: Arguments) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the card's memory too
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts its memory would log each use
    deadline = time.monotonic() + _SECONDS_TO_START
    prepare_jax()
    if jax.default_backend() == "cpu" and not arguments.small:
        raise UsageError("JAX finds no GPU or TPU. Install '.[cuda]', or add --small to try the command on the CPU.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"machine": None, "checks": [], "attention": [], "steps": [], "unfinished": []}
    for part in _parts(arguments.small):
        logger.info("Measuring %s", part.name)
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("there was no time left")
            report[part.table].append(part.measure())
        except (RuntimeError, TimeoutError) as error:
            report["unfinished"].append({"measurement": part.name, "reason": str(error).partition("\n")[0]})
        report["machine"] = describe_machine(make_mesh(1))
        write_json(arguments.out / "report.json", report)
        write_atomically(arguments.out / "report.md", _markdown(report))
    print(_markdown(report), end="")
    has_failed = any(row["outcome"] == "FAILED" for row in report["checks"])
    has_kernel = any(row["calls_a_kernel"] for row in report["checks"])
    if report["checks"] and not has_kernel:
        logger.warning("No check ran on %s, so the times are those of plain JAX.", _KERNELS[jax.default_backend()])
    return int(bool(report["unfinished"]) or has_failed or not has_kernel)
