"""A caller's arrays and options, checked and turned into terms."""

import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention.backends import Implementation
from rpe_jax.functional.attention.biases import ArrayBias
from rpe_jax.functional.attention.masks import ArrayMask, Band, Dropout, IndexMask, MaskFunction, Radius, Segments
from rpe_jax.functional.attention.scoring import ScoreFunction, Scoring, Visibility
from rpe_jax.functional.attention.tiles import broadcasts_to, merge_batch
from rpe_jax.functional.positions import PositionsLike, is_traced

_AXES = "[*batch, tokens, heads, head_dim]"
_WIDEST_WINDOW = 2**30  # indices are 32-bit integers
_HIGHEST_SOFTCAP = 1e15  # which changes no logit, while infinity would give NaN
Shape = tuple[int, ...]


class Options(NamedTuple):
    """The keywords of `Encoding.attend`, and then those that only our layers use.

    Attributes:
        gate: multiplies the rotation's angles and the encoding's bias.
        pair_mask: a mask that broadcasts to [*batch, heads, queries, keys].
        pair_bias: a bias that does.
        neighbourhood: in place of `radius`, one with its own coordinates and limits.
        score_fn: replaces the dot product.
        compute_dtype: if it is a half-precision type, the operands of the products are rounded to it.
        broadcast_dropout: all examples and heads share one draw, as in Flax.
    """

    key_positions: PositionsLike | None = None
    mask: ArrayLike | None = None
    causal: bool = False
    query_offset: ArrayLike | None = None
    window: ArrayLike | None = None
    segments: ArrayLike | None = None
    mask_fn: MaskFunction | None = None
    radius: ArrayLike | None = None
    scale: ArrayLike | None = None
    softcap: ArrayLike | None = None
    sinks: ArrayLike | None = None
    dropout_rate: ArrayLike | None = None
    dropout_key: Array | None = None
    return_lse: bool = False
    keys_rotated: bool = False
    head_axis: Hashable | None = None
    sequence_axis: Hashable | None = None
    implementation: Implementation | None = None

    gate: Array | None = None
    pair_mask: ArrayLike | None = None
    pair_bias: ArrayLike | None = None
    neighbourhood: Radius | None = None
    score_fn: ScoreFunction | None = None
    compute_dtype: DTypeLike | None = None
    broadcast_dropout: bool = False


class Inputs(NamedTuple):
    """The arguments of `Encoding.attend`."""

    params: Any
    q: Any
    k: Any
    v: Any
    positions: Any
    options: Options


def require_fit(q: Shape, k: Shape, v: Shape) -> None:
    """Refuse queries, keys and values whose shapes do not go together."""
    shapes = f"q is {list(q)}, k is {list(k)} and v is {list(v)}"
    if min(len(q), len(k), len(v)) < 3:
        raise UsageError(f"q, k and v must be {_AXES}, but {shapes}. For a single head, pass x[..., None, :].")
    if not q[:-3] == k[:-3] == v[:-3]:
        raise UsageError(f"q, k and v must have the same batch axes, but {shapes}. The axes are {_AXES}.")
    if k[:-1] != v[:-1]:
        raise UsageError(f"Each key needs a value, so k and v must have the same tokens and heads, but {shapes}.")
    if q[-1] != k[-1] or q[-1] == 0:
        raise UsageError(f"q and k must have the same head_dim, of at least 1, but {shapes}. The axes are {_AXES}.")


class _Range(NamedTuple):
    """The values that a scalar option may have, as a test that also works on tracers, and in words."""

    holds: Any
    words: str


_RANGES = {
    "scale": _Range(lambda x: True, "one number. For more, multiply q by them"),
    "query_offset": _Range(lambda x: True, "one integer. For an offset that differs by example, use jax.vmap"),
    "window": _Range(lambda x: x >= 1, "a whole number from 1, at which a query sees only its own index"),
    "radius": _Range(lambda x: x >= 0, "one number from 0, at which a query sees only the keys at its own position"),
    "softcap": _Range(lambda x: x > 0, "one number above 0. For no cap, give math.inf"),
    "dropout_rate": _Range(lambda x: (x >= 0) & (x < 1), "one number from 0 up to, but not including, 1"),
}


