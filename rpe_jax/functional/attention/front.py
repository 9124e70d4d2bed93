"""The one way into attention, for `Encoding.attend`, the model and the Flax adapters.

It checks the arguments, describes them as an `AttentionCall`, and hands that to a back end on each device.
"""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention.arguments import (
    Inputs,
    Shape,
    as_key_mask,
    checked_options,
    checked_scoring,
    real_keys,
    require_fit,
)
from rpe_jax.functional.attention.backends import run_backend
from rpe_jax.functional.attention.biases import BiasFunction, PositionBias
from rpe_jax.functional.attention.call import AttentionCall, PairRotation
from rpe_jax.functional.attention.masks import Radius
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.attention.sharded import Split, attend_on_mesh, gathered, own_part, whole_shape, with_auto_axes
from rpe_jax.functional.attention.tiles import broadcasts_to, merge_batch
from rpe_jax.functional.positions import (
    Positions,
    PositionsLike,
    as_positions,
    fixed_length,
    is_traced,
    paired_positions,
    sequence_length,
)
from rpe_jax.functional.precision import at_least_float32, floating, nan_unless


class Encoder(Protocol):
    """What attention asks of an encoding. `Encoding` describes each member."""

    @property
    def hooks(self) -> frozenset[Any]: ...
    @property
    def logit_scale(self) -> float | None: ...
    @property
    def logit_softcap(self) -> float | None: ...
    @property
    def _rescales_beyond(self) -> float | None: ...
    def rotate(self, params: Any, x: Array, positions: PositionsLike) -> Array: ...
    def bias(self, params: Any, q: Array, query_positions: Any, key_positions: Any) -> Array | None: ...
    def _pair_rotation(self, params: Any, shape: Shape, positions: PositionsLike) -> PairRotation | None: ...
    def _bias_functions(self, params: Any) -> list[BiasFunction]: ...
    def _kv_heads(self, params: Any) -> int | None: ...


def attend(encoder: Encoder, inputs: Inputs) -> Attended:
    """Return the output and the log-sum-exp in float32 or wider, with the batch axes of the queries."""
    return with_auto_axes(functools.partial(_attend, encoder), _checked(encoder, inputs))


def attention_logits(encoder: Encoder, inputs: Inputs) -> Array:
    """Return the logits that `attend` would take the softmax of, [batch, heads, queries, keys]."""
    call, _ = _describe(encoder, _checked(encoder, inputs), Split())
    return call.logits(call.whole_tile)


def _checked(encoder: Encoder, inputs: Inputs) -> Inputs:
    q, k, v = (floating(x) for x in (inputs.q, inputs.k, inputs.v))
    require_fit(q.shape, k.shape, v.shape)
    options = inputs.options
    if options.key_positions is inputs.positions and q.shape[-3] == k.shape[-3]:
        options = options._replace(key_positions=None)
    if options.scale is None:
        options = options._replace(scale=encoder.logit_scale)
    if options.softcap is None:
        options = options._replace(softcap=encoder.logit_softcap)
    return inputs._replace(q=q, k=k, v=v, options=options)


def _attend(encoder: Encoder, explicit: Split, inputs: Inputs) -> Attended:
    options = inputs.options
    manual = Split.manual(inputs, encoder._kv_heads(inputs.params))
    call, valid = _describe(encoder, inputs, manual)
    backend = functools.partial(run_backend, implementation=options.implementation)
    attended = attend_on_mesh(backend, explicit, manual, call)
    if options.sinks is not None:
        attended = attended.with_sinks(manual.own_sinks(options.sinks, inputs.q.shape[-2]))
    if valid is not True:
        valid = jnp.broadcast_to(valid, (call.q.shape[0], whole_shape(call.q.shape, manual.queries, None)[1]))
        valid = own_part(valid, manual.queries, 1)[..., None]
        attended = Attended(nan_unless(valid[..., None], attended.output), nan_unless(valid, attended.lse))
    return Attended(*(x.reshape(*inputs.q.shape[:-3], *x.shape[1:]) for x in attended))


