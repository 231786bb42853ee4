"""The results as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from results import FAMILIES, Json, cells_of, grids, host, speedup, with_formats

GIB = 1 << 30
LIMIT_TARGET = 90
FLOOR = 0.95  # no cell should be slower
Parts = dict[str, Json]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return f"### {title}\n\n" + "\n".join(lines) + "\n" if len(lines) > 2 else ""


def times(value: float) -> str:
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def mean(ratios: Sequence[float], target: float = 0) -> str:
    if not ratios:
        return ""
    value = geometric_mean(ratios)
    return times(value) + (f" (**misses** {target})" if value < target else "")


def losers(cells: list[Json], below: float = 1) -> list[Json]:
    """The cells whose loss a second, longer measurement confirmed, the worst first."""
    lost = [cell for cell in cells if cell.get("recheck", 1) < below]
    return sorted(lost, key=lambda cell: cell["recheck"])


def against_fastest(parts: Parts) -> Iterator[list[str]]:
    for title, isa, cells in grids(parts):
        means = [
            mean([speedup(cell) for cell in with_formats(cells, formats)], targets[isa])
            for formats, targets in FAMILIES.values()
        ]
        overall = mean([speedup(cell) for cell in cells])
        losses = [str(len(losers(cells, below))) for below in (1, FLOOR)]
        yield [title, str(len(cells)), *means, overall, *losses]


def against_default(parts: Parts) -> Iterator[list[str]]:
    for title, _, cells in grids(parts):
        if "fbgemm_default" in cells[0]:
            groups = [*(with_formats(cells, formats) for formats, _ in FAMILIES.values()), cells]
            means = [mean([cell["fbgemm_default"]["ratio"] for cell in own]) for own in groups]
            yield [title, str(len(cells)), *means]


def against_each(parts: Parts) -> Iterator[list[str]]:
    cells = cells_of(parts, "grid", "grid")
    ratios: dict[str, dict[str, list[float]]] = {}
    for family, (formats, _) in FAMILIES.items():
        for cell in with_formats(cells, formats):
            for peer in cell["peers"]:
                ratios.setdefault(peer["peer"], {}).setdefault(family, []).append(peer["ratio"])
    for peer, own in sorted(ratios.items()):
        count = sum(map(len, own.values()))
        fastest = sum(cell["peers"][0]["peer"] == peer for cell in cells)
        means = [mean(own.get(family, [])) for family in FAMILIES]
        yield [peer, str(count), *means, str(fastest or "")]


def share_of_limit(cells: list[Json], target: float = 0) -> str:
    if not cells:
        return ""
    share = 100 * geometric_mean(cell["share_of_limit"] for cell in cells)
    return f"{share:.0f}%" + (f" (**misses** {target}%)" if share < target else "")


def against_limit(parts: Parts) -> Iterator[list[str]]:
    for title, _, cells in grids(parts):
        if large := [cell for cell in cells if cell["table_bytes"] >= GIB and "limit" in cell]:
            shares = [share_of_limit(with_formats(large, kinds)) for kinds, _ in FAMILIES.values()]
            yield [title, str(len(large)), *shares, share_of_limit(large, LIMIT_TARGET)]


def basic(parts: Parts) -> Iterator[list[str]]:
    for name in ("fp32", "bf16", "fp16", "int8", "int4", "int2"):
        row = []
        for part in ("kernels", "avx2"):
            cells = with_formats(cells_of(parts, part, "basic"), (name,))
            row.append(mean([cell["fbgemm_default"]["ratio"] for cell in cells]))
            row.append(mean([speedup(cell) for cell in cells]))
        if any(row):
            yield [name, *row]


def scalar(parts: Parts) -> Iterator[list[str]]:
    for cell in cells_of(parts, "kernels", "scalar"):
        ratios = {peer["peer"]: times(peer["ratio"]) for peer in cell["peers"]}
        yield [f"`{cell['label']}`", ratios["fbgemm"], ratios.get("pytorch", "")]


def amount(value: float, unit: str) -> str:
    if unit == "x":
        return times(value)
    number = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
    return number + unit if unit == "%" else f"{number} {unit}"


def figures(parts: Parts) -> Iterator[list[str]]:
    for figure in (figure for part in parts.values() for figure in part["figures"]):
        value, target = figure["value"], ""
        if (bound := figure.get("at_least")) is not None:
            target = f"at least {bound:.3g}" + (": **missed**" if value < bound else "")
        if (bound := figure.get("at_most")) is not None:
            target = f"at most {bound:.4g}" + (": **missed**" if value > bound else "")
        yield [figure["suite"], figure["name"], amount(value, figure["unit"]), target]


def lost(parts: Parts) -> Iterator[list[str]]:
    runs = [(title, cells) for title, _, cells in grids(parts)]
    runs.append(("Bags of 20", cells_of(parts, "kernels", "basic", "scalar")))
    runs.append(("Bags of 20, AVX2", cells_of(parts, "avx2", "basic")))
    for title, cells in runs:
        for cell in losers(cells):
            peer = "{peer} {setting}".format(**cell["peers"][0]).strip()
            yield [title, f"`{cell['label']}`", peer, times(speedup(cell)), times(cell["recheck"])]


def summarize(parts: Parts) -> str:
    versions = {k: v for part in parts.values() for k, v in part.get("versions", {}).items()}
    skipped = dict.fromkeys(reason for part in parts.values() for reason in part["skipped"])
    by_family = ["Cells", *FAMILIES]
    by_run = ["Run", *by_family, "All"]
    settings = ["FBGEMM's default", "Fastest peer"]
    sections = [
        f"CPU: {host(parts)['cpu']}. Peers: {', '.join(map(' '.join, versions.items()))}.\n",
        table(
            "Against the fastest peer", [*by_run, "Lost", f"Under {FLOOR}"], against_fastest(parts)
        ),
        table("Against FBGEMM's default prefetch", by_run, against_default(parts)),
        table("Against each peer", ["Peer", *by_family, "Fastest in"], against_each(parts)),
        table("Share of the limit, from 1 GiB", by_run, against_limit(parts)),
        table(
            "2,048 bags of 20",
            ["Format", *settings, *(f"{s}, AVX2" for s in settings)],
            basic(parts),
        ),
        table("Where FBGEMM runs scalar code", ["Cell", "FBGEMM", "PyTorch"], scalar(parts)),
        table("Other figures", ["Suite", "Figure", "Value", "Target"], figures(parts)),
        table("Lost cells", ["Run", "Cell", "To", "Ratio", "Measured again"], lost(parts)),
        table("Left out", ["What, and why"], ([reason] for reason in skipped)),
    ]
    return "\n".join(section for section in sections if section)
