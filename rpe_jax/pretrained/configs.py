"""Reads the configuration files of Transformers' ViT, DINOv2 and DINOv3, and of timm's plain ViT and DeiT."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rpe_jax._errors import UsageError
from rpe_jax._files import reading
from rpe_jax._sizes import parse_resolution
from rpe_jax.encodings import from_transformers
from rpe_jax.nn import ModelConfig
from rpe_jax.pretrained.checkpoint import QKV, HubCheckpoint, Processor, Resizing, TensorNames, WeightLayout, fetch_json

Settings = dict[str, Any]
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_MLPS = {"gelu": "mlp", "gelu_new": "mlp(activation=gelu-tanh)", "gelu_pytorch_tanh": "mlp(activation=gelu-tanh)"}
_PROCESSOR = {"do_resize": True, "size": 224, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
_VIT_PROCESSOR = _PROCESSOR | {"resample": 2, "image_mean": 0.5, "image_std": 0.5, "default_to_square": True}
_CROPS = {"resample": 3, "do_center_crop": True, "crop_size": 224}
_CLIP_MOMENTS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_IMAGENET_MOMENTS = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}

VIT = TensorNames(
    stem="embeddings.patch_embeddings.projection",
    class_token="embeddings.cls_token",
    registers="embeddings.register_tokens",
    table="embeddings.position_embeddings",
    norm="layernorm",
    heads=("classifier",),
    block="encoder.layer",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    output="attention.output.dense",
    norms=("layernorm_before", "layernorm_after"),
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    mlp=("intermediate.dense", "output.dense"),
)
DINOV2 = VIT._replace(
    norms=("norm1", "norm2"), mlp=("mlp.fc1", "mlp.fc2"), gate_and_up=("mlp.weights_in",), gated_down="mlp.weights_out"
)

# Transformers 5 has other names in memory, and writes them under save_original_format=False.
_PROJECTIONS = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
NEWER_VIT = VIT._replace(block="layers", qkv=_PROJECTIONS, output="attention.o_proj", mlp=DINOV2.mlp)
NEWER_DINOV2 = NEWER_VIT._replace(block=DINOV2.block, norms=DINOV2.norms)

DINOV3 = NEWER_DINOV2._replace(
    stem="embeddings.patch_embeddings", table=None, norm="norm", block="layer", mlp=("mlp.up_proj", "mlp.down_proj")
)

TIMM = TensorNames(
    stem="patch_embed.proj",
    class_token="cls_token",
    registers="dist_token",
    table="pos_embed",
    norm="norm",
    heads=("head", "head_dist"),
    block="blocks",
    qkv=("attn.qkv",),
    output="attn.proj",
    norms=("norm1", "norm2"),
    scales=("ls1.gamma", "ls2.gamma"),
    mlp=("mlp.fc1", "mlp.fc2"),
)


class Backbone(NamedTuple):
    """What sets a model type apart: options of `ModelConfig`, how its weights are stored, and its usual processor."""

    options: dict[str, Any]
    stored: WeightLayout
    processor: str


def _vit(settings: Settings) -> Backbone:
    stored = WeightLayout((VIT, NEWER_VIT), settings["intermediate_size"], unbiased=_unbiased(settings))
    return Backbone({"encoding": "learned(interpolation=torch-cubic)"}, stored, "ViT")


def _dinov2(settings: Settings) -> Backbone:
    hidden = int(settings["hidden_size"] * settings["mlp_ratio"])
    swiglu = bool(settings.get("use_swiglu_ffn"))
    if swiglu:
        hidden = (int(hidden * 2 / 3) + 7) // 8 * 8
    options = {
        "encoding": "learned(interpolation=torch-cubic)",
        "layer_scale": settings["layerscale_value"],
        "mean_beside_class": _classifies(settings),
    }
    stored = WeightLayout((DINOV2, NEWER_DINOV2), hidden, swiglu, _unbiased(settings))
    return Backbone(options, stored, "Bit")


def _dinov2_with_registers(settings: Settings) -> Backbone:
    """Unlike DINOv2 without them, it resizes its table with antialiasing."""
    plain = _dinov2(settings)
    changes = {"encoding": "learned", "register_tokens": settings["num_register_tokens"]}
    return plain._replace(options=plain.options | changes)


def _dinov3(settings: Settings) -> Backbone:
    swiglu = bool(settings.get("use_gated_mlp"))
    if swiglu and settings["hidden_act"] not in ("silu", "swish"):
        raise UsageError(f"This checkpoint gates its MLPs with {settings['hidden_act']}. Only silu gates load.")
    switches = {"query_bias": ["query"], "key_bias": ["key"], "value_bias": ["value"], "proj_bias": ["output"]}
    switches["mlp_bias"] = ["gate", "up", "down"]
    unbiased = tuple(layer for key, layers in switches.items() if not settings.get(key, True) for layer in layers)
    options = {
        "encoding": from_transformers(settings)[0],
        "layer_scale": settings["layerscale_value"],
        "register_tokens": settings["num_register_tokens"],
    }
    return Backbone(options, WeightLayout((DINOV3,), settings["intermediate_size"], swiglu, unbiased), "DINOv3ViT")


# Transformers' values for the keys that a config.json leaves out.
_COMMON = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "image_size": 224,
    "patch_size": 16,
    "num_channels": 3,
    "layerscale_value": 1.0,
}
_DINOV2_DEFAULTS = _COMMON | {"mlp_ratio": 4, "layer_norm_eps": 1e-6}
_DINOV3_DEFAULTS = _COMMON | {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "intermediate_size": 1536,
    "layer_norm_eps": 1e-5,
}

MODEL_TYPES: dict[str, tuple[Callable[[Settings], Backbone], Settings]] = {
    "vit": (_vit, _COMMON | {"intermediate_size": 3072, "layer_norm_eps": 1e-12}),
    "dinov2": (_dinov2, _DINOV2_DEFAULTS | {"patch_size": 14}),
    "dinov2_with_registers": (_dinov2_with_registers, _DINOV2_DEFAULTS | {"num_register_tokens": 4}),
    "dinov3_vit": (_dinov3, _DINOV3_DEFAULTS | {"num_register_tokens": 0, "key_bias": False}),
}


def read_checkpoint(name: str) -> HubCheckpoint:
    """Read the configuration files of a model of Transformers or of timm."""
    file = fetch_json(name, "config.json")
    if file is None:
        raise UsageError(f"{name} has no config.json. Name a model in the format of Transformers or timm.")
    with reading(Path(name), "Its configuration has a value missing or of the wrong kind."):
        if "architecture" in file:
            return _read_timm(file)
        if file.get("model_type") in MODEL_TYPES:
            return _read_transformers(file, fetch_json(name, "preprocessor_config.json"))
    raise UsageError(
        f"{name} has the model type {file.get('model_type')!r}. Only {', '.join(MODEL_TYPES)} and timm's plain ViT and "
        "DeiT load."
    )


def _read_transformers(file: Settings, processor_file: Settings | None) -> HubCheckpoint:
    """Read the two files of a model whose type is in `MODEL_TYPES`."""
    read_backbone, defaults = MODEL_TYPES[file["model_type"]]
    settings = defaults | file
    backbone = read_backbone(settings)
    class_names = _class_names(settings)
    config = ModelConfig(
        img_size=settings["image_size"],
        in_channels=settings["num_channels"],
        num_classes=len(class_names),
        patch_size=_square_patch(settings["patch_size"]),
        embed_dim=settings["hidden_size"],
        depth=settings["num_hidden_layers"],
        num_heads=settings["num_attention_heads"],
        mlp_ratio=backbone.stored.hidden / settings["hidden_size"],
        channel_mixer=_channel_mixer(settings, backbone.stored),
        norm_epsilon=settings["layer_norm_eps"],
        **backbone.options,
    )
    processor = _read_processor(processor_file, backbone.processor, config)
    return HubCheckpoint(config, class_names, backbone.stored, processor)


def _channel_mixer(settings: Settings, stored: WeightLayout) -> str:
    if stored.swiglu:
        return f"swiglu(hidden={stored.hidden},bias=true)"
    if settings["hidden_act"] not in _MLPS:
        raise UsageError(f"This checkpoint has {settings['hidden_act']} MLPs. Only GELU and SwiGLU ones load.")
    return _MLPS[settings["hidden_act"]]


def _unbiased(settings: Settings) -> tuple[str, ...]:
    return () if settings.get("qkv_bias", True) else QKV


def _classifies(settings: Settings) -> bool:
    return any("ForImageClassification" in each for each in settings.get("architectures") or ())


def _class_names(settings: Settings) -> tuple[str, ...]:
    if not _classifies(settings):
        return ()
    labels = settings.get("id2label")
    if not labels:
        return tuple(f"LABEL_{index}" for index in range(settings.get("num_labels", 2)))
    return tuple(str(labels[str(index)]) for index in range(len(labels)))


# Each class of processor, with its value for the keys that a file leaves out.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _VIT_PROCESSOR,
    "DeiT": _VIT_PROCESSOR | _CROPS | {"size": 256},
    "Bit": _PROCESSOR | _CROPS | _CLIP_MOMENTS | {"default_to_square": False},
    "CLIP": _PROCESSOR | _CROPS | _CLIP_MOMENTS | {"default_to_square": False},
    "DINOv3ViT": _VIT_PROCESSOR | _IMAGENET_MOMENTS,
}


def _read_processor(file: dict[str, Any] | None, usual_class: str, config: ModelConfig) -> Processor:
    """Read preprocessor_config.json. Without one, images are stretched to the model's size."""
    stated = file is not None
    if file is None:
        file = {"size": config.image_shape, "do_center_crop": False}
        if usual_class != "ViT":
            file |= _IMAGENET_MOMENTS if config.in_channels == 3 else {"image_mean": 0.5, "image_std": 0.5}
    named = file.get("image_processor_type") or file.get("feature_extractor_type") or usual_class
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    given = {key: value for key, value in file.items() if value is not None}
    settings = _PROCESSORS.get(kind, _PROCESSORS[usual_class]) | given

    resizing = _resizing(settings)
    if kind == "DINOv3ViT":  # it exists only for tensors, and rescales before it resizes
        resizing = dataclasses.replace(resizing, margin="tensor", in_floats=settings["do_rescale"])
    if kind not in _PROCESSORS:
        resizing = dataclasses.replace(resizing, refused=f"the processor {named}")
    if settings.get("do_pad"):
        resizing = dataclasses.replace(resizing, refused="do_pad")

    scale = settings["rescale_factor"] if settings["do_rescale"] else 1.0
    moments = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0.0, 1.0)
    mean, std = (tuple((np.broadcast_to(each, config.in_channels) / scale).tolist()) for each in moments)
    return Processor(resizing, mean, std, stated)


