"""Probes of what a model does with position. `rpe_jax.training.probe_run` applies them to a stored run."""

from rpe_jax.diagnostics.attention import attention_distance, basis_distance, rotary_frequencies
from rpe_jax.diagnostics.changes import NotApplicable
from rpe_jax.diagnostics.plots import plot_activations
from rpe_jax.diagnostics.probed import ProbedTransformer as ProbedTransformer
from rpe_jax.diagnostics.scores import (
    accuracy,
    constrained_accuracy,
    resized_accuracy,
    shifted_accuracy,
    shuffled_accuracy,
    translated_accuracy,
)
from rpe_jax.diagnostics.suite import ContextPoint as ContextPoint
from rpe_jax.diagnostics.suite import ProbeOptions, probe_model
from rpe_jax.diagnostics.suite import run_probes as run_probes
from rpe_jax.diagnostics.suite import writable_folder as writable_folder

__all__ = [
    "NotApplicable",
    "ProbeOptions",
    "accuracy",
    "attention_distance",
    "basis_distance",
    "constrained_accuracy",
    "plot_activations",
    "probe_model",
    "resized_accuracy",
    "rotary_frequencies",
    "shifted_accuracy",
    "shuffled_accuracy",
    "translated_accuracy",
]
