"""Arrays whose rows are read only when they are asked for, so that data need not fit in memory."""

import dataclasses
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_BLOCK_VALUES = 2**18
_NO_TARGET = -1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LazyRows:
    """Some rows of `source`, each passed through `convert`. Indexing gives a NumPy array, as does `np.asarray`.

    Example:
        >>> rows = LazyRows.of(np.arange(8).reshape(4, 2), rows=np.array([3, 1]), convert=np.negative)
        >>> rows.shape, rows[0].tolist()
        ((2, 2), [-6, -7])
    """

    source: Any
    rows: np.ndarray
    convert: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(
        cls, source: Any, *, rows: np.ndarray | None = None, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Self:
        if rows is None:
            rows = np.arange(len(source))
        sample = convert(source[np.arange(min(1, len(source)))])
        return cls(source, rows, convert, (len(rows), *sample.shape[1:]), sample.dtype)

    def select(self, rows: np.ndarray) -> Self:
        """Return these rows, without reading them."""
        chosen = self.rows[rows]
        return dataclasses.replace(self, rows=chosen, shape=(len(chosen), *self.shape[1:]))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"LazyRows({self.dtype}{list(self.shape)})"

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is Ellipsis or first is None:
            return self[:][index]
        rows = self.rows[first]
        if isinstance(self.source, Ragged) and rest and isinstance(rest[0], slice) and rest[0] == slice(rest[0].stop):
            _, width, _ = rest[0].indices(self.shape[1])
            found = self.source.padded(rows.ravel(), width)  # without the rest of the padding
            return found.reshape(*rows.shape, *found.shape[1:])[(*[slice(None)] * (rows.ndim + 1), *rest[1:])]
        found = self.convert(self.source[rows.ravel()]).reshape(*rows.shape, *self.shape[1:])
        return found[(*[slice(None)] * rows.ndim, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class MappedFile:
    """An array in a file, from which a list of rows is copied through a memory map.

    Pages count towards a process's memory for as long as they are mapped, so each map is dropped after a few rows.
    The file stays open, and so can be read even if it is deleted meanwhile.
    """

    _ROWS_A_MAP = 64

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any, order: Any = "C") -> None:
        self.path = path
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.order = order
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.shape, self.dtype, self.order)

    def __len__(self) -> int:
        return self.shape[0]

    def view(self) -> np.ndarray:
        """Return the whole array, in a map that lasts as long as the result."""
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, mapped, order=self.order)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), self._ROWS_A_MAP):
            part = slice(start, start + self._ROWS_A_MAP)
            found[part] = self.view()[rows[part]]
        return found


class Joined:
    """Arrays one after another, without a copy. Like `MappedFile`, it is indexed by a list of rows."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        found = np.concatenate([part[rows[owners == n] - self.starts[n]] for n, part in enumerate(self.parts)])
        return found[np.argsort(np.argsort(owners, kind="stable"))]


class Ragged:
    """The tokens of all examples, one after another. A list of rows gives those examples, padded with zeros."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self.values = values
        self.lengths = lengths
        self.firsts = np.cumsum(lengths) - lengths
        self.longest = int(lengths.max())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.padded(rows, self.longest)

    def padded(self, rows: np.ndarray, width: int) -> np.ndarray:
        """Return these examples, cut or padded to this many tokens."""
        found = np.zeros((len(rows), width, *self.values.shape[1:]), self.values.dtype)
        lengths = np.minimum(self.lengths[rows], width)
        for row, first, length in zip(found, self.firsts[rows].tolist(), lengths.tolist(), strict=True):
            row[:length] = self.values[first : first + length]
        return found


def is_ragged(array: Any) -> bool:
    """Tell whether an array is stored without its padding."""
    return isinstance(array, LazyRows) and isinstance(array.source, Ragged)


def row_blocks(array: np.ndarray) -> Iterator[slice]:
    """Slices of the first axis that cover the array in pieces that fit the processor's cache."""
    rows = max(1, _BLOCK_VALUES // math.prod(array.shape[1:]))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def real_tokens(array: Any, mask: Any, rows: slice) -> np.ndarray:
    """Return `[tokens or pixels, channels]` for these rows, without their padding."""
    if mask is None:
        return array[rows].reshape(-1, array.shape[-1])
    columns = slice(None)
    if is_ragged(mask):
        columns = slice(mask.source.lengths[mask.rows[rows]].max())
    return array[rows, columns][mask[rows, columns]]


def leading_tokens(array: Any, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the first `lengths` tokens of these rows, one after another."""
    ranks = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
    if is_ragged(array):
        return array.source.values[array.source.firsts[array.rows[rows]].repeat(lengths) + ranks]
    if isinstance(array, LazyRows):
        return array[rows][np.arange(len(rows)).repeat(lengths), ranks]
    return array[rows.repeat(lengths), ranks]


class Stream(NamedTuple):
    """A whole text as ids.

    Attributes:
        names: of the tokens, by id.
        unit: what tokens are called in messages.
        named: the stretch of each split that the data names, by its index in `ROLES`.
    """

    ids: np.ndarray | MappedFile
    names: tuple[str, ...]
    unit: str
    named: dict[int, range]


@dataclasses.dataclass(frozen=True, eq=False)
class Windows:
    """A stretch in windows that follow one another. It is indexed by a list of rows.

    Every token but the first is the target of exactly one input. The last window is filled up with inputs that have
    no target.

    Attributes:
        targets: whether a row holds the token after each of the window's.
        shift: the windows start this many tokens later, and the tokens before them follow the last.
    """

    ids: np.ndarray | MappedFile
    stretch: range
    context: int
    targets: bool
    shift: int = 0

    def __len__(self) -> int:
        return -(-max(len(self.stretch) - 1, 0) // self.context)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), self.context), np.int32)
        starts = rows.astype(np.int64) * self.context + self.shift
        are_inner = starts + self.context < len(self.stretch)
        ids = self.ids.view()
        first = self.stretch.start + self.targets
        if are_inner.any():
            found[are_inner] = sliding_window_view(ids, self.context)[first + starts[are_inner]]
        places = starts[~are_inner, None] + np.arange(self.context)
        inputs = max(len(self.stretch) - 1, 1)
        ends = ids[first + places % inputs].astype(np.int32)
        found[~are_inner] = np.where(places - self.shift < inputs, ends, _NO_TARGET if self.targets else 0)
        return found
