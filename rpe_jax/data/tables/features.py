"""A table's features: its columns, the variables of a long table, and columns of the table of labels."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import find_names, key_of, natural_order
from rpe_jax._text import format_list
from rpe_jax.data.readers import limits
from rpe_jax.data.schema import AnyTable, TableSchema
from rpe_jax.data.subjects import names_an_id
from rpe_jax.data.tables.column import Column
from rpe_jax.data.tables.columns import EXAMPLES, counts_within_examples, is_counter
from rpe_jax.data.tables.numbers import NumberStyle, as_numbers, holds_numbers, number_style
from rpe_jax.data.tables.positions import is_date
from rpe_jax.data.tables.table import Rows, Table, first_rows

logger = logging.getLogger("rpe_jax")
_ADVICE = (
    "Fix it, or name it with --missing-values or, if the values are categories, name the column with "
    "--category-columns when training."
)
_LEAVE_OUT = "Leave the column out with --feature-columns"


class _Variable(NamedTuple):
    """The cells with one variable's values, and their rows in the table."""

    column: Column
    rows: np.ndarray


class FeatureSources:
    """Finds each feature's cells.

    Attributes:
        rows: of the data.
        label_rows: of the table of labels, if there is one.
        variables: of a long table, by their names.
    """

    def __init__(self, rows: Rows, label_rows: Rows | None, schema: TableSchema) -> None:
        self.rows = rows
        self.label_rows = label_rows
        self.variables: dict[str, _Variable] = {}
        options = schema.options
        if schema.label_features and label_rows is None:
            raise UsageError(
                f"This run takes {format_list(map(repr, schema.label_features))} from a table of labels. Name the one "
                f"for {rows.table.name} with --labels."
            )
        if options.variable_column is None or options.value_column is None:
            return
        names = variable_names(rows.table, schema)
        values = rows.table.column(options.value_column)
        by_variable = np.split(np.argsort(names.codes, kind="stable"), np.cumsum(np.bincount(names.codes))[:-1])
        for name, own in zip(names.texts, by_variable, strict=True):
            self.variables[name] = _Variable(dataclasses.replace(values.take(own), name=f"{values.name}: {name}"), own)

    @property
    def tables(self) -> list[Rows]:
        """The table of labels, if there is one, and the data."""
        return [rows for rows in (self.label_rows, self.rows) if rows is not None]

    def column(self, name: str, schema: TableSchema) -> Column | None:
        """Return a feature's cells, or None for one that this data never measured."""
        if name in schema.label_features:
            assert self.label_rows is not None
            return self.label_rows.table.column(name)
        if name in schema.variables:
            return self.variables[name].column if name in self.variables else None
        if self.rows.table.find(name) is None and name in schema.optional_columns:
            return None
        return self.rows.table.column(name)

    def of_examples(self, name: str, schema: TableSchema) -> np.ndarray | None:
        """Return each example's text in a variable or a column of either table, or None if one has several."""
        if name in self.variables:
            column, rows = self.variables[name]
            return self.rows.if_constant(column, schema.missing, rows)
        for rows in self.tables:
            if rows.table.find(name) is not None:
                return rows.if_constant(rows.table.column(name), schema.missing)
        return None

    def numeric_columns(self, schema: TableSchema) -> Iterator[Column]:
        """Yield the data's own columns of numbers, whose cells show its decimal mark."""
        for name in schema.options.position_columns or ():
            if name not in schema.dates:
                yield self.rows.table.column(name)
        for name in schema.options.feature_columns or ():
            if name not in schema.categories and name not in schema.label_features:
                column = self.column(name, schema)
                if column is not None:
                    yield column


def variable_names(table: Table, schema: TableSchema) -> Column:
    """Return a long table's column of variables, spelt as in training. An unknown one keeps its spelling."""
    assert schema.options.variable_column is not None
    column = table.column(schema.options.variable_column)
    indices = find_names(column.texts, schema.variables)
    known = {text: schema.variables[index] for text, index in zip(column.texts, indices, strict=True) if index >= 0}
    return column.mapped(lambda text: known.get(text, text))


