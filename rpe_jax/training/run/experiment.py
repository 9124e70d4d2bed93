"""A whole run: configuration and data in, a folder out. Running it again resumes it, with its own data and plan."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import platform
import re
from pathlib import Path
from typing import Any

import jax

import rpe_jax
from rpe_jax._errors import UsageError
from rpe_jax._files import as_stored, require_own_folder
from rpe_jax.data import (
    DATA_OPTIONS,
    Dataset,
    Schema,
    as_stored_run_read,
    complete_schema,
    load_again,
    load_for_training,
    require_dataset,
    require_learnable,
)
from rpe_jax.engine import fail_together, from_leader, is_leader, make_mesh, watching_hosts
from rpe_jax.pretrained import pretrained_info
from rpe_jax.tasks import DEFAULT_TASK, Metric, task_class
from rpe_jax.training.options.config import ExperimentConfig, TrainingFlags
from rpe_jax.training.options.plan import Plan, differences
from rpe_jax.training.options.resolution import (
    check_names,
    make_plan,
    requested_options,
    require_effect,
    wanted_resolution,
)
from rpe_jax.training.run.building import require_room, start_building_kernel
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.loop import Loop, stop_requests
from rpe_jax.training.run.monitor import Monitor
from rpe_jax.training.run.results import finish

logger = logging.getLogger("rpe_jax")
_MOST_HASHED_TOKENS = 2**27  # their hashes take 16 MiB; a longer text is read again when they are needed
_NAMING_KEYS = ("encoding", "preset")  # of a plan, which decide nothing


@watching_hosts()
def run_experiment(
    config: ExperimentConfig, *, dataset: Dataset | None = None, progress: bool = True
) -> dict[str, Any]:
    """Train, or resume, the run that `config` describes, and return the content of its `result.json`.

    A finished run is returned without training.

    Args:
        config: the run's options.
        dataset: data that is already loaded, in place of `config.data`.
        progress: whether to draw a bar on a terminal. Lines for each epoch go to the logger "rpe_jax".

    Raises:
        UsageError: an option is wrong, or the folder belongs to another configuration or another process.
        RunError: the loss is not finite, or the disk is full.
        KeyboardInterrupt: at SIGINT or SIGTERM, after a checkpoint.
    """
    if not isinstance(config, ExperimentConfig):
        raise UsageError(f"config must be an ExperimentConfig(data=..., ...), got a {type(config).__name__}.")
    if dataset is not None:
        require_dataset(dataset)
    stored = from_leader(lambda: None if config.out is None else RunFolder(config.out).config())
    with fail_together():
        check_names(config)
        mesh = make_mesh(config.devices)
        dataset = _data_of_run(config, dataset, stored)
        require_usable(config, dataset)
        plan = make_plan(config, dataset)
    _require_one_plan(plan)
    folder = RunFolder(from_leader(lambda: str(config.out or default_folder(plan, config))))
    plan, result = _look_in(folder, plan, config)  # before the lock, so that a read-only folder answers too
    if result is not None:
        return result
    with contextlib.ExitStack() as held:
        from_leader(lambda: require_own_folder(folder.path, "run", ("config.json",)))
        from_leader(lambda: held.enter_context(folder.locked()))
        plan, result = _look_in(folder, plan, config)
        if result is not None:
            return result
        # Options that fail as the model is built or compiled must not claim the folder against fixed ones.
        with fail_together():
            require_room(plan, mesh, training=True)
        start_building_kernel()
        loop = _compiled(Loop(plan, dataset, folder, mesh))
        record = _config_record(plan, config, dataset)
        from_leader(lambda: folder.write_config(record) if folder.config() is None else None)
        from_leader(lambda: _record_examples(folder, dataset))
        metric = plan.task.metric(from_leader(lambda: folder.keep_metric(config.metric)))
        _train(loop, metric, bar=progress, tensorboard=config.tensorboard)
        return finish(loop, metric)


def _record_examples(folder: RunFolder, dataset: Dataset) -> None:
    """Store what the run has seen, and who is in which split."""
    if not dataset.train.kind.is_stream:
        folder.write_seen(dataset._seen_hashes)
        folder.write_columns("splits.csv", dataset._index.split_columns())
    elif math.prod(dataset.train.inputs.shape) <= _MOST_HASHED_TOKENS:
        folder.write_seen(dataset._seen_hashes)


def _require_one_plan(plan: Plan) -> None:
    own = as_stored(plan.to_json())
    lines = differences(from_leader(lambda: own), own)
    with fail_together():
        if lines:
            raise UsageError(f"Every host needs the options and the data of process 0: {'; '.join(lines)}.")


def _look_in(folder: RunFolder, plan: Plan, config: ExperimentConfig) -> tuple[Plan, dict[str, Any] | None]:
    """Return the plan to go on with, which is the folder's if it has one, and the result if the run has finished."""
    record = from_leader(folder.config)
    with fail_together():
        if record is None:
            require_effect(config, plan)
            return plan, None
        plan = _agreed_plan(record, plan, config, folder)
    result = from_leader(folder.result)
    if result is None:
        return plan, None
    logger.info("The run in %s has already finished.", folder.path)
    return plan, result | {"run": str(folder.path)}


