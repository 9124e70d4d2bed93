"""What a run shows while it trains: a bar on a terminal, a line an epoch, and optionally TensorBoard."""

import contextlib
import datetime
import importlib.util
import logging
import time
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rpe_jax._errors import UsageError

logger = logging.getLogger("rpe_jax")
_SECONDS_BETWEEN_LINES = 30


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UsageError(
            "TensorBoard logging needs tensorboardX. In the project's folder: pip install '.[tensorboard]'"
        )


class Monitor(contextlib.ExitStack):
    """Reports progress to standard error. Where that is no terminal, a line now and then replaces the bar."""

    def __init__(self, first: int, total: int, *, bar: bool, tensorboard: Path | None) -> None:
        super().__init__()
        self.first, self.total, self.tensorboard = first, total, tensorboard
        console = Console(stderr=True)
        self.bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (bar and (console.is_terminal or console.is_jupyter)),
        )
        self.task = self.bar.add_task("training", total=total, completed=first)
        self.start = self.last_line = time.monotonic()
        self.writer: Any = None

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self.enter_context(self.bar)
        if self.tensorboard is not None:
            from tensorboardX import SummaryWriter

            # Steps after the checkpoint are about to be taken again, so hide their earlier events.
            self.writer = self.enter_context(SummaryWriter(str(self.tensorboard.absolute()), purge_step=self.first + 1))
        return self

    def stepped(self, step: int, loss: float) -> None:
        self.bar.update(self.task, completed=step, description=f"loss {loss:.3f}")
        if self.writer is not None:
            self.writer.add_scalar("train/loss", loss, step)
        if self.bar.disable and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self._line(f"step {step} of {self.total}: loss {loss:.3f}", step)

    def finished_epoch(self, row: dict[str, Any]) -> None:
        text = f"epoch {row['epoch']}: loss {row['train_loss']:.3f}"
        if row["validation_accuracy"] is not None:
            text += f", validation accuracy {row['validation_accuracy']:.2%}"
        self._line(text, row["step"])
        for name in ("train_accuracy", "validation_loss", "validation_accuracy") if self.writer is not None else ():
            if row[name] is not None:
                self.writer.add_scalar(name.replace("_", "/"), row[name], row["step"])

    def _line(self, text: str, step: int) -> None:
        self.last_line = time.monotonic()
        if self.first < step < self.total:
            left = (self.last_line - self.start) / (step - self.first) * (self.total - step)
            text += f", about {datetime.timedelta(seconds=round(left))} left"
        logger.info("%s", text)
