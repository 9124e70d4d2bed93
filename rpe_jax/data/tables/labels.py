"""Each example's label, split and subject, from a table's own columns or from a second table."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import find_names, key_of
from rpe_jax._text import format_list
from rpe_jax.data.options import label_names, task_of
from rpe_jax.data.readers.folders import stem_of
from rpe_jax.data.readers.reader import Collection, role_of
from rpe_jax.data.schema import AnyTable, TableSchema
from rpe_jax.data.subjects import choose_subjects, refuse_unnamed_subjects
from rpe_jax.data.tables.column import Column
from rpe_jax.data.tables.columns import EXAMPLES, ColumnChooser, named_columns, row_number_columns, unfit_keys
from rpe_jax.data.tables.features import FeatureSources
from rpe_jax.data.tables.files import TableFiles
from rpe_jax.data.tables.numbers import as_numbers, number_style
from rpe_jax.data.tables.table import ROW_NUMBERS, Rows, Table, join_tables
from rpe_jax.tasks import RawLabels

logger = logging.getLogger("rpe_jax")
_FILES = ("file", "filename", "path", "name")
_NUMBER = re.compile(r"[\d.,eE+-]*")
_YES_AND_NO = {"yes": "1", "true": "1", "no": "0", "false": "0"}


class LabelTable(NamedTuple):
    """The tables of `--labels`, as one. A row names its example, or that example's file."""

    table: Table
    files: tuple[str, ...] | None = None

    @classmethod
    def read(cls, schema: TableSchema) -> Self:
        options = schema.options
        files = tuple(os.path.abspath(os.path.expanduser(file)) for file in options.labels or ())  # noqa: PTH100, PTH111
        for file in files:
            if not Path(file).is_file():
                raise UsageError(f"The table of labels {file} is not a file that exists. Give its path with --labels.")
        reader = TableFiles(schema)
        tables = [table for file in files for table in reader.read_sheets(Path(file)).values()]
        return cls(join_tables(format_list(files), tables), files)

    def choose_columns(self, schema: AnyTable, names: Sequence[str]) -> AnyTable:
        """Complete the options with this table's path, and with its columns of examples, labels and splits."""
        options = schema.options
        key = self.key_column(schema, names)
        if self.files:
            logger.info("The column %r of %s names the examples.", key, self.table.name)
        options = dataclasses.replace(options, labels=self.files, example_column=options.example_column or key)
        chooser = ColumnChooser(self.table, options, reserved=[key])
        chooser.choose_split()
        chooser.choose_label(any_name=True)
        return dataclasses.replace(schema, options=chooser.options)

    def key_column(self, schema: TableSchema, names: Sequence[str]) -> str:
        """Return the column that names the examples: the user's, or the only one that does."""
        options = schema.options
        named = self.table.find(options.example_column or "")
        if named is not None and (named != ROW_NUMBERS or schema.revision == 1):
            return named
        others = {self.table.find(name) for name in label_names(options)}
        if schema.revision > 1:
            others.update(unfit_keys(self.table))
        candidates = [name for name in self.table.unique_header if name not in others]
        examples = {name: _examples(self.table.column(name), names) for name in candidates}
        counts = {name: len(np.unique(own[own >= 0])) for name, own in examples.items()}
        most = max(counts.values(), default=0)
        if not most:
            raise UsageError(
                f"No column of {self.table.name} names any of the examples, which are {format_list(map(repr, names))}. "
                f"Its columns are {self.table.listing()}. Row numbers name no example, since they may be off by one. "
                "Add a column with the examples' names, or name one with --example-column."
            )
        fitting = [name for name, count in counts.items() if count > most / 2]
        row_numbers = row_number_columns(self.table)
        usual = [name for name in fitting if key_of(name) in (*EXAMPLES, *_FILES)]
        first, *others = usual or [name for name in fitting if name not in row_numbers] or fitting
        for other in others:
            if not np.array_equal(examples[first], examples[other]):
                raise UsageError(
                    f"Either {first!r} or {other!r} of {self.table.name} may name the examples. Choose with "
                    "--example-column or, if the data has such a column, give both the same name."
                )
        return first

    def rows_for(self, schema: TableSchema, names: Sequence[str], data: str, *, report: bool = True) -> Rows:
        """Return the rows of these examples of `data`. Each needs one. With `report`, warn of any others."""
        column = self.table.column(self.key_column(schema, names))
        column = column.complete(schema.missing, "its example's name")
        examples = _examples(column, names)
        lacking = np.setdiff1d(np.arange(len(names)), examples).tolist()
        if lacking:
            raise UsageError(
                f"{len(lacking):,} of the {len(names):,} examples of {data} have no label, since the column "
                f"{column.name!r} of {self.table.name} lacks them: {format_list(repr(names[n]) for n in lacking)}. Add "
                "their rows, or another table to --labels, or remove them."
            )
        unused = [column.texts[code] for code in np.unique(column.codes[examples < 0]).tolist()]
        if unused and report:
            listing = format_list(map(repr, unused))
            logger.warning(f"{self.table.name} has labels for {len(unused):,} examples that {data} lacks: {listing}.")
        kept = np.flatnonzero(examples >= 0)
        return Rows(self.table.take(kept), names, examples[kept])


