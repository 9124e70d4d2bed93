"""The STRING variants: an orthogonal basis P, learned or fixed, and then the rotation."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax.encodings.arguments import dims_of, frequency_parameter, parameter
from rpe_jax.encodings.interface import Dims, Params
from rpe_jax.encodings.rotary.rope import FrequencyRotary
from rpe_jax.functional import (
    EXACT,
    at_least_float32,
    build_sparse_skew_symmetric,
    cayley_transform,
    make_sparse_mask,
    reflection_product,
    skew_size,
)

Scope = Literal["head", "shared", "model"]


class BasisLayout(NamedTuple):
    """The matrices that are learned for a layer.

    Attributes:
        leading: their leading axes.
        channels: the rows of P that they fill.
        size: the side of P.
    """

    leading: tuple[int, ...]
    channels: np.ndarray
    size: int

    @property
    def side(self) -> int:
        """The side of a learned matrix."""
        return len(self.channels)

    def pad(self, basis: Float[Array, "*heads side side"]) -> Float[Array, "*heads dim dim"]:
        """Extend P by the identity on the channels that are not rotated."""
        if self.side == self.size:
            return basis
        identity = jnp.broadcast_to(jnp.eye(self.size, dtype=basis.dtype), (*basis.shape[:-2], self.size, self.size))
        return identity.at[..., self.channels[:, None], self.channels[None, :]].set(basis)


def _basis_layout(encoding: "CayleyRotary | Householder", dims: Dims) -> BasisLayout:
    """Find the channels that one P acts on: a head's, every head's alike, or the whole model's."""
    rotated = encoding._channels(dims.head_dim)
    if encoding.scope == "head":
        return BasisLayout((dims.kv_heads,), np.arange(dims.head_dim)[rotated], dims.head_dim)
    if encoding.scope == "shared":
        return BasisLayout((), np.arange(dims.head_dim)[rotated], dims.head_dim)
    if dims.kv_heads != dims.num_heads:
        raise UsageError(
            "A basis as wide as the model needs as many key heads as query heads, got "
            f"{dims.kv_heads} and {dims.num_heads}. With grouped-query heads use scope=head or scope=shared."
        )
    size = dims.num_heads * dims.head_dim
    return BasisLayout((), np.arange(size).reshape(dims.num_heads, dims.head_dim)[:, rotated].ravel(), size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CayleyRotary(FrequencyRotary):
    """Base class for the variants with P = (I - S)(I + S)^-1. The learned S starts at 0, so P starts at I."""

    scope: Scope = "head"

    @property
    def _free_fraction(self) -> float:
        """The share of S's entries that is learned. With none, there is no P."""
        return 1.0

    @property
    def _has_basis(self) -> bool:
        return self._free_fraction > 0

    def _free_entries(self, side: int) -> Int[np.ndarray, "entries 2"]:
        """Return the row and the column of each learned entry of S."""
        return np.stack(np.triu_indices(side, 1), axis=-1)

    def _pattern(self, dims: Dims) -> Bool[np.ndarray, " entries"]:
        """Tell which entries of S's upper triangle, row by row, are learned."""
        side = _basis_layout(self, dims).side
        rows, columns = self._free_entries(side).T
        learned = np.zeros((side, side), bool)
        learned[rows, columns] = True
        return learned[np.triu_indices(side, 1)]

    def _init_basis(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        layout = _basis_layout(self, dims)
        entries = skew_size(layout.side, self._free_fraction)
        if not entries:
            return {}
        return {"skew": jnp.zeros((*layout.leading, entries))}

    def basis(self, params: Params) -> Float[Array, "*heads dim dim"] | None:
        layout = _basis_layout(self, dims_of(params))
        if not skew_size(layout.side, self._free_fraction):
            return None
        entries = at_least_float32(parameter(params, "skew"))
        skew = build_sparse_skew_symmetric(entries, layout.side, self._free_entries(layout.side))
        return layout.pad(cayley_transform(skew))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cayley(CayleyRotary):
    """Cayley-STRING: RoPE-Mixed in a learned orthogonal basis (Schenck et al., arXiv 2502.02562).

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.

    Attributes:
        scope: one P for each "head", one "shared" by the heads, or one as wide as the "model".
    """

    _name = "cayley"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseCayley(CayleyRotary):
    """Cayley-STRING that learns a fraction of S. It saves parameters, not time: P is still dense.

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.

    Attributes:
        scope: one P for each "head", one "shared" by the heads, or one as wide as the "model".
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
    def _free_fraction(self) -> float:
        return self.fraction

    def _free_entries(self, side: int) -> Int[np.ndarray, "entries 2"]:
        return make_sparse_mask(side, self.fraction, seed=self.seed)

    def _dense(self) -> Cayley:
        """Return the encoding that learns all of S, with the same other options."""
        return Cayley(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Cayley)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reflection(CayleyRotary):
    """Two reflections at learned frequencies A and B, which is exactly RoPE with Omega = 2 (B - A).

    A and B start at -Omega/4 and +Omega/4 of RoPE-Mixed's start. Their gradients are opposite and Adam moves
    each by a full step, so Omega moves four times as fast as RoPE-Mixed's.

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.

    Attributes:
        cayley: also learn a Cayley basis, applied first.
        scope: one P for each "head", one "shared" by the heads, or one as wide as the "model".
    """

    _name = "reflection"

    cayley: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cayley and self.scope != "head":
            raise UsageError(f"scope={self.scope} describes a basis, and reflection has one only with cayley=true.")

    @property
    def _free_fraction(self) -> float:
        return float(self.cayley)

    def _as_parameters(self, start: Float[Array, "heads pairs coords"], dims: Dims) -> dict[str, Array]:
        return {"frequencies_1": -start / 4, "frequencies_2": start / 4}

    def _learned_frequencies(self, params: Params) -> Float[Array, "heads pairs coords"]:
        return 2 * (frequency_parameter(params, "frequencies_2") - frequency_parameter(params, "frequencies_1"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Householder(FrequencyRotary):
    """RoPE-Mixed in the basis P = H(u_0) H(u_1) ..., with learned normals u. They start in equal pairs, so P = I.

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.

    Attributes:
        reflections: how many, an even number. As many as the head is wide can reach every rotation.
        scope: one P for each "head", one "shared" by the heads, or one as wide as the "model".
    """

    _name = "householder"

    reflections: int = 8
    scope: Scope = "head"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reflections < 2 or self.reflections % 2:
            raise UsageError(f"reflections must be even and at least 2, so P can start at I, got {self.reflections}.")

    def _init_basis(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        layout = _basis_layout(self, dims)
        normals = jax.random.normal(key, (*layout.leading, self.reflections // 2, layout.side)) / layout.side**0.5
        return {"normals": jnp.repeat(normals, 2, axis=-2)}

    def basis(self, params: Params) -> Float[Array, "*heads dim dim"]:
        layout = _basis_layout(self, dims_of(params))
        return layout.pad(reflection_product(parameter(params, "normals")))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Circulant(FrequencyRotary):
    """STRING with the generators L_a = C_a - C_a^T of circulant C_a (Schenck et al., arXiv 2502.02562).

    The real Fourier basis P reduces every such generator to plane rotations, so the paper's exp(sum_a r_a L_a) is
    P^T Rot(Omega r) P. `rotate` leaves out the P^T, which cancels in the logits.

    The parameter "columns" holds entries 1 to (block - 1) // 2 of each generator's first column, which fix the
    rest. Each block's constant and alternating waves never rotate. They take the place of RoPE-Mixed's slowest
    pairs, and all other pairs start as RoPE-Mixed's do.

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.

    Attributes:
        block: C_a is block diagonal, with circulant blocks of this size. By default one block is the whole head.
    """

    _name = "circulant"

    block: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block is not None and self.block < 3:
            raise UsageError(f"block must be at least 3, as smaller circulants rotate nothing, got {self.block}.")

    def _block(self, dims: Dims) -> int:
        width = self._rotary_dim(dims)
        block = self.block or width
        if width % block:
            raise UsageError(f"circulant's block={block} must divide the {width} rotated channels of a head.")
        if width // block * ((block - 1) // 2) < dims.coords:
            raise UsageError(
                f"{self} rotates fewer pairs of a {width}-channel head than the {dims.coords} coordinates need. "
                "Use wider heads or larger blocks."
            )
        return block

    def _rotated_pairs(self, dims: Dims) -> Int[np.ndarray, "blocks bins"]:
        """The pair that holds each block's Fourier bins 1, 2, ..."""
        width, block = self._rotary_dim(dims), self._block(dims)
        blocks, bins = width // block, (block - 1) // 2
        fastest_first = np.argsort(self._axes(dims).frequency_index, kind="stable")
        return np.sort(fastest_first[: blocks * bins]).reshape(blocks, bins)

    def _spectrum(self, dims: Dims) -> Float[np.ndarray, "pairs blocks bins"]:
        """The map from the columns to each pair's frequency: bin m has -2 sum_n column[n] sin(2 pi m n / block)."""
        pairs, block = self._rotated_pairs(dims), self._block(dims)
        bins = np.arange(1, pairs.shape[1] + 1)
        spectrum = np.zeros((self._rotary_dim(dims) // 2, *pairs.shape))
        for index, own in enumerate(pairs):
            spectrum[own, index] = -2 * np.sin(2 * np.pi * np.outer(bins, bins) / block)
        return spectrum

    def _starting_frequencies(self, key: PRNGKeyArray, dims: Dims) -> Float[Array, "#heads pairs coords"]:
        rotating = np.isin(np.arange(self._rotary_dim(dims) // 2), self._rotated_pairs(dims))
        return jnp.where(rotating[None, :, None], super()._starting_frequencies(key, dims), 0)

    def _as_parameters(self, start: Float[Array, "heads pairs coords"], dims: Dims) -> dict[str, Array]:
        inverse = jnp.asarray(self._spectrum(dims) / self._block(dims))  # the sine transform is its own inverse
        return {"columns": jnp.einsum("pbn,hpc->hcbn", inverse, start, precision=EXACT)}

    def _learned_frequencies(self, params: Params) -> Float[Array, "heads pairs coords"]:
        spectrum = jnp.asarray(self._spectrum(dims_of(params)))
        return jnp.einsum("pbn,hcbn->hpc", spectrum, frequency_parameter(params, "columns"), precision=EXACT)

    def basis(self, params: Params) -> Float[Array, "dim dim"]:
        dims = dims_of(params)
        width, block, pairs = self._rotary_dim(dims), self._block(dims), self._rotated_pairs(dims)
        phases = 2 * np.pi * np.outer(np.arange(1, pairs.shape[1] + 1), np.arange(block)) / block
        waves = np.sqrt(2 / block) * np.stack([np.cos(phases), -np.sin(phases)], axis=1).reshape(-1, block)
        unrotated = np.stack([np.ones(block), (-1.0) ** np.arange(block)])[: 2 - block % 2] / np.sqrt(block)
        rows = np.empty((width // 2, 2, width))
        rotating = np.isin(np.arange(width // 2), pairs)
        rows[rotating] = np.kron(np.eye(len(pairs)), waves).reshape(-1, 2, width)
        rows[~rotating] = np.kron(np.eye(len(pairs)), unrotated).reshape(-1, 2, width)
        basis = np.eye(dims.head_dim)
        rotated = self._channels(dims.head_dim)
        basis[rotated, rotated] = (rows.swapaxes(0, 1) if self.layout == "half" else rows).reshape(width, width)
        return jnp.asarray(basis)
