"""The penalty on rational coefficients, resizing in the step, and the preset that needs both."""

import jax
import numpy as np
import pytest
from flax import nnx

from benchmarks.workload import random_dataset
from rpe_jax import UsageError
from rpe_jax.diagnostics import ProbeOptions
from rpe_jax.nn.kan import rational_functions
from rpe_jax.training import ExperimentConfig, evaluate_run, load_model, probe_run
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.building import build_model
from rpe_jax.training.run.folder import RunFolder

pytestmark = pytest.mark.usefixtures("quick_compile")
KAT = {"architecture": "kat", "encoding": "none", "dropout": 0, "crop_padding": 0, "flip": False, "warmup": 0}


@pytest.mark.slow
def test_the_penalty_pulls_the_coefficients_and_is_logged_apart(tiny, tmp_path):
    options = KAT | {"resolution": (4, 8), "max_steps": 1, "weight_decay": 0, "rational_l2": 1e4, "clip_norm": 0}
    result = tiny.train(tmp_path, **options)
    start = rational_functions(build_model(make_plan(tiny.config(None, **options), tiny.dataset)))
    (row,) = RunFolder(tmp_path).metrics()
    squares = sum(np.square(x).sum() for function in start for x in jax.tree.leaves(function))
    assert row["train_penalty"] == pytest.approx(1e4 * squares, rel=1e-5)
    assert 1 < row["train_loss"] < 4
    model = load_model(tmp_path)
    for before, after in zip(jax.tree.leaves(start), jax.tree.leaves(rational_functions(model)), strict=True):
        large = np.abs(before) > 0.01  # Adam's first step is the learning rate, against the gradient
        np.testing.assert_allclose((before - after)[large], 0.02 * np.sign(before)[large], rtol=1e-3)

    assert model.config.image_shape == (4, 8)
    scores = evaluate_run(tmp_path, dataset=tiny.dataset)
    assert (scores["resolution"], scores["test_loss"]) == ([4, 8], result["test_loss"])
    options = ProbeOptions(shifts=(), resolutions=(), radii=(), neighbours=())
    found = probe_run(tmp_path, dataset=tiny.dataset, options=options)
    assert found["accuracy"] == result["test_accuracy"] and "activations.png" in found["pictures"]


def test_the_penalty_needs_rational_layers(tiny):
    with pytest.raises(UsageError, match="needs gr-kan layers"):
        make_plan(tiny.config(None, rational_l2=0.1), tiny.dataset)


def test_a_resolution_that_no_patch_suits_is_refused(tiny):
    with pytest.raises(UsageError, match="such as 96x96"):
        make_plan(tiny.config(None, resolution=97, patch_size=None), tiny.dataset)


def test_the_large_preset():
    data = random_dataset("cifar10", 64)
    plan = make_plan(ExperimentConfig(preset="kat-cifar"), data)
    assert (plan.preprocessing.resolution, plan.model.dims.grid, plan.batch_size) == ((224, 224), (14, 14), 64)
    assert plan.model.channel_mixer == "gr-kan(groups=4,order=(3,3),share=none)"
    assert make_plan(ExperimentConfig(preset="kat-cifar", architecture="vit"), data).model.channel_mixer == "mlp"
    one_block = make_plan(ExperimentConfig(preset="kat-cifar", depth=1), data)
    model = nnx.eval_shape(lambda: build_model(one_block))
    total, block = (sum(x.size for x in jax.tree.leaves(nnx.state(m, nnx.Param))) for m in (model, model.blocks[0]))
    assert round((total + (plan.model.depth - 1) * block) / 1e6) == 86
