"""Random rotations, and a model that no turn, mirror or move of a molecule changes."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from rpe_jax._errors import UsageError
from rpe_jax.data import POINTS, AugmentationKeys, Dataset
from rpe_jax.data.inputs.augmentation import random_rotation
from rpe_jax.training import ExperimentConfig, predict, run_experiment
from rpe_jax.training.options.resolution import make_plan, require_effect
from tests.data.samples import clouds
from tests.study.made_up import DATASET

TINY = {"embed_dim": 8, "num_heads": 2, "depth": 2, "optimizer": "adamw", "learning_rate": 0.02, "batch_size": 2}


@pytest.mark.parametrize("coords", [2, 3, 4])
def test_rotations_are_uniform_and_never_mirror(coords):
    keys = jax.random.split(jax.random.key(0), 2000)
    ours = np.asarray(jax.jit(jax.vmap(lambda key: random_rotation(key, coords)))(keys), np.float64)
    np.testing.assert_allclose(ours @ ours.swapaxes(1, 2) - np.eye(coords), 0, atol=1e-5)
    np.testing.assert_allclose(np.linalg.det(ours), 1, atol=1e-5)
    theirs = stats.special_ortho_group.rvs(coords, 2000, random_state=0)
    for measure in (lambda each: each[:, 0, -1], lambda each: each[:, -1, -1], lambda each: each.trace(0, 1, 2)):
        assert stats.ks_2samp(measure(ours), measure(theirs)).pvalue > 1e-3


def bare_points(**options):
    points, labels = clouds(20)
    return Dataset.from_arrays(None, labels, positions=points, **options)


def test_each_example_turns_its_own_way_about_its_centroid_with_its_offsets():
    dataset = bare_points()
    plan = make_plan(ExperimentConfig(rotate=True), dataset)
    batch = dataset.train.take([0, 0]).examples()
    keys = jax.random.split(jax.random.key(0), 2)
    turned = jax.jit(POINTS.augmented, static_argnums=(1, 2))(
        batch, plan.preprocessing, plan.augmentation, AugmentationKeys(keys, keys, keys, keys[0])
    )
    real = batch.mask[0]
    before = batch.positions[0, real]
    after = np.asarray(turned.positions)[:, real]
    assert np.abs(after[0] - after[1]).max() > 0.1
    for points, features in zip(after, np.asarray(turned.inputs)[:, real], strict=True):
        np.testing.assert_allclose(pdist(points), pdist(before), atol=1e-4)
        np.testing.assert_allclose(points.mean(axis=0), before.mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(features * plan.preprocessing.std, points - points.mean(axis=0), atol=1e-4)


def test_rotations_that_cannot_apply_are_refused():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, 4, 2))
    times = Dataset.from_arrays(features, [0, 1] * 10, positions=rng.normal(size=(20, 4)))
    cells = Dataset.from_arrays(features, [0, 1] * 10, positions=rng.integers(0, 3, (20, 4, 2)))
    for dataset, options, message in [
        (DATASET, {}, "rotate applies to volumes and tokens"),
        (times, {}, "two or more coordinates"),
        (cells, {"encoding": "learned"}, "needs whole-number positions"),
        (cells, {"encoding": "none"}, "never reads the positions"),
        (bare_points(position_unit=(1, 1, 5)), {}, "would distort"),
    ]:
        config = ExperimentConfig(rotate=True, **options)
        with pytest.raises(UsageError, match=message):
            require_effect(config, make_plan(config, dataset))


def write_xyz(path, elements, points):
    atoms = "".join(f"{name} {x:.9f} {y:.9f} {z:.9f}\n" for name, (x, y, z) in zip(elements, points, strict=True))
    path.write_text(f"{len(elements)}\n\n{atoms}")
    return path


def poses(points, rng):
    """The points turned, mirrored, moved far away, and all of these."""
    turn = stats.special_ortho_group.rvs(3, random_state=rng)
    mirror = np.array([1, -1, 1])
    return [points @ turn, points * mirror, points + np.array([3e4, -5, 700]), (points * mirror) @ turn - 1e5]


@pytest.mark.slow
@pytest.mark.parametrize("alphabet", ["CHO", "C"])
def test_with_distance_alone_a_molecules_pose_does_not_change_its_prediction(tmp_path, alphabet):
    """The training molecules are nearly flat, which would tempt a scale for each axis."""
    rng = np.random.default_rng(0)
    (tmp_path / "molecules").mkdir()
    rows = ["name,size"]
    for index in range(30):
        points = rng.normal(size=(rng.integers(3, 7), 3)) * [2, 1, 0.001]
        write_xyz(tmp_path / f"molecules/m{index}.xyz", rng.choice(list(alphabet), len(points)), points)
        rows.append(f"m{index},{pdist(points).mean()}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    data = {"data": str(tmp_path / "molecules"), "labels": tmp_path / "labels.csv", "task": "regression"}
    training = TINY | {"epochs": 30, "learning_rate": 0.005}
    assert run_experiment(ExperimentConfig(out=tmp_path / "run", **data, **training))["encoding"] == "distance"

    elements = rng.choice(list(alphabet), 6)
    points = rng.normal(size=(6, 3))
    shapes = [points, 2 * points, *poses(points, rng)]
    files = [write_xyz(tmp_path / f"{index}.xyz", elements, each) for index, each in enumerate(shapes)]
    files.append(write_xyz(tmp_path / "reversed.xyz", elements[::-1], points[::-1]))
    original, larger, *posed = (row["value"] for row in predict(tmp_path / "run", files))
    assert larger > original + 0.01
    np.testing.assert_allclose(posed, original, rtol=0, atol=1e-5)


def test_with_distance_alone_bare_points_show_no_direction():
    dataset = bare_points()
    preprocessing = make_plan(ExperimentConfig(encoding="distance"), dataset).preprocessing
    batch = dataset.train.examples()
    turn = stats.ortho_group.rvs(3, random_state=0).astype(np.float32)
    features = POINTS.prepared(batch, preprocessing).inputs
    turned = POINTS.prepared(batch._replace(inputs=batch.inputs @ turn), preprocessing).inputs
    assert np.std(features[batch.mask]) > 0.1
    np.testing.assert_allclose(turned, features, atol=1e-5)
