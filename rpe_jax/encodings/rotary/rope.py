"""Rotary encodings without a basis, and the options that they share with the STRING variants."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax.encodings.arguments import dims_of, frequency_parameter
from rpe_jax.encodings.frequencies import (
    PairAxes,
    SectionOrder,
    Wavelengths,
    check_wavelengths,
    equal_runs,
    golden_directions,
    inverse_frequencies,
    random_frames,
    refuse_rivals,
    sectioned,
)
from rpe_jax.encodings.interface import Dims, Folded, Params
from rpe_jax.encodings.rotary.base import Coordinates, Rotary
from rpe_jax.encodings.rotary.scaling import ScalingName, scaling_of
from rpe_jax.functional import EXACT, Layout, PositionsLike, sequence_length


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrequencyRotary(Rotary):
    """Base class for rotary encodings whose frequencies start from a sequence of inverse frequencies, from high to low.

    Attributes:
        scaling: how the frequencies are stretched for longer inputs. Each kind in `scaling.py` takes some of `factor`,
            `trained_length`, `length`, `turns`, `truncate`, `gain`, `short_factors`, `long_factors` and `proportion`.
            Without `length`, "dynamic" and "longrope" take the largest position plus one.
        learned: whether the frequencies are trained.
        base: the inverse frequencies fall from 1 radian a unit towards 1 / base. None means 10,000 for one coordinate
            and 100 for more.
        wavelengths: instead of `base`, the shortest and the longest wavelength, in the positions' units.
        speeds: instead of `base`, the inverse frequencies themselves, in radians a unit.
        directions: "axial" keeps each pair on one coordinate; "mixed" rotates each head's axes at random.
        ladder: "head" gives each head all the inverse frequencies; "model" spreads one sequence over all the heads.
        sections: M-RoPE. The coordinates share one sequence, and get this many of its pairs each.
        section_order: the coordinates take their pairs in "runs", or "interleaved", with the rest going to the first.
        rotary_offset: the `rotary_dim` rotated channels start at this one.
        turn_prefix: whether class and register tokens are rotated. If not, the encoding is not relative.
        coordinates: "unit-grid" maps each cell to its centre (y, x) in a grid from -1 to 1, as DINOv3 does.
            "negated" rotates backwards, as nanochat does.
        attention_scale: multiplies q . k in place of 1 / sqrt(head_dim).
        softcap: the scaled product s becomes softcap * tanh(s / softcap), as in Gemma 2.
    """

    _positive = ("base", "attention_scale", "softcap")

    scaling: ScalingName | None = None
    factor: float | tuple[float, ...] | None = None
    trained_length: float | None = None
    learned: bool = True
    base: float | None = 10.0
    wavelengths: Wavelengths | None = None
    directions: Literal["axial", "mixed"] = "mixed"
    ladder: Literal["head", "model"] = "head"

    speeds: tuple[float, ...] | None = None
    sections: tuple[int, ...] | None = None
    section_order: SectionOrder = "runs"
    rotary_offset: int = 0
    turn_prefix: bool = True
    coordinates: Coordinates = "given"
    attention_scale: float | None = None
    softcap: float | None = None

    length: float | None = None
    turns: tuple[float, float] | None = None
    truncate: bool | None = None
    gain: float | None = None
    proportion: float | None = None
    short_factors: tuple[float, ...] | None = None
    long_factors: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        scaling_of(self)
        check_wavelengths(self, "base")
        if self.speeds is not None:
            refuse_rivals(self, "speeds", "base", "wavelengths")
            if not any(self.speeds) or min(self.speeds) < 0:
                raise UsageError(f"speeds must be 0 or above, and not all 0, got {self.speeds}.")
        if self.sections is not None and min(self.sections, default=0) < 1:
            raise UsageError(f"sections must give each coordinate at least one pair, got {self.sections}.")
        if self.sections is None and self.section_order != "runs":
            raise UsageError("section_order and sections go together: sections=(4,2,2),section_order=interleaved.")
        require_at_least(0, rotary_offset=self.rotary_offset)
        if self.rotary_offset and self.rotary_dim is None:
            raise UsageError("rotary_offset and rotary_dim go together, as in rotary_offset=128,rotary_dim=64.")

    @property
    def rotation_gain(self) -> float:
        return math.prod(self._scales)

    @property
    def _rescales_beyond(self) -> float | None:
        if self.scaling in ("dynamic", "longrope") and self.length is None:
            return self.trained_length
        return None

    @property
    def _scales(self) -> tuple[float, float]:
        scaling = scaling_of(self)
        return scaling.head_scale, scaling.rotary_scale

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        # Separate keys, so that one key gives every variant the same starting frequencies.
        frequency_key, basis_key = jax.random.split(key)
        params = super().init_attention(key, dims)
        if self.learned:
            start = self._starting_frequencies(frequency_key, dims)
            params |= self._as_parameters(jnp.broadcast_to(start, (dims.kv_heads, *start.shape[1:])), dims)
        params |= self._init_basis(basis_key, dims)
        self._require_fit(params)
        return params

    def _init_basis(self, key: PRNGKeyArray, dims: Dims) -> dict[str, Array]:
        return {}

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        return scaling_of(self).apply(self._unscaled_frequencies(params), self._inverse_frequencies(dims_of(params)))

    def _frequencies_at(self, params: Params, positions: PositionsLike) -> Float[Array, "#heads pairs coords"]:
        if self._rescales_beyond is None:
            return self.frequencies(params)
        scaling = scaling_of(self, length=sequence_length(positions))
        return scaling.apply(self._unscaled_frequencies(params), self._inverse_frequencies(dims_of(params)))

    def fold(self, params: Params) -> Folded | None:
        folded = super().fold(params)
        if folded is None or self._rescales_beyond is None:
            return folded
        # No fixed table serves every length, so the rest keeps the scaling.
        rest = dataclasses.replace(FrequencyRotary(**self._frequency_options), learned=True)
        return Folded(folded.basis, rest, {"dims": dims_of(params), "frequencies": self._unscaled_frequencies(params)})

    @property
    def _frequency_options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(FrequencyRotary)}

    def _as_parameters(self, start: Float[Array, "heads pairs coords"], dims: Dims) -> dict[str, Array]:
        """Return the arrays from which `_learned_frequencies` gets these."""
        return {"frequencies": start}

    def _learned_frequencies(self, params: Params) -> Float[Array, "heads pairs coords"]:
        return frequency_parameter(params, "frequencies")

    def _unscaled_frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        if self.learned:
            return self._learned_frequencies(params)
        # Fixed frequencies follow from the options alone, whatever the default generator is.
        return self._starting_frequencies(jax.random.key(0, impl="threefry2x32"), dims_of(params))

    def _starting_frequencies(self, key: PRNGKeyArray, dims: Dims) -> Float[Array, "#heads pairs coords"]:
        axes = self._axes(dims)
        axial = jnp.asarray(axes.frequencies(self._inverse_frequencies(dims).reshape(-1, axes.num_frequencies)))
        if self.directions == "axial":
            return axial
        # RoPE-Mixed's start: each head's axes are rotated to a random orientation.
        axial = jnp.broadcast_to(axial, (dims.kv_heads, *axial.shape[1:]))
        return jnp.matmul(axial, random_frames(key, dims.kv_heads, dims.coords), precision=EXACT)

    def _axes(self, dims: Dims) -> PairAxes:
        pairs = self._rotary_dim(dims) // 2
        if pairs < dims.coords:
            count = len(set(self.wavelengths)) if self.wavelengths else 1
            raise UsageError(
                f"{self} needs a pair of channels for each of the {dims.coords} coordinates, but it rotates only "
                f"{2 * pairs} channels. Use heads at least {2 * count * dims.coords} wide, as with a wider model or "
                "fewer heads."
            )
        if self.sections is None:
            return equal_runs(pairs, dims.coords)
        return sectioned(self.sections, self.section_order, pairs, dims.coords)

    def _inverse_frequencies(self, dims: Dims) -> Float[np.ndarray, " count"]:
        """The sequence from which the frequencies start."""
        count = self._axes(dims).num_frequencies
        if self.ladder == "model":
            count *= dims.kv_heads
        if self.speeds is not None:
            if len(self.speeds) != count:
                raise UsageError(f"speeds needs {count} numbers at these sizes, but has {len(self.speeds)}: {dims}.")
            return np.array(self.speeds)
        coords = dims.coords if self.sections is None else 1
        return inverse_frequencies(count, coords, self.base, self.wavelengths)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoPE(FrequencyRotary):
    """Fixed frequencies, each along one axis (Su et al., arXiv 2104.09864; Heo et al., arXiv 2403.13298).

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.
    """

    _name = "rope"

    learned: bool = False
    base: float | None = None
    directions: Literal["axial", "mixed"] = "axial"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoPEMixed(FrequencyRotary):
    """Learned frequencies in any direction, for each head (Heo et al., arXiv 2403.13298).

    `help(rpe_jax.encodings.FrequencyRotary)` explains the shared options.
    """

    _name = "rope-mixed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoldenGate(Rotary):
    """Every pair of every head rotates along a direction of its own (J. Xiong, jerryxio.ng/posts/nd-rope).

    Attributes:
        scaling: with `factor` and `trained_length`, stretches the frequencies for longer inputs, as in `rope`.
        speeds: the slowest and the fastest pair's radians for a unit of scaled position.
        scale: multiplies the coordinates. The source's lie in [-1, 1]; the default puts about 14 patches there.
        wavelengths: instead of those two, the shortest and the longest wavelength, in the positions' units.
        still: the share of each head's pairs that do not rotate.
    """

    _name = "golden-gate"
    _positive = ("scale",)

    layout: Layout = "half"
    scaling: Literal["linear", "ntk", "yarn"] | None = None
    factor: float | tuple[float, ...] | None = None
    trained_length: float | None = None
    speeds: tuple[float, float] = (0.2, 20.0)
    scale: float = 0.15
    wavelengths: Wavelengths | None = None
    still: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        scaling_of(self)
        check_wavelengths(self, "speeds", "scale")
        if not 0 < self.speeds[0] <= self.speeds[1]:
            raise UsageError(f"speeds must be (slowest, fastest), both above 0, got {self.speeds}.")
        if not 0 <= self.still < 1:
            raise UsageError(f"still must be at least 0 and below 1, got {self.still}.")

    @property
    def rotation_gain(self) -> float:
        return scaling_of(self).head_scale

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        params = super().init_attention(key, dims)
        self._require_fit(params)
        return params

    def _inverse_frequencies(self, dims: Dims) -> Float[np.ndarray, " count"]:
        pairs = self._rotary_dim(dims) // 2
        rotating = pairs - round(self.still * pairs)
        if rotating < dims.coords:
            raise UsageError(
                f"{self} rotates {rotating} pairs of a head, and needs one for each of the {dims.coords} coordinates. "
                "Use wider heads, or a smaller share for still."
            )
        if self.wavelengths is not None:
            return inverse_frequencies(rotating, dims.coords, None, self.wavelengths)[::-1]
        return self.scale * np.geomspace(*self.speeds, rotating)

    def frequencies(self, params: Params) -> Float[Array, "heads pairs coords"]:
        dims = dims_of(params)
        pairs = self._rotary_dim(dims) // 2
        inv_freq = self._inverse_frequencies(dims)
        directions = golden_directions(dims.kv_heads * pairs, dims.coords).reshape(dims.kv_heads, pairs, dims.coords)
        omega = jnp.asarray(np.pad(inv_freq, (pairs - len(inv_freq), 0))[:, None] * directions)
        return scaling_of(self).apply(omega, inv_freq)
