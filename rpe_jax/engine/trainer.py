"""Feeds the compiled train step, and owns the arrays that it updates."""

import collections
import concurrent.futures
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Int

from rpe_jax._errors import Diverged
from rpe_jax.data import Examples, LazyRows, Split
from rpe_jax.engine.batches import PADDING, BatchLayout, Data, LengthLayout, PackedExamples, lay_out, tokens_of_work
from rpe_jax.engine.compiling import buckets_for, compile_step, count_tokens
from rpe_jax.engine.devices import argument, on_cpu, place
from rpe_jax.engine.sharing import SparsePatterns, Statistics, make_dense
from rpe_jax.engine.steps import Recipe, RunConstants, StepMetrics, TrainProgram, TrainState

_MOST_STEPS = 16  # in one dispatch
# On a CPU, a dispatch holds about a quarter of a second of work, in parameters times tokens, and few inputs.
_CPU_DISPATCH_WORK = 5e9
_CPU_DISPATCH_BYTES = 2**21
_SMALL_GRADIENT = 250_000  # parameters
_READER = concurrent.futures.ThreadPoolExecutor(1, "rpe_jax-prefetch")  # its thread starts at the first use


@dataclasses.dataclass(frozen=True)
class PrefetchConfig:
    """How batches reach the devices.

    Attributes:
        resident: keep the whole split on each device, rather than send each dispatch's examples.
        steps: the most steps in one dispatch.
        ahead: how many dispatches may be under way before the host waits for the oldest.
    """

    resident: bool
    steps: int
    ahead: int


def choose_prefetch(
    split: Split, parameters: int, mesh: Mesh, *, batch_size: int, tokens: int, packed: bool = False
) -> PrefetchConfig:
    """Choose by shapes alone. An accelerator must never wait for its host.

    On a CPU, the host's work for a dispatch takes a core from one device, and the others then wait for that one. So
    short steps share a dispatch. A single device would gain less than the loop over them takes to compile.
    """
    if on_cpu(mesh) and mesh.size == 1:
        return PrefetchConfig(resident=False, steps=1, ahead=2)
    if on_cpu(mesh):
        work = parameters * batch_size * tokens_of_work(tokens)
        size = batch_size * split.inputs.nbytes / len(split)
        steps = min(_MOST_STEPS, _CPU_DISPATCH_WORK / work, _CPU_DISPATCH_BYTES / size)
        return PrefetchConfig(resident=False, steps=max(1, int(steps)), ahead=2)
    memory = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    # Inputs on the disk would have to pass through the host's memory whole.
    most = min(memory / 4, 2**29) if isinstance(split.inputs, LazyRows) else memory / 4
    size = sum(array.nbytes for array in jax.tree.leaves(split.examples()))
    if packed:
        size = split.labels.nbytes + (size - split.labels.nbytes) * split.lengths.mean() / split.inputs.shape[1]
    resident = bool(size < most)
    # A large model's step hides the cost of a dispatch by itself, and a long queue would delay an interrupt.
    steps = _MOST_STEPS if parameters < 10_000_000 else 1
    return PrefetchConfig(resident, steps, ahead=64 if resident and not mesh.is_multi_process else 2)


class _Prefetched(NamedTuple):
    rows: np.ndarray
    examples: concurrent.futures.Future[Data]


class _Dispatch(NamedTuple):
    steps: int
    metrics: StepMetrics


