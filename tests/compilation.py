"""Switch XLA's optimisations for the length of a block."""

import contextlib

import jax


@contextlib.contextmanager
def optimisations(*, on):
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, not on)
    try:
        yield
    finally:
        jax.config.update(name, before)
