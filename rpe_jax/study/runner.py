"""Running a study, or estimating its time: check, sweep, train, probe and time, each only where the folder lacks it."""

import contextlib
import dataclasses
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from rpe_jax._errors import UsageError
from rpe_jax._progress import ProgressBar
from rpe_jax.data import Dataset, LazyRows
from rpe_jax.engine import steps_per_epoch
from rpe_jax.study.config import StudyConfig
from rpe_jax.study.execution.cluster import Cluster
from rpe_jax.study.execution.jobs import CheckJob, Job, RunJob, TimingJob
from rpe_jax.study.execution.pool import CPU_SLOT, Pool, local_slots
from rpe_jax.study.folder import StepTimes, VariantEntry, median_times, read_failure, settings_of
from rpe_jax.study.plan import FoldPlan, StudyPlan, plan_study
from rpe_jax.study.reporting.report import Report
from rpe_jax.training import RunFolder, saved_steps, start_building_kernel

logger = logging.getLogger("rpe_jax")
_TIMING_ROUNDS = 12
_PROCESS_SECONDS = 5  # to start a worker and load the data
_RUN_SECONDS = 1  # to write a run's checkpoints and plot


def compare(config: StudyConfig, *, dataset: Dataset | None = None, progress: bool = True) -> Report:
    """Run whatever the study's folder lacks, write its report there, and return it.

    A run that fails raises nothing: the others go on, and the report lists it under `problems`.

    Args:
        config: the study's options.
        dataset: data that is already loaded, in place of `config.data`.
        progress: whether to draw a bar on a terminal. Lines for each run go to the logger "rpe_jax".

    Raises:
        UsageError: an option is wrong, or the folder belongs to another study or another process.
        KeyboardInterrupt: at SIGINT or SIGTERM, after a checkpoint of each run under way.
    """
    report = Report(run_study(config, dataset, progress).folder.path)
    report.write()
    return report


def run_study(config: StudyConfig, dataset: Dataset | None, progress: bool) -> StudyPlan:
    """Bring the study's folder up to date. A run that fails is recorded there, and the others go on."""
    study = plan_study(config, dataset)
    first = study.folds[0]
    cluster = None if config.executor == "local" else Cluster(config, study.folder.path)
    if cluster is None and study.pending():
        start_building_kernel()  # or every worker would build its own
    with _local_pool(first) as pool, contextlib.ExitStack() as held:
        _check_models(first, pool)
        held.enter_context(_claimed(study, config.folds))
        first.source.share(first.dataset)
        if cluster is None:
            held.callback(first.source.unshare)
        else:  # its jobs outlive this process if that is stopped, and need the data
            pool.shrink(0)
        executor = cluster or pool
        trials = [job for plan in study.folds for job in plan.trials(plan.wanted)]
        _perform(trials, executor, "Learning-rate sweep", progress)
        _perform([job for plan in study.folds for job in _ready_runs(plan)], executor, "Runs", progress)
        pool.shrink(1)
        _perform(_timing(first), executor, "Interleaved timing", progress)
        first.source.unshare()
    return study


@contextlib.contextmanager
def _claimed(study: StudyPlan, folds: int | None) -> Iterator[None]:
    """Hold the study's folders against other processes, and write down what is asked for."""
    with contextlib.ExitStack() as held:
        if folds is not None:
            held.enter_context(study.folder.locked())
            study.folder.require_free(folds)
            study.folder.write_folds(folds)
        for plan in study.folds:
            held.enter_context(plan.folder.locked())
            if plan.folder.manifest() != plan.stored:
                raise UsageError(f"Another process has just changed {plan.folder.path}. Run the same command again.")
            plan.folder.write_manifest(plan.manifest)
        yield


def _ready_runs(plan: FoldPlan) -> list[RunJob]:
    """Settle the learning rates, and return the runs of the variants that have one."""
    ready = [entry for entry in plan.wanted if _choose_rate(plan, entry)]
    plan.folder.write_manifest(plan.manifest)
    return plan.runs(ready)


def _local_pool(plan: FoldPlan) -> Pool:
    """This machine's workers. A cluster's login node gets one, for the checks."""
    if plan.config.executor != "local":
        return Pool([CPU_SLOT])
    size = sum(s.inputs.nbytes for s in plan.dataset._splits().values() if not isinstance(s.inputs, LazyRows))
    return Pool(local_slots(plan.config.workers, size))


