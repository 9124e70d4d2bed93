"""The channel mixers, by name."""

from rpe_jax.nn.channel_mixers.mlp import MLP
from rpe_jax.nn.mixer import ChannelMixer

CHANNEL_MIXERS: dict[str, type[ChannelMixer]] = {"mlp": MLP}
