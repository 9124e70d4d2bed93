"""The options of the one model."""

import dataclasses
import math
from typing import Literal

import numpy as np

from rpe_jax._errors import UsageError, require_choice
from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax.encodings import Dims, Encoding, encoding
from rpe_jax.nn.block import require_rates
from rpe_jax.nn.channel_mixers import CHANNEL_MIXERS
from rpe_jax.nn.neighbourhood import require_constraint
from rpe_jax.nn.stems import patch_grid, small_patch_size
from rpe_jax.nn.token_mixers import TOKEN_MIXERS
from rpe_jax.nn.token_mixers.softmax import head_width


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that decides a model's shape and behaviour. The defaults are ViT-Tiny's sizes.

    Attributes:
        img_size: the side, or (height, width), of the training images. Other sizes work at call time.
        in_channels: channels in a pixel, or features in a token.
        num_classes: logits.
        stem: "patch" for images, or "tokens" for the caller's own tokens and positions.
        patch_size: the side of a patch. By default 16 or, for images under 96 pixels, a size that suits them.
        coords: coordinates in a position, for the "tokens" stem.
        grid: for the "tokens" stem, the shape of the grid that whole-number positions index. Tables need it.
        embed_dim: channels in a token.
        depth: blocks.
        num_heads: attention heads. By default heads are 32 channels wide, or 64 from a width of 192.
        mlp_ratio: the channel mixer's hidden width over `embed_dim`.
        token_mixer: the name of every block's token mixer, or a name for each block.
        channel_mixer: likewise for the channel mixers.
        pool: read the result from a "class" token, or from the "mean" of the tokens. By default a class token,
            unless attention is constrained.
        attention_radius: a token reads only those within this Euclidean distance. Between patches, distance is
            measured on the image's grid, whatever positions the encoding is given.
        attention_neighbours: a token reads only this many nearest, itself included, and any that tie with the last.
        encoding: a spec or an `Encoding`.
        share_encoding: whether all layers use one set of the encoding's parameters.
        positions: "grid" gives a patch (x, y); "raster" gives it one index, row by row.
        dropout: the rate on the embedded tokens, each mixer's output and the hidden channels.
        stochastic_depth: the rate at which an example skips a mixer of the last block. It rises evenly with depth.
        norm_epsilon: added to the variance in each norm.
        dtype: of the matrix products. Parameters, norms, angles and P stay in float32.
    """

    img_size: int | tuple[int, int] = 224
    in_channels: int = 3
    num_classes: int = 1000
    stem: Literal["patch", "tokens"] = "patch"
    patch_size: int = None  # pyright: ignore[reportAssignmentType] - chosen from img_size
    coords: int | None = None
    grid: tuple[int, ...] | None = None
    embed_dim: int = 192
    depth: int = 12
    num_heads: int | None = None
    mlp_ratio: float = 4.0
    token_mixer: str | tuple[str, ...] = "softmax"
    channel_mixer: str | tuple[str, ...] = "mlp"
    pool: Literal["class", "mean"] | None = None
    attention_radius: float | None = None
    attention_neighbours: int | None = None
    encoding: str | Encoding = "cayley"
    share_encoding: bool = False
    positions: Literal["grid", "raster"] = "grid"
    dropout: float = 0.0
    stochastic_depth: float = 0.0
    norm_epsilon: float = 1e-6
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type | np.dtype):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        choose_patch = self.patch_size is None
        object.__setattr__(self, "patch_size", 16 if choose_patch else self.patch_size)
        normalise_fields(self)
        if choose_patch and 0 < min(self.image_shape) < 96:
            object.__setattr__(self, "patch_size", small_patch_size(*self.image_shape))
        require_positive(self, "in_channels", "num_classes", "patch_size", "coords", "embed_dim", "depth")
        require_positive(self, "num_heads", "mlp_ratio", "norm_epsilon")
        require_rates(dropout=self.dropout, stochastic_depth=self.stochastic_depth)
        object.__setattr__(self, "encoding", encoding(self.encoding))
        if (self.stem == "tokens") != (self.coords is not None):
            raise UsageError("coords and stem='tokens' go together: patches have the coordinates of their grid.")
        if self.stem == "tokens" and self.positions == "raster":
            raise UsageError("positions='raster' numbers patches, but this model is given its tokens' positions.")
        if self.stem == "patch" and self.grid is not None:
            raise UsageError("grid is for stem='tokens'. The grid of patches follows from img_size and patch_size.")
        self._settle_pooling()
        self.dims  # noqa: B018 - checks the heads and the patch size
        needed = encoding(self.encoding).hooks - {"embed"}
        if unused := needed.difference(*(TOKEN_MIXERS[name].hooks for name, _ in self.blocks)):
            raise UsageError(
                f"The encoding {self.encoding} acts through {' and '.join(sorted(unused))}, which none of this "
                "model's token mixers has. Choose an encoding that acts on the input tokens."
            )

    def _settle_pooling(self) -> None:
        require_constraint(self.attention_radius, self.attention_neighbours)
        object.__setattr__(self, "pool", self.pool or ("mean" if self.constrained else "class"))
        if self.constrained and self.pool == "class":
            raise UsageError(
                "attention_radius and attention_neighbours need pool='mean': a class token would carry information "
                "between any two tokens. Leave pool out, or set it to mean."
            )
        if self.constrained and (free := [name for name, _ in self.blocks if not TOKEN_MIXERS[name].constrainable]):
            raise UsageError(
                f"The token mixer {free[0]} cannot keep to attention_radius or attention_neighbours. Leave them out."
            )

    @property
    def constrained(self) -> bool:
        """Whether attention is limited to a radius or to the nearest tokens."""
        return self.attention_radius is not None or self.attention_neighbours is not None

    @property
    def blocks(self) -> tuple[tuple[str, str], ...]:
        """The names of each block's token mixer and channel mixer."""
        columns = []
        for kind, names, table in (
            ("token mixer", self.token_mixer, TOKEN_MIXERS),
            ("channel mixer", self.channel_mixer, CHANNEL_MIXERS),
        ):
            columns.append((names,) * self.depth if isinstance(names, str) else names)
            if len(columns[-1]) != self.depth:
                raise UsageError(f"Name one {kind}, or one for each of the {self.depth} blocks; got {len(names)}.")
            for name in columns[-1]:
                require_choice(kind, name, table)
        return tuple(zip(*columns, strict=True))

    @property
    def image_shape(self) -> tuple[int, int]:
        """The (height, width) of the training images."""
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    @property
    def dims(self) -> Dims:
        """The sizes for which the encoding's parameters are made."""
        heads = self.num_heads or _default_heads(self.embed_dim)
        grid = self.grid
        if self.stem == "patch":
            grid = self.position_grid(patch_grid(*self.image_shape, self.patch_size))
        return Dims(heads, head_width(self.embed_dim, heads), self.coords, grid=grid)

    def position_grid(self, patches: tuple[int, ...]) -> tuple[int, ...]:
        """The grid that positions index, for these rows and columns of patches."""
        return patches if self.positions == "grid" else (math.prod(patches),)


def _default_heads(width: int) -> int:
    wanted = max(1, width // (64 if width >= 192 else 32))
    return next(heads for heads in range(wanted, 0, -1) if width % heads == 0)
