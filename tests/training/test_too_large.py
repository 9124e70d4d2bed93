"""What cannot fit is refused from its shapes, before anything is built."""

import re
import sys

import jax
import pytest

from rpe_jax import UsageError
from rpe_jax.cli import main
from rpe_jax.engine import compiling, devices
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run import building, experiment
from rpe_jax.training.run.building import build_model
from tests.training.runs import python

HUGE = 100_000_000
NEEDS = r"would need (at least )?[\d,.]+ [MGT]iB of memory"


@pytest.fixture(autouse=True)
def four_gigabytes(monkeypatch):
    monkeypatch.setattr(devices, "memory_for_this_process", lambda: 4 * 2**30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embed_dim": 100_000}, "parameters"),
        ({"depth": 100_000}, "100,000 blocks"),
        ({"mlp_ratio": 1e9}, NEEDS),
        ({"batch_size": HUGE}, "a batch of 100,000,000 examples"),
        ({"resolution": "4000x4000"}, "1,000,000 tokens"),
        ({"encoding": f"householder(reflections={HUGE})"}, NEEDS),
        ({"encoding": f"shaw(max_offset={HUGE})"}, NEEDS),
        ({"encoding": f"continuous(hidden={HUGE})"}, "hidden must be at most"),
        ({"token_mixer": f"mamba(d_state={HUGE})", "encoding": "learned"}, NEEDS),
        ({"token_mixer": f"mamba(expand={HUGE})", "encoding": "learned"}, NEEDS),
        ({"token_mixer": "mamba(d_conv=100000)", "encoding": "learned"}, "d_conv must be at most"),
        ({"token_mixer": f"kan(grid_size={HUGE})"}, "grid_size must be at most"),
        ({"channel_mixer": "kan(spline_order=1000)"}, "spline_order must be at most"),
        ({"channel_mixer": f"kan(basis=sine,grid_size={HUGE})"}, "grid_size must be at most"),
        ({"channel_mixer": "conv-mlp(kernel_size=1001)"}, "kernel_size must be at most"),
        ({"channel_mixer": f"gr-kan(order=({HUGE},4))"}, "order must be at most"),
        ({"epochs": 10**20}, "epochs is too large"),
        ({"epochs": 10**12}, "a run takes at most"),
    ],
    ids=str,
)
def test_training_is_refused_before_the_model_is_built(options, message, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "Loop", lambda *_: pytest.fail("the model was built"))
    with pytest.raises(UsageError, match=message):
        tiny.train(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", [["evaluate", "--resolution"], ["probe", "--resolutions"]])
def test_a_stored_run_refuses_a_huge_resolution(command, tiny, capsys):
    name, flag = command
    assert main([name, str(tiny.finished), flag, "4000x4000", "--data-dir", str(tiny.data_dir)]) == 2
    assert re.search(f"{NEEDS}|On a CPU the limit is 250,000 tokens", capsys.readouterr().err)


@pytest.mark.parametrize("options", [{"depth": 3}, {"token_mixer": ("softmax", "linear"), "depth": 2}], ids=str)
def test_the_count_of_weights_is_the_built_models(options, tiny):
    plan = make_plan(tiny.config("unused", **options), tiny.dataset)
    built = jax.eval_shape(lambda: jax.tree.leaves(build_model(plan)))
    assert building._count_weights(plan) == sum(array.size for array in built)


@pytest.mark.slow
def test_what_the_estimate_misses_is_refused_once_the_step_is_compiled(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "require_room", lambda *_, **__: None)
    monkeypatch.setattr(devices, "memory_for_this_process", lambda: 1000)
    monkeypatch.setattr(compiling, "_compile", compiling._compile.__wrapped__)
    with pytest.raises(UsageError, match="one step's intermediate arrays"):
        tiny.train(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_limit_on_the_process_counts(tiny, tmp_path):
    capped = "import resource, runpy; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); "
    capped += "runpy.run_module('rpe_jax', run_name='__main__')"
    with python("-c", capped, *tiny.command(tmp_path / "run", embed_dim=8192)) as child:
        _, errors = child.communicate(timeout=600)
    assert child.returncode == 2
    assert re.search(r"would need at least [\d.]+ GiB of memory.* but there is [01]\.\d GiB", errors)
