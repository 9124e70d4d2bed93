"""Data for a stored run to label or to be scored on, read by the run's schema."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.data.arrays.files import ArrayFile
from rpe_jax.data.arrays.named import NamedArrays, name_arrays
from rpe_jax.data.builtin.sources import DATASETS, published_in
from rpe_jax.data.dataset import Dataset, as_stored_run_read, make_split, require_dataset, stored_labels, thin_out
from rpe_jax.data.formats import open_reader
from rpe_jax.data.identities import has_seen_name, hash_identities, hash_split
from rpe_jax.data.images.scenes import read_image_files
from rpe_jax.data.loading import Location, built_in_text, is_built_in, load, locate
from rpe_jax.data.options import DataOptions, task_of
from rpe_jax.data.points.scaling import warn_of_far_values
from rpe_jax.data.points.tokens import Tokens
from rpe_jax.data.readers.reader import ROLES, Collection
from rpe_jax.data.schema import REVISION, ImageSchema, Request, Schema, TableSchema, TextSchema, TokenSchema
from rpe_jax.data.split import Split
from rpe_jax.data.splitting import subject_codes
from rpe_jax.data.tables.reader import DataFrameTable
from rpe_jax.data.tables.table import is_data_frame
from rpe_jax.data.text.splits import unseen_windows, windows_to_score
from rpe_jax.data.trained import TrainedData
from rpe_jax.tasks import Labels

logger = logging.getLogger("rpe_jax")
# New data inherits what the model's inputs mean, and how such files are written. It inherits nothing that is of the
# training examples themselves, nor what a new file can show for itself.
_NOT_INHERITED = ("labels", "sheet", "test_fraction", "fold", "skip_unreadable", "decimal", "date_order")
# The options in which new files may differ from the run's own.
NEW_DATA_OPTIONS = (
    *("labels", "sheet", "skip_unreadable", "decimal", "date_order"),
    *("text_encoding", "time_format", "missing_values", "spellings", "xyz_properties", "ignore_cell", "group_column"),
)


class Unlabelled(NamedTuple):
    """New examples to predict for. The split's labels mean nothing.

    Attributes:
        names: for each example, its `file` and its `example`, where it has them.
        token_places: for each example, the index in the split of each of its tokens, in the order in which the user
            gave them. None if the split has kept that order.
        sizes: as in `Collection`.
    """

    split: Split
    names: list[dict[str, Any]]
    token_places: list[np.ndarray] | None = None
    sizes: Sequence[tuple[int, ...]] | None = None


def schema_for_new_data(run: TrainedData, options: dict[str, Any]) -> Schema:
    """Return what new data inherits from a run, with the user's options for it."""
    for name in options:
        require_choice("option for new data", name, NEW_DATA_OPTIONS)
    given = {name: value for name, value in options.items() if value}
    inherited = {"task": run.record.task, "spellings": run.schema.spellings} | dict.fromkeys(_NOT_INHERITED)
    return dataclasses.replace(run.schema.resolved(**inherited | given), revision=REVISION)


def data_to_predict(
    run: TrainedData, inputs: Any, positions: Any = None, mask: Any = None, depth: Any = None, **options: Any
) -> list[Unlabelled]:
    """Read the arguments of `predict`: a path, a list of paths, a DataFrame, or arrays."""
    schema = schema_for_new_data(run, options)
    if isinstance(schema, TextSchema):
        raise UsageError("This run is a language model. Continue a text with generate, or score one with evaluate.")
    if options.get("labels") and not (isinstance(schema, TableSchema) and schema.label_features):
        raise UsageError("This run takes no features from a table of labels, so --labels is only for scoring it.")
    if is_data_frame(inputs):
        return [_named(DataFrameTable(inputs).read(schema, labelled=False), schema)]
    files = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if positions is None and isinstance(files, Sequence) and all(isinstance(x, str | os.PathLike) for x in files):
        if depth is not None:
            raise UsageError("depth is for images that are given as an array. Those of files are found beside them.")
        if not files:
            raise UsageError("Name at least one file to label.")
        return list(_read_files([os.path.expanduser(file) for file in files], schema))  # noqa: PTH111
    if positions is None and isinstance(schema, TokenSchema) and schema.offsets_as_features:  # bare points
        arrays = name_arrays(positions=inputs, mask=mask)
    else:
        arrays = name_arrays(inputs=inputs, positions=positions, mask=mask, depth=depth)
    return [_named(NamedArrays(arrays, "the arguments").read(schema, labelled=False), schema)]


