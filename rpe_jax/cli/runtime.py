"""The JAX settings that commands choose, and that the library leaves to its caller."""

import contextlib

from rpe_jax._errors import UsageError
from rpe_jax.training import use_compile_cache, use_cpu_cores


def prepare_jax() -> None:
    """Switch on the compilation cache, and a device for each CPU core."""
    with contextlib.suppress(UsageError):  # called from a program that has set JAX up already
        use_cpu_cores()
        use_compile_cache()
