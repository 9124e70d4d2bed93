"""All probes of one model, as one result: their options, their sweeps, and a language model's contexts."""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax._files import user_path, write_atomically
from rpe_jax._plots import try_drawing
from rpe_jax.data import Split, with_context
from rpe_jax.diagnostics import plots
from rpe_jax.diagnostics.attention import basis_distance, mean_distances, rotary_frequencies
from rpe_jax.diagnostics.changes import UNCHANGED, Change, NotApplicable, subset
from rpe_jax.diagnostics.probed import Model, Moment, ProbedModel, ProbedTransformer, probed_model, require_transformer
from rpe_jax.diagnostics.scores import measure
from rpe_jax.encodings import Learned, RelativeBias, parts_of
from rpe_jax.engine import Evaluator
from rpe_jax.nn import ContextScaling, VisionTransformer, for_context, rational_functions
from rpe_jax.tasks import Metric, Outcomes

logger = logging.getLogger("rpe_jax")

SWEEP_BASELINE = "unchanged, sweep subset"
_CONTEXT_FACTORS = (1, 2, 4, 8)
_MOST_BLOCKS = 30
_MOST_POSITION_BINS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """A sweep that is None takes defaults that suit the data, and an empty one is left out."""

    max_examples: int | None = None
    """Use only this many examples for everything. The result is then marked as partial."""
    sweep_examples: int = 2000
    """Examples for the sweeps and the attention distance: a fixed subset, with the classes in proportion."""
    metric: str | None = None
    """The metric to score by. Default: a stored run's own, or else the task's first."""
    seed: int = 0
    """Fixes the shuffles."""
    offset: tuple[float, ...] | None = None
    """The translation: one number, or one for each coordinate. Default: half the input's width."""
    shifts: tuple[int, ...] | None = None
    """Move the images down and right by each of these numbers of pixels. Default: 1, half a patch and a patch."""
    resolutions: tuple[tuple[int, int], ...] | None = None
    """Heights and widths to resize the images to."""
    radii: tuple[float, ...] | None = None
    """Limit attention to each of these distances, in patches or in the run's unit of position."""
    neighbours: tuple[int, ...] | None = None
    """Limit attention to each of these numbers of nearest tokens. Default: 3, 9 and 25."""
    contexts: tuple[int, ...] | None = None
    """Read a text in windows of each of these numbers of tokens. Default: 1, 2, 4 and 8 times the trained one."""
    scaling: ContextScaling | None = None
    """Also score the longer contexts with this scaling, as in evaluate. linear stretches a learned table."""

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_positive(self, "max_examples", "sweep_examples")
        require_at_least(1, contexts=min(self.contexts or (), default=None))


class SweepPoint(NamedTuple):
    """One point of a sweep: its name among the scores, and its row in the sweep's table."""

    name: str
    row: dict[str, Any]
    change: Change


class ContextPoint(NamedTuple):
    """One point of the sweep over a language model's contexts."""

    context: int
    scaling: ContextScaling | None

    @property
    def name(self) -> str:
        """Its name among the scores."""
        if self.scaling is None:
            return f"context {self.context}"
        return f"context {self.context}, {self.scaling} scaling"


def probe_model(
    model: Model,
    split: Split,
    options: ProbeOptions | None = None,
    *,
    mean: Moment = 0.0,
    std: Moment = 1.0,
    patch_size: int | None = None,
    pictures: str | os.PathLike[str] | None = None,
    start: VisionTransformer | None = None,
    mesh: Mesh | None = None,
) -> dict[str, Any]:
    """Run every probe that applies. docs/probes.md describes the result, which is plain JSON.

    Args:
        model: as for `accuracy`, like `split`, `mean` and `std`.
        options: the sweeps, and how many examples to use.
        patch_size: for a plain function of images.
        pictures: a folder to write the plots in. By default there are none.
        start: the model before training, to show how far its frequencies and activation functions have moved.
        mesh: the devices among which a `VisionTransformer`'s batches are split. By default one.
    """
    probed = probed_model(model, split, mean, std, patch_size, mesh)
    return run_probes(probed, split, options or ProbeOptions(), pictures, start)


