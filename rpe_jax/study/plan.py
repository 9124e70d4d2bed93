"""From a study's options to its variants and the runs that they lack. Nothing here writes, or starts JAX."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from rpe_jax._errors import UsageError
from rpe_jax._files import as_stored
from rpe_jax.data import Dataset, Schema, as_stored_run_read, require_dataset, unlogged
from rpe_jax.encodings import named_modules
from rpe_jax.engine import dense_encoding
from rpe_jax.study.config import MOST_SEEDS, TRAINING_OPTIONS, StudyConfig, Variant
from rpe_jax.study.execution.jobs import DataSource, RunJob
from rpe_jax.study.folder import Manifest, StudyFolder, VariantEntry, default_label, identity, read_probes, settings_of
from rpe_jax.tasks import Metric
from rpe_jax.training import (
    PLACEMENT,
    RunFolder,
    StudyRunConfig,
    check_names,
    default_keep,
    differences,
    load_as_before,
    load_for,
    make_plan,
    require_usable,
)

# None of the compared seeds, so that the choice of a rate cannot profit from the luck of one of them.
SWEEP_SEED = MOST_SEEDS
# The settings that a fold or a sweep changes, and which a compiled step does not hold.
_ARGUMENTS = ("dataset.", "preprocessing.mean", "preprocessing.std", "task_fields", "optimization.learning_rate")


class FoldPlan:
    """One fold of a request, joined with what its folder holds. Every mistake that options alone show is refused here.

    Attributes:
        wanted: the variants of this request. `manifest.variants` has them first, then those of earlier requests.
        new: those of `wanted` that the folder does not have yet.
        fold: its index. A study without cross-validation has the single fold None.
        source: how a worker gets the data.
    """

    def __init__(self, config: StudyConfig, dataset: Dataset | None, fold: int | None = None) -> None:
        if dataset is not None:
            require_dataset(dataset)
            if (config.data, config.data_dir) != (None, None):
                raise UsageError("dataset takes the place of data and data_dir. Give one or the other.")
        variants = config.all_variants()
        self.config = config
        self.fold = fold
        self.data = config.data
        self.keep = config.keep
        for variant in variants:
            _require_importable(variant)
            check_names(StudyRunConfig(**self._options(variant)))
        self.modules = set().union(*(named_modules(str(v.encoding)) for v in variants if v.encoding is not None))
        self.dataset = self._load(dataset)
        require_usable(config, self.dataset)
        if config.learning_rates and not len(self.dataset.validation):
            raise UsageError("A sweep chooses on the validation split, which is empty. Raise validation_fraction.")
        if config.scaling is not None and not self.dataset.train.kind.is_stream:
            raise UsageError(f"scaling applies to text, but {self.dataset.name} is {self.dataset.train.kind.name}.")

        settings = {name: getattr(config, name) for name in TRAINING_OPTIONS if name not in (*PLACEMENT, "data")}
        self.settings = as_stored({name: value for name, value in settings.items() if value is not None})
        self.folder = StudyFolder(self._default_folder()).fold(fold) if config.out is None else StudyFolder(config.out)
        self.folder.require_free()
        file = None if dataset is None else self.folder.path.absolute() / ".dataset"
        self.source = DataSource(
            self.dataset.fingerprint, self.dataset.reading, config.data_dir, config.validation_fraction, file
        )
        self.stored = self.folder.manifest()
        self.metric = self._choose_metric()
        self.keep = self.keep or self._stored_keep()
        self._drift: list[str] = []
        self._join(variants, self.folder.manifest())
        if self._drift and any(not (job.run / "config.json").exists() for job in self.pending()):
            raise self._other_settings(self._drift, "The preset or the defaults have changed since it began.")

    def _load(self, given: Dataset | None) -> Dataset:
        """Return the data. A study that has runs goes on reading and splitting it as they did."""
        config = self.config
        stored = None if config.out is None else StudyFolder(config.out).manifest()
        schema = None if stored is None else self._stored_schema()
        if given is not None:
            if stored is None or schema is None:
                return given
            return as_stored_run_read(given, schema, stored.fingerprint, config.validation_fraction)
        if self.data is None and stored is not None and stored.default_data:
            self.data = stored.dataset
        if stored is None or schema is None:
            dataset = load_for(config, self.data)
        else:
            dataset = load_as_before(config, self.data, schema, stored.settings)
        self.data = self.data or dataset.name
        return dataset

    def _stored_schema(self) -> Schema | None:
        """Return how a run of this study, or of another of its folds, read the data."""
        assert self.config.out is not None
        folder = StudyFolder(self.config.out).path
        files = sorted(folder.glob("*/*/*/config.json"))
        if self.fold is not None:
            files += sorted(folder.parent.glob("fold*/*/*/*/config.json"))
        if not files:
            return None
        run = RunFolder(files[0].parent)
        schema = run.schema(run.config() or {})
        if self.config.fold == schema.options.fold:
            return schema
        return schema.for_fold(self.config)

    def _choose_metric(self) -> Metric:
        """Return the metric that was asked for, now or earlier. Learning rates that were chosen by one stay with it."""
        task = self.dataset.make_task()
        if self.stored is None or self.stored.fingerprint != self.dataset.fingerprint:
            return task.metric(self.config.metric)
        earlier = task.metric(self.stored.metric)
        metric = task.metric(self.config.metric or earlier.name)
        if metric != earlier and any(entry.learning_rate is not None for entry in self.stored.variants):
            line = f"metric is {earlier.name!r} there, and {metric.name!r} here"
            raise self._other_settings([line], "It chose the learning rates. `rpe-jax report --metric` shows another.")
        return metric

    def _stored_keep(self) -> str | None:
        """A study that began when runs kept their last weights by default goes on so."""
        if self.stored is None or "keep" in self.stored.settings:
            return None
        for entry in self.stored.variants:
            if "keep" not in entry.options and entry.plan["keep"] != default_keep(self.dataset):
                return entry.plan["keep"]
        return None

    def _default_folder(self) -> Path:
        request = [self.dataset.fingerprint, self.settings, self.config.learning_rates]
        if self.config.learning_rates and self.config.metric is not None:
            request.append(self.config.metric)
        if self.fold is not None:
            request.append("all folds")
        return Path("studies", _folder_name(self.dataset.name, json.dumps(request, sort_keys=True)))

    def _options(self, variant: Variant | VariantEntry) -> dict[str, Any]:
        options = {name: getattr(self.config, name) for name in TRAINING_OPTIONS} | {"keep": self.keep}
        options |= dict(variant.options)
        return options | {"data": self.data, "encoding": variant.encoding, "architecture": variant.architecture}

    def _plan(self, variant: Variant | VariantEntry) -> dict[str, Any]:
        try:
            plan = make_plan(StudyRunConfig(**self._options(variant)), self.dataset)
        except UsageError as error:
            raise UsageError(f"The variant {_name(variant)}: {error}") from error
        return as_stored(plan.to_json())

    def _join(self, variants: list[Variant], stored: Manifest | None) -> None:
        known = {} if stored is None else self._still_valid(stored)
        earlier = [] if stored is None else stored.variants
        self.wanted: list[VariantEntry] = []
        self.new: list[VariantEntry] = []
        asked: dict[str, Variant] = {}
        for variant in variants:
            plan = self._plan(variant)
            if (key := identity(plan)) in asked:
                raise UsageError(f"{_name(asked[key])} and {_name(variant)} are the same variant. Give it once.")
            asked[key] = variant
            if (entry := known.get(key)) is None:
                entry = VariantEntry(
                    folder=_folder_name(plan["encoding"], key),
                    encoding=plan["encoding"],
                    architecture=plan["architecture"],
                    label=None,
                    options=as_stored(dict(variant.options)),
                    seeds=0,
                    plan=plan,
                )
                while any(other.folder == entry.folder for other in earlier + self.new):
                    entry.folder += "x"
                self.new.append(entry)
            entry.label, entry.seeds = variant.label or entry.label, max(entry.seeds, self.config.seeds)
            self.wanted.append(entry)
        self.manifest = Manifest(
            dataset=self.dataset.name,
            fingerprint=self.dataset.fingerprint,
            default_data=stored.default_data if stored else self.config.data is None and self.source.file is None,
            settings=self.settings,
            learning_rates=list(self.config.learning_rates),
            variants=self.wanted + [entry for entry in earlier if entry not in self.wanted],
            metric=None if self.metric == self.dataset.make_task().metric(None) else self.metric.name,
        )
        self.labels = self.manifest.labels()
        labels = list(self.labels.values())
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise UsageError(f"Two variants of this study have the label {repeated[0]!r}. Give one of them another.")

    def _still_valid(self, stored: Manifest) -> dict[str, VariantEntry]:
        """The stored variants by their identity, if today's options would make the very same runs of them."""
        if stored.fingerprint != self.dataset.fingerprint:
            here = f"{self.dataset.name} ({self.dataset.fingerprint})"
            line = f"the data, as split, is {stored.dataset} ({stored.fingerprint}) there, and {here} here"
            raise self._other_settings([line], "Give the same data and validation_fraction to go on with it.")
        changed = differences(stored.settings, self.settings)
        rates = list(self.config.learning_rates)
        lines = differences({"learning_rates": stored.learning_rates}, {"learning_rates": rates})
        known = {}
        for entry in stored.variants:
            try:
                plan = self._plan(entry) if self.can_import(entry) else None
            except UsageError:
                plan = None
            if plan is None:
                lines += changed
                continue
            known[identity(plan)] = entry
            found = differences(settings_of(entry.plan), settings_of(plan))
            if changed and found:
                lines += changed
            self._drift += found
        if lines:
            raise self._other_settings(lines, "Give the same options to go on with it.")
        return known

    def _other_settings(self, lines: list[str], advice: str) -> UsageError:
        return UsageError(
            f"{self.folder.path} holds a study with other settings, and their runs cannot be compared:\n  "
            + "\n  ".join(dict.fromkeys(lines))
            + f"\n{advice} For a new study, choose another folder with --out."
        )

    def can_import(self, entry: VariantEntry) -> bool:
        """Whether this request names every module that a stored variant does. Files never cause an import."""
        return named_modules(entry.encoding) <= self.modules

    def jobs(self, entry: VariantEntry) -> list[RunJob]:
        """A variant's trials, which skip the test split, and its runs. A finished job neither trains nor probes."""
        jobs = []
        for rate in self.config.learning_rates:
            run = self.folder.trial(entry, rate)
            job = self._job(entry, f"learning rate {rate:g}", run, seed=SWEEP_SEED, learning_rate=rate, skip_test=True)
            jobs.append(dataclasses.replace(job, train=job.train and entry.learning_rate is None))
        chosen = {} if entry.learning_rate is None else {"learning_rate": entry.learning_rate}
        for seed in range(self.config.seeds):
            job = self._job(entry, f"seed {seed}", self.folder.run(entry, seed), seed=seed, **chosen)
            probe = self.config.probes and (job.train or not self._is_probed(job.run))
            jobs.append(dataclasses.replace(job, probe=probe, scaling=self.config.scaling))
        return jobs

    def trials(self, entries: list[VariantEntry]) -> list[RunJob]:
        """The runs of these variants' sweeps that are still needed."""
        return [job for entry in entries for job in self.jobs(entry) if job.config.skip_test and job.train]

    def runs(self, entries: list[VariantEntry]) -> list[RunJob]:
        """The runs of these variants that lack a result or, if probes are asked for, their probes."""
        jobs = [job for entry in entries for job in self.jobs(entry) if not job.config.skip_test]
        return [job for job in jobs if job.train or job.probe]

    def _is_probed(self, run: Path) -> bool:
        try:
            probes = read_probes(run) or {}
        except UsageError:
            return False
        return probes.get("metric") == self.metric.name and self.config.scaling in (None, probes.get("scaling"))

    def pending(self) -> list[RunJob]:
        return self.trials(self.wanted) + self.runs(self.wanted)

    def _job(self, entry: VariantEntry, detail: str, run: Path, **options: Any) -> RunJob:
        options = self._options(entry) | options
        options |= {"out": run.absolute(), "devices": self.config.gpus or 1, "metric": self.metric.name}
        name = f"{self.labels[entry.folder]}, {detail}"
        variant = entry.folder
        if self.fold is not None:
            name += f", fold {self.fold}"
            variant = f"fold{self.fold}/{variant}"
        train = not (run / "result.json").exists()
        return RunJob(name, self._group(entry), self.source, StudyRunConfig(**options), variant, train=train)

    def _group(self, entry: VariantEntry) -> str:
        """Return text that is equal for variants and folds that can share compiled steps. It only orders the jobs."""
        settings = {name: value for name, value in settings_of(entry.plan).items() if not name.startswith(_ARGUMENTS)}
        if self.can_import(entry):
            settings["model.encoding"] = str(dense_encoding(settings["model.encoding"]))
        return json.dumps(settings, sort_keys=True)