def _describe(encoder: Encoder, inputs: Inputs, split: Split) -> tuple[AttentionCall, Array | bool]:
    """Return the call, and False [#batch, #queries] where traced arguments are such as would have been refused."""
    params, q, k, v, positions, options = inputs
    options, valid = checked_options(options)
    q_shape = whole_shape(q.shape, split.queries, split.heads)
    k_shape = whole_shape(k.shape, split.keys, split.kv_heads)
    rotates_keys = "rotate" in encoder.hooks and not options.keys_rotated
    places_keys = rotates_keys or "bias" in encoder.hooks or options.radius is not None
    if split.queries is not None:
        if places_keys or "rotate" in encoder.hooks:
            positions = split.whole_positions("positions", positions, q.shape[-3])
        options = split.whole_options(options, k.shape[-3], places_keys)
    scoring = checked_scoring(q_shape, k_shape, inputs, options)
    real = real_keys(q_shape, k_shape, options)

    key_positions = _key_positions(options.key_positions, positions, q_shape, k_shape) if places_keys else None
    if options.radius is not None:
        radius = _radius(options.radius, positions, key_positions, q_shape, k_shape)
        scoring = dataclasses.replace(scoring, visibility=dataclasses.replace(scoring.visibility, radius=radius))
    if key_positions is not None:
        share_length = encoder._rescales_beyond is not None
        positions, key_positions = paired_positions(
            positions, key_positions, k_shape[:-2], real, share_length=share_length, causal=options.causal
        )
    if options.radius is not None:
        valid &= _has_finite_positions(positions, key_positions, q_shape, k_shape)
    if options.keys_rotated and encoder._rescales_beyond is not None and fixed_length(inputs.positions) is None:
        valid &= _is_cache_current(sequence_length(positions), encoder._rescales_beyond)
    if "bias" in encoder.hooks:
        biases = _position_biases(encoder, inputs, positions, key_positions, q_shape, k_shape)
        scoring = dataclasses.replace(scoring, biases=(*biases, *scoring.biases))

    def rotated(x: Array, positions: Any, real: Array | None, token_axis: Any, head_axis: Any) -> tuple[Array, Any]:
        """Describe the rotation for a back end, or apply one that only the `rotate` hook knows."""
        shape = whole_shape(x.shape, token_axis, head_axis)
        if options.gate is not None:
            positions = gated_positions(positions, options.gate)
        rotation = encoder._pair_rotation(params, shape, positions)
        if rotation is not None and not rotation.mixes_heads(shape[-1]):
            merged = _one_batch_axis(rotation.positions, shape)
            return x, dataclasses.replace(rotation, positions=merged, heads=q_shape[-2])
        x = at_least_float32(gathered(gathered(x, token_axis, -3), head_axis, -2))
        if real is not None:
            x = jnp.where(real[..., None, None], x, 0)
        x = encoder.rotate(params, x, positions)
        return own_part(own_part(x, token_axis, -3), head_axis, -2), None

    query_rotation = key_rotation = None
    if "rotate" in encoder.hooks:
        q, query_rotation = rotated(q, positions, None, split.queries, split.heads)
    if rotates_keys:
        k, key_rotation = rotated(k, key_positions, real, split.keys, split.kv_heads)
    q, k, v = (x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (q, k, v))
    return AttentionCall(
        q=q,
        k=k,
        v=v,
        scoring=scoring,
        query_rotation=query_rotation,
        key_rotation=key_rotation,
        real_keys=None if real is None else as_key_mask(real, k_shape),
        needs_lse=options.return_lse or options.sinks is not None,
    ), valid


def gated_positions(positions: PositionsLike, gate: Array) -> Positions:
    """Multiply a rotation's angles, which are linear in the positions."""
    placed = as_positions(positions)
    return dataclasses.replace(placed, values=placed.values * gate)


def _gated_bias(function: BiasFunction, gate: Array, *arguments: Any) -> Array:
    return jnp.asarray(function(*arguments)) * gate


