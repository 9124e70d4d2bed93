"""Finds the training text in another, by the hashes of its n-grams.

The training text is cut into passages, which are looked for at every offset of the other text. So any overlap of
twice their length is found.
"""

import numpy as np

from rpe_jax.data.split import Split

_PASSAGE = 64  # tokens; a power of two
_BLOCK = 2**16  # tokens that are hashed at once
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hash, which stored runs rely on


def hash_passages(train: Split) -> np.ndarray:
    """Return the sorted hashes of the passages of a training split."""
    windows, context = train.inputs.shape
    rows = _PASSAGE * max(1, _BLOCK // (_PASSAGE * context))  # so that a block holds whole passages
    hashes = []
    for first in range(0, windows, rows):
        ids = train.inputs[first : first + rows].ravel()
        hashes.append(_rolling_hashes(ids)[::_PASSAGE].copy())
    return np.unique(np.concatenate(hashes))


def find_passages(split: Split, hashes: np.ndarray) -> np.ndarray:
    """Return the offsets in a split's inputs at which a passage has one of these sorted hashes."""
    if not hashes.size:  # the training text was shorter than a passage
        return np.zeros(0, int)
    windows, context = split.inputs.shape
    rows = _BLOCK // context + 1
    overlap = _PASSAGE // context + 1
    starts = []
    for first in range(0, windows, rows):
        ids = split.inputs[first : first + rows + overlap].ravel()
        candidates = _rolling_hashes(ids)[: rows * context]
        nearest = hashes[np.searchsorted(hashes[:-1], candidates)]
        starts.append(first * context + np.flatnonzero(nearest == candidates))
    return np.concatenate(starts)


def covered_tokens(starts: np.ndarray, length: int) -> np.ndarray:
    """Mark the passages at these offsets, and as much on either side, into which an overlap may run on."""
    covered = np.zeros(length, bool)
    for start in starts.tolist():
        covered[max(start - _PASSAGE, 0) : start + 2 * _PASSAGE] = True
    return covered


def _rolling_hashes(ids: np.ndarray) -> np.ndarray:
    """Return the hash of the passage at each offset. Each pass doubles the tokens that a hash covers."""
    hashes = ids.astype(np.uint64)
    width = 1
    while width < _PASSAGE:
        hashes = hashes[:-width] * np.uint64(pow(_BASE, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes
