"""Checks that time and peak memory grow no faster than the job.

    python bench/python/growth.py [WORD ...]

Each line does its work at a usual size and at ten times that, and fails if either grows over
15-fold. Words choose the lines that contain them all. Times are CPU time on one thread.
"""

import argparse
import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import re
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from timing import cpu_seconds

FACTOR, LIMIT = 10, 15
MIB = 2**20
MEMORY_FLOOR = 2 * MIB  # less than this is the allocator's noise
OPTIMIZERS = {"torch.optim": torch.optim.SGD, "bagjit.optim": bagjit.optim.SGD}


class Job(NamedTuple):
    tables: int = 2
    features: int = 1  # of each table
    rows: int = 100
    width: int = 8
    bags: int = 32  # of each feature
    bag_length: int = 2
    calls: int = 1  # of forward and backward, for each step
    steps: int = 1
    work: str = "training"


class Case(NamedTuple):
    name: str
    usual: Job
    grown: str  # the field that is taken to ten times
    forms: tuple[str, ...] = ("collection", "modules")
    optimizers: tuple[str, ...] = tuple(OPTIMIZERS)
    memory_limit: float = LIMIT


EVERY_FORM = "collection", "modules", "sharded"
FUSED = ("bagjit.optim",)
TINY = Job(tables=1, bags=1, bag_length=1)
CASES = (
    Case("tables", Job(tables=100), "tables", EVERY_FORM),
    Case("features of a table", Job(features=100), "features", EVERY_FORM),
    Case("bags in a batch", Job(rows=1000, width=32, bags=2048, bag_length=20), "bags"),
    Case("batches, a step each", Job(steps=50), "steps"),
    Case("tiny backward calls", TINY._replace(calls=1000), "calls"),
    Case("calls that share offsets", TINY._replace(calls=3000), "calls", ("modules",), FUSED),
    Case("tables in a plan", Job(tables=100, work="planning"), "tables", ("sharded",), FUSED),
    Case("tables in a checkpoint", Job(tables=100, work="saving"), "tables", ("sharded",), FUSED),
    # The gradient has the table's size however many calls add to it, so memory must stay level.
    Case(
        "large backward calls",
        Job(tables=1, rows=1000, width=128, bags=2048, bag_length=20, calls=100),
        "calls",
        memory_limit=2,
    ),
)


class Cost(NamedTuple):
    seconds: float
    peak: int


def forward_of(job: Job, form: str) -> tuple[torch.nn.Module, Callable[[], Tensor]]:
    tables = [bagjit.nn.EmbeddingBag(job.rows, job.width, mode="sum") for _ in range(job.tables)]
    features = [*range(job.tables)] * job.features
    indices = torch.randint(job.rows, (len(features), job.bags * job.bag_length))
    if form == "modules":
        calls = [(tables[table], own) for table, own in zip(features, indices, strict=True)]
        starts = torch.arange(job.bags) * job.bag_length
        return torch.nn.ModuleList(tables), lambda: torch.cat([m(i, starts) for m, i in calls], 1)
    model = bagjit.nn.EmbeddingBagCollection(tables, features)
    if form == "sharded":  # on one rank, which does all of a rank's work but the sending
        shardings = dict(zip(range(job.tables), itertools.cycle(["table_wise", "replicated"])))
        plan = bagjit.distributed.plan(model, overrides=shardings)
        model = bagjit.distributed.ShardedEmbeddingBagCollection(model, plan)
    flat, offsets = indices.flatten(), torch.arange(len(features) * job.bags + 1) * job.bag_length
    return model, lambda: model(flat, offsets)


def work_of(job: Job, form: str, optimizer_name: str) -> Callable[[], object]:
    if job.work == "planning":
        return planning(job)
    model, forward = forward_of(job, form)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=1e-3)
    gradient = torch.randn(job.bags, job.tables * job.features * job.width)

    def training() -> None:
        for _ in range(job.steps):
            for _ in range(job.calls):
                forward().backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

    def saving() -> None:
        with tempfile.TemporaryDirectory() as folder:
            bagjit.distributed.save(folder, model, optimizer)
            bagjit.distributed.load(folder, model, optimizer)

    return {"training": training, "saving": saving}[job.work]


