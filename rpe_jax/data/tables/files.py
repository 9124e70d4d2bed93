"""Table files as people save them: CSV with any separator, workbooks and Parquet."""

import collections
import contextlib
import csv
import datetime
import io
import itertools
import logging
import operator
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from rpe_jax._errors import UsageError
from rpe_jax._names import find_names, key_of
from rpe_jax._text import format_list
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import damaged, ending_of, first_bytes, read_text, refuse_other_format, too_large
from rpe_jax.data.schema import Schema
from rpe_jax.data.tables.column import cell_text, pc, text_array
from rpe_jax.data.tables.columns import POSITIONS, expected_columns
from rpe_jax.data.tables.numbers import is_number
from rpe_jax.data.tables.positions import is_date
from rpe_jax.data.tables.table import Table, require_cells, table_of_file, table_of_frame

logger = logging.getLogger("rpe_jax")
TABLE_ENDINGS = ("csv", "tsv", "psv", "parquet", "pq", "xlsx", "xlsm")
TEXT_ENDINGS = ("txt", "dat")  # tables only if the options or their headers say so
_SEPARATORS = ",;\t|"
_HEADER_ROWS = 100  # among which the header is looked for
_HEADER_CHARACTERS = 2**18  # likewise, but a line is never cut
_LINE_END = re.compile(r"[\r\n]")
_QUOTED_NUMBER_ON_LINE_TWO = re.compile(r'[^\r\n]*[\r\n]+"\d+"')
_BLOCK_CELLS = 2**16
_UNIT_ROWS = 10  # under the header
_FORMULA = re.compile(rb"<(\w+:)?f[ >]")
_TO_BE_COMPUTED = re.compile(rb'fullCalcOnLoad="(1|true)"')


class _HeaderRow(NamedTuple):
    """A row that may be the header. The one with the highest score is."""

    score: tuple[int, ...]
    separator: str
    number: int
    names: list[str]


