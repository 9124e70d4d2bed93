"""A pytest plugin that holds every call in rpe_jax to the shapes and dtypes in its jaxtyping annotations.

A call is checked after it returns. So bad input still meets the library's own errors, and whatever a function
accepts must be something that its annotations allow.
"""

import dataclasses
import functools
import inspect
import typing

import jax
import jaxtyping
import numpy as np
from beartype.door import is_bearable
from jaxtyping import TypeCheckError, jaxtyped

# JAX rebuilds a pytree around leaves of any kind, such as shapes and shardings.
PYTREE_CLASSES = {"Neighbourhood", "Positions", "_Checked"}


def has_shape(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(has_shape(argument) for argument in typing.get_args(hint))


def check_shapes(definition):
    """Return a function or class whose calls are checked. One without shapes is left as it is, and costs nothing."""
    if not inspect.isclass(definition):
        return checked_function(definition)
    if dataclasses.is_dataclass(definition) and definition.__name__ not in PYTREE_CLASSES:
        definition.__init__ = checked_function(definition.__init__)
    return definition


def checked_function(function):
    hints = {name: hint for name, hint in inspect.get_annotations(function).items() if has_shape(hint)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args, **kwargs):
        result = function(*args, **kwargs)
        values = {**signature.bind(*args, **kwargs).arguments, "return": result}
        require_shapes(function, hints, values)
        return result

    return checked


def require_shapes(function, hints, values):
    shaped = {name: value for name, value in values.items() if name in hints}
    with jaxtyped("context"):  # in which an axis's name stands for one size
        for name, value in shaped.items():
            if not is_bearable(value, hints[name]):
                found = jax.tree.map(describe, shaped)
                raise TypeCheckError(f"In {function.__qualname__}, {name} is not {hints[name]}. The call had {found}.")


def describe(value):
    if hasattr(value, "shape"):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__


# As in JAX itself, a NumPy array may take the place of a JAX array.
jaxtyping.Array = jax.Array | np.ndarray
# The import hook puts this decorator on every definition. jaxtyping's own would check before the call, and wrap all.
jaxtyping.jaxtyped = lambda typechecker: check_shapes
jaxtyping.install_import_hook("rpe_jax", None)
