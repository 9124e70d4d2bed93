"""Studies: variants x seeds, with paired statistics and a report."""

from rpe_jax.study.config import StudyConfig, Variant
from rpe_jax.study.ensemble import predict
from rpe_jax.study.folder import is_study as is_study
from rpe_jax.study.reporting.report import Report
from rpe_jax.study.runner import RunEstimate as RunEstimate
from rpe_jax.study.runner import StudyEstimate as StudyEstimate
from rpe_jax.study.runner import compare, dry_run
from rpe_jax.study.runner import run_study as run_study

__all__ = ["Report", "StudyConfig", "Variant", "compare", "dry_run", "predict"]
