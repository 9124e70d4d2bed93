"""The readers of tables in a file, a folder or a DataFrame: from rows and columns to examples and tokens."""

import abc
import dataclasses
import itertools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import key_of, natural_order
from rpe_jax._text import format_list
from rpe_jax.data.images.files import ENDINGS as IMAGE_ENDINGS
from rpe_jax.data.options import TABLE_OPTIONS, DataOptions, describe_a_table, label_names, require_effect
from rpe_jax.data.points.tokens import Tokens, require_lengths
from rpe_jax.data.readers import folders, limits
from rpe_jax.data.readers.files import ending_of, first_lines
from rpe_jax.data.readers.reader import ROLES, Collection, Reader, parsed_once
from rpe_jax.data.schema import Request, Schema, TableSchema, require_schema
from rpe_jax.data.subjects import names_subjects
from rpe_jax.data.tables import columns
from rpe_jax.data.tables.column import Column, factorise
from rpe_jax.data.tables.features import FeatureSources, infer_features, read_features, variable_names
from rpe_jax.data.tables.files import TABLE_ENDINGS, TEXT_ENDINGS, TableFiles, only_table
from rpe_jax.data.tables.labels import LabelTable, annotated, infer_subjects, require_columns
from rpe_jax.data.tables.numbers import common_mark, number_style
from rpe_jax.data.tables.positions import infer_positions, read_positions
from rpe_jax.data.tables.table import Rows, Table, first_rows, join_tables, table_of_frame

logger = logging.getLogger("rpe_jax")


