"""Generated tasks that only position can solve.

Every example of a task has the same eight one-hot tokens, in a random order, and the four classes are equally common.
A model that sees no positions therefore gives every example one answer, and is right a quarter of the time.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Int, Real

from rpe_jax.data.split import Split

TRAIN_EXAMPLES, TEST_EXAMPLES, CLASSES, TOKENS = 8000, 2000, 4, 8

ClassIds = Int[np.ndarray, " n"]
Coordinates = Real[np.ndarray, "n tokens coords"]


class StableRandom:
    """Random numbers from SHAKE-128. Unlike NumPy's generators, it gives the same ones in every release."""

    def __init__(self, seed: str) -> None:
        self._seed, self._calls = seed, 0

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        self._calls += 1
        data = hashlib.shake_128(f"{self._seed} {self._calls}".encode()).digest(4 * math.prod(shape))
        return low + (high - low) * ((np.frombuffer(data, "<u4").reshape(shape) + 0.5) / 2**32)

    def integers(self, low: int, stop: int, *shape: int) -> np.ndarray:
        return np.floor(self.uniform(low, stop, *shape)).astype(np.int64)

    def free_cells(self, taken: np.ndarray, side: int) -> np.ndarray:
        """The cells `taken`, `[n, some, 2]`, followed by different ones of a square for the remaining tokens."""
        priorities = self.uniform(0, 1, len(taken), side * side)
        np.put_along_axis(priorities, taken[..., 0] + side * taken[..., 1], 2, axis=1)
        chosen = np.argsort(priorities, axis=1, kind="stable")[:, : TOKENS - taken.shape[1]]
        return np.concatenate([taken, np.stack([chosen % side, chosen // side], axis=-1)], axis=1)


@dataclasses.dataclass(frozen=True)
class GeneratedData:
    """A data source. `place` gives the coordinates of tokens of these `kinds`, for each label, in one split."""

    name: str
    kinds: tuple[int, ...]
    place: Callable[[StableRandom, ClassIds, str], Coordinates]
    grid: tuple[int, ...] | None = None

    def __call__(self, data_dir: Path | None) -> tuple[Split, Split]:
        return self._split("train", TRAIN_EXAMPLES), self._split("test", TEST_EXAMPLES)

    def _split(self, split: str, count: int) -> Split:
        rng, labels = StableRandom(f"{self.name} {split}"), np.arange(count) % CLASSES
        coordinates = self.place(rng, labels, split)
        order = np.argsort(rng.uniform(0, 1, count, TOKENS), axis=1, kind="stable")
        features = np.eye(max(self.kinds) + 1, dtype=np.float32)[np.array(self.kinds)[order]]
        return Split(features, labels, np.take_along_axis(coordinates, order[..., None], axis=1).astype(np.float32))


def _quadrant(rng: StableRandom, labels: ClassIds, split: str) -> Coordinates:
    """The marker is in the label's quadrant. The others' offsets from it say nothing of the label."""
    marker = 2 + 4 * np.stack([labels % 2, labels // 2], axis=-1) + rng.integers(0, 4, len(labels), 2)
    return marker[:, None] + rng.free_cells(np.full((len(labels), 1, 2), 2), 5) - 2


def _direction(rng: StableRandom, labels: ClassIds, split: str) -> Coordinates:
    """B is one or two cells from A. Training uses the top left 8 x 8 cells, and testing the bottom right."""
    first = rng.integers(2, 6, len(labels), 2)
    step = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]])[labels] * rng.integers(1, 3, len(labels), 1)
    return rng.free_cells(np.stack([first, first + step], axis=1), 8) + (16 if split == "test" else 0)


def _nearest(rng: StableRandom, labels: ClassIds, split: str) -> Coordinates:
    """Of four coloured points, the label's is within 1.5 of the marker, and the others at least 2.5 away."""
    count = len(labels)
    lengths = np.concatenate(
        [np.zeros((count, 1)), rng.uniform(2.5, 4, count, CLASSES), rng.uniform(0.5, 4, count, 3)], axis=1
    )
    lengths[np.arange(count), 1 + labels] = rng.uniform(0.5, 1.5, count)
    x, y, z = rng.uniform(-1, 1, 3, count, TOKENS)
    offsets = np.stack([x, y, z], axis=-1) * (lengths / np.sqrt(x * x + y * y + z * z))[..., None]
    return rng.uniform(-5, 5, count, 1, 3) + offsets


def _gap(rng: StableRandom, labels: ClassIds, split: str) -> Coordinates:
    """B is 0.5 to 2, or 4 to 8, before or after A. The other events are within 10 of A."""
    count = len(labels)
    offsets = rng.uniform(-10, 10, count, TOKENS)
    gaps = np.where(np.isin(labels, (0, 3)), rng.uniform(4, 8, count), rng.uniform(0.5, 2, count))
    offsets[:, 0], offsets[:, 1] = 0, np.where(labels < 2, -gaps, gaps)
    return (rng.uniform(10, 50, count, 1) + offsets)[..., None]


ABSOLUTE_POSITION = GeneratedData("absolute-position", (0, 1, 1, 1, 2, 2, 3, 3), _quadrant, grid=(12, 12))
RELATIVE_POSITION = GeneratedData("relative-position", (0, 1, 2, 2, 2, 3, 3, 3), _direction, grid=(24, 24))
POINTS_3D = GeneratedData("points-3d", (0, 1, 2, 3, 4, 5, 5, 5), _nearest)
IRREGULAR_TIMES = GeneratedData("irregular-times", (0, 1, 2, 2, 2, 3, 3, 3), _gap)
