"""ELFATT: global linear heads beside local softmax heads."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax._sizes import Size, patchify, unpatchify
from rpe_jax.encodings import NoEncoding
from rpe_jax.functional import at_least_float32
from rpe_jax.functional.attention import Options, front
from rpe_jax.nn.context import Context
from rpe_jax.nn.layers import Dense, DepthwiseConv
from rpe_jax.nn.mixer import Kept, Tokens
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers.base import HeadedMixer, positions_in, rotated
from rpe_jax.nn.token_mixers.linear import summarised


def _partition(
    x: Shaped[Array, "batch patches *rest"], grid: Size, window: Size, mode: str = "constant"
) -> Shaped[Array, "batch windows area *rest"]:
    """Cut a grid into windows of one size. Those at the far edges are padded."""
    extra = [(0, -side % size) for side, size in zip(grid, window, strict=True)]
    padded = jnp.pad(x.reshape(len(x), *grid, -1), [(0, 0), *extra, (0, 0)], mode)
    return patchify(padded, window).reshape(len(x), -1, math.prod(window), *x.shape[2:])


def _merge(x: Array, batch: int, grid: Size, window: Size) -> Float[Array, "batch patches channels"]:
    padded = [side + -side % size for side, size in zip(grid, window, strict=True)]
    x = unpatchify(x.reshape(batch, -1, math.prod(x.shape[1:])), padded, window)
    return x[:, : grid[0], : grid[1]].reshape(batch, math.prod(grid), -1)


class EfficientLinearAttention(HeadedMixer):
    """The first heads attend within windows. The others are global: softmax(q) (softmax over tokens(k)^T v).

    Both add a depthwise convolution of their values, which stops at a window's edge in the local heads. A rotation
    follows the global heads' softmaxes, and a bias reaches the local heads alone. There a class token reads all tokens,
    and no patch reads it. The layer needs the patches' grid, as in `layer(x, Positions.for_grid(height, width))`.

    Args:
        window: a window's side, clipped to the grid.
        global_heads: by default half of the heads, rounded down.

    Source: Wu et al., ELFATT, arXiv 2501.06098.
    """

    hooks = frozenset({"rotate", "bias"})
    non_causal_reason = "its global heads and its convolutions read the tokens on both sides"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        window: int = 7,
        global_heads: int | None = None,
        positional: PositionalModule | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_at_least(1, window=window)
        self._set_heads(embed_dim, num_heads, positional)
        global_heads = num_heads // 2 if global_heads is None else global_heads
        self.window, self.local_heads = window, num_heads - global_heads
        if not 0 < global_heads < num_heads:
            raise UsageError(
                f"elfatt needs a global head and a local one, but {global_heads} of {num_heads} would be global. "
                "Give num_heads of at least 2, and global_heads between 0 and that."
            )
        self._set_projections(lambda: Dense(embed_dim, embed_dim, dtype=dtype, rngs=rngs))
        self.global_convolution = DepthwiseConv(global_heads * self.head_dim, rngs=rngs)
        self.local_convolution = DepthwiseConv(self.local_heads * self.head_dim, rngs=rngs)

    def mix(self, x: Tokens, context: Context, keep: int) -> Kept:
        x, split, positional = context.without_padding(x), self.local_heads, self.positional or context.positional
        q, k, v = (at_least_float32(self._heads(layer(x))) for layer in (self.query, self.key, self.value))
        v, real = context.without_padding(v), None if context.mask is None else context.mask[..., None, None]
        q = jnp.concatenate([q[:, :, :split], jax.nn.softmax(q[:, :, split:])], axis=2)
        k = jnp.concatenate([k[:, :, :split], jax.nn.softmax(k[:, :, split:], axis=1, where=real)], axis=2)
        q, k = rotated(positional, q, k, context)

        far = summarised(q[:, :, split:], k[:, :, split:], v[:, :, split:]).reshape(*x.shape[:2], -1)
        prefix, near = self.global_convolution.on_patches(v[:, :, split:].reshape(far.shape), context, "elfatt")
        far += jnp.concatenate([jnp.zeros_like(prefix), near], axis=1)
        biased = positional if positional is not None and "bias" in positional.encoding.hooks else None
        local = [self._in_windows(q, k, v, biased, context)] if keep > prefix.shape[1] else []
        if prefix.shape[1]:
            q = q[:, : prefix.shape[1]]
            bias = biased and biased.bias(q, positions_in(context).first(q.shape[1]), positions_in(context))
            local.insert(0, self._local_heads(q, k, v, bias, context.mask))
        return self.output(jnp.concatenate([jnp.concatenate(local, axis=1)[:, :keep], far[:, :keep]], axis=-1))

    def _local_heads(self, q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None) -> Array:
        q, k, v = (each[:, :, : self.local_heads] for each in (q, k, v))
        if bias is not None:
            bias = jnp.expand_dims(bias, range(4 - bias.ndim))
            bias = bias[:, : self.local_heads]  # under ALiBi, the steepest slopes
        inputs = front.Inputs({}, q, k, v, None, Options(mask=mask, pair_bias=bias))
        return front.attend(NoEncoding(), inputs).output.reshape(*q.shape[:2], -1)

    def _in_windows(self, q: Array, k: Array, v: Array, biased: PositionalModule | None, context: Context) -> Array:
        batch, (prefix, grid) = len(q), context.patches(q.shape[1], "elfatt")
        height, width = (min(side, self.window) for side in grid)
        window = height, width
        q, k, v = (_partition(each[:, prefix:], grid, window) for each in (q, k, v))
        bias = mask = None
        if biased is not None:
            positions = positions_in(context)
            places = positions.values[..., prefix:, :]
            places = _partition(places if places.ndim == 3 else places[None], grid, window, "edge")
            if (bias := biased.bias(q, dataclasses.replace(positions, values=places, prefix=0))) is not None:
                bias = jnp.broadcast_to(bias, (*q.shape[:2], *bias.shape[-3:])).reshape(-1, *bias.shape[-3:])
        if context.mask is not None or grid[0] % height or grid[1] % width:
            real = jnp.ones((batch, math.prod(grid)), bool) if context.mask is None else context.mask[:, prefix:]
            mask = _partition(real, grid, window).reshape(-1, height * width)
        q, k, v = (each.reshape(-1, *each.shape[2:]) for each in (q, k, v))
        mixed = self._local_heads(q, k, v, bias, mask)
        near = self.local_convolution(v[:, :, : self.local_heads].reshape(len(v), height, width, -1))
        return _merge(mixed + near.reshape(mixed.shape), batch, grid, window)
