"""A table's position columns as coordinates: numbers, dates or times. What a date leaves open is never guessed."""

import dataclasses
import logging
import re
import unicodedata
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import words_of
from rpe_jax.data.schema import TableSchema
from rpe_jax.data.tables.column import Column
from rpe_jax.data.tables.numbers import NumberStyle, as_numbers
from rpe_jax.data.tables.table import Table

logger = logging.getLogger("rpe_jax")
Order = Literal["day-first", "month-first", "year-first"]
_ORDERS: dict[Order, tuple[str, ...]] = {
    "day-first": ("%d/%m/%Y", "%d/%m/%y"),
    "month-first": ("%m/%d/%Y", "%m/%d/%y"),
    "year-first": ("%y/%m/%d",),
}

# Parsers take almost anything after a date for a time zone, so only these forms reach them.
_ZONE = r"(?:z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)"
_TIME = rf"(?:[ T,]+\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]m)?(?: ?{_ZONE})?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_SHORT = re.compile(rf"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{{4}}|\d\d)({_TIME})", re.I)
_YEAR_MONTH = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
_HOUR = r"(?:[01]\d|2[0-3])"
_COMPACT = re.compile(rf"({_YEAR_MONTH}{_DAY})({_HOUR}[0-5]\d(?:[0-5]\d(?:\.\d+)?)?)?")
_PLAIN = re.compile(
    rf"\d{{4}}-\d\d|\d{{8}}T\d{{4}}(?:\d\d(?:\.\d+)?)?{_ZONE}?|"
    rf"(?:\d{{4}}([./-])(?:0?[1-9]|1[0-2])\1\d\d?|(?:[a-z]+,? )?"
    rf"(?:\d\d?\.?[ -]{_MONTH},?[ -]\d{{4}}|{_MONTH} \d\d?,? \d{{4}})|\d\d?-{_MONTH}-\d\d){_TIME}",
    re.I,
)
_CLOCK = re.compile(r"-?\d+:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?P<half> ?[ap]m)?", re.I)
_DURATION = re.compile(r"-?\d+ days?(?:,? \+?\d\d?:\d\d:\d\d(?:\.\d+)?)?|P(?=.)(?:\d+D)?(?:T(?:[\d.]+[HMS])+)?")
_ZONED = re.compile(rf"(:\d\d|T\d{{4}})[\d.]* ?([ap]m ?)?{_ZONE}$", re.I)
_NUMBERS_OR_DATES = {
    "%Y%m": re.compile(_YEAR_MONTH),
    "%y%m%d": re.compile(rf"\d\d(?:0[1-9]|1[0-2]){_DAY}"),
    "%Y%m%d%H": re.compile(_YEAR_MONTH + _DAY + _HOUR),
}
_NUMBERS_OR_TIMES = {"%H%M": re.compile(rf"{_HOUR}[0-5]\d"), "%H%M%S": re.compile(rf"{_HOUR}[0-5]\d[0-5]\d")}
_PROBLEM = "is not a date like the others. Write dates as 2024-12-31 23:59:59, or add --time-format."
EPOCH = np.datetime64(0, "s")
LATITUDES = ("latitude", "lat")
LONGITUDES = ("longitude", "lon", "long", "lng")
_ADVICE = "Write a position as a number, or as a date such as 2024-12-31 23:59:59, or add --time-format."


class DateStyle(NamedTuple):
    """How a table writes dates.

    Attributes:
        time_format: as in `DataOptions`.
        asked: the order that the user named. Every cell must fit it.
        usual: the one that holds if the cells leave it open.
    """

    time_format: str | None = None
    asked: Order | None = None
    usual: Order | None = None


class Dates(NamedTuple):
    """Each row's moment, in UTC, and the order in which they are written, if they show one."""

    moments: np.ndarray
    order: Order | None = None


