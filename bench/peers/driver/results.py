"""Reading the parts' JSON."""

from typing import Any

Json = dict[str, Any]

# Each family's formats, and its target on AVX-512 and on AVX2.
FAMILIES = {
    "bf16 and fp16": (("bf16", "fp16"), {"avx512": 1.5, "avx2": 1.3}),
    "quantized": (
        ("int8", "int4", "int2", "int8_tbe", "int4_tbe", "int2_tbe"),
        {"avx512": 1.5, "avx2": 1.3},
    ),
    "fp32": (("fp32",), {"avx512": 1.25, "avx2": 1.1}),
}
ISA_NAMES = {"avx512": "AVX-512", "avx2": "AVX2"}


def host(parts: dict[str, Json]) -> Json:
    """The first part that names the CPU and its instruction set."""
    return next((part for part in parts.values() if "cpu" in part), {"cpu": "?", "isa": "avx2"})


def cells_of(parts: dict[str, Json], part: str, *suites: str) -> list[Json]:
    return [cell for cell in parts.get(part, {}).get("cells", []) if cell["suite"] in suites]


def grids(parts: dict[str, Json]) -> list[tuple[str, str, list[Json]]]:
    """The title, instruction set and cells of each run of a grid."""
    best = host(parts)["isa"]
    runs = [
        (ISA_NAMES[best], best, cells_of(parts, "grid", "grid")),
        ("Second seed", best, cells_of(parts, "confirm", "confirm")),
        ("Limited to AVX2", "avx2", cells_of(parts, "avx2", "grid")),
        ("From Python", best, cells_of(parts, "python", "grid", "confirm")),
    ]
    return [run for run in runs if run[2]]


def speedup(cell: Json) -> float:
    """Over the cell's fastest peer."""
    return cell["peers"][0]["ratio"]


def with_formats(cells: list[Json], formats: tuple[str, ...]) -> list[Json]:
    return [cell for cell in cells if cell["format"] in formats]
