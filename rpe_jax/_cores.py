"""The CPU cores on which this process may run."""

import os


def core_ids() -> list[int]:
    """Return the cores of the process's affinity mask, or all if the system has no such mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(core_ids())
