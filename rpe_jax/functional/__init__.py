"""Arrays in, arrays out. Everything here needs only JAX, and is safe under `jit`, `vmap` and `grad`."""

from rpe_jax.functional.linear_map import with_gradient as with_gradient
from rpe_jax.functional.orthogonal import apply_basis as apply_basis
from rpe_jax.functional.orthogonal import (
    build_skew_symmetric,
    build_sparse_skew_symmetric,
    cayley_apply,
    cayley_transform,
    make_sparse_mask,
)
from rpe_jax.functional.orthogonal import reflection_product as reflection_product
from rpe_jax.functional.orthogonal import rotate_blocks as rotate_blocks
from rpe_jax.functional.orthogonal import skew_size as skew_size
from rpe_jax.functional.positions import Positions, as_positions, augment_positions, grid_positions
from rpe_jax.functional.positions import PositionsLike as PositionsLike
from rpe_jax.functional.positions import axis_hint as axis_hint
from rpe_jax.functional.positions import is_prefix as is_prefix
from rpe_jax.functional.positions import is_traced as is_traced
from rpe_jax.functional.positions import masked_positions as masked_positions
from rpe_jax.functional.positions import paired_positions as paired_positions
from rpe_jax.functional.positions import sequence_length as sequence_length
from rpe_jax.functional.positions import with_length as with_length
from rpe_jax.functional.precision import EXACT as EXACT
from rpe_jax.functional.precision import at_least_float32 as at_least_float32
from rpe_jax.functional.precision import floating as floating
from rpe_jax.functional.precision import nan_unless as nan_unless
from rpe_jax.functional.precision import widened_frequencies as widened_frequencies
from rpe_jax.functional.rational import Form as Form
from rpe_jax.functional.rational import rational
from rpe_jax.functional.rational import require_groups as require_groups
from rpe_jax.functional.rational import require_order as require_order
from rpe_jax.functional.rotary import LAYOUTS as LAYOUTS
from rpe_jax.functional.rotary import Layout as Layout
from rpe_jax.functional.rotary import apply_reflection_rope, apply_rope, convert_layout, householder_2d
from rpe_jax.functional.rotary import as_heads as as_heads
from rpe_jax.functional.rotary import rotate_pairs as rotate_pairs
from rpe_jax.functional.sharding import take_rows as take_rows
from rpe_jax.functional.tables import Interpolation as Interpolation
from rpe_jax.functional.tables import Offsets as Offsets
from rpe_jax.functional.tables import alibi_slopes
from rpe_jax.functional.tables import cell_offsets as cell_offsets
from rpe_jax.functional.tables import resize_rows as resize_rows
from rpe_jax.functional.tables import row_major as row_major
from rpe_jax.functional.tables import t5_buckets as t5_buckets
from rpe_jax.functional.tables import whole_cells as whole_cells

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