def run_probes(
    probed: ProbedModel,
    split: Split,
    options: ProbeOptions,
    pictures: str | os.PathLike[str] | None,
    start: VisionTransformer | None,
) -> dict[str, Any]:
    """As `probe_model`, for any task. The metric's name takes the place of "accuracy" in the result's keys."""
    metric = probed.task.metric(options.metric)
    used = subset(split, options.max_examples)
    sample = subset(used, options.sweep_examples)
    log = _ProbeLog(probed, metric)
    points = _sweeps(probed, options)
    contexts = _context_points(probed, options)

    # Every change is admitted before any is measured, so that a mistake in the options costs no time.
    offset = None
    headline = {"unchanged": UNCHANGED, "shuffled": Change(shuffle=options.seed)}
    with log.attempt("translated"):
        offset = probed.offset(options.offset)
        headline["translated"] = Change(offset=offset)
    headline = log.admit(headline)
    swept = {point.name: point.change for sweep in points.values() for point in sweep}
    swept = log.admit({SWEEP_BASELINE: UNCHANGED} | swept)
    for name, given in (("shifted pixels", options.shifts), ("other resolutions", options.resolutions)):
        if given is None and probed.inputs.no_pixels:
            log.skipped[name] = probed.inputs.no_pixels
    folder = None if pictures is None else writable_folder(pictures)

    logger.info("Scoring %s examples: %s", f"{len(used):,}", ", ".join(headline))
    output_changes = log.score(used, headline)
    output_changes.pop("unchanged", None)
    if len(sample) == len(used) and swept.keys() == {SWEEP_BASELINE} and "unchanged" in log.scores:
        log.scores[SWEEP_BASELINE] = log.scores["unchanged"]
    else:
        logger.info("Sweeping %d settings on %s examples", len(swept) - 1, f"{len(sample):,}")
        log.score(sample, swept)
    scores = log.scores
    result = {
        "examples": len(used),
        "split_examples": len(split),
        "partial": len(used) < len(split),
        "metric": metric.name,
        metric.name: scores.get("unchanged"),
        f"shuffled_{metric.name}": scores.get("shuffled"),
        f"translated_{metric.name}": scores.get("translated"),
        "shuffle_seed": options.seed,
        "offset": offset and list(offset),
        "largest_logit_change": output_changes,
        "sweep_examples": len(sample),
        f"sweep_{metric.name}": scores.get(SWEEP_BASELINE),
        **{kind: [p.row | {metric.name: scores.get(p.name)} for p in sweep] for kind, sweep in points.items()},
        **_sweep_contexts(log, sample, contexts),
        **_look_inside(log, sample),
    }
    result["pictures"] = [] if folder is None else _write_plots(log, sample, result, start, folder)
    return result | {"scores": scores, "skipped": log.skipped, "notes": _notes(probed, bool(points["resolutions"]))}


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Make the folder, before the work whose results it is to hold."""
    folder = user_path(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}. Name another folder, as with --out.") from error
    return folder


class _ProbeLog:
    """Each probe ends up among the scores, or among the skipped with its reason."""

    def __init__(self, probed: ProbedModel, metric: Metric) -> None:
        self.probed = probed
        self.metric = metric
        self.scores: dict[str, float] = {}
        self.skipped: dict[str, str] = {}

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            self.skipped[name] = str(reason)

    def admit(self, changes: dict[str, Change]) -> dict[str, Change]:
        admitted = {}
        for name, change in changes.items():
            with self.attempt(name):
                admitted[name] = self.probed.admit(change)
        return admitted

    def score(self, split: Split, changes: dict[str, Change]) -> dict[str, float | None]:
        """Return the largest change of an output under each of those that get a score."""
        measured = {each.change: each for each in measure(self.probed, split, changes.values(), self.metric)}
        for name, change in changes.items():
            with self.attempt(name):
                self.scores[name] = measured[change].score()
        return {name: measured[change].output_change for name, change in changes.items() if name in self.scores}


def _sweep_contexts(log: _ProbeLog, sample: Split, points: list[ContextPoint]) -> dict[str, Any]:
    """Score one text in windows of several lengths, and pair each token's score with the trained context's."""
    if not points:
        return {}
    probed = require_transformer(log.probed)
    metric = log.metric
    trained = points[0]
    at_trained = _context_outcomes(probed, sample, trained)
    rows = []
    for point in points:
        with log.attempt(point.name):
            outcomes = at_trained if point == trained else _context_outcomes(probed, sample, point)
            score = metric.compute(outcomes)
            if not np.isfinite(outcomes.losses).all() or not math.isfinite(score):
                raise NotApplicable(f"The model's {metric.title} is not finite at this context.")
            log.scores[point.name] = score
            interval = _difference_interval(outcomes, at_trained, max(point.context, trained.context), metric)
            row = point._asdict() | {
                metric.name: score,
                "difference": score - metric.compute(at_trained),
                "difference_interval": None if point == trained else interval,
                "loss_by_position": _loss_by_position(outcomes.losses, point.context),
            }
            rows.append(row)
    return {"trained_context": trained.context, "scaling": points[-1].scaling, "contexts": rows}


def _look_inside(log: _ProbeLog, sample: Split) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("attention_distance", "uniform_attention_distance", "basis_distance"))
    with log.attempt("attention distance"):
        distances, uniform = mean_distances(require_transformer(log.probed), sample)
        found["attention_distance"], found["uniform_attention_distance"] = distances.tolist(), uniform.tolist()
        log.scores["attention distance"] = float(distances.mean())
        for layer, heads in enumerate(distances):
            log.scores[f"attention distance, layer {layer + 1}"] = float(heads.mean())
    with log.attempt("basis distance"):
        found["basis_distance"] = basis_distance(require_transformer(log.probed).model).tolist()
    return found


def _write_plots(
    log: _ProbeLog, sample: Split, found: dict[str, Any], start: VisionTransformer | None, folder: Path
) -> list[str]:
    probed = log.probed
    written = []

    def write(name: str, plot: Callable[..., Any], *arguments: Any) -> None:
        png = try_drawing(name, lambda: plot(*arguments))
        if png is not None:
            write_atomically(folder / name, png)
            written.append(name)

    if found.get("contexts"):
        write("contexts.png", plots.plot_contexts, found["contexts"], found["trained_context"], log.metric)
    with log.attempt("attention maps"):
        write("attention-maps.png", plots.plot_attention_maps, require_transformer(probed), sample)
    with log.attempt("logit against offset"):
        write("logit-offsets.png", plots.plot_logit_offsets, require_transformer(probed), sample)
    with log.attempt("frequencies"):
        now = rotary_frequencies(require_transformer(probed).model)
        write("frequencies.png", lambda: plots.plot_frequencies(now, start and rotary_frequencies(start)))
    if isinstance(probed, ProbedTransformer) and rational_functions(probed.model):
        write("activations.png", lambda: plots.plot_activations(probed.model, start=start))
    if distances := found["attention_distance"]:
        uniform = (found["uniform_attention_distance"], "uniform attention")
        titles = ("Mean attention distance", probed.inputs.unit)
        write("attention-distance.png", plots.plot_by_layer_and_head, np.array(distances), *titles, uniform)
    if norms := found["basis_distance"]:
        random = (2**0.5, "a random rotation")
        titles = ("Distance of P from the identity", r"$\Vert P - I \Vert_F \,/\, \sqrt{d}$")
        write("basis-distance.png", plots.plot_by_layer_and_head, np.array(norms), *titles, random)
    return written


def _notes(probed: ProbedModel, resized: bool) -> list[str]:
    if not isinstance(probed, ProbedTransformer):
        return []
    notes = []
    if probed.config.pool == "class" and not probed.config.unconstrainable:
        notes.append(
            "The class token is exempt from limits on attention: it reads every token and every token reads it, so "
            "information still crosses the input. The last layer's attention distance is its own, from the centroid."
        )
    if probed.config.constrained:
        notes.append("This model was trained with limited attention, and that limit holds in every probe.")
    if resized and any(isinstance(part, Learned | RelativeBias) for part in parts_of(probed.encoding)):
        notes.append("At other resolutions the table is interpolated, under extended and rescaled coordinates alike.")
    return notes


def _sweeps(probed: ProbedModel, options: ProbeOptions) -> dict[str, list[SweepPoint]]:
    """The points of each sweep."""
    defaults = probed.inputs.default_sweeps()

    def chosen(sweep: str) -> Iterable[Any]:
        given = getattr(options, sweep)
        return dict.fromkeys(getattr(defaults, sweep) if given is None else given)

    points: dict[str, list[SweepPoint]] = {"shifts": [], "resolutions": [], "radii": [], "neighbours": []}
    for pixels in chosen("shifts"):
        points["shifts"].append(SweepPoint(f"shifted {pixels} px", {"pixels": pixels}, Change(pixels=(pixels, pixels))))
    for size in chosen("resolutions"):
        for coordinates in ("extended", "rescaled"):
            row = {"resolution": list(size), "coordinates": coordinates}
            change = Change(resolution=size, rescaled=coordinates == "rescaled")
            points["resolutions"].append(SweepPoint(f"{size[0]}x{size[1]} {coordinates}", row, change))
    for radius in chosen("radii"):
        points["radii"].append(SweepPoint(f"radius {radius:.12g}", {"radius": radius}, Change(radius=radius)))
    for count in chosen("neighbours"):
        points["neighbours"].append(SweepPoint(f"{count} nearest", {"neighbours": count}, Change(neighbours=count)))
    return points


def _context_points(probed: ProbedModel, options: ProbeOptions) -> list[ContextPoint]:
    """Return the trained context, the others as they are, and then the longer ones under any scaling."""
    if not (isinstance(probed, ProbedTransformer) and probed.config.causal):
        if options.contexts or options.scaling:
            raise UsageError(f"Contexts and their scaling apply to text, but this data is {probed.kind.name}.")
        return []
    trained = probed.config.context
    contexts = options.contexts
    if contexts is None:
        contexts = tuple(factor * trained for factor in _CONTEXT_FACTORS)
    longer = sorted({context for context in contexts if context > trained})
    if options.scaling is not None and not longer:
        raise UsageError(f"Scaling is for a context above the trained {trained:,} tokens. Add one to --contexts.")
    if not contexts:
        return []
    points = [ContextPoint(context, None) for context in dict.fromkeys([trained, *sorted(contexts)])]
    if options.scaling is not None:
        points += [ContextPoint(context, options.scaling) for context in longer]
    return points


def _context_outcomes(probed: ProbedTransformer, split: Split, point: ContextPoint) -> Outcomes:
    """Return the outcomes in the order of the text, without the last window's padding."""
    logger.info("Scoring at %s", point.name)
    batch_size = probed.mesh.size * max(1, probed.tokens_at_once // point.context)
    preprocessing = probed.inputs.preprocessing
    try:
        model = for_context(probed.model, point.context, point.scaling)
        windows = split if point.context == probed.config.context else with_context(split, point.context)
        evaluator = Evaluator(model, probed.kind, batch_size=batch_size, preprocessing=preprocessing, mesh=probed.mesh)
        outcomes = evaluator.outcomes(windows, probed.task)
    except UsageError as reason:
        raise NotApplicable(str(reason)) from reason
    return outcomes.take(np.flatnonzero(outcomes.known))


def _difference_interval(own: Outcomes, trained: Outcomes, block: int, metric: Metric) -> list[float] | None:
    """Return the 95% t interval of the paired difference. Near tokens are alike, so it is over long blocks."""
    from scipy import special

    count = min(_MOST_BLOCKS, len(own.labels) // block)
    if count < 2:
        return None
    blocks = np.array_split(np.arange(len(own.labels)), count)
    differences = [metric.compute(own.take(rows)) - metric.compute(trained.take(rows)) for rows in blocks]
    half_width = float(special.stdtrit(count - 1, 0.975) * np.std(differences, ddof=1) / math.sqrt(count))
    difference = metric.compute(own) - metric.compute(trained)
    return [difference - half_width, difference + half_width] if math.isfinite(half_width) else None


def _loss_by_position(losses: np.ndarray, context: int) -> list[list[float]]:
    """Return, for runs of positions in a window, their middle and their mean loss. Positions count from 0."""
    positions = np.arange(len(losses)) % context
    bins = positions // math.ceil(context / _MOST_POSITION_BINS)
    counts = np.bincount(bins)
    middles = np.bincount(bins, positions) / counts
    means = np.bincount(bins, losses) / counts
    return np.stack([middles.round(1), means.round(5)], axis=1).tolist()
