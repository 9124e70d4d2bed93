"""Ways to stretch a rotary encoding over longer distances than it was trained on. None changes a parameter.

Each kind is a small class, whose fields are the options that it takes from the encoding's spec.

NTK and YaRN treat a pair according to its index among the inverse frequencies. Here the index is read from the pair's
present frequency, which gives the published formulas for fixed frequencies and extends them to trained ones.
"""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax._fields import require_positive

ScalingName = Literal["linear", "ntk", "yarn", "dynamic", "llama3", "longrope", "proportional"]
Omega = Float[Array, "#heads pairs coords"]
InverseFrequencies = Float[np.ndarray, " frequencies"]


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Base class for RoPE scalings, which change the frequencies and may scale queries and keys. It changes nothing."""

    @property
    def head_scale(self) -> float:
        """The factor on a whole head."""
        return 1.0

    @property
    def rotary_scale(self) -> float:
        """The factor on the rotated channels."""
        return 1.0

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        """Scale frequencies that started from these inverse frequencies."""
        return omega


@dataclasses.dataclass(frozen=True)
class Linear(Scaling):
    """Slows all pairs by one factor, or by one for each coordinate."""

    factor: float | tuple[float, ...]

    def __post_init__(self) -> None:
        if np.size(self.factor) == 0 or np.min(self.factor) <= 0:
            raise UsageError(f"factor must be above 0, got {self.factor}.")

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        coords = omega.shape[-1]
        if isinstance(self.factor, tuple) and len(self.factor) != coords:
            raise UsageError(f"factor must be one number, or one for each of {coords} coordinates, got {self.factor}.")
        return omega / jnp.asarray(self.factor, omega.dtype).reshape(1, 1, -1)


@dataclasses.dataclass(frozen=True)
class NTK(Scaling):
    """Slows the slowest pair by the factor and the fastest not at all, as a larger base would."""

    factor: float | Array

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        sequence = _GeometricSequence(inv_freq)
        return omega * self.factor ** -jnp.clip(sequence.index_of(omega) / sequence.last, 0, 1)


@dataclasses.dataclass(frozen=True)
class Dynamic(Scaling):
    """NTK scaling by a factor that grows from 1 once `length` passes the trained length."""

    factor: float
    trained_length: float
    length: float | Array | None = None

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        if self.length is None:
            return omega
        stretch = 1 + self.factor * (self.length / self.trained_length - 1)
        return NTK(jnp.maximum(stretch, 1)).apply(omega, inv_freq)


@dataclasses.dataclass(frozen=True)
class YaRN(Scaling):
    """Slows the pairs that made few rotations in training, and blends by index (Peng et al., arXiv 2309.00071)."""

    factor: float
    trained_length: float
    turns: tuple[float, float] = (1.0, 32.0)
    truncate: bool = True
    gain: float | None = None

    @property
    def head_scale(self) -> float:
        if self.gain is None:
            return yarn_gain(self.factor)
        return 1.0

    @property
    def rotary_scale(self) -> float:
        return self.gain or 1.0

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        sequence = _GeometricSequence(inv_freq)
        fewest, most = self.turns
        last_kept = sequence.correction_index(most, self.trained_length)
        first_slowed = sequence.correction_index(fewest, self.trained_length)
        if self.truncate:
            last_kept = math.floor(last_kept)
            first_slowed = math.ceil(first_slowed)
        last_kept = max(last_kept, 0)
        first_slowed = min(first_slowed, 2 * sequence.last + 1)  # the published code counts channels here, not pairs
        slowed = jnp.clip((sequence.index_of(omega) - last_kept) / max(first_slowed - last_kept, 0.001), 0, 1)
        return omega * (1 - slowed + slowed / self.factor)


@dataclasses.dataclass(frozen=True)
class Llama3(Scaling):
    """Slows the pairs that made few rotations in training, and blends by their number of rotations."""

    factor: float
    trained_length: float
    turns: tuple[float, float] = (1.0, 4.0)

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        fewest, most = self.turns
        rotations = jnp.sqrt(_squared_frequency(omega)) * self.trained_length / (2 * math.pi)
        kept = jnp.clip((rotations - fewest) / max(most - fewest, 1e-9), 0, 1)
        return omega * (kept + (1 - kept) / self.factor)


@dataclasses.dataclass(frozen=True)
class LongRoPE(Scaling):
    """Slows each pair by a factor of its own, from the long list once `length` passes the trained length."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    trained_length: float
    length: float | Array | None = None
    factor: float | None = None
    gain: float | None = None

    def __post_init__(self) -> None:
        if len(self.short_factors) != len(self.long_factors):
            raise UsageError(
                f"short_factors has {len(self.short_factors)} numbers and long_factors {len(self.long_factors)}. "
                "Give both one for each pair that rotates."
            )
        if min(self.short_factors + self.long_factors, default=0) <= 0:
            raise UsageError("short_factors and long_factors must hold numbers above 0.")
        if self.trained_length <= 1:
            raise UsageError(f"scaling=longrope needs a trained_length above 1, got {self.trained_length}.")
        if self.factor is not None and self.gain is not None:
            raise UsageError("Under scaling=longrope, factor and gain both set the gain. Give one of them.")

    @property
    def rotary_scale(self) -> float:
        if self.factor is None:
            return self.gain or 1.0
        return math.sqrt(1 + math.log(self.factor) / math.log(self.trained_length))

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        if len(self.short_factors) != omega.shape[1]:
            raise UsageError(
                f"short_factors and long_factors need a number for each of the {omega.shape[1]} rotated pairs, "
                f"got {len(self.short_factors)}."
            )
        is_long = self.length is not None and self.length > self.trained_length
        factors = jnp.where(is_long, np.array(self.long_factors), np.array(self.short_factors))
        return omega / factors.astype(omega.dtype).reshape(1, -1, 1)