def _name(variant: Variant | VariantEntry) -> str:
    encoding = str(variant.encoding or "the default encoding")
    return variant.label or default_label(encoding, variant.architecture, dict(variant.options))


def _folder_name(text: str, key: str) -> str:
    """Lower-case ASCII that any file system takes, with a digest, since different specs may look alike in it."""
    readable = re.sub(r"[^a-z0-9]+", "-", text.lower())[:48].strip("-")
    return f"{readable or 'x'}-{hashlib.sha256(key.encode()).hexdigest()[:6]}"


def _require_importable(variant: Variant) -> None:
    spec = str(variant.encoding)
    if "<locals>" in spec or re.search(r"\b__main__:", spec):
        raise UsageError(
            f"Workers are separate processes, and cannot import {spec} from a script, a notebook or a function. "
            "Move the class to a file such as my_module.py, and import it from there."
        )


class StudyPlan(NamedTuple):
    """Each fold is a whole study in a folder of its own, so it has its own statistics of the data and its own sweep."""

    folder: StudyFolder
    folds: list[FoldPlan]

    def pending(self) -> list[RunJob]:
        return [job for plan in self.folds for job in plan.pending()]


def plan_study(config: StudyConfig, dataset: Dataset | None) -> StudyPlan:
    """Plan every part of a study. Nothing is written."""
    if not isinstance(config, StudyConfig):
        raise UsageError(f"config must be a StudyConfig(encodings=[...], ...), got a {type(config).__name__}.")
    if config.folds is None:
        plan = FoldPlan(config, dataset)
        return StudyPlan(plan.folder, [plan])
    if dataset is not None:
        raise UsageError(
            "folds splits the data anew for each fold, and a Dataset is split and prepared already. Name its file as "
            "data; arrays can be saved with np.savez."
        )
    if config.out is not None:
        StudyFolder(config.out).require_free(config.folds)
    first = _plan_fold(config, 0, config.out)
    folder = StudyFolder(first.folder.path.parent)
    folder.require_free(config.folds)
    with unlogged():
        others = [_plan_fold(config, index, folder.path) for index in range(1, config.folds)]
    return StudyPlan(folder, [first, *others])


def _plan_fold(config: StudyConfig, index: int, study: str | Path | None) -> FoldPlan:
    out = None if study is None else StudyFolder(study).fold(index).path
    return FoldPlan(dataclasses.replace(config, folds=None, fold=(index, config.folds), out=out), None, index)
