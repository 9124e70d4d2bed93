"""The table of file formats."""

from pathlib import Path

from rpe_jax.data.arrays.files import ArrayFile
from rpe_jax.data.fields.ts import TsFile
from rpe_jax.data.fields.xyz import XyzFiles
from rpe_jax.data.images.folders import ImageFolder
from rpe_jax.data.images.scenes import SceneFolder
from rpe_jax.data.images.tfds import TfdsFolder
from rpe_jax.data.options import DataOptions
from rpe_jax.data.readers.reader import Reader
from rpe_jax.data.tables.reader import TableFile, TableFolder
from rpe_jax.data.text.ids import IdFile
from rpe_jax.data.text.reader import TextFiles

# The first that recognises a path reads it.
FORMATS: tuple[type[Reader], ...] = (
    IdFile,
    ArrayFile,
    TfdsFolder,
    SceneFolder,
    TextFiles,
    TsFile,
    XyzFiles,
    TableFolder,
    TableFile,  # any other file but an image
    ImageFolder,  # any other folder
)


def open_reader(path: Path, options: DataOptions) -> Reader:
    """Return the reader for the data at a path."""
    return next(reader(path) for reader in FORMATS if reader.recognises(path, options))