def _resizing(settings: dict[str, Any]) -> Resizing:
    resizing = Resizing(filter=Image.Resampling(settings["resample"]))
    if settings.get("do_center_crop"):
        crop = settings["crop_size"]
        if isinstance(crop, dict):
            crop = (crop["height"], crop["width"])
        resizing = dataclasses.replace(resizing, crop=parse_resolution(crop))
    if not settings["do_resize"]:
        return resizing
    size = settings["size"]
    if isinstance(size, int) and not settings["default_to_square"]:
        size = {"shortest_edge": size}
    if not isinstance(size, dict):
        return dataclasses.replace(resizing, mode="stretch", size=parse_resolution(size))
    keys = {key for key, value in size.items() if value is not None}
    if keys == {"shortest_edge"}:
        return dataclasses.replace(resizing, mode="shortest-edge", size=parse_resolution(size["shortest_edge"]))
    if keys == {"height", "width"}:
        return dataclasses.replace(resizing, mode="stretch", size=parse_resolution((size["height"], size["width"])))
    return dataclasses.replace(resizing, refused=f"size={size}")  # such as one with longest_edge


def _square_patch(size: object) -> int:
    """Return the side of a patch that is given as a number or as a pair."""
    height, width = parse_resolution(size)
    if height != width:
        raise UsageError(f"This checkpoint has patch_size={size}. Only square patches load.")
    return height


