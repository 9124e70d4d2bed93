"""Rational functions, GR-KAN layers and the KAT, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import integrate, special, stats

from rpe_jax import UsageError
from rpe_jax.diagnostics import NotApplicable, plot_activations
from rpe_jax.functional import rational
from rpe_jax.nn import GRKAN, RationalFunction, convert_to_kat, create_experimental_vit
from rpe_jax.nn.block import channel_slot
from rpe_jax.nn.context import Context
from tests.functional.oracles import normal
from tests.nn.oracle import call, named, random_model, randomise

pytestmark = pytest.mark.usefixtures("quick_compile")


def slow(x, a, b, form="abs_sum"):
    y, groups = np.empty(x.shape), max(len(a), len(b))
    for channel in range(x.shape[-1]):
        group, z = channel // (x.shape[-1] // groups), np.float64(x[..., channel])
        p, q = a[group % len(a)], np.r_[0, b[group % len(b)]]
        below = np.abs(np.polyval(q[::-1], z)) if form == "abs_sum" else np.polyval(np.abs(q[::-1]), np.abs(z))
        y[..., channel] = np.polyval(p[::-1], z) / (1 + below)
    return y


@pytest.mark.parametrize("form", ["abs_sum", "sum_abs"])
@pytest.mark.parametrize(
    ("share", "order", "rows"), [("numerator", (5, 4), 13), ("denominator", (1, 1), 8), ("none", (2, 6), 3)]
)
def test_values_and_gradients_equal_polyval(form, share, order, rows):
    function = RationalFunction(3, order, denominator=form, share=share, init="normal", rngs=nnx.Rngs(0))
    a, b = np.float64(function.numerator[...]), np.float64(function.denominator[...])
    assert a.shape == (1 if share == "numerator" else 3, order[0] + 1)
    assert b.shape == (1 if share == "denominator" else 3, order[1])
    x, weights = normal(0, (rows, 1, 6), (rows, 1, 6))
    np.testing.assert_allclose(call(function, x), slow(x, a, b, form), rtol=1e-4, atol=1e-5)
    gradients = jax.jit(jax.grad(lambda *arrays: (rational(*arrays, form=form) * weights).sum(), (0, 1, 2)))(x, a, b)
    arrays = [np.float64(x), a, b]
    for index, gradient in enumerate(gradients):
        along = np.random.default_rng(index).normal(size=gradient.shape)
        ends = [slow(*arrays[:index], arrays[index] + h * along, *arrays[index + 1 :], form) for h in (1e-7, -1e-7)]
        expected = np.vdot(ends[0] - ends[1], weights) / 2e-7
        assert np.vdot(gradient, along) == pytest.approx(expected, abs=1e-4 * float(np.abs(gradient * along).sum()))


@pytest.mark.parametrize("form", ["abs_sum", "sum_abs"])
@pytest.mark.parametrize(
    ("init", "order", "error", "gain"),
    [
        ("identity", (1, 1), 0, 1),
        ("swish", (5, 4), 2e-6, 2.8108),
        ("gelu", (5, 4), 2.4e-3, 2.3521),
        ("swish", (3, 3), 6.3e-3, 2.8141),
        ("gelu", (3, 3), 2.1e-2, 2.3590),
        ("swish", (7, 6), 2e-6, 2.8108),
    ],
)
def test_the_starting_functions_and_their_gains(form, init, order, error, gain):
    function, x = RationalFunction(1, order, denominator=form, init=init), np.linspace(-3, 3, 601, dtype=np.float32)
    target = x * {"identity": 1, "swish": special.expit(x), "gelu": special.ndtr(x)}[init]
    assert np.abs(call(function, x) - target).max() <= error
    assert function.gain()[0] == pytest.approx(gain, abs=3e-4)


@pytest.mark.slow
def test_the_gain_follows_the_actual_coefficients_and_keeps_the_second_moment():
    layer = jax.jit(lambda: GRKAN(512, 256, groups=4, share="none", init="normal", rngs=nnx.Rngs(1)))()
    a, b = np.float64(layer.function.numerator[...]), np.float64(layer.function.denominator[...])
    z = np.linspace(-9, 9, 100_001)
    moments = integrate.trapezoid(slow(np.tile(z[:, None], 4), a, b) ** 2 * stats.norm.pdf(z)[:, None], z, axis=0)
    np.testing.assert_allclose(layer.function.gain(), 1 / moments, rtol=5e-3)
    np.testing.assert_allclose(np.asarray(layer.dense.kernel[...]).reshape(4, -1).var(1) * 512 * moments, 1, rtol=0.03)
    swish = jax.jit(lambda: GRKAN(512, 2048, init="swish", rngs=nnx.Rngs(1)))()
    assert np.square(call(swish, *normal(0, (256, 512)))).mean() == pytest.approx(1, abs=0.05)
    small = jax.jit(lambda: GRKAN(64, 256, weight_init="truncated-normal", rngs=nnx.Rngs(1)))()
    assert np.std(small.dense.kernel[...]) == pytest.approx(0.02, rel=0.15)


def test_second_derivatives():
    x, b = np.float32([[1], [2], [3], [4]]), np.zeros((1, 1), np.float32)
    slope = jax.grad(lambda a: (rational(x, a, b) ** 2).sum() / 2)
    np.testing.assert_allclose(jax.jit(jax.jacrev(slope))(np.ones((1, 2), np.float32)).squeeze(), [[4, 10], [10, 30]])


def test_a_groups_coefficients_affect_only_its_channels():
    function, (x,) = RationalFunction(3, share="none", init="swish"), normal(0, (4, 6))
    before = call(function, x)
    function.numerator[...] = function.numerator[...].at[1].add(0.1)
    function.denominator[...] = function.denominator[...].at[1].add(0.1)
    assert (call(function, x) != before).any(axis=0).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize("form", ["abs_sum", "sum_abs"])
def test_a_denominator_that_starts_at_zero_learns(form):
    function, x = RationalFunction(1, (1, 2), denominator=form), np.linspace(-2, 2, 32, dtype=np.float32)

    @jax.jit
    def step(function):
        gradient = jax.grad(lambda f: jnp.square(f(x) - x / (1 + 0.5 * x**2)).mean())(function)
        return jax.tree.map(lambda value, change: value - 0.1 * change, function, gradient)

    assert not function.denominator[...].any()
    for _ in range(300):
        function = step(function)
    assert abs(function.denominator[0, 1]) > 0.3
    np.testing.assert_allclose(function(x), x / (1 + 0.5 * x**2), atol=0.05)


@pytest.mark.parametrize("init", ["identity", "swish", "gelu", "normal"])
def test_large_bfloat16_inputs_stay_finite(init):
    function, x = RationalFunction(2, init=init, rngs=nnx.Rngs(0)), jnp.array([[-1000, 1000], [0, 3]], jnp.bfloat16)
    y = call(function, x)
    assert y.dtype == jnp.bfloat16
    expected = slow(np.float64(x), np.float64(function.numerator[...]), np.float64(function.denominator[...]))
    np.testing.assert_allclose(np.float64(y), expected, rtol=0.01, atol=1e-6)
    gradients = jax.jit(jax.grad(lambda f, x: f(x).astype(jnp.float32).sum(), (0, 1)))(function, x)
    assert all(jnp.isfinite(each).all() for each in jax.tree.leaves(gradients))


@pytest.mark.parametrize("layers", [1, 2])
def test_the_channel_mixer_equals_its_formula_and_drops_after_each_function(layers):
    slot, (x,) = channel_slot(f"gr-kan(groups=2,layers={layers})"), normal(0, (2, 3, 4))
    mixer = randomise(lambda: slot.build(embed_dim=4, hidden_dim=6, dropout=0.5, rngs=nnx.Rngs(0)))
    w, context = named(nnx.state(mixer)), Context.of(x, None, key=jax.random.key(0))
    y = x
    for index, name in enumerate(["up", "down"][-layers:]):
        y = slow(y, w[f"{name}.function.numerator"], w[f"{name}.function.denominator"])
        y = y * np.asarray(context.branch(index).dropout(np.ones(y.shape, np.float32), 0.5))
        y = y @ w[f"{name}.dense.kernel"] + w[f"{name}.dense.bias"]
    np.testing.assert_allclose(jax.jit(lambda mixer: mixer.mix(x, context))(mixer), y, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_converted_vit_keeps_its_outputs_and_its_own_weights():
    vit = random_model(encoding="learned+cayley", channel_mixer=["mlp", "swiglu"], mlp_ratio=1)
    vit.blocks[0].channel_mixer.up.kernel[...] *= 0.5  # into the range of the fit, as in a trained model
    (images,) = normal(0, (4, 4, 6, 3))
    expected, kat = call(vit, images), convert_to_kat(vit, groups=np.int64(4))
    assert kat.deterministic and kat.config.channel_mixer == ("gr-kan(groups=4,init=gelu)", "swiglu")
    np.testing.assert_allclose(call(kat, images), expected, atol=5e-3)
    kat.head.kernel[...] *= 2
    np.testing.assert_array_equal(call(vit, images), expected)
    with pytest.raises(UsageError, match="Only an mlp"):
        convert_to_kat(kat)
    with pytest.raises(UsageError, match=r"misses the GELU by 0\.27"):
        convert_to_kat(vit, order=[2, 2])
    with pytest.raises(NotApplicable, match="no rational"):
        plot_activations(vit)
    first, last = (axes for axes in plot_activations(kat).axes if axes.get_visible())
    assert (first.get_title(), len(last.lines)) == ("layer 1, first function", 4)
    x, y = last.lines[3].get_data()
    np.testing.assert_allclose(y, x * special.ndtr(x), atol=3e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRKAN(12, 4, rngs=nnx.Rngs(0)), "groups=8 must divide the width 12.*1, 2, 3, 4, 6, 12"),
        (lambda: RationalFunction(4)(jnp.ones(6)), "must divide the width 6"),
        (lambda: RationalFunction(0), "groups must be at least 1"),
        (lambda: RationalFunction(order=(0, 4)), "order must be at least 1"),
        (lambda: RationalFunction(order=(3, 0)), "order must be at least 1"),
        (lambda: RationalFunction(share="both"), "one of numerator"),
        (lambda: RationalFunction(init="normal"), "needs rngs"),
        (lambda: rational(jnp.ones(6), jnp.ones((2, 3)), jnp.ones((3, 3))), "one for each group"),
        (lambda: create_experimental_vit("kat", img_size=8, embed_dim=12, depth=1), "must divide the width 12"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()
