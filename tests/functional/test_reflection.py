import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

from rpe_jax import UsageError, apply_reflection_rope, householder_2d
from tests.functional import oracles
from tests.functional.oracles import close, normal, seeds

reflect = jax.jit(apply_reflection_rope, static_argnames="layout")
SHAPES = (2, 5, 4, 12), (2, 5, 3), (4, 6, 3), (4, 6, 3)


def mirror(angle):
    angle = np.asarray(angle, np.float64)
    v = np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    return np.eye(2) - 2 * v[..., :, None] * v[..., None, :]


def two_reflections(x, positions, first, second):
    a, b = (np.einsum("btc,hpc->bthp", np.float64(positions), np.float64(f)) for f in (first, second))
    return (mirror(b) @ mirror(a) @ x.reshape(*a.shape, 2, 1)).reshape(x.shape)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_householder_is_its_definition(self):
        (angles,) = normal(0, (3, 4))
        close(self.variant(householder_2d)(angles), mirror(angles))

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_encoding_is_two_reflections(self):
        arguments = normal(1, *SHAPES)
        close(self.variant(apply_reflection_rope)(*arguments), two_reflections(*arguments))


def test_the_test_vector():
    first, second = np.asarray(jax.jit(householder_2d)(np.array([0.2, 0.5])))
    close(second @ first @ [1, 0], [0.825336, 0.564642], atol=1e-5)


@pytest.mark.parametrize("layout", ["interleaved", "half"])
@given(seed=seeds)
def test_two_reflections_are_rope_at_twice_their_difference(layout, seed):
    x, positions, first, second = normal(seed, *SHAPES)
    expected = oracles.rope(x, positions, 2 * (np.float64(second) - first), layout)
    close(reflect(x, positions, first, second, layout=layout), expected, atol=5e-5)


def test_the_two_gradients_are_opposite_and_right():
    x, positions, first, second, weights, direction = normal(2, *SHAPES, SHAPES[0], SHAPES[2])
    gradients = jax.jit(jax.grad(lambda a, b: (reflect(x, positions, a, b) * weights).sum(), (0, 1)))(first, second)
    by_first, by_second = map(np.asarray, gradients)
    slope, _ = oracles.slopes(
        lambda t: (two_reflections(x, positions, first + t * np.float64(direction), second) * weights).sum()
    )
    close(by_first, -by_second, atol=0)
    assert (by_first * direction).sum() == pytest.approx(slope, rel=1e-4)


def test_results_keep_the_dtype():
    x, *rest = normal(0, *SHAPES)
    assert jax.eval_shape(householder_2d, x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert jax.eval_shape(apply_reflection_rope, x.astype(jnp.bfloat16), *rest).dtype == jnp.bfloat16


def test_unequal_frequencies_are_refused():
    with pytest.raises(UsageError, match=r"one shape, got \[4\] and \[3\]"):
        apply_reflection_rope(np.ones((5, 2, 8)), np.ones(5), np.ones(4), np.ones(3))