def infer_features(sources: FeatureSources, schema: AnyTable, unused: Sequence[str]) -> AnyTable:
    """Choose the features, and work out which are categories. `unused` are the columns without another purpose."""
    schema = _with_feature_names(sources, schema, unused)
    features = schema.options.feature_columns or ()
    keys = set(map(key_of, features))
    for name in schema.options.category_columns or ():
        if key_of(name) not in keys:
            raise UsageError(f"The category column {name!r} must be one of the features: {format_list(features, 30)}.")
    chosen = set(map(key_of, schema.options.category_columns or ()))
    missing = schema.missing
    categories = {}
    for name in features:
        column = sources.column(name, schema)
        assert column is not None
        if key_of(name) not in chosen and column.numbers is not None and holds_numbers(column):
            continue
        blanked = sorted(missing.intersection(column.texts) - {""})
        column = column.blanked(missing)
        if key_of(name) in chosen or not holds_numbers(column):
            if blanked and schema.options.missing_values is None:
                logger.info("In %r, %r means a missing value. --missing-values changes that.", name, blanked[0])
            column = column.merged(f"values of {name!r}", schema.spellings)
            categories[name] = _categories(column, chosen=key_of(name) in chosen)
    width = sum(len(categories.get(name, [name])) for name in features)
    return dataclasses.replace(schema, categories=categories, features=width)


def _with_feature_names(sources: FeatureSources, schema: AnyTable, unused: Sequence[str]) -> AnyTable:
    options = schema.options
    table = sources.rows.table
    variables = schema.variables
    if options.feature_columns is None:
        twice = sources.variables.keys() & set(unused)
        if twice:
            raise UsageError(f"{table.name} has both a column and a variable called {min(twice)!r}. Rename one.")
        candidates = [name for name in (*unused, *variables) if name != options.subject_column]
        ids = [name for name in candidates if _numbers_rows_or_examples(name, sources, schema)]
        if ids:
            logger.info("What numbers the rows or the examples is left out: %s.", format_list(map(repr, ids)))
        names = [name for name in candidates if name not in ids]
        return schema.resolved(feature_columns=tuple(sorted(names, key=key_of)))  # so their order changes nothing

    spellings = {key_of(name): name for name in variables}
    names = []
    label_features = []
    for name in options.feature_columns:
        if name in schema.label_features:
            label_features.append(name)
        elif name not in sources.variables and table.find(name) is None:
            if key_of(name) in spellings:
                name = spellings[key_of(name)]
            elif sources.label_rows is not None and sources.label_rows.table.find(name) is not None:
                label_features.append(name)
            elif variables:
                listing = format_list(variables, 50)
                raise UsageError(f"{table.name} has no column or variable {name!r}. It has {listing}.")
        names.append(name)
    return dataclasses.replace(schema, label_features=tuple(label_features)).resolved(feature_columns=tuple(names))


def _numbers_rows_or_examples(name: str, sources: FeatureSources, schema: TableSchema) -> bool:
    """Tell whether a column or a variable is a counter or an id, which in a sorted file gives the label away."""
    if key_of(name) == key_of(schema.options.example_column or ""):
        return True
    if name not in sources.variables:
        column = sources.rows.table.column(name)
        if is_counter(column.numbers):
            return True
        if key_of(name) == "id" and counts_within_examples(column, sources.rows.examples):
            return True
    texts = sources.of_examples(name, schema)
    if texts is None:
        return False
    if key_of(name) in EXAMPLES and schema.file_is_example:
        return True
    if len(set(texts)) < len(texts):
        return False
    numbers = np.array([float(text) if text.removesuffix(".0").isdecimal() else np.nan for text in texts])
    return names_an_id(name) or is_counter(numbers) or texts.tolist() == list(sources.rows.names)


def _categories(column: Column, *, chosen: bool) -> list[str]:
    values = sorted(filter(None, column.texts), key=natural_order)
    if not values:
        raise column.fault(0, f"is missing, like all others. {_LEAVE_OUT}.")
    first = next(index for index, text in enumerate(column.texts) if text)
    if not chosen and all(map(is_date, values)):
        raise column.fault(
            first, f"is a date, which can only be a position. {_LEAVE_OUT}, or add it to --position-columns."
        )
    cells = int(np.array(list(map(bool, column.texts)))[column.codes].sum())
    if not chosen and len(values) >= max(10, 0.8 * cells):
        raise column.fault(
            first,
            f"is not a number, and nearly every cell differs: {len(values):,} of {cells:,}. Write plain numbers. "
            f"{_LEAVE_OUT} or, if these are categories, name it with --category-columns.",
        )
    if len(values) > limits.CATEGORIES:
        problem = f"is one of {len(values):,} texts, and the limit is {limits.CATEGORIES:,}. {_LEAVE_OUT}."
        raise column.fault(first, problem)
    logger.info("%r becomes a feature for each of its values: %s.", column.name, format_list(map(repr, values)))
    return values


