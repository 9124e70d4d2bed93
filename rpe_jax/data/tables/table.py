"""A table of typed columns, whatever file or DataFrame it came from, and the examples that its rows belong to."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of
from rpe_jax._text import format_list
from rpe_jax.data.readers import limits
from rpe_jax.data.tables.column import Column, Places, cell_text, pc, text_array

ROW_NUMBERS = "(row numbers)"  # the name that such a column gets if it has none


@dataclasses.dataclass(eq=False)
class Table:
    """The rows under the header that are not empty.

    Attributes:
        name: the file or the folder, for messages.
        separator: of the cells in a text file. Other tables write numbers as a file with commas does.
        cells: for each name in the header.
        optional: the columns that some of the files lack.
    """

    name: str
    separator: str
    header: list[str]
    cells: list[pa.Array]
    places: Places
    optional: tuple[str, ...] = ()
    _columns: dict[int, Column] = dataclasses.field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.places.numbers)

    @functools.cached_property
    def _indices_by_key(self) -> dict[str, list[int]]:
        indices = collections.defaultdict(list)
        for index, name in enumerate(self.header):
            indices[key_of(name)].append(index)
        return dict(indices)

    @functools.cached_property
    def unique_header(self) -> list[str]:
        """The names that only one column has. The others do no harm until they are asked for."""
        counts = collections.Counter(self.header)
        return [name for name in self.header if counts[name] == 1]

    def _index(self, name: str) -> int | None:
        alike = self._indices_by_key.get(key_of(name), [])
        found = [index for index in alike if self.header[index] == name] or alike
        if len(found) > 1:
            raise UsageError(f"{self.name} has {len(found)} columns called {name!r}. Rename or remove all but one.")
        return found[0] if found else None

    def find(self, name: str) -> str | None:
        """Return the header's own spelling of a name, if it has one."""
        index = self._index(name)
        return None if index is None else self.header[index]

    def column(self, name: str) -> Column:
        index = self._index(name)
        if index is None:
            raise UsageError(f"{self.name} has no column {name!r}. Its columns are {self.listing()}.")
        if index not in self._columns:
            self._columns[index] = Column(self.header[index], self.cells[index], self.places)
        return self._columns[index]

    def cells_or_empty(self, name: str) -> pa.Array:
        """Return the cells of the first column with this name."""
        if name in self.header:
            return self.cells[self.header.index(name)]
        index = self._index(name)
        if index is None:
            return text_array([""] * len(self))
        return self.cells[index]

    def take(self, rows: np.ndarray) -> "Table":
        cells = [column.take(rows) for column in self.cells]
        return Table(self.name, self.separator, self.header, cells, self.places.take(rows), self.optional)

    def listing(self) -> str:
        return format_list((repr(name[:40]) for name in self.header), 30)


def table_of_file(file: str, separator: str, header: list[str], cells: list[pa.Array], numbers: np.ndarray) -> Table:
    """Make one file's table. A column without a name may be empty, or number the rows as pandas and R do."""
    places = Places([file], np.zeros(len(numbers), np.int32), numbers)
    for index, name in enumerate(header):
        if name:
            continue
        column = Column(name, cells[index], places)
        texts = column.texts
        if index == 0 and all(map(str.isdigit, texts)):
            header = [ROW_NUMBERS, *header[1:]]
        elif any(texts):
            where = places.describe(column.first_row(texts.index(next(filter(None, texts)))))
            raise UsageError(f"{where}, column {index + 1}: the column has a value but no name. Name it.")
    named = [index for index, name in enumerate(header) if name]
    return Table(file, separator, [header[index] for index in named], [cells[index] for index in named], places)


def is_data_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")  # if it has not been imported, nobody has a DataFrame
    return pandas is not None and isinstance(value, pandas.DataFrame)


def table_of_frame(frame: Any, name: str) -> Table:
    """Make a DataFrame's table. An index counts as columns if it has names."""
    if frame.empty:
        raise UsageError(f"{name} has no rows.")
    require_cells(frame.size, name)
    columns = [(level, frame.index.get_level_values(level)) for level in frame.index.names if level is not None]
    columns = [(level, values) for level, values in columns if level not in frame.columns] + list(frame.items())
    cells = [_cells_of(values, f"The column {column!r} of {name}") for column, values in columns]
    header = [cell_text(column) for column, _ in columns]
    return table_of_file(name, ",", header, cells, np.arange(1, len(frame) + 1))


def _cells_of(values: Any, what: str) -> pa.Array:
    """Keep a Series' numbers and timestamps as they are. Anything else becomes text."""
    import pandas as pd

    dtype = values.dtype
    if dtype == np.float32:  # through its shortest text, as in a CSV file
        return pa.array(values.to_numpy(), from_pandas=True).cast(pa.large_string())
    if isinstance(dtype, np.dtype) and (dtype.kind in "iuM" or dtype == np.float64):
        return pa.array(values.to_numpy(), from_pandas=True)
    if isinstance(dtype, pd.StringDtype) and dtype.storage == "pyarrow":
        cells = pa.chunked_array(pa.array(values)).combine_chunks().cast(pa.large_string()).fill_null("")
        if pc.all(pc.string_is_ascii(cells)).as_py():
            return cells
    try:
        codes, distinct = pd.factorize(values)
    except (TypeError, NotImplementedError):
        raise UsageError(f"{what} holds lists. Give a row for each token.") from None
    if distinct.dtype.kind == "f":
        distinct = np.asarray(distinct)  # so that float32 keeps its short text
    return text_array(["", *map(cell_text, distinct)]).take(codes + 1)  # a missing value's code is -1


