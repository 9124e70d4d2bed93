"""Several hosts in one run. Process 0 alone reads and writes the run folder, so no shared disk is needed."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from rpe_jax._errors import RunError, UsageError

T = TypeVar("T")


def join_hosts(coordinator: str, num_processes: int, process_id: int) -> None:
    """Connect this process to the others of its run. Call it before any other use of JAX.

    Args:
        coordinator: `host:port` of process 0, which listens at exactly that address.
        num_processes: how many take part.
        process_id: this one's number, from 0.
    """
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise UsageError(f"The coordinator's address must be host:port, got {coordinator!r}.")
    if not 0 <= process_id < num_processes:
        raise UsageError(f"process_id must be between 0 and {num_processes - 1}, got {process_id}.")
    # Cluster detection would query cloud metadata services. Everything that it could find is given.
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(action: Callable[[], T]) -> T:
    """Run `action` in process 0, and give every process its result or its error."""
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


def on_any_host(flag: bool) -> bool:
    """Whether the flag is set in any process."""
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())
