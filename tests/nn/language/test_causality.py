"""No token reads a later one, and reading one token at a time equals the whole pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rpe_jax import UsageError, encoding_names
from rpe_jax.nn import ModelConfig, VisionTransformer, for_context
from rpe_jax.nn.language import decode_step, empty_states
from rpe_jax.nn.token_mixers import TOKEN_MIXERS
from tests.nn.language import oracle
from tests.nn.oracle import call, named, randomise

pytestmark = pytest.mark.filterwarnings("ignore:.*under Fourier attention")
VOCABULARY = 7
TOKENS = 21
SIZES = {"stem": "ids", "in_channels": VOCABULARY, "num_classes": VOCABULARY, "embed_dim": 16, "num_heads": 2}
CAUSAL = ("softmax", "fourier", "linear", "gla", "mamba", "selective-scan", "kan")


def language_model(context=TOKENS, **options):
    options = SIZES | {"grid": (context,), "depth": 1, "mlp_ratio": 1.0} | options
    return randomise(lambda: VisionTransformer(**options, rngs=nnx.Rngs(0)))


def random_ids(count):
    return np.random.default_rng(0).integers(0, VOCABULARY, count, np.int32)


def assert_causal_and_cached(model, tokens=TOKENS, places=None):
    ids = random_ids(tokens)
    places = range(tokens) if places is None else places
    rows = np.tile(ids, (len(places) + 1, 1))
    rows[np.arange(len(places)), places] = (ids[places] + 1) % VOCABULARY

    @jax.jit
    def both_ways(model):
        def step(states, index):
            features, states = decode_step(model, states, jnp.asarray(ids)[index][None], index, tokens)
            return states, model.head(features)[0]

        return model(rows), jax.lax.scan(step, empty_states(model, 1, tokens), jnp.arange(tokens))[1]

    (*changed, whole), cached = map(np.asarray, both_ways(model))
    assert np.isfinite(whole).all()
    for place, logits in zip(places, changed, strict=True):
        np.testing.assert_allclose(logits[:place], whole[:place], rtol=0, atol=1e-6)
        assert np.abs(logits[place] - whole[place]).max() > 1e-3
    assert np.abs(changed[0][1] - whole[1]).max() > 1e-4  # and the past is read
    np.testing.assert_allclose(cached, whole, atol=2e-4 * np.abs(whole).max())


@pytest.mark.parametrize(
    "options",
    [
        {"token_mixer": "softmax", "encoding": "learned+cayley+alibi"},
        {"token_mixer": "fourier", "encoding": "rope+alibi"},
        {"token_mixer": "softmax", "encoding": "cayley(scaling=dynamic,factor=2,trained_length=4)"},
        {"token_mixer": "linear", "encoding": "cayley"},
        {"token_mixer": "gla", "encoding": "cayley", "channel_mixer": "swiglu"},
        {"token_mixer": "mamba", "encoding": "sinusoidal", "channel_mixer": "none"},
        pytest.param({"token_mixer": "kan", "encoding": "cayley", "channel_mixer": "kan"}, marks=pytest.mark.slow),
        pytest.param({"attention_radius": 2.5, "encoding": "t5", "channel_mixer": "gr-kan"}, marks=pytest.mark.slow),
        pytest.param(
            {"token_mixer": ("linear", "softmax", "selective-scan"), "depth": 3, "share_encoding": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_every_causal_mixer_hides_the_future_and_has_an_exact_cache(options):
    assert_causal_and_cached(language_model(**options))


@pytest.mark.slow
@pytest.mark.parametrize("name", encoding_names())
def test_so_does_every_encoding(name):
    assert_causal_and_cached(language_model(encoding=name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixer", "encoding"), [("softmax", "rope+alibi"), ("fourier", "alibi"), ("linear", "rope"), ("gla", "rope")]
)
def test_so_do_tiles_and_chunks_beyond_the_trained_context(mixer, encoding):
    model = language_model(token_mixer=mixer, encoding=encoding)
    assert_causal_and_cached(model, 1100, [0, 63, 255, 256, 700, 1099])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "scaling"), [("learned", "linear"), ("relative-bias", "linear"), ("cayley", "yarn")]
)
def test_so_does_a_scaled_model(encoding, scaling):
    assert_causal_and_cached(for_context(language_model(8, encoding=encoding), TOKENS, scaling))


@pytest.mark.parametrize(
    "options",
    [
        *({"token_mixer": name} for name in TOKEN_MIXERS if name not in CAUSAL),
        {"token_mixer": "gla(causal=false)"},
        {"token_mixer": "linear(causal=false)"},
        {"channel_mixer": "conv-mlp"},
        {"pool": "class"},
        {"attention_neighbours": 3},
    ],
    ids=str,
)
def test_whatever_would_see_the_future_is_refused(options):
    with pytest.raises(UsageError, match=r"future|would see the tokens that it is to predict"):
        ModelConfig(**SIZES, grid=(8,), **options)


@pytest.mark.parametrize(
    ("scaling", "changes"), [(None, {}), ("linear", {"slowed": 3}), ("ntk", {"base": 10000 * 3 ** (8 / 6)})]
)
def test_a_longer_context_follows_the_published_formulas(scaling, changes):
    model = language_model(8, encoding="rope")
    ids = random_ids(24)
    wanted = oracle.logits(named(nnx.state(model)), model.config, ids, **changes)
    np.testing.assert_allclose(call(for_context(model, 24, scaling), ids[None])[0], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("encoding", "context", "scaling", "message"),
    [
        ("learned", 9, None, "learned is a table for 8 tokens, and cannot go further to 9.*--scaling linear"),
        ("relative-bias", 9, None, "cannot go further"),
        ("alibi", 16, "ntk", "alibi has none"),
        ("none", 16, "linear", "nothing to scale"),
        ("rope", 8, "ntk", "above the trained 8 tokens"),
        ("rope", 0, None, "at least 1"),
        ("rope", 10**12, None, "at most 100,000"),
    ],
)
def test_a_context_that_cannot_be_read_is_refused(encoding, context, scaling, message):
    with pytest.raises(UsageError, match=message):
        for_context(language_model(8, encoding=encoding), context, scaling)
