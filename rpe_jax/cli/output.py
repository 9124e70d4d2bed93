"""Results on standard output: one JSON value, or a table."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rpe_jax._errors import UsageError
from rpe_jax._text import printable_lines
from rpe_jax.tasks import METRICS, task_class


def print_json(value: Any) -> None:
    """Print strict JSON."""
    print(json.dumps(value, indent=2, allow_nan=False))


def print_csv(text: str) -> None:
    """Print CSV exactly, or not at all: a program that reads it would take an escaped name for another name."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError as error:
        raise UsageError(
            f"Standard output is in {encoding}, which lacks the character U+{ord(text[error.start]):04X}. "
            "Set PYTHONIOENCODING=utf-8, or use --json."
        ) from None
    print(text, end="")


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, without a header row if all headers are empty. Cells are text, never markup."""
    table = Table(box=box.SIMPLE_HEAD, show_header=any(headers), show_edge=False)
    for header in headers:
        table.add_column(_plain(header), overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=200)  # in a file or a pipe, keep each row on one line
    console.print(_plain(title), style="bold")
    console.print(table)
    console.print()


def _plain(value: object) -> Text:
    return Text(printable_lines(str(value)))


def print_scores(title: str, result: dict[str, Any], metric: str | None, more: Iterable[tuple[str, str]] = ()) -> None:
    """Print a result's test metrics, the chosen one first and each beside the baselines', and more rows."""
    task = task_class(result["task"])
    test = result["test_metrics"] or {}
    constant = result.get("baseline_metrics") or {}
    linear = result.get("linear_baseline") or {}
    rows = []
    for name in sorted(test, key=lambda name: name != metric) if result["test_examples"] else ():
        shown = METRICS[name].format(test[name])
        if not rows:
            shown += f" of {result['test_examples']:,} {task.examples_name}"
        beside = f"constant: {METRICS[name].format(constant[name])}" if name in constant else ""
        if name in linear:
            beside = f"{beside:<19} linear: {METRICS[name].format(linear[name])}"
        rows.append((f"Test {METRICS[name].title}", f"{shown:<27} {beside}".rstrip()))
    print_table(title, ("", ""), [*rows, *more])
