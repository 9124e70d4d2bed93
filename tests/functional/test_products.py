"""The product that rounds its operands, against NumPy on operands that are rounded beforehand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpe_jax.functional._cpu import contract, products
from tests.functional.oracles import close, normal


def half(x):
    return x.astype(jnp.bfloat16).astype(np.float64)


def product(a, b):
    batch = "ab"[: a.ndim - 2]
    return contract(f"{batch}ri,{batch}ic->{batch}rc", a, b, jnp.bfloat16)


@pytest.fixture(params=[True, False], ids=["with-instructions", "without"])
def rounds(request, monkeypatch):
    """What the CPU is taken to do to an operand. XLA runs both ways on any CPU."""
    monkeypatch.setattr(products, "cpu_has_bfloat16", lambda: request.param)
    return half if request.param else np.float64


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("batch", "rows", "inner", "columns"), [((), 130, 64, 200), ((), 97, 300, 40), ((2, 1), 128, 65, 128)]
)
def test_only_the_operands_are_rounded_forward_and_backward(rounds, batch, rows, inner, columns):
    # Every array arrives and leaves transposed, which is what takes a product off XLA's fast path.
    a, b, pull = normal(0, (*batch, inner, rows), (*batch, columns, inner), (*batch, columns, rows))

    @jax.jit
    def run(a, b, pull):
        result, pull_back = jax.vjp(lambda a, b: product(a.mT, b.mT).mT, a, b)
        return result, *pull_back(pull)

    expected = rounds(b) @ rounds(a), rounds(b).mT @ rounds(pull), rounds(pull) @ rounds(a).mT
    for found, wanted in zip(run(a, b, pull), expected, strict=True):
        assert found.dtype == np.float32
        close(found, wanted, atol=2e-4)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("axes", [(0, None), (None, 2), (1, 0)])
def test_it_can_be_mapped_and_differentiated_twice(rounds, axes):
    a, b = normal(1, (3, 128, 64), (3, 64, 128))
    arguments = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip((a, b), axes, strict=True)]

    def curvature(multiply):
        gradient = jax.grad(lambda pair: jnp.square(jax.vmap(multiply, axes)(*pair)).mean())
        return jax.jit(lambda pair: jax.jvp(gradient, (pair,), (pair,)))(arguments)

    for found, wanted in zip(*(jax.tree.leaves(curvature(each)) for each in (product, jnp.matmul)), strict=True):
        close(found, wanted, atol=0.01 * np.abs(wanted).max())


def test_it_runs_outside_jit(rounds):
    a, b = normal(2, (128, 64), (64, 128))
    close(product(jnp.asarray(a), jnp.asarray(b)), rounds(a) @ rounds(b), atol=2e-4)


def test_a_gpu_gets_half_precision_operands_in_the_gradient_too():
    gradient = jax.jit(jax.value_and_grad(lambda a, b: product(a, b).sum(), (0, 1)))
    text = gradient.trace(*normal(0, (3, 5), (5, 7))).lower(lowering_platforms=("cuda",)).as_text()
    types = [line.rpartition(" : ")[2] for line in text.splitlines() if "dot_general" in line]
    assert [(each.count("xbf16>"), each.count("xf32>")) for each in types] == [(2, 1)] * 3
