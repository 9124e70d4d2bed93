"""Studies: variants x seeds, with paired statistics and a report."""

from rpe_jax.study.config import StudyConfig, Variant

__all__ = ["StudyConfig", "Variant"]
