"""Which channels one basis P acts on: a head's, every head's alike, or the whole model's."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax.encodings.dims import Dims

Scope = Literal["head", "shared", "model"]


def basis_shape(scope: Scope, dims: Dims, rotary_dim: int) -> tuple[tuple[int, ...], int]:
    """The leading axes and the side of the matrices that are learned."""
    if scope != "model":
        return ((dims.kv_heads,) if scope == "head" else ()), rotary_dim
    if dims.kv_heads != dims.num_heads:
        raise UsageError(
            "A basis as wide as the model needs as many key heads as query heads, got "
            f"{dims.kv_heads} and {dims.num_heads}. With grouped-query heads use scope=head or scope=shared."
        )
    return (), dims.num_heads * rotary_dim


def pad_basis(basis: Float[Array, "*heads side side"], scope: Scope, dims: Dims) -> Float[Array, "*heads dim dim"]:
    """Extend P by the identity on the channels that partial rotation leaves out."""
    heads = dims.num_heads if scope == "model" else 1
    size = heads * dims.head_dim
    if basis.shape[-1] == size:
        return basis
    used = np.arange(size).reshape(heads, dims.head_dim)[:, : basis.shape[-1] // heads].ravel()
    identity = jnp.broadcast_to(jnp.eye(size, dtype=basis.dtype), (*basis.shape[:-2], size, size))
    return identity.at[..., used[:, None], used[None, :]].set(basis)
