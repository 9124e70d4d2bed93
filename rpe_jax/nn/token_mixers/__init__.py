"""The token mixers, by name."""

from rpe_jax.nn.mixer import TokenMixer
from rpe_jax.nn.token_mixers.softmax import MultiHeadSelfAttention

TOKEN_MIXERS: dict[str, type[TokenMixer]] = {"softmax": MultiHeadSelfAttention}
