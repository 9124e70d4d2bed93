"""The commands on a stored run: `evaluate`, `predict`, `generate`, `export` and `probe`."""

import dataclasses
import unicodedata
from typing import Any, Literal

import numpy as np
import tyro

from rpe_jax import study
from rpe_jax._errors import UsageError
from rpe_jax._sizes import parse_resolution, parse_size, size_spec
from rpe_jax._text import csv_text
from rpe_jax.cli.entry import prepare_jax
from rpe_jax.cli.output import print_csv, print_json, print_scores, print_table
from rpe_jax.diagnostics import ProbeOptions
from rpe_jax.nn import ContextScaling
from rpe_jax.tasks import METRICS, Metric
from rpe_jax.training import RunFolder, evaluate_run, export_run, generate, predict, probe_run

_MOST_ROWS = 30
_MOST_COLUMNS = 12
_NAMING_KEYS = ("file", "example", "index")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFlags:
    """A stored run."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    encoding: str | None = None
    """For a run with your own module:Class encoding, its name again: a run's files never cause an import."""
    json: bool = False
    """Print the result as JSON."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingFlags(RunFlags):
    """A stored run, and how to read files that are new to it."""

    skip_unreadable: bool = False
    """Leave out the new images that cannot be read, or the characters that the run lacks, instead of stopping."""
    labels: tuple[str, ...] | None = None
    """The tables with the new examples' labels, or with the features that training took from such a table."""
    spellings: Literal["merge", "keep"] | None = None
    """Whether names in a new file such as Cat and cat are one. Default: as in training."""
    sheet: str | None = None
    """The sheet of a new workbook that holds the data, where several have the same columns."""
    missing_values: tuple[str, ...] | None = None
    """The texts that mean a missing value in a new file. Default: as in training."""
    decimal: Literal["point", "comma"] | None = None
    """A new table's decimal mark. Default: what its numbers show, or else the training file's."""
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    """The order in a new table's dates, such as 01/02/2024. Default: what they show, or else the training file's."""
    time_format: str | None = None
    """How a new file writes its times, in the codes of strptime. Default: as in training."""
    text_encoding: str | None = None
    """The encoding of a new text file that is not UTF-8. Default: as in training."""
    xyz_properties: str | None = None
    """The columns of new .xyz files that declare none, as Properties= lists them."""
    ignore_cell: bool = False
    """Read new .xyz files with a periodic cell as molecules without one. Default: as in training."""
    devices: int | None = None
    """Split each batch over this many devices."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringFlags(ReadingFlags):
    """The same, with labelled data."""

    data: str | None = None
    """The run's own data, if it has moved; or other data, of which the test split is used, or all if it has none."""
    group_column: str | None = None
    """In other data: the column of subjects, or none if its names only happen to be those of the training data."""
    data_dir: str | None = None
    """The folder that holds the named data sets. Default: RPE_JAX_DATA_DIR."""


def _keywords(arguments: RunFlags, *without: str) -> dict[str, Any]:
    """Return the flags as the Python functions take them."""
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "json", *without)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateArguments(ScoringFlags):
    """Score a stored run on the whole test split.

    Example: rpe-jax evaluate runs/first --resolution 48x64
    """

    resolution: str | None = None
    """Resize the images to HEIGHTxWIDTH first, such as 48x64, or volumes to DEPTHxHEIGHTxWIDTH. The patch size must
    divide each side."""
    coordinates: Literal["extended", "rescaled"] = "extended"
    """At that resolution, keep patches one unit apart, or fit them into the trained range. Tables are interpolated."""
    context: int | None = None
    """For a text: the tokens that the model reads at once. Default: as in training."""
    scaling: ContextScaling | None = None
    """For a longer context: linear fits the positions into the trained range, and the others scale RoPE."""
    metric: str | None = None
    """The metric to show first and to judge by. Default: the one that training was given, or else the task's first."""
    picture: str | None = None
    """The PNG file for confusions, curves and calibration, predicted against true, or masks.
    Default: RUN/evaluation.png."""


