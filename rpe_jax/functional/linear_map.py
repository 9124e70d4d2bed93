"""A linear function with a transpose that is written by hand.

`jax.custom_vjp` gives a function its own gradient, but takes its forward derivative away. A `jax.custom_jvp` rule that
returns a `linear_map` of the tangents has both, and works under every transformation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# Takes the constants and a list of arrays, and returns a list of arrays.
Linear = Callable[[Any, list[Array]], list[Array]]


def linear_map(
    forward: Linear, transposed: Linear, constants: Any, inputs: list[Array], *, like: Linear | None = None
) -> list[Array]:
    """Return `forward(constants, inputs)`, which reverse mode transposes to `transposed(constants, cotangents)`.

    `constants` is a pytree, and must hold every traced value that the two functions read. `like` gives arrays of the
    types that `forward` gives, and saves reverse mode from tracing that.
    """
    leaves, structure = jax.tree.flatten(constants)

    def flat(function: Linear) -> Linear:
        return lambda leaves, arrays: function(structure.unflatten(leaves), arrays)

    functions = _Functions(flat(forward), flat(transposed), flat(like or forward))
    return _primitive.bind(*leaves, *inputs, functions=functions, count=len(leaves))


class _Functions(NamedTuple):
    forward: Linear
    transposed: Linear
    like: Linear


def with_gradient(
    function: Callable[..., Array],
    backward: Callable[[Any, Array], Any],
    forward: Callable[..., tuple[Array, Any]] | None = None,
) -> Callable[..., Array]:
    """Give a function a hand-written gradient, as `jax.custom_vjp` does, and keep its automatic forward derivative.

    Args:
        function: takes pytrees of floats.
        backward: takes the residuals and the result's cotangent, and returns a cotangent for each argument.
        forward: returns the result and the residuals. By default the residuals are the arguments.
    """

    def push_forward(constants: Any, tangents: list[Array]) -> list[Array]:
        arguments, _ = constants
        return [jax.jvp(function, arguments, jax.tree.structure(arguments).unflatten(tangents))[1]]

    def pull_back(constants: Any, cotangents: list[Array]) -> list[Array]:
        _, residuals = constants
        return jax.tree.leaves(backward(residuals, cotangents[0]))

    def rule(arguments: Any, tangents: Any) -> tuple[Array, Array]:
        if forward is None:
            result, residuals = function(*arguments), arguments
        else:
            result, residuals = forward(*arguments)
        (change,) = linear_map(push_forward, pull_back, (tuple(arguments), residuals), jax.tree.leaves(tangents))
        return result, change

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(rule)
    return differentiable


def jvp_of_moving(function: Callable[..., Any], primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """A primitive's JVP rule from a function: `jax.jvp` with respect to the arguments whose tangent is not zero."""
    changes = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(moved: dict[int, Array]) -> Any:
        return function(*(moved.get(index, primal) for index, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({index: primals[index] for index in changes},), (changes,))


def _evaluate(*arrays: Array, functions: _Functions, count: int) -> list[Array]:
    return functions.forward(list(arrays[:count]), list(arrays[count:]))


def _output_types(*types: Any, functions: _Functions, count: int) -> list[Any]:
    return jax.make_jaxpr(functions.like)(list(types[:count]), list(types[count:])).out_avals


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[list[Array], list[Array]]:
    return jvp_of_moving(functools.partial(_evaluate, **params), primals, tangents)


def _transpose(cotangents: Sequence[Any], *arrays: Any, functions: _Functions, count: int) -> list[Any]:
    dense = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    gradients: list[Any] = [None] * len(arrays)
    for index, gradient in enumerate(functions.transposed(list(arrays[:count]), dense), count):
        if ad.is_undefined_primal(arrays[index]):
            gradients[index] = gradient
    return gradients


def _batch(
    axis: Any, arrays: Sequence[Array], dims: Sequence[int | None], *, functions: _Functions, count: int
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        outputs = _primitive.bind(*arrays, functions=functions, count=count)
        return outputs, [None] * len(outputs)
    inputs = []
    for array, dim in zip(arrays[count:], dims[count:], strict=True):
        if dim is None:
            inputs.append(jnp.broadcast_to(array, (axis.size, *array.shape)))
        else:
            inputs.append(jnp.moveaxis(array, dim, 0))
    mapped = _Functions(*(jax.vmap(function, in_axes=(list(dims[:count]), 0)) for function in functions))
    outputs = _primitive.bind(*arrays[:count], *inputs, functions=mapped, count=count)
    return outputs, [0] * len(outputs)


_primitive = Primitive("linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_output_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
