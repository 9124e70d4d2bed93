"""Functions with a hand-written gradient have forward derivatives too, which equal finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from rpe_jax.functional import rational
from rpe_jax.functional._cpu import depthwise_conv
from rpe_jax.functional._cpu.convolution import winograd_convolution
from rpe_jax.nn import VisionTransformer
from rpe_jax.nn.token_mixers.fourier import log_sinc_kernel
from rpe_jax.nn.token_mixers.mamba import selective_scan
from tests.functional.oracles import normal, slopes


def decaying_scan(u, delta, a, b, c):
    return selective_scan(u, jnp.exp(delta), -jnp.exp(a), b, c)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (rational, [(6, 4), (1, 4), (2, 3)]),
        (functools.partial(rational, form="sum_abs"), [(6, 4), (2, 4), (1, 3)]),
        (winograd_convolution, [(1, 5, 3, 2), (3, 3, 2, 4)]),
        (depthwise_conv, [(1, 5, 3, 2), (3, 3, 2)]),
        (lambda q, k: log_sinc_kernel(q / 3, k / 3), [(2, 3, 5), (2, 4, 5)]),
        (decaying_scan, [(5, 1, 2), (5, 1, 2), (3, 2), (5, 1, 3), (5, 1, 3)]),
    ],
    ids=["rational", "sum_abs", "winograd", "depthwise", "sinc", "scan"],
)
@pytest.mark.slow
def test_first_and_second_derivatives_in_both_modes(function, shapes):
    point, direction = normal(0, *shapes), normal(1, *shapes)

    def along(t):
        return jnp.sin(function(*(np.float64(p) + t * d for p, d in zip(point, direction, strict=True)))).sum()

    with jax.enable_x64():
        first, second = slopes(jax.jit(along), step=1e-5)
        for inner in jax.jacfwd, jax.jacrev:
            assert jax.jit(inner(along))(0.0) == pytest.approx(float(first), rel=1e-5)
            for outer in jax.jacfwd, jax.jacrev:
                assert jax.jit(outer(inner(along)))(0.0) == pytest.approx(float(second), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"stem": "residual", "channel_mixer": "gr-kan"},
        {"stem": "pooling", "channel_mixer": "conv-mlp"},
        {"token_mixer": ("fourier", "mamba"), "encoding": "learned"},
    ],
    ids=["residual", "pooling", "mixers"],
)
def test_a_models_forward_derivative_agrees_with_its_gradient(options):
    sizes = {"img_size": 4, "patch_size": 2, "embed_dim": 16, "depth": 2, "num_classes": 3}
    model = jax.jit(lambda: VisionTransformer(**sizes, **options, rngs=nnx.Rngs(0)))()
    images, direction = normal(0, (2, 4, 4, 3), (2, 4, 4, 3))

    @jax.jit
    def both(model):
        def total(images):
            return jnp.sin(model(images)).sum()

        return jax.jvp(total, (images,), (direction,))[1], jnp.vdot(jax.grad(total)(images), direction)

    forward, reverse = both(model)
    assert forward == pytest.approx(float(reverse), rel=1e-3)
