"""A checkpoint's description, and its weights in our model, perhaps with another encoding, head or size."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from rpe_jax._errors import UsageError, require_choice, require_extra
from rpe_jax._fields import checked_value
from rpe_jax._sizes import parse_resolution, patch_sides
from rpe_jax.data import Shape, Trait, Unreadable, as_grey, decode, quietly, upright
from rpe_jax.encodings import Cayley, Encoding, Learned, NoEncoding, RoPE, cayley_form
from rpe_jax.encodings import encoding as as_encoding
from rpe_jax.functional import resize_rows
from rpe_jax.nn import ModelConfig, Path, VisionTransformer, set_weights, weights_of, with_encoding
from rpe_jax.pretrained.checkpoint import QKV, HubCheckpoint, Resizing, fetch, fetch_json
from rpe_jax.pretrained.configs import read_checkpoint

# A classifier keeps its backbone under one of these names.
_BACKBONE = re.compile(r"^(vit|dinov2|dinov2_with_registers|model|timm_model)\.")
# Pretraining's stand-in for hidden patches, and a layer that no classifier reads.
_UNUSED = re.compile(r"embeddings\.mask_token|pooler\.dense\.(weight|bias)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedInfo:
    """A checkpoint without its weights.

    `size`, `kernel` and `crop` describe the usual processors. `preprocess` also follows all others, unless
    you have replaced one of the three.

    Attributes:
        config: its model, with no classes if it has no head.
        class_names: the head's.
        size: the height and width that its preprocessing gives images, or the model's own if that varies.
        mean: like `std`, for each channel of pixels from 0 to 255. Empty if the checkpoint does not state it.
        kernel: with which images are resized.
        crop: None if images are stretched to the size. Else they are scaled to cover size / crop, and cut.
    """

    config: ModelConfig
    class_names: tuple[str, ...]
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    kernel: Literal["bilinear", "bicubic"]
    crop: float | None
    _checkpoint: HubCheckpoint | None = dataclasses.field(default=None, repr=False)

    def preprocess(self, files: Sequence[str | os.PathLike[str]]) -> Float[np.ndarray, "batch height width channels"]:
        """Image files as the normalised images that the model takes."""
        if isinstance(files, str | os.PathLike) or not all(isinstance(file, str | os.PathLike) for file in files):
            raise UsageError("files must be a list of paths. Normalise arrays yourself, as (images - mean) / std.")
        _require_normalisation(self)
        images = []
        for file in files:
            try:
                with quietly():
                    images.append(self._pixels(os.fspath(file)))
            except Unreadable as reason:
                raise UsageError(f"{file} cannot be read: {reason}.") from None
            if images[-1].shape != images[0].shape:
                raise UsageError(
                    f"This checkpoint's processor has no crop, and gives {files[0]} and {file} different sizes. "
                    "Preprocess them one at a time."
                )
        if not images:
            return np.empty((0, *self.size, len(self.mean)), np.float32)
        return ((np.stack(images) - self.mean) / self.std).astype(np.float32)

    def _own_resizing(self) -> Resizing | None:
        """Return the checkpoint's exact steps, unless the caller has chosen others."""
        if self._checkpoint is None:
            return None
        resizing = self._checkpoint.processor.resizing
        if resizing.summary(self._checkpoint.config.image_shape) != (self.size, self.kernel, self.crop):
            return None
        return resizing

    def _pixels(self, file: str) -> np.ndarray:
        grey = len(self.mean) == 1
        resizing = self._own_resizing()
        pixels, traits = decode(file, Shape(self.size, self.kernel, self.crop))
        if traits & Trait.DIM:
            raise Unreadable("it uses under a quarter of its 16 bits' range, and would be nearly black; save it with 8")
        if resizing is None:
            return as_grey(pixels) if grey else pixels
        if resizing.refused is not None:
            raise UsageError(
                f"This checkpoint's preprocessing has {resizing.refused}, which is not followed here. Prepare its "
                "images with the library that saved it."
            )
        return resizing.apply(upright(file, "L" if grey else "RGB"))


