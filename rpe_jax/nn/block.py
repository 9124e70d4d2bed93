"""The pre-norm transformer block, and the specs, such as `gla(causal=true)`, of the mixers in its two slots."""

import dataclasses
import functools
import inspect
from typing import Any, Generic, TypeVar, get_args

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_choice, unknown_name
from rpe_jax._fields import checked_value
from rpe_jax.encodings import format_part, parse_spec
from rpe_jax.functional import PositionsLike
from rpe_jax.nn.channel_mixers import CHANNEL_MIXERS
from rpe_jax.nn.context import Context, Cursor, DropoutKey
from rpe_jax.nn.layers import NORMS
from rpe_jax.nn.mixer import ChannelMixer, TokenMixer, takes_empty_batch
from rpe_jax.nn.positional import PositionalModule
from rpe_jax.nn.token_mixers import TOKEN_MIXERS

Mixer = TypeVar("Mixer")
# A block passes those of these that a mixer's constructor has. A spec sets the others.
_SUPPLIED = ("embed_dim", "num_heads", "hidden_dim", "depth", "positional", "dropout", "dtype", "rngs")


@dataclasses.dataclass(frozen=True)
class MixerSpec(Generic[Mixer]):
    """The mixer that fills one slot of a block."""

    name: str
    cls: type[Mixer]
    options: dict[str, Any]

    def __str__(self) -> str:
        return format_part(self.name, {key: None if value == "none" else value for key, value in self.options.items()})

    def build(self, **supplied: Any) -> Mixer:
        wanted = inspect.signature(self.cls.__init__).parameters
        if supplied.get("positional") is not None and "positional" not in wanted:
            raise UsageError(
                f"The token mixer {self.name} has no queries, keys or logits to encode. Leave positional out."
            )
        return self.cls(**{name: value for name, value in supplied.items() if name in wanted}, **self.options)


@functools.lru_cache(maxsize=256)
def token_slot(spec: str) -> MixerSpec[TokenMixer]:
    return _slot("token mixer", spec, TOKEN_MIXERS)


def causal_token_slot(spec: str) -> MixerSpec[TokenMixer]:
    """Return the form of a token mixer in which no token reads a later one, or say why it has none."""
    slot = token_slot(spec)
    if slot.cls.non_causal_reason:
        causal = [name for name, cls in TOKEN_MIXERS.items() if not cls.non_causal_reason]
        raise UsageError(
            f"The token mixer {slot.name} would see the tokens that it is to predict: {slot.cls.non_causal_reason}. "
            f"Choose from: {', '.join(causal)}."
        )
    if parse_spec(spec, "token mixer")[0].options.get("causal") is False:
        raise UsageError(f"{spec} would see the tokens that it is to predict. Leave causal=false out.")
    name = slot.cls.causal_twin or slot.name
    options = dict(slot.options)
    if "causal" in inspect.signature(TOKEN_MIXERS[name].__init__).parameters:
        options = {"causal": True} | options
    return MixerSpec(name, TOKEN_MIXERS[name], options)


@functools.lru_cache(maxsize=256)
def channel_slot(spec: str) -> MixerSpec[ChannelMixer]:
    return _slot("channel mixer", spec, CHANNEL_MIXERS)


def _slot(kind: str, spec: str, table: dict[str, type[Mixer]]) -> MixerSpec[Mixer]:
    (name, given), *others = parse_spec(spec, kind)
    if others:
        raise UsageError(f"A block has one {kind}, got {spec!r}. For several, give a list with one for each block.")
    require_choice(kind, name, table)
    parameters = inspect.signature(table[name].__init__).parameters
    known = {key: each for key, each in parameters.items() if key not in ("self", *_SUPPLIED)}
    for option in given.keys() - known.keys():
        raise unknown_name(f"{name} option", option, known) if known else UsageError(f"{name} has no options.")
    # A spec's none is None, except among choices that are words.
    given |= {key: "none" for key in given if given[key] is None and "none" in get_args(known[key].annotation)}
    values = {key: checked_value(key, given[key], each.annotation) for key, each in known.items() if key in given}
    return MixerSpec(name, table[name], {key: value for key, value in values.items() if value != known[key].default})


