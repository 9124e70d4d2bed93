"""What only a language model does: reading more tokens than it was trained on, and decoding with a KV cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from rpe_jax._errors import RunError, UsageError, require_at_least, require_at_most, require_choice, require_seed
from rpe_jax._fields import normalise_fields
from rpe_jax.encodings import Encoding, FrequencyRotary, join, parts_of
from rpe_jax.functional import Positions, sequence_length, with_length
from rpe_jax.nn.context import Context, Cursor
from rpe_jax.nn.conversion import rebuilt
from rpe_jax.nn.mixer import replaced
from rpe_jax.nn.model import VisionTransformer

ContextScaling = Literal["linear", "ntk", "dynamic", "yarn", "llama3"]
_LONGEST_CONTEXT = 100_000


def for_context(model: VisionTransformer, context: int, scaling: ContextScaling | None = None) -> VisionTransformer:
    """Return a model with the same weights for this many tokens, or say why it cannot read them.

    "linear" fits the positions into the trained range, and so stretches a table. The other kinds change a rotary
    encoding's frequencies, as the `scaling` of its spec does.
    """
    require_at_least(1, context=context)
    require_at_most(_LONGEST_CONTEXT, context=context)
    trained = model.config.context
    if scaling is not None:
        require_choice("scaling", scaling, get_args(ContextScaling))
        if context <= trained:
            raise UsageError(f"Scaling is for a context above the trained {trained:,} tokens, got {context:,}.")
        if not model.encoding.hooks:
            raise UsageError(f"The encoding {model.encoding} reads no positions, so there is nothing to scale.")
    if scaling == "linear":
        model = replaced(model, stem_spec=dataclasses.replace(model.stem_spec, stretched_to=context))
    elif scaling is not None:
        weights = nnx.state(model, nnx.Param)  # no scaling changes their names or shapes
        encoding = _scaled(model.encoding, scaling, trained, context)
        model = rebuilt(model, dataclasses.replace(model.config, encoding=encoding))
        nnx.update(model, weights)
    model.stem_spec.default_positions(model.encoding, (1, context))
    return model


def _scaled(encoding: Encoding, scaling: ContextScaling, trained: int, context: int) -> Encoding:
    options = {"scaling": scaling, "factor": context / trained}
    if scaling != "ntk":
        options["trained_length"] = trained
    if scaling == "dynamic":  # it works the stretch out from the length
        options |= {"factor": 1.0, "length": context}
    if not any(isinstance(part, FrequencyRotary) for part in parts_of(encoding)):
        raise UsageError(
            f"Scaling by {scaling} changes a geometric series of rotary frequencies, as rope and cayley have, and "
            f"{encoding} has none. Leave it out, or choose linear."
        )
    parts = []
    for part in parts_of(encoding):
        if isinstance(part, FrequencyRotary):
            if part.scaling is not None:
                raise UsageError(f"This model was trained with scaling={part.scaling}. Only linear can be added to it.")
            part = dataclasses.replace(part, **options)
        parts.append(part)
    return join(parts)


def empty_states(model: VisionTransformer, batch: int, capacity: int) -> list[Any]:
    """Return each block's KV cache or recurrent state before the first of at most `capacity` tokens."""
    return [block.token_mixer.empty_state(batch, capacity) for block in model.blocks]


def decode_step(
    model: VisionTransformer, states: list[Any], ids: Int[Array, " batch"], index: Int[Array, ""], capacity: int
) -> tuple[Float[Array, "batch width"], list[Any]]:
    """Read the token at `index`. Return what the head takes for it in the whole pass, and the new states."""
    config = model.config
    at_input, in_attention = model.stem_spec.default_positions(model.encoding, (1, capacity))
    window = None
    if config.attention_radius is not None:
        window = math.floor(config.attention_radius) + 1
    # Every step has the frequencies of the full cache, so that the cached keys stay valid.
    length = sequence_length(in_attention)
    cursor = Cursor(index, with_length(in_attention, length), window)
    position = with_length(_one_of(in_attention, index), length)
    context = Context(positions=position, positional=model.positional, causal=True)

    x = model.encoding.embed(model.embedding.tree(), model.stem(ids[:, None]), _one_of(at_input, index))
    new_states = []
    for block, state in zip(model.blocks, states, strict=True):
        x, state = block.step(x, state, context, cursor)
        new_states.append(state)
    return model.norm(x[:, 0]), new_states


def _one_of(positions: Positions, index: Array) -> Positions:
    return dataclasses.replace(positions, values=jax.lax.dynamic_slice_in_dim(positions.values, index, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a token is chosen from its logits."""

    temperature: float
    top_k: int | None
    seed: int

    def __post_init__(self) -> None:
        normalise_fields(self)
        if self.temperature < 0:
            raise UsageError(f"temperature must not be negative, got {self.temperature}. 0 takes the likeliest token.")
        if self.temperature == 0 and self.top_k is not None:
            raise UsageError("At temperature 0 the likeliest token is taken, so top_k does not apply. Leave it out.")
        require_at_least(1, top_k=self.top_k)
        require_seed(self.seed)

    def choose(self, logits: Float[np.ndarray, " vocabulary"], rng: np.random.RandomState) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        candidates = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            candidates = np.sort(np.argpartition(-logits, self.top_k)[: self.top_k])
        with np.errstate(over="ignore"):  # at a tiny temperature, all but the likeliest token's go to minus infinity
            weights = np.exp((logits[candidates].astype(np.float64) - logits.max()) / self.temperature)
        return int(rng.choice(candidates, p=weights / weights.sum()))


def _compile_decoder(model: VisionTransformer, shapes: list[Any], capacity: int) -> Callable[..., Any]:
    """Return a compiled `decode_step` for one text, which works out logits only for a token that `is_last`."""
    graphdef, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)

    def step(weights: list[Array], states: list[Any], token: Array, index: Array, is_last: Array) -> Any:
        model: Any = nnx.merge(graphdef, structure.unflatten(weights))
        features, states = decode_step(model, states, token[None], index, capacity)
        nothing = jnp.zeros(model.config.num_classes, jnp.float32)
        return jax.lax.cond(is_last, lambda: model.head(features)[0], lambda: nothing), states

    lowered = jax.jit(step, donate_argnums=1).lower(weights, shapes, np.int32(0), np.int32(0), np.False_)
    return functools.partial(lowered.compile(), weights)


def sample_ids(model: VisionTransformer, prompt: Sequence[int], context: int, sampling: Sampling) -> Iterator[int]:
    """Yield the tokens after a prompt, without end.

    When the context is full, the model starts again on its newer half. So it never meets a position or a distance
    beyond the context, under any encoding, and a token costs at most two steps on average.
    """
    shapes = jax.eval_shape(lambda: empty_states(model, 1, context))
    step = _compile_decoder(model, shapes, context)
    rng = np.random.RandomState(sampling.seed)
    tokens = list(prompt[-context:])
    while True:
        states = jax.tree.map(lambda shape: jax.device_put(np.zeros(shape.shape, shape.dtype)), shapes)
        for index in range(context):
            is_last = index == len(tokens) - 1
            logits, states = step(states, np.int32(tokens[index]), np.int32(index), np.bool_(is_last))
            if not is_last:
                continue
            logits = np.asarray(logits)
            if not np.isfinite(logits).all():
                raise RunError(f"The model's logits are not finite at position {index + 1:,}.")
            tokens.append(sampling.choose(logits, rng))
            yield tokens[-1]
        tokens = tokens[-max(1, context // 2) :]
