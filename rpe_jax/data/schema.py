"""What was asked of a reader, and what it worked out from the data: a schema for each family of files."""

import dataclasses
import numbers
from typing import Any, ClassVar, Literal, Self, TypeVar

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax._names import Spellings
from rpe_jax.data.options import DataOptions

REVISION = 2  # of the rules by which files are read and split


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """How files became a data set. `config.json` keeps it, so that they and new ones are read in the same way.

    Attributes:
        holds: what such data is called, in messages and in `config.json`.
        source: the absolute path, or the name, that loads the data again. None for a caller's own arrays.
        options: the user's, completed by what was worked out.
        split_seed: chose the validation examples.
        revision: of the rules for reading and splitting. A run's own data is read by those that it was trained under,
            so that it keeps its splits and its scores. Other data is read by today's.
    """

    holds: ClassVar[str] = "data"

    source: str | None = None
    options: DataOptions = dataclasses.field(default_factory=DataOptions)
    split_seed: int = 0
    revision: int = REVISION

    def __post_init__(self) -> None:
        if isinstance(self.options, dict):
            object.__setattr__(self, "options", DataOptions(**self.options))
        normalise_fields(self)

    def to_json(self) -> dict[str, Any]:
        return {"holds": self.holds} | dataclasses.asdict(self)

    @staticmethod
    def from_json(record: dict[str, Any]) -> "Schema":
        return SCHEMAS[record["holds"]](**{name: value for name, value in record.items() if name != "holds"})

    @property
    def spellings(self) -> Spellings | None:
        """Whether two spellings of a name in one column are one name."""
        return "keep" if self.revision == 1 else self.options.spellings

    def resolved(self, **options: Any) -> Self:
        """Return the same, with these options worked out."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **options))

    def as_inferred(self) -> Self:
        """Return the schema that reads the training files themselves, without what only checks other data."""
        return self

    def for_fold(self, options: DataOptions) -> Self:
        """Return the schema for the fold of these options, without the statistics of its own fold."""
        return self.resolved(fold=options.fold)

    def export_steps(self) -> dict[str, Any]:
        """Describe how an exported file prepares its inputs, and the steps that it leaves to its caller."""
        return {}

    def _fields(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSchema(Schema):
    """Images, from files or arrays, or volumes.

    Attributes:
        shape: the height, width and channels of an image, after the depth of a volume.
        floats: whether the images hold floats, not bytes.
        white: a white pixel's value in them, or None if that is not known.
        span: the lowest and highest value in images of floats.
        bit_depth: of image files: 16 if they keep their values, as floats, and 8 if they become bytes. None if they
            become bytes however few levels that leaves them, and for arrays.
        depth_channel: whether their last channel is depth.
        depth_map: whether each comes with a depth map, which is appended to the channels of `shape`.
        needs_depth: whether the model uses that, so that a new image needs one.
        mean_depth: of the training split, without holes.
        legend: for masks, each code with its class, as in `images/legend.py`.
        palette: that all files of masks share, in hex digits.
        kernel: with which image files are resized.
        crop: None to stretch a whole image to the size, or the share of the largest central box that is kept.
    """

    holds = "images"

    shape: tuple[int, ...]
    floats: bool = False
    white: float | None = 255.0
    span: tuple[float, float] | None = None
    bit_depth: Literal[8, 16] | None = None
    depth_channel: bool = False
    depth_map: bool = False
    needs_depth: bool = True
    mean_depth: float | None = None
    legend: tuple[tuple[int, str | None], ...] = ()
    palette: str | None = None
    kernel: Literal["bilinear", "bicubic"] = "bilinear"
    crop: float | None = None

    @property
    def has_volumes(self) -> bool:
        return len(self.shape) == 4

    def as_inferred(self) -> Self:
        return dataclasses.replace(self, white=None if self.floats else self.white, span=None, mean_depth=None)

    def export_steps(self) -> dict[str, Any]:
        steps = self._fields("white", "kernel", "crop", "depth_channel")
        if self.bit_depth == 16:
            steps |= self._fields("bit_depth", "span")
        return steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextSchema(Schema):
    """A text, or its token ids.

    Attributes:
        characters: the vocabulary, in the order of the ids, unless the text has a tokenizer.
        tokenizer_json: the whole tokenizer, so that a run needs neither its file nor the Hub.
        vocabulary_size: of token ids that came without a tokenizer.
    """

    holds = "text"

    characters: str | None = None
    tokenizer_json: str | None = None
    vocabulary_size: int = 0

    def export_steps(self) -> dict[str, Any]:
        return self._fields("characters", "tokenizer_json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenSchema(Schema):
    """Tokens with coordinates. The fields from `bounds` on are statistics of the training split.

    Attributes:
        geometric: whether positions are places in real space, so that rotating an example does not change its label.
        coords: the coordinates of a token.
        features: of a token as it is read, before those of `gaps` are added.
        dates: the names of the coordinates that are dates.
        sampled: whether tokens are the steps of a signal, evenly spaced in time.
        bounds: for each feature, the range beyond which it is squashed, if any.
        tail_scales: for each feature, the s with which an excess x over a bound becomes s asinh(x / s). 0 clips it.
        ranges: for each feature and then each coordinate, the values that are not far from those of training.
        fills: for each feature, the value that stands in for a missing one.
        centres: subtracted from the features, after squashing and filling, before they are rounded to float32. None
            until the statistics are taken.
        gaps: the features that get a further one, after all others, which is 1 where they were measured.
        offsets_as_features: whether a token's features are its offset from its example's centroid.
    """

    holds = "tokens with positions"
    geometric: ClassVar[bool] = False

    coords: int = 0
    features: int = 0
    dates: tuple[str, ...] = ()
    sampled: bool = False

    bounds: tuple[tuple[float, float] | None, ...] | None = None
    tail_scales: tuple[float, ...] | None = None
    ranges: tuple[tuple[float, float], ...] | None = None
    fills: tuple[float, ...] | None = None
    centres: tuple[float, ...] | None = None
    gaps: tuple[int, ...] = ()
    offsets_as_features: bool = False

    def for_fold(self, options: DataOptions) -> Self:
        units = {"position_unit": options.position_unit, "position_origin": options.position_origin}
        return dataclasses.replace(self.resolved(fold=options.fold, **units), centres=None)

    def names_as_read(self) -> list[str]:
        """Name each feature of a token as it is read."""
        return [f"feature {index}" for index in range(self.features)]

    def export_steps(self) -> dict[str, Any]:
        names = self.names_as_read()
        names += [f"{names[index]} measured" for index in self.gaps]
        if self.offsets_as_features:
            names = [f"offset {axis}" for axis in range(self.coords)]
        options = ("position_columns", "feature_columns", "position_unit", "position_origin")
        steps = {"feature_names": names, "categories": {}} | {name: getattr(self.options, name) for name in options}
        steps |= self._fields("dates", "centres", "offsets_as_features")
        statistics = self._fields("bounds", "tail_scales", "fills", "gaps")
        return steps | {name: value for name, value in statistics.items() if value}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableSchema(TokenSchema):
    """Tokens in the rows of tables.

    Attributes:
        separator: of the cells. With `decimal` and `date_order`, it settles what a new file of that style leaves open.
        missing_words: the texts that mean a missing value, unless the options name any.
        joins_date_and_time: whether two of the `dates`, a day and a time of day, are one coordinate.
        sphere: the position columns with a latitude and a longitude, which become three coordinates on a sphere.
        file_is_example: whether each file is one example.
        optional_columns: those that some of these files lack, so that a new one may too.
        variables: of a long table, whether they are features or not.
        label_features: the features that come from the table of labels.
        categories: the values of each feature column that becomes one feature a value.
    """

    holds = "tables"

    separator: str | None = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    missing_words: tuple[str, ...] = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null")
    joins_date_and_time: bool = False
    sphere: tuple[str, ...] = ()
    file_is_example: bool = False
    optional_columns: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    label_features: tuple[str, ...] = ()
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def missing(self) -> frozenset[str]:
        """The texts that mean a missing value."""
        if self.options.missing_values is None:
            return frozenset(self.missing_words)
        return frozenset(self.options.missing_values)

    def names_as_read(self) -> list[str]:
        names = []
        for column in self.options.feature_columns or ():
            if column in self.categories:
                names += [f"{column}={value}" for value in self.categories[column]]
            else:
                names.append(column)
        return names

    def export_steps(self) -> dict[str, Any]:
        steps = super().export_steps() | self._fields("categories")
        if self.sphere:
            steps |= self._fields("sphere")
        return steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoleculeSchema(TableSchema):
    """Atoms, with a feature for each of the `elements`. The table is that of the labels."""

    holds = "molecules"
    geometric = True

    elements: tuple[str, ...] = ()

    def for_fold(self, options: DataOptions) -> Self:
        return super().for_fold(dataclasses.replace(options, position_unit=self.options.position_unit))

    def names_as_read(self) -> list[str]:
        return [*self.elements, *super().names_as_read()]

    def export_steps(self) -> dict[str, Any]:
        return super().export_steps() | self._fields("elements")


SCHEMAS = {each.holds: each for each in (ImageSchema, TextSchema, TokenSchema, TableSchema, MoleculeSchema)}
AnySchema = TypeVar("AnySchema", bound=Schema)
AnyTable = TypeVar("AnyTable", bound=TableSchema)


def require_schema(schema: Schema, kind: type[AnySchema], where: object) -> AnySchema:
    """Return a run's schema, unless it is not for the kind of data that is at `where`."""
    if not isinstance(schema, kind):
        raise UsageError(f"This run was trained on {schema.holds}, so it cannot read the {kind.holds} in {where}.")
    return schema


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What a caller asks for, before any data is seen.

    Attributes:
        source: as in `Schema`. Likewise `options` and `split_seed`.
        validation_fraction: the share of the training examples that is held out.
        patch_size: must divide the size that is chosen for image files.
        resizing: their `kernel` and `crop`. Other data is not resized as it is read.
        stored: the schema that a run has for this data, so that nothing is inferred again.
    """

    source: str | None = None
    options: DataOptions = dataclasses.field(default_factory=DataOptions)
    split_seed: int = 0
    validation_fraction: float = 0.1
    patch_size: int | None = None
    resizing: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    stored: Schema | None = None

    def __post_init__(self) -> None:
        fraction = self.validation_fraction
        if not isinstance(fraction, numbers.Real) or not 0 <= float(fraction) < 1:
            raise UsageError(
                f"validation_fraction must be at least 0 and less than 1, got {fraction!r}. "
                "To hold out 10% of the training examples, pass 0.1."
            )
        normalise_fields(self)

    @classmethod
    def repeating(cls, schema: Schema, validation_fraction: float) -> Self:
        """Return the request that reads the same files by this schema."""
        return cls(
            options=schema.options, split_seed=schema.split_seed, validation_fraction=validation_fraction, stored=schema
        )

    def schema(self, kind: type[AnySchema] = Schema, **findings: Any) -> AnySchema:
        """Return a schema with these findings, for data that is not resized as it is read."""
        options = dataclasses.replace(self.options, resolution=None)
        return kind(source=self.source, options=options, split_seed=self.split_seed, **findings)
