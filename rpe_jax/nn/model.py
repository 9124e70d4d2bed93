"""The one transformer: stem, blocks, pooling, head."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rpe_jax._errors import require_choice
from rpe_jax.encodings import encoding
from rpe_jax.functional import Positions, PositionsLike, at_least_float32, sequence_length, with_length
from rpe_jax.nn.block import TransformerEncoderBlock
from rpe_jax.nn.config import ModelConfig, with_listed_depth
from rpe_jax.nn.context import Context, DropoutKey, checked_mask
from rpe_jax.nn.layers import NORMS
from rpe_jax.nn.mixer import replaced, takes_empty_batch
from rpe_jax.nn.neighbourhood import Neighbourhood
from rpe_jax.nn.positional import EncodingParams, PositionalModule
from rpe_jax.nn.stems import Placement


class VisionTransformer(nnx.Module):
    """A transformer classifier with any positional encoding.

    Options are the fields of `ModelConfig`, given as one or as keywords. One seed gives the same backbone weights
    under every encoding. Images may have any size that the patch divides.

    Example:
        >>> model = VisionTransformer(
        ...     img_size=8, patch_size=4, num_classes=5, embed_dim=16, depth=1, encoding="cayley", rngs=nnx.Rngs(0)
        ... )
        >>> model(jnp.zeros((2, 8, 12, 3))).shape
        (2, 5)
    """

    def __init__(self, config: ModelConfig | None = None, *, rngs: nnx.Rngs, **options: Any) -> None:
        for name in options:
            require_choice("model option", name, [field.name for field in dataclasses.fields(ModelConfig)])
        options = with_listed_depth(options)
        self.config = config = ModelConfig(**options) if config is None else dataclasses.replace(config, **options)
        self.encoding = encoding(config.encoding)
        width = config.embed_dim
        dims = config.dims
        dtype = None if config.dtype == "float32" else jnp.dtype(config.dtype)
        backbone_key, embedding_key, attention_key, dropout_key = jax.random.split(rngs.params(), 4)
        backbone = nnx.Rngs(backbone_key)
        attention = nnx.Rngs(attention_key)

        self.stem_spec = config.stem_spec
        self.head_spec = config.head_spec
        self.stem = self.stem_spec.build(width, dtype, backbone)
        # Any register tokens are further rows of the class token.
        class_token = 0.02 * jax.random.normal(backbone.params(), (1 + config.register_tokens, width), jnp.float32)
        self.class_token = nnx.Param(class_token) if config.pool == "class" else None
        self.embedding = EncodingParams(self.encoding.init_embedding(embedding_key, dims))
        module = functools.partial(PositionalModule, gated=config.gated, rngs=attention)
        encoded = [config.encoding_in(mixer) for mixer, _ in config.blocks]
        shared = next(filter(None, encoded), None) if config.share_encoding else None
        self.positional = nnx.data(shared and module(self.encoding, shared[1]))
        self.blocks = nnx.List(
            TransformerEncoderBlock(
                width,
                dims.num_heads,
                mlp_ratio=config.mlp_ratio,
                token_mixer=str(token_mixer),
                channel_mixer=str(channel_mixer),
                positional=None if shared or own is None else module(*own),
                dropout=config.dropout,
                stochastic_depth=config.stochastic_depth * (index + 1) / config.depth,
                layer_scale=config.layer_scale,
                norm=config.norm,
                depth=config.depth,
                norm_epsilon=config.norm_epsilon,
                dtype=dtype,
                rngs=backbone,
            )
            for index, ((token_mixer, channel_mixer), own) in enumerate(zip(config.blocks, encoded, strict=True))
        )
        for block, used in zip(self.blocks, encoded, strict=True):
            if used and self.positional is not None:
                block.token_mixer.accept(self.positional)
        self.norm = NORMS[config.norm](width, epsilon=config.norm_epsilon)
        self.head = self.head_spec.build(width, backbone)
        self.depth_scale = self.stem_spec.build_depth_scale()
        self.table_weight = nnx.Variable(jnp.ones((), jnp.float32)) if config.fades_table else None
        self.dropout_keys = (
            nnx.RngStream(dropout_key, tag="dropout") if config.dropout or config.stochastic_depth else None
        )
        self.deterministic = False

    @takes_empty_batch
    def __call__(
        self,
        inputs: ArrayLike,
        positions: PositionsLike | None = None,
        *,
        mask: ArrayLike | None = None,
        key: DropoutKey | None = None,
    ) -> Float[Array, "batch ... classes"]:
        """Compute logits: for each example or, with `per_token` or `per_pixel`, for each of its tokens or pixels.

        Args:
            inputs: normalised images `[batch, height, width, channels]` or volumes `[batch, depth, height, width,
                channels]`, tokens `[batch, tokens, features]`, or integer ids `[batch, tokens]`.
            positions: of the tokens, without the class token. The default is the patch grid, or for ids 0, 1, 2 ...
            mask: `[batch, tokens]`, False at padding.
            key: for dropout: one key, or one for each example. By default the model draws its own.
                After `eval()` there is no dropout.
        """
        if self.deterministic or self.dropout_keys is None:
            key = None
        elif key is None:
            key = self.dropout_keys()
        x, context = self._embed(inputs, positions, mask, key)
        x = self._apply_blocks(x, context, self.head_spec.tokens_read(x.shape[1]))
        features = self.head_spec.features(x, context.mask, self.norm)
        if self.head is None:
            return features
        return self.head_spec.outputs(self.head, features, jnp.asarray(inputs))

    @takes_empty_batch
    def features(
        self, inputs: ArrayLike, positions: PositionsLike | None = None, *, mask: ArrayLike | None = None
    ) -> Float[Array, "batch tokens width"]:
        """Every token after the last norm, class and registers first, without dropout. Arguments are as for a call."""
        x, context = self._embed(inputs, positions, mask, None)
        return self.norm(self._apply_blocks(x, context, x.shape[1]))

    def attention_logits(self, inputs: ArrayLike, placement: Placement, mask: ArrayLike | None) -> list[Any]:
        """For probes: each block's `TokenMixer.logits` in a forward pass without dropout."""
        x, context = self._embed(inputs, placement, mask, None)
        logits = []
        for block in self.blocks:
            logits.append(block.token_mixer.logits(block.token_norm(x), context))
            x = block.apply(x, context, x.shape[1])
        return logits

    def _apply_blocks(self, x: Array, context: Context, keep: int) -> Array:
        """The last block computes only the first `keep` tokens."""
        for index, block in enumerate(self.blocks, 1):
            x = block.apply(x, context.branch(index), keep if index == len(self.blocks) else x.shape[1])
        return x

    def _embed(
        self,
        inputs: ArrayLike,
        positions: PositionsLike | Placement | None,
        mask: ArrayLike | None,
        key: DropoutKey | None,
    ) -> tuple[Array, Context]:
        stem = self.stem_spec
        inputs = jnp.asarray(inputs)
        stem.check_inputs(inputs)
        given_mask = checked_mask(mask, stem.mask_shape(inputs.shape))
        if given_mask is not None:
            inputs = stem.zero_masked(inputs, given_mask)
        x = at_least_float32(stem.tokens(self.stem, inputs, given_mask))
        context = Context.of(x, None, stem.token_mask(given_mask), key)
        real = context.mask
        placement = positions if isinstance(positions, Placement) else self.place(inputs.shape, positions, real)
        at_input, in_attention, near = placement
        in_attention = stem.attention_positions(in_attention, inputs, self.depth_scale)
        if self.class_token is not None:
            prefix = self.head_spec.prefix
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], (len(x), prefix, x.shape[2])), x], axis=1)
            at_input = at_input.with_prefix(prefix, real)
            in_attention = in_attention.with_prefix(prefix, real)
            if near is not None:
                near = near.with_prefix(prefix)
            if real is not None:
                real = jnp.pad(real, ((0, 0), (prefix, 0)), constant_values=True)
        if self.encoding._rescales_beyond is not None:
            in_attention = with_length(in_attention, sequence_length(in_attention, real))
        placed = self.encoding.embed(self.embedding.tree(), x, at_input)
        x = placed if self.table_weight is None else x + self.table_weight[...] * (placed - x)
        return context.branch(0).dropout(x, self.config.dropout), dataclasses.replace(
            context,
            positions=in_attention,
            mask=real,
            positional=self.positional,
            neighbourhood=near,
            grid=stem.patches(inputs.shape),
            causal=stem.causal,
        )

    def place(
        self, shape: tuple[int, ...], positions: PositionsLike | None, mask: Array | None, *, measure: bool = False
    ) -> Placement:
        """Where the tokens of a batch of this shape are. With `measure`, there is always a neighbourhood."""
        config = self.config
        if positions is None:
            at_input, in_attention = self.stem_spec.default_positions(self.encoding, shape)
        else:
            at_input = in_attention = self.stem_spec.given_positions(positions, shape, mask)
        if not (config.constrained or measure):
            return Placement(at_input, in_attention, None)
        near = Neighbourhood.everything(self.stem_spec.distance_positions(shape, in_attention).values)
        return Placement(
            at_input, in_attention, near.within(config.attention_radius, config.attention_neighbours, mask)
        )

    def rescaled(self) -> Self:
        """A model with the same weights that fits the patches of any image into the coordinates of its training grid.

        By default a larger image has patches beyond them. Tables are interpolated either way. An attention radius
        is rescaled with the coordinates.
        """
        return replaced(self, stem_spec=self.stem_spec.rescaled())

    def grid_positions(self, shape: tuple[int, ...]) -> Positions | None:
        """The positions of a batch of images or ids of this shape. None if the model is given its tokens'."""
        return self.stem_spec.grid_positions(self.encoding, shape)

    def folded(self) -> Self:
        """A model with the same outputs whose query and key weights hold the encoding's basis P.

        It costs what RoPE-Mixed costs. Fold once before many calls with fixed weights; gradients pass through
        the fold. Other parameters are shared with this model, not copied.
        """
        positional, mixers = self.positional, [block.token_mixer for block in self.blocks]
        if self.positional is not None and (shared := self.positional.fold()):
            based = [mixer.with_basis(shared[0]) if "rotate" in mixer.hooks else mixer for mixer in mixers]
            if None not in based:
                positional, mixers = shared[1], [mixer for mixer in based if mixer is not None]
        blocks = []
        for block, mixer in zip(self.blocks, mixers, strict=True):
            own = None if mixer.positional is None else mixer.positional.fold()
            if own and (based := mixer.with_basis(own[0])):
                mixer = replaced(based, positional=own[1])
            blocks.append(replaced(block, token_mixer=mixer))
        return replaced(self, positional=positional, blocks=nnx.List(blocks))
