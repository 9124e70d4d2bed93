"""How a score depends on the choice of test examples: the delete-a-group jackknife of Kott (2001)."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from rpe_jax.tasks.metrics import Metric, Outcomes

BLOCKS = 50


class Jackknife(NamedTuple):
    """One metric of one run.

    Attributes:
        scores: the metric without each block of the test split in turn, or NaN where that leaves it undefined.
        resolution: how much one independent target can change it, if it is a share, and else 0.
    """

    scores: list[float]
    resolution: float

    @classmethod
    def of_share(cls, scores: list[float], one_target: float) -> "Jackknife":
        """Targets that err together count as fewer: the effective sample size of Korn and Graubard (1998)."""
        defined = [score for score in scores if math.isfinite(score)]
        if not defined or not 0 < np.mean(defined) < 1:
            return cls(scores, one_target)
        share = np.mean(defined)
        variance = (len(defined) - 1) * np.var(defined)
        return cls(scores, max(one_target, float(variance / (share * (1 - share)))))


def deal_blocks(groups: np.ndarray) -> np.ndarray:
    """Return each example's block, with a group's examples in one. All runs on a test split get the same blocks."""
    distinct, codes = np.unique(groups, return_inverse=True)
    lots = np.frombuffer(hashlib.shake_128(b"blocks").digest(8 * len(distinct)), "<u8")
    return (np.argsort(lots) % BLOCKS).astype(np.int8)[codes]


def leave_blocks_out(outcomes: Outcomes, blocks: np.ndarray, metrics: tuple[Metric, ...]) -> dict[str, Jackknife]:
    """`blocks` has the block of each row of the outcomes."""
    scores: dict[str, list[float]] = {metric.name: [] for metric in metrics}
    for block in range(blocks.max() + 1):
        rest = outcomes.take(blocks != block)
        for metric in metrics:
            scores[metric.name].append(metric.compute(rest))
    results = {name: Jackknife(own, 0.0) for name, own in scores.items()}
    for metric in metrics:
        if metric.is_share and outcomes.count(outcomes.known):
            results[metric.name] = Jackknife.of_share(scores[metric.name], _weight_of_one(metric, outcomes))
    return results


def _weight_of_one(metric: Metric, outcomes: Outcomes) -> float:
    if not metric.balances_classes:
        return 1 / outcomes.count(outcomes.known)
    _, counts = np.unique(outcomes.labels[outcomes.known], return_counts=True)
    return 1 / (len(counts) * int(counts.min()))
