"""The probes' plots, as Matplotlib figures."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx

from rpe_jax._errors import UsageError
from rpe_jax._plots import label_contexts, subplots
from rpe_jax.data import Split
from rpe_jax.diagnostics.attention import observe, offset_profile
from rpe_jax.diagnostics.changes import UNCHANGED, NotApplicable, subset
from rpe_jax.diagnostics.probed import ProbedTransformer
from rpe_jax.nn import RationalFunction
from rpe_jax.tasks import Metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PARTS = {"up": "first function", "down": "last function"}


def _subplots(rows: int, columns: int, title: str, size: tuple[float, float], **options: Any) -> tuple["Figure", Any]:
    """`size` is that of a panel."""
    return subplots(title, rows, columns, (max(6.5, size[0] * columns + 1.5), size[1] * rows + 1.1), **options)


def _name_panels(panels: Any, last: str) -> None:
    for head, axes in enumerate(panels[0]):
        axes.set_title(f"head {head + 1}", fontsize=10)
    for layer, axes in enumerate(panels[:, 0]):
        axes.set_ylabel(f"layer {layer + 1}{last if layer == len(panels) - 1 else ''}")


def plot_attention_maps(probed: ProbedTransformer, split: Split) -> "Figure":
    """One query's weights in every head, over the first example."""
    example, seen = next(observe(probed, split.take([0])))
    rows = np.asarray(seen.row[0])
    query = int(seen.query[0])
    has_class = probed.model.head_spec.reads_class_token
    whose = "class token" if has_class and len(rows) == 1 else "marked token"
    title = f"Attention of the {whose} in the first example\n"
    title += "(the stronger the red, the more weight; each head has its own scale)"
    figure, panels = _subplots(rows.shape[0], rows.shape[1], title, (1.8, 1.7))
    image = probed.inputs.background(example)
    for (layer, head), axes in np.ndenumerate(panels):
        marked = None if has_class and layer == len(rows) - 1 else query
        if image is not None:
            _over_image(axes, image, rows[layer, head].reshape(probed.inputs.extent()[::-1]), marked)
        else:
            _over_tokens(axes, probed, example, rows[layer, head], marked)
    _name_panels(panels, "\n(class token's)" if has_class else "")
    return figure