class Trainer:
    """Trains a copy of a model's parameters on one split. `update` writes them back."""

    def __init__(
        self,
        model: nnx.Module,
        recipe: Recipe,
        split: Split,
        *,
        seed: int,
        mesh: Mesh,
        optimizer_state: Any = None,
        prefetch: PrefetchConfig | None = None,
    ) -> None:
        model = nnx.clone(model)
        model.train()
        self._patterns = make_dense(model) if recipe.masks_sparse else SparsePatterns()
        graphdef, params, frozen = nnx.split(model, recipe.trained, ...)
        params = nnx.as_pure(params)
        if optimizer_state is None:
            optimizer_state = jax.jit(recipe.optimizer.init)(params)
        trees = TrainState(params, optimizer_state, nnx.as_pure(frozen))
        self.state: TrainState = place(TrainState(*map(jax.tree.leaves, trees)), mesh)
        statistics = Statistics.of(recipe.preprocessing, recipe.task)
        self._constants = place(RunConstants(statistics, self._patterns.of_leaves(params)), mesh)
        self._schedule = recipe.schedule or np.ones_like
        self.seed = seed
        self.examples = split.examples(recipe.task)
        self._split = split
        parameters = sum(x.size for x in self.state.params)
        tokens = count_tokens(model, split.kind, self.examples, recipe.preprocessing)
        self.program = TrainProgram(
            graphdef=graphdef,
            structure=TrainState(*map(jax.tree.structure, trees)),
            recipe=recipe.without_arguments(),
            kind=split.kind,
            layout=_layout(model, recipe, split, tokens, parameters, mesh),
            mesh=mesh,
        )
        self.mesh = mesh
        self._packs = isinstance(self.program.layout, LengthLayout)
        self.prefetch = prefetch or choose_prefetch(
            split, parameters, mesh, batch_size=recipe.batch_size, tokens=tokens, packed=self._packs
        )
        self._read_from(self.examples)
        self.key = np.array([1, seed], np.uint32)  # the weights come from the key (0, seed)
        self.compile_seconds = 0.0
        self._compiled: dict[int, jax.stages.Compiled] = {}

    def begin_epoch(self, epoch: int) -> None:
        """Read the examples as this epoch has them. Only a text's differ from one epoch to the next."""
        examples = self.program.kind.for_epoch(self.examples, self.seed, epoch)
        if examples is not self.examples:
            self._read_from(examples)

    def _read_from(self, examples: Examples) -> None:
        self.data: Any = examples
        self._prefetched: _Prefetched | None = None
        if not self.prefetch.resident:
            return
        if self._packs:
            lengths = self._split.lengths
            self.data = place(PackedExamples.of(examples, np.arange(len(lengths)), lengths, lengths.sum()), self.mesh)
        else:
            self.data = place(jax.tree.map(np.asarray, examples), self.mesh)

    def _read(self, rows: Int[np.ndarray, "steps batch"]) -> Data:
        """Return the examples of some steps, in arrays whose shapes are the same for all batches."""
        if not self._packs:
            return self.data.take(rows.ravel())
        lengths = np.where(rows == PADDING, 1, self._split.lengths[rows]).ravel()
        return PackedExamples.of(self.data, rows.ravel(), lengths, len(rows) * self._most_tokens)

    @functools.cached_property
    def _most_tokens(self) -> int:
        """What one batch can hold. A slot without an example takes one token."""
        batch_size = self.program.recipe.batch_size
        longest = np.sort(self._split.lengths)[-batch_size:]
        return int(longest.sum()) + batch_size - len(longest)

    def compiled(self, steps: int = 1) -> jax.stages.Compiled:
        """Return the executable that takes this many steps."""
        if steps not in self._compiled:
            start = time.perf_counter()
            arguments = self._arguments(np.full((steps, self.program.recipe.batch_size), PADDING, np.int32), 0, False)
            self._compiled[steps] = compile_step(self.program, self.state, *arguments)
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[steps]

    def dispatch(self, rows: Int[np.ndarray, "steps batch"], first: int, stop: bool = False) -> StepMetrics:
        """Start a step for each row, and return their metrics without waiting. On a CPU, zeros may follow those."""
        rows = self._padded(rows)
        self.state, metrics = self.compiled(len(rows))(self.state, *self._arguments(rows, first, stop))
        return metrics

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        """Fill a CPU's dispatch up with steps of padding, which its program leaves out."""
        spare = max(0, self.prefetch.steps - len(rows)) if on_cpu(self.mesh) else 0
        return np.pad(rows, ((0, spare), (0, 0)), constant_values=PADDING)

    def _arguments(self, rows: np.ndarray, first: int, stop: bool) -> tuple[Any, ...]:
        data = self.data
        if not self.prefetch.resident:
            data = argument(self._fetch(rows), self.mesh)
            rows = np.where(rows == PADDING, rows, np.arange(rows.size, dtype=np.int32).reshape(rows.shape))
        flags = argument(np.full(self.mesh.size, stop, np.float32), self.mesh, split=True)
        rates = self._schedule(first + np.arange(len(rows))).astype(np.float32)
        return data, self._constants, *argument((rows, rates, self.key, np.array(first, np.int32)), self.mesh), flags

    def _fetch(self, rows: np.ndarray) -> Data:
        prefetched = self._prefetched
        self._prefetched = None
        if prefetched is not None and np.array_equal(prefetched.rows, rows):
            return prefetched.examples.result()
        return self._read(rows)

    def run(
        self, rows: Int[np.ndarray, "steps batch"], first: int, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[StepMetrics]:
        """Take a step for each row, and yield each step's metrics, as floats, as it finishes.

        Once `should_stop` is true, the steps under way are finished and yielded, and no more are started.
        """
        pending: collections.deque[_Dispatch] = collections.deque()
        started = 0
        finished = 0
        stopping = False
        while pending or (started < len(rows) and not stopping):
            wants_to_stop = should_stop()
            if wants_to_stop and not self.mesh.is_multi_process:
                stopping = True
            starts_more = started < len(rows) and not stopping
            if starts_more:
                dispatched = self._next_dispatch(rows[started:])
                pending.append(_Dispatch(len(dispatched), self.dispatch(dispatched, first + started, wants_to_stop)))
                started += len(dispatched)
                self._read_ahead(self._next_dispatch(rows[started:]))
            while pending and (not starts_more or self._should_read(pending)):
                oldest = pending.popleft()
                columns = [np.asarray(column)[: oldest.steps].tolist() for column in oldest.metrics]
                for metrics in map(StepMetrics, *columns):
                    finished += 1
                    if not math.isfinite(metrics.loss):
                        raise diverged(f"The loss is {metrics.loss} at step {first + finished}")
                    if metrics.stop_requests:
                        stopping = True
                    yield metrics

    def _should_read(self, pending: collections.deque[_Dispatch]) -> bool:
        if len(pending) > self.prefetch.ahead:
            return True
        # Several hosts read the same dispatch at the same time, so that they stop together.
        return not self.mesh.is_multi_process and pending[0].metrics.loss.is_ready()

    def _next_dispatch(self, rows: np.ndarray) -> np.ndarray:
        if len(rows) < self.prefetch.steps and not on_cpu(self.mesh):
            return rows[:1]
        return rows[: self.prefetch.steps]

    def _read_ahead(self, rows: np.ndarray) -> None:
        """Read inputs from the disk on another thread, while this one waits for the devices."""
        if len(rows) and not self.prefetch.resident and isinstance(self.data.inputs, LazyRows):
            rows = self._padded(rows)
            self._prefetched = _Prefetched(rows, _READER.submit(self._read, rows))

    def params(self) -> Any:
        """Return a host copy of the parameters, in their own tree."""
        return self._on_host(self.program.structure.params, self.state.params)

    def optimizer_state(self) -> Any:
        """Return a host copy of the optimiser's state, in its own tree."""
        return self._on_host(self.program.structure.optimizer, self.state.optimizer)

    def _on_host(self, structure: Any, leaves: list[jax.Array]) -> Any:
        return self._patterns.to_sparse(structure.unflatten([np.array(x) for x in leaves]))

    def restore_params(self, params: Any) -> None:
        """Go on from what `params` once returned."""
        self.state = self.state._replace(params=place(jax.tree.leaves(self._patterns.to_dense(params)), self.mesh))

    def restore_optimizer(self, optimizer_state: Any) -> None:
        """Go on from what `optimizer_state` once returned."""
        leaves = jax.tree.leaves(self._patterns.to_dense(optimizer_state))
        self.state = self.state._replace(optimizer=place(leaves, self.mesh))

    def update(self, model: nnx.Module) -> None:
        """Write the current parameters into the model."""
        nnx.update(model, jax.device_put(self.params()))


def _layout(
    model: nnx.Module, recipe: Recipe, split: Split, tokens: int, parameters: int, mesh: Mesh
) -> BatchLayout | LengthLayout:
    buckets = buckets_for(model, split, math.ceil(recipe.batch_size / mesh.size), mesh)
    if buckets is not None:
        return LengthLayout(mesh.size, buckets, recipe.task.per_token)
    return lay_out(recipe.batch_size, tokens, mesh, small_gradient=parameters < _SMALL_GRADIENT)


def diverged(finding: str) -> Diverged:
    """The error for training that has left the finite numbers."""
    return Diverged(
        f"{finding}, so training has stopped; earlier checkpoints are untouched. Try a lower learning_rate or a "
        "clip_norm, in a new run folder, and look for NaN in the data and for positions outside an encoding's table."
    )
