"""Opening a run that was trained earlier."""

import dataclasses
import logging
import os
from typing import Any

import jax
from flax import nnx

from rpe_jax._errors import UsageError
from rpe_jax.data import Dataset, load_dataset
from rpe_jax.encodings.names import named_modules, resolve_encoding
from rpe_jax.nn import VisionTransformer
from rpe_jax.training.checkpoints import Checkpoint, DamagedCheckpoint, load_checkpoint, saved_steps
from rpe_jax.training.loop import matching
from rpe_jax.training.plan import Plan
from rpe_jax.training.run_folder import RunFolder
from rpe_jax.training.trainer import leaf_names

logger = logging.getLogger("rpe_jax")


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's options, and its model in evaluation mode at this step."""

    folder: RunFolder
    plan: Plan
    model: VisionTransformer
    step: int

    def load_dataset(self, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
        """The run's data, split as in training."""
        record = self.plan.dataset
        dataset = load_dataset(record.name, data_dir=data_dir, validation_fraction=record.validation_fraction)
        if dataset.fingerprint != record.fingerprint:
            raise UsageError(
                f"The {record.name} found here is not the data that {self.folder.path} was trained on: their "
                "contents differ. Point --data-dir at the folder that training used."
            )
        return dataset


def load_model(run_folder: str | os.PathLike[str], *, encoding: str | None = None) -> VisionTransformer:
    """A run's model in evaluation mode. Call it on normalised images for logits.

    The mean and deviation to normalise by are under "preprocessing" in the run's `config.json`. An unfinished run
    gives its newest checkpoint, with a logged warning.

    Args:
        run_folder: the folder that training wrote.
        encoding: for a run with your own `module:Class` encoding, its name again. Files never cause an import.
    """
    return open_run(run_folder, encoding=encoding).model


def open_run(run_folder: str | os.PathLike[str], *, encoding: str | None = None) -> StoredRun:
    """As `load_model`, with the run's options beside the model."""
    folder = RunFolder(run_folder)
    if (record := folder.config()) is None:
        if (folder.path / "study.json").exists():
            raise UsageError(f"{folder.path} is a study. Name one of its runs: {folder.path}/runs/VARIANT/seedN.")
        raise UsageError(f"{folder.path} is not a run folder: it has no config.json. Name the folder that train wrote.")
    plan = stored_plan(record, folder, encoding)
    if encoding is not None and not _describes(encoding, plan):
        raise UsageError(f"This run was trained with {plan.encoding}, not {encoding}. Leave the encoding out.")
    steps = saved_steps(folder.checkpoints)
    finished = (folder.path / "result.json").exists()
    if not steps and not finished:
        raise UsageError(f"{folder.path} has no checkpoint yet. Run its training command again.")
    checkpoint = _newest(folder, [plan.total_steps] if finished else steps, finished)
    step = checkpoint.progress["step"]
    if step < plan.total_steps:
        logger.warning("This run is unfinished: using step %d of %d.", step, plan.total_steps)
    model = plan.build_model()
    params = nnx.as_pure(nnx.state(model, nnx.Param))
    leaves, structure = jax.tree.flatten(params)
    nnx.update(model, structure.unflatten(jax.device_put(matching(checkpoint.params, leaf_names(params), leaves))))
    model.eval()
    return StoredRun(folder, plan, model, step)


def _describes(spec: str, plan: Plan) -> bool:
    """Whether a spec is the run's encoding, or names its modules. It imports nothing that only the run names."""
    if named := named_modules(spec):
        return named <= named_modules(str(plan.model.encoding))
    asked = resolve_encoding(spec, "")
    return asked == plan.model.encoding or (
        not named_modules(plan.encoding) and asked == resolve_encoding(plan.encoding, "")
    )


def _newest(folder: RunFolder, steps: list[int], finished: bool) -> Checkpoint:
    """The last of these steps that is intact. Unlike training, this leaves the folder as it is."""
    try:
        return load_checkpoint(folder.checkpoints, steps[-1])
    except DamagedCheckpoint as error:
        if len(steps) > 1:
            logger.warning("%s", error)
            return _newest(folder, steps[:-1], finished)
        mend = "Delete result.json and run" if finished else "Run"
        raise UsageError(f"{error} {mend} the training command again: it goes on from what is intact.") from error


def stored_plan(record: dict[str, Any], folder: RunFolder, encoding: str | None) -> Plan:
    """The plan in a folder's `config.json`."""
    known = {"format_version", "requested", "versions", *(field.name for field in dataclasses.fields(Plan))}
    try:
        if unknown := record.keys() - known:
            raise KeyError(min(unknown))
        return Plan.from_json(record, named=[encoding])
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{folder.path / 'config.json'} has an option missing or one that this rpe_jax does not know ({error}). "
            "Restore the file, or upgrade rpe_jax."
        ) from error
