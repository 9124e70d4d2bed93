"""Architectures, each a named configuration of the one model."""

from typing import Any, NamedTuple

from flax import nnx

from rpe_jax._errors import require_choice
from rpe_jax.nn.model import VisionTransformer


class Architecture(NamedTuple):
    """A description, and the `ModelConfig` options that make the architecture, its default encoding among them."""

    description: str
    options: dict[str, Any]


ARCHITECTURES = {
    "vit": Architecture("softmax attention and an MLP", {"encoding": "cayley"}),
}


def create_experimental_vit(
    architecture_type: str = "vit", *, rngs: nnx.Rngs | None = None, **options: Any
) -> VisionTransformer:
    """Build a model by its architecture's name. Keywords are `ModelConfig`'s; `rngs` defaults to seed 0.

    Example:
        >>> create_experimental_vit("vit", img_size=32, num_classes=10, embed_dim=32, depth=1).config.dims.grid
        (8, 8)
    """
    require_choice("architecture", architecture_type, ARCHITECTURES)
    options = ARCHITECTURES[architecture_type].options | options
    return VisionTransformer(rngs=nnx.Rngs(0) if rngs is None else rngs, **options)
