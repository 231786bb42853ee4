"""Times PyTorch's `embedding_bag` on a mapping of the file that `bagjit-disk make` wrote.

    python bench/python/mapped_table.py FILE [--zipf SECONDS] [--join CGROUP_FOLDER]

The requests are those of `bagjit-disk`. Without `--zipf`, each finds nothing in the page cache.
With `--join`, the process enters that control group once PyTorch is loaded, so that all of the
group's memory is left for the table.
"""

import argparse
import json
import mmap
import os
import statistics
import time
from pathlib import Path

import torch
from torch import Tensor

BAGS, LOOKUPS = 16, 256


def bytes_from_disk() -> int:
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("file", type=Path)
    parser.add_argument("--zipf", type=float, metavar="SECONDS")
    parser.add_argument("--join", type=Path, metavar="CGROUP_FOLDER")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    file = os.open(arguments.file, os.O_RDONLY)
    length = int.from_bytes(os.pread(file, 8, 0), "little")
    entry = json.loads(os.pread(file, length, 8))["table.weight"]
    rows, width = entry["shape"]
    pages = mmap.mmap(file, 0, access=mmap.ACCESS_COPY)
    start = 8 + length + entry["data_offsets"][0]
    table = torch.frombuffer(pages, dtype=torch.float32, count=rows * width, offset=start)

    def serve(indices: Tensor) -> float:
        before = time.perf_counter()
        torch.nn.functional.embedding_bag(indices, table.view(rows, width), mode="sum")
        return time.perf_counter() - before

    def drop_cached_pages() -> None:
        pages.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)

    shape = BAGS, LOOKUPS // BAGS
    serve(torch.zeros(shape, dtype=torch.int64))
    if arguments.join:
        (arguments.join / "cgroup.procs").write_text(str(os.getpid()))
    times: list[float] = []
    if arguments.zipf is None:
        before = bytes_from_disk()
        for _ in range(11):
            drop_cached_pages()
            times.append(serve(torch.randint(rows, shape)))
        each = (bytes_from_disk() - before) / 1024 / len(times) / LOOKUPS
        print(f"median {1e3 * statistics.median(times):.1f} ms, {each:.0f} KiB a row")
        return
    drop_cached_pages()
    for _half in range(2):
        times, spent = [], 0.0
        while spent < arguments.zipf / 2:
            ranks = (rows ** torch.rand(shape, dtype=torch.float64)).long()
            times.append(serve(ranks * 2_654_435_761 % rows))
            spent += times[-1]
    print(
        f"{len(times) / spent:.1f} requests a second, p50 {1e3 * statistics.median(times):.1f} ms"
    )


if __name__ == "__main__":
    main()
