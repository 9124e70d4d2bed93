"""Builds the model, the trainer and the evaluator that a plan describes, or refuses a plan that cannot fit."""

import dataclasses
import math
import threading
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh

from rpe_jax._errors import UsageError
from rpe_jax.data import Split
from rpe_jax.engine import (
    ADDED_PARTS,
    MICRO_BATCH_TOKENS,
    Evaluator,
    Recipe,
    Trainer,
    make_optimizer,
    make_schedule,
    may_have_accelerator,
    on_cpu,
    require_memory,
)
from rpe_jax.functional.attention.native import kernel
from rpe_jax.nn import MultiHeadSelfAttention, VisionTransformer
from rpe_jax.training.options.plan import Plan

MOST_CPU_TOKENS = 250_000  # in attention between all pairs, where one such example takes many minutes
_FLOAT_BYTES = 4
_COMPILED_BLOCK_BYTES = 2 * 2**20  # what the compiler needs for each block, at the least
_TRAINING_COPIES = 3  # of a weight: itself, its gradient and the optimiser's momentum


def build_model(plan: Plan) -> VisionTransformer:
    """Return the model at step 0, but for any pretrained weights."""
    return VisionTransformer(plan.model, rngs=nnx.Rngs(jax.random.key(plan.stream_seed, impl="threefry2x32")))


def start_building_kernel() -> None:
    """Have a thread build the native attention kernel, if the cache lacks it, while this one prepares a model."""
    if not may_have_accelerator():
        threading.Thread(target=kernel, name="rpe_jax-kernel").start()


def build_trainer(plan: Plan, model: VisionTransformer, split: Split, mesh: Mesh) -> Trainer:
    trained, differentiated = _trained_weights(plan.tune)
    recipe = Recipe(
        task=plan.task,
        optimizer=make_optimizer(plan.optimization),
        schedule=make_schedule(plan.optimization, plan.total_steps),
        masks_sparse=True,
        batch_size=plan.batch_size,
        preprocessing=plan.preprocessing,
        augmentation=plan.augmentation,
        rational_l2=plan.rational_l2,
        fade_steps=plan.fade_steps,
        trained=trained,
        differentiated=differentiated,
    )
    return Trainer(model, recipe, split, seed=plan.stream_seed, mesh=mesh)


def build_evaluator(plan: Plan, model: VisionTransformer, mesh: Mesh) -> Evaluator:
    return Evaluator(model, plan.dataset.kind, batch_size=plan.batch_size, preprocessing=plan.preprocessing, mesh=mesh)


def _trained_weights(tune: str) -> tuple[Any, Any]:
    """Filters for the weights that are trained, and for those that depend on them once P is folded."""

    def under(*names: str) -> Any:
        return nnx.All(nnx.Param, nnx.Any(*map(nnx.PathContains, names)))

    if tune == "head":
        return under("head"), under("head")
    if tune == "encoding":
        return under(*ADDED_PARTS, "embedding"), under(*ADDED_PARTS, "embedding", "query", "key")
    return nnx.Param, nnx.Param


class _Need(NamedTuple):
    """Bytes on one device, what they are for, and which options lower them."""

    size: float
    purpose: str
    fix: str


def require_room(plan: Plan, mesh: Mesh, *, training: bool) -> None:
    """Raise a UsageError if the plan's steps cannot fit, from its shapes and before anything is allocated.

    The estimates are lower bounds, so that nothing which would run is refused. What they miss is caught once a step is
    compiled, and its exact needs are known.
    """
    tokens = plan.tokens
    width = plan.model.embed_dim
    depth = plan.model.depth
    example = math.prod(plan.dataset.input_shape) + 8  # at least a byte a value, a label and a row number
    batch = plan.batch_size * example / mesh.size
    needs = [
        _activations(plan, mesh, tokens, training),
        _Need(batch, f"a batch of {plan.batch_size:,} examples", "a smaller batch_size or resolution"),
        _Need(depth * _COMPILED_BLOCK_BYTES / mesh.size, f"compiling {depth:,} blocks", "a smaller depth"),
    ]
    # Even the shapes of a huge model take long to work out, so first count only the channel mixers' matrices.
    _require_fit([*needs, _weights(plan, depth * 2 * width**2 * plan.model.mlp_ratio, training)], mesh)
    _require_fit([*needs, _weights(plan, _count_weights(plan), training)], mesh)
    if on_cpu(mesh) and tokens > MOST_CPU_TOKENS and _attends_to_all_pairs(plan):
        raise UsageError(
            f"Attention between {tokens:,} tokens would take far too long. On a CPU the limit is {MOST_CPU_TOKENS:,} "
            "tokens. Choose a smaller resolution, a larger patch, or an attention_radius."
        )


def _attends_to_all_pairs(plan: Plan) -> bool:
    if plan.model.attention_radius is not None:
        return False
    return any(issubclass(mixer.cls, MultiHeadSelfAttention) for mixer in plan.model._token_mixers)


def _require_fit(needs: list[_Need], mesh: Mesh) -> None:
    largest = max(needs)
    require_memory(mesh, sum(need.size for need in needs), largest.purpose, largest.fix)


def _activations(plan: Plan, mesh: Mesh, tokens: int, training: bool) -> _Need:
    model = plan.model
    examples = math.ceil(plan.batch_size / mesh.size)
    if on_cpu(mesh):
        examples = min(examples, max(1, MICRO_BATCH_TOKENS // tokens))
    floats = tokens * model.embed_dim * (1 + model.mlp_ratio)
    if training:  # the last block may compute the class token alone
        floats *= max(1, model.depth - 1)
    if plan.preprocessing.resolution is not None:
        floats += math.prod(plan.preprocessing.resolution) * model.in_channels
    return _Need(
        examples * floats * _FLOAT_BYTES,
        f"the activations of {tokens:,} tokens in {model.depth:,} blocks",
        "a smaller resolution, batch_size, depth or mlp_ratio, or a larger patch_size",
    )


def _weights(plan: Plan, count: float, training: bool) -> _Need:
    copies = _TRAINING_COPIES if training and plan.tune == "all" else 1
    return _Need(
        count * copies * _FLOAT_BYTES,
        f"{count:,.0f} or more parameters",
        "a smaller embed_dim, depth or mlp_ratio, or smaller sizes in the encoding and the mixers",
    )


def _count_weights(plan: Plan) -> int:
    """Count the weights from their shapes. Blocks that are all alike are counted from one."""
    model = plan.model
    alike = isinstance(model.token_mixer, str) and isinstance(model.channel_mixer, str)
    built = dataclasses.replace(plan, model=dataclasses.replace(model, depth=1)) if alike else plan

    def arrays() -> tuple[list[jax.Array], list[jax.Array]]:
        sample = build_model(built)
        return jax.tree.leaves(sample), jax.tree.leaves(sample.blocks[0])

    whole, block = jax.eval_shape(arrays)
    further_blocks = model.depth - built.model.depth
    return sum(array.size for array in whole) + further_blocks * sum(array.size for array in block)
