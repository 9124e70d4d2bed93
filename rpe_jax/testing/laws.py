"""Checks of the mathematics: what positions and parameters may change, and what they must."""

import itertools

import jax
import numpy as np

from rpe_jax.functional import Positions, apply_basis
from rpe_jax.testing.probe import MASKED, Inputs, Outputs, Probe, compiled, distance, disturbed, has_values, leaf_names
from rpe_jax.testing.report import Check, judged, passed, skipped

ROUNDING = 1e-4  # float32 leaves about 1e-6, and a fault 1e-2 or more
_LAYOUTS = (
    "The usual cause is mixed layouts: the channels are paired as (2m, 2m + 1) in one place and as "
    "(m, m + pairs) in another, so the two channels of a pair get different angles."
)


def norms(probe: Probe) -> Check:
    if "rotate" not in probe.encoding.hooks:
        return skipped("It does not act on queries and keys.")
    within, across = _norm_error(probe, -1), _norm_error(probe, (-2, -1))
    gain = probe.encoding.rotation_gain
    scaled = "" if gain == 1 else f", times its declared gain of {gain:.4g}"
    bad = f"rotate changes the length of a vector. {_LAYOUTS} Another is a basis P that is not orthogonal."
    if within > ROUNDING >= across:
        return judged(across, ROUNDING, f"rotate mixes the heads, and keeps the length of a whole token{scaled}.", bad)
    return judged(within, ROUNDING, f"rotate keeps the length of every head's vector{scaled}.", bad)


def _norm_error(probe: Probe, axis: int | tuple[int, int]) -> float:
    gains = probe.encoding._channel_gains(probe.dims.head_dim)
    pairs = (probe.outputs.q, probe.inputs.q), (probe.outputs.k, probe.inputs.k)
    ratios = [np.linalg.norm(after / gains, axis=axis) / np.linalg.norm(before, axis=axis) for after, before in pairs]
    return float(np.max([np.abs(ratio - 1).max() for ratio in ratios]))


def translation(probe: Probe) -> Check:
    shift = probe.rng(1).uniform(8, 32, probe.dims.coords)
    shift = np.round(shift) if probe.encoding.integer_positions else np.round(shift * 256) / 256 * probe.unit
    before, after = probe.outputs, probe.run(probe.inputs.moved(shift))
    if probe.encoding.integer_positions and not has_values(after):  # a table ends with its grid
        after = probe.run(probe.inputs.moved(probe.extent > 1))
    error = distance((after.tokens, after.logits()), (before.tokens, before.logits()))
    tolerance = 10 * ROUNDING
    if not probe.encoding.relative:
        found = "changes nothing, so it may be" if error <= tolerance else "changes its results by this much"
        return passed(f"It declares that it is not relative. Moving every position {found}.", error)
    bad = "" if error <= tolerance else _why_not_relative(probe, after, tolerance)
    return judged(
        error,
        tolerance,
        "Moving every position by one vector changes no logit.",
        f"It declares that it is relative, but moving every position by one vector changes the logits. {bad}",
    )


def _why_not_relative(probe: Probe, after: Outputs, tolerance: float) -> str:
    before = probe.outputs
    if probe.rounds_to_half:
        return "It rounds to bfloat16 or float16 on the way. Keep positions and angles in float32."
    if distance(after.tokens, before.tokens) > tolerance:
        return "embed depends on absolute position, so declare relative = False."
    if distance(after.bias, before.bias) > tolerance:
        return "The bias depends on more than the offset between a query and a key."
    if _norm_error(probe, (-2, -1)) > ROUNDING:
        return f"Lengths change too. {_LAYOUTS}"
    if distance(after.logits().sum(axis=-3), before.logits().sum(axis=-3)) <= tolerance:
        return "Their sum over the heads is unchanged, so a P that mixes heads comes after the rotation. Apply P first."
    return (
        "The angles must be linear in position, and the rotations for different coordinates must commute. "
        "If it is meant to see absolute position, declare relative = False."
    )


def token_order(probe: Probe) -> Check:
    rng, inputs, before = probe.rng(2), probe.inputs, probe.outputs
    keys = np.r_[0, np.roll(np.arange(1, probe.keys), rng.integers(1, probe.keys - 1))]
    rows = np.r_[0, np.arange(probe.queries - 1, 0, -1)]
    queries = np.r_[rows, probe.queries : probe.keys]
    shuffled = Inputs(
        inputs.tokens[:, keys],
        inputs.q[:, queries],
        inputs.k[:, keys],
        inputs.query_positions[queries],
        inputs.key_positions[keys],
    )
    expected = before.tokens[:, keys], before.q[:, queries], before.k[:, keys], before.bias[:, :, rows][..., keys]
    errors = [distance(*pair) for pair in zip(probe.run(shuffled), expected, strict=True)]
    hook = ("embed", "rotate", "rotate", "bias")[np.argmax(errors)]
    axes = "queries and keys" if hook == "bias" else "tokens and heads"
    return judged(
        np.max(errors),
        ROUNDING,
        "Reordering the tokens with their positions only reorders the results.",
        f"Reordering the tokens with their positions changes what {hook} gives each. Either it uses a token's index "
        f"in place of its position, or two axes such as {axes} are swapped, as by a reshape in place of a transpose.",
    )


