"""Accuracy when the examples, their coordinates or the attention are disturbed."""

import collections
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.data import Split
from rpe_jax.diagnostics.changes import UNCHANGED, Change, NotApplicable
from rpe_jax.diagnostics.subject import Model, Moment, Subject, subject_of


class Outcome(NamedTuple):
    """An accuracy, and the most that any logit moved from the unchanged pass, if there was one beside it."""

    accuracy: float
    logit_change: float | None


def measure(subject: Subject, split: Split, changes: Iterable[Change]) -> dict[Change, Outcome | NotApplicable]:
    """Score admitted changes, with one pass over the data for each resolution. Only counts outlive a batch."""
    groups = collections.defaultdict[tuple[int, int] | None, list[Change]](list)
    for change in sorted(dict.fromkeys(changes), key=lambda change: change != UNCHANGED):
        groups[change.resolution].append(change)
    outcomes: dict[Change, Outcome | NotApplicable] = {}
    for group in groups.values():
        try:
            outcomes |= _measure_together(subject, split, group)
        except NotApplicable as reason:
            outcomes |= dict.fromkeys(group, reason)
    return outcomes


def _measure_together(subject: Subject, split: Split, changes: list[Change]) -> dict[Change, Outcome | NotApplicable]:
    rngs = {change: np.random.RandomState(change.shuffle or 0) for change in changes}
    right, moved, broken = dict.fromkeys(changes, 0), dict.fromkeys(changes, 0.0), set()
    size = subject.batch_size(changes[0].resolution)
    for start in range(0, len(split), size):
        batch = split.take(slice(start, start + size))
        pending = [subject.logits(batch, change, rngs[change]) for change in changes]
        logits = {change: _checked(result, batch) for change, result in zip(changes, pending, strict=True)}
        for change, own in logits.items():
            finite = np.isfinite(own).all(axis=1)
            if not finite.all():
                broken.add(change)
            elif (before := logits.get(UNCHANGED)) is not None and np.isfinite(before).all():
                distance = np.abs(own - before).max(axis=1, keepdims=True)
                moved[change] = max(moved[change], float(distance.max()))
                # Where two classes all but tie, rounding alone could change the prediction.
                own = np.where(distance < subject.rounding(change) * np.abs(before).max(axis=1)[:, None], before, own)
            right[change] += int((finite & (own.argmax(axis=1) == batch.labels)).sum())
    if UNCHANGED in broken:
        raise UsageError("The model's logits are not finite on this data. Check its weights, the inputs and std.")
    return {
        change: NotApplicable("The model's logits are not finite under this change.")
        if change in broken
        else Outcome(right[change] / len(split), moved[change] if UNCHANGED in changes else None)
        for change in changes
    }


def _checked(result: object, batch: Split) -> np.ndarray:
    logits = np.asarray(result).astype(np.float64)
    if logits.ndim != 2 or len(logits) < len(batch):
        raise UsageError(f"The model must return logits [batch, classes], got the shape {list(logits.shape)}.")
    if batch.labels.max() >= logits.shape[1]:
        raise UsageError(f"The data has the label {batch.labels.max()}, but the model has {logits.shape[1]} classes.")
    return logits[: len(batch)]


def _accuracy(subject: Subject, split: Split, change: Change) -> float:
    change = subject.admit(change)
    compared = (change.offset or change.shuffle is not None) and subject.rounding(change)
    outcome = measure(subject, split, [change, UNCHANGED] if compared else [change])[change]
    if isinstance(outcome, NotApplicable):
        raise outcome
    return outcome.accuracy


def accuracy(model: Model, split: Split, *, mean: Moment = 0.0, std: Moment = 1.0) -> float:
    """The share of a split that the model classifies rightly, computed in batches.

    Args:
        model: a `VisionTransformer`, or any function that returns logits. It is called as `model(images)`, or as
            `model(tokens, positions)` with `mask=` if the split has one. NNX modules run in evaluation mode.
        split: the examples, as stored.
        mean: subtracted from the inputs: a number, or one for each channel.
        std: then divides them.

    Example:
        >>> split = Split(np.float32([-1, 2, 3, 4]).reshape(4, 1, 1, 1), np.array([0, 1, 1, 0]))
        >>> accuracy(lambda images: np.asarray(images)[:, 0, 0] * [-1, 1], split)
        0.75
    """
    return _accuracy(subject_of(model, split, mean, std), split, UNCHANGED)


def shuffled_accuracy(
    model: Model, split: Split, *, seed: int = 0, patch_size: int | None = None, mean: Moment = 0.0, std: Moment = 1.0
) -> float:
    """`accuracy` when each example's patches or tokens are permuted at random, and the positions stay.

    A plain function of images needs `patch_size`.
    """
    return _accuracy(subject_of(model, split, mean, std, patch_size), split, Change(shuffle=seed))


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
    subject = subject_of(model, split, mean, std, patch_size)
    return _accuracy(subject, split, Change(offset=subject.offset(offset)))


def shifted_accuracy(
    model: Model, split: Split, pixels: int | tuple[int, int], *, mean: Moment = 0.0, std: Moment = 1.0
) -> float:
    """`accuracy` when the pictures move by this many pixels (down, right). The gap is 0 before normalising."""
    change = Change(pixels=pixels if isinstance(pixels, tuple | list) else (pixels, pixels))
    return _accuracy(subject_of(model, split, mean, std), split, change)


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
    return _accuracy(subject_of(model, split, mean, std), split, change)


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
    return _accuracy(subject_of(model, split, mean, std), split, Change(radius=radius, neighbours=neighbours))
