"""Reading the parts' JSON."""

import re
from typing import Any

Json = dict[str, Any]
Parts = dict[str, Json]

FAMILIES = {
    "bf16 and fp16": ("bf16", "fp16"),
    "int8": ("int8", "int8_tbe"),
    "4 and 2 bits": ("int4", "int2", "int4_tbe", "int2_tbe"),
    "fp32": ("fp32",),
}
ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2"}
CLEAR_LOSS = 0.95  # as in report.hpp


def host(parts: dict[str, Json]) -> Json:
    """The first part that names the CPU and its instruction set."""
    return next((part for part in parts.values() if "cpu" in part), {"cpu": "?", "isa": "avx2"})


def cells_of(parts: dict[str, Json], part: str, *suites: str) -> list[Json]:
    return [cell for cell in parts.get(part, {}).get("cells", []) if cell["suite"] in suites]


def grids(parts: dict[str, Json]) -> list[tuple[str, list[Json]]]:
    """The title and cells of each run of a grid."""
    runs = [
        (ISA_NAMES[host(parts)["isa"]], cells_of(parts, "grid", "grid")),
        ("Second seed", cells_of(parts, "confirm", "confirm")),
        ("Limited to AVX2", cells_of(parts, "avx2", "grid")),
        ("From Python", cells_of(parts, "python", "grid", "confirm")),
    ]
    return [run for run in runs if run[1]]


def speedup(cell: Json) -> float:
    """Over the cell's fastest peer."""
    return cell["peers"][0]["ratio"]


def settled(cell: Json) -> float:
    """The second, longer measurement of a cell that is near a loss, or else the first."""
    return cell.get("recheck", speedup(cell))


def with_formats(cells: list[Json], formats: tuple[str, ...]) -> list[Json]:
    return [cell for cell in cells if cell["format"] in formats]


def families(cells: list[Json]) -> list[list[Json]]:
    """The cells of each family, and then all of them."""
    return [*(with_formats(cells, formats) for formats in FAMILIES.values()), cells]


def request_speedup(cell: Json, form: str, at: str = "p50_ns", rival: str = "fbgemm") -> float:
    return cell[rival][at] / cell["forms"][form][at]


def on_best_isa(parts: Parts, key: str, suite: str) -> list[Json]:
    own = (part for name, part in parts.items() if not name.endswith("avx2"))
    return [entry for part in own for entry in part.get(key, []) if entry["suite"] == suite]


def races(parts: Parts, suite: str) -> list[Json]:
    return on_best_isa(parts, "races", suite)


def values(parts: Parts, suite: str, pattern: str) -> list[float]:
    """Of the suite's figures whose whole name matches."""
    figures = on_best_isa(parts, "figures", suite)
    return [figure["value"] for figure in figures if re.fullmatch(pattern, figure["name"])]


def ranking_ratios(parts: Parts, name: str, kind: str = ".*") -> list[float]:
    """One for each format and width."""
    return values(parts, "ranking", rf"\w+ w\d+ {kind}: {name}")


def dlrm_ratios(parts: Parts, format_: str, peer: str) -> list[float]:
    """On one thread, since fbgemm-gpu-cpu's training uses no more."""
    return values(parts, "dlrm", f"t1: {format_} against {peer}.*")
