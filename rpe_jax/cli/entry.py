"""What every command shares: flags from a dataclass, logging, and errors without tracebacks."""

import contextlib
import dataclasses
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import tyro

from rpe_jax._errors import RunError, UsageError, UsageWarning

A = TypeVar("A")


def run_command(
    name: str, arguments: type[A], run: Callable[[A], int], argv: Sequence[str] | None = None, **defaults: Any
) -> int:
    """Parse the flags, call `run`, and return the exit status: 2 for a mistake, 1 for a failed run, 128 + a signal."""
    try:
        with _logging_to_stderr():
            status = run(_parse(name, arguments, argv, defaults))
            print(end="", flush=True)  # here, where a closed pipe is caught
            return status
    except SystemExit as done:  # tyro has printed the help, or what is wrong with the flags
        return done.code if isinstance(done.code, int) else 2
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        print("error: Out of memory. Choose a smaller batch, model or image, or a larger patch.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    except BrokenPipeError:  # the reader, `head` perhaps, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parse(name: str, arguments: type[A], argv: Sequence[str] | None, defaults: dict[str, Any]) -> A:
    """Check the values after parsing: tyro would catch the error, and wrap its message in a box."""
    members = {"__post_init__": lambda self: None, "__doc__": arguments.__doc__, "__module__": arguments.__module__}
    unchecked = type(arguments.__name__, (arguments,), members)
    default: Any = unchecked(**defaults) if defaults else tyro.MISSING_NONPROP
    parsed: Any = tyro.cli(unchecked, prog=name, args=argv, default=default, config=(tyro.conf.DisallowNone,))
    return arguments(**{field.name: getattr(parsed, field.name) for field in dataclasses.fields(parsed) if field.init})


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up for each line, since a progress bar replaces it while it is drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # a closed terminal must not end the training
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("rpe_jax"), _Stderr()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    show = warnings.showwarning
    warnings.showwarning = lambda message, category, *where: (
        logger.warning("%s", message) if category is UsageWarning else show(message, category, *where)
    )
    try:
        yield
    finally:
        warnings.showwarning = show
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
