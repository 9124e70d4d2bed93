"""Chains of encodings."""

import jax
import numpy as np
import pytest

from rpe_jax import Dims, Positions, UsageError, chain, encoding
from rpe_jax.functional.orthogonal import apply_basis
from tests.encodings.hooks import KEY, assert_close, compiled, logits, normal, random_params

DIMS = Dims(2, 8, grid=(2, 3))
POSITIONS = Positions.for_grid(2, 3).with_prefix(1)
Q, K, TOKENS = normal(7, 2, 8), normal(7, 2, 8, seed=1), normal(7, 16)


def test_chains_are_flat():
    rope = encoding("rope")
    assert chain(rope) == chain("none", rope) == rope
    assert chain() == encoding("none")
    assert chain(chain("learned", rope), "alibi+t5") == encoding("learned+rope+alibi+t5")


def test_each_part_acts_at_its_own_place():
    enc = encoding("sinusoidal+learned+multiplicative+rope-mixed+alibi+t5")
    sinusoidal, learned, multiplicative, rope, alibi, t5 = enc.parts

    def both(embedding, attention):
        tokens = learned.embed(embedding[1], sinusoidal.embed(embedding[0], TOKENS, POSITIONS), POSITIONS)
        biases = alibi.bias(attention[4], Q, POSITIONS, POSITIONS) + t5.bias(attention[5], Q, POSITIONS, POSITIONS)
        return (
            (enc.embed(embedding, TOKENS, POSITIONS), multiplicative.embed(embedding[2], tokens, POSITIONS)),
            (logits(enc, attention, Q, K, POSITIONS), logits(rope, attention[3], Q, K, POSITIONS) + biases),
        )

    for pair in compiled(both, random_params(enc.init_embedding, DIMS), random_params(enc.init_attention, DIMS)):
        assert_close(*pair)
    assert (enc.hooks, enc.relative, enc.integer_positions) == ({"embed", "rotate", "bias"}, False, True)


def test_a_part_starts_as_it_would_alone_and_no_two_parts_start_alike():
    def start(key):
        specs = ("cayley", "sinusoidal+cayley+alibi", "t5", "shaw+t5+t5")
        return [encoding(spec).init_attention(key, DIMS) for spec in specs]

    cayley, with_cayley, t5, tables = compiled(start, KEY)
    jax.tree.map(np.testing.assert_array_equal, (cayley, t5), (with_cayley[1], tables[1]))
    draws = [np.asarray(part["table"]).ravel()[:80] for part in tables]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.5


@pytest.mark.parametrize("spec", ["rope(rotary_dim=4)+reflection+shaw", "cayley+shaw+alibi"])
def test_a_chain_of_relative_parts_is_relative(spec):
    enc = encoding(spec)
    params = random_params(enc.init_attention, DIMS)
    shifted = np.stack([POSITIONS.values, np.asarray(POSITIONS.values) + np.float32([[3, -5]])])
    pair = compiled(lambda p: logits(enc, params, np.stack([Q, Q]), np.stack([K, K]), p), Positions(shifted, prefix=1))
    assert enc.relative
    assert_close(*np.asarray(pair), atol=1e-4)


def test_folding_a_chain_keeps_its_logits_and_gain():
    enc = encoding("alibi+cayley(scaling=yarn,factor=4,trained_length=16)+shaw")

    def both(params):
        basis, rest, rest_params = enc.fold(params)
        assert rest.rotation_gain == enc.rotation_gain > 1
        folded = logits(rest, rest_params, apply_basis(basis, Q), apply_basis(basis, K), POSITIONS)
        return (folded, logits(enc, params, Q, K, POSITIONS)), (basis, enc.basis(params))

    for pair in compiled(both, random_params(enc.init_attention, DIMS)):
        assert_close(*pair)


def test_a_chain_without_a_basis_or_a_bias_gives_none():
    enc = encoding("sinusoidal+rope")
    params = enc.init_attention(KEY, DIMS)
    assert enc.basis(params) is enc.fold(params) is enc.bias(params, Q, POSITIONS, POSITIONS) is None
    with pytest.raises(UsageError, match="whole"):
        enc.rotate(params[1], Q, POSITIONS)


@pytest.mark.parametrize(
    "spec",
    [
        "rope+cayley",
        "circulant+alibi+rope",
        "householder+householder",
        "rope+reflection(cayley=true)",
        "rope+liere",
        "rope+golden-gate",
        "rope(layout=half)+rope(layout=half,rotary_dim=4)",
    ],
)
def test_rotations_that_need_not_commute_are_refused(spec):
    with pytest.raises(UsageError, match="commute"):
        encoding(spec)
