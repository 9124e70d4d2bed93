"""Token positions: real coordinates, what is statically known about them, and their augmentation.

Positions become floats, and that never changes them silently. One that float32 would spoil is an error where its value
is known, and NaN under `jit`. One far value among near ones marks padding, and may be rounded.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Self, overload

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real

from rpe_jax._errors import UsageError
from rpe_jax.functional.precision import at_least_float32, is_half_precision, nan_unless

_AXIS_HINT = " For one coordinate that differs by example, pass positions[..., None]."
_LAST_EXACT = 2**24  # float32 holds every whole number up to here
FAR = _LAST_EXACT // 2
_ORIGIN = "Subtract an origin first, such as the earliest time, and divide by your unit."
_CONVERT = "If the rounding does not matter, convert the positions to float32 yourself."


def grid_positions(height: int, width: int) -> Float[Array, "tokens 2"]:
    """The (x, y) coordinates of a grid's cells, row by row.

    Example:
        >>> grid_positions(2, 2).tolist()
        [[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
    """
    return Positions.for_grid(height, width).values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Positions:
    """Coordinates, with the two static facts that tables need. It can be passed through `jit`.

    Attributes:
        values: a row of coordinates for every token, prefix tokens included.
        grid: the shape of the grid that the coordinates index, slowest axis first: `(height, width)` for
            (x, y) coordinates, `(length,)` for one coordinate. `values` may hold any of its cells in any order.
        prefix: how many leading tokens are class or register tokens, which have no cell.

    Example:
        >>> positions = Positions.for_grid(2, 3).with_prefix(1)
        >>> positions.values[0].tolist(), positions.grid, positions.prefix
        ([1.0, 0.5], (2, 3), 1)
    """

    values: Float[Array, "*batch tokens coords"]
    grid: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    prefix: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def for_grid(cls, *shape: int) -> Self:
        """Every cell of a grid, in row-major order. The first coordinate runs along the last axis."""
        if not all(isinstance(size, numbers.Integral) for size in shape):
            raise UsageError(f"A grid's sizes are separate whole numbers, as in for_grid(2, 3); got {list(shape)}.")
        if not shape or min(shape) < 1:
            raise UsageError(f"A grid needs at least one cell along each axis, got the shape {list(shape)}.")
        cells = np.indices(shape, dtype=np.float32).reshape(len(shape), -1)
        with jax.ensure_compile_time_eval():  # so that the values are known inside `jit` too
            return cls(jnp.asarray(cells[::-1].T), grid=shape)

    def with_prefix(self, count: int, mask: Bool[Array, "*batch tokens"] | None = None) -> Self:
        """Put `count` more tokens in front, at the centroid of the real tokens.

        The centroid moves with the tokens, so a relative encoding stays translation invariant. `mask` is
        False at padding, which does not count.
        """
        if count == 0:
            return self
        values = as_positions(self).values
        real = values[..., self.prefix :, :]
        if mask is None:
            centroid = real.mean(axis=-2, keepdims=True)
        else:
            if jnp.shape(mask)[-1:] != values.shape[-2:-1]:
                raise UsageError(
                    f"mask needs an entry for each of the {values.shape[-2]} tokens, got {list(jnp.shape(mask))}."
                )
            real, keep = jnp.broadcast_arrays(real, jnp.asarray(mask, bool)[..., self.prefix :, None])
            total = jnp.where(keep, real, 0).sum(axis=-2, keepdims=True)
            centroid = total / jnp.maximum(keep.sum(axis=-2, keepdims=True), 1)
            values = jnp.broadcast_to(values, (*real.shape[:-2], *values.shape[-2:]))
        values = jnp.concatenate([jnp.repeat(centroid, count, axis=-2), values], axis=-2)
        return dataclasses.replace(self, values=values, prefix=self.prefix + count)

    def first(self, count: int) -> "Positions":
        """The positions of the first `count` tokens."""
        checked = as_positions(self)
        return dataclasses.replace(checked, values=checked.values[..., :count, :], prefix=min(self.prefix, count))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Checked(Positions):
    """What `as_positions` returns. A slice of these, such as a tile's, is not judged as a whole sequence again.

    Attributes:
        length: of the whole sequence, once `with_length` has set it.
    """

    length: Array | None = None


# [tokens], [tokens, coords] or [*batch, tokens, coords]. `as_positions` checks them against the tokens.
PositionsLike = Positions | Real[ArrayLike, "..."] | Sequence[Any]


def as_positions(positions: PositionsLike, like: tuple[int, ...] | None = None) -> Positions:
    """Check positions, and give their values a coordinate axis and at least float32.

    Args:
        positions: a `Positions`, or an array `[tokens]`, `[tokens, coords]` or `[*batch, tokens, coords]`.
        like: the `(*batch, tokens)` shape of the array that they describe. The values then get exactly as many
            batch axes, of size 1 where they are shared.
    """
    if positions is None:
        raise UsageError("positions is None. Give one for each token, such as jnp.arange(tokens).")
    if not isinstance(positions, Positions):
        positions = Positions(positions)  # pyright: ignore[reportArgumentType]
    values = float_positions(positions.values)
    if values.ndim == 0:
        raise UsageError("positions must have a row for each token, got a scalar. For one token, pass [t].")
    if values.ndim == 1:
        values = values[:, None]
    if not isinstance(positions.grid, tuple | list | None):
        raise UsageError(f"grid must be a tuple of sizes, such as (6,) or (2, 3), got {positions.grid!r}.")
    grid = None if positions.grid is None else tuple(positions.grid)
    if grid is not None and len(grid) != values.shape[-1]:
        raise UsageError(
            f"The grid {grid} has {len(grid)} axes, but the positions have {values.shape[-1]} coordinates."
        )
    if not 0 <= positions.prefix <= values.shape[-2]:
        raise UsageError(f"prefix must be between 0 and the {values.shape[-2]} tokens, got {positions.prefix}.")
    length = None
    if isinstance(positions, _Checked):
        length = positions.length
    elif is_traced(positions.values):
        values = nan_without_origin(values)
    else:
        require_origin(known_values(positions, values.shape), values.dtype)
    if like is not None:
        values = _aligned(values, like)
    return _Checked(values, grid, positions.prefix, length)


def masked_positions(given: PositionsLike, like: tuple[int, ...], real: Array | None) -> PositionsLike:
    """Move padding that is far away or not finite to the origin, where its results and gradients are finite.

    `like` is as for `as_positions`, and `real` is False at padding, with as many axes.
    """
    if real is None:
        return given
    positions = as_positions(given)
    if not is_traced(given) and (np.abs(known_values(given, positions.values.shape)) <= FAR).all():
        return given  # a table can refuse only the values that stay known
    values = as_positions(positions, like).values
    shared = tuple(axis for axis, size in enumerate(values.shape[:-2]) if size == 1)
    real = real.any(axis=shared, keepdims=True)[..., None]
    values = jnp.where(real | (jnp.abs(values) <= FAR), values, 0)
    values = nan_without_origin(values, real)
    return dataclasses.replace(positions, values=values.reshape(positions.values.shape))


def paired_positions(
    positions: PositionsLike,
    key_positions: PositionsLike,
    like: tuple[int, ...],
    real: Array | None,
    *,
    share_length: bool,
    causal: bool = False,
) -> tuple[PositionsLike, PositionsLike]:
    """Return the queries' and the keys' positions with harmless padding, and if asked, with one length for both.

    `like` is the keys' `(*batch, keys)`, and `real` is False at their padding.
    """
    self_attention = key_positions is positions
    key_positions = masked_positions(key_positions, like, real)
    if self_attention:
        positions = key_positions
    if not share_length:
        return positions, key_positions
    length = sequence_length(as_positions(key_positions, like), real)
    if not self_attention and not causal:  # otherwise the real queries are among the keys
        length = jnp.maximum(length, sequence_length(positions))
    return with_length(positions, length), with_length(key_positions, length)


def sequence_length(given: PositionsLike, real: Array | None = None) -> Array:
    """Return what `with_length` has set, or else the batch's largest position plus one, padding aside."""
    length = fixed_length(given)
    if length is not None:
        return length
    last = as_positions(given).values.max(axis=-1)
    if real is not None:
        real, last = jnp.broadcast_arrays(real, last)
        last = jnp.where(real, last, 0)
    return last.max(initial=0) + 1


def fixed_length(given: PositionsLike) -> Array | None:
    """Return what `with_length` has set, or None."""
    return given.length if isinstance(given, _Checked) else None


def with_length(given: PositionsLike, length: Array) -> Positions:
    """Return the positions as a part of a sequence of this length, for a scaling that depends on it."""
    positions = as_positions(given)
    return _Checked(positions.values, positions.grid, positions.prefix, length)


def known_values(given: PositionsLike, shape: tuple[int, ...]) -> np.ndarray:
    """Return values that are not traced, in float64 and in this shape."""
    return np.asarray(given.values if isinstance(given, Positions) else given, np.float64).reshape(shape)


def axis_hint(shape: tuple[int, ...], coords: int) -> str:
    """Return advice for `[batch, tokens]` ids that were read as `[tokens, coords]`, since the two sizes are equal."""
    if coords == 1 and shape[-1] == shape[-2]:
        return _AXIS_HINT
    return ""


def _aligned(values: Array, like: tuple[int, ...]) -> Array:
    *batch, tokens = like
    missing = len(like) + 1 - values.ndim
    if values.shape[-2] != tokens:
        raise UsageError(
            f"Got {values.shape[-2]} positions for {tokens} tokens. Positions are [tokens], [tokens, coords] or "
            f"[*batch, tokens, coords], class tokens included.{_AXIS_HINT if values.shape == like else ''}"
        )
    if missing < 0 or any(n not in (1, m) for n, m in zip(values.shape[:-2], batch[missing:], strict=True)):
        raise UsageError(
            f"The positions have batch shape {list(values.shape[:-2])}, but the tokens have {batch}. "
            "Give one set of positions for each example, or one for all."
        )
    return values.reshape(*[1] * missing, *values.shape)


def last_exact(dtype: DTypeLike) -> float:
    """Return the number up to which a float type holds every whole number."""
    return 2.0 ** (jnp.finfo(dtype).nmant + 1)


def is_traced(tree: Any) -> bool:
    """Tell whether any value is unknown, as the arguments of `jit` are."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def float_positions(given: Any) -> Array:
    """Return an array, or nested lists, as floats of at least 32 bits. In x64 mode, int64 becomes float64."""
    # Indexing a known array inside jit gives a tracer, so look at the values first.
    known = [np.asarray(leaf) for leaf in jax.tree.leaves(given) if not is_traced(leaf)]
    for leaf in known:
        _require_numbers(leaf)
    values = jnp.asarray(given)
    if values.dtype.itemsize == 8 and not jnp.iscomplexobj(values):
        return values.astype(jnp.float64)
    _require_exact_far_values(known)
    traced = is_traced(given)
    if is_half_precision(values):
        limit = int(last_exact(values.dtype))
        if traced or any((np.abs(leaf) >= limit).any() for leaf in known):
            raise UsageError(
                f"The positions are {values.dtype}, which cannot tell {limit} from {limit + 1}. Keep them as integers "
                "or in float32 when you cast a model or its inputs."
            )
    if not traced:
        _require_distinct(np.asarray(given))
    elif jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= 4 and values.size:
        return _nan_where_rounded(values)
    return at_least_float32(values)


def require_origin(known: np.ndarray, dtype: DTypeLike) -> None:
    """Refuse positions [..., coords] that are all so far out that `dtype` cannot tell neighbours apart."""
    known = known.reshape(math.prod(known.shape[:-1]), known.shape[-1])
    distant = (np.abs(known) > last_exact(dtype)).all(axis=0)
    if known.size and distant.any():
        raise UsageError(
            f"The positions are all beyond {last_exact(dtype):,.0f}, as {known[0, distant][0]:g} is, where "
            f"{jnp.dtype(dtype)} cannot tell neighbouring whole numbers apart. {_ORIGIN}"
        )


def nan_without_origin(
    values: Float[Array, "*batch tokens coords"], real: ArrayLike = True
) -> Float[Array, "*batch tokens coords"]:
    """Give NaN to each example whose real tokens `require_origin` would refuse.

    `jit` rounds float64 arguments such as Unix times before any code sees them, so their size is the only sign.
    """
    near = real & (jnp.abs(values) <= last_exact(values.dtype))
    return nan_unless(near.any(axis=-2, keepdims=True) | jnp.logical_not(real), values)


def _require_numbers(leaf: np.ndarray) -> None:
    if leaf.dtype.kind in "mMOSU":
        raise UsageError(f"positions must be numbers, got {leaf.dtype}. For dates: {_ORIGIN}")
    if leaf.dtype.kind == "c":
        raise UsageError(f"positions must be real numbers, got {leaf.dtype}. Give the two parts as two coordinates.")
    if not np.isfinite(leaf).all():
        raise UsageError("positions contain NaN or infinity. Give padding any finite position, and mask it.")
    if leaf.dtype.kind in "iu":
        narrowed = jax.dtypes.canonicalize_dtype(leaf.dtype)
        wrapped = leaf[leaf.astype(narrowed) != leaf]
        if wrapped.size:
            raise UsageError(f"The position {wrapped[0]} does not fit in {narrowed}. {_ORIGIN}")


def _is_narrowed(leaf: np.ndarray) -> bool:
    return jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype


def _require_exact_far_values(known: list[np.ndarray]) -> None:
    converted = [leaf.ravel() for leaf in known if leaf.dtype.kind in "iu" or _is_narrowed(leaf)]
    if not converted:
        return
    values = np.concatenate(converted, dtype=np.float64)
    far = values[np.abs(values) > FAR]
    is_padding = len(np.unique(far)) == 1 and far.size < sum(leaf.size for leaf in known)
    rounded = far[(far.astype(np.float32) != far) & (np.abs(far) > _LAST_EXACT)]
    if rounded.size and not is_padding:
        raise UsageError(
            f"float32 would round the position {rounded[0]} to {float(np.float32(rounded[0]))}. {_ORIGIN} {_CONVERT}"
        )


def _require_distinct(values: np.ndarray) -> None:
    """Refuse float64 positions of which float32 would merge more than a tenth with a neighbour."""
    if values.dtype.kind != "f" or not _is_narrowed(values) or values.ndim == 0:
        return
    token_axis = max(values.ndim - 2, 0)
    ordered = np.sort(np.moveaxis(values, token_axis, -1))
    apart = np.diff(ordered) > 1e-3
    merged = apart & (np.diff(ordered.astype(np.float32)) == 0)
    if 10 * merged.sum() > apart.sum():
        lower = ordered[..., :-1][merged][0]
        upper = ordered[..., 1:][merged][0]
        raise UsageError(f"float32 cannot tell the positions {lower} and {upper} apart. {_ORIGIN} {_CONVERT}")


def _nan_where_rounded(whole: Array) -> Array:
    values = whole.astype(jnp.float32)
    far = jnp.abs(values) > FAR
    limits = jnp.iinfo(whole.dtype)
    lowest_far = jnp.where(far, whole, whole.dtype.type(limits.max)).min()
    highest_far = jnp.where(far, whole, whole.dtype.type(limits.min)).max()
    is_padding = (lowest_far == highest_far) & ~far.all()
    rounded = values.astype(whole.dtype) != whole
    return nan_unless(~rounded | is_padding, values)


@overload
def augment_positions(
    key: PRNGKeyArray, positions: Positions, *, shift: float = ..., jitter: float = ..., rescale: float = ...
) -> Positions: ...
@overload
def augment_positions(
    key: PRNGKeyArray, positions: ArrayLike, *, shift: float = ..., jitter: float = ..., rescale: float = ...
) -> Array: ...
def augment_positions(
    key: PRNGKeyArray, positions: PositionsLike, *, shift: float = 0.0, jitter: float = 1.0, rescale: float = 1.0
) -> Positions | Array:
    """Shift, then stretch each axis, then scale all axes. One draw serves every token of every example.

    The results are fractional, so encodings with `integer_positions` cannot take them. For a draw an example,
    `vmap` over keys.

    Args:
        key: the source of the draw.
        positions: a `Positions` or an array. The result is of the same kind and shape.
        shift: add a number from U[-shift, shift] to each coordinate.
        jitter: multiply each coordinate by a log-uniform factor between 1 / jitter and jitter.
        rescale: multiply all coordinates by one log-uniform factor between 1 / rescale and rescale.

    Example:
        >>> moved = augment_positions(jax.random.key(0), jnp.array([0.0, 1.0]), shift=5.0)
        >>> round(float(moved[1] - moved[0]), 4)
        1.0

    Source: DINOv3's coordinate augmentation, as timm implements it.
    """
    for name, value, least in (("shift", shift, 0), ("jitter", jitter, 1), ("rescale", rescale, 1)):
        if not least <= value < math.inf:
            raise UsageError(f"{name} must be finite and at least {least}, which switches it off, got {value}.")
    values = as_positions(positions).values
    shape = (*[1] * (values.ndim - 1), 2 * values.shape[-1] + 1)
    draws = jax.random.uniform(key, shape, values.dtype, -1, 1)
    offset, stretch, zoom = draws[..., 0:-1:2], draws[..., 1:-1:2], draws[..., -1:]
    values = (values + shift * offset) * jnp.exp(math.log(jitter) * stretch + math.log(rescale) * zoom)
    if isinstance(positions, Positions):
        return dataclasses.replace(positions, values=values.reshape(jnp.asarray(positions.values).shape))
    return values.reshape(jnp.asarray(positions).shape)


def is_prefix(positions: Positions) -> Bool[Array, "*#batch tokens"]:
    """Which tokens are class or register tokens."""
    *batch, tokens, _ = positions.values.shape
    return (jnp.arange(tokens) < positions.prefix).reshape(*[1] * len(batch), tokens)
