"""Each hand-written derivative equals the one that JAX finds for the textbook formula, in both modes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rpe_jax import apply_rope
from rpe_jax.nn.layers import Dense, LayerNorm, gelu, uniform
from tests.functional.oracles import close, normal

pytestmark = pytest.mark.usefixtures("quick_compile")


def dense(x, kernel, bias):
    layer = Dense(*kernel.shape, rngs=nnx.Rngs(0))
    layer.kernel, layer.bias = nnx.Param(kernel), nnx.Param(bias)
    return layer(x)


def plain_dense(x, kernel, bias):
    return x @ kernel + bias[None, None]


def norm(x, scale, bias):
    layer = LayerNorm(len(scale), epsilon=0.1)
    layer.scale, layer.bias = nnx.Param(scale), nnx.Param(bias)
    return layer(x)


def plain_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 0.1) * scale[None] + bias[None]


def plain_rope(x, positions, frequencies):
    turned = (x[..., 0::2] + 1j * x[..., 1::2]) * jnp.exp(1j * jnp.einsum("tc,hpc->thp", positions, frequencies))
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


@pytest.mark.parametrize(
    ("fast", "plain", "shapes"),
    [
        (dense, plain_dense, [(2, 3, 4), (4, 7), (7,)]),
        (dense, plain_dense, [(2, 3, 7), (7, 4), (4,)]),
        (norm, plain_norm, [(3, 5), (5,), (5,)]),
        (lambda x: gelu(3 * x), lambda x: jax.nn.gelu(3 * x, approximate=False), [(40,)]),
        (apply_rope, plain_rope, [(5, 2, 8), (5, 3), (2, 4, 3)]),
    ],
    ids=["widening", "narrowing", "norm", "gelu", "rotation"],
)
def test_values_and_derivatives(fast, plain, shapes):
    def derivatives(function, point, direction):
        gradient = jax.grad(lambda point: jnp.sin(function(*point)).sum())
        return jax.jvp(function, point, direction), jax.jvp(gradient, (point,), (direction,))

    results = jax.jit(lambda *at: (derivatives(fast, *at), derivatives(plain, *at)))(
        normal(0, *shapes), normal(1, *shapes)
    )
    chex.assert_trees_all_close(*results, rtol=2e-4, atol=1e-4)


def test_the_norm_survives_a_large_mean():
    (x,) = normal(2, (3, 5))
    close(jax.jit(norm)(x + 1000, x[0], x[1]), plain_norm(x, x[0], x[1]), atol=2e-3)


def test_gelu_is_finite_far_out():
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(gelu)))(np.float32([-1e20, -30, 30, 1e20]))
    np.testing.assert_allclose(values, [0, 0, 30, 1e20], atol=1e-5, rtol=1e-6)
    close(slopes, [0, 0, 1, 1])


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 3, 2, 4), (300, 300)])
def test_starting_weights_are_jaxs_own_draws(generator, shape):
    key = jax.random.key(3, impl=generator)
    expected = jax.random.uniform(nnx.Rngs(key).params(), shape, minval=-0.3, maxval=0.3)
    np.testing.assert_array_equal(uniform(nnx.Rngs(key), shape, 0.3), expected)
