"""Any encoding inside Flax's own `nnx.MultiHeadAttention`."""

import copy
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax.encodings import Dims, Encoding
from rpe_jax.functional import Positions, PositionsLike, as_positions, paired_positions
from rpe_jax.functional.attention import Options, front, one_for_each_pair
from rpe_jax.nn.positional import PositionalModule

_SERVED_OPTIONS = {
    "broadcast_dropout",
    "deterministic",
    "dropout_rate",
    "dropout_rng",
    "dtype",
    "is_causal",
    "promote_dtype",
}


class FixedPositions(nnx.Variable):
    """The positions in a layer's state, which saved checkpoints hold. They are read only if they have no constant."""


class _Constant(NamedTuple):
    """An array as a hashable value. Flax keeps it out of the state, so no cast and no checkpoint changes it."""

    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


class PositionalAttention(nnx.Module):
    """An `attention_fn` for `nnx.MultiHeadAttention` that applies an encoding's rotation and bias.

    Pass the module itself: inside a `functools.partial` its parameters would be neither trained nor saved.
    `call_with_positions` calls the layer with positions. An encoding's input part, such as `sinusoidal` in
    `sinusoidal+rope`, comes before the first layer, so it is left to your call of `Encoding.embed`.

    Args:
        spec: the encoding.
        dims: the layer's sizes. With `num_kv_heads`, give `kv_heads` too.
        positions: the positions for calls that bring none, such as the grid of a ViT. They are constants: casting
            the layer, or loading another's state, leaves them as they are. Only positions that are computed inside
            `jit` or `eval_shape` come from the state instead; NumPy arrays and `grid_positions` never do.
        rngs: its `params` stream starts the encoding's parameters.

    Example:
        >>> encode = PositionalAttention("cayley", Dims(2, 4), positions=jnp.arange(5), rngs=nnx.Rngs(0))
        >>> list(encode.positional.params)
        ['dims', 'frequencies', 'skew']
    """

    def __init__(
        self, spec: str | Encoding, dims: Dims, *, positions: PositionsLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.positional = PositionalModule(spec, dims, rngs=rngs)
        self.positions = nnx.data(None)
        self._constant = None
        self._grid = None
        self._prefix = 0
        if positions is None:
            return
        with jax.ensure_compile_time_eval():
            fixed = as_positions(positions)
        self.positions = FixedPositions(fixed.values)
        self._grid = fixed.grid
        self._prefix = fixed.prefix
        if not isinstance(fixed.values, jax.core.Tracer):
            values = np.asarray(fixed.values)
            self._constant = _Constant(values.tobytes(), values.dtype, values.shape)

    def __call__(
        self,
        query: Float[Array, "*batch queries heads head_dim"],
        key: Float[Array, "*batch keys kv_heads head_dim"],
        value: Float[Array, "*batch keys kv_heads head_dim"],
        bias: Float[Array, "... #queries #keys"] | None = None,
        mask: Array | None = None,
        *,
        positions: PositionsLike | None = None,
        key_positions: PositionsLike | None = None,
        input_positions: PositionsLike | None = None,
        radius: ArrayLike | None = None,
        **options: Any,
    ) -> Float[Array, "*batch queries heads head_dim"]:
        """Attend with the encoded queries and keys, under the options of `nnx.dot_product_attention`.

        Calls with `sow_weights` or a `precision` are passed on to that function.
        `input_positions` is the name under which newer versions of Flax pass positions on.
        """
        self._require_fit(query, key)
        positions = self._query_positions(positions, input_positions, query.shape[:-2])
        if key_positions is None and query.shape[-3] != key.shape[-3]:
            raise UsageError(
                f"There are {query.shape[-3]} queries but {key.shape[-3]} keys, so the keys need positions of their "
                "own. Call rpe_jax.nn.call_with_positions(layer, ..., positions=..., key_positions=...)."
            )
        seen = _seen_keys(mask, query, key)
        if not {name for name, value in options.items() if value is not None} <= _SERVED_OPTIONS:
            if radius is not None or self.positional.encoding.logit_softcap is not None:
                raise UsageError(
                    "Flax's own attention lacks the softcap and radius. Leave out sow_weights and precision."
                )
            key_positions = positions if key_positions is None else key_positions
            share_length = self.positional.encoding._rescales_beyond is not None
            places = paired_positions(positions, key_positions, key.shape[:-2], seen, share_length=share_length)
            query, key = self.positional(query, key, *places)
            bias = _summed(query, key, bias, self.positional.bias(query, *places))
            return nnx.dot_product_attention(query, key, value, bias, mask, **options)

        promote = options.get("promote_dtype", promote_dtype)
        query, key, value = promote((query, key, value), dtype=options.get("dtype"))
        ours = Options(key_positions=key_positions, mask=seen, pair_mask=mask, pair_bias=bias)
        ours = ours._replace(radius=radius, return_lse=mask is not None)
        if options.get("is_causal"):
            ours = ours._replace(causal=True, query_offset=0)
        if not options.get("deterministic"):
            ours = ours._replace(
                dropout_rate=options.get("dropout_rate", 0),
                dropout_key=options.get("dropout_rng"),
                broadcast_dropout=options.get("broadcast_dropout", True),
            )
        inputs = self.positional._inputs(query, key, value, positions, ours)
        output, lse = front.attend(self.positional.encoding, inputs)
        if mask is not None and radius is None:  # Flax gives a fully masked row the mean of all values
            mean = jnp.repeat(value.mean(axis=-3, keepdims=True), query.shape[-2] // value.shape[-2], axis=-2)
            output = jnp.where(jnp.isneginf(lse)[..., None], mean, output)
        return output.astype(query.dtype)

    def _require_fit(self, query: Array, key: Array) -> None:
        dims = self.positional.dims
        if (*query.shape[-2:], key.shape[-2]) != (dims.num_heads, dims.head_dim, dims.kv_heads):
            raise UsageError(
                f"The layer needs Dims(num_heads={query.shape[-2]}, head_dim={query.shape[-1]}, "
                f"kv_heads={key.shape[-2]}, ...), but its PositionalAttention was given {dims}."
            )

    def _query_positions(
        self, ours: PositionsLike | None, from_flax: PositionsLike | None, like: tuple[int, ...]
    ) -> Positions:
        if ours is not None and from_flax is not None:
            raise UsageError("Give positions or input_positions, not both.")
        if ours is not None:
            return as_positions(ours)
        if from_flax is not None:
            given = as_positions(from_flax)
            # Flax's are [*batch, tokens], with no axis for the one coordinate.
            scalars = self.positional.dims.coords == 1 and len(like) > 1 and given.values.shape == like
            return dataclasses.replace(given, values=given.values[..., None]) if scalars else given
        if self.positions is None:
            raise UsageError(
                "The layer has no positions. Call rpe_jax.nn.call_with_positions(layer, x, positions=...), "
                "or fix them once with PositionalAttention(..., positions=...)."
            )
        values = self.positions[...] if self._constant is None else jnp.asarray(self._constant.array())
        return Positions(values, self._grid, self._prefix)


def _summed(query: Array, key: Array, *biases: Array | None) -> Array | None:
    terms = [term for term in biases if term is not None]
    if not terms:
        return None
    # Flax merges several batch axes by reshaping, which needs them at full size.
    batch = query.shape[:-3] if query.ndim > 4 else (1,) * (query.ndim - 3)
    logits = (*batch, query.shape[-2], query.shape[-3], key.shape[-3])
    shape = jnp.broadcast_shapes(logits, *(term.shape for term in terms))
    first, *others = (jnp.broadcast_to(term, shape) for term in terms)
    return sum(others, first)


def _seen_keys(mask: Array | None, query: Array, key: Array) -> Array | None:
    """Return [*batch, keys], False at the keys that the mask hides from every query: padding and empty cache slots."""
    if mask is None:
        return None
    *batch, keys = key.shape[:-2]
    seen = one_for_each_pair("mask", mask, query.shape, key.shape).any(axis=(1, 2))
    return jnp.broadcast_to(seen, (math.prod(batch), keys)).reshape(*batch, keys)


def call_with_positions(
    layer: nnx.MultiHeadAttention,
    *inputs: Array,
    positions: PositionsLike | None = None,
    key_positions: PositionsLike | None = None,
    bias: Float[Array, "... #queries #keys"] | None = None,
    radius: ArrayLike | None = None,
    **options: Any,
) -> Float[Array, "*batch queries features"]:
    """Call `layer(*inputs, **options)`, whose `attention_fn` is a `PositionalAttention`, at these positions.

    The positions are ordinary arguments and are stored nowhere, so they can be traced, batched and differentiated.

    Args:
        layer: Flax's layer. Its KV cache and dropout state advance as in a direct call.
        *inputs: the layer's inputs: those of the queries, then optionally of the keys and the values.
        positions: of the queries, and of the keys unless `key_positions` is given.
        key_positions: of the keys. With `decode=True`, one for each slot of the cache, filled or not.
        bias: a further term for the logits.
        radius: a query sees only the keys within this distance, as in `Encoding.attend`.
        **options: the layer's own, such as `mask`, `decode` and `deterministic`.
    """
    encode = getattr(layer, "attention_fn", None)
    if not isinstance(encode, PositionalAttention):
        raise UsageError(
            "The layer must be made as nnx.MultiHeadAttention(..., attention_fn=PositionalAttention(...))."
        )
    if layer.decode if options.get("decode") is None else options["decode"]:
        # Refuse before the layer writes to its cache.
        _require_cache_positions(layer, positions, key_positions)
        # The cache's own mask is causal. Older versions of Flax would add one that keeps only the first key.
        options["is_causal"] = False

    def positioned(*arrays: Array, module: nnx.Module | None = None, **rest: Any) -> Array:
        sow_into = None if module is None else layer
        ours = {"bias": bias, "positions": positions, "key_positions": key_positions, "radius": radius}
        return encode(*arrays, module=sow_into, **ours, **rest)

    # Flax's layer passes no extra arguments on. A shallow copy shares its variables, and leaves it as it is.
    view = copy.copy(layer)
    vars(view)["attention_fn"] = positioned
    return view(*inputs, **options)


def _require_cache_positions(
    layer: nnx.MultiHeadAttention, positions: PositionsLike | None, key_positions: PositionsLike | None
) -> None:
    if positions is None or key_positions is None:
        raise UsageError(
            "With decode=True, give positions for the new token and key_positions for every slot of the cache."
        )
    if layer.cached_key is not None:
        *batch, slots = layer.cached_key[...].shape[:-2]
        as_positions(positions, (*batch, 1))
        as_positions(key_positions, (*batch, slots))
