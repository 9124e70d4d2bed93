"""Train a ViT on CIFAR-10. Takes `rpe-jax train`'s flags."""

import sys

from rpe_jax.cli import train
from rpe_jax.cli.entry import run_command

if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.cifar10", train.Arguments, train.run, data="cifar10"))
