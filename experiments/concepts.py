"""Draw the manual's plot of RoPE and STRING, with the library's own encodings."""

import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from rpe_jax import Dims, encoding
from rpe_jax._files import write_atomically
from rpe_jax._plots import as_png
from rpe_jax.cli.entry import run_command
from rpe_jax.functional import apply_rope

_HEAD_DIM = 16
_REACH = 6
_SIDE = 61
_TITLES = {
    "rope": "rope\neach pair follows x or y",
    "rope-mixed": "rope-mixed\neach pair has a direction",
    "cayley": "cayley\nP first chooses the pairs",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Draw how RoPE rotates a pair of channels, and the logit against the offset for three encodings."""

    out: Path = Path("concepts.png")
    """The plot's file."""


def draw_rotations(axes: Axes) -> None:
    """Draw one pair of a query and a key, at two pairs of positions with the same offset."""
    axes.plot(np.cos(np.linspace(0, 2 * np.pi, 100)), np.sin(np.linspace(0, 2 * np.pi, 100)), color="0.85")
    for colour, positions in (("C0", (1.0, 3.0)), ("C1", (8.0, 10.0))):
        arrows = np.tile([1.0, 0.0], (2, 1, 1))
        rotated = np.asarray(apply_rope(arrows, np.array(positions), np.array([0.45])))[:, 0]
        axes.fill(*np.vstack([[0, 0], 0.5 * rotated]).T, color=colour, alpha=0.25)
        for name, position, tip in zip(("query", "key"), positions, rotated, strict=True):
            axes.annotate("", tuple(tip), (0, 0), arrowprops={"arrowstyle": "-|>", "color": colour, "linewidth": 2})
            axes.annotate(f"{name}\nat {position:g}", tuple(1.3 * tip), color=colour, ha="center", va="center")
    axes.set(title="One pair of channels\nsame offset, same angle", xlim=(-1.6, 1.6), ylim=(-1.6, 1.6))
    axes.set_aspect("equal")
    axes.set_axis_off()


def logits_by_offset(name: str) -> np.ndarray:
    """Return the logits of one query at the origin with one key at each place of a grid."""
    enc = encoding(f"{name}(base=10)")
    params = enc.init_attention(jax.random.key(0), Dims(num_heads=1, head_dim=_HEAD_DIM, coords=2))
    generator = np.random.default_rng(0)
    vector = generator.standard_normal((1, 1, _HEAD_DIM))
    vector /= np.linalg.norm(vector)
    if "skew" in params:  # it starts at zero, where P changes nothing
        params = {**params, "skew": generator.standard_normal(params["skew"].shape)}
    steps = np.linspace(-_REACH, _REACH, _SIDE)
    places = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    query = enc.rotate(params, jnp.asarray(vector), np.zeros((1, 2)))
    keys = enc.rotate(params, jnp.repeat(vector, len(places), axis=0), places)
    return np.asarray(keys[:, 0] @ query[0, 0]).reshape(_SIDE, _SIDE)


def draw_logits(axes: Axes, name: str) -> AxesImage:
    axes.set(title=_TITLES[name], xlabel="offset along x")
    extent = (-_REACH, _REACH, -_REACH, _REACH)
    return axes.imshow(logits_by_offset(name), origin="lower", extent=extent, cmap="RdBu_r", vmin=-1, vmax=1)


def run(arguments: Arguments) -> int:
    figure = Figure(figsize=(12.5, 3.6), layout="constrained")
    rotations, *maps = figure.subplots(1, 4)
    draw_rotations(rotations)
    images = [draw_logits(axes, name) for axes, name in zip(maps, _TITLES, strict=True)]
    maps[0].set_ylabel("offset along y")
    figure.colorbar(images[0], ax=maps, label="logit of a vector with itself", shrink=0.8)
    write_atomically(arguments.out, as_png(figure))
    print(f"Wrote {arguments.out}")
    return 0


if __name__ == "__main__":
    sys.exit(run_command("python -m experiments.concepts", Arguments, run))
