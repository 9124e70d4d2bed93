"""Run the CPU kernel at odd and empty sizes. test_native.py starts this under the sanitizers."""

import jax
import jax.numpy as jnp
import numpy as np

import rpe_jax
from rpe_jax.functional.attention.native import arguments, backend
from tests.compilation import compile_quickly
from tests.encodings.hooks import normal, random_params

# The encoding, the queries, the keys, the two widths, the type, and the options.
CALLS = [
    ("cayley+distance(gaussians=9)", 131, 197, 18, 33, jnp.float32, {"radius": 0.7, "softcap": 3.0}),
    ("cayley+alibi", 67, 101, 98, 3, jnp.bfloat16, {"causal": True, "window": 50}),
    ("rope", 1, 113, 4, 1, jnp.bfloat16, {"segments": np.arange(113) // 40, "query_offset": 77}),
    ("cayley+distance", 2, 71, 18, 33, jnp.float32, {"radius": 1.0, "softcap": 3.0}),
    ("none", 70, 1, 1, 17, jnp.float32, {"causal": True, "query_offset": -(2**31)}),
    ("none", 70, 5, 1, 0, jnp.float32, {"radius": 1.0}),
    ("none", 0, 5, 3, 3, jnp.float32, {}),
    ("none", 5, 0, 3, 3, jnp.float32, {}),
]


def gradients(spec, queries, keys, head_dim, value_dim, dtype, options):
    enc = rpe_jax.encoding(spec)
    params = random_params(enc.init_attention, rpe_jax.Dims(6, head_dim, 2, kv_heads=2))
    shapes = (3, queries, 6, head_dim), (3, keys, 2, head_dim), (3, keys, 2, value_dim)
    real = np.random.default_rng(0).random((3, keys)) < np.array([[1], [0.5], [0]])
    options |= {"key_positions": normal(3, keys, 2), "mask": real, "implementation": "native"}

    def total(params, arrays):
        return enc.attend(params, *arrays, normal(queries, 2), **options).astype(jnp.float32).sum()

    return jax.jit(jax.value_and_grad(total, (0, 1)))(params, [jnp.asarray(normal(*shape), dtype) for shape in shapes])


if __name__ == "__main__":
    compile_quickly()
    backend.spare_cores = lambda: 5
    arguments._LEAST_WORK_FOR_THREADS = 0
    assert all(jnp.isfinite(leaf).all() for call in CALLS for leaf in jax.tree.leaves(gradients(*call)))
    print("every size is finite")
