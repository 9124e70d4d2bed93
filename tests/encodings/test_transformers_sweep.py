"""Each rotary language model of Transformers gets the logits that its own code gives, or is refused by name."""

import functools
import gc
import warnings

import numpy as np
import pytest

import rpe_jax
from rpe_jax import Dims, UsageError, from_transformers
from rpe_jax._errors import UsageWarning
from rpe_jax.encodings.porting.families import FAMILIES
from rpe_jax.encodings.porting.model_types import LEARNED_TABLES, OTHER_TYPES
from tests.encodings import transformers_oracle as oracle
from tests.encodings import transformers_sweep as sweep
from tests.encodings.hooks import KEY, assert_close, normal
from tests.manual_files import ROOT

pytestmark = pytest.mark.slow

LENGTH = 3 * sweep.TRAINED
POSITIONS = np.array([[0, 5, 2], [3, 1, 9], [11, 30, 7], [70, 8, 100], [LENGTH - 1, 90, 40]])
ROTARY = sweep.rotary_types()
ACCEPTED = [name for name in ROTARY if sweep.in_table(name)]


@pytest.fixture(autouse=True, scope="module")
def for_tiny_models():
    """They run faster on one thread, and if the collector of garbage need not visit all of Transformers."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
    rotated_basis.cache_clear()


def ported_layers(config, count):
    with warnings.catch_warnings(action="ignore", category=UsageWarning):
        return [from_transformers(config, layer=index, length=LENGTH) for index in range(count)]


@functools.lru_cache(1024)
def rotated_basis(enc, head_dim, coords):
    """Return what `rotate` makes of each unit vector at each position, for the encoding that the spec gives back."""
    assert rpe_jax.encoding(str(enc)) == enc == rpe_jax.encoding(enc.spec(complete=True))
    units = np.tile(np.eye(head_dim, dtype=np.float32), (len(POSITIONS), 1, 1))
    params = enc.init_attention(KEY, Dims(head_dim, head_dim, coords))
    return np.asarray(enc.rotate(params, units, POSITIONS[:, :coords]))


def gives_logits(enc, dims, seen):
    if (dims.num_heads, dims.kv_heads, dims.head_dim) != (seen.q.shape[1], *seen.k.shape[1:]):
        return False
    rotation = rotated_basis(enc, dims.head_dim, dims.coords)
    logits = (enc.logit_scale or dims.head_dim**-0.5) * oracle.products(seen.q @ rotation, seen.k @ rotation)
    close = np.abs(logits - seen.logits).max() < 1e-4 * np.abs(seen.logits).max()
    return close and enc.logit_softcap == seen.softcap


def run_transformers(config):
    """Return what the layers saw, at (t, h, w) positions if the model's rotary code has sections."""
    if oracle.has_sections(config):
        return oracle.attention_layers(config, POSITIONS)
    return oracle.attention_layers(config, POSITIONS[:, 0])


def wrong_layers(config, seen):
    """Return the layers that differ from Transformers'. One without attention must rotate nothing."""
    wrong = {}
    for index, (enc, dims) in enumerate(ported_layers(config, sweep.LAYERS)):
        right = gives_logits(enc, dims, seen[index]) if index in seen else not enc.hooks
        if not right:
            wrong[index] = (str(enc), dims)
    return wrong


@functools.cache
def assert_becomes_string(enc, dims):
    params = enc.init_attention(KEY, dims)
    string, string_params = rpe_jax.to_cayley(enc, params)
    x, positions = normal(len(POSITIONS), dims.kv_heads, dims.head_dim), POSITIONS[:, : dims.coords]
    assert (string.logit_scale, string.logit_softcap) == (enc.logit_scale, enc.logit_softcap)
    assert_close(string.rotate(string_params, x, positions), enc.rotate(params, x, positions), atol=1e-4)


@pytest.mark.parametrize("model_type", ACCEPTED)
def test_the_default_config_gives_the_same_logits(model_type):
    config = sweep.tiny_config(model_type)
    seen = run_transformers(config)
    assert seen
    assert wrong_layers(config, seen) == {}
    assert wrong_layers(oracle.newer_spelling(config), seen) == {}
    for enc, dims in ported_layers(config, sweep.LAYERS):
        assert_becomes_string(enc, dims)


@pytest.mark.parametrize("model_type", ACCEPTED)
def test_each_setting_gives_the_same_logits_or_is_refused_by_name(model_type):
    tiny = sweep.tiny_config(model_type)
    enc, dims = max(ported_layers(tiny, sweep.LAYERS), key=lambda layer: len(layer[0].hooks))
    pairs = (getattr(enc, "rotary_dim", None) or dims.head_dim) // 2
    faults = []
    compared = 0
    for key, config in [*sweep.scaled_configs(tiny, pairs), *sweep.changed_configs(tiny)]:
        try:
            seen = run_transformers(config)
        except Exception:  # Transformers has no such model, and says so in many ways
            continue
        compared += 1
        for spelling in (config, oracle.newer_spelling(config)):
            try:
                wrong = wrong_layers(spelling, seen)
            except UsageError as error:
                wrong = key not in str(error) and str(error)
            if wrong:
                faults.append((key, config[key], wrong))
    assert faults == []
    assert compared >= 3


@pytest.mark.parametrize(
    ("model_type", "mistaken_for"),
    [("exaone4", "llama"), ("nanochat", "llama"), ("granitemoe", "llama"), ("helium", "llama"), ("gemma2", "gemma")],
)
def test_the_sweep_notices_another_familys_encoding(model_type, mistaken_for):
    config = sweep.tiny_config(model_type)
    assert wrong_layers(config | {"model_type": mistaken_for}, run_transformers(config))


