"""Metrics of what a model made of every target. They equal scikit-learn's macro averages."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np


class Outcomes(NamedTuple):
    """A row for each example or token. NaN, or the class -1, marks a missing label or an output that is not finite.

    Attributes:
        labels: a class, or a number for each column, in the user's units.
        predictions: likewise.
        losses: of each label.
        scores: for the metrics of ranks, a probability for each class or column.
        counts: for pixels, how many a row stands for. Its loss is then their mean.
    """

    labels: np.ndarray
    predictions: np.ndarray
    losses: np.ndarray
    scores: np.ndarray | None = None
    counts: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        fields: list[Any] = [
            None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts, strict=True)
        ]
        return cls(*fields)

    def take(self, index: Any) -> Self:
        """Return some rows or, of a regression, some columns."""
        fields: list[Any] = [None if array is None else array[index] for array in self]
        return type(self)(*fields)

    @property
    def known(self) -> np.ndarray:
        """Where there is a label."""
        return np.isfinite(self.labels) if self.labels.dtype.kind == "f" else self.labels >= 0

    def count(self, chosen: np.ndarray) -> int:
        """Return how many targets these entries stand for."""
        return int(chosen.sum() if self.counts is None else self.counts[chosen].sum())

    def tally(self, cells: np.ndarray, chosen: np.ndarray, size: int) -> np.ndarray:
        """Count the targets of the chosen rows by their cells, which are numbered below `size`."""
        weights = None if self.counts is None else self.counts[chosen]
        return np.bincount(cells[chosen], weights, size).astype(np.int64)

    def mean(self, values: np.ndarray) -> float:
        """Average a value for each entry over the known targets."""
        known = self.known
        if self.counts is None:
            return _mean(values[known])
        return float(values[known] @ self.counts[known] / self.count(known)) if self.count(known) else math.nan

    def columns(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the known labels and their predictions, for each column that has any."""
        for labels, predictions, known in zip(self.labels.T, self.predictions.T, self.known.T, strict=True):
            if known.any():
                yield labels[known], predictions[known]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A score of a split. `compute` gives NaN where it is undefined. A share is shown as a percentage."""

    name: str
    title: str
    compute: Callable[[Outcomes], float]
    higher_is_better: bool
    is_share: bool = False
    needs_scores: bool = False
    balances_classes: bool = False

    @property
    def scale(self) -> int:
        """The factor with which values appear in tables and plots."""
        return 100 if self.is_share else 1

    @property
    def heading(self) -> str:
        return f"{self.title}, %" if self.is_share else self.title

    def format(self, value: float | None) -> str:
        if value is None:
            return "undefined"
        if self.is_share:
            return f"{value:.2%}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"

    def merit(self, value: float) -> float:
        """Return a number that is larger for a better value."""
        return value if self.higher_is_better else -value


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values, dtype=np.float64)) if len(values) else math.nan


def _loss(outcomes: Outcomes) -> float:
    return outcomes.mean(outcomes.losses)


def _perplexity(outcomes: Outcomes) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(_loss(outcomes)))


def _accuracy(outcomes: Outcomes) -> float:
    return outcomes.mean(outcomes.labels == outcomes.predictions)


class ClassCounts(NamedTuple):
    """For each class, the targets that have it, those for which it was chosen, and those with both."""

    true: np.ndarray
    chosen: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, outcomes: Outcomes, classes: int = 1) -> Self:
        labels, predictions = outcomes.labels, outcomes.predictions
        known = outcomes.known
        classes = max(classes, labels.max(initial=0) + 1, predictions.max(initial=0) + 1)
        return cls(
            true=outcomes.tally(labels, known, classes),
            chosen=outcomes.tally(predictions, known & (predictions >= 0), classes),
            right=outcomes.tally(labels, known & (labels == predictions), classes),
        )

    @property
    def unions(self) -> np.ndarray:
        return self.true + self.chosen - self.right


def _balanced_accuracy(outcomes: Outcomes) -> float:
    counts = ClassCounts.of(outcomes)
    present = counts.true > 0
    return _mean(counts.right[present] / counts.true[present])


def _mean_iou(outcomes: Outcomes) -> float:
    counts = ClassCounts.of(outcomes)
    present = counts.unions > 0
    return _mean(counts.right[present] / counts.unions[present])


def _f1(outcomes: Outcomes) -> float:
    scores = []
    for labels, predictions in outcomes.columns():
        right = np.sum((labels == 1) & (predictions == 1))
        scores.append(2 * right / max(np.sum(labels == 1) + np.sum(predictions == 1), 1))
    return _mean(scores)


class Ranking(NamedTuple):
    """The curves of one class or column, as the threshold falls past each distinct score."""

    column: int
    recall: np.ndarray
    precision: np.ndarray
    false_positive_rate: np.ndarray


def rankings(outcomes: Outcomes) -> Iterator[Ranking]:
    """Rank each column, or each class against the rest, that has both positives and negatives.

    Of two classes, the second is the positive one.
    """
    if outcomes.scores is None or not np.isfinite(outcomes.scores).all():
        return
    columns = outcomes.scores.shape[1]
    has_classes = outcomes.labels.ndim == 1
    for column in [1] if has_classes and columns == 2 else range(columns):
        known = outcomes.known if has_classes else outcomes.labels[:, column] >= 0
        positive = (outcomes.labels == column if has_classes else outcomes.labels[:, column] == 1)[known]
        if positive.all() or not positive.any():
            continue
        scores = outcomes.scores[known, column]
        order = np.argsort(-scores)
        last_of_ties = np.flatnonzero(np.append(np.diff(scores[order]), 1))
        true = np.cumsum(positive[order])[last_of_ties]
        false = last_of_ties + 1 - true
        yield Ranking(column, true / true[-1], true / (true + false), false / false[-1])


def _auroc(outcomes: Outcomes) -> float:
    curves = [(np.append(0, each.recall), np.append(0, each.false_positive_rate)) for each in rankings(outcomes)]
    return _mean([float(np.trapezoid(*curve)) for curve in curves])


def _auprc(outcomes: Outcomes) -> float:
    return _mean([float(np.diff(each.recall, prepend=0) @ each.precision) for each in rankings(outcomes)])


def _mae(outcomes: Outcomes) -> float:
    return _mean([_mean(np.abs(predictions - labels)) for labels, predictions in outcomes.columns()])


def _rmse(outcomes: Outcomes) -> float:
    return _mean([_mean((predictions - labels) ** 2) ** 0.5 for labels, predictions in outcomes.columns()])


def _r2(outcomes: Outcomes) -> float:
    varied = [(labels, predictions) for labels, predictions in outcomes.columns() if np.ptp(labels) > 0]
    return _mean([1 - _mean((predictions - labels) ** 2) / float(labels.var()) for labels, predictions in varied])


ACCURACY = Metric("accuracy", "accuracy", _accuracy, higher_is_better=True, is_share=True)
BALANCED_ACCURACY = Metric(
    "balanced_accuracy", "balanced accuracy", _balanced_accuracy, True, is_share=True, balances_classes=True
)
AUROC = Metric("auroc", "AUROC", _auroc, True, is_share=True, needs_scores=True, balances_classes=True)
AUPRC = Metric("auprc", "AUPRC", _auprc, True, is_share=True, needs_scores=True, balances_classes=True)
F1 = Metric("f1", "F1", _f1, higher_is_better=True, is_share=True)
MEAN_IOU = Metric("mean_iou", "mean IoU", _mean_iou, higher_is_better=True, is_share=True)
LOSS = Metric("loss", "loss", _loss, higher_is_better=False)
PERPLEXITY = Metric("perplexity", "perplexity", _perplexity, higher_is_better=False)
BITS = Metric("bits_per_token", "bits a token", lambda outcomes: _loss(outcomes) / math.log(2), higher_is_better=False)
MAE = Metric("mae", "MAE", _mae, higher_is_better=False)
RMSE = Metric("rmse", "RMSE", _rmse, higher_is_better=False)
R2 = Metric("r2", "R²", _r2, higher_is_better=True)

METRICS = {
    metric.name: metric
    for metric in (ACCURACY, BALANCED_ACCURACY, AUROC, AUPRC, F1, MEAN_IOU, LOSS, PERPLEXITY, BITS, MAE, RMSE, R2)
}
