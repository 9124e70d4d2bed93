"""Checks under JAX's transformations, and in half precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rpe_jax.testing.laws import ROUNDING
from rpe_jax.testing.observation import MASKED, Inputs, Outputs, compiled, distance, has_values
from rpe_jax.testing.probe import Probe, leaf_names
from rpe_jax.testing.report import Check, failed, judged, passed

_FAR = 4096  # bfloat16 holds only every 32nd whole number here


def jit(probe: Probe) -> Check:
    arguments = jax.tree.map(jnp.asarray, (probe.params, probe.inputs))
    return judged(
        distance(probe.jitted(probe.params, probe.inputs), probe.eager(*arguments)),
        ROUNDING,
        "Compiled and eager calls agree.",
        "Compiled and eager calls differ. A hook must be pure: no random draws of its own, and no hidden state.",
    )


def vmap(probe: Probe) -> Check:
    inputs, expected = _one_by_one(probe)
    return judged(
        distance(compiled(jax.vmap(probe.observe, (None, 0)))(probe.params, inputs), expected),
        ROUNDING,
        "vmap over single examples agrees with a batch.",
        "vmap over single examples differs from a batch. Count axes from the end, as there may be no batch axis.",
    )


def batched_positions(probe: Probe) -> Check:
    inputs, expected = _one_by_one(probe)
    return judged(
        distance(probe.jitted(probe.params, inputs), expected),
        ROUNDING,
        "Each example can have positions of its own.",
        "With positions of shape [batch, tokens, coords], an example does not get what its positions give alone.",
    )


def _one_by_one(probe: Probe) -> tuple[Inputs, Outputs]:
    """Inputs with other positions for each example, and the results of sharing each set in turn."""
    draws = [probe.draw(probe.unit, variant) for variant in range(probe.batch)]
    results = [probe.run(inputs) for inputs in draws]
    arrays = [np.stack([inputs[field][b] for b, inputs in enumerate(draws)]) for field in range(3)]
    positions = [np.stack([inputs[field] for inputs in draws]) for field in (3, 4)]
    expected = [np.stack([outputs[field][b] for b, outputs in enumerate(results)]) for field in range(4)]
    return Inputs(*arrays, *positions), Outputs(*expected)


def gradients(probe: Probe) -> Check:
    rng = probe.rng(4)
    weights = [rng.normal(size=a.shape).astype(np.float32) for a in (probe.outputs.tokens, probe.outputs.bias)]

    def loss(params: Any, inputs: Inputs) -> Any:
        outputs = probe.observe(params, inputs)
        logits = outputs.logits(jnp)
        return (outputs.tokens * weights[0]).sum() + (jnp.where(logits > MASKED, logits, 0) * weights[1]).sum()

    gradient = compiled(jax.grad(loss, argnums=(0, 1)))
    names = leaf_names(probe.params)
    by_params = None
    for params, which in ((probe.initial, "initial"), (probe.params, "random")):
        by_params, by_inputs = gradient(params, probe.inputs)
        found = zip([*names, *Inputs._fields], jax.tree.leaves((by_params, by_inputs)), strict=True)
        if broken := [name for name, leaf in found if not np.isfinite(leaf).all()]:
            return failed(
                f"With {which} parameters the gradient of {', '.join(broken)} is NaN or infinite. The usual cause "
                "is a norm, root or logarithm at 0, as where a query meets a key. Guard its argument with jnp.where."
            )
    if cut := [name for name, leaf in zip(names, jax.tree.leaves(by_params), strict=True) if not leaf.any()]:
        return failed(
            f"The gradient of {', '.join(cut)} is zero, so it will not train. It is dead, or behind a "
            "stop_gradient, a rounding or a comparison."
        )
    return passed("Gradients of parameters, inputs and positions are finite, and every parameter array has one.")


def bfloat16(probe: Probe) -> Check:
    def rounded(inputs: Inputs, dtype: Any) -> Inputs:
        tokens, q, k = (array.astype(jnp.bfloat16).astype(dtype) for array in inputs[:3])
        return inputs._replace(tokens=tokens, q=q, k=k)

    near = rounded(probe.inputs, np.float32)
    inputs, place = near.moved(_FAR * probe.unit), f"at positions near {_FAR * probe.unit:g}"
    if not has_values(probe.run(inputs)):
        inputs, place = near, "on the grid, beyond which it has no values"
    half, dtypes = rounded(inputs, jnp.bfloat16), []

    def observe(params: Any, inputs: Inputs) -> Outputs:
        outputs = probe.observe(params, inputs)
        dtypes.extend([("embed", outputs.tokens.dtype), ("rotate", outputs.q.dtype)])
        return outputs

    found = compiled(observe)(probe.params, half)
    error = distance(found, probe.run(inputs))
    if probe.encoding.relative:  # angles that are always rounded agree with themselves, but not with near ones
        error = np.max([error, distance(found.logits(), probe.run(near).logits()) if probe.rounds_to_half else 0])
    mend = "Compute positions and angles in float32, and cast only the result."
    check = judged(
        error,
        0.05,
        f"With bfloat16 inputs {place}, the error is that of rounding.",
        f"With bfloat16 inputs {place}, the error is far above rounding: angles or positions are held in bfloat16, "
        f"which cannot tell 256 from 257. {mend}",
    )
    if check.status == "failed":
        return check
    if probe.rounds_to_half and not probe.encoding.relative:
        return failed(f"It rounds to bfloat16 or float16 even when its inputs are float32. {mend}")
    for hook, dtype in dtypes:
        if dtype != jnp.bfloat16:
            return failed(f"{hook} returns {dtype} for bfloat16. End with .astype of the input's dtype.")
    return check
