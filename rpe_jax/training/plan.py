"""A run with every option resolved: what `config.json` holds."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
from flax import nnx
from jax.sharding import Mesh

from rpe_jax._errors import UsageError, require_choice
from rpe_jax._fields import normalise_fields
from rpe_jax._sizes import parse_resolution
from rpe_jax.data import Dataset, Split
from rpe_jax.encodings import encoding
from rpe_jax.encodings.names import named_modules, resolve_encoding
from rpe_jax.nn import ModelConfig, VisionTransformer
from rpe_jax.nn.architectures import ARCHITECTURES, architecture_options
from rpe_jax.nn.config import with_listed_depth
from rpe_jax.training.batches import Augmentation, Preprocessing, steps_per_epoch
from rpe_jax.training.config import PLACEMENT, ExperimentConfig, TrainingFlags
from rpe_jax.training.evaluator import Evaluator
from rpe_jax.training.optimizer import OptimizerOptions, make_optimizer
from rpe_jax.training.presets import PRESETS
from rpe_jax.training.trainer import Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataRecord:
    """What a run needs to know of its data. The fingerprint covers the content of all three splits."""

    name: str
    fingerprint: str
    class_names: tuple[str, ...]
    input_shape: tuple[int, ...]
    train_examples: int
    validation_fraction: float

    def __post_init__(self) -> None:
        normalise_fields(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a run's result.

    A field that is added here or in a part must default to the behaviour without it, so that stored runs still load.
    """

    encoding: str  # as the user named it; `model.encoding` has every option
    architecture: str
    preset: str
    seed: int
    epochs: int
    max_steps: int | None = None
    batch_size: int
    label_smoothing: float = 0.0
    rational_l2: float = 0.0
    skip_test: bool = False
    optimization: OptimizerOptions
    augmentation: Augmentation
    preprocessing: Preprocessing
    model: ModelConfig
    dataset: DataRecord

    def __post_init__(self) -> None:
        normalise_fields(self)
        if not 0 <= self.label_smoothing < 1:
            raise UsageError(f"label_smoothing must be at least 0 and below 1, got {self.label_smoothing}.")
        if self.augmentation.moves_pixels and self.model.stem == "tokens":
            raise UsageError("crop_padding and flip apply to images, but this data is tokens. Leave them out.")
        if self.augmentation.crop_padding >= (side := min(self.dataset.input_shape[:2])):
            raise UsageError(f"crop_padding must be less than the images' shorter side before any resizing, {side}.")
        if self.rational_l2 < 0:
            raise UsageError(f"rational_l2 must not be negative, got {self.rational_l2}.")
        if self.rational_l2 and not any(mixer.name == "gr-kan" for _, mixer in self.model.blocks):
            raise UsageError(
                f"rational_l2 needs gr-kan layers, as in the kat architecture, and {self.architecture} has none. "
                "Leave it out or, in a study's file, set it only for the variants that have them."
            )
        used = encoding(self.model.encoding)
        if self.augmentation.moves_positions and (used.integer_positions or not used.hooks):
            reason = "needs whole-number positions" if used.hooks else "never reads the positions"
            raise UsageError(f"Position augmentation cannot apply: {self.encoding} {reason}. Leave it out.")
        rescales = self.augmentation.position_rescale != 1 and self.model.attention_radius is not None
        stretches = self.augmentation.position_jitter != 1 and self.model.constrained
        if self.model.stem == "tokens" and (rescales or stretches):
            raise UsageError(
                f"position_{'jitter' if stretches else 'rescale'} would change which of this data's tokens are near "
                "enough to attend to. Leave it out, or leave attention unconstrained."
            )

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(self.dataset.train_examples, self.batch_size)

    @property
    def total_steps(self) -> int:
        steps = self.epochs * self.steps_per_epoch
        return min(steps, self.max_steps or steps)

    def build_model(self) -> VisionTransformer:
        """The model at step 0."""
        return VisionTransformer(self.model, rngs=nnx.Rngs(jax.random.key(self.seed, impl="threefry2x32")))

    def build_trainer(self, model: VisionTransformer, split: Split, mesh: Mesh) -> Trainer:
        return Trainer(
            model,
            make_optimizer(self.optimization, self.total_steps),
            split,
            batch_size=self.batch_size,
            preprocessing=self.preprocessing,
            augmentation=self.augmentation,
            label_smoothing=self.label_smoothing,
            rational_l2=self.rational_l2,
            seed=self.seed,
            mesh=mesh,
        )

    def build_evaluator(self, model: VisionTransformer, like: Split, mesh: Mesh) -> Evaluator:
        return Evaluator(model, like, batch_size=self.batch_size, preprocessing=self.preprocessing, mesh=mesh)

    def to_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        record["model"] |= {
            "encoding": encoding(self.model.encoding).spec(complete=True),
            "num_heads": self.model.dims.num_heads,
        }
        return record

    @classmethod
    def from_json(cls, record: dict[str, Any], *, named: Iterable[str | None] = ()) -> Self:
        """Read a stored plan. Users' own encodings are imported only if one of the `named` specs has them too."""
        allowed = set().union(*(named_modules(spec) for spec in named if spec))
        if unnamed := named_modules(record["model"]["encoding"]) - allowed:
            spec = "+".join(sorted(unnamed))
            raise UsageError(
                f"This run uses the encoding {spec}. A run's files never cause an import, so if you trust that "
                f"module, name it again: --encoding {spec}, or encoding={spec!r} in Python."
            )
        values = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record}
        return cls(**values | {name: part(**record[name]) for name, part in _PARTS.items()})


