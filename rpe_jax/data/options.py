"""What a user may say about how data is read."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal

from rpe_jax._errors import UsageError, require_at_least, require_choice
from rpe_jax._fields import normalise_fields
from rpe_jax._sizes import parse_size, size_spec
from rpe_jax.tasks import DEFAULT_TASK, TEXT_TASK, Task, task_class


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Options for data at a path. What is left at None is worked out from the data, and logged."""

    task: str | None = None
    """What to predict; see `rpe-jax list`. Default: classification, or for a text next-token."""
    resolution: str | None = None
    """Resize images to HEIGHTxWIDTH, or to a square of this side. Volumes also take DEPTHxHEIGHTxWIDTH.
    Default for image files: up to about 64 x 64, or 128 x 128 for segmentation."""
    test_fraction: float | None = None
    """For data without a test split: the share of each class that becomes one. Default: 0.2; a text, 0.1."""
    fold: tuple[int, int] | None = None
    """INDEX COUNT: deal all examples into COUNT folds, and test on the one with this index, counted from 0."""
    group_column: str | None = None
    """The column or array that names an example's subject, all of whose examples stay in one split; or none, if
    examples are independent. Default: one that is called as a patient's id is."""
    spellings: Literal["merge", "keep"] | None = None
    """Whether names such as Cat and cat, or 7 and 7.0, are one. Default: merge, but ask for symbols such as Co, CO."""
    skip_unreadable: bool | None = None
    """Leave out the images that cannot be read, with a warning, instead of stopping."""
    channel_axis: Literal["first", "last"] | None = None
    """Where arrays of images have their channels, if their shape leaves it open."""
    volumes: bool | None = None
    """Read arrays [examples, depth, height, width] as volumes or video, and not as images with channels."""
    ignore_class: tuple[str, ...] | None = None
    """The classes, values or #rrggbb colours in masks that are left out; or none. Default: 255, among indices."""
    labels: tuple[str, ...] | None = None
    """Tables with a row for each example, which hold its label. Their other columns are features only if named."""
    sheet: str | None = None
    """The sheet of a workbook that holds the data. It is needed where several have the same columns."""
    example_column: str | None = None
    """The column that says to which example a row belongs. In a folder, each file is an example."""
    position_columns: tuple[str, ...] | None = None
    """The columns with a row's coordinates, as numbers, dates or times."""
    label_column: str | None = None
    """The column with the class or the target."""
    label_columns: tuple[str, ...] | None = None
    """In its place, for regression and multi-label: the columns with several targets."""
    feature_columns: tuple[str, ...] | None = None
    """The columns, or the variables of a long table, that are features. Default: all others."""
    category_columns: tuple[str, ...] | None = None
    """Features whose values are categories, even if they look like numbers. Those with words always are."""
    variable_column: str | None = None
    """For a long table, with a row for each measurement: the column that names what was measured."""
    value_column: str | None = None
    """For a long table: the column with the measured value."""
    split_column: str | None = None
    """The column that says train, validation or test."""
    missing_values: tuple[str, ...] | None = None
    """The texts that mean a missing value, besides an empty cell. Default: NA, N/A, NaN, NULL and the like."""
    decimal: Literal["point", "comma"] | None = None
    """A table's decimal mark. It is needed where the numbers leave it open, as 1,234 does."""
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    """The order in a table's dates. It is needed where they leave it open, as 01/02/2024 does."""
    time_format: str | None = None
    """How positions are written: in the codes of strptime; elapsed, for hours:minutes; or number."""
    text_encoding: str | None = None
    """The encoding of a text file that is not UTF-8, such as cp1251 or utf-16-le. Default for tables: cp1252."""
    xyz_properties: str | None = None
    """The columns of .xyz files that declare none, as Properties= lists them: species:S:1:charge:R:1:pos:R:3."""
    ignore_cell: bool | None = None
    """Read .xyz files with a periodic cell as molecules without one, instead of stopping."""
    position_unit: tuple[float, ...] | None = None
    """The distance that counts as 1, in seconds for dates; or one for each coordinate. Default: a typical gap."""
    position_origin: Literal["zero", "example"] | None = None
    """Measure positions from zero, or from each example's lowest. Default: example for large values and dates."""
    max_tokens: int | None = None
    """Thin a longer example to this many tokens, evenly spread over it. Default: keep all."""
    context: int | None = None
    """For a text: the tokens that the model reads at once. Default: 128."""
    tokenizer: str | None = None
    """For a text: a tokenizer.json, or a name of the Hugging Face Hub. Needs the text extra. Default: characters."""

    def __post_init__(self) -> None:
        if hasattr(self.labels, "columns"):
            raise UsageError("labels are paths. Save the DataFrame of labels as a file, or merge it into the data.")
        for name in _LIST_OPTIONS:
            value = getattr(self, name)
            if isinstance(value, str | int | float | os.PathLike):
                object.__setattr__(self, name, (value,))
        for name in "missing_values", "ignore_class":
            if isinstance(getattr(self, name), tuple | list):
                object.__setattr__(self, name, tuple(map(str, getattr(self, name))))
        if isinstance(self.label_column, tuple | list):
            raise UsageError("label_column is one name. For several targets, use label_columns.")
        if self.label_column is not None and self.label_columns is not None:
            raise UsageError("Give --label-column or --label-columns, not both.")
        if self.resolution is not None:
            object.__setattr__(self, "resolution", size_spec(parse_size(self.resolution)))
        normalise_fields(self)
        if self.test_fraction is not None and not 0 < self.test_fraction < 1:
            raise UsageError(f"test_fraction must be above 0 and below 1, got {self.test_fraction}.")
        if self.position_unit is not None and min(self.position_unit, default=0) <= 0:
            raise UsageError(f"position_unit must be above 0, got {list(self.position_unit)}.")
        for name in "labels", "position_columns", "label_columns":
            if getattr(self, name) == ():
                raise UsageError(f"{name} needs at least one name.")
        if self.time_format not in (None, "elapsed", "number") and "%" not in self.time_format:
            raise UsageError(f"time_format is a pattern such as %Y%m%d, elapsed or number; got {self.time_format!r}.")
        try:
            b" ".decode(self.text_encoding or "utf-8", "ignore")  # refuses the codecs that are not for text
        except LookupError:
            raise UsageError(f"{self.text_encoding!r} is not a text encoding, as cp1251 and shift_jis are.") from None
        if self.task is not None:
            task_class(self.task)
        require_at_least(1, max_tokens=self.max_tokens, context=self.context)
        if self.fold is not None:
            index, count = self.fold
            if count < 2 or not 0 <= index < count:
                raise UsageError(f"fold is an index from 0 and a count of 2 or more, such as 0 5; got {index} {count}.")
            if self.test_fraction is not None:
                raise UsageError("A fold is the test split, so --test-fraction does not apply. Leave it out.")

    @property
    def independent(self) -> bool:
        """Whether the user has said that no two examples are related."""
        return (self.group_column or "").casefold() == "none"

    @property
    def subject_column(self) -> str | None:
        """The `group_column`, if it names one."""
        return None if self.independent else self.group_column


