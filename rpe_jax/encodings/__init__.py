"""Positional encodings as frozen dataclasses with explicit parameters. They need only JAX."""

from rpe_jax.encodings.absolute import Continuous, Learned, Multiplicative, Rotational, Sinusoidal
from rpe_jax.encodings.biases import T5, ALiBi, Distance, RelativeBias, Shaw
from rpe_jax.encodings.composition import Chain
from rpe_jax.encodings.composition import join as join
from rpe_jax.encodings.composition import parts_of as parts_of
from rpe_jax.encodings.interface import HOOKS as HOOKS
from rpe_jax.encodings.interface import Dims, Encoding, Folded, NoEncoding
from rpe_jax.encodings.interface import Hook as Hook
from rpe_jax.encodings.interface import Params as Params
from rpe_jax.encodings.names import ENCODINGS as ENCODINGS
from rpe_jax.encodings.names import build_named as build_named
from rpe_jax.encodings.names import chain, encoding, encoding_names
from rpe_jax.encodings.names import named_modules as named_modules
from rpe_jax.encodings.names import resolve_encoding as resolve_encoding
from rpe_jax.encodings.porting.conversion import cayley_form as cayley_form
from rpe_jax.encodings.porting.conversion import to_cayley
from rpe_jax.encodings.porting.reading import from_transformers
from rpe_jax.encodings.rotary.base import Rotary
from rpe_jax.encodings.rotary.lie import ComRoPE, LieRE
from rpe_jax.encodings.rotary.rope import FrequencyRotary as FrequencyRotary
from rpe_jax.encodings.rotary.rope import GoldenGate, RoPE, RoPEMixed
from rpe_jax.encodings.rotary.string import Cayley, Circulant, Householder, Reflection, SparseCayley
from rpe_jax.encodings.spec import format_part as format_part
from rpe_jax.encodings.spec import parse_spec as parse_spec

__all__ = [
    "T5",
    "ALiBi",
    "Cayley",
    "Chain",
    "Circulant",
    "ComRoPE",
    "Continuous",
    "Dims",
    "Distance",
    "Encoding",
    "Folded",
    "GoldenGate",
    "Householder",
    "Learned",
    "LieRE",
    "Multiplicative",
    "NoEncoding",
    "Reflection",
    "RelativeBias",
    "RoPE",
    "RoPEMixed",
    "Rotary",
    "Rotational",
    "Shaw",
    "Sinusoidal",
    "SparseCayley",
    "chain",
    "encoding",
    "encoding_names",
    "from_transformers",
    "to_cayley",
]
