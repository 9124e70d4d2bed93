"""Changed copies of a module that share its other parameters."""

import copy
from typing import Any, TypeVar

from flax import nnx

ModuleType = TypeVar("ModuleType", bound=nnx.Module)


def replaced(module: ModuleType, **attributes: Any) -> ModuleType:
    """A shallow copy with new values for some existing attributes.

    Flax takes a shallow copy for its original, and refuses to assign to one that `jax.jit` or `jax.grad` closes
    over. The original does not change here, so that check is not needed.
    """
    view = copy.copy(module)
    vars(view).update(attributes)
    return view
