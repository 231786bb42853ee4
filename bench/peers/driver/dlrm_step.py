"""The embedding part of a DLRM-v2 training step: forward, backward and Adagrad's update."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import installed
import torch
from dlrm_sizes import ADAGRAD, BAG_LENGTHS, ROWS, WIDTH
from saving import save_json
from timing import interleave, ratio

import bagjit

BAGS, LR, EPS = 2048, ADAGRAD["lr"], ADAGRAD["eps"]

OFFSETS = torch.cat(
    [torch.tensor([0]), torch.tensor(BAG_LENGTHS).repeat_interleave(BAGS).cumsum(0)]
)
GRADIENT = torch.rand(BAGS, len(ROWS) * WIDTH, generator=torch.manual_seed(0)) + 0.5


class Trainer(NamedTuple):
    step: Callable[[torch.Tensor], torch.Tensor | list[torch.Tensor]]  # of indices
    tables: list[torch.Tensor]


def initialize(tables: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gives every side the same weights, cheaply."""
    for table in tables:
        by_row = (torch.arange(len(table)) % 61 / 61).to(table.dtype)
        torch.add(by_row[:, None], torch.linspace(0, 1, WIDTH, dtype=table.dtype), out=table)
    return tables


def modules(kind: Any, rows: list[int], dtype: torch.dtype) -> list[Any]:
    tables = initialize([torch.empty(count, WIDTH, dtype=dtype) for count in rows])
    return [kind.from_pretrained(table, freeze=False, mode="sum", sparse=True) for table in tables]


def ours(rows: list[int], dtype: torch.dtype = torch.float32) -> Trainer:
    model = bagjit.nn.EmbeddingBagCollection(modules(bagjit.nn.EmbeddingBag, rows, dtype))
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=LR, eps=EPS)
    gradient = GRADIENT.to(dtype)

    def step(indices: torch.Tensor) -> torch.Tensor:
        output = model(indices, OFFSETS)
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        return output

    return Trainer(step, list(model.parameters()))


def pytorch(rows: list[int]) -> Trainer:
    torch.sparse.check_sparse_tensor_invariants.disable()
    bags = modules(torch.nn.EmbeddingBag, rows, torch.float32)
    optimizer = torch.optim.Adagrad([bag.weight for bag in bags], lr=LR, eps=EPS)
    # Each table keeps its own output and gradient, which spares PyTorch a concatenation.
    gradients = [part.contiguous() for part in GRADIENT.split(WIDTH, dim=1)]

    def step(indices: torch.Tensor) -> list[torch.Tensor]:
        parts = indices.split([BAGS * length for length in BAG_LENGTHS])
        outputs = [bag(part.view(BAGS, -1)) for bag, part in zip(bags, parts, strict=True)]
        torch.autograd.backward(outputs, gradients)
        optimizer.step()
        optimizer.zero_grad()
        return outputs

    return Trainer(step, [bag.weight for bag in bags])


def table_batched(rows: list[int]) -> Trainer:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for count in rows],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        device="cpu",
    )

    def step(indices: torch.Tensor) -> torch.Tensor:
        output = model(indices, OFFSETS)
        output.backward(GRADIENT)
        return output

    return Trainer(step, initialize(model.split_embedding_weights()))


def draw(rows: list[int]) -> torch.Tensor:
    sizes = zip(rows, BAG_LENGTHS, strict=True)
    return torch.cat([torch.randint(count, (BAGS * length,)) for count, length in sizes])


def require_agreement(peer: Callable[[list[int]], Trainer]) -> None:
    """Two steps on small tables, since Adagrad's first step hides the gradient's size."""
    rows = [min(count, 5000) for count in ROWS]
    sides = ours(rows), peer(rows)
    for _ in range(2):
        indices = draw(rows)
        expected, actual = (side.step(indices) for side in sides)
        actual = torch.cat(actual, dim=1) if isinstance(actual, list) else actual
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    for mine, theirs in zip(sides[0].tables, sides[1].tables, strict=True):
        torch.testing.assert_close(theirs, mine, rtol=0, atol=LR / 1000)


def figure(name: str, value: float, unit: str, **target: float) -> dict[str, Any]:
    print(f"  {name:<68} {value:9.2f} {unit}", flush=True)
    return {"suite": "dlrm", "name": name, "value": value, "unit": unit, **target}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dlrm-rows", type=int, required=True, help="the cap on each table")
    parser.add_argument("--effort", type=float, required=True)
    parser.add_argument("--json", type=Path, required=True)
    options = parser.parse_args()

    rows = [min(count, options.dlrm_rows) for count in ROWS]
    peers = [("PyTorch", pytorch, 8, 5)]  # with its target and its rounds
    if installed.load("fbgemm_gpu"):
        installed.require_vector_fbgemm()
        peers.insert(0, ("fbgemm-gpu-cpu", table_batched, 2, 11))
    steps = {"fp32": ours(rows).step, "bf16": ours(rows, torch.bfloat16).step}
    figures = [figure("cap on each table", options.dlrm_rows, "rows")]
    for name, peer, target, rounds in peers:  # one at a time, to fit in memory
        require_agreement(peer)
        steps["peer"] = peer(rows).step
        for step in steps.values():
            step(draw(rows))
        for threads in (1, 2):
            torch.set_num_threads(threads)
            samples = interleave(steps, partial(draw, rows), rounds * options.effort)
            ms = {side: 1e3 * statistics.median(seconds) for side, seconds in samples.items()}
            fp32, bf16 = (ratio(samples["peer"], samples[side]) for side in ("fp32", "bf16"))
            figures += [
                figure(f"t{threads}: {name}, fp32", ms["peer"], "ms"),
                figure(f"t{threads}: bagjit beside it, fp32", ms["fp32"], "ms"),
                figure(f"t{threads}: fp32 against {name}", fp32, "x", at_least=target),
                figure(f"t{threads}: bf16 against {name}'s fp32", bf16, "x"),
            ]
        del steps["peer"]
    results = {"figures": figures, "versions": installed.versions, "skipped": installed.skipped}
    save_json(options.json, results)


main()
