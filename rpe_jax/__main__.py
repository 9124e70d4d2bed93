"""`python -m rpe_jax`, the same as `rpe-jax`."""

import sys

from rpe_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
