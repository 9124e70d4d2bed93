"""The rotation that every rotary encoding shares, its two channel layouts, and its form as two reflections."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real, Shaped

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.functional._cpu import broadcast_examples, cos_and_sin
from rpe_jax.functional.positions import PositionsLike, as_positions, axis_hint
from rpe_jax.functional.precision import at_least_float32, floating, widened_frequencies

Layout = Literal["interleaved", "half"]
LAYOUTS: tuple[Layout, ...] = ("interleaved", "half")
Frequencies = Real[ArrayLike, " pairs"] | Real[ArrayLike, "pairs coords"] | Real[ArrayLike, "groups pairs coords"]


def apply_rope(
    x: Real[ArrayLike, "*batch tokens heads head_dim"],
    positions: PositionsLike,
    frequencies: Frequencies,
    *,
    layout: Layout = "interleaved",
) -> Float[Array, "*batch tokens heads head_dim"]:
    """Rotate channel pair m of the token at position r by the angle `frequencies[m] . r`.

    Norms are kept, and the dot product of two results depends on their positions only through the difference.

    Args:
        x: queries or keys. Channels past `2 * pairs` are left as they are.
        positions: `[tokens]`, `[tokens, coords]` or `[*batch, tokens, coords]`, any real numbers.
        frequencies: radians a unit: `[pairs]`, `[pairs, coords]` or `[heads, pairs, coords]`. With fewer
            heads than `x` has, each serves a run of adjacent heads, as in grouped-query attention.
        layout: pair m is channels (2m, 2m + 1) if "interleaved", and (m, m + pairs) if "half".

    Example:
        >>> x = jnp.array([[[1.0, 0.0]]])
        >>> [round(float(v), 4) for v in apply_rope(x, jnp.array([0.5]), jnp.array([2.0]))[0, 0]]
        [0.5403, 0.8415]

    Source: Su et al., RoFormer, arXiv 2104.09864; Heo et al., arXiv 2403.13298.
    """
    require_choice("layout", layout, LAYOUTS)
    x = as_heads(x)
    return rotate_pairs(x, rotary_angles(x.shape, positions, frequencies), layout=layout)


def as_heads(x: ArrayLike) -> Float[Array, "*batch tokens heads head_dim"]:
    """Check that an array can be queries or keys."""
    x = floating(x)
    if x.ndim < 3:
        raise UsageError(
            f"Queries and keys must have shape [*batch, tokens, heads, head_dim], got {list(x.shape)}. "
            "For a single head, pass x[..., None, :]."
        )
    return x


def rotary_angles(
    shape: tuple[int, ...], positions: PositionsLike, frequencies: Frequencies
) -> Float[Array, "*#batch tokens #heads pairs"]:
    """The angle of every pair in an array of the given shape, with axes of size 1 where it is shared."""
    heads, head_dim = shape[-2:]
    values = as_positions(positions, shape[:-2]).values
    omega = widened_frequencies(frequencies)
    if omega.ndim not in (1, 2, 3):
        raise UsageError(
            f"frequencies must be [pairs], [pairs, coords] or [heads, pairs, coords], got {list(omega.shape)}."
        )
    omega = omega[None, :, None] if omega.ndim == 1 else omega[None] if omega.ndim == 2 else omega
    groups, pairs, coords = omega.shape
    if coords != values.shape[-1]:
        raise UsageError(
            f"The positions have {values.shape[-1]} coordinates, but the frequencies are for {coords}. "
            f"The last axes of the two must be equal.{axis_hint(values.shape, coords)}"
        )
    if 2 * pairs > head_dim:
        raise UsageError(f"{pairs} frequencies rotate {2 * pairs} channels, but a head has only {head_dim}.")
    if heads % groups:
        raise UsageError(f"The frequencies are for {groups} heads, but x has {heads}.")
    if groups > 1:
        omega = jnp.repeat(omega, heads // groups, axis=0)
    omega = omega.reshape(*[1] * (values.ndim - 1), *omega.shape)
    # Not a matrix product: an accelerator would round that, and coords is tiny.
    terms = [values[..., axis, None, None] * omega[..., axis] for axis in range(coords)]
    return sum(terms[1:], terms[0])


def rotate_pairs(
    x: Float[Array, "*batch channels"], angles: Float[Array, "*#batch pairs"], *, layout: Layout = "interleaved"
) -> Float[Array, "*batch channels"]:
    """Map each pair (a, b) to (a cos - b sin, a sin + b cos), and copy any further channels."""
    paired, rest = jnp.split(x, [2 * angles.shape[-1]], axis=-1)
    rotated = _rotate(at_least_float32(paired), angles, layout).astype(x.dtype)
    return jnp.concatenate([rotated, rest], axis=-1) if rest.shape[-1] else rotated


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rotate(x: Array, angles: Array, layout: Layout) -> Array:
    (a, b), (cos, sin) = _split(x, layout), cos_and_sin(angles)
    return _join(a * cos - b * sin, a * sin + b * cos, layout)


@_rotate.defjvp
def _rotate_jvp(layout: Layout, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Written in terms of the result, the angles' gradient takes two sums over the batch instead of four.
    (a, b), (cos, sin) = _split(primals[0], layout), cos_and_sin(primals[1])
    a, b = a * cos - b * sin, a * sin + b * cos
    da, db = _split(tangents[0], layout)
    dangles = broadcast_examples(tangents[1], a)
    return _join(a, b, layout), _join(da * cos - db * sin - b * dangles, da * sin + db * cos + a * dangles, layout)


def _split(x: Array, layout: Layout) -> tuple[Array, Array]:
    # The transpose of a split is one concatenation; that of two slices is two paddings and a sum.
    if layout == "half":
        a, b = jnp.split(x, 2, axis=-1)
        return a, b
    a, b = jnp.split(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2), 2, axis=-1)
    return a.squeeze(-1), b.squeeze(-1)


def _join(a: Array, b: Array, layout: Layout) -> Array:
    if layout == "half":
        return jnp.concatenate([a, b], axis=-1)
    return jnp.stack([a, b], axis=-1).reshape(*a.shape[:-1], 2 * a.shape[-1])


def convert_layout(
    x: Shaped[ArrayLike, "*shape"],
    *,
    source: Layout,
    target: Layout,
    head_dim: int | None = None,
    rotary_dim: int | None = None,
    axis: int = -1,
) -> Shaped[Array, "*shape"]:
    """Reorder each head's channels, so that rotating in the `target` layout gives the logits that `source` gave.

    To convert a checkpoint, convert the output axis of the query and key kernels, their biases, and any
    per-channel gains of a query or key norm. Values stay as they are.

    Args:
        x: queries, keys, or the weights that make them.
        source: the layout that `x` is in.
        target: the layout of the result.
        head_dim: the width of a head, if `axis` holds several side by side. By default the whole axis.
        rotary_dim: under partial rotation, the number of leading channels of a head that rotate.
        axis: the axis of channels. A PyTorch `Linear` weight has them on axis 0.

    Example:
        >>> convert_layout(jnp.arange(8), source="interleaved", target="half", head_dim=4).tolist()
        [0, 2, 1, 3, 4, 6, 5, 7]
    """
    require_choice("layout", source, LAYOUTS)
    require_choice("layout", target, LAYOUTS)
    x = jnp.asarray(x)
    if not -x.ndim <= axis < x.ndim:
        raise UsageError(f"An array of shape {list(x.shape)} has no axis {axis}.")
    channels = x.shape[axis]
    head_dim = channels if head_dim is None else head_dim
    if head_dim < 1 or channels % head_dim:
        raise UsageError(f"head_dim={head_dim} must divide the {channels} channels on axis {axis}.")
    width = head_dim if rotary_dim is None else rotary_dim
    if width % 2 or not 2 <= width <= head_dim:
        raise UsageError(f"rotary_dim must be even, and between 2 and the head width {head_dim}, got {width}.")
    if source == target:
        return x
    order = np.arange(channels).reshape(-1, head_dim)
    order[:, :width] = order[:, np.arange(width).reshape((-1, 2) if target == "half" else (2, -1)).T.ravel()]
    return jnp.take(x, order.ravel(), axis=axis, unique_indices=True)


def householder_2d(angle: Real[ArrayLike, " *batch"]) -> Float[Array, "*batch 2 2"]:
    """The reflection H(a) = I - 2 v v^T that reverses the unit vector v = (cos a, sin a).

    Example:
        >>> householder_2d(0.0).diagonal().tolist()
        [-1.0, 1.0]
    """
    angle = floating(angle)
    twice = 2 * at_least_float32(angle)
    cos, sin = jnp.cos(twice), jnp.sin(twice)
    return jnp.stack([-cos, -sin, -sin, cos], axis=-1).reshape(*angle.shape, 2, 2).astype(angle.dtype)


def apply_reflection_rope(
    x: Real[ArrayLike, "*batch tokens heads head_dim"],
    positions: PositionsLike,
    frequencies_1: Frequencies,
    frequencies_2: Frequencies,
    *,
    layout: Layout = "interleaved",
) -> Float[Array, "*batch tokens heads head_dim"]:
    """Reflect each pair by H(A . r) and then by H(B . r), where A and B are the two sets of frequencies.

    The two reflections are one rotation by 2 (B - A) . r, so this is computed as `apply_rope`, whose
    arguments it shares.

    Example:
        >>> x, one = jnp.array([[[1.0, 0.0]]]), jnp.ones(1)
        >>> [round(float(v), 4) for v in apply_reflection_rope(x, one, 0.2 * one, 0.5 * one)[0, 0]]
        [0.8253, 0.5646]
    """
    first, second = at_least_float32(frequencies_1), at_least_float32(frequencies_2)
    if first.shape != second.shape:
        raise UsageError(
            f"frequencies_1 and frequencies_2 must have one shape, got {list(first.shape)} and {list(second.shape)}."
        )
    return apply_rope(x, positions, 2 * (second - first), layout=layout)
