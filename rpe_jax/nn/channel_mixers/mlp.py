"""The transformer's usual channel mixer."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax.nn.context import Context
from rpe_jax.nn.layers import Dense, gelu
from rpe_jax.nn.mixer import ChannelMixer


class MLP(ChannelMixer):
    """Dense, exact GELU, dropout, dense."""

    def __init__(
        self, embed_dim: int, hidden_dim: int, *, dropout: float = 0.0, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.up = Dense(embed_dim, hidden_dim, dtype=dtype, rngs=rngs)
        self.down = Dense(hidden_dim, embed_dim, dtype=dtype, rngs=rngs)
        self.dropout = dropout

    def mix(self, x: Float[Array, "batch tokens width"], context: Context) -> Float[Array, "batch tokens width"]:
        return self.down(context.dropout(gelu(self.up(x)), self.dropout))
