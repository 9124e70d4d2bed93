"""Which of a table's columns hold the examples, positions, variables, labels and splits, and which only count."""

import dataclasses
import re
from collections.abc import Collection, Iterable

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of
from rpe_jax._text import format_list
from rpe_jax.data.options import DataOptions, label_names, task_of
from rpe_jax.data.readers.reader import TRAIN, role_of
from rpe_jax.data.tables.column import Column
from rpe_jax.data.tables.positions import LATITUDES, LONGITUDES, holds_dates, is_clock_time
from rpe_jax.data.tables.table import ROW_NUMBERS, Table

_THINGS = ("example", "sample", "series", "sequence", "cloud", "object", "shape")
EXAMPLES = ("id", *_THINGS, *(f"{thing}id" for thing in _THINGS))
LABELS = ("label", "class", "target")
_TIMES = ("time", "timestamp", "t", "date", "datetime", "position")
_AXES = ("x", "y", "z")
POSITIONS = _TIMES + _AXES
VARIABLES = ("variable", "parameter")
_LOST_NAMES = re.compile(rf"Unnamed: ?\d+(\.\d+)*|\.\.\.\d+|{re.escape(ROW_NUMBERS)}")  # as pandas and readr spell them
_INDEX_NAMES = re.compile(r"X(\.\d+)?|(?i:index|level_0|__index_level_0__|row[ _.]?(id|no|num|number|names)?)")
_COUNTER_NAMES = ("idx", "no", "nr", "#", "n", "v1", "column1", "c0", "line", "counter")
_ENOUGH = 20  # values, which by chance are hardly ever all different and close together


def expected_columns(options: DataOptions) -> list[set[str]]:
    """Return the keys by which the header is recognised: for each column, those that it may have."""

    def keys(given: Iterable[str | None], usual: Iterable[str]) -> list[set[str]]:
        return [{key_of(name)} for name in given if name] or [set(usual)]

    return [
        *keys([options.example_column], EXAMPLES),
        *keys(label_names(options), LABELS),
        *keys(options.position_columns or (), POSITIONS),
        *keys([options.variable_column, options.value_column, *(options.feature_columns or ())], ()),
    ]


def named_columns(options: DataOptions) -> list[str]:
    """Return the columns that have a purpose other than being a feature."""
    single = (options.split_column, options.subject_column, options.variable_column, options.value_column)
    names = (options.example_column, *label_names(options), *(options.position_columns or ()), *single)
    return [name for name in names if name]


class ColumnChooser:
    """Completes the options with a table's columns that have a usual name, where only one has."""

    def __init__(self, table: Table, options: DataOptions, reserved: Iterable[str] = ()) -> None:
        self.table = table
        self.options = options
        self._reserved = {*reserved, *row_number_columns(table)}

    def unused(self) -> list[str]:
        """Return the columns that have no purpose yet."""
        named = (*named_columns(self.options), *(self.options.feature_columns or ()))
        taken = self._reserved | {self.table.find(name) for name in named}
        return [name for name in self.table.header if name not in taken]

    def _usual(self, names: Iterable[str]) -> list[str]:
        unused = set(self.unused())
        return [name for name in map(self.table.find, names) if name is not None and name in unused]

    def _choose(self, option: str, what: str, choices: Collection[object], advice: str = "") -> None:
        if len(choices) != 1:
            raise UsageError(
                f"Name the {what} with --{option.replace('_', '-')}. The columns of {self.table.name} are "
                f"{self.table.listing()}.{advice}"
            )
        self.options = dataclasses.replace(self.options, **{option: next(iter(choices))})

    def choose(self, option: str, what: str, names: Iterable[str], advice: str = "") -> None:
        """Choose the column with one of these names, unless the option is given."""
        if getattr(self.options, option) is None:
            self._choose(option, what, self._usual(names), advice)

    def choose_label(self, *, any_name: bool) -> None:
        """With `any_name`, a single column that is left over will do."""
        if not label_names(self.options):
            choices = self._usual(LABELS)
            if not choices and any_name:
                choices = self.unused()
            what = "column with the label"
            if task_of(self.options).numeric and not task_of(self.options).per_token:
                what = "targets with --label-columns, or a single one"
            if not any_name:
                what = f"table of labels with --labels, or the {what}"
            self._choose("label_column", what, choices)

    def choose_split(self) -> None:
        """Choose the column called split, or one whose words are those of splits."""
        if self.options.split_column is not None:
            return
        unique = [name for name in self.unused() if name in self.table.unique_header and key_of(name) not in LABELS]
        choices = self._usual(["split"]) or [name for name in unique if _names_splits(self.table.column(name))]
        if choices:
            self._choose("split_column", "column with the split", choices)

    def choose_positions(self) -> None:
        if self.options.position_columns is not None:
            return
        times = self._usual(_TIMES)
        choices: list[tuple[str, ...]] = [(name,) for name in times]
        if len(times) == 2:
            columns = list(map(self.table.column, times))
            are_dated = all(holds_dates(column, self.options.time_format) for column in columns)
            if are_dated and sum(is_clock_time(column.head.texts[0]) for column in columns) == 1:  # a day and a time
                choices = [tuple(times)]
        if self._usual(["x"]):
            choices.append(tuple(self._usual(_AXES)))
        if not choices and len(self._usual(LATITUDES)) == len(self._usual(LONGITUDES)) == 1:
            choices.append(tuple(self._usual(LATITUDES + LONGITUDES)))
        self._choose("position_columns", "coordinates", choices)

    def looks_long(self) -> bool:
        """Tell whether the usual names say that a row is one measurement."""
        return len(self._usual(VARIABLES)) == 1 and bool(self._usual(["value"]))


