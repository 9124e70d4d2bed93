"""Data augmentation, as pure JAX. Erasing and mixing take single images or volumes, after normalisation.

Sources: Zhong et al., Random Erasing Data Augmentation, arXiv 1708.04896; Zhang et al., mixup, arXiv 1710.09412;
Yun et al., CutMix, arXiv 1905.04899.
"""

import dataclasses
import itertools
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Shaped

from rpe_jax._errors import UsageError
from rpe_jax._fields import normalise_fields
from rpe_jax.functional import EXACT, Positions, augment_positions

_ERASED_AREAS = (0.02, 1 / 3)
_MOST_OBLONG = 3.3
Image = Float[Array, "*slices height width channels"]
_LEAST = {"crop_padding": 0, "position_shift": 0, "position_jitter": 1, "position_rescale": 1, "mixup": 0, "cutmix": 0}


class Mixture(NamedTuple):
    """An image, and the share of it that is its own. The rest is its partner's."""

    image: Array
    own_share: Array


def mixup(key: PRNGKeyArray, image: Image, partner: Image, alpha: float) -> Mixture:
    """Blend two images, with a share drawn from Beta(alpha, alpha)."""
    share = jax.random.beta(key, alpha, alpha, dtype=image.dtype)
    return Mixture(share * image + (1 - share) * partner, share)


def cutmix(key: PRNGKeyArray, image: Image, partner: Image, alpha: float) -> Mixture:
    """Paste in a rectangle of the partner, with an area drawn from Beta(alpha, alpha). The edges may cut it off."""
    area_key, place_key = jax.random.split(key)
    size = jnp.array(image.shape[-3:-1])
    sides = size * jnp.sqrt(jax.random.beta(area_key, alpha, alpha))
    centre = jax.random.uniform(place_key, (2,)) * size
    pasted = _rectangle(centre - sides / 2, sides, image)
    return Mixture(jnp.where(pasted, partner, image), 1 - pasted.mean(dtype=image.dtype))


def _rectangle(corner: Array, sides: Array, image: Image) -> Bool[Array, "*ones height width 1"]:
    """The pixels whose centres lie in a rectangle, which is the same in all slices of a volume."""

    def inside(axis: int) -> Array:
        centres = jnp.arange(image.shape[axis - 3]) + 0.5
        return (corner[axis] <= centres) & (centres < corner[axis] + sides[axis])

    return jnp.array(inside(0)[:, None, None] & inside(1)[None, :, None], ndmin=image.ndim)


def random_rotation(key: PRNGKeyArray, coords: int) -> Float[Array, "coords coords"]:
    """Draw uniformly from all rotations. None of them mirrors."""
    axes = []
    for axis in jax.random.normal(key, (coords, coords)):
        for earlier in axes * 2:  # the second pass removes what rounding has left
            axis = axis - (axis * earlier).sum() * earlier
        axes.append(axis / jnp.linalg.norm(axis))
    axes[0] = axes[0] * jnp.sign(jnp.linalg.det(jnp.stack(axes)))
    return jnp.stack(axes)


def rotate_about_centroid(
    key: PRNGKeyArray, points: Float[Array, "tokens coords"], mask: Bool[Array, " tokens"] | None
) -> Float[Array, "tokens coords"]:
    """Rotate one example about the centroid of its real tokens. Padding stays where it is."""
    real = jnp.ones((len(points), 1), bool) if mask is None else mask[:, None]
    centroid = jnp.where(real, points, 0).sum(axis=0, keepdims=True) / jnp.maximum(real.sum(), 1)
    rotated = jnp.matmul(points - centroid, random_rotation(key, points.shape[1]), precision=EXACT)
    return jnp.where(real, centroid + rotated, points)