def _read_files(files: Sequence[str], schema: Schema) -> Iterator[Unlabelled]:
    """Read the files' examples in the order given. Image files that follow one another are decoded together."""
    holds_arrays = {file: ArrayFile.recognises(Path(file), schema.options) for file in files}  # finds a missing file
    for are_arrays, group in itertools.groupby(files, holds_arrays.__getitem__):
        if isinstance(schema, ImageSchema) and not are_arrays:
            found = read_image_files(list(group), schema)
            yield _unlabelled(found, schema, [{"file": file} for file in found.files or ()], "")
            continue
        for file in group:
            yield _named(open_reader(Path(file), schema.options).read(schema, labelled=False), schema, file)


def _named(found: Collection, schema: Schema, file: str | None = None) -> Unlabelled:
    """Name the examples of one file or folder, or of none."""
    examples = found.names or range(len(found.inputs))
    if found.roles is not None:
        examples = [f"{role} {n}" for index, role in enumerate(ROLES) for n in range((found.roles == index).sum())]
    names: list[dict[str, Any]] = [{"example": name} for name in examples]
    if file is not None:
        files = found.files or [file] * len(names)
        names = [{"file": own} | name for own, name in zip(files, names, strict=True)]
    return _unlabelled(found, schema, names, file or "The input")


def _unlabelled(found: Collection, schema: Schema, names: list[dict[str, Any]], where: str) -> Unlabelled:
    inputs = found.inputs
    if not task_of(schema.options).per_token:  # else every token needs its answer
        inputs = thin_out(inputs, schema)
    warn_of_far_values(inputs, schema, where)
    places = inputs.places() if isinstance(inputs, Tokens) else None
    return Unlabelled(make_split(inputs, np.zeros(len(inputs), np.int32), schema), names, places, found.sizes)


def data_to_score(
    run: TrainedData,
    data: Location | None = None,
    dataset: Dataset | None = None,
    data_dir: Location | None = None,
    **options: Any,
) -> Dataset:
    """Return a caller's data set, or what is at `data`, or else the run's own. Of other data, only `test` counts."""
    schema = schema_for_new_data(run, options)
    given = [name for name, value in options.items() if value]
    if dataset is not None and schema.options.independent:
        given = [name for name in given if name != "group_column"]
    if data is None and given:
        raise UsageError(f"{given[0]} is for other data, which --data names. The run's own is read as in training.")
    if dataset is not None:
        require_dataset(dataset)
        if data is not None:
            raise UsageError("dataset takes the place of data. Give one or the other.")
        dataset = as_stored_run_read(dataset, run.schema, run.record.fingerprint, run.record.validation_fraction)
        return _matched(run, schema, dataset, data_dir)
    if data is None:
        return run.load(data_dir)
    with contextlib.suppress(UsageError):  # it need not be fit to train on
        dataset = run.load_from(data, schema.options.labels or run.schema.options.labels, data_dir)
    return dataset or _other_data(run, schema, data, data_dir)


def _other_data(run: TrainedData, schema: Schema, source: Location, data_dir: Location | None) -> Dataset:
    """Return its test split or, if it names no splits, all of it."""
    name, found = _read_other(schema, source, data_dir)
    if isinstance(schema, TextSchema):
        hashes = _seen_hashes(run, schema, name, data_dir)
        windows = windows_to_score(found.inputs, run.record.input_shape[0], name)
        return _to_test(run, name, unseen_windows(windows, hashes, name))
    is_a_path = not is_data_frame(source) and not is_built_in(source)
    if run.seen is None and is_a_path and str(locate(source, data_dir)) == schema.source:
        raise UsageError(
            f"{name} has changed since this run was trained on it, and the run has not stored which examples it saw. "
            "Restore the file, or score one that has only new examples."
        )

    assert found.labels is not None
    labels = run.task.match_labels(run.task.read_labels(found.labels), name)
    inputs = thin_out(found.inputs, schema)
    warn_of_far_values(inputs, schema, name)
    split = make_split(inputs, stored_labels(inputs, labels, run.task, name), schema)
    scored = np.ones(len(split), bool)
    part = "all of it"
    if found.roles is not None:
        scored = found.roles == found.roles.max()
        part = f"its {ROLES[found.roles.max()]} split"
    identities = {} if schema.options.independent else hash_identities(found, split.labels)
    seen = _is_seen(run, split, identities, _seen_hashes(run, schema, name, data_dir))
    if found.groups is not None:
        subjects = subject_codes(found.groups, schema)
        seen = np.isin(subjects, subjects[seen])
    rows = _unseen_rows(scored, seen, name)
    logger.info("%s is not the data of training. Scoring %s: %s examples.", name, part, f"{len(rows):,}")
    return _to_test(run, name, split._part(rows))


