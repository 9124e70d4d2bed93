"""Flax NNX modules: encodings for your own model, and one transformer built from a stem and mixers."""

from rpe_jax.nn.architectures import create_experimental_vit
from rpe_jax.nn.attention_fn import PositionalAttention, call_with_positions
from rpe_jax.nn.block import TransformerEncoderBlock
from rpe_jax.nn.config import ModelConfig
from rpe_jax.nn.model import VisionTransformer
from rpe_jax.nn.positional import (
    CayleyStringPE,
    EncodingParam,
    PositionalModule,
    ReflectionStringPE,
    RoPEPositionalModule,
    SparseCayleyStringPE,
)
from rpe_jax.nn.stems import PatchEmbedding
from rpe_jax.nn.token_mixers.softmax import MultiHeadSelfAttention

__all__ = [
    "CayleyStringPE",
    "EncodingParam",
    "ModelConfig",
    "MultiHeadSelfAttention",
    "PatchEmbedding",
    "PositionalAttention",
    "PositionalModule",
    "ReflectionStringPE",
    "RoPEPositionalModule",
    "SparseCayleyStringPE",
    "TransformerEncoderBlock",
    "VisionTransformer",
    "call_with_positions",
    "create_experimental_vit",
]
