"""The mixers' kernels, at the edges that the mixers' own tests do not reach."""

import jax
import numpy as np
import pytest
import scipy.signal

from rpe_jax.functional._cpu import sine
from rpe_jax.nn.token_mixers.fourier import log_sinc_kernel
from rpe_jax.nn.token_mixers.linear import gated_attention
from rpe_jax.nn.token_mixers.mamba import selective_scan
from tests.functional.oracles import normal
from tests.nn.mixer_oracles import recurrence

pytestmark = pytest.mark.usefixtures("quick_compile")


def with_gradient(function, *arguments):
    def both(*arguments):
        value, back = jax.vjp(function, *arguments)
        return value, back(jax.numpy.ones_like(value))

    return jax.jit(both)(*arguments)


@pytest.mark.parametrize("batch", [1, 4], ids=["keys last", "batch last"])
def test_the_sinc_kernel_at_and_near_equal_vectors(batch):
    q, noise = normal(0, (batch, 3, 5), (batch, 3, 5))
    k = q + noise * np.float32([0, 1e-4, 0.1])[:, None]
    value, (to_q, to_k) = with_gradient(log_sinc_kernel, q, k)
    u = np.float64(q)[:, :, None] - k[:, None]
    logs = [np.log(np.abs(np.sinc((u + h) / np.pi))) for h in (0, 1e-6, -1e-6)]
    np.testing.assert_allclose(value, logs[0].sum(-1), atol=1e-4)
    np.testing.assert_allclose(to_q, (logs[1] - logs[2]).sum(2) / 2e-6, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(to_k, (logs[2] - logs[1]).sum(1) / 2e-6, rtol=1e-3, atol=1e-4)


def test_the_sinc_kernel_never_holds_tokens_by_tokens_by_channels():
    x = jax.ShapeDtypeStruct((1, 128, 64), np.float32)
    compiled = jax.jit(jax.grad(lambda q, k: (log_sinc_kernel(q, k) ** 2).sum(), (0, 1))).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 128 * 128 * 64 / 4


def test_chunks_survive_the_strongest_decay():
    q, k, v = normal(0, *[(1, 47, 2, 3)] * 3)
    for gate in (0, -5, -50):
        value, gradients = with_gradient(gated_attention, q, k, v, np.full_like(q, gate))
        expected = recurrence(q[0], k[0], np.float64(v[0]), np.full_like(q[0], max(gate, -5)), range(47))
        np.testing.assert_allclose(value[0], expected, atol=1e-4)
        assert np.isfinite(gradients).all()


def plain_scan(u, delta, a, b, c):
    def step(state, token):
        u, delta, b, c = token
        state = jax.numpy.exp(delta * a) * state + b.T * delta * u
        return state, c @ state

    return jax.lax.scan(step, 0 * a, (u, delta, b, c))[1]


@pytest.mark.slow
def test_every_scan_is_the_same_filter():
    u, b, c = normal(0, (37, 1, 2), (37, 1, 3), (37, 1, 3))
    delta, a = np.full_like(u, 0.3), -np.float32([[1, 2], [3, 4], [5, 16]])
    expected = [
        sum(
            c[:, 0, s] * scipy.signal.lfilter([0.3], [1, -np.exp(0.3 * a[s, e])], b[:, 0, s] * u[:, 0, e])
            for s in range(3)
        )
        for e in range(2)
    ]
    results = [
        with_gradient(lambda *x, method=method: selective_scan(*x, method), u, delta, a, b, c)
        for method in ("sequential", "associative")
    ]
    for value, gradients in results:
        np.testing.assert_allclose(value[:, 0].T, expected, atol=1e-5)
        for gradient, first in zip(gradients, with_gradient(plain_scan, u, delta, a, b, c)[1], strict=True):
            np.testing.assert_allclose(gradient, first, atol=1e-4)


def test_the_polynomial_sine():
    x = np.linspace(-1000, 1000, 20001, dtype=np.float32)
    value, (slope,) = with_gradient(sine, x)
    np.testing.assert_allclose([value, slope], [np.sin(np.float64(x)), np.cos(np.float64(x))], atol=1e-6)
