"""Cost, from the compiler's own count of operations and bytes. Nothing here is run or timed."""

import math

import jax
import jax.extend
import numpy as np
import pytest

from rpe_jax import Dims, Positions, encoding, encoding_names
from tests.encodings.hooks import KEY


def acting_at(hook):
    return [name for name in encoding_names() if hook in encoding(name).hooks]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def cost(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile({"xla_backend_optimization_level": 0})
    memory = program.memory_analysis()
    assert "lapack" not in program.as_text()
    return np.array([program.cost_analysis()["flops"], memory.temp_size_in_bytes + memory.output_size_in_bytes])


def largest_array(jaxpr):
    sizes = [math.prod(variable.aval.shape) for equation in jaxpr.eqns for variable in equation.outvars]
    return max([0, *sizes, *map(largest_array, jax.extend.core.subjaxprs(jaxpr))])


@pytest.mark.parametrize("name", acting_at("rotate"))
def test_rotations_are_linear_in_the_token_count(name):
    enc = encoding(name)
    params = jax.eval_shape(enc.init_attention, KEY, Dims(2, 16, coords=3))
    few, many = (cost(enc.rotate, params, floats(n, 2, 16), floats(n, 3)) for n in (1_000, 100_000))
    assert (many > 10 * few).all() and (many < 200 * few).all()  # a square would give 10,000
    assert many[1] < 64 * (100_000 * 2 * 16 * 4)


@pytest.mark.parametrize("name", acting_at("bias"))
@pytest.mark.parametrize(("grid", "head_dim"), [((8, 8), 16), ((8, 8), 8), ((64, 64), 16)])
def test_no_bias_or_gradient_holds_a_vector_for_each_pair(name, grid, head_dim):
    enc, tokens = encoding(name), math.prod(grid) + 1
    params = jax.eval_shape(enc.init_attention, KEY, Dims(2, head_dim, grid=grid))
    gradient = jax.grad(lambda params, q, at: enc.bias(params, q, at, at).sum(), argnums=(0, 1))
    jaxpr = jax.make_jaxpr(gradient)(params, floats(tokens, 2, head_dim), Positions(floats(tokens, 2), grid, 1))
    # For a GPU, `distance` multiplies four Gaussians at a time by both heads' weights, whatever a head's width.
    planes = 2 * 4 + 1 if name == "distance" else head_dim
    assert 2 * tokens**2 <= largest_array(jaxpr.jaxpr) < planes * tokens**2
