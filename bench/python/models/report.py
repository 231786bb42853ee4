"""The benchmark's lines, and the worst and the mean of each row beside its target."""

import statistics
from typing import Any, NamedTuple

NOISE = 0.95  # meets a target of 1


class Cell(NamedTuple):
    row: str
    model: str
    mode: str
    batch: int
    threads: int


class Timing(NamedTuple):
    peer: str  # the fastest
    peer_us: float
    bagjit_us: float
    ratio: float


class Result(NamedTuple):
    cell: Cell
    part: Timing
    whole: Timing | None = None

    def as_json(self) -> dict[str, Any]:
        whole = self.whole and self.whole._asdict()
        return self.cell._asdict() | {"embedding_part": self.part._asdict(), "whole_step": whole}

    def __str__(self) -> str:
        row, model, mode, batch, threads = self.cell
        timings = [
            f"{t.bagjit_us:9,.1f} {t.peer_us:9,.1f} {t.ratio:6.2f}x {t.peer:16}"
            for t in filter(None, self[1:])
        ]
        return f"{row:13} {model:10} {mode:9} {batch:5} {threads:7} {' '.join(timings)}".rstrip()


HEADING = (
    f"{'':49}{'embedding part, µs':45}whole step, µs\n"
    f"{'row':13} {'model':10} {'mode':9} {'batch':>5} threads"
    + f" {'bagjit':>9} {'peer':>9} {'ratio':>7} {'':16}"
    * 2
).rstrip()

MANY_TABLES = "dlrm", "deepfm", "deepfm-sgd"
# The models that a row's summary covers, and the least for its worst cell and its mean.
TARGETS = {
    ("convert", (*MANY_TABLES, "fasttext")): (0.95, 1.4),
    ("convert", ("deepfm-l2",)): (1, 1),
    ("optim", (*MANY_TABLES, "fasttext")): (1.5, 2.5),
    ("optim", ("deepfm-l2",)): (1, 1),
    ("compile", MANY_TABLES): (1, 2),
    ("collection", MANY_TABLES): (3, 5),
    ("int8", ("dlrm", "dlrm-v2")): (1.5, 1.5),
    ("embedding", ("one-table",)): (1, 1),
}


def summaries(results: list[Result]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, tuple[str, ...]], list[Result]] = {}
    for result in results:
        row, model = result.cell[:2]
        key = next((key for key in TARGETS if key[0] == row and model in key[1]), (row, (model,)))
        groups.setdefault(key, []).append(result)
    return [_summary(group, TARGETS.get(key)) for key, group in sorted(groups.items())]


def _summary(results: list[Result], target: tuple[float, float] | None) -> dict[str, Any]:
    def spread(timings: list[Timing | None]) -> dict[str, float] | None:
        ratios = [timing.ratio for timing in timings if timing]
        return {"worst": min(ratios), "mean": statistics.geometric_mean(ratios)} if ratios else None

    part = spread([result.part for result in results])
    least = [NOISE if value == 1 else value for value in target or ()]
    return {
        "row": results[0].cell.row,
        "models": sorted({result.cell.model for result in results}),
        "cells": len(results),
        "embedding_part": part,
        "whole_step": spread([result.whole for result in results]),
        "worst_cell": min(results, key=lambda result: result.part.ratio).cell._asdict(),
        "target": target and dict(zip(part, target, strict=True)),
        "met": target and part["worst"] >= least[0] and part["mean"] >= least[1],
    }


def print_summaries(rows: list[dict[str, Any]]) -> None:
    print("\nThe worst cell and the geometric mean")
    print(
        f"{'row':13} {'models':34} cells {'embedding part':>15} {'whole step':>15} {'target':>15}"
    )
    for row in rows:
        pairs = (row[name] for name in ("embedding_part", "whole_step", "target"))
        figures = [f"{p['worst']:6.2f}x {p['mean']:6.2f}x" if p else " " * 15 for p in pairs]
        verdict = {True: "met", False: "missed", None: ""}[row["met"]]
        start = f"{row['row']:13} {', '.join(row['models']):34} {row['cells']:5}"
        print(" ".join([start, *figures, verdict]).rstrip())
