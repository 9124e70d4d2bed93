"""A model's parameters as a flat mapping from their paths."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rpe_jax._errors import UsageError

Path = tuple[Any, ...]


def weights_of(model: nnx.Module) -> dict[Path, jax.Array]:
    """The parameters, by path."""
    return {path: variable[...] for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param))}


def set_weights(model: nnx.Module, weights: dict[Path, Any]) -> None:
    """Write copies of these weights into the model, and leave its others."""
    variables = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    for path, value in weights.items():
        if path not in variables or variables[path].shape != value.shape:
            raise UsageError(
                f"The weight {'.'.join(map(str, path))} is not one that this model's options make. Convert the model "
                "as it was built or loaded, before any folding."
            )
        variables[path][...] = jnp.array(value)
