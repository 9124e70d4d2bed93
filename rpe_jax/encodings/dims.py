"""The sizes that an encoding's parameters depend on."""

import dataclasses

import jax

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields, require_positive


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dims:
    """The sizes of an attention layer and of its positions.

    As a pytree it has no leaves, so it can sit among an encoding's parameters without being trained.

    Attributes:
        num_heads: query heads.
        head_dim: channels in a head.
        coords: coordinates in a position.
        width: channels in a token. By default `num_heads * head_dim`.
        kv_heads: key and value heads, for grouped-query attention. By default `num_heads`.
        grid: the shape of the position grid, as in `Positions`. Only tables need it.
    """

    num_heads: int
    head_dim: int
    coords: int
    width: int
    kv_heads: int
    grid: tuple[int, ...] | None

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        coords: int | None = None,
        *,
        width: int | None = None,
        kv_heads: int | None = None,
        grid: tuple[int, ...] | None = None,
    ) -> None:
        """`coords` defaults to the number of the grid's axes, or to 1 without a grid."""
        self.__dict__.update(
            num_heads=num_heads,
            head_dim=head_dim,
            coords=(len(grid) if isinstance(grid, tuple | list) else 1) if coords is None else coords,
            width=num_heads * head_dim if width is None else width,
            kv_heads=num_heads if kv_heads is None else kv_heads,
            grid=grid,
        )
        normalise_fields(self)
        require_positive(self, "num_heads", "head_dim", "coords", "width", "kv_heads")
        if self.num_heads % self.kv_heads:
            raise UsageError(f"kv_heads={self.kv_heads} must divide num_heads={self.num_heads}.")
        if self.grid is not None and (len(self.grid) != self.coords or min(self.grid) < 1):
            raise UsageError(f"grid must hold {self.coords} positive sizes, one a coordinate, got {self.grid}.")
