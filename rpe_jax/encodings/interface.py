"""The base class of positional encodings, and the sizes that their parameters depend on."""

import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, Real

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax.encodings.spec import format_part
from rpe_jax.functional import PositionsLike, floating
from rpe_jax.functional.attention import BiasFunction, Implementation, MaskFunction, Options, PairRotation, front

Params = Any
Hook = Literal["embed", "rotate", "bias"]
HOOKS: tuple[Hook, ...] = ("embed", "rotate", "bias")
# The arrays of the hooks, for the subclasses' signatures.
Tokens = Float[Array, "*batch tokens width"]
Heads = Float[Array, "*batch tokens heads head_dim"]
Queries = Float[Array, "*batch queries heads head_dim"]
Bias = Float[Array, "*#batch heads queries keys"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dims:
    """The sizes of an attention layer and of its positions.

    As a pytree it has no leaves, so it can sit among an encoding's parameters without being trained.

    Attributes:
        num_heads: query heads.
        head_dim: channels in a head.
        coords: coordinates in a position.
        width: channels in a token. By default `num_heads * head_dim`.
        kv_heads: key and value heads, for grouped-query attention. By default `num_heads`.
        grid: the shape of the position grid, as in `Positions`. Only tables need it.
    """

    num_heads: int
    head_dim: int
    coords: int
    width: int
    kv_heads: int
    grid: tuple[int, ...] | None

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        coords: int | None = None,
        *,
        width: int | None = None,
        kv_heads: int | None = None,
        grid: tuple[int, ...] | None = None,
    ) -> None:
        """`coords` defaults to the number of the grid's axes, or to 1 without a grid."""
        self.__dict__.update(
            num_heads=num_heads,
            head_dim=head_dim,
            coords=(len(grid) if isinstance(grid, tuple | list) else 1) if coords is None else coords,
            width=num_heads * head_dim if width is None else width,
            kv_heads=num_heads if kv_heads is None else kv_heads,
            grid=grid,
        )
        normalise_fields(self)
        require_positive(self, "num_heads", "head_dim", "coords", "width", "kv_heads")
        if self.num_heads % self.kv_heads:
            raise UsageError(f"kv_heads={self.kv_heads} must divide num_heads={self.num_heads}.")
        if self.grid is not None and (len(self.grid) != self.coords or min(self.grid) < 1):
            raise UsageError(f"grid must hold {self.coords} positive sizes, one a coordinate, got {self.grid}.")


