"""Every command refuses fractional positions for an encoding that needs whole numbers."""

import pytest

from rpe_jax.cli import main

TINY = ["--encoding", "t5", "--max-steps", "1", "--embed-dim", "8", "--depth", "1", "--devices", "1"]


def write_series(path, start):
    rows = [f"e{example},{start + step},{example * step % 7},{example % 2}" for example in range(20) for step in (0, 1)]
    path.write_text("\n".join(["id,time,value,label", *rows, ""]))
    return str(path)


@pytest.mark.slow
def test_fractional_times_are_refused_with_their_cause(tmp_path, capsys):
    whole = write_series(tmp_path / "whole.csv", 0)
    halves = write_series(tmp_path / "halves.csv", 0.5)
    run = str(tmp_path / "run")
    assert main(["train", "--data", whole, "--out", run, *TINY]) == 0
    for command in (
        ["train", "--data", halves, "--out", str(tmp_path / "other"), *TINY],
        ["evaluate", run, "--data", halves],
        ["probe", run, "--data", halves],
        ["predict", run, halves],
    ):
        capsys.readouterr()
        assert main(command) == 2
        assert "t5 looks whole-number positions up in a table" in capsys.readouterr().err
