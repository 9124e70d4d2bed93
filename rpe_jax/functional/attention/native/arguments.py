"""An `AttentionCall` as the kernel's list of buffers, which problem.h reads in this order. An empty one is left out."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from rpe_jax.functional.attention.biases import DistanceFunction, PositionBias
from rpe_jax.functional.attention.call import AttentionCall, PairRotation, Sizes
from rpe_jax.functional.attention.masks import Band, Segments

_NO_WINDOW = 2**30
_ROWS_IN_BLOCK = 64
_FEW_ROWS = 8  # kFewRows in decode.h
_MOST_SPLITS = 8  # each holds the gradients of all keys and values
_LEAST_WORK_FOR_THREADS = 2**20  # multiplications, below which waking a thread costs more than it saves


class Work(NamedTuple):
    """How a call is cut into items: one for each share of the examples, key head and split of the queries."""

    threads: int
    shares: int
    splits: int

    @classmethod
    def of(cls, sizes: Sizes, cores: int) -> "Work":
        rows = sizes.queries * sizes.heads // sizes.kv_heads
        if (
            cores == 1
            or sizes.batch * sizes.kv_heads * max(rows, 16) * sizes.keys * sizes.head_dim < _LEAST_WORK_FOR_THREADS
        ):
            return cls(1, 1, 1)
        shares = min(sizes.batch, cores * math.ceil(4 / sizes.kv_heads))

        def busy_share(splits: int) -> float:
            items = shares * sizes.kv_heads * splits
            return min(items / (math.ceil(items / cores) * cores), 0.85)

        most_splits = min(math.ceil(rows / _ROWS_IN_BLOCK), _MOST_SPLITS)
        return cls(cores, shares, max(range(1, most_splits + 1), key=busy_share, default=1))

    def for_decoding(self, sizes: Sizes) -> "Work | None":
        """With few queries an item takes a run of key heads, and `splits` counts the runs. Otherwise return None."""
        if sizes.queries * sizes.heads > _FEW_ROWS * sizes.kv_heads:
            return None
        return self._replace(splits=min(sizes.kv_heads, self.threads // math.gcd(self.threads, self.shares)))


class _Settings(NamedTuple):
    work: Work
    rounds_to_bfloat16: bool
    causal: bool
    offset: int | Array
    window: int | Array
    bias_prefixes: tuple[int, int]
    radius_prefixes: tuple[int, int]


class _Factors(NamedTuple):
    softcap: float | Array  # 0 for none
    inverse_spacing: float


def _absent(ndim: int, dtype: Any = np.float32) -> np.ndarray:
    return np.zeros((0,) * ndim, dtype)


class _Masks(NamedTuple):
    """Each is [#batch, tokens]."""

    real_keys: Any = _absent(2, bool)
    query_segments: Any = _absent(2, np.int32)
    key_segments: Any = _absent(2, np.int32)


class _Bias(NamedTuple):
    queries: Any = _absent(3)  # [#batch, tokens, coords]
    keys: Any = _absent(3)
    slopes: Any = _absent(1)  # [heads]
    weights: Any = _absent(2)  # [heads, gaussians]


class _Radius(NamedTuple):
    queries: Any = _absent(3)
    keys: Any = _absent(3)
    limits: Any = _absent(2)  # [#batch, #queries]


class _Rotation(NamedTuple):
    positions: Any = _absent(3)
    frequencies: Any = _absent(3)  # [#kv_heads, pairs, coords]
    channels: Any = _absent(2, np.int32)  # [pairs, 2]
    basis: Any = _absent(3)  # [#kv_heads, head_dim, head_dim]
    gains: Any = _absent(1)  # [head_dim]


def distance_bias(call: AttentionCall) -> tuple[PositionBias, DistanceFunction] | None:
    """Return the call's only bias and its function, if that is one which the kernel computes."""
    if len(call.scoring.biases) != 1:
        return None
    (bias,) = call.scoring.biases
    if isinstance(bias, PositionBias) and isinstance(bias.function, DistanceFunction) and not bias.function.causal:
        return bias, bias.function
    return None


def buffers(call: AttentionCall, work: Work) -> list[Any]:
    scoring = call.scoring
    band = scoring.visibility.band or Band(0, causal=False)
    radius = scoring.visibility.radius
    settings = _Settings(
        work,
        rounds_to_bfloat16=scoring.compute_dtype == jnp.bfloat16 and call.sizes.queries >= _ROWS_IN_BLOCK // 2,
        causal=band.causal,
        offset=band.offset,
        window=_NO_WINDOW if band.window is None else band.window,
        bias_prefixes=(0, 0),
        radius_prefixes=(0, 0) if radius is None else radius.prefixes,
    )
    factors = _Factors(0.0 if scoring.softcap is None else scoring.softcap, 1.0)
    bias = _Bias()
    if found := distance_bias(call):
        placed, function = found
        settings = settings._replace(bias_prefixes=(placed.queries.prefix, placed.keys.prefix))
        factors = factors._replace(inverse_spacing=function.inverse_spacing)
        bias = _Bias(placed.queries.values, placed.keys.values, function.slopes.astype(jnp.float32))
        if function.weights is not None:
            bias = bias._replace(weights=function.weights.astype(jnp.float32))
    head_dim = call.sizes.head_dim
    return [
        *(x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32) for x in (call.q, call.k, call.v)),
        jnp.array(jax.tree.leaves(settings), jnp.int32),
        jnp.array(factors, jnp.float32),
        *_masks(call),
        *bias,
        *(_Radius() if radius is None else _Radius(radius.queries, radius.key_coordinates, radius.limits)),
        *_rotation(
            call.query_rotation, head_dim, scoring.scale * math.log2(math.e)
        ),  # the kernel's logits are in base 2
        *_rotation(call.key_rotation, head_dim, None),
    ]


def _masks(call: AttentionCall) -> _Masks:
    masks = _Masks()
    if call.real_keys is not None:
        masks = masks._replace(real_keys=call.real_keys.values[:, 0, 0])
    for segments in call.scoring.visibility.others:
        assert isinstance(segments, Segments)
        masks = _Masks(masks.real_keys, segments.queries.astype(jnp.int32), segments.keys.astype(jnp.int32))
    return masks


def _rotation(rotation: PairRotation | None, head_dim: int, scale: float | Array | None) -> _Rotation:
    arrays = _Rotation()
    gains = None
    if rotation is not None:
        frequencies = rotation.frequencies.astype(jnp.float32)
        channels = rotation.offset + np.arange(2 * frequencies.shape[1], dtype=np.int32)
        pairs = channels.reshape(2, -1).T if rotation.layout == "half" else channels.reshape(-1, 2)
        arrays = _Rotation(rotation.positions.values, frequencies, pairs)
        if rotation.basis is not None:
            arrays = arrays._replace(basis=rotation.basis.astype(jnp.float32).reshape(-1, head_dim, head_dim))
        gains = rotation.gains
    if gains is None and scale is None:
        return arrays
    factors = jnp.asarray(gains or (1.0,) * head_dim) * (1.0 if scale is None else scale)
    return arrays._replace(gains=factors.astype(jnp.float32))
