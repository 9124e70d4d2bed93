"""The perturbations that probes make, and how each kind of input takes them."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from rpe_jax._errors import UsageError, require_seed
from rpe_jax._fields import normalise_fields
from rpe_jax._sizes import PatchSize, Size, patch_grid, patch_sides, patchify, unpatchify
from rpe_jax.data import IMAGES, POINTS, TEXT, VOLUMES, Preprocessing, Split, hold_out, resize_nearest
from rpe_jax.nn import require_constraint

# Factors on the rows and columns of patches: smaller, larger, wide and tall.
_GRID_FACTORS = ((0.75, 0.75), (1.5, 1.5), (1, 1.5), (1.25, 0.75))


class NotApplicable(UsageError):
    """This probe has no meaning for this model or this data. The message says why."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """One perturbation of a model's input or attention. The defaults change nothing.

    Attributes:
        shuffle: the seed of each example's permutation of its tokens, against fixed positions.
        offset: added to all coordinates.
        pixels: how far the image moves down and to the right.
        resolution: the height and width to which images are resized.
        rescaled: whether the coordinates are then fitted into the trained range.
        radius: the distance to which attention is limited.
        neighbours: the number of nearest tokens to which it is limited.
    """

    shuffle: int | None = None
    offset: tuple[float, ...] | None = None
    pixels: tuple[int, int] | None = None
    resolution: tuple[int, int] | None = None
    rescaled: bool = False
    radius: float | None = None
    neighbours: int | None = None

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_constraint(self.radius, self.neighbours)
        require_seed(self.shuffle or 0)
        if self.resolution is not None and min(self.resolution) < 1:
            raise UsageError(f"A resolution is (height, width) in pixels, both at least 1; got {self.resolution}.")

    @property
    def limits_attention(self) -> bool:
        return self.radius is not None or self.neighbours is not None

    def translate(self, positions: ArrayLike) -> np.ndarray:
        """These coordinates, with the offset added."""
        return np.asarray(positions) + np.array(self.offset or 0, np.float32)


UNCHANGED = Change()


def subset(split: Split, count: int | None) -> Split:
    """Return at most this many examples, with any classes in proportion. They depend on the labels alone."""
    if count is None or count >= len(split):
        return split
    if split.kind.is_stream:  # its windows must stay consecutive
        return split._part(np.arange(count))
    has_classes = split.labels.ndim == 1 and split.labels.dtype.kind == "i"
    strata = split.labels if has_classes else np.zeros(len(split), np.int32)
    return split._part(np.flatnonzero(hold_out(strata, fraction=count / len(split), seed=0)))


def shuffle_tokens(tokens: np.ndarray, mask: np.ndarray | None, rng: np.random.RandomState) -> np.ndarray:
    """Permute each example's real tokens among themselves."""
    padding = np.zeros(tokens.shape[:2], bool) if mask is None else ~mask
    sources = np.argsort(rng.random_sample(padding.shape) + padding, axis=1)
    examples, result = np.arange(len(tokens))[:, None], np.empty_like(tokens)
    result[examples, np.argsort(padding, axis=1, kind="stable")] = tokens[examples, sources]
    return result


def shuffle_patches(images: np.ndarray, patch_size: PatchSize, rng: np.random.RandomState) -> np.ndarray:
    """Permute each image's patches."""
    shuffled = shuffle_tokens(patchify(images, patch_size), None, rng)
    return unpatchify(shuffled, images.shape[1:-1], patch_size)


def shift_pixels(images: np.ndarray, down: int, right: int) -> np.ndarray:
    """Move the images, and fill the gap with zeros as the training's crops do.

    Example:
        >>> shift_pixels(np.arange(1, 7).reshape(1, 2, 3, 1), 1, -1)[0, ..., 0].tolist()
        [[0, 0, 0], [2, 3, 0]]
    """
    padded = np.pad(images, [(0, 0), *((max(step, 0), max(-step, 0)) for step in (down, right)), (0, 0)])
    return padded[:, max(-down, 0) :, max(-right, 0) :][:, : images.shape[1], : images.shape[2]]