class TableFiles:
    """Reads table files. What is worth logging of one is not logged again for the next.

    A file's header is the early row that has the most of the columns that the options name, or that are usual.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._expected = expected_columns(schema.options)
        self._positions = set(map(key_of, schema.options.position_columns or POSITIONS))
        self._headers: dict[str, _HeaderRow] = {}  # by the first line of an earlier file
        self._logged: set[str] = set()

    def read(self, path: Path) -> Table:
        """Return the only table of a file."""
        return only_table(self.read_sheets(path, self._schema.options.sheet), path)

    def read_sheets(self, path: Path, sheet: str | None = None) -> dict[str, Table]:
        """Return a file's table or, by their titles, those of a workbook that have the expected columns."""
        ending = ending_of(path.name)
        refuse_other_format(path, ending)
        if ending in ("xlsx", "xlsm"):
            return self._read_workbook(path, sheet)
        if sheet is not None:
            raise UsageError(f"--sheet does not apply to {path}, which is not a workbook. Leave it out.")
        if first_bytes(path).startswith(b"PAR1") or ending in ("parquet", "pq"):
            return {"": _read_parquet(path)}
        return {"": self._read_csv(path)}

    def _log_once(self, level: int, message: str, *values: object) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.log(level, message, *values)

    def _read_csv(self, path: Path) -> Table:
        text = read_text(path, self._schema.options.text_encoding)
        last_line_end = _LINE_END.search(text, _HEADER_CHARACTERS)
        start = text[: last_line_end.end()] if last_line_end else text
        first_line = start.partition("\n")[0]
        header = self._headers.get(first_line)
        if header is None:
            samples = {separator: _rows_before_fault(start, separator, strict=False) for separator in _SEPARATORS}
            header = self._find_header(path, samples)
            if header.number == 1:
                self._headers[first_line] = header
        if _lacks_cell_above_row_numbers(header, start):
            header = header._replace(names=["", *header.names])
        if len(text) > _HEADER_CHARACTERS:
            below = itertools.islice(_rows_before_fault(start, header.separator, strict=False), header.number, None)
            units = _count_unit_rows(list(itertools.islice(below, _UNIT_ROWS + 1)), header.names, self._positions)
            cells = None if units else _plain_cells(text, header)
            if cells is not None:
                return table_of_file(str(path), header.separator, header.names, cells, np.arange(len(cells[0])) + 2)
        try:
            rows = _csv_rows(text, header.separator, strict=True)
            return self._table(str(path), header, rows, ends_a_line=text.endswith(("\r", "\n")))
        except csv.Error as error:
            row = 1 + sum(1 for _ in _rows_before_fault(text, header.separator, strict=True))
            raise UsageError(f"{path}, row {row}: a quote is not closed, or text follows it ({error}).") from None

    def _read_workbook(self, path: Path, wanted: str | None) -> dict[str, Table]:
        sheets = read_workbook(path)
        if wanted is not None:
            (index,) = find_names([wanted], list(sheets))
            if index < 0:
                raise UsageError(f"{path} has no sheet {wanted!r}. Its sheets are {format_list(map(repr, sheets))}.")
            sheets = dict([list(sheets.items())[index]])
        filled = {title: sheet for title, sheet in sheets.items() if any(map(any, sheet.rows)) or sheet.uncomputed}
        if not filled:
            raise UsageError(f"{path} is empty. It needs a header, and rows under it.")
        headers = {title: self._find_header(path, {",": sheet.rows}) for title, sheet in filled.items()}
        best = max(headers, key=lambda title: headers[title].score[0])
        chosen = [best]
        if self._schema.revision > 1:
            chosen = [title for title in headers if _are_alike(headers[title], headers[best])]
        if len(chosen) < len(headers):
            self._log_once(logging.INFO, "Of the sheets of %s, only %s has the data.", path, format_list(chosen))

        tables = {}
        for title in chosen:
            rows, uncomputed = filled[title]
            if uncomputed and self._schema.revision > 1:
                raise UsageError(
                    f"{path}, sheet {title!r}, cell {uncomputed}: the formula has no stored value. Open the workbook "
                    "in a spreadsheet program and save it, or write values in place of formulas."
                )
            name = str(path) if len(chosen) == 1 else f"{path}, sheet {title!r}"
            width = len(headers[title].names)
            tables[title] = self._table(name, headers[title], (row + [""] * (width - len(row)) for row in rows))
        return tables

    def _find_header(self, path: Path, rows_by_separator: Mapping[str, Iterable[list[str]]]) -> _HeaderRow:
        candidates = []
        for separator, rows in rows_by_separator.items():
            stripped = ((number, [cell.strip() for cell in row]) for number, row in enumerate(rows, 1))
            early = list(itertools.islice((each for each in stripped if any(each[1])), _HEADER_ROWS))
            counts = [sum(map(bool, cells)) for _, cells in early]
            frequencies = collections.Counter(counts)
            usual = max(frequencies, key=lambda count: (frequencies[count], count), default=0)
            for (number, cells), count in zip(early, counts, strict=True):
                keys = set(map(key_of, cells))
                recognised = sum(not keys.isdisjoint(each) for each in self._expected)
                is_full = count > 1 and count >= usual - 1
                candidates.append(_HeaderRow((recognised, is_full, -number, count), separator, number, cells))
        if not candidates:
            raise UsageError(f"{path} is empty. It needs a header, and rows under it.")
        return max(candidates, key=lambda header: header.score)

    def _table(self, path: str, header: _HeaderRow, rows: Iterator[list[str]], *, ends_a_line: bool = True) -> Table:
        above = [" ".join(row).strip()[:60] for row in itertools.islice(rows, header.number)][:-1]
        if any(above):
            listing = format_list(filter(None, above), 3, " / ")
            self._log_once(logging.INFO, "The header of %s is row %d. Above it is: %s", path, header.number, listing)
        parts: list[list[pa.Array]] = []
        numbers = []
        early = list(itertools.islice(rows, _UNIT_ROWS + 1))
        units = _count_unit_rows(early, header.names, self._positions)
        if units:
            remark = "Under the header of %s, %d rows have units or settings and no position. Such rows are skipped."
            self._log_once(logging.INFO, remark, path, units)
        rows = itertools.chain(early[units:], rows)
        start = header.number + units + 1
        short: list[int] = []
        while block := list(itertools.islice(rows, 1 + _BLOCK_CELLS // len(header.names))):
            kept = np.arange(start, start + len(block), dtype=np.int32)
            start += len(block)
            if not _is_plain(block, header.names):
                by_number = dict(self._data_rows(path, header, zip(kept.tolist(), block, strict=True), short))
                kept = np.array(list(by_number), np.int32)
                block = list(by_number.values())
            if block:
                parts.append(list(map(text_array, zip(*block, strict=True))))
                numbers.append(kept)
        if not parts:
            raise UsageError(f"{path} has no rows under its header, which is row {header.number}.")
        last_is_short = bool(short) and short[-1] == numbers[-1][-1]
        if last_is_short and (len(short) == 1 or not ends_a_line) and self._schema.revision > 1:
            raise UsageError(
                f"{path}, row {short[-1]}: the last row has fewer cells than the header. Is the file cut off? Replace "
                "it with a complete copy, or complete or remove the row."
            )
        if short:
            remark = "%s, row %d, has fewer cells than the header. Such a row's last values count as missing."
            self._log_once(logging.WARNING, remark, path, short[0])
        cells = list(map(pa.concat_arrays, zip(*parts, strict=True)))
        return table_of_file(path, header.separator, header.names, cells, np.concatenate(numbers))

    def _data_rows(
        self, path: str, header: _HeaderRow, rows: Iterable[tuple[int, list[str]]], short: list[int]
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the numbered rows that hold data, as wide as the header. Note narrower ones in `short`."""
        width = len(header.names)
        for number, row in rows:
            row = [cell.strip() for cell in row]
            if not any(row):
                continue
            if row[:width] == header.names:
                self._log_once(logging.INFO, "The header of %s is repeated, first in row %d.", path, number)
                continue
            if any(row[width:]):
                raise UsageError(
                    f"{path}, row {number}, column {width + 1}: the row has more cells than the header's {width}. "
                    f"A cell that holds the separator {header.separator!r} needs quotes around it. If the first "
                    "column is the rows' names, give it a name in the header."
                )
            if any(header.names[len(row) :]):
                short.append(number)
            yield number, row[:width] + [""] * (width - len(row))


def only_table(sheets: dict[str, Table], path: Path) -> Table:
    """Return the one table among a file's sheets."""
    if len(sheets) > 1:
        raise UsageError(
            f"The sheets {format_list(map(repr, sheets))} of {path} have the same columns. Choose one with --sheet, or "
            "join them."
        )
    return next(iter(sheets.values()))


def _are_alike(header: _HeaderRow, other: _HeaderRow) -> bool:
    """Tell whether two sheets hold the same kind of table: they have the expected columns, and share most others."""
    keys = {key_of(name) for name in header.names if name}
    other_keys = {key_of(name) for name in other.names if name}
    return header.score[0] == other.score[0] and 3 * len(keys & other_keys) >= 2 * len(keys | other_keys)


def _count_unit_rows(rows: list[list[str]], names: list[str], positions: set[str]) -> int:
    """Count the rows that loggers write between the header and the first position: words, above numbers."""

    def is_value(cell: str) -> bool:
        return is_number(cell.strip()) or is_date(cell.strip())

    columns = [index for index, name in enumerate(names) if key_of(name) in positions]
    placed = [any(is_value(row[index]) for index in columns if index < len(row)) for row in rows]
    if not any(placed) or placed[0]:
        return 0
    count = placed.index(True)
    for row in rows[:count]:
        is_placed_by_a_word = any(row[index].strip() for index in columns if index < len(row))
        for cell, below in zip(row, rows[count], strict=False):
            is_word_above_word = bool(cell.strip()) and bool(below.strip()) and not is_value(below)
            if is_value(cell) or (is_word_above_word and (cell == below or not is_placed_by_a_word)):
                return 0
    return count if any(map(any, rows[:count])) else 0


def _lacks_cell_above_row_numbers(header: _HeaderRow, start: str) -> bool:
    """Recognise R's write.table: every row starts with its number, in quotes, for which the header has no cell."""
    if header.number != 1 or not _QUOTED_NUMBER_ON_LINE_TWO.match(start):
        return False
    rows = itertools.islice(_rows_before_fault(start, header.separator, strict=False), 1, _HEADER_ROWS)
    rows = [row for row in rows if row]
    is_one_longer = all(len(row) == len(header.names) + 1 for row in rows)
    return is_one_longer and any(row[-1] for row in rows) and len({row[0] for row in rows}) == len(rows)


def _plain_cells(text: str, header: _HeaderRow) -> list[pa.Array] | None:
    """Parse a file with Arrow, if each line under its first is one whole row of data."""
    quotes = text.count('"') if '"' in text else 0  # searching is far faster than counting
    if header.number != 1 or quotes % 2 or (quotes and f'{header.separator} "' in text):
        return None
    names = list(map(str, range(len(header.names))))
    try:
        table = pyarrow.csv.read_csv(
            pa.scalar(text, pa.large_string()).as_buffer(),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1),
            pyarrow.csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    cells = [column.combine_chunks() for column in table.columns]
    may_be_no_data = pc.is_in(pc.utf8_trim_whitespace(cells[0]), text_array(["", header.names[0]]))
    quotes_span_lines = quotes and len(table) != text.count("\n", 0, len(text) - 1)
    if quotes_span_lines or pc.any(may_be_no_data).as_py():
        return None
    return cells


def _is_plain(block: list[list[str]], names: list[str]) -> bool:
    """Tell whether all rows are as wide as the header, and none may be empty or repeat it."""
    if set(map(len, block)) != {len(names)}:
        return False
    first_cells = set(map(operator.itemgetter(0), block))
    return {"", names[0]}.isdisjoint(map(str.strip, first_cells))


def _csv_rows(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _rows_before_fault(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    with contextlib.suppress(csv.Error):
        yield from _csv_rows(text, separator, strict=strict)


def _read_parquet(path: Path) -> Table:
    try:
        with path.open("rb") as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            require_cells(parquet.metadata.num_rows * parquet.metadata.num_columns, str(path))
            frame = parquet.read().to_pandas(integer_object_nulls=True)
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, f"it is truncated, or is not a Parquet file ({error})") from error
    return table_of_frame(frame, str(path))


class Sheet(NamedTuple):
    """A sheet's rows, and its first cell, such as E2, with a formula that was never computed."""

    rows: list[list[str]]
    uncomputed: str | None


def read_workbook(path: Path) -> dict[str, Sheet]:
    """Return the sheets by their titles."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.TEXT_BYTES:
                raise too_large(path)
            names = archive.namelist()
            has_formulas = any(_FORMULA.search(archive.read(name)) for name in names if "worksheets/" in name)
            is_stale = any(_TO_BE_COMPUTED.search(archive.read(name)) for name in names if "workbook.xml" in name)
        values = _cells(path, formulas=False)
        formulas = _cells(path, formulas=True) if has_formulas else values
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # the archive, its XML and the library each fail in their own way
        raise damaged(path, f"it is truncated, or is not an .xlsx workbook ({error})") from error
    sheets = {}
    for title, rows in values.items():
        texts = [list(map(_text, row)) for row in rows]
        sheets[title] = Sheet(texts, _first_uncomputed(rows, formulas[title], is_stale=is_stale))
    return sheets


def _cells(path: Path, *, formulas: bool) -> dict[str, list[Any]]:
    import openpyxl

    rows = {}
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=not formulas).worksheets:
            sheet.reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue] - some programs store wrong ones
            rows[sheet.title] = list(sheet.iter_rows())
    return rows


def _first_uncomputed(values: list[Any], formulas: list[Any], *, is_stale: bool) -> str | None:
    """Libraries store no value for a formula or, in a workbook that they mark as stale, 0 for each."""
    cells = []
    for row, formula_row in zip(values, formulas, strict=True):
        cells += [cell for cell, formula in zip(row, formula_row, strict=True) if formula.data_type == "f"]
    if cells and is_stale and all(cell.value == 0 for cell in cells):
        return cells[0].coordinate
    return next((cell.coordinate for cell in cells if cell.value is None and cell.data_type == "n"), None)


def _text(cell: Any) -> str:
    """Excel shows 32:15 as 08:15 under the format hh:mm, and openpyxl takes it for a day in 1900."""
    from openpyxl.utils.datetime import to_excel

    value = cell.value
    if isinstance(value, datetime.datetime) and not re.search("[dy]", re.sub(r"\[.*?\]", "", cell.number_format), re.I):
        days = to_excel(value, cell.parent.parent.epoch)
        if days < 366:
            value = datetime.timedelta(milliseconds=round(days * 86_400_000))
    return cell_text(value)
