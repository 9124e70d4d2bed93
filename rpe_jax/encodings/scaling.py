"""Stretching a rotary encoding over longer distances than it was trained on."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax._fields import require_positive
from rpe_jax.encodings.arguments import dims_of
from rpe_jax.encodings.dims import Dims
from rpe_jax.encodings.interface import Params
from rpe_jax.encodings.rotary import Rotary
from rpe_jax.functional.precision import at_least_float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledRotary(Rotary):
    """A rotary encoding whose frequencies can be slowed down, with no change to its parameters.

    NTK and YaRN treat a pair according to its rung on the ladder. Here the rung is read from the pair's present
    speed, which gives the published formulas for fixed frequencies and extends them to trained ones.

    Attributes:
        scaling: "linear" slows all pairs by `factor`. "ntk" slows the slowest by `factor`, the fastest not at all.
            "yarn" slows those that turned less than once in training, keeps those that turned 32 times, blends the
            rest, and multiplies queries and keys by 1 + 0.1 ln(factor) (Peng et al., arXiv 2309.00071).
        factor: the new extent over the trained one. For "linear" it may be one number for each coordinate.
        trained_length: for "yarn", the extent of the positions in training.
    """

    scaling: Literal["linear", "ntk", "yarn"] | None = None
    factor: float | tuple[float, ...] | None = None
    trained_length: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "trained_length")
        if (self.scaling is None) != (self.factor is None):
            raise UsageError("scaling and factor go together, as in scaling=linear,factor=2.")
        if (self.scaling == "yarn") != (self.trained_length is not None):
            raise UsageError("scaling=yarn and trained_length go together: scaling=yarn,factor=4,trained_length=2048.")
        if self.scaling == "linear":
            if min(self.factor if isinstance(self.factor, tuple) else [self.factor or 0], default=0) <= 0:
                raise UsageError(f"factor must be above 0, got {self.factor}.")
        elif self.factor is not None and (isinstance(self.factor, tuple) or self.factor < 1):
            raise UsageError(f"scaling={self.scaling} needs one factor of at least 1, got {self.factor}.")

    @property
    def rotation_gain(self) -> float:
        return 1 + 0.1 * math.log(self.factor) if self.scaling == "yarn" and isinstance(self.factor, float) else 1.0

    def _unscaled_frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        raise NotImplementedError

    def _speeds(self, dims: Dims) -> Float[np.ndarray, " rungs"]:
        """The geometric ladder of speeds from which the frequencies start."""
        raise NotImplementedError

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        params = super().init_attention(key, dims)
        self._check_scaling(dims)
        return params

    def frequencies(self, params: Params) -> Float[Array, "#heads pairs coords"]:
        omega = self._unscaled_frequencies(params)
        if self.factor is None:
            return omega
        omega, dims = at_least_float32(omega), dims_of(params)
        self._check_scaling(dims)
        if self.scaling == "linear" or isinstance(self.factor, tuple):
            return omega / jnp.asarray(self.factor, omega.dtype).reshape(1, 1, -1)
        speeds = self._speeds(dims)
        fastest, last = float(speeds.max()), len(speeds) - 1
        step = math.log(fastest / speeds.min()) / last
        squared = (omega**2).sum(axis=-1, keepdims=True) / fastest**2
        rung = -0.5 * jnp.log(jnp.maximum(squared, 1e-30)) / step  # some pairs stand still
        if self.trained_length is None:
            return omega * self.factor ** -jnp.clip(rung / last, 0, 1)
        once = math.log(fastest * self.trained_length / (2 * math.pi)) / step
        low = max(math.floor(once - math.log(32) / step), 0)
        high = min(math.ceil(once), 2 * last + 1)
        slowed = jnp.clip((rung - low) / max(high - low, 0.001), 0, 1)
        return omega * (1 - slowed + slowed / self.factor)

    def _check_scaling(self, dims: Dims) -> None:
        speeds = self._speeds(dims)
        if isinstance(self.factor, tuple) and len(self.factor) != dims.coords:
            raise UsageError(f"factor must be one number, or one for each of {dims.coords} coordinates: {self}.")
        if self.scaling in ("ntk", "yarn") and speeds.min() == speeds.max():
            raise UsageError(
                f"scaling={self.scaling} treats fast and slow pairs differently, but {self} has only one speed at "
                "this head width. Use scaling=linear, wider heads, or a range of frequencies."
            )
