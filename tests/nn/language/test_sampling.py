"""Drawing tokens."""

import itertools

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

from rpe_jax import UsageError
from rpe_jax.nn import Sampling, sample_ids
from tests.nn.language import oracle
from tests.nn.language.test_causality import language_model
from tests.nn.oracle import named


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.5, None), (2.0, 2), (1.0, 99), (1e-310, None)])
def test_tokens_are_drawn_from_the_tempered_softmax_of_the_likeliest(temperature, top_k):
    logits = np.float32([0.5, 2, -1, 1])
    kept = logits >= np.sort(logits)[-min(top_k or 4, 4)]
    wanted = scipy.special.softmax(np.where(kept, logits, -np.inf) / max(temperature, 1e-3))
    sampling = Sampling(temperature=temperature, top_k=top_k, seed=0)
    rng = np.random.RandomState(0)
    shares = np.bincount([sampling.choose(logits, rng) for _ in range(2000)], minlength=4) / 2000
    np.testing.assert_allclose(shares, wanted, atol=0.03)
    assert not shares[~kept].any()


@pytest.mark.parametrize("prompt", [[3, 1], [3, 1, 4, 1, 5, 2, 6, 5, 3, 5, 0]])
def test_a_full_context_starts_again_on_its_newer_half_and_nothing_is_compiled_again(prompt, caplog):
    model = language_model(8, encoding="rope")
    weights = named(nnx.state(model))
    sampling = Sampling(temperature=0.7, top_k=None, seed=5)
    rng = np.random.RandomState(5)
    window = prompt[-8:]
    wanted = []
    for _ in range(25):
        wanted.append(sampling.choose(oracle.logits(weights, model.config, window)[-1], rng))
        window = [*window, wanted[-1]]
        if len(window) > 8:
            window = window[-4:]

    drawn = sample_ids(model, prompt, 8, sampling)
    with jax.log_compiles():
        assert next(drawn) == wanted[0]
        assert "Compiling" in caplog.text
        caplog.clear()
        assert list(itertools.islice(drawn, 24)) == wanted[1:]
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "must not be negative"),
        ({"temperature": float("nan")}, "finite"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"temperature": 0, "top_k": 3}, "does not apply"),
        ({"seed": -1}, "seed must be between 0 and"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Sampling(**{"temperature": 1, "top_k": None, "seed": 0} | options)
