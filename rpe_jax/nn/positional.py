"""Encodings as Flax modules, which hold their parameters where NNX can train and save them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from rpe_jax._errors import UsageError
from rpe_jax.encodings import Dims, Encoding, Params, build_named, encoding
from rpe_jax.functional import PositionsLike, paired_positions
from rpe_jax.functional.attention import Options, front


class EncodingParam(nnx.Param):
    """A parameter of a positional encoding. Filter on it to exempt these from weight decay."""


class EncodingParams(nnx.Module):
    """Any pytree of parameters, kept as NNX variables that are named by their paths."""

    def __init__(self, params: Params) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(params)
        self._names = tuple(jax.tree_util.keystr(path, simple=True, separator="_") or "value" for path, _ in leaves)
        if len(set(self._names)) < len(self._names):
            self._names = tuple(f"{name}_{index}" for index, name in enumerate(self._names))
        self.leaves = nnx.data({name: EncodingParam(leaf) for name, (_, leaf) in zip(self._names, leaves, strict=True)})

    def tree(self) -> Params:
        """The pytree, with the current values."""
        return self._structure.unflatten([self.leaves[name][...] for name in self._names])


class PositionalModule(nnx.Module):
    """One attention layer's part of any encoding. It maps `(q, k, positions)` to `(q, k)`.

    With `gated`, a learned `gate` multiplies the rotation's angles and the bias. It starts at 0, so the module can be
    added to a trained layer without changing its logits.

    Example:
        >>> import jax.numpy as jnp
        >>> module = PositionalModule("cayley", Dims(2, 8, coords=1), rngs=nnx.Rngs(0))
        >>> q, k = module(jnp.ones((5, 2, 8)), jnp.ones((5, 2, 8)), jnp.arange(5))
        >>> q.shape
        (5, 2, 8)
    """

    def __init__(self, spec: str | Encoding, dims: Dims, *, gated: bool = False, rngs: nnx.Rngs) -> None:
        self.encoding = encoding(spec)
        if not isinstance(dims, Dims):
            raise UsageError(f"dims must be a Dims, such as rpe_jax.Dims(num_heads=4, head_dim=16), got {dims!r}.")
        if self.encoding.hooks == {"embed"}:
            raise UsageError(
                f"{self.encoding} acts on the input tokens, so it would do nothing inside attention. Call its "
                "embed(params, tokens, positions) before the first layer, or choose a rotation or a bias."
            )
        self.dims = dims
        self.stored = EncodingParams(self.encoding.init_attention(rngs.params(), dims))
        self.gate = EncodingParam(jnp.zeros((), jnp.float32)) if gated else None

    @property
    def params(self) -> Params:
        """The parameters, as the encoding's hooks take them."""
        return self.stored.tree()

    def __call__(
        self,
        q: Float[Array, "*batch queries heads head_dim"],
        k: Float[Array, "*batch keys kv_heads head_dim"],
        positions: PositionsLike,
        key_positions: PositionsLike | None = None,
    ) -> tuple[Float[Array, "*batch queries heads head_dim"], Float[Array, "*batch keys kv_heads head_dim"]]:
        """Rotate queries and keys. The keys are at `positions` too, unless `key_positions` is given.

        An encoding's own `attention_scale` goes into the queries, so the caller divides by sqrt(head_dim) as usual.
        Its `logit_softcap` is left to the caller.
        """
        params = self.params
        key_positions = positions if key_positions is None else key_positions
        share_length = self.encoding._rescales_beyond is not None
        places = paired_positions(positions, key_positions, k.shape[:-2], None, share_length=share_length)
        if self.gate is not None:
            places = [front.gated_positions(each, self.gate[...]) for each in places]
        return self.encoding.rotate(params, self._scaled(q), places[0]), self.encoding.rotate(params, k, places[1])

    def _scaled(self, q: Array) -> Array:
        if self.encoding.logit_scale is None:
            return q
        return q * (self.encoding.logit_scale * self.dims.head_dim**0.5)

    def _inputs(self, q: Array, k: Array, v: Array, positions: PositionsLike, options: Options) -> front.Inputs:
        """The arguments with which the front of attention applies this module."""
        if options.scale is None:
            options = options._replace(scale=self.dims.head_dim**-0.5)
        if self.gate is not None:
            options = options._replace(gate=self.gate[...])
        return front.Inputs(self.params, self._scaled(q), k, v, positions, options)

    def bias(
        self,
        q: Float[Array, "*batch queries heads head_dim"],
        positions: PositionsLike,
        key_positions: PositionsLike | None = None,
    ) -> Float[Array, "*#batch #heads queries keys"] | None:
        """The encoding's term for the logits, given the rotated queries, or None if it has none."""
        term = self.encoding.bias(self.params, q, positions, positions if key_positions is None else key_positions)
        return term if term is None or self.gate is None else term * self.gate[...]

    def fold(self) -> tuple[Array, Self] | None:
        """P, and a module that does the rest. None if there is no P to separate."""
        folded = self.encoding.fold(self.params)
        if folded is None:
            return None
        rest = nnx.clone(self)  # unlike a plain copy, a clone may be changed inside jit, grad or scan
        rest.encoding, rest.stored = folded.encoding, EncodingParams(folded.params)
        return folded.basis, rest


class RoPEPositionalModule(PositionalModule):
    """The `rope` encoding as a module. Keyword options are the encoding's, such as `learned=True`."""

    def __init__(self, dims: Dims, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(build_named("rope", options), dims, rngs=rngs)


class CayleyStringPE(PositionalModule):
    """The `cayley` encoding as a module. Keyword options are the encoding's, such as `scope="shared"`."""

    def __init__(self, dims: Dims, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(build_named("cayley", options), dims, rngs=rngs)


class ReflectionStringPE(PositionalModule):
    """The `reflection` encoding as a module. Keyword options are the encoding's, such as `cayley=True`."""

    def __init__(self, dims: Dims, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(build_named("reflection", options), dims, rngs=rngs)


class SparseCayleyStringPE(PositionalModule):
    """The `sparse-cayley` encoding as a module. Keyword options are the encoding's, such as `fraction=0.2`."""

    def __init__(self, dims: Dims, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(build_named("sparse-cayley", options), dims, rngs=rngs)