class DefaultSweeps(NamedTuple):
    shifts: Sequence[int] = ()
    resolutions: Sequence[tuple[int, ...]] = ()
    radii: Sequence[float] = ()
    neighbours: Sequence[int] = ()


@dataclasses.dataclass
class ProbedInput:
    """Base class for what the probes do with one kind of input. The defaults suit examples that are tokens.

    Attributes:
        unit: of distances, for a plot.
        no_pixels: why pixels cannot be shifted or resized, or None if they can.
    """

    unit: ClassVar[str]

    split: Split
    preprocessing: Preprocessing
    patch_size: PatchSize | None
    per_token: bool
    no_pixels: str | None = dataclasses.field(init=False)

    def shape(self, change: Change) -> tuple[int, ...]:
        """Return the shape of one example as the model sees it."""
        return self.split.inputs.shape[1:]

    def tokens(self, change: Change) -> int:
        return self.split.inputs.shape[1]

    def extent(self) -> np.ndarray:
        """Return the width of a typical example along each coordinate."""
        return np.array([self.tokens(UNCHANGED)])

    def default_sweeps(self) -> DefaultSweeps:
        """Return values for the sweeps of `ProbeOptions` that suit these examples."""
        return DefaultSweeps()

    def background(self, example: Split) -> np.ndarray | None:
        """Return the image over which one example's attention is plotted, if it is one."""
        return None

    def changed(self, batch: Split, change: Change, rng: np.random.RandomState) -> Split:
        """Return the examples shuffled or shifted. The targets of tokens move with them."""
        if change.shuffle is None:
            return batch
        labels = self._shuffled_labels(batch, rng)
        return dataclasses.replace(batch, inputs=shuffle_tokens(batch.inputs, batch.mask, rng), labels=labels)

    def preprocessing_for(self, change: Change) -> Preprocessing:
        """Return what is left to do with the result of `changed`."""
        return dataclasses.replace(self.preprocessing, resolution=change.resolution)

    def admit(self, change: Change) -> None:
        """Raise an error for a change that cannot be made to these examples."""
        if self.no_pixels and (change.pixels or change.resolution):
            raise NotApplicable(self.no_pixels)

    def _shuffled_labels(self, batch: Split, rng: np.random.RandomState) -> np.ndarray:
        if not self.per_token:
            return batch.labels
        return shuffle_tokens(batch.labels, batch.mask, copy.deepcopy(rng))  # the same draws as for the inputs


