"""What depth, masks and a third axis mean to a model, against independent oracles."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from sklearn import metrics

from rpe_jax._errors import UsageError
from rpe_jax.data import IMAGES, VOLUMES, Augmentation, AugmentationKeys, Examples, Preprocessing, Split
from rpe_jax.data.inputs.augmentation import rotate_by_right_angles
from rpe_jax.engine import Evaluator, make_mesh
from rpe_jax.nn import VisionTransformer, set_weights, weights_of
from rpe_jax.nn.stem_layers import StridedEmbedding
from rpe_jax.pretrained import load_pretrained
from rpe_jax.tasks import Segmentation
from tests.pretrained.checkpoints import write_checkpoint

RNG = np.random.default_rng(0)
RGBD = RNG.normal(size=(2, 4, 6, 4)).astype(np.float32)
RGBD[..., 3][RNG.random((2, 4, 6)) < 0.3] = np.nan
RGBD[0, :2, :2, 3] = np.nan  # a whole patch


def random_model(**options):
    small = {"img_size": (4, 6), "patch_size": 2, "num_classes": 3, "embed_dim": 12, "num_heads": 1, "depth": 1}
    model = VisionTransformer(**small | options, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(1)
    set_weights(model, {path: w + 0.3 * rng.normal(size=w.shape) for path, w in weights_of(model).items()})
    return model


@nnx.jit
def call(model, *inputs):
    return model(*inputs)


@pytest.mark.slow
def test_holes_are_left_out_of_a_patchs_mean():
    filled = RGBD.copy()
    for example, row, column in np.ndindex(2, 2, 3):
        patch = filled[example, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2, 3]
        known = patch[~np.isnan(patch)]
        patch[np.isnan(patch)] = known.mean() if known.size else np.nanmean(RGBD[example, ..., 3])
    model = random_model(in_channels=4, depth_as="both", per_pixel=True)
    np.testing.assert_allclose(call(model, RGBD), call(model, filled), atol=1e-5)
    gradients = nnx.jit(nnx.grad(lambda model: model(RGBD).sum()))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth_as", "encoding", "sees_distance", "sees_shape"),
    [
        ("coordinate", "cayley", False, True),
        ("coordinate", "circulant+alibi", False, True),
        ("both", "rope-mixed", True, True),
        ("channel", "learned", True, True),
        ("none", "cayley", False, False),
    ],
)
def test_what_each_use_of_depth_sees(depth_as, encoding, sees_distance, sees_shape):
    model = random_model(in_channels=4, depth_as=depth_as, encoding=encoding, per_pixel=True)
    logits = call(model, RGBD)
    farther = RGBD + np.float32([0, 0, 0, 7.5])
    stretched = RGBD * np.float32([1, 1, 1, 3])
    assert np.allclose(call(model, farther), logits, atol=1e-4) != sees_distance
    assert np.allclose(call(model, stretched), logits, atol=1e-4) != sees_shape


@pytest.mark.slow
def test_depth_changes_nothing_in_a_pretrained_model_at_first(tmp_path):
    write_checkpoint(tmp_path, "vit")
    plain = load_pretrained(tmp_path)
    images = RNG.normal(size=(2, *plain.config.image_shape, 4)).astype(np.float32)
    deep = load_pretrained(tmp_path, "cayley", depth_as="both")
    np.testing.assert_allclose(call(deep, images), call(plain, images[..., :3]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"encoding": "cayley"}, {"encoding": "sinusoidal+alibi", "attention_radius": 1}])
def test_a_volume_is_its_patches_at_three_coordinates(options):
    volumes = RNG.normal(size=(2, 2, 4, 9, 2)).astype(np.float32)
    model = random_model(img_size=(2, 4, 9), patch_size=(1, 2, 3), in_channels=2, **options)
    of_tokens = random_model(stem="tokens", in_channels=12, coords=3, **options)
    set_weights(of_tokens, weights_of(model))
    cells = list(itertools.product(range(2), range(2), range(3)))
    patches = np.stack([volumes[:, z, 2 * y : 2 * y + 2, 3 * x : 3 * x + 3].reshape(2, -1) for z, y, x in cells], 1)
    positions = np.float32(cells)[:, ::-1]
    np.testing.assert_allclose(call(model, volumes), call(of_tokens, patches, positions), atol=1e-4)


def test_the_convolutions_of_a_volume_equal_lax():
    stem = StridedEmbedding((1, 2, 3), 2, 8, rngs=nnx.Rngs(0))
    volumes = RNG.normal(size=(1, 3, 4, 6, 2)).astype(np.float32)
    kernel = stem.levels[0].convolution.kernel[...].reshape(3, 3, 5, 2, 8)
    layout = ("NDHWC", "DHWIO", "NDHWC")
    convolved = jax.lax.conv_general_dilated(volumes, kernel, (1, 2, 3), [(1, 1)] * 3, dimension_numbers=layout)
    expected = stem.projection(jax.nn.relu(stem.levels[0].norm(convolved))).reshape(1, 12, 8)
    np.testing.assert_allclose(call(stem, volumes), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patch_size": (2, 2, 2)}, "has 3 sides, but this data has 2 axes"),
        ({"img_size": (4, 4, 6), "patch_size": (2, 2, 4)}, "2x2x4 does not divide a 4 x 4 x 6 volume"),
        ({"img_size": (4, 4, 6), "stem": "residual"}, "Choose the stem patch or conv"),
        ({"in_channels": 4, "depth_as": "both", "encoding": "learned"}, "needs a rotation or a bias"),
        ({"stem": "tokens", "coords": 2, "per_pixel": True}, "needs images or volumes"),
    ],
)
def test_models_that_cannot_be(options, message):
    with pytest.raises(UsageError, match=message):
        random_model(**options)


class Logits(nnx.Module):
    def __call__(self, images):
        return images


@pytest.mark.parametrize(
    ("kind", "size", "devices"), [(IMAGES, (5, 7), 1), (IMAGES, (5, 7), 4), (VOLUMES, (2, 3, 4), 2)]
)
def test_metrics_equal_scikit_learns(kind, size, devices):
    logits = RNG.normal(size=(11, *size, 6)).astype(np.float32)
    logits[..., 5] = -9  # a class that is neither true nor chosen
    masks = RNG.integers(-1, 4, (11, *size)).astype(np.int8)  # and 4 is only chosen
    masks[3] = -1
    task = Segmentation(names=tuple("abcdef"))
    unchanged = Preprocessing(mean=(0.0,) * 6, std=(1.0,) * 6)
    evaluator = Evaluator(Logits(), kind, batch_size=4, preprocessing=unchanged, mesh=make_mesh(devices))
    outcomes, examples = evaluator.indexed_outcomes(Split(logits, masks), task)

    def expected(masks, logits):
        true, chosen = masks[masks >= 0], logits[masks >= 0].argmax(axis=-1)
        return {
            "mean_iou": metrics.jaccard_score(true, chosen, average="macro"),
            "accuracy": metrics.accuracy_score(true, chosen),
            "loss": metrics.log_loss(true, np.asarray(jax.nn.softmax(logits[masks >= 0])), labels=range(6)),
        }

    assert task.score(outcomes) == pytest.approx(expected(masks, logits), rel=1e-5)
    columns = task.prediction_columns(outcomes, examples)
    assert columns["targets"] == (masks >= 0).reshape(11, -1).sum(axis=1).tolist()
    assert columns["mean_iou"][3] is None
    assert columns["mean_iou"][10] == pytest.approx(expected(masks[10], logits[10])["mean_iou"])
    commonest = np.bincount(masks[masks >= 0]).argmax()
    constant = task.score(task.constant_outcomes(task.constant(masks), masks))
    assert constant["mean_iou"] == pytest.approx(expected(masks, 0 * logits + np.eye(6)[commonest])["mean_iou"])


@pytest.mark.parametrize(("kind", "size", "rotate"), [(IMAGES, (6, 8), False), (VOLUMES, (6, 6, 6), True)])
def test_augmentation_moves_image_depth_and_mask_together(kind, size, rotate):
    masks = np.broadcast_to(np.arange(np.prod(size)).reshape(size), (8, *size))
    images = np.stack([masks + 1, 10 * (masks + 1)], axis=-1).astype(np.float32)
    keys = AugmentationKeys(*[jax.random.split(jax.random.key(0), 8)] * 4)
    options = Augmentation(flip=True, crop_padding=2, rotate=rotate)
    unchanged = Preprocessing(mean=(0.0, 0.0), std=(1.0, 1.0), depth_map=True)
    moved = jax.jit(lambda examples: kind.augmented(examples, unchanged, options, keys))(
        Examples(images, masks, None, None)
    )
    inputs, targets = np.asarray(moved.inputs), np.asarray(moved.targets)
    assert len(np.unique(targets, axis=0)) > 5
    assert (targets == -1).any()
    np.testing.assert_array_equal(inputs[..., 0], targets + 1)
    np.testing.assert_array_equal(inputs[..., 1], np.where(targets == -1, np.nan, 10 * (targets + 1)))


@pytest.mark.parametrize(("size", "count"), [((2, 2, 2), 24), ((3, 2, 2), 8), ((4, 3, 2), 4)])
def test_a_volume_is_rotated_and_never_mirrored(size, count):
    places = jnp.asarray(np.moveaxis(np.indices(size), 0, -1))
    keys = jax.random.split(jax.random.key(0), 300)
    rotated = np.unique(jax.jit(jax.vmap(rotate_by_right_angles, (0, None)))(keys, places), axis=0)
    assert len(rotated) == count
    axes = np.stack([rotated[:, 1, 0, 0], rotated[:, 0, 1, 0], rotated[:, 0, 0, 1]], 1) - rotated[:, 0, 0, :1]
    np.testing.assert_allclose(np.linalg.det(axes), 1)
