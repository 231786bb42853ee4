"""One row for each kind of work, beside its peer, with a dot for each cell."""

import io
import random
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

import matplotlib
from formatting import times
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from results import (
    FAMILIES,
    Parts,
    cells_of,
    dlrm_ratios,
    host,
    races,
    ranking_ratios,
    request_speedup,
    speedup,
    values,
    with_formats,
)

WON, LOST, FAINT = "#0072b2", "#d55e00", "#555555"
TICKS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32)


class Row(NamedTuple):
    work: str
    peer: str
    ratios: list[float]


# The suites `scalar` and `fp8` have no row, since FBGEMM generates no kernel for them.
def serving(parts: Parts) -> Iterator[Row]:
    requests = parts.get("requests", {}).get("requests", [])
    for work, form in ("Requests, prepared", "prepared"), ("Requests, not prepared", "one call"):
        yield Row(work, "a loop of FBGEMM's kernels", [request_speedup(c, form) for c in requests])
    for peer, name in (
        ("FBGEMM on the repeated user", "declared over FBGEMM"),
        ("FBGEMM that pools the user once", "declared over FBGEMM by hand"),
    ):
        yield Row("Ranking", peer, ranking_ratios(parts, name))
    yield Row("Ragged bags", "FBGEMM", list(map(speedup, races(parts, "ragged"))))
    for family, formats in FAMILIES.items():
        cells = with_formats(cells_of(parts, "grid", "grid"), formats)
        yield Row(f"One table, {family}", "the fastest peer", list(map(speedup, cells)))
    yield Row("Quantizing", "PyTorch's kernel", values(parts, "quantize", ".*"))


def training(parts: Parts) -> Iterator[Row]:
    adagrad = list(map(speedup, races(parts, "adagrad")))
    yield Row("Rowwise Adagrad", "FBGEMM or a faster plain loop", adagrad)
    for peer in "fbgemm-gpu-cpu", "PyTorch":
        yield Row("A DLRM-v2 step, fp32", peer, dlrm_ratios(parts, "fp32", peer))


def pytorch(parts: Parts) -> Iterator[Row]:
    cells = cells_of(parts, "python", "grid", "confirm")
    yield Row("One table, from Python", "PyTorch", list(map(speedup, cells)))
    for work, way in (
        ("Whole models, convert alone", "convert"),
        ("Whole models, with bagjit.optim", "optim"),
        ("Whole models, with a collection", "collection"),
    ):
        cells = [cell for cell in parts.get("models", {}).get("cells", []) if cell["row"] == way]
        yield Row(work, "PyTorch", [cell["whole_step"]["ratio"] for cell in cells])


def draw_row(axes: Axes, y: int, row: Row, jitter: random.Random) -> None:
    few = len(row.ratios) < 20
    heights = [y + (0 if few else jitter.uniform(-0.3, 0.3)) for _ in row.ratios]
    colours = [LOST if ratio < 1 else WON for ratio in row.ratios]
    axes.scatter(row.ratios, heights, 34 if few else 11, colours, alpha=0.6, linewidths=0)
    mean = geometric_mean(row.ratios)
    axes.vlines(mean, y - 0.4, y + 0.4, color="black", linewidth=1.8)

    def write(text: str, side: int, points: tuple[int, int], **style: str) -> None:
        axes.annotate(
            text,
            (side, y),
            points,
            axes.get_yaxis_transform(),
            "offset points",
            ha="right",
            va="center",
            **style,
        )

    lost = sum(ratio < 1 for ratio in row.ratios)
    write(row.work, 0, (-6, 5))
    write(f"against {row.peer}", 0, (-6, -6), color=FAINT, size="small")
    write(times(mean), 1, (70, 5), color=LOST if mean < 1 else WON, weight="bold")
    write(f"{lost} of {len(row.ratios)} lost", 1, (70, -6), color=FAINT, size="small")


def draw(parts: Parts) -> Figure | None:
    kinds = {"Serving from C++": serving, "Training": training, "In PyTorch": pytorch}
    panels = {
        title: rows
        for title, kind in kinds.items()
        if (rows := [row for row in kind(parts) if row.ratios])
    }
    if not panels:
        return None
    counts = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(9, 0.9 + 0.5 * len(counts) + 0.4 * sum(counts)), layout="constrained")
    column = figure.subplots(len(counts), squeeze=False, height_ratios=counts)[:, 0]
    every = [ratio for rows in panels.values() for row in rows for ratio in row.ratios]
    jitter = random.Random(0)
    for axes, (title, rows) in zip(column, panels.items(), strict=True):
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in TICKS])
        axes.minorticks_off()
        axes.set(xlim=(min(0.5, *every) / 1.1, max(2, *every) * 1.1), yticks=[])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.axvspan(axes.get_xlim()[0], 1, color=LOST, alpha=0.07, linewidth=0)
        axes.axvline(1, color=FAINT, linewidth=1)
        axes.grid(axis="x", alpha=0.25)
        axes.spines[["left", "right", "top"]].set_visible(False)
        axes.set_title(title, loc="left", size="medium", weight="bold")
        for y, row in enumerate(rows):
            draw_row(axes, y, row, jitter)
    figure.suptitle(f"bagjit's speed over its peer's, on {host(parts)['cpu']}")
    figure.supxlabel(
        "A dot is one shape of the work, and a bar is their geometric mean. "
        "In the shaded part, the peer is faster.",
        size="medium",
    )
    return figure


def as_svg(figure: Figure) -> str:
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bagjit"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
