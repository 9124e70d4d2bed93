"""Where downloads and compiled programs are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """A subfolder of `RPE_JAX_CACHE_DIR`, or else of the user's cache folder. It is not created."""
    root = os.environ.get("RPE_JAX_CACHE_DIR") or platformdirs.user_cache_dir("rpe_jax")
    return Path(root).expanduser().absolute() / name
