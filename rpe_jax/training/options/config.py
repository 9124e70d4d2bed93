"""What a user asks of a run."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal

from rpe_jax._errors import UsageError, require_seed
from rpe_jax._fields import require_positive
from rpe_jax._sizes import PatchSize, parse_patch_size, size_spec
from rpe_jax.data import DataOptions, Dataset
from rpe_jax.encodings import Encoding


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Training:
    """A base of its own, so that these come before the options for reading data in a command's help."""

    data: str | None = None
    """A name from `rpe-jax list`, or a path: images, arrays, tables or text. Default: mnist, or offline mnist-5k."""
    data_dir: str | Path | None = None
    """A folder, possibly read-only, that holds built-in data, as mnist/ or cifar10/. Default: RPE_JAX_DATA_DIR."""
    preset: str = "default"
    """Supplies every option that is not given; see `rpe-jax list`."""
    validation_fraction: float = 0.1
    """The share of the training examples that is held out for validation."""

    pretrained: str | None = None
    """Fine-tune this ViT, DeiT or DINO model: a name of the Hugging Face Hub, or a folder. Needs the hub extra."""
    tune: Literal["all", "encoding", "head"] | None = None
    """Train all of a pretrained model, its head and its encoding, or its head alone. Default: all."""
    added_rate_factor: float | None = None
    """A pretrained model's new head and encoding learn at this multiple of the learning rate."""
    fade_table: float | None = None
    """Fade a pretrained model's table of positions out over this first share of the steps, such as 0.5."""

    epochs: int | None = None
    """Passes over the training split."""
    max_steps: int | None = None
    """Stop after this many steps, if the epochs have more. The schedule is shortened to match."""
    keep: Literal["best", "last"] | None = None
    """best goes back to an epoch that is clearly better on validation than the last, and calibrates the
    probabilities. last does neither. Default: best for your own data."""
    batch_size: int | None = None
    """Examples in a step, over all devices. Your own data gets 8 to 128, by its size."""
    optimizer: Literal["muon", "adamw"] | None = None
    """muon trains the blocks' matrices with Muon, and the rest with AdamW."""
    learning_rate: float | None = None
    """The peak learning rate."""
    schedule: Literal["cosine", "constant"] | None = None
    """What the learning rate does after the warm-up."""
    warmup: float | None = None
    """The share of the steps over which the learning rate rises."""
    weight_decay: float | None = None
    """Decoupled decay of the dense matrices. Encodings, norms and biases get none."""
    clip_norm: float | None = None
    """The largest global norm of the gradient; 0 switches clipping off."""
    label_smoothing: float | None = None
    """The share of each training label that is spread over all classes."""
    class_weights: Literal["balanced"] | tuple[float, ...] | None = None
    """Weigh the classes in the training loss: balanced, or a number for each class. Of a column, weigh its yes."""
    metric: str | None = None
    """The metric to show, to judge variants by and to choose a learning rate by. Default: the task's first."""
    rational_l2: float | None = None
    """Add this times the sum of the squared coefficients of the gr-kan layers to the loss. It is logged apart."""
    crop_padding: int | None = None
    """Shift training images by up to this many pixels."""
    flip: bool | None = None
    """Mirror training images at random."""
    random_erasing: float | None = None
    """The share of the training images in which a random rectangle is set to the mean colour, such as 0.25."""
    mixup: float | None = None
    """Blend each training image and its label with another's. The share is from Beta(a, a); 0.2 to 0.8 is usual."""
    cutmix: float | None = None
    """Paste a rectangle of another image into each, and mix the labels. Its area is from Beta(a, a); 1 is usual."""
    mix_probability: float | None = None
    """The share of the training images that mixup or cutmix changes. Given both, each takes half of these."""
    rotate: bool | None = None
    """In training, rotate each example's points about their centroid at random, or a volume by right angles.
    Default: on for molecules."""
    position_shift: float | None = None
    """In training, add up to this much to all positions, along each axis."""
    position_jitter: float | None = None
    """In training, stretch each axis of the positions by up to this factor, or its inverse."""
    position_rescale: float | None = None
    """In training, scale all positions by up to this factor, or its inverse."""

    patch_size: int | str | None = None
    """The side of a patch in pixels, or one for each axis, as in 2x4x4."""
    series_patch: int | None = None
    """Make a token of every so many steps of a series, by convolutions along time. 0 projects each step alone.
    Default: for .ts files, what leaves 32 to 64 tokens; otherwise 0."""
    embed_dim: int | None = None
    """Channels in a token."""
    depth: int | None = None
    """Transformer blocks."""
    num_heads: int | None = None
    """Attention heads."""
    mlp_ratio: float | None = None
    """The hidden width of a block's MLP, over embed_dim."""
    token_mixer: tuple[str, ...] | None = None
    """Replace the architecture's token mixer, as with 'gla(causal=true)'. Several give one to each block."""
    channel_mixer: tuple[str, ...] | None = None
    """Likewise for the channel mixer, such as mlp, swiglu or kan."""
    stem: Literal["patch", "conv", "residual", "pooling"] | None = None
    """Make an image's tokens from its patches, by strided convolutions, a residual network, or one with pooling."""
    pool: Literal["class", "mean"] | None = None
    """Classify from a class token, or from the mean of the tokens."""
    attention_radius: float | None = None
    """Attend only to tokens within this distance, in patches or in --position-unit. Implies mean pooling."""
    attention_neighbours: int | None = None
    """Attend only to this many nearest tokens, the token itself and any ties included. Implies mean pooling."""
    dropout: float | None = None
    """The dropout rate."""
    stochastic_depth: float | None = None
    """The rate at which an example skips a mixer of the last block; earlier blocks skip less."""
    positions: Literal["grid", "raster"] | None = None
    """Give a patch its (x, y), or one index, row by row."""
    depth_channel: bool | None = None
    """The images' last channel is depth, which becomes a third coordinate."""
    depth_as: Literal["none", "channel", "coordinate", "both"] | None = None
    """Use depth maps as a channel, as a third coordinate, as both, or not at all. Default: both, or channel for an
    encoding that takes no third coordinate."""
    share_encoding: bool | None = None
    """Use one set of the encoding's parameters in all layers."""
    rotary_defaults: str | None = None
    """Options for each rotary encoding that can use them and does not set them, such as 'learned=true,base=100'."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of matrix products. Parameters, angles and P stay in float32."""

    tensorboard: bool = False
    """Also log to tensorboard/ in the run folder. Needs the tensorboard extra."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags(DataOptions, _Training):
    """The options that a single run and a study of many runs have in common. None takes the preset's value."""

    def __post_init__(self) -> None:
        for name in ("token_mixer", "channel_mixer"):
            if isinstance(spec := getattr(self, name), str):
                object.__setattr__(self, name, (spec,))
        if isinstance(self.patch_size, str | tuple | list):
            sides = parse_patch_size(self.patch_size)
            object.__setattr__(self, "patch_size", sides if isinstance(sides, int) else size_spec(sides))
        super().__post_init__()
        require_positive(self, "epochs", "max_steps", "batch_size")

    @property
    def _patch_size(self) -> PatchSize | None:
        return parse_patch_size(self.patch_size) if isinstance(self.patch_size, str) else self.patch_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig(TrainingFlags):
    """One run: data, encoding, architecture and seed. An option left at None takes the preset's value.

    Example:
        >>> ExperimentConfig(data="mnist-5k", encoding="rope", epochs=1).preset
        'default'
    """

    # A study sets some options for all its variants, and each takes those that it can use.
    _refuses_idle_options: ClassVar[bool] = True

    encoding: str | None = None
    """An encoding spec, such as cayley, 'sparse-cayley(fraction=0.2)' or learned+rope. Default: the architecture's."""
    architecture: str | None = None
    """The model's architecture; see `rpe-jax list`."""
    seed: int = 0
    """Fixes the starting weights, the order of the batches, augmentation and dropout."""
    out: str | Path | None = None
    """The run folder. By default a folder under runs/, named after the options."""
    devices: int | None = None
    """Split each batch over this many devices. By default one accelerator, or the CPU's cores."""
    skip_test: bool = False
    """Leave the test split unscored, as when tuning on the validation split."""

    def __post_init__(self) -> None:
        if isinstance(self.encoding, Encoding):
            object.__setattr__(self, "encoding", str(self.encoding))
        if isinstance(self.data, Dataset):
            raise UsageError(
                "data is a name or a path. To train on a Dataset, call run_experiment(config, dataset=...)."
            )
        super().__post_init__()
        require_positive(self, "devices")
        require_seed(self.seed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyRunConfig(ExperimentConfig):
    """One run of a study."""

    _refuses_idle_options: ClassVar[bool] = False


# These say where a run happens and how it is shown, not what it computes, so a run may resume with other values.
PLACEMENT = ("data_dir", "out", "devices", "tensorboard", "metric")
