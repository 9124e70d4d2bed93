"""Writing predicted masks: a PNG file with a palette for an image, and an `.npy` file for a volume."""

import io
import itertools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rpe_jax._errors import UsageError
from rpe_jax._files import make_folder, user_path, write_atomically
from rpe_jax._text import csv_text
from rpe_jax.data import ImageSchema, colour_of, has_colours
from rpe_jax.tasks import class_colours

_CLASS_LIST = "predicted-classes.csv"


def _is_free(folder: Path) -> bool:
    """A prediction that was refused may have left its list of classes."""
    return not folder.exists() or (folder.is_dir() and all(path.name == _CLASS_LIST for path in folder.iterdir()))


def free_folder(stem: Path) -> Path:
    """Return this folder, or the first with a number after its name, that has no masks."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(2))
    return next(filter(_is_free, itertools.chain([stem], numbered)))


class MaskWriter:
    """Writes masks with the values, or the colours, that those of training had."""

    def __init__(self, folder: str | os.PathLike[str], schema: ImageSchema, names: tuple[str, ...]) -> None:
        self.folder = user_path(folder)
        if not _is_free(self.folder):
            raise UsageError(f"{self.folder} is not empty, and masks replace no file. Choose a new folder with --out.")
        code_of = {name: code for code, name in reversed(schema.legend)}
        codes = [code_of.get(name, index) for index, name in enumerate(names)]
        self.values = np.array(codes)
        colours = class_colours(len(names))
        if has_colours(codes):
            self.values = np.arange(len(names))
            colours = np.array([list(colour_of(code)) for code in codes], np.uint8)
        elif schema.palette is not None:
            colours = np.frombuffer(bytes.fromhex(schema.palette).ljust(768, b"\0"), np.uint8).reshape(-1, 3)
            colours = colours[self.values % 256]
        self.palette = np.zeros((256, 3), np.uint8)
        self.palette[self.values % 256] = colours
        self.taken: set[str] = set()
        make_folder(self.folder)
        columns = zip(names, self.values.tolist(), colours, strict=True)
        rows = [
            {"name": name, "value": value, "colour": "#" + colour.tobytes().hex()} for name, value, colour in columns
        ]
        write_atomically(self.folder / _CLASS_LIST, csv_text(rows))

    def write(self, prediction: dict[str, Any]) -> dict[str, Any]:
        """Return the prediction, with the path of its mask in place of the array."""
        values = self.values.astype(np.min_scalar_type(self.values.max()))[prediction["mask"]]
        content = io.BytesIO()
        if values.ndim == 2 and values.itemsize <= 2:
            ending = "png"
            image = Image.fromarray(values)
            if values.dtype == np.uint8:
                image.putpalette(self.palette.tobytes())
            image.save(content, "PNG")
        else:
            ending = "npy"
            np.save(content, values)
        path = self.folder / f"{self._new_name(prediction)}.{ending}"
        write_atomically(path, content.getvalue())
        return prediction | {"mask": str(path)}

    def _new_name(self, prediction: dict[str, Any]) -> str:
        """Name a mask after its file and its example. Images of one name in several folders get a number each."""
        parts = [Path(prediction["file"]).stem] if "file" in prediction else []
        if "example" in prediction:
            parts.append(re.sub(r"\W+", "-", str(prediction["example"])))
        name = stem = "-".join(parts)
        number = 1
        while name.casefold() in self.taken:
            number += 1
            name = f"{stem}-{number}"
        self.taken.add(name.casefold())
        return name
