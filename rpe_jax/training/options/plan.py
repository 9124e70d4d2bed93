"""A run with every option resolved: what `config.json` holds."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax.data import Augmentation, DataRecord, Preprocessing
from rpe_jax.encodings import encoding, named_modules
from rpe_jax.engine import OptimizerOptions, require_augmentation, steps_per_epoch
from rpe_jax.nn import ModelConfig
from rpe_jax.tasks import Task, task_class

MOST_STEPS = 2**31 - 1  # the compiled step counts them in 32 bits
_FOLD_STRIDE = 1_000_003


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that decides a run's result."""

    encoding: str  # as the user named it; `model.encoding` has every option
    architecture: str
    preset: str
    seed: int
    epochs: int
    max_steps: int | None = None
    keep: Literal["best", "last"] = "last"
    batch_size: int
    label_smoothing: float = 0.0
    rational_l2: float = 0.0
    pretrained: str | None = None
    tune: Literal["all", "encoding", "head"] = "all"
    fade_table: float = 0.0
    skip_test: bool = False
    optimization: OptimizerOptions
    augmentation: Augmentation
    preprocessing: Preprocessing
    model: ModelConfig
    dataset: DataRecord
    task_fields: dict[str, Any] | None = None  # such as class weights, or the targets' mean

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_augmentation(self.augmentation, self.dataset.kind, self.task)
        side = min(self.dataset.input_shape[-3:][:2])
        if self.augmentation.crop_padding >= side:
            raise UsageError(f"crop_padding must be less than the images' shorter side before any resizing, {side}.")
        if self.total_steps > MOST_STEPS:
            raise UsageError(
                f"{self.epochs:,} epochs are {self.total_steps:,} steps, and a run takes at most {MOST_STEPS:,}. "
                "Choose fewer epochs, or set max_steps."
            )
        if not 0 <= self.fade_table <= 1:
            raise UsageError(f"fade_table is a share of the steps, from 0 to 1, got {self.fade_table}.")
        if self.rational_l2 < 0:
            raise UsageError(f"rational_l2 must not be negative, got {self.rational_l2}.")
        if self.rational_l2 and not any(mixer.name == "gr-kan" for mixer in self.model._channel_mixers):
            raise UsageError(
                "rational_l2 needs gr-kan layers, as the kat architecture has by default, and this model has none. "
                "Leave it out or, in a study's file, set it only for the variants that have them."
            )
        self._check_position_augmentation()

    def _check_position_augmentation(self) -> None:
        used = encoding(self.model.encoding)
        if self.augmentation.moves_positions and (used.integer_positions or not used.hooks):
            reason = "needs whole-number positions" if used.hooks else "never reads the positions"
            culprit = "the pretrained model's table" if self.pretrained else self.encoding
            raise UsageError(f"Position augmentation cannot apply: {culprit} {reason}. Leave it out.")
        if self.augmentation.rotate and used.integer_positions and not self.model.takes_images:
            raise UsageError(f"rotate cannot apply: {self.encoding} needs whole-number positions. Add --no-rotate.")
        if self.augmentation.rotate and self.model.coords == 1:
            raise UsageError("rotate needs points with two or more coordinates, and these have one. Leave it out.")
        rescales = self.augmentation.position_rescale != 1 and self.model.attention_radius is not None
        stretches = self.augmentation.position_jitter != 1 and self.model.constrained
        if self.model.stem_spec.near_by_position and (rescales or stretches):
            raise UsageError(
                f"position_{'jitter' if stretches else 'rescale'} would change which of this data's tokens are near "
                "enough to attend to. Leave it out, or leave attention unconstrained."
            )

    @property
    def stream_seed(self) -> int:
        """The seed of every random draw. Each fold has its own, or one lucky start would count once in every fold."""
        if self.dataset.fold is None:
            return self.seed
        return (self.seed + _FOLD_STRIDE * self.dataset.fold[0]) % 2**32

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(self.dataset.train_examples, self.batch_size)

    @property
    def total_steps(self) -> int:
        steps = self.epochs * self.steps_per_epoch
        return min(steps, self.max_steps or steps)

    @property
    def fade_steps(self) -> int:
        return math.ceil(self.fade_table * self.total_steps)

    @functools.cached_property
    def task(self) -> Task:
        fields = dict(self.task_fields or {})
        if self.label_smoothing:
            fields["label_smoothing"] = self.label_smoothing
        return task_class(self.dataset.task)(names=self.dataset.class_names, **fields)

    @property
    def tokens(self) -> int:
        """The tokens in one example."""
        given = self.dataset.kind.count_tokens(self.dataset.input_shape, self.preprocessing, self.model.patch_size)
        return math.ceil(given / self.model.stem_spec.stride)

    def at_resolution(self, resolution: tuple[int, ...]) -> Self:
        """Return the plan for scoring on images of another size."""
        preprocessing = self.dataset.kind.at_resolution(self.preprocessing, self.dataset.input_shape, resolution)
        if self.task.per_token:
            raise UsageError("Each patch has a target, and another resolution would have other patches. Leave it out.")
        return dataclasses.replace(self, preprocessing=preprocessing)

    def at_context(self, context: int) -> Self:
        """Return the plan for scoring a text in windows of another length, with no more tokens in a batch."""
        batch_size = max(1, self.batch_size * self.tokens // context)
        dataset = dataclasses.replace(self.dataset, input_shape=(context,))
        return dataclasses.replace(self, dataset=dataset, batch_size=batch_size)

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
