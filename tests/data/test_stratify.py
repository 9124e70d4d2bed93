import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpe_jax._errors import UsageError
from rpe_jax.data.splitting import hold_out


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0.001, 0.999), st.integers())
def test_each_class_gives_its_share(counts, fraction, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(3 * np.arange(len(counts)), counts))
    held = hold_out(labels, fraction=fraction, seed=seed)
    assert held.sum() == np.clip(round(fraction * len(labels)), 1, len(labels) - 1)
    for label in np.unique(labels):
        assert abs(held[labels == label].sum() - (labels == label).sum() * held.mean()) < 1


def test_only_example_of_a_class_stays_in_training():
    held = hold_out(np.array([0, 1, 1, 1, 1]), fraction=0.6, seed=0)
    assert (held[0], held.sum()) == (False, 3)


def test_every_example_is_equally_likely():
    draws = np.mean([hold_out(np.arange(20) % 2, fraction=0.3, seed=seed) for seed in range(500)], axis=0)
    np.testing.assert_allclose(draws, 0.3, atol=0.08)  # four standard errors


def test_zero_holds_nothing_out_and_one_example_cannot_be_split():
    assert not hold_out(np.array([4]), fraction=0, seed=0).any()
    with pytest.raises(UsageError, match="validation fraction to 0"):
        hold_out(np.array([4]), fraction=0.1, seed=0)
