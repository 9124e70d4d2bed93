"""Our attention kernel for CPUs: C++ behind `jax.ffi`, which is compiled on first use."""

from rpe_jax.functional.attention.native.backend import Native as Native
from rpe_jax.functional.attention.native.build import kernel as kernel
