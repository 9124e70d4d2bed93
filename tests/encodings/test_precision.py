"""Casts and large positions give the right value, an error or NaN, and never a wrong value in silence."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rpe_jax
from rpe_jax import Dims, UsageError
from rpe_jax.nn import PositionalAttention, VisionTransformer, call_with_positions
from tests.encodings.hooks import assert_close, normal, random_params

DIMS = Dims(2, 8)
X = np.ones((3, 2, 8), np.float32)


def built(spec):
    enc = rpe_jax.encoding(spec)
    return enc, enc.init_attention(jax.random.key(0), DIMS)


@pytest.mark.parametrize("spec", ["cayley(base=10000)", "reflection", "circulant", "liere", "rope-mixed"])
def test_frequencies_that_were_cast_to_half_precision_are_refused(spec):
    enc, params = built(spec)
    half = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
    jax.eval_shape(enc.rotate, params, X.astype(jnp.bfloat16), np.arange(3))
    with pytest.raises(UsageError, match="frequencies are stored as bfloat16"):
        jax.eval_shape(enc.rotate, half, X, np.arange(3))


def test_half_precision_positions_are_refused_unless_they_are_known_to_be_small():
    rpe_jax.as_positions(jnp.arange(256, dtype=jnp.bfloat16))
    with pytest.raises(UsageError, match="cannot tell 256 from 257"):
        rpe_jax.as_positions(jnp.arange(258, dtype=jnp.bfloat16))
    with pytest.raises(UsageError, match="cannot tell 2048 from 2049"):
        jax.eval_shape(rpe_jax.as_positions, jnp.arange(3, dtype=jnp.float16))


def test_whole_numbers_that_float32_would_merge_are_an_error_or_nan():
    enc, params = built("alibi(causal=true)")

    def bias(at):
        return enc.bias(params, X, at, at)

    far = np.array([2**24 - 1, 2**24, 2**24 + 1], np.int32)
    with pytest.raises(UsageError, match="would round the position 16777217"):
        bias(far)
    compiled = jax.jit(bias)
    assert np.isnan(compiled(far)[:, :, 2]).all()
    np.testing.assert_array_equal(compiled(far - 1), compiled(np.arange(3, dtype=np.int32)))
    assert np.isfinite(compiled(np.array([0, 1, 2**30 + 1], np.int32))).all()  # one far value marks padding


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3, 1)])
def test_fractions_that_float32_would_merge_are_an_error(shape):
    times = 1e7 + np.array([0, 0.1, 0.2]).reshape(shape)
    for given in (times, times.tolist()):
        with pytest.raises(UsageError, match=r"cannot tell the positions 10000000.0 and 10000000.1 apart"):
            rpe_jax.as_positions(given)


def test_float64_positions_that_stay_apart_are_taken():
    rng = np.random.default_rng(0)
    for positions in (rng.uniform(0, 1, (100_000, 2)), rng.uniform(0, 1e7, (1000, 2)), np.array([0.1 + 0.2, 0.3])):
        np.testing.assert_allclose(rpe_jax.as_positions(positions).values.squeeze(), positions, rtol=1e-6)


@pytest.mark.parametrize("dim", [3, 7, 8, 33])
@pytest.mark.parametrize("size", [1000, 3000])
def test_the_cayley_transform_of_large_entries_is_orthogonal(dim, size):
    upper = np.triu(np.random.default_rng(dim).normal(0, size, (50, dim, dim)), 1).astype(np.float32)
    basis = np.float64(rpe_jax.cayley_transform(upper - upper.mT))
    assert np.abs(basis @ basis.mT - np.eye(dim)).max() < 1e-3
    skew = np.float64(upper - upper.mT)
    np.testing.assert_allclose(basis, np.linalg.solve(np.eye(dim) + skew, np.eye(dim) - skew), atol=0.02)


def test_complex_numbers_are_refused():
    with pytest.raises(UsageError, match="real numbers, got complex64"):
        rpe_jax.apply_rope(X * 1j, np.arange(3), np.ones(4))
    with pytest.raises(UsageError, match="real numbers"):
        rpe_jax.apply_rope(X, np.arange(3) * 1j, np.ones(4))


@pytest.mark.parametrize("spec", ["rope", "alibi", "liere"])
def test_ids_of_a_batch_as_large_as_its_tokens_get_the_hint(spec):
    enc, params = built(spec)
    q = np.ones((3, 3, 2, 8), np.float32)
    ids = np.arange(9).reshape(3, 3)
    with pytest.raises(UsageError, match=r"positions\[\.\.\., None\]"):
        enc.bias(params, enc.rotate(params, q, ids), ids, ids)


UNIX = 1_700_000_000
STEPS = np.array([0, 1, 3, 7, 12, 20])
QKV = normal(3, 2, 6, 2, 8)
LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("spec", ["cayley", "alibi", "distance"])
def test_unix_times_in_floats_are_an_error_or_nan(spec):
    enc, params = built(spec)
    times = np.float64(UNIX + STEPS)
    with pytest.raises(UsageError, match="Subtract an origin"):
        enc.attend(params, *QKV, jnp.asarray(times))
    attend = jax.jit(enc.attend)
    assert np.isnan(attend(params, *QKV, times)).all()

    real = np.stack([STEPS < 7, STEPS >= 0])
    output = attend(params, *QKV, np.stack([times * real[0], STEPS])[..., None], mask=real)
    assert np.isnan(output[0, :3]).all()  # padding at 0 is no origin
    assert_close(output[1], attend(params, *QKV, STEPS)[1])


def test_large_positions_that_start_at_the_origin_are_taken_in_every_tile():
    tokens = 600
    milliseconds = np.arange(tokens, dtype=np.float32) * 2**17
    q, k, v = normal(3, tokens, 2, 8)
    wide, params = built(f"alibi(scale={2**-17})")
    found = jax.jit(wide.attend, static_argnames="implementation")(
        params, q, k, v, milliseconds, implementation="tiled"
    )
    assert_close(found, jax.jit(built("alibi")[0].attend)(params, q, k, v, np.arange(tokens)))


@pytest.mark.parametrize("spec", ["rope", "cayley", "alibi", "distance", "t5", "shaw"])
def test_unix_times_in_int64_give_the_result_of_their_offsets_in_x64_mode(spec):
    enc = rpe_jax.encoding(spec)
    params = random_params(enc.init_attention, DIMS)
    expected = jax.jit(enc.attend)(params, *QKV, STEPS)
    with jax.enable_x64():
        assert_close(jax.jit(enc.attend)(params, *QKV, UNIX + STEPS), expected)
        assert_close(jax.jit(lambda: enc.attend(params, *QKV, UNIX + STEPS))(), expected)
        assert np.isnan(jax.jit(enc.attend)(params, *QKV, UNIX * 10**9 + STEPS)).all()  # nanoseconds


def assert_padding_changes_no_gradient(output, params):
    """`output(params, positions, mask)` has the real tokens' results for two examples of six tokens."""
    real = np.stack([STEPS < 7, STEPS < 12])

    def gradients(positions):
        return jax.value_and_grad(lambda params: jnp.sin(output(params, positions, real)).sum())(params)

    near, far = (np.where(real, STEPS, padding).astype(np.float32)[..., None] for padding in (0, LARGEST))
    compiled = jax.jit(gradients)
    for found in (compiled(far), jax.jit(lambda: gradients(far))()):
        chex.assert_tree_all_finite(found)
        chex.assert_trees_all_close(found, compiled(near), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["plain", "tiled"])
