"""The three splits of a data set, and how a reader's examples become them."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax.data.arrays.named import NamedArrays, name_arrays
from rpe_jax.data.identities import ExampleIndex, hash_identities, hash_split
from rpe_jax.data.images.matching import depth_moments
from rpe_jax.data.lazy import Stream, is_ragged, real_tokens, row_blocks
from rpe_jax.data.options import data_options, describe_a_text, task_of
from rpe_jax.data.points.scaling import choose_frame, grid_of, pad_labels, pad_tokens
from rpe_jax.data.points.tokens import Tokens
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.reader import ROLES, TEST, TRAIN, Collection, Reader
from rpe_jax.data.schema import ImageSchema, Request, Schema, TextSchema, TokenSchema
from rpe_jax.data.split import Split, channel_moments, require_finite
from rpe_jax.data.splitting import assign_roles, find_related
from rpe_jax.data.text.ids import read_id_array
from rpe_jax.data.text.passages import hash_passages
from rpe_jax.data.text.splits import split_text
from rpe_jax.tasks import DEFAULT_TASK, TEXT_TASK, Task, merge_classes, refuse_measurements, task_class

logger = logging.getLogger("rpe_jax")
_TEST_FRACTION = 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled data: train on one split, choose on the second, score once on the third.

    The validation split may be empty. Statistics are computed once, so do not change the arrays afterwards.
    If tokens lie on the cells of a grid, give its shape as `grid`, (height, width) for (x, y): learned tables need it.
    `task` is a name from `rpe-jax list`. For a task without classes, `class_names` names the columns of targets.

    Example:
        >>> pixels = np.array([0, 10], np.uint8).reshape(2, 1, 1, 1)
        >>> split = Split(pixels, np.array([0, 1]))
        >>> data = Dataset("dots", split, split.take([]), split, class_names=("dark", "light"))
        >>> data.num_classes, data.mean, data.std
        (2, (5.0,), (5.0,))
    """

    name: str
    train: Split
    validation: Split
    test: Split
    class_names: tuple[str, ...]
    grid: tuple[int, ...] | None = None
    task: str = dataclasses.field(default=DEFAULT_TASK, kw_only=True)
    reading: Schema = dataclasses.field(default_factory=Schema, kw_only=True, repr=False)  # set by the readers

    @staticmethod
    def from_arrays(
        inputs: Any,
        labels: Any = None,
        *,
        positions: Any = None,
        mask: Any = None,
        depth: Any = None,
        split: Any = None,
        groups: Any = None,
        task: str | None = None,
        class_names: Sequence[str] | None = None,
        name: str = "arrays",
        validation_fraction: float = 0.1,
        split_seed: int = 0,
        **options: Any,
    ) -> "Dataset":
        """Check, convert and split your own arrays, as `load_dataset` does those of an `.npz` file.

        Args:
            inputs: images or volumes, as bytes or floats, with their channels first, last or absent. With `positions`,
                the tokens' features `[n, tokens, features]`, or None if they have none. NaN marks a missing one.
                Without `labels`, one row of token ids for a language model.
            labels: for classification, whole numbers, texts or one-hot rows. For regression and multi-label, `[n]`
                or `[n, columns]`. For the token tasks, `[n, tokens]`, or for images `[n, rows, columns]` of patches.
                For segmentation, a class for each pixel. NaN marks a missing one, and so does -1 in place of a token's
                or a pixel's class, or of a yes or no.
            positions: numbers or `datetime64` values, `[n, tokens, coords]` or `[n, tokens]`. For examples of
                different lengths, this, `inputs` and the labels of tokens may be lists of arrays.
            mask: `[n, tokens]`, False at padding.
            depth: `[n, height, width]`, with 0 or NaN at holes. It becomes the images' last channel.
            split: "train", "validation" or "test" for each example. By default the splits are drawn.
            groups: each example's patient or recording. A group stays in one split.
            task: what to predict. The default is classification.
            class_names: of the classes, by default the labels themselves; or of the columns of targets.
            name: for results and reports.
            validation_fraction: like `split_seed`, as for `load_dataset`.
            options: `test_fraction`, `fold`, `group_column="none"`, `spellings`, `channel_axis`, `volumes`,
                `ignore_class`, `position_unit`, `position_origin`, `max_tokens`, `context` and `tokenizer`, as in
                `DataOptions`.

        Example:
            >>> data = Dataset.from_arrays(np.zeros((50, 3, 8, 8)), ["cat", "dog"] * 25)
            >>> data.train.inputs.shape, len(data.test), data.class_names
            ((36, 8, 8, 3), 10, ('cat', 'dog'))
        """
        if groups is not None:
            options["group_column"] = "groups"
        chosen = data_options(options | {"task": task})
        if chosen.resolution is not None:
            raise UsageError("Arrays are resized during training. Give the resolution there.")
        request = Request(options=chosen, split_seed=split_seed, validation_fraction=validation_fraction)
        if labels is None and (describe_a_text(chosen) or getattr(inputs, "ndim", None) == 1):
            if any(value is not None for value in (positions, mask, depth, split, class_names)):
                raise UsageError("Token ids take no positions, mask, depth, split or class_names. Leave them out.")
            return _assemble(*read_id_array(inputs, request, name), request, name)
        given = name_arrays(
            inputs=inputs,
            labels=labels,
            positions=positions,
            mask=mask,
            depth=depth,
            split=split,
            groups=groups,
            class_names=class_names,
        )
        return loaded_by(lambda request: read_dataset(NamedArrays(given, name), request), request)

    def __post_init__(self) -> None:
        names = tuple(self.class_names)
        if isinstance(self.class_names, str) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"class_names must be a tuple of strings, got {self.class_names!r}.")
        if len(set(names)) != len(names):
            raise UsageError(f"class_names must all differ, got {names!r}.")
        object.__setattr__(self, "class_names", names)
        for role, split in self._splits().items():
            if role != "validation" and len(split) == 0:
                raise UsageError(f"The {role} split of {self.name} is empty. It needs at least one example.")
            if split._layout() != self.train._layout():
                raise UsageError(
                    f"The splits of {self.name} must have the same shapes and types, but train has "
                    f"{self.train._layout()} and {role} has {split._layout()}."
                )
        for role, split in self._splits().items():
            self._check_labels(role, split)
        if self.grid is not None:
            self._check_grid(tuple(self.grid))
        if type(self.reading) is Schema:  # no reader made these splits
            object.__setattr__(self, "reading", self._schema_of_arrays())

    def _schema_of_arrays(self) -> Schema:
        common = vars(self.reading)
        inputs = self.train.inputs
        if self.train.positions is not None:
            return TokenSchema(**common, coords=self.train.positions.shape[-1], features=inputs.shape[-1])
        if inputs.ndim == 2:
            return TextSchema(**common, vocabulary_size=self.num_classes)
        return ImageSchema(**common, shape=inputs.shape[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_load"}

    def _check_labels(self, role: str, split: Split) -> None:
        task = self.make_task()
        where = f"the {role} split of {self.name}"
        if split.kind.is_stream != (self.task == TEXT_TASK):
            raise UsageError(f"Windows of text and task={TEXT_TASK!r} go together, but {where} is {split.kind.name}.")
        is_dense = task.per_pixel or (task.per_token and split.positions is not None)
        if is_dense and split.labels.shape != split.inputs.shape[:-1]:
            raise UsageError(
                f"{self.task} needs a label for each token or pixel, {list(split.inputs.shape[:-1])}, but those of "
                f"{where} are {list(split.labels.shape)}."
            )
        labels = task.checked_labels(split.labels, split.mask, where)
        if labels is not split.labels:
            object.__setattr__(self, role, dataclasses.replace(split, labels=labels))

    def make_task(self) -> Task:
        """Return the task, without any options of a run."""
        return task_class(self.task)(names=self.class_names)

    def _check_grid(self, grid: tuple[int, ...]) -> None:
        object.__setattr__(self, "grid", grid)
        for role, split in self._splits().items():
            places = split.positions
            if places is None or places.shape[-1] != len(grid):
                raise UsageError(f"grid is for tokens, with a size for each of their coordinates; got {grid}.")
            for rows in row_blocks(places):
                cells = real_tokens(places, split.mask if is_ragged(places) else None, rows)
                if ((cells % 1 != 0) | (cells < 0) | (cells >= grid[::-1])).any():
                    raise UsageError(
                        f"The {role} split of {self.name} has a position that is not a cell of the grid {grid}. "
                        "Cells are whole numbers from 0, and padding needs one too."
                    )

    def _splits(self) -> dict[str, Split]:
        return {role: getattr(self, role) for role in ROLES}

    @property
    def num_classes(self) -> int:
        """The number of class names."""
        return len(self.class_names)

    @property
    def _has_depth_map(self) -> bool:
        return isinstance(self.reading, ImageSchema) and self.reading.depth_map

    @functools.cached_property
    def _moments(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if self.train.kind.is_stream:
            return (), ()
        mean, std = channel_moments(self.train.inputs, self.train.mask)
        if self._has_depth_map:
            of_depth = depth_moments(self.train.inputs)
            return (*mean[:-1], of_depth[0]), (*std[:-1], of_depth[1])
        # A rarely measured feature would be blown up. Its indicator's mean is the share that was measured.
        scales = list(std)
        gaps = self.reading.gaps if isinstance(self.reading, TokenSchema) else ()
        for indicator, feature in enumerate(gaps, len(std) - len(gaps)):
            scales[feature] /= math.sqrt(mean[indicator]) or 1.0
            scales[indicator] = 1.0
        return mean, tuple(scales)

    @property
    def mean(self) -> tuple[float, ...]:
        """Each channel's mean over the train split, padding and holes left out, in the inputs' own units."""
        return self._moments[0]

    @property
    def std(self) -> tuple[float, ...]:
        """Each channel's standard deviation, as for `mean`. A constant channel gets 1, never 0.

        A feature with missing values has that of its measured ones, and the feature that marks those has 1.
        """
        return self._moments[1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Sixteen hex digits that change with the content, order or shape of any split."""
        digest = hashlib.sha256(b"" if self.task == DEFAULT_TASK else self.task.encode())
        for role, split in self._splits().items():
            for name, array in split._arrays().items():
                digest.update(f"{role} {name} {array.dtype} {array.shape}".encode())
                mostly_padding = is_ragged(array) and split.inputs.nbytes > limits.TOKEN_BYTES
                if mostly_padding and array is split.mask:
                    digest.update(split.lengths.astype("<i8").data)
                    continue
                for rows in row_blocks(array):
                    block = real_tokens(array, split.mask, rows) if mostly_padding else array[rows]
                    digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()[:16]

    @functools.cached_property
    def _index(self) -> ExampleIndex:
        """The examples' names and groups. A reader puts its own here."""
        roles = np.repeat(np.arange(len(ROLES)), [len(split) for split in self._splits().values()])
        return ExampleIndex(Collection(None, roles=roles), roles)

    @functools.cached_property
    def _seen_hashes(self) -> np.ndarray:
        """The hashes of the examples that a run is trained or validated on, and of their names; or of a text."""
        if self.train.kind.is_stream:
            return hash_passages(self.train)
        hashes = [hash_split(self.train), hash_split(self.validation)]
        if "_labels" in vars(self):
            identities = hash_identities(self._index.found, vars(self)["_labels"])
            hashes += [each[self._index.roles != TEST] for each in identities.values()]
        return np.unique(np.concatenate(hashes))


def loaded_by(load: Callable[[Request], Dataset], request: Request) -> Dataset:
    """Load a caller's data set, which remembers how, so that it can be read as a stored run read it."""
    dataset = load(request)
    vars(dataset)["_load"] = load
    return dataset


def as_stored_run_read(dataset: Dataset, schema: Schema, fingerprint: str, validation_fraction: float) -> Dataset:
    """Return a caller's data set under the rules of an earlier revision, if that makes it a run's own."""
    load = vars(dataset).get("_load")
    if load is None or schema.revision == dataset.reading.revision or dataset.fingerprint == fingerprint:
        return dataset
    with contextlib.suppress(UsageError):
        again = load(Request.repeating(schema, validation_fraction))
        if again.fingerprint == fingerprint:
            return again
    return dataset


def require_learnable(dataset: Dataset) -> None:
    """Refuse labels from which nothing can be learned, and numbers that are not finite."""
    splits = dataset._splits()
    dataset.make_task().require_learnable({role: split.labels for role, split in splits.items()}, dataset.name)
    if dataset._has_depth_map and not dataset.mean[-1]:
        raise UsageError(f"The depth maps of {dataset.name} are all holes: every value in training is 0 or NaN.")
    for role, split in splits.items():
        require_finite(split, f"the {role} split of {dataset.name}")


def require_dataset(value: object) -> None:
    """Refuse a name, a split or bare arrays where a whole data set is needed."""
    if not isinstance(value, Dataset):
        raise UsageError(
            f"dataset must be a Dataset, got a {type(value).__name__}. Make one with rpe_jax.data.load_dataset(name), "
            "or with rpe_jax.data.Dataset.from_arrays."
        )


def read_dataset(reader: Reader | NamedArrays, request: Request) -> Dataset:
    """Read data by the schema that a run has stored, or else by one that is inferred from it."""
    if request.stored is None:
        schema = reader.infer(request)
    else:
        schema = dataclasses.replace(request.stored.as_inferred(), source=request.source)
    return _assemble(reader.read(schema), schema, request, reader.name)


def _assemble(found: Collection, schema: Schema, request: Request, name: str) -> Dataset:
    """Read the labels, split the examples, and prepare all by the statistics of those that are trained on."""
    if isinstance(found.inputs, Stream):
        train, validation, test = split_text(found.inputs, schema, request, name)
        return Dataset(name, train, validation, test, found.inputs.names, task=TEXT_TASK, reading=schema)
    assert found.labels is not None
    labels = task_of(schema.options).read_labels(found.labels)
    if found.labels.names is None and not task_of(schema.options).numeric:
        labels = merge_classes(labels, schema.spellings)
    if schema.options.task is None and found.labels.names is None and request.stored is None:
        refuse_measurements(labels, name)
    task = task_of(schema.options)(names=labels.names)
    inputs = thin_out(found.inputs, schema)
    values = stored_labels(inputs, labels.values, task, name)

    named_roles = np.full(len(values), TRAIN)
    if found.roles is not None and schema.options.fold is not None:
        logger.info("The folds of %s are dealt from all of its examples, whatever split it gives them.", name)
    elif found.roles is not None:
        named_roles = found.roles
    task.require_learnable({role: values[named_roles == index] for index, role in enumerate(ROLES)}, name)
    strata = task.strata(values)
    classes = np.zeros_like(strata) if task.numeric else strata
    related = find_related(dataclasses.replace(found, inputs=inputs), named_roles, classes, schema, name)
    if schema.options.fold is None and related.roles.max() == TRAIN:
        schema = schema.resolved(test_fraction=schema.options.test_fraction or _TEST_FRACTION)
    roles = assign_roles(related, strata, schema, request.validation_fraction, name)
    rows = [np.flatnonzero(roles == index) for index in range(len(ROLES))]
    _log_sizes(name, task, rows, drawn=set(roles[related.roles == TRAIN].tolist()) - {TRAIN})

    if isinstance(schema, TokenSchema) and schema.centres is None:
        assert isinstance(inputs, Tokens)
        schema = choose_frame(inputs, rows[TRAIN], schema)
    whole = make_split(inputs, values, schema)
    train, validation, test = map(whole._part, rows)
    grid = grid_of(whole, schema)
    task_name = schema.options.task or DEFAULT_TASK
    dataset = Dataset(name, train, validation, test, labels.names, grid, task=task_name, reading=schema)
    vars(dataset)["_index"] = ExampleIndex(dataclasses.replace(found, inputs=None, labels=None), roles, related.groups)
    vars(dataset)["_labels"] = values
    return dataset


def thin_out(inputs: np.ndarray | Tokens, schema: Schema) -> np.ndarray | Tokens:
    """Apply `max_tokens`."""
    if isinstance(inputs, Tokens) and schema.options.max_tokens is not None:
        return inputs.thinned(schema.options.max_tokens)
    return inputs


def stored_labels(inputs: np.ndarray | Tokens, values: np.ndarray, task: Task, where: str) -> np.ndarray:
    """Return labels as a split holds them. Those of tokens follow their tokens, and are padded."""
    mask = None
    if task.per_token and isinstance(inputs, Tokens):
        values, mask = pad_labels(inputs, values)
    return task.checked_labels(values, mask, where)


def make_split(inputs: np.ndarray | Tokens, labels: np.ndarray, schema: Schema) -> Split:
    if isinstance(inputs, Tokens):
        assert isinstance(schema, TokenSchema)
        return pad_tokens(inputs, labels, schema)
    return Split(inputs, labels)


def _log_sizes(name: str, task: Task, rows: list[np.ndarray], *, drawn: set[int]) -> None:
    outputs = "classes"
    if task.numeric:
        outputs = "target" if len(task.names) == 1 else "targets"
    train, validation, test = map(len, rows)
    sizes = f"{train:,} examples to train on, {validation:,} to validate on and {test:,} to test on."
    if drawn:
        splits = " and ".join(ROLES[role] for role in sorted(drawn))
        sizes += f" The {splits} examples were picked at random, with about the same mix of labels as the rest."
    logger.info(f"{name}: {len(task.names):,} {outputs}; {sizes}")
