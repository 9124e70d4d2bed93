"""The form Rot(Omega r) P, which all commuting rotary encodings share."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax._fields import require_positive
from rpe_jax.encodings.dims import Dims
from rpe_jax.encodings.interface import Encoding, Folded, Params
from rpe_jax.functional.basis import apply_basis
from rpe_jax.functional.frequencies import axial_frequencies, geometric_speeds, mixed_frequencies
from rpe_jax.functional.positions import PositionsLike
from rpe_jax.functional.precision import at_least_float32
from rpe_jax.functional.rotary import Layout, apply_rope, as_heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotary(Encoding):
    """An encoding that applies a fixed orthogonal P, and then turns each channel pair by Omega r.

    A subclass says how Omega and P are made. The parameters hold their `Dims` under "dims".

    Attributes:
        layout: which channels make a pair; see `apply_rope`.
        rotary_dim: encode only this many leading channels of each head. By default all.
    """

    layout: Layout = "interleaved"
    rotary_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_dim is not None and (self.rotary_dim < 2 or self.rotary_dim % 2):
            raise UsageError(f"rotary_dim must be even and at least 2, got {self.rotary_dim}.")

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        """Omega, in radians a unit of position, for each key head or for all."""
        raise NotImplementedError

    @property
    def _has_basis(self) -> bool:
        return type(self).basis is not Encoding.basis

    def _init_frequencies(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        return {}

    def _init_basis(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        return {}

    def _rotary_dim(self, dims: Dims) -> int:
        if self.rotary_dim is None and dims.head_dim % 2:
            raise UsageError(
                f"{self} turns channels in pairs, but the head width {dims.head_dim} is odd. Choose a width and "
                f"a head count that give an even one, or leave a channel out with rotary_dim={dims.head_dim - 1}."
            )
        if self.rotary_dim is not None and self.rotary_dim > dims.head_dim:
            raise UsageError(f"rotary_dim={self.rotary_dim} is more than the head width, {dims.head_dim}.")
        return self.rotary_dim or dims.head_dim

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        self._rotary_dim(dims)
        # Separate keys, so that one key gives every variant the same starting frequencies.
        frequency_key, basis_key = jax.random.split(key)
        return {
            "dims": dims,
            **self._init_frequencies(frequency_key, dims),
            **self._init_basis(basis_key, dims),
        }

    def rotate(
        self, params: Params, x: Float[Array, "*batch tokens heads head_dim"], positions: PositionsLike
    ) -> Float[Array, "*batch tokens heads head_dim"]:
        x, dims = as_heads(x), dims_of(params)
        if x.shape[-1] != dims.head_dim or x.shape[-2] not in (dims.num_heads, dims.kv_heads):
            raise UsageError(
                f"These parameters are for {dims.num_heads} query and {dims.kv_heads} key heads of width "
                f"{dims.head_dim}, but the array is {list(x.shape)}. Its axes are [*batch, tokens, heads, head_dim]."
            )
        basis = self.basis(params)
        based = x if basis is None else apply_basis(basis, at_least_float32(x))
        return apply_rope(based, positions, self.frequencies(params), layout=self.layout).astype(x.dtype)

    def fold(self, params: Params) -> Folded | None:
        basis = self.basis(params)
        if basis is None:
            return None
        rest = GivenFrequencies(layout=self.layout, rotary_dim=self.rotary_dim)
        return Folded(basis, rest, {"dims": dims_of(params), "frequencies": self.frequencies(params)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class GivenFrequencies(Rotary):
    """What is left of a rotary encoding once its P has been folded away."""

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        return params["frequencies"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LadderRotary(Rotary):
    """A rotary encoding whose frequencies start as a geometric ladder along each axis.

    Attributes:
        learned: whether the frequencies are trained.
        base: the ladder falls from 1 radian a unit towards 1 / base. None means 10,000 for one coordinate and
            100 for more.
        directions: "axial" keeps each pair on one coordinate; "mixed" turns each head's axes at random.
        ladder: "head" gives each head the whole ladder; "model" stretches one ladder over all the heads.
    """

    learned: bool = True
    base: float | None = 10.0
    directions: Literal["axial", "mixed"] = "mixed"
    ladder: Literal["head", "model"] = "head"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "base")

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        if self.learned:
            return params["frequencies"]
        # Fixed frequencies follow from the options alone, whatever the default generator is.
        return self._starting_frequencies(jax.random.key(0, impl="threefry2x32"), dims_of(params))

    def _init_frequencies(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        start = self._starting_frequencies(key, dims)
        return {"frequencies": jnp.broadcast_to(start, (dims.kv_heads, *start.shape[1:]))} if self.learned else {}

    def _starting_frequencies(self, key: PRNGKeyArray, dims: Dims) -> Float[Array, "#heads pairs coords"]:
        pairs = self._rotary_dim(dims) // 2
        if pairs < dims.coords:
            raise UsageError(
                f"{self} needs a pair of channels for each of the {dims.coords} coordinates, but it turns only "
                f"{2 * pairs} channels. Use heads at least {2 * dims.coords} wide."
            )
        heads = dims.kv_heads if self.ladder == "model" else 1
        speeds = self._speeds(heads * (pairs // dims.coords), dims).reshape(heads, -1)
        axial = jnp.asarray(axial_frequencies(speeds, pairs, dims.coords))
        if self.directions == "axial":
            return axial
        return mixed_frequencies(key, jnp.broadcast_to(axial, (dims.kv_heads, pairs, dims.coords)))

    def _speeds(self, count: int, dims: Dims) -> Float[np.ndarray, " count"]:
        return geometric_speeds(count, self.base or (10_000.0 if dims.coords == 1 else 100.0))


def dims_of(params: Params) -> Dims:
    """The sizes for which `init_attention` made these parameters."""
    if not isinstance(params, dict) or not isinstance(params.get("dims"), Dims):
        raise UsageError("params must be what this encoding's init_attention(key, dims) returned, whole.")
    return params["dims"]
