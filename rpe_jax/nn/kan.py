"""Kolmogorov-Arnold layers: a learned function on every edge, computed as one matrix product over a basis.

The bases are B-splines, sines, and the group-rational functions of Yang and Wang, arXiv 2409.10594.
"""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError, require_at_least, require_at_most
from rpe_jax._fields import checked_value
from rpe_jax.functional import Form, at_least_float32, rational, require_groups, require_order
from rpe_jax.functional._cpu import sine
from rpe_jax.nn.layers import Dense, as_rows, product, uniform

Basis = Literal["spline", "sine"]

_MOST_INTERVALS = 10_000
_MOST_ORDER = 32  # each order adds operations to the compiled program
Share = Literal["numerator", "denominator", "none"]
Start = Literal["identity", "swish", "gelu", "normal"]
WeightInit = Literal["variance-preserving", "truncated-normal"]


class Knots(nnx.Variable):
    """Each input's own knots. They are not trained."""


class KANLinear(nnx.Module):
    """y_o = sum_i W[i, o] silu(x_i) + s[i, o] sum_j c[j, i, o] B_j(x_i), with B-splines B.

    Args:
        in_features: channels in.
        out_features: channels out.
        grid_size: intervals between the knots inside `grid_range`.
        spline_order: the splines' degree.
        grid_range: where the splines sum to 1. They fade over `spline_order` more intervals, and SiLU remains.
        dtype: of the matrix products.

    Example:
        >>> KANLinear(3, 2, rngs=nnx.Rngs(0)).coefficients.shape
        (8, 3, 2)

    Source: Liu et al., KAN, arXiv 2404.19756.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        grid_size: int = 5,
        spline_order: int = 3,
        grid_range: tuple[float, float] = (-1.0, 1.0),
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_at_least(1, in_features=in_features, out_features=out_features)
        require_at_least(1, grid_size=grid_size, spline_order=spline_order)
        require_at_most(_MOST_INTERVALS, grid_size=grid_size)
        require_at_most(_MOST_ORDER, spline_order=spline_order)
        if not grid_range[0] < grid_range[1]:
            raise UsageError(f"grid_range must be (low, high) with low below high, got {grid_range}.")
        self.grid_size, self.spline_order, self.grid_range = grid_size, spline_order, tuple(grid_range)
        self.dtype, self.knots = dtype, nnx.data(None)
        edges = (in_features, out_features)
        self.kernel = nnx.Param(uniform(rngs, edges, in_features**-0.5))
        self.scale = nnx.Param(uniform(rngs, edges, in_features**-0.5))
        # The smallest coefficients whose curve passes through small random values at the knots in the range.
        knots = uniform_knots(grid_size, spline_order, grid_range)
        with jax.ensure_compile_time_eval():
            inside = jnp.asarray(knots[spline_order:-spline_order, None])
            interpolate = np.linalg.pinv(np.asarray(uniform_spline_basis(inside, knots, spline_order)))
        values = uniform(rngs, (grid_size + 1, *edges), 0.05 / grid_size)
        self.coefficients = nnx.Param(jnp.tensordot(interpolate.astype(np.float32), values, 1))

    def __call__(self, x: Float[ArrayLike, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        kernel = self.kernel[...]
        rows = at_least_float32(as_rows(x, len(kernel)))
        splines = (self.coefficients[...] * self.scale[...][None]).reshape(-1, kernel.shape[1])
        y = product(jax.nn.silu(rows), kernel, self.dtype)
        y += product(self._bases(rows), splines, self.dtype)
        return y.reshape(*jnp.shape(x)[:-1], kernel.shape[1])

    def _bases(self, rows: Array) -> Array:
        if self.knots is not None:
            return spline_basis(rows, self.knots[...], self.spline_order).reshape(len(rows), -1)
        knots = uniform_knots(self.grid_size, self.spline_order, self.grid_range)  # pyright: ignore
        return uniform_spline_basis(rows, knots, self.spline_order)

    def update_grid(self, x: Float[ArrayLike, "*batch inputs"]) -> None:
        """Move each input's knots to the quantiles of a sample, and refit the curves. Call it outside `jit`."""
        rows, order = at_least_float32(as_rows(x, self.kernel.shape[0])), self.spline_order
        if len(rows) < self.coefficients.shape[0] or not jnp.isfinite(rows).all():
            raise UsageError(f"A grid update needs at least {self.coefficients.shape[0]} samples, all finite.")

        def bases() -> np.ndarray:
            return np.asarray(self._bases(rows), np.float64).reshape(len(rows), -1, rows.shape[1]).transpose(2, 0, 1)

        sample, old = np.asarray(rows, np.float64), bases()
        even = np.linspace(sample.min(axis=0) - 0.01, sample.max(axis=0) + 0.01, self.grid_size + 1)
        inner = 0.98 * np.quantile(sample, np.linspace(0, 1, self.grid_size + 1), axis=0) + 0.02 * even
        beyond = np.outer(np.arange(1, order + 1), even[1] - even[0])
        self.knots = Knots(jnp.asarray(np.vstack([inner[:1] - beyond[::-1], inner, inner[-1:] + beyond]), rows.dtype))
        refit = np.linalg.pinv(bases(), 1e-6) @ old  # for each input
        self.coefficients[...] = jnp.einsum("inj,jio->nio", refit.astype(rows.dtype), self.coefficients[...])

    def penalty(self) -> Float[Array, ""]:
        """A loss term that favours few active edges: the sum of their mean |c|, plus the entropy of their shares."""
        sizes = jnp.abs(self.coefficients[...]).mean(axis=0)
        shares = jnp.maximum(sizes / jnp.maximum(sizes.sum(), 1e-12), 1e-12)
        return sizes.sum() + jax.scipy.special.entr(shares).sum()


