"""SmolLM2 in plain JAX: its own RoPE from `from_transformers`, `enc.attend`, and a KV cache.

pip install ".[hub]" tokenizers
python -m examples.smollm2 "The capital of France is" [--string]
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import rpe_jax

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """Weights under the checkpoint's names. Those of the layers are stacked, with the encoding's under "encoding"."""

    embedding: Float[Array, "vocabulary width"]
    layers: dict[str, Any]
    norm: Float[Array, " width"]
    encoding: rpe_jax.Encoding = dataclasses.field(metadata={"static": True})
    dims: rpe_jax.Dims = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})
    end_token: int = dataclasses.field(metadata={"static": True})


class Cache(NamedTuple):
    """Rotated keys and their values, each `[layers, slots, kv_heads, head_dim]`."""

    keys: Array
    values: Array


def load_model() -> Model:
    """Download the checkpoint. No channel is reordered, since the encoding knows the checkpoint's layout."""
    config = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text("utf-8"))
    tensors = load_file(hf_hub_download(NAME, "model.safetensors"))
    # All of Llama's layers have one encoding. For a model such as Gemma 3, ask for each with layer=.
    encoding, dims = rpe_jax.from_transformers(config)

    names = [key.removeprefix("model.layers.0.") for key in tensors if key.startswith("model.layers.0.")]
    layers = []
    for index in range(config["num_hidden_layers"]):
        layer = {name.split(".")[-2]: tensors[f"model.layers.{index}.{name}"] for name in names}
        layers.append(layer | {"encoding": encoding.init_attention(jax.random.key(index), dims)})
    return Model(
        embedding=jnp.asarray(tensors["model.embed_tokens.weight"], jnp.float32),
        layers=jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays), jnp.float32), *layers),
        norm=jnp.asarray(tensors["model.norm.weight"], jnp.float32),
        encoding=encoding,
        dims=dims,
        epsilon=config["rms_norm_eps"],
        end_token=config["eos_token_id"],
    )


def with_string(model: Model) -> Model:
    """Give every layer a learnable Cayley-STRING in place of its RoPE. The outputs stay as they are."""
    encoding, params = rpe_jax.to_cayley(model.encoding, model.layers["encoding"])
    depth = len(model.layers["q_proj"])
    stacked = jax.tree.map(lambda array: jnp.stack([array] * depth), params)
    return dataclasses.replace(model, encoding=encoding, layers=model.layers | {"encoding": stacked})


def empty_cache(model: Model, slots: int) -> Cache:
    """Make room for this many tokens."""
    shape = (len(model.layers["q_proj"]), slots, model.dims.kv_heads, model.dims.head_dim)
    return Cache(jnp.zeros(shape), jnp.zeros(shape))


@jax.jit
def forward(
    model: Model, cache: Cache, tokens: Int[Array, " tokens"], start: int | Array
) -> tuple[Float[Array, "tokens vocabulary"], Cache]:
    """Return the logits of tokens that stand from position `start` on, and the cache with those tokens in it."""
    encoding = model.encoding
    positions = start + jnp.arange(len(tokens))

    def norm(x: Array, weight: Array) -> Array:
        return weight[None] * x * jax.lax.rsqrt((x**2).mean(axis=-1, keepdims=True) + model.epsilon)

    def heads(x: Array, weight: Array) -> Array:
        return (x @ weight.T).reshape(len(x), -1, model.dims.head_dim)

    def block(x: Array, layer_and_cache: tuple[dict[str, Any], Cache]) -> tuple[Array, Cache]:
        layer, cached = layer_and_cache
        params = layer["encoding"]
        y = norm(x, layer["input_layernorm"])
        q, k, v = (heads(y, layer[name]) for name in ("q_proj", "k_proj", "v_proj"))

        # A key is rotated once, on its way into the cache. Being causal, attention does not read the empty slots.
        keys = jax.lax.dynamic_update_slice_in_dim(cached.keys, encoding.rotate(params, k, positions), start, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(cached.values, v, start, axis=0)
        mixed = encoding.attend(params, q, keys, values, positions, keys_rotated=True, causal=True, query_offset=start)
        x = x + mixed.reshape(len(x), -1) @ layer["o_proj"].T

        y = norm(x, layer["post_attention_layernorm"])
        hidden = jax.nn.silu(y @ layer["gate_proj"].T) * (y @ layer["up_proj"].T)
        return x + hidden @ layer["down_proj"].T, Cache(keys, values)

    x, cache = jax.lax.scan(block, model.embedding[tokens], (model.layers, cache))
    return norm(x, model.norm) @ model.embedding.T, cache


def generate(model: Model, prompt: list[int], most_tokens: int) -> list[int]:
    """Continue the prompt with the likeliest token at each step, up to the end token."""
    cache = empty_cache(model, len(prompt) + most_tokens)
    unread = prompt
    start = 0
    written = []
    while len(written) < most_tokens and model.end_token not in written:
        logits, cache = forward(model, cache, jnp.array(unread), start)
        start += len(unread)
        unread = [int(logits[-1].argmax())]
        written += unread
    return written


def main() -> None:
    """Print a prompt with its continuation."""
    parser = argparse.ArgumentParser(description="Continue a prompt with SmolLM2.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=30, help="the most tokens to add")
    parser.add_argument("--string", action="store_true", help="turn the model's RoPE into Cayley-STRING first")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1:
        parser.error("Give a prompt that is not empty, and at least 1 for --tokens.")

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    model = load_model()
    if arguments.string:
        model = with_string(model)
    written = generate(model, tokenizer.encode(arguments.prompt).ids, arguments.tokens)
    print(arguments.prompt + tokenizer.decode(written))


if __name__ == "__main__":
    main()
