"""The tasks whose targets are numbers. The model predicts them standardised, and results are in the user's units."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.tasks.labels import Labels, RawLabels, as_numbers, column_names, read_columns
from rpe_jax.tasks.metrics import MAE, R2, RMSE, Outcomes
from rpe_jax.tasks.plots import plot_numbers
from rpe_jax.tasks.task import LinearModel, LossOptions, Task, without_padding, wrong_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HUBER_DELTA = 0.1  # the error, in standard deviations, at which the loss changes from a parabola to the absolute error
_STRATA = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class NumberTask(Task):
    """The smooth L1 loss on standardised targets. NaN marks a missing one.

    Attributes:
        mean: of each column in the training split.
        std: likewise. A constant column gets 1.
    """

    metrics = (MAE, RMSE, R2)
    running_metric = MAE
    output_name = "values"

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def _as_numbers(self, labels: np.ndarray, where: str) -> np.ndarray:
        if np.isinf(labels).any():
            example = np.argwhere(np.isinf(labels))[0, 0]
            raise UsageError(f"Example {example} of {where} has an infinite target. NaN marks a missing one.")
        return labels.astype(np.float64, copy=False)

    def _rows(self, values: np.ndarray) -> np.ndarray:
        """Return a row for each example or token, and a column for each name."""
        return values.reshape(-1, len(self.names))

    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        columns = [column[np.isfinite(column)] for column in self._rows(labels["train"]).T]
        for name, values in zip(self.names, columns, strict=True):
            if not values.size:
                raise UsageError(f"The target {name!r} of {where} is missing in all of training. Leave it out.")
        if not any(np.ptp(values) for values in columns):
            raise UsageError(
                f"The training targets of {where} are all {columns[0][0]:g}, so there is nothing to learn."
            )

    def fitted(self, labels: np.ndarray, options: LossOptions) -> Self:
        deviations = np.nanstd(self._rows(labels), axis=0)
        std = tuple(np.where(deviations > 0, deviations, 1).tolist())
        return dataclasses.replace(self, mean=self.constant(labels), std=std)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        standardised = (self._rows(labels) - self.mean) / self.std
        leading = labels.shape if self.per_token else labels.shape[:1]
        return standardised.astype(np.float32).reshape(*leading, len(self.names))

    def known(self, targets: Array) -> Array:
        return ~jnp.isnan(targets)

    def losses(self, outputs: Array, targets: Array) -> Array:
        errors = jnp.abs(outputs - jnp.nan_to_num(targets))
        return jnp.where(errors < _HUBER_DELTA, errors**2 / (2 * _HUBER_DELTA), errors - _HUBER_DELTA / 2)

    def running_values(self, outputs: Array, targets: Array) -> Array:
        return jnp.abs(outputs - jnp.nan_to_num(targets)) * jnp.array(self.std, jnp.float32, ndmin=outputs.ndim)

    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        finite = np.where(np.isfinite(summary), summary, np.nan)
        return self._outcomes(self.expectation(self._rows(finite)), labels)

    def _outcomes(self, predictions: np.ndarray, labels: np.ndarray) -> Outcomes:
        errors = np.abs(predictions - self._rows(labels)) / self.std
        losses = np.where(errors < _HUBER_DELTA, errors**2 / (2 * _HUBER_DELTA), errors - _HUBER_DELTA / 2)
        return Outcomes(self._rows(labels), predictions, losses)

    def constant(self, labels: np.ndarray) -> tuple[float, ...]:
        return tuple(np.nanmean(self._rows(labels), axis=0).tolist())

    def constant_outcomes(self, constant: tuple[float, ...], labels: np.ndarray) -> Outcomes:
        return self._outcomes(np.broadcast_to(constant, self._rows(labels).shape), labels)

    def in_user_units(self, outputs: Array) -> Array:
        std = np.array(self.std, np.float32, ndmin=outputs.ndim)
        return outputs * std + np.array(self.mean, np.float32, ndmin=outputs.ndim)

    def expectation(self, output: np.ndarray) -> np.ndarray:
        return output.astype(np.float64) * self.std + self.mean

    def from_expectation(self, mean: np.ndarray) -> np.ndarray:
        return (mean - self.mean) / self.std

    def details(self, outcomes: Outcomes) -> dict[str, Any]:
        by_target = {name: self.score(outcomes.take(np.s_[:, [column]])) for column, name in enumerate(self.names)}
        return {"per_target_metrics": by_target}

    def draw(self, outcomes: Outcomes, title: str) -> "Figure":
        return plot_numbers(outcomes, self.names, title)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(NumberTask):
    """One or more numbers for each example."""

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        values, names = read_columns(raw)
        if len(names) == 1:
            values = values[:, 0]
        return Labels(values, names)

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if (labels.shape[1:] or (1,)) != (len(self.names),):
            raise wrong_labels(where, labels, f"a number for each of its {len(self.names)} targets")
        return self._as_numbers(labels, where)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Return the decile of each example's first target, so that every split covers its range."""
        ranks = np.argsort(np.argsort(self._rows(labels)[:, 0], kind="stable"))
        return ranks * max(1, min(_STRATA, len(ranks) // _STRATA)) // max(1, len(ranks))

    def describe(self, output: np.ndarray) -> dict[str, Any]:
        values = self.expectation(output).tolist()
        if len(values) == 1:
            return {"value": values[0]}
        return {"value": values, "values": dict(zip(self.names, values, strict=True))}

    def prediction_columns(self, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
        labels, predictions, *_ = outcomes.take(np.argsort(examples))
        columns = {}
        for column, name in enumerate(self.names):
            suffix = f" of {name}" if len(self.names) > 1 else ""
            columns[f"target{suffix}"] = [None if math.isnan(each) else each for each in labels[:, column].tolist()]
            columns[f"prediction{suffix}"] = predictions[:, column].tolist()
        return columns

    def fit_linear(self, features: np.ndarray, labels: np.ndarray, penalty: float) -> LinearModel:
        from sklearn.linear_model import Ridge

        models = []
        for targets in self.targets(labels).T:
            known = np.isfinite(targets)
            models.append(Ridge(alpha=penalty).fit(features[known], targets[known]))
        return lambda new: np.stack([model.predict(new) for model in models], axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenRegression(NumberTask):
    """A number for each token, or for each patch of an image."""

    per_token = True

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        parts = [as_numbers(values, where) for where, values in raw.parts.items()]
        return Labels(np.concatenate(parts), column_names(raw, 1))

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if labels.ndim != 2 or len(self.names) != 1:
            raise wrong_labels(where, labels, "one target: numbers [examples, tokens], with NaN for a missing one")
        return self._as_numbers(without_padding(labels.astype(np.float64), mask, np.nan), where)

    def describe(self, output: np.ndarray) -> dict[str, Any]:
        return {"value": self.expectation(output)[:, 0].tolist()}