def _config_record(plan: Plan, config: ExperimentConfig, dataset: Dataset) -> dict[str, Any]:
    schema = complete_schema(
        dataset, depth_channel=bool(config.depth_channel), needs_depth=plan.model.depth_as != "none"
    )
    return plan.to_json() | {
        "requested": requested_options(config),
        "reading": schema.to_json(),
        "constant": plan.task.constant(dataset.train.labels),
        "versions": {"rpe_jax": rpe_jax.__version__, "jax": jax.__version__, "python": platform.python_version()},
    }


def _compiled(loop: Loop) -> Loop:
    plan = loop.plan
    first = loop.progress.step
    verb = f"Resuming, after step {first}," if first else "Training"
    logger.info(
        "%s %s on %s: %d steps, in %s", verb, plan.encoding, plan.dataset.name, plan.total_steps, loop.folder.path
    )
    if description := plan.model.stem_spec.describe():
        logger.info(description)
    if first < plan.total_steps:
        loop.trainer.compiled(loop.trainer.prefetch.steps)  # before signals are caught: there is nothing to save yet
    return loop


def _train(loop: Loop, metric: Metric, *, bar: bool, tensorboard: bool) -> None:
    plan = loop.plan
    first = loop.progress.step
    if first == plan.total_steps:
        return
    events = loop.folder.path / "tensorboard" if tensorboard and is_leader() else None
    with (
        stop_requests() as stop,
        Monitor(first, plan.total_steps, metric, bar=bar and is_leader(), tensorboard=events) as monitor,
    ):
        loop.train(stop, monitor)


def load_for(flags: TrainingFlags, name: str | None) -> Dataset:
    """Load the named data as these options ask. Image files are resized as a pretrained model expects."""
    options = {option: getattr(flags, option) for option in DATA_OPTIONS}
    options["resolution"] = wanted_resolution(flags)
    resizing = {}
    if flags.pretrained is not None:
        info = pretrained_info(flags.pretrained)
        resizing = {"kernel": info.kernel, "crop": info.crop}
        if task_class(flags.task or DEFAULT_TASK).per_pixel:  # every pixel needs its class
            resizing["crop"] = None
    patch_size = flags._patch_size
    if isinstance(patch_size, tuple):
        patch_size = math.lcm(*patch_size)
    return load_for_training(
        name, flags.data_dir, flags.validation_fraction, options, patch_size=patch_size, resizing=resizing
    )


def load_as_before(flags: TrainingFlags, name: str | None, schema: Schema, requested: dict[str, Any]) -> Dataset:
    """Load the named data by a stored schema, unless the options for reading it are not those `requested` then."""
    for option in DATA_OPTIONS:
        if option != "labels" and requested.get(option) != as_stored(getattr(flags, option)):
            return load_for(flags, name)
    labels = flags.labels and tuple(str(Path(file).expanduser().absolute()) for file in flags.labels)
    return load_again(schema.resolved(labels=labels), name, flags.data_dir, flags.validation_fraction)


