"""A column's cells as numbers, under either decimal mark. Where the mark is open, it is never guessed."""

import decimal
import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

import numpy as np

from rpe_jax.data.schema import TableSchema
from rpe_jax.data.tables.column import NO_NUMBER, Column
from rpe_jax.data.tables.table import Table

Mark = Literal["point", "comma"]


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,3}})?", re.ASCII)


# Parsers skip a thousands' mark wherever it stands, so these patterns say under which decimal mark a cell is a number.
_FITS: dict[Mark, re.Pattern[str]] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_TO_ASCII = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_TO_ASCII |= {code: code - 0xFEE0 for code in range(0xFF0B, 0xFF1A)}  # full-width signs and digits
_TO_PLAIN = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_NOT_FINITE = re.compile(r"[+-]?(inf|infinity)|#[\w/]+[!?]", re.IGNORECASE)
# A number before a unit, or one with decimals after a word such as EUR. A name such as sensor 2 is neither.
_WITH_UNIT = re.compile(r"\W{0,3}\d[\d.,' ]*\D{0,10}[23]?|\D{1,5}\d[\d.,' ]*[.,]\d+")


class NumberStyle(NamedTuple):
    """How a table writes numbers.

    Attributes:
        asked: the decimal mark that the user named. Every cell must fit it.
        usual: the one that holds in a column whose own cells leave it open.
        missing: the texts that mean a missing value. A number among them matches however it is written.
    """

    separator: str
    asked: Mark | None
    usual: Mark | None
    missing: Collection[str] = ()


def is_number(text: str) -> bool:
    text = text.translate(_TO_ASCII)
    return any(pattern.fullmatch(text) for pattern in _FITS.values())


def holds_numbers(column: Column) -> bool:
    """Tell whether any cell is a number, or most look like measurements. Then each must be a number, or missing."""
    if column.numbers is not None and not np.isnan(column.numbers).all():
        return True
    texts = [text for text in column.texts if text]
    if any(map(is_number, texts)):
        return True
    measurements = sum(bool(_WITH_UNIT.fullmatch(text) or _NOT_FINITE.fullmatch(text)) for text in texts)
    return not texts or 2 * measurements > len(texts)


def common_mark(columns: Iterable[Column]) -> Mark | None:
    """Return the decimal mark that these columns of numbers prove, if they agree."""
    shown: set[Mark | None] = {_first_proof(column) for column in columns}
    shown.discard(None)
    return shown.pop() if len(shown) == 1 else None


def _first_proof(column: Column) -> Mark | None:
    proof = _proof_among(column.head.texts)
    if proof is None and (column.has(".") or column.has(",")):
        return _proof_among(column.texts)
    return proof


def _proof_among(texts: list[str]) -> Mark | None:
    for text in texts:
        if "." in text or "," in text:
            marks = _marks(text.translate(_TO_ASCII))
            if len(marks) == 1:
                return marks[0]
    return None


def _marks(text: str) -> list[Mark]:
    """Return the decimal marks under which the text is a number."""
    return [mark for mark, pattern in _FITS.items() if pattern.fullmatch(text)]


def as_numbers(column: Column, style: NumberStyle, advice: str, *, exact: bool = False) -> np.ndarray:
    """Return each row's number, or NaN. `advice` ends the error for a cell that is no number.

    They are float64 or, if `exact` and the values are large, decimals, whose differences lose nothing.
    """
    numbers = column.numbers
    if numbers is not None and _points_are_decimal(column, style) and not (exact and _loses_digits(numbers)):
        return without_missing_numbers(numbers, style.missing)
    return _parse_texts(column, style, advice, exact=exact)[column.codes]


def _points_are_decimal(column: Column, style: NumberStyle) -> bool:
    mark = style.asked or _first_proof(column) or style.usual
    return mark == "point" or (mark is None and style.separator == ",") or not column.has(".")


def _loses_digits(numbers: np.ndarray) -> bool:
    largest = np.abs(numbers).max()
    return bool(largest >= 2**53 or (largest > 1e6 and (numbers % 1).any()))


def _parse_texts(column: Column, style: NumberStyle, advice: str, *, exact: bool) -> np.ndarray:
    texts = [text if text.isascii() else text.translate(_TO_ASCII) for text in column.texts]
    present = [index for index, text in enumerate(texts) if text.lower() not in NO_NUMBER and text not in style.missing]
    mark = style.asked or _first_proof(column.blanked(style.missing)) or style.usual
    if mark is None:
        marks = "," if style.separator == "," else ",."  # between commas, nobody writes a point for thousands
        for index in present:
            if any(each in texts[index] for each in marks) and _marks(texts[index]):
                raise column.fault(index, "may have decimals or thousands. Add --decimal point or --decimal comma.")
    mark = mark or "point"
    fits = _FITS[mark].fullmatch
    for index in present:
        if not fits(texts[index]):
            raise _misfit(column, texts, index, mark, style, advice)

    plain = "\n".join([texts[index] for index in present]).translate(_TO_PLAIN[mark]).splitlines()
    values = np.full(len(texts), np.nan)
    values[present] = np.array(plain, np.float64)
    if np.isinf(values).any():
        raise column.fault(int(np.isinf(values).argmax()), "is too large a number.")
    if exact and len(plain) == len(texts) and np.abs(values).max() > 1e6:
        return np.array(list(map(decimal.Decimal, plain)))
    return without_missing_numbers(values, style.missing)


def without_missing_numbers(values: np.ndarray, missing: Collection[str]) -> np.ndarray:
    """Return NaN for the numbers among the texts that mean a missing value, such as -999."""
    codes = [float(word) for word in missing if re.fullmatch(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?", word, re.ASCII)]
    if not codes:
        return values
    return np.where(np.isin(values, codes), np.nan, values)


def _misfit(column: Column, texts: list[str], index: int, mark: Mark, style: NumberStyle, advice: str) -> Exception:
    """Build the error for a text that is no number under the column's decimal mark."""
    if _NOT_FINITE.fullmatch(texts[index]):
        return column.fault(index, "is infinite, or an error. Fix it, or name it with --missing-values.")
    others = _marks(texts[index])
    if not others:
        return column.fault(index, f"is not a plain number. {advice}")
    if style.asked is not None:
        return column.fault(index, f"does not have the decimal {mark} that was asked for.")
    proof = next(earlier for earlier, text in enumerate(texts) if _marks(text) == [mark])
    return column.fault(
        index, f"needs a decimal {others[0]}, but {column.place_beside(proof, index)} needs a {mark}. Use one."
    )


def number_style(table: Table, columns: Iterable[Column], schema: TableSchema) -> NumberStyle:
    """Return how a table writes numbers. What these columns leave open, a table of training like it settles."""
    usual = common_mark(columns)
    if usual is None and table.separator == schema.separator:
        usual = schema.decimal
    return NumberStyle(table.separator, schema.options.decimal, usual, schema.missing)
