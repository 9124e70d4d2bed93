"""Where a step runs: the mesh of devices, on one host or on several."""

import contextlib
import ctypes
import importlib.util
import ipaddress
import logging
import math
import os
import pickle
import platform
import socket
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rpe_jax._cache import cache_folder
from rpe_jax._cores import usable_cores
from rpe_jax._errors import RunError, UsageError, require_at_least
from rpe_jax._memory import memory_for_this_process, size_text

AXIS = "data"

# On a CPU, a micro-batch of about this many tokens keeps its activations in the core's cache.
MICRO_BATCH_TOKENS = 600
_MOST_CPU_DEVICES = 8
_MALLOC_OPTIONS = {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD
_split_cores = 1
logger = logging.getLogger("rpe_jax")
T = TypeVar("T")
_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"


def use_cpu_cores() -> None:
    """Let training give each CPU core its own part of every batch. Call it before any other use of JAX.

    XLA spreads the small operations of one step poorly over threads, so this presents the cores to JAX as separate
    devices. The commands do it for you. It changes nothing if you have chosen a number of CPU devices yourself.
    """
    global _split_cores
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen or getattr(jax.config, "jax_num_cpu_devices", -1) > 0:
        return
    cores = usable_cores()
    count = min(1 << (cores.bit_length() - 1), _MOST_CPU_DEVICES)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        raise UsageError("use_cpu_cores() must come before the first JAX operation of the program.") from None
    _split_cores = count
    _keep_freed_memory()
    # All backends start together, and the variable would leave an accelerator's compiler one thread.
    if count == cores and "PJRT_NPROC" not in os.environ and not may_have_accelerator():
        os.environ["PJRT_NPROC"] = "1"  # a thread for each device, and no pool beside them
        try:
            jax.devices("cpu")
        finally:
            del os.environ["PJRT_NPROC"]


def _keep_freed_memory() -> None:
    """XLA allocates a step's working memory anew each time, and glibc would have the system zero every page of it."""
    if platform.libc_ver()[0] != "glibc":
        return
    for option, size in _MALLOC_OPTIONS.items():
        ctypes.CDLL(None).mallopt(option, size)


def may_have_accelerator() -> bool:
    """Tell, without starting JAX, whether it could choose another platform than the CPU."""
    platforms = getattr(jax.config, "jax_platforms", None) or os.environ.get("JAX_PLATFORMS")
    if platforms:
        return platforms != "cpu"
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def make_mesh(devices: int | None = None) -> Mesh:
    """A one-axis mesh of this many devices. Under `jax.distributed` it is every device of every process."""
    available = jax.devices()
    if jax.process_count() > 1:
        if devices not in (None, len(available)):
            raise UsageError(f"A run on several hosts uses all {len(available)} of their devices, not {devices}.")
        devices = len(available)
    elif devices is None:
        devices = _split_cores if jax.default_backend() == "cpu" else 1
    if devices > len(available):
        hint = f" For more CPU devices, set JAX_NUM_CPU_DEVICES={devices}." if jax.default_backend() == "cpu" else ""
        raise UsageError(f"{devices} devices were asked for, but JAX sees {len(available)}.{hint}")
    return Mesh(np.array(available[:devices]), (AXIS,))


def on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def require_memory(mesh: Mesh, size: float, purpose: str, fix: str) -> None:
    """Refuse a step that needs more bytes on each device than it has. CPU devices share the host's memory."""
    if on_cpu(mesh):
        size *= len(mesh.local_devices)
        available = memory_for_this_process()
    else:
        available = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if size > available:
        raise UsageError(
            f"This would need at least {size_text(size)} of memory, mostly for {purpose}, but there is "
            f"{size_text(available)}. Choose {fix}."
        )


def describe_device(mesh: Mesh) -> str:
    """The kind of device, for results."""
    return mesh.devices.flat[0].device_kind


def sharding(mesh: Mesh, *, split: bool = False) -> NamedSharding:
    """A whole copy on each device or, if `split`, a part of the first axis on each."""
    return NamedSharding(mesh, PartitionSpec(AXIS) if split else PartitionSpec())


def place(tree: Any, mesh: Mesh, *, split: bool = False) -> Any:
    """Copy arrays to the devices. Every process passes the whole arrays."""
    target = sharding(mesh, split=split)

    def copy(x: Any) -> jax.Array:
        if isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key):  # NumPy cannot hold it
            return jax.random.wrap_key_data(copy(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        if not mesh.is_multi_process:
            # For several devices may_alias is ignored, and a step that donates its state would delete the caller's.
            own = np.array(x) if mesh.size > 1 and isinstance(x, jax.Array) else x
            return jax.device_put(own, target, may_alias=False)
        return jax.make_array_from_callback(x.shape, target, np.array(x).__getitem__)

    return jax.tree.map(copy, tree)


def argument(tree: Any, mesh: Mesh, *, split: bool = False) -> Any:
    """Make NumPy arrays fit to pass to a compiled step. In one process the call itself moves them, more quickly."""
    return place(tree, mesh, split=split) if mesh.is_multi_process else tree


def join_hosts(coordinator: str, num_processes: int, process_id: int) -> None:
    """Connect this process to the others of its run. Call it before any other use of JAX.

    Args:
        coordinator: `host:port` of process 0, which listens at exactly that address, unless the environment variable
            JAX_COORDINATOR_BIND_ADDRESS gives another.
        num_processes: how many take part.
        process_id: this one's number, from 0.
    """
    _parse_address(coordinator)
    require_at_least(1, num_processes=num_processes)
    if not 0 <= process_id < num_processes:
        raise UsageError(f"process_id must be between 0 and {num_processes - 1}, got {process_id}.")
    bind_address = os.environ.get(_BIND_VARIABLE) or coordinator
    if process_id == 0:
        _check_listening(bind_address)
    if getattr(jax.config, "jax_compilation_cache_dir", None) == str(cache_folder("compiled")):
        jax.config.update("jax_compilation_cache_dir", None)  # `use_compile_cache` says why
    # That service would catch SIGTERM and then do nothing. A run saves and stops by itself.
    jax.config.update("jax_enable_preemption_service", False)
    # Cluster detection would query cloud metadata services. Everything that it could find is given.
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=bind_address,
    )


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UsageError(f"The coordinator's address must be host:port, with a port up to 65535; got {address!r}.")
    return host.strip("[]"), int(port)


def _check_listening(address: str) -> None:
    """Try the address, since JAX crashes the process if it cannot listen, and waits 300 s if nobody can connect."""
    host, port = _parse_address(address)
    try:
        family, *_, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(resolved, family=family).close()
    except OSError as error:
        raise UsageError(
            f"Process 0 cannot listen at {address}: {error.strerror}. Give its own address, and a free port."
        ) from error
    number = str(resolved[0])
    if ipaddress.ip_address(number).is_loopback and host not in (number, "localhost"):
        logger.warning(
            "Here the name %s means %s, which other hosts cannot reach. Unless all processes run on this machine, "
            "stop, and give its network address as the coordinator, or set %s=0.0.0.0:%d.",
            host,
            number,
            _BIND_VARIABLE,
            port,
        )


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(action: Callable[[], T]) -> T:
    """Run `action` in process 0, and give every process its result or its error. So hosts need no shared disk."""
    if jax.process_count() == 1:
        return action()
    message = b""
    if is_leader():
        try:
            message = pickle.dumps((action(), None))
        except (UsageError, RunError) as error:
            message = pickle.dumps((None, error))
    size = int(multihost_utils.broadcast_one_to_all(np.array(len(message), np.int32)))
    # Whole 32-bit words, because the broadcast is a sum that would widen single bytes.
    words = np.frombuffer(message.ljust(size + -size % 4, b"\0"), np.int32)
    result, error = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()[:size])
    if error is not None:
        raise error
    return result


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """If the block fails in one process, fail in all, so that none waits for it. The block must not communicate."""
    try:
        yield
    except (UsageError, RunError):
        on_any_host(True)
        raise
    if on_any_host(False):
        raise UsageError("Another process of this run has stopped at an error. Its output names the cause.")


@contextlib.contextmanager
def watching_hosts() -> Iterator[None]:
    """Explain the error with which a process learns that another has died."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.process_count() == 1 or not any(library in str(error) for library in ("Gloo", "NCCL")):
            raise
        raise RunError(
            f"The exchange with the run's other processes failed ({str(error).splitlines()[0]}). What was saved is "
            "intact. Start all of them again to go on."
        ) from error


def on_any_host(flag: bool) -> bool:
    """Whether the flag is set in any process."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())
