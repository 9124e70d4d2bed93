"""What a model predicts: its targets, its loss, its metrics, and how an output is shown."""

from rpe_jax._errors import require_choice
from rpe_jax.tasks.classification import Classification, MultiLabel, NextToken, TokenClassification
from rpe_jax.tasks.jackknife import BLOCKS as BLOCKS
from rpe_jax.tasks.jackknife import Jackknife as Jackknife
from rpe_jax.tasks.jackknife import deal_blocks as deal_blocks
from rpe_jax.tasks.jackknife import leave_blocks_out as leave_blocks_out
from rpe_jax.tasks.labels import MISSING as MISSING
from rpe_jax.tasks.labels import Labels as Labels
from rpe_jax.tasks.labels import RawLabels as RawLabels
from rpe_jax.tasks.labels import as_texts as as_texts
from rpe_jax.tasks.labels import merge_classes as merge_classes
from rpe_jax.tasks.labels import refuse_measurements as refuse_measurements
from rpe_jax.tasks.metrics import METRICS as METRICS
from rpe_jax.tasks.metrics import Metric as Metric
from rpe_jax.tasks.metrics import Outcomes as Outcomes
from rpe_jax.tasks.plots import class_colours as class_colours
from rpe_jax.tasks.plots import plot_masks as plot_masks
from rpe_jax.tasks.regression import Regression, TokenRegression
from rpe_jax.tasks.segmentation import Segmentation as Segmentation
from rpe_jax.tasks.task import LossOptions as LossOptions
from rpe_jax.tasks.task import Task as Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multi-label": MultiLabel,
    "token-classification": TokenClassification,
    "token-regression": TokenRegression,
    "segmentation": Segmentation,
    "next-token": NextToken,
}
DEFAULT_TASK = "classification"
TEXT_TASK = "next-token"


def task_class(name: str) -> type[Task]:
    """Return the task with this name, or raise an error that lists all."""
    require_choice("task", name, TASKS)
    return TASKS[name]