def run_evaluate(arguments: EvaluateArguments) -> int:
    options = _keywords(arguments)
    if arguments.resolution is not None:
        options["resolution"] = parse_size(arguments.resolution)
    options["picture"] = arguments.picture or RunFolder(arguments.run).path / "evaluation.png"
    prepare_jax()
    result = evaluate_run(arguments.run, **options)
    if arguments.json:
        print_json(result)
        return 0
    title = f"{result['encoding']} on {result['dataset']}"
    if result["resolution"]:
        title += f" at {size_spec(result['resolution'], ' x ')}"
    if result["coordinates"] == "rescaled":
        title += ", coordinates rescaled"
    if "context" in result:
        title += f" at a context of {result['context']:,}"
    if result.get("scaling"):
        title += f", with {result['scaling']} scaling"
    files = [("Plot", result["picture"])] if result["picture"] else []
    print_scores(f"{title}, after {result['kept_step']:,} steps", result, result["metric"], files)
    if "confusion_matrix" in result:
        _print_classes(result)
    if len(result.get("per_target_metrics", ())) > 1:
        _print_targets(result["per_target_metrics"])
    return 0


def _print_targets(by_target: dict[str, dict[str, float | None]]) -> None:
    metrics = [METRICS[name] for name in next(iter(by_target.values()))]
    rows = [(name, *(metric.format(own[metric.name]) for metric in metrics)) for name, own in by_target.items()]
    print_table("By target", ("Target", *(metric.title for metric in metrics)), rows)


def _print_classes(result: dict[str, Any]) -> None:
    """Many classes would not fit, so then only the worst are shown."""
    names = result["class_names"]
    counts = result["class_examples"]
    columns = {"IoU": result.get("per_class_iou"), "Accuracy": result["per_class_accuracy"]}
    columns = {header: shares for header, shares in columns.items() if shares}
    shown = list(range(len(names)))
    title = "By class"
    if len(names) > _MOST_ROWS:
        shown = sorted(np.flatnonzero(counts), key=lambda n: columns["Accuracy"][names[n]])[:_MOST_ROWS]
        title = f"The weakest of {len(names):,} classes; --json has all, with their confusions"
    wrong = np.array(result["confusion_matrix"])
    np.fill_diagonal(wrong, 0)
    rows = []
    for n in shown:
        shares = ["" if own[names[n]] is None else f"{own[names[n]]:.1%}" for own in columns.values()]
        mistake = f"{names[wrong[n].argmax()]} ({wrong[n].max():,})" if wrong[n].any() else ""
        rows.append((names[n], f"{counts[n]:,}", *shares, mistake))
    print_table(title, ("Class", "Count", *columns, "Most often taken for"), rows)
    if len(names) <= _MOST_COLUMNS:
        _print_confusions(names, result["confusion_matrix"])


