"""The channel mixers: the transformer's MLP, its gated and convolutional relatives, and Kolmogorov-Arnold layers."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax.functional import Form, require_groups
from rpe_jax.nn.context import Context
from rpe_jax.nn.kan import GRKAN, Basis, Share, Start, WeightInit, kan_layer
from rpe_jax.nn.layers import Dense, DepthwiseConv, gelu
from rpe_jax.nn.mixer import ChannelMixer, Tokens


class MLP(ChannelMixer):
    """Dense, GELU, dropout, dense."""

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        *,
        activation: Literal["gelu", "gelu-tanh"] = "gelu",
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.up = Dense(embed_dim, hidden_dim, dtype=dtype, rngs=rngs)
        self.down = Dense(hidden_dim, embed_dim, dtype=dtype, rngs=rngs)
        self.activation, self.dropout = activation, dropout

    def mix(self, x: Tokens, context: Context) -> Tokens:
        activation = gelu if self.activation == "gelu" else jax.nn.gelu
        return self.down(context.dropout(activation(self._hidden(x, context)), self.dropout))

    def _hidden(self, x: Array, context: Context) -> Array:
        return self.up(x)


class ConvMLP(MLP):
    """The MLP with a depthwise convolution of the patches before its GELU. A class token skips that."""

    tokenwise = False

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        *,
        kernel_size: int = 3,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(embed_dim, hidden_dim, dropout=dropout, dtype=dtype, rngs=rngs)
        self.convolution = DepthwiseConv(hidden_dim, kernel_size, rngs=rngs)

    def _hidden(self, x: Array, context: Context) -> Array:
        return jnp.concatenate(self.convolution.on_patches(self.up(x), context, "conv-mlp"), axis=1)


class SwiGLU(ChannelMixer):
    """down(silu(gate(x)) * up(x)), without biases unless `bias` is set.

    Unless `hidden` gives its width, it is two thirds as wide as the MLP that it replaces. From 256 channels on, that is
    rounded up to a multiple of 256.
    """

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        *,
        hidden: int | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_at_least(1, hidden=hidden)
        if hidden is None:
            hidden = max(1, 2 * hidden_dim // 3)
            hidden += -hidden % (256 if hidden >= 256 else 8)
        self.gate = Dense(embed_dim, hidden, use_bias=bias, dtype=dtype, rngs=rngs)
        self.up = Dense(embed_dim, hidden, use_bias=bias, dtype=dtype, rngs=rngs)
        self.down = Dense(hidden, embed_dim, use_bias=bias, dtype=dtype, rngs=rngs)
        self.dropout = dropout

    def mix(self, x: Tokens, context: Context) -> Tokens:
        return self.down(context.dropout(jax.nn.silu(self.gate(x)) * self.up(x), self.dropout))


class KANFeedForward(ChannelMixer):
    """A `KANLinear` or `SineKAN` layer, an optional GELU, dropout, and another such layer."""

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        *,
        basis: Basis = "spline",
        grid_size: int | None = None,
        spline_order: int | None = None,
        grid_range: tuple[float, float] | None = None,
        activation: Literal["gelu"] | None = None,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        options = {"grid_size": grid_size, "spline_order": spline_order, "grid_range": grid_range}
        self.up = kan_layer(basis, embed_dim, hidden_dim, dtype, rngs, **options)
        self.down = kan_layer(basis, hidden_dim, embed_dim, dtype, rngs, **options)
        self.activation, self.dropout = activation, dropout

    def mix(self, x: Tokens, context: Context) -> Tokens:
        hidden = gelu(self.up(x)) if self.activation else self.up(x)
        return self.down(context.dropout(hidden, self.dropout))


class GRKANFeedForward(ChannelMixer):
    """Two `GRKAN` layers, with dropout after each function. With `layers=1`, one layer as wide as the tokens.

    `init` starts the last layer's function, and `first_init` that of the first of two.
    """

    def __init__(
        self,
        embed_dim: int,
        hidden_dim: int,
        *,
        groups: int = 8,
        order: tuple[int, int] = (5, 4),
        denominator: Form = "abs_sum",
        share: Share = "numerator",
        init: Start = "swish",
        first_init: Start = "identity",
        weight_init: WeightInit = "variance-preserving",
        layers: int = 2,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if layers not in (1, 2):
            raise UsageError(f"layers must be 1 or 2, got {layers}.")
        if layers == 1 and first_init != "identity":
            raise UsageError("first_init is for the first of two layers. With layers=1, set init.")
        require_groups(embed_dim, groups)
        require_groups(hidden_dim if layers == 2 else embed_dim, groups, "hidden width")
        layer = functools.partial(
            GRKAN, groups=groups, order=order, denominator=denominator, share=share, weight_init=weight_init
        )
        self.up = layer(embed_dim, hidden_dim, init=first_init, dtype=dtype, rngs=rngs) if layers == 2 else None
        self.down = layer(hidden_dim if layers == 2 else embed_dim, embed_dim, init=init, dtype=dtype, rngs=rngs)
        self.dropout = dropout

    def mix(self, x: Tokens, context: Context) -> Tokens:
        for index, layer in enumerate(filter(None, (self.up, self.down))):
            x = layer.dense(context.branch(index).dropout(layer.function(x), self.dropout))
        return x


CHANNEL_MIXERS: dict[str, type[ChannelMixer]] = {
    "mlp": MLP,
    "conv-mlp": ConvMLP,
    "swiglu": SwiGLU,
    "kan": KANFeedForward,
    "gr-kan": GRKANFeedForward,
    "none": ChannelMixer,  # the block then has no second half
}
