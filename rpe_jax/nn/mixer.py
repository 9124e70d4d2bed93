"""The interfaces of a block's two slots, and two helpers that their modules share."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rpe_jax.encodings import Dims, Hook
from rpe_jax.functional import PositionsLike
from rpe_jax.nn.context import Context, Cursor
from rpe_jax.nn.positional import PositionalModule

Method = TypeVar("Method", bound=Callable[..., Any])
ModuleType = TypeVar("ModuleType", bound=nnx.Module)
# The arrays of `mix` and `step`, for the subclasses' signatures.
Tokens = Float[Array, "batch tokens width"]
Kept = Float[Array, "batch keep width"]
OneToken = Float[Array, "batch 1 width"]


def replaced(module: ModuleType, **attributes: Any) -> ModuleType:
    """A shallow copy with new values for some existing attributes.

    Flax takes a shallow copy for its original, and refuses to assign to one that `jax.jit` or `jax.grad` closes
    over. The original does not change here, so that check is not needed.
    """
    view = copy.copy(module)
    vars(view).update(attributes)
    return view


def takes_empty_batch(method: Method) -> Method:
    """Let a layer's method answer an empty batch, by giving it an example of zeros and dropping its result."""

    @functools.wraps(method)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
        if not any(map(_is_empty, jax.tree.leaves((arguments, options)))):
            return method(self, *arguments, **options)
        filled_arguments, filled_options = jax.tree.map(_with_one_example, (arguments, options))
        return method(self, *filled_arguments, **filled_options)[:0]

    return cast(Method, wrapped)


def _is_empty(leaf: Any) -> bool:
    shape = getattr(leaf, "shape", ())
    return len(shape) >= 3 and shape[0] == 0


def _with_one_example(leaf: Any) -> Any:
    if getattr(leaf, "shape", ())[:1] != (0,):
        return leaf
    dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jnp.zeros((1, *leaf.shape[1:]), dtype)


class TokenMixer(nnx.Module):
    """Moves information between tokens.

    A block passes those of `embed_dim`, `num_heads`, `depth`, `positional`, `dtype` and `rngs` that the constructor
    has. Its other arguments are the options of its spec.

    Attributes:
        hooks: which of an encoding's `rotate` and `bias` take effect here.
        constrainable: whether it keeps to the context's neighbourhood.
        isotropic: whether a relative rotation stays relative here.
        non_causal_reason: why it cannot serve in a causal model, or None if it can. There it must keep to the context's
            `causal`, or take an option of that name, and have `empty_state` and `step`.
        causal_twin: the name of the mixer that takes its place in a causal model.
        positional: this layer's own encoding. If None, the context's shared one applies.
    """

    hooks: ClassVar[frozenset[Hook]] = frozenset()
    constrainable: ClassVar[bool] = False
    isotropic: ClassVar[bool] = True
    non_causal_reason: ClassVar[str | None] = "it has no causal form"
    causal_twin: ClassVar[str | None] = None
    positional: PositionalModule | None

    @takes_empty_batch
    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        positions: PositionsLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Float[Array, "batch tokens width"]:
        """Mix the tokens. `mask` is `[batch, tokens]`, and False at padding."""
        return self.mix(x, Context.of(x, positions, mask), x.shape[1])

    def mix(
        self, x: Float[Array, "batch tokens width"], context: Context, keep: int
    ) -> Float[Array, "batch keep width"]:
        """The outputs of the first `keep` tokens. Work for the others may be skipped."""
        raise NotImplementedError

    def empty_state(self, batch: int, capacity: int) -> Any:
        """Return the KV cache or recurrent state before the first of at most `capacity` tokens."""
        raise NotImplementedError

    def step(
        self, x: Float[Array, "batch 1 width"], state: Any, context: Context, cursor: Cursor
    ) -> tuple[Float[Array, "batch 1 width"], Any]:
        """Return the causal form's output for one more token, and the state with that token in it."""
        raise NotImplementedError

    def logits(
        self, x: Float[Array, "batch tokens width"], context: Context
    ) -> Float[Array, "batch heads tokens tokens"] | None:
        """For probes: the attention logits before any masking, or None if this mixer has no such matrix."""
        return None

    @classmethod
    def encoding_dims(cls, dims: Dims) -> Dims:
        """The sizes of this mixer's queries and keys, in a model with these."""
        return dims

    def accept(self, positional: PositionalModule) -> None:
        """Check an encoding that this layer is to use: its own, or one that layers share."""

    def with_basis(self, basis: Array) -> Self | None:
        """A copy whose weights also apply the basis P, or None if P cannot fold into this mixer."""
        return None


class ChannelMixer(nnx.Module):
    """Transforms each token's channels.

    A block passes those of `embed_dim`, `hidden_dim`, `dropout`, `dtype` and `rngs` that the constructor has. Its
    other arguments are the options of its spec.

    Attributes:
        tokenwise: whether a token's output depends on that token alone.
    """

    tokenwise: ClassVar[bool] = True

    def __init__(self) -> None:
        pass

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        """Transform the tokens, without dropout."""
        return self.mix(x, Context())

    def mix(self, x: Float[Array, "batch tokens width"], context: Context) -> Float[Array, "batch tokens width"]:
        """Transform the tokens."""
        raise NotImplementedError
