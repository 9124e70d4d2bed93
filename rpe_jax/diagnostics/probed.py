"""The model under a probe: which changes apply to it, and its outputs under each."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from rpe_jax._errors import UsageError
from rpe_jax.data import Preprocessing, Split
from rpe_jax.diagnostics.changes import PROBED_INPUTS, UNCHANGED, Change, NotApplicable
from rpe_jax.encodings import parts_of
from rpe_jax.engine import AXIS, MICRO_BATCH_TOKENS, Evaluator, on_cpu
from rpe_jax.functional import grid_positions
from rpe_jax.nn import Neighbourhood, Placement, VisionTransformer
from rpe_jax.tasks import Task, task_class

Model = Callable[..., Any]
Moment = float | Sequence[float]

_ACCELERATOR_TOKENS = 2**15  # in one call on one device
_CPU_PASSES = 8  # micro-batches in one call on one device
_MOST_OUTPUTS = 2**23  # from one call on one device

_within = jax.jit(Neighbourhood.within, static_argnums=2)


class ProbedModel:
    """Any function to logits, with the task, the preprocessing and the kind of examples that it is probed on."""

    def __init__(
        self, model: Any, split: Split, task: Task, preprocessing: Preprocessing, patch_size: int | None
    ) -> None:
        self.model = model
        self.task = task
        self.kind = split.kind
        self.inputs = PROBED_INPUTS[split.kind](split, preprocessing, patch_size, task.per_token)

    def offset(self, given: Moment | None) -> tuple[float, ...]:
        """Return a number for each coordinate. The default is half the input's width, in whole numbers from 1 on."""
        half = self._extent() / 2
        if given is None:
            return tuple(np.where(half >= 0.5, np.floor(half + 0.5), half).tolist())
        if np.shape(given) not in ((), (1,), half.shape):
            raise UsageError(f"An offset is one number, or one for each of the {len(half)} coordinates; got {given}.")
        return tuple(np.broadcast_to(given, half.shape).tolist())

    def _extent(self) -> np.ndarray:
        return self.inputs.extent()

    def admit(self, change: Change) -> Change:
        """Raise `NotApplicable`, or return the simplest change that has the same effect."""
        self.inputs.admit(change)
        if change.limits_attention:
            raise NotApplicable("Attention can be limited only inside an rpe_jax VisionTransformer.")
        if change.rescaled:
            raise NotApplicable("Only an rpe_jax VisionTransformer says in which coordinates it was trained.")
        if change.offset and self.inputs.split.positions is None:
            try:
                inspect.signature(self.model).bind(None, None)
            except (TypeError, ValueError):
                raise NotApplicable("The model does not take positions as its second argument.") from None
        return change

    def batch_size(self, change: Change) -> int:
        return 64

    def rounding(self, change: Change) -> float:
        """Return the relative change of outputs that is put down to rounding, if `change` should leave them alone."""
        return 1e-4

    def outputs(self, batch: Split, change: Change) -> Any:
        """Return the outputs for a batch from `inputs.changed`, perhaps not yet computed and with spare rows."""
        inputs = self.kind.prepared(batch.examples(), self.inputs.preprocessing_for(change)).inputs
        if batch.positions is not None:
            masks = {} if batch.mask is None else {"mask": batch.mask}
            return self.model(inputs, change.translate(batch.positions), **masks)
        if change.offset:
            return self.model(inputs, change.translate(grid_positions(*self.inputs.extent()[::-1])))
        try:
            return self.model(inputs)
        except (TypeError, ValueError) as error:
            if change.resolution is None:
                raise
            raise NotApplicable(f"The model does not take images of this size: {error}") from error


