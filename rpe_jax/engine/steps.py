"""The compiled train step. Runs, `train_one_epoch` and the benchmarks all use it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from rpe_jax.data import Augmentation, AugmentationKeys, Examples, InputKind, Preprocessing
from rpe_jax.engine.batches import PADDING, BatchLayout, Data, LengthLayout
from rpe_jax.engine.compiling import folded
from rpe_jax.engine.devices import AXIS, on_cpu, sharding
from rpe_jax.engine.optimizer import Schedule
from rpe_jax.engine.sharing import Statistics, without_statistics
from rpe_jax.functional._cpu import opaque_indices
from rpe_jax.nn import rational_functions
from rpe_jax.tasks import Task

_PIXEL_STREAM, _DROPOUT_STREAM, _POSITION_STREAM, _BATCH_STREAM, _ERASING_STREAM, _MIXING_STREAM = range(6)


def fade_table(model: Any, step: Array | int, fade_steps: int) -> None:
    """Set the weight of the input encoding, which falls from 1 to 0 over `fade_steps`, if there are any."""
    if fade_steps:
        model.table_weight[...] = jnp.maximum(1 - jnp.float32(step) / fade_steps, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is trained.

    Attributes:
        schedule: factors on the optimiser's updates.
        masks_sparse: train a sparse S as a dense one with a masked gradient. The optimiser must treat each of its
            entries on its own, and leave a zero without a gradient at zero.
        rational_l2: the weight in the loss of the squared coefficients of all rational functions.
        fade_steps: as for `fade_table`.
        trained: an NNX filter for the weights that the optimiser updates.
        differentiated: a filter for the weights that depend on those once P is folded.
    """

    task: Task
    optimizer: optax.GradientTransformation
    batch_size: int
    preprocessing: Preprocessing
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    schedule: Schedule | None = None
    masks_sparse: bool = False
    rational_l2: float = 0.0
    fade_steps: int = 0
    trained: Any = nnx.Param
    differentiated: Any = nnx.Param

    def without_arguments(self) -> Self:
        """Return the recipe without what a step takes as arguments: the learning rates and the statistics."""
        task = without_statistics(self.task)
        return dataclasses.replace(self, task=task, preprocessing=without_statistics(self.preprocessing), schedule=None)


class RunConstants(NamedTuple):
    """What is fixed for a run, but not for its program.

    Attributes:
        masks: for each parameter, which entries along its last axis are trained, or None for all.
    """

    statistics: Statistics
    masks: list[Any]


class _StepInputs(NamedTuple):
    """The rows of a step's examples, its number and its learning rate."""

    rows: Array
    number: Array
    rate: Array


class TrainState(NamedTuple):
    """All arrays of a model and its optimiser, as flat lists, which are the cheapest to pass to a compiled call."""

    params: Any
    optimizer: Any
    frozen: Any


class StepMetrics(NamedTuple):
    """What steps report, with an entry for each step.

    Attributes:
        running: the batch's value of the task's `running_metric`.
        stop_requests: how many devices were asked to stop. This is how several hosts agree to stop at one step.
    """

    loss: Any
    running: Any
    penalty: Any
    stop_requests: Any


class _Totals(NamedTuple):
    """Over the whole batch: the weights of its targets, and their number. Micro-batches divide by these."""

    weight: Array
    number: Array


class _MicroBatch(NamedTuple):
    """Examples, their rows in the data, and their slots in the whole batch. Random draws follow the slots."""

    examples: Examples
    rows: Array
    slots: Array


