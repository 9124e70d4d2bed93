"""Sums, indices and a matrix inverse, written as the loops that XLA's CPU backend handles well."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax.functional.precision import EXACT


def column_sums(terms: list[Array]) -> Float[Array, "terms columns"]:
    """Sum each of some matrices of one shape over its rows."""
    rows, columns = terms[0].shape

    def plain(terms: list[Array]) -> Array:
        return jnp.stack([term.reshape(-1, columns).sum(axis=0) for term in terms])

    def sliced(terms: list[Array]) -> Array:
        # Each sum would be a pass of its own over the input. One joint sum of a few slices shortens them all.
        slices = max(n for n in range(1, 13) if rows % n == 0)
        return plain(_joint_sums([term.reshape(slices, term.size // slices) for term in terms]))

    return jax.lax.platform_dependent(terms, cpu=sliced, default=plain)


@jax.custom_jvp
def _joint_sums(terms: list[Array]) -> list[Array]:
    """Each array's sum over its first axis, in one pass."""
    zeros = [np.zeros((), each.dtype) for each in terms]
    return jax.lax.reduce(terms, zeros, lambda first, second: list(map(jnp.add, first, second)), (0,))


_joint_sums.defjvp(lambda primals, tangents: (_joint_sums(*primals), [each.sum(axis=0) for each in tangents[0]]))


def opaque_indices(values: Iterable[int]) -> list[Array]:
    """Return these numbers as scalars whose values the CPU compiler cannot see.

    It compiles equal kernels once, but a constant index makes each kernel that reads a slice differ from the others.
    """
    indices = [np.uint32(value) for value in values]

    def from_loop() -> list[Array]:
        zeros = [np.uint32(0)] * len(indices)
        return jax.lax.fori_loop(0, jax.lax.optimization_barrier(1), lambda *_: indices, zeros)

    return jax.lax.platform_dependent(cpu=from_loop, default=lambda: list(map(jnp.asarray, indices)))


def invert(matrix: Float[Array, "*batch dim dim"]) -> Float[Array, "*batch dim dim"]:
    """Invert matrices. On the CPU, LAPACK's threads compete with XLA's and can deadlock, so elimination is written out.

    A GPU would pay a launch for each of its rows, and uses its own solver.
    """
    return jax.lax.platform_dependent(matrix, cuda=jnp.linalg.inv, rocm=jnp.linalg.inv, default=_eliminate)


def _eliminate(matrix: Array) -> Array:
    """Invert by Gauss-Jordan elimination in place, with each column's largest entry as its pivot.

    Rows are not swapped on the way. `cleared` records the column for which each row was the pivot, or -1.
    """
    index = jnp.arange(matrix.shape[-1]).reshape(*[1] * (matrix.ndim - 1), -1)

    def clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, cleared = state
        column = jax.lax.dynamic_slice_in_dim(a, k, 1, axis=-1)
        chosen = jnp.where(cleared < 0, jnp.abs(column), -1).argmax(axis=-2, keepdims=True)
        in_row = index.mT == chosen
        in_column = index == k
        row = jnp.take_along_axis(a, chosen, axis=-2, mode="promise_in_bounds")
        pivot = jax.lax.dynamic_slice_in_dim(row, k, 1, axis=-1)
        row = jnp.where(in_column, 1, row) / pivot
        a = jnp.where(in_row, row, jnp.where(in_column, 0, a) - column * row)
        return a, jnp.where(in_row, k, cleared)

    start = (matrix, jnp.full_like(matrix[..., :1], -1, int))
    shuffled, cleared = jax.lax.fori_loop(0, matrix.shape[-1], clear_column, start)
    order = (cleared == index).astype(matrix.dtype).mT
    return jnp.matmul(jnp.matmul(order, shuffled, precision=EXACT), order, precision=EXACT)
