"""The pre-norm transformer block, with one slot for a token mixer and one for a channel mixer."""

from typing import Any

from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.functional.positions import PositionsLike
from rpe_jax.nn.channel_mixers import CHANNEL_MIXERS
from rpe_jax.nn.context import Context
from rpe_jax.nn.layers import LayerNorm
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers import TOKEN_MIXERS


class TransformerEncoderBlock(nnx.Module):
    """x += token_mixer(norm(x)), then x += channel_mixer(norm(x)).

    Args:
        embed_dim: channels in a token.
        num_heads: attention heads.
        mlp_ratio: the channel mixer's hidden width over `embed_dim`.
        token_mixer: the name of the first slot's mixer.
        channel_mixer: the name of the second slot's mixer.
        positional: this layer's encoding.
        dropout: the rate on each mixer's output and on the hidden channels.
        stochastic_depth: the rate at which an example skips a mixer.
        norm_epsilon: added to the variance in each norm.
        dtype: of the matrix products. Parameters, norms and the residual stream stay in float32.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        mlp_ratio: float = 4.0,
        token_mixer: str = "softmax",
        channel_mixer: str = "mlp",
        positional: PositionalModule | None = None,
        dropout: float = 0.0,
        stochastic_depth: float = 0.0,
        norm_epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice("token mixer", token_mixer, TOKEN_MIXERS)
        require_choice("channel mixer", channel_mixer, CHANNEL_MIXERS)
        make_token_mixer: Any = TOKEN_MIXERS[token_mixer]
        make_channel_mixer: Any = CHANNEL_MIXERS[channel_mixer]
        hidden = max(1, round(mlp_ratio * embed_dim))
        self.token_norm = LayerNorm(embed_dim, epsilon=norm_epsilon)
        self.token_mixer = make_token_mixer(embed_dim, num_heads, positional=positional, dtype=dtype, rngs=rngs)
        self.channel_norm = LayerNorm(embed_dim, epsilon=norm_epsilon)
        self.channel_mixer = make_channel_mixer(embed_dim, hidden, dropout=dropout, dtype=dtype, rngs=rngs)
        self.dropout, self.stochastic_depth = dropout, stochastic_depth
        self.deterministic = False
        require_rates(dropout=dropout, stochastic_depth=stochastic_depth)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        positions: PositionsLike | None = None,
        *,
        mask: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "batch tokens width"]:
        """Apply the block. `mask` is False at padding. Dropout needs a `key`, until `eval()` switches it off."""
        if key is None and not self.deterministic and (self.dropout or self.stochastic_depth):
            raise UsageError("This block has dropout. Pass key=jax.random.key(step) to train, or call eval() first.")
        return self.apply(x, Context.of(x, positions, mask, None if self.deterministic else key), x.shape[1])

    def apply(
        self, x: Float[Array, "batch tokens width"], context: Context, keep: int
    ) -> Float[Array, "batch keep width"]:
        """The outputs of the first `keep` tokens, without the work that only the others need."""
        needed = keep if self.channel_mixer.tokenwise else x.shape[1]
        change = self.token_mixer.mix(self.token_norm(x), context.branch(0), needed)
        x = x[:, :needed] + self._dropped(change, context.branch(1))
        change = self.channel_mixer.mix(self.channel_norm(x), context.branch(2))
        return (x + self._dropped(change, context.branch(3)))[:, :keep]

    def _dropped(self, change: Array, context: Context) -> Array:
        change = context.branch(0).dropout(change, self.dropout)
        return context.branch(1).dropout(change, self.stochastic_depth, whole_examples=True)


def require_rates(**rates: float) -> None:
    """Refuse a probability outside [0, 1)."""
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise UsageError(f"{name} must be at least 0 and below 1, got {rate}.")
