"""Reading the parts' JSON."""

from typing import Any

Json = dict[str, Any]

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
