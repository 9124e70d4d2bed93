"""Users' text in files and on terminals, kept as text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelt out."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """Apply `printable` to each line."""
    return "\n".join(map(printable, text.split("\n")))


def csv_text(rows: list[dict[str, Any]]) -> str:
    """Numbers at full precision. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    return csv_lines([rows[0], *(row.values() for row in rows)])


def csv_lines(lines: Iterable[Iterable[Any]]) -> str:
    """As `csv_text`, for lines of cells."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str) or _NUMBER.fullmatch(value):
            return value
        text = value if value.isprintable() else printable(value)
        return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(tuple("=+-@")) else text

    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(cell, line) for line in lines)
    return output.getvalue()


def for_excel(table: str) -> str:
    """Return the content of a CSV file. Without a byte order mark, Excel misreads UTF-8."""
    return table if table.isascii() else "\ufeff" + table


def format_list(items: Iterable[object], most: int = 5, separator: str = ", ") -> str:
    """Join the first few items for a message, and count the rest."""
    texts = list(map(str, items))
    listed = separator.join(texts[:most])
    if len(texts) > most:
        return f"{listed}{separator}and {len(texts) - most:,} more"
    return listed
