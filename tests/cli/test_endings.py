"""However a command ends, it says one thing, and prints no traceback."""

import dataclasses
import errno
import io
import os
import signal
import sys
import time

import pytest

from rpe_jax import UsageError
from rpe_jax.cli import main
from rpe_jax.cli.entry import run_command
from rpe_jax.cli.output import print_csv, print_table
from rpe_jax.study import Report
from rpe_jax.training.run import checkpoints
from tests.study.made_up import write_study
from tests.training.runs import contents, python


@dataclasses.dataclass
class NoArguments:
    """A command for the tests."""


def ending_of(action):
    return run_command("test", NoArguments, lambda _: action() or 0, [])


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."), 1, "error: Out of memory. Choose"),
        (MemoryError(), 1, "error: Out of memory. Choose"),
        (OSError(errno.ENOSPC, "No space left on device", "study.json"), 1, "No space left on device: study.json"),
        (UsageError("out of memory is not a folder."), 2, "error: out of memory is not a folder."),
        (UsageError("\x1b[2J is not a folder."), 2, r"error: \x1b[2J is not a folder."),
    ],
    ids=["jax", "python", "disk", "quoted", "escape"],
)
def test_an_error_is_one_line(error, status, message, capsys):
    def fail():
        raise error

    assert ending_of(fail) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_command_called_from_a_program_leaves_its_hook_for_lost_exceptions():
    hook = sys.unraisablehook
    assert main(["list"]) == 0
    assert sys.unraisablehook is hook


@pytest.mark.parametrize(("message", "shown"), [("Event loop is closed", False), ("Another fault", True)])
def test_reads_that_end_after_the_command_are_quiet(message, shown):
    program = f"""
from rpe_jax.cli import main
class Read:
    def __del__(self):
        raise RuntimeError({message!r})
main()
Read()
"""
    with python("-c", program, "--version") as child:
        _, errors = child.communicate(timeout=60)
    assert (message in errors) == shown


def test_a_fault_of_ours_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        ending_of(lambda: 1 / 0)


@pytest.mark.parametrize("words", [["evaluate", "\x1b[2J"], ["train", "--\x1b[2J"], ["train", "--seed", "\x1b[2J"]])
def test_an_escape_sequence_in_an_argument_is_shown_as_text(words, capfd):
    assert main(words) == 2
    assert "\x1b[2J" not in "".join(capfd.readouterr())


def test_a_name_that_standard_output_lacks(monkeypatch, capsys):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="cp1252"))
    assert ending_of(lambda: print_table("Classes", ["name"], [["\u732b"]])) == 0
    assert rb"\u732b" in written.getvalue()
    assert ending_of(lambda: print_csv("label\n\u732b\n")) == 2
    assert "PYTHONIOENCODING" in capsys.readouterr().err


DAMAGE = {
    "metrics.jsonl": ["[]", "3", '{"step": "x"}', '{"step": 1, "loss_curve": [1]}'],
    "result.json": ["[]", '{"format_version": 1, "test_accuracy": []}', '{"format_version": 2, "steps": 4}'],
    "config.json": ["[]", '{"format_version": 1, "model": 3}', '{"format_version": 2, "model": 3}'],
    "probes/probes.json": [
        "[]",
        '{"format_version": 1, "scores": []}',
        '{"format_version": 1, "scores": {}, "skipped": 3}',
    ],
}


@pytest.mark.parametrize(("file", "text"), [(file, text) for file, texts in DAMAGE.items() for text in texts])
def test_one_damaged_run_does_not_stop_a_report(file, text, tmp_path):
    write_study(tmp_path, [[0.8, 0.82, 0.81], [0.9, 0.91, 0.93]], probes=True, encodings=("none", "rope"))
    (next(tmp_path.glob("runs/*/seed1")) / file).write_text(text)
    report = Report(tmp_path)
    assert [problem["run"][-5:] for problem in report.to_json()["problems"]] == ["seed1"]
    assert "91.3" in report.to_markdown() or "81.0" in report.to_markdown()


def test_a_checkpoint_that_may_not_be_read_is_not_taken_for_damage(tiny, tmp_path, monkeypatch, capsys):
    run = tiny.copy("stopped", tmp_path)
    before = contents(run)

    def forbidden(folder):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(folder))

    monkeypatch.setattr(checkpoints, "_open_every_file", forbidden)
    assert main(tiny.command(run)) == 2
    assert "Change its permissions" in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.slow
def test_a_damaged_checkpoint_is_one_message(tiny, tmp_path):
    run = tiny.copy("finished", tmp_path)
    for path in run.glob("checkpoints/*/params/**/d/*"):
        path.write_bytes(b"")
    with python("-m", "rpe_jax", "evaluate", run, "--data-dir", tiny.data_dir) as child:
        _, errors = child.communicate(timeout=600)
    assert child.returncode == 2
    assert len(errors.splitlines()) == 1
    assert "cannot be read" in errors


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.0, 0.1, 0.3, 0.6, 1.0, 2.0])
def test_ctrl_c_during_the_start_exits_quietly(delay, tiny, tmp_path):
    start = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
    start += "from rpe_jax.cli import entry, main; entry.prepare_process(); "
    start += "print('jax' in sys.modules, flush=True); sys.exit(main())"
    with python("-c", start, *tiny.command(tmp_path / "run", epochs=100_000)) as child:
        assert child.stdout.readline() == "False\n"
        time.sleep(delay)
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=600)
    assert child.returncode == 130
    assert "Traceback" not in errors
