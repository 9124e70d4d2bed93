"""`check_encoding`, with its checks of the hooks' signatures and of JAX's transformations. `laws.py` has the rest."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.encodings import HOOKS, Dims, Encoding, Hook, encoding
from rpe_jax.functional import Positions
from rpe_jax.testing import laws
from rpe_jax.testing.laws import ROUNDING
from rpe_jax.testing.probe import (
    MASKED,
    Inputs,
    Outputs,
    Probe,
    compiled,
    distance,
    fitting_dims,
    has_values,
    leaf_names,
    with_grid,
)
from rpe_jax.testing.report import Check, Report, failed, judged, passed, skipped

_AXES = {
    "embed": "[*batch, tokens, width]",
    "rotate": "[*batch, tokens, heads, head_dim]",
    "bias": "[*batch, heads, queries, keys]",
}
_LIBRARIES = tuple(Path(file).parent for file in (jax.__file__, np.__file__, Path(__file__).parent))
_FAR = 4096  # bfloat16 holds only every 32nd whole number here
_AXIS = "batch"
_CAUSES = (
    "The usual causes are a loop whose starting value is not made from its inputs, as jnp.zeros_like would make it, "
    "and an operation that JAX cannot shard, such as jnp.searchsorted."
)


def check_encoding(
    spec: str | Encoding, dims: Dims | None = None, *, seed: int = 0, skip: Iterable[str] = ()
) -> Report:
    """Test an encoding, with random parameters, against the laws of the interface and its own declarations.

    An exception in the encoding is a failed check. docs/custom-encodings.md lists the checks.

    Args:
        spec: a spec, or an instance of any subclass of `Encoding`.
        dims: the sizes to check at. By default 4 heads of width 16, and two coordinates unless the encoding
            refuses them. Without a grid, a small one is added.
        seed: chooses the parameters and the inputs.
        skip: names of checks to leave out, such as "norms" for an encoding that is meant to scale.

    Raises:
        UsageError: if an argument is wrong, or if the encoding refuses to be initialised for the given `dims`.

    Example:
        >>> report = check_encoding("none")
        >>> report.passed, report["norms"].status
        (True, 'skipped')
    """
    subject = encoding(spec)
    skip = [skip] if isinstance(skip, str) else list(skip)
    for name in skip:
        require_choice("check", name, CHECKS)
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise UsageError(f"seed must be a whole number between 0 and 2**32 - 1, got {seed!r}.")
    if dims is not None and not isinstance(dims, Dims):
        raise UsageError(f"dims must be a Dims, such as rpe_jax.Dims(num_heads=4, head_dim=16, coords=2), got {dims}.")
    probe = Probe(subject, fitting_dims(subject) if dims is None else with_grid(dims), int(seed))
    checks: list[Check] = []
    # An accelerator's rounding of matrix products would be mistaken for a fault in the mathematics.
    with jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        for name, run in CHECKS.items():
            broken = [c.name for c in checks if c.status == "failed" and c.name in _NEEDED_BY_THE_REST]
            try:
                if broken or name in skip:
                    check = skipped(f"Fix {broken[0]} first." if broken else "Left out on request.")
                else:
                    check = run(probe)
            except Exception as error:
                if name == "init" and dims is not None and isinstance(error, UsageError):
                    raise
                check = failed(f"It raised {describe(error)}")
            checks.append(dataclasses.replace(check, name=name))
    return Report(encoding=str(subject), dims=probe.dims, seed=probe.seed, checks=tuple(checks))


def describe(error: Exception) -> str:
    """The error's first line, and the last place in the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not any(Path(f.filename).is_relative_to(folder) for folder in _LIBRARIES)]
    own = [frame for frame in own if Path(frame.filename).name not in ("functools.py", "contextlib.py")]
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}{place}: {text}."


