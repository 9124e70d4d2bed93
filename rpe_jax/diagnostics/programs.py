"""The compiled forward pass. Positions and limits on attention are arguments, so one serves all probes of a shape."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from rpe_jax.nn import VisionTransformer
from rpe_jax.nn.placement import Placement

# Tokens in one forward pass. On a CPU, the activations of this many stay in the core's cache.
_CPU_TOKENS = 600
_ACCELERATOR_TOKENS = 2**15


class Blueprint(NamedTuple):
    """A model without its weights. Runs of one shape have equal blueprints, and so share their programs."""

    graphdef: nnx.GraphDef
    structure: Any

    def build(self, weights: list[Array]) -> Any:
        return nnx.merge(self.graphdef, self.structure.unflatten(weights))


class Batch(NamedTuple):
    """Stored inputs and where their tokens are. Images share one placement."""

    inputs: Array | np.ndarray
    placement: Placement
    mask: Array | np.ndarray | None


def take_apart(model: VisionTransformer) -> tuple[Blueprint, list[Array]]:
    """The model with P folded into its weights."""
    graphdef, state = _fold(*nnx.split(model))
    weights, structure = jax.tree.flatten(nnx.as_pure(state))
    return Blueprint(graphdef, structure), weights


@jax.jit
def _fold(graphdef: nnx.GraphDef, state: nnx.State) -> tuple[nnx.GraphDef, nnx.State]:
    return nnx.split(nnx.merge(graphdef, state).folded())


def examples_at_once(tokens: int, mesh: Mesh) -> int:
    """The examples in one forward pass on one device."""
    return max(1, (_CPU_TOKENS if _on_cpu(mesh) else _ACCELERATOR_TOKENS) // tokens)


def passes_a_call(mesh: Mesh) -> int:
    """The forward passes that all devices make in one call."""
    return mesh.size * (8 if _on_cpu(mesh) else 1)


def _on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


@functools.partial(jax.jit, static_argnames="resolution")
def prepare(inputs: Array | np.ndarray, moments: Array | np.ndarray, resolution: tuple[int, int] | None) -> Array:
    """Resize, and normalise by the mean and deviation in `moments`, as training and evaluation do."""
    x = jnp.asarray(inputs, jnp.float32)
    if resolution is not None:
        x = jax.image.resize(x, (len(x), *resolution, x.shape[-1]), "linear")
    mean, std = jnp.expand_dims(moments, range(1, x.ndim))
    return (x - mean) / std


@functools.lru_cache(maxsize=128)
def logits_program(blueprint: Blueprint, resolution: tuple[int, int] | None, mesh: Mesh) -> Any:
    """A function of the weights, the moments and a `Batch`, which it splits over the devices and into passes."""
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)

    def on_device(weights: list[Array], moments: Array, shared: Placement | None, batch: Batch) -> Array:
        model = blueprint.build(weights)

        def forward(part: Batch) -> Array:
            return model(prepare(part.inputs, moments, resolution), shared or part.placement, mask=part.mask)

        parts = jax.tree.map(lambda x: x.reshape(passes_a_call(mesh) // mesh.size, -1, *x.shape[1:]), batch)
        return jax.lax.map(forward, parts).reshape(len(batch.inputs), -1)

    def logits(weights: list[Array], moments: Array, batch: Batch) -> Array:
        shared = batch.placement if batch.inputs.ndim == 4 else None
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(*[whole] * 3, split), out_specs=split, check_vma=False)
        return mapped(weights, moments, shared, batch._replace(placement=None) if shared else batch)

    return jax.jit(logits, compiler_options={"xla_cpu_prefer_vector_width": 512} if _on_cpu(mesh) else None)
