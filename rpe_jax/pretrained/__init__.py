"""ViT, DeiT and DINO checkpoints of Transformers and timm as a `VisionTransformer`, without PyTorch.

It needs the hub extra.
"""

from rpe_jax.pretrained.loading import OPTIONS as OPTIONS
from rpe_jax.pretrained.loading import PretrainedInfo, load_pretrained, pretrained_info
from rpe_jax.pretrained.loading import adapted_config as adapted_config
from rpe_jax.pretrained.loading import fill_weights as fill_weights
from rpe_jax.pretrained.loading import require_trainable as require_trainable
from rpe_jax.pretrained.loading import with_guessed_normalisation as with_guessed_normalisation

__all__ = ["PretrainedInfo", "load_pretrained", "pretrained_info"]
