"""Thin presets over `rpe_jax`. Run them from the checkout with `python -m experiments.NAME`."""
