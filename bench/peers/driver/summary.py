"""The results as Markdown tables."""

from collections.abc import Iterator
from statistics import geometric_mean

from formatting import amount, mean, table, times
from quoted import quoted_tables
from request_tables import request_details
from results import (
    FAMILIES,
    Json,
    Parts,
    cells_of,
    families,
    grids,
    host,
    settled,
    speedup,
    with_formats,
)

GIB = 1 << 30
FIGURES = {
    "Ragged bags on one table": ("ragged",),
    "Training": ("backward", "adagrad", "dlrm"),
    "Threads": ("sharing", "scaling", "parallel"),
    "Latency and quantizing": ("latency", "quantize"),
    "FP8": ("fp8",),
}


def against_default(parts: Parts) -> Iterator[list[str]]:
    for title, cells in grids(parts):
        if "fbgemm_default" in cells[0]:
            groups = families(cells)
            means = [mean([cell["fbgemm_default"]["ratio"] for cell in own]) for own in groups]
            yield [title, str(len(cells)), *means]


def against_each(parts: Parts) -> Iterator[list[str]]:
    cells = cells_of(parts, "grid", "grid")
    ratios: dict[str, dict[str, list[float]]] = {}
    for family, formats in FAMILIES.items():
        for cell in with_formats(cells, formats):
            for peer in cell["peers"]:
                ratios.setdefault(peer["peer"], {}).setdefault(family, []).append(peer["ratio"])
    for peer, own in sorted(ratios.items()):
        count = sum(map(len, own.values()))
        fastest = sum(cell["peers"][0]["peer"] == peer for cell in cells)
        means = [mean(own.get(family, [])) for family in FAMILIES]
        yield [peer, str(count), *means, str(fastest or "")]


def share_of_limit(cells: list[Json]) -> str:
    if not cells:
        return ""
    share = 100 * geometric_mean(cell["share_of_limit"] for cell in cells)
    return f"{share:.0f}%"


def against_limit(parts: Parts) -> Iterator[list[str]]:
    for title, cells in grids(parts):
        if large := [cell for cell in cells if cell["table_bytes"] >= GIB and "limit" in cell]:
            yield [title, str(len(large)), *map(share_of_limit, families(large))]


def basic(parts: Parts, names: list[str]) -> Iterator[list[str]]:
    for name in ("fp32", "bf16", "fp16", "int8", "int4", "int2"):
        row = []
        for part in names:
            cells = with_formats(cells_of(parts, part, "basic"), (name,))
            row.append(mean([cell["fbgemm_default"]["ratio"] for cell in cells]))
            row.append(mean([speedup(cell) for cell in cells]))
        if any(row):
            yield [name, *row]


def scalar(parts: Parts) -> Iterator[list[str]]:
    for cell in cells_of(parts, "kernels", "scalar"):
        ratios = {peer["peer"]: times(peer["ratio"]) for peer in cell["peers"]}
        yield [f"`{cell['label']}`", ratios["fbgemm"], ratios.get("pytorch", "")]


def figures(parts: Parts, suites: tuple[str, ...]) -> Iterator[list[str]]:
    for name, part in parts.items():
        isa = ", AVX2" if name.endswith("avx2") else ""
        for figure in part.get("figures", []):
            if figure["suite"] in suites:
                value = amount(figure["value"], figure["unit"])
                yield [figure["suite"] + isa, figure["name"].strip(), value]


def lost(parts: Parts) -> Iterator[list[str]]:
    runs = grids(parts)
    runs.append(("Bags of 20", cells_of(parts, "kernels", "basic", "scalar")))
    runs.append(("Bags of 20, AVX2", cells_of(parts, "avx2", "basic")))
    for title, cells in runs:
        for cell in sorted((cell for cell in cells if settled(cell) < 1), key=settled):
            peer = "{peer} {setting}".format(**cell["peers"][0]).strip()
            yield [title, f"`{cell['label']}`", peer, times(speedup(cell)), times(settled(cell))]


def summarize(parts: Parts) -> str:
    versions = {k: v for part in parts.values() for k, v in part.get("versions", {}).items()}
    skipped = dict.fromkeys(reason for part in parts.values() for reason in part["skipped"])
    by_family = ["Cells", *FAMILIES]
    by_run = ["Run", *by_family, "All"]
    runs = {name: note for name, note in (("kernels", ""), ("avx2", ", AVX2")) if name in parts}
    settings = [s + note for note in runs.values() for s in ("FBGEMM's default", "Fastest peer")]
    sections = [
        f"CPU: {host(parts)['cpu']}. Peers: {', '.join(map(' '.join, versions.items()))}.\n",
        table(
            "Not the standard run",
            ["Part", "Ran with"],
            ([name, f"`{part['changes']}`"] for name, part in parts.items() if "changes" in part),
        ),
        "## As the manual quotes them\n",
        *quoted_tables(parts),
        "## Details\n",
        *request_details(parts),
        table("Against FBGEMM's default prefetch", by_run, against_default(parts)),
        table("Against each peer", ["Peer", *by_family, "Fastest in"], against_each(parts)),
        table("Share of the limit, from 1 GiB", by_run, against_limit(parts)),
        table("2,048 bags of 20", ["Format", *settings], basic(parts, list(runs))),
        table("Where FBGEMM runs scalar code", ["Cell", "FBGEMM", "PyTorch"], scalar(parts)),
        *(
            table(title, ["Suite", "Figure", "Value"], figures(parts, suites))
            for title, suites in FIGURES.items()
        ),
        table("Lost cells", ["Run", "Cell", "To", "Ratio", "Measured again"], lost(parts)),
        table("Left out", ["What, and why"], ([reason] for reason in skipped)),
    ]
    return "\n".join(section for section in sections if section)
