import numpy as np
import pytest

from rpe_jax import UsageError
from rpe_jax.data import Dataset, data_to_predict, data_to_score, load_dataset
from tests.data.trained import trained_on

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (40, 6, 8, 1), np.uint8)
BRIGHTNESS = IMAGES.mean(axis=(1, 2, 3))
TIMES = [RNG.permutation(length) * 1.0 for length in RNG.integers(2, 7, 40)]
FEATURES = [10 * times + RNG.random() for times in TIMES]


def splits(data):
    return data.train, data.validation, data.test


def saved(tmp_path, name="data.npz", **arrays):
    np.savez(tmp_path / name, **arrays)
    return tmp_path / name


def test_regression_targets_stay_with_their_examples(tmp_path):
    data = load_dataset(saved(tmp_path, x=IMAGES, y=BRIGHTNESS[:, None]), task="regression")
    assert (data.task, data.class_names) == ("regression", ("target",))
    for split in splits(data):
        np.testing.assert_array_equal(split.labels, split.inputs.mean(axis=(1, 2, 3)), strict=True)
    assert Dataset.from_arrays(IMAGES, BRIGHTNESS, task="regression").fingerprint == data.fingerprint
    quartiles = np.searchsorted(np.quantile(BRIGHTNESS, [0.25, 0.5, 0.75]), data.test.labels)
    assert np.bincount(quartiles).tolist() == [2, 2, 2, 2]


def test_missing_columns_are_nan_or_minus_one():
    labels = np.stack([np.arange(40) % 2, np.arange(40) % 3 - 1], axis=1)
    data = Dataset.from_arrays(IMAGES, labels, task="multi-label", class_names=["a", "b"])
    with_nan = Dataset.from_arrays(IMAGES, np.where(labels < 0, np.nan, labels), task="multi-label")
    assert with_nan.fingerprint == data.fingerprint
    assert sum((split.labels == -1).sum() for split in splits(data)) == 14


@pytest.mark.parametrize("task", ["token-classification", "token-regression"])
def test_the_labels_of_tokens_follow_them_as_they_are_sorted(task):
    labels = [np.where(times == 1, np.nan, times % 2 + 4) for times in TIMES]
    data = Dataset.from_arrays(FEATURES, labels, positions=TIMES, task=task)
    for split in splits(data):
        times = split.positions[..., 0]
        known = split.mask & (times != 1)
        assert (np.diff(times)[split.mask[:, 1:]] == 1).all()
        if task == "token-regression":
            np.testing.assert_array_equal(split.labels, np.where(known, times % 2 + 4, np.nan))
        else:
            assert data.class_names == ("4", "5")
            np.testing.assert_array_equal(split.labels, np.where(known, times % 2, -1))

    (new,) = data_to_predict(trained_on(data), FEATURES[:5], TIMES[:5])
    for positions, places, times in zip(new.split.positions, new.token_places, TIMES[:5], strict=True):
        np.testing.assert_array_equal(positions[places, 0], times)


def test_patches_have_labels_in_rows():
    labels = IMAGES[:, ::2, ::2, 0] % 3
    data = Dataset.from_arrays(IMAGES, labels, task="token-classification")
    np.testing.assert_array_equal(data.test.labels, data.test.inputs[:, ::2, ::2].reshape(-1, 12) % 3)
    flat = Dataset.from_arrays(IMAGES, labels.reshape(40, 12), task="token-classification")
    assert flat.fingerprint == data.fingerprint


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (BRIGHTNESS, None, "--task regression"),
        (BRIGHTNESS.astype(str), None, "look like measurements.* --task regression"),
        (np.arange(40) * 7, None, "look like measurements.* --task regression"),
        (np.ones((40, 3)), None, "not one-hot.* multi-label"),
        (["a", "b"] * 20, "regression", "needs numbers, but .* are texts"),
        (np.ones(40), "regression", "are all 1, so there is nothing to learn"),
        (np.ones((40, 2, 3)), "regression", "token-regression"),
        (np.arange(80).reshape(40, 2), "multi-label", "'target 0' .* holds 2"),
        (np.ones((40, 5)), "token-regression", "have 6 x 8, 3 x 4 patches"),
        (np.full((40, 12), 0.5), "token-classification", "--task token-regression"),
        (BRIGHTNESS, "ranking", "Unknown task"),
    ],
)
def test_a_mismatch_of_targets_and_task_names_its_cause(labels, task, message):
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays(IMAGES, labels, task=task)


def test_labels_for_tokens_and_for_examples_are_not_mistaken():
    with pytest.raises(UsageError, match="needs a label for each token"):
        Dataset.from_arrays(FEATURES, BRIGHTNESS, positions=TIMES, task="token-regression")
    with pytest.raises(UsageError, match="add --task token-classification"):
        Dataset.from_arrays(FEATURES, TIMES, positions=TIMES)


def test_built_in_data_has_classes():
    with pytest.raises(UsageError, match="--task regression does not apply to points-3d"):
        load_dataset("points-3d", task="regression")


def test_other_data_is_read_with_the_runs_task_and_columns(tmp_path):
    targets = np.stack([BRIGHTNESS, -BRIGHTNESS], axis=1)
    run = trained_on(load_dataset(saved(tmp_path, x=IMAGES, y=targets, target_names=["up", "down"]), task="regression"))
    assert data_to_score(run).fingerprint == run.record.fingerprint
    other = saved(tmp_path, "other.npz", x=IMAGES[:9, ::-1], y=targets[:9, ::-1], target_names=["down", "up"])
    np.testing.assert_array_equal(data_to_score(run, other).test.labels, targets[:9])
    other = saved(tmp_path, "other.npz", x=IMAGES[:9], y=targets[:9], target_names=["up", "left"])
    with pytest.raises(UsageError, match="lacks targets that this run predicts: 'down'"):
        data_to_score(run, other)
