"""Running the studies, and storing each one's scores in a small file."""

import dataclasses
import logging
import os
import time
from pathlib import Path
from typing import Any

import tyro

from benchmarks.machine import describe_machine
from experiments.suite.studies import FOUNDING, STUDIES, Folders, Options, Study
from experiments.suite.summary import all_tables
from rpe_jax._errors import RunError, require_choice
from rpe_jax._files import write_json
from rpe_jax.engine import make_mesh
from rpe_jax.study import StudyConfig, compare
from rpe_jax.study.folder import read_optional
from rpe_jax.study.reporting.summary import compare_by_metric
from rpe_jax.tasks import METRICS
from rpe_jax.training import evaluate_run, use_compile_cache, use_cpu_cores

logger = logging.getLogger("rpe_jax")
_STATISTICS = ("mean", "interval", "difference", "difference_interval", "detectable_difference", "verdict")
_SETTINGS = ("encoding", "parameters", "steps", "batch_size", "learning_rate", "sweep")
_TIMES = ("train_seconds", "inference_ms_per_batch")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Run the published comparisons of encodings. The same command resumes.

    Example: python -m experiments.suite mnist cifar10
    """

    names: tyro.conf.Positional[tuple[str, ...]] = tuple(STUDIES)
    """The studies to run."""
    data_dir: Path | None = None
    """Holds physionet2012/, ucr/OSULeaf/, 3d/ and any built-in data. Default: RPE_JAX_DATA_DIR, or ./"""
    out: Path = Path("studies/suite")
    """Gets a study folder and a NAME.json for each study."""
    seeds: int = 5
    """Train each variant with the seeds 0 to N - 1."""
    max_steps: int | None = None
    """Stop every run after this many steps, for a quick trial. Give it another --out."""
    workers: int | None = None
    """Runs at a time. By default one a GPU, or else one a CPU core."""

    def __post_init__(self) -> None:
        for name in self.names:
            require_choice("study", name, STUDIES)

    @property
    def folders(self) -> Folders:
        named = self.data_dir or os.environ.get("RPE_JAX_DATA_DIR")
        return Folders(Path(named) if named else None, self.out)


def study_config(name: str, arguments: Arguments) -> StudyConfig:
    study = STUDIES[name]
    options = {**study.data(arguments.folders), **study.training}
    if arguments.max_steps is not None:
        options["max_steps"] = arguments.max_steps
    return StudyConfig(
        **options,
        variants=sorted(study.variants, key=lambda variant: variant.label != study.baseline),
        seeds=arguments.seeds,
        workers=arguments.workers,
        timing=name in FOUNDING,
        out=arguments.out / name,
    )


def transfer_score(run: Path, options: Options, metric: str, data_dir: Path | None) -> float:
    """Score a run in another condition. Its folder keeps the result, so that a second start need not repeat it."""
    scores = read_optional(run / "transfers.json") or {}
    key = repr(options)
    if key not in scores:
        logger.info("Scoring %s with %s", run, key)
        scores[key] = evaluate_run(run, data_dir=data_dir, **options)["test_metrics"][metric]
        write_json(run / "transfers.json", scores)
    return scores[key]


def transfer_records(report: dict[str, Any], options: Options, data_dir: Path | None) -> dict[str, Any]:
    """Compare the variants in another condition. As for a probe, the statistics are over seeds alone."""
    metric = report["metric"]
    scores = []
    for variant in report["variants"]:
        folders = {run["seed"]: Path(report["study"], run["run"]) for run in variant["runs"]}
        scores.append({seed: transfer_score(folder, options, metric, data_dir) for seed, folder in folders.items()})
    comparisons = compare_by_metric(scores, METRICS[metric], report["test_examples"])
    records = {}
    for variant, own, comparison in zip(report["variants"], scores, comparisons, strict=True):
        statistics = {name: getattr(comparison, name) for name in _STATISTICS}
        records[variant["label"]] = statistics | {"scores": list(own.values())}
    return records


def study_record(report: dict[str, Any], study: Study, data_dir: Path | None) -> dict[str, Any]:
    """Return what is kept of a report. Scores are in the order of the seeds."""
    kept = _SETTINGS + _STATISTICS
    if report["timing"] == "interleaved":
        kept += _TIMES
    variants = {}
    for variant in report["variants"]:
        scores = [run["score"] for run in variant["runs"]]
        variants[variant["label"]] = {name: variant[name] for name in kept} | {"scores": scores}
    return {
        "metric": report["metric"],
        "test_examples": report["test_examples"],
        "constant": report["baseline_metrics"][report["metric"]],
        "variants": variants,
        "transfers": {title: transfer_records(report, each, data_dir) for title, each in study.transfers.items()},
        "machine": describe_machine(make_mesh(1)),
    }


def run_one(name: str, arguments: Arguments) -> None:
    """Train and score whatever a study lacks, and write its record."""
    started = time.monotonic()
    report = compare(study_config(name, arguments)).to_json()
    if report["problems"]:
        raise RunError(f"Runs of {name} failed; see its report in {report['study']}. The same command tries again.")
    write_json(arguments.out / f"{name}.json", study_record(report, STUDIES[name], arguments.folders.data))
    minutes = (time.monotonic() - started) / 60
    logger.info("%s is complete, after %.1f minutes. Its report is in %s.", name, minutes, report["study"])


def run(arguments: Arguments) -> int:
    use_cpu_cores()
    use_compile_cache()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the next study's workers need the GPU too
    for name in arguments.names:
        run_one(name, arguments)
    print("\n\n".join(all_tables(arguments.out)))
    return 0
