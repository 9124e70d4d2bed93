"""An encoding that adds nothing. In a SLURM job, its import makes training wait in mid-run for a signal.

The test and the run speak through a file in the working directory. If there is a `gate` at the second step of an epoch,
the run writes the step into it and renames it to `waiting`. At a signal it renames it to `stopping`, and it goes on
once the test has removed that.
"""

import dataclasses
import os
import signal
import time
from pathlib import Path

from rpe_jax import Encoding
from rpe_jax.training.run.monitor import Monitor

STEPS_AN_EPOCH = 9
stepped = Monitor.stepped


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gated(Encoding):
    """The name by which a study imports this module."""


def wait_at_the_gate(monitor, step, loss):
    stepped(monitor, step, loss)
    if step % STEPS_AN_EPOCH != 2 or not Path("gate").exists():
        return
    Path("gate").write_text(str(step))
    Path("gate").rename("waiting")
    is_stopping = signal.getsignal(signal.SIGTERM).__self__
    while not is_stopping():
        time.sleep(0.05)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # on a busy machine, its forwarded copy may pass for a second signal
    Path("waiting").rename("stopping")
    while Path("stopping").exists():
        time.sleep(0.05)


if "SLURM_JOB_ID" in os.environ:
    Monitor.stepped = wait_at_the_gate