_PARTS: dict[str, Any] = {
    "optimization": OptimizerOptions,
    "augmentation": Augmentation,
    "preprocessing": Preprocessing,
    "model": ModelConfig,
    "dataset": DataRecord,
}


def requested_options(config: ExperimentConfig) -> dict[str, Any]:
    """The options that the user set, and that bear on the result."""
    values = dataclasses.asdict(config)
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}  # as in JSON
    return {name: value for name, value in values.items() if value is not None and name not in PLACEMENT}


def check_names(config: ExperimentConfig) -> None:
    """Refuse a misspelt name before any data is loaded."""
    require_choice("preset", config.preset, PRESETS)
    require_choice("architecture", config.architecture or "vit", ARCHITECTURES)
    resolve_encoding("none" if config.encoding is None else config.encoding, config.rotary_defaults or "")


def wanted_resolution(flags: TrainingFlags) -> tuple[int, int] | None:
    """The size that the user or the preset asks images to have."""
    size = flags.resolution or PRESETS[flags.preset].resolution
    return None if size is None else parse_resolution(size)


def make_plan(config: ExperimentConfig, dataset: Dataset) -> Plan:
    """Resolve the options: the user's come first, then the preset's, then the architecture's."""
    check_names(config)
    shape, given = dataset.train.inputs.shape[1:], requested_options(config)
    preset, resolution = PRESETS[config.preset], wanted_resolution(config)
    size = resolution or shape[:2]
    options = preset.options(dataset, size)
    if "unless_set" in options and resolution is None and "patch_size" not in given:
        options, size = options | options["unless_set"], options["unless_set"]["img_size"]
    options = (
        options
        | preset.by_architecture.get((options | given).get("architecture", "vit"), {})
        | with_listed_depth(given)
    )
    if "pool" not in given and options.keys() & {"attention_radius", "attention_neighbours"}:
        options["pool"] = "mean"
    if dataset.train.positions is None:
        inputs = {"img_size": size}
    elif for_images := given.keys() & {"patch_size", "stem", "resolution"}:
        raise UsageError(f"{min(for_images)} applies to images, but {dataset.name} is tokens. Leave it out.")
    elif resolution:
        raise UsageError(f"The preset {config.preset} is for images, but {dataset.name} is tokens. Choose another.")
    else:
        inputs = {"stem": "tokens", "coords": dataset.train.positions.shape[-1], "grid": dataset.grid}
    options = architecture_options(options.setdefault("architecture", "vit"), options | inputs)
    resolved = resolve_encoding(options["encoding"], options.get("rotary_defaults", ""))
    places = [split.positions for split in (dataset.train, dataset.validation, dataset.test)]
    if resolved.integer_positions and any(each is not None and (each % 1).any() for each in places):
        raise UsageError(
            f"{options['encoding']} looks whole-number positions up in a table, but those of {dataset.name} are real "
            "numbers. Choose an encoding that takes any, such as cayley, sinusoidal or alibi."
        )
    model = ModelConfig(
        **_fields_of(ModelConfig, options | {"encoding": resolved}),
        in_channels=shape[-1],
        num_classes=dataset.num_classes,
    )
    return Plan(
        **_fields_of(Plan, options),
        optimization=OptimizerOptions(**_fields_of(OptimizerOptions, options)),
        augmentation=Augmentation(**_fields_of(Augmentation, options)),
        preprocessing=dataclasses.replace(Preprocessing.of(dataset), resolution=None if size == shape[:2] else size),
        model=dataclasses.replace(model, num_heads=model.dims.num_heads),
        dataset=DataRecord(
            name=dataset.name,
            fingerprint=dataset.fingerprint,
            class_names=dataset.class_names,
            input_shape=shape,
            train_examples=len(dataset.train),
            validation_fraction=config.validation_fraction,
        ),
    )


def _fields_of(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    return {field.name: options[field.name] for field in dataclasses.fields(cls) if field.name in options}


def differences(stored: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> list[str]:
    """A line for each value in which two plans, as `to_json` gives them, differ."""
    lines = []
    for name in stored | wanted:
        old, new = stored.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            lines += differences(old, new, f"{prefix}{name}.")
        elif old != new:
            lines.append(f"{prefix}{name} is {old!r} there, and {new!r} here")
    return lines
