"""Loading a data set by its name or its path."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from rpe_jax._errors import UsageError, unknown_name
from rpe_jax.data.builtin.download import DownloadError, Published
from rpe_jax.data.builtin.sources import DATASETS, published_in
from rpe_jax.data.dataset import Dataset, loaded_by, read_dataset
from rpe_jax.data.formats import open_reader
from rpe_jax.data.identities import ExampleIndex
from rpe_jax.data.images.tfds import PREFIX, find_tfds
from rpe_jax.data.options import data_options, require_effect
from rpe_jax.data.readers.reader import TEST, TRAIN, VALIDATION, Collection, Reader
from rpe_jax.data.schema import Request, Schema
from rpe_jax.data.split import Split
from rpe_jax.data.splitting import TEST_SEED, hold_out, stratified_kfold
from rpe_jax.data.tables.reader import DataFrameTable
from rpe_jax.data.tables.table import is_data_frame
from rpe_jax.data.text.reader import TextFiles

if TYPE_CHECKING:
    from pandas import DataFrame

logger = logging.getLogger("rpe_jax")
Location = str | os.PathLike[str]


def load_dataset(
    name: "Location | DataFrame | None" = None,
    *,
    data_dir: Location | None = None,
    validation_fraction: float = 0.1,
    split_seed: int = 0,
    **options: Any,
) -> Dataset:
    """Load a data set by its name, or your own data from a path.

    Args:
        name: A name in `DATASETS`, which is never replaced by another; the path of images, arrays, tables,
            time series or molecules; a pandas DataFrame; or the name of a data set that tensorflow-datasets has
            prepared. None means `mnist`, or, with a logged warning, `mnist-5k` if MNIST is not on disk and cannot be
            downloaded.
        data_dir: A folder, possibly read-only, with a subfolder for each named data set. The default is the
            environment variable `RPE_JAX_DATA_DIR`.
        validation_fraction: The share of each class's training examples that is held out for validation, unless
            the data has such a split.
        split_seed: Chooses those examples. The test split depends on neither argument.
        options: How to read your own data; the fields of `DataOptions`.

    Example:
        >>> data = load_dataset("mnist-5k")
        >>> len(data.train), len(data.validation), len(data.test)
        (3600, 400, 1000)
    """
    request = Request(options=data_options(options), split_seed=split_seed, validation_fraction=validation_fraction)
    dataset = loaded_by(functools.partial(load, cast(Any, name), data_dir), request)
    if request.options.resolution and dataset.reading.options.resolution is None:
        raise UsageError(
            "resolution is the size at which image files are read. To resize this data, give it to training."
        )
    return dataset


def load_for_training(
    name: Location | None,
    data_dir: Location | None,
    validation_fraction: float,
    options: dict[str, Any],
    *,
    patch_size: int | None = None,
    resizing: dict[str, Any] | None = None,
) -> Dataset:
    """As `load_dataset`, but only images heed the resolution. `patch_size` and `resizing` are as in `Request`."""
    request = Request(
        options=data_options(options),
        validation_fraction=validation_fraction,
        patch_size=patch_size,
        resizing=resizing or {},
    )
    return load(name, data_dir, request)


def load_again(
    schema: Schema, source: Location | None, data_dir: Location | None, validation_fraction: float
) -> Dataset:
    """Read the same files in the same way as when this schema was made, and log nothing."""
    with unlogged():
        return load(source, data_dir, Request.repeating(schema, validation_fraction))


def load(name: Location | None, data_dir: Location | None, request: Request) -> Dataset:
    """Load data by its name or its path."""
    if name is None or is_built_in(name):
        return _load_built_in(cast(str | None, name), _data_folder(data_dir), request)
    if is_data_frame(name):
        return read_dataset(DataFrameTable(name), request)
    path = locate(name, data_dir)
    request = dataclasses.replace(request, source=str(path))
    published = published_in(path)
    if published is not None:
        chosen, folder = published
        require_effect(request.options, ("fold",), chosen)
        return _with_validation(chosen, cast(Published, DATASETS[chosen].load).read(folder), request)
    return read_dataset(open_reader(path, request.options), request)


def built_in_text(name: str, data_dir: Location | None) -> Reader:
    """Return the reader of a text in `DATASETS`."""
    reader = TextFiles(DATASETS[name].load(_data_folder(data_dir)))
    reader.name = name
    return reader


def is_built_in(name: Location) -> bool:
    return isinstance(name, str) and name in DATASETS


def locate(name: Location, data_dir: Location | None) -> Path:
    """Return the absolute path of data that is not in `DATASETS`."""
    if not isinstance(name, str | os.PathLike):
        raise UsageError(
            f"A data set is a name or a path, got a {type(name).__name__}. For arrays, use Dataset.from_arrays."
        )
    text = os.fspath(name)
    path = os.path.expanduser(text)  # noqa: PTH111
    if text and os.path.lexists(path):
        return Path(os.path.abspath(path))  # noqa: PTH100 - unlike resolve, it keeps a link's name
    prepared = find_tfds(text, _data_folder(data_dir))
    if prepared is not None:
        return prepared
    if text.startswith(PREFIX):
        raise UsageError(
            f"{text.removeprefix(PREFIX)} is not prepared in --data-dir, TFDS_DATA_DIR or ~/tensorflow_datasets. "
            "Prepare it with tfds.builder(NAME, file_format='array_record').download_and_prepare()."
        )
    if os.sep in text or "." in text:
        raise UsageError(f"There is no file or folder {text}.")
    raise UsageError(f"{unknown_name('data set', text, DATASETS)} There is no such path or prepared data set either.")


def _load_built_in(name: str | None, folder: Path | None, request: Request) -> Dataset:
    chosen = name or "mnist"
    if DATASETS[chosen].is_text:
        if request.options.test_fraction is not None or request.options.text_encoding is not None:
            raise UsageError(f"--test-fraction and --text-encoding do not apply to {chosen}. Leave them out.")
        return read_dataset(built_in_text(chosen, folder), dataclasses.replace(request, source=chosen))
    require_effect(request.options, ("fold",), chosen)
    try:
        splits = DATASETS[chosen].load(folder)
    except DownloadError as error:
        if name is not None:
            raise
        logger.warning("Using mnist-5k (5,000 digits) in place of the full MNIST. %s", error)
        chosen = "mnist-5k"
        splits = DATASETS[chosen].load(folder)
    return _with_validation(chosen, splits, dataclasses.replace(request, source=chosen))


def _with_validation(name: str, splits: tuple[Split, Split], request: Request) -> Dataset:
    train, test = splits
    published = np.repeat([TRAIN, TEST], [len(train), len(test)])
    roles = published.copy()
    if request.options.fold is not None:  # the folds are dealt from both published splits
        index, count = request.options.fold
        whole = Split(**{key: np.concatenate([own, test._arrays()[key]]) for key, own in train._arrays().items()})
        tested = stratified_kfold(whole.labels, count=count, seed=TEST_SEED) == index
        train, test = whole.take(~tested), whole.take(tested)
        roles = np.where(tested, TEST, TRAIN)
    held = hold_out(train.labels, fraction=request.validation_fraction, seed=request.split_seed)
    roles[np.flatnonzero(roles == TRAIN)[held]] = VALIDATION
    source = DATASETS[name]
    schema = request.schema()
    dataset = Dataset(name, train.take(~held), train.take(held), test, source.class_names, source.grid, reading=schema)
    vars(dataset)["_index"] = ExampleIndex(Collection(None, roles=published), roles)
    return dataset


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """For reading data again, when all that there is to say of it has been said."""

    def refuse(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(refuse)
    try:
        yield
    finally:
        logger.removeFilter(refuse)


def _data_folder(data_dir: str | os.PathLike[str] | None) -> Path | None:
    origin = ""
    if data_dir is None:
        data_dir = os.environ.get("RPE_JAX_DATA_DIR")
        origin = " (from RPE_JAX_DATA_DIR)"
        if not data_dir:
            return None
    # Unlike their pathlib twins, these never raise: an unknown ~user or a closed parent is just not found.
    folder = Path(os.path.expanduser(data_dir)).absolute()  # noqa: PTH111
    if not os.path.isdir(folder):  # noqa: PTH112
        fault = "is not a folder" if os.path.exists(folder) else "does not exist"  # noqa: PTH110
        raise UsageError(
            f"The data folder {folder}{origin} {fault}. "
            "Name the folder that holds mnist/, fashion-mnist/ or cifar10/, or name none to download them."
        )
    return folder
