"""Attention biases: functions of the distance between a query and a key, and tables of their integer offset."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rpe_jax._errors import UsageError, require_at_least, require_at_most
from rpe_jax.encodings.arguments import checked_pairs, dims_of, own_key, parameter, require_grid
from rpe_jax.encodings.interface import Bias, Dims, Encoding, Params, Queries
from rpe_jax.functional import (
    EXACT,
    Interpolation,
    Offsets,
    Positions,
    PositionsLike,
    alibi_slopes,
    at_least_float32,
    cell_offsets,
    nan_unless,
    resize_rows,
    row_major,
    t5_buckets,
    take_rows,
    whole_cells,
)
from rpe_jax.functional.attention import BiasFunction, DistanceFunction, hide_future

# The weights start at 0 and must reach a few units, which Adam's small steps would otherwise take long to do.
_WEIGHT_GAIN = 4.0
_PREFIX_ROWS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistanceBias(Encoding):
    """A bias that depends on positions only through their Euclidean distance."""

    def bias(self, params: Params, q: Queries, query_positions: PositionsLike, key_positions: PositionsLike) -> Bias:
        return self._distance_function(params)(*checked_pairs(params, q, query_positions, key_positions))

    def _bias_functions(self, params: Params) -> list[BiasFunction]:
        if type(self).bias is not DistanceBias.bias:
            return super()._bias_functions(params)
        return [self._distance_function(params)]

    def _distance_function(self, params: Params) -> DistanceFunction:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ALiBi(DistanceBias):
    """Subtract each head's slope times the Euclidean distance (Press et al., arXiv 2108.12409).

    A pair with a prefix token gets no bias. Distance has no direction, so alone this cannot tell left from right.

    Attributes:
        causal: also mask the keys at later positions. It needs one coordinate.
        scale: multiplies the distances. The slopes suit neighbours that are about 1 apart.
    """

    _name = "alibi"
    _positive = ("scale",)

    causal: bool = False
    scale: float = 1.0

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        require_time(self, dims)
        return {"dims": dims}

    def _distance_function(self, params: Params) -> DistanceFunction:
        dims = dims_of(params)
        require_time(self, dims)
        return DistanceFunction(self.scale * alibi_slopes(dims.num_heads), causal=self.causal)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distance(DistanceBias):
    """Add a learned function of the distance to each head's logits, which no shift, rotation or mirror changes.

    The function is a weighted sum of Gaussians, less a fixed slope times the distance. The parameter "weights" is
    `[heads, gaussians]`, and starts at 0. A pair with a prefix token gets no bias. The defaults suit angstroms.

    Attributes:
        reach: the Gaussians' centres are spread evenly from 0 to this distance. Their deviation is their spacing.
        gaussians: how many there are.
        slope: the first head's fall for each unit of distance. The others' go down geometrically towards a sixteenth
            of it. 0 leaves only the Gaussians.
    """

    _name = "distance"
    _positive = ("reach",)

    reach: float = 6.0
    gaussians: int = 16
    slope: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, gaussians=self.gaussians)
        require_at_most(256, gaussians=self.gaussians)
        if self.slope < 0:
            raise UsageError(f"slope must be 0 or above, got {self.slope}.")

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return {"dims": dims, "weights": jnp.zeros((dims.num_heads, self.gaussians))}

    def _distance_function(self, params: Params) -> DistanceFunction:
        heads = dims_of(params).num_heads
        slopes = jnp.asarray(self.slope * 16.0 ** (-np.arange(heads) / heads))
        weights = _WEIGHT_GAIN * at_least_float32(parameter(params, "weights"))
        return DistanceFunction(slopes, weights, inverse_spacing=(self.gaussians - 1) / self.reach)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffsetTable(Encoding):
    """A bias that depends on positions only through whole-number offsets. Its one parameter is "table"."""

    causal = False  # an option of T5

    @property
    def integer_positions(self) -> bool:
        return True

    def bias(self, params: Params, q: Queries, query_positions: PositionsLike, key_positions: PositionsLike) -> Bias:
        q, queries, keys = checked_pairs(params, q, query_positions, key_positions)
        name, grid = str(self), self._grid(dims_of(params), queries, keys)
        offsets = cell_offsets(
            whole_cells(query_positions, queries, name), whole_cells(key_positions, keys, name), name, within=grid
        )
        bias = self._look_up(params, q, offsets, grid).astype(q.dtype)
        bias = nan_unless(offsets.valid[..., None, :, :], bias)
        return hide_future(bias, queries, keys) if self.causal else bias

    def _grid(self, dims: Dims, queries: Positions, keys: Positions) -> tuple[int, ...] | None:
        """The grid whose offsets the table holds, or None if it serves any offset."""
        return None

    def _look_up(self, params: Params, q: Array, offsets: Offsets, grid: tuple[int, ...] | None) -> Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelativeBias(OffsetTable):
    """Swin's table: a learned number for each head and each offset in the grid (Liu et al., arXiv 2103.14030).

    Rows are the offsets, query minus key, in row-major order, and then three for a prefix token as the query, as
    the key, and as both. Positions on another grid get the table resized.

    Attributes:
        interpolation: the kernel that resizes it, as in `learned`.
    """

    _name = "relative-bias"

    interpolation: Interpolation = "cubic"

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        rows = math.prod(_offset_grid(require_grid(self, dims))) + _PREFIX_ROWS
        table = 0.02 * jax.random.truncated_normal(own_key(self, key), -2, 2, (rows, dims.num_heads))
        return {"dims": dims, "table": table}

    def _grid(self, dims: Dims, queries: Positions, keys: Positions) -> tuple[int, ...]:
        if queries.grid and keys.grid and queries.grid != keys.grid:
            raise UsageError(
                f"{self} needs queries and keys on one grid, got {queries.grid} and {keys.grid}. "
                "Give both Positions the grid that holds them all."
            )
        return keys.grid or queries.grid or require_grid(self, dims)

    def _look_up(self, params: Params, q: Array, offsets: Offsets, grid: tuple[int, ...] | None) -> Array:
        assert grid is not None
        table, built = at_least_float32(parameter(params, "table")), require_grid(self, dims_of(params))
        resized = resize_rows(table[:-_PREFIX_ROWS], _offset_grid(built), _offset_grid(grid), self.interpolation)
        cells = [size - 1 - step for step, size in zip(offsets.steps, grid[::-1], strict=True)]
        table = jnp.concatenate([resized, table[-_PREFIX_ROWS:]])
        return _by_head(table, row_major(cells, _offset_grid(grid)), offsets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5(OffsetTable):
    """T5's bias: a learned number for each head and bucket of distance (Raffel et al., arXiv 1910.10683).

    Each coordinate has its own run of `buckets` rows, and their values are added. Three more rows are for a prefix
    token as the query, as the key, and as both.

    Attributes:
        buckets: buckets for each coordinate, half of them for each direction unless `causal`.
        max_distance: the distance from which on all offsets share a bucket.
        causal: spend all buckets on the past, and mask the keys at later positions. It needs one coordinate.
    """

    _name = "t5"

    buckets: int = 32
    max_distance: int = 128
    causal: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = 1 if self.causal else 2
        if not 2 * sides <= self.buckets <= 1024 or self.buckets % sides:
            kind = "" if self.causal else "even, and "
            raise UsageError(f"buckets must be {kind}between {2 * sides} and 1024, got {self.buckets}.")
        if not (exact := self.buckets // sides // 2) < self.max_distance <= 2**24:
            raise UsageError(
                f"max_distance must be above the {exact} distances that have a bucket each, and at most 2**24, "
                f"got {self.max_distance}."
            )

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        require_time(self, dims)
        shape = (dims.coords * self.buckets + _PREFIX_ROWS, dims.num_heads)
        return {"dims": dims, "table": 0.02 * jax.random.normal(own_key(self, key), shape)}

    def _look_up(self, params: Params, q: Array, offsets: Offsets, grid: tuple[int, ...] | None) -> Array:
        table = at_least_float32(parameter(params, "table"))
        terms = []
        for axis, step in enumerate(offsets.steps):
            bucket = t5_buckets(step, buckets=self.buckets, max_distance=self.max_distance, causal=self.causal)
            terms.append(_by_head(table, axis * self.buckets + bucket, offsets))
        prefix = (offsets.query_prefix | offsets.key_prefix)[..., None, :, :]
        return jnp.where(prefix, terms[0], sum(terms))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shaw(OffsetTable):
    """Shaw's key term, q . E[clipped offset] / sqrt(head_dim) (Shaw et al., arXiv 1803.02155).

    The heads share E. Its channels are split between the coordinates, and its last row is for pairs with a prefix
    token. The paper's second table, for the values, is left out.

    Attributes:
        max_offset: offsets beyond this, in either direction, share a row.
    """

    _name = "shaw"
    _positive = ("max_offset",)
    _reads_queries = True

    max_offset: int = 4

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        if dims.head_dim < dims.coords:
            raise UsageError(f"{self} needs a channel for each of {dims.coords} coordinates. Use wider heads.")
        table = jax.random.normal(own_key(self, key), (2 * self.max_offset + 2, dims.head_dim))
        return {"dims": dims, "table": table / dims.head_dim**0.5}

    def _look_up(self, params: Params, q: Array, offsets: Offsets, grid: tuple[int, ...] | None) -> Array:
        coords, head_dim, reach = len(offsets.steps), q.shape[-1], self.max_offset
        queries = jnp.array_split(at_least_float32(q), coords, axis=-1)
        tables = jnp.array_split(at_least_float32(parameter(params, "table")) / head_dim**0.5, coords, axis=-1)
        prefix = offsets.query_prefix | offsets.key_prefix
        terms = []
        for step, part, table in zip(offsets.steps, queries, tables, strict=True):
            # Score each query against the few rows, and then pick: no array holds a vector for each pair.
            scores = jnp.einsum("...qhd,rd->...hqr", part, table, precision=EXACT)
            rows = jnp.where(prefix, 2 * reach + 1, jnp.clip(step, -reach, reach) + reach)
            terms.append(jnp.take_along_axis(scores, rows[..., None, :, :], axis=-1, mode="promise_in_bounds"))
        return sum(terms[1:], terms[0])


def _offset_grid(grid: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(2 * size - 1 for size in grid)


def _by_head(table: Float[Array, "rows heads"], rows: Int[Array, "*batch queries keys"], offsets: Offsets) -> Array:
    """Look up [*batch, heads, queries, keys]. A pair with a prefix token reads one of the table's last rows."""
    kind = offsets.query_prefix + 2 * offsets.key_prefix
    rows = jnp.where(kind > 0, len(table) - _PREFIX_ROWS + kind - 1, rows)
    return jnp.moveaxis(take_rows(table, rows), -1, -3)


def require_time(encoding: ALiBi | T5, dims: Dims) -> None:
    """Only a line has a future."""
    if encoding.causal and dims.coords != 1:
        raise UsageError(
            f"{encoding} needs one coordinate to tell past from future, got {dims.coords}. "
            "Leave out causal=true, or number the tokens along one axis."
        )