@dataclasses.dataclass
class ProbedImages(ProbedInput):
    """Probes shuffle and shift the pixels that the model sees, and resize the stored ones as `evaluate` does."""

    unit = "patches"

    def __post_init__(self) -> None:
        self.size = self.preprocessing.resolution or self.split.inputs.shape[1:-1]
        self.has_masks = self.split.labels.shape == self.split.inputs.shape[:-1]
        self.no_pixels = "Each patch has a target, which would stay behind." if self.per_token else None
        if len(self.size) == 3:
            self.no_pixels = "The probes shift and resize only images. `rpe-jax evaluate --resolution` resizes volumes."
        if self.patch_size is not None:
            self.patches()

    def patches(self, resolution: Size | None = None) -> Size:
        """Return the patches along each axis."""
        if self.patch_size is None:
            raise NotApplicable("The model's patches are not known. Give patch_size.")
        return patch_grid(resolution or self.size, self.patch_size)

    def shape(self, change: Change) -> tuple[int, ...]:
        return (*(change.resolution or self.size), len(self.preprocessing.mean))

    def tokens(self, change: Change) -> int:
        return math.prod(self.patches(change.resolution))

    def extent(self) -> np.ndarray:
        return np.array(self.patches()[::-1])

    def default_sweeps(self) -> DefaultSweeps:
        sides = np.array(patch_sides(self.patch_size or 1, len(self.size)))
        grid = np.array(self.size) // sides
        radii = [float(radius) for radius in (0, 1, 2, 4, 8) if radius < np.linalg.norm(grid - 1)]
        limits = DefaultSweeps(radii=radii, neighbours=_neighbours(math.prod(grid)))
        if self.no_pixels:
            return limits
        patch = int(sides.min())
        shifts = [pixels for pixels in (1, patch // 2, patch) if 0 < pixels < min(self.size)]
        sizes = [tuple((sides * np.floor(grid * stretch + 0.5)).astype(int).tolist()) for stretch in _GRID_FACTORS]
        return limits._replace(shifts=shifts, resolutions=[size for size in sizes if size != self.size])

    def background(self, example: Split) -> np.ndarray:
        image = np.asarray(self.preprocessing.resized(example.inputs))[0]
        return image[..., :-1] if self.preprocessing.depth_map else image

    def admit(self, change: Change) -> None:
        super().admit(change)
        if change.pixels and (np.abs(change.pixels) >= self.size).any():
            raise UsageError(f"A shift by {change.pixels} pixels would leave nothing of the image. Shift by fewer.")
        if change.shuffle is not None or (change.resolution and self.patch_size):
            self.patches(change.resolution)

    def changed(self, batch: Split, change: Change, rng: np.random.RandomState) -> Split:
        if change.resolution is not None:
            return batch
        images = batch.inputs
        labels = batch.labels
        if self.preprocessing.resolution is not None:
            images = np.asarray(self.preprocessing.resized(images))
        if change.shuffle is not None and self.patch_size is not None:
            labels = self._shuffled_labels(batch, rng)
            images = shuffle_patches(images, self.patch_size, rng)
        if change.pixels is not None:
            images = shift_pixels(images, *change.pixels)
        if change.pixels is not None and self.has_masks:
            from_one = resize_nearest(labels, self.size).astype(np.int32)[..., None] + 1
            labels = shift_pixels(from_one, *change.pixels)[..., 0] - 1
        return Split(images, labels)

    def _shuffled_labels(self, batch: Split, rng: np.random.RandomState) -> np.ndarray:
        if not self.has_masks or self.patch_size is None:
            return super()._shuffled_labels(batch, rng)
        masks = resize_nearest(batch.labels, self.size)[..., None]
        return shuffle_patches(masks, self.patch_size, copy.deepcopy(rng))[..., 0]


class ProbedPoints(ProbedInput):
    """Probes shuffle the features against their positions."""

    unit = "the coordinates' units"
    no_pixels = "This data is tokens with coordinates, which have no pixels."

    def extent(self) -> np.ndarray:
        sample = subset(self.split, 256)
        positions = np.asarray(sample.positions)
        real = True if sample.mask is None else np.asarray(sample.mask)[..., None]
        highest = positions.max(axis=1, where=real, initial=-np.inf)
        lowest = positions.min(axis=1, where=real, initial=np.inf)
        return np.median(highest - lowest, axis=0).astype(np.float64)

    def default_sweeps(self) -> DefaultSweeps:
        diameter = float(np.linalg.norm(self.extent()))
        radii = [float(f"{diameter * share:.2g}") for share in (0, 1 / 8, 1 / 4, 1 / 2)]
        return DefaultSweeps(radii=radii, neighbours=_neighbours(self.tokens(UNCHANGED)))


class ProbedText(ProbedInput):
    """Probes leave the tokens in their order, and attention in the past."""

    unit = "tokens"
    no_pixels = "This data is text, which has no pixels."

    def admit(self, change: Change) -> None:
        super().admit(change)
        if change.shuffle is not None:
            raise NotApplicable("A shuffle would put later tokens before earlier ones: the model would see the future.")
        if change.neighbours is not None:
            raise NotApplicable("Half of a token's nearest neighbours are in its future. Give --radii for a window.")


PROBED_INPUTS = {IMAGES: ProbedImages, VOLUMES: ProbedImages, POINTS: ProbedPoints, TEXT: ProbedText}


def _neighbours(tokens: int) -> list[int]:
    return [count for count in (3, 9, 25) if count < tokens]