def _over_image(axes: Any, image: np.ndarray, weights: np.ndarray, query: int | None) -> None:
    if weights.ndim == 3:  # a volume is seen along its first axis
        image = image.mean(axis=0)
        weights = weights.sum(axis=0)
        query = query and query % weights.size
    box = (-0.5, weights.shape[1] - 0.5, weights.shape[0] - 0.5, -0.5)
    axes.imshow(image.mean(axis=-1), cmap="gray", extent=box)
    red = np.zeros((*weights.shape, 4))
    red[..., 0], red[..., 3] = 1, 0.8 * weights / weights.max()
    axes.imshow(red, extent=box, interpolation="nearest")
    if query is not None:
        axes.plot(query % weights.shape[1], query // weights.shape[1], "+", color="cyan", markersize=10)
    axes.set(xticks=[], yticks=[])


def _over_tokens(axes: Any, probed: ProbedTransformer, example: Split, weights: np.ndarray, query: int | None) -> None:
    """Tokens at their first two coordinates, or, with one, the weight against it."""
    places = np.asarray(probed.place(example, UNCHANGED).at_input.values)
    places = places.reshape(-1, places.shape[-1])  # a text's have no axis of examples
    mask = probed.token_mask(example)
    real = np.arange(len(weights)) if mask is None else np.flatnonzero(mask[0])
    real = real[np.argsort(weights[real])]  # the heaviest are drawn last, on top
    x, y = places[:, 0], places[:, 1] if places.shape[1] > 1 else weights / weights.max()
    scale = min(1, (100 / len(real)) ** 0.5)
    style = {"cmap": "Reds", "vmin": 0, "edgecolors": "grey", "linewidths": 0.5 * scale, "s": 36 * scale}
    axes.scatter(x[real], y[real], c=weights[real], **style)
    if query is not None:
        axes.plot(x[query], y[query], "o", color="tab:blue", markersize=14, fillstyle="none")
    if places.shape[1] > 1:
        axes.invert_yaxis()  # as in an image
    else:
        axes.set_ylim(0, 1.1)
    axes.tick_params(labelsize=7)


def plot_logit_offsets(probed: ProbedTransformer, split: Split) -> "Figure":
    """The mean logit at each offset, in every head."""
    sample = subset(split, 256)
    logits, centres = offset_profile(probed, sample)
    unused = "\n(not used)" if probed.model.head_spec.reads_class_token else ""
    title = f"Logit against offset, key minus query\n(mean of {len(sample)} examples, less each query's own mean)"
    if logits.ndim == 3:
        figure, panels = _subplots(1, len(logits), title, (2.6, 2.4), sharey=True)
        for layer, axes in enumerate(panels[0]):
            axes.plot(centres, logits[layer].T, ".-", label=[f"head {n + 1}" for n in range(logits.shape[1])])
            name = f"layer {layer + 1}{unused if layer == len(logits) - 1 else ''}"
            axes.set(title=name, xlabel="offset" if centres[0] < 0 else "distance")
        panels[0, 0].set_ylabel("logit")
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
        return figure
    figure, panels = _subplots(logits.shape[0], logits.shape[1], title, (1.8, 1.7), sharex=True, sharey=True)
    edge = centres[-1] + (centres[1] - centres[0]) / 2
    for layer, row in enumerate(panels):
        most = np.nanmax(np.abs(logits[layer])) or 1
        for axes, head in zip(row, logits[layer], strict=True):
            axes.imshow(head, cmap="RdBu_r", vmin=-most, vmax=most, extent=(-edge, edge, edge, -edge))
            axes.set_facecolor("0.75")
        figure.colorbar(row[0].images[0], ax=list(row), label="logit", aspect=10)
    _name_panels(panels, unused)
    figure.supxlabel("x offset across, y offset down", fontsize=10)
    return figure


def plot_frequencies(frequencies: np.ndarray, start: np.ndarray | None) -> "Figure":
    """Each channel pair's frequency, joined to where it started."""
    layers, heads, pairs, coords = frequencies.shape

    def points(values: np.ndarray) -> np.ndarray:
        return values if coords == 2 else np.stack([np.arange(pairs), np.linalg.norm(values, axis=-1)], axis=-1)

    title = "Rotary frequencies, in radians a unit" + (
        "" if start is None else "\n(lines lead from the starting values)"
    )
    figure, panels = _subplots(1, layers, title, (2.7, 2.7), sharex=True, sharey=True)
    for layer, axes in enumerate(panels[0]):
        for head in range(heads):
            now = points(frequencies[layer, head])
            if start is not None:
                axes.plot(*np.stack([points(start[layer, head]), now]).transpose(2, 0, 1), color="0.7", linewidth=0.8)
            axes.scatter(*now.T, s=14, zorder=3, label=f"head {head + 1}" if heads > 1 else "all heads")
        axes.set(title=f"layer {layer + 1}" if layers > 1 else "", xlabel="along x" if coords == 2 else "channel pair")
        axes.grid(alpha=0.3)
        if coords == 2:
            most = 1.1 * max(np.abs(frequencies).max(), 0 if start is None else np.abs(start).max()) or 1
            axes.set(xlim=(-most, most), ylim=(-most, most), aspect="equal")
        else:
            axes.locator_params(axis="x", integer=True)
    panels[0, 0].set_ylabel("along y" if coords == 2 else "magnitude")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def plot_by_layer_and_head(
    values: np.ndarray, title: str, label: str, reference: tuple[float | list[float], str]
) -> "Figure":
    """A dot for each head above each layer, and a line to compare them with."""
    layers, heads = values.shape
    figure, panels = _subplots(1, 1, title, (5, 2.6))
    axes, ticks = panels[0, 0], np.arange(1, layers + 1)
    for head in range(heads):
        name = f"head {head + 1}" if heads > 1 else "all heads"
        axes.scatter(ticks + 0.3 * (head - (heads - 1) / 2) / heads, values[:, head], label=name, clip_on=False)
    levels = np.broadcast_to(reference[0], layers)
    axes.hlines(levels, ticks - 0.5, ticks + 0.5, color="grey", linestyle="--", label=reference[1])
    top = 1.1 * max(values.max(), levels.max()) or 1
    axes.set(xlabel="layer", ylabel=label, xticks=ticks, xlim=(0.5, layers + 0.5), ylim=(0, top))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    return figure


def plot_contexts(rows: list[dict[str, Any]], trained: int, metric: Metric) -> "Figure":
    """The score against the context, and the loss by position in the longest one, with and without scaling."""
    figure, panels = _subplots(1, 2, f"Trained on a context of {trained:,} tokens", (4, 2.9))
    by_length, by_position = panels[0]
    for scaling in dict.fromkeys(row["scaling"] for row in rows):
        own = [row for row in rows if row["scaling"] == scaling or row["context"] == trained]
        own.sort(key=lambda row: row["context"])
        scores = [metric.scale * row[metric.name] for row in own]
        errors = [metric.scale * np.ptp(row["difference_interval"] or [0]) / 2 for row in own]
        label = "unscaled" if scaling is None else f"{scaling} scaling"
        by_length.errorbar([row["context"] for row in own], scores, errors, marker="o", capsize=3, label=label)
        by_position.plot(*np.transpose(own[-1]["loss_by_position"]), ".-")
    label_contexts(by_length, by_position, [row["context"] for row in rows], trained)
    by_length.set(ylabel=metric.heading, title="With 95% intervals of the change")
    by_length.legend()
    for axes in (by_length, by_position):
        axes.grid(alpha=0.3)
    return figure


def plot_activations(model: nnx.Module, *, start: nnx.Module | None = None, limit: float = 3.0) -> "Figure":
    """A Matplotlib figure with a panel for each `RationalFunction` in the model, and a curve for each group.

    Args:
        model: a KAT, or any module that holds such functions.
        start: the model before training, whose curves are drawn dashed.
        limit: the inputs run from -limit to limit.
    """
    from matplotlib import colormaps

    if not isinstance(model, nnx.Module):
        raise UsageError(f"model must be a module, such as load_model(run_folder) returns; got {model!r}.")
    if not 0 < limit < math.inf:
        raise UsageError(f"limit must be above 0, got {limit}.")
    x = np.linspace(-limit, limit, 201, dtype=np.float32)
    now, before = _curves(model, x), {} if start is None else _curves(start, x)
    if not now:
        raise NotApplicable("This model has no rational functions. The kat architecture does.")
    columns, groups = min(len(now), 4 if len(now) <= 12 else 6), max(y.shape[1] for y in now.values())
    title = "Learned activation functions" + (" (dashed: before training)" if before else "")
    figure, panels = _subplots(math.ceil(len(now) / columns), columns, title, (2.3, 2.0))
    colours = colormaps["tab10"].colors if groups <= 10 else colormaps["viridis"](np.linspace(0, 1, groups))  # pyright: ignore
    for axes, (name, y) in zip(panels.flat, now.items(), strict=False):
        axes.set_prop_cycle(color=colours)
        axes.plot(x, y, linewidth=1)
        if name in before:
            axes.plot(x, np.unique(before[name], axis=1), "--", color="black", linewidth=0.8)
        axes.set_title(name, fontsize=9, parse_math=False)
        axes.grid(alpha=0.3)
    for axes in panels.flat[len(now) :]:
        axes.set_visible(False)
    lines = max(panels.flat, key=lambda axes: len(axes.lines)).lines[:groups]
    named = range(0, groups, math.ceil(groups / 10))
    figure.legend([lines[n] for n in named], [f"group {n + 1}" for n in named], loc="outside right center")
    figure.supxlabel("input", fontsize=10)
    return figure


def _curves(model: nnx.Module, x: np.ndarray) -> dict[str, np.ndarray]:
    """Each function's values, with a column for each group, in the order in which a transformer applies them."""
    found = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, RationalFunction)]
    curves = {}
    for path, function in sorted(found, key=lambda item: [(isinstance(p, str), p == "down", p) for p in item[0]]):
        in_block = len(path) == 5 and path[0] == "blocks" and path[3] in _PARTS
        name = f"layer {int(str(path[1])) + 1}, {_PARTS[str(path[3])]}" if in_block else ".".join(map(str, path))
        curves[name] = np.asarray(function(x[:, None].repeat(function.groups, axis=1)))
    return curves
