"""The token mixers, by name."""

from rpe_jax.nn.mixer import TokenMixer
from rpe_jax.nn.token_mixers.elfatt import EfficientLinearAttention
from rpe_jax.nn.token_mixers.fourier import FourierAttention, FourierMixing
from rpe_jax.nn.token_mixers.linear import GatedLinearAttention, LinearAttention
from rpe_jax.nn.token_mixers.mamba import BidirectionalMamba, SelectiveScan
from rpe_jax.nn.token_mixers.softmax import HybridAttention, KANAttention, MultiHeadSelfAttention

TOKEN_MIXERS: dict[str, type[TokenMixer]] = {
    "softmax": MultiHeadSelfAttention,
    "fourier": FourierAttention,
    "fnet": FourierMixing,
    "linear": LinearAttention,
    "elfatt": EfficientLinearAttention,
    "gla": GatedLinearAttention,
    "mamba": BidirectionalMamba,
    "selective-scan": SelectiveScan,
    "kan": KANAttention,
    "hybrid": HybridAttention,
}
