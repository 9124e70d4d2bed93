"""A tiny run that tests share, and ways to stop one at a chosen step."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rpe_jax.data import load_dataset
from rpe_jax.engine import Trainer
from rpe_jax.training import ExperimentConfig, run_experiment
from rpe_jax.training.run.checkpoints import load_checkpoint, saved_steps
from rpe_jax.training.run.folder import RunFolder
from rpe_jax.training.run.monitor import Monitor
from tests.compilation import optimisations
from tests.data.files import write_mnist

# Every option is given, so that presets may change. 90 examples make 9 steps an epoch. Every random stream is in use.
OPTIONS = {
    "data": "mnist",
    "encoding": "cayley",
    "patch_size": 4,
    "embed_dim": 8,
    "depth": 1,
    "num_heads": 2,
    "mlp_ratio": 1.0,
    "pool": "class",
    "epochs": 4,
    "batch_size": 10,
    "optimizer": "adamw",
    "learning_rate": 0.02,
    "schedule": "cosine",
    "warmup": 0.1,
    "weight_decay": 0.01,
    "clip_norm": 1.0,
    "label_smoothing": 0.1,
    "crop_padding": 1,
    "flip": True,
    "dropout": 0.05,
    "stochastic_depth": 0.0,
}
STEPS, TEST_EXAMPLES = 36, 23
ROOT = Path(__file__).parents[2]


def flag(name, value):
    return f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"


class Tiny:
    def __init__(self, folder):
        self.folder, self.data_dir = folder, folder / "data"
        write_mnist(self.data_dir / "mnist", train=100, test=TEST_EXAMPLES, size=(8, 12))
        self.dataset = load_dataset("mnist", data_dir=self.data_dir)

    def config(self, out, **changes):
        return ExperimentConfig(**OPTIONS | {"data_dir": self.data_dir, "out": out} | changes)

    def train(self, out, **changes):
        return run_experiment(self.config(out, **changes))

    def command(self, out, **changes):
        options = OPTIONS | {"data_dir": self.data_dir, "out": out} | changes
        return ["train", *(flag(name.replace("_", "-"), value) for name, value in options.items() if value is not None)]

    @functools.cached_property
    def finished(self):
        """The folder of a run that was never interrupted."""
        with optimisations(on=False):  # whichever test asks first, subprocesses must get the same bits
            self.train(self.folder / "finished")
        return self.folder / "finished"

    @functools.cached_property
    def stopped(self):
        """The same run, stopped in its second epoch. It has two checkpoints."""
        self.finished  # noqa: B018 - so that both use one compiled step
        with stopping_at(11):
            self.train(self.folder / "stopped")
        return self.folder / "stopped"

    def copy(self, name, folder):
        return shutil.copytree(getattr(self, name), folder / "run")

    def assert_same_end(self, folder, atol=0.0):
        """The weights, the optimiser's state, every epoch's figures and the scores are the uninterrupted run's."""
        ours, theirs = outcome(folder), outcome(self.finished)
        assert ours.keys() == theirs.keys()
        for name in ours:
            # A key bias that attention nearly ignores has a gradient of mostly rounding, which Adam scales up.
            if not (atol and "key.bias" in name):
                np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, equal_nan=False, err_msg=name)


def outcome(path):
    folder = RunFolder(path)
    last = load_checkpoint(folder.checkpoints, saved_steps(folder.checkpoints)[-1])
    figures = {name: folder.result()[name] for name in ("steps", "test_examples", "test_accuracy", "test_loss")}
    for index, row in enumerate(folder.metrics()):
        row.pop("train_seconds")
        row |= {f"validation {name}": value for name, value in row.pop("validation_metrics").items()}
        figures |= {f"{index} {name}": value for name, value in row.items()}
    return last.params | last.optimizer | figures


@contextlib.contextmanager
def at_step(step, action):
    """Call `action` when training reports this step.

    Steps are dispatched singly, or a whole tiny epoch would be under way. That must not change a bit of the result.
    """
    stepped = Monitor.stepped

    def watch(self, number, loss):
        stepped(self, number, loss)
        if number == step:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Monitor, "stepped", watch)
        patch.setattr(Trainer, "_next_dispatch", lambda self, rows: rows[:1])
        yield


@contextlib.contextmanager
def stopping_at(step):
    with at_step(step, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt, match="saved in"):
        yield


def contents(folder):
    """Everything under a folder, to show that nothing was created or changed."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != ".lock"}


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


@contextlib.contextmanager
def python(*arguments, devices=4, **options):
    """A Python process that shares the tests' compilation cache, and does not outlive the block."""
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, text=True, **pipes
    ) as child:
        try:
            yield child
        finally:
            child.kill()
