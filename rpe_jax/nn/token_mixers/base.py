"""What token mixers share: heads with queries and keys, and the order in which a recurrent one reads the tokens."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from rpe_jax._errors import UsageError
from rpe_jax.encodings import Dims
from rpe_jax.functional import Positions, apply_basis
from rpe_jax.nn.context import Context
from rpe_jax.nn.layers import Dense
from rpe_jax.nn.mixer import TokenMixer, replaced
from rpe_jax.nn.positional import PositionalModule

Reorder = Callable[[Float[Array, "batch tokens ..."]], Float[Array, "batch tokens ..."]]


class HeadedMixer(TokenMixer):
    """A token mixer with heads, and layers that make its queries, keys, values and output."""

    query: Any
    key: Any
    value: Any
    output: Any

    def _set_heads(self, embed_dim: int, num_heads: int, positional: PositionalModule | None) -> None:
        self.num_heads = num_heads
        self.head_dim = self.encoding_dims(Dims(num_heads, head_width(embed_dim, num_heads))).head_dim
        if positional is not None:
            if not isinstance(positional, PositionalModule):
                raise UsageError(f"positional must be a PositionalModule(spec, dims, rngs=rngs), got {positional!r}.")
            if positional.encoding.hooks - {"embed"} - self.hooks:
                raise UsageError(
                    f"{type(self).__name__} has no logits, so it cannot add the bias of {positional.encoding}. "
                    "Choose a rotation, such as rope or cayley."
                )
            self.accept(positional)
        self.positional = nnx.data(positional)

    def accept(self, positional: PositionalModule) -> None:
        dims = positional.dims
        if (dims.num_heads, dims.kv_heads, dims.head_dim) != (self.num_heads, self.num_heads, self.head_dim):
            raise UsageError(
                f"This layer has {self.num_heads} heads of width {self.head_dim}; its encoding has {dims}."
            )

    def _set_projections(self, make: Callable[[], Any]) -> None:
        self.query, self.key, self.value, self.output = make(), make(), make(), make()

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)

    def _folded(self, context: Context) -> tuple[Self, PositionalModule | None]:
        """This layer and its encoding, with P moved into the weights if it can be."""
        positional = self.positional or context.positional
        if positional is not None and (folded := positional.fold()) and (layer := self.with_basis(folded[0])):
            return layer, folded[1]
        return self, positional

    def _with_based_weights(self, basis: Array) -> Self:
        """`with_basis`, for a mixer whose dense queries and keys go straight to the rotation."""

        def fold(weights: nnx.Param) -> nnx.Param:
            return nnx.Param(apply_basis(basis, self._heads(weights[...])).reshape(weights.shape))

        def folded(dense: Dense) -> Dense:
            return replaced(dense, kernel=fold(dense.kernel), bias=None if dense.bias is None else fold(dense.bias))

        return replaced(self, query=folded(self.query), key=folded(self.key))


def rotated(positional: PositionalModule | None, q: Array, k: Array, context: Context) -> tuple[Array, Array]:
    """The queries, which are the first tokens', and all keys under the encoding's rotation."""
    if positional is None:
        return q, k
    positions = positions_in(context)
    return positional(q, k, positions.first(q.shape[1]), positions)


def positions_in(context: Context) -> Positions:
    """The positions, which a layer with an encoding must have."""
    if context.positions is None:
        raise UsageError("This layer has an encoding, so it needs the tokens' positions: layer(x, positions).")
    return context.positions


def head_width(embed_dim: int, num_heads: int) -> int:
    """The channels in one head."""
    if num_heads < 1 or embed_dim % num_heads:
        raise UsageError(f"num_heads={num_heads} must divide embed_dim={embed_dim}. Change one of them.")
    return embed_dim // num_heads


def reading_order(context: Context, tokens: int, *, middle: bool) -> tuple[Reorder, Reorder, Bool[Array, "b t"] | None]:
    """Functions that put tokens into reading order and back, and the mask in that order.

    A class token at the front would see nothing in a forward scan, so the prefix moves behind the real tokens or
    into their `middle`. Padding moves to the end, where it separates no neighbours.
    """
    prefix, mask = context.prefix, context.mask
    if mask is None:
        before = (tokens - prefix) // 2 if middle else tokens - prefix

        def rolled(shift: int) -> Reorder:
            end = prefix + before
            return lambda x: jnp.concatenate([jnp.roll(x[:, :end], shift, 1), x[:, end:]], 1) if prefix else x

        return rolled(-prefix), rolled(prefix), None
    leading = (np.arange(tokens) < prefix)[None]
    rank = jnp.cumsum(mask & ~leading, axis=1)
    place = rank[:, -1:] // 2 if middle else rank[:, -1:]
    order = jnp.argsort(jnp.where(leading, 2 * place + 1, jnp.where(mask, 2 * rank, 2 * tokens + 2)), axis=1)

    def taken(indices: Array) -> Reorder:
        return lambda x: x[jnp.arange(len(x))[:, None], indices]

    return taken(order), taken(jnp.argsort(order, axis=1)), taken(order)(mask)
