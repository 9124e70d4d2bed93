"""Heads: which tokens a model's output is read from, and the layer that reads them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from rpe_jax.nn.layers import Dense, gelu
from rpe_jax.nn.stems import ImageStem

Norm = Callable[[Array], Array]
_DETAIL_WIDTH = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head(abc.ABC):
    """Base class for heads. It holds no weights.

    Attributes:
        reads_class_token: whether the output comes from the class token.
        num_classes: outputs. With 0 there is no layer, and the model returns the features.
        prefix: the class and register tokens in front of the input's.
        vectors: how many of the model's width are joined to make the features.
    """

    reads_class_token: ClassVar[bool] = False

    num_classes: int
    prefix: int
    vectors: int = 1

    def build(self, embed_dim: int, rngs: nnx.Rngs) -> Dense | None:
        """Return the layer from the features to the outputs."""
        return Dense(self.vectors * embed_dim, self.num_classes, rngs=rngs) if self.num_classes else None

    def tokens_read(self, tokens: int) -> int:
        """Return how many leading tokens the last block must compute."""
        return tokens

    @abc.abstractmethod
    def features(self, x: Array, mask: Array | None, norm: Norm) -> Array:
        """Pool and normalise the last block's output."""

    def outputs(self, layer: Any, features: Array, inputs: Array) -> Array:
        """Apply the layer from `build`."""
        return layer(features)


class ClassTokenHead(Head):
    """Reads the class token, and any register token beside it."""

    reads_class_token = True

    def tokens_read(self, tokens: int) -> int:
        return self.vectors

    def features(self, x: Array, mask: Array | None, norm: Norm) -> Array:
        return norm(x).reshape(len(x), -1)


class MeanHead(Head):
    """Reads the mean of the real tokens."""

    def features(self, x: Array, mask: Array | None, norm: Norm) -> Array:
        return norm(_masked_mean(x, mask))


class ClassAndMeanHead(Head):
    """Reads the class token, and the mean of the input's tokens."""

    reads_class_token = True

    def features(self, x: Array, mask: Array | None, norm: Norm) -> Array:
        x = norm(x)
        input_mask = None if mask is None else mask[:, self.prefix :]
        return jnp.concatenate([x[:, 0], _masked_mean(x[:, self.prefix :], input_mask)], axis=-1)


class PerTokenHead(Head):
    """Reads each of the input's tokens."""

    def features(self, x: Array, mask: Array | None, norm: Norm) -> Array:
        return norm(x[:, self.prefix :])


class PixelDecoder(Dense):
    """Each patch's logits, interpolated to the pixels, with a correction that also reads each pixel's own channels.

    So a boundary can follow an edge within a patch. The correction starts at zero.
    """

    def __init__(self, embed_dim: int, channels: int, classes: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(embed_dim, classes, rngs=rngs)
        self.from_patches = Dense(embed_dim, _DETAIL_WIDTH, rngs=rngs)
        self.from_pixels = Dense(channels, _DETAIL_WIDTH, use_bias=False, rngs=rngs)
        self.correction = Dense(_DETAIL_WIDTH, classes, use_bias=False, rngs=rngs)
        self.correction.kernel[...] = jnp.zeros_like(self.correction.kernel[...])

    def decode(self, patches: Array, pixels: Array) -> Array:
        """`patches` are `[batch, *grid, width]`, and `pixels` `[batch, *size, channels]`."""

        def upsampled(x: Array) -> Array:
            return jax.image.resize(x, (*pixels.shape[:-1], x.shape[-1]), "linear")

        hidden = gelu(upsampled(self.from_patches(patches)) + self.from_pixels(pixels))
        return upsampled(self(patches)) + self.correction(hidden)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerPixelHead(PerTokenHead):
    """Gives an output for each pixel or voxel of the images that this stem reads."""

    stem: ImageStem

    def build(self, embed_dim: int, rngs: nnx.Rngs) -> PixelDecoder:
        return PixelDecoder(embed_dim, self.stem.channels, self.num_classes, rngs=rngs)

    def outputs(self, layer: PixelDecoder, features: Array, inputs: Array) -> Array:
        patches = features.reshape(len(inputs), *self.stem.patches(inputs.shape), -1)
        return layer.decode(patches, self.stem.pixels(inputs))


def _masked_mean(x: Array, mask: Array | None) -> Array:
    if mask is None:
        return x.mean(axis=1)
    return jnp.where(mask[..., None], x, 0).sum(axis=1) / jnp.maximum(mask.sum(axis=1, keepdims=True), 1)