def _print_confusions(names: list[str], matrix: list[list[int]]) -> None:
    """Where the names are too long for the columns, their numbers stand there."""
    headers = names
    if sum(map(len, names)) + max(map(len, names)) + 3 * len(names) >= 76:
        headers = [str(number) for number in range(1, len(names) + 1)]
        names = [f"{number} {name}" for number, name in zip(headers, names, strict=True)]
    rows = [(name, *counts) for name, counts in zip(names, matrix, strict=True)]
    print_table("Confusion matrix: true classes in rows, chosen ones in columns", ("", *headers), rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictArguments(ReadingFlags):
    """Label new files with a stored run's own preprocessing and class names, or with the mean of a study's runs.

    Example: rpe-jax predict runs/first cat.png dog.png --csv
    """

    run: tyro.conf.Positional[str]
    """The folder of a run, or of a study."""
    files: tyro.conf.Positional[tuple[str, ...]]
    """Images, arrays, tables, .ts or .xyz files, or folders of them."""
    variant: str | None = None
    """For a study: the label of the variant whose runs are averaged. Default: the best on validation."""
    out: str | None = None
    """For segmentation: a new or empty folder for the masks. Default: a new one in the run or the study."""
    csv: bool = False
    """Print CSV instead of a table."""


def run_predict(arguments: PredictArguments) -> int:
    if arguments.csv and arguments.json:
        raise UsageError("Choose one of --csv and --json.")
    prepare_jax()
    options = _keywords(arguments, "files", "csv", "variant")
    options["default_out"] = RunFolder(arguments.run).path / "masks"
    if study.is_study(arguments.run):
        rows = study.predict(arguments.run, arguments.files, variant=arguments.variant, **options)
    elif arguments.variant is not None:
        raise UsageError(f"--variant chooses among a study's runs, but {arguments.run} is no study. Leave it out.")
    else:
        rows = predict(arguments.run, arguments.files, **options)
    if arguments.json:
        print_json(rows)
        return 0
    lines = [line for row in rows for line in _flat_prediction(row, all_classes=arguments.csv)]
    present = list(dict.fromkeys(key for line in lines for key in line))
    keys = [key for key in _NAMING_KEYS if key in present] + [key for key in present if key not in _NAMING_KEYS]
    if arguments.csv:
        print_csv(csv_text([{key: line.get(key, "") for key in keys} for line in lines]))
    else:
        cells = [[_format_prediction(key, line.get(key, "")) for key in keys] for line in lines]
        print_table(f"Predicted by {arguments.run}", [key[0].upper() + key[1:] for key in keys], cells)
    return 0


def _flat_prediction(row: dict[str, Any], *, all_classes: bool) -> list[dict[str, Any]]:
    """Return a prediction as flat lines: one for the example, or one for each of its tokens."""
    line = dict(row)
    probabilities = line.pop("probabilities", {})
    if all_classes or "labels" in line:
        line |= {f"probability of {name}": value for name, value in probabilities.items()}
    shares = line.pop("shares", {})
    if all_classes:
        line |= {f"share of {name}": value for name, value in shares.items()}
    if "labels" in line:
        line["labels"] = ", ".join(line["labels"])
    if "values" in line:
        del line["value"]
        line |= {f"value of {name}": value for name, value in line.pop("values").items()}
    lists = {key: value for key, value in line.items() if isinstance(value, list)}
    if not lists:
        return [line]
    entries = enumerate(zip(*lists.values(), strict=True))
    return [line | {"index": index} | dict(zip(lists, values, strict=True)) for index, values in entries]


def _format_prediction(key: str, value: object) -> object:
    if not isinstance(value, float):
        return value
    return f"{value:.1%}" if key.startswith("probability") else f"{value:.6g}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateArguments(RunFlags):
    """Continue a text with a stored language model, and print it as it comes.

    Example: rpe-jax generate runs/plays "ROMEO:" --tokens 500 --top-k 10
    """

    prompt: tyro.conf.Positional[str | None] = None
    """The text to continue, by default a line end or a space. For a run on bare ids, numbers between spaces."""
    tokens: int = 200
    """How many tokens to add."""
    temperature: float = 0.8
    """Divides the logits. At 0, the likeliest token is taken."""
    top_k: int | None = None
    """Sample only among this many likeliest tokens."""
    seed: int = 0
    """Seeds the sampling."""
    context: int | None = None
    """The most tokens that the model reads; it then starts again on their newer half. Default: as in training."""
    scaling: ContextScaling | None = None
    """For a longer context: linear fits the positions into the trained range, and the others scale RoPE."""


def run_generate(arguments: GenerateArguments) -> int:
    options = _keywords(arguments, "prompt")
    prepare_jax()
    if arguments.json:
        print_json(generate(arguments.run, arguments.prompt, **options))
        return 0
    unprinted = arguments.prompt or ""  # until it has been accepted

    def show(piece: str) -> None:
        nonlocal unprinted
        print(_without_controls(unprinted + piece), end="", flush=True)
        unprinted = ""

    generate(arguments.run, arguments.prompt, **options, on_text=show)
    print()
    return 0


def _without_controls(text: str) -> str:
    """Spell out the characters that a terminal would obey, but for tabs and line ends."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\t\n" else c for c in text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportArguments(RunFlags):
    """Write a stored run as a jax.export file, which standardises its inputs and takes any batch size.

    Example: rpe-jax export runs/first --out model.jax
    """

    out: str
    """The file to write. The class names go beside it, with .json added to its name."""
    platforms: tuple[str, ...] = ("cpu", "cuda")
    """Where it can run, of cpu, cuda, rocm and tpu."""
    resolution: str | None = None
    """The HEIGHTxWIDTH of the images that the file takes, and resizes. Default: the run's own, before any crop."""
    tokens: int | None = None
    """For token data or text, how many each example has or is padded to. Default: as in training."""
    scaling: ContextScaling | None = None
    """For a text of more tokens than in training, as in evaluate."""


def run_export(arguments: ExportArguments) -> int:
    prepare_jax()
    record = export_run(arguments.run, **_keywords(arguments))
    if arguments.json:
        print_json(record)
        return 0
    rows = [(f"Input {x['name']}", f"{x['dtype']} [batch, {str(x['shape'][1:])[1:]}") for x in record["inputs"]]
    rows.append(("Output", f"{record['output']} [batch, {str(record['output_shape'][1:])[1:]}"))
    rows.append(("Names", f"{arguments.out}.json"))
    reading = record["reading"]
    if "kernel" in reading:
        rows.append(("Resize kernel", reading["kernel"]))
        rows.append(("Crop", _describe_crop(reading["crop"])))
    rows.append(("Needs", f"JAX {record['least_jax']} or newer"))
    print_table(f"Wrote {arguments.out}, for {' and '.join(record['platforms'])}", ("", ""), rows)
    return 0


def _describe_crop(crop: float | None) -> str:
    if crop is None:
        return "none: images are stretched"
    return f"the central {crop:.1%} of each side, inside the file"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeArguments(ScoringFlags, ProbeOptions):
    """Show what a stored run does with position. A sweep's flag with no values leaves that sweep out.

    Example: rpe-jax probe runs/first --radii 1 2
    """

    resolutions: tuple[str, ...] | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """Sizes to resize the images to, each HEIGHTxWIDTH. Default: one smaller, one larger, one wide and one tall."""
    pictures: bool = True
    """Draw the plots."""
    out: str | None = None
    """The folder for probes.json and the plots. Default: probes/ in the run folder."""


def run_probe(arguments: ProbeArguments) -> int:
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ProbeOptions)}
    if arguments.resolutions is not None:
        options["resolutions"] = tuple(map(parse_resolution, arguments.resolutions))
    prepare_jax()
    result = probe_run(arguments.run, options=ProbeOptions(**options), **_keywords(arguments, *options))
    if arguments.json:
        print_json(result)
    else:
        _print_probes(result)
    return 0


