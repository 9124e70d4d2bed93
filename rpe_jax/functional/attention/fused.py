"""A fused kernel computes the value and the gradient, and a back end in plain JAX all other derivatives.

That back end also takes the kernel's place on other platforms and in exported programs.
"""

import abc
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from rpe_jax._errors import UsageError
from rpe_jax.functional.attention.call import AttentionCall
from rpe_jax.functional.attention.reduction import Leaves, is_moving
from rpe_jax.functional.attention.scoring import Attended
from rpe_jax.functional.linear_map import jvp_of_moving, linear_map
from rpe_jax.functional.sharding import varying_alike

Attend = Callable[[AttentionCall], Attended]
Flat = Callable[..., list[Array]]
logger = logging.getLogger("rpe_jax")


def leaf_indices(call: AttentionCall) -> AttentionCall:
    """Return the call with each leaf's index in its place."""
    structure = jax.tree.structure(call)
    return structure.unflatten(range(structure.num_leaves))


class FusedKernel(abc.ABC):
    """A kernel, set up for one call. It is hashable, and holds all that must be known of the call's terms.

    By default its gradient is the one that JAX finds for `attend`.

    Attributes:
        platform: as XLA names it, or None if the kernel runs, and can be exported, everywhere.
    """

    platform: ClassVar[str | None]

    @classmethod
    @abc.abstractmethod
    def of(cls, call: AttentionCall) -> Self: ...

    @staticmethod
    @abc.abstractmethod
    def refusal(call: AttentionCall) -> str | None:
        """Say why the kernel cannot serve a call, or return None."""

    @staticmethod
    def drawback(call: AttentionCall) -> str | None:
        """Say why it should serve a call only on request, or return None."""
        return None

    @abc.abstractmethod
    def attend(self, call: AttentionCall) -> Attended: ...

    def gradient_refusal(self, call: AttentionCall, moving: Leaves) -> str | None:
        """Say why the kernel cannot give these gradients, or return None."""
        return None

    def forward(self, call: AttentionCall, moving: Leaves) -> list[Array]:
        """Return the output, the log-sum-exp, and then whatever else `backward` needs."""
        attended, pull_back = _vjp(self.attend, moving, call)
        return [*attended, *jax.tree.leaves(pull_back)]

    def backward(self, call: AttentionCall, moving: Leaves, saved: list[Array], cotangents: list[Array]) -> list[Array]:
        _, pull_back = jax.eval_shape(functools.partial(_vjp, self.attend, moving), call)
        return jax.tree.structure(pull_back).unflatten(saved[2:])(Attended(*cotangents))[0]


def _vjp(attend: Attend, moving: Leaves, call: AttentionCall) -> tuple[Attended, Any]:
    return jax.vjp(moving.restrict(attend, call), moving.leaves(call))


class Fused(NamedTuple):
    """A kernel, the back end that stands in for it, and its name if the caller asked for it."""

    kernel: FusedKernel
    reference: Attend
    by_name: str | None = None

    def __call__(self, call: AttentionCall) -> Attended:
        return _attend(self, call)


@functools.partial(jax.jit, static_argnums=0)
def _attend(fused: Fused, call: AttentionCall) -> Attended:
    return _differentiable(fused, varying_alike(call))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(fused: Fused, call: AttentionCall) -> Attended:
    return Attended(*_kernel_or_reference(fused, fused.kernel.attend, fused.reference, call))


def _jvp(fused: Fused, primals: tuple[AttentionCall], tangents: tuple[Any]) -> tuple[Attended, Attended]:
    (call,) = primals
    kernel, reference, _ = fused
    moving = Leaves.where(is_moving, tangents)
    changes = moving.leaves(tangents[0])

    def reference_jvp(call: AttentionCall, changes: list[Array]) -> tuple[Attended, Attended]:
        return jax.jvp(moving.restrict(reference, call), (moving.leaves(call),), (changes,))

    def reference_vjp(arguments: tuple[AttentionCall, list[Array], list[Array]]) -> list[Array]:
        call, _, cotangents = arguments
        return _vjp(reference, moving, call)[1](Attended(*cotangents))[0]

    def kernel_vjp(arguments: tuple[AttentionCall, list[Array], list[Array]]) -> list[Array]:
        call, saved, cotangents = arguments
        return kernel.backward(call, moving, saved, cotangents)

    if refusal := kernel.gradient_refusal(call, moving):
        logger.debug("attend takes this derivative in plain JAX, since the kernel %s.", refusal)
        return reference_jvp(call, changes)
    saved = _kernel_or_reference(fused, lambda call: kernel.forward(call, moving), reference, call)
    change = linear_map(
        lambda constants, changes: list(reference_jvp(constants[0], changes)[1]),
        lambda constants, pulls: _kernel_or_reference(fused, kernel_vjp, reference_vjp, (*constants, pulls)),
        (call, saved),
        changes,
        like=lambda constants, _: constants[1][:2],
    )
    return Attended(*saved[:2]), Attended(*change)


