"""The hardware and the versions, to publish beside any figure."""

import importlib.metadata
import platform
import sys
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from rpe_jax._cores import usable_cores
from rpe_jax.engine.devices import describe_device, on_cpu


def describe_machine(mesh: Mesh) -> dict[str, Any]:
    """The device, and the versions of the libraries that this process has loaded."""
    loaded = [name for name in ("jax", "flax", "optax", "torch", "equinox") if name in sys.modules]
    return {
        "device": _processor() if on_cpu(mesh) else describe_device(mesh),
        "devices": mesh.size,
        "cores": usable_cores(),
        "versions": {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in loaded},
    }


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['device']}, {machine['devices']} devices, {machine['cores']} cores; {versions}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"CPU ({names[0] if names else platform.processor() or platform.machine()})"


def peak_memory() -> int:
    """The most bytes that this process has held, mapped files included."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