def outcome(config, layer):
    try:
        return from_transformers(config, layer=layer, length=LENGTH)
    except UsageError as error:
        return str(error)


@pytest.mark.parametrize("model_type", [*ACCEPTED, *sweep.WITHOUT_ROPE, "dinov3_vit"])
def test_a_config_may_leave_out_what_transformers_has_a_default_for(model_type):
    bare = {"model_type": model_type} | sweep.NO_DEFAULT.get(model_type, {})
    layers = getattr(oracle.parsed(bare), "num_hidden_layers", 0)
    saved = oracle.newer_spelling(bare)
    for layer in {*range(min(layers, 12)), layers - 1}:
        assert from_transformers(bare, layer=layer, length=LENGTH) == outcome(saved, layer)
    defaults = FAMILIES[model_type.removesuffix("_text")].defaults
    for key, value in defaults.items():
        if isinstance(value, int | float) and key in saved and key not in bare:
            assert value == saved[key], key


MULTIMODAL = [name for name, text in sweep.text_types().items() if text != name and text in ACCEPTED]


@pytest.mark.parametrize("model_type", [name for name in MULTIMODAL if "text_config" in sweep.fields(name)])
def test_a_multimodal_model_has_the_text_model_that_transformers_gives_it(model_type):
    text_type = sweep.text_types()[model_type]
    needed = sweep.NO_DEFAULT.get(text_type, {})
    typed = {"model_type": model_type, "text_config": needed | {"model_type": text_type}}
    configs = [typed]
    if sweep.in_table(model_type):
        configs.append(typed | {"text_config": needed})
    if sweep.in_table(model_type) and model_type != "voxtral_realtime":  # which takes any type's config
        configs.append(typed | {"text_config": needed | {"model_type": "cohere"}})
    for config in configs:
        saved = oracle.parsed(config).get_text_config().to_dict() | {"model_type": text_type}
        for layer in (0, 3, 5):
            assert from_transformers(config, layer=layer, length=LENGTH) == outcome(saved, layer)


@pytest.mark.parametrize("model_type", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_a_model_that_speaks_gives_the_text_model_of_its_thinker(model_type):
    text_config = sweep.tiny_config(f"{model_type}_text")
    saved = oracle.newer_spelling({"model_type": model_type, "thinker_config": {"text_config": text_config}})
    assert from_transformers(saved) == from_transformers(text_config)


@pytest.mark.parametrize("layout", [None, "half"])
def test_every_other_type_of_transformers_is_refused_by_name(layout):
    assert OTHER_TYPES.read_text("utf-8") == sweep.other_types(), sweep.__doc__
    plain = oracle.SIZES | {"rope_theta": 1e4}
    for name in sweep.other_types().split():
        with pytest.raises(UsageError, match=f"'{name}' (is in Transformers|adds a learned table)"):
            from_transformers(plain | {"model_type": name}, layout=layout)


@pytest.mark.parametrize("model_type", LEARNED_TABLES)
def test_the_types_that_are_told_of_a_learned_table_have_one(model_type):
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        model = sweep.transformers.AutoModel.from_config(sweep.CONFIGS[model_type]())
    assert any("position" in name or "wpe" in name for name, _ in model.named_parameters())


def test_the_table_holds_what_is_tested_and_the_manual_tells_of_it():
    assert {name.removesuffix("_text") for name in [*ACCEPTED, *sweep.WITHOUT_ROPE, "dinov3_vit"]} == set(FAMILIES)
    assert len(ACCEPTED) >= 0.85 * len(ROTARY)
    page = sweep.PAGE.read_text("utf-8")
    assert page == sweep.page_with_families(), sweep.__doc__
    assert [name for name in ROTARY if f"`{name.removesuffix('_text')}`" not in page] == []
    for text in (page, (ROOT / "README.md").read_text("utf-8")):
        assert f"{len(ACCEPTED)} of the {len(ROTARY)}" in text


T5 = {"d_model": 48, "d_kv": 4, "num_heads": 6, "d_ff": 8, "num_layers": 1}
BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BIASED = [
    {"model_type": "bloom", "n_embed": 48, "n_head": 6, "n_layer": 1},
    {"model_type": "mpt", "d_model": 48, "n_heads": 6, "n_layers": 1},
    {"model_type": "mpt", "d_model": 48, "n_heads": 4, "n_layers": 1, "attn_config": {"softmax_scale": 0.9}},
    {"model_type": "falcon", "hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 1, "alibi": True},
    T5 | {"model_type": "t5"},
    T5 | BUCKETS | {"model_type": "t5", "is_decoder": True},
    T5 | BUCKETS | {"model_type": "mt5"},
]


@pytest.mark.parametrize("config", BIASED, ids=lambda config: config["model_type"])
def test_a_model_with_a_bias_gives_the_same_attention_weights(config):
    tokens = 20
    q, k, weights, table = oracle.biased_attention(config | {"vocab_size": 32, "initializer_range": 0.2}, tokens)
    enc, dims = from_transformers(config)
    assert rpe_jax.encoding(str(enc)) == enc
    assert (dims.num_heads, dims.kv_heads, dims.head_dim) == (q.shape[1], *k.shape[1:])
    params = enc.init_attention(KEY, dims)
    if table is not None:
        params[0]["table"] = params[0]["table"].at[:-3].set(table)
    one_hot = np.tile(np.eye(tokens, dtype=np.float32)[:, None], (1, dims.kv_heads, 1))
    assert_close(enc.attend(params, q, k, one_hot, np.arange(tokens)).swapaxes(0, 1), weights)
