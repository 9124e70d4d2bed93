"""Probes that look inside attention: how far and to which offsets it goes, and the rotation that it has learned."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rpe_jax.data import Examples, InputKind, Preprocessing, Split
from rpe_jax.diagnostics.changes import UNCHANGED, NotApplicable
from rpe_jax.diagnostics.probed import Model, Moment, ProbedTransformer, probed_model, require_transformer
from rpe_jax.encodings import Chain, Rotary, parts_of
from rpe_jax.engine import Blueprint
from rpe_jax.functional import Positions
from rpe_jax.nn import PositionalModule, TokenMixer, VisionTransformer

MOST_TOKENS_AT_ONCE = 1024  # whose logits are kept


class AttentionSummary(NamedTuple):
    """One batch's attention, among the tokens other than the class token.

    Attributes:
        distance: each head's mean attention distance.
        uniform: what that would be if every token attended equally to all.
        query: the token nearest to the centroid or, in a causal model, the last.
        row: that token's weights; in the last layer of a class-token model, the class token's.
        logits: minus infinity beyond a limit on attention. None if there are too many tokens to keep them.
    """

    distance: Float[np.ndarray, "batch layers heads"]
    uniform: Float[np.ndarray, "batch layers"]
    query: np.ndarray
    row: Float[np.ndarray, "batch layers heads tokens"]
    logits: Float[np.ndarray, "batch layers heads tokens tokens"] | None


def attention_distance(
    model: Model, split: Split, *, mean: Moment = 0.0, std: Moment = 1.0
) -> Float[np.ndarray, "layers heads"]:
    """The mean distance from a token to those that it attends to, in patches or in the run's unit of position.

    The weight on a class token is left out and the rest scaled to 1. In such a model's last layer only the class
    token's query is used, so that layer has its attention, measured from the centroid. Arguments are as for
    `accuracy`, but the model must be a `VisionTransformer`.
    """
    return mean_distances(require_transformer(probed_model(model, split, mean, std)), split)[0]


def mean_distances(probed: ProbedTransformer, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """The mean attention distances by layer and head, and by layer those of uniform attention."""
    total, uniform = 0.0, 0.0
    for batch, seen in observe(probed, split):
        total += np.asarray(seen.distance, np.float64)[: len(batch)].sum(axis=0)
        uniform += np.asarray(seen.uniform, np.float64)[: len(batch)].sum(axis=0)
    return np.asarray(total) / len(split), np.asarray(uniform) / len(split)


def observe(probed: ProbedTransformer, split: Split) -> Iterator[tuple[Split, AttentionSummary]]:
    """Each batch with its attention, which may have spare rows at the end."""
    if any(type(block.token_mixer).logits is TokenMixer.logits for block in probed.model.blocks):
        raise NotApplicable("This model has a token mixer without attention weights.")
    tokens = probed.inputs.tokens(UNCHANGED)
    size = min(probed.examples_at_once(), max(1, 2**19 // tokens**2))
    program = _program(probed.evaluator.blueprint, probed.kind, probed.inputs.preprocessing)
    weights = jax.device_get(probed.evaluator.weights)  # this program runs on one device
    for start in range(0, len(split), size):
        padded = split.take(np.minimum(start + np.arange(size), len(split) - 1))
        batch = Examples(padded.inputs, None, probed.place(padded, UNCHANGED), padded.mask)
        yield split.take(slice(start, start + size)), program(weights, batch)


@functools.lru_cache(maxsize=32)
def _program(blueprint: Blueprint, kind: InputKind, preprocessing: Preprocessing) -> Any:
    return jax.jit(lambda weights, batch: _observe(blueprint.build(weights), kind.prepared(batch, preprocessing)))


def _observe(model: Any, batch: Examples) -> AttentionSummary:
    near = batch.positions.neighbourhood
    assert near is not None
    prefix = model.head_spec.prefix
    examples = len(batch.inputs)
    rows = jnp.arange(near.places.shape[1])
    real = jnp.ones((examples, len(rows)), bool) if batch.mask is None else model.stem_spec.token_mask(batch.mask)
    share = real / real.sum(axis=1, keepdims=True)
    distances = jnp.where(real[:, :, None] & real[:, None, :], near.distances(rows), 0)
    centroid = Positions(near.places).with_prefix(1, real).values[:, :1]
    from_centre = jnp.where(real, jnp.linalg.norm(near.places - centroid, axis=-1), 0)
    query = jnp.where(real, from_centre, jnp.inf).argmin(axis=1)
    allowed = near.allows(rows)
    uniform_weights = share[:, None, :]
    if model.config.causal:
        past = rows[None, None, :] <= rows[None, :, None]
        allowed &= past
        uniform_weights = past / past.sum(axis=-1, keepdims=True)
        query = jnp.full_like(query, len(rows) - 1)

    layers = []
    for layer, logits in enumerate(model.attention_logits(batch.inputs, batch.positions, batch.mask), 1):
        logits = logits[..., prefix:]
        if layer == model.config.depth and model.head_spec.reads_class_token:
            row = masked_softmax(logits[:, :, :1], real, None)[:, :, 0]
            distance = (row * from_centre[:, None]).sum(axis=-1)
            uniform = (from_centre * share).sum(axis=1)
        else:
            weights = masked_softmax(logits[:, :, prefix:], real, allowed)
            distance = (weights * (distances * share[:, :, None])[:, None]).sum(axis=(2, 3))
            uniform = (distances * share[:, :, None] * uniform_weights).sum(axis=(1, 2))
            row = weights[jnp.arange(examples), :, query]
        logits = jnp.where(allowed[:, None], logits[:, :, prefix:], -jnp.inf)
        layers.append((distance, uniform, row, logits if len(rows) <= MOST_TOKENS_AT_ONCE else None))
    distance, uniform, row, logits = jax.tree.map(lambda *each: jnp.stack(each, axis=1), *layers)
    return AttentionSummary(distance, uniform, query, row, logits)  # pyright: ignore[reportArgumentType]


def masked_softmax(logits: jax.Array, real: jax.Array, near: jax.Array | None) -> jax.Array:
    """The softmax over the keys at which both `real` [batch, keys] and `near` [#batch, queries, keys] are True."""
    lowest = jnp.finfo(logits.dtype).min  # finite, so that a row of nothing but padding is not NaN
    if near is not None:
        logits = jnp.where(near[:, None], logits, lowest)
    return jax.nn.softmax(jnp.where(real[:, None, None, :], logits, lowest))


class OffsetProfile(NamedTuple):
    """Mean logits in bins of key minus query: `[layers, heads, y, x]` for two coordinates, else `[layers, heads, n]`.

    `centres` are the bins' along one axis. With three or more coordinates the bins are of distance. Empty ones are NaN.
    """

    logits: np.ndarray
    centres: np.ndarray


def offset_profile(probed: ProbedTransformer, split: Split) -> OffsetProfile:
    """Logits against offset, less each query's mean, which the softmax ignores. Pass a sample, not a whole split."""
    if probed.inputs.tokens(UNCHANGED) > MOST_TOKENS_AT_ONCE:
        raise NotApplicable(f"Logits are drawn only for up to {MOST_TOKENS_AT_ONCE:,} tokens.")
    near = probed.place(split, UNCHANGED).neighbourhood
    assert near is not None
    places = np.asarray(near.places, np.float64)
    mask = probed.token_mask(split)
    places = places if mask is None else np.where(mask[..., None], places, np.nan)
    coords, spans = places.shape[-1], np.nanmax(places, axis=1) - np.nanmin(places, axis=1)
    widest = float((np.linalg.norm(spans, axis=-1) if coords > 2 else spans).max()) or 1.0
    on_grid = coords <= 2 and widest <= 32 and not np.nansum(places % 1)
    reach = int(widest) if on_grid else 8 if coords == 2 else 20
    step, side = widest / reach, 2 * reach + 1
    sums, counts, start = 0.0, 0.0, 0
    for batch, seen in observe(probed, split):
        at = places if split.positions is None else places[start : start + len(batch)]
        offsets, start = (at[:, None] - at[:, :, None]) / step, start + len(batch)
        offsets = np.linalg.norm(offsets, axis=-1, keepdims=True) if coords > 2 else offsets
        bins = (np.nan_to_num(offsets).round() + reach).astype(int) @ side ** np.arange(offsets.shape[-1])
        logits = np.asarray(seen.logits, np.float64)[: len(batch)]
        # A limit on attention and a causal bias hide keys under a huge negative number.
        valid = np.isfinite(offsets[:, None, None, ..., 0]) & (logits > -1e4)
        logits = np.where(valid, logits, 0)
        logits = valid * (logits - logits.sum(axis=-1, keepdims=True) / valid.sum(axis=-1, keepdims=True).clip(1))
        sums, counts = sums + _binned(logits, bins, side, coords), counts + _binned(valid, bins, side, coords)
    means = np.where(np.greater(counts, 0), sums / np.maximum(counts, 1), np.nan)
    centres = step * np.arange(-reach, reach + 1)
    return OffsetProfile(means[..., reach:], centres[reach:]) if coords > 2 else OffsetProfile(means, centres)


def _binned(values: np.ndarray, bins: np.ndarray, side: int, coords: int) -> np.ndarray:
    values = values.sum(axis=0, keepdims=True) if len(bins) == 1 else values
    shape = (side, side) if coords == 2 else (side,)
    heads = np.moveaxis(values, 0, 2).reshape(-1, bins.size)
    totals = [np.bincount(bins.ravel(), head, np.prod(shape)) for head in heads]
    return np.reshape(totals, (*values.shape[1:3], *shape))


def rotary_frequencies(model: VisionTransformer) -> Float[np.ndarray, "layers heads pairs coords"]:
    """Omega, in radians a unit of position. An encoding that layers or heads share has one entry for them all."""
    layers = []
    for module in _rotary_modules(model):
        params = module.params if isinstance(module.encoding, Chain) else [module.params]
        parts = zip(parts_of(module.encoding), params, strict=True)
        frequencies = [np.asarray(part.frequencies(own)) for part, own in parts if isinstance(part, Rotary)]
        if not frequencies:
            continue
        pairs = max(each.shape[1] for each in frequencies)  # chained rotations act on the same pairs, so angles add
        total = sum(np.pad(each, ((0, 0), (0, pairs - each.shape[1]), (0, 0))) for each in frequencies)
        layers.append(total if module.gate is None else total * np.asarray(module.gate[...]))
    if not layers:
        raise NotApplicable(f"{model.encoding} does not rotate pairs of query and key channels at fixed frequencies.")
    return np.stack(layers)


def basis_distance(model: VisionTransformer) -> Float[np.ndarray, "layers heads"]:
    """||P - I|| / sqrt(d) in the Frobenius norm: 0 at the identity, and about 1.41 for a random rotation.

    A P that layers or heads share has one entry for them all. Pass the model itself: `folded()` has no P left.
    """
    bases = [basis for module in _rotary_modules(model) if (basis := module.encoding.basis(module.params)) is not None]
    if not bases:
        raise NotApplicable(f"This model's encoding, {model.encoding}, has no basis P.")
    side = bases[0].shape[-1]
    stacked = np.asarray(bases, np.float64).reshape(len(bases), -1, side, side)
    return np.linalg.norm(stacked - np.eye(side), axis=(2, 3)) / side**0.5


def _rotary_modules(model: VisionTransformer) -> list[PositionalModule]:
    if not isinstance(model, VisionTransformer):
        raise NotApplicable("This probe looks inside the model, so it needs an rpe_jax VisionTransformer.")
    modules = [model.positional, *(block.token_mixer.positional for block in model.blocks)]
    modules = [module for module in modules if module is not None and "rotate" in module.encoding.hooks]
    if len({module.dims for module in modules}) > 1:
        raise NotApplicable("This model's blocks rotate heads of different widths.")
    return modules
