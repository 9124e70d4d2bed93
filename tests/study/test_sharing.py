"""Runs that differ in a sparse pattern, a fold or a learning rate share their programs, and nothing else."""

import dataclasses

import jax
import numpy as np
import pytest

from rpe_jax.engine import compiling, epoch_rows, forward, make_mesh, steps
from rpe_jax.engine.sharing import Statistics
from rpe_jax.engine.trainer import Trainer
from rpe_jax.study import StudyConfig
from rpe_jax.study.plan import plan_study
from rpe_jax.training import build_evaluator, build_model, build_trainer, make_plan
from rpe_jax.training.run import building
from rpe_jax.training.run.checkpoints import named_arrays
from tests.training.runs import outcome, stopping_at

pytestmark = pytest.mark.usefixtures("quick_compile")
TINY = {"depth": 1, "embed_dim": 16, "num_heads": 2, "batch_size": 8, "optimizer": "adamw", "epochs": 1}
SPARSE = ["cayley", "sparse-cayley(fraction=0.2)", "sparse-cayley(fraction=0.6)", "sparse-cayley(fraction=0.6,seed=1)"]


@pytest.fixture
def compilations():
    """Count the train and forward programs that are compiled."""
    compiling._compile.cache_clear()
    return lambda: compiling._compile.cache_info().misses


@pytest.fixture
def points(tmp_path):
    """Uneven classes and wide features, so that each fold has its own statistics."""

    def write(task):
        generator = np.random.default_rng(0)
        labels = generator.normal(50, 9, 50) if task == "regression" else np.arange(50) % 7 // 3
        features = generator.normal(3, 5, (50, 4, 2))
        np.savez(tmp_path / "points.npz", x=features, positions=generator.normal(size=(50, 4, 2)), y=labels)
        return {"data": str(tmp_path / "points.npz"), "task": task, "out": tmp_path / "study", "seeds": 1}

    return write


def perform(config):
    """Train a study's runs in this process, and return their jobs' groups."""
    jobs = plan_study(config, None).pending()
    for job in jobs:
        job.run.parent.mkdir(parents=True, exist_ok=True)
        job.perform()
    assert len({job.key for job in jobs}) == len(jobs)
    return [job.group for job in jobs]


def trained(plan, split):
    model = build_model(plan)
    trainer = build_trainer(plan, model, split, make_mesh(1))
    metrics = list(trainer.run(epoch_rows(len(split), plan.batch_size, 0, 0)[:3], 0))
    trainer.update(model)
    return model, named_arrays((metrics, trainer.params(), trainer.optimizer_state()))


def require_close(ours, expected):
    assert ours.keys() == expected.keys()
    for name in expected:
        if "key.bias" not in name:  # its gradient can be rounding alone, which Adam enlarges
            np.testing.assert_allclose(ours[name], expected[name], rtol=1e-3, atol=1e-5, err_msg=name, strict=True)


def test_sparse_fractions_compile_once(points, compilations):
    groups = perform(StudyConfig(**TINY, **points("classification"), encodings=SPARSE))
    assert (len(groups), len(set(groups)), compilations()) == (4, 1, 2)


@pytest.mark.parametrize(("task", "options"), [("regression", {}), ("classification", {"class_weights": "balanced"})])
def test_folds_and_learning_rates_compile_once(points, compilations, task, options):
    config = StudyConfig(**TINY, **points(task), **options, encodings=["rope"], folds=3, learning_rates=[1e-3, 1e-2])
    groups = perform(config)
    assert (len(groups), len(set(groups)), compilations()) == (9, 1, 2)


def test_other_variants_have_other_groups(points):
    encodings = ["cayley", "cayley(scope=shared)", "rope-mixed", "sinusoidal+sparse-cayley"]
    jobs = plan_study(StudyConfig(**TINY, **points("classification"), encodings=encodings), None).pending()
    assert len({job.group for job in jobs}) == 4


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("sparse-cayley(fraction={})", {"depth": 2}),
        ("learned+sparse-cayley(fraction={},scope=model,rotary_dim=4)", {"share_encoding": True}),
    ],
)
def test_a_shared_step_trains_each_pattern_as_its_own_step_does(tiny, monkeypatch, spec, options):
    split = tiny.dataset.train
    configs = [tiny.config(None, encoding=spec.format(fraction), embed_dim=16, **options) for fraction in (0.6, 0.3)]
    other, plan = (make_plan(config, tiny.dataset) for config in configs)
    trained(other, split)
    model, shared = trained(plan, split)
    assert all(array.all() for name, array in shared.items() if name.endswith("skew"))

    outputs = list(build_evaluator(plan, model, make_mesh(1)).outputs(split))
    model.eval()
    direct = jax.jit(lambda model: forward(model, split.kind, plan.preprocessing, split.examples()))(model)
    np.testing.assert_allclose(outputs, direct, atol=1e-5)

    def unshared(model, recipe, *arguments, **keywords):
        return Trainer(model, dataclasses.replace(recipe, masks_sparse=False), *arguments, **keywords)

    monkeypatch.setattr(building, "Trainer", unshared)
    require_close(shared, trained(plan, split)[1])


@pytest.mark.parametrize(("task", "options"), [("regression", {}), ("classification", {"class_weights": "balanced"})])
def test_a_shared_step_uses_each_folds_own_statistics(points, monkeypatch, task, options):
    folds = plan_study(StudyConfig(**TINY, **points(task), **options, encodings=["rope"], folds=3), None).folds
    other, _, plan = (make_plan(fold.pending()[0].config, fold.dataset) for fold in folds)
    assert other.task != plan.task
    assert other.preprocessing != plan.preprocessing
    split = folds[2].dataset.train
    model, _ = trained(other, folds[0].dataset.train)
    list(build_evaluator(other, model, make_mesh(1)).outputs(split))
    model, shared = trained(plan, split)

    outputs = list(build_evaluator(plan, model, make_mesh(1)).outputs(split))
    model.eval()
    direct = jax.jit(lambda model: forward(model, split.kind, plan.preprocessing, split.examples()))(model)
    np.testing.assert_allclose(outputs, direct, atol=1e-5)

    monkeypatch.setattr(steps, "without_statistics", lambda holder: holder)
    monkeypatch.setattr(Statistics, "bind", lambda self, preprocessing, task: (preprocessing, task))
    require_close(shared, trained(plan, split)[1])


def test_a_sparse_run_resumes_exactly_and_stores_only_its_own_entries(tiny, tmp_path):
    options = {"encoding": "sparse-cayley(fraction=0.5)", "epochs": 2}
    tiny.train(tmp_path / "whole", **options)
    with stopping_at(4):
        tiny.train(tmp_path / "resumed", **options)
    tiny.train(tmp_path / "resumed", **options)
    whole = outcome(tmp_path / "whole")
    np.testing.assert_equal(outcome(tmp_path / "resumed"), whole)
    assert [array.shape for name, array in whole.items() if name.endswith("skew")] == [(2, 3)] * 3
