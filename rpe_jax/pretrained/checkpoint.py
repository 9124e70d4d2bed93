"""A checkpoint before its weights are read: its files, its model, its tensors' names and its preprocessing."""

import dataclasses
import functools
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from rpe_jax._errors import UsageError, require_extra
from rpe_jax._files import reading
from rpe_jax.nn import ModelConfig

Size = tuple[int, ...]
Kernel = Literal["bilinear", "bicubic"]
_KERNELS: dict[Image.Resampling, Kernel] = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
QKV = ("query", "key", "value")
_OFFLINE = "Without a network, download the model elsewhere and give its folder."


class TensorNames(NamedTuple):
    """Names without their ".weight" or ".bias". Those from `qkv` on follow a block's name.

    Where a tuple has one name for several layers, that tensor holds them one after another.
    """

    stem: str
    class_token: str
    registers: str
    table: str | None
    norm: str
    heads: tuple[str, ...]
    block: str
    qkv: tuple[str, ...]
    output: str
    norms: tuple[str, str]
    scales: tuple[str, str]
    mlp: tuple[str, str]
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    gated_down: str = "mlp.down_proj"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resizing:
    """The exact steps.

    Attributes:
        mode: images "keep" their size before the crop, or "stretch" to `size`, or keep their shape and just "cover"
            it. Under "shortest-edge" it is a square, which they cover with their longer side rounded down.
        filter: Pillow's.
        crop: the size that is cut from the centre. A smaller image is padded with black.
        margin: who rounds the crop's start: Transformers' processors for Pillow or for tensors, or timm's torchvision.
        in_floats: whether resized pixels are kept as floats, and not rounded to bytes.
        refused: a setting of the checkpoint's that these steps do not follow, so that they must not be used.
    """

    mode: Literal["keep", "stretch", "cover", "shortest-edge"] = "keep"
    size: Size = (0, 0)
    filter: Image.Resampling
    crop: Size | None = None
    margin: Literal["pillow", "tensor", "torchvision"] = "pillow"
    in_floats: bool = False
    refused: str | None = None

    def apply(self, image: Image.Image) -> np.ndarray:
        """Return the pixels, `[height, width, channels]`, on the scale of bytes."""
        height, width = self._size_before_crop(image.height, image.width)
        bands = image.split()
        if self.in_floats:
            bands = [band.convert("F") for band in bands]
        bands = [band.resize((width, height), self.filter) for band in bands]
        if self.crop is not None:
            top = self._crop_start(height - self.crop[0])
            left = self._crop_start(width - self.crop[1])
            bands = [band.crop((left, top, left + self.crop[1], top + self.crop[0])) for band in bands]
        return np.stack(list(map(np.asarray, bands)), axis=-1)

    def summary(self, model_size: Size) -> tuple[Size, Kernel, float | None]:
        """Return the nearest size, kernel and crop of `PretrainedInfo`. `obstacle_to_training` says what is lost."""
        kernel = _KERNELS.get(self.filter, "bicubic")
        if self.crop is None:
            return self.size if self.mode == "stretch" else model_size, kernel, None
        if self.mode == "cover" or (self.mode == "shortest-edge" and self.crop[0] == self.crop[1]):
            return self.crop, kernel, self.crop[0] / self.size[0]
        return self.crop, kernel, None

    def obstacle_to_training(self) -> str | None:
        """Name the setting that `summary` cannot describe."""
        if self.refused is not None:
            return self.refused
        if self.filter not in _KERNELS:
            return f"the filter {self.filter.name.lower()} (resample={self.filter.value})"
        if self.mode == "keep":
            return "do_resize=false"
        if self.mode == "stretch":
            if self.crop in (None, self.size):
                return None
            return "a size that stretches images, before a crop of another size"
        if self.crop is None:
            return "shortest_edge without a crop, which gives each image a size of its own"
        *_, share = self.summary(self.crop)
        if share is None:
            return "shortest_edge with a crop_size that is not square"
        if share > 1:
            return "a crop_size that is larger than the resized image"
        return None

    def _size_before_crop(self, height: int, width: int) -> Size:
        if self.mode == "shortest-edge":
            return int(self.size[0] * height / min(height, width)), int(self.size[0] * width / min(height, width))
        if self.mode == "cover":
            ratio = min(height / self.size[0], width / self.size[1])
            return round(height / ratio), round(width / ratio)
        return self.size if self.mode == "stretch" else (height, width)

    def _crop_start(self, excess: int) -> int:
        if self.margin == "pillow":
            return excess // 2
        if self.margin == "tensor" or excess < 0:
            return int(excess / 2)
        return round(excess / 2)


class WeightLayout(NamedTuple):
    """How a model's weights lie in its files.

    Attributes:
        namings: the sets of names that the tensors may have.
        hidden: the channels inside a block's MLP.
        swiglu: whether that MLP is gated.
        unbiased: our names for the dense layers that have no bias.
        table_prefix: the rows for class and register tokens that the table of positions begins with.
    """

    namings: tuple[TensorNames, ...]
    hidden: int
    swiglu: bool = False
    unbiased: tuple[str, ...] = ()
    table_prefix: int = 1


class Processor(NamedTuple):
    """A checkpoint's preprocessing. The mean and the deviation are for pixels from 0 to 255.

    They are not `stated` if the checkpoint has no file for them, and are then only the usual ones of its family.
    """

    resizing: Resizing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stated: bool = True


class HubCheckpoint(NamedTuple):
    """A checkpoint without its weights."""

    config: ModelConfig
    class_names: tuple[str, ...]
    stored: WeightLayout
    processor: Processor


def fetch(name: str, file: str) -> Path | None:
    """One file of a folder, or of a model `OWNER/NAME[@REVISION]`. None if the model has no such file."""
    if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 - pathlib's raise at odd names
        return Path(folder, file) if Path(folder, file).is_file() else None
    if os.path.lexists(folder):
        raise UsageError(f"{name} is not a folder. Name the one that holds config.json and model.safetensors.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise UsageError(f"There is no folder {name}, and it is not a name such as facebook/dinov2-small either.")
    require_extra("huggingface_hub", "hub")
    return _download(name, file)


@functools.cache
def _download(name: str, file: str) -> Path | None:
    """Once a process, so that a run asks the Hub once, and never sees two versions of a file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    model, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(model, file, revision=revision or None))
    except Exception as error:  # the Hub's HTTP client has errors of its own
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_offline:
            return None
        unknown = errors.RepositoryNotFoundError | errors.RevisionNotFoundError | errors.HFValidationError
        response = getattr(error.__cause__ if is_offline else error, "response", None)
        if isinstance(error, unknown) or getattr(response, "status_code", None) in (401, 403, 404):
            raise UsageError(
                f"There is no folder {name}, and the Hugging Face Hub has no such model that you may read. Check the "
                "name, as in facebook/dinov2-small. A private or gated model needs `hf auth login`."
            ) from error
        if not is_offline:
            reason = (str(error).splitlines() or [type(error).__name__])[0]
            raise UsageError(f"{file} of {name} could not be downloaded: {reason}. {_OFFLINE}") from error
        if not isinstance(try_to_load_from_cache(model, file, revision=revision or None), str | None):
            return None  # the cache knows that there is no such file
        raise UsageError(
            f"There is no folder {name}, its {file} is not in the cache, and the Hub cannot be reached. {_OFFLINE}"
        ) from error


def fetch_json(name: str, file: str) -> dict[str, Any] | None:
    if (path := fetch(name, file)) is None:
        return None
    with reading(path, "Replace it with a complete copy."):
        return dict(json.loads(path.read_bytes()))