def checked_options(options: Options) -> tuple[Options, Array | bool]:
    """Return the options with each scalar as a Python number or a tracer, and whether the traced ones are in range."""
    for name in "causal", "return_lse", "keys_rotated":
        if not isinstance(getattr(options, name), bool | np.bool_):
            raise UsageError(
                f"{name} must be True or False, got {getattr(options, name)!r}. Under jit, make it static."
            )
    if options.mask_fn is not None and not callable(options.mask_fn):
        raise UsageError("mask_fn must be a function of the queries' and the keys' indices. For an array, use mask.")
    valid = True
    for name, allowed in _RANGES.items():
        given = getattr(options, name)
        if given is None:
            continue
        value = jnp.asarray(given) if is_traced(given) else np.asarray(given)
        kinds = (jnp.integer,) if name in ("window", "query_offset") else (jnp.integer, jnp.floating)
        fits = value.shape == () and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
        if not fits or (not is_traced(value) and not allowed.holds(value)):
            shown = repr(given) if isinstance(given, numbers.Number | str) else f"{value.dtype}{list(value.shape)}"
            raise UsageError(f"{name} must be {allowed.words}; got {shown}.")
        if is_traced(value):
            valid &= allowed.holds(value)
        options = options._replace(**{name: value if is_traced(value) else value.item()})
    return options, valid


def checked_scoring(q: Shape, k: Shape, inputs: Inputs, options: Options) -> Scoring:
    """Return the scoring, without an encoding's bias, of queries and keys of these whole shapes."""
    if k[-2] == 0 or q[-2] % k[-2]:
        raise UsageError(
            f"The number of key heads must divide that of query heads, but q is {list(q)} and k is {list(k)}. "
            f"The axes are {_AXES}."
        )
    biases = ()
    if options.pair_bias is not None:
        biases = (ArrayBias(one_for_each_pair("bias", options.pair_bias, q, k)),)
    softcap = options.softcap
    if is_traced(softcap):
        softcap = jnp.minimum(jnp.asarray(softcap, float), _HIGHEST_SOFTCAP)
    elif softcap == math.inf:
        softcap = None
    return Scoring(
        scale=q[-1] ** -0.5 if options.scale is None else options.scale * 1.0,  # pyright: ignore
        score_fn=options.score_fn,
        softcap=softcap,  # pyright: ignore[reportArgumentType]
        biases=biases,
        visibility=_visibility(q, k, options),
        dropout=_dropout(math.prod(q[:-3]), options),
        compute_dtype=_compute_dtype(options.compute_dtype, inputs.q.dtype, inputs.k.dtype),
    )


def real_keys(q: Shape, k: Shape, options: Options) -> Array | None:
    """Return [*#batch, keys], False at padding and at the unfilled end of a KV cache. None if there is neither."""
    real = None
    if options.mask is not None:
        real = _key_padding_mask(options.mask, k)
    if options.causal and options.query_offset is not None:
        filled = jnp.arange(k[-3]) < _offset(options, q[-3], k[-3]) + q[-3]
        filled = jnp.expand_dims(filled, range(len(k) - 3))
        real = filled if real is None else real & filled
    return real


def as_key_mask(real: Array, k: Shape) -> ArrayMask:
    return ArrayMask(merge_batch(real, k[:-3], 1)[:, None, None, :])


def one_for_each_pair(name: str, given: ArrayLike, q: Shape, k: Shape) -> Array:
    """Return a mask or a bias as [#batch, #heads, #queries, #keys]."""
    *batch, queries, heads, _ = q
    logits = (*batch, heads, queries, k[-3])
    array = jnp.asarray(given)
    if not batch and array.shape[:-3] == (1,):
        array = array[0]
    if not broadcasts_to(array.shape, logits):
        raise UsageError(
            f"{name} must broadcast to [*batch, heads, queries, keys] = {list(logits)}, got {list(array.shape)}."
        )
    return merge_batch(array, tuple(batch), 3)


def _compute_dtype(given: DTypeLike | None, q: DTypeLike, k: DTypeLike) -> DTypeLike | None:
    for dtype in given, q if q == k else None:
        if dtype is not None and jnp.finfo(dtype).bits < 32:
            return jnp.dtype(dtype)
    return None


