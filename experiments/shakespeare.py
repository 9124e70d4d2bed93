"""Which encoding holds beyond its trained length? Small models on Shakespeare. It takes `rpe-jax compare`'s flags."""

import sys

from rpe_jax.cli import study
from rpe_jax.cli.entry import run_command

if __name__ == "__main__":
    defaults = {
        "data": "shakespeare",
        "encodings": ("none", "sinusoidal", "rope", "alibi", "cayley"),
        "context": 64,
        "batch_size": 12,
        "embed_dim": 64,
        "depth": 3,
        "learning_rate": 0.006,
        "max_steps": 1200,
        "seeds": 1,
        "probes": True,
        "timing": False,
    }

    sys.exit(run_command("python -m experiments.shakespeare", study.CompareArguments, study.run_compare, **defaults))