def pretrained_info(name_or_folder: str | os.PathLike[str]) -> PretrainedInfo:
    """Read a checkpoint's configuration. The name is as for `load_pretrained`, and no weights are downloaded."""
    checkpoint = read_checkpoint(checked_value("name_or_folder", name_or_folder, str))
    resizing, mean, std, stated = checkpoint.processor
    size, kernel, crop = resizing.summary(checkpoint.config.image_shape)
    return PretrainedInfo(
        config=checkpoint.config,
        class_names=checkpoint.class_names,
        size=parse_resolution(size),
        mean=mean if stated else (),
        std=std if stated else (),
        kernel=kernel,
        crop=crop,
        _checkpoint=checkpoint,
    )


def _require_normalisation(info: PretrainedInfo) -> None:
    """Refuse to prepare images for a checkpoint that does not say how."""
    if not info.mean or not info.std:
        raise UsageError(
            "This checkpoint has no preprocessor_config.json, so the mean and deviation of its pixels are unknown. "
            "Put that of the model from which it was trained into its folder."
        )


def with_guessed_normalisation(info: PretrainedInfo) -> PretrainedInfo:
    """Return the same with its family's mean and deviation if it states none, as runs of revision 1 have them."""
    assert info._checkpoint is not None
    return dataclasses.replace(info, mean=info._checkpoint.processor.mean, std=info._checkpoint.processor.std)


def require_trainable(info: PretrainedInfo) -> None:
    """Refuse a processor that training, which has only a mean, `size`, `kernel` and `crop`, would not follow."""
    _require_normalisation(info)
    resizing = info._own_resizing()
    if resizing is not None and (obstacle := resizing.obstacle_to_training()):
        raise UsageError(
            f"This checkpoint's preprocessing has {obstacle}. Training can only stretch images, or scale them and keep "
            "a central square, with a bilinear or bicubic filter. Copy the checkpoint to a folder, and change that "
            "setting there."
        )


OPTIONS = (
    "num_classes",
    "per_token",
    "per_pixel",
    "img_size",
    "depth_channel",
    "depth_as",
    "share_encoding",
    "dropout",
    "stochastic_depth",
    "dtype",
)


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    encoding: str | Encoding | None = None,
    *,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> VisionTransformer:
    """A vision checkpoint in evaluation mode. Call it on normalised images, of any size that its patch divides.

    ViT, DINOv2 and DINOv3 load in Transformers' format, and the plain ViT and DeiT in timm's.

    The model returns logits or, if the checkpoint has no head, the class token's features. `pretrained_info` has the
    preprocessing and the class names.

    Args:
        name_or_folder: a model of the Hugging Face Hub, as `OWNER/NAME` or `OWNER/NAME@REVISION`, or a folder with
            its `config.json` and `model.safetensors`.
        encoding: a rotation or a bias to add. It starts switched off, so the outputs stay; see `add_encoding`.
            DINOv3 takes only "cayley", which turns its own RoPE into STRING.
        rngs: for the weights that the checkpoint lacks. By default seed 0.
        options: `num_classes` for a new head, or 0 for none; `img_size` to resize the table of positions once; and
            `per_token`, `per_pixel`, `depth_channel`, `depth_as`, `share_encoding`, `dropout`, `stochastic_depth` and
            `dtype`, as in `ModelConfig`. Depth starts without any effect.
    """
    for option in options:
        require_choice("option of load_pretrained", option, OPTIONS)
    if not isinstance(rngs, nnx.Rngs | None):
        raise UsageError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {rngs!r}.")
    info = pretrained_info(name_or_folder)
    model = VisionTransformer(adapted_config(info, encoding, options), rngs=nnx.Rngs(0) if rngs is None else rngs)
    fill_weights(model, os.fspath(name_or_folder), head="num_classes" not in options)
    model.eval()
    return model


def adapted_config(info: PretrainedInfo, encoding: str | Encoding | None, options: dict[str, Any]) -> ModelConfig:
    """The checkpoint's model with these changes."""
    changes = dict(options)
    if "num_classes" in options or options.get("per_token") or options.get("per_pixel"):
        changes["mean_beside_class"] = False
        changes["register_beside_class"] = False
    if options.get("depth_channel") or options.get("depth_as"):
        changes["in_channels"] = info.config.in_channels + 1
        changes["depth_adapter"] = options.get("depth_as") in ("channel", "both")
    own = as_encoding(info.config.encoding)
    if isinstance(own, RoPE):
        changes["encoding"] = _in_place_of_rope(own, as_encoding(encoding or "none"), options)
    else:
        changes |= with_encoding(info.config, encoding or "none")
    return dataclasses.replace(info.config, **changes)