def _read_other(schema: Schema, source: Location, data_dir: Location | None) -> tuple[str, Collection]:
    """Return the name and the examples of any data, read by a run's schema."""
    if is_data_frame(source):
        return "DataFrame", DataFrameTable(source).read(schema)
    if is_built_in(source) and DATASETS[str(source)].is_text and isinstance(schema, TextSchema):
        return str(source), built_in_text(str(source), data_dir).read(schema)
    if not is_built_in(source):
        path = locate(source, data_dir)
        if published_in(path) is None:
            reader = open_reader(path, schema.options)
            return reader.name, reader.read(schema)
    whole = load(source, data_dir, Request(options=DataOptions(task=schema.options.task), validation_fraction=0))
    arrays = name_arrays(**whole.test._arrays(), class_names=whole.class_names)
    return whole.name, NamedArrays(arrays, whole.name).read(schema)


def _matched(run: TrainedData, schema: Schema, dataset: Dataset, data_dir: Location | None) -> Dataset:
    """Return a caller's data set with the run's classes, and without what the run has seen."""
    record = run.record
    if dataset.task != record.task:
        raise UsageError(f"This run's task is {record.task}, but that of {dataset.name} is {dataset.task}.")
    if dataset.class_names == record.class_names and dataset.fingerprint == record.fingerprint:
        return dataset
    if isinstance(schema, TextSchema):
        if dataset.class_names != record.class_names:
            raise UsageError(
                f"{dataset.name} has another vocabulary than this run. Give its file as data, which is then read with "
                "the run's own."
            )
        hashes = _seen_hashes(run, schema, dataset.name, data_dir)
        return _to_test(run, dataset.name, unseen_windows(dataset.test, hashes, dataset.name))
    if isinstance(run.schema, TokenSchema) and isinstance(dataset.reading, TokenSchema):
        _require_prepared_alike(run.schema, dataset.reading, dataset.name)
    labels = run.task.match_labels(Labels(dataset.test.labels, dataset.class_names), dataset.name)
    split = dataclasses.replace(dataset.test, labels=labels)
    hashes = _seen_hashes(run, schema, dataset.name, data_dir)
    rows = _unseen_rows(np.ones(len(split), bool), _is_seen(run, split, {}, hashes), dataset.name)
    return _to_test(run, dataset.name, split._part(rows))


def _require_prepared_alike(ours: TokenSchema, theirs: TokenSchema, name: str) -> None:
    def steps(schema: TokenSchema) -> dict[str, Any]:
        exported = schema.export_steps()
        return {
            "positions' unit and origin": (schema.options.position_unit, schema.options.position_origin),
            "categories": exported["categories"],
            "elements": exported.get("elements"),
            "features' centres": schema.centres,
            "fills of missing values": {index: (schema.fills or ())[index] for index in schema.gaps},
        }

    if ours.centres is None or theirs.centres is None:  # a caller's own splits are as they were given
        return
    for (step, expected), found in zip(steps(ours).items(), steps(theirs).values(), strict=True):
        if found != expected:
            raise UsageError(
                f"The {step} of {name} are {found}, but the run's are {expected}. Give its file as data, which is "
                "then read as in training."
            )


def _seen_hashes(run: TrainedData, schema: Schema, name: str, data_dir: Location | None) -> np.ndarray:
    """Return the hashes of what a run has seen. If they are lost, only the user can say that other data is new."""
    if run.seen is not None:
        return run.seen
    with contextlib.suppress(UsageError):
        return run.load(data_dir)._seen_hashes
    if not schema.options.independent:
        raise UsageError(
            "This run has not stored which examples it saw, and its data has changed or is gone, so none can be left "
            f"out. Put that back or, if all of {name} is new, add --group-column none."
        )
    return np.zeros(0, np.uint64)


def _is_seen(run: TrainedData, split: Split, identities: dict[str, np.ndarray], hashes: np.ndarray) -> np.ndarray:
    """Tell for each example whether the run has seen a copy or a version of it, or its subject."""
    inputs_recur = run.schema.options.independent and 2 * len(hashes) < run.record.train_examples
    if inputs_recur or len(hashes) == 1:  # so equal ones are no copies
        return np.zeros(len(split), bool)
    return np.isin(hash_split(split), hashes) | has_seen_name(identities, hashes)


def _unseen_rows(scored: np.ndarray, seen: np.ndarray, name: str) -> np.ndarray:
    count = np.count_nonzero(scored & seen)
    if count == np.count_nonzero(scored):
        raise UsageError(
            f"This run was trained or validated on all {count:,} examples to score in {name}. Give new ones, or "
            "leave out --data to score its own test split. If only the names are alike, add --group-column none."
        )
    if count:
        logger.info("%s examples of %s are left out: the run has seen them or their subjects.", f"{count:,}", name)
    return np.flatnonzero(scored & ~seen)


def _to_test(run: TrainedData, name: str, split: Split) -> Dataset:
    return Dataset(name, split, split.take([]), split, run.record.class_names, task=run.record.task)
