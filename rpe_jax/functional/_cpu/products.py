"""A product of two arrays whose derivatives are again such products, and which may round its operands.

It is a primitive, so that each product of a gradient, and each `vmap` of one, is put into the form that XLA's fast CPU
path takes. Off that path a float32 product takes up to three times as long, and a bfloat16 one fails when it runs.
"""

import functools
import math
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rpe_jax.functional.precision import EXACT
from rpe_jax.functional.sharding import is_sharded, varying_alike

# On a CPU, rounding saves time only if each side of a product is this long, and it has this many multiplications.
_SHORTEST_SIDE = 32
_FEWEST_MULTIPLICATIONS = 2**20
# For a batch of matrices with shorter sides than this, transposing costs more than the fast path saves.
_SMALL_MATRIX = 256


class Subscripts(NamedTuple):
    """A letter for each axis of the two operands and of the result, as in `einsum`. Each occurs in two or three."""

    a: str
    b: str
    result: str

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.a if letter not in self.result)

    @property
    def batch(self) -> str:
        return "".join(letter for letter in self.result if letter in self.a and letter in self.b)

    @property
    def rows(self) -> str:
        return "".join(letter for letter in self.result if letter not in self.b)

    @property
    def columns(self) -> str:
        return "".join(letter for letter in self.result if letter not in self.a)

    def sides(self, a: Any, b: Any) -> list[int]:
        """The sizes of the batch, the rows, the sum and the columns."""
        sizes = dict(zip(self.a + self.b, a.shape + b.shape, strict=True))
        groups = self.batch, self.rows, self.summed, self.columns
        return [math.prod(sizes[letter] for letter in group) for group in groups]


def contract(formula: str, a: Array, b: Array, rounding: DTypeLike | None = None) -> Array:
    """Return `einsum(formula, a, b)`, for arrays of one dtype.

    With `rounding`, the operands may be rounded to that half-precision type, here and in every derivative. The result
    never is. A CPU rounds them only where that is faster.
    """
    axes = Subscripts(*formula.replace("->", ",").split(","))
    if rounding is None or a.dtype != jnp.float32:
        rounding = a.dtype
    if not is_sharded(a) and not is_sharded(b):
        return _primitive.bind(*varying_alike((a, b)), axes=axes, rounding=jnp.dtype(rounding))
    exact = functools.partial(_as_einsum, axes=axes, rounding=a.dtype)
    if rounding == a.dtype:
        return exact(a, b)
    rounded = functools.partial(_as_einsum, axes=axes, rounding=rounding)
    return jax.lax.platform_dependent(a, b, cpu=exact, default=rounded)


