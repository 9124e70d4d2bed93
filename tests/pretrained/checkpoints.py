"""Tiny checkpoints in Transformers' format, and their forward pass in float64."""

import json

import numpy as np
from safetensors.numpy import save_file
from scipy import special

from tests.functional.oracles import attention

WIDTH, HEADS, PATCH, SIDE = 16, 2, 2, 6
NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def write_checkpoint(folder, kind, *, head=True, dtype=np.float32):
    """Returns the tensors, without the prefix that a classifier's backbone has in the file."""
    first, second, up, down = NAMES[kind]
    weights = {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH)}
    shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 10, WIDTH)}
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        inner = dict.fromkeys(("attention.query", "attention.key", "attention.value", "output.dense"), (WIDTH, WIDTH))
        inner = {f"attention.{name}": shape for name, shape in inner.items()}
        inner |= {first: (WIDTH,), second: (WIDTH,), up: (2 * WIDTH, WIDTH), down: (WIDTH, 2 * WIDTH)}
        weights |= {f"{layer}.{name}": shape for name, shape in inner.items()}
        shapes |= {f"{layer}.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2) if kind == "dinov2"}
    weights |= {"classifier": (3, WIDTH * (2 if kind == "dinov2" else 1))} if head else {}
    shapes |= {"embeddings.mask_token": (1, WIDTH)} if kind == "dinov2" else {}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {name: (0.4 * rng.normal(size=shape)).astype(dtype) for name, shape in shapes.items()}

    folder.mkdir(exist_ok=True)
    prefix = f"{kind}." if head else ""
    save_file({prefix * ("classifier" not in k) + k: v for k, v in tensors.items()}, folder / "model.safetensors")
    family = {"vit": "ViT", "dinov2": "Dinov2"}[kind]
    config = {"model_type": kind, "architectures": [family + ("ForImageClassification" if head else "Model")]}
    config |= {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "layer_norm_eps": 0.01}
    config |= {"image_size": SIDE, "patch_size": PATCH, "id2label": dict(zip("012", "abc", strict=True))}
    config |= {"mlp_ratio": 2} if kind == "dinov2" else {"intermediate_size": 2 * WIDTH}
    (folder / "config.json").write_text(json.dumps(config))
    processor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "resample": 3, "do_center_crop": True}
    processor |= {"size": {"shortest_edge": 8}, "crop_size": {"height": SIDE, "width": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return {name: np.float64(value) for name, value in tensors.items()}


def forward(w, kind, images):
    """The last tokens, and the logits if there is a head."""
    first, second, up, down = NAMES[kind]

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    name, count = "embeddings.patch_embeddings.projection", len(images)
    x = np.einsum("byixjc,ocij->byxo", images.reshape(count, 3, PATCH, 3, PATCH, 3), w[f"{name}.weight"])
    x = np.hstack([w["embeddings.cls_token"].repeat(count, 0), (x + w[f"{name}.bias"]).reshape(count, 9, WIDTH)])
    x += w["embeddings.position_embeddings"]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        y = norm(f"{layer}.{first}", x)
        qkv = (
            dense(f"{layer}.attention.attention.{n}", y).reshape(count, 10, HEADS, -1)
            for n in ("query", "key", "value")
        )
        y = dense(f"{layer}.attention.output.dense", attention(*qkv, 0.0).reshape(x.shape))
        x = x + y * w.get(f"{layer}.layer_scale1.lambda1", 1)
        y = dense(f"{layer}.{up}", norm(f"{layer}.{second}", x))
        x = x + dense(f"{layer}.{down}", y * special.ndtr(y)) * w.get(f"{layer}.layer_scale2.lambda1", 1)
    x = norm("layernorm", x)
    pooled = np.hstack([x[:, 0], x[:, 1:].mean(1)]) if kind == "dinov2" else x[:, 0]
    return x, dense("classifier", pooled) if "classifier.bias" in w else x[:, 0]
