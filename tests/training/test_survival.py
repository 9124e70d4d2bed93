"""A run survives signals, a full disk and damage, and then ends exactly where it would have."""

import contextlib
import errno
import os
import shutil
import signal

import pytest

from rpe_jax._errors import UsageError
from rpe_jax.cli import main
from rpe_jax.training import RunError, load_model
from rpe_jax.training.run import checkpoints, loop
from rpe_jax.training.run.checkpoints import saved_steps
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.loop import stop_requests
from rpe_jax.training.stored.opening import open_run
from tests.training.runs import STEPS, at_step, contents, python, stopping_at


@pytest.fixture(autouse=True)
def no_picture(monkeypatch, tiny):
    tiny.finished  # noqa: B018 - the shared run has a real one
    monkeypatch.setattr("rpe_jax.training.run.results.draw_curves", lambda *_, **__: None)


@contextlib.contextmanager
def paused(when, command):
    with python("-m", "tests.training.paused", when, *command) as child:
        lines = []
        while (line := child.stderr.readline()) != "paused\n":
            assert line, "".join(lines)
            lines.append(line)
        yield child


@pytest.mark.slow
def test_real_signals_one_after_another(tiny, tmp_path, capsys):
    run = tiny.copy("stopped", tmp_path)
    for number in signal.SIGINT, signal.SIGTERM:
        step = saved_steps(run / "checkpoints")[-1] + 1
        with paused(step, tiny.command(run)) as child:
            assert main(tiny.command(run)) == 2
            assert "Another process is training" in capsys.readouterr().err
            child.send_signal(number)
            output, errors = child.communicate(timeout=600)
        saved = saved_steps(run / "checkpoints")[-1]
        assert (child.returncode, output) == (128 + number, "")
        assert f"Stopped after step {saved} of {STEPS}" in errors
        assert "Traceback" not in errors
        assert step <= saved < step + 6
    for when in 30, "saving":
        with paused(when, tiny.command(run)) as child:
            child.kill()
        assert saved_steps(run / "checkpoints")[-1] == 27
    assert (run / "checkpoints/36.partial").is_dir()
    assert tiny.train(run)["resumed_from_step"] == 27
    tiny.assert_same_end(run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["27", "36"]


@pytest.mark.slow
def test_a_stop_at_the_last_step_and_a_lost_result_need_no_more_training(tiny, tmp_path):
    run = tiny.copy("stopped", tmp_path)
    with stopping_at(STEPS):
        tiny.train(run)
    assert not (run / "result.json").exists()
    (run / "metrics.jsonl").write_text('{"epoch": ')
    (run / "result.json.partial").write_text("{")
    assert tiny.train(run)["resumed_from_step"] == STEPS
    tiny.assert_same_end(run)


@pytest.mark.slow
def test_a_long_epoch_is_saved_along_the_way(tiny, tmp_path, monkeypatch):
    run, now, saved = tiny.copy("stopped", tmp_path), loop.time.perf_counter, []
    save = loop.save_checkpoint
    monkeypatch.setattr(loop, "save_checkpoint", lambda *arguments: (saved.append(arguments[1]), save(*arguments)))
    with at_step(20, lambda: monkeypatch.setattr(loop.time, "perf_counter", lambda: now() + 3600)):
        tiny.train(run)
    assert [step for step in saved if step % 9] in ([20], [21], [22], [23])
    tiny.assert_same_end(run)


@pytest.mark.slow
def test_many_short_epochs_share_checkpoints(tiny, tmp_path, monkeypatch):
    saved = []
    save = loop.save_checkpoint
    monkeypatch.setattr(loop, "save_checkpoint", lambda *arguments: (saved.append(arguments[1]), save(*arguments)))
    monkeypatch.setattr(loop, "_SHARE_BETWEEN_SHORT_EPOCHS", 0.7)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SHORT_EPOCHS", 3600)
    tiny.train(tmp_path / "run")
    assert saved == [27, STEPS]
    tiny.assert_same_end(tmp_path / "run")


def test_handlers_are_put_back_and_a_signal_delivered_twice_counts_once():
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with stop_requests() as stop:
        assert not stop()
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
    assert stop.signal_number == signal.SIGTERM
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == before


def flip_a_bit(checkpoint):
    for path in checkpoint.glob("params/**/d/*"):  # some of these data files are never read again
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def replace_with_older(checkpoint, part=""):
    shutil.rmtree(checkpoint / part)
    shutil.copytree(checkpoint.with_name("9") / part, checkpoint / part)


DAMAGE = {
    "flipped bit": flip_a_bit,
    "emptied files": lambda path: [file.write_bytes(b"") for file in (path / "params").rglob("*") if file.is_file()],
    "no optimizer": lambda path: shutil.rmtree(path / "optimizer"),
    "cut progress": lambda path: os.truncate(path / "progress.json", 50),
    "older weights": lambda path: replace_with_older(path, "params"),
    "older step": replace_with_older,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_gives_way_to_the_older(damage, tiny, tmp_path, caplog):
    run = tiny.copy("stopped", tmp_path)
    older, newest = saved_steps(run / "checkpoints")
    DAMAGE[damage](run / f"checkpoints/{newest}")
    if damage == "flipped bit":
        assert open_run(run).step == older
        assert tiny.train(run)["resumed_from_step"] == older
        tiny.assert_same_end(run)
    else:
        assert checkpoints.newest_intact(run / "checkpoints").progress["step"] == older
    assert (run / f"checkpoints/{newest}.damaged").is_dir()
    assert f"kept as {newest}.damaged" in caplog.text


@pytest.mark.slow
def test_the_advice_for_a_damaged_finished_run_works_even_with_nothing_left(tiny, tmp_path, caplog):
    run = tiny.copy("finished", tmp_path)
    for step in saved_steps(run / "checkpoints"):
        (run / f"checkpoints/{step}/progress.json").unlink()
    (run / "checkpoints/007").mkdir()
    with pytest.raises(UsageError, match=r"Delete result\.json"):
        load_model(run)
    (run / "result.json").unlink()
    assert tiny.train(run)["resumed_from_step"] == 0
    assert "starts again" in caplog.text
    tiny.assert_same_end(run)


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
def test_a_full_disk_loses_nothing_older(tiny, tmp_path, monkeypatch, capsys):
    run = tiny.copy("stopped", tmp_path)
    before = contents(run)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert main(tiny.command(run)) == 1
        assert "No space left on device. What was saved before is intact" in capsys.readouterr().err
        with pytest.raises(RunError, match="No space left"):
            RunFolder(run).write_metrics([])
    assert contents(run) == before
    tiny.train(run)
    tiny.assert_same_end(run)


def test_a_loss_that_is_not_finite_stops_the_run(tiny, tmp_path, monkeypatch, capsys):
    run, restore = tiny.copy("stopped", tmp_path), loop.restore_weights
    before, step = contents(run), saved_steps(run / "checkpoints")[-1]

    def poisoned(model, checkpoint):
        checkpoint.params["head.kernel"] = checkpoint.params["head.kernel"] * float("inf")
        restore(model, checkpoint)

    monkeypatch.setattr(loop, "restore_weights", poisoned)
    assert main(tiny.command(run)) == 1
    assert f"error: The loss is nan at step {step + 1}, so training has stopped" in capsys.readouterr().err
    assert contents(run) == before
