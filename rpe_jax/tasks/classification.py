"""The tasks whose targets are classes: of an example, of each token, of yes-or-no columns, or the next token."""

import dataclasses
import difflib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax._text import format_list
from rpe_jax.tasks.calibration import Calibration, fit_scale
from rpe_jax.tasks.labels import MISSING, Labels, RawLabels, index_classes, match_classes, read_columns, whole_or_text
from rpe_jax.tasks.metrics import (
    ACCURACY,
    AUPRC,
    AUROC,
    BALANCED_ACCURACY,
    BITS,
    F1,
    LOSS,
    MEAN_IOU,
    PERPLEXITY,
    Outcomes,
)
from rpe_jax.tasks.plots import plot_classes, plot_text_losses
from rpe_jax.tasks.task import LinearModel, LossOptions, Task, without_padding, wrong_labels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TARGETS_AT_ONCE = 2**20
_MOST_PROBABILITY_COLUMNS = 100
_LEAST_PROBABILITY = 1e-300
_IMPOSSIBLE = -30.0  # the logit of what training never had


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassTask(Task):
    """Cross-entropy over the classes.

    Attributes:
        label_smoothing: the share of each training label that is spread over all classes.
        class_weights: each class's weight in the training loss. None weighs all alike.
        pseudo_count: added to each class's count for the constant, if the test split may have classes of its own.
    """

    pseudo_count: ClassVar[int] = 0
    numeric = False
    running_metric = ACCURACY
    loss_options = ("label_smoothing", "class_weights")

    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | None = None

    def match_labels(self, labels: Labels, where: str) -> np.ndarray:
        return match_classes(labels, self.names, where)

    def _in_range(self, labels: np.ndarray, where: str) -> np.ndarray:
        if labels.max(initial=0) >= len(self.names):
            raise UsageError(
                f"{where[0].upper()}{where[1:]} has label {labels.max()}, but there are only {len(self.names)} class "
                "names. Labels count from 0."
            )
        return labels

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        """Count a block at a time: a text may not fit in memory, and counting widens masks to 64 bits."""
        counts = np.zeros(len(self.names), np.int64)
        rows = max(1, _TARGETS_AT_ONCE // max(1, math.prod(labels.shape[1:])))
        for start in range(0, len(labels), rows):
            block = labels[start : start + rows]
            counts += np.bincount(block[block != MISSING], minlength=len(self.names))
        return counts

    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        trained = self._counts(labels["train"]) > 0
        trained_names = [self.names[index] for index in np.flatnonzero(trained).tolist()]
        if not trained_names:
            raise UsageError(f"{where} has no training examples. Add a train split, or name no splits at all.")
        for role, own in labels.items():
            unseen = np.flatnonzero((self._counts(own) > 0) & ~trained).tolist()
            if unseen:
                raise _unseen_classes([self.names[index] for index in unseen], trained_names, role, where)
        if len(trained_names) == 1:
            raise UsageError(f"{where} has only one class, {trained_names[0]!r}. A classifier needs at least two.")

    def fitted(self, labels: np.ndarray, options: LossOptions) -> Self:
        if not 0 <= options.label_smoothing < 1:
            raise UsageError(f"label_smoothing must be at least 0 and below 1, got {options.label_smoothing}.")
        weights = options.class_weights
        if weights == "balanced":
            counts = self._counts(labels)
            weights = tuple((counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist())
        weights = _checked_weights(weights, self.names)
        return dataclasses.replace(self, label_smoothing=options.label_smoothing, class_weights=weights)

    def weights(self, targets: Array) -> Array:
        if self.class_weights is None:
            return super().weights(targets)
        return jnp.where(self.known(targets), jnp.array(self.class_weights, jnp.float32)[targets], 0)

    def losses(self, outputs: Array, targets: Array) -> Array:
        classes = outputs.shape[-1]
        wanted = (1 - self.label_smoothing) * jax.nn.one_hot(targets, classes) + self.label_smoothing / classes
        return -(wanted * jax.nn.log_softmax(outputs)).sum(axis=-1)

    def running_values(self, outputs: Array, targets: Array) -> Array:
        return outputs.argmax(axis=-1) == targets

    def constant(self, labels: np.ndarray) -> tuple[float, ...]:
        counts = self._counts(labels) + self.pseudo_count
        return tuple((counts / counts.sum()).tolist())

    def constant_outcomes(self, constant: tuple[float, ...], labels: np.ndarray) -> Outcomes:
        labels = np.asarray(labels).ravel()
        with np.errstate(divide="ignore"):
            losses = -np.log(constant)[labels]
        scores = np.broadcast_to(constant, (len(labels), len(constant)))
        return Outcomes(labels, np.full_like(labels, np.argmax(constant)), losses, scores)

    def least_gain(self, validation: Outcomes) -> float:
        """One mistake costs more among more classes."""
        return super().least_gain(validation) * math.log2(len(self.names))

    def expectation(self, output: np.ndarray) -> np.ndarray:
        return np.exp(_log_softmax(output))

    def from_expectation(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean.clip(_LEAST_PROBABILITY))

    def describe(self, output: np.ndarray) -> dict[str, Any]:
        """With a class for each token, every value is a list."""
        probabilities = self.expectation(output)
        return {
            "label": np.array(self.names, object)[probabilities.argmax(axis=-1), ...].tolist(),
            "probability": probabilities.max(axis=-1).tolist(),
            "probabilities": dict(zip(self.names, probabilities.T.tolist(), strict=True)),
        }

    def details(self, outcomes: Outcomes) -> dict[str, Any]:
        totals = outcomes.tally(outcomes.labels, outcomes.known, len(self.names)).tolist()
        confusion = self._confusion(outcomes)
        right = zip(self.names, confusion.diagonal().tolist(), totals, strict=True)
        return {
            "class_names": list(self.names),
            "class_examples": totals,
            "per_class_accuracy": {name: hits / total if total else None for name, hits, total in right},
            "confusion_matrix": confusion.tolist(),
        }

    def _confusion(self, outcomes: Outcomes) -> np.ndarray:
        """A row is a true class. A target without finite logits is in no column."""
        count = len(self.names)
        answered = outcomes.known & (outcomes.predictions != MISSING)
        cells = outcomes.labels * np.int64(count) + outcomes.predictions
        return outcomes.tally(cells, answered, count**2).reshape(count, count)

    def draw(self, outcomes: Outcomes, title: str) -> "Figure":
        return plot_classes(self._confusion(outcomes), outcomes, self.names, title)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(ClassTask):
    """A class for each example."""

    mixable = True
    metrics = (ACCURACY, BALANCED_ACCURACY, AUROC, AUPRC, LOSS)

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        parts = {where: _one_class_each(values, where) for where, values in raw.parts.items()}
        return index_classes(raw._replace(parts=parts))

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if labels.ndim != 1 or labels.dtype.kind != "i":
            needs = "integer class indices, one an example. For numbers, use task='regression'"
            raise wrong_labels(where, labels, needs)
        return self._in_range(labels, where)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        if summary.ndim != 2:
            raise UsageError(f"The model must return logits [batch, classes], got the shape {list(summary.shape)}.")
        if labels.max() >= summary.shape[1]:
            raise UsageError(f"The data has the label {labels.max()}, but the model has {summary.shape[1]} classes.")
        logs = _log_softmax(summary)
        predictions = np.where(np.isnan(logs).any(axis=1), MISSING, logs.argmax(axis=1))
        return Outcomes(labels, predictions, -logs[np.arange(len(labels)), labels], np.exp(logs))

    def prediction_columns(self, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
        labels, predictions, _, scores, _ = outcomes.take(np.argsort(examples))
        assert scores is not None
        names = np.array(self.names, object)
        columns = {"target": names[labels], "prediction": names[predictions], "probability": scores.max(axis=1)}
        if len(names) <= _MOST_PROBABILITY_COLUMNS:
            columns |= {f"probability of {name}": own for name, own in zip(names, scores.T, strict=True)}
        return {name: values.tolist() for name, values in columns.items()}

    def fit_linear(self, features: np.ndarray, labels: np.ndarray, penalty: float) -> LinearModel:
        return _logistic_regression(features, labels, len(self.names), penalty)

    def calibration(self, validation: Outcomes, labels: np.ndarray) -> Calibration:
        assert validation.scores is not None
        weights = np.array(self.class_weights or [1.0] * len(self.names))
        frequencies = self._counts(labels).clip(0.5) * weights
        frequencies /= frequencies.sum()
        constant = np.broadcast_to(frequencies, validation.scores.shape)
        scale = fit_scale(validation.scores, constant, validation.labels, weights[validation.labels])
        return Calibration(scale, (1 - scale) * np.log(frequencies))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenClassification(ClassTask):
    """A class for each token or patch. A token's loss and its chosen class are worked out on the device."""

    per_token = True
    metrics = (ACCURACY, MEAN_IOU, LOSS)

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        parts = {}
        for where, values in raw.parts.items():
            if values.dtype.kind == "f":
                values = np.where(np.isnan(values), MISSING, values)
            values = whole_or_text(values, where, "token-regression")
            if values.dtype.kind == "i":
                values = np.maximum(values, MISSING)  # PyTorch's users write -100
            parts[where] = values
        return index_classes(raw._replace(parts=parts), missing=("", str(MISSING)))

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if labels.ndim != 2 or labels.dtype.kind != "i":
            raise wrong_labels(where, labels, "integer class indices [examples, tokens], with -1 for a missing one")
        return self._in_range(without_padding(np.maximum(labels, MISSING), mask, MISSING), where)

    def summarise(self, outputs: Array, targets: Array) -> Array:
        own_logits = jnp.take_along_axis(outputs, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
        losses = jax.nn.logsumexp(outputs, axis=-1) - own_logits
        return jnp.stack([losses, outputs.argmax(axis=-1).astype(losses.dtype)], axis=-1)

    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        losses, chosen = summary.reshape(-1, 2).T
        return Outcomes(labels.ravel(), np.where(np.isfinite(losses), chosen, MISSING).astype(np.int32), losses)


def _one_class_each(values: np.ndarray, where: str) -> np.ndarray:
    """Return a whole number or a text for each example."""
    if values.shape[1:] in ((), (1,)):
        return whole_or_text(values.ravel(), where, "regression")
    binary = values.ndim == 2 and values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
    if binary and (values.sum(axis=1) == 1).all():
        return values.argmax(axis=1)
    raise UsageError(
        f"The labels of {where} have the shape {values.shape} but are not one-hot. Give one class each, or add --task "
        "multi-label for yes-or-no columns, --task regression for numbers, --task token-classification or "
        "token-regression for a target for each token or patch, or --task segmentation for masks."
    )


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-softmax in float64. A row with a logit that is not finite is NaN."""
    finite = np.isfinite(logits).all(axis=-1, keepdims=True)
    safe = np.where(finite, logits, 0).astype(np.float64)
    return np.where(finite, safe - np.logaddexp.reduce(safe, axis=-1, keepdims=True), np.nan)


def _logistic_regression(features: np.ndarray, labels: np.ndarray, classes: int, penalty: float) -> LinearModel:
    from sklearn.linear_model import LogisticRegression

    present = np.unique(labels)
    model = LogisticRegression(C=1 / penalty, max_iter=300).fit(features, labels) if len(present) > 1 else None

    def logits(new: np.ndarray) -> np.ndarray:
        values = np.full((len(new), classes), _IMPOSSIBLE)
        values[:, present] = 0 if model is None else np.maximum(model.predict_log_proba(new), _IMPOSSIBLE)
        return values

    return logits


def _checked_weights(weights: tuple[float, ...] | None, names: tuple[str, ...]) -> tuple[float, ...] | None:
    if weights is not None and (len(weights) != len(names) or min(weights) <= 0):
        raise UsageError(
            f"class_weights must be 'balanced', or a number above 0 for each of the {len(names)} classes, in the "
            f"order {', '.join(names[:20])}; got {list(weights)}."
        )
    return weights


def _unseen_classes(unseen: list[str], trained: list[str], role: str, where: str) -> UsageError:
    first = unseen[0]
    message = f"The class {first!r} of {where} occurs in the {role} split, but not in training"
    if len(unseen) > 1:
        message += f", and so do {len(unseen) - 1} more"
    message += ". Add training examples of it, or remove it."
    close = [name for name in trained if name.casefold() == first.casefold()]
    close += difflib.get_close_matches(first, trained, n=1, cutoff=0.8)
    if close:
        message += f" Is it {close[0]!r}?"
    return UsageError(message)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabel(Task):
    """Several yes-or-no columns for each example, with a binary cross-entropy each.

    Attributes:
        class_weights: for each column, the weight of a yes in the training loss. A no has the weight 1.
    """

    metrics = (AUROC, AUPRC, F1, LOSS)
    running_metric = ACCURACY
    loss_options = ("class_weights",)
    mixable = True

    class_weights: tuple[float, ...] | None = None

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        values, names = read_columns(raw)
        values = np.where(np.isnan(values), MISSING, values)
        wrong = np.argwhere(~np.isin(values, (MISSING, 0, 1)))
        if wrong.size:
            example, column = wrong[0].tolist()
            raise UsageError(
                f"multi-label needs 0 or 1 in each column, with -1 or NaN for a missing one, but {names[column]!r} of "
                f"{format_list(raw.parts)} holds {values[example, column]:g}. For numbers, use --task regression."
            )
        return Labels(values.astype(np.int32), names)

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        filled = np.nan_to_num(labels, nan=MISSING)
        if labels.shape[1:] != (len(self.names),) or not np.isin(filled, (MISSING, 0, 1)).all():
            needs = f"0 or 1 in each of {len(self.names)} columns, with -1 or NaN for a missing one"
            raise wrong_labels(where, labels, needs)
        return filled.astype(np.int32)

    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        train = labels["train"]
        if not ((train == 0).any(axis=0) & (train == 1).any(axis=0)).any():
            raise UsageError(f"No column of {where} has both a yes and a no in training, so there is nothing to learn.")

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Return each example's rarest positive column, so that every split gets its share of the rare ones."""
        positive = labels == 1
        commonness = np.where(positive, positive.sum(axis=0), len(labels) + 1)
        return np.where(positive.any(axis=1), commonness.argmin(axis=1) + 1, 0)

    def fitted(self, labels: np.ndarray, options: LossOptions) -> Self:
        weights = options.class_weights
        if weights == "balanced":
            weights = tuple(((labels == 0).sum(axis=0).clip(1) / (labels == 1).sum(axis=0).clip(1)).tolist())
        weights = _checked_weights(weights, self.names)
        return dataclasses.replace(self, class_weights=weights)

    def weights(self, targets: Array) -> Array:
        if self.class_weights is None:
            return super().weights(targets)
        return jnp.where(targets == 1, jnp.array([self.class_weights], jnp.float32), super().weights(targets))

    def losses(self, outputs: Array, targets: Array) -> Array:
        return jax.nn.softplus(jnp.where(targets == 1, -outputs, outputs))

    def running_values(self, outputs: Array, targets: Array) -> Array:
        return (outputs > 0) == (targets == 1)

    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        finite = np.isfinite(summary)
        logits = np.where(finite, summary, 0).astype(np.float64)
        return Outcomes(
            labels,
            predictions=np.where(finite, logits > 0, MISSING),
            losses=np.where(finite, np.logaddexp(0, np.where(labels == 1, -logits, logits)), np.nan),
            scores=np.where(finite, _sigmoid(logits), np.nan),
        )

    def constant(self, labels: np.ndarray) -> tuple[float, ...]:
        return tuple(((labels == 1).sum(axis=0) / (labels != MISSING).sum(axis=0).clip(1)).tolist())

    def constant_outcomes(self, constant: tuple[float, ...], labels: np.ndarray) -> Outcomes:
        shares = np.clip(constant, 1e-12, 1 - 1e-12)
        return self.outcomes(np.broadcast_to(np.log(shares / (1 - shares)), labels.shape), labels)

    def describe(self, output: np.ndarray) -> dict[str, Any]:
        probabilities = dict(zip(self.names, self.expectation(output).tolist(), strict=True))
        return {"labels": [name for name in self.names if probabilities[name] > 0.5], "probabilities": probabilities}

    def prediction_columns(self, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
        labels, predictions, _, scores, _ = outcomes.take(np.argsort(examples))
        assert scores is not None
        columns = {}
        for column, name in enumerate(self.names):
            columns[f"target of {name}"] = [None if each == MISSING else each for each in labels[:, column].tolist()]
            columns[f"prediction of {name}"] = predictions[:, column].tolist()
            columns[f"probability of {name}"] = scores[:, column].tolist()
        return columns

    def fit_linear(self, features: np.ndarray, labels: np.ndarray, penalty: float) -> LinearModel:
        models = [_logistic_regression(features[own != MISSING], own[own != MISSING], 2, penalty) for own in labels.T]
        return lambda new: np.hstack([np.diff(model(new)) for model in models])

    def calibration(self, validation: Outcomes, labels: np.ndarray) -> Calibration:
        assert validation.scores is not None
        weights = np.array(self.class_weights or [1.0] * len(self.names))
        odds = weights * (labels == 1).sum(axis=0).clip(0.5) / (labels == 0).sum(axis=0).clip(0.5)
        known = validation.known
        columns = np.nonzero(known)[1]
        answers = validation.labels[known]
        probabilities = _no_and_yes(validation.scores[known])
        constant = _no_and_yes((odds / (1 + odds))[columns])
        scale = fit_scale(probabilities, constant, answers, np.where(answers == 1, weights[columns], 1))
        return Calibration(scale, (1 - scale) * np.log(odds))

    def expectation(self, output: np.ndarray) -> np.ndarray:
        return _sigmoid(output.astype(np.float64))

    def from_expectation(self, mean: np.ndarray) -> np.ndarray:
        return np.diff(np.log(_no_and_yes(mean).clip(_LEAST_PROBABILITY)))[..., 0]

    def draw(self, outcomes: Outcomes, title: str) -> "Figure":
        return plot_classes(None, outcomes, self.names, title)


def _no_and_yes(probabilities: np.ndarray) -> np.ndarray:
    return np.stack([1 - probabilities, probabilities], axis=-1)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextToken(TokenClassification):
    """The token that follows each token of a text.

    Its classes are the vocabulary.
    """

    pseudo_count = 1
    metrics = (LOSS, PERPLEXITY, BITS, ACCURACY)
    loss_options = ("label_smoothing",)
    examples_name = "windows"

    def head_options(self) -> dict[str, Any]:
        return super().head_options() | {"in_channels": len(self.names)}  # the model reads the ids that it predicts

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        raise UsageError(
            "--task next-token takes a text, or one array of token ids, and no labels. For a class for each token, "
            "choose token-classification."
        )

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if isinstance(labels, np.ndarray):
            return super().checked_labels(labels, mask, where)
        return labels  # the windows of a text are right by construction

    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        if len(self.names) < 2:
            raise UsageError(f"{where} is one token over and over, so there is nothing to predict.")

    def details(self, outcomes: Outcomes) -> dict[str, Any]:
        return {"test_tokens": int(np.count_nonzero(outcomes.labels != MISSING))}

    def draw(self, outcomes: Outcomes, title: str) -> "Figure":
        return plot_text_losses(outcomes.losses[outcomes.known], title)