_TIMM_SIZES = {
    "tiny": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "medium": {"embed_dim": 512, "depth": 12, "num_heads": 8},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
    "huge": {"embed_dim": 1280, "depth": 32, "num_heads": 16},
    "giant": {"embed_dim": 1408, "depth": 40, "num_heads": 16, "mlp_ratio": 48 / 11},
    "gigantic": {"embed_dim": 1664, "depth": 48, "num_heads": 16, "mlp_ratio": 64 / 13},
}
_TIMM_SERIES = {"vit": {}, "deit": {}, "deit3": {"no_embed_class": True, "init_values": 1e-6}}
_TIMM_ARCHITECTURE = re.compile(
    rf"(?P<series>{'|'.join(_TIMM_SERIES)})_(?P<size>{'|'.join(_TIMM_SIZES)})"
    r"(?P<distilled>_distilled)?_patch(?P<patch>\d+)_\d+"
)
_TIMM_DEFAULTS = {"mlp_ratio": 4.0, "qkv_bias": True, "init_values": None, "no_embed_class": False}
# Arguments that change nothing in a trained model's outputs.
_TIMM_HARMLESS = re.compile(r"\w*drop\w*_rate|dynamic_img_size|strict_img_size|weight_init|fix_init")


def _read_timm(file: dict[str, Any]) -> HubCheckpoint:
    """Read a config.json that has the key "architecture"."""
    name = _TIMM_ARCHITECTURE.fullmatch(file["architecture"])
    if name is None:
        raise UsageError(
            f"This checkpoint has timm's architecture {file['architecture']}. Only the plain ViT and DeiT load, "
            "with names such as vit_base_patch16_224 or deit3_small_patch16_384."
        )
    data = file.get("pretrained_cfg", file)  # older files keep everything at the top
    arguments = _timm_arguments(name, file, data)
    distilled = name["distilled"] is not None
    width = arguments["embed_dim"]
    hidden = int(width * arguments["mlp_ratio"])
    config = ModelConfig(
        img_size=parse_resolution(arguments["img_size"]),
        in_channels=arguments["in_chans"],
        num_classes=arguments["num_classes"],
        patch_size=_square_patch(arguments["patch_size"]),
        embed_dim=width,
        depth=arguments["depth"],
        num_heads=arguments["num_heads"],
        mlp_ratio=hidden / width,
        encoding="learned",
        layer_scale=arguments["init_values"] or None,
        register_tokens=int(distilled),
        register_beside_class=distilled and arguments["num_classes"] > 0,
    )

    prefix = 0 if arguments["no_embed_class"] else 1 + distilled
    stored = WeightLayout((TIMM,), hidden, unbiased=_unbiased(arguments), table_prefix=prefix)
    return HubCheckpoint(config, _timm_class_names(file, config.num_classes), stored, _timm_processor(data, config))


