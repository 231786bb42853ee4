"""The request suite's results as Markdown tables."""

from collections.abc import Iterator

from formatting import mean, table, times
from results import CLEAR_LOSS, ISA_NAMES, Json, Parts, request_speedup

FORMS = {
    "prepared": "Prepared, with offsets",
    "fixed": "Prepared, with fixed lengths",
    "tuned": "Tuned, with offsets",
    "one call": "Not prepared",
}
BATCHES = {"Batch 1": (1,), "16": (16,), "64": (64,), "256": (256,)}
HEADER = [*BATCHES, "All", "All, at p99", "Worst", "Lost"]
KINDS = {
    **{name: ("format", name) for name in ("fp32", "bf16", "int8", "int4")},
    "One-hot bags": ("lengths", "one-hot"),
    "DLRM-v2's bags": ("lengths", "dlrm"),
    "Ragged bags": ("lengths", "ragged"),
}
RIVALS = {"fbgemm": "FBGEMM", "release": "0.2.0"}
EXAMPLE = {"format": "fp32", "width": 64, "tables": 26}


def row(title: str, cells: list[Json], form: str) -> list[str]:
    by_batch = [
        mean([request_speedup(cell, form) for cell in cells if cell["batch"] in batches])
        for batches in BATCHES.values()
    ]
    ratios = [request_speedup(cell, form) for cell in cells]
    tail = mean([request_speedup(cell, form, "p99_ns") for cell in cells])
    lost = f"{sum(ratio < 1 for ratio in ratios)} of {len(cells)}"
    return [title, *by_batch, mean(ratios), tail, times(min(ratios)), lost]


def by_form(cells: list[Json]) -> Iterator[list[str]]:
    for form, title in FORMS.items():
        if own := [cell for cell in cells if form in cell["forms"]]:
            yield row(title, own, form)


def losses(cells: list[Json]) -> Iterator[list[str]]:
    """Means keep the first measurement. The count and the worst cell use the second."""
    kinds = {"all": cells}
    for cell in cells:
        kinds.setdefault(cell["lengths"], []).append(cell)
    for rival in (rival for rival in RIVALS if rival in cells[0]):
        for kind, own in kinds.items():
            first = [request_speedup(cell, "prepared", rival=rival) for cell in own]
            settled = [
                (cell.get("recheck", {}).get(rival, ratio), cell["label"])
                for cell, ratio in zip(own, first, strict=True)
            ]
            worst, label = min(settled)
            lost = f"{sum(ratio < CLEAR_LOSS for ratio, _ in settled)} of {len(own)}"
            yield [RIVALS[rival], kind, mean(first), lost, f"{times(worst)}, `{label}`"]


def by_kind(cells: list[Json]) -> Iterator[list[str]]:
    for key, title in ("format", "{}"), ("lengths", "{} lengths"), ("tables", "{} tables"):
        for value in dict.fromkeys(cell[key] for cell in cells):
            yield row(title.format(value), [c for c in cells if c[key] == value], "prepared")


def latencies(cells: list[Json]) -> Iterator[list[str]]:
    for cell in cells:
        if EXAMPLE.items() <= cell.items():
            sides = cell["fbgemm"], cell["forms"]["prepared"], cell["forms"]["one call"]
            pairs = [f"{s['p50_ns'] / 1e3:,.2f}, {s['p99_ns'] / 1e3:,.2f}" for s in sides]
            yield [cell["lengths"], str(cell["batch"]), *pairs]


def quoted_requests(parts: Parts) -> Iterator[str]:
    if not (cells := parts.get("requests", {}).get("requests")):
        return
    yield table("Requests", ["Form", *HEADER], by_form(cells))
    means = [
        mean([request_speedup(cell, "prepared") for cell in cells if cell[key] == value])
        for key, value in KINDS.values()
    ]
    yield table("Prepared requests", list(KINDS), [means])


def request_details(parts: Parts) -> Iterator[str]:
    for name in "requests", "requests-avx2":
        if not (cells := parts.get(name, {}).get("requests")):
            continue
        isa = ISA_NAMES[parts[name]["isa"]]
        if name == "requests":
            yield table("Prepared requests by kind", ["Cells", *HEADER], by_kind(cells))
            yield table(
                "p50 and p99 in µs, on {tables} {format} tables of width {width}".format(**EXAMPLE),
                ["Lengths", "Batch", "FBGEMM", "Prepared", "One call"],
                latencies(cells),
            )
        else:
            yield table(f"Requests on {isa}", ["Form", *HEADER], by_form(cells))
        yield table(
            f"Prepared requests with losses measured again, on {isa}",
            ["Against", "Lengths", "Mean", f"Under {times(CLEAR_LOSS)}", "Worst cell"],
            losses(cells),
        )
