"""The options that checkpoints need, in specs of their own, and the way from RoPE to STRING."""

import jax
import numpy as np
import pytest

import rpe_jax
from rpe_jax import Dims, Positions, UsageError, encoding, to_cayley
from rpe_jax.functional.orthogonal import apply_basis
from tests.encodings.hooks import KEY, assert_close, compiled, logits, normal, random_params


def frequencies(spec, dims):
    enc = encoding(spec)
    return np.asarray(enc.frequencies(enc.init_attention(KEY, dims)))[0]


LONGROPE = "scaling=longrope,short_factors=(1,2),long_factors=(4,5),trained_length=8"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("speeds=(3,0)", [3, 0]),
        ("scaling=proportional,proportion=0.5,factor=2", [0.5, 0]),
        ("scaling=dynamic,factor=3,trained_length=8", [1, 0.01]),
        ("scaling=dynamic,factor=3,trained_length=8,length=16", [1, 0.0025]),
        (f"{LONGROPE},length=8", [1, 0.005]),
        (f"{LONGROPE},length=9", [0.25, 0.002]),
        ("scaling=llama3,factor=8,trained_length=100", [1, 0.00125]),
        (f"scaling=llama3,factor=2,trained_length={500 * np.pi}", [1, 0.0075]),
    ],
)
def test_test_vectors(options, expected):
    assert_close(frequencies(f"rope({options})", Dims(1, 4))[:, 0], expected, atol=1e-7)


@pytest.mark.parametrize(("order", "axes"), [("runs", [0, 0, 0, 1, 1, 2]), ("interleaved", [0, 1, 2, 0, 1, 0])])
def test_sections_share_one_ladder(order, axes):
    omega = frequencies(f"rope(sections=(3,2,1),section_order={order})", Dims(1, 12, 3))
    assert_close(omega, frequencies("rope", Dims(1, 12)) * np.eye(3)[axes])


@pytest.mark.slow
def test_prefix_tokens_that_are_not_turned_still_get_the_basis():
    enc = encoding("cayley(turn_prefix=false)")
    params = random_params(enc.init_attention, Dims(2, 8, 2))
    x, positions = normal(8, 2, 8), Positions.for_grid(2, 3).with_prefix(2)
    turned = enc.rotate(params, x, positions)
    assert_close(turned[:2], apply_basis(enc.basis(params), x[:2]))
    assert_close(turned[2:], encoding("cayley").rotate(params, x, positions)[2:])


@pytest.mark.parametrize("name", ["rope", "cayley", "householder", "circulant", "reflection"])
def test_an_offset_moves_the_channels_that_turn(name):
    enc, narrow = encoding(f"{name}(rotary_dim=6,rotary_offset=3)"), encoding(name)
    params = random_params(enc.init_attention, Dims(2, 10))
    x, positions = normal(4, 2, 10), normal(4)
    expected = x.copy()
    expected[..., 3:9] = compiled(narrow.rotate, params | {"dims": Dims(2, 6)}, x[..., 3:9], positions)
    assert_close(compiled(enc.rotate, params, x, positions), expected)


def test_a_given_gain_leaves_the_still_channels_alone():
    enc, x = encoding("rope(rotary_dim=4,scaling=yarn,factor=4,trained_length=64,gain=1.5)"), normal(1, 1, 6)
    assert_close(enc.rotate(enc.init_attention(KEY, Dims(1, 6)), x, [0]), x * [[[1.5, 1.5, 1.5, 1.5, 1, 1]]])


