"""Predicting with all runs of a study's variant."""

import logging
import os
import statistics
from typing import Any

from rpe_jax._errors import UsageError
from rpe_jax.study.reporting.pooling import StudyRuns, VariantRuns, find_variant, read_study
from rpe_jax.training import predict_with_runs

logger = logging.getLogger("rpe_jax")


def predict(
    study_folder: str | os.PathLike[str], inputs: Any = None, *, variant: str | None = None, **options: Any
) -> list[dict[str, Any]]:
    """Label new examples with the mean probabilities or values of a variant's runs, over all seeds and folds.

    Args:
        study_folder: the folder that `compare` wrote.
        inputs: as for `rpe_jax.training.predict`, which also describes the `options` and the result.
        variant: its label or its encoding. By default the one with the best mean validation score.
    """
    study = read_study(study_folder, None, None)
    chosen = _best_on_validation(study) if variant is None else find_variant(study.variants, variant, "variant")
    if not chosen.finished:
        raise UsageError(f"The variant {chosen.label} has no finished run. See rpe-jax report {study.path}.")
    logger.info("Averaging the runs of %s, of which there are %d.", chosen.label, len(chosen.finished))
    logger.info("These runs have seen the study's own examples. For those, read its report/predictions.csv.")
    return predict_with_runs([study.path / run.path for run in chosen.finished.values()], inputs, **options)


def _best_on_validation(study: StudyRuns) -> VariantRuns:
    """Compare the variants on the folds that all have. Those with failed runs count only if all have some."""
    finished = [variant for variant in study.variants if variant.finished]
    candidates = [variant for variant in finished if not variant.failed_runs] or finished
    if not candidates:
        raise UsageError(f"{study.path} has no finished run. See rpe-jax report {study.path}.")
    if len(candidates) == 1:
        return candidates[0]
    validated = [
        {key.fold for key, run in each.finished.items() if run.validation_loss is not None} for each in candidates
    ]
    folds = set.intersection(*validated)
    if not folds:
        labels = "; ".join(variant.label for variant in candidates)
        raise UsageError(f"The variants have no validation scores to be chosen by. Give --variant one of: {labels}.")

    def merit(variant: VariantRuns) -> tuple[float, float]:
        """The loss decides a tie, as where the metric is undefined."""
        runs = [run for key, run in variant.finished.items() if key.fold in folds]
        score = statistics.fmean(run.validation_score or 0 for run in runs)
        return study.metric.merit(score), -statistics.fmean(run.validation_loss or 0 for run in runs)

    best = max(candidates, key=merit)
    logger.info("%s is the best variant on validation. --variant chooses another.", best.label)
    return best