@dataclasses.dataclass(frozen=True)
class Proportional(Scaling):
    """Lets only the first pairs rotate, at the frequencies that they would have if the whole head did."""

    proportion: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.proportion <= 1:
            raise UsageError(f"proportion must be above 0 and at most 1, got {self.proportion}.")

    def apply(self, omega: Omega, inv_freq: InverseFrequencies) -> Omega:
        pairs = omega.shape[1]
        rotating = np.arange(pairs) < int(self.proportion * pairs)
        if not rotating.any():
            raise UsageError(f"proportion={self.proportion} leaves none of {pairs} pairs rotating. Use a larger one.")
        return jnp.where(rotating[None, :, None], omega / self.factor, 0)


SCALINGS: dict[ScalingName | None, Any] = {
    None: Scaling,
    "linear": Linear,
    "ntk": NTK,
    "yarn": YaRN,
    "dynamic": Dynamic,
    "llama3": Llama3,
    "longrope": LongRoPE,
    "proportional": Proportional,
}
SCALING_OPTIONS = tuple(dict.fromkeys(field.name for cls in SCALINGS.values() for field in dataclasses.fields(cls)))


def scaling_of(encoding: Any, **measured: Array) -> Scaling:
    """Build the part that an encoding's `scaling` names, from its options that are not None and from `measured`."""
    name = encoding.scaling
    given = {option: getattr(encoding, option, None) for option in SCALING_OPTIONS}
    given = {option: value for option, value in given.items() if value is not None}
    fields = {field.name: field for field in dataclasses.fields(SCALINGS[name])}
    for option in given:
        if option not in fields:
            kinds = [kind for kind, cls in SCALINGS.items() if kind and option in cls.__dataclass_fields__]
            raise UsageError(f"{option} and scaling={' or '.join(kinds)} go together. Set that, or leave {option} out.")
    for option, field in fields.items():
        if option not in given and field.default is dataclasses.MISSING:
            raise UsageError(f"scaling={name} and {option} go together. Add {option}=...")
    require_positive(encoding, *given.keys() & {"trained_length", "length", "gain"})
    factor = given.get("factor", 1)
    if name != "linear" and (isinstance(factor, tuple) or factor < 1):
        raise UsageError(f"This scaling needs one factor of at least 1, got {factor}.")
    if "turns" in given and not 0 < given["turns"][0] <= given["turns"][1]:
        raise UsageError(f"turns must be (fewest, most), both above 0, got {given['turns']}.")
    return SCALINGS[name](**given, **measured)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """Return YaRN's gain on queries and keys. DeepSeek calls the weight mscale."""
    return 1 + 0.1 * weight * math.log(factor)


class _GeometricSequence:
    """Inverse frequencies as a geometric sequence, whose index 0 is the highest."""

    def __init__(self, inv_freq: InverseFrequencies) -> None:
        rotating = inv_freq[inv_freq > 0]
        if rotating.min() == rotating.max():
            raise UsageError(
                "This scaling treats fast and slow pairs differently, but the encoding has only one frequency at "
                "this head width. Use scaling=linear, wider heads, or a range of frequencies."
            )
        self.highest = float(rotating.max())
        self.last = len(rotating) - 1
        self.step = math.log(self.highest / rotating.min()) / self.last

    def index_of(self, omega: Omega) -> Float[Array, "#heads pairs 1"]:
        return -0.5 * jnp.log(_squared_frequency(omega, unit=self.highest)) / self.step

    def correction_index(self, rotations: float, length: float) -> float:
        return (math.log(self.highest * length / (2 * math.pi)) - math.log(rotations)) / self.step


def _squared_frequency(omega: Omega, unit: float = 1.0) -> Float[Array, "#heads pairs 1"]:
    """Return it kept above 0, since some pairs have frequency 0, and a root or a logarithm has no gradient there."""
    return jnp.maximum((omega**2).sum(axis=-1, keepdims=True) / unit**2, 1e-30)
