"""What a config.json does not say about its model: the pair layout, the defaults, and the rules for its layers.

A family enters the table only if it passes tests/encodings/test_transformers_sweep.py.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rpe_jax.encodings.porting import rules as r
from rpe_jax.encodings.porting.layer import Rule
from rpe_jax.functional import Layout

# The keys whose defaults start each line of the table.
_SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rope_theta",
)


class Family(NamedTuple):
    """The models of one `model_type`.

    Attributes:
        layout: which channels make a pair.
        defaults: Transformers' value for each key that a config may leave out. Nested text configs leave out many.
            Only a family that lists `partial_rotary_factor` can rotate a part of a head.
        rules: they change what was read in the common way.
        keys: the family's own name for a common key.
    """

    layout: Layout
    defaults: Mapping[str, Any]
    rules: tuple[Rule, ...]
    keys: Mapping[str, str] = {}


def _sizes(*sizes: float | None) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True))


def _half(sizes: tuple[float | None, ...], *rules: Rule, keys: Any = None, **defaults: Any) -> Family:
    return Family("half", _sizes(*sizes) | defaults, rules, keys or {})


def _interleaved(sizes: tuple[float | None, ...], *rules: Rule, **others: Any) -> Family:
    return _half(sizes, *rules, **others)._replace(layout="interleaved")


def _latent(unrotated: int, rotated: int) -> dict[str, Any]:
    return {"qk_nope_head_dim": unrotated, "qk_rope_head_dim": rotated}


def _bases(full: float, sliding: float) -> dict[str, Any]:
    return {"rope_parameters": {r.FULL: {"rope_theta": full}, r.SLIDING: {"rope_theta": sliding}}}


def _delta_net(share: float) -> dict[str, Any]:
    return {"full_attention_interval": 4, "partial_rotary_factor": share}


def _scaled(kind: str, base: float, factor: float, trained_length: int, **others: Any) -> dict[str, Any]:
    common = {"rope_type": kind, "rope_theta": base, "factor": factor}
    return common | {"original_max_position_embeddings": trained_length} | others


# Rules that several families share.
_MULTI_HEAD = (r.plain_heads, r.ungrouped)
_BAILING = (r.every("layer_group_size", r.LINEAR), r.latent)
_BAMBA = (r.full_at("attn_layer_indices", default=()), r.fixed("partial_rotary_factor", 0.5))
_COHERE2 = (r.every("sliding_window_pattern"), r.only_sliding, r.fixed("rotary_pct", 1.0))
_COHERE2_MOE = (r.every("sliding_window_pattern"), r.cohere2_moe, r.fixed("rope_scaling", None))
_DELTA_NET = r.every("full_attention_interval", r.LINEAR)
_ERGO = r.every("global_attention_every_n_layers")
_FLINT = (r.flint, r.starting_with(r.FULL), r.cycle(r.SLIDING, r.FULL, r.SLIDING, r.SLIDING))
_LOCAL_BASE = r.two_bases("rope_theta", "rope_local_base_freq")
_GEMMA3 = (r.every("sliding_window_pattern"), _LOCAL_BASE, r.query_scalar)
_GEMMA4 = (r.every(6), r.last_is_full, r.by_type, r.gemma4, r.sizes_by_layer, r.unscaled)
_GLM4V = r.mrope(8, 12, 12)
_GRANITE_HYBRID = (r.cycle(r.LINEAR, key="layers_block_type"), r.switch("position_embedding_type", "rope"))
_GRIFFIN = r.cycle("recurrent", "recurrent", "attention", key="block_types")
_HY_V4_VL = r.mrope(12, 10, 10, interleaved=True)
_LARA = r.cycle(r.LINEAR, r.SLIDING, r.LINEAR, r.FULL, r.SLIDING)
_LFM3 = (r.starting_with("conv"), r.cycle(r.SLIDING, "conv", r.FULL, "conv"), r.by_type)
_LLAMA4 = (r.no_rope_layers, r.llama4_norm, r.llama4_temperature)
_MIMO = (r.starting_with(r.FULL), r.every(6), r.by_type, r.mimo)
_MISTRAL4 = (r.latent, r.either_layout, r.mistral4, r.mistral_temperature)
_MODERNBERT_BASES = r.two_bases("global_rope_theta", "local_rope_theta", scale_both=True)
_MODERNBERT = (*_MULTI_HEAD, r.every("global_attn_every_n_layers", first=True), _MODERNBERT_BASES)
_PHI3_KINDS = r.renamed_kinds(su="longrope", yarn="longrope")
_QWEN2_VL = (r.plain_heads, r.renamed_kinds(mrope="default"), r.mrope(16, 24, 24))
_QWEN3_VL = r.mrope(24, 20, 20, interleaved=True)
_QWEN3_5 = r.mrope(11, 11, 10, interleaved=True)
_SARVAM = (r.renamed_kinds(deepseek_yarn="yarn"), r.latent, r.either_layout)
_GPTJ_RULES = (*_MULTI_HEAD, r.plain_rope, r.gptj)
_STEP3_RULES = (r.cycle(r.FULL), r.step3, r.sizes_by_layer)
_ULTRABERT = (r.ultrabert, r.every(3), r.by_type)
_ZAMBA2 = (r.cycle(key="layers_block_type"), r.switch("use_mem_rope", True), r.zamba)

# Defaults that do not fit on a line.
_PARTIAL = {"partial_rotary_factor": None}
_HALF = {"partial_rotary_factor": 0.5}
_AFMOE = {"global_attn_every_n_layers": 4, "sliding_window": 1024}
_APERTUS = _scaled("llama3", 1.2e7, 8, 8192, low_freq_factor=1, high_freq_factor=4)
_BAILING_KEYS = _latent(128, 64) | {"layer_group_size": 6, "keys": {"max_position_embeddings": "model_max_length"}}
_CWM = _scaled("llama3", 1e6, 16, 8192, low_freq_factor=1, high_freq_factor=4)
_DEEPSEEK = _latent(128, 64) | {"rope_interleave": True}
_GEMMA2 = {"query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0}
_GEMMA3_KEYS = {"query_pre_attn_scalar": 256, "sliding_window_pattern": 6, "rope_local_base_freq": 1e4}
_GEMMA4_FULL = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GEMMA4_ROPE = {"rope_parameters": {r.FULL: _GEMMA4_FULL, r.SLIDING: {"rope_theta": 1e4}}}
_GLM_LITE = _DEEPSEEK | _latent(192, 64) | {"keys": {"qk_rope_head_dim": "head_dim"}}
_GRANITE = {"attention_multiplier": 1}
_GPT_OSS = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_LAGUNA = {r.FULL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5}, r.SLIDING: {"rope_theta": 1e4}}
_LFM3_ROPE = {r.FULL: _GEMMA4_FULL | _HALF, r.SLIDING: {"rope_theta": 1e4}}
_LLAMA4_KEYS = {"no_rope_layer_interval": 4, "attn_temperature_tuning": True, "use_qk_norm": True}
_MISTRAL_YARN = {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}
_MINISTRAL3 = _scaled("yarn", 1e6, 16, 16384, **_MISTRAL_YARN)
_MISTRAL4_KEYS = _DEEPSEEK | _latent(64, 64) | {"rope_parameters": _scaled("yarn", 1e4, 128, 8192, **_MISTRAL_YARN)}
_MLLAMA = (3, 8, 13, 18, 23, 28, 33, 38)
_MODERNBERT_KEYS = {"global_attn_every_n_layers": 3, "global_rope_theta": 1.6e5, "local_rope_theta": 1e4}
_NEOX_KEYS = _PARTIAL | {"rotary_emb_base": 1e4, "rotary_pct": 0.25}
_NEOX_JAPANESE = _NEOX_KEYS | {"rotary_pct": 1.0}
_PATTERN4 = {"sliding_window_pattern": 4, "sliding_window": 4096}
_PHI3 = {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 4096}
_ZAYA = {"rope_parameters": {"hybrid": _HALF | {"rope_theta": 5e6}, "hybrid_sliding": _HALF | {"rope_theta": 1e4}}}

# The families' own names for common keys.
_GPTJ = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
_N_EMBED = {"hidden_size": "n_embed"}
_MOSAIC = dict(zip(_SIZES[:3], ("d_model", "n_layers", "n_heads"), strict=True), max_position_embeddings="max_seq_len")
_NEOX = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_STEP3 = {"num_key_value_heads": "num_attention_groups", "layer_rope_theta": "rope_theta"}
_T5 = dict(zip(_SIZES[:3], ("d_model", "num_layers", "num_heads"), strict=True), head_dim="d_kv")

# A multimodal model's own type and its text config's, which ends in "_text", share a line.
FAMILIES: dict[str, Family] = {
    "afmoe": _half(
        (2048, 32, 16, None, 128, 16384, 1e4), r.every("global_attn_every_n_layers"), r.only_sliding, **_AFMOE
    ),
    "apertus": _half((4096, 32, 32, None, None, 65536, 1.2e7), rope_parameters=_APERTUS),
    "apertus1p5": _half((4096, 32, 32, None, None, 65536, 1.2e7), rope_parameters=_APERTUS),
    "arcee": _half((2560, 32, 32, None, None, 4096, 1e4)),
    "aria": _half((4096, 32, 32, None, None, 2048, 1e4)),
    "axk1": _interleaved((7168, 61, 64, None, None, 32768, 1e4), r.latent, r.either_layout, **_DEEPSEEK),
    "axk2": _interleaved((2048, 48, 32, None, None, 131072, 1e4), r.latent, **_latent(64, 32)),
    "bailing_hybrid": _interleaved((2560, 42, 32, None, None, None, 6e6), *_BAILING, **_BAILING_KEYS),
    "bamba": _half((4096, 32, 32, 8, None, 262144, 1e4), *_BAMBA, **_HALF),
    "bitnet": _half((2560, 30, 20, 5, None, 2048, 5e5)),
    "bloom": _half((64, 2, 8, None, None, None, None), *_MULTI_HEAD, r.alibi, keys=_GPTJ | _N_EMBED),
    "chameleon": _half((4096, 32, 32, 32, None, 4096, 1e4), r.plain_heads),
    "codegen": _interleaved((4096, 28, 16, None, None, None, 1e4), *_GPTJ_RULES, keys=_GPTJ, rotary_dim=64),
    "cohere": _interleaved((8192, 40, 64, None, None, 8192, 5e5)),
    "cohere2": _interleaved((8192, 40, 64, None, None, 8192, 1e4), *_COHERE2, **_PATTERN4),
    "cohere2_moe": _interleaved((8192, 40, 64, None, 128, 8192, 1e4), *_COHERE2_MOE, **_PATTERN4),
    "cohere_compass": _half((8192, 40, 64, None, None, 8192, None), r.cycle(), r.by_type, _QWEN3_VL),
    "cosmos3_edge": _half((2048, 28, 16, 8, 128, 131072, 1e8), _QWEN3_VL, rope_parameters={"rope_theta": 1e8}),
    "cwm": _half((6144, 64, 48, 8, 128, 131072, 1e6), rope_parameters=_CWM),
    "dbrx": _half((2048, 24, 16, None, None, 2048, 1e4), r.plain_heads, r.dbrx, keys=_MOSAIC),
    "deepseek_ocr2": _half((4096, 32, 32, None, None, 2048, 1e4), r.plain_heads),
    "deepseek_v2": _interleaved((4096, 32, 32, None, None, 2048, 1e4), r.latent, **_latent(128, 64)),
    "deepseek_v3": _interleaved((7168, 61, 128, None, None, 4096, 1e4), r.latent, r.either_layout, **_DEEPSEEK),
    "deepseek_v32": _interleaved((7168, 61, 128, None, None, 163840, 1e4), r.latent, **_latent(128, 64)),
    "deepseek_v4": _interleaved((4096, 43, 64, 1, 512, 1048576, 1e4), r.deepseek_v4, compress_rope_theta=1.6e5),
    "diffllama": _half((2048, 16, 32, None, None, 2048, 1e4)),
    "diffusion_gemma": _half(
        (2304, 30, 8, 4, 256, 131072, None), *_GEMMA4, attention_k_eq_v=True, **_GEMMA4_ROPE, **_PARTIAL
    ),
    "dinov3_vit": _half((384, 12, 6, None, None, None, 100), r.dinov3, image_size=224, patch_size=16),
    "doge": _half((1024, 32, 8, None, None, 2048, 1e4)),
    "dots1": _half((4608, 62, 32, 32, None, 2048, 1e4)),
    "emu3_text_model": _half((4096, 32, 32, 8, None, 9216, 1e6)),
    "ergo": _interleaved((8192, 64, 64, 8, None, 524288, 1e6), _ERGO, r.ergo, global_attention_every_n_layers=4),
    "ernie4_5": _interleaved((1024, 18, 16, 2, 128, 131072, 5e5)),
    "ernie4_5_moe": _interleaved((2560, 28, 20, 4, None, 131072, 5e5)),
    "esm": _half((768, 12, 12, None, None, 1026, 1e4), r.esm, r.ungrouped, r.unscaled),
    "esmc": _half((2560, 80, 40, None, None, 2048, 1e4), r.ungrouped),
    "eurobert": _half((768, 12, 12, None, None, 8192, 1e4)),
    "evolla": _half((4096, 32, 32, 8, None, 8192, 5e5)),
    "exaone": _half((4096, 32, 32, 8, None, 4096, 5e5), keys={"num_hidden_layers": "num_layers"}),
    "exaone4": _half(
        (4096, 32, 32, 32, None, 2048, 1e4), r.every("sliding_window_pattern"), r.sliding_if_any, **_PATTERN4
    ),
    "exaone_moe": _half(
        (4096, 32, 32, 32, None, 2048, 1e4), r.every("sliding_window_pattern"), r.sliding_if_any, **_PATTERN4
    ),
    "falcon": _half((4544, 32, 71, None, None, 2048, 1e4), r.plain_heads, r.falcon, keys=_N_EMBED, multi_query=True),
    "falcon_h1": _half((4096, 32, 32, 8, None, 8192, 1e4)),
    "flex_olmo": _half((4096, 32, 32, None, None, 4096, 5e5)),
    "flint": _half((2048, 49, 32, 4, 128, 262144, 1e4), *_FLINT, r.only_sliding, sliding_window=513),
    "gemma": _half((3072, 28, 16, 16, 256, 8192, 1e4)),
    "gemma2": _half((2304, 26, 8, 4, 256, 8192, 1e4), r.query_scalar, r.softcap, **_GEMMA2),
    "gemma3": _half((2304, 26, 8, 4, 256, 131072, 1e6), *_GEMMA3, **_GEMMA3_KEYS),
    "gemma3n": _half((2048, 35, 8, 2, 256, 32768, 1e6), r.every(5), _LOCAL_BASE, r.unscaled, rope_local_base_freq=1e4),
    "gemma4": _half((2304, 30, 8, 4, 256, 131072, None), *_GEMMA4, **_GEMMA4_ROPE),
    "gemma4_unified": _half((2304, 30, 8, 4, 256, 262144, None), *_GEMMA4, **_GEMMA4_ROPE),
    "glm": _interleaved((4096, 40, 32, 2, 128, 131072, 1e4), partial_rotary_factor=0.5),
    "glm4": _interleaved((4096, 40, 32, 2, 128, 131072, 1e4), partial_rotary_factor=0.5),
    "glm4_moe": _half((4096, 46, 96, 8, None, 131072, 1e4), partial_rotary_factor=0.5),
    "glm4_moe_lite": _interleaved((2048, 47, 20, None, None, 202752, 1e4), r.latent, r.either_layout, **_GLM_LITE),
    "glm4v": _interleaved((4096, 40, 32, 2, None, 32768, 1e4), _GLM4V, **_PARTIAL),
    "glm4v_moe": _half((4096, 46, 96, 8, None, 65536, 1e4), _GLM4V, partial_rotary_factor=0.5),
    "glm5_next": _half((4096, 45, 64, None, None, 1048576, None), r.unrotated, r.latent, **_latent(256, 0)),
    "glm_moe_dsa": _interleaved((6144, 78, 64, None, None, 202752, 1e4), r.latent, **_latent(192, 64)),
    "glm_ocr": _interleaved((1024, 16, 16, 8, None, 131072, 1e4), _GLM4V, **_PARTIAL),
    "gpt_neox": _half((6144, 44, 64, None, None, 2048, 1e4), *_MULTI_HEAD, keys=_NEOX, **_NEOX_KEYS),
    "gpt_neox_japanese": _half((2560, 32, 32, None, None, 2048, 1e4), *_MULTI_HEAD, keys=_NEOX, **_NEOX_JAPANESE),
    "gpt_oss": _half((2880, 36, 64, 8, 64, 131072, 1.5e5), rope_parameters=_GPT_OSS),
    "gptj": _interleaved((4096, 28, 16, None, None, None, 1e4), *_GPTJ_RULES, keys=_GPTJ, rotary_dim=64),
    "granite": _half((4096, 32, 32, None, None, 2048, 1e4), r.multiplier, **_GRANITE),
    "granite4_vision": _half((4096, 32, 32, None, None, 2048, 1e4), r.multiplier, **_GRANITE),
    "granite_docling": _half((1024, 28, 16, 4, None, 32768, 1e4), r.multiplier, attention_multiplier=1 / 64),
    "granite_swa": _half((2560, 24, 20, 4, None, 8192, 1e4), r.base_by_layer, r.multiplier, **_GRANITE),
    "granitemoe": _half((4096, 32, 32, None, None, 2048, 1e4), r.multiplier, **_GRANITE),
    "granitemoe_swa": _half((4096, 32, 32, None, None, 2048, 1e4), r.base_by_layer, r.multiplier, **_GRANITE),
    "granitemoehybrid": _half((4096, 32, 32, None, None, 2048, 1e4), *_GRANITE_HYBRID, r.multiplier, **_GRANITE),
    "granitemoeshared": _half((4096, 32, 32, None, None, 2048, 1e4), r.multiplier, **_GRANITE),
    "gte": _half((768, 12, 12, None, None, 8192, 1.6e5), r.ungrouped),
    "helium": _interleaved((2560, 24, 20, 20, 128, 4096, 1e5)),
    "hrm": _half((1536, None, 12, None, 128, 2048, 1e4), r.ungrouped),
    "hy_v3": _half((4096, 80, 64, 8, 128, 131072, 11158840)),
    "hy_v4": _interleaved((2816, 34, 32, None, None, 262144, 1e4), r.latent, **_latent(192, 64)),
    "hy_v4_vl": _interleaved((6144, 78, 64, None, None, 262144, 1e4), r.latent, _HY_V4_VL, **_latent(192, 64)),
    "hyperclovax": _half((4096, 32, 32, None, None, 2048, 1e4), r.multiplier),
    "idefics": _half((4096, 32, 32, None, None, 2048, 1e4), *_MULTI_HEAD),
    "internlm3": _half((4096, 48, 32, 2, 128, 32768, 1e4)),
    "iquestcoder": _half((5120, 80, 40, 8, 128, 131072, 1e4)),
    "jais2": _half((3328, 32, 26, None, None, 8192, 1e4)),
    "jamba": _half((4096, 32, 32, 8, None, 262144, None), r.unrotated),
    "jetmoe": _half((2048, 12, 32, 16, None, 4096, 1e4), r.jetmoe, keys={"head_dim": "kv_channels"}, head_dim=128),
    "jina_embeddings_v3": _half((1024, 24, 16, None, None, 8194, 2e4), r.ungrouped),
    "kolibri1": _half((2560, 50, 48, 4, 128, 262144, 1e4), r.every(5), r.sliding_if_any, sliding_window=513),
    "kolibri1_1": _half((2560, 50, 48, 4, 128, 262144, 1e4), r.every(5), r.only_sliding, sliding_window=513),
    "laguna": _half((2048, 40, 48, 8, 128, 131072, None), r.by_type, r.laguna, rope_parameters=_LAGUNA, **_PARTIAL),
    "lara_mini": _half((1024, 34, 16, 4, 128, 131072, 1e4), _LARA, r.only_sliding, sliding_window=512),
    "lfm2": _half((2560, 32, 32, 8, None, 128000, 1e6), r.full_at("full_attn_idxs")),
    "lfm2_moe": _half((2048, 32, 32, 8, None, 128000, 1e6), r.cycle()),
    "lfm3": _half((2048, 24, 16, 4, 128, 128000, None), *_LFM3, rope_parameters=_LFM3_ROPE),
    "llama": _half((4096, 32, 32, None, None, 2048, 1e4)),
    "llama4": _interleaved((5120, 48, 40, 8, 128, 131072, 5e5), *_LLAMA4, **_LLAMA4_KEYS),
    "longcat_flash": _interleaved((6144, None, 64, None, None, 131072, 1e7), r.latent, **_latent(128, 64)),
    "mellum": _half((2304, 28, 32, 4, 128, 131072, None), r.by_type, **_bases(5e5, 1e4), **_PARTIAL),
    "mimo_v2_flash": _half((4096, 48, 64, 4, 192, 131072, None), *_MIMO, **_bases(5e6, 1e4), **_PARTIAL),
    "minicpm3": _half((2560, 62, 40, None, None, 32768, 1e4), r.latent, **_latent(64, 32)),
    "minicpm5_moe": _half((2048, 28, 32, 2, 128, 524288, 5e6)),
    "minimax": _half((4096, 32, 32, 8, None, 131072, 1e6), r.every(2, r.LINEAR, first=True)),
    "minimax_m2": _half((3072, 62, 48, 8, 128, 196608, 5e6), r.minimax_m2, **_PARTIAL),
    "minimax_m3_vl": _half((6144, 60, 64, 4, 128, 524288, 5e6), rotary_dim=64, **_PARTIAL),
    "ministral": _half((4096, 32, 32, 8, None, 131072, 1e4)),
    "ministral3": _half((4096, 34, 32, 8, 128, 262144, 1e4), r.mistral_temperature, rope_parameters=_MINISTRAL3),
    "mistral": _half((4096, 32, 32, 8, None, 131072, 1e4)),
    "mistral4": _interleaved((4096, 36, 32, 32, None, 1048576, 1e4), *_MISTRAL4, **_MISTRAL4_KEYS),
    "mixtral": _half((4096, 32, 32, 8, None, 131072, 1e6)),
    "mllama_text_model": _half((4096, 40, 32, 8, None, 131072, 5e5), r.cross_attention, cross_attention_layers=_MLLAMA),
    "modernbert": _half((768, 22, 12, None, None, 8192, None), *_MODERNBERT, **_MODERNBERT_KEYS),
    "modernbert-decoder": _half((768, 22, 12, None, None, 8192, None), *_MODERNBERT, **_MODERNBERT_KEYS),
    "molmo2": _half((4096, 36, 32, 8, 128, 36864, 1e4), r.molmo2),
    "molmo3": _half((2560, 36, 32, 8, 128, 16384, 5e6)),
    "moshi": _half((4096, 32, 32, None, None, 3000, 1e4)),
    "mpt": _half((2048, 24, 16, None, None, None, None), *_MULTI_HEAD, r.alibi, r.mpt, keys=_MOSAIC),
    "mt5": _half((512, 8, 6, None, 64, None, None), r.t5, r.unscaled, keys=_T5),
    "muse_glimmer": _half((6656, 52, 32, 2, 128, 131072, 1e4), r.muse),
    "muse_spark": _half((8192, 62, 128, 16, 64, 1048576, 1e4), r.muse, rope_parameters={"rope_theta": 5e5}),
    "nanochat": _half((768, 12, 6, None, None, 2048, 1e4), r.backwards, r.normalised_after),
    "nemotron": _half((6144, 32, 48, None, None, 4096, 1e4), partial_rotary_factor=0.5),
    "nemotron_h": _half((4096, None, 32, 8, 128, 4096, None), r.unrotated),
    "nomic_bert": _half((768, 12, 12, None, None, 2048, 1e3), r.ungrouped),
    "olmo": _half((4096, 32, 32, None, None, 2048, 1e4)),
    "olmo2": _half((4096, 32, 32, None, None, 2048, 1e4)),
    "olmo3": _half((4096, 32, 32, None, None, 2048, 5e5), r.every(4), r.two_bases("rope_theta", 5e5)),
    "olmo_hybrid": _half((3840, 32, 30, None, None, 65536, 1e4), r.every(4, r.LINEAR), r.olmo_hybrid),
    "olmoe": _half((2048, 16, 16, None, None, 4096, 1e4)),
    "paddleocr_vl": _half((1024, 18, 16, 2, 128, 131072, 5e5), r.mrope(16, 24, 24)),
    "param2moe": _half((2048, 21, 32, 8, 64, 32768, 5e5), **_PARTIAL),
    "persimmon": _half((4096, 36, 64, None, None, 16384, 1e4), *_MULTI_HEAD, partial_rotary_factor=0.5),
    "phi": _half((2048, 24, 32, None, None, 2048, 1e4), partial_rotary_factor=0.5),
    "phi3": _half((3072, 32, 32, None, None, 4096, 1e4), _PHI3_KINDS, **_PHI3),
    "phi4_multimodal": _half((3072, 32, 32, 8, None, 131072, 1e4), _PHI3_KINDS, **_PHI3),
    "phimoe": _half((4096, 32, 32, 8, None, 131072, 1e6)),
    "qwen2": _half((4096, 32, 32, 32, None, 32768, 1e4)),
    "qwen2_5_omni": _half((3584, 28, 28, 4, None, 32768, 1e6), r.mrope(16, 24, 24)),
    "qwen2_5_vl": _half((8192, 80, 64, 8, None, 32768, 1e6), *_QWEN2_VL),
    "qwen2_moe": _half((2048, 24, 16, 16, None, 32768, 1e4)),
    "qwen2_vl": _half((8192, 80, 64, 8, None, 32768, 1e6), *_QWEN2_VL),
    "qwen3": _half((4096, 32, 32, 32, 128, 32768, 1e4)),
    "qwen3_5": _half((4096, 32, 16, 4, 256, 32768, 1e4), _DELTA_NET, _QWEN3_5, **_delta_net(0.25)),
    "qwen3_5_moe": _half((2048, 40, 16, 2, 256, 32768, 1e4), _DELTA_NET, _QWEN3_5, **_delta_net(0.25)),
    "qwen3_moe": _half((2048, 24, 32, 4, None, 32768, 1e4)),
    "qwen3_next": _half((2048, 48, 16, 2, 256, 32768, 1e4), _DELTA_NET, **_delta_net(0.25)),
    "qwen3_omni_moe": _half((2048, 28, 28, 4, None, 32768, 1e6), _QWEN3_VL),
    "qwen3_vl": _half((4096, 32, 32, 32, 128, 128000, 5e5), _QWEN3_VL),
    "qwen3_vl_moe": _half((2048, 24, 16, 16, None, 128000, 5e5), _QWEN3_VL),
    "qwen4": _half((2048, 40, 16, 2, 256, 32768, 1e4), _DELTA_NET, _QWEN3_5, **_delta_net(1.0)),
    "qwen4_exp": _half((2048, 40, 16, 2, 256, 32768, 1e4), _DELTA_NET, _QWEN3_5, **_delta_net(1.0)),
    "qwen4_moe": _half((2048, 40, 16, 2, 256, 32768, 1e4), _DELTA_NET, _QWEN3_5, **_delta_net(1.0)),
    "recurrent_gemma": _half((2560, 26, 10, None, None, None, 1e4), _GRIFFIN, partial_rotary_factor=0.5),
    "roformer": _interleaved((768, 12, 12, None, None, 1536, 1e4), *_MULTI_HEAD, r.plain_rope, r.roformer),
    "sarvam_mla": _interleaved((4096, 32, 64, None, None, 4096, 1e4), *_SARVAM, **_DEEPSEEK),
    "sarvam_moe": _half((4096, 19, 64, 4, 64, 131072, 8e6), **_PARTIAL),
    "seed_oss": _half((4096, 64, 80, 8, 128, 524288, 1e4)),
    "smollm3": _half((2048, 36, 16, 4, None, 32768, 2e6), r.no_rope_layers, no_rope_layer_interval=4),
    "solar_open": _half((4096, 48, 64, 8, 128, 131072, 1e6), **_PARTIAL),
    "stablelm": _half((2560, 32, 32, 32, None, 4096, 1e4), r.plain_heads, partial_rotary_factor=0.25),
    "starcoder2": _half((3072, 30, 24, 2, None, 4096, 1e4)),
    "step3p5": _half((4096, 45, 64, 8, 128, 128000, None), *_STEP3_RULES, keys=_STEP3, **_PARTIAL),
    "t5": _half((512, 6, 8, None, 64, None, None), r.t5, r.unscaled, keys=_T5),
    "t5_gemma_module": _half((2304, 26, 8, 4, 256, 8192, 1e4), r.query_scalar, r.softcap, **_GEMMA2),
    "t5gemma2_decoder": _half((2304, 26, 8, 4, 256, 131072, 1e6), *_GEMMA3, **_GEMMA3_KEYS),
    "ultrabert": _half((4096, 32, 32, None, None, 32768, None), *_ULTRABERT, **_bases(2.56e6, 1e4)),
    "unlimited_ocr": _half((1280, 12, 10, 10, None, 32768, 1e4), r.plain_heads),
    "vaultgemma": _half((2304, 26, 8, 4, 256, 8192, 1e4), r.query_scalar, r.softcap, **_GEMMA2),
    "voxtral_realtime": _half((4096, 32, 32, 8, None, 131072, 1e4)),
    "youtu": _interleaved((2048, 32, 16, None, None, 131072, 1e4), r.latent, r.either_layout, **_DEEPSEEK),
    "zamba": _half((3712, 76, 16, 16, None, 4096, None), r.unrotated, r.zamba),
    "zamba2": _half((2560, 54, 32, None, None, 4096, 1e4), *_ZAMBA2),
    "zaya": _half((2048, 40, 8, 2, 128, 131072, None), r.cycle("hybrid"), r.by_type, **_ZAYA, **_PARTIAL),
}

# Types that Transformers lacks, and the type whose code they run.
ALIASES = {"kimi_k2": "deepseek_v3"}

# Multimodal models that have defaults of their own for their text model.
TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "glmasr": _sizes(2048, 28, 16, 4, None, 8192, 1e4) | {"rope_parameters": {"rope_theta": 1e4}},
    "voxtral": _sizes(3072, 30, 32, 8, 128, 131072, 1e8),
    "voxtral_realtime": _sizes(3072, 26, 32, 8, 128, 131072, 1e6),
}
