"""From the dictionary in a Hugging Face config.json to one layer's encoding, for each value of `rope_type`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rpe_jax._errors import UsageError, UsageWarning, require_at_least, require_choice
from rpe_jax._fields import checked_value
from rpe_jax.encodings.composition import join
from rpe_jax.encodings.interface import Dims, Encoding, NoEncoding
from rpe_jax.encodings.porting.families import Family
from rpe_jax.encodings.porting.layer import Layer, Settings, refuse_unread_keys, rotary_settings
from rpe_jax.encodings.porting.model_types import family_of, text_config_of
from rpe_jax.encodings.rotary.rope import RoPE
from rpe_jax.encodings.rotary.scaling import yarn_gain
from rpe_jax.functional import LAYOUTS, Layout

_MOST_LAYERS_COMPARED = 256
Options = dict[str, Any]


def from_transformers(
    config: Mapping[str, Any], *, layer: int | None = None, length: int | None = None, layout: Layout | None = None
) -> tuple[Encoding, Dims]:
    """Return the positional encoding and the sizes of one attention layer of a Hugging Face checkpoint.

    The encoding takes the checkpoint's own queries and keys, with no channels reordered, and gives the logits that
    Transformers gives. Neither PyTorch nor Transformers is needed. docs/porting.md lists the families.

    Args:
        config: the dictionary in `config.json`, with `rope_scaling` or with `rope_parameters`. Of a multimodal model,
            the text model is read.
        layer: the layer's number, from 0. Some models change their base from layer to layer, or leave layers unrotated.
            Those need it.
        length: the longest position plus one, which `dynamic` and `longrope` depend on. None takes it from the
            positions of each call, as Transformers does. A cache of rotated keys needs it beyond the trained length.
            So do the few models that scale their queries at distant positions.
        layout: "half" or "interleaved", for a model that Transformers lacks or for weights that you have reordered.

    Returns:
        An ordinary encoding, which is `none` for a layer that rotates nothing, and the `Dims` for its `init_attention`.

    Raises:
        UsageError: for a model type that is refused, an unknown one without `layout`, an unknown kind or rotary key,
            or layers that differ without `layer`.

    Example:
        >>> enc, dims = from_transformers({"model_type": "mistral", "rope_theta": 1e6})
        >>> str(enc), dims.kv_heads
        ('rope(layout=half,base=1000000.0)', 8)
    """
    layer = checked_value("layer", layer, int | None)
    length = checked_value("length", length, int | None)
    require_at_least(0, layer=layer)
    require_at_least(1, length=length)
    if layout is not None:
        require_choice("layout", layout, LAYOUTS)

    text_config = text_config_of(config)
    family = family_of(text_config, layout)
    settings = Settings(_with_defaults(text_config, family), "the config")
    settings.skip(*family.defaults)
    found = _read_layer(settings, family, layer or 0, length)
    refuse_unread_keys(settings)
    if layer is None:
        _require_equal_layers(settings, family, found)
    if found.rope is None:
        return join([found.bias, NoEncoding(attention_scale=found.options.get("attention_scale"))]), found.dims

    options = _rope_options(found, settings, family) | found.options
    if layout is not None:
        options["layout"] = layout
    if options.get("section_order") == "interleaved":
        pairs = (options.get("rotary_dim") or found.dims.head_dim) // 2
        options["sections"] = _fitted_sections(options["sections"], pairs)
    encoding = RoPE(**options)
    _require_fit(encoding, found.dims)
    return encoding, found.dims


class RopeSource(NamedTuple):
    """What a kind reads: the layer's rotary settings, the whole config, and the caller's `length`."""

    rope: Settings
    config: Settings
    length: int | None

    @property
    def longest(self) -> int:
        """The longest input that the model is meant for."""
        return self.config.require("max_position_embeddings", int)

    @property
    def trained_length(self) -> int:
        """The length before scaling. Phi-3 keeps it beside the rotary settings, and that place wins."""
        key = "original_max_position_embeddings"
        return self.config.get(key, int) or self.rope.get(key, int) or self.longest

    @property
    def stretch(self) -> float:
        """The factor, for the kinds that can do without the key."""
        return self.rope.get("factor", float) or self.longest / self.trained_length


def _dynamic(source: RopeSource) -> Options:
    factor = source.rope.require("factor", float)
    return {"factor": factor, "trained_length": source.longest, "length": source.length}


def _yarn(source: RopeSource) -> Options:
    rope = source.rope
    factor = source.stretch
    gain = yarn_gain(factor)
    mscale = rope.get("mscale", float)
    mscale_all_dim = rope.get("mscale_all_dim", float)
    if mscale and mscale_all_dim:
        gain = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    options = {"factor": factor, "trained_length": source.trained_length}
    options["gain"] = rope.get("attention_factor", float, gain)
    turns = (rope.get("beta_slow", float) or 1, rope.get("beta_fast", float) or 32)
    if turns != (1, 32):
        options["turns"] = turns
    if not rope.get("truncate", bool, True):
        options["truncate"] = False
    return options


def _llama3(source: RopeSource) -> Options:
    rope = source.rope
    return {
        "factor": rope.require("factor", float),
        "trained_length": source.trained_length,
        "turns": (rope.require("low_freq_factor", float), rope.require("high_freq_factor", float)),
    }


def _longrope(source: RopeSource) -> Options:
    rope = source.rope
    options = {
        "short_factors": rope.require("short_factor", tuple[float, ...]),
        "long_factors": rope.require("long_factor", tuple[float, ...]),
        "trained_length": source.trained_length,
        "length": source.length,
        "gain": rope.get("attention_factor", float),
    }
    rope.skip("factor")  # it only sets the gain
    if options["gain"] is None and source.stretch > 1:
        options["factor"] = source.stretch
    return options


def _proportional(source: RopeSource) -> Options:
    """The share chooses among the whole head's inverse frequencies, and not the channels that they cover."""
    proportion = source.rope.get("partial_rotary_factor", float, 1.0)
    return {"proportion": proportion, "factor": source.rope.get("factor", float)}


