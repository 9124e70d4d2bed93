"""Moving channels between the two ways of pairing them."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Shaped

from rpe_jax._errors import UsageError, require_choice
from rpe_jax.functional.rotary import LAYOUTS, Layout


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
        rotary_dim: under partial rotation, the number of leading channels of a head that turn.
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
    turning = head_dim if rotary_dim is None else rotary_dim
    if turning % 2 or not 2 <= turning <= head_dim:
        raise UsageError(f"rotary_dim must be even, and between 2 and the head width {head_dim}, got {turning}.")
    if source == target:
        return x
    order = np.arange(channels).reshape(-1, head_dim)
    order[:, :turning] = order[:, np.arange(turning).reshape((-1, 2) if target == "half" else (2, -1)).T.ravel()]
    return jnp.take(x, order.ravel(), axis=axis, unique_indices=True)
