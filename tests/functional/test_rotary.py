import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpe_jax import UsageError, apply_rope
from tests.functional import oracles
from tests.functional.oracles import close, logits, normal, seeds

rope = jax.jit(apply_rope, static_argnames="layout")
X, POSITIONS, FREQUENCIES = (2, 5, 4, 12), (2, 5, 3), (4, 6, 3)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_rope_is_the_exponential_of_commuting_generators(self):
        arguments = normal(0, X, POSITIONS, FREQUENCIES)
        close(self.variant(apply_rope)(*arguments), oracles.rope(*arguments))


@pytest.mark.parametrize(
    ("position", "layout", "expected"),
    [
        (1.0, "interleaved", [-1.142640, 1.922076, 2.959851, 4.029800]),
        (1.0, "half", [-1.984111, 1.959901, 2.462378, 4.019800]),
        (2.5, "interleaved", [-1.998088, -1.003815, 2.899073, 4.073742]),
        (3.0, "interleaved", [-1.272233, -1.838865, 2.878668, 4.088187]),
    ],
)
def test_the_test_vectors(position, layout, expected):
    z = np.array([[[1, 2, 3, 4]]])  # integers come back as floats
    close(rope(z, np.array([position]), np.array([1, 0.01]), layout=layout), [[expected]], atol=1e-5)


@pytest.mark.parametrize(
    ("x", "positions", "frequencies", "layout"),
    [
        pytest.param((5, 4, 12), (5,), (6,), "half", id="one coordinate"),
        pytest.param(X, (5, 2), (3, 2), "interleaved", id="partial"),
        pytest.param((2, 5, 4, 7), (5, 2), (2, 3, 2), "half", id="partial, odd width, grouped heads"),
        pytest.param((3, *X), (2, 5, 1), (1, 6, 1), "interleaved", id="two batch axes"),
    ],
)
def test_every_accepted_shape(x, positions, frequencies, layout):
    x, positions, frequencies = normal(1, x, positions, frequencies)
    full_positions = positions[:, None] if positions.ndim == 1 else positions
    full_frequencies = frequencies[:, None] if frequencies.ndim == 1 else frequencies
    expected = oracles.rope(x, full_positions, full_frequencies.reshape(-1, *full_frequencies.shape[-2:]), layout)
    close(rope(x, positions, frequencies, layout=layout), expected)


@given(seed=seeds, shift=st.tuples(*[st.floats(-20, 20)] * 3))
def test_norms_are_kept_and_logits_depend_only_on_offsets(seed, shift):
    q, k, here, there, frequencies = normal(seed, X, X, POSITIONS, POSITIONS, FREQUENCIES)

    def scores(by):
        return logits(rope(q, here + np.float32(by), frequencies), rope(k, there + np.float32(by), frequencies))

    close(np.linalg.norm(rope(q, here, frequencies), axis=-1), np.linalg.norm(q, axis=-1))
    close(scores(shift), scores(0), atol=1e-4)
    assert np.abs(scores(0) - logits(q, k)).max() > 0.1


def test_vmap_over_examples_and_their_frequencies():
    x, positions, frequencies = normal(2, X, POSITIONS, (2, *FREQUENCIES))
    expected = [oracles.rope(*example) for example in zip(x, positions, frequencies, strict=True)]
    close(jax.jit(jax.vmap(apply_rope))(x, positions, frequencies), expected)


@pytest.mark.slow
def test_first_and_second_derivatives_of_every_argument_in_float64():
    *point, weights = (a.astype(np.float64) for a in normal(3, X, POSITIONS, FREQUENCIES, X))
    direction = [a.astype(np.float64) for a in normal(4, X, POSITIONS, FREQUENCIES)]

    def along(function, t):
        return (function(*(p + t * d for p, d in zip(point, direction, strict=True))) * weights).sum()

    with jax.enable_x64():
        found = jax.jit(jax.value_and_grad(jax.grad(functools.partial(along, apply_rope))))(0.0)
        close(rope(*point), oracles.rope(*point), atol=1e-12)
    np.testing.assert_allclose(np.array(found), oracles.slopes(functools.partial(along, oracles.rope)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_only_rounded_at_the_end(dtype):
    x, frequencies = (a.astype(dtype) for a in normal(5, (5, 1, 4), (1, 2, 1)))
    positions = np.arange(5)[:, None] + 4097  # neither type holds these
    with pytest.raises(UsageError, match="frequencies are stored as"):
        apply_rope(x, positions, frequencies)
    turned = apply_rope(x, positions, frequencies.astype(np.float32))
    assert turned.dtype == dtype
    close(turned, oracles.rope(x, positions, frequencies), atol=0.01)


@pytest.mark.parametrize(
    ("x", "positions", "frequencies", "message"),
    [
        ((5, 8), (5,), (4,), r"x\[\.\.\., None, :\]"),
        ((5, 2, 8), (6,), (4,), "6 positions for 5 tokens"),
        ((3, 5, 2, 8), (3, 5), (4,), r"positions\[\.\.\., None\]"),
        ((3, 5, 2, 8), (2, 5, 1), (4,), "batch shape"),
        ((5, 2, 8), (5, 2), (4,), "2 coordinates, but the frequencies are for 1"),
        ((5, 2, 8), (5,), (5,), "a head has only 8"),
        ((5, 2, 8), (5,), (3, 4, 1), "for 3 heads, but x has 2"),
        ((5, 2, 8), (5,), (), "frequencies must be"),
    ],
)
def test_bad_shapes(x, positions, frequencies, message):
    with pytest.raises(UsageError, match=message):
        rope(np.ones(x), np.ones(positions), np.ones(frequencies))


def test_a_misspelt_layout():
    with pytest.raises(UsageError, match="Did you mean 'half'"):
        apply_rope(np.ones((5, 2, 8)), np.ones(5), np.ones(4), layout="halves")
