"""Other libraries doing the same work. They need the `peers` extra."""

import importlib.util

from rpe_jax._errors import UsageError


def require_installed(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(f"--peers needs {', '.join(missing)}. In the project's folder: pip install '.[peers]'")
