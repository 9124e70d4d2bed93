"""Image classification sets that tensorflow-datasets has prepared as array records. TensorFlow is not needed."""

import contextlib
import hashlib
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rpe_jax._errors import UsageError
from rpe_jax._names import natural_order
from rpe_jax._text import format_list
from rpe_jax.data.images.decoding import Decoder
from rpe_jax.data.images.files import ImageFile
from rpe_jax.data.options import SPLIT_OPTIONS, DataOptions, require_effect
from rpe_jax.data.readers.cache import file_stamp
from rpe_jax.data.readers.reader import Collection, Reader, role_of
from rpe_jax.data.schema import ImageSchema, Request, Schema, require_schema
from rpe_jax.tasks import RawLabels

logger = logging.getLogger("rpe_jax")
_INFO = "dataset_info.json"
PREFIX = "tfds:"


def find_tfds(name: str, data_dir: Path | None) -> Path | None:
    """Return the folder of `NAME[/CONFIG][:VERSION]`, in the data folder or in that of tensorflow-datasets."""
    parts = re.fullmatch(r"(\w+(?:/\w[\w.-]*)?)(?::(\d+\.\d+\.\d+))?", name.removeprefix(PREFIX))
    if parts is None:
        return None
    own = Path(os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))  # noqa: PTH111
    found = (_newest_version(root / parts[1], parts[2]) for root in (data_dir, own) if root is not None)
    return next(filter(None, found), None)


def _newest_version(folder: Path, version: str | None = None) -> Path | None:
    """Return the folder with the records, at or below that of a data set or of one of its configurations."""
    if os.path.isfile(folder / _INFO) and os.path.isfile(folder / "features.json"):  # noqa: PTH113 - never raises
        return folder
    pattern = version or "[0-9]*.[0-9]*.[0-9]*"
    found = [path.parent for depth in ("", "*/") for path in folder.glob(f"{depth}{pattern}/{_INFO}")]
    found = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    configs = sorted({path.parent.name for path in found})
    if len(configs) > 1:
        raise UsageError(f"{folder} holds several prepared data sets. Add one to its name: /{', /'.join(configs)}.")
    return max(found, key=lambda path: natural_order(path.name), default=None)


class TfdsFolder(Reader):
    """A prepared data set's train, validation and test splits. Examples whose labels are withheld are left out.

    The records of all `splits` are counted one after another, and `owners` has each one's index in those.
    """

    @classmethod
    def recognises(cls, path: Path, options: DataOptions) -> bool:
        return path.is_dir() and _newest_version(path) is not None

    def __init__(self, path: Path) -> None:
        super().__init__(_newest_version(path) or path)
        with self._naming_errors():
            info = json.loads((self.path / _INFO).read_bytes())
            self.name = "/".join(filter(None, (info.get("name"), info.get("configName")))) or self.name
            stored_as = info.get("fileFormat", "tfrecord")
            if stored_as != "array_record":
                raise UsageError(
                    f"{self.path} is stored as {stored_as}, and only array records can be read without TensorFlow. "
                    "Prepare it with tfds.builder(NAME, file_format='array_record').download_and_prepare(), in another "
                    "data folder."
                )
            self._open_records()

    def infer(self, request: Request) -> Schema:
        require_effect(request.options, ("skip_unreadable", *SPLIT_OPTIONS), "images")
        with self._naming_errors():
            return self.decoder.infer(request)

    def read(self, schema: Schema, *, labelled: bool = True) -> Collection:
        require_effect(DataOptions(task=schema.options.task), (), "images")
        with self._naming_errors():
            decoded = self.decoder.read(require_schema(schema, ImageSchema, self.path), str(self.path))
        known = np.flatnonzero(decoded.labels >= 0)
        if len(known) < len(decoded.labels):
            logger.warning(f"{len(decoded.labels) - len(known):,} examples have no label, and are left out.")
        roles = np.array([role_of(name) for name in self.splits])[self.owners[decoded.rows[known]]]
        labels = RawLabels({str(self.path): decoded.labels[known]}, self.class_names)
        return Collection(decoded.pixels.select(known), labels, roles)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, MemoryError):
            raise
        except Exception as error:  # the library and its record reader raise many kinds, ImportError off Linux
            raise UsageError(f"tensorflow-datasets cannot read {self.path}: {type(error).__name__}: {error}") from error

    def _open_records(self) -> None:
        import tensorflow_datasets

        tfds: Any = tensorflow_datasets
        builder = tfds.builder_from_directory(self.path)
        features = dict(builder.info.features.items())
        holds_tensors = "image" in features and not isinstance(features["image"], tfds.features.Image)
        self.image = "image" if holds_tensors else self._feature(builder.info, tfds.features.Image, "image")
        self.label = self._feature(builder.info, tfds.features.ClassLabel, "label")
        names = list(features[self.label].names)  # two of ImageNet's, for one, may be spelt alike
        self.class_names = tuple(name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names))

        others = [name for name in builder.info.splits if role_of(name) is None]
        usable = [name for name in builder.info.splits if name not in others]
        if not usable:
            raise UsageError(f"{self.path} has no train, validation or test split, only {format_list(others)}.")
        if others:
            logger.info("These splits are left out: %s.", format_list(others))
        self.splits = sorted(usable, key=lambda name: role_of(name) or 0)
        decoded = {self.label, self.image} if holds_tensors else {self.label}
        decoders = {name: tfds.decode.SkipDecoding() for name in features if name not in decoded}
        self.sources = [builder.as_data_source(split=name, decoders=decoders) for name in self.splits]
        counts = list(map(len, self.sources))
        self.owners = np.repeat(np.arange(len(counts)), counts)
        self.starts = np.cumsum([0, *counts])

        files = hashlib.shake_128(ascii([file_stamp(str(path)) for path in sorted(self.path.iterdir())]).encode())
        stamps = np.frombuffer(files.digest(8 * len(self.owners)), "<u8")
        self.decoder = Decoder(str(self.path), stamps, self._fetch, self._name)

    def _feature(self, info: Any, kind: type, usual: str) -> str:
        names = [name for name, feature in info.features.items() if isinstance(feature, kind)]
        supervised = [name for name in names if name in (info.supervised_keys or ())]
        chosen = supervised or [name for name in names if name == usual] or names
        if len(chosen) != 1:
            listing = format_list(info.features.keys(), 20)
            raise UsageError(f"{self.path} is not a set of images with one class each. It has {listing}.")
        return chosen[0]

    def _fetch(self, rows: np.ndarray) -> list[tuple[ImageFile, int]]:
        records = []
        for owner in np.unique(self.owners[rows]):
            keys = rows[self.owners[rows] == owner] - self.starts[owner]
            records += self.sources[owner].__getitems__(keys.tolist())
        return [(_as_file(record[self.image]), int(record[self.label])) for record in records]

    def _name(self, row: int) -> str:
        owner = self.owners[row]
        return f"record {row - self.starts[owner]} of {self.splits[owner]} in {self.path}"


def _as_file(stored: Any) -> io.BytesIO:
    """Return the image's own encoded bytes, or those of a bare array."""
    if not isinstance(stored, np.ndarray):
        return io.BytesIO(stored)
    if stored.ndim < 2:
        return io.BytesIO(stored.item())
    if stored.shape[2:] == (1,):
        stored = stored[..., 0]
    file = io.BytesIO()
    Image.fromarray(stored).save(file, "TIFF")
    return file
