"""Flax NNX modules: encodings for your own model, and one transformer built from a stem and mixers.

The adapters for your own model need only Flax. The transformer and its parts load on first use.
"""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING, Any

from rpe_jax.nn.attention_fn import PositionalAttention, call_with_positions
from rpe_jax.nn.positional import (
    CayleyStringPE,
    EncodingParam,
    PositionalModule,
    ReflectionStringPE,
    RoPEPositionalModule,
    SparseCayleyStringPE,
)

if TYPE_CHECKING:
    from rpe_jax.nn._models import *

__all__ = [
    "GRKAN",
    "BidirectionalMamba",
    "CNNTransformerHybrid",
    "CayleyStringPE",
    "ConvStem",
    "EfficientLinearAttention",
    "EncodingParam",
    "ExperimentalVisionTransformer",
    "FNetBlock",
    "FourierAttention",
    "GatedLinearAttention",
    "HybridAttention",
    "KANAttention",
    "KANLinear",
    "LinearAttention",
    "ModelConfig",
    "MultiHeadSelfAttention",
    "PatchEmbedding",
    "PositionalAttention",
    "PositionalModule",
    "RationalFunction",
    "ReflectionStringPE",
    "RoPEPositionalModule",
    "SelectiveScan",
    "SineKAN",
    "SparseCayleyStringPE",
    "TransformerEncoderBlock",
    "VisionMambaBackbone",
    "VisionTransformer",
    "add_depth",
    "add_encoding",
    "call_with_positions",
    "convert_to_kat",
    "create_experimental_vit",
]


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        models = importlib.import_module("rpe_jax.nn._models")
        offered = globals() | vars(models)  # the import has added the submodules to the first
        if name in offered:
            return offered[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
