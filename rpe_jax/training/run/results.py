"""The end of a run: its one look at the test split, the baselines, and the files that record them."""

import functools
import logging
from typing import Any

import numpy as np

from rpe_jax._files import write_atomically, write_json
from rpe_jax._plots import try_drawing
from rpe_jax.data import Split
from rpe_jax.engine import describe_device, from_leader, inference_milliseconds
from rpe_jax.nn import weights_of
from rpe_jax.tasks import Metric, Outcomes, Task
from rpe_jax.training.migrations import FORMAT_VERSION
from rpe_jax.training.run.linear_baseline import score_linear_baseline
from rpe_jax.training.run.loop import Loop, score_keys
from rpe_jax.training.run.monitor import draw_curves
from rpe_jax.training.run.predictions import jackknife_record, prediction_columns

logger = logging.getLogger("rpe_jax")
Metrics = dict[str, float | None]


def finish(loop: Loop, metric: Metric) -> dict[str, Any]:
    """Score the test split, once, and write the result."""
    plan = loop.plan
    task = plan.task
    progress = loop.progress
    dataset = loop.dataset
    validation = {key: progress.epochs[-1].get(key) for key in score_keys("validation", None, task)}
    if progress.kept_step is not None:
        validation = loop.validate()
    tested = None if plan.skip_test else loop.outcomes("test")
    test = score_keys("test", tested and tested[0], task)
    constant = linear = None
    if tested is not None:
        ours = test["test_metrics"]
        constant = score_constant(task, task.constant(dataset.train.labels), dataset.test, ours, metric)
        linear = from_leader(lambda: score_linear_baseline(dataset, task))
        _warn_unless_better(ours, linear or {}, metric, "a linear model on summaries of each example")
    result = {
        "format_version": FORMAT_VERSION,
        "dataset": plan.dataset.name,
        "task": plan.dataset.task,
        "encoding": plan.encoding,
        "architecture": plan.architecture,
        "preset": plan.preset,
        "seed": plan.seed,
        "parameters": sum(array.size for array in weights_of(loop.model).values()),
        "epochs": len(progress.epochs),
        "steps": progress.step,
        "kept_step": progress.kept_step or progress.step,
        "logit_scale": progress.logit_scale,
        "batch_size": plan.batch_size,
        "resumed_from_step": loop.resumed_from_step,
        **validation,
        "test_examples": None if plan.skip_test else len(dataset.test),
        **test,
        "baseline_metrics": constant,
        "linear_baseline": linear,
        "compile_seconds": loop.trainer.compile_seconds + loop.scoring_compile_seconds,
        "train_seconds": progress.train_seconds,
        "inference_ms_per_batch": inference_milliseconds(loop.evaluator(), dataset.train, 9, task),
        "device": describe_device(loop.mesh),
        "devices": loop.mesh.size,
        "run": str(loop.folder.path),
    }
    return from_leader(lambda: _write(loop, result, tested, metric))


def _write(
    loop: Loop, result: dict[str, Any], tested: tuple[Outcomes, np.ndarray] | None, metric: Metric
) -> dict[str, Any]:
    plan = loop.plan
    folder = loop.folder
    epochs = loop.progress.epochs
    folder.write_metrics(epochs)
    title = f"{plan.encoding} on {plan.dataset.name}, seed {plan.seed}"
    smoothed = plan.label_smoothing > 0
    draw = functools.partial(draw_curves, epochs, title, metric, smoothed=smoothed, kept_step=loop.progress.kept_step)
    if curves := try_drawing("curves.png", draw, 110):
        write_atomically(folder.path / "curves.png", curves)
    if tested is not None:
        folder.write_columns("predictions.csv", prediction_columns(plan, loop.dataset, *tested))
        jackknife = jackknife_record(plan, loop.dataset, *tested)
        write_json(folder.path / "jackknife.json", {"format_version": FORMAT_VERSION, **jackknife})
    write_json(folder.path / "result.json", result)
    return result


def score_constant(task: Task, constant: tuple[float, ...], test: Split, model: Metrics, metric: Metric) -> Metrics:
    """Return the metrics of always predicting the constant, and warn unless the model's are better."""
    baseline = task.score(task.constant_outcomes(constant, test.labels))
    is_better = _warn_unless_better(model, baseline, metric, "a constant prediction")
    if is_better and "loss" in model:
        _warn_unless_better(model, baseline, task.metric("loss"), "a constant prediction")
    return baseline


def _warn_unless_better(model: Metrics, baseline: Metrics, metric: Metric, name: str) -> bool:
    ours = model[metric.name]
    theirs = baseline.get(metric.name)
    if ours is None or theirs is None or metric.merit(ours) > metric.merit(theirs):
        return True
    scores = metric.format(ours), metric.format(theirs)
    logger.warning("The model does not beat %s: its test %s is %s, against %s.", name, metric.title, *scores)
    return False
