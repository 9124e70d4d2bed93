"""Labelled examples in host memory: one split, and the three splits of a data set."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from rpe_jax._errors import UsageError
from rpe_jax.data.lazy import LazyRows
from rpe_jax.data.moments import channel_moments, row_blocks
from rpe_jax.data.options import Reading

LARGE_BYTES = 2**27


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images, or labelled sets of tokens with coordinates.

    Attributes:
        inputs: uint8 or float32. Images are `[n, height, width, channels]`, tokens `[n, tokens, features]`.
            Large loaded ones stay on the disk: indexing them gives a NumPy array, and so does `np.asarray`.
        labels: Class indices. Any integer type is accepted and stored as int32.
        positions: float32 coordinates. Tokens need them, and images have none.
        mask: True for a real token and False for padding. None means that every token is real.

    Example:
        >>> split = Split(np.zeros((3, 8, 8, 1), np.uint8), np.array([2, 0, 1]))
        >>> len(split), split.take([2, 0]).labels.tolist()
        (3, [1, 2])
    """

    inputs: Shaped[np.ndarray, "n ..."]
    labels: Int[np.ndarray, " n"]
    positions: Float[np.ndarray, "n tokens coords"] | None = None
    mask: Bool[np.ndarray, "n tokens"] | None = None

    def __post_init__(self) -> None:
        for name, array in self._arrays().items():
            object.__setattr__(self, name, array if isinstance(array, LazyRows) else np.asarray(array))
        self._check_inputs()
        self._check_tokens()
        if self.labels.shape != self.inputs.shape[:1]:
            raise UsageError(
                f"labels must have shape ({len(self.inputs)},), one for each input, got {self.labels.shape}."
            )
        if self.labels.dtype.kind not in "iu":
            raise UsageError(f"labels must be integer class indices, got {self.labels.dtype}.")
        if len(self) and not 0 <= self.labels.min() <= self.labels.max() < 2**31:
            raise UsageError(f"labels must count classes from 0, got {self.labels.min()} to {self.labels.max()}.")
        object.__setattr__(self, "labels", self.labels.astype(np.int32, copy=False))

    def _check_inputs(self) -> None:
        shape = self.inputs.shape
        if len(shape) != (4 if self.positions is None else 3) or 0 in shape[1:]:
            raise UsageError(
                "inputs must be images [n, height, width, channels] without positions, or tokens "
                f"[n, tokens, features] with positions; got shape {shape} "
                f"{'without' if self.positions is None else 'with'} positions. "
                "Grey images need a last axis of size 1."
            )
        if self.inputs.dtype not in (np.uint8, np.float32):
            raise UsageError(f"inputs must be uint8 or float32, got {self.inputs.dtype}. Convert them with astype.")

    def _check_tokens(self) -> None:
        if self.positions is None:
            if self.mask is not None:
                raise UsageError("A mask marks the padding among tokens, and images have none. Leave it out.")
            return
        n, tokens = self.inputs.shape[:2]
        shape, dtype = self.positions.shape, self.positions.dtype
        if shape[:-1] != (n, tokens) or shape[-1] == 0 or dtype != np.float32:
            raise UsageError(f"positions must be float32 [{n}, {tokens}, coords], got {dtype} {list(shape)}.")
        if self.mask is None:
            return
        if self.mask.shape != (n, tokens) or self.mask.dtype != np.bool_:
            raise UsageError(f"mask must be bool [{n}, {tokens}], got {self.mask.dtype} {list(self.mask.shape)}.")
        if (empty := np.flatnonzero(~self.mask.any(axis=1))).size:
            raise UsageError(f"Example {empty[0]} has no real token. The mask is True where a token is real.")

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
        arrays: dict[str, Any] = {name: array[rows] for name, array in self._arrays().items() if name != "inputs"}
        return Split(inputs=cast(Any, LazyRows.of(self.inputs, rows=rows)), **arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A classification task: train on one split, choose on the second, score once on the third.

    The validation split may be empty. Statistics are computed once, so do not change the arrays afterwards.
    If tokens lie on the cells of a grid, give its shape as `grid`, (height, width) for (x, y): learned tables need it.

    Example:
        >>> pixels = np.array([0, 10], np.uint8).reshape(2, 1, 1, 1)
        >>> split = Split(pixels, np.array([0, 1]))
        >>> data = Dataset("dots", split, split.take([]), split, class_names=("dark", "light"))
        >>> data.num_classes, data.mean, data.std
        (2, (5.0,), (5.0,))
    """

    name: str
    train: Split
    validation: Split
    test: Split
    class_names: tuple[str, ...]
    grid: tuple[int, ...] | None = None
    reading: Reading = dataclasses.field(default_factory=Reading, kw_only=True, repr=False)  # set by the readers

    @staticmethod
    def from_arrays(
        inputs: Any,
        labels: Any,
        *,
        positions: Any = None,
        mask: Any = None,
        split: Any = None,
        class_names: Sequence[str] | None = None,
        name: str = "arrays",
        validation_fraction: float = 0.1,
        split_seed: int = 0,
        **options: Any,
    ) -> "Dataset":
        """Check, convert and split your own arrays, as `load_dataset` does those of an `.npz` file.

        Args:
            inputs: images, as bytes or floats, with their channels first, last or absent. With `positions`, the
                tokens' features `[n, tokens, features]`, or None if they have none.
            labels: whole numbers, texts or one-hot rows.
            positions: numbers or `datetime64` values, `[n, tokens, coords]` or `[n, tokens]`. For examples of
                different lengths, this and `inputs` may be lists of arrays.
            mask: `[n, tokens]`, False at padding.
            split: "train", "validation" or "test" for each example. By default the splits are drawn.
            class_names: by default the labels themselves.
            name: for results and reports.
            validation_fraction: like `split_seed`, as for `load_dataset`.
            options: `test_fraction`, `channel_axis`, `position_unit` and `position_origin`, as in `DataOptions`.

        Example:
            >>> data = Dataset.from_arrays(np.zeros((50, 3, 8, 8)), ["cat", "dog"] * 25)
            >>> data.train.inputs.shape, len(data.test), data.class_names
            ((36, 8, 8, 3), 10, ('cat', 'dog'))
        """
        from rpe_jax.data.own.memory import dataset_of

        arrays = {"inputs": inputs, "labels": labels, "positions": positions, "mask": mask, "split": split}
        return dataset_of(arrays | {"class_names": class_names}, name, validation_fraction, split_seed, options)

    def __post_init__(self) -> None:
        names = tuple(self.class_names)
        if isinstance(self.class_names, str) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"class_names must be a tuple of strings, got {self.class_names!r}.")
        if len(set(names)) != len(names):
            raise UsageError(f"class_names must all differ, got {names!r}.")
        object.__setattr__(self, "class_names", names)
        for role, split in self._splits().items():
            if role != "validation" and len(split) == 0:
                raise UsageError(f"The {role} split of {self.name} is empty. It needs at least one example.")
            if split._layout() != self.train._layout():
                raise UsageError(
                    f"The splits of {self.name} must have the same shapes and types, but train has "
                    f"{self.train._layout()} and {role} has {split._layout()}."
                )
            if len(split) and split.labels.max() >= self.num_classes:
                raise UsageError(
                    f"The {role} split of {self.name} has label {split.labels.max()}, but there are only "
                    f"{self.num_classes} class names. Labels count from 0."
                )
        if self.grid is not None:
            self._check_grid(tuple(self.grid))

    def _check_grid(self, grid: tuple[int, ...]) -> None:
        object.__setattr__(self, "grid", grid)
        for role, split in self._splits().items():
            places = split.positions
            if places is None or places.shape[-1] != len(grid):
                raise UsageError(f"grid is for tokens, with a size for each of their coordinates; got {grid}.")
            if ((places % 1 != 0) | (places < 0) | (places >= grid[::-1])).any():
                raise UsageError(
                    f"The {role} split of {self.name} has a position that is not a cell of the grid {grid}. "
                    "Cells are whole numbers from 0, and padding needs one too."
                )

    def _splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def num_classes(self) -> int:
        """The number of class names."""
        return len(self.class_names)

    @functools.cached_property
    def _moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return channel_moments(self.train.inputs, self.train.mask)

    @property
    def mean(self) -> tuple[float, ...]:
        """Each channel's mean over the train split, padding left out, in the inputs' own units."""
        return self._moments[0]

    @property
    def std(self) -> tuple[float, ...]:
        """Each channel's standard deviation, as for `mean`. A constant channel gets 1, never 0."""
        return self._moments[1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Sixteen hex digits that change with the content, order or shape of any split."""
        digest = hashlib.sha256()
        for role, split in self._splits().items():
            for name, array in split._arrays().items():
                digest.update(f"{role} {name} {array.dtype} {array.shape}".encode())
                for rows in row_blocks(array):
                    digest.update(np.ascontiguousarray(array[rows]).data)
        return digest.hexdigest()[:16]


def require_dataset(value: object) -> None:
    """Refuse a name, a split or bare arrays where a whole data set is needed."""
    if not isinstance(value, Dataset):
        raise UsageError(
            f"dataset must be a Dataset, got a {type(value).__name__}. Make one with rpe_jax.data.load_dataset(name), "
            "or with rpe_jax.data.Dataset.from_arrays."
        )
