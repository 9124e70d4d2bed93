"""The channel mixers, by name."""

from rpe_jax.nn.channel_mixers.gr_kan import GRKANFeedForward
from rpe_jax.nn.channel_mixers.kan import KANFeedForward
from rpe_jax.nn.channel_mixers.mlp import MLP, ConvMLP, SwiGLU
from rpe_jax.nn.mixer import ChannelMixer

CHANNEL_MIXERS: dict[str, type[ChannelMixer]] = {
    "mlp": MLP,
    "conv-mlp": ConvMLP,
    "swiglu": SwiGLU,
    "kan": KANFeedForward,
    "gr-kan": GRKANFeedForward,
    "none": ChannelMixer,  # the block then has no second half
}
