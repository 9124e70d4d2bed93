"""A model's weights by their paths, and other models made from a trained one, which start with its outputs."""

import collections
import dataclasses
import functools
from typing import Any, get_type_hints

import jax
import jax.numpy as jnp
from flax import nnx

from rpe_jax._errors import UsageError
from rpe_jax._fields import checked_value
from rpe_jax.encodings import Encoding, encoding, format_part, join, parts_of
from rpe_jax.nn.config import ModelConfig
from rpe_jax.nn.kan import RationalFunction
from rpe_jax.nn.layers import gelu
from rpe_jax.nn.model import VisionTransformer
from rpe_jax.nn.positional import PositionalModule

Path = tuple[Any, ...]


def weights_of(model: nnx.Module) -> dict[Path, jax.Array]:
    """The parameters, by path."""
    return {path: variable[...] for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def set_weights(model: nnx.Module, weights: dict[Path, Any]) -> None:
    """Write copies of these weights into the model, and leave its others."""
    variables = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    for path, value in weights.items():
        if path not in variables or variables[path].shape != value.shape:
            raise UsageError(
                f"The weight {'.'.join(map(str, path))} is not one that this model's options make. Convert the model "
                "as it was built or loaded, before any folding."
            )
        variables[path][...] = jnp.array(value)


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
    mixers = [mixer for _, mixer in _require_model(model).config.blocks]
    if not any(mixer.name == "mlp" for mixer in mixers):
        raise UsageError(f"Only an mlp can become a gr-kan, and this model has {model.config.channel_mixer}.")
    function, x = RationalFunction(**options, init="gelu"), jnp.linspace(-3, 3, 61)[:, None]
    if (error := float(jnp.abs(function(x.repeat(function.groups, axis=1)) - gelu(x)).max())) > 0.025:
        raise UsageError(
            f"This order misses the GELU by {error:.2g}, which would change the outputs. Use (3, 2) or more."
        )
    kinds = get_type_hints(RationalFunction.__init__)
    spec = format_part(
        "gr-kan", {key: checked_value(key, options[key], kinds[key]) for key in options} | {"init": "gelu"}
    )
    config = dataclasses.replace(model.config, channel_mixer=[spec if m.name == "mlp" else str(m) for m in mixers])

    def moved(path: Path) -> Path:
        in_mlp = path[2:3] == ("channel_mixer",) and mixers[path[1]].name == "mlp"
        return (*path[:-1], "dense", path[-1]) if in_mlp else path

    set_weights(kat := rebuilt(model, config), {moved(path): value for path, value in weights_of(model).items()})
    return kat


def add_encoding(model: VisionTransformer, spec: str | Encoding, *, rngs: nnx.Rngs | None = None) -> VisionTransformer:
    """A copy of the model that also has this rotation or bias, and the same outputs.

    P = I would not be enough, since the rotation itself changes the logits. So each layer has a gate on its angles
    and its bias, which starts at 0 and is learned. The model keeps its input encoding, and is not translation
    invariant while that remains.

    Example:
        >>> vit = VisionTransformer(img_size=8, embed_dim=8, depth=1, encoding="learned", rngs=nnx.Rngs(0))
        >>> str(add_encoding(vit, "cayley").encoding)
        'learned+cayley'
    """
    config = _require_model(model).config
    added = rebuilt(model, dataclasses.replace(config, **with_encoding(config, spec)), rngs)
    set_weights(added, _renamed(weights_of(model), added))
    return added


def with_encoding(config: ModelConfig, spec: str | Encoding) -> dict[str, Any]:
    """The options that add a gated encoding. Naming the input encoding that the model has adds nothing."""
    own = encoding(config.encoding)
    tables = [each for part in parts_of(own) if part.hooks == {"embed"} for each in (part, type(part)())]
    added = join([part for part in parts_of(encoding(spec)) if part not in tables])
    if "embed" in added.hooks:
        raise UsageError(f"{added} acts on the input, so adding it would change the outputs. Add a rotation or a bias.")
    if added.hooks and own.hooks - {"embed"}:
        raise UsageError(f"This model has {own} in its attention already. An encoding is added to one that has none.")
    for mixer, _ in config.blocks if "rotate" in added.hooks else ():
        if mixer.name == "gla" or not mixer.cls.isotropic:  # one ties its decays under a rotation, and one sees P
            raise UsageError(f"A rotation would change the outputs of {mixer.name} blocks even with its gates closed.")
    if not added.hooks and added.logit_scale is None:
        return {}
    return {"encoding": join([own, added]), "gated": True}


def add_depth(model: VisionTransformer) -> VisionTransformer:
    """A copy of the model that takes depth as a last channel, and as a third coordinate of its rotation.

    The frequencies along depth start at 0, so the outputs are the same until training moves them.
    """
    config = _require_model(model).config
    if config.depth_channel or config.depth_as:
        raise UsageError("This model has a depth channel already.")
    deep = rebuilt(model, dataclasses.replace(config, depth_channel=True, in_channels=config.in_channels + 1))
    weights, shapes = weights_of(model), {path: value.shape for path, value in weights_of(deep).items()}
    closed = config.gated and not any(value for path, value in weights.items() if path[-1] == "gate")
    for path in [path for path, value in weights.items() if shapes.get(path, value.shape) != value.shape]:
        value = weights.pop(path)
        sides = list(zip(value.shape, shapes[path], strict=True))
        if not closed:  # else nothing depends on it yet, and it starts afresh
            weights[path] = jnp.pad(value, [(0, int(pair == (2, 3))) for pair in sides])
    fits = all(shapes.get(path) == value.shape for path, value in weights.items())
    if fits:
        set_weights(deep, weights)
    if not fits or not all(map(_ignores_depth, _positional(model), _positional(deep))):
        raise UsageError(
            f"A third coordinate would change what {config.encoding} does. Depth can be added to a rotation with "
            "learned frequencies, such as cayley or rope-mixed, or to an encoding whose gates are still closed."
        )
    return deep


def _positional(model: VisionTransformer) -> list[PositionalModule]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, PositionalModule)]