KINDS: dict[str, Callable[[RopeSource], Options]] = {
    "default": lambda source: {},
    "linear": lambda source: {"factor": source.rope.require("factor", float)},
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}


def _with_defaults(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Return the config under the common names, with the family's value for each key that it leaves out."""
    merged = {**family.defaults, **config}
    for common, own in family.keys.items():
        value = merged.pop(own, None)
        if value is None:
            continue
        if config.get(common) not in (None, value):
            raise UsageError(f"This family reads {own}, which is {value}, but {common} is {config[common]}. Set {own}.")
        merged[common] = value
    for key in ("rope_parameters", "partial_rotary_factor"):  # for these, a null also means the default
        if merged.get(key) is None:
            merged[key] = family.defaults.get(key)
    return merged


def _require_equal_layers(config: Settings, family: Family, first: Layer) -> None:
    layers = config.get("num_hidden_layers", int) or len(config.get("layer_types", tuple[str, ...], ()))
    for index in range(1, min(layers, _MOST_LAYERS_COMPARED)):
        if _read_layer(config, family, index, first.length) != first:
            raise UsageError(
                f"This model's layers differ: layer {index} has another encoding than layer 0. Call from_transformers "
                "for each layer, with layer=0, layer=1 and so on."
            )


def _read_layer(config: Settings, family: Family, index: int, length: int | None) -> Layer:
    layers = config.get("num_hidden_layers", int)
    if layers is not None and index >= layers:
        raise UsageError(f"layer must be below the model's {layers} layers, got {index}.")
    width = config.require("hidden_size", int)
    heads = config.require("num_attention_heads", int)
    head_dim = config.get("head_dim", int) or width // heads
    dims = Dims(heads, head_dim, width=width, kv_heads=config.get("num_key_value_heads", int))
    newer = config.get("rope_parameters", dict, {})
    rope = rotary_settings(config, config.get("rope_scaling", dict) or newer)
    layer = Layer(index, length, config.for_layer("layer_types", str, index), dims, rope)
    for rule in family.rules:
        rule(layer, config)
    if not layer.has_attention:
        layer.rope = None
    if config.for_layer("no_rope_layers", int | bool, index) == 0 and layer.rope is not None:
        raise UsageError(f"Transformers ignores no_rope_layers in this family, and rotates layer {index}. Remove it.")
    return layer


def _rope_options(layer: Layer, config: Settings, family: Family) -> Options:
    rope = layer.settings
    kind = layer.kind
    require_choice("rope_type", kind, KINDS)
    options = KINDS[kind](RopeSource(rope, config, layer.length))
    options["scaling"] = None if kind == "default" else kind
    options["layout"] = family.layout
    options["base"] = rope.require("rope_theta", float)
    if kind != "proportional":
        options["rotary_dim"] = _rotary_dim(rope, family, kind, layer.dims.head_dim)
    rope.skip("rope_type", "type", "original_max_position_embeddings")
    if rope.unread():
        raise UsageError(
            f"Unknown key {', '.join(rope.unread())} in the rotary settings of the kind {kind!r}. It may change the "
            "logits in the model's own code. If you know that it does not, remove it from the config."
        )
    return options


def _rotary_dim(rope: Settings, family: Family, kind: str, head_dim: int) -> int | None:
    share = rope.get("partial_rotary_factor", float, 1.0)
    if share == 1:
        return None
    if kind == "default" and "partial_rotary_factor" not in family.defaults:
        message = f"Transformers ignores partial_rotary_factor={share} in this family, so the whole head rotates."
        warnings.warn(message, UsageWarning, stacklevel=4)
        return None
    channels = int(head_dim * share)
    if channels % 2 or not 0 < channels <= head_dim:
        raise UsageError(
            f"partial_rotary_factor={share} gives {channels} of a head's {head_dim} channels. They rotate in pairs, so "
            "that must be an even number, and at most the whole head."
        )
    return channels


def _fitted_sections(sections: tuple[int, ...], pairs: int) -> tuple[int, ...]:
    """Interleaved sections need not add up in Transformers: the first coordinate takes the pairs that others leave."""
    if sum(sections) == pairs:
        return sections
    coords = len(sections)
    others = [len(range(pairs)[axis : coords * sections[axis] : coords]) for axis in range(1, coords)]
    return (pairs - sum(others), *others)


@functools.lru_cache(256)  # the check traces the encoding, which most of a model's layers share
def _require_fit(encoding: RoPE, dims: Dims) -> None:
    encoding._require_fit({"dims": dims})
