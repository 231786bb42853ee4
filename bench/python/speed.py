"""Times bagjit beside PyTorch, from Python.

    python bench/python/speed.py [lookups] [steps] [norms] [block] [--threads N] [--compile]

The rivals of a line take turns on the same inputs, and a ratio is the median over the rounds.
"""

import argparse
import copy
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as pytorch

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from timing import interleave, ratio

# The rivals by name, "bagjit" among them, and how many calls make one timing.
Line = tuple[str, dict[str, Callable[[], object]], int]

BF16 = torch.bfloat16
WIDTH, BAGS, BAG_LENGTH = 128, 2048, 20
LIBRARIES: dict[str, Any] = {"bagjit": bagjit.functional, "PyTorch": pytorch}


def measure(
    label: str, rivals: dict[str, Callable[[], object]], calls: int, seconds: float
) -> None:
    def repeat(rival: Callable[[], object], count: int) -> None:
        for _ in range(count):
            rival()

    for rival in [*rivals.values()] * 2:
        rival()
    repeated = {name: functools.partial(repeat, rival) for name, rival in rivals.items()}
    samples = interleave(repeated, lambda: calls, 7, seconds)

    cells = []
    for name, own in samples.items():
        cell = f"{name} {1e6 * statistics.median(own) / calls:,.1f} µs"
        if name != "bagjit":
            cell += f" ({ratio(own, samples['bagjit']):.2f}x)"
        cells.append(cell)
    print(f"{label:50}", " | ".join(cells), flush=True)


def with_backward(forward: Callable[[], Tensor], leaves: list[Any], grad: Tensor) -> Any:
    return lambda: torch.autograd.grad(forward(), leaves, grad)


def lookups(arguments: argparse.Namespace) -> Iterator[Line]:
    table = torch.randn(4000, WIDTH, dtype=BF16)
    trained = table.clone().requires_grad_()
    indices = torch.randint(4000, (BAGS * BAG_LENGTH,))
    starts = torch.arange(BAGS) * BAG_LENGTH
    grad = torch.randn(BAGS, WIDTH, dtype=BF16)

    def bags(*inputs: Tensor, **options: Any) -> dict[str, Any]:
        return {
            name: functools.partial(library.embedding_bag, *inputs, **options)
            for name, library in LIBRARIES.items()
        }

    yield "sum", bags(indices, table, starts, mode="sum"), 10
    yield "sum with padding_idx", bags(indices, table, starts, mode="sum", padding_idx=0), 10
    yield "max", bags(indices, table, starts, mode="max"), 10
    forwards = bags(indices, trained, starts, mode="sum").items()
    yield "sum and dense backward", {n: with_backward(f, [trained], grad) for n, f in forwards}, 10
    yield "Adagrad step, 1M rows", adagrad_steps(starts, grad), 1

    one_bag = indices[:BAG_LENGTH], starts[:1]
    for note, weight in (("no gradient", table), ("with autograd", trained)):
        yield f"one bag, {note}", bags(one_bag[0], weight, one_bag[1], mode="sum"), 500
        module = nn.EmbeddingBag.from_pretrained(table, freeze=weight is table, mode="sum")
        modules = {"bagjit": bagjit.convert(copy.deepcopy(module)), "PyTorch": module}
        calls: dict[str, Any] = {n: functools.partial(m, *one_bag) for n, m in modules.items()}
        yield f"one bag through the module, {note}", calls, 500


def adagrad_steps(starts: Tensor, grad: Tensor, rows: int = 1_000_000) -> dict[str, Any]:
    theirs = nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True, dtype=BF16)
    ours = bagjit.convert(copy.deepcopy(theirs))
    fresh = torch.randint(rows, (64, BAGS * BAG_LENGTH))

    def step(module: nn.Module, optimizer: Any, batches: Iterator[Tensor]) -> None:
        optimizer.zero_grad()
        module(next(batches), starts).backward(grad)
        optimizer.step()

    return {
        name: functools.partial(
            step, module, optim.Adagrad(module.parameters(), lr=0.01), itertools.cycle(fresh)
        )
        for name, module, optim in (
            ("bagjit", ours, bagjit.optim),
            ("PyTorch", theirs, torch.optim),
        )
    }


