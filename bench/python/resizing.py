"""Times a full dynamic table's `resize` and `remove` under Adagrad, and takes the peak of memory.

    python bench/python/resizing.py [--rows N ...] [--width N]

The status is 1 if a resize needs more than one more copy of the larger table, with its state and
map.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import bagjit


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(change: Callable[[], None]) -> tuple[float, int]:
    """The seconds, and the bytes by which memory peaked above its start."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    change()
    return time.perf_counter() - start, resident("VmHWM") - before


def run(rows: int, width: int) -> bool:
    table = bagjit.nn.DynamicEmbeddingBag(rows, width, mode="sum", eviction="frequency")
    optimizer = bagjit.optim.Adagrad(table.parameters())
    ids = torch.randperm(rows) * 0x1E3779B97F4A7C15
    for batch in *ids.split(1 << 16), *ids[torch.randperm(rows)[: rows // 2]].split(1 << 16):
        table(batch[None]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    fits = True
    for name, capacity in ("double", 2 * rows), ("back", rows), ("halve", rows // 2):
        larger = max(capacity, table.capacity) * (8 * width + 36)
        seconds, peak = measure(lambda capacity=capacity: table.resize(capacity))
        print(
            f"{rows:9} rows, {name:6}: {seconds:6.3f} s, {1e9 * seconds / rows:4.0f} ns a row, "
            f"{peak / larger:.2f} of the larger table more"
        )
        fits &= peak <= larger
    seconds, _ = measure(lambda: table.remove(ids[:1000]))
    print(f"{rows:9} rows, remove 1,000 ids: {seconds:.3f} s")
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000, 4_000_000])
    parser.add_argument("--width", type=int, default=32)
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = [run(rows, options.width) for rows in options.rows]
    sys.exit(not all(results))


main()
