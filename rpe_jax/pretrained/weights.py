"""A checkpoint's tensors, under the names and in the shapes of our model's weights."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rpe_jax._errors import UsageError
from rpe_jax.nn.weights import Path
from rpe_jax.pretrained.description import PretrainedInfo
from rpe_jax.pretrained.hub import fetch, fetch_json, require_extra

# Pretraining's stand-in for hidden patches, and a layer that no classifier reads.
_UNUSED = re.compile(r"embeddings\.mask_token|pooler\.dense\.(weight|bias)")
_DENSE = {
    ("token_mixer", "query"): ("attention.attention.query",) * 2,
    ("token_mixer", "key"): ("attention.attention.key",) * 2,
    ("token_mixer", "value"): ("attention.attention.value",) * 2,
    ("token_mixer", "output"): ("attention.output.dense",) * 2,
    ("channel_mixer", "up"): ("intermediate.dense", "mlp.fc1"),
    ("channel_mixer", "down"): ("output.dense", "mlp.fc2"),
}
_NORMS = {"token_norm": ("layernorm_before", "norm1"), "channel_norm": ("layernorm_after", "norm2")}
TABLE_PATH = ("embedding", "leaves", "table")

Entry = tuple[str, tuple[int, ...], Path, Callable[[np.ndarray], np.ndarray]]


def read_weights(name: str, info: PretrainedInfo) -> dict[Path, np.ndarray]:
    """Every weight of `info.config`'s model. All that is missing, surplus or misshapen is listed in one error."""
    tensors, entries = _tensors(name), list(_entries(info))
    expected = {key: shape for key, shape, *_ in entries}
    faults = {
        "Missing": [key for key in expected if key not in tensors],
        "Surplus": [key for key in tensors if key not in expected and not _UNUSED.fullmatch(key)],
        "Of another shape": [
            f"{key} is {list(tensors[key].shape)}, not {list(shape)}"
            for key, shape in expected.items()
            if key in tensors and tensors[key].shape != shape
        ],
    }
    if lines := [f"\n{fault} ({len(keys)}): {'; '.join(keys)}" for fault, keys in faults.items() if keys]:
        raise UsageError(f"The weights of {name} do not fit its config.json.{''.join(lines)}")
    return {path: convert(tensors.pop(key).astype(np.float32, copy=False)) for key, _, path, convert in entries}


def _tensors(name: str) -> dict[str, Any]:
    require_extra("safetensors")
    import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    paths = [fetch(name, "model.safetensors")]
    if paths == [None] and (index := fetch_json(name, "model.safetensors.index.json")):
        paths = [fetch(name, file) for file in sorted(set(index.get("weight_map", {}).values()))]
    tensors = {}
    for path in paths or [None]:
        if path is None:
            raise UsageError(
                f"{name} has no model.safetensors, or lacks a part of it. Pickled weights such as pytorch_model.bin "
                "are never read: save them again with Transformers' save_pretrained."
            )
        try:
            tensors |= {re.sub(r"^(vit|dinov2)\.", "", key): value for key, value in load_file(path).items()}
        except (SafetensorError, OSError, TypeError) as error:
            raise UsageError(f"{path} cannot be read ({error}). Replace it with a complete copy.") from error
    return tensors


def _entries(info: PretrainedInfo) -> Iterator[Entry]:
    """Each tensor's name and shape, with its place in our model and the change of layout."""
    config = info.config
    width, side, dino = config.embed_dim, config.patch_size, config.layer_scale is not None
    hidden, cells = round(config.mlp_ratio * width), int(np.prod(config.dims.grid or ()))

    def dense(key: str, path: Path, inputs: int, outputs: int, *, bias: bool = True) -> Iterator[Entry]:
        yield f"{key}.weight", (outputs, inputs), (*path, "kernel"), np.transpose
        if bias:
            yield f"{key}.bias", (outputs,), (*path, "bias"), np.asarray

    def norm(key: str, path: Path) -> Iterator[Entry]:
        yield f"{key}.weight", (width,), (*path, "scale"), np.asarray
        yield f"{key}.bias", (width,), (*path, "bias"), np.asarray

    key, stem = "embeddings.patch_embeddings.projection", ("stem", "projection")
    shape = (width, config.in_channels, side, side)
    yield f"{key}.weight", shape, (*stem, "kernel"), lambda w: w.transpose(2, 3, 1, 0).reshape(-1, width)
    yield f"{key}.bias", (width,), (*stem, "bias"), np.asarray
    yield "embeddings.cls_token", (1, 1, width), ("class_token",), lambda w: w[0]
    yield "embeddings.position_embeddings", (1, 1 + cells, width), TABLE_PATH, lambda w: w[0]
    for index in range(config.depth):
        layer, block = f"encoder.layer.{index}", ("blocks", index)
        for path, keys in _DENSE.items():
            sizes = {"up": (width, hidden), "down": (hidden, width)}.get(path[1], (width, width))
            bias = info._has_qkv_bias or path[1] not in ("query", "key", "value")
            yield from dense(f"{layer}.{keys[dino]}", (*block, *path), *sizes, bias=bias)
        for ours, keys in _NORMS.items():
            yield from norm(f"{layer}.{keys[dino]}", (*block, ours))
        for number, ours in enumerate(("token_scale", "channel_scale") if dino else (), 1):
            yield f"{layer}.layer_scale{number}.lambda1", (width,), (*block, ours), np.asarray
    yield from norm("layernorm", ("norm",))
    if config.num_classes:
        yield from dense("classifier", ("head",), width * (1 + config.mean_beside_class), config.num_classes)
