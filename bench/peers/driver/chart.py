"""One dot for each cell of each grid."""

import io
import random
from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure
from results import FAMILIES, Json, grids, host, speedup, with_formats

COLOURS = ("#0072b2", "#d55e00", "#cc79a7", "#009e73")
TICKS = (0.25, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 20)


def draw(parts: dict[str, Json]) -> str:
    rows = [
        (f"{title}: {family}", colour, [speedup(cell) for cell in members])
        for title, cells in grids(parts)
        for (family, formats), colour in zip(FAMILIES.items(), COLOURS, strict=True)
        if (members := with_formats(cells, formats))
    ]
    figure = Figure(figsize=(9, 1.3 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in TICKS])
    axes.minorticks_off()
    jitter = random.Random(0)
    for y, (_, colour, ratios) in enumerate(rows):
        heights = [y + jitter.uniform(-0.28, 0.28) for _ in ratios]
        axes.plot(ratios, heights, "o", color=colour, markersize=3.5, alpha=0.55, markeredgewidth=0)
        axes.vlines(geometric_mean(ratios), y - 0.4, y + 0.4, color="black", linewidth=2, zorder=3)
    every = [1, *(value for _, _, ratios in rows for value in ratios)]
    axes.set_xlim(min(every) / 1.1, max(every) * 1.1)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(rows)), [label for label, _, _ in rows])
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.25)
    axes.set_title(f"Forward speed over the fastest peer in each cell, on {host(parts)['cpu']}")
    axes.set_xlabel(
        "A dot is a cell and a bar is a geometric mean. Right of the line, bagjit wins."
    )
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bagjit"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