def _timm_arguments(name: re.Match[str], file: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which timm would build the model."""
    channels, *image_size = data["input_size"]
    arguments = _TIMM_DEFAULTS | _TIMM_SIZES[name["size"]] | _TIMM_SERIES[name["series"]]
    arguments["patch_size"] = int(name["patch"])
    arguments["img_size"] = image_size
    arguments["in_chans"] = channels
    arguments["num_classes"] = file.get("num_classes", data.get("num_classes", 1000))
    arguments["global_pool"] = file.get("global_pool", "token")
    for key, value in (file.get("model_args") or {}).items():
        if key not in arguments and not _TIMM_HARMLESS.fullmatch(key):
            raise UsageError(f"This checkpoint was built with {key}={value}, which a plain ViT does not have.")
        arguments[key] = value
    if arguments["global_pool"] != "token":
        raise UsageError(f"This checkpoint has global_pool={arguments['global_pool']!r}. Only 'token' loads.")
    return arguments


def _timm_class_names(file: dict[str, Any], count: int) -> tuple[str, ...]:
    names = file.get("label_names") or {}
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


def _timm_processor(data: dict[str, Any], config: ModelConfig) -> Processor:
    """Follow timm's transform for evaluation."""
    size = config.image_shape
    if not data.get("fixed_input_size", True):
        size = parse_resolution(data["input_size"][1:])
    height, width = (math.floor(side / (data.get("crop_pct") or 0.875)) for side in size)
    mode = data.get("crop_mode") or "center"
    covering = "shortest-edge" if height == width else "cover"
    resizing = Resizing(
        mode="stretch" if mode == "squash" else covering,
        size=(height, width),
        filter=Image.Resampling[data.get("interpolation", "bicubic").upper()],
        crop=size,
        margin="torchvision",
        refused=None if mode in ("center", "squash") else f"crop_mode={mode}",
    )
    moments = (data.get("mean", IMAGENET_MEAN), data.get("std", IMAGENET_STD))
    mean, std = (tuple((255.0 * np.broadcast_to(each, config.in_channels)).tolist()) for each in moments)
    return Processor(resizing, mean, std)
