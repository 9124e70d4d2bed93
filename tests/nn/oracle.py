"""A slow float64 ViT that shares no code with the library: P at every token, and every block in full."""

import jax
import numpy as np
import scipy.special
from flax import nnx

from rpe_jax import make_sparse_mask
from rpe_jax.nn import VisionTransformer
from tests.functional import oracles

SIZES = {"img_size": (4, 6), "patch_size": 2, "in_channels": 3, "num_classes": 5, "embed_dim": 16, "num_heads": 2}


def random_model(**options):
    """A model in evaluation mode whose parameters are all drawn by NumPy."""
    return randomise(lambda: VisionTransformer(**SIZES | {"depth": 2} | options, rngs=nnx.Rngs(0)))


def randomise(build):
    """The same for any module."""
    graphdef, state = nnx.split(nnx.eval_shape(build))
    rng = np.random.default_rng(0)
    model = nnx.merge(graphdef, jax.tree.map(lambda x: (0.4 * rng.normal(size=x.shape)).astype(x.dtype), state))
    model.eval()
    return model


def named(state):
    """A state's arrays in float64, by path."""
    return {".".join(map(str, path)): np.asarray(x[...], np.float64) for path, x in nnx.to_flat_state(state)}


def call(model, *arguments, **options):
    """The model's output, as one compiled program."""
    return jax.jit(lambda model, a, o: model(*a, **o))(model, arguments, options)


def patches(images, size):
    """Tokens, and their (x, y)."""
    cells = [(x, y) for y in range(images.shape[1] // size) for x in range(images.shape[2] // size)]
    tokens = [
        images[:, y * size : (y + 1) * size, x * size : (x + 1) * size].reshape(len(images), -1) for x, y in cells
    ]
    return np.stack(tokens, axis=1), np.array(cells, float)


def logits(weights, config, tokens, positions, *, scope="head", fraction=None, alibi=False):
    """The logits of tokens `[batch, tokens, features]` at positions `[tokens, coords]`."""
    heads, width = config.num_heads, config.embed_dim

    def dense(name, x):
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    def norm(name, x):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return standard * weights[f"{name}.scale"] + weights[f"{name}.bias"]

    def split(x):
        return x.reshape(*x.shape[:2], heads, -1)

    def encode(owner, x):
        own = {name.rpartition(".")[2].rpartition("_")[2]: w for name, w in weights.items() if name.startswith(owner)}
        side = width if scope == "model" else width // heads
        if "skew" in own:
            entries = None if fraction is None else np.asarray(make_sparse_mask(side, fraction))
            basis = oracles.cayley(oracles.skew(own["skew"], side, entries))
            x = (basis @ (x if scope == "model" else split(x))[..., None]).reshape(x.shape)
        return oracles.rope(split(x), positions, own["frequencies"]) if own else split(x)

    x = dense("stem.projection", np.asarray(tokens, np.float64))
    distance = np.linalg.norm(positions[:, None] - positions[None], axis=-1)
    if config.pool == "class":
        x = np.concatenate([np.tile(weights["class_token"], (len(x), 1, 1)), x], axis=1)
        positions, distance = np.vstack([positions.mean(0), positions]), np.pad(distance, (1, 0))
    bias = -(2.0 ** (-8 * np.arange(1, heads + 1) / heads))[:, None, None] * distance if alibi else 0.0
    for block in (f"blocks.{index}" for index in range(config.depth)):
        owner = "positional." if config.share_encoding else f"{block}.token_mixer.positional."
        y = norm(f"{block}.token_norm", x)
        q, k, v = (dense(f"{block}.token_mixer.{name}", y) for name in ("query", "key", "value"))
        mixed = oracles.attention(encode(owner, q), encode(owner, k), split(v), bias)
        x = x + dense(f"{block}.token_mixer.output", mixed.reshape(x.shape))
        y = dense(f"{block}.channel_mixer.up", norm(f"{block}.channel_norm", x))
        x = x + dense(f"{block}.channel_mixer.down", y * scipy.special.ndtr(y))
    return dense("head", norm("norm", x[:, 0] if config.pool == "class" else x.mean(1)))
