"""Workarounds for XLA's CPU compiler. Each equals a plain formula, and docs/performance.md says what it is worth.

Where platforms need different forms, the choice is made for the one that is being compiled for.
"""

from rpe_jax.functional._cpu.convolution import conv3x3, depthwise_conv, taps_of
from rpe_jax.functional._cpu.elementwise import cos_and_sin, gelu, sine, standardise, stored
from rpe_jax.functional._cpu.loops import column_sums, invert, opaque_indices
from rpe_jax.functional._cpu.products import broadcast_examples, contract, matmul, mix_planes

__all__ = [
    "broadcast_examples",
    "column_sums",
    "contract",
    "conv3x3",
    "cos_and_sin",
    "depthwise_conv",
    "gelu",
    "invert",
    "matmul",
    "mix_planes",
    "opaque_indices",
    "sine",
    "standardise",
    "stored",
    "taps_of",
]