def key_cache(probe: Probe) -> Check:
    if not probe.encoding.hooks & {"rotate", "bias"}:
        return skipped("It does not act inside attention.")
    kept, other = 4, probe.draw(probe.unit, variant=1)
    early = np.arange(probe.keys) < kept
    mixed = [
        np.where(early.reshape(-1, *[1] * axes), ours, theirs)
        for ours, theirs, axes in zip(probe.inputs, other, (1, 2, 2, 1, 1), strict=True)
    ]
    after, before = (
        (out.q[:, :kept], out.k[:, :kept], out.bias[..., :kept, :kept])
        for out in (probe.run(Inputs(*mixed)), probe.outputs)
    )
    return judged(
        distance(after, before),
        ROUNDING,
        "Later tokens do not change the results of earlier ones, so cached keys stay valid.",
        "A token's result depends on the other tokens in the call, so KV caches and cross-attention go wrong. "
        "Do not centre or scale positions by their own mean or range; make the scale an option.",
    )


def coordinates(probe: Probe) -> Check:
    axes = [axis for axis, size in enumerate(probe.extent) if size > 1 or not probe.encoding.integer_positions]
    if not probe.encoding.hooks or not axes:
        return skipped("It has no hook that reads positions." if axes else "The grid has one cell.")
    steps = np.float32(np.arange(probe.keys) % 2 * probe.unit)

    def moved(axis: int, scale: int) -> tuple[np.ndarray, np.ndarray]:
        positions = probe.inputs.key_positions.copy()
        positions[:, axis] += steps * scale
        return probe.run(probe.inputs._replace(key_positions=positions)).effect()

    before = probe.outputs.effect()
    # A long step shows wavelengths in small units. Tables answer it with NaN, which is no evidence.
    effects = {axis: [moved(axis, scale) for scale in (1, 1001)] for axis in axes}
    changes = {}
    for axis in axes:
        short, long = (np.nan_to_num(distance(effect, before)) for effect in effects[axis])
        changes[axis] = short if short >= ROUNDING else long
    ignored = [str(axis) for axis in axes if changes[axis] < ROUNDING]
    bad = (
        f"Coordinate {' and '.join(ignored)} of {probe.dims.coords} (counting from 0) is ignored: moving tokens along "
        "it changes nothing. Is another coordinate read twice? If it is meant for fewer, check it with fewer coords."
    )
    if not ignored:
        for a, b in itertools.combinations(axes, 2):
            gap = max(np.nan_to_num(distance(*pair)) for pair in zip(effects[a], effects[b], strict=True))
            if gap < ROUNDING:
                same = f"Coordinates {a} and {b} have the same effect, so only their sum is encoded."
                return judged(gap, ROUNDING, "", same, at_least=True)
    return judged(min(changes.values()), ROUNDING, "Every coordinate has an effect of its own.", bad, at_least=True)


def parameters(probe: Probe) -> Check:
    leaves, structure = jax.tree.flatten(probe.params)
    if not leaves:
        return skipped("It has no parameters.")
    rng, before, changes, faults = probe.rng(3), probe.outputs, [], []
    for index, name in enumerate(leaf_names(probe.params)):
        changed = [*leaves[:index], disturbed(rng, leaves[index]), *leaves[index + 1 :]]
        after = probe.run(probe.inputs, structure.unflatten(changed))
        changes.append(distance(after.effect(), before.effect()))
        if not changes[-1] >= ROUNDING:
            faults.append(f"{name} {_why_dead(after, before)}")
    good = "Every parameter array changes the tokens or the attention weights."
    return judged(np.min(changes), ROUNDING, good, " ".join(faults), at_least=True)


def _why_dead(after: Outputs, before: Outputs) -> str:
    if not has_values(after):
        return "gives NaN or infinity at some values."
    if distance(after.q, before.q) > 10 * ROUNDING:
        return (
            "rotates queries and keys alike, and cancels in their product. That is what a P after the rotation does: "
            "apply P first."
        )
    if distance(np.maximum(after.bias, MASKED), before.bias) > 10 * ROUNDING:
        return "adds one number to all of a query's logits, which softmax removes."
    return "is dead: it changes nothing. Use it in a hook, or remove it."


def basis(probe: Probe) -> Check:
    matrix = compiled(probe.encoding.basis)(probe.params["attention"])
    if matrix is None:
        return skipped("It has no basis P.")
    jax.eval_shape(apply_basis, matrix, probe.inputs.k)  # it must fit the heads
    error = np.abs(matrix @ matrix.mT - np.eye(matrix.shape[-1])).max()
    return judged(error, ROUNDING, "P is orthogonal.", "P is not orthogonal: P P^T is not the identity.")


def fold(probe: Probe) -> Check:
    def folded(params: object, inputs: Inputs) -> list[jax.Array] | None:
        if (parts := probe.encoding.fold(params)) is None:
            return None
        matrix, rest, rest_params = parts
        return [
            rest.rotate(rest_params, apply_basis(matrix, x), Positions(values, probe.dims.grid, 1))
            for x, values in ((inputs.q, inputs.query_positions), (inputs.k, inputs.key_positions))
        ]

    found = compiled(folded)(probe.params["attention"], probe.inputs)
    if found is None:
        return skipped("It has nothing to fold.")
    return judged(
        distance(found, [probe.outputs.q, probe.outputs.k]),
        ROUNDING,
        "P followed by the rest that fold returns equals rotate.",
        "P followed by the rest that fold returns differs from rotate, so a layer that folds P computes something "
        "else. Does rotate apply P after the rotation, or its transpose? A subclass that overrides rotate must "
        "override fold too.",
    )
