"""Tables and numbers as the manual shows them."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return f"### {title}\n\n" + "\n".join(lines) + "\n" if len(lines) > 2 else ""


def times(value: float) -> str:
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def mean(ratios: Sequence[float]) -> str:
    return times(geometric_mean(ratios)) if ratios else ""


def mean_and_worst(ratios: Sequence[float]) -> str:
    return f"{mean(ratios)} ({times(min(ratios))})"


def span(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.2f}\N{EN DASH}{times(max(ratios))}" if ratios else ""


def amount(value: float, unit: str) -> str:
    if unit == "x":
        return times(value)
    number = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
    return number + unit if unit == "%" else f"{number} {unit}"
