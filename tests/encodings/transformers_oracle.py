"""Tiny random models of Transformers, and what their attention layers make of their queries and keys."""

import contextlib
import copy
import functools
import importlib.util
import inspect
import json
import re
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

LAYERS = 4
HEAD_DIM = 16
SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 8,
    "vocab_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.125,
}

_STACK = r"((encoder|model|L_module)\.)?(layers?|h|blocks?)"
# The text models whose class is not named after its config.
_MODELS = {
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "step3p5": "Step3p7TextModel",
    "t5_gemma_module": "T5GemmaEncoder",
    "t5gemma2_decoder": "T5Gemma2Decoder",
}


class Seen(NamedTuple):
    """One layer's queries and keys as [tokens, heads, head_dim], its logits, and the scale and cap that made them."""

    q: np.ndarray
    k: np.ndarray
    logits: np.ndarray
    scale: float
    softcap: float | None


def parsed(config):
    """Read a config.json as Transformers does."""
    transformers = pytest.importorskip("transformers")
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def newer_spelling(config):
    """Return the config.json that today's Transformers saves for the same model."""
    return json.loads(parsed(config).to_json_string())


def modeling(config_class):
    """Return the module with the code of a config's models. Some types have none, and run another type's."""
    name = config_class.__module__.replace("configuration_", "modeling_")
    if importlib.util.find_spec(name) is None:
        name = pytest.importorskip("transformers").MODEL_MAPPING[config_class].__module__
    return importlib.import_module(name)


def has_sections(config):
    """Tell whether the text model's own code reads M-RoPE's sections."""
    return _reads_sections(modeling(pytest.importorskip("transformers").CONFIG_MAPPING[config["model_type"]]))


@functools.cache
def _reads_sections(code):
    return "self.mrope_section" in inspect.getsource(code)


def attention_layers(config, positions):
    """Run the text model at these positions, `[tokens]` or `[tokens, 3]`.

    Return, by layer number, the logits and the queries and keys that the layer has when no position acts on them.
    """
    torch = pytest.importorskip("torch")
    model = _random_model(parsed(config).get_text_config())
    ids = torch.tensor(positions).movedim(0, -1).unsqueeze(-2)
    inputs = {"input_ids": torch.arange(len(positions))[None] + 2, "use_cache": False}
    if model.config.model_type == "voxtral_realtime_text":
        inputs["t_cond"] = torch.zeros(1, 1, model.config.hidden_size)
    if model.config.model_type == "idefics":
        inputs["image_encoder_embeddings"] = torch.zeros(1, 1, 1, 8)
        inputs["image_attention_mask"] = torch.ones(1, len(positions), 1)
    if model.config.model_type == "t5gemma2_decoder":
        inputs["encoder_hidden_states"] = torch.zeros(1, 1, model.config.hidden_size)
    rotated = record_attention(model, inputs | {"position_ids": ids})
    with _without_rotation(model):
        plain = record_attention(model, inputs | {"position_ids": 0 * ids})
    return {index: seen._replace(q=plain[index].q, k=plain[index].k) for index, seen in rotated.items()}