def rotate_by_right_angles(key: PRNGKeyArray, volume: Array) -> Array:
    """Draw uniformly from the rotations that keep a volume's shape, of which a cube has 24."""
    order_key, flip_key = jax.random.split(key)
    size = volume.shape[:3]
    orders = [order for order in itertools.permutations(range(3)) if tuple(size[axis] for axis in order) == size]
    mirrors = jnp.array([np.linalg.det(np.eye(3)[list(order)]) < 0 for order in orders])
    chosen = jax.random.randint(order_key, (), 0, len(orders))
    volume = jax.lax.select_n(chosen, *(volume.transpose(*order, 3) for order in orders))
    first, second = jax.random.bernoulli(flip_key, shape=(2,))
    for axis, flip in enumerate([first, second, first ^ second ^ mirrors[chosen]]):
        volume = jnp.where(flip, jnp.flip(volume, axis), volume)
    return volume


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The options of `ExperimentConfig` that vary the training examples. The defaults change nothing."""

    crop_padding: int = 0
    flip: bool = False
    position_shift: float = 0.0
    position_jitter: float = 1.0
    position_rescale: float = 1.0
    rotate: bool = False
    random_erasing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    mix_probability: float = 1.0

    def __post_init__(self) -> None:
        normalise_fields(self)
        for name, least in _LEAST.items():
            if getattr(self, name) < least:
                raise UsageError(f"{name} must be at least {least}, which changes nothing; got {getattr(self, name)}.")
        for name in ("random_erasing", "mix_probability"):
            if not 0 <= getattr(self, name) <= 1:
                raise UsageError(f"{name} is a share of the training images, from 0 to 1; got {getattr(self, name)}.")
        if self.mix_probability == 0:
            raise UsageError("At a mix_probability of 0 nothing is mixed. Leave it out, and set mixup and cutmix to 0.")
        if self.mix_probability != 1 and not self.mixes:
            raise UsageError("mix_probability applies to mixup and cutmix. Set one of them too, as in --mixup 0.2.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def moves_pixels(self) -> bool:
        return bool(self.crop_padding or self.flip)

    @property
    def moves_positions(self) -> bool:
        return (self.position_shift, self.position_jitter, self.position_rescale) != (0, 1, 1)

    def pixels(self, key: PRNGKeyArray, image: Array) -> Array:
        """Shift and mirror one image."""
        return augment_images(key, image[None], crop_padding=self.crop_padding, flip=self.flip)[0]

    def voxels(self, key: PRNGKeyArray, volume: Array) -> Array:
        """Rotate one volume, and shift and mirror its slices alike. A thin one moves less along its first axis."""
        rotation_key, plane_key, depth_key = jax.random.split(key, 3)
        if self.rotate:
            volume = rotate_by_right_angles(rotation_key, volume)
        volume = jax.vmap(self.pixels, (None, 0))(plane_key, volume)
        depth, height = volume.shape[:2]
        margin = self.crop_padding * min(depth, height) // height
        padded = jnp.pad(volume, [(margin, margin), (0, 0), (0, 0), (0, 0)])
        return jax.lax.dynamic_slice_in_dim(padded, jax.random.randint(depth_key, (), 0, 2 * margin + 1), depth)

    def erase(self, key: PRNGKeyArray, image: Image) -> Image:
        """By chance, set a rectangle of 2% to a third of one normalised image to zero, which is the mean colour."""
        choice_key, rectangle_key = jax.random.split(key)
        area_key, shape_key, place_key = jax.random.split(rectangle_key, 3)
        size = jnp.array(image.shape[-3:-1])
        area = jax.random.uniform(area_key, minval=_ERASED_AREAS[0], maxval=_ERASED_AREAS[1])
        stretch = math.sqrt(_MOST_OBLONG) ** jax.random.uniform(shape_key, minval=-1, maxval=1)
        sides = jnp.minimum(size * jnp.sqrt(area) * jnp.array([stretch, 1 / stretch]), size)
        corner = jax.random.uniform(place_key, (2,)) * (size - sides)
        erased = jnp.where(_rectangle(corner, sides, image), 0, image)
        return jnp.where(jax.random.bernoulli(choice_key, self.random_erasing), erased, image)

    def mix(self, key: PRNGKeyArray, image: Array, partner: Array) -> Mixture:
        """Mix one image with its partner, or leave it as it is. Given both methods, each has half of the chance."""
        choice_key, method_key = jax.random.split(key)
        methods = [(method, alpha) for method, alpha in ((mixup, self.mixup), (cutmix, self.cutmix)) if alpha]
        outcomes = [method(method_key, image, partner, alpha) for method, alpha in methods]
        chances = [self.mix_probability / len(methods)] * len(methods)
        outcomes.append(Mixture(image, jnp.ones((), image.dtype)))
        chances.append(1 - self.mix_probability)
        chosen = jax.random.choice(choice_key, len(outcomes), p=jnp.array(chances))
        return jax.tree.map(lambda *parts: jax.lax.select_n(chosen, *parts), *outcomes)

    def positions(self, key: PRNGKeyArray, positions: Positions) -> Positions:
        """Move all positions by one draw."""
        return augment_positions(
            key, positions, shift=self.position_shift, jitter=self.position_jitter, rescale=self.position_rescale
        )


def augment_images(
    key: PRNGKeyArray,
    images: Shaped[ArrayLike, "batch height width channels"],
    *,
    crop_padding: int = 0,
    flip: bool = False,
) -> Shaped[Array, "batch height width channels"]:
    """Shift and mirror each image independently. Both options are static under `jax.jit`.

    Args:
        key: The source of randomness. Pass a new one at every step.
        images: A batch of any dtype, which the result keeps.
        crop_padding: The largest shift in pixels. Each axis draws its own uniformly, and zeros fill the gap.
        flip: Whether to swap left and right, with probability one half.

    Example:
        >>> images = jnp.ones((5, 8, 6, 3), jnp.uint8)
        >>> result = augment_images(jax.random.key(0), images, crop_padding=2, flip=True)
        >>> result.shape, result.dtype.name
        ((5, 8, 6, 3), 'uint8')
    """
    images = jnp.asarray(images)
    if images.ndim != 4:
        raise UsageError(f"images must be [batch, height, width, channels], got shape {images.shape}.")
    batch, height, width, channels = images.shape
    if not isinstance(crop_padding, numbers.Integral) or not 0 <= crop_padding < min(height, width):
        raise UsageError(
            f"crop_padding must be a whole number from 0 to {min(height, width) - 1}, so that a shift leaves "
            f"some of a {height}x{width} image in view; got {crop_padding!r}."
        )
    shift_key, flip_key = jax.random.split(key)
    if flip:
        mirrored = jax.random.bernoulli(flip_key, shape=(batch, 1, 1, 1))
        images = jnp.where(mirrored, images[:, :, ::-1], images)
    if crop_padding:
        margin = (crop_padding, crop_padding)
        padded = jnp.pad(images, ((0, 0), margin, margin, (0, 0)))
        top, left = jax.random.randint(shift_key, (2, batch), 0, 2 * crop_padding + 1)
        images = jax.vmap(lambda image, y, x: jax.lax.dynamic_slice(image, (y, x, 0), (height, width, channels)))(
            padded, top, left
        )
    return images
