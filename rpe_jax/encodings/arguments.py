"""The checks that built-in encodings make of their hooks' arguments."""

import zlib

import jax
from jaxtyping import Array, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax.encodings.interface import Dims, Encoding, Heads, Params, Queries, Tokens
from rpe_jax.functional import (
    Positions,
    PositionsLike,
    as_heads,
    as_positions,
    axis_hint,
    floating,
    widened_frequencies,
)


def dims_of(params: Params) -> Dims:
    """The sizes for which these parameters were made."""
    if not isinstance(params, dict) or not isinstance(params.get("dims"), Dims):
        raise UsageError(
            "params must be what this encoding's init_attention(key, dims) returned, whole, or for embed, "
            "what its init_embedding(key, dims) returned."
        )
    return params["dims"]


def parameter(params: Params, name: str) -> Array:
    """One of an encoding's arrays."""
    dims_of(params)
    if name not in params:
        raise UsageError(
            f"These parameters have no {name!r}, so another encoding made them, or this one with other options. "
            "Pass what this encoding's own init_attention or init_embedding returned."
        )
    return params[name]


def frequency_parameter(params: Params, name: str) -> Array:
    """One of an encoding's arrays that multiplies positions, and so must not have been cast to half precision."""
    return widened_frequencies(parameter(params, name))


def own_key(encoding: Encoding, key: PRNGKeyArray) -> PRNGKeyArray:
    """A key that no encoding of another name derives, since a chain hands all its parts the same one."""
    cls = type(encoding)
    return jax.random.fold_in(key, zlib.crc32(vars(cls).get("_name", cls.__qualname__).encode()))


def require_grid(encoding: Encoding, dims: Dims) -> tuple[int, ...]:
    """The grid that a table is built for."""
    if dims.grid is None:
        raise UsageError(
            f"{encoding} is a table over a grid, and these positions have none. Give Dims(grid=(height, width)) or "
            "Dims(grid=(length,)), or use an encoding for real coordinates, such as rope, sinusoidal or alibi."
        )
    return dims.grid


def checked_tokens(params: Params, tokens: Tokens, positions: PositionsLike) -> tuple[Array, Positions]:
    """The arguments of `embed`, with as many batch axes on the positions as on the tokens."""
    tokens, dims = floating(tokens), dims_of(params)
    if tokens.ndim < 2 or tokens.shape[-1] != dims.width:
        raise UsageError(
            f"These parameters are for tokens of shape [*batch, tokens, {dims.width}], got {list(tokens.shape)}. "
            "Dims(width=...) sets the width."
        )
    return tokens, checked_positions(dims, positions, tokens.shape[:-1])


def checked_heads(params: Params, x: Heads, *, keys: bool = True) -> Array:
    """Queries, or if `keys`, queries or keys."""
    x = as_heads(x)
    require_heads(params, x.shape, keys=keys)
    return x


def require_heads(params: Params, shape: tuple[int, ...], *, keys: bool = True) -> None:
    dims = dims_of(params)
    if shape[-1] != dims.head_dim or shape[-2] not in (dims.num_heads, dims.kv_heads if keys else None):
        raise UsageError(
            f"These parameters are for {dims.num_heads} query and {dims.kv_heads} key heads of width "
            f"{dims.head_dim}, but the {'array is' if keys else 'queries are'} {list(shape)}. "
            "The axes are [*batch, tokens, heads, head_dim]. For grouped heads give Dims(kv_heads=...), and for heads "
            "that shard_map has split, attend(head_axis=...)."
        )


def checked_pairs(
    params: Params, q: Queries, query_positions: PositionsLike, key_positions: PositionsLike
) -> tuple[Array, Positions, Positions]:
    """The arguments of `bias`, with as many batch axes on the positions as on the queries."""
    q, dims = checked_heads(params, q, keys=False), dims_of(params)
    keys = as_positions(key_positions).values.shape[-2]
    return (
        q,
        checked_positions(dims, query_positions, q.shape[:-2]),
        checked_positions(dims, key_positions, (*q.shape[:-3], keys)),
    )


def checked_positions(dims: Dims, positions: PositionsLike, like: tuple[int, ...]) -> Positions:
    """`as_positions`, for the number of coordinates in `dims`."""
    positions = as_positions(positions, like)
    if positions.values.shape[-1] != dims.coords:
        raise UsageError(
            f"The positions have {positions.values.shape[-1]} coordinates, but the parameters are for {dims.coords}. "
            f"Dims(coords=...) sets their number.{axis_hint(positions.values.shape, dims.coords)}"
        )
    return positions
