"""Named sets of options, and their defaults in words for a command's help. docs/results.md lists what each reaches."""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rpe_jax._sizes import common_divisors, nearest_multiple, small_patch_size, suitable_size, volume_patch_size
from rpe_jax.data import (
    DATASETS,
    IMAGES,
    INPUT_KINDS,
    POINTS,
    TEXT,
    VOLUMES,
    Augmentation,
    Dataset,
    InputKind,
    Split,
    TokenSchema,
)
from rpe_jax.engine import steps_per_epoch
from rpe_jax.nn import ModelConfig, Options
from rpe_jax.training.options.plan import Plan


class PresetRequest(NamedTuple):
    """What a preset chooses for.

    Attributes:
        size: the sides that images or volumes will have.
        size_is_free: whether the user has chosen neither a resolution nor a patch size.
        given: the user's options, which will replace the preset's.
    """

    dataset: Dataset
    size: tuple[int, ...]
    size_is_free: bool
    given: Options


class Preset(NamedTuple):
    """A description, and the options for a data set.

    Attributes:
        by_architecture: further options for some architectures.
        resolution: the side of the images, which is needed before any are read.
        kinds: the kinds of input that it suits.
    """

    description: str
    options: Callable[[PresetRequest], Options]
    by_architecture: Mapping[str, Options] = {}
    resolution: int | None = None
    kinds: tuple[InputKind, ...] = INPUT_KINDS


_GREY: Options = {
    "patch_size": 7,
    "embed_dim": 64,
    "depth": 4,
    "num_heads": 4,
    "mlp_ratio": 2.0,
    "epochs": 5,
    "batch_size": 128,
    "optimizer": "muon",
    "learning_rate": 3e-3,
    "schedule": "cosine",
    "warmup": 0.1,
    "weight_decay": 0.01,
    "clip_norm": 1.0,
    "label_smoothing": 0.1,
}
_COLOUR: Options = _GREY | {"patch_size": 4, "embed_dim": 96, "num_heads": 3, "pool": "mean", "flip": True}
_POINTS: Options = _GREY | {"depth": 2, "pool": "mean", "warmup": 0.05, "label_smoothing": 0.0}
_TUNED: dict[str, Options] = {
    "mnist": _GREY | {"learning_rate": 6e-3, "crop_padding": 1},
    "mnist-5k": _GREY | {"epochs": 20, "learning_rate": 6e-3, "crop_padding": 1},
    "fashion-mnist": _GREY | {"learning_rate": 6e-3, "flip": True},
    "cifar10": _COLOUR | {"epochs": 7, "learning_rate": 5e-3},
    **dict.fromkeys(
        ("absolute-position", "relative-position", "points-3d", "irregular-times"),
        _GREY | {"depth": 2, "pool": "mean", "epochs": 10},
    ),
}


