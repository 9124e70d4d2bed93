"""What `rpe_jax.nn` offers besides the adapters. It imports this file when one of these names is first used."""

# ruff: noqa: F401

from rpe_jax.nn.architectures import (
    ARCHITECTURES,
    CNNTransformerHybrid,
    ExperimentalVisionTransformer,
    Options,
    VisionMambaBackbone,
    architecture_options,
    create_experimental_vit,
)
from rpe_jax.nn.block import FNetBlock, TransformerEncoderBlock
from rpe_jax.nn.config import ModelConfig, with_listed_depth
from rpe_jax.nn.conversion import (
    Path,
    add_depth,
    add_encoding,
    convert_to_kat,
    set_weights,
    weights_of,
    with_encoding,
    without_table,
)
from rpe_jax.nn.kan import GRKAN, KANLinear, RationalFunction, SineKAN, rational_functions
from rpe_jax.nn.language import ContextScaling, Sampling, for_context, sample_ids
from rpe_jax.nn.mixer import TokenMixer
from rpe_jax.nn.model import VisionTransformer
from rpe_jax.nn.neighbourhood import Neighbourhood, require_constraint
from rpe_jax.nn.stem_layers import ConvStem, PatchEmbedding
from rpe_jax.nn.stems import Placement, takes_depth
from rpe_jax.nn.token_mixers.elfatt import EfficientLinearAttention
from rpe_jax.nn.token_mixers.fourier import FourierAttention
from rpe_jax.nn.token_mixers.linear import GatedLinearAttention, LinearAttention
from rpe_jax.nn.token_mixers.mamba import BidirectionalMamba, SelectiveScan
from rpe_jax.nn.token_mixers.softmax import HybridAttention, KANAttention, MultiHeadSelfAttention
