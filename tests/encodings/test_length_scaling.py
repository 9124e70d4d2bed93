"""`dynamic` and `longrope` take the length from the positions, as the attention layers of Transformers do."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import rpe_jax
from rpe_jax import Dims, UsageError, from_transformers
from rpe_jax.functional import apply_basis
from rpe_jax.nn import PositionalAttention, PositionalModule, VisionTransformer
from tests.encodings import transformers_oracle as oracle
from tests.encodings.hooks import KEY, assert_close, normal, random_params
from tests.encodings.test_from_transformers import LONGEST, older_config

kinds = pytest.mark.parametrize("kind", ["dynamic", "longrope"])
lengths = pytest.mark.parametrize("length", [40, 3 * LONGEST])


@functools.cache
def ported(kind, length):
    """Our encoding without a length, and a layer of Transformers at six positions that end at `length` - 1."""
    config = older_config("llama", kind)
    positions = np.array([0, 3, 11, 20, 30, length - 1])
    seen = oracle.attention_layers(config, positions)[0]
    enc, dims = from_transformers(config)
    one_hot = np.broadcast_to(np.eye(6, dims.head_dim, dtype=np.float32)[:, None], seen.k.shape)
    return enc, enc.init_attention(KEY, dims), seen, one_hot, positions


def assert_weights(output, logits):
    """With one-hot values, the output is the attention weights."""
    assert_close(output[..., : logits.shape[-1]].swapaxes(0, 1), softmax(logits, axis=-1), atol=2e-4)


def padded(x, value):
    return np.concatenate([x, np.full((2, *x.shape[1:]), value, x.dtype)])


@pytest.mark.slow
@kinds
@lengths
def test_attend_under_jit(kind, length):
    enc, params, seen, v, positions = ported(kind, length)
    attend = jax.jit(enc.attend)
    assert_weights(attend(params, seen.q, seen.k, v, positions), seen.logits)
    assert_weights(attend(params, seen.q[:2], seen.k, v, positions[:2], key_positions=positions), seen.logits[:, :2])
    early_keys = attend(params, seen.q, seen.k[:2], v[:2], positions, key_positions=positions[:2])
    assert_weights(early_keys, seen.logits[..., :2])


@pytest.mark.slow
@kinds
@lengths
def test_padding_and_empty_cache_slots_do_not_count(kind, length):
    enc, params, seen, v, positions = ported(kind, length)
    q, k, v = (padded(x, 0) for x in (seen.q, seen.k, v))
    slots = padded(positions, 9 * LONGEST)
    assert_weights(jax.jit(enc.attend)(params, q, k, v, slots, mask=np.arange(8) < 6)[:6], seen.logits)

    step = jax.jit(functools.partial(enc.attend, causal=True))
    assert_weights(step(params, q[5:6], k, v, slots[5:6], key_positions=slots, query_offset=5), seen.logits[:, 5:])


@pytest.mark.slow
@kinds
@lengths
def test_the_flax_modules(kind, length):
    enc, params, seen, v, positions = ported(kind, length)
    module = PositionalModule(enc, params["dims"], rngs=nnx.Rngs(0))
    q, k = module(seen.q[:2], seen.k, positions[:2], positions)
    assert_close(softmax(seen.scale * oracle.products(q, k), axis=-1), softmax(seen.logits[:, :2], axis=-1), atol=2e-4)

    encode = PositionalAttention(enc, params["dims"], rngs=nnx.Rngs(0))
    arrays = (padded(x, 0) for x in (seen.q, seen.k, v))
    output = encode(*arrays, mask=np.arange(8)[None] < 6, positions=padded(positions, 9 * LONGEST))
    assert_weights(output[:6], seen.logits)


@pytest.mark.slow
@kinds
def test_a_cache_of_rotated_keys_needs_a_length_only_beyond_the_trained_one(kind):
    def last_step(enc, params, seen, v, positions):
        cache = jax.numpy.concatenate([enc.rotate(params, seen.k[t : t + 1], positions[t : t + 1]) for t in range(6)])
        return enc.attend(params, seen.q[5:], cache, v, positions[5:], keys_rotated=True, causal=True)

    enc, *short = ported(kind, 40)
    assert_weights(jax.jit(last_step, static_argnums=0)(enc, *short), short[1].logits[:, 5:])

    enc, *long = ported(kind, 3 * LONGEST)
    with pytest.raises(UsageError, match="length= for the longest sequence"):
        last_step(enc, *long)
    assert np.isnan(jax.jit(last_step, static_argnums=0)(enc, *long)).all()
    assert_weights(last_step(dataclasses.replace(enc, length=3 * LONGEST), *long), long[1].logits[:, 5:])


DYNAMIC = "scaling=dynamic,factor=2,trained_length=4"


@pytest.mark.parametrize("name", ["cayley", "circulant"])
def test_a_folded_encoding_still_follows_the_length(name):
    enc = rpe_jax.encoding(f"{name}({DYNAMIC})")
    params = random_params(enc.init_attention, Dims(2, 8))
    x, positions = normal(9, 2, 8), np.arange(9)
    basis, rest, rest_params = enc.fold(params)
    expected = dataclasses.replace(enc, length=9).rotate(params, x, positions)
    assert_close(rest.rotate(rest_params, apply_basis(basis, x), positions), expected)
    assert not enc.relative


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["cayley({})", "rope({})+shaw"])
def test_a_padded_model_has_the_length_of_its_real_tokens(spec):
    def logits(options):
        sizes = {"in_channels": 3, "embed_dim": 8, "depth": 2, "num_classes": 3}
        model = VisionTransformer(stem="tokens", coords=1, encoding=spec.format(options), **sizes, rngs=nnx.Rngs(0))
        return jax.jit(lambda model: model(normal(1, 12, 3), np.arange(12), mask=np.arange(12)[None] < 9))(model)

    found = logits(DYNAMIC)
    assert_close(found, logits(f"{DYNAMIC},length=9"), atol=1e-6)
    assert np.abs(found - logits(f"{DYNAMIC},length=12")).max() > 1e-5