def _for_own_data(dataset: Dataset) -> Options:
    """Give a small data set smaller batches and more epochs, towards 600 steps."""
    examples = len(dataset.train)
    batch = min(128, max(8, 1 << (examples // 16).bit_length()))
    epochs = min(100, max(5, math.ceil(600 / max(1, examples // batch))))
    return _GREY | {"pool": "mean", "batch_size": batch, "epochs": epochs}


def _default_for_images(request: PresetRequest) -> Options:
    dataset = request.dataset
    shape = dataset.train.inputs.shape[1:]
    if dataset.make_task().per_pixel:
        return _segmentation(request)
    if dataset.name in _TUNED and DATASETS[dataset.name].image_shape in (None, shape):
        if request.size == shape[:2]:
            return _TUNED[dataset.name]
        return _TUNED[dataset.name] | {"patch_size": small_patch_size(*request.size)}
    # Few patch sizes may divide the images, which would leave thousands of tokens or only one.
    size = suitable_size(*request.size) if request.size_is_free else request.size
    return _for_own_data(dataset) | {"img_size": size, "patch_size": small_patch_size(*size)}


def _slight_shift(dataset: Dataset) -> int:
    if dataset.make_task().per_token:  # patches would leave their targets behind
        return 0
    return min(dataset.train.inputs.shape[-3:-1]) // 12


def _segmentation(request: PresetRequest) -> Options:
    """Convolutions make about 200 tokens. Shifts are safe, since they move the masks too."""
    wanted = 2 ** max(1, round(math.log2(math.sqrt(math.prod(request.size) / 192))))
    size = nearest_multiple(request.size, wanted) if request.size_is_free else request.size
    return _GREY | {
        "img_size": size,
        "patch_size": min(common_divisors(size), key=lambda side: abs(math.log(side / wanted))),
        "stem": "residual",
        "depth": 3,
        "pool": "mean",
        "epochs": _length_of_training(len(request.dataset.train), 1000)["epochs"],
        "batch_size": 8,
        "learning_rate": 6e-3,
        "label_smoothing": 0.0,
        "crop_padding": _slight_shift(request.dataset),
    }


def _default_for_volumes(request: PresetRequest) -> Options:
    size = request.size
    patch = volume_patch_size(size, tokens=256)
    if request.size_is_free:
        size = nearest_multiple(size, patch)
    else:
        patch = tuple(math.gcd(length, side) for length, side in zip(size, patch, strict=True))
    options = _POINTS | {"img_size": size, "patch_size": patch, "stem": "conv", "learning_rate": 5e-3}
    options |= _length_of_training(len(request.dataset.train), 1500)
    options["crop_padding"] = _slight_shift(request.dataset)
    if request.dataset.make_task().per_pixel:
        options["batch_size"] = 8
    return options


def _length_of_training(examples: int, effort: float) -> Options:
    """Batches grow, and epochs shrink, with the root of the examples: ten times the data takes three times as long."""
    root = math.sqrt(examples)
    batch = min(128, max(8, 1 << (int(root).bit_length() - 1)))
    return {"batch_size": batch, "epochs": min(100, max(3, round(effort / root)))}


def _wavelengths(train: Split) -> Options:
    """Keep the longest wavelength above the extent of a typical example."""
    assert train.positions is not None
    extents = [np.ptp(train.positions[row, :length], axis=0).max() for row, length in enumerate(train.lengths[:256])]
    return {"rotary_defaults": f"base={max(10.0, float(np.median(extents))):.2g}"}


def _series(request: PresetRequest) -> Options:
    """Convolutions make 32 to 64 tokens of a typical series, unless it has fewer steps or a target for each."""
    train = request.dataset.train
    patch = 1 << max(0, (int(np.median(train.lengths)) // 32).bit_length() - 1)
    if request.dataset.make_task().per_token:
        patch = 1
    options = _POINTS | {"series_patch": patch, "label_smoothing": 0.1}
    return options | _length_of_training(len(train), 900) | _wavelengths(train)


def _records(request: PresetRequest) -> Options:
    train = request.dataset.train
    return _POINTS | {"learning_rate": 2e-3} | _length_of_training(len(train), 400) | _wavelengths(train)


def _molecules(request: PresetRequest) -> Options:
    """A class token is in sight of every atom at no distance, so attention can count neighbours against it."""
    dataset = request.dataset
    options = _POINTS | _length_of_training(len(dataset.train), 2800)
    if request.given.get("architecture", "vit") == "vit":  # the others have an encoding that suits their mixers
        options["encoding"] = "distance"
    return options | {
        "depth": 4,
        "pool": "class",
        "mean_beside_class": not dataset.make_task().per_token,
        "learning_rate": 5e-3,
        "rotate": True,
        "rotary_defaults": "wavelengths=(1.5,15)",
    }


def _default_for_points(request: PresetRequest) -> Options:
    dataset = request.dataset
    if dataset.name in _TUNED and DATASETS[dataset.name].image_shape is None:
        return _TUNED[dataset.name]
    assert isinstance(dataset.reading, TokenSchema)
    if dataset.reading.geometric:
        return _molecules(request)
    if dataset.reading.sampled:
        return _series(request)
    if dataset.reading.gaps:
        return _records(request)
    options = _for_own_data(dataset)
    assert dataset.train.positions is not None
    width = float(np.median(np.ptp(dataset.train.positions[:256], axis=1).max(axis=1)))
    if width > 60:  # the longest wavelength must cover an example
        options["rotary_defaults"] = f"base={width:.2g}"
    return options


_TEXT: Options = {
    "embed_dim": 128,
    "depth": 4,
    "num_heads": 4,
    "mlp_ratio": 4.0,
    "rotary_defaults": "base=10000",
    "optimizer": "muon",
    "learning_rate": 3e-3,
    "schedule": "cosine",
    "warmup": 0.05,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
}
_TEXT_TOKENS_A_STEP = 2048
_TEXT_STEPS = 2000
_MOST_TEXT_EPOCHS = 10  # more would only learn a short text by heart


def _default_for_text(request: PresetRequest) -> Options:
    """Take about the same number of steps on any text. The user's epochs or steps replace that limit."""
    windows, context = request.dataset.train.inputs.shape
    given = request.given
    batch = max(1, min(_TEXT_TOKENS_A_STEP // context, windows // 32))
    options = _TEXT | {"batch_size": batch}
    if "epochs" in given:
        return options
    steps_an_epoch = steps_per_epoch(windows, given.get("batch_size", batch))
    steps = given.get("max_steps", min(_TEXT_STEPS, _MOST_TEXT_EPOCHS * steps_an_epoch))
    return options | {"epochs": math.ceil(steps / steps_an_epoch), "max_steps": steps}


def _default(request: PresetRequest) -> Options:
    by_kind = {
        IMAGES: _default_for_images,
        VOLUMES: _default_for_volumes,
        POINTS: _default_for_points,
        TEXT: _default_for_text,
    }
    return by_kind[request.dataset.train.kind](request)


def _reference(request: PresetRequest) -> Options:
    train = request.dataset.train
    has_patches = train.kind.image_size(train.inputs.shape[1:]) is not None
    colour = has_patches and train.inputs.shape[-1] > 1
    options = {
        "embed_dim": 192 if colour else 128,
        "depth": 4,
        "num_heads": 4,
        "mlp_ratio": 4.0,
        "pool": "class",
        "share_encoding": True,
        "rotary_defaults": "learned=true,base=10000,scope=model",
        "epochs": 1 if colour else 2,
        "batch_size": 128,
        "optimizer": "adamw",
        "learning_rate": 3e-4,
        "schedule": "constant",
        "weight_decay": 0.01,
    }
    if has_patches:
        options |= {"patch_size": 4 if colour else 7, "positions": "raster"}
    return options


_KAT_CIFAR: Options = {
    "architecture": "kat",
    "encoding": "learned(table=axial)",
    "patch_size": 16,
    "embed_dim": 768,
    "depth": 12,
    "num_heads": 12,
    "mlp_ratio": 4.0,
    "dropout": 0.1,
    "epochs": 10,
    "batch_size": 64,
    "optimizer": "adamw",
    "learning_rate": 3e-4,
    "schedule": "constant",
    "weight_decay": 0.01,
}
_BEST: Options = _COLOUR | {
    "stem": "pooling",
    "embed_dim": 256,
    "depth": 1,
    "num_heads": 4,
    "epochs": 12,
    "batch_size": 256,
    "learning_rate": 5e-3,
    "warmup": 0.05,
    "weight_decay": 0.2,
    "crop_padding": 2,
    "random_erasing": 0.25,
}


def _best(request: PresetRequest) -> Options:
    """Pool three times, or twice if the images' sides do not allow more."""
    if all(side % 8 == 0 for side in request.size):
        return _BEST | {"patch_size": 8}
    return _BEST | {"patch_size": 4}


PRESETS = {
    "default": Preset("a small ViT with Muon, tuned for each data set to train in minutes on a CPU", _default),
    "series": Preset(
        "for evenly sampled signals, and the default for .ts files: convolutions along time, then attention",
        _series,
        kinds=(POINTS,),
    ),
    "records": Preset(
        "for sparse measurements at uneven times, and the default for data with missing values",
        _records,
        kinds=(POINTS,),
    ),
    "molecules": Preset(
        "for points in space, and the default for .xyz files: the distance encoding, and random rotations",
        _molecules,
        kinds=(POINTS,),
    ),
    "reference": Preset(
        "a plain ViT with AdamW at a constant rate, easy to repeat in PyTorch", _reference, kinds=(IMAGES, POINTS)
    ),
    "kat-cifar": Preset(
        "a KAT of 86 million parameters on images resized to 224 pixels, for a GPU",
        lambda request: _KAT_CIFAR,
        {"kat": {"channel_mixer": "gr-kan(groups=4,order=(3,3),share=none)"}},
        resolution=224,
        kinds=(IMAGES,),
    ),
    "best": Preset(
        "the most accurate on CIFAR-10 within an hour on two CPU cores: a pooling stem under a small ViT",
        _best,
        {"mixed": {"depth": 2}},  # a block of each of its mixers
        resolution=32,
        kinds=(IMAGES,),
    ),
}


def described_defaults() -> dict[str, str]:
    """Describe each option by the default preset's values or, where that sets none, by its part's own."""
    descriptions = {}
    for part in (Plan, ModelConfig, Augmentation):
        for field in dataclasses.fields(part):
            if field.default not in (None, dataclasses.MISSING):
                descriptions[field.name] = str(field.default)
    examples = {"mnist": _TUNED["mnist"], "cifar10": _TUNED["cifar10"], "text": _TEXT}
    for name in set().union(*examples.values()):
        data_by_value = collections.defaultdict(list)
        for data, options in examples.items():
            if name in options:
                data_by_value[options[name]].append(data)
        parts = []
        for value, data in data_by_value.items():
            parts.append(str(value) if len(data) == len(examples) else f"{value} on {' and '.join(data)}")
        descriptions[name] = ", ".join(parts)
    return descriptions