@jax.jit
def _ignores_depth(flat: PositionalModule, deep: PositionalModule) -> jax.Array:
    keys, dims = jax.random.split(jax.random.key(0)), flat.dims
    x, places = jax.random.normal(keys[0], (4, dims.num_heads, dims.head_dim)), jax.random.normal(keys[1], (4, 3))
    before, after = ((each(x, x, at)[0], each.bias(x, at)) for each, at in ((flat, places[:, :2]), (deep, places)))
    return jnp.stack(jax.tree.leaves(jax.tree.map(functools.partial(jnp.allclose, atol=1e-3), before, after))).all()


def without_table(model: VisionTransformer) -> VisionTransformer:
    """The model without its input encoding, once that has been faded out."""
    rest = join([part for part in parts_of(model.encoding) if "embed" not in part.hooks])
    bare = rebuilt(model, dataclasses.replace(model.config, encoding=rest, fades_table=False))
    set_weights(bare, _renamed({path: w for path, w in weights_of(model).items() if path[0] != "embedding"}, bare))
    return bare


def _require_model(model: VisionTransformer) -> VisionTransformer:
    if not isinstance(model, VisionTransformer):
        raise UsageError(f"model must be a VisionTransformer, as load_model returns; got a {type(model).__name__}.")
    return model


def rebuilt(like: VisionTransformer, config: ModelConfig, rngs: nnx.Rngs | None = None) -> VisionTransformer:
    """A model with starting weights, in the state of `like`."""
    model = VisionTransformer(config, rngs=nnx.Rngs(0) if rngs is None else rngs)
    if like.deterministic:
        model.eval()
    if model.table_weight is not None and like.table_weight is not None:
        model.table_weight[...] = like.table_weight[...]
    return model.rescaled() if like.stem_spec.rescales else model


def _renamed(weights: dict[Path, Any], model: VisionTransformer) -> dict[Path, Any]:
    """The weights under this model's names. An encoding's begin with their part's place in its chain."""

    def owner(path: Path) -> Path:
        return path[:-1] if path[-2:-1] == ("leaves",) else path

    theirs = collections.defaultdict(list)
    for path in weights_of(model):
        theirs[owner(path)].append(path)
    return {(theirs[owner(path)] or [path]).pop(0): value for path, value in weights.items()}