@pytest.mark.parametrize("spec", ["cayley(wavelengths=(1,9))", "liere", "alibi", "distance", "t5"])
def test_masked_padding_at_the_largest_float_changes_no_gradient_of_attend(spec, implementation):
    enc = rpe_jax.encoding(spec)

    def output(arguments, positions, mask):
        return enc.attend(*arguments, positions, mask=mask, implementation=implementation)[:, :3]

    assert_padding_changes_no_gradient(output, (random_params(enc.init_attention, DIMS), *QKV))


@pytest.mark.slow
def test_masked_padding_at_the_largest_float_changes_no_gradient_of_the_flax_layers():
    spec = "cayley(wavelengths=(1,9))+distance"
    rngs = nnx.Rngs(0)
    x = normal(2, 6, 16)
    encode = PositionalAttention(spec, DIMS, rngs=rngs)
    layer = nnx.MultiHeadAttention(2, 16, attention_fn=encode, decode=False, keep_rngs=False, rngs=rngs)
    sizes = {"in_channels": 16, "embed_dim": 16, "depth": 1, "num_classes": 3}
    model = VisionTransformer(stem="tokens", coords=1, encoding=f"sinusoidal+{spec}", **sizes, rngs=rngs)

    def through_layer(layer, positions, mask):
        return call_with_positions(layer, x, positions=positions, mask=mask[:, None, None])[:, :3]

    assert_padding_changes_no_gradient(through_layer, layer)
    assert_padding_changes_no_gradient(lambda model, positions, mask: model(x, positions, mask=mask), model)
