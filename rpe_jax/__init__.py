"""Correct, fast positional encodings for JAX.

This namespace needs only JAX. Flax modules are in `rpe_jax.nn`, and training is in `rpe_jax.training`; they
load on first use.
"""

import importlib
from types import ModuleType

from rpe_jax._errors import UsageError
from rpe_jax.encodings import Dims, Encoding, chain, encoding, encoding_names
from rpe_jax.functional import (
    Positions,
    alibi_slopes,
    apply_reflection_rope,
    apply_rope,
    as_positions,
    augment_positions,
    build_skew_symmetric,
    build_sparse_skew_symmetric,
    cayley_apply,
    cayley_transform,
    convert_layout,
    grid_positions,
    householder_2d,
    make_sparse_mask,
)
from rpe_jax.testing import check_encoding

__version__ = "0.1.0"

__all__ = [
    "Dims",
    "Encoding",
    "Positions",
    "UsageError",
    "alibi_slopes",
    "apply_reflection_rope",
    "apply_rope",
    "as_positions",
    "augment_positions",
    "build_skew_symmetric",
    "build_sparse_skew_symmetric",
    "cayley_apply",
    "cayley_transform",
    "chain",
    "check_encoding",
    "convert_layout",
    "encoding",
    "encoding_names",
    "grid_positions",
    "householder_2d",
    "make_sparse_mask",
]

_SUBPACKAGES = ("data", "diagnostics", "nn", "pretrained", "study", "training")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
