"""The persistent compilation cache. Commands switch it on; importing the library never does."""

import logging
import os
import warnings

import jax

from rpe_jax._cache import cache_folder

MOST_BYTES = 1 << 30


def use_compile_cache() -> None:
    """Keep compiled programs in the cache folder, dropping the least recently used above 1 GiB.

    A cache that you have configured yourself, through JAX's own settings, is left as it is.
    """
    if getattr(jax.config, "jax_compilation_cache_dir", None):
        return
    folder = cache_folder("compiled")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        usable = os.access(folder, os.W_OK)
    except OSError:
        usable = False
    if not usable:
        logging.getLogger("rpe_jax").info("Compiled programs are not cached: %s is not writable.", folder)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", MOST_BYTES)
    # Building a model runs many small programs, and together they take seconds to compile.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A damaged entry or a full disk costs a compilation, and nothing else.
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation cache")
