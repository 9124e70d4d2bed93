"""XLA's optimisations take far longer than a tiny model's few steps, so tests switch them.

With RPE_JAX_TEST_OPTIMISED set, every test compiles as users do.
"""

import contextlib
import os

import jax

ALWAYS_OPTIMISED = bool(os.environ.get("RPE_JAX_TEST_OPTIMISED"))


def compile_quickly():
    """Skip them in this process, and in the commands that it starts."""
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    # These halve the time that is left. XLA aborts on a flag that it does not know, so only this version gets them.
    if jax.__version_info__[:2] == (0, 10):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)


@contextlib.contextmanager
def optimisations(*, on):
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, not (on or ALWAYS_OPTIMISED))
    try:
        yield
    finally:
        jax.config.update(name, before)
