"""The plot of `benchmarks.scaling`."""

import math
from typing import Any

from rpe_jax._plots import as_png

_TITLES = {
    "tokens": "One mixer layer, forward and backward",
    "batch size": "A train step",
    "examples": "A train step, with feeding",
}


def draw_scaling(sweeps: dict[str, list[dict[str, Any]]]) -> bytes:
    """A PNG with a column for each sweep: time above, memory below."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7, 4 * len(sweeps)), 6), layout="constrained")
    columns = figure.subplots(2, len(sweeps), sharex="col", squeeze=False).T
    for (name, rows), (time, memory) in zip(sweeps.items(), columns, strict=True):
        for series in dict.fromkeys(row["series"] for row in rows):
            points = [row for row in rows if row["series"] == series]
            sizes = [row["size"] for row in points]
            time.plot(sizes, [row["ms"] for row in points], "o-", label=series.replace("$", r"\$"))
            memory.plot(sizes, [(row["bytes"] or math.nan) / 1e6 for row in points], "o-")
        time.set(title=_TITLES[name], ylabel="milliseconds", xscale="log")
        memory.set(xlabel=name, ylabel="process peak, MB" if name == "examples" else "compiled memory, MB")
        sizes = sorted({row["size"] for row in rows})
        memory.set_xticks(sizes, [f"{size:,}" for size in sizes])
        memory.set_xticks([], minor=True)
        for axes in (time, memory):
            low, high = axes.dataLim.intervaly
            axes.set(yscale="log") if high > 10 * low > 0 else axes.set(ylim=(0, 1.15 * high))
            axes.grid(alpha=0.3)
        if name == "tokens":
            time.legend(fontsize="small", ncols=2 if len(sweeps) == 1 else 1)
    return as_png(figure, dpi=100)