def _in_place_of_rope(own: RoPE, wanted: Encoding, options: dict[str, Any]) -> Encoding:
    """Return the checkpoint's RoPE or its STRING. As for other checkpoints, `none` and `learned` add nothing."""
    depth_as = options.get("depth_as") or ("coordinate" if options.get("depth_channel") else "none")
    if depth_as in ("coordinate", "both"):
        raise UsageError(
            "This checkpoint has a rotary encoding of its own, in two coordinates. Leave depth out, or use it as a "
            "channel."
        )
    if wanted in (NoEncoding(), Learned(), RoPE(), own):
        return own
    if isinstance(wanted, Cayley) and wanted == Cayley(learned=wanted.learned, scope=wanted.scope):
        return cayley_form(own, learned=wanted.learned, scope=wanted.scope)
    raise UsageError(
        f"This checkpoint has a rotary encoding of its own, so {wanted} cannot be added. Keep it with rope, or turn it "
        "into STRING with cayley, which here takes only the options learned and scope."
    )


def fill_weights(model: VisionTransformer, name: str, *, head: bool) -> None:
    """Write the checkpoint's weights into a model of `adapted_config`."""
    checkpoint = read_checkpoint(name)
    stored = _StoredWeights(name, checkpoint)
    weights: dict[Any, Any] = {path: value for path, value in stored.weights.items() if head or path[0] != "head"}
    learned = checkpoint.config.encoding
    if stored.table is not None and isinstance(learned, Learned):
        grids = (checkpoint.config.dims.grid or (), model.config.dims.grid or ())
        resized = resize_rows(jnp.asarray(stored.table), *grids, learned.interpolation)
        (path,) = (path for path in weights_of(model) if path[0] == "embedding")
        weights[path] = jnp.pad(resized, ((1, 0), (0, 0)))  # the prefix tokens hold their own rows already
    set_weights(model, weights)


def _tensors(name: str) -> dict[str, np.ndarray]:
    require_extra("safetensors", "hub")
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
                "are never read: save them again as safetensors."
            )
        try:
            tensors |= {_BACKBONE.sub("", key): value for key, value in load_file(path).items()}
        except (SafetensorError, OSError, TypeError) as error:
            raise UsageError(f"{path} cannot be read ({error}). Replace it with a complete copy.") from error
    return tensors