def _print_probes(result: dict[str, Any]) -> None:
    metric = METRICS[result["metric"]]

    def row(name: str, value: float, baseline: float | None) -> tuple[str, str, str]:
        if baseline is None or name.startswith("unchanged"):
            return name, metric.format(value), ""
        return name, metric.format(value), _format_change(value - baseline, metric)

    scores = result["scores"]
    headers = ("Probe", metric.title[0].upper() + metric.title[1:], "Change, points" if metric.is_share else "Change")
    headline = [name for name in ("unchanged", "shuffled", "translated") if name in scores]
    swept = [name for name in scores if name not in headline and not name.startswith(("attention distance", "context"))]
    print_table(
        f"{'Partial: ' if result['partial'] else ''}{result['encoding']} on {result['dataset']}, after "
        f"{result['steps']:,} steps, on {result['examples']:,} of {result['split_examples']:,} test examples",
        headers,
        [row(name, scores[name], result[metric.name]) for name in headline],
    )
    if len(swept) > 1 or "contexts" not in result:
        print_table(
            f"Sweeps, on {result['sweep_examples']:,} of them",
            headers,
            [row(name, scores[name], result[f"sweep_{metric.name}"]) for name in swept],
        )
    if "contexts" in result:
        print_table(
            f"Contexts, on the text of {result['sweep_examples']:,} of them",
            ("Context", "Scaling", *headers[1:], "95% interval"),
            [_context_row(each, result["trained_context"], metric) for each in result["contexts"]],
        )
    if distances := result["attention_distance"]:
        uniform = result["uniform_attention_distance"]
        print_table(
            "Mean attention distance",
            ("Layer", *(f"Head {head + 1}" for head in range(len(distances[0]))), "Uniform attention"),
            [(n + 1, *(f"{value:#.3g}" for value in [*heads, uniform[n]])) for n, heads in enumerate(distances)],
        )
    if result["skipped"]:
        print_table("Skipped", ("", ""), result["skipped"].items())
    if result["notes"]:
        print_table("Notes", ("",), [(note,) for note in result["notes"]])
    print_table("Files", ("", ""), [(result["folder"], "\n".join(["probes.json", *result["pictures"]]))])


def _format_change(difference: float, metric: Metric) -> str:
    return f"{100 * difference:+.2f}" if metric.is_share else f"{difference:+.3g}"


def _context_row(row: dict[str, Any], trained: int, metric: Metric) -> tuple[str, ...]:
    score = metric.format(row[metric.name])
    if row["context"] == trained:
        return f"{trained:,} (trained)", "", score, "", ""
    interval = " to ".join(_format_change(bound, metric) for bound in row["difference_interval"] or ())
    return f"{row['context']:,}", row["scaling"] or "", score, _format_change(row["difference"], metric), interval
