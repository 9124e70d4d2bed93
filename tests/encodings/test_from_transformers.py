"""A checkpoint's encoding, against the attention layers of Transformers' own models."""

import subprocess
import sys
import zlib

import jax
import numpy as np
import pytest

import rpe_jax
from rpe_jax import Positions, UsageError, from_transformers
from rpe_jax._errors import UsageWarning
from rpe_jax.encodings.porting.reading import KINDS
from tests.encodings import transformers_oracle as oracle
from tests.encodings.hooks import KEY, assert_close, normal
from tests.encodings.transformers_oracle import HEAD_DIM, LAYERS, SIZES, products
from tests.manual_files import ROOT

GROUPED = {"num_key_value_heads": 2}
OWN_HEADS = GROUPED | {"head_dim": 32}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
GEMMA = OWN_HEADS | {"query_pre_attn_scalar": 24}
# The families that get each kind's optional keys, at several lengths. test_transformers_sweep.py tries all families.
# Each has what its config says beside the sizes, and the number of channels that rotate.
EXTRAS = {
    "deepseek_v3": (
        {"num_key_value_heads": 4, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 4}
        | {"q_lora_rank": 64, "kv_lora_rank": 64, "first_k_dense_replace": LAYERS},
        8,
    ),
    "gemma2": (GEMMA, 32),
    "gemma3": (GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 300.0}, 32),
    "gpt_neox": ({"rotary_pct": 0.5}, 8),
    "gpt_oss": (OWN_HEADS | EXPERTS, 32),
    "llama": (OWN_HEADS, 32),
    "phi3": (GROUPED | {"partial_rotary_factor": 0.75}, 12),
    "qwen2_vl": (GROUPED, 16),
    "qwen3_vl": (OWN_HEADS, 32),
    "smollm3": (GROUPED | {"no_rope_layer_interval": 3}, 16),
}
SECTIONS = {"qwen2_vl": [2, 3, 3], "qwen3_vl": [8, 5, 3]}
NESTED = {"gemma3", "qwen3_vl"}
TRAINED = 64
LONGEST = 4 * TRAINED


def random_scaling(kind, rng, pairs):
    """Draw a `rope_scaling`, in which each optional key is there or not."""
    factor = {"factor": rng.uniform(1.5, 8)}
    trained = {"original_max_position_embeddings": TRAINED}
    lists = {"short_factor": rng.uniform(1, 2, pairs).tolist(), "long_factor": rng.uniform(2, 9, pairs).tolist()}
    bands = {"low_freq_factor": rng.uniform(0.5, 2), "high_freq_factor": rng.uniform(3, 6)}
    gain = {"attention_factor": rng.uniform(0.8, 1.4)}
    yarn = {"beta_fast": rng.uniform(3, 9), "beta_slow": rng.uniform(0.3, 2), "truncate": False}
    mscales = {"mscale": rng.uniform(0.5, 1.5), "mscale_all_dim": rng.uniform(0.5, 1.5)}
    required, optional = {
        "default": ({}, {}),
        "linear": (factor, {}),
        "dynamic": (factor, {}),
        "yarn": (factor, trained | gain | yarn | mscales),
        "longrope": (lists | trained, factor | gain),
        "llama3": (factor | trained | bands, {}),
        "proportional": ({"partial_rotary_factor": rng.uniform(0.3, 0.9)}, factor),
    }[kind]
    chosen = {key: value for key, value in optional.items() if rng.random() < 0.5}
    return {str(rng.choice(["type", "rope_type"])): kind} | required | chosen


