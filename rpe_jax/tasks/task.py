"""The interface of a task."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax.tasks.calibration import Calibration
from rpe_jax.tasks.labels import MISSING, Labels, RawLabels, match_columns
from rpe_jax.tasks.metrics import LOSS, Metric, Outcomes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_SUMMED_LOSS = 2.0
LinearModel = Callable[[np.ndarray], np.ndarray]  # from `[examples, features]` to outputs like a model's


class LossOptions(NamedTuple):
    """The options of a run that change its training loss."""

    label_smoothing: float = 0.0
    class_weights: Literal["balanced"] | tuple[float, ...] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """What a model predicts. It is hashable, since steps are compiled for it.

    Labels are as a `Split` holds them. Targets are those labels in the form that the loss takes, on the device.

    Attributes:
        names: of the classes, or of the columns of targets. The model's head has an output for each.
        per_token: whether each token has a target, and not each example.
        per_pixel: whether each pixel or voxel has one.
        numeric: whether labels are columns of numbers, so that a reader of text must parse them.
        mixable: whether the loss for a mixture of two examples is that mixture of the losses for their targets.
        metrics: the first is the default.
        running_metric: a mean over targets, which is followed during training.
        kept_by: the metric on validation by which a run keeps its best weights.
        loss_options: the fields of `LossOptions` that it takes.
        output_name: what `in_user_units` returns, for an exported file's description.
        examples_name: what its examples are called in tables.
    """

    per_token: ClassVar[bool] = False
    per_pixel: ClassVar[bool] = False
    numeric: ClassVar[bool] = True
    mixable: ClassVar[bool] = False
    metrics: ClassVar[tuple[Metric, ...]]
    running_metric: ClassVar[Metric]
    kept_by: ClassVar[Metric] = LOSS
    loss_options: ClassVar[tuple[str, ...]] = ()
    output_name: ClassVar[str] = "logits"
    examples_name: ClassVar[str] = "examples"

    names: tuple[str, ...]

    def __post_init__(self) -> None:
        normalise_fields(self)

    def head_options(self) -> dict[str, Any]:
        """Return the options of `ModelConfig` that follow from what is predicted."""
        return {"num_classes": len(self.names), "per_token": self.per_token, "per_pixel": self.per_pixel}

    # Labels, on the host.

    @classmethod
    @abc.abstractmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        """Turn the values in a user's data into labels. Refuse those that suit another task, and name it."""

    def match_labels(self, labels: Labels, where: str) -> np.ndarray:
        """Return other data's labels with this task's columns or classes, which are matched by name."""
        return match_columns(labels, self.names, where)

    @abc.abstractmethod
    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        """Return one split's labels in their stored type, and missing at padding. Refuse those of another task."""

    @abc.abstractmethod
    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        """Refuse labels from which nothing can be learned. They are given by the names of their splits."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Return a whole number for each example. A split keeps the proportions of these."""
        return np.zeros(len(labels), np.int32)

    def fitted(self, labels: np.ndarray, options: LossOptions) -> Self:
        """Return the task with these options, and with any statistics that it takes from the training labels."""
        return self

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels

    # Training, on the device.

    def known(self, targets: Array) -> Array:
        """Return True for each target that is not missing."""
        return targets != MISSING

    def weights(self, targets: Array) -> Array:
        """Return each target's weight in the mean loss: 0 if it is missing."""
        return self.known(targets).astype(np.float32)

    @abc.abstractmethod
    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return each target's training loss. It and its gradient must be finite at missing targets too."""

    @abc.abstractmethod
    def running_values(self, outputs: Array, targets: Array) -> Array:
        """Return each target's value of `running_metric`."""

    # Scoring.

    def summarise(self, outputs: Array, targets: Array) -> Array:
        """Return as much of the outputs as `outcomes` needs. Only this leaves the device."""
        return outputs

    @abc.abstractmethod
    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        """Return what a batch's summary says of each of its labels."""

    def examples_of(self, outcomes: Outcomes, summary: np.ndarray) -> np.ndarray:
        """Return the example in the batch of each row of a summary's outcomes."""
        return np.arange(len(summary)).repeat(len(outcomes.labels) // len(summary))

    @abc.abstractmethod
    def constant(self, labels: np.ndarray) -> tuple[float, ...]:
        """Return the prediction that ignores the input: the class frequencies, or the mean, of these labels."""

    @abc.abstractmethod
    def constant_outcomes(self, constant: tuple[float, ...], labels: np.ndarray) -> Outcomes:
        """Return the outcomes of always predicting `constant`."""

    def least_gain(self, validation: Outcomes) -> float:
        """Return by how much an earlier epoch must beat the last in `kept_by`. Less is mostly luck."""
        return _LEAST_SUMMED_LOSS / validation.count(validation.known)

    def calibration(self, validation: Outcomes, labels: np.ndarray) -> Calibration | None:
        """Return what makes the outputs' probabilities hold, if the task has any. `labels` are those of training."""
        return None

    def fit_linear(self, features: np.ndarray, labels: np.ndarray, penalty: float) -> LinearModel | None:
        """Return a linear model with an L2 penalty, if the task has one."""
        return None

    def score(self, outcomes: Outcomes) -> dict[str, float | None]:
        """Return every metric by its name. One that is undefined is None."""
        values = {metric.name: metric.compute(outcomes) for metric in self.metrics}
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    @classmethod
    def metric(cls, name: str | None) -> Metric:
        """Return the named metric, or the default one."""
        for metric in cls.metrics:
            if name in (None, metric.name):
                return metric
        raise UsageError(f"This task has no metric {name!r}. Choose from: {', '.join(m.name for m in cls.metrics)}.")

    # Showing results.

    def in_user_units(self, outputs: Array) -> Array:
        """Return what an exported file gives for the model's outputs."""
        return outputs

    def at_size(self, outputs: Array, size: tuple[int, ...]) -> Array:
        """Return a batch's outputs for images that had this size before they were resized."""
        return outputs

    def expectation(self, output: np.ndarray) -> np.ndarray:
        """Return an example's output in the form in which several runs' are averaged."""
        return output

    def from_expectation(self, mean: np.ndarray) -> np.ndarray:
        """The inverse of `expectation`."""
        return mean

    @abc.abstractmethod
    def describe(self, output: np.ndarray) -> dict[str, Any]:
        """Return the JSON object for one example's output, from which any padding has been removed."""

    def prediction_columns(self, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
        """Return columns for `predictions.csv`, with a row an example. `examples` has that of each row of the outcomes.

        By default these are an example's number of targets, and its mean loss.
        """
        known = outcomes.known.reshape(len(examples), -1)
        counts = np.bincount(examples, known.sum(axis=1)).astype(int).tolist()
        sums = np.bincount(examples, np.where(known, outcomes.losses.reshape(known.shape), 0).sum(axis=1)).tolist()
        losses = [total / count if count else None for total, count in zip(sums, counts, strict=True)]
        return {"targets": counts, "loss": losses}

    def details(self, outcomes: Outcomes) -> dict[str, Any]:
        """Return further JSON keys for `evaluate`."""
        return {}

    @abc.abstractmethod
    def draw(self, outcomes: Outcomes, title: str) -> "Figure":
        """Draw the plot that `evaluate` writes."""


def wrong_labels(where: str, labels: np.ndarray, needs: str) -> UsageError:
    """Build the error for labels of the wrong shape or type."""
    return UsageError(f"The labels of {where} are {labels.dtype} {list(labels.shape)}, but this task needs {needs}.")


def without_padding(labels: np.ndarray, mask: np.ndarray | None, missing: float) -> np.ndarray:
    """Return labels for tokens in which those of padding are missing."""
    if mask is None:
        return labels
    return np.where(mask, labels, labels.dtype.type(missing))