@jax.custom_jvp
def matmul(x: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Float[Array, "rows outputs"]:
    """Return x @ kernel. The kernel's gradient sums over the rows, so it alone needs `contract`."""
    return x @ kernel


@matmul.defjvp
def _matmul_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, kernel = primals
    dx, dkernel = tangents
    return x @ kernel, dx @ kernel + contract("ri,io->ro", x, dkernel)


def mix_planes(weights: Array, planes: Array) -> Array:
    """Weigh a few planes [..., n, rows, columns] by [m, n]. As a product, XLA can fail to compile it for a GPU."""

    def by_product(weights: Array, planes: Array) -> Array:
        return jnp.einsum("mn,...nrc->...mrc", weights, planes, precision=EXACT)

    def by_sum(weights: Array, planes: Array) -> Array:
        weights = weights.reshape(*[1] * (planes.ndim - 3), *weights.shape, 1, 1)
        return (weights * planes[..., None, :, :, :]).sum(axis=-3)

    return jax.lax.platform_dependent(weights, planes, cpu=by_product, default=by_sum)


def broadcast_examples(shared: Array, x: Array) -> Array:
    """Broadcast over a few examples by a product. XLA's CPU backend is very slow to sum over a short first axis."""
    is_short = x.shape[0] in range(2, 17) and shared.shape[0] == 1
    if not is_short or is_sharded(x) or is_sharded(shared):
        return shared
    shape = (x.shape[0], *shared.shape[1:])

    def by_product(shared: Array) -> Array:
        return contract("bo,on->bn", jnp.ones((shape[0], 1), shared.dtype), shared.reshape(1, -1)).reshape(shape)

    return jax.lax.platform_dependent(shared, cpu=by_product, default=lambda shared: jnp.broadcast_to(shared, shape))


def laid_out(x: Array) -> Array:
    """The same array, stored row by row: the compiler may not merge its transposition into a product."""
    if is_sharded(x):  # such an array cannot always be flattened
        return x
    return jax.lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Tell whether this machine's CPU multiplies bfloat16 numbers itself. Only x86 under Linux is recognised."""
    try:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False


def _as_einsum(a: Array, b: Array, *, axes: Subscripts, rounding: DTypeLike) -> Array:
    formula = f"{axes.a},{axes.b}->{axes.result}"
    return jnp.einsum(formula, a.astype(rounding), b.astype(rounding), preferred_element_type=a.dtype)


def _on_cpu(a: Array, b: Array, *, axes: Subscripts, rounding: DTypeLike) -> Array:
    batch, *sides = axes.sides(a, b)
    if any(map(jax.export.is_symbolic_dim, (batch, *sides))):  # nothing can be chosen by size
        return _as_einsum(a, b, axes=axes, rounding=a.dtype)
    dtype = rounding if _rounding_pays(rounding, sides) else a.dtype
    swapped = Subscripts(axes.b, axes.a, axes.result)
    if axes.a.endswith(axes.summed):
        return _on_fast_path(a, b, axes, dtype)
    if dtype == a.dtype and batch > 1 and max(sides) < _SMALL_MATRIX:
        if axes.result.endswith(axes.rows):
            return _as_einsum(b, a, axes=swapped, rounding=dtype)
        return _as_einsum(a, b, axes=axes, rounding=dtype)
    if b.size < a.size:  # the left operand is transposed, so take the smaller
        return _on_fast_path(b, a, swapped, dtype)
    return _on_fast_path(a, b, axes, dtype)


def _on_fast_path(a: Array, b: Array, axes: Subscripts, dtype: DTypeLike) -> Array:
    """XLA's fast product needs the summed axis last in the left operand, and a result that is stored row by row."""
    left = axes.batch + axes.rows + axes.summed
    right = axes.batch + axes.summed + axes.columns
    if axes.b.endswith(axes.summed):
        right = axes.batch + axes.columns + axes.summed

    def arranged(x: Array, letters: str, wanted: str) -> Array:
        x = _transposed(x.astype(dtype), letters, wanted)
        if letters == wanted and dtype == a.dtype:
            return x
        return laid_out(x)

    shared = range(len(axes.batch))
    summed = [left.index(letter) for letter in axes.summed], [right.index(letter) for letter in axes.summed]
    operands = arranged(a, axes.a, left), arranged(b, axes.b, right)
    result = jax.lax.dot_general(*operands, (summed, (shared, shared)), preferred_element_type=a.dtype)
    order = axes.batch + axes.rows + axes.columns
    if order == axes.result and dtype == a.dtype:
        return result
    return _transposed(laid_out(result), order, axes.result)


def _transposed(x: Array, letters: str, wanted: str) -> Array:
    return x.transpose([letters.index(letter) for letter in wanted])


def _rounding_pays(rounding: DTypeLike, sides: list[int]) -> bool:
    if rounding != jnp.bfloat16 or not cpu_has_bfloat16():
        return False
    return min(sides) >= _SHORTEST_SIDE and math.prod(sides) >= _FEWEST_MULTIPLICATIONS


def _evaluate(a: Array, b: Array, **params: Any) -> Array:
    """Run an eager call, on the platform that holds the operands."""
    if all(device.platform == "cpu" for device in jnp.asarray(a).devices()):
        return _on_cpu(a, b, **params)
    return _as_einsum(a, b, **params)


def _result_type(a: Any, b: Any, *, axes: Subscripts, rounding: DTypeLike) -> Any:
    sizes = dict(zip(axes.a + axes.b, a.shape + b.shape, strict=True))
    shape = tuple(sizes[letter] for letter in axes.result)
    return a.update(shape=shape, weak_type=False, sharding=a.sharding.update(spec=jax.P()))


def _gradient_of_a(cotangent: Array, a: Any, b: Array, *, axes: Subscripts, rounding: DTypeLike) -> Array:
    return _primitive.bind(cotangent, b, axes=Subscripts(axes.result, axes.b, axes.a), rounding=rounding)


def _gradient_of_b(cotangent: Array, a: Array, b: Any, *, axes: Subscripts, rounding: DTypeLike) -> Array:
    return _primitive.bind(a, cotangent, axes=Subscripts(axes.a, axes.result, axes.b), rounding=rounding)


def _batch(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, axes: Subscripts, rounding: DTypeLike
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _primitive.bind(*operands, axes=axes, rounding=rounding), None
    new = next(letter for letter in string.ascii_letters if letter not in axes.a + axes.b)

    def with_new(letters: str, dim: int | None) -> str:
        return letters if dim is None else letters[:dim] + new + letters[dim:]

    batched = Subscripts(with_new(axes.a, dims[0]), with_new(axes.b, dims[1]), new + axes.result)
    return _primitive.bind(*operands, axes=batched, rounding=rounding), 0


_primitive = Primitive("contraction")
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_as_einsum, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
ad.defbilinear(_primitive, _gradient_of_a, _gradient_of_b)
batching.fancy_primitive_batchers[_primitive] = _batch
