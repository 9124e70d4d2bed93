"""Lookup tables of positions: their integer indices, ALiBi's slopes, T5's buckets, and resizing to another grid.

A bad position is an error where its value is known. Under `jit` it makes every result that it touches NaN, since
JAX itself would clamp the index silently.
"""

import bisect
import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rpe_jax._errors import UsageError
from rpe_jax.functional.positions import Positions, PositionsLike, is_prefix, is_traced, known_values, last_exact
from rpe_jax.functional.precision import EXACT

Interpolation = Literal["cubic", "torch-cubic", "linear"]


class GridIndices(NamedTuple):
    """Tokens as cells. `whole` is 0 at prefix tokens and where `valid` is False.

    `known` holds the other tokens' coordinates, or None if they are traced.
    """

    whole: Int[Array, "*batch tokens coords"]
    valid: Bool[Array, "*batch tokens"]
    prefix: Bool[Array, "*#batch tokens"]
    known: Float[np.ndarray, "*batch real coords"] | None


class Offsets(NamedTuple):
    """Every query with every key. `steps` holds key minus query for each coordinate, and 0 for prefix tokens."""

    steps: tuple[Int[Array, "*batch queries keys"], ...]
    valid: Bool[Array, "*batch queries keys"]
    query_prefix: Bool[Array, "*#batch queries 1"]
    key_prefix: Bool[Array, "*#batch 1 keys"]


def whole_cells(
    given: PositionsLike, checked: Positions, owner: str, inside: tuple[int, ...] | None = None
) -> GridIndices:
    """Read positions as whole numbers, which must lie in the grid `inside` if there is one.

    `checked` is `as_positions(given)`. Inside `jit` its values are traced even where those of `given` are known.
    """
    values = checked.values
    limit = last_exact(values.dtype)
    known = None
    if not is_traced(given.values if isinstance(given, Positions) else given):
        known = known_values(given, values.shape)[..., checked.prefix :, :]
        if (bad := known[(known != np.round(known)) | (np.abs(known) >= limit)]).size:
            raise UsageError(
                f"{owner} looks positions up in a table, so they must be whole numbers below {limit:,.0f}, got "
                f"{bad[0]}. Mark class tokens with Positions.with_prefix. For real coordinates use rope, sinusoidal or "
                "alibi."
            )
        if inside is not None and (bad := known[((known < 0) | (known >= inside[::-1])).any(axis=-1)]).size:
            raise UsageError(
                f"The position {bad[0].astype(int).tolist()} is outside {owner}'s table, whose coordinates run from "
                f"0 to {[size - 1 for size in inside[::-1]]}. Build it with a larger Dims(grid=...), or pass "
                "Positions with the new grid to interpolate it."
            )
    good = (values == jnp.round(values)) & (jnp.abs(values) < limit)
    if inside is not None:
        good &= (values >= 0) & (values < np.reshape(inside[::-1], (1,) * (values.ndim - 1) + (-1,)))
    good, prefix = good.all(axis=-1), is_prefix(checked)
    whole = jnp.where((good & ~prefix)[..., None], values, 0).astype(int)
    return GridIndices(whole, good | (prefix & jnp.isfinite(values).all(axis=-1)), prefix, known)


def cell_offsets(queries: GridIndices, keys: GridIndices, owner: str, within: tuple[int, ...] | None = None) -> Offsets:
    """The offsets of all pairs, which must be ones that occur in the grid `within` if there is one."""
    query_prefix, key_prefix = queries.prefix[..., :, None], keys.prefix[..., None, :]
    steps = tuple(
        jnp.where(query_prefix | key_prefix, 0, keys.whole[..., None, :, axis] - queries.whole[..., :, None, axis])
        for axis in range(queries.whole.shape[-1])
    )
    valid = queries.valid[..., :, None] & keys.valid[..., None, :]
    if within is not None:
        _require_reach(queries.known, keys.known, within, owner)
        for step, size in zip(steps, within[::-1], strict=True):
            valid &= jnp.abs(step) < size
    return Offsets(steps, valid, query_prefix, key_prefix)


def row_major(coordinates: list[Array], grid: tuple[int, ...]) -> Array:
    """The row of each cell. The first coordinate runs along the grid's last axis."""
    return jnp.ravel_multi_index(coordinates[::-1], grid, mode="clip")


