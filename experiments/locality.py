"""How much attention does each encoding need? A study of encodings x attention radius."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rpe_jax._errors import UsageError, require_choice
from rpe_jax._files import write_atomically, write_json
from rpe_jax._plots import as_png
from rpe_jax._sizes import patch_grid
from rpe_jax.cli.entry import run_command
from rpe_jax.cli.output import print_json, print_table
from rpe_jax.study import Report, StudyConfig, Variant, compare
from rpe_jax.study.reporting.report import markdown_text
from rpe_jax.study.reporting.statistics import compare_scores
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options.presets import PRESETS
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.experiment import load_for

HEADERS = ("Encoding", "Radius", "Seeds", "Accuracy, %", "Against full attention, points", "Holm p", "Verdict")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments(StudyConfig):
    """Train each encoding at each attention radius, and compare it with its own full attention. It resumes."""

    data: str | None = "mnist"
    """A data set; see `rpe-jax list`."""
    epochs: int | None = 2
    """Passes over the training split."""
    encodings: Sequence[str] = ("learned", "rotational", "cayley")
    """Encoding specs."""
    radii: tuple[float, ...] = (0.0, 1.0)
    """At 0 a token reads only itself. A radius that covers the whole input is added, unless one of these does."""
    margin: float = 1.0
    """A radius is enough if its 95% interval rules out a loss of more than this many points of accuracy."""
    timing: bool = False
    """At the end, time the steps of all variants interleaved."""
    variants: tyro.conf.Suppress[Sequence[Variant]] = ()
    architectures: tyro.conf.Suppress[Sequence[str]] = ()
    attention_radius: tyro.conf.Suppress[float | None] = None
    attention_neighbours: tyro.conf.Suppress[int | None] = None
    json: bool = False
    """Print locality.json instead of a table."""


def diameter(config: StudyConfig) -> float:
    """A distance that no two tokens of an example exceed."""
    data = load_for(config, config.data)
    if data.train.positions is None:
        sizes = {name: getattr(config, name) for name in ("preset", "resolution", "patch_size")}
        model = make_plan(ExperimentConfig(encoding="none", **sizes), data).model
        return math.hypot(*(side - 1 for side in patch_grid(model.image_shape, model.patch_size)))
    places = [split.positions for split in (data.train, data.validation, data.test) if split.positions is not None]
    return max(float(np.linalg.norm(np.ptp(each, axis=1), axis=-1).max(initial=0)) for each in places)


def label(encoding: str, radius: float) -> str:
    return f"{encoding}, radius {radius:.12g}"


def analyse(summary: dict[str, Any], encodings: Sequence[str], radii: Sequence[float], margin: float) -> dict[str, Any]:
    """Pair each radius with the same encoding's last one, seed by seed. `summary` is a study's report as JSON."""
    scores = {row["label"]: {run["seed"]: run["score"] for run in row["runs"]} for row in summary["variants"]}
    resolution, results = 1 / (summary["test_examples"] or math.inf), []
    for encoding in encodings:
        compared = compare_scores([scores.get(label(encoding, r), {}) for r in radii[::-1]], resolution=resolution)
        rows = [{"radius": r, **dataclasses.asdict(row)} for r, row in zip(radii, compared[::-1], strict=True)]
        enough = None
        for row in rows[-2::-1]:  # downwards, and no further than the first that falls short
            if row["difference_interval"] is None or 100 * row["difference_interval"][0] < -margin:
                break
            enough = row["radius"]
        results.append({"encoding": encoding, "enough_radius": enough, "radii": rows})
    answers = [_answer(result, margin) for result in results]
    facts = {name: summary[name] for name in ("study", "dataset", "test_examples", "problems")}
    return facts | {"full_radius": radii[-1], "margin_points": margin, "encodings": results, "answers": answers}


def _answer(result: dict[str, Any], margin: float) -> str:
    name, enough, limited = result["encoding"], result["enough_radius"], result["radii"][:-1]
    if limited[-1]["difference_interval"] is None:
        return f"{name}: it takes at least two finished seeds to tell how much attention it needs."
    within = f"within {margin:g} point{'' if margin == 1 else 's'} of full attention"
    text = f"no smaller radius is shown to be {within}" if enough is None else f"radius {enough:g} is {within}"
    short = [row for row in limited if row["difference"] is not None and (enough is None or row["radius"] < enough)]
    if short:
        text += f"; radius {short[-1]['radius']:g} differs by {_estimate(short[-1], 'difference', '+')} points"
    return f"{name}: {text}."


def _estimate(row: dict[str, Any], key: str, sign: str = "") -> str:
    value, interval = row[key], row["interval" if key == "mean" else "difference_interval"]
    bounds = "" if interval is None else f" ({100 * interval[0]:{sign}.2f} to {100 * interval[1]:{sign}.2f})"
    return "" if value is None else f"{100 * value:{sign}.2f}{bounds}"


def table(result: dict[str, Any]) -> list[tuple[str, ...]]:
    """Means with their 95% intervals. Holm's correction is over one encoding's radii."""
    return [
        (
            each["encoding"],
            _radius(row["radius"], result),
            str(row["seeds"]),
            _estimate(row, "mean"),
            "" if row["radius"] == result["full_radius"] else _estimate(row, "difference", "+"),
            "" if row["holm_p_value"] is None else f"{row['holm_p_value']:.2g}",
            row["verdict"],
        )
        for each in result["encodings"]
        for row in each["radii"]
    ]


def _radius(radius: float, result: dict[str, Any]) -> str:
    return f"{radius:g}" + (" (full)" if radius == result["full_radius"] else "")


def draw(result: dict[str, Any]) -> Figure:
    """Accuracy against radius, and the paired differences from full attention."""
    figure = Figure(figsize=(9.5, 4), layout="constrained")
    figure.suptitle(f"Attention radius on {result['dataset']}: means over seeds, with 95% intervals", parse_math=False)
    panels, count = figure.subplots(1, 2, sharex=True), len(result["encodings"])
    for axes, key, bounds, scale in zip(
        panels, ("mean", "difference"), ("interval", "difference_interval"), (1, 100), strict=True
    ):
        for index, each in enumerate(result["encodings"]):
            values = scale * np.array([row[key] for row in each["radii"]], float)
            errors = [scale * (row[bounds][1] - row[key]) if row[bounds] else np.nan for row in each["radii"]]
            x = np.arange(len(values)) + 0.15 * (index - (count - 1) / 2) / count
            axes.errorbar(x, values, errors, marker="o", markersize=4, label=each["encoding"].replace("$", r"\$"))
        names = [_radius(row["radius"], result) for row in result["encodings"][0]["radii"]]
        axes.set_xticks(range(len(names)), names)
        axes.set_xlabel("attention radius")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("test accuracy")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    panels[1].set_ylabel("difference from full attention, points")
    panels[1].axhspan(-result["margin_points"], 0, color="0.5", alpha=0.25, linewidth=0, label="the margin")
    panels[1].legend(handles=panels[1].patches)
    return figure


def markdown(result: dict[str, Any]) -> str:
    rows = [HEADERS, None, *table(result)]
    lines = ["|---" * len(HEADERS) + "|" if r is None else f"| {' | '.join(map(markdown_text, r))} |" for r in rows]
    answers = [f"- {markdown_text(answer)}" for answer in result["answers"]]
    note = "Brackets hold 95% t intervals over seeds. Differences are paired by seed; Holm's correction is by encoding."
    title = f"# How much attention does each encoding need on {markdown_text(result['dataset'])}?"
    return "\n".join([title, "", *answers, "", *lines, "", note, "", "![Accuracy against radius](locality.png)", ""])


def run(arguments: Arguments) -> int:
    encodings, radii = list(dict.fromkeys(arguments.encodings)), sorted(set(arguments.radii))
    require_choice("preset", arguments.preset, PRESETS)
    widest = diameter(arguments)
    if not encodings or not radii or not 0 <= radii[0] < widest or arguments.margin < 0:
        raise UsageError(
            f"Give at least one encoding, a margin of 0 or more, and radii from 0, one of them below {widest:.3g}, "
            "which covers the whole input."
        )
    radii += [float(math.ceil(widest))] * (radii[-1] < widest)
    variants = [Variant(e, label=label(e, r), options={"attention_radius": r}) for e in encodings for r in radii[::-1]]
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(StudyConfig)}
    report = compare(StudyConfig(**options | {"encodings": (), "variants": variants}))
    summary = report.to_json()
    if summary["metric"] != "accuracy":  # the margin is in points of accuracy
        summary = Report(report.folder, metric="accuracy").to_json()
    result = analyse(summary, encodings, radii, arguments.margin)
    folder = report.folder / "report"
    write_json(folder / "locality.json", result)
    write_atomically(folder / "locality.md", markdown(result))
    write_atomically(folder / "locality.png", as_png(draw(result)))
    if arguments.json:
        print_json(result)
    else:
        print_table(f"Attention radius on {result['dataset']}, with 95% intervals", HEADERS, table(result))
        print("\n".join([*result["answers"], f"The plot and the reports are in {folder}."]))
    return int(any(row["seeds"] < arguments.seeds for each in result["encodings"] for row in each["radii"]))


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.locality", Arguments, run))