def _check_models(plan: FoldPlan, pool: Pool) -> None:
    """Refuse the study unless each new variant's model can be built. Workers do it, since it starts JAX."""
    runs_here = plan.config.executor != "slurm"
    jobs = [CheckJob(plan.labels[entry.folder], entry.folder, entry.plan, runs_here) for entry in plan.new]
    failed = [(job, outcome) for job, outcome in pool.run(jobs) if outcome.error is not None]
    if failed:
        lines = sorted(f"The variant {job.name}: {outcome.traceback or outcome.error}" for job, outcome in failed)
        raise UsageError("\n".join(lines))


def _perform(jobs: Sequence[Job], executor: Pool | Cluster, title: str, progress: bool) -> None:
    if not jobs:
        return
    logger.info("%s: %d to do.", title, len(jobs))
    with ProgressBar(title, len(jobs), enabled=progress) as bar:
        for done, (job, outcome) in enumerate(executor.run(jobs), 1):
            bar.update(done)
            count = f"[{done} of {len(jobs)}]"
            if outcome.error is not None:
                logger.warning("%s %s failed: %s", count, job.name, outcome.error)
            elif isinstance(job, RunJob):
                logger.info("%s %s: %s", count, job.name, outcome.value)


def _choose_rate(plan: FoldPlan, entry: VariantEntry) -> bool:
    """Settle a variant's learning rate, and say whether it can train. A choice is never revised."""
    if not plan.config.learning_rates or entry.learning_rate is not None:
        return True
    scores = {}
    for rate in plan.config.learning_rates:
        trial = plan.folder.trial(entry, rate)
        if (result := RunFolder(trial).result()) is not None:
            score = (result["validation_metrics"] or {}).get(plan.metric.name)
            if score is None:
                raise UsageError(
                    f"The validation {plan.metric.title} of {trial} is undefined or was not recorded, so it cannot "
                    "choose a learning rate. Choose another --metric, or raise validation_fraction."
                )
            scores[rate] = (plan.metric.merit(score), -result["validation_loss"])
        elif (failure := read_failure(trial)) is None or not failure.diverged:
            return False  # a crash says nothing about the rate, and would leave this variant a smaller budget
    if scores:
        entry.learning_rate = max(scores, key=scores.__getitem__)
        where = "" if plan.fold is None else f" in fold {plan.fold}"
        logger.info("%s: chose the learning rate %g%s.", plan.labels[entry.folder], entry.learning_rate, where)
    return bool(scores)


def _timing(plan: FoldPlan) -> list[TimingJob]:
    """A timing of all variants that have a result, unless the stored one covers them."""
    entries = [
        entry
        for entry in plan.manifest.variants
        if any((plan.folder.run(entry, seed) / "result.json").exists() for seed in range(entry.seeds))
    ]
    timed = plan.folder.step_times()
    if not plan.config.timing or all(entry.folder in timed for entry in entries):
        return []
    if unnamed := [entry.encoding for entry in entries if not plan.can_import(entry)]:
        logger.warning("For an interleaved timing, name %s again: a study's files never cause an import.", unnamed[0])
        return []
    plans = {entry.folder: entry.tuned_plan() for entry in entries}
    file = plan.folder.timing.absolute()
    return [TimingJob("timing", "timing", plan.source, plans, plan.config.gpus or 1, _TIMING_ROUNDS, file)]


class RunEstimate(TypedDict):
    """A run's remaining work. A sweep's trial has no seed."""

    variant: str
    seed: int | None
    learning_rate: float | None
    run: str
    fold: NotRequired[int]
    status: str
    steps: int
    seconds: float | None


class StudyEstimate(TypedDict):
    """What `rpe-jax compare --dry-run --json` prints."""

    study: str
    dataset: str
    runs: list[RunEstimate]
    runs_to_do: int
    workers: int
    estimated_seconds: float | None
    errors: list[str]