def _examples(column: Column, names: Sequence[str]) -> np.ndarray:
    """Return the index of the example that each row names, or -1.

    pandas and spreadsheets turn 007 into 7 or 7.0, so another spelling finds an example that no row spells exactly.
    """
    indices = {name: index for index, name in enumerate(names)}
    examples = np.array([_example_of(text, indices) for text in column.texts])
    unmatched = np.flatnonzero(examples < 0).tolist()
    if unmatched:
        texts = [column.texts[index] for index in unmatched]
        found = np.array(find_names(texts, names))
        found = np.where(found >= 0, found, find_names(list(map(_file_stem, texts)), names))
        examples[unmatched] = np.where(np.isin(found, examples), -1, found)
    return examples[column.codes]


def _file_stem(text: str) -> str:
    if _NUMBER.fullmatch(text):  # 1.5 is not the file of example 1
        return text
    return stem_of(text.replace("\\", "/")).rpartition("/")[2]


def _example_of(text: str, indices: dict[str, int]) -> int:
    """Return the index of the example with this name, file name or path, or -1."""
    if text in indices:
        return indices[text]
    if _NUMBER.fullmatch(text):
        return -1
    return indices.get(stem_of(text.replace("\\", "/")), indices.get(_file_stem(text), -1))


def require_columns(tables: Sequence[Table], schema: TableSchema) -> None:
    """Refuse a column of examples, splits or groups that no table has. Data that is only scored needs none."""
    options = schema.options
    for name in filter(None, (options.example_column, options.split_column, options.subject_column)):
        if name not in schema.variables and not any(table.find(name) for table in tables):
            tables[0].column(name)


def _labels(rows: Rows, schema: TableSchema, lengths: np.ndarray) -> RawLabels:
    """Read the columns of labels. `lengths` are the examples' numbers of tokens."""
    task = task_of(schema.options)
    missing = schema.missing
    names = label_names(schema.options)
    for name in names:
        if rows.table.find(name) is None and schema.options.labels is None:
            raise UsageError(
                f"{rows.table.name} has no column {name!r}. Its columns are {rows.table.listing()}. If another table "
                "has the labels, name it with --labels."
            )
    columns = list(map(rows.table.column, names))
    if len(columns) > 1 and (task.per_token or not task.numeric):
        raise UsageError(f"{len(columns)} columns of labels need --task regression or --task multi-label.")
    if task.per_token and rows.tokens is None:  # a table of labels has the tokens in the order of their own file
        counts = np.bincount(rows.examples)
        wrong = np.flatnonzero(counts != lengths)
        if wrong.size:
            raise UsageError(
                f"This task needs a row of {rows.table.name} for each token, but the example {rows.names[wrong[0]]!r} "
                f"has {lengths[wrong[0]]:,} tokens and {counts[wrong[0]]:,} rows."
            )
        rows = rows.with_tokens()
    if task.per_token:
        if task.numeric:
            values = _numbers(columns, rows.of_each_token, rows.table, schema)
            return RawLabels({rows.table.name: values[:, 0]}, names)
        column = columns[0].blanked(missing)
        return RawLabels({rows.table.name: np.array(column.texts)[rows.of_each_token(column, column.codes)]})

    advice = " For a label in each row, give --task token-classification or token-regression."
    if not task.numeric:
        column = columns[0].complete(missing, "a label").merged("classes", schema.spellings)
        return RawLabels({rows.table.name: rows.text_of_each_example(column, advice)})

    values = _numbers(columns, functools.partial(rows.of_each_example, advice=advice), rows.table, schema)
    unlabelled = np.flatnonzero(np.isnan(values)[rows.examples].all(axis=1))
    if unlabelled.size:
        row = int(unlabelled[0])
        name = rows.names[rows.examples[row]]
        raise columns[0].fault_in_row(
            row, f"is missing, so the example {name!r} has no label. Fill it in or remove it."
        )
    return RawLabels({rows.table.name: values}, names)


