"""What a run shows: a bar on a terminal, a line an epoch, its curves, and optionally TensorBoard."""

import contextlib
import datetime
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from rpe_jax._plots import label_steps, plot_text, subplots
from rpe_jax._progress import ProgressBar
from rpe_jax.tasks import Metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger("rpe_jax")
_SECONDS_BETWEEN_LINES = 30


class Monitor(contextlib.ExitStack):
    """Reports progress to standard error. Where that is no terminal, a line now and then replaces the bar."""

    def __init__(self, first: int, total: int, metric: Metric, *, bar: bool, tensorboard: Path | None) -> None:
        super().__init__()
        self.first = first
        self.total = total
        self.metric = metric
        self.tensorboard = tensorboard
        self.bar = ProgressBar("training", total, done=first, enabled=bar)
        self.start = self.last_line = time.monotonic()
        self.events: _EventWriter | None = None

    def __enter__(self) -> Self:
        if self.tensorboard is not None:
            self.events = self.enter_context(contextlib.closing(_EventWriter(self.tensorboard, self.first + 1)))
        self.enter_context(self.bar)
        return self

    def stepped(self, step: int, loss: float) -> None:
        self.bar.update(step, f"loss {loss:.3f}")
        if self.events is not None:
            self.events.scalar("train/loss", loss, step)
        if not self.bar.visible and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self._line(f"step {step} of {self.total}: loss {loss:.3f}", step)

    def finished_epoch(self, row: dict[str, Any]) -> None:
        text = f"epoch {row['epoch']}: loss {row['train_loss']:.3f}"
        if "train_penalty" in row:
            text += f", penalty {row['train_penalty']:.3g}"
        validation = row["validation_metrics"]
        if validation is not None:
            text += f", validation {self.metric.title} {self.metric.format(validation[self.metric.name])}"
        if row["validation_loss"] is not None and self.metric.name != "loss":
            text += f" and loss {row['validation_loss']:.3f}"
        self._line(text, row["step"])
        if self.events is None:
            return
        scalars = {f"validation/{name}": value for name, value in (validation or {}).items()}
        scalars["validation/loss"] = row["validation_loss"]
        for name, value in row.items():
            if name.startswith("train_") and name not in ("train_loss", "train_seconds"):
                scalars[name.replace("_", "/", 1)] = value
        for name, value in scalars.items():
            if value is not None:
                self.events.scalar(name, value, row["step"])

    def _line(self, text: str, step: int) -> None:
        self.last_line = time.monotonic()
        if self.first < step < self.total:
            left = (self.last_line - self.start) / (step - self.first) * (self.total - step)
            text += f", about {datetime.timedelta(seconds=round(left))} left"
        logger.info("%s", text)


class _EventWriter:
    """A TensorBoard event file. Unlike `SummaryWriter`, it has no thread that a failed write could end."""

    def __init__(self, folder: Path, first: int) -> None:
        self.path = folder.absolute() / f"events.out.tfevents.{time.time_ns()}"
        self.file: Any = None
        self.failed = False
        self._write(file_version="brain.Event:2")
        # Steps after the checkpoint are about to be taken again, so hide their earlier events.
        self._write(step=first, session_log={"status": "START"})

    def scalar(self, name: str, value: float, step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": name, "simple_value": value}]})

    def close(self) -> None:
        if self.file is not None:
            with contextlib.suppress(OSError):  # a write has failed, and said so
                self.file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto import event_pb2
        from tensorboardX.record_writer import RecordWriter

        if self.failed:
            return
        try:
            if self.file is None:
                self.path.parent.mkdir(exist_ok=True)
                self.file = RecordWriter(str(self.path))
            self.file.write(cast(Any, event_pb2).Event(wall_time=time.time(), **fields).SerializeToString())
            self.file.flush()
        except OSError as error:  # a lost log is no reason to lose a run, or to leave other hosts waiting
            logger.warning("The TensorBoard log in %s is incomplete: %s.", self.path.parent, error.strerror or error)
            self.failed = True


def draw_curves(
    rows: list[dict[str, Any]], title: str, metric: Metric, *, smoothed: bool, kept_step: int | None = None
) -> "Figure":
    """Plot the loss and a metric against the step, from the rows of `metrics.jsonl`."""
    figure, ((loss, score),) = subplots(plot_text(title, width=90), 1, 2, (9, 3.6), sharex=True)
    curve = [point for row in rows for point in row["loss_curve"]]
    label = "train, on smoothed labels" if smoothed else "train"
    loss.plot(*zip(*curve, strict=True), "-" if len(curve) > 1 else "o", linewidth=1, label=label)

    def plot_epochs(axes: Any, values: list[float | None], label: str, colour: str, scale: int = 1) -> None:
        points = [(row["step"], scale * value) for row, value in zip(rows, values, strict=True) if value is not None]
        if points:
            axes.plot(*zip(*points, strict=True), "o-", markersize=3, label=label, color=colour)

    plot_epochs(loss, [row["validation_loss"] for row in rows], "validation", "C1")
    trained = [row.get(f"train_{metric.name}") for row in rows]
    plot_epochs(score, trained, "train, mean of the epoch", "C0", metric.scale)
    validated = [(row["validation_metrics"] or {}).get(metric.name) for row in rows]
    plot_epochs(score, validated, "validation", "C1", metric.scale)
    for axes, name in (loss, "loss"), (score, metric.heading):
        if kept_step is not None:
            axes.axvline(kept_step, color="grey", linestyle=":", label="weights kept")
        label_steps(axes, name)
        if axes.lines:
            axes.legend()
    return figure