def require_usable(flags: TrainingFlags, dataset: Dataset) -> None:
    """Refuse data with nothing to learn, and options for reading that a given `Dataset` was not read with."""
    if flags.task not in (None, dataset.task):
        raise UsageError(f"task is {flags.task}, but the dataset's is {dataset.task}. Pass it where you make that.")
    for name in DATA_OPTIONS:
        is_unread = getattr(flags, name) and getattr(dataset.reading.options, name) is None
        if is_unread and name not in ("task", "resolution"):
            raise UsageError(f"{name} is for reading data, but a dataset is given. Pass it where you make that.")
    require_learnable(dataset)


def _data_of_run(config: ExperimentConfig, given: Dataset | None, stored: dict[str, Any] | None) -> Dataset:
    """Return the data. If the run has a `stored` configuration, it is read and split as it was then."""
    if stored is None or config.out is None:
        return given or load_for(config, config.data)
    folder = RunFolder(config.out)
    schema = folder.schema(stored)
    record = folder.data_record(stored)
    if given is not None:
        return as_stored_run_read(given, schema, record.fingerprint, record.validation_fraction)
    requested = stored.get("requested") or {}
    if requested.get("data") is None and config.data is None:  # the default data, or its fallback
        return load_as_before(config, record.name, schema, requested)
    with contextlib.suppress(UsageError):  # other data need not fit the schema
        dataset = load_as_before(config, config.data, schema, requested)
        if dataset.fingerprint == record.fingerprint:
            return dataset
    return load_for(config, config.data)


def default_folder(plan: Plan, config: ExperimentConfig) -> Path:
    """Return the folder under `runs/` that has this request on this data, or a new one that only this plan maps to."""
    label = re.sub(r"[^\w.+-]+", "-", f"{plan.dataset.name}-{plan.encoding}", flags=re.ASCII).strip("-.")
    stem = f"{label[:60]}-seed{plan.seed}"
    for folder in sorted(Path("runs").glob(f"{stem}-*")):
        with contextlib.suppress(UsageError, LookupError, TypeError):  # a damaged run is not this one
            record = RunFolder(folder).config() or {}
            if _is_same_request(record, config) and record["dataset"]["fingerprint"] == plan.dataset.fingerprint:
                return folder
    digest = hashlib.sha256(json.dumps(plan.to_json(), sort_keys=True).encode()).hexdigest()[:6]
    return Path("runs", f"{stem}-{digest}")


def _agreed_plan(record: dict[str, Any], plan: Plan, config: ExperimentConfig, folder: RunFolder) -> Plan:
    """Return the stored plan, if the user is asking for the same run."""
    new = as_stored(plan.to_json())
    data = folder.data_record(record)
    if data.fingerprint == plan.dataset.fingerprint:
        new["dataset"]["name"] = data.name  # the same data, perhaps under another path
    compared = [field.name for field in dataclasses.fields(Plan) if field.name not in _NAMING_KEYS]
    if _is_same_request(record, config):  # then it is the same run, even if presets have changed since
        compared = ["dataset"]
    lines = differences({name: record.get(name) for name in compared}, {name: new[name] for name in compared})
    if not lines:
        return folder.plan(record, config.encoding)
    if any(line.startswith("model.encoding") for line in lines) and record.get("encoding") != new["encoding"]:
        lines = [line for line in lines if not line.startswith("model.encoding")]
        lines.insert(0, f"encoding is {record.get('encoding')!r} there, and {new['encoding']!r} here")
    raise UsageError(
        f"{folder.path} holds a run with another configuration:\n  "
        + "\n  ".join(lines)
        + "\nGive the same options to resume it, or choose another folder with --out."
    )


def _is_same_request(record: dict[str, Any], config: ExperimentConfig) -> bool:
    """Tell whether the user set the same options then. One that did not exist then was at its default."""
    then = record.get("requested")
    if not isinstance(then, dict):
        return False
    return as_stored(requested_options(ExperimentConfig())) | then == as_stored(requested_options(config))