def _plain_spaces(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def is_date(text: str) -> bool:
    text = _plain_spaces(text)
    return any(pattern.fullmatch(text) for pattern in (_PLAIN, _SHORT, _CLOCK, _DURATION))


def holds_clock_times(column: Column, time_format: str | None) -> bool:
    """Tell whether the cells are times without a day."""
    if time_format is not None and "%" in time_format and not re.search("%[YyGmbBdjcxFD]", time_format):
        return not np.isnat(_parse(column.head.texts[:1], time_format)[0])
    return is_clock_time(column.head.texts[0])


def is_clock_time(text: str) -> bool:
    return _CLOCK.fullmatch(_plain_spaces(text)) is not None


def holds_dates(column: Column, time_format: str | None) -> bool:
    """Tell whether most cells are dates or times, or all have digits that spell one, as 20241231 does."""
    if time_format == "number":
        return False
    head = column.head
    if time_format not in (None, "elapsed") and not np.isnat(_parse(head.texts, time_format)).all():
        return True
    dates = sum(is_date(head.texts[code]) for code in head.codes.tolist())
    return 2 * dates > len(head.codes) or _all_match(_COMPACT, column)


def _all_match(pattern: re.Pattern[str], column: Column) -> bool:
    return all(map(pattern.fullmatch, column.head.texts)) and all(map(pattern.fullmatch, column.texts))


def refuse_doubtful_numbers(column: Column) -> None:
    """Refuse positions that may be numbers or dates, as 202403 may, or times of day, as 095958 may."""
    fitting = [form for form, pattern in _NUMBERS_OR_DATES.items() if _all_match(pattern, column)]
    times = [form for form, pattern in _NUMBERS_OR_TIMES.items() if _all_match(pattern, column)]
    # Years, round numbers and short counts fit the pattern of a time too, but are not written as times are.
    varies = bool(times) and len({text[:-2] for text in column.texts}) > 1
    if varies and any(text.startswith("0") or (len(text) == 6 and not text.endswith("0")) for text in column.texts):
        fitting += times
    if fitting:
        choices = " or ".join(f"--time-format {form}" for form in (*fitting, "number"))
        raise column.fault(0, f"may be a date or a time, or a number, like all others. Add {choices}.")


def as_dates(column: Column, style: DateStyle) -> Dates:
    """Parse dates. Times of day and elapsed times count from `EPOCH`."""
    if column.moments is not None and (style.time_format in (None, "elapsed") or not column.is_text):
        return Dates(column.moments)
    moments, order = _parse_texts(column.complete((), "a position"), style)
    return Dates(moments[column.codes], order)


def _parse_texts(column: Column, style: DateStyle) -> Dates:
    """Return a moment for each of the column's distinct texts."""
    texts = list(map(_plain_spaces, column.texts))
    if style.time_format not in (None, "elapsed", "number"):
        moments = _checked(column, _parse(texts, style.time_format), f"does not fit {style.time_format}.")
        _refuse_doubtful_century(column, moments)
        return Dates(moments)
    if _CLOCK.fullmatch(texts[0]) or _DURATION.fullmatch(texts[0]):
        return Dates(EPOCH + _durations(column, texts))

    short = {index: match for index, match in enumerate(map(_SHORT.fullmatch, texts)) if match}
    order = None
    if short:
        order, days = _choose_order(column, short, style)
        for (index, match), day in zip(short.items(), np.datetime_as_string(days, "D").tolist(), strict=True):
            texts[index] = day + match[5]
    for index, text in enumerate(texts):
        compact = _COMPACT.fullmatch(text)
        if compact and compact[2]:
            texts[index] = f"{compact[1]}T{compact[2]}"
        elif not compact and not _PLAIN.fullmatch(text):
            raise column.fault(index, _PROBLEM)
    texts = [re.sub(r"(?<=:\d\d:\d\d),(?=\d)", ".", text) for text in texts]
    zoned = [_ZONED.search(text) is not None for text in texts]
    if all(zoned):  # the parser takes GMT+01 for an hour behind
        texts = [re.sub(r"(?i)(utc|gmt)(?=[+-])", "", text) for text in texts]
    elif any(zoned):
        place = column.place_beside(zoned.index(True), zoned.index(False))
        raise column.fault(zoned.index(False), f"has no time zone, but {place} has. Give all one, or none.")
    moments = _parse(texts, "ISO8601")
    if np.isnat(moments).any():
        moments = _checked(column, _parse(texts, "mixed"), _PROBLEM)
    _refuse_doubtful_century(column, moments)
    return Dates(moments, order)


def _parse(texts: list[str], time_format: str | None) -> np.ndarray:
    """Return NaT for a text that does not fit."""
    import pandas as pd

    try:
        with warnings.catch_warnings(action="ignore"):
            moments: Any = pd.to_datetime(texts, format=time_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise UsageError(f"The time format {time_format!r} cannot be used: {error}.") from None
    return moments.tz_localize(None).to_numpy()


def _checked(column: Column, values: np.ndarray, problem: str) -> np.ndarray:
    if np.isnat(values).any():
        raise column.fault(int(np.isnat(values).argmax()), problem)
    return values


def _durations(column: Column, texts: list[str]) -> np.ndarray:
    import pandas as pd

    problem = f"is not a time like {texts[0]!r}. Write all as hours:minutes:seconds."
    spelt_out = []
    for index, text in enumerate(texts):
        clock = _CLOCK.fullmatch(text)
        if clock and clock["half"]:
            spelt_out.append(str(_parse([f"1970-01-01 {text}"], "mixed")[0]).partition("T")[2])
        elif clock and (text.count(":") == texts[0].count(":") or not _CLOCK.fullmatch(texts[0])):
            spelt_out.append(text.replace(",", ".") + ":00" * (2 - text.count(":")))
        elif _DURATION.fullmatch(text):
            spelt_out.append(re.sub(r"(days?),? \+?", r"\1 +", text))  # as in Python, only the days can be negative
        else:
            raise column.fault(index, problem)
    durations: Any = pd.to_timedelta(spelt_out, errors="coerce")
    return _checked(column, durations.to_numpy(), problem)


def _choose_order(column: Column, short: dict[int, re.Match[str]], style: DateStyle) -> tuple[Order, np.ndarray]:
    """Return the one order in which all of these dates can be read, and their days."""
    indices = list(short)
    texts = [f"{match[1]}/{match[3]}/{match[4]}" for match in short.values()]
    days: dict[Order, np.ndarray] = {}
    for order, formats in _ORDERS.items():
        days[order] = np.fmin.reduce([_parse(texts, each).astype("datetime64[D]") for each in formats])
    impossible = np.isnat(list(days.values())).all(axis=0)
    if impossible.any():
        raise column.fault(indices[int(impossible.argmax())], _PROBLEM)

    asked: list[Order] = [style.asked] if style.asked else list(_ORDERS)
    fitting = {order: int(np.append(np.isnat(days[order]), True).argmax()) for order in asked}  # dates before a misfit
    most = max(fitting.values())
    left: list[Order] = [order for order in asked if fitting[order] == most]
    if most < len(texts):
        because = "as was asked for"
        if style.asked is None:
            decisive = max((count for count in fitting.values() if count < most), default=0)
            because = f"as {column.place_beside(indices[decisive], indices[most])} is"
        raise column.fault(indices[most], f"is not {' or '.join(left)}, {because}. Use one order.")
    if style.usual is not None and style.usual in left:
        return style.usual, days[style.usual]
    if "day-first" in left and all(match[2] == "." for match in short.values()):
        left = [order for order in left if order != "month-first"]  # with points, the month never comes first
        if np.ptp(days["day-first"]) <= np.ptp(days[left[-1]]):  # and the year does only if that keeps dates closer
            left = ["day-first"]
    differing = np.flatnonzero((np.array([days[order] for order in left]) != days[left[0]]).any(axis=0))
    if differing.size:
        problem = f"can be read in several orders. Add --date-order {' or '.join(left)}."
        raise column.fault(indices[differing[0]], problem)
    return left[0], days[left[0]]


def _refuse_doubtful_century(column: Column, moments: np.ndarray) -> None:
    """Years of two digits run from 1969 to 2068, so 68 and 69 would be a century apart."""
    years = moments.astype("datetime64[Y]").astype(int) + 1970
    if np.ptp(years) <= 50:
        return
    for index in int(years.argmax()), int(years.argmin()):
        if str(years[index]) not in column.texts[index] and not _ZONED.search(column.texts[index]):
            raise column.fault(
                index,
                f"has a year of two digits, which is read as {years[index]}, so that the dates run from {years.min()} "
                f"to {years.max()}. Write the years in full.",
            )


def infer_positions(table: Table, schema: TableSchema) -> TableSchema:
    """Work out which position columns hold dates, and in what order they are written."""
    options = schema.options
    columns = {name: table.column(name) for name in options.position_columns or ()}
    dates = {name: column for name, column in columns.items() if holds_dates(column, options.time_format)}
    if not dates and options.time_format not in (None, "number"):
        raise next(iter(columns.values())).fault(0, f"does not fit --time-format {options.time_format}.")
    if not dates and options.time_format is None and len(columns) == 1:
        refuse_doubtful_numbers(*columns.values())
    parsed = {name: as_dates(column, _date_style(column, table, schema)) for name, column in dates.items()}
    days = [each.moments for name, each in parsed.items() if not is_clock_time(dates[name].head.texts[0])]
    joins = len(dates) == 2 and len(days) == 1 and bool((days[0] == days[0].astype("datetime64[D]")).all())
    if joins:
        logger.info("The columns %r and %r are joined into one time.", *dates)
    schema = dataclasses.replace(schema, dates=tuple(dates), joins_date_and_time=joins, coords=len(columns) - joins)
    for name, (moments, _) in parsed.items():
        runs_past_a_day = is_clock_time(dates[name].head.texts[0]) and moments.max() >= EPOCH + np.timedelta64(1, "D")
        if runs_past_a_day and options.time_format is None and not joins:
            schema = schema.resolved(time_format="elapsed")  # which a short new example would not show
    orders = [each.order for each in parsed.values()]
    schema = dataclasses.replace(schema, date_order=next(filter(None, orders), None))

    latitudes = [name for name in columns if not set(words_of(name)).isdisjoint(LATITUDES)]
    longitudes = [name for name in columns if not set(words_of(name)).isdisjoint(LONGITUDES)]
    if len(latitudes) != 1 or len(longitudes) != 1 or latitudes == longitudes:
        return schema
    logger.info("%r and %r become points on a sphere, where a degree of arc counts as 1.", *latitudes, *longitudes)
    return dataclasses.replace(schema, sphere=(*latitudes, *longitudes), coords=len(columns) - joins + 1)


def read_positions(table: Table, schema: TableSchema, style: NumberStyle, examples: np.ndarray) -> list[np.ndarray]:
    """Return each coordinate of all rows. `examples` has each row's example."""
    coordinates: dict[str, np.ndarray] = {}
    clocks = []
    for name in schema.options.position_columns or ():
        column = table.column(name)
        if name not in schema.dates:
            values = as_numbers(column, style._replace(missing=()), _ADVICE, exact=True)
            if values.dtype.kind == "f" and np.isnan(values).any():
                column.complete((), "a position")
                raise column.fault_in_row(int(np.isnan(values).argmax()), "is missing, but each row needs a position.")
            coordinates[name] = values
            continue
        coordinates[name] = as_dates(column, _date_style(column, table, schema)).moments
        if holds_clock_times(column, schema.options.time_format):
            clocks.append(name)

    if schema.joins_date_and_time:
        first, second = schema.dates
        coordinates[first] = coordinates[first] + (coordinates.pop(second) - EPOCH)
    elif schema.options.time_format != "elapsed" and schema.revision > 1:
        for name in clocks:
            _refuse_midnight(table.column(name), coordinates[name], examples, schema)
    if not schema.sphere:
        return list(coordinates.values())
    from scipy.special import cosdg, sindg  # unlike NumPy's, these do not vary with the CPU's vector instructions

    latitude, longitude = schema.sphere
    latitudes = _degrees(table.column(latitude), coordinates.pop(latitude), 90)
    longitudes = _degrees(table.column(longitude), coordinates.pop(longitude), 360)
    radius = 180 / np.pi
    from_axis = radius * cosdg(latitudes)
    on_sphere = [from_axis * cosdg(longitudes), from_axis * sindg(longitudes), radius * sindg(latitudes)]
    return [*on_sphere, *coordinates.values()]


def _degrees(column: Column, angles: np.ndarray, most: int) -> np.ndarray:
    degrees = angles.astype(np.float64)
    if np.abs(degrees).max() > most:
        problem = f"is not an angle of at most {most} degrees. Fix it or, if the column is no angle, rename it."
        raise column.fault_in_row(int(np.abs(degrees).argmax()), problem)
    return degrees


def _date_style(column: Column, table: Table, schema: TableSchema) -> DateStyle:
    time_format = schema.options.time_format
    has_days_too = len(schema.options.position_columns or ()) > 1
    if has_days_too and is_clock_time(column.head.texts[0]):  # the format is that of the days
        time_format = None
    if table.separator != schema.separator:
        return DateStyle(time_format, schema.options.date_order)
    return DateStyle(time_format, schema.options.date_order, schema.date_order)


def _refuse_midnight(column: Column, times: np.ndarray, examples: np.ndarray, schema: TableSchema) -> None:
    """Refuse times of day that jump by over half a day within an example, or start again. 24:00 is an elapsed time."""
    hours = (times - times.min().astype("datetime64[D]")) / np.timedelta64(1, "h")
    if hours.max() >= 24:
        return
    order = np.argsort(examples, kind="stable")
    within = np.diff(examples[order]) == 0
    steps = np.diff(hours[order])[within]
    owners = examples[order][1:][within]
    steps_back = np.bincount(owners, steps < 0)
    ends_earlier = np.bincount(owners, steps) < 0
    in_order_but_for_midnight = steps_back.any() and np.array_equal(steps_back, ends_earlier)
    doubtful = steps < (0 if in_order_but_for_midnight else -12)
    if schema.options.time_format is None:
        doubtful |= steps > 12  # as in a file that was sorted by these times
    if doubtful.any():
        raise column.fault_in_row(
            int(order[1:][within][doubtful.argmax()]),
            "has no date, and its example may pass midnight. Add a column of dates or, if the times are elapsed ones "
            "or all of one day, --time-format elapsed.",
        )