class TransformerEncoderBlock(nnx.Module):
    """x += token_mixer(norm(x)), then x += channel_mixer(norm(x)).

    Args:
        embed_dim: channels in a token.
        num_heads: attention heads.
        mlp_ratio: the channel mixer's hidden width over `embed_dim`.
        token_mixer: the first slot's mixer, such as "softmax" or "gla(causal=true)".
        channel_mixer: the second slot's mixer, or "none".
        positional: this layer's encoding.
        dropout: the rate on each mixer's output and on the hidden channels.
        stochastic_depth: the rate at which an example skips a mixer.
        layer_scale: the start of a learned factor for each channel of each mixer's output. By default there is none.
        norm: "layer" or "rms".
        depth: the model's blocks, for a mixer whose starting weights depend on that.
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
        layer_scale: float | None = None,
        norm: str = "layer",
        depth: int = 1,
        norm_epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice("norm", norm, NORMS)
        shared = {"embed_dim": embed_dim, "dtype": dtype, "rngs": rngs}
        first, second = token_slot(token_mixer), channel_slot(channel_mixer)
        hidden, empty = max(1, round(mlp_ratio * embed_dim)), second.name == "none"
        self.token_norm = NORMS[norm](embed_dim, epsilon=norm_epsilon)
        self.token_mixer = first.build(num_heads=num_heads, positional=positional, depth=depth, **shared)
        self.channel_norm = None if empty else NORMS[norm](embed_dim, epsilon=norm_epsilon)
        self.channel_mixer = None if empty else second.build(hidden_dim=hidden, dropout=dropout, **shared)
        self.token_scale, self.channel_scale = (
            None if layer_scale is None or absent else nnx.Param(jnp.full(embed_dim, layer_scale, jnp.float32))
            for absent in (False, empty)
        )
        self.dropout, self.stochastic_depth = dropout, stochastic_depth
        self.deterministic = False
        require_rates(dropout=dropout, stochastic_depth=stochastic_depth)

    @takes_empty_batch
    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        positions: PositionsLike | None = None,
        *,
        mask: ArrayLike | None = None,
        key: DropoutKey | None = None,
    ) -> Float[Array, "batch tokens width"]:
        """Apply the block. `mask` is False at padding. Dropout needs a `key`, until `eval()` switches it off."""
        if key is None and not self.deterministic and (self.dropout or self.stochastic_depth):
            raise UsageError("This block has dropout. Pass key=jax.random.key(step) to train, or call eval() first.")
        return self.apply(x, Context.of(x, positions, mask, None if self.deterministic else key), x.shape[1])

    def apply(
        self, x: Float[Array, "batch tokens width"], context: Context, keep: int
    ) -> Float[Array, "batch keep width"]:
        """The outputs of the first `keep` tokens, without the work that only the others need."""
        needed = keep if self.channel_mixer is None or self.channel_mixer.tokenwise else x.shape[1]
        change = self.token_mixer.mix(self.token_norm(x), context.branch(0), needed)
        return self._after_token_mixer(x[:, :needed], change, context)[:, :keep]

    def step(
        self, x: Float[Array, "batch 1 width"], state: Any, context: Context, cursor: Cursor
    ) -> tuple[Float[Array, "batch 1 width"], Any]:
        """Return a causal block's output for one more token, and its token mixer's new state."""
        change, state = self.token_mixer.step(self.token_norm(x), state, context, cursor)
        return self._after_token_mixer(x, change, context), state

    def _after_token_mixer(self, x: Array, change: Array, context: Context) -> Array:
        x = x + self._dropped(_scaled(change, self.token_scale), context.branch(1))
        if self.channel_mixer is None or self.channel_norm is None:
            return x
        change = self.channel_mixer.mix(self.channel_norm(x), context.branch(2))
        return x + self._dropped(_scaled(change, self.channel_scale), context.branch(3))

    def _dropped(self, change: Array, context: Context) -> Array:
        change = context.branch(0).dropout(change, self.dropout)
        return context.branch(1).dropout(change, self.stochastic_depth, whole_examples=True)


def _scaled(change: Array, scale: nnx.Param | None) -> Array:
    return change if scale is None else (change.reshape(-1, change.shape[-1]) * scale[...][None]).reshape(change.shape)


class FNetBlock(TransformerEncoderBlock):
    """FNet's block: y = norm(x + Re fft2(x)), then norm(y + MLP(y)), with the tanh GELU.

    With `pre_norm` it is the block of the `fnet` architecture instead: norms first, and an orthonormal transform.

    Source: Lee-Thorp et al., FNet, arXiv 2105.03824.
    """

    def __init__(
        self,
        embed_dim: int,
        *,
        mlp_ratio: float = 4.0,
        pre_norm: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            embed_dim,
            1,
            mlp_ratio=mlp_ratio,
            token_mixer="fnet" if pre_norm else "fnet(orthonormal=false)",
            channel_mixer="mlp" if pre_norm else "mlp(activation=gelu-tanh)",
            dropout=dropout,
            norm_epsilon=1e-6 if pre_norm else 1e-12,
            dtype=dtype,
            rngs=rngs,
        )
        self.pre_norm = pre_norm

    def apply(
        self, x: Float[Array, "batch tokens width"], context: Context, keep: int
    ) -> Float[Array, "batch keep width"]:
        if self.pre_norm:
            return super().apply(x, context, keep)
        assert self.channel_mixer is not None and self.channel_norm is not None
        x = self.token_norm(x[:, :keep] + self.token_mixer.mix(x, context, keep))
        return self.channel_norm(x + self._dropped(self.channel_mixer.mix(x, context.branch(2)), context.branch(3)))


def require_rates(**rates: float) -> None:
    """Refuse a probability outside [0, 1)."""
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise UsageError(f"{name} must be at least 0 and below 1, got {rate}.")
