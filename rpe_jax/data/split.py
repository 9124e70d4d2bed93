"""Labelled examples: images, or tokens with coordinates."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax.data.inputs import IMAGES, POINTS, TEXT, VOLUMES
from rpe_jax.data.inputs.kind import Examples, InputKind
from rpe_jax.data.lazy import LazyRows, is_ragged, real_tokens, row_blocks
from rpe_jax.tasks import Task

LARGE_BYTES = 2**27


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images or volumes, labelled sets of tokens with coordinates, or windows of a text.

    Attributes:
        inputs: uint8 or float32. Images are `[n, height, width, channels]`, volumes `[n, depth, height, width,
            channels]`, and tokens `[n, tokens, features]`. Windows of a text are int32 ids `[n, tokens]`.
            Large loaded ones stay on the disk: indexing them gives a NumPy array, and so does `np.asarray`.
        labels: what the task predicts. Integers are stored as int32. They are class indices `[n]`, numbers `[n]` or
            `[n, targets]`, 0 or 1 `[n, columns]`, or a class or a number for each token or patch, `[n, tokens]`.
            Masks have the inputs' shape without the channels, and keep a narrower type.
        positions: float32 `[n, tokens, coords]`. Tokens need them, and images have none.
        mask: `[n, tokens]`, True for a real token and False for padding. None means that every token is real.
            Where loaded tokens would take much memory with their padding, `inputs`, `positions` and `mask` are padded
            only as they are indexed.

    Example:
        >>> split = Split(np.zeros((3, 8, 8, 1), np.uint8), np.array([2, 0, 1]))
        >>> len(split), split.take([2, 0]).labels.tolist()
        (3, [1, 2])
    """

    inputs: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None = None
    mask: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, array in self._arrays().items():
            object.__setattr__(self, name, array if isinstance(array, LazyRows) else np.asarray(array))
        examples = self.examples()
        if is_ragged(self.mask):  # it is right by construction, and large
            examples = examples._replace(mask=None)
        self.kind.check(examples)
        labels = self.labels
        if labels.shape[:1] != self.inputs.shape[:1]:
            raise UsageError(f"labels must have shape ({len(self.inputs)},), one for each input, got {labels.shape}.")
        if labels.dtype.kind not in "biuf":
            raise UsageError(f"labels must be integer class indices, or numbers, got {labels.dtype}.")
        are_masks = labels.ndim > 2 and labels.dtype in (np.int8, np.int16)
        if labels.dtype.kind != "f" and not isinstance(labels, LazyRows) and not are_masks:
            least = 0 if labels.ndim == 1 else -(2**31)  # a token or a column may be missing
            if labels.size and not least <= labels.min() <= labels.max() < 2**31:
                raise UsageError(f"labels must count classes from 0, got {labels.min()} to {labels.max()}.")
            object.__setattr__(self, "labels", labels.astype(np.int32, copy=False))

    @property
    def kind(self) -> InputKind:
        """Whether these are images, volumes, tokens with coordinates, or text."""
        if self.positions is not None:
            return POINTS
        return {2: TEXT, 5: VOLUMES}.get(self.inputs.ndim, IMAGES)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """For tokens, how many of each row reach up to its last real one. Loaded data has its real tokens first."""
        mask: Any = self.mask
        if mask is None:
            return np.full(len(self), self.inputs.shape[1])
        if is_ragged(mask):
            return mask.source.lengths[mask.rows]
        return mask.shape[1] - mask[:, ::-1].argmax(axis=1)

    def examples(self, task: Task | None = None) -> Examples:
        """Return the arrays as a pytree, with the task's targets in place of the labels."""
        targets = self.labels if task is None else task.targets(self.labels)
        return Examples(self.inputs, targets, self.positions, self.mask)

    def _arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: array for name, array in values.items() if array is not None}

    def _layout(self) -> str:
        """Everything about the arrays but their content and their length."""
        return ", ".join(
            f"{name} {array.dtype}[{', '.join(['n', *map(str, array.shape[1:])])}]"
            for name, array in self._arrays().items()
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split(n={len(self)}, {self._layout()})"

    def take(self, indices: Sequence[int] | np.ndarray | slice) -> "Split":
        """The examples at these indices, in this order. A slice shares memory with this split."""
        rows = indices if isinstance(indices, slice) else np.asarray(indices)
        if isinstance(rows, np.ndarray) and rows.size == 0:
            rows = rows.astype(np.intp)  # NumPy reads an empty list as floats
        return Split(**{name: array[rows] for name, array in self._arrays().items()})

    def _part(self, rows: np.ndarray) -> "Split":
        """As `take`, but the inputs of a large part are left where they are."""
        if self.inputs.nbytes * len(rows) < LARGE_BYTES * len(self):
            return self.take(rows)
        arrays: dict[str, Any] = self._arrays()
        if not isinstance(self.inputs, LazyRows):
            arrays["inputs"] = LazyRows.of(self.inputs)
        for name, array in arrays.items():
            arrays[name] = array.select(rows) if isinstance(array, LazyRows) else array[rows]
        return Split(**arrays)


def require_finite(split: Split, where: str) -> None:
    """Refuse NaN and infinity, but for padding, which may hold anything."""
    arrays = {"pixels": split.inputs}
    if split.positions is not None:
        arrays = {"features": split.inputs, "positions": split.positions}
    for kind, array in arrays.items():
        if array.dtype.kind != "f":
            continue
        for rows in row_blocks(array):
            if np.isfinite(real_tokens(array, split.mask, rows)).all():
                continue
            bad = ~np.isfinite(array[rows])
            if split.mask is not None:
                bad &= split.mask[rows][..., None]
            raise UsageError(
                f"The {kind} of example {rows.start + np.argwhere(bad)[0, 0]} in {where} contain NaN or infinity. "
                "Remove or replace those values."
            )


def channel_moments(inputs: np.ndarray, mask: np.ndarray | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation along every axis but the last. A deviation of 0 is returned as 1."""
    moments = _byte_moments if inputs.dtype == np.uint8 else _float_moments
    mean, variance = moments(inputs, mask)
    return tuple(mean.tolist()), tuple(np.where(variance > 0, np.sqrt(variance), 1.0).tolist())


def _byte_moments(inputs: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    histogram = np.zeros((inputs.shape[-1], 256), np.int64)
    for rows in row_blocks(inputs):
        for counts, channel in zip(histogram, real_tokens(inputs, mask, rows).T, strict=True):
            counts += np.bincount(channel, minlength=256)
    # Python's integers are exact, so every machine gets the same bits.
    count, total, squares = ((histogram @ np.arange(256) ** power).astype(object) for power in range(3))
    return (total / count).astype(float), ((count * squares - total**2) / count**2).astype(float)


def _float_moments(inputs: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    # Measuring from one real value keeps a large offset from cancelling, and a constant channel at exactly 0.
    origin = real_tokens(inputs, mask, next(row_blocks(inputs)))[0].astype(np.float64)
    count = 0
    total = np.zeros_like(origin)
    squares = np.zeros_like(origin)
    for rows in row_blocks(inputs):
        block = real_tokens(inputs, mask, rows)
        if not np.isfinite(block).all():
            raise UsageError("The training inputs contain NaN or infinity. Remove or replace those values.")
        offsets = block.T.astype(np.float64, order="C") - origin[:, None]
        count += len(block)
        total += offsets.sum(axis=1)
        squares += np.square(offsets).sum(axis=1)
    return origin + total / count, np.maximum(squares / count - (total / count) ** 2, 0.0)
