"""The splits of a text: stretches that do not overlap, cut into windows."""

import logging
import math

import numpy as np

from rpe_jax._errors import UsageError, require_at_least, require_at_most
from rpe_jax.data.lazy import LazyRows, MappedFile, Stream, Windows
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.reader import ROLES, TEST, TRAIN, VALIDATION
from rpe_jax.data.schema import Request, Schema
from rpe_jax.data.split import Split
from rpe_jax.data.text.passages import covered_tokens, find_passages

logger = logging.getLogger("rpe_jax")
DEFAULT_CONTEXT = 128
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 1_000_000  # tokens, under the default fraction: more would take long to score, and tell no more


def split_text(stream: Stream, schema: Schema, request: Request, name: str) -> list[Split]:
    """Return the three splits. The validation split is the start of the text, and the test split its end."""
    context = schema.options.context or DEFAULT_CONTEXT
    if request.split_seed:
        raise UsageError("A text's validation split is its start, so split_seed does not apply. Leave it out.")
    stretches = _stretches(stream, schema.options.test_fraction, request.validation_fraction, name)
    train, validation, test = map(len, stretches)
    if train <= context or test < 2 or validation == 1:
        raise UsageError(
            f"{name} is too short for a context of {context:,}: of its {len(stream.ids):,} {stream.unit}, "
            f"{train:,} are left to train on and {test:,} to test on. Give more text, or a smaller --context."
        )
    logger.info(
        f"{name}: {train:,} {stream.unit} to train on, {validation:,} to validate on and {test:,} to test on; a "
        f"vocabulary of {len(stream.names):,}, and a context of {context:,}."
    )
    return [_windows(stream.ids, stretch, context) for stretch in stretches]


def _stretches(stream: Stream, test_fraction: float | None, validation_fraction: float, name: str) -> list[range]:
    train = stream.named.get(TRAIN, range(0)) if stream.named else range(len(stream.ids))
    validation = stream.named.get(VALIDATION)
    test = stream.named.get(TEST)
    if test is not None and test_fraction is not None:
        raise UsageError(f"{name} has a test split of its own, so --test-fraction does not apply. Leave it out.")
    if test is None and validation is not None and test_fraction is None:
        logger.info("%s has no test split, so its validation split serves as one.", name)
        validation, test = None, validation
    if test is None:
        cut = len(train) - _held_out(len(train), test_fraction or _DEFAULT_FRACTION)
        train, test = train[:cut], train[cut:]
    if validation is None:
        cut = _held_out(len(train), validation_fraction)
        validation, train = train[:cut], train[cut:]
    return [train, validation, test]


def _held_out(length: int, fraction: float) -> int:
    count = math.ceil(round(length * fraction, 6))
    if fraction == _DEFAULT_FRACTION:
        return min(count, _MOST_HELD_OUT)
    return count


def _windows(ids: np.ndarray | MappedFile, stretch: range, context: int) -> Split:
    """Return a stretch as a split, whose ids are read only as they are indexed."""
    inputs = Windows(ids, stretch, context, targets=False)
    targets = Windows(ids, stretch, context, targets=True)
    if len(inputs) > limits.WINDOWS:
        raise UsageError(
            f"A context of {context:,} cuts this text into {len(inputs):,} windows, and the limit is "
            f"{limits.WINDOWS:,}. Give a larger --context, or less text."
        )
    rows = np.arange(len(inputs), dtype=np.int32)
    return Split(LazyRows.of(inputs, rows=rows), LazyRows.of(targets, rows=rows))  # pyright: ignore[reportArgumentType]


def with_context(split: Split, context: int) -> Split:
    """Return the same tokens and targets in windows of another length."""
    require_at_least(1, context=context)
    require_at_most(limits.TOKENS, context=context)
    ids = _joined(split)
    if len(ids) <= context:
        raise UsageError(
            f"This text is too short for a context of {context:,}: it has {len(ids) - 1:,} tokens to score."
        )
    return _windows(ids, range(len(ids)), context)


def _joined(split: Split) -> np.ndarray:
    """Return the ids that a split's windows were cut from."""
    targets = np.asarray(split.labels).ravel()
    count = np.count_nonzero(targets >= 0)
    ids = np.append(np.asarray(split.inputs).ravel()[:count], targets[count - 1])
    if not np.array_equal(ids[1:], targets[:count]):
        raise UsageError("These windows are not one stretch of text, so they cannot be cut again.")
    return ids


def windows_to_score(stream: Stream, context: int, name: str) -> Split:
    """Return another text's last named split, or all of it."""
    stretch = range(len(stream.ids))
    part = "all of it"
    if stream.named:
        stretch = stream.named[max(stream.named)]
        part = f"its {ROLES[max(stream.named)]} split"
    if len(stretch) < 2:
        raise UsageError(f"{name} is too short to score: it needs two {stream.unit}, so that one can be predicted.")
    logger.info(f"{name} is not the text of training. Scoring {part}: {len(stretch):,} {stream.unit}.")
    return _windows(stream.ids, stretch, context)


def unseen_windows(split: Split, hashes: np.ndarray, name: str) -> Split:
    """Return a split without the passages of a run's training split, which have these hashes."""
    starts = find_passages(split, hashes)
    if not starts.size:
        return split
    ids = _joined(split)
    seen = covered_tokens(starts, len(ids))
    unseen = ids[~seen]
    if len(unseen) < 2:
        raise UsageError(f"This run was trained on all of {name}. Give other text, or leave --data out.")
    logger.info(f"{seen.sum():,} tokens are in or beside passages that this run was trained on, and are left out.")
    return _windows(unseen, range(len(unseen)), split.inputs.shape[1])
