"""The sizes at which an encoding is checked when the caller leaves them open."""

import dataclasses
from typing import Any

import jax

from rpe_jax.encodings import Dims, Encoding
from rpe_jax.testing.probe import Probe, initial_params


def with_grid(dims: Dims) -> Dims:
    """Tables need a grid, and the other encodings do not mind one."""
    if dims.grid is not None:
        return dims
    return dataclasses.replace(dims, grid=(24,) if dims.coords == 1 else (*[3] * (dims.coords - 2), 5, 6))


def fitting_dims(encoding: Encoding, **sizes: Any) -> Dims:
    """`Dims(**sizes)`, by default 4 heads of width 16, with two coordinates, or one or three if it refuses two."""
    sizes = {"num_heads": 4, "head_dim": 16} | sizes
    if "coords" in sizes or "grid" in sizes:
        return with_grid(Dims(**sizes))
    candidates = [with_grid(Dims(**sizes, coords=coords)) for coords in (2, 1, 3)]
    return next((dims for dims in candidates if not _refuses(encoding, dims)), candidates[0])


def _refuses(encoding: Encoding, dims: Dims) -> bool:
    try:
        probe = Probe(encoding, dims, 0)
        jax.eval_shape(lambda x: probe.observe(initial_params(encoding, dims, jax.random.key(0)), x), probe.draw())
    except Exception as error:  # anything but a refusal is a fault, which the checks report
        return isinstance(error, ValueError)
    return False
