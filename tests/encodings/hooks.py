"""Random inputs, and an encoding's hooks as single compiled calls."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.compilation import ALWAYS_OPTIMISED

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def random_params(init, dims):
    """Parameters of the shapes that `init` gives, drawn by NumPy so that nothing is compiled."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(init, KEY, dims))
    return structure.unflatten([normal(*leaf.shape, seed=100 + index) for index, leaf in enumerate(leaves)])


def compiled(function, *arguments):
    """Call under `jit`, without the optimisations that take longer than these small computations."""
    if ALWAYS_OPTIMISED:
        return jax.jit(function)(*arguments)
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def logits(enc, params, q, k, positions):
    q, k = enc.rotate(params, q, positions), enc.rotate(params, k, positions)
    k = jnp.repeat(k, q.shape[-2] // k.shape[-2], axis=-2)
    products = jnp.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5
    bias = enc.bias(params, q, positions, positions)
    return products if bias is None else products + bias


def assert_close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-5, equal_nan=False)