def _visibility(q: Shape, k: Shape, options: Options) -> Visibility:
    offset = _offset(options, q[-3], k[-3])
    others = []
    if options.segments is not None:
        others.append(_segments(options, offset, q, k))
    if options.pair_mask is not None:
        others.append(ArrayMask(one_for_each_pair("mask", options.pair_mask, q, k).astype(bool)))
    return Visibility(
        band=_band(options, offset),
        index_mask=None if options.mask_fn is None else IndexMask(options.mask_fn, offset),
        radius=options.neighbourhood,
        key_padding=None if options.mask is None else as_key_mask(_key_padding_mask(options.mask, k), k),
        others=tuple(others),
    )


def _offset(options: Options, queries: int, keys: int) -> int | Array:
    given: Any = options.query_offset
    if given is None:
        return keys - queries
    if not _places_queries(options) and options.segments is None:
        raise UsageError(
            "query_offset has no effect without causal, window, segments or mask_fn. Did you mean causal=True?"
        )
    return jnp.asarray(given, jnp.int32) if is_traced(given) else given


def _places_queries(options: Options) -> bool:
    """Tell whether a rule gives each query an index among the keys."""
    return options.causal or options.window is not None or options.mask_fn is not None


def _band(options: Options, offset: int | Array) -> Band | None:
    window: Any = options.window
    if window is None:
        return Band(offset, causal=True) if options.causal else None
    if is_traced(window):
        widest = min(_WIDEST_WINDOW, jnp.iinfo(window.dtype).max)
        return Band(offset, bool(options.causal), jnp.minimum(window, widest).astype(jnp.int32))
    return Band(offset, bool(options.causal), min(window, _WIDEST_WINDOW))


def _dropout(examples: int, options: Options) -> Dropout | None:
    rate: Any = options.dropout_rate
    key = options.dropout_key
    if rate is None and key is not None:
        raise UsageError("dropout_key has no effect without dropout_rate. Give a rate, which may be 0.")
    if rate is None or (not is_traced(rate) and rate == 0):
        return None
    try:
        seeds = jax.random.bits(key, (1 if options.broadcast_dropout else examples, 2), jnp.uint32)  # pyright: ignore
    except (TypeError, ValueError) as error:
        raise UsageError(
            "dropout_rate needs one random key, such as dropout_key=jax.random.key(0), and a new one at each step. "
            "To switch dropout off, give a rate of 0."
        ) from error
    return Dropout(rate, seeds, by_head=not options.broadcast_dropout)


def _key_padding_mask(given: ArrayLike, k: Shape) -> Array:
    mask = _one_for_each_key("mask", given, k)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise UsageError(f"mask must hold booleans, True at real keys, got {mask.dtype}. Compare it: mask > 0.")
    return mask.astype(bool)


def _segments(options: Options, offset: int | Array, q: Shape, k: Shape) -> Segments:
    keys = merge_batch(_one_for_each_key("segments", options.segments, k), k[:-3], 1)
    if jnp.issubdtype(keys.dtype, jnp.inexact):
        raise UsageError(f"segments must hold integers, one for each sequence, got {keys.dtype}.")
    if options.query_offset is None and q[-3] == k[-3]:
        return Segments(keys, keys)
    if options.query_offset is None and not _places_queries(options):
        raise UsageError(
            f"segments number the {k[-3]} keys, but there are {q[-3]} queries. If the queries are some of "
            "the keys' tokens, give the index of the first as query_offset."
        )
    own = jnp.clip(offset + jnp.arange(q[-3]), 0, k[-3] - 1)
    return Segments(keys[:, own], keys)


def _one_for_each_key(name: str, given: Any, k: Shape) -> Array:
    """Check an array [*#batch, keys], and give it as many batch axes as the keys have."""
    array = jnp.asarray(given)
    expected = k[:-2]
    if array.shape[-1:] != expected[-1:] or not broadcasts_to(array.shape, expected):
        raise UsageError(
            f"{name} must have one entry for each key, [*batch, keys] = {list(expected)}, got {list(array.shape)}. "
            "For rules about pairs there are causal, window, segments, radius and mask_fn."
        )
    return jnp.expand_dims(array, range(len(expected) - array.ndim))
