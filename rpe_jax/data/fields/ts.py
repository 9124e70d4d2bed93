"""The `.ts` files that aeon and sktime write, and the UCR archive's `.tsv` files. A token is a time step."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax._names import clean_name, key_of, merge_spellings, natural_order
from rpe_jax.data.options import SPLIT_OPTIONS, TOKEN_OPTIONS, DataOptions, describe_a_table, require_effect, task_of
from rpe_jax.data.points.tokens import Tokens, require_lengths
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.files import ending_of, first_lines, read_text, split_lines
from rpe_jax.data.readers.folders import commonest_ending, files_to_read, stem_of, training_files
from rpe_jax.data.readers.reader import Collection, Reader, parsed_once
from rpe_jax.data.schema import Request, Schema, TokenSchema, require_schema
from rpe_jax.data.tables.column import Column, Places, text_array
from rpe_jax.data.tables.numbers import NumberStyle, as_numbers, is_number, without_missing_numbers
from rpe_jax.data.tables.positions import DateStyle, as_dates, holds_dates
from rpe_jax.tasks import RawLabels

logger = logging.getLogger("rpe_jax")
_DATE_OPTIONS = ("date_order", "time_format")
_OPTIONS = ("task", "spellings", "missing_values", "text_encoding", *_DATE_OPTIONS, *SPLIT_OPTIONS, *TOKEN_OPTIONS)
_PAIRS = re.compile(r"\s*\([^()]*\)(\s*,\s*\([^()]*\))*\s*(,\s*)?|\s*")
_FIELD = re.compile(r"((?:\([^()]*+\)|[^:])*+):")  # a time may have colons of its own
_CUT_OFF = "Is the file cut off?"


class _TsHeader(NamedTuple):
    """What the lines that start with @ say. None stands for what they do not."""

    timestamps: bool
    channels: int | None
    length: int | None
    classes: tuple[str, ...] | None
    regression: bool

    @property
    def labelled(self) -> bool:
        return self.classes is not None or self.regression


class _Series(NamedTuple):
    """One line: each channel's values and, if the file has them, timestamps."""

    line: int
    values: list[np.ndarray]
    times: list[list[str]] | None
    label: str


class _File(NamedTuple):
    path: Path
    header: _TsHeader
    series: list[_Series]


class TsFile(Reader):
    """A `.ts` or UCR `.tsv` file, or a folder with one for training. Those beside that are the other splits."""

    def __init__(self, path: Path) -> None:
        found = [path]
        if path.is_dir():
            found = training_files(path, ["ts"]) or training_files(path, ["tsv"])
        if len(found) != 1:
            raise UsageError(f"{path} has {len(found)} files called NAME_TRAIN.ts. Name one .ts file.")
        super().__init__(found[0])
        self.name = re.sub("(?i)(?<=.)[_-]train$", "", stem_of(self.path.name))
        self._given = path

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        if (commonest_ending(path) if path.is_dir() else ending_of(path.name)) == "ts":
            return True
        files = training_files(path, ["tsv"]) if path.is_dir() else [path]
        return len(files) == 1 and not describe_a_table(options) and _is_ucr_table(files[0])

    def infer(self, request: Request) -> TokenSchema:
        require_effect(request.options, _OPTIONS, "a .ts file")
        file = self._first_file(request.schema(TokenSchema))
        first = file.series[0]
        schema = request.schema(TokenSchema, coords=1, features=len(first.values), sampled=first.times is None)
        if first.times is not None and holds_dates(_time_column(file), request.options.time_format):
            schema = dataclasses.replace(schema, dates=("time",))
        elif request.options.time_format != "number":
            require_effect(request.options, set(_OPTIONS) - set(_DATE_OPTIONS), "a .ts file whose times are not dates")
        if file.header.regression and request.options.task is None:
            logger.info("The header of %s says that its labels are numbers, so the task is regression.", self.path)
            return schema.resolved(task="regression")
        return schema

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        schema = require_schema(schema, TokenSchema, self.path)
        options = schema.options
        paths = files_to_read(self._given, schema, labelled=labelled, file=self.path)
        files = [self._first_file(schema), *(_parse_file(path, schema) for path in list(paths)[1:])]
        examples = []
        for file in files:
            channels = len(file.series[0].values)
            if (schema.coords, schema.features) != (1, channels):
                raise UsageError(
                    f"The tokens of {file.path} have {channels} channels and a time, but those of training have "
                    f"{schema.features or 'no'} features and {schema.coords or 'no'} coordinates."
                )
            examples += _time_steps(file, schema)
        times, features = zip(*examples, strict=True)
        values = without_missing_numbers(np.concatenate(features), options.missing_values or ())
        tokens = Tokens.of(values, [np.concatenate(times)], np.array(list(map(len, times))))
        counts = [len(file.series) for file in files]
        if not labelled:
            own_files = np.repeat([str(path) for path in paths], counts).tolist()
            return Collection(tokens, names=[index for count in counts for index in range(count)], files=own_files)
        roles = None
        if len(files) > 1:
            roles = np.array(list(paths.values())).repeat(counts)
        return Collection(tokens, _labels(files, schema), roles)

    @parsed_once
    def _first_file(self, schema: TokenSchema) -> _File:
        return _parse_file(self.path, schema)


