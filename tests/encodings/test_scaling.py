"""Wavelengths, and linear, NTK and YaRN scaling."""

import jax
import numpy as np
import pytest

from rpe_jax import Dims, encoding
from tests.encodings.hooks import KEY, assert_close, compiled, normal

YARN = "scaling=yarn,factor=4,trained_length=2048"


def frequencies(spec, dims):
    enc = encoding(spec)
    return np.asarray(compiled(lambda key: enc.frequencies(enc.init_attention(key, dims)), KEY))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("rope(scaling=linear,factor=4)", [0.25, 0.025, 0.0025, 0.00025]),
        ("rope(scaling=ntk,factor=4)", [1, 0.062996, 0.003969, 0.00025]),
        (f"rope({YARN})", [1, 0.1, 0.00625, 0.00025]),
        (f"reflection(base=10000,{YARN})", [1, 0.1, 0.00625, 0.00025]),
        (f"circulant(base=10000,{YARN})", [1, 0.1, 0.00625, 0]),
        ("rope(wavelengths=(0.5,500))", 2 * np.pi / np.array([0.5, 5, 50, 500])),
        ("golden-gate(wavelengths=(1,100),scaling=ntk,factor=4)", [0, np.pi / 200, np.pi / 10, 2 * np.pi]),
    ],
)
def test_test_vectors(spec, expected):
    assert_close(frequencies(spec, Dims(1, 8))[0, :, 0], expected, atol=1e-6)


@pytest.mark.parametrize("length", [64, 4096, 10**6])
def test_yarn_follows_the_published_formula(length):
    low, high = (64 * np.log(length / (2 * np.pi * turns)) / (2 * np.log(10_000)) for turns in (32, 1))
    low, high = max(np.floor(low), 0), min(np.ceil(high), 63)
    ramp = np.clip((np.arange(32) - low) / (high - low), 0, 1)
    result = frequencies(f"rope(scaling=yarn,factor=8,trained_length={length})", Dims(1, 64))
    np.testing.assert_allclose(result[0, :, 0], 10_000 ** (-np.arange(32) / 32) * (1 - ramp + ramp / 8), rtol=1e-5)


def test_linear_scaling_by_axis():
    assert_close(frequencies("rope(scaling=linear,factor=(2,0.5))", Dims(1, 4, 2)), [[[0.5, 0], [0, 2]]])


def test_trained_frequencies_are_scaled_by_their_speed_whatever_their_slot_and_direction():
    enc = encoding("rope-mixed(base=10000,scaling=ntk,factor=8)")
    direction = np.float32([0.6, -0.8])
    trained = np.float32([0.001, 3, 0, 0.1, 0.01, 1e-5, 1, 1])[None, :, None] * direction

    def scaled(omega):
        return enc.frequencies({"dims": Dims(1, 16, coords=2), "frequencies": omega})

    result, jacobian = compiled(lambda omega: (scaled(omega), jax.jacobian(scaled)(omega)), trained)
    np.testing.assert_allclose(result, trained / np.c_[[8, 1, 1, 2, 4, 8, 1, 1]], rtol=1e-5)
    assert np.isfinite(jacobian).all()


def test_yarn_multiplies_norms_by_the_gain_that_it_declares():
    enc, x = encoding(f"rope(rotary_dim=4,{YARN})"), normal(3, 1, 8)
    result = compiled(enc.rotate, enc.init_attention(KEY, Dims(1, 8)), x, normal(3))
    assert_close(np.linalg.norm(result, axis=-1), 1.138629 * np.linalg.norm(x, axis=-1))
    assert_close(enc.rotation_gain, 1.138629)
