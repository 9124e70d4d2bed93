"""Each mixer against its oracle, with random weights."""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from rpe_jax import Dims, Positions, UsageError, encoding
from rpe_jax.nn import LinearAttention, PositionalModule
from rpe_jax.nn.block import channel_slot, token_slot
from rpe_jax.nn.context import Context
from tests.functional.oracles import normal
from tests.nn import mixer_oracles as slow
from tests.nn.oracle import named, randomise

pytestmark = [pytest.mark.usefixtures("quick_compile"), pytest.mark.filterwarnings("ignore:.*under Fourier attention")]
WIDTH, TOKENS = 16, 21
X, WEIGHTS = normal(0, (2, TOKENS, WIDTH), (2, TOKENS, WIDTH))
POSITIONS = Positions.for_grid(*slow.GRID).with_prefix(1)
PADDED = np.array([[True] * TOKENS, np.isin(np.arange(TOKENS), [1, 7, 8, 19, 20], invert=True)])


def token_mixer(spec, positional=None):
    def build():
        slot, rngs = token_slot(spec), nnx.Rngs(0)
        dims = slot.cls.encoding_dims(Dims(slow.HEADS, WIDTH // slow.HEADS, grid=slow.GRID))
        own = positional and PositionalModule(positional, dims, rngs=rngs)
        return slot.build(embed_dim=WIDTH, num_heads=slow.HEADS, positional=own, rngs=rngs)

    return randomise(build)


def assert_equals_oracle(mixer, apply, oracle, mask=None, alibi=False):
    """Values, and the gradient along a random direction in the input and in all weights."""
    real = np.ones(X.shape[:2], bool) if mask is None else mask

    def loss(mixer, x):
        y = apply(mixer, x)
        return (y * WEIGHTS * real[..., None]).sum(), y

    (to_weights, to_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(mixer, X)
    weights, gradients = named(nnx.state(mixer)), named(nnx.state(to_weights))

    def expected(weights, x):
        places = np.asarray(POSITIONS.values, np.float64)
        return np.vstack(
            [oracle(slow.Layer(weights, places[r], alibi), one[r]) for one, r in zip(x, real, strict=True)]
        )

    wanted = expected(weights, np.float64(X))
    np.testing.assert_allclose(y[real], wanted, atol=1e-4 * np.abs(wanted).max())
    rng = np.random.default_rng(1)
    along, along_x = {name: rng.normal(size=w.shape) for name, w in weights.items()}, rng.normal(size=X.shape)
    ends = [expected({n: w + h * along[n] for n, w in weights.items()}, X + h * along_x) for h in (1e-7, -1e-7)]
    terms = [np.vdot(to_x, along_x), *(np.vdot(gradients[name], along[name]) for name in weights)]
    assert sum(terms) == pytest.approx(np.vdot(ends[0] - ends[1], WEIGHTS[real]) / 2e-7, abs=2e-4 * np.abs(terms).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "positional", "oracle", "mask"),
    [
        ("fourier(per_channel=true)", "cayley+alibi", slow.fourier, PADDED),
        ("fnet", None, slow.fnet, None),
        ("linear", "cayley", slow.linear, PADDED),
        ("linear(causal=true)", "cayley", partial(slow.linear, causal=True), None),
        ("elfatt(window=3)", "cayley+alibi", partial(slow.elfatt, window=3), None),
        ("elfatt", None, partial(slow.elfatt, window=7), None),
        ("gla", "cayley", slow.gla, None),
        ("gla(convolution=false)", None, slow.gla, PADDED),
        ("gla(causal=true)", None, partial(slow.gla, causal=True), PADDED),
        ("mamba(d_state=3)", None, slow.mamba, None),
        ("mamba(d_state=3)", None, slow.mamba, PADDED),
        ("selective-scan(d_state=3)", None, slow.mamba, None),
        ("kan", "cayley", slow.kan, None),
        ("kan(basis=sine)", None, partial(slow.kan, basis="sines"), None),
        ("hybrid(learned=true)", "cayley+alibi", slow.hybrid, None),
        ("hybrid(convolve=values)", None, slow.hybrid, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "padded" if value is PADDED else "",
)
def test_a_token_mixer_equals_its_oracle(spec, positional, oracle, mask):
    def apply(mixer, x):
        return mixer(x, POSITIONS, mask=mask)

    assert_equals_oracle(token_mixer(spec, positional), apply, oracle, mask, alibi="alibi" in (positional or ""))


@pytest.mark.parametrize(
    ("spec", "oracle"),
    [("conv-mlp", slow.conv_mlp), ("swiglu", slow.swiglu), ("kan(spline_order=2)", slow.quadratic_kan)],
)
def test_a_channel_mixer_equals_its_oracle(spec, oracle):
    mixer = randomise(lambda: channel_slot(spec).build(embed_dim=WIDTH, hidden_dim=6, rngs=nnx.Rngs(0)))
    assert_equals_oracle(mixer, lambda mixer, x: mixer.mix(x, Context.of(x, POSITIONS)), oracle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "positional", "relative"),
    [
        ("linear(causal=true,feature_map=softmax)", "cayley(scope=model)", True),
        ("elfatt(window=2)", "cayley+t5", True),
        ("gla", "cayley(layout=half)", True),
        ("fourier", "rope-mixed", False),
    ],
)
def test_translation_and_skipping_the_later_tokens(spec, positional, relative):
    @jax.jit
    def outputs(mixer, positions):
        context = Context.of(X, positions)
        return mixer.mix(X, context, TOKENS), mixer.mix(X, context, 1)

    mixer = token_mixer(spec, positional)
    (here, first), (there, _) = (
        outputs(mixer, dataclasses.replace(POSITIONS, values=POSITIONS.values + shift)) for shift in (0, 7)
    )
    assert (np.abs(here - there).max() < 1e-4 * np.abs(here).max()) == relative
    np.testing.assert_allclose(first, here[:, :1], atol=1e-4)


def test_what_cannot_take_effect_is_refused():
    alibi = PositionalModule(encoding("alibi"), Dims(2, 8), rngs=nnx.Rngs(0))
    for call, message in (
        (lambda: LinearAttention(16, 2, positional=alibi, rngs=nnx.Rngs(0)), "has no logits"),
        (lambda: token_mixer("mamba", "rope"), "no queries"),
        (lambda: token_mixer("fnet")(X, mask=PADDED), "cannot ignore padding"),
        (lambda: jax.eval_shape(token_mixer("hybrid"), X, POSITIONS.values), "fill a grid"),
        (lambda: token_mixer("linear(feature_map=relu)", "rope"), "denominator can be 0"),
        (lambda: token_mixer("fourier(power=3)"), "must be even"),
        (lambda: token_mixer("elfatt(global_heads=2)"), "a global head and a local one"),
        (lambda: token_mixer("kan(basis=sine,spline_order=2)"), "applies to splines"),
        (lambda: token_mixer("gla(casual=true)"), "Did you mean 'causal'"),
        (lambda: token_mixer("mamba(d_state=1.5)"), "whole number"),
        (lambda: token_mixer("mamba+fnet"), "one for each block"),
    ):
        with pytest.raises(UsageError, match=message):
            call()
