"""What a finished run keeps of its test split: each example's prediction, and the jackknife of each metric."""

import math
from typing import Any

import numpy as np

from rpe_jax.data import TEST, Dataset
from rpe_jax.tasks import BLOCKS, Outcomes, deal_blocks, leave_blocks_out
from rpe_jax.training.options.plan import Plan


def prediction_columns(plan: Plan, dataset: Dataset, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
    """Return `predictions.csv`. `examples` has the index in the test split of each row of the outcomes."""
    index = dataset._index
    count = len(dataset.test)
    columns = index.columns(np.flatnonzero(index.roles == TEST))
    columns["variant"] = [plan.encoding] * count
    columns["seed"] = [plan.seed] * count
    if plan.dataset.fold is not None:
        columns["fold"] = [plan.dataset.fold[0]] * count
    return columns | plan.task.prediction_columns(outcomes, examples)


def jackknife_record(plan: Plan, dataset: Dataset, outcomes: Outcomes, examples: np.ndarray) -> dict[str, Any]:
    """Return `jackknife.json`, from which a study works out how much the choice of test examples matters."""
    index = dataset._index
    groups = np.arange(len(dataset.test))
    if index.groups is not None:
        groups = index.groups[index.roles == TEST]
    if dataset.test.kind.is_stream:  # neighbouring windows of a text are alike
        groups = groups * BLOCKS // len(groups)
    metrics = {}
    for name, own in leave_blocks_out(outcomes, deal_blocks(groups)[examples], plan.task.metrics).items():
        scores = [score if math.isfinite(score) else None for score in own.scores]
        metrics[name] = {"scores": scores, "resolution": own.resolution}
    return {"grouped": len(np.unique(groups)) < len(groups), "metrics": metrics}
