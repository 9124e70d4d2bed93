import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpe_jax import UsageError, cayley_apply, cayley_transform
from tests.functional import oracles
from tests.functional.oracles import close, normal, seeds

transform = jax.jit(cayley_transform)


def random_skew(seed, *shape):
    (square,) = normal(seed, (*shape, shape[-1]))
    return np.triu(square, 1) - np.triu(square, 1).mT


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_transform_is_the_solve(self):
        skew = random_skew(0, 2, 3, 5)
        close(self.variant(cayley_transform)(skew), oracles.cayley(skew))


@given(seed=seeds, scale=st.floats(0.01, 10))
def test_p_is_the_rotation_that_the_solve_gives(seed, scale):
    skew = scale * random_skew(seed, 2, 3, 5)
    basis = np.asarray(transform(skew), np.float64)
    close(basis, oracles.cayley(skew))
    close(basis @ basis.mT, np.broadcast_to(np.eye(5), basis.shape))
    close(np.linalg.det(basis), np.ones((2, 3)))


@pytest.mark.parametrize("largest", [0.01, 1, 100])
def test_p_stays_orthogonal_when_wide_and_far_from_the_identity(largest):
    upper = np.triu(np.random.default_rng(0).uniform(-largest, largest, (128, 128)), 1).astype(np.float32)
    basis = np.asarray(transform(upper - upper.T), np.float64)
    close(basis @ basis.T, np.eye(128), atol=1e-5)


def test_the_test_vector():
    skew = oracles.skew([0.5], 4, [(0, 2)])
    close(jax.jit(cayley_apply)(skew, np.float32([[[1, 2, 3, 4]]])), [[[-1.8, 2, 2.6, 4]]])


@pytest.mark.parametrize("heads", [(), (4,), (2,)], ids=["shared", "per head", "grouped"])
def test_apply_multiplies_each_head_by_its_p(heads):
    skew, (x,) = random_skew(1, *heads, 5), normal(2, (2, 3, 4, 5))
    bases = oracles.cayley(skew).reshape(-1, 5, 5)
    close(jax.jit(cayley_apply)(skew, x), np.einsum("hij,bthj->bthi", np.repeat(bases, 4 // len(bases), 0), x))


def test_vmap_is_a_leading_axis():
    skew = random_skew(3, 2, 3, 5)
    close(jax.jit(jax.vmap(cayley_transform, in_axes=1, out_axes=1))(skew), oracles.cayley(skew))


def test_first_and_second_derivatives_in_both_modes_and_in_float64():
    skew, direction, weights = (random_skew(seed, 2, 5).astype(np.float64) for seed in range(3))
    first, second = oracles.slopes(lambda t: (oracles.cayley(skew + t * direction) * weights).sum())

    def along(t):
        return (cayley_transform(skew + t * direction) * weights).sum()

    with jax.enable_x64():
        found = jax.jit(lambda t: (jax.jacfwd(along)(t), *jax.value_and_grad(jax.grad(along))(t)))(0.0)
        basis = transform(skew)
    close(np.array(found), [first, first, second], atol=1e-5)
    close(basis, oracles.cayley(skew), atol=1e-13)


def test_half_precision_is_solved_in_float32():
    skew = random_skew(4, 6).astype(jnp.bfloat16)
    basis = transform(skew)
    assert basis.dtype == jnp.bfloat16
    close(basis, oracles.cayley(skew), atol=2**-9 + 1e-6)  # one rounding of an entry under 1


@pytest.mark.parametrize("function", [cayley_transform, jax.grad(lambda s: cayley_transform(s).sum())])
def test_only_a_gpu_calls_a_solver_library(function):
    traced = jax.jit(function).trace(random_skew(0, 3, 8))
    cpu, cuda = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
    assert not re.search("custom_call|lapack", cpu)
    assert "cusolver" in cuda


def test_a_second_eager_call_compiles_nothing(caplog):
    skew = random_skew(0, 2, 3, 5)
    cayley_transform(skew)
    with jax.log_compiles():
        cayley_transform(skew)
    assert "ompil" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cayley_transform(np.ones(6)), "build_skew_symmetric"),
        (lambda: cayley_transform(np.ones((2, 3))), r"\[\.\.\., dim, dim\], got \[2, 3\]"),
        (lambda: cayley_apply(np.zeros((4, 4)), np.ones((3, 2, 6))), r"must be \[head_dim, head_dim\]"),
        (lambda: jax.eval_shape(cayley_apply, np.zeros((3, 4, 4)), np.ones((5, 2, 4))), "one matrix for each head"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(UsageError, match=message):
        call()
