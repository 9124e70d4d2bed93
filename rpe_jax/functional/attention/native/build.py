"""Compiles the kernel for this CPU and this jaxlib, keeps it in the cache folder, and registers it with XLA."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import jax

SOURCE = Path(__file__).with_name("attention.cc")
FLAGS = ("-std=c++17", "-O2", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden")
_THIS_CPU = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
_lock = threading.Lock()
logger = logging.getLogger("rpe_jax")


class Kernel(NamedTuple):
    """The names of the registered handlers, or else why there are none."""

    forward: str = ""
    backward: str = ""
    decode: str = ""
    missing: str | None = None


def kernel() -> Kernel:
    """Build or load the kernel, once for each setting of `CXX` and `RPE_JAX_CXXFLAGS`."""
    with _lock:
        return _kernel(os.environ.get("CXX", "c++"), os.environ.get("RPE_JAX_CXXFLAGS", _THIS_CPU))


@functools.cache
def _kernel(compiler: str, target_flags: str) -> Kernel:
    if not compiler.strip():
        return Kernel(missing="is switched off, since CXX is empty")
    try:
        program = shlex.split(compiler)
        if shutil.which(program[0]) is None:
            advice = "Install g++ or clang++, or set CXX"
            return Kernel(missing=f"needs a C++ compiler, and {compiler!r} was not found. {advice}")
        command = [*program, *FLAGS, *shlex.split(target_flags), "-isystem", jax.ffi.include_dir()]
        key = _key(command)
        library = _load_cached(key) or _build(command, key)
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines() or [f"status {error.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        return _failed(f"could not be compiled by {compiler!r} ({reason})")
    except (OSError, ValueError) as error:
        return _failed(f"could not be built by {compiler!r}, or loaded ({error})")
    names = []
    for handler in "attention_forward", "attention_backward", "attention_decode":
        names.append(f"rpe_jax_{handler}_{key}")
        jax.ffi.register_ffi_target(names[-1], jax.ffi.pycapsule(library[handler]), platform="cpu")
    return Kernel(*names)


def _failed(reason: str) -> Kernel:
    logger.warning("The attention kernel %s, so attention is slower. Set CXX to g++ or clang++, or to nothing.", reason)
    return Kernel(missing=reason)


def _run(*command: str | Path) -> str:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _key(command: list[str]) -> str:
    """Name all that the library depends on. The compiler's macros list its version and this CPU's instructions."""
    macros = sorted(_run(*command, "-dM", "-E", "-x", "c++", "-").splitlines())
    files = [SOURCE, *sorted(SOURCE.parent.glob("*.h")), *sorted(Path(jax.ffi.include_dir()).glob("xla/ffi/api/*.h"))]
    return _digest(repr((command[:-1], platform.libc_ver(), macros, [file.read_bytes() for file in files])).encode())


def _cache() -> Path:
    from rpe_jax._cache import cache_folder  # it needs platformdirs, which the library alone may lack

    return cache_folder("native")


def _load_cached(key: str) -> ctypes.CDLL | None:
    """A file's name ends with the hash of its content, since loading a damaged library can crash the process."""
    with contextlib.suppress(ImportError, OSError):
        for path in _cache().glob(f"{key}-*.so"):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return ctypes.CDLL(str(path))
    return None


def _build(command: list[str], key: str) -> ctypes.CDLL:
    logger.debug("Compiling the attention kernel with %s.", command[0])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder, f"{key}.so")
        _run(*command, "-shared", "-fPIC", SOURCE, "-o", built)
        with contextlib.suppress(ImportError, OSError):  # without a cache, each process compiles its own
            _store(built.read_bytes(), key)
        return _load_cached(key) or ctypes.CDLL(str(built))


def _store(content: bytes, key: str) -> None:
    """Another process sees the whole file or none of it."""
    folder = _cache()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        partial = Path(own, "library")
        partial.write_bytes(content)
        partial.replace(folder / f"{key}-{_digest(content)}.so")