def initialisation(probe: Probe) -> Check:
    names, leaves = leaf_names(probe.initial), jax.tree.leaves(probe.initial)
    for name, leaf in zip(names, leaves, strict=True):
        if not jnp.issubdtype(np.asarray(leaf).dtype, jnp.floating):
            return failed(
                f"{name} is {np.asarray(leaf).dtype}, but parameters must be trainable floats. Compute masks and "
                "indices from the encoding's fields. To keep sizes, store the Dims itself."
            )
        if not np.isfinite(leaf).all():
            return failed(f"{name} starts with NaN or infinity.")
    return passed(f"Trainable floats: {sum(map(np.size, leaves)):,}.")


def shapes(probe: Probe) -> Check:
    for hook in HOOKS:
        if problem := _problem(probe, hook, probe.queries, probe.keys):
            return failed(f"{hook} {problem} It works on {_AXES[hook]}.{_cause(probe, hook)}")
    for params, which in ((probe.initial, "initial"), (probe.params, "random")):
        if not has_values(probe.run(probe.draw(), params)):
            return failed(
                f"With {which} parameters a hook returns NaN or infinity. The positions include the origin, pairs "
                "at distance 0 and, unless the encoding declares integer_positions = True, fractions."
            )
    return passed("Every hook returns finite values of the right shape.")


def plain_positions(probe: Probe) -> Check:
    for hook in HOOKS:
        try:
            _shapes(probe, hook, probe.queries, probe.keys, plain=True)
        except UsageError as error:
            return passed(f"{hook} refuses a plain array, and says why: {error}")
        except Exception as error:
            return failed(
                f"Given positions as a plain array, {hook} raised {describe(error)} "
                "rpe_jax.as_positions(positions).values reads both kinds."
            )
    return passed("The hooks take a plain array as well as a Positions.")


def _cause(probe: Probe, hook: Hook) -> str:
    """Find a swap of two axes by making them equally long."""
    if not _problem(probe, hook, probe.queries, probe.keys, plain=True):
        return " It takes only plain arrays. Read positions with rpe_jax.as_positions(positions).values."
    if hook == "bias" and not _problem(probe, hook, probe.keys, probe.keys):
        return " It works only with as many queries as keys, so queries and keys are transposed or confused."
    heads = probe.dims.num_heads
    if hook != "embed" and not _problem(probe, hook, heads, heads):
        return " It works only with as many tokens as heads, so the token and head axes are swapped."
    return ""


def _problem(probe: Probe, hook: Hook, queries: int, keys: int, *, plain: bool = False) -> str | None:
    try:
        pairs = _shapes(probe, hook, queries, keys, plain=plain)
    except Exception as error:
        return f"raised {describe(error)}"
    for found, expected in pairs:
        fits = found == expected
        if hook == "bias" and found is not None and found[-2:] == expected[-2:] and len(found) <= len(expected):
            fits = all(n in (1, m) for n, m in zip(found[::-1], expected[::-1], strict=False))
        if not fits:
            return f"returned {'no array' if found is None else f'the shape {list(found)}'} for {list(expected)}."
    return None