_differentiable.defjvp(_jvp, symbolic_zeros=True)


def _kernel_or_reference(fused: Fused, kernel: Callable[..., Any], reference: Callable[..., Any], tree: Any) -> Any:
    """Return `kernel(tree)`. Derivatives, other platforms and exported programs get `reference(tree)` in its place.

    The reference is traced only for those. It leaves out the kernel's last results, which only the kernel reads.
    """
    leaves, structure = jax.tree.flatten(tree)

    def flat(function: Callable[[Any], Sequence[Array]]) -> Flat:
        return lambda *leaves: list(function(structure.unflatten(leaves)))

    return _bind(*leaves, fused=fused, kernel=flat(kernel), reference=flat(reference))


def _bind(*arrays: Array, fused: Fused, kernel: Flat, reference: Flat) -> list[Array]:
    """JAX must find the kernel's program among the parameters, or it would lower cuDNN without its devices."""
    program = jax.make_jaxpr(kernel)(*arrays)
    return _primitive.bind(*arrays, program=program, fused=fused, kernel=kernel, reference=reference)


def _lower(context: Any, *values: Any, program: ClosedJaxpr, fused: Fused, kernel: Flat, reference: Flat) -> Any:
    module = context.module_context
    platforms = tuple(context.platforms or module.platforms)
    is_exported = module.lowering_parameters.for_export
    platform = fused.kernel.platform
    if platform is None or (platforms == (platform,) and not is_exported):
        return mlir.lower_fun(jaxpr_as_fun(program), multiple_results=True)(context, *values)
    if fused.by_name is not None and not is_exported:
        raise UsageError(
            f'implementation="{fused.by_name}" needs the platform {platform}, but this program is compiled '
            f'for {", ".join(platforms)}. Use "tiled" or "plain", or leave implementation out.'
        )

    def with_zeros(*arrays: Array) -> list[Array]:
        results = reference(*arrays)
        return [*results, *(jnp.zeros(each.shape, each.dtype) for each in context.avals_out[len(results) :])]

    return mlir.lower_fun(with_zeros, multiple_results=True)(context, *values)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    results = _primitive.bind(*primals, **params)
    _, changes = jvp_of_moving(params["reference"], primals, tangents)
    return results, [*changes, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(changes) :])]


def _batch(arrays: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    kernel, reference = (jax.vmap(params[name], in_axes=tuple(dims)) for name in ("kernel", "reference"))
    outputs = _bind(*arrays, fused=params["fused"], kernel=kernel, reference=reference)
    return outputs, [0] * len(outputs)


_primitive = Primitive("attention_kernel")
_primitive.multiple_results = True
_primitive.def_impl(lambda *arrays, program, **_: jaxpr_as_fun(program)(*arrays))
_primitive.def_abstract_eval(lambda *types, program, **_: program.out_avals)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _differentiate
batching.primitive_batchers[_primitive] = _batch


def without_lse(output: Array) -> Attended:
    """The result of a kernel that refuses the calls which read the log-sum-exp."""
    return Attended(output, jnp.full_like(output[..., 0], jnp.nan))


def padded(x: Array, *sizes: int) -> Array:
    """Add zeros at the end of the axes after the first, up to these sizes."""
    return jnp.pad(x, [(0, 0), *((0, size - own) for size, own in zip(sizes, x.shape[1:], strict=True))])


def on_each_device(
    kernel: Callable[..., Array], q: Array, k: Array, v: Array, *per_example: Any, check_vma: bool = True
) -> Array:
    """The compiler cannot divide a kernel's work, so deal the examples, or else the heads, over automatic mesh axes."""
    mesh = jax.typeof(q).sharding.mesh
    if not mesh.auto_axes:
        return kernel(q, k, v, *per_example)
    examples, _, kv_heads, _ = k.shape
    example_axes, head_axes = (), ()
    for axis in mesh.auto_axes:
        if examples % mesh.shape[axis] == 0:
            examples //= mesh.shape[axis]
            example_axes += (axis,)
        elif kv_heads % mesh.shape[axis] == 0:
            kv_heads //= mesh.shape[axis]
            head_axes += (axis,)
    rows = jax.P(example_axes, None, head_axes)
    specs = (rows, rows, rows, *[jax.P(example_axes)] * len(per_example))
    axes = set(mesh.auto_axes)
    mapped = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=rows, axis_names=axes, check_vma=check_vma)
    return mapped(q, k, v, *per_example)
