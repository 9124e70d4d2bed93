"""A run's loop: epochs, validation, checkpoints, a stop at SIGINT or SIGTERM, and the weights to keep."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from rpe_jax.data import Dataset
from rpe_jax.engine import (
    Evaluator,
    diverged,
    epoch_rows,
    fade_table,
    fail_together,
    from_leader,
    on_any_host,
)
from rpe_jax.pretrained import fill_weights
from rpe_jax.tasks import METRICS, Metric, Outcomes, Task
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.run.building import build_evaluator, build_model, build_trainer
from rpe_jax.training.run.checkpoints import (
    Checkpoint,
    named_arrays,
    newest_intact,
    restore_weights,
    restored,
    save_checkpoint,
)
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.monitor import Monitor

SECONDS_BETWEEN_CHECKPOINTS = 600  # within a long epoch
# A checkpoint can take longer than a short epoch. So an epoch gets one only after this share of the run, or this long.
_SHARE_BETWEEN_SHORT_EPOCHS = 0.1
_SECONDS_BETWEEN_SHORT_EPOCHS = 30
_POINTS_AN_EPOCH = 20
logger = logging.getLogger("rpe_jax")


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal, after saving a checkpoint. The same call resumes it."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class StopRequest:
    """The first signal that arrived, if any."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._at = 0.0

    def __call__(self) -> bool:
        return self.signal_number is not None

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number is None:
            self.signal_number, self._at = number, time.monotonic()
        elif time.monotonic() - self._at > 1:  # a launcher that forwards a signal delivers it twice at once
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Catch both signals within the block. A second one ends the process at once, which a run also survives."""
    request = StopRequest()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request._receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclasses.dataclass
class Progress:
    """All that a checkpoint holds beside arrays. Batches and random draws follow from the seed and the step."""

    step: int = 0
    train_seconds: float = 0.0
    epochs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    this_epoch: list[list[float]] = dataclasses.field(default_factory=list)  # each step's first three `StepMetrics`
    kept_step: int | None = None  # once the run has chosen its weights
    logit_scale: float = 1.0


class Loop:
    """A run in progress. It starts from the folder's newest intact checkpoint."""

    def __init__(self, plan: Plan, dataset: Dataset, folder: RunFolder, mesh: Mesh) -> None:
        self.plan = plan
        self.dataset = dataset
        self.folder = folder
        self.mesh = mesh
        self.model = build_model(plan)
        checkpoint = from_leader(lambda: newest_intact(folder.checkpoints))
        if checkpoint is not None:
            restore_weights(self.model, checkpoint)
        elif plan.pretrained is not None:
            with fail_together():
                fill_weights(self.model, plan.pretrained, head=False)
            assert self.model.head is not None
            # A head of zeros, so that no random gradient disturbs the checkpoint's weights.
            self.model.head.kernel[...] = jnp.zeros_like(self.model.head.kernel[...])
        self.trainer = build_trainer(plan, self.model, dataset.train, mesh)
        self.progress = Progress()
        self._best_params = {} if checkpoint is None else checkpoint.best
        if checkpoint is not None:
            self.progress = Progress(**checkpoint.progress)
            self.trainer.restore_optimizer(restored(self.trainer.optimizer_state(), checkpoint.optimizer))
        self.resumed_from_step = self.progress.step
        self._saved_step = self.progress.step
        self._saved_at = time.monotonic()
        self.scoring_compile_seconds = 0.0

    def evaluator(self) -> Evaluator:
        """Return an evaluator of the current weights."""
        self.trainer.update(self.model)
        fade_table(self.model, self.progress.step, self.plan.fade_steps)
        return build_evaluator(self.plan, self.model, self.mesh)

    def outcomes(self, role: str) -> tuple[Outcomes, np.ndarray]:
        """Return the outcomes of the current weights on a split, and the example of each."""
        evaluator = self.evaluator()
        outcomes, examples = evaluator.indexed_outcomes(getattr(self.dataset, role), self.plan.task)
        self.scoring_compile_seconds += evaluator.compile_seconds
        if outcomes.known.any() and not math.isfinite(loss := METRICS["loss"].compute(outcomes)):
            raise diverged(f"The {role} loss is {loss} after step {self.progress.step}")
        return outcomes, examples

    def validate(self) -> dict[str, Any]:
        """Return the `score_keys` of the current weights on the validation split."""
        outcomes = self.outcomes("validation")[0] if len(self.dataset.validation) else None
        return score_keys("validation", outcomes, self.plan.task)

    def train(self, stop: StopRequest, monitor: Monitor) -> None:
        """Train to the last step, or raise `Interrupted` after a checkpoint."""
        plan = self.plan
        progress = self.progress
        while progress.step < plan.total_steps:
            epoch, done = divmod(progress.step, plan.steps_per_epoch)
            rows = epoch_rows(len(self.dataset.train), plan.batch_size, plan.stream_seed, epoch)
            rows = rows[: plan.total_steps - epoch * plan.steps_per_epoch]
            self.trainer.begin_epoch(epoch)
            self._take_steps(rows[done:], stop, monitor)
            ends_epoch = len(progress.this_epoch) == len(rows)
            if ends_epoch:
                monitor.finished_epoch(self._finish_epoch())
            if ends_epoch and plan.keep == "best":
                self._track_best()
            if on_any_host(not ends_epoch or self._checkpoint_is_due()):
                self._save()
            if on_any_host(stop()):
                self._save()
                raise Interrupted(
                    f"Stopped after step {progress.step} of {plan.total_steps}, which is saved in {self.folder.path}. "
                    "Run the same command to go on.",
                    stop.signal_number or signal.SIGTERM,
                )

    def _take_steps(self, rows: np.ndarray, stop: StopRequest, monitor: Monitor) -> None:
        progress = self.progress
        trainer = self.trainer
        compiling = trainer.compile_seconds
        start = time.perf_counter()

        def pause() -> bool:
            return stop() or time.perf_counter() - start > SECONDS_BETWEEN_CHECKPOINTS

        for figures in trainer.run(rows, progress.step, pause):
            progress.this_epoch.append([figures.loss, figures.running, figures.penalty])
            progress.step += 1
            monitor.stepped(progress.step, figures.loss)
        progress.train_seconds += time.perf_counter() - start - (trainer.compile_seconds - compiling)

    def _finish_epoch(self) -> dict[str, Any]:
        """Return the epoch's row of `metrics.jsonl`, and start the next."""
        progress = self.progress
        task = self.plan.task
        losses, running, penalties = zip(*progress.this_epoch, strict=True)
        row = {
            "epoch": len(progress.epochs) + 1,
            "step": progress.step,
            "train_loss": statistics.fmean(losses),
            f"train_{task.running_metric.name}": statistics.fmean(running),
        }
        if self.plan.rational_l2:
            row["train_penalty"] = statistics.fmean(penalties)
        row |= self.validate()
        row["train_seconds"] = progress.train_seconds
        row["loss_curve"] = _loss_curve(np.array(losses), progress.step)
        progress.this_epoch = []
        progress.epochs.append(row)
        return row

    def _track_best(self) -> None:
        """Remember the weights that are best on validation. After the last step, go back to them, and calibrate."""
        progress = self.progress
        task = self.plan.task
        rows = [row for row in progress.epochs if row["step"] >= self.plan.fade_steps]
        merit = functools.partial(_merit, task.kept_by)
        best = max((row for row in rows if row["validation_loss"] is not None), key=merit, default=None)
        if best is None:
            return
        if best["step"] == progress.step:
            self._best_params = named_arrays(self.trainer.params())
        if progress.step < self.plan.total_steps:
            return
        outcomes, _ = self.outcomes("validation")
        progress.kept_step = progress.step
        index = rows.index(best)
        sustained = statistics.median_high(map(merit, rows[max(0, index - 1) : index + 2]))  # not one lucky epoch
        if sustained - merit(rows[-1]) > task.least_gain(outcomes):
            progress.kept_step = best["step"]
            self.trainer.restore_params(restored(self.trainer.params(), self._best_params))
            outcomes, _ = self.outcomes("validation")
        self._best_params = {}
        self._calibrate(outcomes)
        logger.info(
            "Keeping the weights of step %d, with outputs scaled by %.2f.", progress.kept_step, progress.logit_scale
        )

    def _calibrate(self, validation: Outcomes) -> None:
        """Put the calibration into the head's weights, so that every use of the model has it."""
        calibration = self.plan.task.calibration(validation, self.dataset.train.labels)
        if calibration is None:
            return
        params = self.trainer.params()
        arrays = named_arrays(params)
        arrays["head.kernel"] = (calibration.scale * arrays["head.kernel"]).astype(np.float32)
        arrays["head.bias"] = (calibration.scale * arrays["head.bias"] + calibration.shift).astype(np.float32)
        self.trainer.restore_params(restored(params, arrays))
        self.progress.logit_scale = calibration.scale

    def _checkpoint_is_due(self) -> bool:
        step = self.progress.step
        total = self.plan.total_steps
        if step == total or step - self._saved_step >= _SHARE_BETWEEN_SHORT_EPOCHS * total:
            return True
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SHORT_EPOCHS

    def _save(self) -> None:
        if self.progress.step == self._saved_step:
            return
        params = named_arrays(self.trainer.params())
        optimizer = named_arrays(self.trainer.optimizer_state())
        if self.plan.tune != "all":  # the untrained weights too, so that the folder needs no pretrained model
            params = named_arrays(jax.device_get(nnx.as_pure(nnx.state(self.model, nnx.Param)))) | params
        if not all(np.isfinite(array).all() for array in (*params.values(), *optimizer.values())):
            raise diverged(f"The weights are not finite after step {self.progress.step}")
        checkpoint = Checkpoint(params, optimizer, dataclasses.asdict(self.progress), self._best_params)
        from_leader(functools.partial(save_checkpoint, self.folder.checkpoints, self.progress.step, checkpoint))
        from_leader(lambda: self.folder.write_metrics(self.progress.epochs))
        self._saved_step = self.progress.step
        self._saved_at = time.monotonic()


def _merit(metric: Metric, row: dict[str, Any]) -> float:
    scores = row["validation_metrics"] | {"loss": row["validation_loss"]}
    return metric.merit(scores[metric.name])


def _loss_curve(losses: np.ndarray, last_step: int) -> list[list[float]]:
    """Return some of an epoch's steps, each with the mean loss since the one before."""
    first_step = last_step - len(losses) + 1
    windows = np.array_split(np.arange(len(losses)), min(len(losses), _POINTS_AN_EPOCH))
    return [[first_step + int(window[-1]), round(float(losses[window].mean()), 6)] for window in windows]


def score_keys(split: str, outcomes: Outcomes | None, task: Task) -> dict[str, Any]:
    """Return a split's JSON keys, such as `test_loss`. Without outcomes, their values are None."""
    metrics = None if outcomes is None else task.score(outcomes)
    loss = math.nan if outcomes is None else METRICS["loss"].compute(outcomes)
    keys: dict[str, Any] = {}
    if METRICS["accuracy"] in task.metrics:
        keys[f"{split}_accuracy"] = metrics and metrics["accuracy"]
    keys[f"{split}_loss"] = loss if math.isfinite(loss) else None
    keys[f"{split}_metrics"] = metrics
    return keys