def planning(job: Job) -> Callable[[], object]:
    """The planner would replicate every table, and the budget makes it undo that."""
    tables = (torch.nn.EmbeddingBag(job.rows, job.width, device="meta") for _ in range(job.tables))
    bags, share = (
        bagjit.nn.EmbeddingBagCollection(tables),
        job.tables * job.rows * job.width * 4 / 8,
    )
    return lambda: bagjit.distributed.plan(bags, 8, memory_budget=1.1 * share)


def status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def reset_peak() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def measure(job: Job, form: str, optimizer: str) -> Cost:
    work_of(job._replace(tables=2, features=1, bags=1, calls=2, steps=1), form, optimizer)()
    before = reset_peak()
    work = work_of(job, form, optimizer)
    times = [cpu_seconds(work)]
    peak = status("VmHWM") - before
    while sum(times) < 0.3:
        times.append(cpu_seconds(work))
    return Cost(statistics.fmean(times), peak)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that no measurement reuses memory that an earlier one freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def growth(case: Case, form: str, optimizer: str) -> tuple[str, bool]:
    count = getattr(case.usual, case.grown)
    jobs = case.usual, case.usual._replace(**{case.grown: FACTOR * count})

    def pair() -> list[Cost]:
        return [in_new_process(measure, job, form, optimizer) for job in jobs]

    def ratio(costs: list[Cost]) -> float:
        return costs[1].seconds / costs[0].seconds

    pairs = [pair()]
    if LIMIT < ratio(pairs[0]) < 2 * LIMIT:  # work on a sibling core can double CPU time
        pairs += [pair(), pair()]
    usual, large = sorted(pairs, key=ratio)[len(pairs) // 2]
    slower, larger = large.seconds / usual.seconds, large.peak / max(usual.peak, MEMORY_FLOOR)
    text = (
        f"{count:>6,} {1e3 * usual.seconds:8.1f} {1e3 * large.seconds:8.1f} {slower:6.1f}x"
        f" {usual.peak / MIB:8.1f} {large.peak / MIB:8.1f} {larger:6.1f}x"
    )
    return text, slower <= LIMIT and larger <= case.memory_limit


def too_many_bags() -> tuple[str, bool]:
    """The input is empty, so the refusal must come before any memory is asked for."""
    table = bagjit.nn.EmbeddingBag(5, 4, mode="sum")
    indices = torch.empty(2**31, 0, dtype=torch.int64)
    cap = status("VmSize") + 1024 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    try:
        table(indices)
    except (MemoryError, RuntimeError, ValueError) as error:
        return f"{error}"[:100], re.search(r"must|at most|limit", str(error)) is not None
    return "accepted", False


def lines() -> Iterator[tuple[str, Callable[[], tuple[str, bool]]]]:
    for case in CASES:
        for form, optimizer in itertools.product(case.forms, case.optimizers):
            if form != "sharded" or "bagjit.distributed" in sys.modules:
                label = f"{case.name:25} {form:10} {optimizer:12}"
                yield label, lambda line=(case, form, optimizer): growth(*line)
    yield f"{'2^31 empty bags':49}", lambda: in_new_process(too_many_bags)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words
    with contextlib.suppress(ImportError):  # it needs a later PyTorch than the rest
        import bagjit.distributed  # noqa: F401
    chosen = [line for line in lines() if all(word in line[0] for word in words)]
    if not chosen:
        parser.error(f"no line contains all of {words}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.optim.SGD([torch.zeros(1)]).step()  # its first use imports much, which forks then share
    gc.freeze()
    columns = "ms", "ms, 10x", "growth", "MiB", "MiB, 10x", "growth"
    print(f"{'':49} {'usual':>6}", "{:>8} {:>8} {:>7} {:>8} {:>8} {:>7}".format(*columns))
    failures = 0
    for label, check in chosen:
        text, holds = check()
        failures += not holds
        print(label, text + ("" if holds else "  FAILED"), flush=True)
    if failures:
        sys.exit(f"{failures} of {len(chosen)} lines failed")


if __name__ == "__main__":
    main()
