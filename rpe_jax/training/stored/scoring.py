"""Scoring a stored run on its test split: as it is, and under the probes."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rpe_jax._errors import RunError, UsageError, require_choice
from rpe_jax._files import write_atomically, write_json
from rpe_jax._plots import try_drawing
from rpe_jax.data import Dataset, Split, data_to_score, with_context
from rpe_jax.diagnostics import ProbedTransformer, ProbeOptions, run_probes, writable_folder
from rpe_jax.engine import Evaluator, make_mesh
from rpe_jax.nn import ContextScaling, rational_functions
from rpe_jax.tasks import Outcomes, Segmentation, Task, plot_masks
from rpe_jax.training.options.resolution import require_whole_positions
from rpe_jax.training.run.building import build_evaluator, build_model, require_room
from rpe_jax.training.run.loop import score_keys
from rpe_jax.training.run.results import score_constant
from rpe_jax.training.stored.opening import WHY_NOT_FINITE, open_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger("rpe_jax")
_MASKS_SHOWN = 6
_PROBES_FORMAT = 1


def evaluate_run(
    run_folder: str | os.PathLike[str],
    *,
    resolution: tuple[int, ...] | None = None,
    coordinates: Literal["extended", "rescaled"] = "extended",
    context: int | None = None,
    scaling: ContextScaling | None = None,
    data: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    devices: int | None = None,
    picture: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Score a stored run on the whole test split. The result is what `rpe-jax evaluate --json` prints.

    Args:
        run_folder: the folder that training wrote.
        resolution: resize the images to this (height, width) first. Masks are scored at their own size.
        coordinates: on another grid, "extended" keeps patches one unit apart, and "rescaled" fits them into the
            range of the training grid. Learned tables are interpolated either way.
        context: for a text, the tokens that the model reads at once. By default as in training.
        scaling: for a longer context. "linear" fits the positions into the trained range, and so stretches a learned
            table. "ntk", "dynamic", "yarn" and "llama3" slow a rotary encoding's frequencies.
        data: the path or name of the run's own data, or of other data, whose classes are matched by their names.
        dataset: data to score in place of the run's own. It is normalised as the run's was.
        data_dir: where the run's own data is.
        encoding: as for `load_model`.
        devices: split each batch over this many devices.
        picture: a PNG file in which to draw confusions, curves and calibration, predicted against true values, or
            some predicted masks beside the true ones.
        metric: by which the model is judged against a constant. By default the one that training was given.
        reading: for other `data`, the options of `predict`.
    """
    require_choice("kind of coordinates", coordinates, ("extended", "rescaled"))
    if coordinates == "rescaled" and resolution is None and dataset is None:
        raise UsageError("Coordinates are rescaled only at another resolution. Give one too, as HEIGHTxWIDTH.")
    run = open_run(run_folder, encoding=encoding)
    plan = run.plan
    task = plan.task
    judged_by = task.metric(metric or run.metric)
    mesh = make_mesh(devices)
    if resolution is not None:
        plan = plan.at_resolution(resolution)
        require_room(plan, mesh, training=False)  # also refuses a size that the patch does not divide
    model = run.model_for_context(context, scaling)
    if coordinates == "rescaled":
        model = model.rescaled()
    dataset = data_to_score(run.data, data, dataset, data_dir, **reading)
    test = dataset.test
    require_whole_positions(model.encoding, dataset.name, test)
    if context is not None:
        test = with_context(test, context)
        plan = plan.at_context(context)
        require_room(plan, mesh, training=False)
    evaluator = build_evaluator(plan, model, mesh)
    outcomes = evaluator.outcomes(test, task)
    _require_answers(outcomes)
    scores = score_keys("test", outcomes, task)
    constant = run.constant
    linear = None
    if dataset.fingerprint == plan.dataset.fingerprint:
        constant = constant or task.constant(dataset.train.labels)
        with contextlib.suppress(UsageError):  # a damaged result does not keep the model from being scored
            linear = (run.folder.result() or {}).get("linear_baseline")
    baseline = constant and score_constant(task, constant, dataset.test, scores["test_metrics"], judged_by)
    result = {
        "dataset": dataset.name,
        "task": plan.dataset.task,
        "encoding": plan.encoding,
        "steps": run.step,
        "kept_step": run.kept_step,
        "resolution": None,
        "coordinates": None,
        "metric": judged_by.name,
        "test_examples": len(test),
        **scores,
        "baseline_metrics": baseline,
        "linear_baseline": linear,
        **task.details(outcomes),
        "picture": None,
    }
    if size := test.kind.image_size(test.inputs.shape[1:], plan.preprocessing.resolution):
        result["resolution"] = list(size)
        result["coordinates"] = coordinates
    if plan.model.causal:
        result |= {"context": test.inputs.shape[1], "trained_context": plan.model.context, "scaling": scaling}
    if picture is not None:
        title = f"{plan.encoding} on {dataset.name}, {len(test):,} test {task.examples_name}"
        try:
            if content := try_drawing("The plot", lambda: _draw(task, outcomes, evaluator, test, title)):
                write_atomically(Path(picture), content)
                result["picture"] = str(Path(picture))
        except RunError as error:  # a plot that cannot be written costs nothing else
            logger.warning("The plot was not written (%s). Name another file with --picture.", error.__cause__)
    return result