class _WeightedTargets(NamedTuple):
    """Targets, and the share of each example that they label. Under mixup and CutMix an example has two."""

    targets: Array
    share: Array | float


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainProgram:
    """What a train step is compiled for."""

    graphdef: nnx.GraphDef
    structure: TrainState  # the tree of each list
    recipe: Recipe
    kind: InputKind
    layout: BatchLayout | LengthLayout  # the second takes its data as `PackedExamples`
    mesh: Mesh

    def jitted(self) -> Any:
        """Return `steps` on all devices of the mesh, with the state updated in place."""
        whole = PartitionSpec()
        specs = (whole, whole, whole, whole, whole, whole, whole, PartitionSpec(AXIS))
        steps = jax.shard_map(self.steps, mesh=self.mesh, in_specs=specs, out_specs=whole, check_vma=False)
        shardings = tuple(sharding(self.mesh, split=spec != whole) for spec in specs)
        return jax.jit(steps, in_shardings=shardings, donate_argnums=0)

    def steps(
        self,
        state: TrainState,
        data: Data,
        constants: RunConstants,
        rows: Array,
        rates: Array,
        key: Array,
        first: Array,
        stop: Array,
    ) -> tuple[TrainState, StepMetrics]:
        """Take a step for each row of `rows`, starting with step number `first`. `stop` has a flag for each device.

        On a CPU, rows of padding at the end are left out, so that one program takes any number of steps. An
        accelerator would have to ask its host, after each step, whether to go on.
        """
        preprocessing, task = constants.statistics.bind(self.recipe.preprocessing, self.recipe.task)
        recipe = dataclasses.replace(self.recipe, preprocessing=preprocessing, task=task)
        bound = dataclasses.replace(self, recipe=recipe)

        def step(index: Array | int, so_far: tuple[TrainState, StepMetrics]) -> tuple[TrainState, StepMetrics]:
            state, columns = so_far
            inputs = _StepInputs(rows[index], first + index, rates[index])
            step_key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), inputs.number)
            state, metrics = bound._step(state, data, constants.masks, inputs, step_key, stop[0])
            return state, jax.tree.map(lambda column, value: column.at[index].set(value), columns, metrics)

        start = state, StepMetrics(*jnp.zeros((len(StepMetrics._fields), len(rows)), jnp.float32))
        if len(rows) == 1:
            return step(0, start)
        count = jnp.sum(rows[:, 0] != PADDING, dtype=jnp.int32) if on_cpu(self.mesh) else len(rows)
        return jax.lax.fori_loop(0, count, step, start)

    def _step(
        self, state: TrainState, data: Data, masks: list[Any], inputs: _StepInputs, key: PRNGKeyArray, stop: Array
    ) -> tuple[TrainState, StepMetrics]:
        rows, number, rate = inputs
        params = self.structure.params.unflatten(state.params)
        frozen = self.structure.frozen.unflatten(state.frozen)

        def fold(params: nnx.State) -> tuple[nnx.State, Callable[[nnx.State], Any]]:
            model = nnx.merge(self.graphdef, params, frozen)
            fade_table(model, number, self.recipe.fade_steps)
            graphdef, weights, others = nnx.split(folded(model), self.recipe.differentiated, ...)
            return weights, jax.tree_util.Partial(lambda others, w: nnx.merge(graphdef, w, others, copy=True), others)

        # P is solved for and folded once a step. The micro-batches differentiate the folded weights.
        weights, unfold, rebuild = jax.vjp(fold, params, has_aux=True)
        totals = self._totals(data, rows, key)

        def gradient(examples: Examples, own_rows: Array, slots: Array) -> tuple[nnx.State, tuple[Array, Array]]:
            batch = _MicroBatch(examples, own_rows, slots)
            partners = _partners(data, rows, slots) if self.recipe.augmentation.mixes else None
            return jax.grad(lambda w: self._loss(rebuild(w), batch, partners, key, totals), has_aux=True)(weights)

        zero = jnp.zeros((), jnp.float32)
        sums = self.layout.accumulate(gradient, (jax.tree.map(jnp.zeros_like, weights), (zero, zero)), data, rows)
        (gradients, (loss, running)), stop_requests = _all_reduce((sums, stop), self.mesh)
        (gradients,) = unfold(gradients)
        penalty = zero
        if self.recipe.rational_l2:
            penalty, of_penalty = jax.value_and_grad(self._penalty)(params, frozen)
            gradients = jax.tree.map(jnp.add, gradients, of_penalty)
        gradients = self.structure.params.unflatten(map(_masked, jax.tree.leaves(gradients), masks))

        optimizer_state = self.structure.optimizer.unflatten(state.optimizer)
        updates, optimizer_state = self.recipe.optimizer.update(gradients, optimizer_state, params)
        params = optax.apply_updates(params, optax.tree.scale(rate, updates))
        state = TrainState(jax.tree.leaves(params), jax.tree.leaves(optimizer_state), state.frozen)
        return state, StepMetrics(loss, running, penalty, stop_requests)

    def _totals(self, data: Data, rows: Array, key: PRNGKeyArray) -> _Totals:
        keys = _keys_of(jnp.arange(len(rows)), key, _PIXEL_STREAM)
        targets = self.kind.augmented_targets(data.targets[rows], self.recipe.augmentation, keys)
        weight = _sum_of_real(self.recipe.task.weights(targets), rows)
        number = _sum_of_real(self.recipe.task.known(targets), rows)
        return _Totals(jnp.where(weight > 0, weight, 1), jnp.maximum(number, 1))

    def _loss(
        self, model: Any, batch: _MicroBatch, partners: _MicroBatch | None, key: PRNGKeyArray, totals: _Totals
    ) -> tuple[Array, tuple[Array, Array]]:
        """Return one micro-batch's share of the mean loss, and beside it that and its share of the running metric."""
        examples = self._augmented(model, batch, key)
        inputs = examples.inputs
        mixture = [_WeightedTargets(examples.targets, 1.0)]
        if partners is not None:
            others = self._augmented(model, partners, key)
            mixing_keys = _keys_of(batch.slots, key, _MIXING_STREAM)
            inputs, own_share = jax.vmap(self.recipe.augmentation.mix)(mixing_keys, inputs, others.inputs)
            mixture = [_WeightedTargets(examples.targets, own_share), _WeightedTargets(others.targets, 1 - own_share)]
        dropout_keys = _keys_of(batch.slots, key, _DROPOUT_STREAM)
        outputs = model(inputs, examples.positions, mask=examples.mask, key=dropout_keys).astype(jnp.float32)

        task = self.recipe.task
        loss = running = jnp.zeros((), jnp.float32)
        for targets, share in mixture:
            known = task.known(targets)
            losses = jnp.where(known, task.weights(targets) * task.losses(outputs, targets), 0)
            values = jnp.where(known, task.running_values(outputs, targets), 0)
            loss += _sum_of_real(losses, batch.rows, share) / totals.weight
            running += _sum_of_real(values, batch.rows, share) / totals.number
        return loss, (loss, running)

    def _augmented(self, model: Any, batch: _MicroBatch, key: PRNGKeyArray) -> Examples:
        keys = AugmentationKeys(
            pixels=_keys_of(batch.slots, key, _PIXEL_STREAM),
            erasing=_keys_of(batch.slots, key, _ERASING_STREAM),
            positions=_keys_of(batch.slots, key, _POSITION_STREAM),
            batch=jax.random.fold_in(key, _BATCH_STREAM),
        )
        options = self.recipe.augmentation
        examples = self.kind.augmented(batch.examples, self.recipe.preprocessing, options, keys)
        if not options.moves_positions:
            return examples
        return examples._replace(positions=self.kind.augmented_positions(examples, options, keys, model))

    def _penalty(self, params: nnx.State, frozen: nnx.State) -> Array:
        functions = rational_functions(nnx.merge(self.graphdef, params, frozen))
        return self.recipe.rational_l2 * jnp.stack([function.penalty() for function in functions]).sum()