def older_config(family, kind, seed=0):
    rng = np.random.default_rng([seed, zlib.crc32(f"{family} {kind}".encode())])
    extras, turned = EXTRAS[family]
    config = SIZES | extras | {"max_position_embeddings": LONGEST}
    config["rotary_emb_base" if family == "gpt_neox" else "rope_theta"] = 10 ** rng.uniform(2, 6)
    config["rope_scaling"] = random_scaling(kind, rng, turned // 2)
    if family in SECTIONS:
        config["rope_scaling"]["mrope_section"] = SECTIONS[family]
    if family == "phi3":
        config["original_max_position_embeddings"] = TRAINED // 2
    if family == "gemma3":  # Transformers reads no "type" here
        config["rope_scaling"]["rope_type"] = kind
    if family in NESTED:
        return {"model_type": family, "text_config": config | {"model_type": f"{family}_text"}}
    return config | {"model_type": family}


def runs_in_transformers(family, kind):
    """Phi-3 refuses most kinds."""
    return family != "phi3" or kind in ("default", "longrope")


def assert_same_logits(config, lengths=(TRAINED // 2, TRAINED + 1, 3 * LONGEST), coords=1):
    """Compare every layer, for the config as it is and as Transformers saves it."""
    errors = []
    for length in lengths:
        positions = np.random.default_rng(length).integers(length, size=(6, coords))
        positions[-1] = length - 1
        layers = oracle.attention_layers(config, positions.squeeze())
        newer = oracle.newer_spelling(config)
        calls = (config, length), (newer, length), (config, None)
        for index, seen in layers.items():
            for enc, dims in {from_transformers(each, layer=index, length=given) for each, given in calls}:
                assert (dims.num_heads, dims.kv_heads, dims.head_dim) == (seen.q.shape[1], *seen.k.shape[1:])
                assert rpe_jax.encoding(str(enc)) == enc == rpe_jax.encoding(enc.spec(complete=True))
                params = enc.init_attention(KEY, dims)
                q, k = (np.asarray(enc.rotate(params, x, positions)) for x in (seen.q, seen.k))
                scale = enc.logit_scale or dims.head_dim**-0.5
                errors.append(np.abs(scale * products(q, k) - seen.logits).max() / np.abs(seen.logits).max())
    assert max(errors) < 1e-4


CASES = [(family, kind) for family in EXTRAS for kind in KINDS if runs_in_transformers(family, kind)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), CASES)
def test_logits_equal_those_of_transformers(family, kind):
    assert_same_logits(older_config(family, kind), coords=3 if family in SECTIONS else 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize(("family", "kind"), [("gpt_neox", "yarn"), ("deepseek_v3", "yarn"), ("phi3", "longrope")])
def test_the_optional_keys_on_a_partly_turned_head(family, kind, seed):
    assert_same_logits(older_config(family, kind, seed), lengths=[LONGEST])


GPTJ = {"model_type": "gptj", "n_embd": 64, "n_head": 4, "n_layer": 2, "rotary_dim": 8, "vocab_size": 8, "rotary": True}
FALCON = SIZES | {"model_type": "falcon", "num_kv_heads": 2}
GEMMA4 = SIZES | GROUPED | {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        GPTJ,
        GEMMA4,
        GEMMA4 | {"attention_k_eq_v": True},
        older_config("deepseek_v3", "yarn") | {"rope_interleave": False},
        older_config("smollm3", "default") | {"no_rope_layers": [0, 1, 1, 0]},
        older_config("phi3", "longrope")
        | {"rope_scaling": {"type": "su", "short_factor": [1] * 6, "long_factor": [3] * 6}},
        older_config("gpt_oss", "default") | {"rope_scaling": None},
        FALCON | {"new_decoder_architecture": True},
        FALCON | {"multi_query": False},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_families_own_spellings(config):
    assert_same_logits(config)


@pytest.mark.slow
def test_qwen2_vl_calls_the_default_kind_mrope():
    config = older_config("qwen2_vl", "default") | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    assert_same_logits(config, coords=3)


@pytest.mark.slow
@pytest.mark.parametrize("grid", [(3, 3), (2, 5)])
def test_dinov3_turns_patches_and_not_its_prefix_tokens(grid):
    torch = pytest.importorskip("torch")
    config = SIZES | {"model_type": "dinov3_vit", "patch_size": 2, "image_size": 6, "num_register_tokens": 2}
    config |= {"rope_theta": 70.0}
    model = pytest.importorskip("transformers").AutoModel.from_config(oracle.parsed(config)).eval()
    inputs = {"pixel_values": torch.tensor(normal(1, 3, 2 * grid[0], 2 * grid[1]))}
    rotated = oracle.record_attention(model, inputs)[0]
    model.rotary_emb.register_forward_hook(oracle.no_rotation)
    plain = oracle.record_attention(model, inputs)[0]
    enc, dims = from_transformers(oracle.newer_spelling(config))
    assert (enc, dims) == from_transformers(config) and not enc.relative and rotated.scale == HEAD_DIM**-0.5
    for x, expected in [(plain.q, rotated.q), (plain.k, rotated.k)]:
        assert_close(enc.rotate(enc.init_attention(KEY, dims), x, Positions.for_grid(*grid).with_prefix(3)), expected)


def test_every_kind_is_in_the_manual():
    page = (ROOT / "docs/porting.md").read_text("utf-8")
    assert [name for name in KINDS if f"`{name}`" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_attend_and_the_flax_module_use_the_layers_own_scale(family):
    from flax import nnx

    from rpe_jax.nn import PositionalModule

    config = older_config(family, "yarn")
    config["rope_scaling"]["mscale_all_dim"] = 1.0
    positions = np.arange(0, 60, 10)
    seen = oracle.attention_layers(config, positions)[0]
    enc, dims = from_transformers(config)
    assert enc.logit_scale == pytest.approx(seen.scale) and seen.scale != dims.head_dim**-0.5
    one_hot = np.broadcast_to(np.eye(6, dtype=np.float32)[:, None], (6, dims.kv_heads, 6))
    weights = enc.attend(enc.init_attention(KEY, dims), seen.q, seen.k, one_hot, positions)
    capped = 50 * np.tanh(seen.logits / 50) if family == "gemma2" else seen.logits
    assert_close(weights.swapaxes(0, 1), jax.nn.softmax(capped))
    q, k = PositionalModule(enc, dims, rngs=nnx.Rngs(0))(seen.q, seen.k, positions)
    assert_close(products(q, k) / dims.head_dim**0.5, seen.logits, atol=1e-4)


CHECKED = [older_config("llama", kind) for kind in KINDS]
CHECKED += [older_config(family, "yarn") for family in ("gpt_neox", "deepseek_v3", "qwen2_vl", "qwen3_vl", "gemma2")]
CHECKED += [older_config("phi3", "longrope"), GPTJ, SIZES | {"model_type": "dinov3_vit"}]
CHECKED += [SIZES | {"model_type": "nanochat"}]


@pytest.mark.slow
@pytest.mark.parametrize("config", CHECKED, ids=lambda config: config["model_type"])
def test_the_encoding_and_its_string_pass_every_check(config):
    enc, dims = from_transformers(config, length=3 * LONGEST)
    string, _ = rpe_jax.to_cayley(enc, enc.init_attention(KEY, dims))
    rpe_jax.check_encoding(enc, dims).raise_if_failed()
    rpe_jax.check_encoding(str(string), dims).raise_if_failed()


@pytest.mark.slow
@pytest.mark.parametrize("learned", [True, False])
@pytest.mark.parametrize("config", CHECKED, ids=lambda config: config["model_type"])
def test_string_starts_with_the_same_queries_and_keys(config, learned):
    enc, dims = from_transformers(config, length=3 * LONGEST)
    params = enc.init_attention(KEY, dims)
    string, string_params = rpe_jax.to_cayley(enc, params, learned=learned)
    assert set(string_params) == {"dims", "skew", *["frequencies"] * learned}
    folded = string.fold(string_params)
    assert string.logit_scale == folded.encoding.logit_scale == enc.logit_scale
    positions = Positions(10 * normal(5, dims.coords), prefix=1)
    for x in (normal(5, dims.num_heads, dims.head_dim), normal(5, dims.kv_heads, dims.head_dim)):
        assert_close(string.rotate(string_params, x, positions), enc.rotate(params, x, positions))
        assert_close(folded.encoding.rotate(folded.params, x, positions), enc.rotate(params, x, positions))


LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4}
UNKNOWN = LLAMA | {"model_type": "newcomer", "rope_theta": 500.0}


def test_an_unknown_family_needs_only_a_layout():
    usual = {"attention_dropout": 0.1, "attention_bias": True, "use_qk_norm": True, "num_key_value_heads": 4}
    enc, dims = from_transformers(UNKNOWN | usual | {"partial_rotary_factor": 0.5}, layout="interleaved")
    assert (str(enc), dims) == ("rope(rotary_dim=8,base=500.0)", rpe_jax.Dims(4, 16, kv_heads=4))


def test_a_layout_overrides_the_family():
    assert from_transformers(LLAMA, layout="interleaved")[0].layout == "interleaved"


def test_a_wrapper_gives_its_text_model():
    assert from_transformers({"model_type": "llava", "text_config": LLAMA}) == from_transformers(LLAMA)


def test_a_switch_that_is_off_is_no_unknown_key():
    assert from_transformers(LLAMA | {"rope_interleaved": False}) == from_transformers(LLAMA)


def test_a_share_that_transformers_ignores_is_ignored_with_a_warning():
    with pytest.warns(UsageWarning, match="partial_rotary_factor"):
        assert from_transformers(LLAMA | {"partial_rotary_factor": 0.5}) == from_transformers(LLAMA)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (UNKNOWN, {}, "'newcomer'.*layout="),
        (LLAMA | {"model_type": "newcomer"}, {"layout": "half"}, "rope_theta is missing"),
        (UNKNOWN | {"attention_multiplier": 0.1}, {"layout": "half"}, "'newcomer'.*attention_multiplier"),
        (UNKNOWN | {"query_pre_attn_scalar": 24}, {"layout": "half"}, "query_pre_attn_scalar"),
        (UNKNOWN | {"attn_logit_softcapping": 50.0}, {"layout": "half"}, "attn_logit_softcapping"),
        (UNKNOWN | {"sliding_window_pattern": 4}, {"layout": "half"}, "sliding_window_pattern"),
        (UNKNOWN | {"scale_attn_weights": False}, {"layout": "half"}, "scale_attn_weights"),
        (UNKNOWN | {"max_attn_value": 30}, {"layout": "half"}, "max_attn_value"),
        (UNKNOWN | {"use_dynamic_ntk": True}, {"layout": "half"}, "use_dynamic_ntk"),
        (UNKNOWN | {"attn_config": {"rope_theta": 5.0}}, {"layout": "half"}, "attn_config"),
        (UNKNOWN | {"head_size": 32}, {"layout": "half"}, "head_size"),
        (UNKNOWN | {"num_query_groups": 2}, {"layout": "half"}, "num_query_groups"),
        (UNKNOWN | {"qk_nope_head_dim": 8}, {"layout": "half"}, "qk_nope_head_dim"),
        (UNKNOWN | {"layer_types": ["sliding_attention", "full_attention"]}, {"layout": "half"}, "layer_types"),
        (LLAMA | {"per_layer_config": {"1": {"head_dim": 8}}}, {}, "key per_layer_config"),
        (GEMMA4 | {"per_layer_config": {"01": {"rope_theta": 5.0}}}, {"layer": 1}, "rope_theta in per_layer_config"),
        ({"model_type": "llama4"}, {"layer": 3}, "position 8191.*length="),
        ({"model_type": "ministral3"}, {"length": 16385}, "position 16384.*llama_4_scaling_beta"),
        (UNKNOWN | {"rope_scaling": {"mrope_section": [2, 3, 3]}}, {"layout": "half"}, "mrope_interleaved"),
        (LLAMA | {"rope_scaling": {"type": "wobble"}}, {}, "rope_type 'wobble'"),
        (LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2, "wobble": 1}}, {}, "key wobble"),
        (LLAMA | {"rope_scaling": {"mrope_section": [2, 3, 3]}}, {}, "key mrope_section"),
        (LLAMA | {"rope_ratio": 50}, {}, "key rope_ratio"),
        (LLAMA | {"rope_interleaved": True}, {}, "key rope_interleaved"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, {}, "factor is missing"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": "4"}}, {}, "factor must be a finite number"),
        (LLAMA | {"rope_scaling": "linear"}, {}, "rope_scaling.*dictionary"),
        (
            LLAMA | {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}},
            {},
            "8 rotated pairs",
        ),
        (LLAMA | {"num_attention_heads": 0}, {}, "num_attention_heads"),
        (LLAMA | GROUPED | {"model_type": "qwen2_vl"}, {}, "add up to the 8 rotated pairs"),
        (LLAMA | {"model_type": "phi", "partial_rotary_factor": 0.2}, {}, "3 of a head's 16"),
        (LLAMA, {"layer": -1}, "layer must be at least 0"),
        (LLAMA, {"length": 0}, "length must be at least 1"),
        (LLAMA, {"layout": "halves"}, "layout 'halves'"),
    ],
)
def test_it_never_guesses(config, options, message):
    with pytest.raises(UsageError, match=message):
        from_transformers(config, **options)


@pytest.mark.slow
def test_it_imports_neither_torch_nor_transformers():
    program = (
        "import sys, rpe_jax; rpe_jax.from_transformers({'model_type': 'llama'});"
        "assert not {'torch', 'transformers', 'flax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(("family", "other"), [("gemma3", 5), ("smollm3", 3), ("cohere2", 3)])
def test_leaving_the_layer_out_is_refused_if_the_layers_differ(family, other):
    config = {"model_type": family}
    with pytest.raises(UsageError, match=f"layer {other} has another.*layer="):
        from_transformers(config)
    first = from_transformers(config, layer=0)
    assert first == from_transformers(config, layer=other - 1)
    assert first != from_transformers(config, layer=other)