class TableReader(Reader):
    """A wide table has a row for each token. A long one has a row for each measurement, and a token for each time."""

    file_is_example = False
    _file_roles: np.ndarray | None = None  # the split of each file or sheet, if they are named so

    @abc.abstractmethod
    def _load(self, schema: TableSchema, *, labelled: bool) -> Table:
        """Read all cells, once."""

    @parsed_once
    def _rows(self, table: Table, schema: TableSchema, *, labelled: bool) -> Rows:
        """Tell the examples apart. Labelled ones are sorted, so that their split does not depend on the rows' order."""
        if _is_one_example(table, schema, labelled=labelled):
            return Rows(table, [folders.stem_of(self.path.name)], np.zeros(len(table), np.int64))
        column = table.column(schema.options.example_column or "id")
        column = column.complete(schema.missing, "its example's name").merged("examples", schema.spellings)
        if self._file_roles is not None:
            column = _named_by_split(column, self._file_roles[table.places.file_indices], schema)
        names = column.texts
        if labelled:
            names = sorted(names, key=natural_order)
        indices = {name: index for index, name in enumerate(names)}
        return Rows(table, names, np.array([indices[text] for text in column.texts])[column.codes])

    def infer(self, request: Request) -> TableSchema:
        require_effect(request.options, TABLE_OPTIONS, "a table")
        schema = request.schema(TableSchema, file_is_example=self.file_is_example)
        table = self._load(schema, labelled=True)
        schema = dataclasses.replace(schema, separator=table.separator, optional_columns=table.optional)
        schema = self._choose_columns(table, schema)
        tables = [table]
        if schema.options.labels is not None:
            labels = self._labels(schema)
            schema = labels.choose_columns(schema, self._rows(table, schema, labelled=True).names)
            tables.append(labels.table)
        schema = _with_variables(table, schema)
        require_columns(tables, schema)
        columns.require_one_purpose(table, schema.options)

        sources = self._sources(schema, labelled=True)
        schema = infer_positions(sources.rows.table, schema)
        schema = infer_subjects(sources, schema)
        unused = []
        if schema.options.feature_columns is None:
            named = set(map(table.find, columns.named_columns(schema.options)))
            left_out = [name for name in columns.row_number_columns(table) if name not in named]
            if left_out:
                logger.info("Row numbers are left out: %s.", format_list(map(repr, left_out)))
            unused = columns.ColumnChooser(table, schema.options).unused()
        schema = infer_features(sources, schema, unused)
        _log_columns(schema)
        decimal = schema.options.decimal or common_mark(sources.numeric_columns(schema))
        return dataclasses.replace(schema, decimal=decimal)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, TableSchema, self.path)
        options = schema.options
        if options.position_columns is None:
            raise UsageError(f"This run was trained on {schema.holds}, so it cannot read the tables in {self.path}.")
        sources = self._sources(schema, labelled=labelled)
        rows = sources.rows
        table = rows.table
        style = number_style(table, sources.numeric_columns(schema), schema)

        coordinates = read_positions(table, schema, style, rows.examples)
        sources.rows = rows.with_tokens(None if options.variable_column is None else coordinates)
        token_of_row = sources.rows.tokens
        assert token_of_row is not None
        firsts = first_rows(token_of_row)
        lengths = np.bincount(rows.examples[firsts])
        require_lengths(lengths, lambda index: f"The example {rows.names[index]!r} of {table.name}", options.max_tokens)
        features = read_features(sources, schema, style, token_of_row, lengths)
        tokens = Tokens.of(features, [values[firsts] for values in coordinates], lengths)

        found = Collection(tokens)
        file_of_example = table.places.file_indices[first_rows(rows.examples)]
        if self.file_is_example or len(table.places.files) > 1:
            found = dataclasses.replace(found, files=[table.places.files[index] for index in file_of_example])
        if schema.file_is_example or table.find(options.example_column or "") is not None:
            found = dataclasses.replace(found, names=rows.names)
        if not labelled:
            return found
        if self._file_roles is not None:
            found = dataclasses.replace(found, roles=self._file_roles[file_of_example])
        return annotated(found, sources, schema)

    @parsed_once
    def _labels(self, schema: TableSchema) -> LabelTable:
        return LabelTable.read(schema)

    @parsed_once
    def _sources(self, schema: TableSchema, *, labelled: bool) -> FeatureSources:
        """Return the rows of the data, and those of the table of labels."""
        table = self._load(schema, labelled=labelled)
        rows = _measurements(self._rows(table, schema, labelled=labelled), schema)
        label_rows = None
        if schema.options.labels is not None and (labelled or schema.label_features):
            label_rows = self._labels(schema).rows_for(schema, rows.names, table.name, report=labelled)
        return FeatureSources(rows, label_rows, schema)

    def _choose_columns(self, table: Table, schema: TableSchema) -> TableSchema:
        options = schema.options
        chooser = columns.ColumnChooser(table, options)
        if not self.file_is_example:
            advice = " If it is one long series, add a column that cuts it into examples, such as the month."
            chooser.choose("example_column", "column that tells examples apart", columns.EXAMPLES, advice)
        if options.labels is None:
            chooser.choose_label(any_name=False)
        chooser.choose_positions()
        chooser.choose_split()
        asked = options.variable_column is not None or options.value_column is not None
        if asked or (chooser.looks_long() and (self.file_is_example or options.labels is not None)):
            chooser.choose("variable_column", "column that says what was measured", columns.VARIABLES)
            chooser.choose("value_column", "column with the measured values", ["value"])
        elif chooser.looks_long():
            logger.info("Each row is a token. For a token for each time, add --variable-column and --value-column.")
        return dataclasses.replace(schema, options=chooser.options)


