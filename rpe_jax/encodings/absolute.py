"""Absolute position embeddings, which act on the input tokens: a learned table, sinusoids, and a small network."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError, require_at_most
from rpe_jax.encodings.arguments import checked_tokens, dims_of, own_key, parameter, require_grid
from rpe_jax.encodings.frequencies import Wavelengths, check_wavelengths, inverse_frequencies
from rpe_jax.encodings.interface import Dims, Encoding, Params, Tokens
from rpe_jax.functional import (
    EXACT,
    Interpolation,
    Layout,
    Positions,
    PositionsLike,
    at_least_float32,
    nan_unless,
    resize_rows,
    rotate_pairs,
    row_major,
    take_rows,
    whole_cells,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learned(Encoding):
    """ViT's table (Dosovitskiy et al., arXiv 2010.11929). Positions on another grid get it resized.

    Row 0 of the parameter "table" serves all prefix tokens. The cells follow in row-major order or, for an axial
    table, each axis's rows in the order of the grid's shape.

    Attributes:
        table: "full" has a row for each cell; "axial" adds up one row for each coordinate.
        interpolation: "cubic" is JAX's and timm's kernel, "torch-cubic" is PyTorch's default bicubic.
    """

    _name = "learned"

    table: Literal["full", "axial"] = "full"
    interpolation: Interpolation = "cubic"

    @property
    def integer_positions(self) -> bool:
        return True

    def init_embedding(self, key: PRNGKeyArray, dims: Dims) -> Params:
        grid = require_grid(self, dims)
        rows = 1 + (math.prod(grid) if self.table == "full" else sum(grid))
        return {"dims": dims, "table": 0.02 * jax.random.normal(own_key(self, key), (rows, dims.width))}

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        tokens, checked = checked_tokens(params, tokens, positions)
        built = require_grid(self, dims_of(params))
        grid = checked.grid or built
        cells = whole_cells(positions, checked, str(self), inside=grid)
        coordinates = list(jnp.unstack(cells.whole, axis=-1))
        table = at_least_float32(parameter(params, "table"))
        if self.table == "full":
            added = take_rows(resize_rows(table[1:], built, grid, self.interpolation), row_major(coordinates, grid))
        else:
            axes = zip(jnp.split(table[1:], np.cumsum(built)[:-1]), built, grid, coordinates[::-1], strict=True)
            added = sum(
                take_rows(resize_rows(rows, (old,), (new,), self.interpolation), at) for rows, old, new, at in axes
            )
        added = jnp.where(cells.prefix[..., None], table[0].reshape(*[1] * cells.prefix.ndim, -1), added)
        return (tokens + nan_unless(cells.valid[..., None], added)).astype(tokens.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Waves(Encoding):
    """Each coordinate gets a run of channel pairs, at geometrically spaced frequencies. Any others are untouched.

    Attributes:
        base: the inverse frequencies fall from 1 radian a unit towards 1 / base. None means 10,000 for one coordinate
            and 100 for more.
        wavelengths: instead of `base`, the shortest and the longest wavelength, in the positions' units.
    """

    _positive = ("base",)

    base: float | None = None
    wavelengths: Wavelengths | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_wavelengths(self, "base")

    def init_embedding(self, key: PRNGKeyArray, dims: Dims) -> Params:
        self._inverse_frequencies(dims)
        return {"dims": dims}

    def _inverse_frequencies(self, dims: Dims) -> Float[np.ndarray, " count"]:
        if dims.width < 2 * dims.coords:
            raise UsageError(
                f"{self} needs a pair of channels for each of the {dims.coords} coordinates, but the width is "
                f"{dims.width}. Use tokens at least {2 * dims.coords} wide."
            )
        return inverse_frequencies(dims.width // (2 * dims.coords), dims.coords, self.base, self.wavelengths)

    def _angles(self, params: Params, positions: Positions) -> Float[Array, "*batch tokens coords count"]:
        values = positions.values
        inv_freq = jnp.asarray(self._inverse_frequencies(dims_of(params)), values.dtype)
        return values[..., None] * inv_freq.reshape(*[1] * values.ndim, -1)

    def _sinusoids(self, params: Params, positions: Positions, layout: Layout) -> Tokens:
        angles = self._angles(params, positions)
        waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1 if layout == "interleaved" else -2)
        waves = waves.reshape(*angles.shape[:-2], 2 * angles.shape[-2] * angles.shape[-1])
        return jnp.pad(waves, [(0, 0)] * (waves.ndim - 1) + [(0, dims_of(params).width - waves.shape[-1])])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sinusoidal(Waves):
    """Add sines and cosines of the position (Vaswani et al., arXiv 1706.03762).

    Attributes:
        layout: within a coordinate's run, "interleaved" alternates sine and cosine; "half" has all sines first.
    """

    _name = "sinusoidal"

    base: float | None = 10_000.0
    layout: Layout = "interleaved"

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        tokens, positions = checked_tokens(params, tokens, positions)
        return (tokens + self._sinusoids(params, positions, self.layout)).astype(tokens.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Multiplicative(Waves):
    """Scale each channel by 1 + amplitude * s(r), where s is what `sinusoidal` would add.

    Attributes:
        amplitude: the depth of the modulation. Below 1, no channel is ever scaled to zero.
    """

    _name = "multiplicative"
    _positive = ("base", "amplitude")

    amplitude: float = 0.5

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        tokens, positions = checked_tokens(params, tokens, positions)
        return (tokens * (1 + self.amplitude * self._sinusoids(params, positions, "interleaved"))).astype(tokens.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotational(Waves):
    """Rotate the token itself, x = Rot(Omega r) e, before any projection.

    Norms are kept. The projections do not commute with the rotation, so attention sees absolute position.
    """

    _name = "rotational"

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        tokens, positions = checked_tokens(params, tokens, positions)
        angles = self._angles(params, positions)
        return rotate_pairs(tokens, angles.reshape(*angles.shape[:-2], angles.shape[-2] * angles.shape[-1]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Continuous(Encoding):
    """Add tanh(scale * r W1 + b) W2, a learned smooth function of real coordinates.

    The units' slopes start spread from 1 to 1/100, so some are unsaturated for any coordinates up to about 100.

    Attributes:
        hidden: the number of hidden units.
        scale: multiplies the coordinates. Choose it to bring them to between about 1 and 100.
    """

    _name = "continuous"
    _positive = ("hidden", "scale")

    hidden: int = 32
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_most(2**24, hidden=self.hidden)

    def init_embedding(self, key: PRNGKeyArray, dims: Dims) -> Params:
        first, second, third = jax.random.split(own_key(self, key), 3)
        slopes = jnp.asarray(np.geomspace(1, 0.01, self.hidden)[None] / dims.coords**0.5)
        return {
            "dims": dims,
            "hidden_kernel": jax.random.normal(first, (dims.coords, self.hidden)) * slopes,
            "hidden_bias": jax.random.uniform(second, (self.hidden,), minval=-1, maxval=1),
            "output_kernel": jax.random.normal(third, (self.hidden, dims.width)) / self.hidden**0.5,
        }

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        tokens, positions = checked_tokens(params, tokens, positions)
        values = nan_unless(jnp.isfinite(positions.values), positions.values)  # tanh would hide an infinity
        inputs = jnp.matmul(self.scale * values, parameter(params, "hidden_kernel"), precision=EXACT)
        hidden = jnp.tanh(inputs + jnp.broadcast_to(parameter(params, "hidden_bias"), inputs.shape))
        return (tokens + jnp.matmul(hidden, parameter(params, "output_kernel"), precision=EXACT)).astype(tokens.dtype)
