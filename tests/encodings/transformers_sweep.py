"""Every rotary language model of the installed Transformers, and the configs with which each is tried.

`python -m tests.encodings.transformers_sweep` rewrites what is made from the table: the list of the other model types,
and the manual's list of families.
"""

import dataclasses
import functools
import inspect
import re
import textwrap
from pathlib import Path

import pytest

from rpe_jax.encodings.porting.families import FAMILIES
from rpe_jax.encodings.porting.model_types import OTHER_TYPES
from tests import torchvision_ops  # noqa: F401
from tests.encodings import transformers_oracle as oracle
from tests.manual_files import ROOT

transformers = pytest.importorskip("transformers")
CONFIGS = transformers.CONFIG_MAPPING
PAGE = ROOT / "docs/porting.md"
LAYERS = 6
TRAINED = 64
FULL = "full_attention"
SLIDING = "sliding_attention"
WITHOUT_DEFAULT_CONFIG = {
    "encoder-decoder",
    "gemma4_assistant",
    "musicgen",
    "musicgen_melody",
    "vision-encoder-decoder",
}
WITHOUT_ROPE = ["bloom", "mpt", "mt5", "t5"]


def source(model_type, kind):
    """Return the text of a model type's "modeling" or "configuration" files."""
    folder = Path(inspect.getfile(CONFIGS[model_type])).parent
    text = "".join(path.read_text("utf-8") for path in sorted(folder.glob(f"{kind}_*.py")))
    return text or inspect.getsource(oracle.modeling(CONFIGS[model_type]))


@functools.cache
def text_types():
    """Return the type of the text model in each of Transformers' models that read or write text."""
    from transformers.models.auto import modeling_auto

    tasks = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
    names = {name for task in tasks for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
    names -= WITHOUT_DEFAULT_CONFIG
    return {name: CONFIGS[name]().get_text_config().model_type for name in sorted(names)}


def rotary_types():
    """Return the text models whose code has a rotation."""
    rotary = re.compile(r"class \w*Rotary|def apply_rotary|def rotate_half")
    return sorted(name for name in set(text_types().values()) if rotary.search(source(name, "modeling")))


def in_table(model_type):
    return model_type.removesuffix("_text") in FAMILIES


def fields(model_type):
    return {field.name: field.default for field in dataclasses.fields(CONFIGS[model_type])}


# A tiny model's value for each key that matches. Heads keep the width that the family has by default.
TINY = {
    r"hidden_size|n_embd|d_model|lru_width": 64,
    r"num_hidden_layers|n_layers?|num_layers": LAYERS,
    r"num_attention_heads|n_heads?": 4,
    r"num_key_value_heads|(linear_num|index_n|indexer_n|index_num)_\w*heads": 2,
    r"\w*intermediate_size\w*|ffn_dim|\w*ffn_hidden_size|\w+_rank|ple_embed_dim|hidden_size_per_layer_input": 16,
    r"linear_\w*head_dim|mamba_d_state|ssm_state_size|\w*chunk_size|router_hidden_size|hc_lowrank": 8,
    r"\w*vocab_size\w*": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_k|moe_topk|o_groups": 2,
    r"n_groups?|topk_group|(pad|bos|eos)_token_id": 1,
    r"initializer_range": 0.125,
}
MIXED = [SLIDING, SLIDING, FULL] * 2
HYBRID = ["linear_attention", FULL] * 3
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8, "indexer_compress_ratio": 2}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
VQ = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1, "num_embeddings": 8, "latent_channels": 8}
# What a tiny model needs beyond that, to run at all or to have layers of each type.
NEEDS = {
    "bamba": MAMBA | {"attn_layer_indices": [1, 4]},
    "chameleon": {"vocabulary_map": {"<image>": 15}, "vq_config": VQ},
    "codegen": {"rotary_dim": 8},
    "cohere_compass_text": {"hidden_size": 512, "layer_types": MIXED}
    | {"rope_parameters": {FULL: None, SLIDING: {"rope_type": "default", "rope_theta": 500.0}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 8},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "diffusion_gemma_text": {"top_k_experts": 2},
    "dots1": {"n_shared_experts": 1},
    "esm": {"position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "evolla": {"protein_encoder_config": TOWER, "aligner_num_add_layers": 1, "resampler_depth": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": {"hidden_size": 512},
    "glm4v_text": {"hidden_size": 256},
    "glm_ocr_text": {"hidden_size": 256},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": MAMBA | {"layer_types": HYBRID, "position_embedding_type": "rope"},
    "helium": {"head_dim": 16},
    "idefics": {"vision_config": TOWER | {"embed_dim": 8}, "cross_layer_interval": LAYERS},
    "laguna": {"layer_types": MIXED},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 3},
    "mellum": {"layer_types": MIXED},
    "minimax": {"head_dim": 16},
    "ministral": {"head_dim": 16},
    "mixtral": {"head_dim": 16},
    "phi4_multimodal": {
        "vision_config": TOWER,
        "audio_config": TOWER
        | {"num_blocks": 1, "nemo_conv_channels": 8, "ext_pw_out_channel": 8, "depthwise_separable_out_channel": 8},
    },
    "qwen2_5_omni_text": {"hidden_size": 512},
    "qwen2_5_vl_text": {"hidden_size": 512},
    "qwen2_vl_text": {"hidden_size": 512},
    "qwen3_omni_moe_text": {"hidden_size": 512},
    "qwen3_vl_moe_text": {"hidden_size": 512},
    "qwen4_exp_text": INDEXER | {"partial_rotary_factor": 0.25},
    "step3p5": {"layer_types": MIXED, "sliding_window": 8, "share_expert_dim": 8},
    "t5_gemma_module": {"dropout_rate": 0.0},
    "t5gemma2_decoder": {"dropout_rate": 0.0},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 3},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 3, "use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 3, "sliding_window": 8},
}
# What a config must say, because Transformers has no default with which the model runs and rotates.
NO_DEFAULT = {
    "cohere_compass_text": NEEDS["cohere_compass_text"] | {"hidden_size": 8192, "num_hidden_layers": LAYERS},
    "esm": NEEDS["esm"],
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "lfm2_moe": NEEDS["lfm2_moe"] | {"num_hidden_layers": LAYERS},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "zamba2": NEEDS["zamba2"] | {"num_hidden_layers": LAYERS},
}