class _StoredWeights:
    """A checkpoint's `weights` by their paths in our model, and any `table` of positions, with a row for each patch.

    A faulty tensor is noted and replaced by zeros, so that one error lists all that is missing, surplus or misshapen.
    """

    def __init__(self, name: str, checkpoint: HubCheckpoint) -> None:
        self.tensors = _tensors(name)
        self.config = checkpoint.config
        self.stored = checkpoint.stored
        self.names = max(self.stored.namings, key=lambda each: f"{each.block}.0.{each.qkv[0]}.weight" in self.tensors)
        self.width = checkpoint.config.embed_dim
        self.weights: dict[Path, np.ndarray] = {}
        self.missing: list[str] = []
        self.misshapen: list[str] = []

        self.read_stem()
        self.table = self.read_added_tokens_and_table()
        for index in range(self.config.depth):
            self.read_block(f"{self.names.block}.{index}.", ("blocks", index))
        self.read_norm(self.names.norm, ("norm",))
        if self.config.num_classes:
            self.read_head()
        surplus = [key for key in self.tensors if not _UNUSED.fullmatch(key)]
        faults = {"Missing": self.missing, "Surplus": surplus, "Of another shape": self.misshapen}
        lines = [f"\n{fault} ({len(keys)}): {'; '.join(keys)}" for fault, keys in faults.items() if keys]
        if lines:
            raise UsageError(f"The weights of {name} do not fit its config.json.{''.join(lines)}")

    def take(self, key: str, *shape: int) -> np.ndarray:
        tensor = self.tensors.pop(key, None)
        if tensor is None:
            self.missing.append(key)
        elif tensor.shape != shape:
            self.misshapen.append(f"{key} is {list(tensor.shape)}, not {list(shape)}")
        else:
            return tensor.astype(np.float32, copy=False)
        return np.broadcast_to(np.float32(0), shape)

    def read_stem(self) -> None:
        sides = patch_sides(self.config.patch_size, 2)
        kernel = self.take(f"{self.names.stem}.weight", self.width, self.config.in_channels, *sides)
        self.weights["stem", "projection", "kernel"] = kernel.transpose(2, 3, 1, 0).reshape(-1, self.width)
        self.weights["stem", "projection", "bias"] = self.take(f"{self.names.stem}.bias", self.width)

    def read_added_tokens_and_table(self) -> np.ndarray | None:
        registers = self.config.register_tokens
        tokens = np.zeros((1 + registers, self.width), np.float32)
        tokens[:1] = self.take(self.names.class_token, 1, 1, self.width)[0]
        if registers or self.names.registers in self.tensors:  # without any, the tensor may be there and empty
            tokens[1:] = self.take(self.names.registers, 1, registers, self.width)[0]
        self.weights["class_token",] = tokens
        if self.names.table is None:
            return None
        prefix = self.stored.table_prefix
        table = self.take(self.names.table, 1, prefix + math.prod(self.config.dims.grid or ()), self.width)[0]
        tokens[:prefix] += table[:prefix]  # these rows say nothing of position, and must stay if the table is faded out
        return table[prefix:]

    def read_block(self, block: str, path: Path) -> None:
        names = self.names
        width = self.width
        hidden = self.stored.hidden
        attention = (*path, "token_mixer")
        mlp = (*path, "channel_mixer")
        self.read_dense(block, names.qkv, attention, QKV, width, width)
        self.read_dense(block, (names.output,), attention, ("output",), width, width)
        if self.stored.swiglu:
            self.read_dense(block, names.gate_and_up, mlp, ("gate", "up"), width, hidden)
            self.read_dense(block, (names.gated_down,), mlp, ("down",), hidden, width)
        else:
            self.read_dense(block, names.mlp[:1], mlp, ("up",), width, hidden)
            self.read_dense(block, names.mlp[1:], mlp, ("down",), hidden, width)
        for half, norm, scale in zip(("token", "channel"), names.norms, names.scales, strict=True):
            self.read_norm(block + norm, (*path, f"{half}_norm"))
            if self.config.layer_scale is not None:
                self.weights[*path, f"{half}_scale"] = self.take(block + scale, width)

    def read_dense(
        self, block: str, keys: tuple[str, ...], path: Path, layers: tuple[str, ...], inputs: int, outputs: int
    ) -> None:
        """Read layers of one size, from a tensor each or from one for them all."""
        fused = len(layers) // len(keys)
        for index, key in enumerate(keys):
            own = layers[index * fused : (index + 1) * fused]
            kernels = self.take(f"{block}{key}.weight", fused * outputs, inputs)
            biases = np.zeros(fused * outputs, np.float32)
            if own[0] not in self.stored.unbiased:
                biases = self.take(f"{block}{key}.bias", fused * outputs)
            for layer, kernel, bias in zip(own, np.split(kernels, fused), np.split(biases, fused), strict=True):
                self.weights[*path, layer, "kernel"] = kernel.T
                self.weights[*path, layer, "bias"] = bias

    def read_norm(self, key: str, path: Path) -> None:
        self.weights[*path, "scale"] = self.take(f"{key}.weight", self.width)
        self.weights[*path, "bias"] = self.take(f"{key}.bias", self.width)

    def read_head(self) -> None:
        """A distilled model averages two heads, which is one head of half their weights on both tokens."""
        heads = self.names.heads[: 1 + self.config.register_beside_class]
        classes = self.config.num_classes
        inputs = self.width * (1 + self.config.mean_beside_class)
        kernels = [self.take(f"{head}.weight", classes, inputs).T for head in heads]
        biases = [self.take(f"{head}.bias", classes) for head in heads]
        self.weights["head", "kernel"] = np.concatenate(kernels) / len(heads)
        self.weights["head", "bias"] = np.mean(biases, axis=0)