class Folded(NamedTuple):
    """An encoding taken apart: `encoding.rotate(params, P x, positions)` is the original's `rotate` of x."""

    basis: Array
    encoding: "Encoding"
    params: Params


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """Base class for positional encodings.

    An encoding is a frozen dataclass of options. Its parameters are separate pytrees of trainable floats. Each
    hook does nothing by default, so a subclass overrides only those that it needs.

    Example:
        >>> import jax, rpe_jax
        >>> enc = rpe_jax.encoding("cayley")
        >>> params = enc.init_attention(jax.random.key(0), Dims(num_heads=2, head_dim=8, coords=2))
        >>> enc.rotate(params, jax.numpy.ones((6, 2, 8)), rpe_jax.grid_positions(2, 3)).shape
        (6, 2, 8)
    """

    _name: ClassVar[str]
    _positive: ClassVar[tuple[str, ...]] = ()  # the options that must be above 0
    _reads_queries: ClassVar[bool] = False  # whether a chain must undo its rotation before it calls `bias`

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_positive(self, *self._positive)

    def __str__(self) -> str:
        """The spec that `rpe_jax.encoding` parses back into this encoding."""
        return self.spec()

    def spec(self, *, complete: bool = False) -> str:
        """The spec, with the options that differ from their defaults or, if `complete`, with all."""
        cls = type(self)
        options = {}
        for field in dataclasses.fields(self):
            if field.init and (complete or getattr(self, field.name) != field.default):
                options[field.name] = getattr(self, field.name)
        # An imported class keeps the name that the user gave it, which may be a re-export's.
        name = vars(self).get("_name") or vars(cls).get("_name") or f"{cls.__module__}:{cls.__qualname__}"
        return format_part(name, options)

    @property
    def hooks(self) -> frozenset[Hook]:
        """The places at which this encoding acts."""
        return frozenset(hook for hook in HOOKS if getattr(type(self), hook) is not getattr(Encoding, hook))

    @property
    def relative(self) -> bool:
        """Whether moving every position by one vector leaves all logits unchanged.

        This is a claim, which `check_encoding` tests. By default an encoding makes it unless it acts on the
        input tokens. A subclass may say otherwise with a plain `relative = False`.
        """
        return "embed" not in self.hooks

    @property
    def integer_positions(self) -> bool:
        """Whether positions must be whole numbers, prefix tokens' aside. `relative` then speaks of whole shifts."""
        return False

    @property
    def rotation_gain(self) -> float:
        """The factor by which `rotate` multiplies a head, or its rotated channels. YaRN and LongRoPE have one."""
        return 1.0

    @property
    def logit_scale(self) -> float | None:
        """The factor on q . k of a checkpoint that does not divide by sqrt(head_dim), or None."""
        return None

    @property
    def logit_softcap(self) -> float | None:
        """The bound c of a checkpoint whose scaled products s become c tanh(s / c), or None."""
        return None

    @property
    def _rescales_beyond(self) -> float | None:
        """The length beyond which the frequencies depend on the sequence's length, or None if they never do."""
        return None

    def _channel_gains(self, head_dim: int) -> Float[np.ndarray, " head_dim"]:
        """The factor by which `rotate` multiplies each channel of its result."""
        return np.full(head_dim, float(self.rotation_gain))

    def init_embedding(self, key: PRNGKeyArray, dims: Dims) -> Params:
        """The parameters of `embed`, made once a model."""
        return {}

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        """The parameters of `rotate`, `bias` and `basis`, made once a layer."""
        return {}

    def embed(
        self, params: Params, tokens: Float[Array, "*batch tokens width"], positions: PositionsLike
    ) -> Float[Array, "*batch tokens width"]:
        """Put position into the tokens, before the first block."""
        return tokens

    def rotate(
        self, params: Params, x: Float[Array, "*batch tokens heads head_dim"], positions: PositionsLike
    ) -> Float[Array, "*batch tokens heads head_dim"]:
        """Encode queries or keys, P included. Each token is encoded alone, so cached keys stay valid.

        Only `dynamic` and `longrope` scaling without a `length` read the other tokens, for the largest position.
        """
        return x

    def bias(
        self,
        params: Params,
        q: Float[Array, "*batch queries heads head_dim"],
        query_positions: PositionsLike,
        key_positions: PositionsLike,
    ) -> Float[Array, "*#batch #heads queries keys"] | None:
        """The term to add to the logits after their division by sqrt(head_dim), or None.

        `q` is what `rotate` returned.
        """
        return None

    def attend(
        self,
        params: Params,
        q: Real[ArrayLike, "*batch queries heads head_dim"],
        k: Real[ArrayLike, "*batch keys kv_heads head_dim"],
        v: Real[ArrayLike, "*batch keys kv_heads value_dim"],
        positions: PositionsLike,
        *,
        key_positions: PositionsLike | None = None,
        mask: ArrayLike | None = None,
        causal: bool = False,
        query_offset: ArrayLike | None = None,
        window: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        mask_fn: MaskFunction | None = None,
        radius: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        softcap: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        dropout_rate: ArrayLike | None = None,
        dropout_key: Array | None = None,
        return_lse: bool = False,
        keys_rotated: bool = False,
        head_axis: Hashable | None = None,
        sequence_axis: Hashable | None = None,
        implementation: Implementation | None = None,
    ) -> Any:
        """Rotate the queries and keys, add the bias, and attend.

        Args:
            params: what `init_attention` returned.
            q: the queries, before their rotation.
            k: the keys. They may have fewer heads than the queries, and another number of tokens.
            v: a value for each key.
            positions: of the queries, and of the keys unless `key_positions` is given.
            key_positions: of the keys.
            mask: `[*batch, keys]`, True at real keys. What a masked key or its value holds does not matter.
            causal: query i sees only the keys up to the index i + `query_offset`.
            query_offset: the index among the keys of the first query, by default keys - queries. It may be traced.
            window: a query sees only the keys fewer than this many indices from its own. It may be traced.
            segments: `[*batch, keys]` integers, for packed sequences. A query sees only the keys with the number
                that stands at its own index.
            mask_fn: `mask_fn(query_index, key_index)`, on integer arrays that broadcast, is True where the key is
                seen. The query's index includes `query_offset`.
            radius: a query sees only the keys whose position is within this Euclidean distance of its own, the
                bound included. Prefix tokens see, and are seen by, all.
            scale: multiplies q . k, before the bias. The default is `logit_scale` or else 1 / sqrt(head_dim).
            softcap: the scaled product s becomes `softcap * tanh(s / softcap)`, before the bias. The default is
                `logit_softcap`, and `math.inf` means no cap.
            sinks: `[heads]` logits that join each softmax and have no value.
            dropout_rate: the share of the weights that are dropped. The others are scaled up.
            dropout_key: the random key for that.
            return_lse: also return the log-sum-exp of each query's logits, sinks included, `[*batch, queries, heads]`.
            keys_rotated: `k` comes from a KV cache, and has been through `rotate`.
            head_axis: inside `shard_map`, the mesh axis over which the heads are split. `params` are the whole layer's.
            sequence_axis: inside `shard_map`, the mesh axis over which the tokens, their positions, `mask` and
                `segments` are split, for ring attention. Indices count over the whole sequence.
            implementation: "plain" holds all the logits, "tiled" needs memory that is linear in the tokens, "native"
                is our CPU kernel, "cudnn" needs an NVIDIA GPU and half precision, and "splash" is for TPUs.
                None chooses among the first four.

        Returns:
            The weighted means of the values, `[*batch, queries, heads, value_dim]`, in the dtype of `q`. A query that
            sees no key gives zeros, and a log-sum-exp of minus infinity.

        Example:
            >>> import jax, rpe_jax
            >>> enc = rpe_jax.encoding("rope+alibi")
            >>> params = enc.init_attention(jax.random.key(0), Dims(num_heads=2, head_dim=8))
            >>> x = jax.numpy.ones((6, 2, 8))
            >>> enc.attend(params, x, x, x, jax.numpy.arange(6), causal=True).shape
            (6, 2, 8)
        """
        options = Options(
            key_positions=key_positions,
            mask=mask,
            causal=causal,
            query_offset=query_offset,
            window=window,
            segments=segments,
            mask_fn=mask_fn,
            radius=radius,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            dropout_rate=dropout_rate,
            dropout_key=dropout_key,
            return_lse=return_lse,
            keys_rotated=keys_rotated,
            head_axis=head_axis,
            sequence_axis=sequence_axis,
            implementation=implementation,
        )
        q = floating(q)
        output, lse = front.attend(self, front.Inputs(params, q, k, v, positions, options))
        if return_lse:
            return output.astype(q.dtype), lse
        return output.astype(q.dtype)

    def _pair_rotation(self, params: Params, shape: tuple[int, ...], positions: PositionsLike) -> PairRotation | None:
        """What `rotate` does to an array of this shape, in a form that a kernel can fuse, or None."""
        return None

    def _bias_functions(self, params: Params) -> list[BiasFunction]:
        """Pytrees whose results add up to that of `bias`."""
        return [jax.tree_util.Partial(self.bias, params)]

    def _kv_heads(self, params: Params) -> int | None:
        """The number of key heads that these parameters were made for, if they say."""
        nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Dims))
        return next((node.kv_heads for node in nodes if isinstance(node, Dims)), None)

    def basis(self, params: Params) -> Float[Array, "*heads dim dim"] | None:
        """The orthogonal matrix P that `rotate` applies first, or None if there is none."""
        return None

    def fold(self, params: Params) -> Folded | None:
        """Separate P from the rest, for a layer that multiplies it into its query and key weights.

        None means that there is nothing to fold, and the layer calls `rotate` as usual.
        """
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoEncoding(Encoding):
    """No position at all: attention is then permutation-equivariant.

    Attributes:
        attention_scale: multiplies q . k in place of 1 / sqrt(head_dim).
    """

    _name = "none"
    _positive = ("attention_scale",)

    attention_scale: float | None = None

    def spec(self, *, complete: bool = False) -> str:
        return super().spec()  # stored runs and reports know plain `none` by this one spelling

    @property
    def logit_scale(self) -> float | None:
        return self.attention_scale
