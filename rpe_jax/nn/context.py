"""What a mixer is told about the tokens, beside their values."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Key, PRNGKeyArray, UInt32

from rpe_jax._errors import UsageError
from rpe_jax.functional import Positions, PositionsLike, as_positions, masked_positions, sequence_length, with_length
from rpe_jax.nn.neighbourhood import Neighbourhood
from rpe_jax.nn.positional import PositionalModule

# One key, or one for each example.
DropoutKey = PRNGKeyArray | Key[Array, " batch"] | UInt32[Array, "batch 2"]


class Cursor(NamedTuple):
    """Where the one token of a decoding step stands.

    Attributes:
        offset: how many tokens came before it.
        key_positions: of every token that the sequence has room for.
        window: attention reads only the keys fewer than this many indices back. None reads all.
    """

    offset: Array
    key_positions: Positions
    window: int | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """What all mixers share in one forward pass.

    Attributes:
        positions: of every token, class token included.
        mask: False at padding.
        keys: a dropout key for each example, or None for no dropout. With a key each, an example's masks do not
            depend on how the batch is split among devices and micro-batches.
        positional: the encoding that all layers share, if they do.
        neighbourhood: which keys each query may read, or None for all.
        grid: the rows and columns that the tokens after the prefix fill, row by row, whatever their positions are.
        causal: whether attention reads only the keys up to each query's own.
    """

    positions: Positions | None = None
    mask: Bool[Array, "batch tokens"] | None = None
    keys: Key[Array, " batch"] | None = None
    positional: PositionalModule | None = None
    neighbourhood: Neighbourhood | None = None
    grid: tuple[int, ...] | None = None
    causal: bool = False

    @classmethod
    def of(
        cls,
        x: Array,
        positions: PositionsLike | None,
        mask: ArrayLike | None = None,
        key: DropoutKey | None = None,
    ) -> Self:
        """Check a caller's arguments against the tokens `x`. `key` is one key, or one for each example."""
        if x.ndim != 3:
            raise UsageError(f"Tokens must have shape [batch, tokens, width], got {list(x.shape)}.")
        real = checked_mask(mask, x.shape[:2])
        if key is not None and not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        placed = None
        if positions is not None:
            as_positions(positions, x.shape[:2])
            placed = masked_positions(positions, x.shape[:2], real)
            placed = with_length(placed, sequence_length(placed, real))
        return cls(
            positions=placed,
            grid=None if placed is None else placed.grid,
            mask=real,
            keys=key if key is None or key.ndim else jax.random.split(key, len(x)),
        )

    @property
    def prefix(self) -> int:
        """How many leading tokens are class or register tokens."""
        return 0 if self.positions is None else self.positions.prefix

    def patches(self, tokens: int, user: str) -> tuple[int, tuple[int, int]]:
        """The prefix's length and the grid of the other tokens, for a layer that cannot do without."""
        grid = list(self.grid or ())
        if len(grid) not in (1, 2) or math.prod(grid) != tokens - self.prefix:
            raise UsageError(
                f"{user} needs tokens that fill a grid row by row, as an image's patches do. For volumes, or tokens "
                "with other coordinates, choose another mixer. A layer on its own takes Positions.for_grid(height, "
                "width)."
            )
        return self.prefix, (math.prod(grid[:-1]), grid[-1])

    def without_padding(self, x: Array) -> Array:
        """Zeros in place of the padding tokens' values."""
        if self.mask is None:
            return x
        return jnp.where(self.mask.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, 0)

    def branch(self, index: int) -> Self:
        """The same context with independent dropout keys."""
        if self.keys is None:
            return self
        return dataclasses.replace(self, keys=jax.vmap(jax.random.fold_in, (0, None))(self.keys, index))

    def dropout(self, x: Array, rate: float, *, whole_examples: bool = False) -> Array:
        """Zero entries, or whole examples, at this rate and scale up the rest. Use one `branch` a call."""
        if self.keys is None or rate == 0:
            return x
        shape = (1,) * (x.ndim - 1) if whole_examples else x.shape[1:]
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(self.keys)
        return jnp.where(keep, x / (1 - rate), 0)


def checked_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Return a caller's padding mask as booleans, if it has this shape."""
    if mask is None:
        return None
    if jnp.shape(mask) != shape:
        raise UsageError(f"mask must have shape [batch, tokens] = {list(shape)}, got {list(jnp.shape(mask))}.")
    return jnp.asarray(mask, bool)
