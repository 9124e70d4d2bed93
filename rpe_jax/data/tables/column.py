"""A table's column as an Arrow array, with the place of each cell for messages."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute

from rpe_jax._errors import UsageError
from rpe_jax._names import Spellings, clean_name, key_of, merge_spellings

pc: Any = pyarrow.compute  # whose functions are generated as it is imported
NO_NUMBER = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-", ".")  # in lower case
_HEAD = 101  # rows, which show what a column is likely to hold


class Places(NamedTuple):
    """Where rows came from: for each, its file's index in `files` and its number there, counted from 1."""

    files: Sequence[str]
    file_indices: np.ndarray
    numbers: np.ndarray

    def take(self, rows: np.ndarray) -> "Places":
        return Places(self.files, self.file_indices[rows], self.numbers[rows])

    def describe(self, row: int) -> str:
        return f"{self.files[self.file_indices[row]]}, row {self.numbers[row]}"

    def describe_beside(self, row: int, named: int) -> str:
        """Describe a row in a message that has named another, and so that one's file."""
        if self.file_indices[row] == self.file_indices[named]:
            return f"row {self.numbers[row]}"
        return self.describe(row)


@dataclasses.dataclass(frozen=True)
class Column:
    """Numbers, timestamps or texts. Arrow parses plain numbers and ISO times; other texts are parsed once each."""

    name: str
    cells: pa.Array
    places: Places

    @functools.cached_property
    def _factorised(self) -> tuple[list[str], np.ndarray]:
        values, codes = factorise(self.cells)
        if not self.is_text:
            return list(map(cell_text, values)), codes
        if list(map(str.strip, values)) == values:
            return values, codes
        return factorise(pc.utf8_trim_whitespace(self.cells))

    @property
    def texts(self) -> list[str]:
        """The distinct cells, without spaces around them, in the order of their first rows. A missing one is empty."""
        return self._factorised[0]

    @property
    def codes(self) -> np.ndarray:
        """For each row, the index of its text."""
        return self._factorised[1]

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.cells.type)

    @functools.cached_property
    def head(self) -> Self:
        """The first rows."""
        return self if len(self.cells) <= _HEAD else self.take(np.arange(_HEAD))

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """Each row's number or NaN, if all cells are missing or are finite numbers with a point and no other mark."""
        cells = self.cells
        if pa.types.is_timestamp(cells.type) or (self.head is not self and self.head.numbers is None):
            return None
        numbers = None
        if not self.is_text or _cast(self.head.cells, pa.float64()) is not None:
            numbers = _cast(cells, pa.float64())
        if numbers is None:
            cells = pc.ascii_trim_whitespace(cells)
            cells = pc.if_else(pc.is_in(pc.ascii_lower(cells), text_array(NO_NUMBER)), None, cells)
            numbers = _cast(cells, pa.float64())
        return None if numbers is None or np.isinf(numbers).any() else numbers

    @functools.cached_property
    def moments(self) -> np.ndarray | None:
        """Each row's `datetime64`, if all cells are timestamps, or dates in ISO 8601 without a time zone."""
        cells = self.cells
        if pa.types.is_timestamp(cells.type) and not cells.null_count:
            return cells.to_numpy()
        if not self.is_text or (self.head is not self and self.head.moments is None):
            return None
        if (pc.binary_length(cells).to_numpy() == len("2024-12-31 23")).any():  # Arrow takes an hour alone for a time
            return None
        return _cast(cells, pa.timestamp("us"))

    def has(self, text: str) -> bool:
        """Tell whether any cell is a text with this in it."""
        return self.is_text and pc.any(pc.match_substring(self.cells, text)).as_py()

    def with_texts(self, texts: Sequence[str], codes: np.ndarray) -> Self:
        """Return the column in which each row has the text with its code."""
        return dataclasses.replace(self, cells=text_array(texts).take(codes))

    def mapped(self, change: Callable[[str], str]) -> Self:
        """Return the column with each text changed."""
        changed = list(map(change, self.texts))
        if changed == self.texts:
            return self
        return self.with_texts(changed, self.codes)

    def merged(self, kind: str, spellings: Spellings | None) -> Self:
        """Return the column with one spelling of each name."""
        if len(set(map(key_of, self.texts))) == len(self.texts):
            return self
        counts = dict(zip(self.texts, np.bincount(self.codes).tolist(), strict=True))
        return self.mapped(merge_spellings(counts, kind, spellings).__getitem__)

    def blanked(self, words: Collection[str]) -> Self:
        """Return the column with these texts as missing values."""
        if set(words).isdisjoint(self.texts):
            return self
        return self.mapped(lambda text: "" if text in words else text)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.name, self.cells.take(rows), self.places.take(rows))

    def complete(self, missing_words: Collection[str], what: str) -> Self:
        """Return the column, unless a cell is missing. `what` names what each row needs."""
        for index, text in enumerate(self.texts):
            if not text:
                raise self.fault(index, f"is empty, but each row needs {what}. Fill it in, or remove the row.")
            if text in missing_words:
                raise self.fault(
                    index,
                    f"means a missing value, but each row needs {what}. Fill it in, or remove the row. If it is a "
                    "name, list the texts that do mean a missing value after --missing-values, or '' for none.",
                )
        return self

    def first_row(self, index: int) -> int:
        return int((self.codes == index).argmax())

    def place_beside(self, index: int, named: int) -> str:
        """Describe the first row with one text, in the error about the text with the index `named`."""
        return self.places.describe_beside(self.first_row(index), self.first_row(named))

    def fault(self, index: int, problem: str) -> UsageError:
        """Build the error for the first cell that has the text with this index."""
        return self.fault_in_row(self.first_row(index), problem)

    def fault_in_row(self, row: int, problem: str) -> UsageError:
        text = self.texts[self.codes[row]]
        if len(text) >= 60:
            text = text[:57] + "..."
        shown = repr(text) if text else "the cell"
        return UsageError(f"{self.places.describe(row)}, column {self.name!r}: {shown} {problem}")


def _cast(cells: pa.Array, kind: pa.DataType) -> np.ndarray | None:
    try:
        return cells.cast(kind, safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def text_array(texts: Sequence[str]) -> pa.Array:
    return pa.array(texts, pa.large_string())


def factorise(values: pa.Array | np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values in the order in which they first occur, and each value's index among them."""
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def cell_text(value: object) -> str:
    """Return a typed cell as a CSV file would hold it."""
    if value is None:
        return ""
    if isinstance(value, str | bytes):
        return clean_name(value)
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        import pandas as pd

        return str(pd.Timedelta(value))
    return str(value)
