"""From a config to its text model's family, or to the reason why it has none."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax.encodings.porting import rules
from rpe_jax.encodings.porting.families import ALIASES, FAMILIES, TEXT_DEFAULTS, Family
from rpe_jax.encodings.porting.layer import Layer, Settings
from rpe_jax.functional import Layout

# Every model type of Transformers that is not in the table. The sweep keeps it complete.
OTHER_TYPES = Path(__file__).with_name("other_types.txt")
LEARNED_TABLES = ("albert", "bart", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
LEARNED_TABLES += ("biogpt", "gpt2", "gpt_bigcode", "gpt_neo", "opt")

# An unknown type may keep a scale, a rule for layers or its heads' sizes under any key that speaks of attention.
_SUSPECT_KEY = re.compile(
    r"attn|attention|_pattern|block_type|per_layer|window_layers$|position_embedding_type"
    r"|(^|_)(heads?|query|key|qk|kv|softmax|ntk|nope|logn|mup)(_|$)"
)
_READ_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim", "max_window_layers")
_HARMLESS_KEY = re.compile(
    r"drop|(attention|attn|qkv?)_bias$|norm(_eps)?$|implementation|flash|output_attentions|lm_head|pruned_heads|fp32"
)


def text_config_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of the text model, which a multimodal model nests in its own."""
    if not isinstance(config, Mapping):
        raise UsageError(
            f"config must be the dictionary in config.json, got a {type(config).__name__}. Read the file with "
            "json.load, or call to_dict() on a config of Transformers."
        )
    name = str(config.get("model_type"))
    text_config = config
    for key in ("thinker_config", "text_config"):
        text_config = Settings(text_config, "the config").get(key, dict, text_config)
    text_config = {"model_type": name, **TEXT_DEFAULTS.get(name, {}), **text_config}
    if name in FAMILIES or f"{name}_text" in _other_types():  # its own code runs, whatever type the nested config names
        text_config["model_type"] = name
    return text_config


def family_of(config: Mapping[str, Any], layout: Layout | None) -> Family:
    """Return the family of a text model's config. A type that Transformers lacks is read as a plain one."""
    name = str(config.get("model_type"))
    if name in LEARNED_TABLES:
        raise UsageError(
            f"The model type {name!r} adds a learned table of positions to its tokens, and its attention has no "
            "encoding. Load that table from the checkpoint's weights, and attend with the encoding 'none'."
        )
    if name in _other_types():
        raise UsageError(
            f"The model type {name!r} is in Transformers, but no encoding here is known to give its logits, with or "
            "without layout=. If the model holds a language model, pass that one's config, with its model_type. "
            "Otherwise write the encoding's spec from the model's code."
        )
    known = ALIASES.get(name, name.removesuffix("_text"))
    if known in FAMILIES:
        return FAMILIES[known]
    _refuse_own_rules(name, config)
    if layout is None:
        raise UsageError(
            f"The model type {name!r} is not known, and a config does not say which channels make a pair. If it runs "
            "a known type's code, set model_type to that one: docs/porting.md lists them. Otherwise pass "
            "layout='half' if its code splits a head into two halves, or layout='interleaved' if it pairs neighbours."
        )
    stated_rules = (_by_type_if_several, rules.no_rope_layers, rules.mrope(interleaved=None))
    return Family(layout, {"partial_rotary_factor": None}, stated_rules)


@functools.cache
def _other_types() -> frozenset[str]:
    return frozenset(OTHER_TYPES.read_text("utf-8").split())


def _refuse_own_rules(name: str, config: Mapping[str, Any]) -> None:
    for key, value in config.items():
        is_off = value is False and "scale" not in str(key)  # but not to scale is a rule
        if value is None or is_off or value in ("rope", "rotary") or key in _READ_KEYS:
            continue
        if _SUSPECT_KEY.search(str(key)) and not _HARMLESS_KEY.search(str(key)):
            raise UsageError(
                f"The model type {name!r} is not known, and its {key} may change the logits. If it runs a known "
                "type's code, set model_type to that one. If you know that the key has no effect, remove it."
            )


def _by_type_if_several(layer: Layer, config: Settings) -> None:
    """Layers of several types may rotate differently, so the config must give each type's settings."""
    several = len(set(config.get("layer_types", tuple[str, ...], ()))) > 1
    if several or any(isinstance(value, Mapping) for value in (layer.rope or {}).values()):
        rules.by_type(layer, config)
