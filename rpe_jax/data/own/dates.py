"""A column's cells as dates or times. Where the order of day and month is open, it is never guessed."""

import re
import warnings
from typing import Literal

import numpy as np

from rpe_jax.data.own.table import Column

Order = Literal["day-first", "month-first"]

_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|(?<!-)\d\d)(?![\d:]),?(.*)")
_YEAR_FIRST = re.compile(r"\d{4}([./-])\d\d?(\1\d\d?(?!\d)|$)|\d{8}T")
_NAMED_MONTH = re.compile(r"(?=.*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(?=.*\d{4}|\d\d?-\w{3}-\d\d)", re.I)
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_ZONE = re.compile(r"(:\d\d|T\d{4})[\d.]*\s*([ap]m\s*)?(z|utc|gmt|[+-]\d\d(:?\d\d)?)$", re.I)


def is_date(cell: str) -> bool:
    return bool(_YEAR_FIRST.match(cell) or _YEAR_LAST.match(cell) or _NAMED_MONTH.match(cell) or _CLOCK.fullmatch(cell))


def as_dates(column: Column, order: Order | None) -> tuple[np.ndarray, Order | None]:
    """The moments in UTC, and the order that was used. Times without any date count from midnight."""
    import pandas as pd

    problem = "is not a date or a number like the others. Write dates as 2024-12-31 23:59:59."
    clocks = [_CLOCK.fullmatch(cell) for cell in column.cells]
    if all(clocks):
        parts = np.array([[float(x.replace(",", ".")) for x in c.groups("0")] for c in clocks if c])
        return np.rint(parts @ [3600e6, 60e6, 1e6]).astype(np.int64).astype("datetime64[us]"), order
    for index, cell in enumerate(column.cells):
        if clocks[index] or not is_date(cell):
            raise column.fault(index, problem)
    found = [_YEAR_LAST.match(cell) for cell in column.cells]
    order = _order(column, found, order)
    texts = [_year_first(match, order) if match else cell for cell, match in zip(column.cells, found, strict=True)]
    texts = [re.sub(r"(?<=:\d\d:\d\d),(?=\d)", ".", text) if "," in text else text for text in texts]
    zoned = [bool(_ZONE.search(text)) for text in texts]
    if len(set(zoned)) > 1:
        raise column.fault(
            zoned.index(False),
            f"has no time zone, but row {column.rows[zoned.index(True)]} has. Give all one, or none.",
        )
    with warnings.catch_warnings(action="ignore"):
        moments = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
        if moments.hasnans:
            moments = pd.to_datetime(texts, format="mixed", utc=True, errors="coerce")
    if moments.hasnans:
        raise column.fault(int(moments.isna().argmax()), problem)
    values = moments.tz_localize(None).to_numpy()
    # The lenient parser would read a thirteenth month as a day.
    for index, text in enumerate(texts):
        if (month := re.match(r"\d{4}[./-](\d\d?)", text)) and int(month[1]) > 12:
            raise column.fault(index, problem)
    return values, order


def _order(column: Column, found: list[re.Match[str] | None], given: Order | None) -> Order | None:
    proofs: dict[Order, int] = {}
    for index, match in enumerate(found):
        if match and max(first := int(match[1]), int(match[3])) > 12:
            proofs.setdefault("day-first" if first > 12 else "month-first", index)
    if len(proofs) > 1:
        (order, first), (other, second) = proofs.items()
        raise column.fault(second, f"is {other}, but row {column.rows[first]} is {order}. Use one order.")
    if proofs or given:
        return min(proofs) if proofs else given
    for index, match in enumerate(found):
        if match and match[2] != "." and int(match[1]) != int(match[3]):  # with points, the day always comes first
            raise column.fault(index, "may have its day or its month first. Add --date-order day-first or month-first.")
    return None


def _year_first(match: re.Match[str], order: Order | None) -> str:
    day, month = (match[3], match[1]) if order == "month-first" else (match[1], match[3])
    century = "" if len(match[4]) == 4 else "20" if int(match[4]) < 69 else "19"
    return f"{century}{match[4]}-{month:0>2}-{day:0>2}{match[5]}"
