"""What a user asks of a study, in Python or in a TOML file."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from rpe_jax._errors import UsageError, require_at_least, require_at_most, require_choice
from rpe_jax._fields import checked_value, normalise_fields, require_positive
from rpe_jax._files import user_path
from rpe_jax.data import DATA_OPTIONS, Dataset, decode_text
from rpe_jax.encodings import Encoding
from rpe_jax.nn import ContextScaling
from rpe_jax.training import TrainingFlags

TRAINING_OPTIONS = tuple(field.name for field in dataclasses.fields(TrainingFlags))
_OF_THE_STUDY = {"data", "data_dir", "validation_fraction", "tensorboard", "metric", *DATA_OPTIONS} - {"resolution"}
_VARIANT_FIELDS = ("encoding", "architecture", "label")
_VARIANT_OPTIONS = tuple(name for name in TRAINING_OPTIONS if name not in _OF_THE_STUDY)
_SLURM_OPTIONS = ("partition", "account", "gpus", "time", "memory_gb")
MOST_SEEDS = 10_000
MOST_FOLDS = 100


@dataclasses.dataclass(frozen=True)
class Variant:
    """One row of a study.

    Attributes:
        encoding: a spec or an `Encoding`. By default the architecture's.
        architecture: by default each of the study's `architectures`.
        label: its name in reports. By default made from the other fields.
        options: training options that replace the study's.

    Example:
        >>> Variant("rope", label="deep RoPE", options={"depth": 8}).options
        {'depth': 8}
    """

    encoding: str | Encoding | None = None
    architecture: str | None = None
    label: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        normalise_fields(self)
        if isinstance(self.encoding, Encoding):
            object.__setattr__(self, "encoding", str(self.encoding))
        if not isinstance(self.encoding, str | None):
            raise UsageError(f"An encoding is a spec such as 'cayley', or an Encoding, got {self.encoding!r}.")
        if self.label is not None and not self.label.strip():
            raise UsageError("A variant's label cannot be blank. Leave it out for the default one.")
        if not isinstance(self.options, Mapping):
            raise UsageError(f"A variant's options are a dict, such as {{'depth': 8}}, got {self.options!r}.")
        for name in self.options:
            if name in _OF_THE_STUDY:
                raise UsageError(f"{name} is the same for all variants. Set it for the whole study.")
            require_choice("option of a variant", name, _VARIANT_OPTIONS)
        checked = TrainingFlags(**self.options)
        object.__setattr__(self, "options", {name: getattr(checked, name) for name in self.options})


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(TrainingFlags):
    """Variants x seeds on one data set. A training option left at None takes the preset's value.

    Example:
        >>> study = StudyConfig(data="mnist-5k", encodings=["rope", "cayley"], seeds=5)
        >>> [variant.encoding for variant in study.all_variants()]
        ['rope', 'cayley']
    """

    encodings: Sequence[str] = ()
    """Encoding specs. The first is the baseline."""
    architectures: Sequence[str] = ()
    """Architectures, each trained with every encoding; see `rpe-jax list`."""
    variants: Sequence[Variant] = ()
    """Further variants, with labels or options of their own. They follow those of `encodings`."""
    seeds: int = 3
    """Train each variant with the seeds 0 to N - 1."""
    folds: int | None = None
    """Cross-validate: split all examples into this many folds, and test on each in turn, with every seed."""
    learning_rates: Sequence[float] = ()
    """First try each variant at these rates, and keep its best on the validation split."""
    out: str | Path | None = None
    """The study folder. By default a folder under studies/, named after the data and the options."""
    probes: bool = False
    """Also probe every run, and compare the scores."""
    scaling: ContextScaling | None = None
    """For the probes of a text: also score the longer contexts with this scaling. linear stretches a learned table."""
    timing: bool = True
    """At the end, time the steps of all variants interleaved."""

    workers: int | None = None
    """Runs at a time. By default one a GPU, or else one a CPU core; on a cluster, up to 256."""
    executor: Literal["local", "slurm", "submitit-local"] = "local"
    """slurm submits a job array, and submitit-local tries the same jobs on this machine. Both need the slurm extra."""
    partition: str | None = None
    """The SLURM partition."""
    account: str | None = None
    """The SLURM account to charge."""
    gpus: int | None = None
    """GPUs for each SLURM job; a run splits its batches over them. Default: 1. With 0, jobs use a CPU core."""
    time: str | None = None
    """The time limit of each SLURM job: minutes, hours:minutes:seconds or days-hours. Default: 60."""
    memory_gb: int | None = None
    """Host memory for each SLURM job. Default: the cluster's."""

    def __post_init__(self) -> None:
        if isinstance(self.data, Dataset):
            raise UsageError("data is a name or a path. To study a Dataset, call compare(config, dataset=...).")
        if isinstance(self.time, int) and not isinstance(self.time, bool):
            object.__setattr__(self, "time", str(self.time))
        super().__post_init__()
        if not isinstance(self.out, str | Path | None) or not isinstance(self.data_dir, str | Path | None):
            raise UsageError(f"out and data_dir must be paths, got {self.out!r} and {self.data_dir!r}.")
        for name in ("encodings", "architectures", "variants", "learning_rates"):
            values = getattr(self, name)
            if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
                raise UsageError(f"{name} must be a list, got {values!r}. Put it in square brackets.")
            object.__setattr__(self, name, tuple(values))
        object.__setattr__(self, "encodings", tuple(Variant(spec).encoding for spec in self.encodings))
        checked_value("architectures", self.architectures, tuple[str, ...])
        if not all(isinstance(variant, Variant) for variant in self.variants):
            raise UsageError(f"variants holds Variant objects, got {self.variants!r}. Plain specs go in encodings.")
        require_positive(self, "seeds", "workers", "memory_gb")
        require_at_most(MOST_SEEDS, seeds=self.seeds)
        if self.folds is not None and not 2 <= self.folds <= MOST_FOLDS:
            raise UsageError(f"folds must be from 2 to {MOST_FOLDS}, got {self.folds:,}. 5 and 10 are usual.")
        for name in ("fold", "test_fraction"):
            if self.folds is not None and getattr(self, name) is not None:
                raise UsageError(f"folds tests on every fold in turn, so {name} does not apply. Give one of the two.")
        if self.scaling is not None and not self.probes:
            raise UsageError("scaling applies to the longer contexts of the probes. Add --probes, or leave it out.")
        if self.learning_rates:
            self._check_sweep()
        self._check_cluster()

    def _check_sweep(self) -> None:
        rates = sorted(checked_value("learning_rates", self.learning_rates, tuple[float, ...]))
        if len(set(rates)) < max(2, len(rates)) or rates[0] <= 0:
            raise UsageError(
                f"learning_rates needs two or more rates above 0, each once, got {rates}. "
                "For a single rate, set learning_rate."
            )
        if self.learning_rate is not None or any("learning_rate" in variant.options for variant in self.variants):
            raise UsageError("learning_rates chooses each variant's learning_rate. Give one of the two.")
        object.__setattr__(self, "learning_rates", tuple(rates))

    def _check_cluster(self) -> None:
        for name in _SLURM_OPTIONS:
            value = getattr(self, name)
            if value is not None and self.executor == "local":
                raise UsageError(f"{name} applies to SLURM jobs. Add --executor slurm, or leave it out.")
            if isinstance(value, str) and not (value.isprintable() and value.split() == [value]):
                raise UsageError(f"{name} must be one word, got {value!r}.")
        require_at_least(0, gpus=self.gpus)

    def all_variants(self) -> list[Variant]:
        """Every variant, the baseline first."""
        rows = [*map(Variant, self.encodings), *self.variants]
        if not rows and not self.architectures:
            raise UsageError("Name what to compare, as in --encodings rope-mixed cayley. The first is the baseline.")
        if self.architectures and rows and all(row.architecture for row in rows):
            raise UsageError("architectures cannot take effect, since every variant names its own. Leave it out.")
        several, variants = len(self.architectures) > 1, []
        for index, architecture in enumerate(self.architectures or [None]):
            for row in rows or [Variant()]:
                if row.architecture is None:
                    label = f"{row.label} / {architecture}" if row.label and several else row.label
                    variants.append(dataclasses.replace(row, architecture=architecture, label=label))
                elif index == 0:
                    variants.append(row)
        return variants

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read a study file, whose keys are this class's fields. Keywords replace the file's values.

        `encodings` replaces the file's `[[variants]]` too, and either kind of learning rate replaces the other.
        """
        values = _read_toml(user_path(path))
        try:
            for key in values:
                require_choice("key", key, [field.name for field in dataclasses.fields(cls)])
            tables = values.get("variants", [])
            if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
                raise UsageError("Each variant is a table under a line [[variants]], with double brackets.")
            values["variants"] = [_variant(table, number) for number, table in enumerate(tables, 1)]
        except UsageError as error:
            raise UsageError(f"In {path}: {error}") from None
        replaced = {"encodings": "variants", "learning_rate": "learning_rates", "learning_rates": "learning_rate"}
        dropped = {replaced[name] for name in overrides if name in replaced}
        if overrides.get("executor") == "local":
            dropped.update(_SLURM_OPTIONS)
        return cls(**{key: value for key, value in values.items() if key not in dropped} | overrides)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(path.read_bytes(), None))
    except OSError as error:
        hint = " A study folder goes after --out." if path.is_dir() else ""
        raise UsageError(f"Cannot read the study file {path}: {error.strerror}.{hint}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None


def _variant(table: dict[str, Any], number: int) -> Variant:
    try:
        for key in table:
            if key in _OF_THE_STUDY or key in StudyConfig.__annotations__.keys() - {"encodings", "architectures"}:
                raise UsageError(f"{key} belongs to the whole study. Move it above the first [[variants]].")
            require_choice("key", key, _VARIANT_FIELDS + _VARIANT_OPTIONS)
        options = {key: value for key, value in table.items() if key not in _VARIANT_FIELDS}
        return Variant(table.get("encoding"), table.get("architecture"), table.get("label"), options)
    except UsageError as error:
        raise UsageError(f"variant {number}: {error}") from None
