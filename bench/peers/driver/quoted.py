"""The tables that the manual's performance pages quote, under the same headings."""

from collections.abc import Iterator

from formatting import mean, mean_and_worst, span, table, times
from request_tables import quoted_requests
from results import (
    FAMILIES,
    Json,
    Parts,
    dlrm_ratios,
    families,
    grids,
    races,
    ranking_ratios,
    settled,
    speedup,
    with_formats,
)

RANKING_USERS = {"dlrm": "DLRM-v2's ten longest features", "history": "A history of 100"}
RANKING_COLUMNS = {
    "Declared": "declared over FBGEMM",
    "Found": "found over FBGEMM",
    "Declared, against pooling once": "declared over FBGEMM by hand",
}
RAGGED_BYTES = {"fp32": (4, 0), "bf16": (2, 0), "int8": (1, 8)}  # of a value, and of a row's rest
ADAGRAD_WIDTHS = 16, 32, 64, 128, 256
WAYS = {
    "convert": "`convert` alone",
    "optim": "`convert` and `bagjit.optim`",
    "collection": "A collection, in inference",
    "int8": "26 int8 tables, against fbgemm-gpu-cpu",
    "embedding": "One `Embedding`, on 20 indices",
}
MODELS = {"dlrm": "DLRM", "deepfm": "DeepFM", "deepfm-l2": "DeepFM with L2", "fasttext": "fastText"}


def ranking(parts: Parts) -> Iterator[list[str]]:
    for user, title in RANKING_USERS.items():
        for candidates in "100", "500":
            kind = f"{user} b{candidates}"
            columns = [ranking_ratios(parts, name, kind) for name in RANKING_COLUMNS.values()]
            if all(columns):
                yield [title, candidates, *map(mean_and_worst, columns)]


def is_short_and_narrow(cell: Json) -> bool:
    """As in ragged.cpp."""
    each, rest = RAGGED_BYTES[cell["format"]]
    return cell["mean_length"] <= 2 and each * cell["width"] + rest <= 128


def ragged(parts: Parts) -> Iterator[list[str]]:
    every = races(parts, "ragged")
    short = list(filter(is_short_and_narrow, every))
    for title, cells in ("All", every), ("Means up to 2, and rows up to 128 bytes", short):
        if cells:
            means = [mean(list(map(speedup, with_formats(cells, (f,))))) for f in RAGGED_BYTES]
            yield [title, *means, times(min(map(speedup, cells)))]


def one_table(parts: Parts) -> Iterator[list[str]]:
    for title, cells in grids(parts):
        means = [mean([speedup(cell) for cell in own]) for own in families(cells)]
        lost = f"{sum(settled(cell) < 1 for cell in cells)} of {len(cells)}"
        yield [title, *means, times(min(map(settled, cells))), lost]


def dlrm_step(parts: Parts) -> Iterator[list[str]]:
    for peer in "fbgemm-gpu-cpu", "PyTorch":
        if all(ratios := [dlrm_ratios(parts, name, peer) for name in ("fp32", "bf16")]):
            yield [peer, *map(mean, ratios)]


def adagrad(parts: Parts) -> Iterator[list[str]]:
    for name in "fp32", "bf16":
        if cells := with_formats(races(parts, "adagrad"), (name,)):
            spans = [span([speedup(c) for c in cells if c["width"] == w]) for w in ADAGRAD_WIDTHS]
            yield [name, *spans, mean(list(map(speedup, cells)))]


def whole_models(parts: Parts) -> Iterator[list[str]]:
    groups = parts.get("models", {}).get("summary", [])
    for way, title in WAYS.items():
        for group in sorted(groups, key=lambda group: -group["cells"]):
            if group["row"] == way:
                names = [name for model, name in MODELS.items() if model in group["models"]]
                spreads = group["embedding_part"], group["whole_step"]
                shown = [f"{times(s['mean'])} ({times(s['worst'])})" if s else "" for s in spreads]
                yield [title, ", ".join(names) if group["whole_step"] else "", *shown]


def quoted_tables(parts: Parts) -> Iterator[str]:
    yield from quoted_requests(parts)
    yield table("Ranking", ["The user has", "Candidates", *RANKING_COLUMNS], ranking(parts))
    yield table("Ragged bags", ["Cells", *RAGGED_BYTES, "Worst"], ragged(parts))
    yield table("One table", ["Run", *FAMILIES, "All", "Worst", "Lost"], one_table(parts))
    yield table("A DLRM-v2 step", ["Against", "fp32", "Our tables in bf16"], dlrm_step(parts))
    yield table("Rowwise Adagrad", ["Width", *map(str, ADAGRAD_WIDTHS), "All"], adagrad(parts))
    header = ["Way", "Models", "Embedding part", "Whole step"]
    yield table("Whole models", header, whole_models(parts))
