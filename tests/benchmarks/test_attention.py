"""The attention benchmark compares like with like. No test here depends on how fast anything is."""

import json

import jax
import numpy as np
import pytest

from benchmarks.attention import command, suites
from benchmarks.attention.cases import Case, our_contestant
from rpe_jax import encoding
from rpe_jax.cli.entry import run_command


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("spec", ["rope(learned=false,base=10000)", "alibi"])
def test_the_peer_computes_the_same_value_and_gradients(spec, causal):
    pytest.importorskip("rotary_embedding_torch")
    from benchmarks.peers.torch_attention import torch_contestant

    case = Case(spec, heads=3, head_dim=8, causal=causal, tokens=40, batch=2, dtype="float32")
    output, (_, *gradients) = our_contestant(case, None).call()
    peer = torch_contestant(case, "cpu")
    for ours, theirs in zip([output, *gradients], peer.call(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().transpose(1, 2), atol=1e-4)
    if spec == "alibi":
        assert peer.working_bytes >= 3 * 40 * 40 * 4


@pytest.mark.slow
def test_it_writes_a_row_for_each_case_and_a_plot(tmp_path, capsys):
    pytest.importorskip("rotary_embedding_torch")
    flags = ["--tokens", "6", "20", "--head-dims", "4", "--masks", "causal", "--batch-tokens", "12", "--rounds", "1"]
    flags += ["--json", "--plot", str(tmp_path / "plot.png")]
    assert run_command("attention", command.Arguments, command.run, flags) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["batch"], row["tokens"]) for row in rows] == [(2, 6), (1, 20)]
    assert rows[0]["speed_up"] == pytest.approx(rows[0]["torch_ms"] / rows[0]["rpe_jax_ms"], rel=0.2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    command.show(rows)
    assert "Attention in float32" in capsys.readouterr().out


@pytest.mark.slow
def test_the_neighbour_lists_compute_the_same_value_and_gradients():
    pytest.importorskip("rotary_embedding_torch")
    from benchmarks.peers.torch_attention import neighbour_list_attention

    rng = np.random.default_rng(0)
    points, arrays = rng.random((600, 3), np.float32), list(rng.standard_normal((4, 600, 2, 4), np.float32))
    ours = suites.with_gradients(lambda *arguments: encoding("none").attend(*arguments, radius=0.2))
    output, (_, *gradients) = jax.jit(ours)({}, arrays, points)
    for found, theirs in zip([output, *gradients], neighbour_list_attention(arrays, points, 0.2)(), strict=True):
        np.testing.assert_allclose(found, theirs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "cases"), [("radius", 2), ("cloud", 1), ("cache", 4), ("ring", 3)])
def test_each_suite_runs(suite, cases, tmp_path, capsys):
    flags = ["--suite", suite, "--tokens", "32", "--rounds", "1", "--no-peers", "--json"]
    if suite == "cloud":
        np.savez(tmp_path / "cloud.npz", train_points=np.random.default_rng(0).random((70, 3)))
        flags += ["--cloud", str(tmp_path / "cloud.npz")]
    assert run_command("attention", command.Arguments, command.run, flags) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == cases
    assert all(row["ms"] > 0 and row["total_bytes"] > row["working_bytes"] for row in rows)


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--tokens", "0"], "at least 1"), (["--encodings", "caley"], "Did you mean 'cayley'")]
)
def test_bad_flags_exit_with_2(flags, cause, capsys):
    assert run_command("attention", command.Arguments, command.run, flags) == 2
    assert cause in capsys.readouterr().err
