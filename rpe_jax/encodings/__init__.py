"""Positional encodings as frozen dataclasses with explicit parameters. They need only JAX."""

from rpe_jax.encodings.cayley import Cayley, SparseCayley
from rpe_jax.encodings.composition import Chain
from rpe_jax.encodings.dims import Dims
from rpe_jax.encodings.interface import Encoding, Folded, NoEncoding
from rpe_jax.encodings.names import chain, encoding, encoding_names
from rpe_jax.encodings.reflection import Reflection
from rpe_jax.encodings.rope import RoPE, RoPEMixed
from rpe_jax.encodings.rotary import Rotary

__all__ = [
    "Cayley",
    "Chain",
    "Dims",
    "Encoding",
    "Folded",
    "NoEncoding",
    "Reflection",
    "RoPE",
    "RoPEMixed",
    "Rotary",
    "SparseCayley",
    "chain",
    "encoding",
    "encoding_names",
]
