"""The one forward program, and the evaluator that feeds it and scores what it returns."""

import collections
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from rpe_jax.data import Examples, InputKind, Preprocessing, Split
from rpe_jax.engine.batches import BatchLayout, bucket_lengths, lay_out
from rpe_jax.engine.compiling import buckets_for, compile_step, count_tokens, folded_once, shapes_of
from rpe_jax.engine.devices import AXIS, argument, place, sharding
from rpe_jax.engine.sharing import Statistics, make_dense, without_statistics
from rpe_jax.tasks import Outcomes, Task

_BATCHES_AHEAD = 2


def forward(model: Any, kind: InputKind, preprocessing: Preprocessing, examples: Examples) -> Array:
    """Return the model's outputs for stored examples. Evaluation, prediction, probes and export all use it."""
    prepared = kind.prepared(examples, preprocessing)
    if prepared.positions is None:
        return model(prepared.inputs)
    return model(prepared.inputs, prepared.positions, mask=prepared.mask)


class Blueprint(NamedTuple):
    """A model without its weights. Runs of one shape have equal blueprints, and so share their programs."""

    graphdef: nnx.GraphDef
    structure: Any

    def build(self, weights: list[Array]) -> Any:
        return nnx.merge(self.graphdef, self.structure.unflatten(weights))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardProgram:
    """`forward` on a batch that is cut up among devices and micro-batches.

    With a `task`, it returns that task's summary of the outputs in their place.
    """

    blueprint: Blueprint
    kind: InputKind
    preprocessing: Preprocessing
    task: Task | None
    layout: BatchLayout
    mesh: Mesh

    def jitted(self) -> Any:
        """Return a function of the weights, the statistics, a batch, and positions that all examples share or None."""
        whole = PartitionSpec()
        split = PartitionSpec(AXIS)
        out = whole if self.mesh.is_multi_process else split
        specs = (whole, whole, split, whole)
        mapped = jax.shard_map(self._run, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False)
        return jax.jit(mapped, in_shardings=tuple(sharding(self.mesh, split=spec != whole) for spec in specs))

    def _run(self, weights: list[Array], statistics: Statistics, batch: Examples, shared_positions: Any) -> Array:
        model = self.blueprint.build(weights)
        preprocessing, task = statistics.bind(self.preprocessing, self.task)

        def micro_batch(part: Examples) -> Array:
            if shared_positions is not None:
                part = part._replace(positions=shared_positions)
            outputs = forward(model, self.kind, preprocessing, part)
            if task is None:
                return outputs
            return task.summarise(outputs, part.targets)

        if self.layout.micro_batches == 1:
            results = micro_batch(batch)
        else:
            parts = jax.tree.map(lambda x: x.reshape(*self.layout[1:], *x.shape[1:]), batch)
            results = jax.lax.collapse(jax.lax.map(micro_batch, parts), 0, 2)
        if self.mesh.is_multi_process:
            return jax.lax.all_gather(results, AXIS, tiled=True)
        return results


class _Group(NamedTuple):
    """Rows of a split that are run at one length and batch size. Without `tokens`, that is the stored length."""

    rows: np.ndarray
    tokens: int | None
    batch_size: int


