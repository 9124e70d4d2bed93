"""Several encodings at once, each acting at its own place."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rpe_jax._errors import UsageError
from rpe_jax.encodings.biases import DistanceBias
from rpe_jax.encodings.interface import Dims, Encoding, Folded, Heads, Hook, NoEncoding, Params, Queries, Tokens
from rpe_jax.encodings.rotary.base import Rotary
from rpe_jax.functional import PositionsLike
from rpe_jax.functional.attention import BiasFunction, PairRotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chain(Encoding):
    """Two or more encodings, as `rpe_jax.chain` and `a+b` make them. Its parameters are a tuple, one entry a part.

    Input encodings and rotations apply from left to right, and biases are added up.
    """

    parts: tuple[Encoding, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.parts) < 2 or any(not isinstance(p, Encoding) or isinstance(p, Chain) for p in self.parts):
            raise UsageError("A Chain holds two or more encodings that are not chains. Make it with rpe_jax.chain.")
        for first, second in itertools.combinations(self._rotations, 2):
            if reason := _obstacle(first, second):
                raise UsageError(
                    f"The rotations {first} and {second} cannot be combined, as they need not commute: {reason}. "
                    "Keep one of them. It can still be combined with any input encoding or bias."
                )
        if len({part.logit_scale for part in self.parts} - {None}) > 1:
            raise UsageError(f"The parts of {self} set different values of attention_scale. Keep one of them.")
        if len({part.logit_softcap for part in self.parts} - {None}) > 1:
            raise UsageError(f"The parts of {self} set different values of softcap. Keep one of them.")

    def spec(self, *, complete: bool = False) -> str:
        return "+".join(part.spec(complete=complete) for part in self.parts)

    @property
    def _rotations(self) -> list[Encoding]:
        return [part for part in self.parts if "rotate" in part.hooks]

    @property
    def hooks(self) -> frozenset[Hook]:
        return frozenset(hook for part in self.parts for hook in part.hooks)

    @property
    def relative(self) -> bool:
        if any(part._reads_queries for part in self.parts) and not all(map(_rotates_pairs, self._rotations)):
            return False
        return all(part.relative for part in self.parts)

    @property
    def integer_positions(self) -> bool:
        return any(part.integer_positions for part in self.parts)

    @property
    def rotation_gain(self) -> float:
        return math.prod(part.rotation_gain for part in self.parts)

    @property
    def logit_scale(self) -> float | None:
        return next((part.logit_scale for part in self.parts if part.logit_scale is not None), None)

    @property
    def logit_softcap(self) -> float | None:
        return next((part.logit_softcap for part in self.parts if part.logit_softcap is not None), None)

    @property
    def _rescales_beyond(self) -> float | None:
        return min((part._rescales_beyond for part in self.parts if part._rescales_beyond is not None), default=None)

    def _channel_gains(self, head_dim: int) -> Float[np.ndarray, " head_dim"]:
        return np.prod([part._channel_gains(head_dim) for part in self.parts], axis=0)

    def init_embedding(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return tuple(part.init_embedding(own, dims) for part, own in self._with_keys(key))

    def init_attention(self, key: PRNGKeyArray, dims: Dims) -> Params:
        return tuple(part.init_attention(own, dims) for part, own in self._with_keys(key))

    def embed(self, params: Params, tokens: Tokens, positions: PositionsLike) -> Tokens:
        for part, own in self._with_params(params):
            tokens = part.embed(own, tokens, positions)
        return tokens

    def rotate(self, params: Params, x: Heads, positions: PositionsLike) -> Heads:
        for part, own in self._with_params(params):
            x = part.rotate(own, x, positions)
        return x

    def bias(
        self, params: Params, q: Queries, query_positions: PositionsLike, key_positions: PositionsLike
    ) -> Float[Array, "*#batch #heads queries keys"] | None:
        total = None
        for part, own in self._with_params(params):
            queries = self._unrotated(params, q, query_positions) if part._reads_queries else q
            if (term := part.bias(own, queries, query_positions, key_positions)) is not None:
                total = term if total is None else jnp.add(*jnp.broadcast_arrays(total, term))
        return total

    def _pair_rotation(self, params: Params, shape: tuple[int, ...], positions: PositionsLike) -> PairRotation | None:
        rotations = [(part, own) for part, own in self._with_params(params) if "rotate" in part.hooks]
        if len(rotations) > 1:
            return None
        ((part, own),) = rotations
        return part._pair_rotation(own, shape, positions)

    def _bias_functions(self, params: Params) -> list[BiasFunction]:
        biases = [(part, own) for part, own in self._with_params(params) if "bias" in part.hooks]
        if all(isinstance(part, DistanceBias) for part, _ in biases):
            return [function for part, own in biases for function in part._bias_functions(own)]
        return super()._bias_functions(params)

    def basis(self, params: Params) -> Float[Array, "*heads dim dim"] | None:
        # A rotation with a basis is the only rotation in its chain.
        bases = (part.basis(own) for part, own in self._with_params(params))
        return next((basis for basis in bases if basis is not None), None)

    def fold(self, params: Params) -> Folded | None:
        for index, (part, own) in enumerate(self._with_params(params)):
            if (folded := part.fold(own)) is not None:
                parts, rest = list(self.parts), list(params)
                parts[index], rest[index] = folded.encoding, folded.params
                return Folded(folded.basis, Chain(parts=tuple(parts)), tuple(rest))
        return None

    def _unrotated(self, params: Params, q: Array, positions: PositionsLike) -> Array:
        """A rotated query carries its absolute position, which a bias that reads it would pass to the logits."""
        for part, own in self._with_params(params):
            if isinstance(part, Rotary) and _rotates_pairs(part):
                rotation = part._plain_rotation(own, q.shape, positions)
                q = dataclasses.replace(rotation, frequencies=-rotation.frequencies)(q).astype(q.dtype)
        return q

    def _with_keys(self, key: PRNGKeyArray) -> Iterator[tuple[Encoding, PRNGKeyArray]]:
        """The first part of each kind starts as it would alone, so adding a part changes no other's parameters.

        Rotary encodings are one kind, and users' classes another. Every other encoding mixes its name into the key.
        """
        seen = collections.Counter[object]()
        for part in self.parts:
            kind = Rotary if isinstance(part, Rotary) else vars(type(part)).get("_name")
            yield part, jax.random.fold_in(key, 2**31 + seen[kind]) if seen[kind] else key
            seen[kind] += 1

    def _with_params(self, params: Params) -> Iterator[tuple[Encoding, Params]]:
        if not isinstance(params, tuple | list) or len(params) != len(self.parts):
            raise UsageError(f"params must be what init_embedding or init_attention of {self} returned, whole.")
        return zip(self.parts, params, strict=True)


def parts_of(encoding: Encoding) -> tuple[Encoding, ...]:
    """A chain's parts, or the encoding alone."""
    return encoding.parts if isinstance(encoding, Chain) else (encoding,)


def join(parts: list[Encoding]) -> Encoding:
    """One encoding for all of these. Chains are flattened, and plain `none` drops out."""
    flat = [inner for part in parts for inner in parts_of(part)]
    flat = [part for part in flat if part != NoEncoding()]
    if len(flat) > 1:
        return Chain(parts=tuple(flat))
    return flat[0] if flat else NoEncoding()


def _rotates_pairs(part: Encoding) -> bool:
    return type(part).rotate is Rotary.rotate


def _obstacle(first: Encoding, second: Encoding) -> str | None:
    """Why two rotations may not commute. Rotations of the same planes always do."""
    rotaries = []
    for part in (first, second):
        if not isinstance(part, Rotary) or not _rotates_pairs(part):
            return f"{part} does not rotate fixed pairs of channels"
        if part._has_basis:
            return f"{part} rotates the planes of a basis of its own"
        rotaries.append(part)
    if len({(part.layout, part.rotary_dim if part.layout == "half" else None) for part in rotaries}) > 1:
        return "their layout or rotary_dim makes them pair different channels"
    if len({part.rotary_offset for part in rotaries}) > 1:
        return "their rotary_offset makes them pair different channels"
    return None
