"""Arrays in, arrays out. Everything here needs only JAX, and is safe under `jit`, `vmap` and `grad`."""

from rpe_jax.functional.alibi import alibi_slopes
from rpe_jax.functional.augmentation import augment_positions
from rpe_jax.functional.cayley import cayley_apply, cayley_transform
from rpe_jax.functional.layout import convert_layout
from rpe_jax.functional.positions import Positions, as_positions, grid_positions
from rpe_jax.functional.rational import rational
from rpe_jax.functional.reflection import apply_reflection_rope, householder_2d
from rpe_jax.functional.rotary import apply_rope
from rpe_jax.functional.skew import build_skew_symmetric, build_sparse_skew_symmetric, make_sparse_mask

__all__ = [
    "Positions",
    "alibi_slopes",
    "apply_reflection_rope",
    "apply_rope",
    "as_positions",
    "augment_positions",
    "build_skew_symmetric",
    "build_sparse_skew_symmetric",
    "cayley_apply",
    "cayley_transform",
    "convert_layout",
    "grid_positions",
    "householder_2d",
    "make_sparse_mask",
    "rational",
]
