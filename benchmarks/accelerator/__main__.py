import sys

from benchmarks.accelerator.command import Arguments, run
from rpe_jax.cli.entry import run_command

sys.exit(run_command("python -m benchmarks.accelerator", Arguments, run))