def _masked(gradient: Array, mask: Array | None) -> Array:
    return gradient if mask is None else jnp.where(jnp.broadcast_to(mask, gradient.shape), gradient, 0)


def _keys_of(slots: Array, key: PRNGKeyArray, stream: int) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, stream), slots)


def _partners(data: Data, rows: Array, slots: Array) -> _MicroBatch:
    """Return what these slots are mixed with: the next real example of the whole batch, on whichever device."""
    assert isinstance(data, Examples)
    following = (slots + 1) % jnp.count_nonzero(rows != PADDING)
    return _MicroBatch(data.take(rows[following]), rows[following], following)


def _sum_of_real(values: Array, rows: Array, share: Array | float = 1.0) -> Array:
    """Sum over all targets of the rows that are not padding, each row with its share."""
    by_example = values.astype(jnp.float32).reshape(len(rows), -1).sum(axis=1)
    return jnp.where(rows != PADDING, share * by_example, 0).sum()


def _all_reduce(tree: Any, mesh: Mesh) -> Any:
    if mesh.size == 1:
        return tree
    if not on_cpu(mesh):
        return jax.lax.psum(tree, AXIS)
    # The CPU compiler does not merge sums, and the devices would wait for each other once for every array.
    leaves, structure = jax.tree.flatten(tree)
    flat = jax.lax.psum(jnp.concatenate([leaf.ravel() for leaf in leaves]), AXIS)
    starts = opaque_indices(itertools.accumulate((leaf.size for leaf in leaves[:-1]), initial=0))
    sums = []
    for leaf, start in zip(leaves, starts, strict=True):
        values = jax.lax.dynamic_slice_in_dim(flat, start, leaf.size)
        sums.append(values.reshape(leaf.shape).astype(leaf.dtype))
    return structure.unflatten(sums)
