"""`rpe-jax evaluate`."""

import dataclasses
from typing import Any, Literal

import numpy as np

from rpe_jax._sizes import parse_resolution
from rpe_jax.cli.flags import ScoringFlags, keywords
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.cli.runtime import prepare_jax
from rpe_jax.training import evaluate_run

_MOST_ROWS, _MOST_COLUMNS = 30, 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(ScoringFlags):
    """Score a stored run on the whole test split."""

    resolution: str | None = None
    """Resize the images to HEIGHTxWIDTH first, such as 48x64. The patch size must divide both."""
    coordinates: Literal["extended", "rescaled"] = "extended"
    """At that resolution, keep patches one unit apart, or fit them into the trained range. Tables are interpolated."""
    json: bool = False
    """Print JSON instead of a table."""


def run(arguments: Arguments) -> int:
    resolution = None if arguments.resolution is None else parse_resolution(arguments.resolution)
    prepare_jax()
    result = evaluate_run(
        arguments.run,
        resolution=resolution,
        coordinates=arguments.coordinates,
        **keywords(arguments, ScoringFlags),
    )
    if arguments.json:
        print_json(result)
        return 0
    size = " at {} x {}".format(*result["resolution"]) if result["resolution"] else ""
    size += ", coordinates rescaled" if result["coordinates"] == "rescaled" else ""
    rows = [
        ("Test accuracy", f"{result['test_accuracy']:.2%} of {result['test_examples']:,} examples"),
        ("Test loss", "not finite" if result["test_loss"] is None else f"{result['test_loss']:.4f}"),
    ]
    print_table(f"{result['encoding']} on {result['dataset']}{size}, after {result['steps']:,} steps", ("", ""), rows)
    _print_classes(result)
    return 0


def _print_classes(result: dict[str, Any]) -> None:
    """Many classes would not fit, so then only the worst are shown."""
    names, matrix, accuracies = (
        result["class_names"],
        np.array(result["confusion_matrix"]),
        result["per_class_accuracy"],
    )
    shown, title = list(range(len(names))), "By class"
    if len(names) > _MOST_ROWS:
        shown = sorted((n for n in shown if result["class_examples"][n]), key=lambda n: accuracies[names[n]])
        shown, title = (
            shown[:_MOST_ROWS],
            f"The weakest of {len(names):,} classes; --json has all, with their confusions",
        )
    wrong = matrix - np.diag(matrix.diagonal())
    rows = [
        (
            names[n],
            f"{result['class_examples'][n]:,}",
            "" if accuracies[names[n]] is None else f"{accuracies[names[n]]:.1%}",
            f"{names[wrong[n].argmax()]} ({wrong[n].max():,})" if wrong[n].any() else "",
        )
        for n in shown
    ]
    print_table(title, ("Class", "Examples", "Accuracy", "Most often taken for"), rows)
    if len(names) <= _MOST_COLUMNS:
        short = sum(map(len, names)) + max(map(len, names)) + 3 * len(names) < 76
        heads = names if short else [str(n + 1) for n in shown]
        rows = [(names[n] if short else f"{n + 1} {names[n]}", *matrix[n].tolist()) for n in shown]
        print_table("Confusion matrix: true classes in rows, chosen ones in columns", ("", *heads), rows)