DATA_OPTIONS = tuple(field.name for field in dataclasses.fields(DataOptions))
# One value may stand for a list of it.
_LIST_TYPES = (tuple[str, ...] | None, tuple[float, ...] | None)
_LIST_OPTIONS = tuple(field.name for field in dataclasses.fields(DataOptions) if field.type in _LIST_TYPES)
SPLIT_OPTIONS = ("test_fraction", "fold")
TOKEN_OPTIONS = ("position_unit", "position_origin", "max_tokens")
COLUMN_OPTIONS = tuple(name for name in DATA_OPTIONS if "column" in name)
_CELL_OPTIONS = ("spellings", "missing_values", "decimal", "date_order", "time_format", "text_encoding")
TABLE_OPTIONS = ("task", "labels", "sheet", *COLUMN_OPTIONS, *_CELL_OPTIONS, *SPLIT_OPTIONS, *TOKEN_OPTIONS)


def data_options(given: dict[str, Any]) -> DataOptions:
    """Return the options from a caller's keywords."""
    for name in given:
        require_choice("data option", name, DATA_OPTIONS)
    return DataOptions(**given)


def describe_a_text(options: DataOptions) -> bool:
    """Tell whether the options ask for a language model, which settles what any file is."""
    return options.task == TEXT_TASK or (options.task is None and (options.context, options.tokenizer) != (None, None))


def describe_a_table(options: DataOptions) -> bool:
    """Tell whether the options say that the data is a table, which settles what a `.txt` file is."""
    options = dataclasses.replace(options, group_column=options.subject_column)
    return any(getattr(options, name) is not None for name in ("labels", *COLUMN_OPTIONS))


def label_names(options: DataOptions) -> tuple[str, ...]:
    """Return the columns of labels, whichever option names them."""
    if options.label_column is not None:
        return (options.label_column,)
    return options.label_columns or ()


def task_of(options: DataOptions) -> type[Task]:
    return task_class(options.task or DEFAULT_TASK)


def require_effect(options: DataOptions, usable: Iterable[str], kind: str) -> None:
    """Refuse an option that this kind of data has no use for.

    A resolution is left to training, which can resize. Without "task" among the usable ones, the data has classes.
    """
    usable = {*usable, "resolution"}
    if options.independent:
        usable.add("group_column")
    if "task" not in usable and options.task not in (None, DEFAULT_TASK):
        raise UsageError(
            f"--task {options.task} does not apply to {kind}, whose examples have one class each. Leave it out, or "
            "give inputs and targets in an .npz file."
        )
    for name in DATA_OPTIONS:
        if getattr(options, name) not in (None, False) and name not in (*usable, "task"):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {kind}. Leave it out.")
