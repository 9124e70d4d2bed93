"""Which probes are run: the options, and the default sweeps for a model and its data."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from rpe_jax._fields import normalise_fields, require_positive
from rpe_jax.diagnostics.changes import Change
from rpe_jax.diagnostics.subject import Subject

# Factors on the rows and columns of patches: smaller, larger, wide and tall.
_STRETCHES = ((0.75, 0.75), (1.5, 1.5), (1, 1.5), (1.25, 0.75))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """A sweep that is None takes defaults that suit the data, and an empty one is left out."""

    max_examples: int | None = None
    """Use only this many examples for everything. The result is then marked as partial."""
    sweep_examples: int = 2000
    """Examples for the sweeps and the attention distance: a fixed subset, with the classes in proportion."""
    seed: int = 0
    """Fixes the shuffles."""
    offset: tuple[float, ...] | None = None
    """The translation: one number, or one for each coordinate. Default: half the input's width."""
    shifts: tuple[int, ...] | None = None
    """Move the pictures down and right by each of these numbers of pixels. Default: 1, half a patch and a patch."""
    resolutions: tuple[tuple[int, int], ...] | None = None
    """Heights and widths to resize the images to."""
    radii: tuple[float, ...] | None = None
    """Limit attention to each of these distances, in patches or in the data's units."""
    neighbours: tuple[int, ...] | None = None
    """Limit attention to each of these numbers of nearest tokens. Default: 3, 9 and 25."""

    def __post_init__(self) -> None:
        normalise_fields(self)
        require_positive(self, "max_examples", "sweep_examples")


class Point(NamedTuple):
    """One point of a sweep: its name among the scores, and its row in the sweep's table."""

    name: str
    row: dict[str, Any]
    change: Change


def sweeps(subject: Subject, options: ProbeOptions) -> dict[str, list[Point]]:
    """The points of each sweep."""
    defaults = _defaults(subject)
    shifts, resolutions, radii, neighbours = (
        dict.fromkeys(defaults[name] if getattr(options, name) is None else getattr(options, name)) for name in defaults
    )
    return {
        "shifts": [Point(f"shifted {n} px", {"pixels": n}, Change(pixels=(n, n))) for n in shifts],
        "resolutions": [
            Point(
                f"{size[0]}x{size[1]} {kind}",
                {"resolution": list(size), "coordinates": kind},
                Change(resolution=size, rescaled=kind == "rescaled"),
            )
            for size in resolutions
            for kind in ("extended", "rescaled")
        ],
        "radii": [Point(f"radius {radius:.12g}", {"radius": radius}, Change(radius=radius)) for radius in radii],
        "neighbours": [Point(f"{n} nearest", {"neighbours": n}, Change(neighbours=n)) for n in neighbours],
    }


def _defaults(subject: Subject) -> dict[str, list[Any]]:
    if subject.extent is not None:
        diameter, tokens = float(np.linalg.norm(subject.extent)), subject.shape[0]
        shifts, resolutions, radii = [], [], [float(f"{diameter * share:.2g}") for share in (0, 1 / 8, 1 / 4, 1 / 2)]
    else:
        patch = subject.patch_size or 1
        grid = np.array(subject.shape[:2]) // patch
        tokens = math.prod(grid)
        shifts = [n for n in (1, patch // 2, patch) if 0 < n < min(subject.shape[:2])]
        sizes = [tuple((patch * np.floor(grid * stretch + 0.5)).astype(int).tolist()) for stretch in _STRETCHES]
        resolutions = [size for size in sizes if size != subject.shape[:2]]
        radii = [float(radius) for radius in (0, 1, 2, 4, 8) if radius < np.linalg.norm(grid - 1)]
    neighbours = [n for n in (3, 9, 25) if n < tokens]
    return {"shifts": shifts, "resolutions": resolutions, "radii": radii, "neighbours": neighbours}
