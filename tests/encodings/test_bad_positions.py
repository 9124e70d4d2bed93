"""A position that a table cannot hold is an error where it is known, and NaN under jit."""

import jax
import numpy as np
import pytest

from rpe_jax import Dims, Positions, UsageError, encoding, encoding_names
from tests.encodings.hooks import KEY, compiled, normal, random_params

DIMS = Dims(2, 8, grid=(2, 3))
TABLES = ["learned", "learned(table=axial)", "shaw", "relative-bias", "t5"]
FAULTS = {
    0.5: "whole numbers",
    2.0**24: "whole numbers",
    np.nan: "NaN",
    np.inf: "infinity",
    -1: "outside",
    3: "outside",
}


def with_first_x(x):
    values = np.float32([[1, 0.5], [x, 0], [0, 0], [2, 1]])
    return Positions(values, prefix=1)


def by_token(spec):
    """A function of positions, with a row of results for each token, or for each key."""
    enc = encoding(spec)
    embedding, attention = random_params(enc.init_embedding, DIMS), random_params(enc.init_attention, DIMS)
    if "embed" in enc.hooks:
        return lambda positions: enc.embed(embedding, normal(4, 16), positions)
    if "rotate" in enc.hooks:
        return lambda positions: enc.rotate(attention, normal(4, 2, 8), positions).reshape(4, -1)
    return lambda positions: enc.bias(attention, normal(4, 2, 8), with_first_x(1), positions).reshape(-1, 4).T


@pytest.mark.parametrize("spec", [*TABLES, "alibi", "continuous", "sinusoidal", "liere"])
def test_bad_positions_are_never_clamped(spec):
    function = by_token(spec)
    faults = {
        x: message
        for x, message in FAULTS.items()
        if not np.isfinite(x) or (spec in TABLES and (message != "outside" or spec not in ("shaw", "t5")))
    }
    for x, message in faults.items():
        with pytest.raises(UsageError, match=message):
            jax.eval_shape(lambda x=x: function(with_first_x(x)))
    batch = Positions(np.stack([with_first_x(x).values for x in (1, *faults)]), prefix=1)
    poisoned = np.isnan(compiled(jax.vmap(function), batch)).any(axis=-1)
    assert poisoned.tolist() == [[False] * 4] + [[False, True, False, False]] * len(faults)


def test_only_the_tables_need_whole_numbers():
    assert {name for name in encoding_names() if encoding(name).integer_positions} == set(TABLES) - {TABLES[1]}


@pytest.mark.parametrize(
    ("spec", "dims", "message"),
    [
        ("learned", Dims(2, 8), "grid"),
        ("relative-bias", Dims(2, 8), "grid"),
        ("sinusoidal", Dims(1, 4, coords=3), "at least 6 wide"),
        ("shaw", Dims(1, 2, coords=3), "wider heads"),
        ("circulant(block=5)", Dims(1, 8), "must divide"),
        ("circulant", Dims(1, 4, coords=2), "wider heads"),
        ("liere", Dims(1, 12), "must divide"),
        ("golden-gate(still=0.9)", Dims(1, 4), "still"),
        ("rope(wavelengths=(1,9))", Dims(1, 4, coords=2), "room for only one"),
        ("rope(wavelengths=(1,9))", Dims(1, 4, coords=3), "heads at least 12 wide"),
        ("rope(scaling=ntk,factor=2)", Dims(1, 2), "only one frequency"),
        ("rope(scaling=linear,factor=(2,3))", Dims(1, 8), "each of 1 coordinates"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_at_the_start(spec, dims, message):
    enc = encoding(spec)
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda key: (enc.init_embedding(key, dims), enc.init_attention(key, dims)), KEY)


@pytest.mark.parametrize("name", [name for name in encoding_names() if name != "none"])
def test_positions_with_too_few_coordinates_are_refused(name):
    with pytest.raises(UsageError, match="1 coordinates"):
        jax.eval_shape(by_token(name), np.zeros(4))


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("tokens", [6, 64, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("spec", "fault"), [("t5", 0.5), ("shaw", 0.5), ("relative-bias", 0.5), ("alibi", np.inf)])
def test_the_optimised_program_keeps_the_nan_through_softmax(spec, fault, tokens):
    enc = encoding(spec)
    params = random_params(enc.init_attention, Dims(2, 8, grid=(tokens,)))
    q, k, v = normal(3, 2, tokens, 2, 8)
    whole = np.arange(tokens, dtype=np.float32)

    @jax.jit
    def ours_and_jaxs(q, k, v, positions):
        bias = enc.bias(params, q, positions, whole)
        ours = enc.attend(params, q, k, v, positions, key_positions=whole)
        return ours, jax.nn.dot_product_attention(q, k, v, bias=bias)

    for spoiled in (whole >= 0, whole == 2, whole < 0):
        for output in ours_and_jaxs(q, k, v, np.where(spoiled, whole + fault, whole)):
            expected = np.broadcast_to(spoiled[:, None, None], output.shape)
            np.testing.assert_array_equal(np.isnan(output), expected)
    assert np.isnan(jax.jit(enc.attend)(params, q, k, v, whole + fault)).all()
