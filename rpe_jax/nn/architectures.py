"""Architectures, each a named configuration of the one model."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx

from rpe_jax._errors import require_choice
from rpe_jax.nn.config import ModelConfig, with_listed_depth
from rpe_jax.nn.model import VisionTransformer

Options = dict[str, Any]


class Architecture(NamedTuple):
    """A description, and the `ModelConfig` options that make the architecture, its default encoding among them.

    `adapted` gives those that depend on the other options.
    """

    description: str
    options: Options
    adapted: Callable[[Options], Options] = lambda options: {}


def _two_thirds_fourier(options: Options) -> Options:
    depth = options.get("depth", ModelConfig.depth)
    first = round(2 * depth / 3)
    return {"token_mixer": ("fourier",) * first + ("mamba",) * (depth - first)}


def _even_windows(options: Options) -> Options:
    """Windows of 7 would leave slivers of an 8 x 8 grid."""
    sizes = {name: options[name] for name in ("img_size", "patch_size") if name in options}
    eight = options.get("stem") not in ("tokens", "ids") and ModelConfig(**sizes).dims.grid == (8, 8)
    return {"token_mixer": "elfatt(window=4)"} if eight else {}


def _convolve_only_planes(options: Options) -> Options:
    has_plane = options.get("stem") != "tokens" and np.size(options.get("img_size", 0)) < 3
    return {} if has_plane else {"token_mixer": "gla(convolution=false)"}


_RMS = {"norm": "rms", "norm_epsilon": 1e-5}
_SINE = "kan(basis=sine)"
ARCHITECTURES = {
    "vit": Architecture("softmax attention and an MLP", {"encoding": "cayley"}),
    "fourier": Architecture("FourierFormer's sinc kernel", {"token_mixer": "fourier", "encoding": "learned"}),
    "fnet": Architecture(
        "a Fourier transform in place of attention", {"token_mixer": "fnet", "pool": "mean", "encoding": "learned"}
    ),
    "linear": Architecture("linear attention", {"token_mixer": "linear", "pool": "mean", "encoding": "cayley"}),
    "elfatt": Architecture(
        "global linear heads beside softmax heads in windows",
        {"token_mixer": "elfatt", "pool": "mean", "encoding": "cayley"},
        _even_windows,
    ),
    "gla": Architecture(
        "ViG: gated linear attention in both directions",
        {"token_mixer": "gla", "channel_mixer": "swiglu", "pool": "mean", "encoding": "learned", **_RMS},
        _convolve_only_planes,
    ),
    "mamba": Architecture(
        "Vision Mamba: selective scans in both directions, and no MLP",
        {"token_mixer": "mamba", "channel_mixer": "none", "depth": 24, "encoding": "learned", **_RMS},
    ),
    "kan": Architecture(
        "softmax attention, with B-spline layers for all dense ones",
        {"token_mixer": "kan", "channel_mixer": "kan", "encoding": "cayley"},
    ),
    "sine-kan": Architecture(
        "softmax attention, with SineKAN layers for all dense ones",
        {"token_mixer": _SINE, "channel_mixer": _SINE, "encoding": "cayley"},
    ),
    "kat": Architecture(
        "softmax attention, with group-rational layers for the MLP", {"channel_mixer": "gr-kan", "encoding": "cayley"}
    ),
    "hybrid": Architecture(
        "convolutions in the stem, beside attention and in the MLP",
        {"stem": "conv", "token_mixer": "hybrid", "channel_mixer": "conv-mlp", "encoding": "cayley"},
    ),
    "mixed": Architecture(
        "a convolutional stem, FourierFormer blocks, then Mamba blocks",
        {"stem": "conv", "encoding": "sinusoidal"},
        _two_thirds_fourier,
    ),
}


def architecture_options(name: str, given: Options) -> Options:
    """The given options, and the architecture's for the rest."""
    require_choice("architecture", name, ARCHITECTURES)
    architecture, given = ARCHITECTURES[name], with_listed_depth(given)
    return architecture.options | architecture.adapted(given) | given


def create_experimental_vit(
    architecture_type: str = "vit", *, rngs: nnx.Rngs | None = None, **options: Any
) -> VisionTransformer:
    """Build a model by its architecture's name. Keywords are `ModelConfig`'s; `rngs` defaults to seed 0.

    Example:
        >>> create_experimental_vit("vit", img_size=32, num_classes=10, embed_dim=32, depth=1).config.dims.grid
        (8, 8)
    """
    options = architecture_options(architecture_type, options)
    return VisionTransformer(rngs=nnx.Rngs(0) if rngs is None else rngs, **options)


ExperimentalVisionTransformer = VisionTransformer


class _Named(VisionTransformer):
    _architecture: ClassVar[str]

    def __init__(self, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(rngs=rngs, **architecture_options(self._architecture, options))


class VisionMambaBackbone(_Named):
    """The `mamba` architecture. Keywords are `ModelConfig`'s; without any it is Vim-Tiny."""

    _architecture = "mamba"


class CNNTransformerHybrid(_Named):
    """The `hybrid` architecture. Keywords are `ModelConfig`'s."""

    _architecture = "hybrid"
