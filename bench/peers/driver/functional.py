"""bagjit.functional.embedding_bag against PyTorch's, on ordinary tensors with int64 indices."""

import argparse
import json
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from guests import FLOATS
from saving import save_json
from timing import RECHECK_BELOW, interleave, ratio
from tqdm import tqdm

import bagjit

MIN_BAGS = 2000
SIDES = {"bagjit": bagjit.functional.embedding_bag, "pytorch": torch.nn.functional.embedding_bag}

Cell = dict[str, Any]
Batch = tuple[torch.Tensor, torch.Tensor]


def numbers(size: int) -> torch.Tensor:
    """Bytes that read as moderate numbers in every float format."""
    block = (torch.randint(256, (1_000_003,), dtype=torch.uint8) & 0x87) | 0x38
    return block.repeat(size // len(block) + 1)


def bag_lengths(cell: Cell) -> torch.Tensor:
    lengths = torch.full((cell["bags"],), cell["length"])
    if cell["ragged"]:
        shifts = torch.randint(cell["length"], (cell["bags"] // 2,))
        lengths += torch.cat([shifts, -shifts])
    return lengths


def draw(cell: Cell, rows: int, lengths: torch.Tensor) -> Batch:
    count = cell["bags"] * cell["length"]
    if cell["pattern"] == "zipf":
        ranks = torch.exp(torch.rand(count, dtype=torch.float64) * math.log(rows + 1)).long()
        indices = ranks * 2_654_435_761 % rows
    else:
        indices = torch.randint(rows, (count,))
    lengths = lengths[torch.randperm(len(lengths))]
    return indices, lengths.cumsum(0) - lengths


def compare(cell: Cell, memory: torch.Tensor, effort: float) -> Cell:
    torch.set_num_threads(cell["threads"])
    dtype = FLOATS[cell["format"]]
    rows = cell["table_bytes"] // (cell["width"] * dtype.itemsize)
    table = memory[: rows * cell["width"] * dtype.itemsize].view(dtype).view(rows, -1)
    lookups = cell["bags"] * cell["length"]
    weights = (torch.randint(1, 33, (lookups,)) / 16).to(dtype) if cell["weighted"] else None
    fresh = partial(draw, cell, rows, bag_lengths(cell))

    def call(function: Any, batch: Batch) -> torch.Tensor:
        return function(batch[0], table, batch[1], mode="sum", per_sample_weights=weights)

    rivals = {name: partial(call, function) for name, function in SIDES.items()}
    batch = fresh()
    torch.testing.assert_close(rivals["bagjit"](batch), rivals["pytorch"](batch))
    samples = interleave(rivals, fresh, 15 * effort)
    ns = {name: 1e9 * statistics.median(seconds) / lookups for name, seconds in samples.items()}
    speed = ratio(samples["pytorch"], samples["bagjit"])
    result = {key: cell[key] for key in ("suite", "id", "label", "format", "table_bytes")}
    result["ns"] = ns["bagjit"]
    result["peers"] = [{"peer": "pytorch", "setting": "", "ns": ns["pytorch"], "ratio": speed}]
    if speed < RECHECK_BELOW:
        again = interleave(rivals, fresh, 45 * effort)
        result["recheck"] = ratio(again["pytorch"], again["bagjit"])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=Path, nargs="+", required=True, help="the grids' results")
    parser.add_argument("--effort", type=float, required=True)
    parser.add_argument("--json", type=Path, required=True)
    options = parser.parse_args()

    cells = [
        cell
        for path in options.cells
        for cell in json.loads(path.read_text())["cells"]
        if cell["format"] in FLOATS and cell["bags"] >= MIN_BAGS and cell["pattern"] != "trace"
    ]
    torch.manual_seed(0)
    memory = numbers(max(cell["table_bytes"] for cell in cells))
    results = [compare(cell, memory, options.effort) for cell in tqdm(cells, disable=None)]
    save_json(options.json, {"cells": results, "figures": [], "skipped": []})


main()