def dry_run(config: StudyConfig, *, dataset: Dataset | None = None) -> StudyEstimate:
    """List the runs of a study and estimate their time, without writing to its folder.

    The estimate comes from a few real steps on this machine, once for each model shape. It leaves out the probes.
    The result is what `rpe-jax compare --dry-run --json` prints.
    """
    study = plan_study(config, dataset)
    first = study.folds[0]  # its timings serve every fold
    shapes = [_shape(entry) for entry in first.wanted]
    variants = [(fold, entry, shape) for fold in study.folds for entry, shape in zip(fold.wanted, shapes, strict=True)]
    to_train = [(job.group, shape) for fold, entry, shape in variants for job in fold.jobs(entry) if job.train]
    with _local_pool(first) as pool:
        _check_models(first, pool)
        times, errors = _time_shapes(first, {shape for _, shape in to_train}, pool)
    runs = [
        _estimate(fold, entry, job, times.get(shape)) for fold, entry, shape in variants for job in fold.jobs(entry)
    ]
    to_do = len(study.pending())
    slots = len(pool.slots) if config.executor == "local" else config.workers or 256
    workers = max(1, min(slots, to_do))
    total = None
    if not errors:
        total = sum(times[shape].startup_seconds for shape in dict(to_train).values()) / workers
        total += _makespan([run["seconds"] or 0 for run in runs if run["seed"] is None], workers)
        total += _makespan([run["seconds"] or 0 for run in runs if run["seed"] is not None], workers)
        total += _PROCESS_SECONDS if to_do else 0
    return {
        "study": str(study.folder.path),
        "dataset": first.dataset.name,
        "runs": runs,
        "runs_to_do": to_do,
        "workers": workers,
        "estimated_seconds": total,
        "errors": errors,
    }


def _shape(entry: VariantEntry) -> str:
    """Encodings cost about the same, so variants that differ in nothing else share a measurement."""
    return json.dumps(settings_of(entry.plan) | {"model.encoding": None}, sort_keys=True)


def _time_shapes(plan: FoldPlan, shapes: set[str], pool: Pool) -> tuple[dict[str, StepTimes], list[str]]:
    """Return the times of these model shapes, stored or else measured now, and the errors of those that failed."""
    stored = plan.folder.step_times()
    times = {_shape(entry): stored[entry.folder] for entry in plan.wanted if entry.folder in stored}
    with tempfile.TemporaryDirectory() as temporary:
        source = dataclasses.replace(plan.source, file=plan.source.file and Path(temporary, "dataset"))
        source.share(plan.dataset)
        jobs = {}
        for entry in plan.wanted:
            shape = _shape(entry)
            if shape in shapes and shape not in times and shape not in jobs:
                jobs[shape] = TimingJob(plan.labels[entry.folder], entry.folder, source, {shape: entry.plan}, 1, 3)
        errors = []
        for job, outcome in pool.run(list(jobs.values())):
            if outcome.error:
                errors.append(f"{job.name}: {outcome.error}")
            else:
                times |= median_times(outcome.value)
    return times, errors


def _estimate(plan: FoldPlan, entry: VariantEntry, job: RunJob, times: StepTimes | None) -> RunEstimate:
    is_trial = job.config.skip_test
    run = RunEstimate(
        variant=plan.labels[entry.folder],
        seed=None if is_trial else job.config.seed,
        learning_rate=job.config.learning_rate if is_trial else entry.learning_rate,
        run=str(plan.folder.path / job.run.relative_to(plan.folder.path.absolute())),
        status="to probe" if job.probe else "finished",
        steps=0,
        seconds=0.0,
    )
    if plan.fold is not None:
        run["fold"] = plan.fold
    if not job.train:
        return run
    batch = entry.plan["batch_size"]
    an_epoch = steps_per_epoch(len(plan.dataset.train), batch)
    done = max(saved_steps(job.run / "checkpoints"), default=0)
    steps = int(min(entry.plan["epochs"] * an_epoch, entry.plan["max_steps"] or math.inf)) - done
    scored = math.ceil(steps / an_epoch) * len(plan.dataset.validation) + len(plan.dataset.test) * (not is_trial)
    seconds = None
    if times:
        seconds = (steps * times.train_step_ms + scored / batch * times.inference_ms) / 1000 + _RUN_SECONDS
    run.update(status="to resume" if done else "to train", steps=steps, seconds=seconds)
    return run


def _makespan(seconds: list[float], workers: int) -> float:
    loads = [0.0] * workers
    for each in sorted(seconds, reverse=True):
        loads[loads.index(min(loads))] += each
    return max(loads)