def products(q, k):
    """Return q . k for every head and pair, with each key head repeated over its group."""
    return np.einsum("qhd,khd->hqk", q, np.repeat(k, q.shape[1] // k.shape[1], axis=1))


def record_attention(model, inputs):
    """Collect what each layer's attention receives. Attention gives zeros, so no layer depends on a rotation."""
    torch = pytest.importorskip("torch")
    calls = {}
    current = []
    stack = next(module for name, module in model.named_modules() if re.fullmatch(_STACK, name))
    hooks = [
        layer.register_forward_pre_hook(lambda *_, index=index: current.append(index))
        for index, layer in enumerate(stack)
    ]

    def record(module, q, k, v, *arguments, scaling=None, softcap=None, **options):
        queries = _tokens_first(q)
        keys = _tokens_first(k)[: len(queries)]  # DeepSeek-V4 appends summaries of its keys
        scale = scaling or q.shape[-1] ** -0.5
        if current:
            calls.setdefault(current[-1], Seen(queries, keys, scale * products(queries, keys), scale, softcap))
        return torch.zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    transformers = pytest.importorskip("transformers")
    transformers.AttentionInterface.register("record", record)
    transformers.AttentionMaskInterface.register("record", transformers.AttentionMaskInterface()["eager"])
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = "record"
        _record_without_interface(module, record, inputs.get("position_ids"))
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return calls


def _record_without_interface(module, record, positions):
    """Two models do not use `AttentionInterface`. RoFormer also counts its tokens, and ignores their positions."""
    name = type(module).__name__
    if name == "GPTNeoXJapaneseAttention":
        module._attn = lambda *arguments: (record(module, *arguments)[0].transpose(1, 2), None)
    if name == "RoFormerSinusoidalPositionalEmbedding":
        module.forward = lambda *_: module.weight[positions[0]]
    if name == "RoFormerSelfAttention":

        def rotate(table, *vectors):
            q, k, *_ = type(module).apply_rotary_position_embeddings(table, *vectors)
            record(module, q, k, k)
            return [0 * each for each in vectors]

        module.apply_rotary_position_embeddings = rotate


def biased_attention(config, tokens):
    """Return the first layer's queries, keys and attention weights, and T5's table or None."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = pytest.importorskip("transformers").AutoModel.from_config(parsed(config), attn_implementation="eager")
    if model.config.is_encoder_decoder:
        model = model.decoder if config.get("is_decoder") else model.encoder
    factors = []

    class FirstProduct(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            options = options or {}
            if function.__name__ == "baddbmm":
                factors.append((options["batch1"][None], options["batch2"][None]))
            if function.__name__ == "matmul" and arguments[0].ndim == 4:
                factors.append(arguments)
            return function(*arguments, **options)

    with torch.no_grad(), FirstProduct():
        output = model.eval()(input_ids=torch.arange(tokens)[None], output_attentions=True, use_cache=False)
    q, k = factors[0]
    keys = _tokens_first(k.transpose(2, 3))[:, : getattr(model.config, "num_key_value_heads", None)]
    tables = [table.detach().numpy() for name, table in model.named_parameters() if "relative_attention_bias" in name]
    return _tokens_first(q), keys, output.attentions[0][0].numpy(), next(iter(tables), None)


def no_rotation(module, inputs, tables):
    """A hook that replaces a rotary module's cosines and sines, or its complex numbers, by those of the angle 0."""
    if not isinstance(tables, tuple):
        return tables * 0 + 1
    cos, sin = tables
    return cos * 0 + 1, sin * 0


@contextlib.contextmanager
def _without_rotation(model):
    """At position 0 no pair rotates, but YaRN's gain still acts, and DeepSeek still sorts its channels into halves."""
    for module in model.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(no_rotation)
        if hasattr(module, "attn_temperature_tuning"):  # Llama 4 counts the tokens, and ignores their positions
            module.attn_temperature_tuning = False
    code = inspect.getmodule(model)
    with mock.patch.object(code, "apply_rotary_pos_emb_interleave", lambda q, k, *_, **__: (q, k), create=True):
        yield


def _random_model(config):
    """Norms get random gains too, so that one which acts after the rotation shows."""
    torch = pytest.importorskip("torch")
    code = modeling(type(config))
    stem = type(config).__name__.removesuffix("Config")
    names = [_MODELS.get(config.model_type, f"{stem}Model"), f"{stem}TextModel", f"{stem.removesuffix('Text')}Model"]
    own = [getattr(code, name) for name in names if hasattr(code, name)]
    model_class = own[0] if own else pytest.importorskip("transformers").MODEL_MAPPING[type(config)]
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and "att" in name:
                parameter += 0.2 * torch.rand_like(parameter)
            if "temporal_block.linear_out" in name:  # RecurrentGemma's recurrence restarts at each position 0
                parameter.zero_()
    return model


def _tokens_first(x):
    return x[0].transpose(0, 1).float().numpy().copy()
