"""The benchmarks count and report correctly. No test here depends on how fast anything is."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import overheads, pictures, reading, scaling, steps
from benchmarks.flops import model_flops, product_flops
from benchmarks.targets import step_targets
from benchmarks.workload import random_dataset
from rpe_jax.cli.entry import run_command
from rpe_jax.data import load_dataset
from rpe_jax.engine.devices import make_mesh
from rpe_jax.engine.epochs import time_interleaved
from rpe_jax.training import ExperimentConfig
from rpe_jax.training.options import presets
from rpe_jax.training.options.resolution import make_plan
from rpe_jax.training.run.building import build_model


@pytest.fixture
def tiny_preset(monkeypatch):
    reference = presets.PRESETS["reference"]
    tiny = {"embed_dim": 16, "depth": 1, "batch_size": 4}
    shrunk = reference._replace(options=lambda request: reference.options(request) | tiny)
    monkeypatch.setitem(presets.PRESETS, "reference", shrunk)


@pytest.mark.slow
def test_flops_of_the_reference_model_equal_a_count_by_hand():
    dataset = random_dataset("mnist", 4)
    plan = make_plan(ExperimentConfig(preset="reference", encoding="cayley"), dataset)
    width, tokens = 128, 17
    stem = 16 * 49 * width
    block = tokens * 12 * width**2 + 2 * tokens**2 * width
    last = tokens * 2 * width**2 + 10 * width**2 + 2 * tokens * width
    forward = 2 * 128 * (stem + 3 * block + last + width * 10)
    # The pixels need no gradient, so the stem has one backward product where the others have two.
    assert model_flops(dataset.train, plan) == (3 * forward - 2 * 128 * stem, forward)


def test_a_loop_counts_once_for_each_turn():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.map(jax.jit(lambda y: y @ y.T), x))(jnp.ones((5, 3, 7)))
    assert product_flops(jaxpr) == 5 * 2 * 3 * 3 * 7


def test_interleaving_gives_every_call_every_place_and_drops_the_warm_up():
    log = []
    times = time_interleaved([lambda name=name: log.append(name) for name in "abc"], rounds=6)
    rounds = [log[i : i + 3] for i in range(0, len(log), 3)]
    assert [len(each) for each in times] == [6, 6, 6]
    assert all(sorted(each) == ["a", "b", "c"] for each in rounds)
    assert all({each[place] for each in rounds} == {"a", "b", "c"} for place in range(3))


def test_targets_pair_by_round_and_take_the_faster_peer():
    def row(implementation, encoding, cost):
        times = [cost * drift for drift in (1, 3, 2)]
        facts = {"subject": "model", "architecture": "vit", "implementation": implementation, "encoding": encoding}
        return facts | {"train_rounds_ms": times, "eval_rounds_ms": times, "peak_share": 0.5}

    rows = [row("rpe_jax", "none", 8), row("rpe_jax", "rope-mixed", 10), row("rpe_jax", "cayley", 10.8)]
    rows += [row("torch eager", "rope", 30), row("torch.compile", "rope", 14.58)]
    assert {target.what: target.row()[1::2] for target in step_targets(rows)} == {
        "faster PyTorch peer / cayley, train": ("1.35", "MISSED"),
        "faster PyTorch peer / cayley, inference": ("1.35", "met"),
        "cayley / rope-mixed, train": ("1.08", "met"),
        "cayley / rope-mixed, inference": ("1.08", "MISSED"),
        "rope-mixed / none, train": ("1.25", "MISSED"),
        "cayley's share of the matmul peak, train": ("0.50", "met"),
    }
    in_bfloat16 = {each.what: each.row()[1:] for each in step_targets([*rows, row("rpe_jax, float32", "cayley", 16.2)])}
    assert in_bfloat16["float32 / bfloat16, train"] == ("1.50", "at least 1.35", "met")
    assert in_bfloat16["faster PyTorch peer / cayley, train"] == ("1.35", "at least 1.6", "MISSED")


@pytest.mark.usefixtures("tiny_preset")
@pytest.mark.slow
def test_steps_reports_each_encoding_in_order_without_any_data(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    flags = ["--data", "mnist", "--preset", "reference", "--encodings", "rope", "none", "--rounds", "2", "--json"]
    assert run_command("steps", steps.Arguments, steps.run, flags) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["encoding"] for row in rows] == ["rope", "none"]
    for row in rows:
        assert row["train_step_ms"] == pytest.approx(np.median(row["train_rounds_ms"]), abs=1e-3)
        assert row["peak_share"] == pytest.approx(row["train_gflops"] / row["matmul_peak_gflops"])
        assert min(row["eval_step_ms"], row["train_memory_bytes"]) > 0
        assert row["versions"]["jax"] == jax.__version__
    steps.show(rows)
    assert "Matmul peak" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_preset")
def test_epoch_overhead_adds_its_parts():
    dataset = random_dataset("mnist", 2048)
    plan = make_plan(ExperimentConfig(preset="reference", encoding="none"), dataset)
    parts = overheads.epoch_overhead(plan, dataset, make_mesh(), steps=2, rounds=1)
    assert parts["epoch_ratio"] > parts["feeding_ratio"] > 0


@pytest.mark.parametrize(
    ("module", "flags", "cause"),
    [
        (steps, ["--encodings", "caley"], "Did you mean 'cayley'"),
        (steps, ["--data", "mnsit"], "Did you mean 'mnist'"),
        (steps, ["--rounds", "0"], "rounds"),
        (scaling, ["--encodings", "learned"], "does not act wholly inside"),
        (scaling, ["--tokens", "0"], "at least 1"),
    ],
)
def test_bad_flags_exit_with_2(module, flags, cause, capsys):
    assert run_command("benchmark", module.Arguments, module.run, flags) == 2
    assert cause in capsys.readouterr().err


def test_missing_peers_stop_the_run_before_its_first_sweep_but_not_the_parsing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mambapy", None)
    monkeypatch.setattr(scaling, "data_sweep", lambda arguments: pytest.fail("a sweep started"))
    assert scaling.Arguments(peers=True).peers
    assert run_command("benchmark", scaling.Arguments, scaling.run, ["--peers"]) == 2
    assert "mambapy. In the project's folder: pip install '.[peers]'" in capsys.readouterr().err


def test_the_picture_benchmark_writes_what_it_counts(tmp_path):
    pictures._write(tmp_path / "pictures", 105)
    data = load_dataset(tmp_path / "pictures", validation_fraction=0)
    assert (len(data.train) + len(data.test), data.num_classes, data.test.inputs.shape[1:]) == (105, 10, (32, 32, 3))


@pytest.mark.slow
def test_scaling_writes_its_plot_and_rows(tmp_path, capsys):
    flags = ["--tokens", "6", "64", "--encodings", "none", "--batch-sizes", "--examples", "--rounds", "1", "--json"]
    assert run_command("scaling", scaling.Arguments, scaling.run, [*flags, "--plot", str(tmp_path / "p.png")]) == 0
    small, large = json.loads(capsys.readouterr().out)["sweeps"]["tokens"]
    assert (small["size"], large["size"]) == (6, 64)
    assert small["bytes"] < large["bytes"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("cut", [False, True])
def test_the_pytorch_peer_computes_the_same_function(cut):
    torch = pytest.importorskip("torch")
    pytest.importorskip("rotary_embedding_torch")
    from benchmarks.peers.torch_vit import TorchViT

    dataset = random_dataset("cifar10", 3)
    config = ExperimentConfig(preset="reference", encoding="rope(learned=false)", embed_dim=16, depth=2, patch_size=8)
    plan = make_plan(config, dataset)
    ours, peer = build_model(plan), TorchViT(plan, cut)

    def give(layer, *denses):
        layer.weight.data = torch.tensor(np.concatenate([dense.kernel[...] for dense in denses], axis=1).T)
        layer.bias.data.zero_()

    give(peer.stem, ours.stem.projection)
    give(peer.head[1], ours.head)
    peer.class_token.data = torch.tensor(np.array(ours.class_token[...])[None])
    for theirs, block in zip(peer.blocks, ours.blocks, strict=True):
        give(theirs.qkv, block.token_mixer.query, block.token_mixer.key, block.token_mixer.value)
        give(theirs.output, block.token_mixer.output)
        give(theirs.mlp[0], block.channel_mixer.up)
        give(theirs.mlp[2], block.channel_mixer.down)
    # The peer's class token is at 0 and its patches follow. These positions keep their centroid at 0 too.
    positions = np.array([-8, -7, -6, -5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7, 8], np.float32)
    rotary = peer.blocks[0].rotary
    rotary.cache_if_possible = False
    rotary.get_seq_pos = lambda count, **_: torch.tensor([0.0, *positions])[:count]
    expected = jax.jit(lambda x: ours(plan.preprocessing.normalised(x), positions))(dataset.train.inputs)
    np.testing.assert_allclose(peer(torch.tensor(dataset.train.inputs)).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("name", reading.CASES)
def test_the_files_for_reading_have_the_size_that_is_reported(tmp_path, name):
    data = load_dataset(**reading.CASES[name].write(tmp_path, 30))
    splits = data.train, data.validation, data.test
    sizes = {
        "rows": sum(split.lengths.sum() for split in splits),
        "columns": data.train.inputs.shape[-1],
        "files": sum(map(len, splits)),
        "series": sum(map(len, splits)),
    }
    assert sizes[name.partition("-")[2]] == 30
