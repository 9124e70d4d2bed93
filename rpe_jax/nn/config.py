"""The options of the one model."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax._sizes import Size, patch_sides, small_patch_size, volume_patch_size
from rpe_jax.encodings import ENCODINGS, Dims, Encoding, encoding, join, parts_of
from rpe_jax.nn.block import MixerSpec, causal_token_slot, channel_slot, require_rates, token_slot
from rpe_jax.nn.heads import ClassAndMeanHead, ClassTokenHead, Head, MeanHead, PerPixelHead, PerTokenHead
from rpe_jax.nn.mixer import ChannelMixer, TokenMixer
from rpe_jax.nn.neighbourhood import require_constraint
from rpe_jax.nn.stems import REFUSALS, STEMS, DepthUse, ImageStem, Stem, fits_any_grid
from rpe_jax.nn.token_mixers.base import head_width


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that decides a model's shape and behaviour. The defaults are ViT-Tiny's sizes.

    Attributes:
        img_size: the side, or (height, width), of the training images, or (depth, height, width) for volumes. Other
            sizes work at call time.
        in_channels: channels in a pixel, features in a token, or ids in the vocabulary.
        num_classes: logits. With 0 there is no head, and the model returns the pooled features.
        stem: "patch", "conv", "residual" or "pooling" for images, or "tokens" for the caller's own tokens and
            positions.
            "ids" makes a causal language model, whose mixers take the form in which no token reads a later one.
        patch_size: the side of a patch, or one for each axis. By default 16 or, for images under 96 pixels and for
            volumes, a size that suits them.
        coords: coordinates in a position, for the "tokens" stem.
        grid: for the "tokens" stem, the shape of the grid that whole-number positions index. Tables need it.
            For "ids", `(context,)`: the tokens in a training window.
        series_patch: for the "tokens" stem, make a token of every so many steps, by convolutions along the order in
            which they are given. It has the position of its first step. 0 projects each step alone.
        embed_dim: channels in a token.
        depth: blocks.
        num_heads: attention heads. By default heads are 32 channels wide, or 64 from a width of 192.
        mlp_ratio: the channel mixer's hidden width over `embed_dim`.
        token_mixer: every block's token mixer, such as "linear" or "gla(causal=true)", or one for each block.
        channel_mixer: likewise for the channel mixers.
        pool: read the result from a "class" token, or from the "mean" of the tokens. By default a class token,
            unless attention is constrained.
        mean_beside_class: whether the head also reads the mean of the other tokens, as DINOv2's classifiers do.
        register_tokens: learned tokens after the class token, which have no position either and are not read out.
        register_beside_class: whether the head also reads the first of them, as a distilled DeiT's does.
        per_token: whether the head gives an output for each token or patch, `[batch, tokens, num_classes]`.
        per_pixel: whether it gives one for each pixel or voxel, `[batch, *size, num_classes]`.
        attention_radius: a token reads only those within this Euclidean distance. Between patches, distance is
            measured on the image's grid, whatever positions the encoding is given.
        attention_neighbours: a token reads only this many nearest, itself included, and any that tie with the last.
        encoding: a spec or an `Encoding`.
        share_encoding: whether all layers use one set of the encoding's parameters.
        gated: whether each layer's rotation and bias have a learned gate that starts at 0, where they do nothing.
        fades_table: whether the input encoding is multiplied by the model's `table_weight`, which starts at 1.
        depth_channel: whether the last of `in_channels` is depth. Its mean over a patch, times a learned factor, is
            then the patch's third coordinate in attention, and the stem does not see it. NaN is a hole.
        depth_as: says too that the last channel is depth, and makes it such a "coordinate", a "channel" that the stem
            sees, "both", or "none" of these.
        depth_adapter: whether that channel has a projection of its own, which starts at zero, as for fine-tuning.
        positions: "grid" gives a patch (x, y); "raster" gives it one index, row by row.
        dropout: the rate on the embedded tokens, each mixer's output and the hidden channels.
        stochastic_depth: the rate at which an example skips a mixer of the last block. It rises evenly with depth.
        layer_scale: the start of a learned factor for each channel of each mixer's output. By default there is none.
        norm: "layer" or "rms".
        norm_epsilon: added to the variance in each norm.
        dtype: of the matrix products. Parameters, norms, angles and P stay in float32.
    """

    img_size: int | tuple[int, int] | tuple[int, int, int] = 224
    in_channels: int = 3
    num_classes: int = 1000
    stem: Literal["patch", "conv", "residual", "pooling", "tokens", "ids"] = "patch"
    patch_size: int | tuple[int, ...] = None  # pyright: ignore[reportAssignmentType] - chosen from img_size
    coords: int | None = None
    grid: tuple[int, ...] | None = None
    series_patch: int = 0
    embed_dim: int = 192
    depth: int = 12
    num_heads: int | None = None
    mlp_ratio: float = 4.0
    token_mixer: str | tuple[str, ...] = "softmax"
    channel_mixer: str | tuple[str, ...] = "mlp"
    pool: Literal["class", "mean"] | None = None
    mean_beside_class: bool = False
    register_tokens: int = 0
    register_beside_class: bool = False
    per_token: bool = False
    per_pixel: bool = False
    attention_radius: float | None = None
    attention_neighbours: int | None = None
    encoding: str | Encoding = "cayley"
    share_encoding: bool = False
    gated: bool = False
    fades_table: bool = False
    depth_channel: bool = False
    depth_as: DepthUse | None = None
    depth_adapter: bool = False
    positions: Literal["grid", "raster"] = "grid"
    dropout: float = 0.0
    stochastic_depth: float = 0.0
    layer_scale: float | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-6
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type | np.dtype):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        choose_patch = self.patch_size is None
        if choose_patch:
            object.__setattr__(self, "patch_size", 16)
        normalise_fields(self)
        self._settle_patch_size(choose_patch)
        require_positive(self, "in_channels", "coords", "embed_dim", "depth")
        require_positive(self, "num_heads", "mlp_ratio", "norm_epsilon")
        require_at_least(0, num_classes=self.num_classes, register_tokens=self.register_tokens)
        require_rates(dropout=self.dropout, stochastic_depth=self.stochastic_depth)
        object.__setattr__(self, "encoding", encoding(self.encoding))
        self._check_stem()
        self._settle_mixers()
        if self.causal:
            self._settle_causal()
        self._settle_pooling()
        self._check_head()
        self._check_encoding()
        self._check_gates()

    def _settle_patch_size(self, choose: bool) -> None:
        """Spell equal sides as one number."""
        size = self.image_shape
        patch_size = self.patch_size
        if choose and len(size) == 2 and 0 < min(size) < 96:
            patch_size = small_patch_size(*size)
        if choose and len(size) == 3 and min(size) > 0:
            patch_size = volume_patch_size(size, tokens=256)
        sides = patch_sides(patch_size, len(size))
        if min(sides) <= 0:
            raise UsageError(f"patch_size must be above 0, got {patch_size}.")
        object.__setattr__(self, "patch_size", sides[0] if len(set(sides)) == 1 else sides)

    @functools.cached_property
    def stem_spec(self) -> Stem:
        """The stem that these options describe."""
        stem_class = STEMS[self.stem]
        names = [name for name in _field_names(stem_class) if hasattr(self, name)]
        return stem_class(**{name: getattr(self, name) for name in names})

    @property
    def head_spec(self) -> Head:
        """The head that these options describe."""
        sizes = {"num_classes": self.num_classes, "prefix": (self.pool == "class") + self.register_tokens}
        if self.per_pixel and isinstance(self.stem_spec, ImageStem):
            return PerPixelHead(**sizes, stem=self.stem_spec)
        if self.per_token:
            return PerTokenHead(**sizes)
        if self.pool == "mean":
            return MeanHead(**sizes)
        if self.mean_beside_class:
            return ClassAndMeanHead(**sizes, vectors=2)
        return ClassTokenHead(**sizes, vectors=1 + self.register_beside_class)

    @property
    def takes_images(self) -> bool:
        """Whether the stem cuts images into patches."""
        return isinstance(self.stem_spec, ImageStem)

    @property
    def causal(self) -> bool:
        """Whether no token may read a later one."""
        return self.stem_spec.causal

    @property
    def context(self) -> int:
        """The tokens in a language model's training window."""
        return math.prod(self.grid or ())

    def _settle_causal(self) -> None:
        if self.pool == "class":
            raise UsageError("A class token reads every token, so a language model would see the future through it.")
        if self.attention_neighbours is not None:
            raise UsageError(
                "Half of a token's nearest neighbours are in its future. Give attention_radius for a sliding window."
            )
        for mixer in self._channel_mixers:
            if not mixer.cls.tokenwise:
                raise UsageError(
                    f"The channel mixer {mixer.name} would see the tokens that it is to predict: it reads those on "
                    "both sides. Choose one that takes each token alone, such as mlp or swiglu."
                )
        object.__setattr__(self, "pool", "mean")
        object.__setattr__(self, "per_token", True)

    def _check_stem(self) -> None:
        for name, refusal in REFUSALS.items():
            if getattr(self, name) != getattr(ModelConfig, name) and name not in _field_names(STEMS[self.stem]):
                raise UsageError(refusal)
        if self.stem_spec.stride > 1 and self.per_token:
            raise UsageError("series_patch would join steps that have a target each. Set it to 0 or 1.")

    def _check_encoding(self) -> None:
        mixers = self._token_mixers
        used = encoding(self.encoding)
        self.stem_spec.attention_dims(self.dims, used)  # also checks the heads and the patch size
        if used.logit_scale is not None and used.hooks <= {"embed"}:
            raise UsageError(f"A model applies attention_scale only with a rotation or a bias, and {used} has neither.")
        for part in parts_of(used):
            if not any(_acts_in(part, mixer) for mixer in mixers):
                usable = [name for name in ENCODINGS if any(_acts_in(encoding(name), mixer) for mixer in mixers)]
                raise UsageError(
                    f"{part} {'rotates queries and keys' if 'rotate' in part.hooks else 'adds to attention logits'}, "
                    f"which {' or '.join(dict.fromkeys(mixer.name for mixer in mixers))} does not have. "
                    f"Choose from: {', '.join(usable)}."
                )
        if self.share_encoding and len({each[1] for each in map(self.encoding_in, mixers) if each}) > 1:
            raise UsageError("These token mixers have heads of different widths, so they cannot share an encoding.")

    def _check_head(self) -> None:
        if self.per_pixel and not (self.takes_images and self.num_classes):
            raise UsageError("per_pixel needs images or volumes, and num_classes. For tokens, choose per_token.")
        if self.per_pixel and (self.per_token or self.mean_beside_class or self.register_beside_class):
            raise UsageError("per_pixel goes without per_token, mean_beside_class and register_beside_class.")
        for name in "mean_beside_class", "register_tokens":
            if getattr(self, name) and self.pool != "class":
                raise UsageError(f"{name} needs pool='class'.")
        if self.mean_beside_class and self.per_token:
            raise UsageError("mean_beside_class pools the tokens, and per_token does not. Choose one.")
        if self.register_beside_class and (not self.register_tokens or self.mean_beside_class or self.per_token):
            raise UsageError("register_beside_class needs register_tokens, without mean_beside_class or per_token.")

    def _check_gates(self) -> None:
        used = encoding(self.encoding)
        inside = [part for part in parts_of(used) if part.hooks - {"embed"}]
        if self.fades_table and not ("embed" in used.hooks and inside):
            raise UsageError("Fading the table out needs an encoding that takes its place. Add one, such as cayley.")
        if not self.gated:
            return
        if used.logit_scale is not None or any(map(fits_any_grid, inside)):
            raise UsageError(f"A gate cannot switch {used} off. Leave out attention_scale and coordinates.")
        if not inside:
            raise UsageError(f"gated applies to a rotation or a bias, and {used} has neither.")
        if used.rotation_gain != 1 or ("rotate" in used.hooks and any(part._reads_queries for part in inside)):
            raise UsageError(f"A gate cannot switch {used} off and keep it relative. Leave out YaRN scaling, and shaw.")
        if any(getattr(part, "causal", False) for part in inside):
            raise UsageError(f"A gate cannot switch the causal mask of {used} on by degrees. Leave causal out.")

    def encoding_in(self, mixer: MixerSpec[TokenMixer]) -> tuple[Encoding, Dims] | None:
        """What takes effect of the encoding in this mixer, with the sizes of its heads. None if nothing does."""
        used = encoding(self.encoding)
        own = join([part for part in parts_of(used) if _acts_in(part, mixer)])
        dims = self.stem_spec.attention_dims(self.dims, used)
        return (own, mixer.cls.encoding_dims(dims)) if own.hooks - {"embed"} else None

    def _settle_pooling(self) -> None:
        require_constraint(self.attention_radius, self.attention_neighbours)
        object.__setattr__(self, "pool", self.pool or ("mean" if self.constrained else "class"))
        if self.constrained and self.pool == "class":
            raise UsageError(
                "attention_radius and attention_neighbours need pool='mean': a class token would carry information "
                "between any two tokens. Leave pool out, or set it to mean."
            )
        if self.constrained and (free := self.unconstrainable):
            raise UsageError(f"The {free[0]} cannot keep to attention_radius or attention_neighbours. Leave them out.")

    @property
    def constrained(self) -> bool:
        """Whether attention is limited to a radius or to the nearest tokens."""
        return self.attention_radius is not None or self.attention_neighbours is not None

    @property
    def takes_padding(self) -> bool:
        """Whether every mixer can ignore masked tokens."""
        return all(mixer.name != "fnet" for mixer in self._token_mixers)

    @property
    def unconstrainable(self) -> list[str]:
        """The mixers that would reach past a limit on attention."""
        first = [f"token mixer {mixer.name}" for mixer in self._token_mixers if not mixer.cls.constrainable]
        return first + [f"channel mixer {mixer.name}" for mixer in self._channel_mixers if not mixer.cls.tokenwise]

    @property
    def _token_mixers(self) -> list[MixerSpec[TokenMixer]]:
        """The token mixers as they are named: one for all blocks, or one for each."""
        return [token_slot(spec) for spec in _as_tuple(self.token_mixer)]

    @property
    def _channel_mixers(self) -> list[MixerSpec[ChannelMixer]]:
        return [channel_slot(spec) for spec in _as_tuple(self.channel_mixer)]

    @property
    def blocks(self) -> tuple[tuple[MixerSpec[TokenMixer], MixerSpec[ChannelMixer]], ...]:
        """Each block's token mixer and channel mixer."""
        first, second = ((x,) * self.depth if isinstance(x, str) else x for x in (self.token_mixer, self.channel_mixer))
        return tuple(zip(map(token_slot, first), map(channel_slot, second), strict=True))

    def _settle_mixers(self) -> None:
        """Spell the mixers in one way, so that equal models have equal options."""
        read_token_mixer = causal_token_slot if self.causal else token_slot
        for field, read in ("token_mixer", read_token_mixer), ("channel_mixer", channel_slot):
            specs = tuple(str(read(spec)) for spec in _as_tuple(getattr(self, field)))
            if len(specs) not in (1, self.depth):
                raise UsageError(
                    f"Name one {field.replace('_', ' ')}, or one for each of the {self.depth} blocks; got {len(specs)}."
                )
            object.__setattr__(self, field, specs[0] if len(set(specs)) == 1 else specs)

    @property
    def image_shape(self) -> Size:
        """The (height, width) of the training images, after the depth of volumes."""
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    @property
    def dims(self) -> Dims:
        """The sizes for which the encoding's parameters are made."""
        heads = self.num_heads or _default_heads(self.embed_dim)
        return self.stem_spec.dims(heads, head_width(self.embed_dim, heads))


def _field_names(cls: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}


def _as_tuple(specs: str | tuple[str, ...]) -> tuple[str, ...]:
    return (specs,) if isinstance(specs, str) else specs


def _default_heads(width: int) -> int:
    wanted = max(1, width // (64 if width >= 192 else 32))
    return next(heads for heads in range(min(wanted, 2**16), 0, -1) if width % heads == 0)


def _acts_in(part: Encoding, mixer: MixerSpec[TokenMixer]) -> bool:
    return part.hooks - {"embed"} <= mixer.cls.hooks


def with_listed_depth(options: dict[str, Any]) -> dict[str, Any]:
    """The options, in which a list of mixers sets the depth unless that is given."""
    lists = [options.get(name) for name in ("token_mixer", "channel_mixer")]
    lengths = [len(each) for each in lists if isinstance(each, list | tuple) and len(each) > 1]
    return {"depth": lengths[0]} | options if lengths else options