class SineKAN(nnx.Module):
    """y_o = sum over i and g of A[g, i, o] sin(w_g x_i + phase[g, i]) + b_o. The phases are fixed.

    Args:
        in_features: channels in.
        out_features: channels out.
        grid_size: sines for each input.
        first: start as a network's first layer does, with the frequencies 1, 2, ... rather than below 1.
        dtype: of the matrix product.

    Example:
        >>> SineKAN(3, 2, rngs=nnx.Rngs(0))(jnp.ones((5, 3))).shape
        (5, 2)

    Source: Reinhardt et al., SineKAN, arXiv 2407.04149.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        grid_size: int = 8,
        first: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        require_at_least(1, in_features=in_features, out_features=out_features, grid_size=grid_size)
        require_at_most(_MOST_INTERVALS, grid_size=grid_size)
        self.in_features, self.grid_size, self.dtype = in_features, grid_size, dtype
        steps, edges = jnp.arange(1, grid_size + 1, dtype=jnp.float32), (in_features, out_features)
        draws = 0.4 * jax.random.normal(rngs.params(), edges, jnp.float32) if first else uniform(rngs, edges, 1)
        self.kernel = nnx.Param((draws[None] / (out_features * steps[:, None, None])).reshape(-1, out_features))
        self.frequencies = nnx.Param(steps if first else steps / (grid_size + 1))
        self.bias = nnx.Param(jnp.full(out_features, 1 / out_features, jnp.float32))

    def __call__(self, x: Float[ArrayLike, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        rows, size = at_least_float32(as_rows(x, self.in_features)), self.grid_size
        spread = math.prod(0.97241081 * j**-0.98844018 + 0.99944955 for j in range(1, size))
        phases = spread * np.add.outer(np.arange(1, size + 1) / (size + 1), np.linspace(0, np.pi, self.in_features))
        pairs = zip(self.frequencies[...], phases[:, None].astype(rows.dtype), strict=True)
        y = product(
            jnp.concatenate([sine(frequency * rows + phase) for frequency, phase in pairs], axis=1),
            self.kernel[...],
            self.dtype,
        )
        return (y + self.bias[...].astype(y.dtype)[None]).reshape(*jnp.shape(x)[:-1], y.shape[1])


def kan_layer(
    basis: Basis, inputs: int, outputs: int, dtype: DTypeLike | None, rngs: nnx.Rngs, **options: object
) -> KANLinear | SineKAN:
    """A mixer's layer with either basis. Options that are None keep the layer's defaults."""
    given: dict = {name: value for name, value in options.items() if value is not None}
    if basis == "sine" and (foreign := given.keys() - {"grid_size"}):
        raise UsageError(f"{min(foreign)} applies to splines, not to basis=sine. Leave it out.")
    if basis not in ("spline", "sine"):
        raise UsageError(f"basis must be spline or sine, got {basis!r}.")
    return (SineKAN if basis == "sine" else KANLinear)(inputs, outputs, dtype=dtype, rngs=rngs, **given)


def uniform_knots(grid_size: int, order: int, grid_range: tuple[float, float]) -> Float[np.ndarray, " knots"]:
    """`grid_size` equal intervals over the range, and `order` more beyond each end."""
    low, high = grid_range
    return low + (high - low) / grid_size * np.arange(-order, grid_size + order + 1)


def spline_basis(
    x: Float[Array, "rows channels"], knots: Float[Array, " knots #channels"], order: int
) -> Float[Array, "rows bases channels"]:
    """The B-splines of this degree on increasing knots, by the Cox-de Boor recursion. They vanish outside the knots."""
    x, t = x[:, None], knots[None].astype(x.dtype)
    bases = ((x >= t[:, :-1]) & (x < t[:, 1:])).astype(x.dtype)
    for p in range(1, order + 1):
        rising = (x - t[:, : -p - 1]) / (t[:, p:-1] - t[:, : -p - 1])
        falling = (t[:, p + 1 :] - x) / (t[:, p + 1 :] - t[:, 1:-p])
        bases = rising * bases[:, :-1] + falling * bases[:, 1:]
    return bases


def uniform_spline_basis(
    x: Float[Array, "rows channels"], knots: Float[np.ndarray, " knots"], order: int
) -> Float[Array, "rows features"]:
    """`spline_basis` for evenly spaced knots that all channels share, with the bases side by side."""
    if order != 3:
        return spline_basis(x, jnp.asarray(knots)[:, None], order).reshape(len(x), -1)
    # On the CPU, joining separate arrays is twice as fast as reshaping one that was broadcast.
    density = 1 / float(knots[1] - knots[0])
    return jnp.concatenate([_cubic(x * density - centre * density) for centre in knots[2:-2].tolist()], axis=1)


def _pieces(u: Array) -> tuple[Array, Array]:
    return jnp.maximum(2 - jnp.abs(u), 0), jnp.maximum(1 - jnp.abs(u), 0)


@jax.custom_jvp
def _cubic(u: Array) -> Array:
    """The cubic B-spline on the knots -2 to 2."""
    outer, inner = _pieces(u)
    return (outer**3 - 4 * inner**3) * (1 / 6)


@_cubic.defjvp
def _cubic_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    outer, inner = _pieces(primals[0])
    return _cubic(primals[0]), tangents[0] * jnp.copysign(0.5 * outer**2 - 2 * inner**2, -primals[0])


class RationalFunction(nnx.Module):
    """A learned activation function P(x) / Q(x) for each group of neighbouring channels.

    Args:
        groups: how many functions. It must divide the input's width.
        order: the degrees of P and Q.
        denominator: "abs_sum" is the paper's Q, and "sum_abs" that of its official kernels; see `rational`.
        share: which polynomial is the same in all groups.
        init: the function to start as, fitted between -3 and 3, or "normal" for standard normal coefficients.
        rngs: needed only for "normal".

    Example:
        >>> RationalFunction(groups=2)(jnp.array([-2.0, 5.0])).tolist()
        [-2.0, 5.0]
    """

    def __init__(
        self,
        groups: int = 8,
        order: tuple[int, int] = (5, 4),
        *,
        denominator: Form = "abs_sum",
        share: Share = "numerator",
        init: Start = "identity",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.groups = checked_value("groups", groups, int)
        self.form = checked_value("denominator", denominator, Form)
        m, n = checked_value("order", order, tuple[int, int])
        require_at_least(1, groups=groups)
        require_order((m, n))
        share, init = checked_value("share", share, Share), checked_value("init", init, Start)
        shapes = (1 if share == "numerator" else groups, m + 1), (1 if share == "denominator" else groups, n)
        if init != "normal":
            a, b = map(np.broadcast_to, fitted_coefficients(init, m, n), shapes)
        elif rngs is None:
            raise UsageError("init='normal' draws the coefficients, so it needs rngs.")
        else:
            a, b = (jax.random.normal(rngs.params(), shape) for shape in shapes)
        self.numerator, self.denominator = (nnx.Param(jnp.array(each, jnp.float32)) for each in (a, b))

    def __call__(self, x: Float[ArrayLike, "*batch channels"]) -> Float[Array, "*batch channels"]:
        return rational(x, self.numerator[...], self.denominator[...], form=self.form)

    def gain(self) -> Float[Array, " groups"]:
        """1 / E[F(z)²] for a standard normal z, from each group's present coefficients."""
        return _gain(self.numerator[...], self.denominator[...], self.form)

    def penalty(self) -> Float[Array, ""]:
        """The sum of the squared coefficients. A shared one counts once."""
        return jnp.square(self.numerator[...]).sum() + jnp.square(self.denominator[...]).sum()


