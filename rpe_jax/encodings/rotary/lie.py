"""Blocks of channels, rotated by the exponentials of learned generators: commuting in ComRoPE, and free in LieRE."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError, require_at_least
from rpe_jax.encodings.arguments import checked_heads, checked_positions, dims_of, frequency_parameter, own_key
from rpe_jax.encodings.interface import Dims, Encoding, Heads, Params
from rpe_jax.functional import EXACT, PositionsLike, build_skew_symmetric, rotate_blocks, skew_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComRoPE(Encoding):
    """Rotate block j of a head by exp(scale * (s_j . r) K_j), with learned K_j (Yu et al., arXiv 2506.03737).

    The parameter "generators" holds the entries above the diagonal of each head's skew-symmetric K_j.

    Attributes:
        form: "ld" (linearly dependent) learns each block's direction s_j, which the heads share. "ap" (axial
            partition) gives the blocks to the coordinates in turn.
        block: the channels in a block.
        scale: multiplies the coordinates. The paper's lie in [0, 1]; the default puts 16 patches there.
    """

    _name = "comrope"
    _positive = ("scale",)

    form: Literal["ld", "ap"] = "ld"
    block: int = 8
    scale: float = 0.0625

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, block=self.block)

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        blocks, left_over = divmod(dims.head_dim, self.block)
        if left_over:
            raise UsageError(f"comrope's block={self.block} must divide the head width, {dims.head_dim}. Set block.")
        if self.form == "ap" and blocks < dims.coords:
            raise UsageError(
                f"{self} needs a block for each of the {dims.coords} coordinates, but a head of {dims.head_dim} "
                f"channels has {blocks}. Use a smaller block, wider heads or form=ld."
            )
        generator_key, direction_key = jax.random.split(own_key(self, key))
        # The paper's K = M - M^T has standard normal M, so its entries have variance 2.
        generators = math.sqrt(2) * jax.random.normal(generator_key, (dims.kv_heads, blocks, skew_size(self.block)))
        params = {"dims": dims, "generators": generators}
        if self.form == "ld":
            params["directions"] = jax.random.normal(direction_key, (dims.coords, blocks))
        return params

    def rotate(self, params: Params, x: Heads, positions: PositionsLike) -> Heads:
        x = checked_heads(params, x)
        values = checked_positions(dims_of(params), positions, x.shape[:-2]).values
        generators = build_skew_symmetric(frequency_parameter(params, "generators"), self.block)
        amounts = jnp.matmul(self.scale * values, self._directions(params), precision=EXACT)
        generators = jnp.expand_dims(generators, range(amounts.ndim - 1))
        return rotate_blocks(x, amounts[..., None, :, None, None] * generators)

    def _directions(self, params: Params) -> Float[Array, "coords blocks"]:
        if self.form == "ld":
            return frequency_parameter(params, "directions")
        dims = dims_of(params)
        coordinate = np.arange(dims.head_dim // self.block) % dims.coords
        return jnp.asarray(np.eye(dims.coords)[:, coordinate])


@dataclasses.dataclass(frozen=True, kw_only=True)
class LieRE(Encoding):
    """Rotate by exp(scale * sum_a r_a A_a), with free skew-symmetric A_a (Ostmeier et al., arXiv 2406.10322).

    Norms are kept, but with several coordinates the A_a do not commute, and logits depend on absolute position.
    That makes it the negative control for tests of invariance.

    Attributes:
        block: the A_a are block diagonal, with blocks of this size. 2 gives RoPE-Mixed, which is relative.
        scale: multiplies the coordinates. The paper's lie in [0, 1]; the default puts 16 patches there.
    """

    _name = "liere"
    _positive = ("scale",)

    block: int = 8
    scale: float = 0.0625

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(2, block=self.block)

    @property
    def relative(self) -> bool:
        """Only blocks of 2 commute for any number of coordinates. With one coordinate, every size does."""
        return self.block == 2

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        if dims.head_dim % self.block:
            raise UsageError(f"liere's block={self.block} must divide the head width, {dims.head_dim}. Set block.")
        shape = (dims.coords, dims.kv_heads, dims.head_dim // self.block, skew_size(self.block))
        return {"dims": dims, "generators": jax.random.uniform(own_key(self, key), shape, maxval=2 * math.pi)}

    def rotate(self, params: Params, x: Heads, positions: PositionsLike) -> Heads:
        x, dims = checked_heads(params, x), dims_of(params)
        values = checked_positions(dims, positions, x.shape[:-2]).values
        generators = build_skew_symmetric(frequency_parameter(params, "generators"), self.block)
        return rotate_blocks(x, jnp.tensordot(self.scale * values, generators, 1, precision=EXACT))
