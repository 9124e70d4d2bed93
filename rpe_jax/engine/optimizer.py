"""The optimisers, Muon and AdamW, and their schedule."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax.engine.devices import AXIS
from rpe_jax.functional._cpu import opaque_indices

# The weights with one of these in their path are those that no pretrained checkpoint supplies.
ADDED_PARTS = ("head", "positional", "depth_scale", "depth_projection")
_NEWTON_SCHULZ_STEPS = 5
_UPDATE_RMS = 0.2  # about that of Adam's updates, so that one learning rate serves both
Schedule = Callable[[np.ndarray], np.ndarray]  # from steps' numbers to their learning rates


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The options of `ExperimentConfig` that make the optimiser."""

    optimizer: Literal["muon", "adamw"]
    learning_rate: float
    schedule: Literal["cosine", "constant"]
    warmup: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    added_rate_factor: float = 1.0

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_positive(self, "learning_rate", "added_rate_factor")
        if not 0 <= self.warmup < 1:
            raise UsageError(f"warmup is a share of the steps, at least 0 and below 1, got {self.warmup}.")
        for name in ("weight_decay", "clip_norm"):
            if getattr(self, name) < 0:
                raise UsageError(f"{name} must not be negative, got {getattr(self, name)}. 0 switches it off.")


def make_schedule(options: OptimizerOptions, total_steps: int) -> Schedule:
    """A linear warm-up that starts above zero, so that no step is wasted; then a constant, or a cosine towards zero."""
    warmup_steps = int(options.warmup * total_steps)

    def rates(steps: np.ndarray) -> np.ndarray:
        progress = np.minimum((steps - warmup_steps) / (total_steps - warmup_steps), 1)
        rest = (1 + np.cos(np.pi * progress)) / 2 if options.schedule == "cosine" else 1
        return options.learning_rate * np.where(steps < warmup_steps, (steps + 1) / (warmup_steps + 1), rest)

    return rates


def make_optimizer(options: OptimizerOptions) -> optax.GradientTransformation:
    """Muon or AdamW, at a learning rate of 1. The step multiplies its updates by the rate of `make_schedule`.

    Only the backbone's dense matrices decay: never an encoding, a norm or a bias.
    """
    return _optimizer(options.optimizer, options.weight_decay, options.clip_norm, options.added_rate_factor)


# Cached, because a compiled step is reused only for the very same transformation.
@functools.lru_cache(maxsize=64)
def _optimizer(name: str, decay: float, clip_norm: float, added_rate_factor: float) -> optax.GradientTransformation:
    rate = optax.constant_schedule(1.0)  # unlike a number, a schedule has the step count that checkpoints hold
    adamw = optax.adamw(rate, weight_decay=decay)
    hidden = muon(rate, decay) if name == "muon" else adamw
    clip = _clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    steps = [clip, optax.partition({"hidden": hidden, "outer": adamw, "other": optax.adam(rate)}, _parameter_groups)]
    if added_rate_factor != 1:
        steps.append(optax.masked(optax.scale(added_rate_factor), _is_added))
    return optax.chain(*steps)


def _clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    """Optax's divides each gradient, which takes a kernel of its own. A product fuses into the next operation."""

    def clip(gradients: Any, params: Any) -> Any:
        return optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(gradients)), gradients)

    return optax.stateless(clip)


def _names(path: tuple[Any, ...]) -> list[str]:
    return jax.tree_util.keystr(path, simple=True, separator="/").split("/")


def _is_added(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: not set(_names(path)).isdisjoint(ADDED_PARTS), params)


def _parameter_groups(params: Any) -> Any:
    def group(path: tuple[Any, ...], leaf: jax.Array) -> str:
        names = _names(path)
        if "kernel" not in names or "positional" in names or names[0] == "embedding":
            return "other"
        return "hidden" if (names[0] == "blocks" or names[:2] == ["stem", "levels"]) and leaf.ndim == 2 else "outer"

    return jax.tree.map_with_path(group, params)


def muon(rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Return `optax.contrib.muon(rate, weight_decay=weight_decay, consistent_rms=0.2)`, for matrices only.

    Matrices of one shape are orthogonalised together, and sharded over the devices. With small batches the
    Newton-Schulz iteration costs as much as the gradient, and every device would repeat all of it.
    """
    return optax.chain(
        _orthogonal_momentum(), optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(rate)
    )


def _orthogonal_momentum() -> optax.GradientTransformation:
    def as_matrices(params: Any) -> Any:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params)

    # With no iteration of its own, this returns the momentum divided by its Frobenius norm.
    momentum = optax.contrib.scale_by_muon(ns_steps=0, weight_dimension_numbers=as_matrices)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = momentum.update(updates, state, params)
        matrices, structure = jax.tree.flatten(directions)
        return structure.unflatten(_orthogonalised(matrices, state.ns_coeffs)), state

    return optax.GradientTransformation(momentum.init, update)


def _orthogonalised(matrices: list[Array], coefficients: Array) -> list[Array]:
    indices_by_shape = collections.defaultdict(list)
    for index, matrix in enumerate(matrices):
        indices_by_shape[min(matrix.shape), max(matrix.shape)].append(index)
    groups = list(indices_by_shape.values())
    stacks = [jnp.stack([_transpose_if_tall(matrices[index]) for index in group]) for group in groups]
    stacks = _all_gather([_newton_schulz(_local_shard(stack), coefficients) for stack in stacks])
    results = list(matrices)
    for group, stack in zip(groups, stacks, strict=True):
        for place, index in zip(opaque_indices(range(len(group))), group, strict=True):
            matrix = jax.lax.dynamic_index_in_dim(stack, place, keepdims=False)
            result = _UPDATE_RMS * math.sqrt(stack.shape[-1]) * matrix
            if result.shape != matrices[index].shape:
                result = result.T
            results[index] = result
    return results


def _transpose_if_tall(matrix: Array) -> Array:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _newton_schulz(x: Float[Array, "count rows columns"], coefficients: Array) -> Float[Array, "count rows columns"]:
    linear, cubic, quintic = coefficients.astype(x.dtype)

    def iterate(_: Array, x: Array) -> Array:
        gram = x @ x.mT
        return linear * x + (cubic * gram + quintic * gram @ gram) @ x

    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, x)


def _device_count() -> int:
    """Return the number of devices that run the step which is being traced."""
    if AXIS not in jax.sharding.get_abstract_mesh().manual_axes:
        return 1
    return jax.lax.axis_size(AXIS)


def _local_shard(stack: Array) -> Array:
    """Return this device's shard of the matrices. Zeros pad the last shards."""
    devices = _device_count()
    if devices == 1:
        return stack
    padded = jnp.pad(stack, ((0, -len(stack) % devices), (0, 0), (0, 0)))
    return padded.reshape(devices, -1, *stack.shape[1:])[jax.lax.axis_index(AXIS)]


def _all_gather(shards: list[Array]) -> list[Array]:
    """Return all devices' shards of each stack, in one exchange."""
    if _device_count() == 1 or not shards:
        return shards
    flat, restore = ravel_pytree(shards)
    by_device = jax.vmap(restore)(jax.lax.all_gather(flat, AXIS))
    return [jax.lax.collapse(stack, 0, 2) for stack in by_device]