def join_tables(name: str, tables: Sequence[Table]) -> Table:
    """Return the rows of the files' tables, one after another. A column that a file lacks is empty there."""
    if len(tables) == 1:
        return tables[0]
    header = _joined_header(tables)
    require_cells(len(header) * sum(map(len, tables)), name)
    cells = []
    for column in header:
        parts = [table.cells_or_empty(column) for table in tables]
        if len({part.type for part in parts}) > 1:
            parts = [text_array(list(map(cell_text, part.to_pylist()))) for part in parts]
        cells.append(pa.concat_arrays(parts))
    file_indices = np.repeat(np.arange(len(tables), dtype=np.int32), list(map(len, tables)))
    numbers = np.concatenate([table.places.numbers for table in tables])
    separator = next((table.separator for table in tables if table.separator != ","), ",")
    places = Places([table.name for table in tables], file_indices, numbers)
    optional = tuple(name for name in header if not all(name in each.header or each.find(name) for each in tables))
    return Table(name, separator, header, cells, places, optional)


def _joined_header(tables: Sequence[Table]) -> list[str]:
    """Return the columns of all files. Refuse files that are too unlike to be examples of one kind."""
    first = tables[0]
    header = list(first.header)
    keys = set(map(key_of, header))
    most = limits.CATEGORIES + max(len(table.header) for table in tables)
    for table in tables:
        new = [column for column in table.header if key_of(column) not in keys]
        header += new
        header += [column for column in set(table.header) - set(table.unique_header) if header.count(column) == 1]
        keys.update(map(key_of, new))
        if len(new) == len(table.header) or len(header) > most:
            raise UsageError(
                f"The columns of {table.name}, {table.listing()}, are not like those of {first.name}, "
                f"{first.listing()}. Each file needs a header. Move other tables away, or name them with --labels."
            )
    return header


def require_cells(count: int, name: str) -> None:
    if count > limits.CELLS:
        raise UsageError(f"{name} has {count:,} cells, and the limit is {limits.CELLS:,}. Use arrays.")


@dataclasses.dataclass(frozen=True)
class Rows:
    """A table whose rows belong to examples.

    Attributes:
        names: of the examples. Each has at least one row.
        examples: for each row, its example's index.
        tokens: for each row, its token's index among all, which are counted an example after another. None if the
            rows are not tokens, or that is not known yet.
    """

    table: Table
    names: Sequence[str]
    examples: np.ndarray
    tokens: np.ndarray | None = None

    def with_tokens(self, coordinates: Sequence[np.ndarray] | None = None) -> Self:
        """Make each row a token or, given their coordinates, an example's rows at one position."""
        places = np.arange(len(self.examples))
        owners = self.examples
        if coordinates is not None:
            import pandas as pd

            places = self.examples.astype(np.int64)
            for values in coordinates:
                ranks, distinct = pd.factorize(values)
                places, _ = pd.factorize(places * len(distinct) + ranks)  # numbered in the order of their first rows
            owners = self.examples[first_rows(places)]
        tokens = np.empty(len(owners), np.int64)
        tokens[np.argsort(owners, kind="stable")] = np.arange(len(owners))
        return dataclasses.replace(self, tokens=tokens[places])

    def of_each_example(self, column: Column, values: np.ndarray, advice: str = "") -> np.ndarray:
        """Return each example's value, given each row's. Its rows must agree."""
        return self._agreed(column, values, self.examples, "example", advice)

    def text_of_each_example(self, column: Column, advice: str = "") -> np.ndarray:
        return np.array(column.texts)[self.of_each_example(column, column.codes, advice)]

    def if_constant(
        self, column: Column, missing: Collection[str] = (), rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray | None:
        """Return each example's text, or None if one has several. The column has these of the table's rows."""
        codes = np.zeros(len(self.names), int)
        for part in column.head, column:  # the first rows spare most columns the rest
            part = part.blanked(missing)
            filled = np.array(list(map(bool, part.texts)))[part.codes]
            examples = self.examples[rows][: len(filled)][filled]
            codes[:] = len(part.texts)
            codes[examples] = part.codes[filled]
            if (codes[examples] != part.codes[filled]).any():
                return None
        return np.array([*column.blanked(missing).texts, ""], object)[codes]

    def of_each_token(self, column: Column, values: np.ndarray) -> np.ndarray:
        assert self.tokens is not None
        return self._agreed(column, values, self.tokens, "time in the example")

    def _agreed(
        self, column: Column, values: np.ndarray, owners: np.ndarray, owner: str, advice: str = ""
    ) -> np.ndarray:
        firsts = first_rows(owners)
        expected = values[firsts][owners]
        differing = np.flatnonzero((values != expected) & ~(np.isnan(values) & np.isnan(expected)))
        if differing.size:
            row = int(differing[0])
            first = int(firsts[owners[row]])
            place = column.places.describe_beside(first, row)
            raise column.fault_in_row(
                row,
                f"differs from {column.texts[column.codes[first]]!r} in {place}, which is "
                f"of the same {owner} {self.names[self.examples[row]]!r}. It can have only one.{advice}",
            )
        return values[firsts]


def first_rows(owners: np.ndarray) -> np.ndarray:
    """Return the first row of each example or token, given each row's."""
    firsts = np.full(owners.max() + 1, len(owners))
    np.minimum.at(firsts, owners, np.arange(len(owners)))
    return firsts
