import io
import json
import sys

import pytest

from rpe_jax.cli import main
from rpe_jax.study import Variant
from tests.study.made_up import write_study


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("rpe_jax.study.reporting.plots.draw", lambda *_: None)  # tests/study draws them
    write_study(
        tmp_path / "study", [[0.5], [0.75]], encodings=["rope"], variants=[Variant("none", label="[/b] \x1b é")]
    )
    return tmp_path / "study"


def test_the_table_and_the_files(study, capsys):
    assert main(["report", str(study)]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("[/b] \\x1b", "+25.00", "one seed cannot tell")) and "\x1b" not in output
    assert {path.suffix for path in (study / "report").iterdir()} == {".html", ".md", ".csv", ".tex", ".json"}


def test_a_narrow_ascii_terminal_gets_whole_cells(study, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", str(study)]) == 0
    assert all(part in terminal.buffer.getvalue() for part in (b"continued", b"one seed cannot tell", b"\\xe9"))


def test_json_has_null_for_the_interval_of_one_seed(study, capsys):
    assert main(["report", str(study), "--json", "--baseline", "none"]) == 0
    row = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["variants"][1]
    keys = ("encoding", "architecture", "mean", "difference", "difference_interval")
    assert [row[key] for key in keys] == ["rope", "vit", 0.5, -0.25, None]


def test_a_study_that_cannot_be_written_to_still_prints(study, tmp_path, capsys):
    (study / "report").touch()
    assert main(["report", str(study), "--format", "csv"]) == 0
    printed = capsys.readouterr()
    assert "--out" in printed.err
    assert main(["report", str(study), "--out", str(tmp_path / "elsewhere")]) == 0
    assert (tmp_path / "elsewhere/report.csv").read_text("utf-8-sig") == printed.out


def test_a_folder_without_runs(tmp_path, capsys):
    assert (main(["report", str(tmp_path)]), main(["report", str(tmp_path / "absent")])) == (2, 2)
    errors = capsys.readouterr().err
    assert "holds no run" in errors and "is not a folder" in errors
