"""The Cayley transform, from a skew-symmetric matrix to a rotation."""

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax.functional.basis import apply_basis
from rpe_jax.functional.precision import EXACT, at_least_float32, floating


def cayley_transform(skew: Float[ArrayLike, "*batch dim dim"]) -> Float[Array, "*batch dim dim"]:
    """Map a skew-symmetric S to the rotation P = (I - S)(I + S)^-1, which equals 2 (I + S)^-1 - I.

    I + S is always invertible. The solve runs in float32 or wider, and the result has the input's dtype.

    Example:
        >>> cayley_transform(jnp.array([[0.0, 1.0], [-1.0, 0.0]])).tolist()
        [[0.0, -1.0], [1.0, 0.0]]

    Source: Schenck et al., Learning the RoPEs, arXiv 2502.02562.
    """
    skew = floating(skew)
    if skew.ndim < 2 or skew.shape[-1] != skew.shape[-2]:
        raise UsageError(
            f"skew must have shape [..., dim, dim], got {list(skew.shape)}. "
            "build_skew_symmetric makes the matrix from a vector of entries."
        )
    if not isinstance(skew, jax.core.Tracer):
        _require_skew(np.asarray(skew, np.float64))
    wide = at_least_float32(skew)
    identity = _identity_like(wide)
    return (2 * _inverse(identity + wide) - identity).astype(skew.dtype)


def cayley_apply(
    skew: Float[ArrayLike, "*heads head_dim head_dim"], x: Float[ArrayLike, "*batch tokens heads head_dim"]
) -> Float[Array, "*batch tokens heads head_dim"]:
    """Multiply each head's vectors by P = `cayley_transform(skew)`, with one solve for all tokens.

    `skew` is one matrix for all heads, or one for each. In Cayley-STRING this comes before `apply_rope`.

    Example:
        >>> skew = jnp.array([[0.0, 1.0], [-1.0, 0.0]])
        >>> cayley_apply(skew, jnp.array([[[1.0, 2.0]]])).tolist()
        [[[-2.0, 1.0]]]
    """
    skew, x = at_least_float32(skew), floating(x)
    if skew.ndim not in (2, 3) or skew.shape[-1:] != x.shape[-1:]:
        raise UsageError(
            f"For x of shape {list(x.shape)}, skew must be [head_dim, head_dim] or "
            f"[heads, head_dim, head_dim], got {list(skew.shape)}."
        )
    return apply_basis(cayley_transform(skew), x)


def _require_skew(matrix: np.ndarray) -> None:
    """Refuse a matrix that is plainly not skew-symmetric. Rounding and finite differences pass."""
    symmetric = np.abs(matrix + matrix.mT).max(initial=0)
    if symmetric > max(0.1, 0.5 * np.abs(matrix).max(initial=0)):
        raise UsageError(
            f"skew must equal minus its transpose, but S + S^T has an entry of size {symmetric:.3g}. "
            "Make it with build_skew_symmetric, or as A - A.mT."
        )


def _identity_like(matrix: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)


@jax.custom_jvp
@jax.jit  # or every eager call would compile the loop again
def _inverse(matrix: Array) -> Array:
    """Invert I + S.

    On the CPU, LAPACK's threads compete with XLA's and can deadlock with them, so elimination is written
    out. A GPU would pay a launch for each of its rows, and uses its own solver.
    """
    inverse = jax.lax.platform_dependent(matrix, cuda=jnp.linalg.inv, rocm=jnp.linalg.inv, default=_eliminate)
    # One Newton step keeps P orthogonal to a few units of rounding when S is large.
    residual = _identity_like(matrix) - jnp.matmul(matrix, inverse, precision=EXACT)
    return inverse + jnp.matmul(inverse, residual, precision=EXACT)


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(primals[0])
    return inverse, -jnp.matmul(jnp.matmul(inverse, tangents[0], precision=EXACT), inverse, precision=EXACT)


def _eliminate(matrix: Array) -> Array:
    """Gauss-Jordan elimination in place. The symmetric part is I, so every pivot is at least 1."""
    index = jnp.arange(matrix.shape[-1]).reshape(*[1] * (matrix.ndim - 1), -1)

    def clear_column(k: Array, a: Array) -> Array:
        row = jax.lax.dynamic_slice_in_dim(a, k, 1, axis=-2)
        column = jax.lax.dynamic_slice_in_dim(a, k, 1, axis=-1)
        pivot = jax.lax.dynamic_slice_in_dim(row, k, 1, axis=-1)
        in_column = index == k
        row = jnp.where(in_column, 1, row) / pivot
        return jnp.where(in_column.mT, row, jnp.where(in_column, 0, a) - column * row)

    return jax.lax.fori_loop(0, matrix.shape[-1], clear_column, matrix)
