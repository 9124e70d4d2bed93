"""The command for whoever has a card, shrunk to the CPU."""

import json

import numpy as np
import pytest

from benchmarks.accelerator import checks, command
from benchmarks.attention.cases import Case, our_contestant, stock_contestant
from rpe_jax.cli.entry import run_command
from rpe_jax.functional.attention import backends


def run(*flags):
    return run_command("accelerator", command.Arguments, command.run, list(map(str, flags)))


@pytest.mark.slow
def test_it_checks_and_times_and_names_the_device(tmp_path, capsys):
    pytest.importorskip("rotary_embedding_torch")
    assert run("--small", "--out", tmp_path) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["outcome"] for row in report["checks"]] == ["ok"] * 3
    assert [row["calls_a_kernel"] for row in report["checks"]] == [True, False, True]
    assert all(row["stock_over_ours"] > 0 and row["torch_over_ours"] > 0 for row in report["attention"])
    assert report["steps"][0]["train_step_ms"] > 0
    assert capsys.readouterr().out == (tmp_path / "report.md").read_text()
    assert report["machine"]["device"].startswith("CPU")


def test_it_needs_a_card_and_stops_starting_when_time_is_up(tmp_path, monkeypatch, capsys):
    assert run("--out", tmp_path) == 2
    assert "finds no GPU or TPU" in capsys.readouterr().err
    monkeypatch.setattr(command, "_SECONDS_TO_START", -1)
    assert run("--small", "--out", tmp_path) == 1
    assert "there was no time left" in (tmp_path / "report.md").read_text()


@pytest.mark.slow
def test_it_fails_if_the_kernel_never_runs_and_survives_a_broken_pytorch(tmp_path, monkeypatch):
    def broken(case):
        raise ImportError("libcudnn.so.9")

    monkeypatch.setenv("CXX", "")
    monkeypatch.setattr(command, "_torch_contestant", broken)
    monkeypatch.setattr(command, "_time_steps", lambda options: {"ms": 1})
    assert run("--small", "--out", tmp_path) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["outcome"] for row in report["checks"]] == ["ok", "ok", "refused"]
    assert [row["missing"] for row in report["attention"]] == ["torch: libcudnn.so.9"] * 2


@pytest.mark.slow
def test_a_wrong_back_end_fails_its_check_and_a_missing_one_says_why(monkeypatch):
    def too_large(call):
        return backends.plain_attention(call)._replace(output=1.1 * backends.plain_attention(call).output)

    monkeypatch.setitem(backends.IN_PLAIN_JAX, "tiled", too_large)
    assert checks.check_backend(checks.CHECKS[0], "tiled")["outcome"] == "FAILED"
    assert "needs an NVIDIA GPU" in checks.check_backend(checks.CHECKS[0], "cudnn")["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["cayley", "alibi"])
def test_the_stock_call_computes_the_same(spec):
    case = Case(spec, heads=2, head_dim=8, causal=True, tokens=9, batch=2, dtype="float32")
    (ours, (_, *own)), (stock, (_, *theirs)) = our_contestant(case, None).call(), stock_contestant(case).call()
    np.testing.assert_allclose([ours, *own], [stock, *theirs], atol=1e-4)
