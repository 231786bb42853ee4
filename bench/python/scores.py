"""Times `embedding_dot` on one thread, beside the faster of eager and compiled PyTorch.

    python bench/python/scores.py [speed] [memory] [every-row] [--help]

A training step is forward, backward to the table and the queries, and SGD on the table.
"""

import argparse
import ctypes
import functools
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "common"))
import torch
from timing import interleave, ratio
from torch import Tensor
from torch.nn import functional as pytorch

import bagjit

ROWS = 100_000
M_MMAP_THRESHOLD = -3
WIDTHS, LENGTHS = (32, 64, 128, 256), (8, 32, 100, 256)

Score = Callable[[Tensor, Tensor, Tensor], Tensor]


def by_bmm(input: Tensor, weight: Tensor, query: Tensor) -> Tensor:
    return (pytorch.embedding(input, weight, sparse=True) @ query[..., None])[..., 0]


def by_sum(input: Tensor, weight: Tensor, query: Tensor) -> Tensor:
    return (pytorch.embedding(input, weight, sparse=True) * query[:, None]).sum(-1)


def in_one_loop(input: Tensor, weight: Tensor, query: Tensor) -> Tensor:
    """The compiler joins these, and copies no row. It takes no sparse gradient."""
    return (pytorch.embedding(input, weight) * query[:, None]).sum(-1)


def stepper(score: Score, weight: Tensor, query: Tensor, grad: Tensor) -> Callable[[Tensor], None]:
    """Rivals share the table's memory, so none has better pages."""
    weight = torch.nn.Parameter(weight)
    rule = bagjit.optim.SGD if score is bagjit.functional.embedding_dot else torch.optim.SGD
    optimizer, query = rule([weight], lr=1e-6), query.clone().requires_grad_()

    def step(input: Tensor) -> None:
        score(input, weight, query).backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        query.grad = None

    return step


def gain(
    calls: dict[str, Callable[[Tensor], object]], queries: int, length: int
) -> tuple[float, str]:
    """Over the fastest rival. Those that a first look finds far slower are left out."""

    def draw() -> Tensor:
        return torch.randint(ROWS, (queries, length))

    for call in calls.values():
        call(draw())
    first = {name: min(own) for name, own in interleave(calls, draw, 3).items()}
    least = min(time for name, time in first.items() if name != "bagjit")
    kept = {name: calls[name] for name in calls if first[name] < 1.3 * least or name == "bagjit"}
    times = interleave(kept, draw, 5, 0.1)
    ours = times.pop("bagjit")
    return min((ratio(own, ours), name) for name, own in times.items())


def speed(queries: int, widths: list[int], compiles: bool) -> None:
    scores: dict[str, Score] = {
        "bagjit": bagjit.functional.embedding_dot,
        "bmm": by_bmm,
        "sum": by_sum,
    }
    gains: dict[str, list[float]] = {"forward": [], "step": []}
    print(f"{ROWS} rows of fp32, {queries} queries\nwidth  rows a query  forward  step")
    for width in widths:
        weight, query = torch.randn(ROWS, width), torch.randn(queries, width)
        if compiles:
            torch.compiler.reset()
            scores["compiled"] = torch.compile(in_one_loop)  # it specializes in the width
        for length in LENGTHS:
            calls = {n: lambda i, s=s, w=weight, q=query: s(i, w, q) for n, s in scores.items()}
            grad = torch.randn(queries, length)
            steps = {name: stepper(score, weight, query, grad) for name, score in scores.items()}
            print(f"{width:5} {length:13}", end="")
            for own, rivals in zip(gains.values(), (calls, steps), strict=True):
                value, rival = gain(rivals, queries, length)
                own.append(value)
                print(f" {value:6.2f}x {rival:8}", end="")
            print(flush=True)
    for name, own in gains.items():
        print(
            f"{name}: geometric mean {statistics.geometric_mean(own):.2f}x, least {min(own):.2f}x"
        )


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def memory() -> None:
    """The rise of the process's peak, so it counts the library's own workspace too."""
    queries, length = 4096, 100
    # Large blocks then go back to the system when freed, and no step can hide in an earlier one's.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    print(f"peak memory of a step: {queries} queries, {length} rows each, MiB")
    input, grad = torch.randint(ROWS, (queries, length)), torch.randn(queries, length)
    for width in WIDTHS:
        weight, query = torch.randn(ROWS, width), torch.randn(queries, width)
        peaks = []
        for score in bagjit.functional.embedding_dot, by_bmm:
            stepper(score, weight, query, grad)(input)  # loads the code
            step = stepper(score, weight, query, grad)
            # A new thread has no workspace yet.
            with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as thread:
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")
                before = resident("VmRSS")
                thread.submit(step, input).result()
                peaks.append((resident("VmHWM") - before) / 2**20)
        print(
            f"width {width:3}: {peaks[0]:5.1f}, PyTorch {peaks[1]:6.1f}, {peaks[1] / peaks[0]:.1f}x"
        )


def every_row() -> None:
    """The tables take turns, so that only one is in memory."""
    width, block = 128, torch.nn.Embedding(1 << 12, 128).requires_grad_(False)
    packed = bagjit.nn.QuantizedEmbedding.from_float(block).weight
    copies, query = 2**30 // packed.numel(), torch.randn(width)

    def milliseconds(call: Callable[[], object]) -> float:
        return 1e3 * statistics.median(interleave({"": lambda _: call()}, int, 5)[""])

    table = bagjit.nn.QuantizedEmbedding.from_packed(packed.repeat(copies, 1))
    ours = milliseconds(functools.partial(table.dot, None, query))
    del table
    theirs = milliseconds(functools.partial(torch.mv, block.weight.repeat(copies, 1), query))
    print(
        f"{copies * len(packed)} rows of {width}: {ours:.0f} ms on 1 GiB of int8, "
        f"torch.mv {theirs:.0f} ms on fp32, {theirs / ours:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="speed|memory|every-row")
    parser.add_argument("--no-compile", action="store_true", help="only eager rivals")
    parser.add_argument("--queries", type=int, default=1024, help="in a batch")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    parts = {
        "speed": lambda: speed(arguments.queries, arguments.widths, not arguments.no_compile),
        "every-row": every_row,
        "memory": memory,  # last, since it changes how memory is allocated
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    for name, part in parts.items():
        if name in (arguments.parts or parts):
            part()


if __name__ == "__main__":
    main()
