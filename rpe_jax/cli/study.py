"""The commands on a study: `compare` and `report`."""

import contextlib
import dataclasses
import datetime
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import tyro
from rich.console import Console
from rich.text import Text

from rpe_jax._errors import RunError, UsageError
from rpe_jax.cli.output import print_csv, print_json, print_table
from rpe_jax.study import Report, RunEstimate, StudyConfig, StudyEstimate, Variant, dry_run, run_study
from rpe_jax.training import described_defaults

logger = logging.getLogger("rpe_jax")


# Options with a default are declared again with None, so that a flag which repeats the default still beats the file.
# pyright: reportIncompatibleVariableOverride=false
@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareArguments(StudyConfig):
    """Train variants over seeds, and test their differences from the first. The same command resumes the study.

    Example: rpe-jax compare --data mnist --encodings rope-mixed cayley learned --seeds 5 --out studies/first

    Defaults depend on the data and the preset. Each run's config.json records what it used.
    """

    described_defaults = staticmethod(described_defaults)

    file: tyro.conf.Positional[Path | None] = None
    """A TOML file with the study's options. Flags replace its values."""
    variants: tyro.conf.Suppress[Sequence[Variant]] = ()
    preset: str | None = None
    """Supplies every option that is not given; see `rpe-jax list`. Default: default."""
    validation_fraction: float | None = None
    """The share of the training examples that is held out for validation. Default: 0.1."""
    tensorboard: bool | None = None
    """Also log to tensorboard/ in each run folder. Needs the tensorboard extra."""
    seeds: int | None = None
    """Train each variant with the seeds 0 to N - 1. Default: 3."""
    probes: bool | None = None
    """Also probe every run, and compare the scores."""
    timing: bool | None = None
    """At the end, time the steps of all variants interleaved. Default: on."""
    executor: Literal["local", "slurm", "submitit-local"] | None = None
    """slurm submits a job array, and submitit-local tries the same jobs on this machine. Default: local."""
    devices: int | None = None
    """The devices of each run, which must be 1, or on SLURM --gpus. --workers sets the runs at a time."""
    dry_run: bool = False
    """List the runs and estimate their time, without training."""
    json: bool = False
    """Print the results as JSON instead of a table."""

    def __post_init__(self) -> None:
        """The options are checked once the file's are joined with them."""


def study_config(arguments: CompareArguments) -> StudyConfig:
    """The file's options, and over them the flags that were given."""
    names = [field.name for field in dataclasses.fields(StudyConfig)]
    values = {name: getattr(arguments, name) for name in names}
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}  # () != []
    given: dict[str, Any] = {name: value for name, value in values.items() if value != getattr(CompareArguments, name)}
    return StudyConfig(**given) if arguments.file is None else StudyConfig.from_toml(arguments.file, **given)


def run_compare(arguments: CompareArguments) -> int:
    config = study_config(arguments)
    if arguments.devices not in (None, config.gpus or 1):
        raise UsageError(
            f"--devices is {config.gpus or 1} for the runs of this study, got {arguments.devices}. Use --workers to "
            "train several runs at once or, on SLURM, --gpus to split each run's batches."
        )
    if arguments.dry_run:
        with contextlib.redirect_stdout(sys.stderr):
            estimate = dry_run(config)
        if arguments.json:
            print_json(estimate)
        else:
            _print_estimate(estimate)
        return 0
    with contextlib.redirect_stdout(sys.stderr):  # a user's own encoding may print as it is imported
        study = run_study(config, None, progress=True)
    show_report(Report(study.folder.path), "json" if arguments.json else "table")
    if missing := study.pending():
        logger.warning("Runs that failed or could not start: %d. The same command tries them again.", len(missing))
    return 1 if missing else 0


def _print_estimate(estimate: StudyEstimate) -> None:
    rows = []
    for run in estimate["runs"]:
        rows.append((run["variant"], _run_name(run), run["status"], f"{run['steps']:,}", _duration(run["seconds"])))
    print_table(f"{estimate['study']}, on {estimate['dataset']}", ("Variant", "Run", "Status", "Steps", "Time"), rows)
    for error in estimate["errors"]:
        logger.warning("Could not time %s", error)
    print(
        f"{estimate['runs_to_do']} of {len(rows)} runs to do, {estimate['workers']} at a time. "
        f"Estimated time at this machine's speed, probes aside: {_duration(estimate['estimated_seconds'])}."
    )


def _run_name(run: RunEstimate) -> str:
    name = f"sweep at {run['learning_rate']:g}" if run["seed"] is None else f"seed {run['seed']}"
    return f"fold {run['fold']}, {name}" if "fold" in run else name


def _duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportArguments:
    """Print a study's results, and write them as HTML, Markdown, CSV, LaTeX, JSON and PNG files.

    Example: rpe-jax report studies/first --metric auroc --format markdown
    """

    study: tyro.conf.Positional[Path]
    """The folder that compare wrote, or any folder of runs."""
    baseline: str | None = None
    """The label or encoding of the variant to compare with. By default the first."""
    data: str | None = None
    """If the folder has runs on different data: the name or fingerprint of the one to report."""
    metric: str | None = None
    """Any metric of the task. Default: the one that compare or all runs were given, or else the task's first."""
    out: Path | None = None
    """The folder for the files. By default report/ in the study."""
    format: Literal["table", "markdown", "csv", "latex", "html"] = "table"
    """What to print."""
    json: bool = False
    """Print the results as JSON."""


def run_report(arguments: ReportArguments) -> int:
    if arguments.json and arguments.format != "table":
        raise UsageError("--json and --format each choose what is printed. Give one of them.")
    report = Report(arguments.study, baseline=arguments.baseline, data=arguments.data, metric=arguments.metric)
    show_report(report, "json" if arguments.json else arguments.format, arguments.out)
    return 0


def show_report(report: Report, form: str, out: Path | None = None) -> None:
    """Write the files, and print one format."""
    try:
        logger.info("The page is %s, beside the other formats.", report.write(out))
    except RunError as error:
        if out is not None:
            raise
        logger.warning("No files were written (%s). Name another folder with `rpe-jax report --out`.", error.__cause__)
    if form == "json":
        print_json(report.to_json())
    elif form == "csv":
        print_csv(report.to_csv())
    elif form == "table":
        console = Console()
        for table in report.tables:
            for part in table.split_to_fit(console.width) if console.is_terminal else [table]:
                print_table(part.title, part.headers, part.rows)
            if table.note:
                console.print(Text(table.note, style="dim"), end="\n\n")
        console.print(Text(str(report)), soft_wrap=True)
    else:
        print(getattr(report, f"to_{form}")(), end="")
