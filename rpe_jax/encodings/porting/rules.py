"""The ways in which a family's layers differ from Llama's. A family lists its rules, and they apply in that order."""

from rpe_jax._errors import UsageError
from rpe_jax._sizes import parse_resolution
from rpe_jax.encodings.biases import T5, ALiBi
from rpe_jax.encodings.porting.layer import Layer, Rule, Settings, refuse_unread_keys, rotary_settings
from rpe_jax.encodings.rotary.scaling import yarn_gain

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

# A layer's type, for a config without `layer_types`.


def every(period: int | str, others: str = SLIDING, *, first: bool = False) -> Rule:
    """The last, or the first, of every few layers has full attention. `period` is their number, or its key."""

    def rule(layer: Layer, config: Settings) -> None:
        if layer.type is not None:
            return
        count = config.require(period, int) if isinstance(period, str) else period
        place = 0 if first else count - 1
        layer.type = FULL if layer.index % count == place else others

    return rule


def full_at(key: str, default: tuple[int, ...] | None = None) -> Rule:
    """A key lists the layers that have attention. Without it and without a default, all have."""

    def rule(layer: Layer, config: Settings) -> None:
        listed = config.get(key, tuple[int, ...], default)
        if layer.type is None and listed is not None and layer.index not in listed:
            layer.type = LINEAR

    return rule


def cycle(*types: str, key: str = "layer_types") -> Rule:
    """These types repeat, unless a key gives others. Without any, the key is required."""

    def rule(layer: Layer, config: Settings) -> None:
        if layer.type is None:
            listed = config.require(key, tuple[str, ...], types or None)
            layer.type = listed[layer.index % len(listed)]

    return rule


def starting_with(*types: str) -> Rule:
    """The first layers have these types."""

    def rule(layer: Layer, config: Settings) -> None:
        if layer.type is None and layer.index < len(types):
            layer.type = types[layer.index]

    return rule


def last_is_full(layer: Layer, config: Settings) -> None:
    """The last layer has full attention, whatever the config says."""
    if layer.index + 1 == config.require("num_hidden_layers", int):
        layer.type = FULL


# Which layers rotate.


def unrotated(layer: Layer, config: Settings) -> None:
    """No layer rotates."""
    layer.rope = None


def only_sliding(layer: Layer, config: Settings) -> None:
    """Only the layers with a sliding window rotate."""
    if not layer.sliding or config.get("sliding_window", int) is None:
        layer.rope = None


def sliding_if_any(layer: Layer, config: Settings) -> None:
    """If the model has a sliding window, only the layers with it rotate."""
    if config.get("sliding_window", int) is not None:
        only_sliding(layer, config)


def switch(key: str, on: str | bool) -> Rule:
    """The model rotates only if a key has this value."""

    def rule(layer: Layer, config: Settings) -> None:
        if config.get(key, type(on)) != on:
            layer.rope = None

    return rule


def no_rope_layers(layer: Layer, config: Settings) -> None:
    """Despite the list's name, 1 marks a layer that rotates. Without the list, every few layers do not."""
    interval = config.get("no_rope_layer_interval", int)
    rotates = config.for_layer("no_rope_layers", int | bool, layer.index)
    if rotates is None:
        rotates = not interval or (layer.index + 1) % interval
    if not rotates:
        layer.rope = None


def cross_attention(layer: Layer, config: Settings) -> None:
    """The layers that attend to an image do not rotate."""
    if layer.index in config.get("cross_attention_layers", tuple[int, ...], ()):
        layer.rope = None


# A layer's rotary settings.