@functools.partial(jax.jit, static_argnums=2)
def _gain(numerator: Array, denominator: Array, form: Form) -> Float[Array, " groups"]:
    """1 / E[F(z)²] of each group for a standard normal z. An even grid, unlike Gauss's, copes with the kinks of Q."""
    z = np.linspace(-10, 10, 2001, dtype=np.float32)[:, None]
    weights = np.exp(-(z**2) / 2)
    values = rational(z.repeat(max(len(numerator), len(denominator)), axis=1), numerator, denominator, form=form)
    return weights.sum() / (weights * values**2).sum(axis=0)


class GRKAN(nnx.Module):
    """A group-rational Kolmogorov-Arnold layer: a `RationalFunction`, then a dense layer.

    Args:
        in_features: input channels, which `groups` must divide.
        out_features: output channels.
        groups: like `order`, `denominator`, `share` and `init`, as for `RationalFunction`.
        weight_init: "variance-preserving" draws weights of variance gain / in_features, as the paper says.
            "truncated-normal" has the deviation 0.02, as its official code ends up with.
        dtype: of the matrix product.

    Example:
        >>> GRKAN(16, 4, init="swish", rngs=nnx.Rngs(0))(jnp.ones((2, 16))).shape
        (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        groups: int = 8,
        order: tuple[int, int] = (5, 4),
        denominator: Form = "abs_sum",
        share: Share = "numerator",
        init: Start = "identity",
        weight_init: WeightInit = "variance-preserving",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"in_features": in_features, "out_features": out_features}
        require_at_least(1, **{name: checked_value(name, size, int) for name, size in sizes.items()})
        self.function = RationalFunction(groups, order, denominator=denominator, share=share, init=init, rngs=rngs)
        require_groups(in_features, groups)
        # One draw, as for an MLP's layer, so that a seed gives a KAT and a ViT the same other weights.
        key, shape = rngs.params(), (in_features, out_features)
        self.dense = Dense(in_features, out_features, dtype=dtype, rngs=nnx.Rngs(key))
        if checked_value("weight_init", weight_init, WeightInit) == "truncated-normal":
            self.dense.kernel[...] = jax.nn.initializers.truncated_normal(0.02)(key, shape, jnp.float32)
        else:
            deviation = jnp.sqrt(self.function.gain() / in_features).repeat(in_features // groups)
            self.dense.kernel[...] = deviation[:, None] * jax.random.normal(key, shape, jnp.float32)

    def __call__(self, x: Float[Array, "*batch in_features"]) -> Float[Array, "*batch out_features"]:
        return self.dense(self.function(x))


def rational_functions(model: nnx.Module) -> list[RationalFunction]:
    """Every one in the model."""
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, RationalFunction)]


@functools.cache
def fitted_coefficients(target: str, m: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares fit between -3 and 3. Degrees above (5, 4) start at 0.

    Only Q's even powers are used, with no negative coefficient, so the fit holds under both forms of Q.
    """
    a, b = np.zeros(m + 1), np.zeros(n)
    if target == "identity":
        a[1] = 1
        return a, b
    from scipy import optimize, special

    x = np.linspace(-3, 3, 1001)
    y = x * (special.expit(x) if target == "swish" else special.ndtr(x))
    powers, even = np.vander(x, min(m, 5) + 1, increasing=True), np.arange(2, min(n, 4) + 1, 2)

    def misfit(even_b: np.ndarray) -> np.ndarray:
        """For a given Q, the best P is a linear problem."""
        design = powers / (1 + x[:, None] ** even @ even_b)[:, None]
        a[: powers.shape[1]], b[even - 1] = np.linalg.lstsq(design, y)[0], even_b
        return design @ a[: powers.shape[1]] - y

    best = 0.3**even
    if even.size:
        best = optimize.least_squares(misfit, best, bounds=(0, np.inf), method="dogbox", gtol=1e-15).x
    misfit(best)
    return a.round(9), b.round(9)