def tiny_config(model_type):
    """Return a config in the older spelling, which leaves out all that it can."""
    config = {"model_type": model_type}
    for pattern, value in TINY.items():
        config |= {key: value for key in fields(model_type) if re.fullmatch(pattern, key)}
    if "kv_lora_rank" in config:
        config["num_key_value_heads"] = 4
    return config | NEEDS.get(model_type, {})


def scalings(pairs):
    """Return one `rope_scaling` of each kind. test_from_transformers.py tries their optional keys."""
    trained = {"factor": 4.0, "original_max_position_embeddings": TRAINED}
    lists = {"short_factor": [1.5] * pairs, "long_factor": [2.0 + pair / 8 for pair in range(pairs)]}
    return [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False} | trained,
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | trained,
        {"rope_type": "longrope"} | lists | trained,
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    ]


def scaled_configs(config, pairs):
    """Yield a key and a config: one for each kind in the newer spelling, and with YaRN in the older one."""
    saved = oracle.newer_spelling(config).get("rope_parameters") or {}
    by_type = any(isinstance(entry, dict) for entry in saved.values())
    config = config | {"max_position_embeddings": TRAINED}
    for scaling in scalings(pairs):
        if by_type:
            rope = {name: entry and _rescaled(entry, scaling) for name, entry in saved.items()}
        else:
            rope = _rescaled(saved, scaling)
        yield "rope_parameters", config | {"rope_parameters": rope}
        if scaling["rope_type"] == "yarn":
            yield "rope_scaling", config | {"rope_scaling": scaling}


