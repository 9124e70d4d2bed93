"""A probed model's score under each change, and the public probes of accuracy."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.data import Split
from rpe_jax.diagnostics.changes import UNCHANGED, Change, NotApplicable
from rpe_jax.diagnostics.probed import Model, Moment, ProbedModel, probed_model
from rpe_jax.tasks import METRICS, Metric, Outcomes


class Measurement:
    """What one change has given on the batches so far.

    Attributes:
        output_change: the most that any output moved from the unchanged pass, if that can be told.
        refusal: why the model could not be called under this change.
    """

    def __init__(self, probed: ProbedModel, change: Change, metric: Metric) -> None:
        self.probed = probed
        self.metric = metric
        self.change = change
        self.rng = np.random.RandomState(change.shuffle or 0)
        self.parts: list[Outcomes] = []
        self.output_change: float | None = None
        self.refusal: NotApplicable | None = None

    def add(self, outputs: np.ndarray, labels: np.ndarray, unchanged: np.ndarray | None) -> None:
        task = self.probed.task
        tokens_have_moved = (task.per_token or task.per_pixel) and self.change.shuffle is not None
        if unchanged is not None and not tokens_have_moved and np.isfinite([outputs, unchanged]).all():
            distances = np.abs(outputs - unchanged).max(axis=-1, keepdims=True)
            self.output_change = max(self.output_change or 0.0, float(distances.max()))
            # Where two classes all but tie, rounding alone could change the prediction.
            tolerance = self.probed.rounding(self.change) * np.abs(unchanged).max(axis=-1, keepdims=True)
            outputs = np.where(distances < tolerance, unchanged, outputs)
        summary = task.summarise(outputs, task.targets(labels))  # pyright: ignore[reportArgumentType]
        outcomes = task.outcomes(np.asarray(summary), labels)
        self.parts.append(outcomes if self.metric.needs_scores else outcomes._replace(scores=None))

    def score(self) -> float:
        if self.refusal is not None:
            raise self.refusal
        outcomes = Outcomes.join(self.parts)
        if np.isnan(outcomes.losses[outcomes.known]).any():
            if self.change != UNCHANGED:
                raise NotApplicable("The model's logits are not finite under this change.")
            raise UsageError("The model's logits are not finite on this data. Check its weights, the inputs and std.")
        score = self.metric.compute(outcomes)
        if not math.isfinite(score):
            raise NotApplicable(f"The {self.metric.title} of these examples is undefined.")
        return score


def measure(probed: ProbedModel, split: Split, changes: Iterable[Change], metric: Metric) -> Iterator[Measurement]:
    """Measure changes that the model has admitted, with one pass over the data for each resolution."""
    by_resolution: dict[object, list[Measurement]] = collections.defaultdict(list)
    for change in sorted(dict.fromkeys(changes), key=lambda change: change != UNCHANGED):
        by_resolution[change.resolution].append(Measurement(probed, change, metric))
    for group in by_resolution.values():
        size = probed.batch_size(group[0].change)
        try:
            for start in range(0, len(split), size):
                _add_batch(probed, split.take(slice(start, start + size)), group)
        except NotApplicable as reason:
            for each in group:
                each.refusal = reason
        yield from group


def _add_batch(probed: ProbedModel, batch: Split, group: list[Measurement]) -> None:
    batches = [probed.inputs.changed(batch, each.change, each.rng) for each in group]
    pending = [probed.outputs(changed, each.change) for changed, each in zip(batches, group, strict=True)]
    outputs = [_on_host(result, len(batch)) for result in pending]
    unchanged = outputs[0] if group[0].change == UNCHANGED else None
    for each, own, changed in zip(group, outputs, batches, strict=True):
        each.add(own, changed.labels, unchanged)


def _on_host(result: object, examples: int) -> np.ndarray:
    outputs = np.asarray(result).astype(np.float64)
    if outputs.ndim < 2 or len(outputs) < examples:
        raise UsageError(f"The model must return logits [batch, classes], got the shape {list(outputs.shape)}.")
    return outputs[:examples]


def _accuracy(probed: ProbedModel, split: Split, change: Change) -> float:
    change = probed.admit(change)
    changes = [change]
    if (change.offset or change.shuffle is not None) and probed.rounding(change):
        changes.append(UNCHANGED)
    scores = [each.score() for each in measure(probed, split, changes, METRICS["accuracy"])]
    return scores[-1]  # the unchanged pass comes first


def accuracy(model: Model, split: Split, *, mean: Moment = 0.0, std: Moment = 1.0) -> float:
    """The share of a split that the model classifies rightly, computed in batches.

    Args:
        model: a `VisionTransformer`, or any function that returns logits. It is called as `model(images)`, or as
            `model(tokens, positions)` with `mask=` if the split has one. NNX modules run in evaluation mode.
        split: the examples, as stored.
        mean: subtracted from the inputs: a number, or one for each channel.
        std: then divides them.

    Example:
        >>> import numpy as np
        >>> split = Split(np.float32([-1, 2, 3, 4]).reshape(4, 1, 1, 1), np.array([0, 1, 1, 0]))
        >>> accuracy(lambda images: np.asarray(images)[:, 0, 0] * [-1, 1], split)
        0.75
    """
    return _accuracy(probed_model(model, split, mean, std), split, UNCHANGED)


def shuffled_accuracy(
    model: Model, split: Split, *, seed: int = 0, patch_size: int | None = None, mean: Moment = 0.0, std: Moment = 1.0
) -> float:
    """`accuracy` when each example's patches or tokens are permuted at random, and the positions stay.

    A plain function of images needs `patch_size`.
    """
    return _accuracy(probed_model(model, split, mean, std, patch_size), split, Change(shuffle=seed))


def translated_accuracy(
    model: Model,
    split: Split,
    offset: Moment | None = None,
    *,
    patch_size: int | None = None,
    mean: Moment = 0.0,
    std: Moment = 1.0,
) -> float:
    """`accuracy` when `offset`, by default half the input's width, is added to all coordinates.

    It is exactly unchanged for a relative encoding. A plain function of images needs `patch_size`, and is called as
    `model(images, positions)` with the patches' (x, y).
    """
    probed = probed_model(model, split, mean, std, patch_size)
    return _accuracy(probed, split, Change(offset=probed.offset(offset)))


def shifted_accuracy(
    model: Model, split: Split, pixels: int | tuple[int, int], *, mean: Moment = 0.0, std: Moment = 1.0
) -> float:
    """`accuracy` when the images move by this many pixels (down, right). The gap is 0 before normalising."""
    change = Change(pixels=pixels if isinstance(pixels, tuple | list) else (pixels, pixels))
    return _accuracy(probed_model(model, split, mean, std), split, change)


def resized_accuracy(
    model: Model,
    split: Split,
    resolution: tuple[int, int],
    *,
    coordinates: Literal["extended", "rescaled"] = "extended",
    mean: Moment = 0.0,
    std: Moment = 1.0,
) -> float:
    """`accuracy` on images resized to (height, width).

    "extended" coordinates keep patches one unit apart, and "rescaled" ones fit them into the trained range. Learned
    tables are interpolated either way.
    """
    require_choice("kind of coordinates", coordinates, ("extended", "rescaled"))
    change = Change(resolution=resolution, rescaled=coordinates == "rescaled")
    return _accuracy(probed_model(model, split, mean, std), split, change)


def constrained_accuracy(
    model: Model,
    split: Split,
    *,
    radius: float | None = None,
    neighbours: int | None = None,
    mean: Moment = 0.0,
    std: Moment = 1.0,
) -> float:
    """`accuracy` when a `VisionTransformer` attends only within a radius, or to the nearest tokens, or both.

    A limit that the model was trained with still holds. A class token is exempt: it reads every token and every
    token reads it, so information can still cross the input through it.
    """
    if radius is None and neighbours is None:
        raise UsageError("Give a radius, a number of neighbours, or both.")
    return _accuracy(probed_model(model, split, mean, std), split, Change(radius=radius, neighbours=neighbours))
