"""Orthogonal matrices: from skew-symmetric ones by the Cayley transform or the exponential, or from reflections."""

import functools
import math
import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Integer, Real

from rpe_jax._errors import UsageError, require_seed
from rpe_jax.functional._cpu import invert
from rpe_jax.functional.precision import EXACT, at_least_float32, floating, nan_unless
from rpe_jax.functional.sharding import identity_like

_MOST_SQUARINGS = 20

_times = functools.partial(jnp.matmul, precision=EXACT)


def skew_size(dim: int, fraction: float = 1.0) -> int:
    """The number of free entries: floor(fraction * dim (dim - 1) / 2)."""
    if not isinstance(dim, numbers.Integral) or dim < 1:
        raise UsageError(f"dim must be a whole number, at least 1 and static under jit, got {dim}.")
    if not 0.0 <= fraction <= 1.0:
        raise UsageError(f"fraction must be between 0 and 1, got {fraction}. To keep 10% of the entries, pass 0.1.")
    # In binary floating point 0.41 * 300 is 122.99..., so recover the ratio that the caller meant.
    return math.floor(Fraction(float(fraction)).limit_denominator(10**9) * (dim * (dim - 1) // 2))


def build_skew_symmetric(params: Real[ArrayLike, "*batch entries"], dim: int) -> Real[Array, "*batch dim dim"]:
    """Fill the upper triangle U row by row, and return S = U - U^T.

    Example:
        >>> build_skew_symmetric(jnp.array([1, 2, 3]), 3).tolist()
        [[0, 1, 2], [-1, 0, 3], [-2, -3, 0]]
    """
    skew_size(dim)
    return build_sparse_skew_symmetric(params, dim, np.stack(np.triu_indices(dim, 1), axis=-1))


def make_sparse_mask(dim: int, fraction: float, *, seed: int = 0) -> Int[np.ndarray, "entries 2"]:
    """Draw floor(fraction * dim (dim - 1) / 2) distinct (row, column) pairs with row < column.

    The pairs come in row order, so `fraction=1` is the order of `build_skew_symmetric`. For one seed, a
    smaller fraction gives a subset of a larger one. The result is a NumPy constant, also under `jit`.

    Example:
        >>> make_sparse_mask(8, 0.25).shape
        (7, 2)
    """
    count = skew_size(dim, fraction)
    require_seed(seed)
    pairs = np.stack(np.triu_indices(dim, 1), axis=-1).astype(np.int32)
    # Stored models rebuild their mask from the seed. NumPy has frozen RandomState's stream, not Generator's.
    return pairs[np.sort(np.random.RandomState(seed).permutation(len(pairs))[:count])]


def build_sparse_skew_symmetric(
    params: Real[ArrayLike, "*batch entries"], dim: int, indices: Integer[ArrayLike, "entries 2"]
) -> Real[Array, "*batch dim dim"]:
    """Put `params` at `indices`, their negatives at the mirrored places, and zero elsewhere.

    Example:
        >>> build_sparse_skew_symmetric(jnp.array([5]), 3, jnp.array([[0, 2]])).tolist()
        [[0, 0, 5], [0, 0, 0], [-5, 0, 0]]
    """
    params = jnp.asarray(params)
    pairs: Any = indices if isinstance(indices, Tracer) else np.asarray(indices)
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not jnp.issubdtype(pairs.dtype, jnp.integer):
        raise UsageError(f"indices must be integers of shape [entries, 2], got {pairs.dtype}{list(pairs.shape)}.")
    if params.shape[-1:] != pairs.shape[:1]:
        raise UsageError(
            f"This {dim} x {dim} skew-symmetric matrix has {pairs.shape[0]} free entries, so params must have "
            f"shape [..., {pairs.shape[0]}], got {list(params.shape)}."
        )
    known = isinstance(pairs, np.ndarray)
    xp: Any = np if known else jnp
    rows, columns = xp.asarray(pairs).astype(int).T
    places = rows * dim + columns
    valid = ((rows >= 0) & (rows < columns) & (columns < dim)).all() & (xp.diff(xp.sort(places)) > 0).all()
    if not known:
        params = nan_unless(valid, params)  # JAX would drop a bad index silently
    elif not valid:
        raise UsageError(f"indices must be distinct pairs with 0 <= row < column < {dim}, as make_sparse_mask gives.")
    flat = jnp.zeros((*params.shape[:-1], dim * dim), params.dtype).at[..., places].add(params)
    upper = flat.reshape(*params.shape[:-1], dim, dim)
    return upper - upper.mT


def cayley_transform(skew: Real[ArrayLike, "*batch dim dim"]) -> Float[Array, "*batch dim dim"]:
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
    if not isinstance(skew, Tracer):
        _require_skew(np.asarray(skew, np.float64))
    wide = at_least_float32(skew)
    identity = identity_like(wide)
    return (2 * _inverse(identity + wide) - identity).astype(skew.dtype)


def cayley_apply(
    skew: Real[ArrayLike, "*groups head_dim head_dim"], x: Real[ArrayLike, "*batch tokens heads head_dim"]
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


@jax.custom_jvp
@jax.jit  # or every eager call would compile the loop again
def _inverse(matrix: Array) -> Array:
    """Invert I + S."""
    inverse = invert(matrix)
    # One Newton step keeps P orthogonal to a few units of rounding when S is large.
    residual = identity_like(matrix) - _times(matrix, inverse)
    return inverse + _times(inverse, residual)


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(primals[0])
    return inverse, -_times(_times(inverse, tangents[0]), inverse)


def apply_basis(
    basis: Float[Array, "*groups dim dim"], x: Float[Array, "*batch channels"]
) -> Float[Array, "*batch channels"]:
    """Map each vector z to P z.

    P is `[head_dim, head_dim]` for all heads, `[groups, head_dim, head_dim]` for runs of adjacent heads, or
    `[heads * head_dim, heads * head_dim]` across the heads. A projection's kernel, seen as
    `[width, heads, head_dim]`, is a batch of such vectors: that is how P folds into it.
    """
    wide = at_least_float32(x)
    dim = basis.shape[-1]
    if basis.ndim == 2 and x.shape[-1:] == (dim,):
        return jnp.einsum("ij,...j->...i", basis, wide, precision=EXACT).astype(x.dtype)
    if basis.ndim == 2 and x.ndim >= 2 and x.shape[-2] * x.shape[-1] == dim:
        return apply_basis(basis, x.reshape(*x.shape[:-2], dim)).reshape(x.shape)
    if basis.ndim == 3 and x.ndim >= 2 and x.shape[-1] == dim and x.shape[-2] % len(basis) == 0:
        grouped = wide.reshape(*x.shape[:-2], len(basis), x.shape[-2] // len(basis), dim)
        return jnp.einsum("gij,...ghj->...ghi", basis, grouped, precision=EXACT).reshape(x.shape).astype(x.dtype)
    raise UsageError(
        f"A basis of shape {list(basis.shape)} does not fit vectors of shape {list(x.shape)}, whose last axes "
        "are [heads, head_dim]. Give one matrix for each head, or one for all."
    )


def reflection_product(normals: Float[Array, "*batch count dim"]) -> Float[Array, "*batch dim dim"]:
    """H(u_0) H(u_1) ..., where H(u) = I - 2 u u^T / |u|^2. A zero normal reflects nothing."""
    normals = at_least_float32(normals)
    squared = (normals**2).sum(axis=-1, keepdims=True)
    units = normals / jnp.sqrt(jnp.where(squared < 1e-30, 1, squared))

    def reflect(product: Array, unit: Array) -> tuple[Array, None]:
        row = unit[..., None, :]
        return product - 2 * (product * row).sum(axis=-1, keepdims=True) * row, None

    *batch, _, dim = normals.shape
    identity = jnp.broadcast_to(jnp.eye(dim, dtype=normals.dtype), (*batch, dim, dim))
    return jax.lax.scan(reflect, identity, jnp.moveaxis(units, -2, 0))[0]


def skew_exponential(skew: Float[Array, "*batch dim dim"]) -> Float[Array, "*batch dim dim"]:
    """exp(S) by scaling and squaring. `jax.scipy.linalg.expm` would call LAPACK, whose threads can deadlock XLA's.

    Each matrix is halved as often as its own norm needs. Past 2^20 radians, where float32 has almost no digits of
    an angle left, the result is NaN.
    """
    identity = identity_like(skew)
    # Eigenvalues come in conjugate pairs, so half the sum of squares bounds the largest angle's square.
    bound = jax.lax.stop_gradient((skew**2).sum(axis=(-2, -1), keepdims=True) / 2)
    squarings = jnp.ceil(jnp.log2(jnp.maximum(bound, 1)) / 2)
    small = skew * nan_unless(squarings <= _MOST_SQUARINGS, 0.5**squarings)

    def add_term(series: Array, order: Array) -> tuple[Array, None]:
        return identity + _times(small, series) / order, None

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def square(power: Array, done: Array) -> tuple[Array, None]:
        wanted = done < squarings
        return jax.lax.cond(wanted.any(), lambda p: jnp.where(wanted, _times(p, p), p), lambda p: p, power), None

    terms = 10 if skew.dtype == jnp.float32 else 18
    result, _ = jax.lax.scan(add_term, identity, jnp.arange(terms, 0, -1, dtype=skew.dtype))
    result, _ = jax.lax.scan(square, result, jnp.arange(_MOST_SQUARINGS, dtype=skew.dtype))
    for _ in range(2):  # each squaring doubles the drift from orthogonality; a Newton-Schulz step squares it away
        result = _times(result, 1.5 * identity - 0.5 * _times(result.mT, result))
    return result


def rotate_blocks(
    x: Float[Array, "*batch tokens heads head_dim"], skew: Float[Array, "*#batch tokens groups blocks side side"]
) -> Float[Array, "*batch tokens heads head_dim"]:
    """Multiply each run of `side` channels by the exponential of its matrix. A group is a run of adjacent heads."""
    groups, blocks, side, _ = skew.shape[-4:]
    # Under explicit mesh axes, a reshape may split or join only one axis.
    grouped = at_least_float32(x).reshape(*x.shape[:-2], groups, x.shape[-2] // groups, x.shape[-1])
    runs = grouped.reshape(*grouped.shape[:-1], blocks, side)
    rotated = jnp.einsum("...gbij,...ghbj->...ghbi", skew_exponential(skew), runs, precision=EXACT)
    return rotated.reshape(grouped.shape).reshape(x.shape).astype(x.dtype)
