"""What all plots share: users' names stay text, and a plot that fails costs nothing else."""

import io
import logging
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rpe_jax._errors import UsageError
from rpe_jax._text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

logger = logging.getLogger("rpe_jax")


def plot_text(text: str, width: int = 36) -> str:
    """Wrap a name so that it is not read as mathematics, is not dropped from a legend, and has no glyph missing."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    shown = "".join(c if font.get_char_index(ord(c)) else f"[U+{ord(c):04X}]" for c in printable(text))
    lines = "\n".join(textwrap.wrap(shown, width, max_lines=3, placeholder="...", break_on_hyphens=False))
    if lines.startswith("_"):
        lines = " " + lines
    return lines.replace("$", r"\$")


def subplots(title: str, rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple["Figure", Any]:
    """Return a figure of this size and its grid of axes. Without pyplot, it needs no display and sets nothing."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def label_steps(axes: "Axes", name: str) -> None:
    """Name the axes of a learning curve."""
    axes.set(xlabel="step", ylabel=name, xlim=(0, None))
    axes.locator_params(axis="x", nbins=6, integer=True)
    axes.grid(alpha=0.3)


def label_contexts(by_length: "Axes", by_position: "Axes", contexts: list[int], trained: int) -> None:
    """Name the axes of a language model's two panels, and mark the trained context in both."""
    ticks = sorted(set(contexts))
    by_length.set_xscale("log")
    by_length.minorticks_off()
    by_length.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    by_length.set_xlabel("context, tokens (dotted: as in training)")
    by_position.set(title="In the longest context", xlabel="position in the window", ylabel="loss, nats a token")
    for axes in (by_length, by_position):
        axes.axvline(trained, color="grey", linestyle=":", linewidth=1)


def as_png(figure: "Figure", dpi: int = 100) -> bytes:
    """Render a figure."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi)
    return png.getvalue()


def try_drawing(name: str, draw: Callable[[], "Figure | None"], dpi: int = 100) -> bytes | None:
    """Draw a figure as a PNG, under the settings that `plot_text` escapes for. If that fails, only warn."""
    try:
        from matplotlib import rc_context

        with rc_context({"text.usetex": False, "text.parse_math": True}):
            figure = draw()
            return None if figure is None else as_png(figure, dpi)
    except UsageError:
        raise
    except Exception as error:
        logger.warning("%s could not be drawn: %s", name, error)
        return None
