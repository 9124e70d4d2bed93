"""The floating-point operations of a model's matrix products, and the rate that the machine can reach."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from rpe_jax.data import Split
from rpe_jax.engine.devices import on_cpu, place
from rpe_jax.engine.evaluator import forward
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.run.building import build_model


def model_flops(split: Split, plan: Plan) -> tuple[int, int]:
    """The operations in the products of one batch's gradient, and of its logits.

    Work that the model skips is not counted, and neither are the optimiser and the folding of P. XLA's own estimate
    will not do, because it counts a loop's body once.
    """
    model = nnx.eval_shape(lambda: build_model(plan).folded())
    model.eval()
    graphdef, params, others = nnx.split(model, nnx.Param, ...)
    batch = split.examples().take(np.zeros(plan.batch_size, np.int32))

    def total(params: nnx.State, others: nnx.State) -> jax.Array:
        return jnp.square(forward(nnx.merge(graphdef, params, others), split.kind, plan.preprocessing, batch)).sum()

    with mock.patch.dict(os.environ, CXX=""):  # the native kernel's products cannot be seen
        gradient, logits = (product_flops(jax.make_jaxpr(f)(params, others)) for f in (jax.grad(total), total))
    return gradient, logits


def product_flops(jaxpr: Any) -> int:
    """Two operations for each multiplication in those of a traced program's products that a result needs."""
    jaxpr, total = getattr(jaxpr, "jaxpr", jaxpr), 0
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if needed.isdisjoint(map(id, equation.outvars)):
            continue
        needed.update(map(id, equation.invars))
        if equation.primitive.name == "dot_general" and _multiplies_matrices(equation):
            summed = (equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        if equation.primitive.name == "contraction":
            total += 2 * math.prod(equation.params["axes"].sides(*(operand.aval for operand in equation.invars)))
        if equation.primitive.name == "conv_general_dilated":
            kernel, outputs = equation.invars[1].aval, equation.params["dimension_numbers"].rhs_spec[0]
            total += 2 * equation.outvars[0].aval.size * kernel.size // kernel.shape[outputs]
        for value in equation.params.values():
            inner = [each for each in (value if isinstance(value, tuple) else (value,)) if hasattr(each, "eqns")]
            total += equation.params.get("length", 1) * max(map(product_flops, inner), default=0)
    return total


def _multiplies_matrices(equation: Any) -> bool:
    """Tell a matrix product from the scaling of vectors, or its gradient, which are also written as products."""
    (_, summed), (batch, _) = equation.params["dimension_numbers"]
    return len(summed) > 0 and equation.outvars[0].aval.ndim > len(batch)


def peak_trials(mesh: Mesh, dtype: str) -> list[tuple[Callable[[], object], int]]:
    """Large square products with their operation counts: on each device at once and, on a CPU, over its threads."""
    side, count = (1024, 4) if on_cpu(mesh) else (8192, 1)
    shares = place(np.ones((mesh.size, side, side), jnp.dtype(dtype)), mesh, split=True)
    product = jax.jit(lambda x: x @ x)
    trials: list[tuple[Callable[[], object], int]] = [
        (lambda: [product(shares) for _ in range(count)], 2 * side**3 * mesh.size * count)
    ]
    if on_cpu(mesh):
        trials.append((functools.partial(product, jnp.ones((2 * side, 2 * side), dtype)), 2 * (2 * side) ** 3))
    return trials