def _shapes(probe: Probe, hook: Hook, queries: int, keys: int, *, plain: bool) -> list[tuple[Any, tuple[int, ...]]]:
    """The shapes that a hook returns, each with the shape that it should have."""
    encoding, dims, inputs = probe.encoding, probe.dims, probe.draw()
    if hook not in encoding.hooks:
        return []

    def positions(count: int) -> Any:
        values = np.resize(inputs.key_positions[int(plain) :], (count, dims.coords))
        return jnp.asarray(values) if plain else Positions(jnp.asarray(values), dims.grid, 1)

    def zeros(*shape: int) -> Any:
        return jnp.zeros((probe.batch, *shape), jnp.float32)

    def call(params: Any) -> list[Any]:
        if hook == "embed":
            return [encoding.embed(params["embedding"], zeros(keys, dims.width), positions(keys))]
        q, here = zeros(queries, dims.num_heads, dims.head_dim), positions(queries)
        if hook == "bias":
            return [encoding.bias(params["attention"], q, here, positions(keys))]
        rotate = functools.partial(encoding.rotate, params["attention"])
        return [rotate(q, here), rotate(zeros(keys, dims.kv_heads, dims.head_dim), positions(keys))]

    try:
        results = jax.eval_shape(call, probe.params)
    except Exception:  # it may need concrete values, which is a matter for the jit check
        results = call(jax.tree.map(jnp.asarray, probe.params))
    expected = {
        "embed": [(keys, dims.width)],
        "rotate": [(queries, dims.num_heads, dims.head_dim), (keys, dims.kv_heads, dims.head_dim)],
        "bias": [(dims.num_heads, queries, keys)],
    }[hook]
    return [
        (getattr(result, "shape", None), (probe.batch, *shape))
        for result, shape in zip(results, expected, strict=True)
        if result is not None or hook != "bias"
    ]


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
    fix = "Compute positions and angles in float32, and cast only the result."
    check = judged(
        error,
        0.05,
        f"With bfloat16 inputs {place}, the error is that of rounding.",
        f"With bfloat16 inputs {place}, the error is far above rounding: angles or positions are held in bfloat16, "
        f"which cannot tell 256 from 257. {fix}",
    )
    if check.status == "failed":
        return check
    if probe.rounds_to_half and not probe.encoding.relative:
        return failed(f"It rounds to bfloat16 or float16 even when its inputs are float32. {fix}")
    for hook, dtype in dtypes:
        if dtype != jnp.bfloat16:
            return failed(f"{hook} returns {dtype} for bfloat16. End with .astype of the input's dtype.")
    return check


def sharding(probe: Probe) -> Check:
    """Compare values and gradients under explicit mesh axes, and under `shard_map`, with those of one device."""
    inputs = jax.tree.map(lambda array: array[:2], _one_by_one(probe)[0])
    expected = _values_and_gradients(probe.observe)(probe.params, inputs)
    devices = jax.local_devices()[:2]
    mesh = jax.sharding.Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Explicit,))
    split = PartitionSpec(_AXIS)
    mapped = jax.shard_map(probe.observe, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    errors = []
    for way, observe in ("explicit mesh axes", probe.observe), ("shard_map", mapped):
        try:
            with jax.set_mesh(mesh):
                sharded = jax.device_put(inputs, NamedSharding(mesh, split))
                found = _values_and_gradients(observe)(probe.params, sharded)
        except Exception as error:
            return failed(f"With the batch split under {way}, it raised {describe(error)} {_CAUSES}")
        errors.append(distance(found, expected))
    return judged(
        float(np.max(errors)),
        10 * ROUNDING,
        "A batch that is split among devices gives the same values and gradients.",
        "A batch that is split among devices gives other values or gradients. Does a hook reduce over the batch?",
    )


def _values_and_gradients(observe: Callable[..., Outputs]) -> Callable[..., Any]:
    def loss(params: Any, inputs: Inputs) -> tuple[Any, Outputs]:
        outputs = observe(params, inputs)
        visible = outputs._replace(bias=jnp.where(outputs.bias > MASKED, outputs.bias, 0))
        return sum(jnp.tanh(array).sum() for array in visible), outputs

    return compiled(jax.grad(loss, argnums=(0, 1), has_aux=True))


CHECKS: dict[str, Callable[[Probe], Check]] = {
    "init": initialisation,
    "shapes": shapes,
    "plain-positions": plain_positions,
    "norms": laws.norms,
    "translation": laws.translation,
    "token-order": laws.token_order,
    "key-cache": laws.key_cache,
    "coordinates": laws.coordinates,
    "parameters": laws.parameters,
    "basis": laws.basis,
    "fold": laws.fold,
    "gradients": gradients,
    "jit": jit,
    "vmap": vmap,
    "per-example": batched_positions,
    "sharding": sharding,
    "bfloat16": bfloat16,
}
_NEEDED_BY_THE_REST = ("init", "shapes")