@pytest.mark.slow
def test_a_chain_undoes_a_turn_at_an_offset_for_shaw():
    enc = encoding("rope(rotary_dim=4,rotary_offset=3)+shaw")
    params = random_params(enc.init_attention, Dims(1, 8))
    q, k = normal(2, 5, 1, 8)
    assert_close(logits(enc, params, q, k, np.arange(5) + 7), logits(enc, params, q, k, np.arange(5)))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("rope(length=8)", "length and scaling=dynamic or longrope"),
        ("rope(scaling=linear,factor=2,truncate=false)", "truncate and scaling=yarn"),
        ("rope(scaling=llama3,factor=2)", "trained_length"),
        ("rope(scaling=llama3,factor=2,trained_length=8,turns=(4,1))", "fewest, most"),
        ("rope(scaling=proportional,proportion=0.1)", "none of 4 pairs"),
        (f"rope({LONGROPE})", "each of the 4 rotated pairs"),
        (f"rope({LONGROPE},factor=2,gain=2)", "both set the gain"),
        ("rope(speeds=(1,2))", "needs 4 numbers"),
        ("rope(speeds=(1,2),base=5)", "both set"),
        ("rope(speeds=(0,0))", "not all 0"),
        ("rope(sections=(2,2))", "2 coordinates"),
        ("rope(section_order=interleaved)", "go together"),
        ("rope(rotary_offset=2)", "go together"),
        ("rope(rotary_offset=6,rotary_dim=4)", "more than the head width"),
        ("rope(rotary_offset=1,rotary_dim=4)+rope-mixed(rotary_dim=4)", "rotary_offset"),
        ("rope(attention_scale=1)+rope-mixed(attention_scale=2)", "attention_scale"),
        ("rope(coordinates=unit-grid)", "grid's shape"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(UsageError, match=message):
        enc = encoding(spec)
        enc.rotate(enc.init_attention(KEY, Dims(1, 8)), normal(2, 1, 8), [0, 1])


@pytest.mark.parametrize(
    "spec", ["rope(directions=mixed)", "rope-mixed(scaling=ntk,factor=2)", "rope+distance", "none"]
)
def test_string_keeps_the_logits_of_trained_parameters(spec):
    enc = encoding(spec)
    params = random_params(enc.init_attention, Dims(4, 8, 2, kv_heads=2))
    arguments = normal(5, 4, 8), normal(5, 2, 8), normal(5, 2)
    string, string_params = to_cayley(enc, params)
    assert ("cayley" in str(string)) == (spec != "none")
    assert_close(logits(string, string_params, *arguments), logits(enc, params, *arguments))


@pytest.mark.slow
def test_string_trains_and_folds_into_grouped_projections():
    enc, dims = rpe_jax.from_transformers(
        {"model_type": "phi", "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0}}
    )
    string, params = to_cayley(enc, enc.init_attention(KEY, dims))
    x, kernels, positions = normal(5, 3), (normal(3, 4, 8), normal(3, 2, 8)), np.arange(5)

    def result(enc, params, kernels):
        return logits(enc, params, *(jax.numpy.tensordot(x, kernel, 1) for kernel in kernels), positions)

    gradients = compiled(jax.grad(lambda params: (result(string, params, kernels) ** 2).mean()), params)
    assert all(np.abs(gradients[name]).max() > 1e-3 for name in ("skew", "frequencies"))
    trained = jax.tree.map(lambda value, gradient: value - 0.1 * np.sign(gradient), params, gradients)
    basis, rest, rest_params = string.fold(trained)
    folded = [apply_basis(basis, kernel) for kernel in kernels]
    assert_close(result(rest, rest_params, folded), result(string, trained, kernels), atol=1e-4)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [("circulant", {}, "Only rope"), ("alibi+t5", {}, "no rope"), ("rope-mixed", {"learned": False}, "would lose")],
)
def test_what_cannot_become_string_is_refused(spec, options, message):
    with pytest.raises(UsageError, match=message):
        to_cayley(spec, encoding(spec).init_attention(KEY, Dims(1, 8)), **options)


def test_negated_coordinates_rotate_backwards_and_keep_the_length_of_the_positions():
    options = "scaling=dynamic,factor=3,trained_length=8"
    backwards, forwards = encoding(f"rope({options},coordinates=negated)"), encoding(f"rope({options},length=31)")
    params = backwards.init_attention(KEY, Dims(2, 8))
    (q, k, v), positions = normal(3, 4, 2, 8), np.array([0, 3, 11, 30])
    assert_close(backwards.attend(params, q, k, v, positions), forwards.attend(params, q, k, v, -positions))


@pytest.mark.parametrize(
    ("spec", "plain"), [("none(attention_scale=2.0)", "none"), ("alibi+none(attention_scale=2.0)", "alibi")]
)
def test_none_carries_the_scale_of_a_layer_that_rotates_nothing(spec, plain):
    enc, plain = encoding(spec), encoding(plain)
    assert str(enc) == spec and encoding(enc.spec(complete=True)) == enc
    arguments = *normal(3, 4, 2, 8), np.arange(4)
    expected = plain.attend(plain.init_attention(KEY, Dims(2, 8)), *arguments, scale=2.0)
    assert_close(enc.attend(enc.init_attention(KEY, Dims(2, 8)), *arguments), expected)


def test_a_model_refuses_a_scale_that_it_would_ignore():
    from rpe_jax.nn import ModelConfig

    with pytest.raises(UsageError, match="attention_scale only with"):
        ModelConfig(num_classes=2, encoding="learned+none(attention_scale=2)")
