"""Finding a user's own encoding from its name, `my_module:MyEncoding`."""

import functools
import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rpe_jax._errors import UsageError
from rpe_jax.encodings.interface import Encoding


def import_encoding(name: str) -> type[Encoding]:
    """Import the class, from `sys.path` or else from the current folder. This runs the module's code."""
    module_name, _, path = name.partition(":")
    module = _import(module_name)
    try:
        found = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        defined = [
            key for key, value in vars(module).items() if _is_encoding(value) and value.__module__ == module_name
        ]
        raise UsageError(
            f"The module {module_name} ({getattr(module, '__file__', None) or 'no file'}) has no {path!r}. "
            f"Encodings that it defines: {', '.join(defined) or 'none'}."
        ) from None
    if not _is_encoding(found):
        raise UsageError(f"{name} is not an encoding. Name a class that inherits from rpe_jax.Encoding.")
    return found  # pyright: ignore[reportReturnType]


def _is_encoding(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Encoding)


def _import(name: str) -> ModuleType:
    folder = str(Path.cwd())
    added = folder not in sys.path
    if added:
        sys.path.append(folder)  # last, so that a stray file cannot stand in for an installed package
    try:
        importlib.invalidate_caches()
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = " Leave out the '.py'." if name.endswith(".py") else ""
            raise UsageError(f"There is no module {name!r} on Python's path or in {folder}.{hint}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise UsageError(f"Importing {name} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)