def _position_biases(
    encoder: Encoder, inputs: Inputs, positions: Any, key_positions: Any, q: Shape, k: Shape
) -> tuple[PositionBias, ...]:
    """The hook is first traced on all the positions. That computes nothing, but lets it refuse bad values.

    Inside a loop over tiles they are no longer known.
    """
    rows = _one_batch_axis(positions, q)
    columns = _one_batch_axis(key_positions, k)
    queries = jax.ShapeDtypeStruct(q, jnp.promote_types(inputs.q.dtype, jnp.float32))
    program = jax.make_jaxpr(lambda q: encoder.bias(inputs.params, q, positions, key_positions))(queries).jaxpr
    if not program.outvars:
        return ()
    shape = program.outvars[0].aval.shape  # pyright: ignore[reportAttributeAccessIssue]
    logits = (*q[:-3], q[-2], q[-3], k[-3])
    if not broadcasts_to(shape, logits):
        raise UsageError(
            f"The encoding's bias has shape {list(shape)}, but the logits are [*batch, heads, queries, keys] "
            f"= {list(logits)}. Return an array that broadcasts to them."
        )
    reads_queries = any(read is program.invars[0] for step in program.eqns for read in step.invars)
    functions = encoder._bias_functions(inputs.params)
    if inputs.options.gate is not None:
        functions = [jax.tree_util.Partial(_gated_bias, function, inputs.options.gate) for function in functions]
    return tuple(PositionBias(function, rows, columns, q[-2], reads_queries) for function in functions)


def _one_batch_axis(given: PositionsLike, shape: Shape) -> Positions:
    """Merge the batch axes as those of the array with this shape are merged."""
    positions = as_positions(given, shape[:-2])
    return dataclasses.replace(positions, values=merge_batch(positions.values, shape[:-3], 2))


def _key_positions(given: PositionsLike | None, of_queries: PositionsLike, q: Shape, k: Shape) -> PositionsLike:
    if given is not None:
        return given
    if q[-3] != k[-3]:
        raise UsageError(
            f"There are {q[-3]} queries but {k[-3]} keys, so the keys need positions of their own. "
            f"Pass key_positions. If these are numbers of heads, swap the axes: q is {list(q)}, and must be "
            "[*batch, tokens, heads, head_dim]."
        )
    return of_queries


def _radius(radius: ArrayLike, positions: Any, key_positions: Any, q: Shape, k: Shape) -> Radius:
    queries = _one_batch_axis(positions, q)
    keys = _one_batch_axis(key_positions, k)
    if queries.values.shape[-1] != keys.values.shape[-1]:
        raise UsageError(
            f"radius measures between queries with {queries.values.shape[-1]} coordinates and keys with "
            f"{keys.values.shape[-1]}. Give positions and key_positions the same number."
        )
    limits = jnp.full((1, 1), radius, queries.values.dtype)
    own_keys = None if key_positions is positions else keys.values
    return jax.lax.stop_gradient(Radius(queries.values, own_keys, limits, (queries.prefix, keys.prefix)))


def _has_finite_positions(positions: Any, key_positions: Any, q: Shape, k: Shape) -> Array:
    """NaN marks a traced position that float32 has spoiled, and would only fail the test of its distance."""
    queries = jnp.isfinite(_one_batch_axis(positions, q).values).all(axis=2)
    keys = jnp.isfinite(_one_batch_axis(key_positions, k).values).all(axis=(1, 2))
    return queries & keys[:, None]


def _is_cache_current(length: Array, trained_length: float) -> Array:
    """Beyond the trained length, the cached keys may have other frequencies than the queries."""
    if not is_traced(length) and length > trained_length:
        raise UsageError(
            f"The sequence has {float(length):g} positions, and beyond {trained_length:g} the frequencies change with "
            "its length, so keys that were rotated earlier no longer match. Give the encoding, or from_transformers, "
            "length= for the longest sequence. Or cache the keys unrotated, and leave keys_rotated out."
        )
    return length <= trained_length