def _named_by_split(examples: Column, roles: np.ndarray, schema: TableSchema) -> Column:
    """Tell apart the examples of a training and a test file that are both numbered from 1. `roles` has each row's."""
    pairs, codes = factorise(examples.codes.astype(np.int64) * len(ROLES) + roles)
    if len(pairs) == len(examples.texts):
        return examples
    if (
        schema.options.labels is not None
        or key_of(examples.name) not in columns.EXAMPLES
        or names_subjects(examples.name)
    ):
        twice = int(np.bincount(np.array(pairs) // len(ROLES)).argmax())
        raise examples.fault(twice, "names an example in two splits. Give each example a name of its own, in one.")
    names = [f"{ROLES[pair % len(ROLES)]} {examples.texts[pair // len(ROLES)]}" for pair in pairs]
    return examples.with_texts(names, codes)


def _with_variables(table: Table, schema: TableSchema) -> TableSchema:
    """Return the schema with the variables of a long table. One that is called as the label is, is not among them."""
    options = schema.options
    if options.variable_column is None:
        return schema
    names = [name for name in table.column(options.variable_column).merged("variables", schema.spellings).texts if name]
    if len(names) > limits.CATEGORIES:
        raise UsageError(
            f"The column {options.variable_column!r} of {table.name} names {len(names):,} variables, and the limit "
            f"is {limits.CATEGORIES:,}. Is it the right --variable-column?"
        )
    labels = [name for name in names if _is_label(name, schema)]
    if labels:
        logger.info("The variable %r is called as the label is, so its rows are left out.", labels[0])
    return dataclasses.replace(schema, variables=tuple(sorted(set(names) - set(labels), key=key_of)))


def _is_label(name: str, schema: TableSchema) -> bool:
    return key_of(name) in map(key_of, label_names(schema.options))


def _measurements(rows: Rows, schema: TableSchema) -> Rows:
    """Return the rows of a long table that hold one of the schema's variables. The others make no tokens."""
    if schema.options.variable_column is None:
        return rows
    table = rows.table
    column = variable_names(table, schema)
    is_known = np.isin(column.texts, schema.variables)[column.codes]
    if is_known.all():
        return rows
    kept = np.flatnonzero(is_known)
    emptied = np.setdiff1d(rows.examples, rows.examples[kept])
    if emptied.size:
        raise UsageError(
            f"No row of the example {rows.names[emptied[0]]!r} of {table.name} names a variable in {column.name!r}, "
            f"such as {format_list(map(repr, schema.variables))}."
        )
    unknown = [name for name in column.texts if name and name not in schema.variables and not _is_label(name, schema)]
    if unknown:
        logger.warning("Variables that training did not have are left out: %s.", format_list(map(repr, unknown)))
    if "" in column.texts:
        nameless = column.codes == column.texts.index("")
        first = table.places.describe(int(nameless.argmax()))
        logger.warning("%s rows name no variable, and are left out. The first is %s.", f"{nameless.sum():,}", first)
    return Rows(table.take(kept), rows.names, rows.examples[kept])


def _is_one_example(table: Table, schema: TableSchema, *, labelled: bool) -> bool:
    """A new file may lack the column of examples, if it has no unknown column that could be meant as one."""
    options = schema.options
    name = table.find(options.example_column or "")
    if name is not None:
        one = np.zeros(len(table), int)
        return schema.file_is_example and len(table) > 1 and columns.counts_within_examples(table.column(name), one)
    if schema.file_is_example:
        return True
    known = (*columns.named_columns(options), *(options.feature_columns or ()), *columns.row_number_columns(table))
    return not labelled and set(map(key_of, known)) >= set(map(key_of, table.header))


def _log_columns(schema: TableSchema) -> None:
    options = schema.options
    examples = repr(options.example_column)
    if schema.file_is_example:
        examples = "files of their own"
    purposes = {
        "labels": label_names(options),
        "positions": options.position_columns,
        "variables": [options.variable_column],
        "values": [options.value_column],
        "splits": [options.split_column],
        "groups": [options.subject_column],
    }
    parts = [f"{what} in {format_list(map(repr, names))}" for what, names in purposes.items() if names and names[0]]
    features = format_list(map(repr, options.feature_columns or ()), 50) or "none"
    logger.info("Columns: examples in %s, %s, features in %s.", examples, ", ".join(parts), features)


class TableFile(TableReader):
    """A CSV, Parquet or `.xlsx` file, with any beside it for the other splits. Or a folder with a file a split."""

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if path.is_dir():
            return _training_file(path, options) is not None
        return path.suffix[1:].lower() not in IMAGE_ENDINGS

    @parsed_once
    def _load(self, schema: TableSchema, *, labelled: bool) -> Table:
        reader = TableFiles(schema)
        training_file = _training_file(self.path, schema.options) if self.path.is_dir() else None
        files = folders.files_to_read(self.path, schema, labelled=labelled, file=training_file)
        if len(files) > 1:
            tables = {file: reader.read(file) for file in files}
            labels = set(map(key_of, label_names(schema.options) or columns.LABELS))
            withheld = [file for file, table in tables.items() if labels.isdisjoint(map(key_of, table.header))]
            if labelled and next(iter(files)) not in withheld:  # as those of a competition's test file are
                for file in withheld:
                    logger.info("%s has no labels, so it is left out.", file)
                    del tables[file]
            roles = np.array([files[file] for file in tables])
        else:
            (file,) = files
            tables = reader.read_sheets(file, schema.options.sheet)
            named = folders.find_splits(list(tables))
            if named is None:
                return only_table(tables, file)
            roles = folders.require_all_named(named, list(tables), file)
        if len(tables) > 1:
            self._file_roles = roles
        return join_tables(" and ".join(table.name for table in tables.values()), list(tables.values()))


def _training_file(folder: Path, options: DataOptions) -> Path | None:
    """Return the train.csv beside a folder's test.csv, unless it has many other tables, which would be examples."""
    labels = {Path(file).name for file in options.labels or ()}
    found = [file for file in folders.training_files(folder, TABLE_ENDINGS) if file.name not in labels]
    if len(found) != 1 or len(folders.split_files(found[0])) < 2 or folders.count_endings(folder).total() > 10:
        return None
    return found[0]


class TableFolder(TableReader):
    """A folder with a table for each example, at any depth."""

    file_is_example = True
    _examples: dict[str, Path]

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if not path.is_dir() or _training_file(path, options):
            return False
        endings = folders.count_endings(path)
        tables = sum(endings[ending] for ending in TABLE_ENDINGS)
        if not describe_a_table(options) and not IMAGE_ENDINGS.isdisjoint(endings):
            return False
        texts = sum(endings[ending] for ending in TEXT_ENDINGS)
        if texts and (describe_a_table(options) or _texts_are_tables(path, options)):
            tables += texts
        return 2 * tables > endings.total()

    @parsed_once
    def _load(self, schema: TableSchema, *, labelled: bool) -> Table:
        counts = folders.count_endings(self.path)
        endings = TABLE_ENDINGS
        if sum(counts[ending] for ending in TEXT_ENDINGS) > sum(counts[ending] for ending in TABLE_ENDINGS):
            endings = TEXT_ENDINGS
        self._examples = folders.list_examples(self.path, endings, schema.options.labels or ())
        files = list(self._examples.values())
        if labelled:
            self._file_roles = folders.roles_of_files(self.path, files, schema)
        reader = TableFiles(schema)
        return join_tables(str(self.path), [reader.read(file) for file in files])

    @parsed_once
    def _rows(self, table: Table, schema: TableSchema, *, labelled: bool) -> Rows:
        rows = Rows(table, list(self._examples), table.places.file_indices)
        named = table.find(schema.options.example_column or "")
        if named is None:
            return rows
        column = table.column(named)
        if rows.if_constant(column) is None and not columns.counts_within_examples(column, rows.examples):
            raise UsageError(
                f"In the folder {self.path} each file is one example, but {named!r} changes within a file. Join the "
                "files into one table, or give them one by one."
            )
        return rows


def _texts_are_tables(folder: Path, options: DataOptions) -> bool:
    """Tell whether most of a folder's first text files start with a header that names a position."""
    files = (entry for entry in folders.walk_files(folder) if ending_of(entry.name) in TEXT_ENDINGS and entry.is_file())
    verdicts = []
    for file in itertools.islice(files, 9):
        cells = re.split(r"[,;\t|]", first_lines(Path(file.path), options.text_encoding)[0].replace('"', ""))
        verdicts.append(len(cells) > 1 and any(key_of(cell) in columns.POSITIONS for cell in cells))
    return 2 * sum(verdicts) > len(verdicts)


class DataFrameTable(TableReader):
    """A pandas DataFrame."""

    def __init__(self, frame: Any) -> None:
        super().__init__(Path("DataFrame"))
        self._frame = frame

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        return False

    @parsed_once
    def _load(self, schema: TableSchema, *, labelled: bool) -> Table:
        return table_of_frame(self._frame, "the DataFrame")