def _numbers(
    columns: list[Column], of_each: Callable[[Column, np.ndarray], np.ndarray], table: Table, schema: TableSchema
) -> np.ndarray:
    """Return a column of numbers for each column of labels, and a row for each example or token."""
    style = number_style(table, columns, schema)
    parsed = []
    for column in columns:
        if column.numbers is None:
            column = column.mapped(lambda text: _YES_AND_NO.get(text.lower(), text))
        parsed.append(of_each(column, as_numbers(column, style, "Fix it or, for classes, change --task.")))
    return np.stack(parsed, axis=1)


def infer_subjects(sources: FeatureSources, schema: AnyTable) -> AnyTable:
    """Make the column or variable that identifies subjects the groups, unless the user has chosen."""
    options = schema.options
    if options.group_column is not None:
        return schema
    named = set(map(key_of, named_columns(options)))
    names = [name for rows in sources.tables for name in rows.table.unique_header] + list(sources.variables)
    texts = {name: sources.of_examples(name, schema) for name in names if key_of(name) not in named}
    columns = {name: own for name, own in texts.items() if own is not None}
    where = " and ".join(dict.fromkeys(rows.table.name for rows in sources.tables))

    chosen = choose_subjects(columns, options, where)
    if chosen is not None and key_of(chosen) in map(key_of, options.feature_columns or ()):
        raise UsageError(
            f"The feature {chosen!r} identifies subjects, who must stay in one split. Leave it out of "
            "--feature-columns or, if the examples are independent, add --group-column none."
        )
    if chosen is not None:
        return schema.resolved(group_column=chosen)
    labels = [sources.of_examples(name, schema) for name in label_names(options)]
    if any(own is None for own in labels):
        return schema
    refuse_unnamed_subjects(columns, np.array(labels, str).T, where)
    targets = _quintiles(labels[0]) if task_of(options).numeric else None
    if targets is not None and sources.rows is not sources.label_rows:  # a table of labels may rightly predict them
        of_data = {*sources.variables, *sources.rows.table.header}
        refuse_unnamed_subjects({name: own for name, own in columns.items() if name in of_data}, targets, where)
    return schema


def _quintiles(texts: Any) -> np.ndarray | None:
    """Return which fifth of all targets each is in, so that a subject's nearly equal targets are equal."""
    try:
        targets = np.array([float(text.replace(",", ".")) for text in texts])
    except ValueError:
        return None
    return np.searchsorted(np.quantile(targets, [0.2, 0.4, 0.6, 0.8]), targets)


def annotated(found: Collection, sources: FeatureSources, schema: TableSchema) -> Collection:
    """Return the examples with their labels and groups, and with their splits if a column names any."""
    roles = _roles(sources, schema)
    return dataclasses.replace(
        found,
        labels=_labels(sources.tables[0], schema, found.inputs.lengths),
        roles=found.roles if roles is None else roles,
        groups=_groups(sources, schema),
    )


def _roles(sources: FeatureSources, schema: TableSchema) -> np.ndarray | None:
    """Return each example's split, from the first table that has a column of splits."""
    for rows in sources.tables:
        name = rows.table.find(schema.options.split_column or "")
        if name is None and schema.revision > 1:  # new data may name splits, though that of training did not
            chooser = ColumnChooser(rows.table, dataclasses.replace(schema.options, split_column=None))
            chooser.choose_split()
            name = chooser.options.split_column
        if name is not None:
            column = rows.table.column(name)
            roles = list(map(role_of, column.texts))
            if None in roles:
                raise column.fault(roles.index(None), "is not train, validation or test.")
            advice = " If the column does not name splits, add it to --feature-columns, or rename it."
            return rows.of_each_example(column, np.array(roles)[column.codes], advice)
    return None


def _groups(sources: FeatureSources, schema: TableSchema) -> np.ndarray | None:
    name = schema.options.subject_column
    if name is None:
        return None
    for rows in sources.tables:
        if rows.table.find(name) is not None:
            column = rows.table.column(name).complete(schema.missing, "its group, unless --group-column is none")
            column = column.merged("groups", schema.spellings or "merge")
            return rows.text_of_each_example(column)
    if name not in sources.variables:
        return None
    groups = sources.of_examples(name, schema)
    if groups is None or "" in groups:
        raise UsageError(f"Each example of {sources.rows.table.name} needs one value of {name!r}, which is its group.")
    return groups.astype(str)
