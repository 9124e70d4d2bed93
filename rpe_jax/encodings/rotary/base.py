"""The form Rot(Omega r) P, which all commuting rotary encodings share."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax.encodings.arguments import checked_positions, dims_of, frequency_parameter, require_heads
from rpe_jax.encodings.interface import Dims, Encoding, Folded, Heads, Params
from rpe_jax.functional import Layout, PositionsLike, as_heads, as_positions, is_prefix
from rpe_jax.functional.attention import PairRotation

Coordinates = Literal["given", "unit-grid", "negated"]
_KEPT_BY_FOLDING = ("layout", "rotary_dim", "rotary_offset", "turn_prefix", "coordinates")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotary(Encoding):
    """An encoding that applies a fixed orthogonal P, and then rotates each channel pair by Omega r.

    A subclass says how Omega and P are made. The parameters hold their `Dims` under "dims".

    Attributes:
        layout: which channels make a pair; see `apply_rope`.
        rotary_dim: encode only this many leading channels of each head. By default all.
    """

    layout: Layout = "interleaved"
    rotary_dim: int | None = None

    # Options in some subclasses. `FrequencyRotary` describes them.
    rotary_offset = 0
    turn_prefix = True
    coordinates = "given"
    attention_scale = None
    softcap = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_dim is not None and (self.rotary_dim < 2 or self.rotary_dim % 2):
            raise UsageError(f"rotary_dim must be even and at least 2, got {self.rotary_dim}.")

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        """Omega, in radians a unit of position, for each key head or for all."""
        raise NotImplementedError

    def _frequencies_at(self, params: Params, positions: PositionsLike) -> Float[Array, "#heads pairs coords"]:
        """Omega for a sequence with these positions."""
        return self.frequencies(params)

    @property
    def relative(self) -> bool:
        # A prefix token that is not rotated sits at the origin, wherever the other tokens are.
        return super().relative and self.turn_prefix and self._rescales_beyond is None

    @property
    def logit_scale(self) -> float | None:
        return self.attention_scale

    @property
    def logit_softcap(self) -> float | None:
        return self.softcap

    @property
    def _scales(self) -> tuple[float, float]:
        """The factor on the whole head, and the further one on the rotated channels."""
        return self.rotation_gain, 1.0

    def _channels(self, head_dim: int) -> slice:
        """Return the channels of a head that rotate."""
        if self.rotary_dim is None:
            return slice(self.rotary_offset, head_dim)
        return slice(self.rotary_offset, self.rotary_offset + self.rotary_dim)

    def _channel_gains(self, head_dim: int) -> Float[np.ndarray, " head_dim"]:
        head_scale, rotary_scale = self._scales
        gains = np.full(head_dim, float(head_scale))
        gains[self._channels(head_dim)] *= rotary_scale
        return gains

    @property
    def _has_basis(self) -> bool:
        return type(self).basis is not Encoding.basis

    def _rotary_dim(self, dims: Dims) -> int:
        if self.rotary_dim is None and dims.head_dim % 2:
            raise UsageError(
                f"{self} rotates channels in pairs, but the head width {dims.head_dim} is odd. Choose a width and "
                f"a head count that give an even one, or leave a channel out with rotary_dim={dims.head_dim - 1}."
            )
        if self.rotary_dim is None:
            return dims.head_dim
        if self.rotary_dim > dims.head_dim:
            raise UsageError(f"rotary_dim={self.rotary_dim} is more than the head width, {dims.head_dim}.")
        if self._channels(dims.head_dim).stop > dims.head_dim:
            raise UsageError(f"rotary_offset plus rotary_dim is more than the head width, {dims.head_dim}, in {self}.")
        return self.rotary_dim

    def _require_fit(self, params: Params) -> None:
        """Raise now what `frequencies` would raise for these sizes, without computing anything."""
        jax.eval_shape(self.frequencies, params)

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        self._rotary_dim(dims)
        return {"dims": dims}

    def rotate(self, params: Params, x: Heads, positions: PositionsLike) -> Heads:
        x = as_heads(x)
        return self._whole_rotation(params, x.shape, positions)(x).astype(x.dtype)

    def _pair_rotation(self, params: Params, shape: tuple[int, ...], positions: PositionsLike) -> PairRotation | None:
        if type(self).rotate is not Rotary.rotate:
            return None
        return self._whole_rotation(params, shape, positions)

    def _whole_rotation(self, params: Params, shape: tuple[int, ...], positions: PositionsLike) -> PairRotation:
        require_heads(params, shape)
        basis = self.basis(params)
        rotation = self._plain_rotation(params, shape, positions)
        gains = self._channel_gains(shape[-1])
        if (gains != 1).any():
            rotation = dataclasses.replace(rotation, gains=tuple(gains.tolist()))
        return dataclasses.replace(rotation, basis=basis)

    def _plain_rotation(self, params: Params, shape: tuple[int, ...], positions: PositionsLike) -> PairRotation:
        """Return the rotation of an array of this shape, without P and without any gain."""
        frequencies = self._frequencies_at(params, positions)
        if self.coordinates != "given" or not self.turn_prefix:
            positions = self._moved(positions, dims_of(params), shape[:-2])
        placed = as_positions(positions, shape[:-2])
        return PairRotation(positions=placed, frequencies=frequencies, layout=self.layout, offset=self.rotary_offset)

    def _moved(self, positions: PositionsLike, dims: Dims, like: tuple[int, ...]) -> Array:
        """Return the coordinates that the frequencies multiply."""
        positions = checked_positions(dims, positions, like)
        values = positions.values
        if self.coordinates == "unit-grid":
            values = _on_unit_grid(values, positions.grid or dims.grid)
        if self.coordinates == "negated":
            values = -values
        if not self.turn_prefix:
            values = jnp.where(is_prefix(positions)[..., None], 0, values)
        return values

    def fold(self, params: Params) -> Folded | None:
        basis = self.basis(params)
        if basis is None:
            return None
        options = {name: getattr(self, name) for name in _KEPT_BY_FOLDING}
        rest = FoldedRotary(
            **options, scales=self._scales, attention_scale=self.logit_scale, softcap=self.logit_softcap
        )
        return Folded(basis, rest, {"dims": dims_of(params), "frequencies": self.frequencies(params)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldedRotary(Rotary):
    """What is left of a rotary encoding once its P has been folded away: some options, and a table of frequencies."""

    rotary_offset: int = 0
    scales: tuple[float, float] = (1.0, 1.0)
    turn_prefix: bool = True
    coordinates: Coordinates = "given"
    attention_scale: float | None = None
    softcap: float | None = None

    @property
    def rotation_gain(self) -> float:
        return math.prod(self.scales)

    @property
    def _scales(self) -> tuple[float, float]:
        return self.scales

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        return frequency_parameter(params, "frequencies")


def _on_unit_grid(cells: Array, grid: tuple[int, ...] | None) -> Array:
    """Map (x, y) cells to their centres (y, x) in a grid that spans -1 to 1 along each axis."""
    if grid is None:
        raise UsageError(
            "coordinates=unit-grid needs the grid's shape. Pass Positions.for_grid(height, width), or give "
            "Dims(grid=(height, width))."
        )
    sizes = jnp.expand_dims(jnp.asarray(grid, cells.dtype), range(cells.ndim - 1))
    return 2 * (cells[..., ::-1] + 0.5) / sizes - 1