def by_type(layer: Layer, config: Settings) -> None:
    """`rope_parameters` has an entry for each type of layer, which is null if that type does not rotate."""
    if not layer.has_attention:
        return
    entries = config.get("rope_scaling", dict) or config.get("rope_parameters", dict, {})
    name = layer.type or FULL
    if name not in entries:
        raise UsageError(
            f"The model type {config.get('model_type', str)!r} needs rotary settings for each of its layer_types, but "
            f"{name} has none. Give them as rope_parameters={{{name!r}: {{...}}}}, or null for no rotation."
        )
    entry = Settings(entries, "the rotary settings").get(name, dict)
    layer.rope = None
    if entry is None:
        return
    if "partial_rotary_factor" not in entry and config.get("partial_rotary_factor", float, 1) != 1:
        raise UsageError(f"Move partial_rotary_factor into the rotary settings of each type that it is for, as {name}.")
    layer.rope = rotary_settings(config, entry)
    layer.take("truncate", bool)  # Transformers does not look for it under a layer's type


def two_bases(full: str, sliding: str | float, *, scale_both: bool = False) -> Rule:
    """As `by_type`, but the older spelling has a key for each base, and its `rope_scaling` is for full attention."""

    def rule(layer: Layer, config: Settings) -> None:
        entries = config.get("rope_parameters", dict, {})
        if entries.keys() - {SLIDING, FULL}:
            raise UsageError(f"This model's rope_parameters must have the keys {SLIDING} and {FULL} only.")
        base = sliding if layer.sliding else full
        if isinstance(base, str):
            base = config.require(base, float)
        entry = Settings(entries, "rope_parameters").get(SLIDING if layer.sliding else FULL, dict, {})
        rope = {"rope_theta": base, **entry}
        if scale_both or not layer.sliding:
            rope.update(config.get("rope_scaling", dict, {}))
        layer.rope = rotary_settings(config, rope)
        layer.take("truncate", bool)

    return rule


def base_by_layer(layer: Layer, config: Settings) -> None:
    """A list gives each layer's base, which is 0 if it does not rotate."""
    base = config.for_layer("layer_rope_theta", float, layer.index)
    if base == 0:
        layer.rope = None
    elif base is not None and layer.rope is not None:
        layer.rope["rope_theta"] = base


def renamed_kinds(**kinds: str) -> Rule:
    """The family means another kind by some values of `rope_type`."""

    def rule(layer: Layer, config: Settings) -> None:
        if layer.rope is not None:
            layer.rope["rope_type"] = kinds.get(layer.kind, layer.kind)

    return rule


def mrope(*default_sections: int, interleaved: bool | None = False) -> Rule:
    """Positions are (t, h, w), which share the pairs. `interleaved` is None where the config must tell."""

    def rule(layer: Layer, config: Settings) -> None:
        sections = layer.take("mrope_section", tuple[int, ...], default_sections)
        stated = layer.take("mrope_interleaved", bool, interleaved)
        if not sections:
            return
        if stated is None:
            raise UsageError(
                "The config has mrope_section, but does not say how the pairs are assigned. Add mrope_interleaved "
                "beside it: false for a run of pairs for each coordinate, as in Qwen2-VL, or true as in Qwen3-VL."
            )
        if interleaved is not None and stated != interleaved:
            raise UsageError(f"mrope_interleaved cannot be {stated} in this family. Remove it from the config.")
        layer.resize(coords=len(sections))
        layer.options["sections"] = sections
        if stated:
            layer.options["section_order"] = "interleaved"

    return rule


def backwards(layer: Layer, config: Settings) -> None:
    """Pairs rotate the other way."""
    layer.options["coordinates"] = "negated"


def normalised_after(layer: Layer, config: Settings) -> None:
    """A norm after the rotation cancels the gain of a kind that has one."""
    if layer.rope is not None and layer.kind in ("yarn", "longrope"):
        layer.rope["attention_factor"] = 1.0


def fixed(key: str, value: float | bool | None) -> Rule:
    """Transformers takes a key to have this value, whatever the config says."""

    def rule(layer: Layer, config: Settings) -> None:
        kind = dict if value is None else type(value)
        if config.get(key, kind, value) not in (value, {}):
            raise UsageError(f"Transformers ignores {key} in this family, and takes it as {value}. Remove that key.")

    return rule


