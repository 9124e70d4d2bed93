"""Examples of different lengths whose tokens have coordinates."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from rpe_jax._errors import UsageError
from rpe_jax.data.readers import limits

logger = logging.getLogger("rpe_jax")
_WIDEST = {"u": np.int64, "i": np.int64, "b": np.int64, "f": np.float64}


@dataclasses.dataclass(frozen=True)
class Tokens:
    """All examples' tokens, one after another. A position is its example's start plus its offset.

    Attributes:
        features: NaN where a value is missing.
        sources: each token's index among all, in the order in which they were given.
    """

    features: Float[np.ndarray, "total features"]
    offsets: Float[np.ndarray, "total coords"]
    starts: Float[np.ndarray, "examples coords"]
    lengths: Int[np.ndarray, " examples"]
    sources: Int[np.ndarray, " total"]

    @classmethod
    def of(cls, features: np.ndarray, coordinates: Sequence[np.ndarray], lengths: np.ndarray) -> Self:
        """Subtract in each coordinate's own type, which is exact for dates, integers and decimals.

        Along a single coordinate, tokens are put in order, since scans read them as they are stored.
        """
        firsts = np.cumsum(lengths) - lengths
        coordinates = [_widened(values) for values in coordinates]
        offsets = np.stack([_as_float(values - values[firsts].repeat(lengths)) for values in coordinates], axis=1)
        starts = np.stack([_as_float(values[firsts]) for values in coordinates], axis=1)
        order = np.arange(len(features))
        steps_back = np.flatnonzero(np.diff(offsets[:, 0]) < 0) + 1
        if len(coordinates) > 1 or np.isin(steps_back, firsts).all():
            return cls(features, offsets, starts, lengths, order)
        order = np.lexsort((offsets[:, 0], firsts.repeat(lengths)))
        return cls(features[order], offsets[order], starts, lengths, order)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def firsts(self) -> np.ndarray:
        """The index of each example's first token."""
        return np.cumsum(self.lengths) - self.lengths

    def positions(self, origin: str | None) -> np.ndarray:
        """Return each token's position, from zero or, if `origin` is "example", from its example's lowest."""
        starts = self.starts
        if origin == "example":
            starts = -np.minimum.reduceat(self.offsets, self.firsts)
        return self.offsets + starts.repeat(self.lengths, axis=0)

    def thinned(self, most: int) -> Self:
        """Return at most this many tokens of each example, evenly spread from its first to its last."""
        lengths = np.minimum(self.lengths, most)
        cut = self.lengths - lengths
        if not cut.any():
            return self
        logger.info(
            f"--max-tokens {most} thins {np.count_nonzero(cut):,} of {len(self):,} examples evenly. It leaves out "
            f"{cut.sum():,} of {len(self.sources):,} tokens; the longest had {self.lengths.max():,}."
        )
        ranks = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
        steps = np.maximum(lengths - 1, 1)
        kept = self.firsts.repeat(lengths) + ranks * (self.lengths - 1).repeat(lengths) // steps.repeat(lengths)
        return type(self)(self.features[kept], self.offsets[kept], self.starts, lengths, self.sources[kept])

    def places(self) -> list[np.ndarray] | None:
        """Return where each example's tokens are now, in the order in which they were given. None if that is kept."""
        if (np.diff(self.sources) > 0).all():
            return None
        within = np.argsort(self.sources) - self.firsts.repeat(self.lengths)
        return np.split(within, self.firsts[1:])


def _widened(values: np.ndarray) -> np.ndarray:
    """Return the values in a type in which they can be subtracted."""
    kind = values.dtype.kind
    if kind in "Mm" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        return values.astype(f"{kind}8[s]")
    return values.astype(_WIDEST.get(kind, values.dtype))


def _as_float(values: np.ndarray) -> np.ndarray:
    """Return float64. Dates and durations become seconds."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    return values.astype(np.float64)


def require_lengths(lengths: np.ndarray, name: Callable[[int], str], max_tokens: int | None) -> None:
    """Refuse an example that is empty, or too long and not to be thinned. `name` says which example an index is."""
    if lengths.min() < 1:
        raise UsageError(
            f"{name(int(lengths.argmin()))} has no tokens. Remove it. A mask is True where a token is real."
        )
    if min(lengths.max(), max_tokens or np.inf) > limits.TOKENS:
        raise UsageError(
            f"{name(int(lengths.argmax()))} has {lengths.max():,} tokens, and the limit is {limits.TOKENS:,} an "
            "example. Add --max-tokens, or cut it into shorter examples."
        )
