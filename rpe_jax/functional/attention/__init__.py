"""Softmax attention: one front, the terms of a call, and the back ends that compute it."""

from rpe_jax.functional.attention import front
from rpe_jax.functional.attention.arguments import Options, one_for_each_pair
from rpe_jax.functional.attention.backends import Implementation
from rpe_jax.functional.attention.biases import BiasFunction, DistanceFunction, hide_future
from rpe_jax.functional.attention.call import PairRotation
from rpe_jax.functional.attention.masks import MaskFunction, Radius, euclidean_distances

__all__ = [
    "BiasFunction",
    "DistanceFunction",
    "Implementation",
    "MaskFunction",
    "Options",
    "PairRotation",
    "Radius",
    "euclidean_distances",
    "front",
    "hide_future",
    "one_for_each_pair",
]
