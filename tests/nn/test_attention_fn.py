import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rpe_jax
from rpe_jax import Dims, Encoding, UsageError
from rpe_jax.nn.attention_fn import PositionalAttention, call_with_positions
from tests.functional import oracles
from tests.functional.oracles import close, normal, randomised

DIMS = Dims(num_heads=4, head_dim=6, coords=2, kv_heads=2)
X, POSITIONS = normal(0, (3, 5, 7), (3, 5, 2))


@dataclasses.dataclass(frozen=True)
class Tilt(Encoding):
    """A bias that tells queries from keys."""

    def bias(self, params, q, query_positions, key_positions):
        here, there = (
            rpe_jax.as_positions(p, (*q.shape[:-3], rpe_jax.as_positions(p).values.shape[-2])).values[..., 0]
            for p in (query_positions, key_positions)
        )
        return 0.7 * (there[..., None, None, :] - here[..., None, :, None])


def make_layer(spec=None, dims=DIMS, positions=None, **options):
    def build():
        rngs = nnx.Rngs(0)
        encode = PositionalAttention(spec or rpe_jax.chain("cayley", Tilt()), dims, positions=positions, rngs=rngs)
        return nnx.MultiHeadAttention(4, 7, 24, num_kv_heads=2, attention_fn=encode, decode=False, rngs=rngs, **options)

    graph, params, rest = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    params = randomised(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), params))
    return nnx.merge(graph, params, jax.jit(lambda: nnx.split(build(), nnx.Param, ...)[2])() if rest else rest)