def _is_ucr_table(path: Path) -> bool:
    """Tell whether a `.tsv` file starts with numbers, where a table has its header."""
    if ending_of(path.name) != "tsv" or not path.is_file():
        return False
    cells = first_lines(path, None)[0].split("\t")[:3]
    return len(cells) == 3 and all(cell == "NaN" or is_number(cell.strip()) for cell in cells)


def _as_ts_line(line: str) -> str:
    """UCR's own files have the class first, and pad a shorter series with NaN."""
    label, *cells = line.split("\t")
    while cells and cells[-1] == "NaN":
        cells.pop()
    return f"{','.join(cells)}:{label}"


def _parse_file(path: Path, schema: TokenSchema) -> _File:
    text = read_text(path, schema.options.text_encoding)
    numbered = enumerate((line.strip() for line in split_lines(text)), 1)
    lines = ((number, line) for number, line in numbered if line and not line.startswith(("#", "%")))
    if ending_of(path.name) == "tsv":
        if "," in text:
            raise UsageError(f"{path} has commas, but UCR's files have tabs and decimal points. Save it so.")
        header = _TsHeader(timestamps=False, channels=1, length=None, classes=(), regression=False)
        lines = ((number, _as_ts_line(line)) for number, line in lines)
    else:
        header = _parse_header(path, lines)
    series = []
    for number, line in lines:
        try:
            series.append(_parse_series(number, line, header, schema))
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        if header.channels is None:
            header = header._replace(channels=len(series[0].values))
    if not series:
        raise UsageError(f"{path} has no series under a line @data. {_CUT_OFF}")
    return _File(path, header, series)


def _parse_header(path: Path, lines: Iterator[tuple[int, str]]) -> _TsHeader:
    """Read the numbered lines up to @data."""
    tags = {}
    for number, line in lines:
        if not line.startswith("@"):
            raise UsageError(f"{path}, line {number}: a .ts file needs a header of lines with @, which ends in @data.")
        tag, *words = line.split()
        tags[tag.lower()] = words
        if tag.lower() == "@data":
            break

    def says(tag: str) -> bool:
        return [word.lower() for word in tags.get(tag, [])[:1]] == ["true"]

    def count(*names: str) -> int | None:
        return next((int(word) for name in names for word in tags.get(name, []) if word.isdecimal()), None)

    channels = 1 if says("@univariate") else count("@dimensions", "@dimension")
    length = count("@serieslength") if says("@equallength") else None
    classes = tuple(map(clean_name, tags["@classlabel"][1:])) if says("@classlabel") else None
    return _TsHeader(says("@timestamps"), channels, length, classes, says("@targetlabel"))


def _parse_series(number: int, line: str, header: _TsHeader, schema: TokenSchema) -> _Series:
    """Raise ValueError with the cause for a line that does not fit the header."""
    fields = line.split(":")
    if header.timestamps:
        fields = _FIELD.findall(line + ":")
    label = ""
    if header.labelled and fields:
        label = fields.pop().strip()
    if not fields or (header.channels is not None and len(fields) != header.channels):
        raise ValueError(
            f"it should have {header.channels or 'one or more'} channels between colons, and then any label. {_CUT_OFF}"
        )
    times = None
    cells = [field.split(",") if field.strip() else [] for field in fields]
    for channel in cells:
        if channel and not channel[-1].strip() and len(channel) != header.length and schema.revision > 1:
            channel.pop()  # a trailing comma
    if header.timestamps:
        if not all(map(_PAIRS.fullmatch, fields)):
            raise ValueError(f"a channel is not a list of (time,value). {_CUT_OFF}")
        pairs = [[pair.rpartition(",") for pair in re.findall(r"\(([^()]*)\)", field)] for field in fields]
        times = [[time.strip() for time, _, _ in channel] for channel in pairs]
        cells = [[value for _, _, value in channel] for channel in pairs]
    elif header.length is not None and any(len(channel) != header.length for channel in cells):
        raise ValueError(
            f"the header says that each channel has {header.length:,} values, but not all have. {_CUT_OFF}"
        )
    gaps = {"?", "", *(schema.options.missing_values or ())}
    values = [_values(channel, gaps) for channel in cells]
    if not any(map(len, values)):
        raise ValueError("the series has no values. Remove it.")
    return _Series(number, values, times, label)


