"""Loading a data set by name."""

import logging
import numbers
import os
from pathlib import Path

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.data.dataset import Dataset
from rpe_jax.data.download import DownloadError
from rpe_jax.data.sources import DATASETS
from rpe_jax.data.stratify import hold_out

logger = logging.getLogger("rpe_jax")


def load_dataset(
    name: str | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    validation_fraction: float = 0.1,
    split_seed: int = 0,
) -> Dataset:
    """Load a data set from the data folder if it is there, else from the cache or by a verified download.

    Args:
        name: A name in `DATASETS`, which is never replaced by another. None means `mnist`, or, with a logged
            warning, `mnist-5k` if MNIST is not on disk and cannot be downloaded.
        data_dir: A folder, possibly read-only, with a subfolder for each data set. The default is the
            environment variable `RPE_JAX_DATA_DIR`.
        validation_fraction: The share of each class's training examples that is held out for validation.
        split_seed: Chooses those examples. The test split depends on neither argument.

    Example:
        >>> data = load_dataset("mnist-5k")
        >>> len(data.train), len(data.validation), len(data.test)
        (3600, 400, 1000)
    """
    if name is not None and name not in DATASETS and isinstance(name, str | os.PathLike) and os.path.lexists(name):
        raise UsageError(
            f"{name} is a path, but a data set is chosen by name: {', '.join(DATASETS)}. "
            "Give the folder that holds its files as --data-dir, or data_dir in Python."
        )
    if name is not None:
        require_choice("data set", name, DATASETS)
    if not isinstance(validation_fraction, numbers.Real) or not 0 <= float(validation_fraction) < 1:
        raise UsageError(
            f"validation_fraction must be at least 0 and less than 1, got {validation_fraction!r}. "
            "To hold out 10% of the training examples, pass 0.1."
        )
    if not isinstance(split_seed, numbers.Integral):
        raise UsageError(f"split_seed must be a whole number, got {split_seed!r}.")
    folder = _data_folder(data_dir)

    chosen = name or "mnist"
    try:
        train, test = DATASETS[chosen].load(folder)
    except DownloadError as error:
        if name is not None:
            raise
        logger.warning("Using mnist-5k (5,000 digits) in place of the full MNIST. %s", error)
        chosen = "mnist-5k"
        train, test = DATASETS[chosen].load(folder)
    held = hold_out(train.labels, fraction=float(validation_fraction), seed=int(split_seed))
    source = DATASETS[chosen]
    return Dataset(chosen, train.take(~held), train.take(held), test, source.class_names, source.grid)


def _data_folder(data_dir: str | os.PathLike[str] | None) -> Path | None:
    origin = ""
    if data_dir is None:
        data_dir, origin = os.environ.get("RPE_JAX_DATA_DIR"), " (from RPE_JAX_DATA_DIR)"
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
