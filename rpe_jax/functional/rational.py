"""Rational functions without poles, one for each group of channels."""

import functools
from typing import Literal, get_args

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from rpe_jax._errors import UsageError, require_at_most, require_choice
from rpe_jax.functional._cpu import column_sums
from rpe_jax.functional.linear_map import with_gradient
from rpe_jax.functional.precision import at_least_float32

Form = Literal["abs_sum", "sum_abs"]


def rational(
    x: Real[ArrayLike, " *shape"],
    numerator: Real[ArrayLike, "*#groups m_plus_1"],
    denominator: Real[ArrayLike, "*#groups n"],
    *,
    form: Form = "abs_sum",
) -> Float[Array, " *shape"]:
    """P(x) / Q(x) by Horner's rule, in float32 or wider. The result has the dtype of `x`.

    Args:
        x: its channels form groups of neighbours, one for each row of the coefficients.
        numerator: a_0 to a_m of P = a_0 + a_1 x + ... + a_m x^m. A single row serves all groups.
        denominator: b_1 to b_n, likewise.
        form: "abs_sum" is Q = 1 + |b_1 x + ... + b_n x^n|, and "sum_abs" is Q = 1 + |b_1 x| + ... + |b_n x^n|.
            The slope of an absolute value counts as 1 at 0, so a b that starts at 0 can learn.

    Example:
        >>> rational(jnp.array([3.0, 3.0]), jnp.array([[0.0, 1.0]]), jnp.array([[0.0], [1.0]])).tolist()
        [3.0, 0.75]
    """
    require_choice("form of the denominator", form, get_args(Form))
    x, a, b = jnp.asarray(x), jnp.atleast_2d(jnp.asarray(numerator)), jnp.atleast_2d(jnp.asarray(denominator))
    if a.ndim != 2 or b.ndim != 2 or 0 in (len(a), len(b)) or len({len(a), len(b)} - {1}) > 1:
        raise UsageError(
            "numerator and denominator must each have one row, or one for each group; got the shapes "
            f"{list(a.shape)} and {list(b.shape)}."
        )
    require_order((a.shape[1] - 1, b.shape[1]))
    channels = x.shape[-1] if x.ndim else 1
    require_groups(channels, max(len(a), len(b)))
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
    wide = jnp.result_type(x, a, b, jnp.float32)
    a, b = (jnp.repeat(each.astype(wide), channels // len(each), axis=0).T for each in (a, b))
    if form == "sum_abs":
        b = b * _sign(b)
    function = with_gradient(functools.partial(_rational, form), functools.partial(_backward, form))
    return function(x.reshape(-1, channels), a, b).reshape(x.shape)


def require_order(order: tuple[int, int]) -> None:
    if min(order) < 1:
        raise UsageError(f"Both degrees of a rational function's order must be at least 1, got {order}. Try (5, 4).")
    require_at_most(100, order=max(order))  # each degree adds operations to the compiled program


def require_groups(channels: int, groups: int, width: str = "width") -> None:
    if groups < 1 or channels % groups:
        fitting = [str(n) for n in range(1, min(channels, 16) + 1) if channels % n == 0]
        raise UsageError(
            f"groups={groups} must divide the {width} {channels}. Change that, or choose from: {', '.join(fitting)}. "
            f"In a model, name the channel mixer 'gr-kan(groups={fitting[-1]})'."
        )


def _sign(x: Array) -> Array:
    return jnp.where(x < 0, -1, 1).astype(x.dtype)


def _horner(x: Array, coefficients: list[Array]) -> Array:
    """The polynomial with these coefficients, the lowest first."""
    return functools.reduce(lambda total, each: total * x + each[None], coefficients[-2::-1], coefficients[-1][None])


def _slope(x: Array, coefficients: list[Array], lowest: int) -> Array:
    return _horner(x, [power * each for power, each in enumerate(coefficients, lowest) if power])


def _rational(form: Form, x: Array, a: Array, b: Array) -> Array:
    """For rows of channels, with a column of coefficients for each channel."""
    wide = at_least_float32(x)
    base = wide if form == "abs_sum" else jnp.abs(wide)
    return (_horner(wide, list(a)) / (1 + jnp.abs(base * _horner(base, list(b))))).astype(x.dtype)


def _backward(form: Form, saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, Array]:
    """Keeps only the input, where automatic differentiation would keep an array for each step of Horner's rule."""
    x, a, b = at_least_float32(saved[0]), list(saved[1]), list(saved[2])
    base = x if form == "abs_sum" else jnp.abs(x)
    inner = base * _horner(base, b)
    to_p = dy / (1 + jnp.abs(inner))
    to_inner = -to_p * _horner(x, a) * _sign(inner) / (1 + jnp.abs(inner))
    dx = to_p * _slope(x, a, 0) + to_inner * _slope(base, b, 1) * (1 if form == "abs_sum" else _sign(x))
    terms = [to_p * x**power for power in range(len(a))]
    terms += [to_inner * base**power for power in range(1, len(b) + 1)]
    sums = column_sums(terms)
    return dx.astype(dy.dtype), sums[: len(a)], sums[len(a) :]