def _values(cells: list[str], gaps: set[str]) -> np.ndarray:
    texts = ["nan" if cell.strip() in gaps else cell for cell in cells]
    try:
        values = np.array(texts, np.float64)
    except ValueError as error:
        raise ValueError(f"a value is no number ({str(error)[:80]}). Write ? for a missing one.") from None
    if np.isinf(values).any():
        raise ValueError("a value is infinite. Write ? for a missing one.")
    return values


def _time_steps(file: _File, schema: TokenSchema) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each series' times, and its `[times, channels]` values, with NaN where a channel has none."""
    moments = _timestamps(file, schema)
    ends = np.cumsum([sum(map(len, series.values)) for series in file.series])
    if moments is None:
        lengths = np.array([max(map(len, series.values)) for series in file.series])
    else:
        lengths = np.array([len(np.unique(own)) for own in np.split(moments, ends[:-1])])
    require_lengths(lengths, lambda n: f"{file.path}, line {file.series[n].line},", schema.options.max_tokens)
    size = 8 * int(lengths.sum()) * len(file.series[0].values)
    limits.require_token_memory(size, f"The channels of {file.path}, each as long as its series,", "Use fewer.")

    examples = []
    for series, end in zip(file.series, ends.tolist(), strict=True):
        counts = list(map(len, series.values))
        if moments is None:
            times = np.arange(max(counts))
            steps = np.concatenate([np.arange(count) for count in counts])
        else:
            times, steps = np.unique(moments[end - sum(counts) : end], return_inverse=True)
        channels = np.repeat(np.arange(len(counts)), counts)
        if moments is not None and len(np.unique(steps * len(counts) + channels)) < len(steps):
            raise UsageError(f"{file.path}, line {series.line}: a channel has two values at one time. Keep one.")
        features = np.full((len(times), len(counts)), np.nan)
        features[steps, channels] = np.concatenate(series.values)
        examples.append((times, features))
    return examples


def _timestamps(file: _File, schema: TokenSchema) -> np.ndarray | None:
    """Return the time of each of the file's values, if it gives them."""
    if not file.header.timestamps:
        if schema.dates:
            raise UsageError(f"The series of training have dates, but those of {file.path} have no timestamps.")
        return None
    column = _time_column(file).complete(("?", "NaN", "nan"), "a time")
    if schema.dates:
        style = DateStyle(schema.options.time_format, schema.options.date_order)
        return as_dates(column, style).moments
    advice = "Write all times as numbers, or all as dates."
    return as_numbers(column, NumberStyle(",", "point", None), advice)


def _time_column(file: _File) -> Column:
    times = [[time for channel in series.times or () for time in channel] for series in file.series]
    lines = np.repeat([series.line for series in file.series], list(map(len, times)))
    cells = text_array([time for own in times for time in own])
    return Column("time", cells, Places([str(file.path)], np.zeros_like(lines), lines))


def _labels(files: list[_File], schema: TokenSchema) -> RawLabels:
    options = schema.options
    if task_of(options).per_token:
        raise UsageError(f"{files[0].path} has a label for each series, but {options.task} needs one for each token.")
    parts = {}
    for path, header, all_series in files:
        if not header.labelled:
            raise UsageError(f"{path} has no labels: its header says neither @classLabel true nor @targetLabel true.")
        for line, _, _, label in all_series:
            if header.regression and not is_number(label):
                raise UsageError(f"{path}, line {line}: the target {label[:40]!r} is no number. {_CUT_OFF}")
            if label in ("", "?") or not _is_listed(label, header.classes or ()):
                raise UsageError(f"{path}, line {line}: the label {label[:40]!r} is not in the header. {_CUT_OFF}")
        parts[str(path)] = np.array([series.label for series in all_series])
    if files[0].header.regression or task_of(options).numeric:
        return RawLabels(parts)
    listed = files[0].header.classes or ()
    spellings = schema.spellings or "merge"
    if len(set(map(key_of, listed))) < len(set(listed)):  # the header tells A from a
        spellings = "keep"
    counts = collections.Counter(clean_name(label) for labels in parts.values() for label in labels.tolist())
    counts.update({name: counts.total() for name in listed if name in counts})  # the header's spelling wins
    merged = merge_spellings(counts, "classes", spellings)
    parts = {path: np.array([merged[clean_name(label)] for label in own.tolist()]) for path, own in parts.items()}
    return RawLabels(parts, tuple(sorted(set(merged.values()), key=natural_order)))  # they are known to be classes


@functools.lru_cache(maxsize=2**12)
def _is_listed(label: str, listed: tuple[str, ...]) -> bool:
    """Tell whether a header has each word of a label, if it lists any. aeon writes a label with spaces as it is."""
    return not listed or set(map(key_of, label.split())) <= set(map(key_of, listed))
