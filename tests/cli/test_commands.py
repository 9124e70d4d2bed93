"""`evaluate`, `list`, and what all commands share."""

import json

import pytest

from rpe_jax.cli import COMMANDS, main
from rpe_jax.cli.output import print_table
from rpe_jax.encodings.names import encoding_names
from rpe_jax.training.run.folder import RunFolder
from tests.data.files import write_mnist
from tests.training.runs import contents


@pytest.mark.slow
def test_evaluate_repeats_the_runs_scores_and_takes_other_sizes(tiny, tmp_path, capsys):
    run = tiny.copy("finished", tmp_path)
    command, stored = ["evaluate", str(run), f"--data-dir={tiny.data_dir}"], RunFolder(run).result()
    picture = run / "evaluation.png"
    picture.unlink(missing_ok=True)
    before = contents(run)
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert all(result[name] == stored[name] for name in ("test_examples", "test_accuracy", "test_loss"))
    assert main([*command, "--resolution", "16x4", "--json"]) == 0
    resized = json.loads(capsys.readouterr().out)
    assert (resized["resolution"], resized["test_examples"]) == ([16, 4], stored["test_examples"])
    assert resized["test_loss"] != stored["test_loss"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert f"{stored['test_accuracy']:.2%} of 23 examples" in printed
    assert "Confusion matrix" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")
    picture.unlink()
    assert contents(run) == before


@pytest.mark.slow
def test_evaluate_warns_of_an_unfinished_run(tiny, capsys):
    assert main(["evaluate", str(tiny.stopped), f"--data-dir={tiny.data_dir}"]) == 0
    assert "warning: This run is unfinished" in capsys.readouterr().err


def test_evaluates_mistakes(tiny, tmp_path, capsys):
    write_mnist(tmp_path / "mnist", size=(8, 12))
    run, data = str(tiny.finished), f"--data-dir={tiny.data_dir}"
    for arguments, message in (
        ([str(tmp_path / "absent")], "not a run folder"),
        ([run, data, "--resolution", "9x12"], "does not divide"),
        ([run, data, "--resolution", "big"], "HEIGHTxWIDTH"),
        ([run, f"--data-dir={tmp_path}"], "contents differ"),
    ):
        assert main(["evaluate", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "absent").exists()


def test_list_describes_every_name(capsys):
    assert main(["list", "--json"]) == 0
    tables = json.loads(capsys.readouterr().out)
    assert [entry["name"] for entry in tables["encodings"]] == list(encoding_names())
    assert main(["list"]) == 0
    text = capsys.readouterr().out
    for kind in ("encodings", "architectures", "datasets", "presets"):
        assert tables[kind]
        assert all(entry["description"] and entry["description"] in text for entry in tables[kind])


@pytest.mark.parametrize("command", COMMANDS)
def test_help_succeeds_and_an_unknown_flag_fails(command, capsys):
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert "--json" in text
    assert command != "train" or all(words in text for words in ("Train one model", "Transformer blocks"))
    assert main([command, "--no-such-flag"]) == 2
    assert capsys.readouterr().out == ""


def test_no_command_or_a_misspelt_one(capsys):
    assert (main([]), main(["trian"]), main(["--version"])) == (2, 2, 0)
    assert "Did you mean 'train'" in capsys.readouterr().err


def test_a_tables_cells_are_text(capsys):
    print_table("[red]title", ("[/x]",), [("[bold]a :smile: \x1b[2J",)])
    output = capsys.readouterr().out
    assert all(text in output for text in ("[red]title", "[/x]", r"[bold]a :smile: \x1b[2J"))