def _require_reach(queries: np.ndarray | None, keys: np.ndarray | None, grid: tuple[int, ...], owner: str) -> None:
    if queries is None or keys is None or not queries.size or not keys.size:
        return
    spans = np.maximum(keys.max(axis=-2) - queries.min(axis=-2), queries.max(axis=-2) - keys.min(axis=-2))
    widest = spans.reshape(-1, len(grid)).max(axis=0).astype(int)
    if (widest >= grid[::-1]).any():
        raise UsageError(
            f"Queries and keys are up to {widest.tolist()} apart, which is outside {owner}'s table: it holds offsets "
            f"up to {[size - 1 for size in grid[::-1]]}. Build it with a larger Dims(grid=...), or pass Positions "
            "with the new grid to interpolate it."
        )


def alibi_slopes(num_heads: int) -> Float[Array, " heads"]:
    """The rate at which each head's logits fall with distance.

    With n the largest power of two up to `num_heads`, the first n slopes are 2^(-8 (h + 1) / n). Any further
    heads take the slopes that lie between those, steepest first.

    Example:
        >>> (1 / alibi_slopes(6)).tolist()
        [4.0, 16.0, 64.0, 256.0, 2.0, 8.0]

    Source: Press et al., arXiv 2108.12409.
    """
    if num_heads < 1 or num_heads % 1:
        raise UsageError(f"num_heads must be a whole number, at least 1, got {num_heads}.")
    n = 1 << (int(num_heads).bit_length() - 1)
    steps = np.concatenate([np.arange(1, n + 1), np.arange(num_heads - n) + 0.5])
    return jnp.asarray(2.0 ** (-8 * steps / n), jnp.float32)


def t5_buckets(offsets: Int[Array, "*batch"], *, buckets: int, max_distance: int, causal: bool) -> Int[Array, "*batch"]:
    """The bucket of each offset, key minus query: one for each short distance, then logarithmically wider ones.

    Example:
        >>> t5_buckets(jnp.array([-16, -1, 0, 1, 91]), buckets=32, max_distance=128, causal=False).tolist()
        [10, 1, 0, 17, 31]

    Source: Raffel et al., arXiv 1910.10683.
    """
    side = buckets if causal else buckets // 2
    distance = jnp.maximum(-offsets, 0) if causal else jnp.abs(offsets)
    bucket = 0 * distance
    for edge in _edges(side, max_distance):  # `jnp.searchsorted` cannot take offsets that are sharded
        bucket += distance >= edge
    return bucket if causal else bucket + side * (offsets > 0)


@functools.cache
def _edges(buckets: int, max_distance: int) -> tuple[int, ...]:
    """The shortest distance in each bucket after the first, in integers: a logarithm can round across an edge."""
    exact = buckets // 2
    wide = buckets - exact

    def edge(step: int) -> int:
        # The least n with (n / exact)^wide >= (max_distance / exact)^step.
        bound = max_distance**step * exact ** (wide - step)
        return bisect.bisect_left(range(max_distance + 1), bound, key=lambda n: n**wide)

    return (*range(1, exact), *map(edge, range(wide)))


def resize_matrix(old: int, new: int, method: Interpolation) -> Float[np.ndarray, "new old"]:
    """The weights that resample one axis, with cell centres at half-integers.

    "cubic" and "linear" are those of `jax.image.resize`, and of PyTorch with `antialias=True`: the kernel widens
    when the axis shrinks, and is renormalised at the border. "torch-cubic" is PyTorch's default bicubic: a sharper
    kernel that never widens, with the border cell repeated.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if method == "torch-cubic":
        weights = _keys_kernel(np.abs(centres - np.arange(-2, old + 2)), -0.75)
        inside = weights[:, 2:-2].copy()
        inside[:, 0] += weights[:, :2].sum(axis=1)
        inside[:, -1] += weights[:, -2:].sum(axis=1)
        return inside
    distance = np.abs(centres - np.arange(old)) / max(old / new, 1)
    weights = _keys_kernel(distance, -0.5) if method == "cubic" else np.maximum(1 - distance, 0)
    return weights / weights.sum(axis=1, keepdims=True)


def resize_rows(
    table: Float[Array, "old_cells channels"], old: tuple[int, ...], new: tuple[int, ...], method: Interpolation
) -> Float[Array, "new_cells channels"]:
    """Resample a table whose rows are the cells of a grid, in row-major order."""
    image = table.reshape(*old, -1)
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after:
            weights = jnp.asarray(resize_matrix(before, after, method), table.dtype)
            image = jnp.moveaxis(jnp.tensordot(weights, image, (1, axis), precision=EXACT), 0, axis)
    return image.reshape(-1, table.shape[-1])


def _keys_kernel(x: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * x - (a + 3)) * x**2 + 1
    far = a * (((x - 5) * x + 8) * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))
