"""Which examples each step takes, and how they are cut into micro-batches for gradient accumulation.

Examples of uneven length go into a few length buckets. A batch keeps its examples, so a step computes what it would
with all the padding. Only the order of the work changes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from rpe_jax.data import Examples, leading_tokens
from rpe_jax.engine import devices
from rpe_jax.engine.devices import AXIS

PADDING = -1  # as a row, it gives some valid example, whose loss does not count
# Work is counted in tokens that pass through the dense layers.
_PAIRS_A_TOKEN = 256  # of attention, for the same work
_CPU_CALL = 64  # what a micro-batch costs whatever it holds
_ACCELERATOR_CALL = 4096
# Each bucket is compiled, so it must save this share of a pass over the split, and this much work.
_LEAST_SHARE = 0.15
_LEAST_WORK = 5000
_MOST_BUCKETS = 6
# Takes examples, their rows in the data, and their slots, which are their places in the whole batch.
MicroBatchFunction = Callable[[Examples, Array, Array], Any]


def steps_per_epoch(examples: int, batch_size: int) -> int:
    """Return the whole batches in an epoch. The remainder, a different one each epoch, is left out."""
    return max(1, examples // batch_size)


def tokens_of_work(tokens: int) -> float:
    """Return the work for an example of this length, with that of attention."""
    return tokens * (1 + tokens / _PAIRS_A_TOKEN)


def epoch_rows(examples: int, batch_size: int, seed: int, epoch: int) -> Int[np.ndarray, "steps batch"]:
    """Return the examples of each step. They depend on nothing else, so one seed gives every model the same batches."""
    order = np.random.RandomState([seed, epoch]).permutation(examples).astype(np.int32)
    needed = steps_per_epoch(examples, batch_size) * batch_size
    rows = np.pad(order[:needed], (0, max(0, needed - examples)), constant_values=PADDING)
    return rows.reshape(-1, batch_size)


class BatchLayout(NamedTuple):
    """A batch as devices x micro-batches x examples. Slots past the batch size are padding."""

    devices: int
    micro_batches: int
    examples: int

    @property
    def slots(self) -> int:
        return math.prod(self)

    def accumulate(self, function: MicroBatchFunction, zeros: Any, data: Any, rows: Array) -> Any:
        """Gradient accumulation: sum `function` over this device's micro-batches of these rows."""
        device = jax.lax.axis_index(AXIS)
        rows = jnp.pad(rows, (0, self.slots - len(rows)), constant_values=PADDING).reshape(self)[device]
        slots = jnp.arange(self.slots).reshape(self)[device]
        if self.micro_batches == 1:
            return function(data.take(rows[0]), rows[0], slots[0])

        def add(total: Any, part: tuple[Array, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, function(data.take(part[0]), *part)), None

        return jax.lax.scan(add, zeros, (rows, slots))[0]


def lay_out(batch_size: int, tokens: int, mesh: Mesh, *, small_gradient: bool = False) -> BatchLayout:
    """Cut a batch by its shape alone, never by a timing, so that a run repeats exactly.

    A `small_gradient` costs little to accumulate, so micro-batches of half the size, which fit the cache better, pay.
    """
    each = math.ceil(batch_size / mesh.size)
    if not devices.on_cpu(mesh):
        return BatchLayout(mesh.size, 1, each)
    room = devices.MICRO_BATCH_TOKENS // 2 if small_gradient else devices.MICRO_BATCH_TOKENS
    fewest = math.ceil(each / max(1, room // tokens))
    count = min(range(fewest, 2 * fewest), key=lambda n: n * math.ceil(each / n))  # the least padding
    return BatchLayout(mesh.size, count, math.ceil(each / count))


class LengthBucket(NamedTuple):
    """The shape of a micro-batch of uneven examples."""

    tokens: int
    examples: int


class PackedExamples(NamedTuple):
    """Examples whose tokens lie one after another. `targets` keep a row for each example."""

    tokens: Examples
    targets: Any
    offsets: Any
    lengths: Any

    @classmethod
    def of(cls, examples: Examples, rows: np.ndarray, lengths: np.ndarray, room: int) -> Self:
        """Pack these rows, which have these lengths, into arrays of `room` tokens."""

        def packed(array: Any) -> np.ndarray:
            values = leading_tokens(array, rows, lengths)
            spare = np.zeros((room - len(values), *values.shape[1:]), values.dtype)
            return np.concatenate([values, spare])

        tokens = jax.tree.map(packed, examples._replace(targets=None))
        offsets = np.cumsum(lengths) - lengths
        return cls(tokens, examples.targets[rows], offsets.astype(np.int32), lengths.astype(np.int32))

    def padded(self, rows: Array, tokens: int, *, per_token: bool) -> Examples:
        """Return these rows with this many tokens each."""
        ranks = jnp.arange(tokens)[None]
        last = self.lengths[rows, None] - 1
        batch = self.tokens.take(self.offsets[rows, None] + jnp.minimum(ranks, last))
        targets = self.targets[rows, :tokens] if per_token else self.targets[rows]
        return batch._replace(targets=targets, mask=batch.mask & (ranks <= last))


Data = Examples | PackedExamples


class LengthLayout(NamedTuple):
    """Each device takes its share of a batch from the longest example down, in the smallest bucket that holds it."""

    devices: int
    buckets: tuple[LengthBucket, ...]  # the longest first
    per_token: bool  # whether targets are cut to a bucket's length too

    def accumulate(self, function: MicroBatchFunction, zeros: Any, data: Any, rows: Array) -> Any:
        """As in `BatchLayout`, for `PackedExamples`."""
        spare = -len(rows) % self.devices + self.devices * max(bucket.examples for bucket in self.buckets)
        lengths = jnp.pad(jnp.where(rows == PADDING, 0, data.lengths[rows]), (0, spare))
        rows = jnp.pad(rows, (0, spare), constant_values=PADDING)
        slots = jnp.argsort(-lengths).reshape(-1, self.devices)[:, jax.lax.axis_index(AXIS)]

        def add(bucket: LengthBucket, shorter: int, state: tuple[Array, Any]) -> tuple[Array, Any]:
            def micro_batch(state: tuple[Array, Any]) -> tuple[Array, Any]:
                done, total = state
                own = jax.lax.dynamic_slice_in_dim(slots, done, bucket.examples)
                examples = data.padded(rows[own], bucket.tokens, per_token=self.per_token)
                return done + bucket.examples, jax.tree.map(jnp.add, total, function(examples, rows[own], own))

            too_long = (lengths[slots] > shorter).sum()
            return jax.lax.while_loop(lambda state: state[0] < too_long, micro_batch, state)

        state = (jnp.zeros((), jnp.int32), zeros)
        for bucket, shorter in zip(self.buckets, _next_shorter(self.buckets), strict=True):
            state = add(bucket, shorter, state)
        return state[1]


def choose_buckets(lengths: np.ndarray, padded: int, examples: int, mesh: Mesh) -> tuple[LengthBucket, ...] | None:
    """Return the buckets in which a device takes batches of this many examples, or None if padding all costs little.

    `padded` is the length that they are stored at. The choice follows from these numbers alone, so a run repeats.
    """
    work = _CostModel(lengths, padded, examples, devices.on_cpu(mesh))
    uncut = work.best_buckets([padded])
    buckets = work.best_buckets(work.steps[:1])
    while len(buckets) < _MOST_BUCKETS:
        chosen = [bucket.tokens for bucket in buckets]
        extended = [work.best_buckets([*chosen, tokens]) for tokens in work.steps if tokens not in chosen]
        best = min(extended, key=work.of, default=buckets)
        if not work.saves_enough(buckets, best):
            break
        buckets = best
    return buckets if work.saves_enough(uncut, buckets) else None


def bucket_lengths(lengths: np.ndarray, buckets: tuple[LengthBucket, ...]) -> np.ndarray:
    """Return the tokens of the smallest bucket that holds each example."""
    rising = np.array([bucket.tokens for bucket in reversed(buckets)])
    return rising[np.searchsorted(rising, lengths)]


def _next_shorter(buckets: tuple[LengthBucket, ...]) -> list[int]:
    return [bucket.tokens for bucket in buckets[1:]] + [0]


def _round_up(lengths: np.ndarray) -> np.ndarray:
    """Round up to 8, 10, 12, 14, 16, 20, 24 and so on, so that similar data shares its compiled steps."""
    step = 2 ** (np.log2(np.maximum(lengths, 8)).astype(int) - 2)
    return -(-np.maximum(lengths, 8) // step) * step


class _CostModel:
    """What a pass over the examples costs in given buckets, found by going through a shuffled one."""

    def __init__(self, lengths: np.ndarray, padded: int, examples: int, on_cpu: bool) -> None:
        self.examples = examples
        self.on_cpu = on_cpu
        self.steps: list[int] = np.unique(np.minimum(_round_up(lengths), padded))[::-1].tolist()
        shuffled = np.random.RandomState(0).permutation(lengths)
        batches = np.pad(shuffled, (0, -len(lengths) % examples)).reshape(-1, examples)
        self._longer = {tokens: (batches > tokens).sum(axis=1) for tokens in (*self.steps, 0)}

    def of(self, buckets: tuple[LengthBucket, ...]) -> float:
        call = _CPU_CALL if self.on_cpu else _ACCELERATOR_CALL
        done = 0
        work = 0.0
        for bucket, shorter in zip(buckets, _next_shorter(buckets), strict=True):
            calls = -(-np.maximum(self._longer[shorter] - done, 0) // bucket.examples)
            done = done + calls * bucket.examples
            work += calls.sum() * (call + bucket.examples * tokens_of_work(bucket.tokens))
        return work

    def saves_enough(self, before: tuple[LengthBucket, ...], after: tuple[LengthBucket, ...]) -> bool:
        return self.of(before) - self.of(after) >= max(_LEAST_SHARE * self.of(before), _LEAST_WORK)

    def best_buckets(self, tokens: list[int]) -> tuple[LengthBucket, ...]:
        """Choose the examples in each of these lengths' micro-batches, one length at a time."""
        buckets = tuple(LengthBucket(each, 1) for each in sorted(tokens, reverse=True))
        for index in reversed(range(len(buckets))):
            choices = [
                (*buckets[:index], bucket, *buckets[index + 1 :]) for bucket in self._choices(buckets[index].tokens)
            ]
            buckets = min(choices, key=self.of)
        return buckets

    def _choices(self, tokens: int) -> list[LengthBucket]:
        most = self.examples
        if self.on_cpu:
            most = min(most, max(1, devices.MICRO_BATCH_TOKENS // tokens))
        shares = {math.ceil(self.examples / parts) for parts in range(1, self.examples + 1)}
        return [LengthBucket(tokens, examples) for examples in sorted(shares | {most}) if examples <= most]
