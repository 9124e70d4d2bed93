"""Cayley-STRING: a learned basis P = (I - S)(I + S)^-1, then the rotation."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax.encodings.arguments import dims_of, parameter
from rpe_jax.encodings.dims import Dims
from rpe_jax.encodings.interface import Params
from rpe_jax.encodings.ladder import LadderRotary
from rpe_jax.encodings.scope import Scope, basis_shape, pad_basis
from rpe_jax.functional.cayley import cayley_transform
from rpe_jax.functional.precision import at_least_float32
from rpe_jax.functional.skew import (
    build_skew_symmetric,
    build_sparse_skew_symmetric,
    make_sparse_mask,
    skew_size,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SkewRotary(LadderRotary):
    """A rotary encoding whose P is the Cayley transform of a learned S. S starts at 0, so P starts at I.

    Attributes:
        scope: one P for each "head", one "shared" by the heads, or one as wide as the "model".
    """

    scope: Scope = "head"

    def _entries(self, side: int) -> int:
        return skew_size(side)

    def _skew(self, entries: Array, side: int) -> Array:
        return build_skew_symmetric(entries, side)

    def _init_basis(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        leading, side = basis_shape(self.scope, dims, self._rotary_dim(dims))
        count = self._entries(side)
        return {"skew": jnp.zeros((*leading, count))} if count else {}

    def basis(self, params: Params) -> Float[Array, "*heads dim dim"] | None:
        dims = dims_of(params)
        _, side = basis_shape(self.scope, dims, self._rotary_dim(dims))
        if not self._entries(side):
            return None
        skew = self._skew(at_least_float32(parameter(params, "skew")), side)
        return pad_basis(cayley_transform(skew), self.scope, dims)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cayley(SkewRotary):
    """Cayley-STRING: RoPE-Mixed in a learned orthogonal basis (Schenck et al., arXiv 2502.02562)."""

    _name = "cayley"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCayley(SkewRotary):
    """Cayley-STRING that learns a fraction of S. It saves parameters, not time: P is still dense.

    Attributes:
        fraction: the share of S's free entries that is learned. 0 is RoPE-Mixed, and 1 is Cayley-STRING.
        seed: chooses the entries.
    """

    _name = "sparse-cayley"

    fraction: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        make_sparse_mask(2, self.fraction, seed=self.seed)

    @property
    def _has_basis(self) -> bool:
        return self.fraction > 0

    def _entries(self, side: int) -> int:
        return skew_size(side, self.fraction)

    def _skew(self, entries: Array, side: int) -> Array:
        return build_sparse_skew_symmetric(entries, side, make_sparse_mask(side, self.fraction, seed=self.seed))
