"""The layers' attention: in tiles, and with a cache."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rpe_jax
from rpe_jax import Dims, UsageError
from rpe_jax.functional.attention import backends, call, front, tiling
from rpe_jax.functional.attention.arguments import Options
from rpe_jax.nn import PositionalAttention, call_with_positions
from tests.functional.oracles import close, normal
from tests.nn.oracle import random_model


def use_small_tiles(monkeypatch):
    monkeypatch.setattr(backends, "MOST_PLAIN_PAIRS", 0)
    monkeypatch.setattr(tiling, "CPU_SIDE", 8)


def attend(q, k, v, **options):
    return front.attend(rpe_jax.encoding("none"), front.Inputs({}, q, k, v, None, Options(**options))).output


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "cayley+shaw"},
        {"encoding": "relative-bias", "gated": True},
        {"encoding": "alibi", "token_mixer": "fourier"},
        {"encoding": "rope", "attention_radius": 1.5},
    ],
    ids=str,
)
def test_a_model_in_tiles_has_the_plain_models_derivatives(options, monkeypatch):
    monkeypatch.setattr(call, "LONGEST_WHOLE_CACHE", 99)
    monkeypatch.setenv("CXX", "")
    model = random_model(img_size=8, depth=2, **options)
    (images,) = normal(0, (3, 8, 8, 3))
    mask = np.random.default_rng(0).random((3, 16)) < 0.8

    def trace():
        def derivatives(model, images):
            gradient = jax.grad(lambda model: jnp.sin(model(images, mask=mask)).sum())(model)
            if "token_mixer" in options:  # the Fourier kernel has no forward derivative
                return jax.tree.leaves(gradient)
            return jax.tree.leaves(gradient), jax.jvp(lambda x: model(x, mask=mask), (images,), (images,))

        return jax.jit(derivatives).trace(model, images)

    plain = trace()
    use_small_tiles(monkeypatch)
    tiled = trace()
    assert "name=_attend" in str(tiled.jaxpr)
    assert "name=_attend" not in str(plain.jaxpr)
    chex.assert_trees_all_close(*(each.lower().compile()(model, images) for each in (tiled, plain)), atol=1e-4)


@pytest.mark.slow
def test_4096_tokens_never_hold_all_their_logits(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("CXX", "")  # XLA does not count the kernel's memory
    model = random_model(encoding="rope+alibi", img_size=128, depth=1, pool="mean")
    images = jax.ShapeDtypeStruct((1, 128, 128, 3), np.float32)
    compiled = jax.jit(jax.grad(lambda model, images: model(images).sum())).lower(model, images).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4096 * 4096 * 4 / 4


@pytest.mark.parametrize("broadcast", [False, True])
def test_flaxs_dropout_is_shared_by_examples_and_heads_if_it_says_so(broadcast):
    encode = PositionalAttention("rope", Dims(2, 16), positions=np.arange(16), rngs=nnx.Rngs(0))
    zeros = np.zeros((3, 16, 2, 16), np.float32)
    one_hot = zeros + np.eye(16, dtype=np.float32)[None, :, None]
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0), "broadcast_dropout": broadcast}
    weights = np.asarray(jax.jit(lambda: encode(zeros, zeros, one_hot, deterministic=False, **options))())
    assert np.unique(weights).tolist() == [0, 2 / 16]
    assert (weights == weights[:1]).all() == (weights == weights[:, :, :1]).all() == broadcast


def test_flaxs_layer_takes_a_radius():
    encode = PositionalAttention("rope", Dims(2, 4), rngs=nnx.Rngs(0))
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=encode, decode=False, rngs=nnx.Rngs(0))
    x, times = normal(0, (7, 8), (7,))
    call = jax.jit(functools.partial(call_with_positions, positions=times))
    close(call(layer, x, radius=0.5), call(layer, x, mask=np.abs(times[:, None] - times[None]) <= 0.5))


def test_flaxs_layer_has_the_encodings_soft_cap():
    encode = PositionalAttention("rope(softcap=0.3)", Dims(2, 4), positions=np.arange(5), rngs=nnx.Rngs(0))
    arrays = normal(0, *[(5, 2, 4)] * 3)
    close(
        encode(*arrays), rpe_jax.encoding("rope").attend(encode.positional.params, *arrays, np.arange(5), softcap=0.3)
    )
    with pytest.raises(UsageError, match="lacks the softcap"):
        encode(*arrays, precision="highest")


@pytest.mark.parametrize("tiled", [False, True])
def test_flaxs_masks_mean_what_they_mean_to_flax(tiled, monkeypatch):
    if tiled:
        use_small_tiles(monkeypatch)
    encode = PositionalAttention("alibi", Dims(4, 4, kv_heads=2), positions=np.arange(9), rngs=nnx.Rngs(0))
    q, k, v = normal(0, (3, 9, 4, 4), (3, 9, 2, 4), (3, 9, 2, 4))
    mask = np.float32(np.random.default_rng(0).random((3, 4, 9, 9)) < 0.4)  # some queries see no key
    bias = encode.positional.bias(q, np.arange(9))
    expected = jax.jit(lambda: nnx.dot_product_attention(q, k, v, bias, mask, is_causal=True))()
    close(jax.jit(lambda: encode(q, k, v, mask=mask, is_causal=True))(), expected)
