"""Measures each rank's peak memory while it builds, trains, saves and loads its shards."""

import argparse
import bisect
import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import dlrm_v2
import launch
import torch
import torch.distributed as dist

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from timing import Stopwatch

OPTIMIZER = bagjit.optim.RowwiseAdagrad  # the least state, and so the least room for overhead
BATCH_SIZE = 512
LIMIT = 1.25


def field_bytes(status: str, name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", status)[1])


def idle_bytes() -> int:
    """Of a process that has only imported PyTorch."""
    program = "import torch; print(open('/proc/self/status').read())"
    return field_bytes(subprocess.check_output([sys.executable, "-c", program], text=True), "VmRSS")


def build(cap: int, overrides: dict):
    tables = dlrm_v2.collection(cap)
    plan = bagjit.distributed.plan(
        tables,
        optimizer=OPTIMIZER,
        bag_lengths=dlrm_v2.BAG_LENGTHS,
        batch_size=BATCH_SIZE,
        overrides=overrides,
    )
    model = bagjit.distributed.ShardedEmbeddingBagCollection(tables, plan)
    return model, OPTIMIZER(model.parameters())


def measure(cap: int, idle: int, folder: str) -> None:
    phases = []
    watch = Stopwatch()

    def record(phase: str, model) -> None:
        nonlocal watch
        peak = field_bytes(Path("/proc/self/status").read_text(), "VmHWM")
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        share = model.plan.memory[dist.get_rank()]
        phases.append((phase, watch.seconds(), launch.gather((peak - idle, share))))
        watch = Stopwatch()

    model, optimizer = build(cap, {})
    record("start", model)
    for _ in range(3):
        indices, lengths = dlrm_v2.batch(cap, BATCH_SIZE)
        model(indices, lengths=lengths).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = model(indices, lengths=lengths).detach()
    record("train", model)
    bagjit.distributed.save(folder, model, optimizer)
    record("save", model)
    bagjit.distributed.load(folder, model, optimizer)
    record("load", model)

    del model, optimizer
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    model, optimizer = build(cap, dict.fromkeys(range(len(dlrm_v2.ROWS)), "row_wise"))
    bagjit.distributed.load(folder, model, optimizer)
    record("start and load, other plan", model)
    torch.testing.assert_close(model(indices, lengths=lengths), expected, rtol=1e-4, atol=1e-4)

    if dist.get_rank() == 0:
        print(f"idle PyTorch: {idle / 2**20:.0f} MiB; peak above it / share, in MiB, by rank")
        for phase, seconds, by_rank in phases:
            cells = [f"{peak >> 20}/{share >> 20} = {peak / share:.3f}" for peak, share in by_rank]
            print(f"{phase:<27} {seconds:5.1f} s  ", "  ".join(cells))
        worst = max(peak / share for *_, by_rank in phases for peak, share in by_rank)
        print(
            f"worst: {worst:.3f}, {'within' if worst <= LIMIT else 'ABOVE'} the target of {LIMIT}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--gib", type=float, default=8, help="of tables, in all")
    parser.add_argument("--directory", default=".", help="on a disk, for a temporary checkpoint")
    args = parser.parse_args()
    rows = args.gib * 2**30 / (dlrm_v2.WIDTH * 4)
    cap = bisect.bisect_left(
        range(max(dlrm_v2.ROWS)), rows, key=lambda c: sum(dlrm_v2.capped_rows(c))
    )
    print(f"DLRM-v2's tables in fp32, capped at {cap:,} rows")
    with tempfile.TemporaryDirectory(dir=args.directory) as checkpoint:
        launch.on_ranks(args.ranks, measure, cap, idle_bytes(), checkpoint)
