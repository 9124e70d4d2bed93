"""Train a ViT on MNIST, or on its 5,000-digit subset if the full set cannot be had. Takes `rpe-jax train`'s flags."""

import sys

from rpe_jax.cli.entry import prepare_process, run_command

if __name__ == "__main__":
    prepare_process()
    from rpe_jax.cli import train  # it loads JAX

    sys.exit(run_command("python -m experiments.mnist", train.TrainArguments, train.run_train))