def _draw(task: Task, outcomes: Outcomes, evaluator: Evaluator, test: Split, title: str) -> "Figure":
    if not isinstance(task, Segmentation):
        return task.draw(outcomes, title)
    shown = test.take(np.unique(np.linspace(0, len(test) - 1, _MASKS_SHOWN).astype(int)))
    predicted = np.stack([task.mask_of(output, shown.labels.shape[1:]) for output in evaluator.outputs(shown)])
    return plot_masks(shown.inputs, shown.labels, predicted, task.names, title)


def _require_answers(outcomes: Outcomes) -> None:
    """Refuse to score a model that answers nothing. Otherwise an output that is not finite is a wrong one."""
    unanswered = np.count_nonzero(outcomes.known & np.isnan(outcomes.losses))
    if 0 < unanswered == np.count_nonzero(outcomes.known):
        raise UsageError(f"None of the model's outputs is finite, so there is no score. {WHY_NOT_FINITE}")
    if unanswered:
        message = f"The output is not finite for {unanswered:,} examples or tokens, which count as wrong."
        logger.warning("%s %s", message, WHY_NOT_FINITE)


def probe_run(
    run_folder: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    dataset: Dataset | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    pictures: bool = True,
    options: ProbeOptions | None = None,
    out: str | os.PathLike[str] | None = None,
    devices: int | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Probe a stored run on the test split. The result is what `rpe-jax probe --json` prints.

    It is also written to `probes/probes.json` in the run folder. That file is only ever of the finished run on its
    whole test split: other results go to `probes/partial/` or `probes/other-data/`.

    Args:
        run_folder: the folder that training wrote.
        data: the path or name of the run's own data, or of other data, whose classes are matched by their names.
        dataset: data that is already loaded, the run's own or another. It is normalised as the run's was.
        data_dir: where the run's own data is.
        encoding: as for `load_model`.
        pictures: whether to draw the plots, beside `probes.json`.
        options: the sweeps, and how many examples to use.
        out: the folder for the results, as for a run that is read-only.
        devices: split each batch over this many devices.
        reading: for other `data`, the options of `predict`.
    """
    options = options or ProbeOptions()
    run = open_run(run_folder, encoding=encoding)
    options = dataclasses.replace(options, metric=options.metric or run.metric)
    plan = run.plan
    mesh = make_mesh(devices)
    if plan.dataset.kind.image_size(plan.dataset.input_shape) and not plan.task.per_token:
        for resolution in options.resolutions or ():
            require_room(plan.at_resolution(resolution), mesh, training=False)
    dataset = data_to_score(run.data, data, dataset, data_dir, **reading)
    require_whole_positions(run.model.encoding, dataset.name, dataset.test)
    is_subset = options.max_examples is not None and options.max_examples < len(dataset.test)
    partial = is_subset or run.step < plan.total_steps
    folder = run.folder.path / "probes"
    if dataset.fingerprint != plan.dataset.fingerprint:
        folder /= "other-data"
    elif partial:
        folder /= "partial"
    folder = writable_folder(folder if out is None else out)
    probed = ProbedTransformer(run.model, dataset.test, plan.task, plan.preprocessing, mesh)
    start = None
    if pictures and ("rotate" in run.model.encoding.hooks or rational_functions(run.model)):
        start = build_model(plan)
    found = run_probes(probed, dataset.test, options, folder if pictures else None, start)
    result = {
        "format_version": _PROBES_FORMAT,
        "dataset": dataset.name,
        "fingerprint": dataset.fingerprint,
        "encoding": plan.encoding,
        "seed": plan.seed,
        "steps": run.step,
        **found,
        "partial": partial,
        "folder": str(folder),
    }
    write_json(folder / "probes.json", result)
    return result
