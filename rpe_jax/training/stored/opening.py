"""Opening a run that was trained earlier."""

import dataclasses
import logging
import os

from rpe_jax._errors import UsageError
from rpe_jax._fields import checked_value
from rpe_jax._text import format_list
from rpe_jax.data import TrainedData
from rpe_jax.encodings import named_modules, resolve_encoding
from rpe_jax.engine import fade_table
from rpe_jax.nn import ContextScaling, VisionTransformer, for_context, without_table
from rpe_jax.training.options.plan import Plan
from rpe_jax.training.run.building import build_model
from rpe_jax.training.run.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    load_checkpoint,
    restore_weights,
    saved_steps,
)
from rpe_jax.training.run.folder import RunFolder

logger = logging.getLogger("rpe_jax")
WHY_NOT_FINITE = (
    "Are the values far from those of training, or the positions outside the encoding's table? For positions beyond "
    "16 million units, train again with --position-origin example."
)


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A run's options, and its model in evaluation mode at this step.

    Attributes:
        kept_step: the step whose weights the model has, which `keep` may have made an earlier one.
        constant: the task's constant prediction, if the run has stored it.
        metric: the one that training was given, if any.
    """

    folder: RunFolder
    plan: Plan
    model: VisionTransformer
    step: int
    kept_step: int
    data: TrainedData
    constant: tuple[float, ...] | None
    metric: str | None

    def model_for_context(self, context: int | None, scaling: ContextScaling | None) -> VisionTransformer:
        """Return a language model for this many tokens, or say why it cannot read them."""
        if context is None and scaling is None:
            return self.model
        if not self.plan.model.causal:
            kind = self.plan.dataset.kind.name
            raise UsageError(f"A context and its scaling apply to text, but this run's data is {kind}.")
        if context is None:
            context = self.plan.model.context
        return for_context(self.model, checked_value("context", context, int), scaling)


def load_model(run_folder: str | os.PathLike[str], *, encoding: str | None = None) -> VisionTransformer:
    """A run's model in evaluation mode. Call it on normalised images, or on token ids, for logits.

    The mean and deviation to normalise by are under "preprocessing" in the run's `config.json`. A regression's
    outputs are standardised by the `mean` and `std` under "task_fields" there. An unfinished run gives its newest
    checkpoint, with a logged warning.

    Args:
        run_folder: the folder that training wrote.
        encoding: for a run with your own `module:Class` encoding, its name again. Files never cause an import.
    """
    return open_run(run_folder, encoding=encoding).model


def open_run(run_folder: str | os.PathLike[str], *, encoding: str | None = None) -> StoredRun:
    """As `load_model`, with the run's options beside the model."""
    folder = RunFolder(run_folder)
    if (record := folder.config()) is None:
        if (folder.path / "study.json").exists() or (folder.path / "folds.json").exists():
            runs = sorted(path.parent for path in folder.path.glob("**/runs/*/seed*/config.json"))
            listing = format_list(runs, 4) or "it has none yet"
            raise UsageError(f"{folder.path} is a study. Name one of its runs: {listing}.")
        raise UsageError(f"{folder.path} is not a run folder: it has no config.json. Name the folder that train wrote.")
    plan = folder.plan(record, encoding)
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
    model = build_model(plan)
    restore_weights(model, checkpoint)
    fade_table(model, step, plan.fade_steps)
    if 0 < plan.fade_steps <= step:
        model = without_table(model)
    model.eval()
    data = TrainedData(plan.dataset, folder.schema(record), folder.seen())
    constant = checked_value("constant", record.get("constant"), tuple[float, ...] | None)
    metric = checked_value("metric", record.get("metric"), str | None)
    return StoredRun(folder, plan, model, step, checkpoint.progress.get("kept_step") or step, data, constant, metric)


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
        fix = "Delete result.json and run" if finished else "Run"
        raise UsageError(f"{error} {fix} the training command again: it goes on from what is intact.") from error
