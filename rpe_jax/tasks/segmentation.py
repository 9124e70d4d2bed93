"""Semantic segmentation: a class for each pixel or voxel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax._text import format_list
from rpe_jax.tasks.classification import ClassTask
from rpe_jax.tasks.labels import MISSING, Labels, RawLabels
from rpe_jax.tasks.metrics import ACCURACY, LOSS, MEAN_IOU, ClassCounts, Outcomes
from rpe_jax.tasks.task import wrong_labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segmentation(ClassTask):
    """A class for each pixel of an image, or each voxel of a volume.

    Logits are interpolated to the size of the masks. Each example's confusion matrix is summed on the device, and a
    row of the outcomes is one of its cells.
    """

    per_pixel = True
    pseudo_count = 1
    metrics = (MEAN_IOU, ACCURACY, LOSS)
    kept_by = MEAN_IOU  # the loss is lowest long before the rare classes are learned

    @classmethod
    def read_labels(cls, raw: RawLabels) -> Labels:
        """The readers of masks have found their classes already."""
        if raw.names is None or any(values.ndim < 3 for values in raw.parts.values()):
            raise UsageError(
                f"--task segmentation needs images or volumes with masks, and {format_list(raw.parts)} has none. For "
                "a class for each token, choose token-classification."
            )
        return Labels(np.concatenate(list(raw.parts.values())), raw.names)

    def checked_labels(self, labels: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
        if labels.ndim not in (3, 4) or labels.dtype.kind != "i" or labels.min(initial=0) < MISSING:
            raise wrong_labels(where, labels, "integer class indices [examples, height, width], with -1 for none")
        return self._in_range(labels, where)

    def require_learnable(self, labels: Mapping[str, np.ndarray], where: str) -> None:
        """A rare class may be in a few held-out images alone. It then has an IoU of 0."""
        if len(labels["train"]) and not self._counts(labels["train"]).any():
            raise UsageError(f"No pixel in the training masks of {where} has a class.")
        super().require_learnable({"train": labels["train"]}, where)

    def losses(self, outputs: Array, targets: Array) -> Array:
        return super().losses(self.at_size(outputs, targets.shape[1:]), targets)

    def running_values(self, outputs: Array, targets: Array) -> Array:
        return super().running_values(self.at_size(outputs, targets.shape[1:]), targets)

    def at_size(self, outputs: Array, size: tuple[int, ...]) -> Array:
        return jax.image.resize(outputs, (len(outputs), *size, outputs.shape[-1]), "linear")

    def summarise(self, outputs: Array, targets: Array) -> Array:
        """Return `[examples, true class, chosen class]`, with two more columns: no finite output, and the loss."""
        classes = len(self.names)
        logits = self.at_size(outputs, targets.shape[1:]).reshape(len(targets), -1, classes)
        true = jnp.asarray(targets, jnp.int32).reshape(len(targets), -1)
        true = jnp.where(true == MISSING, classes, true)
        own_logits = jnp.take_along_axis(logits, true[..., None], axis=-1, mode="clip")[..., 0]
        losses = jax.nn.logsumexp(logits, axis=-1) - own_logits
        chosen = jnp.where(jnp.isfinite(losses), logits.argmax(axis=-1), classes)

        def of_example(true: Array, chosen: Array, losses: Array) -> Array:
            confusion = jnp.zeros((classes, classes + 1), jnp.int32).at[true, chosen].add(1, mode="drop")
            is_class = true[None] == jnp.arange(classes)[:, None]
            loss = jnp.where(is_class, losses[None], 0).sum(axis=1, keepdims=True)
            return jnp.hstack([confusion.astype(loss.dtype), loss])

        return jax.vmap(of_example)(true, chosen, losses)

    def outcomes(self, summary: np.ndarray, labels: np.ndarray) -> Outcomes:
        confusion = summary[..., :-1].astype(np.int64)
        mean_losses = summary[..., -1] / confusion.sum(axis=-1).clip(1)
        example, true, chosen = _cells(summary)
        predictions = np.where(chosen == len(self.names), MISSING, chosen)
        return Outcomes(true, predictions, mean_losses[example, true], counts=confusion[example, true, chosen])

    def examples_of(self, outcomes: Outcomes, summary: np.ndarray) -> np.ndarray:
        return _cells(summary)[0]

    def constant_outcomes(self, constant: tuple[float, ...], labels: np.ndarray) -> Outcomes:
        of_each_class = super().constant_outcomes(constant, np.arange(len(self.names)))
        return of_each_class._replace(scores=None, counts=self._counts(labels))

    def least_gain(self, validation: Outcomes) -> float:
        return 0.02

    def mask_of(self, output: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        """Return each pixel's class at this size. It takes a class at a time, since a photograph may be large."""
        best = np.full(size, -np.inf, np.float32)
        mask = np.zeros(size, np.int32)
        for index in range(len(self.names)):
            logits = np.asarray(jax.image.resize(output[..., index], size, "linear"))
            mask[logits > best] = index
            best = np.maximum(best, logits)
        return mask

    def describe(self, output: np.ndarray, size: tuple[int, ...] | None = None) -> dict[str, Any]:
        mask = output.argmax(axis=-1) if size is None else self.mask_of(output, size)
        shares = np.bincount(mask.ravel(), minlength=len(self.names)) / mask.size
        mask = mask.astype(np.min_scalar_type(len(self.names) - 1))
        return {"mask": mask, "shares": dict(zip(self.names, shares.tolist(), strict=True))}

    def prediction_columns(self, outcomes: Outcomes, examples: np.ndarray) -> dict[str, list[Any]]:
        rows = np.split(np.argsort(examples, kind="stable"), np.cumsum(np.bincount(examples))[:-1])
        parts = [outcomes.take(own) for own in rows]
        scores = [self.score(part) for part in parts]
        columns: dict[str, list[Any]] = {"targets": [part.count(part.known) for part in parts]}
        return columns | {metric.name: [own[metric.name] for own in scores] for metric in self.metrics}

    def details(self, outcomes: Outcomes) -> dict[str, Any]:
        counts = ClassCounts.of(outcomes, len(self.names))
        overlaps = zip(self.names, counts.right.tolist(), counts.unions.tolist(), strict=True)
        ious = {name: right / union if union else None for name, right, union in overlaps}
        return super().details(outcomes) | {"per_class_iou": ious}


def _cells(summary: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the indices of the cells that have pixels. Each example has its first, so that none is lost."""
    filled = summary[..., :-1] > 0
    filled[:, 0, 0] = True
    return np.nonzero(filled)
