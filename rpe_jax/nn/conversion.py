"""Other models made from a trained one, which start with its outputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rpe_jax._errors import UsageError
from rpe_jax.encodings.spec import format_part
from rpe_jax.nn.config import ModelConfig
from rpe_jax.nn.model import VisionTransformer

Path = tuple[Any, ...]


def convert_to_kat(model: VisionTransformer, **options: Any) -> VisionTransformer:
    """A KAT with a copy of this model's weights, and nearly its outputs.

    Each `mlp` becomes a `gr-kan` whose first function is the identity, and whose second is fitted to the GELU between
    -3 and 3. Keywords are `groups`, `order`, `denominator` and `share`, as for `RationalFunction`.

    Example:
        >>> vit = VisionTransformer(img_size=8, num_classes=2, embed_dim=8, depth=1, rngs=nnx.Rngs(0))
        >>> convert_to_kat(vit, groups=4).config.channel_mixer
        'gr-kan(groups=4,init=gelu)'
    """
    if unknown := options.keys() - {"groups", "order", "denominator", "share"}:
        raise UsageError(f"convert_to_kat takes groups, order, denominator and share, not {min(unknown)}.")
    mixers = [mixer for _, mixer in require_model(model).config.blocks]
    if not any(mixer.name == "mlp" for mixer in mixers):
        raise UsageError(f"Only an mlp can become a gr-kan, and this model has {model.config.channel_mixer}.")
    spec = format_part("gr-kan", options | {"init": "gelu"})
    config = dataclasses.replace(model.config, channel_mixer=[spec if m.name == "mlp" else str(m) for m in mixers])

    def moved(path: Path) -> Path:
        in_mlp = path[2:3] == ("channel_mixer",) and mixers[path[1]].name == "mlp"
        return (*path[:-1], "dense", path[-1]) if in_mlp else path

    return rebuilt(model, config, {moved(path): value for path, value in weights_of(model).items()})


def require_model(model: VisionTransformer) -> VisionTransformer:
    if not isinstance(model, VisionTransformer):
        raise UsageError(f"model must be a VisionTransformer, as load_model returns; got a {type(model).__name__}.")
    return model


def weights_of(model: nnx.Module) -> dict[Path, jax.Array]:
    """The parameters, by path."""
    return {path: variable[...] for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def rebuilt(like: VisionTransformer, config: ModelConfig, weights: dict[Path, Any]) -> VisionTransformer:
    """A model in the mode of `like`, with copies of these weights, and starting values for its others."""
    model = VisionTransformer(config, rngs=nnx.Rngs(0))
    variables = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    for path, value in weights.items():
        if path not in variables or variables[path].shape != value.shape:
            raise UsageError(
                f"The weight {'.'.join(map(str, path))} is not one that this model's options make. Convert the model "
                "as it was built or loaded, before any folding."
            )
        variables[path][...] = jnp.array(value)
    if like.deterministic:
        model.eval()
    model.rescales = like.rescales
    return model