def oracle(layer, x, positions, memory=None, key_positions=None, bias=0.0, mask=True):
    memory, key_positions = (x, positions) if memory is None else (memory, key_positions)
    params, _ = jax.device_get(layer.attention_fn.positional.params)
    bases = oracles.cayley(oracles.skew(params["skew"], 6))

    def project(dense, tokens, formula="...w,whd->...hd"):
        return np.einsum(formula, np.float64(tokens), dense.kernel[...]) + np.asarray(dense.bias[...])

    def turn(z, at):
        based = np.einsum("hij,...hj->...hi", np.repeat(bases, z.shape[-2] // 2, axis=0), z)
        return oracles.rope(based, at, params["frequencies"])

    q, k = turn(project(layer.query, x), positions), turn(project(layer.key, memory), key_positions)
    tilt = 0.7 * (key_positions[..., None, None, :, 0] - positions[..., None, :, None, 0])
    return project(
        layer.out, oracles.attention(q, k, project(layer.value, memory), tilt + bias, mask), "...hd,hdw->...w"
    )


def test_rotation_bias_mask_and_key_positions_are_all_applied_and_may_change():
    layer, run = make_layer(), jax.jit(call_with_positions)
    mask = (np.arange(4) < np.array([4, 2, 3])[:, None])[:, None, None, :]
    for seed in (1, 2):
        memory, here, there, bias = normal(seed, (3, 4, 7), (3, 5, 2), (4, 2), (5, 4))
        found = run(layer, X, memory, positions=here, key_positions=there, bias=bias, mask=mask)
        close(found, oracle(layer, X, here, memory, there, bias, mask))


def test_fixed_positions_serve_a_plain_call_with_any_batch_axes_and_are_not_trained():
    layer, x = make_layer(positions=POSITIONS[0]), np.stack([X, -X])
    close(jax.jit(lambda layer: layer(x))(layer), oracle(layer, x, POSITIONS[0]))
    assert "positions" not in nnx.state(layer, nnx.Param)["attention_fn"]


def test_gradients_reach_the_encodings_parameters_and_the_positions():
    layer, (step,) = make_layer(), normal(1, POSITIONS.shape)
    gradient = nnx.jit(nnx.grad(lambda layer, at: call_with_positions(layer, X, positions=at).sum(), argnums=(0, 1)))
    by_layer, by_positions = gradient(layer, POSITIONS)
    own = jax.tree.leaves(by_layer["attention_fn"])
    assert sorted(leaf.shape for leaf in own) == [(2, 3, 2), (2, 15)]
    assert all(np.all(np.asarray(leaf) != 0) for leaf in own)
    slope, _ = oracles.slopes(lambda t: oracle(layer, X, POSITIONS + t * np.float64(step)).sum())
    assert np.vdot(by_positions, step) == pytest.approx(slope, rel=1e-3)


def test_decoding_equals_causal_attention():
    layer = make_layer()
    layer.init_cache(X.shape)

    @nnx.jit
    def step(layer, x, at):
        return call_with_positions(layer, x, positions=at, key_positions=POSITIONS, decode=True, is_causal=True)

    for wrong in ({}, {"key_positions": POSITIONS[:, :2]}):
        with pytest.raises(UsageError, match=r"every slot|2 positions for 5"):
            call_with_positions(layer, X[:, :1], positions=POSITIONS[:, :1], decode=True, **wrong)
    steps = [step(layer, X[:, t : t + 1], POSITIONS[:, t : t + 1]) for t in range(5)]
    close(np.concatenate(steps, axis=1), oracle(layer, X, POSITIONS, mask=np.tri(5, dtype=bool)))


def test_dropout_draws_afresh_and_weights_are_sown_into_the_layer():
    layer = make_layer(dropout_rate=0.5)

    @nnx.jit
    def run(layer):
        clean = call_with_positions(layer, X, positions=POSITIONS, deterministic=True, sow_weights=True)
        return (
            clean,
            call_with_positions(layer, X, positions=POSITIONS, deterministic=False),
            nnx.pop(layer, nnx.Intermediate),
        )

    (clean, first, sown), (_, second, _) = jax.device_get([run(layer), run(layer)])
    close(clean, oracle(layer, X, POSITIONS))
    assert min(np.abs(first - clean).max(), np.abs(first - second).max()) > 0.1
    assert [leaf.shape for leaf in jax.tree.leaves(sown)] == [(3, 4, 5, 5)]


def test_flaxs_input_positions_need_no_coordinate_axis():
    encode = make_layer("rope", Dims(4, 6, kv_heads=2)).attention_fn
    q, k, times = normal(0, (3, 5, 4, 6), (3, 5, 2, 6), (3, 5))
    close(*jax.jit(lambda: (encode(q, k, k, input_positions=times), encode(q, k, k, positions=times[..., None])))())


def test_a_bfloat16_layer_stays_bfloat16():
    assert (
        jax.eval_shape(call_with_positions, make_layer(dtype=jnp.bfloat16), X, positions=POSITIONS).dtype
        == jnp.bfloat16
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_layer("sinusoidal"), "acts on the input tokens"),
        (lambda: make_layer()(X), "has no positions"),
        (lambda: call_with_positions(make_layer(), X, X[:, :3], positions=POSITIONS), "5 queries but 3 keys"),
        (lambda: call_with_positions(make_layer(dims=Dims(4, 6, 2)), X, positions=POSITIONS), "needs Dims.*kv_heads=2"),
        (lambda: call_with_positions(nnx.Module(), X, positions=POSITIONS), "attention_fn=PositionalAttention"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(call)


def fixed(positions, coords=1):
    return PositionalAttention("rope", Dims(1, 4, coords), positions=positions, rngs=nnx.Rngs(0))


def self_attention(encode, tokens):
    (x,) = normal(0, (tokens, 1, 4))
    return jax.jit(lambda encode: encode(x, x, x))(encode)


def test_casting_the_state_leaves_fixed_positions_alone():
    encode = fixed(np.arange(300))
    expected = self_attention(encode, 300)
    nnx.update(encode, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), nnx.state(encode)))
    np.testing.assert_array_equal(self_attention(encode, 300), expected)


@pytest.mark.parametrize("grid", [(2, 8), (6, 8)])
def test_another_layers_state_leaves_fixed_positions_alone(grid):
    def build(height, width):
        return fixed(rpe_jax.grid_positions(height, width), coords=2)

    saved = nnx.state(build(4, 4))
    assert saved["positions"].shape == (16, 2)  # as in version 0.1.0, whose states therefore load
    tokens = grid[0] * grid[1]
    expected = self_attention(build(*grid), tokens)
    updated = build(*grid)
    nnx.update(updated, saved)
    merged = nnx.merge(nnx.graphdef(nnx.eval_shape(lambda: build(*grid))), saved)
    for encode in (updated, merged):
        np.testing.assert_array_equal(self_attention(encode, tokens), expected)


def test_positions_that_are_computed_under_jit_come_from_the_state():
    close(self_attention(nnx.jit(fixed)(np.arange(5.0)), 5), self_attention(fixed(np.arange(5.0)), 5))