def read_features(
    sources: FeatureSources, schema: TableSchema, style: NumberStyle, tokens: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return `[tokens, features]`, with NaN for a missing number. A missing category is 0 in each of its features.

    `tokens` has each row's token, and `lengths` each example's number of them.
    """
    names = schema.options.feature_columns or ()
    widths = [len(schema.categories.get(name, [name])) for name in names]
    count = int(lengths.sum())
    what = f"The {sum(widths):,} features of {sources.rows.table.name}"
    limits.require_token_memory(8 * count * sum(widths), what, "Choose fewer with --feature-columns.")

    features = np.zeros((count, sum(widths)), order="F")
    repeats = 0
    for name, end, width in zip(names, np.cumsum(widths).tolist(), widths, strict=True):
        block = features[:, end - width : end]
        if name in schema.label_features:
            assert sources.label_rows is not None
            block[:] = read_example_feature(sources.label_rows, name, schema).repeat(lengths, axis=0)
            continue
        column = sources.column(name, schema)
        if column is None:
            block[:] = 0 if name in schema.categories else np.nan
        elif name in schema.variables:
            repeats += _fill(block, tokens[sources.variables[name].rows], column, schema.categories.get(name), style)
        else:
            _fill(block, tokens, column, schema.categories.get(name), style)
    if repeats:
        logger.info("In %s cases a variable has several values at one time. Their mean is used.", f"{repeats:,}")
    return features


def read_example_feature(label_rows: Rows, name: str, schema: TableSchema) -> np.ndarray:
    """Return a column of the table of labels as `[examples, features]`."""
    column = label_rows.table.column(name)
    label_rows.of_each_example(column, column.codes)  # refuses an example whose rows differ
    column = column.take(first_rows(label_rows.examples))
    block = np.zeros((len(label_rows.names), len(schema.categories.get(name, [name]))))
    style = number_style(label_rows.table, [column], schema)
    _fill(block, np.arange(len(block)), column, schema.categories.get(name), style)
    return block


def _fill(
    block: np.ndarray, tokens: np.ndarray, column: Column, categories: list[str] | None, style: NumberStyle
) -> int:
    """Write each cell to its token's row of the block. Return how many tokens had several numbers."""
    if categories is None:
        return _fill_numbers(block[:, 0], tokens, as_numbers(column, style, _ADVICE))
    column = column.blanked(style.missing)
    found = find_names(column.texts, categories)  # -1 for a missing or an unknown one
    unknown = [text for text, index in zip(column.texts, found, strict=True) if index < 0 and text]
    if unknown:
        logger.warning(
            f"{column.name!r} has values that did not occur in training, which count as missing: "
            f"{format_list(map(repr, unknown))}. Training had {format_list(map(repr, categories), 10)}."
        )
    indices = np.array(found)[column.codes]
    block[tokens[indices >= 0], indices[indices >= 0]] = 1
    return 0


def _fill_numbers(feature: np.ndarray, tokens: np.ndarray, values: np.ndarray) -> int:
    """Give each token its value, or the mean of its several, or NaN. Return how many had several."""
    if len(tokens) == len(feature) and (tokens[1:] > tokens[:-1]).all():
        feature[:] = values
        return 0
    measured = ~np.isnan(values)
    tokens = tokens[measured]
    values = values[measured]
    feature[:] = np.nan
    feature[tokens] = values
    counts = np.bincount(tokens, minlength=len(feature))
    several = np.flatnonzero(counts > 1)
    if several.size:
        # Measured from one of them, so that equal values keep their exact value.
        feature[several] += np.bincount(tokens, values - feature[tokens], len(feature))[several] / counts[several]
    return len(several)