class Evaluator:
    """A model's weights, folded once and placed on the devices, with the programs that run them."""

    def __init__(
        self, model: nnx.Module, kind: InputKind, *, batch_size: int, preprocessing: Preprocessing, mesh: Mesh
    ) -> None:
        model = nnx.clone(model)
        model.eval()
        dense = nnx.clone(model)
        make_dense(dense)
        graphdef, weights = nnx.split(folded_once(dense))
        leaves, structure = jax.tree.flatten(nnx.as_pure(weights))
        self.model = model
        self.blueprint = Blueprint(graphdef, structure)
        self.weights = place(leaves, mesh)
        self.kind = kind
        self.batch_size = batch_size
        self.preprocessing = preprocessing
        self.mesh = mesh
        self.compile_seconds = 0.0
        self._compiled: dict[Any, jax.stages.Compiled] = {}

    def with_inputs(self, preprocessing: Preprocessing, batch_size: int) -> Self:
        """Return an evaluator of the same weights for inputs that are prepared otherwise."""
        other = copy.copy(self)
        other.preprocessing = preprocessing
        other.batch_size = batch_size
        other._compiled = {}
        return other

    def layout(self, examples: Examples, batch_size: int | None = None) -> BatchLayout:
        tokens = count_tokens(self.model, self.kind, examples, self.preprocessing)
        return lay_out(batch_size or self.batch_size, tokens, self.mesh)

    def inference_call(self, split: Split, task: Task | None = None) -> functools.partial[jax.Array]:
        """Return a compiled call on a full batch, which is on the devices already, so that a timing has no transfer.

        Of uneven examples, it takes those of the median length.
        """
        groups = self._groups(split)
        middle = np.searchsorted(np.cumsum([len(group.rows) for group in groups]), len(split) / 2)
        batch = self._batch(split.examples(task), groups[middle]._replace(batch_size=self.batch_size), task)
        compiled = self.compiled(batch, task)
        statistics = place(self.statistics(task), self.mesh)
        return functools.partial(compiled, self.weights, statistics, place(batch, self.mesh, split=True), None)

    def statistics(self, task: Task | None = None) -> Statistics:
        return Statistics.of(self.preprocessing, task)

    def _batch(self, examples: Examples, group: _Group, task: Task | None) -> Examples:
        """Return one batch of the group's first rows, cut to its length. Spare slots repeat the last row."""

        def take(rows: np.ndarray) -> Examples:
            if group.tokens is None:
                return examples.take(rows)
            batch = jax.tree.map(lambda array: array[rows, : group.tokens], examples._replace(targets=None))
            return batch if task is None else batch._replace(targets=_cut_targets(examples.targets, rows, group, task))

        slots = self.layout(take(group.rows[:1]), group.batch_size).slots
        return take(group.rows[np.minimum(np.arange(slots), len(group.rows) - 1)])

    def program(self, batch: Examples, task: Task | None = None, batch_size: int | None = None) -> ForwardProgram:
        return ForwardProgram(
            blueprint=self.blueprint,
            kind=self.kind,
            preprocessing=without_statistics(self.preprocessing),
            task=without_statistics(task),
            layout=self.layout(batch, batch_size),
            mesh=self.mesh,
        )

    def compiled(
        self, batch: Examples, task: Task | None = None, shared_positions: Any = None, batch_size: int | None = None
    ) -> jax.stages.Compiled:
        key = (task, batch_size or self.batch_size, shapes_of((batch, shared_positions)))
        if key not in self._compiled:
            start = time.perf_counter()
            program = self.program(batch, task, batch_size)
            self._compiled[key] = compile_step(program, self.weights, self.statistics(task), batch, shared_positions)
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[key]

    def dispatch(
        self, batch: Examples, task: Task | None = None, shared_positions: Any = None, batch_size: int | None = None
    ) -> jax.Array:
        """Start one step, and return its outputs, or the task's summary of them, without waiting."""
        compiled = self.compiled(batch, task, shared_positions, batch_size)
        statistics = argument(self.statistics(task), self.mesh)
        return compiled(self.weights, statistics, argument(batch, self.mesh, split=True), shared_positions)

    def outputs(self, split: Split) -> Iterator[np.ndarray]:
        """Yield each example's output, in order. One with a row for each token may lack some of the padding."""
        waiting = {}
        due = 0
        for batch, outputs in self._results(split, None):
            waiting.update(zip(batch.rows.tolist(), outputs, strict=True))
            while due in waiting:
                yield waiting.pop(due)
                due += 1

    def outcomes(self, split: Split, task: Task) -> Outcomes:
        """Return what the model makes of every target of a split. Uneven examples come by their length."""
        return self.indexed_outcomes(split, task)[0]

    def indexed_outcomes(self, split: Split, task: Task) -> tuple[Outcomes, np.ndarray]:
        """Return the outcomes, and for each of their rows the index of its example."""
        parts = []
        examples = []
        for batch, summary in self._results(split, task):
            parts.append(task.outcomes(summary, _cut_targets(split.labels, batch.rows, batch, task)))
            examples.append(batch.rows.astype(np.int32)[task.examples_of(parts[-1], summary)])
        return Outcomes.join(parts), np.concatenate(examples)

    def _groups(self, split: Split) -> list[_Group]:
        """Put uneven examples into a few groups by length. Batches of longer ones have fewer."""
        buckets = buckets_for(self.model, split, 1, self.mesh)
        if buckets is None:
            return [_Group(np.arange(len(split)), None, self.batch_size)]
        tokens_of_each = bucket_lengths(split.lengths, buckets)
        budget = self.batch_size * float(np.median(tokens_of_each))
        groups = []
        for bucket in buckets:
            rows = np.flatnonzero(tokens_of_each == bucket.tokens)
            examples = min(len(rows), math.ceil(budget / bucket.tokens))
            groups.append(_Group(rows, bucket.tokens, min(self.batch_size, 1 << (examples - 1).bit_length())))
        return groups

    def _results(self, split: Split, task: Task | None) -> Iterator[tuple[_Group, np.ndarray]]:
        """Yield the batches that cover a split, with their outputs or the task's summary. A few run ahead."""
        examples = split.examples(task)
        if task is None:
            examples = examples._replace(targets=None)
        pending: collections.deque[tuple[_Group, jax.Array]] = collections.deque()

        def oldest() -> tuple[_Group, np.ndarray]:
            batch, result = pending.popleft()
            return batch, np.asarray(result)[: len(batch.rows)]

        for group in self._groups(split):
            for start in range(0, len(group.rows), group.batch_size):
                batch = group._replace(rows=group.rows[start : start + group.batch_size])
                result = self.dispatch(self._batch(examples, batch, task), task, batch_size=batch.batch_size)
                pending.append((batch, result))
                if len(pending) > _BATCHES_AHEAD:
                    yield oldest()
        while pending:
            yield oldest()


def _cut_targets(targets: Any, rows: np.ndarray, group: _Group, task: Task) -> np.ndarray:
    return targets[rows, : group.tokens] if task.per_token else targets[rows]