class ProbedTransformer(ProbedModel):
    """A `VisionTransformer`, whose positions and attention a probe can reach.

    Positions and limits on attention are arguments of the forward program, so one serves all probes of a shape.
    """

    def __init__(
        self, model: VisionTransformer, split: Split, task: Task, preprocessing: Preprocessing, mesh: Mesh | None
    ) -> None:
        self.config = model.config
        self.encoding = model.encoding
        patch_size = getattr(model.stem, "patch_size", None)
        if model.stem_spec.reads != split.kind.name:
            raise UsageError(f"This model takes {model.stem_spec.reads}, but the data is {split.kind.name}.")
        super().__init__(model, split, task, preprocessing, patch_size)
        self.mesh = mesh or Mesh(np.array(jax.local_devices()[:1]), (AXIS,))
        self.tokens_at_once = MICRO_BATCH_TOKENS if on_cpu(self.mesh) else _ACCELERATOR_TOKENS  # on one device
        self.evaluator = Evaluator(model, split.kind, batch_size=1, preprocessing=preprocessing, mesh=self.mesh)
        self._evaluators: dict[object, Evaluator] = {}
        self._grids: dict[Change, Placement] = {}

    def _extent(self) -> np.ndarray:
        return np.array(self.model.stem_spec.position_grid(tuple(self.inputs.extent())))  # a raster has one coordinate

    def admit(self, change: Change) -> Change:
        self.inputs.admit(change)
        if change.limits_attention and self.config.unconstrainable:
            raise NotApplicable(f"The reach of this model's {self.config.unconstrainable[0]} cannot be limited.")
        offset = change.offset or ()
        for table in (part for part in parts_of(self.encoding) if part.integer_positions and any(offset)):
            if not table.relative:
                raise NotApplicable(f"{table} has a row for each trained position, and a translation leaves its table.")
            if any(step % 1 for step in offset):
                raise NotApplicable(f"{table} needs whole-number positions, so the offset must be whole too.")
        if change.rescaled and self._rescaling_is_idle(change):
            return Change(resolution=change.resolution)
        return change

    def _rescaling_is_idle(self, change: Change) -> bool:
        """Tell whether rescaled coordinates equal extended ones, as with tables alone or with no encoding."""
        try:
            placements = [self._place_grid(change), self._place_grid(Change(resolution=change.resolution))]
        except UsageError as error:
            raise NotApplicable(str(error)) from error
        if not self.config.constrained:
            placements = [placement._replace(neighbourhood=None) for placement in placements]
        return all(map(np.array_equal, *map(jax.tree.leaves, placements)))

    def examples_at_once(self, change: Change = UNCHANGED) -> int:
        """Return the examples in one forward pass on one device."""
        return max(1, self.tokens_at_once // self.inputs.tokens(change))

    def batch_size(self, change: Change) -> int:
        passes = _CPU_PASSES if on_cpu(self.mesh) else 1
        examples = passes * self.examples_at_once(change)
        if self.config.per_token or self.config.per_pixel:  # a large vocabulary's logits would fill the host's memory
            targets = math.prod(self.inputs.shape(change)[:-1]) if self.config.per_pixel else self.inputs.tokens(change)
            examples = min(examples, max(1, _MOST_OUTPUTS // (targets * self.config.num_classes)))
        return self.mesh.size * examples

    def rounding(self, change: Change) -> float:
        config = self.config
        hooks = self.encoding.hooks
        blind = not (hooks or config.constrained or config.unconstrainable or config.stem_spec.convolves)
        isotropic = "rotate" not in hooks or all(mixer.cls.isotropic for mixer, _ in config.blocks)
        ignores_offset = change.offset is not None and self.encoding.relative and isotropic
        ignores_shuffle = change.shuffle is not None and blind and not (config.per_token or config.per_pixel)
        if not (ignores_offset or ignores_shuffle):
            return 0
        if config.dtype == "bfloat16":
            return 0.1
        return 1e-3 if on_cpu(self.mesh) else 3e-2  # an accelerator rounds the factors of a product to fewer bits

    def place(self, batch: Split, change: Change) -> Placement:
        """Return where the tokens of this batch are."""
        if batch.positions is None:
            return self._place_grid(change)
        positions = change.translate(batch.positions)
        mask = None if batch.mask is None else jnp.asarray(self.token_mask(batch))
        return _limited(self.model.place(batch.inputs.shape, positions, mask, measure=True), change, mask)

    def token_mask(self, batch: Split) -> np.ndarray | None:
        """Return which of the model's tokens are real. Those of a series may be fewer than its steps."""
        return None if batch.mask is None else self.model.stem_spec.token_mask(np.asarray(batch.mask))

    def _place_grid(self, change: Change) -> Placement:
        if change not in self._grids:
            model = self.model.rescaled() if change.rescaled else self.model
            placed = model.place((1, *self.inputs.shape(change)), None, None, measure=True)
            at_input, in_attention = jax.tree.map(change.translate, placed[:2])
            self._grids[change] = _limited(Placement(at_input, in_attention, placed.neighbourhood), change, None)
        return self._grids[change]

    def outputs(self, batch: Split, change: Change) -> Any:
        if change.resolution not in self._evaluators:
            preprocessing = self.inputs.preprocessing_for(change)
            self._evaluators[change.resolution] = self.evaluator.with_inputs(preprocessing, self.batch_size(change))
        evaluator = self._evaluators[change.resolution]
        batch = batch.take(np.minimum(np.arange(evaluator.layout(batch.examples()).slots), len(batch) - 1))
        examples = batch.examples()._replace(targets=None)
        placement = self.place(batch, change)
        if batch.positions is None:
            return evaluator.dispatch(examples, shared_positions=placement)
        return evaluator.dispatch(examples._replace(positions=placement))


def _limited(placement: Placement, change: Change, mask: Any) -> Placement:
    if change.limits_attention:
        near = _within(placement.neighbourhood, change.radius, change.neighbours, mask)
        placement = placement._replace(neighbourhood=near)
    return jax.tree.map(np.asarray, placement)


def probed_model(
    model: Model, split: Split, mean: Moment, std: Moment, patch_size: int | None = None, mesh: Mesh | None = None
) -> ProbedModel:
    """Check the arguments of a public probe, whose model is a classifier."""
    if not isinstance(split, Split) or len(split) == 0:
        raise UsageError("A probe needs a Split with at least one example, such as dataset.test.")
    if split.labels.ndim != 1 or split.labels.dtype.kind != "i":
        raise UsageError("This probe takes a class for each example. For other tasks, use rpe_jax.training.probe_run.")
    channels = split.inputs.shape[-1]
    try:
        means, deviations = (np.broadcast_to(moment, channels).astype(float).tolist() for moment in (mean, std))
    except ValueError:
        raise UsageError(f"mean and std must be numbers, or one for each of {channels} channels.") from None
    if not all(map(math.isfinite, means + deviations)) or min(deviations) <= 0:
        raise UsageError(f"mean must be finite, and std finite and above 0; got {mean} and {std}.")
    preprocessing = Preprocessing(mean=tuple(means), std=tuple(deviations))
    task = task_class("classification")(names=())
    if patch_size is not None and (patch_size < 1 or split.positions is not None):
        raise UsageError(f"patch_size is for images, and at least 1; got {patch_size}.")
    if not isinstance(model, VisionTransformer):
        if isinstance(model, nnx.Module):
            model = nnx.clone(model)
            model.eval()
        return ProbedModel(model, split, task, preprocessing, patch_size)
    probed = ProbedTransformer(model, split, task, preprocessing, mesh)
    if patch_size not in (None, probed.inputs.patch_size):
        raise UsageError(f"This model's patch size is {probed.inputs.patch_size}, not {patch_size}. Leave it out.")
    return probed


def require_transformer(probed: ProbedModel) -> ProbedTransformer:
    """Refuse a model whose insides are not known."""
    if not isinstance(probed, ProbedTransformer):
        raise NotApplicable("This probe looks inside the model, so it needs an rpe_jax VisionTransformer.")
    return probed
