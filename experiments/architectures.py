"""Compare the architectures, each with its default encoding. It takes `rpe-jax compare`'s flags, SLURM's included."""

import sys

from rpe_jax.cli import study
from rpe_jax.cli.entry import run_command
from rpe_jax.nn.architectures import ARCHITECTURES

if __name__ == "__main__":
    defaults = {"data": "mnist", "epochs": 2, "seeds": 1, "architectures": tuple(ARCHITECTURES)}

    sys.exit(run_command("python -m experiments.architectures", study.CompareArguments, study.run_compare, **defaults))
