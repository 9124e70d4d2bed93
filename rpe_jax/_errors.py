"""The errors that a user can fix, and the wording shared by their messages."""

import difflib
import importlib.util
from collections.abc import Iterable

OUT_OF_MEMORY = "Out of memory. Choose a smaller batch, model or image, or a larger patch."


class UsageError(ValueError):
    """A mistake in the caller's input. The message names the cause and the fix.

    Commands print it without a traceback and exit with status 2.
    """


class UsageWarning(UserWarning):
    """Input that works, but probably not as the caller expects."""


class RunError(RuntimeError):
    """A run could not go on, though its input was valid: the loss diverged, or the disk is full.

    Commands print it without a traceback and exit with status 1.
    """


class Diverged(RunError):
    """The loss or the weights are no longer finite."""


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. JAX reports that as one of several kinds of error."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, UsageError | RunError):  # these quote users' names
        return False
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """Build the error for a name that is not in a table, with the nearest match and all choices."""
    choices = list(known)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def require_choice(kind: str, value: object, known: Iterable[str]) -> None:
    """Raise `unknown_name` unless the value is one of the known names."""
    choices = list(known)
    if value not in choices:
        raise unknown_name(kind, value, choices)


def require_at_least(least: int, **values: int | None) -> None:
    """Refuse a named value below this one. None passes."""
    for name, value in values.items():
        if value is not None and value < least:
            raise UsageError(f"{name} must be at least {least}, got {value}.")


def require_at_most(most: int, **values: int | None) -> None:
    """Refuse a named value above this one. None passes."""
    for name, value in values.items():
        if value is not None and value > most:
            raise UsageError(f"{name} must be at most {most:,}, got {value:,}.")


def require_seed(seed: int) -> None:
    """Refuse a seed that JAX and NumPy do not both take."""
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed must be between 0 and 2**32 - 1, got {seed}.")


def require_extra(package: str, extra: str) -> None:
    """Refuse to go on without an optional dependency."""
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"This needs {package}. In the project's folder: pip install '.[{extra}]'")
