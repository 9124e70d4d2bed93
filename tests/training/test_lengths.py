"""Taking uneven examples by their length changes the work, and not the result."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from rpe_jax.data import Augmentation, Dataset, LazyRows, Preprocessing
from rpe_jax.engine import batches, compiling
from rpe_jax.engine.batches import LengthLayout, choose_buckets, epoch_rows
from rpe_jax.engine.devices import make_mesh
from rpe_jax.engine.evaluator import Evaluator
from rpe_jax.engine.steps import Recipe
from rpe_jax.engine.trainer import PrefetchConfig, Trainer
from rpe_jax.nn import VisionTransformer, create_experimental_vit
from rpe_jax.training import ExperimentConfig, predict, run_experiment
from tests.training.runs import outcome, stopping_at

SGD = optax.sgd(0.1)
SHAPE = {"stem": "tokens", "coords": 1, "in_channels": 2, "embed_dim": 8, "num_heads": 2, "mlp_ratio": 1}
TINY = {"embed_dim": 8, "num_heads": 2, "depth": 1, "optimizer": "adamw", "batch_size": 7, "epochs": 3}


def uneven_arrays(count=60, longest=40):
    rng = np.random.default_rng(0)
    sizes = np.where(np.arange(count) % 6, rng.integers(1, 9, count), rng.integers(longest - 5, longest + 1, count))
    features = [rng.normal(size=(size, 2)) for size in sizes]
    return features, [np.sort(rng.uniform(0, 9, size)) for size in sizes]


def uneven(task, **options):
    features, times = uneven_arrays(**options)
    labels = [int(each[0, 0] > 0) for each in features]
    if task == "token-regression":
        labels = [each[:, 0] for each in features]
    return Dataset.from_arrays(features, labels, positions=times, task=task)


@pytest.fixture
def any_saving(monkeypatch):
    """Tiny data is cut up too."""
    monkeypatch.setattr(batches, "_LEAST_WORK", 0)
    monkeypatch.setattr(batches, "_MOST_BUCKETS", 2)


def never_cut(monkeypatch):
    monkeypatch.setattr(compiling, "choose_buckets", lambda *arguments: None)


def model_for(dataset, **options):
    task = dataset.make_task()
    options |= {"num_classes": len(task.names), "per_token": task.per_token}
    return VisionTransformer(**SHAPE, depth=1, encoding="rope", rngs=nnx.Rngs(0), **options)


def trainer_for(dataset, devices=1, prefetch=None, batch_size=7):
    recipe = Recipe(
        task=dataset.make_task(),
        optimizer=SGD,
        batch_size=batch_size,
        preprocessing=Preprocessing(mean=dataset.mean, std=dataset.std),
        augmentation=Augmentation(position_rescale=2),
    )
    model = model_for(dataset, dropout=0.2, stochastic_depth=0.2)
    return Trainer(model, recipe, dataset.train, seed=0, mesh=make_mesh(devices), prefetch=prefetch)


def after_an_epoch(trainer, dataset):
    rows = epoch_rows(len(dataset.train), trainer.program.recipe.batch_size, seed=0, epoch=0)
    figures = np.array(list(trainer.run(rows, first=0)))
    return np.concatenate([figures.ravel(), *map(np.ravel, jax.tree.leaves(trainer.params()))])


@pytest.mark.slow
@pytest.mark.usefixtures("any_saving")
@pytest.mark.parametrize(
    ("task", "devices", "prefetch", "batch_size"),
    [
        ("classification", 2, None, 7),
        pytest.param("token-regression", 1, PrefetchConfig(resident=True, steps=2, ahead=4), 7, marks=pytest.mark.slow),
        pytest.param(
            "token-regression", 4, PrefetchConfig(resident=False, steps=1, ahead=2), 50, marks=pytest.mark.slow
        ),
    ],
)
def test_steps_equal_those_with_all_the_padding(task, devices, prefetch, batch_size, monkeypatch):
    monkeypatch.setattr("rpe_jax.data.split.LARGE_BYTES", 0 if prefetch is None else 2**27)
    dataset = uneven(task)
    cut = trainer_for(dataset, devices, prefetch, batch_size)
    assert isinstance(cut.program.layout, LengthLayout)
    assert len(cut.program.layout.buckets) == 2
    never_cut(monkeypatch)
    whole = trainer_for(dataset, batch_size=batch_size)
    np.testing.assert_allclose(after_an_epoch(cut, dataset), after_an_epoch(whole, dataset), atol=2e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("any_saving")
@pytest.mark.parametrize("task", ["classification", "token-regression"])
def test_scores_and_outputs_equal_those_with_all_the_padding(task, monkeypatch):
    dataset = uneven(task)
    split = dataset.train
    task = dataset.make_task()
    preprocessing = Preprocessing(mean=dataset.mean, std=dataset.std)
    evaluator = Evaluator(model_for(dataset), split.kind, batch_size=7, preprocessing=preprocessing, mesh=make_mesh(2))
    assert len(evaluator._groups(split)) == 2
    outputs = list(evaluator.outputs(split))
    scores = task.score(evaluator.outcomes(split, task))
    never_cut(monkeypatch)
    assert scores == pytest.approx(task.score(evaluator.outcomes(split, task)), abs=1e-5)
    for ours, whole, length in zip(outputs, evaluator.outputs(split), split.lengths, strict=True):
        real = slice(length if task.per_token else None)
        np.testing.assert_allclose(ours[real], whole[real], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        *({"token_mixer": name} for name in ("fourier", "linear", "mamba")),
        {"token_mixer": "gla(convolution=false)"},
        {"attention_neighbours": 9},
        {"series_patch": 4},
    ],
    ids=str,
)
def test_no_model_depends_on_the_amount_of_padding(options):
    model = create_experimental_vit(**SHAPE, depth=2, num_classes=3, encoding="sinusoidal", **options)
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 21, 2)).astype(np.float32)
    times = rng.normal(size=(3, 21, 1)).astype(np.float32)
    mask = np.arange(21) < np.array([[7], [5], [1]])
    call = nnx.jit(
        lambda model, tokens: model(features[:, :tokens], times[:, :tokens], mask=mask[:, :tokens]), static_argnums=1
    )
    np.testing.assert_allclose(call(model, 7), call(model, 21), atol=1e-5)


def padded_tokens(batch, sizes):
    """Walk through a batch by hand, from its longest example down."""
    waiting = sorted(batch, reverse=True)
    total = 0
    while waiting:
        size = min(size for size in sizes if size.tokens >= waiting[0])
        total += size.tokens * size.examples
        del waiting[: size.examples]
    return total


@pytest.mark.parametrize(
    "lengths",
    [
        np.array([10] * 300 + [2000]),
        np.array([10] * 30_000 + [50] * 20 + [30_000]),
        np.random.default_rng(0).lognormal(4, 1, 5000).astype(int) + 1,
    ],
    ids=["one-long", "rare-long", "log-normal"],
)
def test_the_padding_is_less_than_the_real_tokens(lengths):
    sizes = choose_buckets(lengths, lengths.max(), 32, make_mesh(1))
    assert len(sizes) <= 6
    batches = np.array_split(np.random.default_rng(1).permutation(lengths), len(lengths) // 32 + 1)
    assert sum(padded_tokens(batch, sizes) for batch in batches) < 2 * lengths.sum()


def test_small_or_even_data_is_compiled_once():
    assert choose_buckets(np.arange(200) % 20 + 7, 29, 16, make_mesh(1)) is None
    assert choose_buckets(np.arange(20_000) % 5 + 96, 100, 16, make_mesh(1)) is None


def test_a_long_example_in_another_split_costs_training_nothing():
    assert [size.tokens for size in choose_buckets(np.full(300, 10), 2000, 16, make_mesh(1))] == [10]


def test_a_step_is_sent_the_real_tokens(monkeypatch):
    monkeypatch.setattr("rpe_jax.data.split.LARGE_BYTES", 0)
    sizes = [2000] + [10] * 300
    features = [np.arange(2.0 * size).reshape(size, 2) + index for index, size in enumerate(sizes)]
    split = ["train"] * 290 + ["test"] * 11
    labels = np.arange(301) % 2
    dataset = Dataset.from_arrays(features, labels, positions=list(map(np.arange, sizes)), split=split)
    assert isinstance(dataset.train.inputs, LazyRows)
    data, *_ = trainer_for(dataset, batch_size=32)._arguments(epoch_rows(len(dataset.train), 32, 0, 0)[:1], 0, False)
    assert len(data.tokens.inputs) <= 2000 + 31 * 10


@pytest.mark.slow
@pytest.mark.usefixtures("any_saving")
def test_a_resumed_run_ends_with_the_same_bits_and_predicts_in_order(tmp_path):
    dataset = uneven("classification")
    config = ExperimentConfig(encoding="rope", dropout=0.1, out=tmp_path / "whole", **TINY)
    run_experiment(config, dataset=dataset)
    stopped = dataclasses.replace(config, out=tmp_path / "stopped")
    with stopping_at(8):
        run_experiment(stopped, dataset=dataset)
    assert run_experiment(stopped, dataset=dataset)["resumed_from_step"] >= 8
    np.testing.assert_equal(outcome(tmp_path / "stopped"), outcome(tmp_path / "whole"))

    features, times = uneven_arrays()
    together = predict(tmp_path / "whole", features, positions=times)
    for index in (0, 1, 59):
        (alone,) = predict(tmp_path / "whole", [features[index]], positions=[times[index]])
        assert together[index]["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-5)
