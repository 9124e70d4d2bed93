"""Constrained attention: which keys each query may read."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention import Radius, euclidean_distances

_ROWS_AT_ONCE = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Neighbourhood:
    """For each token, the Euclidean distance up to which it attends. Its size is linear in the tokens.

    Attributes:
        places: the coordinates between which distance is measured.
        limits: each token's reach, with room for rounding. A token is at distance 0 from itself, so it reads itself.
        prefix: how many leading tokens are class tokens, which read every token and which every token reads.
    """

    places: Float[Array, "#batch tokens coords"]
    limits: Float[Array, "#batch tokens"]
    prefix: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def everything(cls, places: Float[Array, "*#batch tokens coords"]) -> Self:
        """No constraint."""
        places = jax.lax.stop_gradient(places.reshape(-1, *places.shape[-2:]))
        return cls(places, jnp.full(places.shape[:2], jnp.inf, places.dtype))

    def within(
        self, radius: float | Array | None, neighbours: int | None, mask: Bool[Array, "batch tokens"] | None = None
    ) -> Self:
        """Keep only the keys within `radius` and among the `neighbours` nearest, of which the query is the first.

        All keys that tie at the limit are kept, so the result does not depend on the tokens' order. Padding, at
        which `mask` is False, is never counted as a neighbour.
        """
        if radius is None and neighbours is None:
            return self
        reach = jnp.full_like(self.limits, jnp.inf if radius is None else radius)
        if neighbours is not None and neighbours < self.places.shape[1]:
            reach = jnp.minimum(reach, self._distance_of_neighbour(neighbours, mask))
        # Equal distances come out unequal by the rounding of the coordinates, which grows with their size.
        sizes = jnp.linalg.norm(self.places, axis=-1)
        size = (sizes if mask is None else jnp.where(mask, sizes, 0)).max(axis=1, keepdims=True)
        limits = jnp.minimum(self.limits, reach * (1 + 1e-5) + 2 * jnp.finfo(sizes.dtype).eps * size)
        return dataclasses.replace(self, limits=limits)

    def _distance_of_neighbour(self, rank: int, mask: Array | None) -> Float[Array, "#batch tokens"]:
        def of_row(row: Array) -> Array:
            distances = self.distances(row[None])[:, 0]
            return -jax.lax.top_k(-distances if mask is None else jnp.where(mask, -distances, -jnp.inf), rank)[0][:, -1]

        rows = jnp.arange(self.places.shape[1])
        return (jax.vmap(of_row)(rows) if len(rows) <= _ROWS_AT_ONCE else jax.lax.map(of_row, rows, batch_size=128)).T

    def with_prefix(self, count: int) -> Self:
        """Put class tokens in front."""
        places = jnp.pad(self.places, ((0, 0), (count, 0), (0, 0)))
        limits = jnp.pad(self.limits, ((0, 0), (count, 0)), constant_values=jnp.inf)
        return type(self)(places, limits, self.prefix + count)

    def distances(self, rows: Int[Array, " queries"]) -> Float[Array, "#batch queries keys"]:
        """From the tokens with these indices to every token."""
        return euclidean_distances(self.places[:, rows], self.places)

    def allows(self, rows: Int[Array, " queries"]) -> Bool[Array, "#batch queries keys"]:
        """Which keys the tokens with these indices read. Padding is left to the attention's own mask."""
        near = self.distances(rows) <= self.limits[:, rows, None]
        return near.at[..., : self.prefix].set(True) if self.prefix else near

    def radius(self) -> Radius:
        """`allows`, as a rule of attention."""
        return Radius(self.places, None, self.limits, (self.prefix, self.prefix))


def require_constraint(radius: float | None, neighbours: int | None) -> None:
    """Refuse a limit that would leave a token nothing to read."""
    if radius is not None and not radius >= 0:
        raise UsageError(f"An attention radius must be at least 0, at which a token reads only itself; got {radius}.")
    if neighbours is not None and not (neighbours >= 1 and neighbours % 1 == 0):
        raise UsageError(
            f"Attention needs a whole number of neighbours from 1, which is the token itself; got {neighbours}."
        )
