"""The plots that `evaluate` draws."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rpe_jax._plots import plot_text, subplots
from rpe_jax.tasks.metrics import Outcomes, Ranking, rankings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED_CLASSES = 30
_MOST_CURVES = 10
_MOST_TARGETS = 12
_MOST_POINTS = 5000
_MOST_BINS = 10
_EXAMPLES_A_BIN = 10


def plot_classes(confusion: np.ndarray | None, outcomes: Outcomes, names: Sequence[str], title: str) -> "Figure":
    """Draw the confusion matrix if there is one, the curves of those classes that can be ranked, and calibration."""
    ranked = list(rankings(outcomes))
    has_curves = bool(ranked) or confusion is None
    has_scores = outcomes.scores is not None
    figure, panels = _figure(title, (confusion is not None) + 2 * has_curves + has_scores)
    if confusion is not None:
        _draw_confusion(panels.pop(0), confusion, names)
    if has_curves:
        _draw_curves(panels[0], panels[1], ranked, names)
    if has_scores:
        _draw_calibration(panels[-1], outcomes, names)
    for axes in panels:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return figure


def plot_numbers(outcomes: Outcomes, names: Sequence[str], title: str) -> "Figure":
    """Draw predicted against true values, with a panel for each target."""
    if len(names) > _MOST_TARGETS:
        title += f" (the first {_MOST_TARGETS} of {len(names)} targets)"
    figure, panels = _figure(title, min(len(names), _MOST_TARGETS))
    for column, axes in enumerate(panels):
        known = np.flatnonzero(outcomes.known[:, column])
        shown = known[:: max(1, math.ceil(len(known) / _MOST_POINTS))]
        labels = outcomes.labels[shown, column]
        axes.plot(labels, outcomes.predictions[shown, column], ".", markersize=4, alpha=0.5 if len(shown) > 200 else 1)
        if len(shown):
            axes.axline((labels[0], labels[0]), slope=1, color="black", linewidth=0.8)
        axes.set(title=plot_text(names[column]), xlabel="true", ylabel="predicted")
        axes.set_aspect("equal", adjustable="datalim")
    return figure


def plot_text_losses(losses: np.ndarray, title: str) -> "Figure":
    """Draw how the loss runs along a text, and how it is spread over the tokens."""
    figure, (along, spread) = _figure(title, 2)
    parts = np.array_split(losses, min(len(losses), 100))
    along.plot(np.cumsum([len(part) for part in parts]), [part.mean() for part in parts])
    along.set(title="Along the text", xlabel="token", ylabel="mean loss, nats a token")
    spread.hist(losses[np.isfinite(losses)], bins=50)
    spread.set(title="Single tokens", xlabel="loss, nats", ylabel="tokens")
    along.locator_params(axis="x", nbins=5)
    return figure


def class_colours(count: int) -> np.ndarray:
    """Return RGB bytes that tell this many classes apart."""
    from matplotlib import colormaps

    paired = np.vstack([colormaps[name](np.arange(20), bytes=True) for name in ("tab20", "tab20b")])
    distinct = np.vstack([paired[:20:2], paired[1:20:2], paired[20:]])[:, :3]
    others = np.random.RandomState(0).randint(0, 256, (max(0, count - len(distinct)), 3), np.uint8)
    return np.vstack([distinct, others])[:count]


def plot_masks(
    images: np.ndarray, truth: np.ndarray, predicted: np.ndarray, names: Sequence[str], title: str
) -> "Figure":
    """Draw images above their true and their predicted masks. Of a volume, take the slice with the most classes."""
    from matplotlib.patches import Patch

    colours = np.vstack([class_colours(len(names)), [255, 255, 255]]) / 255  # the last is that of -1
    height, width = truth.shape[-2:]
    size = (2.2 * len(images) + 2.4, 3 * 2.2 * np.clip(height / width, 0.5, 2) + 0.8)
    figure, panels = subplots(plot_text(title, 25 * len(images) + 20), 3, len(images), size)
    shown = set()
    for column, (image, true, chosen) in enumerate(zip(images, truth, predicted, strict=True)):
        if true.ndim == 3:
            index = max(range(len(true)), key=lambda n: (len(np.unique(true[n])), np.count_nonzero(true[n] > 0)))
            image, true, chosen = image[index], true[index], chosen[index]
            panels[0, column].set_title(f"slice {index}", fontsize=9)
        image = image[..., :3] if image.shape[-1] >= 3 else image[..., [0, 0, 0]]
        panels[0, column].imshow((image - image.min()) / (np.ptp(image) or 1))
        panels[1, column].imshow(colours[true], interpolation="nearest")
        panels[2, column].imshow(colours[chosen], interpolation="nearest")
        shown.update(np.union1d(true, chosen).tolist())
    for axes in panels.flat:
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(panels[:, 0], ("image", "truth", "prediction"), strict=True):
        axes.set_ylabel(name)
    labels = [*names, "not labelled"]
    indices = sorted(shown, key=lambda index: index % len(labels))[:_MOST_NAMED_CLASSES]
    keys = [Patch(facecolor=colours[n].tolist(), edgecolor="grey", label=plot_text(labels[n], 20)) for n in indices]
    figure.legend(handles=keys, loc="outside right center", fontsize=8)
    return figure


def _figure(title: str, count: int) -> tuple["Figure", list[Any]]:
    columns = min(count, 4)
    rows = math.ceil(count / columns)
    figure, panels = subplots(plot_text(title, 45 * columns), rows, columns, (4.4 * columns + 0.6, 4.2 * rows + 0.3))
    for axes in panels.flat:
        axes.grid(alpha=0.25)
    for spare in panels.flat[count:]:
        spare.remove()
    return figure, list(panels.flat[:count])


def _draw_confusion(axes: Any, confusion: np.ndarray, names: Sequence[str]) -> None:
    shares = confusion / confusion.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.grid(False)
    axes.set(title="Confusion matrix", xlabel="predicted", ylabel="true")
    if len(names) > _MOST_NAMED_CLASSES:
        return
    shown = [plot_text(name, width=16) for name in names]
    size = 9 if len(names) <= 12 else 6
    axes.set_xticks(range(len(names)), shown, rotation=45, ha="right", rotation_mode="anchor", fontsize=size)
    axes.set_yticks(range(len(names)), shown, fontsize=size)
    if len(names) > 12:
        return
    for (row, column), count in np.ndenumerate(confusion):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour, fontsize=10 - len(names) / 3)


def _draw_curves(roc: Any, precision_recall: Any, ranked: list[Ranking], names: Sequence[str]) -> None:
    for ranking in ranked[:_MOST_CURVES]:
        name = plot_text(names[ranking.column], width=20)
        roc.plot(np.append(0, ranking.false_positive_rate), np.append(0, ranking.recall), label=name)
        precision_recall.step(np.append(0, ranking.recall), np.append(ranking.precision[0], ranking.precision))
    roc.plot([0, 1], [0, 1], ":", color="grey", label="chance")
    more = f", first {_MOST_CURVES} of {len(ranked)}" if len(ranked) > _MOST_CURVES else ""
    roc.set(title=f"ROC{more}", xlabel="false positive rate", ylabel="true positive rate")
    precision_recall.set(title=f"Precision and recall{more}", xlabel="recall", ylabel="precision")
    roc.legend(fontsize=8, loc="lower right")


def _draw_calibration(axes: Any, outcomes: Outcomes, names: Sequence[str]) -> None:
    """Draw a reliability diagram, with bins of equal counts and Wilson's 95% intervals."""
    from scipy.stats import binomtest

    assert outcomes.scores is not None
    probabilities, happened, subject = outcomes.scores, outcomes.labels == 1, "a yes"
    if outcomes.labels.ndim == 1 and len(names) == 2:
        probabilities, subject = probabilities[:, 1], plot_text(names[1], width=20)
    elif outcomes.labels.ndim == 1:
        probabilities, happened = probabilities.max(axis=1), outcomes.labels == outcomes.predictions
        subject = "the chosen class"
    counted = outcomes.known & np.isfinite(probabilities)
    probabilities, happened = probabilities[counted], happened[counted]
    bins = min(max(len(happened) // _EXAMPLES_A_BIN, 2), _MOST_BINS, len(happened))
    for rows in np.array_split(np.argsort(probabilities), bins):
        observed = binomtest(int(happened[rows].sum()), len(rows))
        predicted = probabilities[rows].mean()
        axes.plot([predicted] * 2, observed.proportion_ci(method="wilson"), color="C0", alpha=0.5)
        axes.plot(predicted, observed.statistic, "o", color="C0", markersize=4)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(title="Calibration", xlabel=f"probability of {subject}", ylabel="observed share, with 95% interval")
