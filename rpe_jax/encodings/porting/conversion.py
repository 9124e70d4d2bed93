"""From RoPE to a Cayley-STRING that starts with the same logits."""

import jax
import jax.numpy as jnp

from rpe_jax._errors import UsageError
from rpe_jax.encodings.arguments import dims_of
from rpe_jax.encodings.composition import Chain
from rpe_jax.encodings.interface import Encoding, NoEncoding, Params
from rpe_jax.encodings.names import encoding
from rpe_jax.encodings.rotary.rope import FrequencyRotary, RoPE, RoPEMixed
from rpe_jax.encodings.rotary.string import Cayley, Scope


def to_cayley(
    spec: str | Encoding, params: Params, *, learned: bool = True, scope: Scope = "head"
) -> tuple[Encoding, Params]:
    """Convert `rope` or `rope-mixed` to a Cayley-STRING that starts with the same logits, ready to train and to fold.

    The basis P starts as the identity, and acts on the rotated channels. With grouped heads there is one P for each
    key head. `none` is returned as it is, since P cancels where nothing is rotated. A chain keeps its other parts.

    Args:
        spec: the encoding, such as one from `from_transformers`.
        params: what its `init_attention` returned, trained or not.
        learned: whether the frequencies are trained too.
        scope: one P for each key "head", or one "shared" by the heads.

    Returns:
        The new encoding and its parameters.

    Example:
        >>> from rpe_jax import Dims
        >>> rope = encoding("rope(layout=half,base=500000)")
        >>> string, params = to_cayley(rope, rope.init_attention(jax.random.key(0), Dims(4, 8, kv_heads=2)))
        >>> str(string), params["skew"].shape
        ('cayley(layout=half,base=500000.0,directions=axial)', (2, 28))
    """
    rope = encoding(spec)
    if isinstance(rope, NoEncoding):
        return rope, params
    if isinstance(rope, Chain):
        return _chain_to_cayley(rope, params, learned, scope)
    if not isinstance(rope, RoPE | RoPEMixed):
        raise UsageError(f"Only rope and rope-mixed can become cayley with the same logits, not {rope}.")
    if rope.learned and not learned:
        raise UsageError(f"{rope} has learned frequencies, which learned=False would lose. Leave it out.")

    string = cayley_form(rope, learned=learned, scope=scope)
    string_params = string.init_attention(jax.random.key(0), dims_of(params))
    if learned:
        start = string_params["frequencies"]
        string_params["frequencies"] = jnp.broadcast_to(rope._unscaled_frequencies(params), start.shape)
    return string, string_params


def cayley_form(rope: FrequencyRotary, *, learned: bool = True, scope: Scope = "head") -> Cayley:
    """Return the `cayley` with the options of this `rope`."""
    return Cayley(**rope._frequency_options | {"learned": learned, "scope": scope})


def _chain_to_cayley(chain: Chain, params: Params, learned: bool, scope: Scope) -> tuple[Encoding, Params]:
    if "rotate" not in chain.hooks:
        raise UsageError(f"{chain} has no rope or rope-mixed that could become cayley.")
    parts = []
    part_params = []
    for part, own in chain._with_params(params):
        if "rotate" in part.hooks:
            part, own = to_cayley(part, own, learned=learned, scope=scope)
        parts.append(part)
        part_params.append(own)
    return Chain(parts=tuple(parts)), tuple(part_params)
