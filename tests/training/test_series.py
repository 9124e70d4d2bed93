"""The stem for sampled signals, and the presets that follow from the kind of data."""

import numpy as np
import pytest
from flax import nnx
from scipy import signal

from rpe_jax._errors import UsageError
from rpe_jax.data import Dataset, load_dataset
from rpe_jax.nn.stem_layers import SeriesEmbedding
from rpe_jax.training import ExperimentConfig, export_run, predict, probe_run, run_experiment
from rpe_jax.training.options.resolution import make_plan
from tests.study.made_up import DATASET


def stem_oracle(stem, series):
    """One series without padding, in float64."""
    changes = np.diff(series, axis=0)
    changes = changes / np.sqrt((changes**2).mean(axis=0) + 1e-6)
    x = np.hstack([series, np.vstack([np.zeros_like(series[:1]), changes])])
    for size, stage in zip(stem.pools, stem.stages, strict=True):
        kernel = np.asarray(stage.kernel[...], np.float64).reshape(5, x.shape[1], -1)
        padded = np.pad(x, ((2, 2), (0, 0)))
        x = np.hstack([signal.correlate2d(padded, kernel[..., out], "valid") for out in range(kernel.shape[2])])
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        x = np.array([x[start : start + size].mean(axis=0) for start in range(0, len(x), size)])
    return x @ np.asarray(stem.projection.kernel[...])


def test_the_stem_is_its_oracle_whatever_the_padding_holds():
    stem = SeriesEmbedding(6, 2, 8, rngs=nnx.Rngs(0))
    steps = np.random.default_rng(0).normal(size=(2, 20, 2)).astype(np.float32)
    lengths = np.array([20, 9])
    tokens = nnx.jit(SeriesEmbedding.__call__)(stem, steps, np.arange(20) < lengths[:, None])
    for ours, series, length in zip(tokens, steps, lengths, strict=True):
        expected = stem_oracle(stem, series[:length].astype(np.float64))
        np.testing.assert_allclose(ours[: len(expected)], expected, atol=1e-4)


def write_ts(path, count, steps):
    """Slow and fast waves, of unequal lengths."""
    rng = np.random.default_rng(0)
    lines = ["@univariate true", "@classLabel true slow fast", "@data"]
    for index in range(count):
        wave = np.sin(np.arange(steps - index % 7) * [0.2, 0.9][index % 2] + rng.uniform(0, 6))
        lines.append(",".join(f"{value:.3f}" for value in wave) + [":slow", ":fast"][index % 2])
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(("steps", "patch"), [(20, 1), (100, 2), (430, 8), (3000, 64)])
def test_a_series_of_any_length_becomes_at_most_64_tokens(tmp_path, steps, patch):
    plan = make_plan(ExperimentConfig(), load_dataset(write_ts(tmp_path / "waves.ts", 20, steps)))
    assert plan.model.series_patch == patch
    assert plan.tokens <= 64


def points(count, **options):
    features = np.random.default_rng(0).normal(size=(count, 3, 1))
    return Dataset.from_arrays(features, np.arange(count) % 2, positions=np.ones((count, 3, 1)).cumsum(1), **options)


@pytest.mark.parametrize("preset", ["series", "records"])
def test_training_is_long_enough_for_50_examples_and_not_too_long_for_100_000(preset):
    small, large = (make_plan(ExperimentConfig(preset=preset), points(count)) for count in (50, 100_000))
    assert small.total_steps >= 250
    assert 3 <= large.epochs <= 5


def test_a_patch_that_cannot_apply_is_refused():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20, 4, 1))
    plane = Dataset.from_arrays(features, [0, 1] * 10, positions=rng.normal(size=(20, 4, 2)))
    steps = Dataset.from_arrays(features, features[..., 0], positions=features, task="token-regression")
    for dataset, message in [(DATASET, "applies to tokens"), (plane, "one coordinate"), (steps, "a target each")]:
        with pytest.raises(UsageError, match=message):
            make_plan(ExperimentConfig(series_patch=2), dataset)
    assert make_plan(ExperimentConfig(preset="series"), steps).model.series_patch == 1


@pytest.mark.slow
def test_a_series_run_learns_predicts_exports_and_is_probed(tmp_path):
    data = write_ts(tmp_path / "waves.ts", 40, 140)
    run = tmp_path / "run"
    tiny = {"embed_dim": 8, "num_heads": 2, "depth": 1, "optimizer": "adamw", "learning_rate": 0.02, "epochs": 8}
    assert run_experiment(ExperimentConfig(data=str(data), out=run, **tiny))["test_accuracy"] == 1
    assert [row["label"] for row in predict(run, write_ts(tmp_path / "new.ts", 2, 150))] == ["slow", "fast"]
    assert export_run(run, tmp_path / "model.jax")["inputs"][0]["shape"] == [None, 140, 1]
    scores = probe_run(run)["scores"]
    assert scores["translated"] == scores["unchanged"] == 1
    assert scores["attention distance"] > 4
