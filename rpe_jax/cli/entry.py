"""What every command shares: flags from a dataclass, logging, Ctrl-C, and errors without tracebacks.

This module loads nothing slow, so that Ctrl-C at any moment ends a command quietly, with status 130.
"""

import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, TypeVar

from rpe_jax._errors import OUT_OF_MEMORY, RunError, UsageError, UsageWarning, is_out_of_memory
from rpe_jax._text import printable, printable_lines

A = TypeVar("A")
_interrupted = False


def run_command(
    name: str, arguments: type[A], run: Callable[[A], int], argv: Sequence[str] | None = None, **defaults: Any
) -> int:
    """Parse the flags, call `run`, and return the exit status: 2 for a mistake, 1 for a failed run, 128 + a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may have characters that the locale lacks
    try:
        with _raising_interrupts(), _logging_to_stderr():
            status = run(_parse(name, arguments, argv, defaults))
            print(end="", flush=True)  # here, where a closed pipe is caught
            return status
    except SystemExit as done:  # tyro has printed the help, or what is wrong with the flags
        return done.code if isinstance(done.code, int) else 2
    except (UsageError, RunError) as error:
        _print_message(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as stop:
        _print_message(str(stop) or "Stopped.")
        if _interrupted:
            _exit_immediately()  # the interpreter's shutdown can crash while JAX's threads are still compiling
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # then the reader, `head` perhaps, has had enough
            _print_message(f"error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
        _drop_unwritable_output()
        return 1
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _print_message(f"error: {OUT_OF_MEMORY}")
        return 1


def prepare_jax() -> None:
    """Switch on the compilation cache, and a device for each CPU core. The library leaves both to its caller."""
    from rpe_jax.training import use_compile_cache, use_cpu_cores

    with contextlib.suppress(UsageError):  # called from a program that has set JAX up already
        use_cpu_cores()
        use_compile_cache()


def _print_message(message: str) -> None:
    """Print to standard error, which a progress bar replaces while it is drawn. Names in the message stay text."""
    with contextlib.suppress(OSError):  # a closed terminal must not end the training
        print(printable_lines(message), file=sys.stderr, flush=True)


def _drop_unwritable_output() -> None:
    """Empty standard output's buffer, or Python would complain of it again as it exits."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parse(name: str, arguments: type[A], argv: Sequence[str] | None, defaults: dict[str, Any]) -> A:
    """Check the values after parsing: tyro would catch the error, and wrap its message in a box."""
    import tyro

    words = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"} & set(itertools.takewhile(lambda word: word != "--", words)):
        from rpe_jax.cli.help import print_help

        print_help(name, arguments, defaults)
    members = {"__post_init__": lambda self: None, "__doc__": arguments.__doc__, "__module__": arguments.__module__}
    unchecked = type(arguments.__name__, (arguments,), members)
    default: Any = unchecked(**defaults) if defaults else tyro.MISSING_NONPROP
    parse = functools.partial(tyro.cli, unchecked, prog=name, default=default, config=(tyro.conf.DisallowNone,))
    shown = [printable(word) for word in words]
    if shown != words:
        parse(args=shown)  # tyro quotes a wrong word as it is, escape sequences and all
    parsed: Any = parse(args=words)
    return arguments(**{field.name: getattr(parsed, field.name) for field in dataclasses.fields(parsed) if field.init})


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _print_message(prefix + record.getMessage())


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("rpe_jax"), _StderrHandler()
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


def prepare_process() -> None:
    """Set this process up for a command, before anything slow is imported.

    Until `_raising_interrupts` begins, and after it ends, Ctrl-C exits at once. A KeyboardInterrupt inside the import
    of a compiled library can crash the process, or be lost.
    """
    gc.set_threshold(100_000)  # importing and tracing make many lasting objects, which each collection would visit
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores the signal
        signal.signal(signal.SIGINT, _exit_immediately)
    # Orbax abandons a damaged checkpoint's other reads, which may end, and complain, after the command has.
    sys.unraisablehook = _report_unraisable
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python only reports an exception that is raised in a destructor or a garbage collector's callback."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        _exit_immediately()
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


@contextlib.contextmanager
def _raising_interrupts() -> Iterator[None]:
    """Let Ctrl-C raise KeyboardInterrupt within the block, so that locks and partial files are cleaned up."""
    if signal.getsignal(signal.SIGINT) is not _exit_immediately:
        yield
        return
    signal.signal(signal.SIGINT, _raise_interrupt)
    try:
        yield
    except Exception as error:
        if _interrupted:  # a library has turned the interrupt into an error of its own
            raise KeyboardInterrupt from error
        raise
    finally:
        signal.signal(signal.SIGINT, _exit_immediately)


def _raise_interrupt(number: int, frame: FrameType | None) -> NoReturn:
    global _interrupted
    _interrupted = True
    signal.signal(signal.SIGINT, _exit_immediately)  # for a second one
    raise KeyboardInterrupt


def _exit_immediately(number: int = signal.SIGINT, frame: FrameType | None = None) -> NoReturn:
    os._exit(128 + signal.SIGINT)
