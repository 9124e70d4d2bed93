"""The suite's tables and plot, from its stored scores: `python -m experiments.suite.summary`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.suite.studies import FOUNDING, SPARSE, STUDIES
from rpe_jax._errors import UsageError
from rpe_jax._files import write_atomically
from rpe_jax._plots import as_png
from rpe_jax.cli.entry import run_command
from rpe_jax.tasks import METRICS

PUBLISHED = Path(__file__).parents[1] / "results/suite"
Record = dict[str, Any]
_MARKS = {"better": " ▲", "worse": " ▼"}
_FRACTIONS = {"rope-mixed": 0.0, **{label: fraction for fraction, label in SPARSE.items()}, "cayley": 1.0}
_REFERENCES = {"rope": "#d55e00", "reflection": "#009e73"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Print the suite's tables as Markdown, and draw its plot."""

    folder: tyro.conf.Positional[Path | None] = None
    """The suite's --out. By default the published results."""
    figure: Path | None = None
    """Where to write a PNG of accuracy against the sparse fraction, for mnist and cifar10."""


def read_records(folder: Path) -> dict[str, Record]:
    """Return the records that a folder holds, by the name of their study."""
    paths = {name: folder / f"{name}.json" for name in STUDIES}
    records = {name: json.loads(path.read_text("utf-8")) for name, path in paths.items() if path.exists()}
    if not records:
        raise UsageError(f"{folder} has no results of the suite. Run python -m experiments.suite --out {folder} first.")
    for name, record in records.items():
        if record["variants"].keys() != {variant.label for variant in STUDIES[name].variants}:
            raise UsageError(f"{paths[name]} has other variants than the study {name}. Run that with another --out.")
    return records


def all_tables(folder: Path) -> list[str]:
    records = read_records(folder)
    tables = [study_table(name, record) for name, record in records.items() if name not in FOUNDING]
    if founding := _founding(records):
        tables.insert(0, founding_table(founding))
    return tables


def _founding(records: dict[str, Record]) -> dict[str, Record]:
    return {name: records[name] for name in FOUNDING if name in records}


def founding_table(records: dict[str, Record]) -> str:
    """Return a row for each encoding, with its accuracy and times on each data set, and its parameters."""
    header = ["Encoding"]
    for name in records:
        header += [f"{FOUNDING[name]}, %", "Training, s", "Inference, ms"]
    lines = [[*header, "Parameters"]]
    for label in dict.fromkeys(str(variant.label) for name in records for variant in STUDIES[name].variants):
        cells = [cell for record in records.values() for cell in _accuracy_and_times(record, label)]
        variants = next(record["variants"] for record in records.values() if label in record["variants"])
        parameters = variants[label]["parameters"] - variants["rope"]["parameters"]
        lines.append([f"`{label}`", *cells, f"{parameters:,}"])
    constants = [cell for record in records.values() for cell in (_number(record["constant"], record), "", "")]
    lines.append(["Constant", *constants, ""])
    return _markdown(lines)


def _accuracy_and_times(record: Record, label: str) -> list[str]:
    variant = record["variants"].get(label)
    if variant is None:
        return ["", "", ""]
    accuracy = _score(variant, record) + _MARKS.get(variant["verdict"], "")
    return [accuracy, f"{variant['train_seconds']:.0f}", f"{variant['inference_ms_per_batch']:.1f}"]


def study_table(name: str, record: Record) -> str:
    """Return a row for each variant, with its score and its difference from the baseline in each condition."""
    study = STUDIES[name]
    conditions = {"Score": record["variants"], **record["transfers"]}
    lines = [[study.title, *(cell for title in conditions for cell in (title, "Difference"))]]
    for label in (str(variant.label) for variant in study.variants):
        cells = [label]
        for variants in conditions.values():
            cells.append(_score(variants[label], record))
            cells.append("baseline" if label == study.baseline else _difference(variants[label], record))
        lines.append(cells)
    lines.append(["Constant", *[_number(record["constant"], record), ""] * len(conditions)])
    return _markdown(lines)


def _score(variant: Record, record: Record) -> str:
    text = _number(variant["mean"], record)
    if variant["interval"] is not None:
        text += f" ± {_number(_margin(variant['interval']), record)}"
    return text


def _difference(variant: Record, record: Record) -> str:
    text = _number(variant["difference"], record, "+").replace("-", "\N{MINUS SIGN}")
    if variant["difference_interval"] is not None:
        text += f" ± {_number(_margin(variant['difference_interval']), record)}"
    return text + _MARKS.get(variant["verdict"], "")


def _margin(interval: list[float]) -> float:
    low, high = interval
    return (high - low) / 2


def _number(value: float, record: Record, sign: str = "") -> str:
    """Show shares in percent, and give every number of a study the decimals that suit its scores."""
    if METRICS[record["metric"]].is_share:
        best = max(variant["mean"] for variant in record["variants"].values())
        decimals = 2 if best > 0.98 else 1
        return f"{100 * value:{sign}.{decimals}f}"
    decimals = 3 if record["constant"] < 10 else 0
    return f"{value:{sign}.{decimals}f}"


def _markdown(lines: list[list[str]]) -> str:
    header, *rows = lines
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))


def sparsity_plot(records: dict[str, Record]) -> Figure:
    """Draw accuracy against the share of S that is learned, in a panel for each data set."""
    figure = Figure(figsize=(4.8 * len(records), 3.3), layout="constrained")
    panels = figure.subplots(1, len(records), squeeze=False)[0]
    for axes, (name, record) in zip(panels, records.items(), strict=True):
        _draw_panel(axes, record["variants"])
        axes.set_title(FOUNDING[name])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2 * len(records))
    return figure


def _draw_panel(axes: Axes, variants: dict[str, Record]) -> None:
    fractions = list(_FRACTIONS.values())
    means = [100 * variants[label]["mean"] for label in _FRACTIONS]
    seeds = [[100 * score for score in variants[label]["scores"]] for label in _FRACTIONS]
    axes.plot(fractions, means, "o-", color="#0072b2", label="Cayley-STRING, mean")
    axes.plot(fractions, seeds, ".", color="#0072b2", alpha=0.35)[0].set_label("one seed")
    for label, colour in _REFERENCES.items():
        axes.axhline(100 * variants[label]["mean"], color=colour, linestyle="--", label=f"{label}, mean")
    axes.set_xlabel("fraction of S that is learned\n(0 is rope-mixed, and 1 is cayley)")
    axes.set_ylabel("test accuracy, %")


def run(arguments: Arguments) -> int:
    folder = arguments.folder or PUBLISHED
    print("\n\n".join(all_tables(folder)))
    if arguments.figure is None:
        return 0
    founding = _founding(read_records(folder))
    if not founding:
        raise UsageError(f"The plot needs the study mnist or cifar10, and {folder} has neither.")
    write_atomically(arguments.figure, as_png(sparsity_plot(founding), dpi=110))
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.suite.summary", Arguments, run))
