"""`cayley+alibi` attention with every option, in float64 and with all the logits. It uses none of the library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import rpe_jax
from tests.encodings.hooks import normal, random_params

ENCODING = rpe_jax.encoding("cayley+alibi")
HEADS = 4
HEAD_DIM = 8


def problem(queries=37, keys=None, kv_heads=2, coords=2, batch=2):
    """Everything that can have a gradient. Without `keys` it is self-attention."""
    tokens = keys or queries
    arrays = {
        "params": random_params(ENCODING.init_attention, rpe_jax.Dims(HEADS, HEAD_DIM, coords, kv_heads=kv_heads)),
        "q": normal(batch, queries, HEADS, HEAD_DIM),
        "k": normal(batch, tokens, kv_heads, HEAD_DIM, seed=1),
        "v": normal(batch, tokens, kv_heads, 6),
        "positions": normal(batch, queries, coords),
    }
    if keys:
        arrays["key_positions"] = normal(batch, keys, coords, seed=1)
    return arrays


def encoded(params, x, points):
    rows, columns = np.triu_indices(HEAD_DIM, 1)
    skew = jnp.zeros((len(params["skew"]), HEAD_DIM, HEAD_DIM)).at[:, rows, columns].set(params["skew"])
    skew -= skew.mT
    identity = np.eye(HEAD_DIM)[None]
    group = x.shape[2] // len(skew)
    basis = jnp.linalg.solve(identity + skew, identity - skew).repeat(group, axis=0)
    x = jnp.einsum("hij,bthj->bthi", basis, x)
    angles = jnp.einsum("btc,hpc->bthp", points, params["frequencies"].repeat(group, axis=0))
    rotated = (x[..., ::2] + 1j * x[..., 1::2]) * jnp.exp(1j * angles)
    return jnp.stack([rotated.real, rotated.imag], axis=-1).reshape(x.shape)


def visible_pairs(distance, prefix, mask, causal, query_offset, window, segments, mask_fn, radius):
    _, queries, keys = distance.shape
    own = np.arange(queries)[None, :, None] + (keys - queries if query_offset is None else query_offset)
    key = np.arange(keys)[None, None, :]
    visible = jnp.ones(distance.shape, bool)
    if mask is not None:
        visible &= mask[:, None]
    if causal:
        visible &= key <= own
    if window is not None:
        visible &= np.abs(key - own) < window
    if segments is not None:
        visible &= segments[:, own[0]] == segments[:, None]
    if mask_fn is not None:
        visible &= mask_fn(jnp.asarray(own), jnp.asarray(key))
    if radius is not None:
        visible &= (distance <= radius) | prefix
    return visible[:, None]


def oracle(params, q, k, v, positions, key_positions=None, *, prefix=0, kept=1.0, sinks=None, softcap=None, **rules):
    """Return the output and the log-sum-exp. `kept` multiplies the weights, as dropout does."""
    key_positions = positions if key_positions is None else key_positions
    q = encoded(params[0], q, positions)
    k = encoded(params[0], k, key_positions)
    k, v = (x.repeat(HEADS // x.shape[2], axis=2) for x in (k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) * rules.pop("scale", HEAD_DIM**-0.5)
    if softcap is not None:
        logits = softcap * jnp.tanh(logits / softcap)
    squared = ((positions[:, :, None] - key_positions[:, None]) ** 2).sum(axis=-1)
    distance = jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0)
    has_prefix = (np.arange(q.shape[1]) < prefix)[None, :, None] | (np.arange(k.shape[1]) < prefix)[None, None, :]
    slopes = rules.pop("alibi", True) * 4.0 ** -np.arange(1, HEADS + 1).reshape(1, -1, 1, 1)
    logits -= slopes * jnp.where(has_prefix, 0, distance)[:, None]
    names = "mask", "causal", "query_offset", "window", "segments", "mask_fn", "radius"
    visible = visible_pairs(distance, has_prefix, **dict.fromkeys(names) | rules)
    weights = jnp.where(visible, jnp.exp(logits), 0)
    total = weights.sum(axis=-1)
    if sinks is not None:
        total += jnp.exp(sinks)[None, :, None]
    divisor = jnp.where(total > 0, total, 1)
    output = jnp.einsum("bhqk,bkhd->bqhd", kept * weights / divisor[..., None], v)
    return output, jnp.where(total > 0, jnp.log(divisor), -jnp.inf).mT


def ours(params, q, k, v, positions, *, prefix=0, **options):
    if "key_positions" in options:
        options["key_positions"] = rpe_jax.Positions(options["key_positions"], prefix=prefix)
    return ENCODING.attend(params, q, k, v, rpe_jax.Positions(positions, prefix=prefix), return_lse=True, **options)


def results(function, arrays, jit=jax.jit):
    """The output, the log-sum-exp, and the gradients of a random sum of both."""

    def total(arrays):
        output, lse = function(**arrays)
        finite = jnp.where(lse > -jnp.inf, lse, 0)
        return (output * normal(*output.shape)).sum() + (finite * normal(*lse.shape)).sum(), (output, lse)

    return jax.device_get(jit(jax.grad(total, has_aux=True))(arrays))


def expected_results(arrays, **options):
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), arrays)
        expected = results(functools.partial(oracle, **options), wide)
    assert expected[1][0].dtype == np.float64
    return expected


def assert_same(found, expected):
    for own, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(own, theirs, atol=5e-5 * size, equal_nan=False)


def kept_weights(arrays, **dropout):
    """What dropout multiplies each weight by, read from equal weights on one-hot values."""
    batch, queries = arrays["q"].shape[:2]
    keys = arrays["k"].shape[1]
    q, k = np.zeros((batch, queries, HEADS, 1)), np.zeros((batch, keys, 1, 1))
    v = np.broadcast_to(np.eye(keys)[:, None], (batch, keys, 1, keys))
    attend = functools.partial(rpe_jax.encoding("none").attend, implementation="plain", **dropout)
    return keys * np.asarray(jax.jit(attend)({}, q, k, v, np.arange(queries))).swapaxes(1, 2)