def unscalable(layer: Layer, config: Settings) -> None:
    """The family has only the default kind, and no dictionary of rotary settings."""
    if config.get("rope_scaling", dict) or config.get("rope_parameters", dict):
        raise UsageError("Transformers ignores rope_scaling and rope_parameters in this family. Remove them.")


def plain_rope(layer: Layer, config: Settings) -> None:
    """The family has no setting for the base or the share either."""
    unscalable(layer, config)
    fixed("rope_theta", 1e4)(layer, config)
    fixed("partial_rotary_factor", 1.0)(layer, config)


# Heads.


def plain_heads(layer: Layer, config: Settings) -> None:
    """The heads split the width."""
    fixed("head_dim", layer.dims.width // layer.dims.num_heads)(layer, config)


def ungrouped(layer: Layer, config: Settings) -> None:
    """Attention gets a key head for each query head, whatever `num_key_value_heads` says."""
    layer.resize(kv_heads=layer.dims.num_heads)


def sizes_by_layer(layer: Layer, config: Settings) -> None:
    """`per_layer_config` may give a layer its own heads, under the layer's number with any leading zeros."""
    entries = {
        str(index).lstrip("0") or "0": entry for index, entry in config.get("per_layer_config", dict, {}).items()
    }
    own = Settings(Settings(entries, "per_layer_config").get(str(layer.index), dict, {}), "per_layer_config")
    layer.resize(
        num_heads=own.require("num_attention_heads", int, layer.dims.num_heads),
        kv_heads=own.require("num_key_value_heads", int, layer.dims.kv_heads),
        head_dim=own.require("head_dim", int, layer.dims.head_dim),
    )
    refuse_unread_keys(own)


def latent(layer: Layer, config: Settings) -> None:
    """DeepSeek's latent attention: a head's last channels rotate, and YaRN's `mscale_all_dim` scales all logits."""
    plain = config.get("qk_nope_head_dim", int, 0)
    rotated = config.get("qk_rope_head_dim", int, 0)
    layer.resize(head_dim=plain + rotated, kv_heads=layer.dims.num_heads)
    layer.options.update(rotary_offset=plain, rotary_dim=rotated)
    weight = layer.settings.get("mscale_all_dim", float)
    if weight:
        gain = yarn_gain(layer.settings.require("factor", float), weight)
        layer.scale_logits(gain**2 * layer.dims.head_dim**-0.5)


def either_layout(layer: Layer, config: Settings) -> None:
    """The config chooses the layout."""
    if not config.get("rope_interleave", bool):
        layer.options["layout"] = "half"


# The factor on the logits.


def unscaled(layer: Layer, config: Settings) -> None:
    """Logits are not divided by the root of the head's width."""
    layer.scale_logits(1.0)


def multiplier(layer: Layer, config: Settings) -> None:
    """The config gives the factor."""
    layer.scale_logits(config.get("attention_multiplier", float, layer.dims.head_dim**-0.5))


def query_scalar(layer: Layer, config: Settings) -> None:
    """Logits are divided by the root of a number of their own."""
    layer.scale_logits(config.require("query_pre_attn_scalar", float) ** -0.5)


def softcap(layer: Layer, config: Settings) -> None:
    """Logits have a soft cap."""
    layer.options["softcap"] = config.get("attn_logit_softcapping", float)


def llama4_temperature(layer: Layer, config: Settings) -> None:
    """Layers that do not rotate scale their queries at distant positions."""
    if layer.rope is None and config.get("attn_temperature_tuning", bool):
        floor = config.require("floor_scale", int, 8192)
        factor = f"1 + {config.get('attn_scale', float, 0.1)} * log1p((position + 1) // floor_scale)"
        _require_short(layer, floor - 1, factor, "attn_temperature_tuning to false")


def mistral_temperature(layer: Layer, config: Settings) -> None:
    """All layers scale their queries beyond the trained length."""
    layer.take("max_position_embeddings", int)  # a copy, which nothing reads
    beta = layer.take("llama_4_scaling_beta", float)
    if beta:
        trained = layer.settings.require("original_max_position_embeddings", int)
        _require_short(layer, trained, f"1 + {beta} * log1p(position // {trained})", "llama_4_scaling_beta to 0")


def _require_short(layer: Layer, longest: int, factor: str, switch_off: str) -> None:
    if layer.length is None or layer.length > longest:
        raise UsageError(
            f"From position {longest} on, layer {layer.index} multiplies its queries by {factor}, which an encoding "
            f"cannot do. Pass length={longest} or less if your positions stay below that. Otherwise apply the factor "
            f"yourself, and set {switch_off} in the config."
        )


# Biases.


def alibi(layer: Layer, config: Settings) -> None:
    """The model has ALiBi instead of RoPE."""
    layer.rope = None
    layer.bias = ALiBi(causal=True)


def t5(layer: Layer, config: Settings) -> None:
    """The model has T5's bias instead of RoPE. Transformers tells its two stacks apart by `is_decoder`."""
    layer.rope = None
    layer.bias = T5(
        buckets=config.require("relative_attention_num_buckets", int, 32),
        max_distance=config.require("relative_attention_max_distance", int, 128),
        causal=config.get("is_decoder", bool, False),
    )


# Rules of one family.


def cohere2_moe(layer: Layer, config: Settings) -> None:
    """The dense layers at the start may rotate without a sliding window, and they shift the pattern of types."""
    listed = config.get("layer_types", tuple[str, ...]) and config.get("mlp_layer_types", tuple[str, ...])
    if config.get("first_k_dense_replace", int) and not listed:
        raise UsageError("With first_k_dense_replace, this model's config must list layer_types and mlp_layer_types.")
    dense = config.for_layer("mlp_layer_types", str, layer.index) == "dense"
    if not dense or config.get("prefix_dense_sliding_window_pattern", int, 1) != 1:
        only_sliding(layer, config)


def dbrx(layer: Layer, config: Settings) -> None:
    """Attention has a config of its own, whose base Transformers does not read."""
    attention = Settings(config.get("attn_config", dict, {}), "attn_config")
    layer.resize(kv_heads=attention.require("kv_n_heads", int, 1))
    base = layer.settings.require("rope_theta", float)
    if attention.get("rope_theta", float, base) != base:
        raise UsageError(f"Transformers ignores attn_config's rope_theta, and uses {base}. Set rope_theta beside it.")


def deepseek_v4(layer: Layer, config: Settings) -> None:
    """The last channels rotate. Layers that compress their keys have a base of their own, and only they are scaled."""
    if layer.type is None and config.for_layer("compress_ratios", int, layer.index) == 0:
        layer.type = SLIDING
    head_dim = layer.dims.head_dim
    share = config.get("partial_rotary_factor", float, config.get("qk_rope_head_dim", int, head_dim / 8) / head_dim)
    if "main" in config.get("rope_parameters", dict, {}):
        layer.type = "main" if layer.sliding else "compress"
        by_type(layer, config)
    elif layer.sliding:
        layer.rope = {"rope_theta": config.require("rope_theta", float)}
    elif layer.rope is not None:
        layer.rope["rope_theta"] = config.require("compress_rope_theta", float)
        layer.take("truncate", bool)
        layer.take("partial_rotary_factor", float)
        if layer.kind == "yarn":
            layer.rope.setdefault("attention_factor", 1.0)
    rotated = int(head_dim * layer.take("partial_rotary_factor", float, share))
    layer.options.update(rotary_offset=head_dim - rotated, rotary_dim=rotated)
    layer.resize(kv_heads=1)


def dinov3(layer: Layer, config: Settings) -> None:
    """Patches lie in a square from -1 to 1, across half of which the fastest pair makes one rotation."""
    image = parse_resolution(config.require("image_size", int | tuple[int, int]))
    patch = parse_resolution(config.require("patch_size", int | tuple[int, int]))
    layer.resize(coords=2, grid=(image[0] // patch[0], image[1] // patch[1]))
    frequencies, left_over = divmod(layer.dims.head_dim, 4)
    if left_over:
        raise UsageError(f"DINOv3 needs heads whose width divides by 4, but this config gives {layer.dims.head_dim}.")
    longest = config.require("rope_theta", float) ** (1 - 1 / frequencies)
    layer.options.update(base=None, wavelengths=(1, longest), coordinates="unit-grid", turn_prefix=False)


def ergo(layer: Layer, config: Settings) -> None:
    """Rotary settings that are not given by type are for the layers with a sliding window."""
    if SLIDING in config.get("rope_parameters", dict, {}):
        by_type(layer, config)
    elif not layer.sliding:
        layer.rope = None
    layer.take("truncate", bool)


def esm(layer: Layer, config: Settings) -> None:
    """Only some checkpoints rotate."""
    unscalable(layer, config)
    if config.get("position_embedding_type", str) != "rotary":
        raise UsageError("This 'esm' has a learned table of positions, since position_embedding_type is not 'rotary'.")


def falcon(layer: Layer, config: Settings) -> None:
    """The older architecture may have a single key head, and the config may ask for ALiBi, scaled as q . k is."""
    ungrouped(layer, config)
    if config.get("new_decoder_architecture", bool):
        layer.resize(kv_heads=config.require("num_kv_heads", int, layer.dims.num_heads))
    elif config.get("multi_query", bool):
        layer.resize(kv_heads=1)
    if config.get("alibi", bool):
        layer.rope = None
        layer.bias = ALiBi(causal=True, scale=layer.dims.head_dim**-0.5)


def flint(layer: Layer, config: Settings) -> None:
    """Without a list of types, the last layer has full attention."""
    if layer.type is None:
        last_is_full(layer, config)


def gemma4(layer: Layer, config: Settings) -> None:
    """In the older spelling, layers without a sliding window have keys of their own for their sizes."""
    if layer.sliding or config.get("per_layer_config", dict) is not None:
        return
    layer.resize(head_dim=config.require("global_head_dim", int, 512))
    if config.get("attention_k_eq_v", bool):
        layer.resize(kv_heads=config.get("num_global_key_value_heads", int, layer.dims.kv_heads))


def gptj(layer: Layer, config: Settings) -> None:
    """The config counts the rotated channels."""
    config.skip("rotary")
    layer.options["rotary_dim"] = config.require("rotary_dim", int)


def jetmoe(layer: Layer, config: Settings) -> None:
    """Each active expert has its own query heads, and a copy of the key heads."""
    heads = layer.dims.kv_heads * config.require("num_experts_per_tok", int, 2)
    layer.resize(num_heads=heads, kv_heads=heads)


def laguna(layer: Layer, config: Settings) -> None:
    """A list may give each layer's query heads."""
    layer.resize(num_heads=config.for_layer("num_attention_heads_per_layer", int, layer.index) or layer.dims.num_heads)


def llama4_norm(layer: Layer, config: Settings) -> None:
    """The config chooses whether a norm follows the rotation."""
    if config.get("use_qk_norm", bool):
        normalised_after(layer, config)


def mimo(layer: Layer, config: Settings) -> None:
    """Layers with a sliding window have twice the key heads. Only the default kind has a share of its own."""
    if layer.sliding:
        layer.resize(kv_heads=2 * layer.dims.kv_heads)
    if layer.rope is not None and layer.kind == "default":
        layer.rope.setdefault("partial_rotary_factor", 0.334)


def minimax_m2(layer: Layer, config: Settings) -> None:
    """The older spelling counts the rotated channels."""
    channels = config.get("rotary_dim", int, layer.dims.head_dim)
    if layer.rope is not None:
        layer.rope.setdefault("partial_rotary_factor", channels / layer.dims.head_dim)


def mistral4(layer: Layer, config: Settings) -> None:
    """The share repeats what `qk_rope_head_dim` says."""
    layer.take("partial_rotary_factor", float)


def molmo2(layer: Layer, config: Settings) -> None:
    """A list may name the layers that are scaled."""
    scaled = config.get("rope_scaling_layers", tuple[int, ...])
    if scaled is not None and layer.index not in scaled:
        layer.rope = {"rope_theta": layer.settings.require("rope_theta", float)}


def mpt(layer: Layer, config: Settings) -> None:
    """Attention has a config of its own."""
    attention = Settings(config.get("attn_config", dict, {}), "attn_config")
    fixed("alibi", True)(layer, attention)
    fixed("alibi_bias_max", 8)(layer, attention)
    layer.scale_logits(attention.get("softmax_scale", float, layer.dims.head_dim**-0.5))


def muse(layer: Layer, config: Settings) -> None:
    """A list of bases tells only which layers rotate. Without it, the last of every four does not, from the end."""
    rotates = config.for_layer("layer_rope_theta", float, layer.index)
    if rotates is None:
        rotates = (config.require("num_hidden_layers", int) - 1 - layer.index) % 4
    if not rotates:
        layer.rope = None


def olmo_hybrid(layer: Layer, config: Settings) -> None:
    """A base of null switches the rotation off. A model too short for its pattern must list its types."""
    if config.require("num_hidden_layers", int) < 4:
        config.require("layer_types", tuple[str, ...])
    inner = config.get("rope_scaling", dict) or config.get("rope_parameters", dict, {})
    if inner.get("rope_theta", config.get("rope_theta", float)) is None:
        layer.rope = None


def roformer(layer: Layer, config: Settings) -> None:
    """The config may ask for rotated values."""
    if config.get("rotary_value", bool):
        raise UsageError("With rotary_value, this model rotates its values too. Do that yourself, and remove the key.")


def step3(layer: Layer, config: Settings) -> None:
    """The older spelling lists each layer's base and share. Layers with a sliding window have their own heads."""
    others = Settings(config.get("attention_other_setting", dict, {}), "attention_other_setting")
    heads = others.get("num_attention_heads", int, layer.dims.num_heads)
    if layer.sliding:
        layer.resize(num_heads=config.get("num_sliding_attention_heads", int, heads))
    layer.scale_logits(config.get("query_pre_attn_scalar", float, layer.dims.head_dim) ** -0.5)
    if config.get("rope_parameters", dict):
        by_type(layer, config)
        return
    base = config.require("layer_rope_theta", float | tuple[float, ...], 1e4)
    if isinstance(base, tuple):
        base = config.for_layer("layer_rope_theta", float, layer.index)
    share = config.for_layer("partial_rotary_factors", float, layer.index)
    layer.rope = {"rope_theta": base, "partial_rotary_factor": share}
    if layer.type == FULL:
        layer.rope.update(config.get("rope_scaling", dict, {}))
    layer.take("truncate", bool)


def ultrabert(layer: Layer, config: Settings) -> None:
    """The older spelling lists each layer's window."""
    window = config.for_layer("attention_windows", int | None, layer.index)
    if layer.type is None and config.get("attention_windows", tuple[int | None, ...]):
        layer.type = SLIDING if window else FULL


def zamba(layer: Layer, config: Settings) -> None:
    """Attention reads the tokens beside their embeddings, so its heads are twice as wide, but are scaled as usual."""
    layer.resize(head_dim=2 * layer.dims.width // layer.dims.num_heads)
    layer.scale_logits((layer.dims.head_dim / 2) ** -0.5)
