import json
import sys

import pytest

from rpe_jax.cli import main, study
from rpe_jax.cli.entry import _parse
from rpe_jax.study import StudyConfig
from rpe_jax.study.execution import pool
from tests.data.files import write_mnist
from tests.study.made_up import TINY

MODULE = """
import rpe_jax

print("a stray line")

class Nothing(rpe_jax.Encoding):
    pass
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setattr("rpe_jax.study.reporting.plots.draw", lambda *_: None)  # tests/study draws them
    write_mnist(tmp_path / "data/mnist", train=100, size=(8, 8))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]
    return ["compare", "--data=mnist", "--data-dir=data", "--out=study", "--max-steps=3", "--workers=1", *flags]


@pytest.mark.slow
def test_a_study_with_a_sweep_probes_tensorboard_and_an_encoding_of_ones_own(command, tmp_path, capfd, monkeypatch):
    pytest.importorskip("tensorboardX")
    (tmp_path / "my_own.py").write_text(MODULE)
    monkeypatch.delitem(sys.modules, "my_own", raising=False)
    command += ["--encodings", "none", "my_own:Nothing", "--seeds=1", "--learning-rates", "0.01", "1e30", "--json"]
    assert main([*command, "--tensorboard", "--probes"]) == 0
    summary = json.loads(capfd.readouterr().out)
    baseline, own = summary["variants"]
    # Both are the same model, so pairing by seed leaves no difference at all.
    assert (own["encoding"], own["seeds"], own["difference"]) == ("my_own:Nothing", 1, 0)
    assert own["probes"]["attention distance"]["difference"] == 0 < own["probes"]["attention distance"]["mean"]
    assert (baseline["learning_rate"], summary["timing"]) == (0.01, "interleaved")
    assert [(row["run"][-7:], row["status"]) for row in summary["problems"]] == [("lr1e+30", "failed")] * 2
    assert [json.loads(path.read_text())["test_accuracy"] for path in tmp_path.glob("study/sweep/*/*/result.json")] == [
        None
    ] * 2
    assert all(b"train/loss" in next(run.glob("tensorboard/*")).read_bytes() for run in tmp_path.glob("study/runs/*/*"))

    monkeypatch.setattr(pool.Worker, "__init__", lambda *_: pytest.fail("Nothing is new, so no worker should start."))
    assert main([*command, "--probes"]) == 0
    assert json.loads(capfd.readouterr().out) == summary
    assert main([*command, "--seeds=2", "--dry-run"]) == 0
    estimate = json.loads(capfd.readouterr().out)
    assert [(run["seed"], run["steps"]) for run in estimate["runs"] if run["status"] == "to train"] == [(1, 3)] * 2


@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_a_failed_run_sets_the_status(command, tmp_path, capsys):
    command += ["--encodings=none", "--seeds=1", "--learning-rate=1e30"]
    assert main([*command, "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "1 of 1 runs to do" in output and "unknown" not in output and not (tmp_path / "study").exists()
    assert main(command) == 1
    assert "The loss is nan" in capsys.readouterr().out


def test_flags_beat_the_file_even_where_they_repeat_a_default(tmp_path):
    (path := tmp_path / "a.toml").write_text("preset='reference'\nseeds=9\nprobes=true\ndepth=2\nencodings=['rope']")
    arguments = _parse("", study.CompareArguments, [str(path), "--preset=default", "--seeds=3", "--no-probes"], {})
    config = study.study_config(arguments)
    assert (config.preset, config.seeds, config.probes, config.depth, config.timing) == ("default", 3, False, 2, True)


def test_a_file_without_flags_is_read_whole(tmp_path):
    lists = "encodings=['rope']\narchitectures=['vit']\nlearning_rates=[0.1, 0.2]\n"
    (path := tmp_path / "a.toml").write_text(lists + "[[variants]]\nlabel='deep'\nencoding='cayley'\ndepth=8")
    config = study.study_config(_parse("", study.CompareArguments, [str(path)], {}))
    assert config == StudyConfig.from_toml(path)
    assert [(v.encoding, v.options) for v in config.all_variants()] == [("rope", {}), ("cayley", {"depth": 8})]


def test_devices_is_taken_if_it_is_what_each_run_gets(command, capsys, monkeypatch):
    monkeypatch.setattr(study, "dry_run", lambda config: {})
    command += ["--encodings", "none", "--dry-run", "--json"]
    assert main([*command, "--devices=1"]) == 0
    assert main([*command, "--devices=2"]) == 2
    assert "--workers" in capsys.readouterr().err
