"""Use the library as someone with only JAX and jaxtyping does, or with the argument `flax`, with Flax besides.

`.ci/run` runs this file in environments that hold nothing else.
"""

import sys

import jax
import jax.numpy as jnp

import rpe_jax

DIMS = rpe_jax.Dims(num_heads=2, head_dim=8, grid=(2, 3))
POSITIONS = rpe_jax.Positions.for_grid(2, 3)
CORE = ("rpe_jax._", "rpe_jax.functional", "rpe_jax.encodings", "rpe_jax.testing")


def loaded_beyond_the_core():
    return {name for name in sys.modules if name.startswith("rpe_jax.") and not name.startswith(CORE)}


def use_encodings():
    def attended(enc, x):
        params = enc.init_attention(jax.random.key(0), DIMS)
        return enc.attend(params, x, x, x, POSITIONS).sum()

    x = jnp.ones((1, 6, 2, 8))
    for name in rpe_jax.encoding_names():
        jax.jit(attended, static_argnums=0).trace(rpe_jax.encoding(name), x)
    gradient = jax.jit(jax.grad(attended, 1), static_argnums=0)(rpe_jax.encoding("rope+alibi"), x)
    assert jnp.isfinite(gradient).all()
    assert rpe_jax.from_transformers({"model_type": "llama"})
    assert rpe_jax.check_encoding("none")
    assert loaded_beyond_the_core() == set()


def use_adapters():
    from flax import nnx

    from rpe_jax.nn import PositionalAttention, call_with_positions

    rngs = nnx.Rngs(0)
    adapter = PositionalAttention("rope", DIMS, rngs=rngs)
    layer = nnx.MultiHeadAttention(2, 16, attention_fn=adapter, decode=False, rngs=rngs)
    assert call_with_positions(layer, jnp.ones((1, 6, 16)), positions=POSITIONS).shape == (1, 6, 16)
    loaded = set(loaded_beyond_the_core())
    assert loaded == {"rpe_jax.nn", "rpe_jax.nn.attention_fn", "rpe_jax.nn.positional"}, loaded


if __name__ == "__main__":
    if sys.argv[1:] == ["flax"]:
        use_adapters()
    else:
        use_encodings()
