"""The splits of a text: stretches that do not overlap, cut into windows.

Of another text, the passages that a run was trained on are found by the hashes of n-grams, and left out.
"""

import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np

from rpe_jax._errors import UsageError, require_at_least, require_at_most
from rpe_jax.data.lazy import LazyRows, MappedFile, Stream, Windows
from rpe_jax.data.readers import limits
from rpe_jax.data.readers.reader import ROLES, TEST, TRAIN, VALIDATION
from rpe_jax.data.schema import Request, Schema
from rpe_jax.data.split import Split

logger = logging.getLogger("rpe_jax")
DEFAULT_CONTEXT = 128
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 1_000_000  # tokens, under the default fraction: more would take long to score, and tell no more
_PASSAGE = 64  # tokens; a power of two
_SAMPLES = 256  # passages of its training split that a run keeps
_BLOCK = 2**16  # tokens that are hashed at once; a multiple of _PASSAGE
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash, which stored runs rely on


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
    targets = np.asarray(split.labels).ravel()
    count = np.count_nonzero(targets >= 0)
    ids = np.append(np.asarray(split.inputs).ravel()[:count], targets[count - 1])
    if not np.array_equal(ids[1:], targets[:count]):
        raise UsageError("These windows are not one stretch of text, so they cannot be cut to another context.")
    if count < context:
        raise UsageError(f"This text is too short for a context of {context:,}: it has {count:,} tokens to score.")
    return _windows(ids, range(len(ids)), context)


def sample_passages(train: Split) -> str:
    """Return the hashes of passages that are evenly spread over a training split, in hexadecimal."""
    windows, context = train.inputs.shape
    rows = _PASSAGE // context + 1
    firsts = np.unique(np.linspace(0, max(windows - rows - 1, 0), _SAMPLES).astype(int))
    hashes = [_hashes(train.inputs[first : first + rows].ravel()[:_PASSAGE]) for first in firsts]
    return np.concatenate(hashes).astype("<u8").tobytes().hex()


def unseen_windows(stream: Stream, context: int, train: Split | None, sampled: str | None, name: str) -> Split:
    """Return another text's last named split, or all of it, without the passages of a run's training split.

    Where that split is not at hand, the `sampled` passages tell whether there is an overlap, but not its extent.
    """
    stretch = range(len(stream.ids))
    part = "all of it"
    if stream.named:
        stretch = stream.named[max(stream.named)]
        part = f"its {ROLES[max(stream.named)]} split"
    if len(stretch) < 2:
        raise UsageError(f"{name} is too short to score: it needs two {stream.unit}, so that one can be predicted.")
    logger.info(f"{name} is not the text of training. Scoring {part}: {len(stretch):,} {stream.unit}.")

    ids = stream.ids.view()[stretch.start : stretch.stop]
    if train is None:
        if _occur_in(np.frombuffer(bytes.fromhex(sampled or ""), "<u8"), _blocks(ids)).any():
            raise UsageError(
                f"{name} has passages that this run was trained on. They cannot be left out, since the text of "
                "training has changed or is gone. Put that back, or give it or an unrelated text as --data."
            )
        logger.warning("The text of training has changed or is gone, so excerpts of it in %s may go unnoticed.", name)
        return _windows(stream.ids, stretch, context)
    seen = _seen_tokens(ids, train)
    if not seen.any():
        return _windows(stream.ids, stretch, context)
    unseen = ids[~seen]
    if len(unseen) < 2:
        raise UsageError(f"This run was trained on all of {name}. Give other text, or leave --data out.")
    logger.info(f"{seen.sum():,} of them are in or beside passages that this run was trained on, and are left out.")
    return _windows(unseen, range(len(unseen)), context)


def _seen_tokens(ids: np.ndarray, train: Split) -> np.ndarray:
    """Cut the ids into passages. Mark those that training had, and their neighbours, into which an overlap runs on."""
    hashes = np.concatenate([_hashes(block)[::_PASSAGE].copy() for block in _blocks(ids)])
    rows = _BLOCK // train.inputs.shape[1] + 1
    blocks = (train.inputs[first : first + rows + _PASSAGE].ravel() for first in range(0, len(train), rows))
    found = np.pad(_occur_in(hashes, blocks), (1, 2))
    seen = found[:-2] | found[1:-1] | found[2:]
    return seen.repeat(_PASSAGE)[: len(ids)]


def _blocks(ids: np.ndarray) -> Iterator[np.ndarray]:
    """Yield overlapping blocks, of which exactly one holds each passage whole."""
    return (ids[start : start + _BLOCK + _PASSAGE - 1] for start in range(0, len(ids), _BLOCK))


def _occur_in(hashes: np.ndarray, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Tell for each hash whether a passage at any offset of the blocks has it."""
    wanted, places = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(wanted), bool)
    is_prefix = np.zeros(2**24, bool)  # spares most passages the search
    is_prefix[wanted >> 40] = True
    for block in blocks:
        candidates = _hashes(block)
        candidates = candidates[is_prefix[candidates >> 40]]
        nearest = np.searchsorted(wanted[:-1], candidates)
        found[nearest[wanted[nearest] == candidates]] = True
    return found[places]


def _hashes(ids: np.ndarray) -> np.ndarray:
    """Return the hash of the passage at each offset. Each pass doubles the tokens that a hash covers."""
    hashes = ids.astype(np.uint64)
    width = 1
    while width < _PASSAGE:
        hashes = hashes[:-width] * np.uint64(pow(_BASE, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes
