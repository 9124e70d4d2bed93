"""Time and memory against tokens."""

import math
from typing import Any

from rpe_jax._plots import as_png

_STYLES = {"rpe_jax": "o-", "torch": "s--"}


def draw_attention(rows: list[dict[str, Any]]) -> bytes:
    """Return a PNG. Each setting has a colour, with a solid line for us and a dashed one for PyTorch."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    time, memory = figure.subplots(1, 2)
    series: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        series.setdefault(_label(row), []).append(row)
    for index, (label, points) in enumerate(series.items()):
        tokens = [row["tokens"] for row in points]
        for name, style in _STYLES.items():
            if f"{name}_ms" not in points[0]:
                continue
            milliseconds = [row[f"{name}_ms"] / row["batch"] for row in points]
            megabytes = [(row[f"{name}_working_bytes"] or math.nan) / row["batch"] / 1e6 for row in points]
            time.plot(tokens, milliseconds, style, color=f"C{index}", markersize=4, label=f"{name}: {label}")
            memory.plot(tokens, megabytes, style, color=f"C{index}", markersize=4)
    time.set(title="Time for the value and the gradient", ylabel="milliseconds an example")
    memory.set(title="Memory beside the inputs and results", ylabel="MB an example")
    lengths = sorted({row["tokens"] for row in rows})
    for axes in time, memory:
        axes.set(xscale="log", yscale="log", xlabel="tokens")
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths], rotation=45)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    time.legend(fontsize="small")
    return as_png(figure, dpi=100)


def _label(row: dict[str, Any]) -> str:
    label = f"{row['encoding']}, {row['heads']} heads of {row['head_dim']}".replace("$", r"\$")
    if row["causal"]:
        label += ", causal"
    if not row["gradient"]:
        label += ", inference"
    return label
