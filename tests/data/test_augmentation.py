import functools
import itertools

import jax
import numpy as np
import pytest

from rpe_jax._errors import UsageError
from rpe_jax.data import augment_images


def moved(images, down, right, mirrored):
    """The oracle, one pixel at a time."""
    _, height, width, _ = images.shape
    result = np.zeros_like(images)
    for y, x in itertools.product(range(height), range(width)):
        if 0 <= y - down < height and 0 <= x - right < width:
            result[:, y, x] = images[:, y - down, width - 1 - (x - right) if mirrored else x - right]
    return result


@pytest.mark.parametrize(
    ("padding", "flip", "dtype"),
    [(2, True, np.uint8), (1, False, np.float32), (0, True, np.uint8), (0, False, np.uint8)],
)
def test_each_image_draws_uniformly_from_the_allowed_moves(padding, flip, dtype):
    images = np.random.default_rng(0).integers(1, 256, (4000, 5, 7, 3)).astype(dtype)
    augment = jax.jit(functools.partial(augment_images, crop_padding=padding, flip=flip))
    result = np.asarray(augment(jax.random.key(0), images))
    assert result.dtype == dtype

    shifts = range(-padding, padding + 1)
    moves = list(itertools.product(shifts, shifts, range(1 + flip)))
    matches = np.array([(result == moved(images, *move)).all(axis=(1, 2, 3)) for move in moves])
    assert (matches.sum(axis=0) == 1).all()
    expected = len(images) / len(moves)
    np.testing.assert_allclose(matches.sum(axis=1), expected, atol=4.5 * np.sqrt(expected))

    assert np.array_equal(augment(jax.random.key(0), images), result)
    assert np.array_equal(augment(jax.random.key(1), images), result) == (len(moves) == 1)


@pytest.mark.parametrize(
    ("shape", "padding", "message"),
    [((5, 7, 3), 0, "batch, height"), *(((2, 5, 7, 3), padding, "from 0 to 4") for padding in (-1, 1.5, 5))],
)
def test_bad_arguments_are_refused(shape, padding, message):
    with pytest.raises(UsageError, match=message):
        augment_images(jax.random.key(0), np.zeros(shape, np.uint8), crop_padding=padding)