def _names_splits(column: Column) -> bool:
    if role_of(column.head.texts[0]) is None:
        return False
    roles = set(map(role_of, column.texts))
    return TRAIN in roles and None not in roles and len(roles) > 1


def require_one_purpose(table: Table, options: DataOptions) -> None:
    """Refuse a column that is named twice. A position may also be a feature, and an example its own group."""

    def spelt(names: Iterable[str | None]) -> list[str]:
        return [table.find(name) or name for name in names if name]

    if spelt([options.subject_column]) == spelt([options.example_column]):
        options = dataclasses.replace(options, group_column=None)
    named = spelt(named_columns(options))
    features = spelt(options.feature_columns or ())
    no_features = spelt([options.example_column, options.subject_column, *label_names(options)])
    if len(set(named)) < len(named) or not set(features).isdisjoint(no_features):
        raise UsageError(f"A column has one purpose, but one is named twice among {format_list(named + features, 30)}.")


def row_number_columns(table: Table) -> list[str]:
    """Return the columns that pandas or R added to number the rows. In a sorted file they give the label away."""
    found = []
    for name in table.unique_header:
        lost = _LOST_NAMES.fullmatch(name)
        if not lost and not _INDEX_NAMES.fullmatch(name):
            continue
        numbers = table.column(name).numbers
        if numbers is None or not _are_whole(numbers):
            continue
        unique = len(np.unique(numbers)) == len(table)
        may_be_a_coordinate = name == "X" and "x" not in table.header and (np.diff(numbers) < 0).any()
        if lost or (unique and not may_be_a_coordinate):
            found.append(name)
    return found


def unfit_keys(table: Table) -> list[str]:
    """Return the columns that say where a row stands, and so cannot say which example it is of."""
    counters = [name for name in table.unique_header if key_of(name) in _COUNTER_NAMES]
    return row_number_columns(table) + [name for name in counters if is_counter(table.column(name).numbers)]


def _are_whole(numbers: np.ndarray) -> bool:
    return bool(((numbers >= 0) & (numbers == numbers.round())).all())


def is_counter(numbers: np.ndarray | None) -> bool:
    """Tell whether these are whole numbers that all differ, and that count up or lie close together.

    So a counter is still found after its file has been filtered or shuffled.
    """
    if numbers is None or not _are_whole(numbers) or len(np.unique(numbers)) < len(numbers):
        return False
    steps_of_one = np.count_nonzero(np.abs(np.diff(numbers)) == 1)
    if len(numbers) < _ENOUGH:
        return len(numbers) > 2 and steps_of_one == len(numbers) - 1
    rises = (np.diff(numbers) > 0).all()
    return bool(rises or 2 * steps_of_one > len(numbers) or np.ptp(numbers) < 2 * len(numbers))


def counts_within_examples(column: Column, examples: np.ndarray) -> bool:
    """Tell whether a column has another whole number in each row of an example. `examples` has each row's."""
    if column.numbers is None or not _are_whole(column.numbers):
        return False
    return len(np.unique(examples.astype(np.int64) * len(column.texts) + column.codes)) == len(examples)