def _rescaled(rope, scaling):
    kept = ["rope_theta", "mrope_section"]
    if rope.get("rope_type") != "proportional":
        kept.append("partial_rotary_factor")
    if "llama_4_scaling_beta" in rope:
        scaling = {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": TRAINED} | scaling
    return {key: rope[key] for key in kept if key in rope} | scaling


# Keys that every family is tried with, since one that ignores them must not be read as if it did not.
COMMON = {
    "rope_theta": [700.0, [300.0, 300.0, 900.0] * 2],
    "partial_rotary_factor": [0.75],
    "head_dim": [32],
    "num_key_value_heads": [1],
}
# Values for keys whose default does not suggest another.
VALUES = {
    "attention_multiplier": [0.3],
    "attn_logit_softcapping": [None, 3.0],
    "attention_other_setting": [{"num_attention_heads": 8}],
    "compress_ratios": [[0, 4, 128, 0, 4, 0]],
    "first_k_dense_replace": [2],
    "floor_scale": [3],
    "full_attn_idxs": [[1, 2]],
    "layer_rope_theta": [[300.0, 0, 900.0] * 2],
    "no_rope_layers": [[0, 1, 1] * 2, []],
    "num_attention_heads_per_layer": [[4, 8] * 3],
    "num_kv_shared_layers": [1],
    "partial_rotary_factors": [[1.0, 1.0, 0.5] * 2],
    "position_embedding_type": [None],
    "qk_nope_head_dim": [24],
    "qk_rope_head_dim": [16],
    "rope_scaling_layers": [[1, 2]],
    "rotary_dim": [4],
    "rotary_pct": [0.5],
    "rotary_value": [True],
    "sliding_window": [None],
}
POSITIONAL = re.compile(r"rope|rotary|theta|alibi|pattern|interval|every_n|group_size|global|query|scalar|decoder_arch")


def changed_configs(config):
    """Yield each key that attention reads, or whose name speaks of positions, and the config with another value."""
    name = config["model_type"]
    defaults = fields(name)
    classes = re.findall(r"^class \w*(?:Attention|RotaryEmbedding)\(.*?(?=^\S)", source(name, "modeling"), re.S | re.M)
    read = set(re.findall(r"config[.,] ?\"?(\w+)", "".join(classes)))
    older = set(re.findall(r"kwargs\.(?:pop|get)\(\s*\"(\w+)\"", source(name, "configuration")))
    changes = dict(COMMON)
    for key in sorted({*defaults, *older} - {*COMMON, "attention_bias", "attention_dropout", "rope_parameters"}):
        if key in VALUES:
            changes[key] = VALUES[key]
        elif POSITIONAL.search(key) or (key in read and not isinstance(config.get(key), int)):
            changes[key] = _other_values(key, config.get(key, defaults.get(key)))
    layer_types = oracle.newer_spelling(config).get("layer_types")
    if layer_types:
        changes["layer_types"] = [layer_types[1:] + layer_types[:1]]
    for key, values in changes.items():
        for value in values:
            yield key, config | {key: value}


def _other_values(key, default):
    if isinstance(default, bool):
        return [not default]
    if re.search("theta|base", key):
        return [300]
    if isinstance(default, float):
        return [default / 2 or 0.5]
    if re.search("head_dim|scalar|channels", key):
        return [48]
    if isinstance(default, int) or re.search("pattern|interval|every_n|heads", key):
        return [2]
    return []


def other_types():
    """Return the text of the file that lists Transformers' model types outside the table."""
    names = sorted(name for name in CONFIGS.keys() if not in_table(name))  # noqa: SIM118
    return textwrap.fill(" ".join(names), 120, break_on_hyphens=False) + "\n"


def page_with_families():
    """Return the manual's page, with the list of families made from the table."""
    names = textwrap.fill(", ".join(f"`{name}`" for name in FAMILIES) + ".", 120, break_on_hyphens=False)
    return re.sub(r"(?<=<!-- families -->\n).*?(?=\n\n)", names, PAGE.read_text("utf-8"), count=1, flags=re.S)


if __name__ == "__main__":
    OTHER_TYPES.write_text(other_types(), "utf-8")
    PAGE.write_text(page_with_families(), "utf-8")
