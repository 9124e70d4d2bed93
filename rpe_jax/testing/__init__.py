"""Checks that an encoding keeps the laws of its interface. They need only JAX."""

from rpe_jax.testing.checker import check_encoding
from rpe_jax.testing.probe import fitting_dims as fitting_dims
from rpe_jax.testing.report import Check, Report

__all__ = ["Check", "Report", "check_encoding"]