def steps(arguments: argparse.Namespace) -> Iterator[Line]:
    for widths in (16, 64, 64, 64, 1), (429, 400, 400, 400, 1), (1024, 4096, 1024):
        rivals = {}
        for name, optim in ("bagjit", bagjit.optim), ("fused", torch.optim):
            layers = nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))
            layers(torch.randn(8, widths[0])).sum().backward()
            rivals[name] = optim.Adam(layers.parameters(), fused=True).step
        yield f"Adam on layers of {', '.join(map(str, widths))}", rivals, 3

    table = bagjit.nn.EmbeddingBag(1_000_000, 64, mode="sum")
    optimizer = bagjit.optim.Adagrad(table.parameters())
    ids, grad = torch.randint(1_000_000, (256, BAG_LENGTH)), torch.randn(256, 64)

    def step(log: Callable[[Any], object]) -> None:
        optimizer.zero_grad()
        table(ids).backward(grad)
        log(table.weight.grad)
        optimizer.step()

    logs: dict[str, Callable[[Tensor], object]] = {
        "bagjit": lambda g: None,
        "abs().max()": lambda g: g.abs().max(),
        "pow(2).sum()": lambda g: g.pow(2).sum(),
        "view(-1).norm()": lambda g: g.view(-1).norm(),
        "to_sparse()": lambda g: g.to_sparse(),
    }
    rivals = {name: functools.partial(step, log) for name, log in logs.items()}
    yield "a step on 1M x 64, alone and with logging", rivals, 1


def norms(arguments: argparse.Namespace) -> Iterator[Line]:
    for function, width in itertools.product(("layer_norm", "rms_norm"), arguments.widths):
        input, grad = torch.randn(2, arguments.tokens, width, dtype=BF16).unbind()
        parameters = [torch.randn(width, dtype=BF16) for _ in range(1 + (function == "layer_norm"))]
        leaves = [leaf.requires_grad_() for leaf in (input.clone(), *parameters)]
        rivals = {
            name: with_backward(
                functools.partial(getattr(library, function), leaves[0], [width], *leaves[1:]),
                leaves,
                grad,
            )
            for name, library in LIBRARIES.items()
        }
        # Forward and backward move five arrays of the input's size, which is 2.5 copies.
        sources = input, grad, input[: len(input) // 2]
        rivals["copy"] = lambda sources=sources: [source.clone() for source in sources]
        yield f"{function} and backward, {arguments.tokens} x {width}", rivals, 1


class UnfusedBlock(bagjit.nn.InputBlock):
    def forward(self, input_ids: Tensor) -> Tensor:
        return self.norm(self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[-1])))


def block(arguments: argparse.Namespace) -> Iterator[Line]:
    vocabulary, length = 30_522, 512  # BERT's
    input_ids = torch.randint(vocabulary, (max(arguments.tokens // length, 1), length))
    for width in arguments.widths:
        tables = [
            nn.Embedding.from_pretrained(torch.rand(rows, width, dtype=BF16), freeze=False)
            for rows in (vocabulary, length)
        ]
        norm = nn.LayerNorm(width, dtype=BF16)
        blocks: dict[str, Any] = {
            "bagjit": bagjit.nn.InputBlock(*tables, norm=norm),
            "PyTorch": UnfusedBlock(*tables, norm=norm),
        }
        if arguments.compile:
            blocks["torch.compile"] = torch.compile(blocks["PyTorch"], dynamic=False)
        leaves = list(blocks["bagjit"].parameters())
        grad = torch.randn(*input_ids.shape, width, dtype=BF16)
        rivals = {
            name: with_backward(functools.partial(module, input_ids), leaves, grad)
            for name, module in blocks.items()
        }
        yield f"input block and backward, {input_ids.numel()} x {width}", rivals, 1


def main() -> None:
    suites = {suite.__name__: suite for suite in (lookups, steps, norms, block)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; default: all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--widths", type=int, nargs="+", default=[768, 1024, 2048, 4096])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each line")
    parser.add_argument("--compile", action="store_true", help="add torch.compile to `block`")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - set(suites):
        parser.error(f"{name}: must be one of {', '.join(suites)}")

    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    print(
        f"bagjit {bagjit.__version__}, PyTorch {torch.__version__}, {arguments.threads} thread(s)"
    )
    for name in arguments.suites or suites:
        for line in suites[name](arguments):
            measure(*line, arguments.seconds)


if __name__ == "__main__":
    main()
