"""Times the embedding part of a DLRM-v2 training step on raw ids, and on row numbers.

    python bench/python/raw_ids.py [--rows N] [--threads N] [--rounds N] [--eviction frequency]

TorchRec's managed collision modules only turn ids into rows. They run in front of FBGEMM's fused
tables, as in TorchRec, and in front of ours. A ratio that misses its target makes the status 1.
"""

# ruff: noqa: E402
import argparse
import ctypes
import statistics
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

# Otherwise fbgemm-gpu-cpu binds to an empty copy of cpuinfo in conda-forge's PyTorch.
ctypes.CDLL(Path(find_spec("torch").origin).parent / "lib/libc10.so", ctypes.RTLD_GLOBAL)
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("common", "peers/driver")]
import installed
import torch
from dlrm_sizes import ADAGRAD, BAG_LENGTHS, ROWS, WIDTH
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from timing import interleave, ratio
from torch import Tensor
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

import bagjit

BAGS = 2048
COUNTS = [BAGS * length for length in BAG_LENGTHS]
OFFSETS = (
    torch.tensor([0, *BAG_LENGTHS])
    .repeat_interleave(torch.tensor([1] + [BAGS] * len(ROWS)))
    .cumsum(0)
)
GRADIENT = torch.rand(BAGS, len(ROWS) * WIDTH) + 0.5
NEW_SHARE = 0.01  # of a large table's lookups, in the case with evictions
LATE_INTERVAL = 8  # steps between TorchRec's evictions, in its cheaper setting

Step = Callable[[Tensor], object]


def scattered(numbers: Tensor) -> Tensor:
    """A distinct id below 2**62 for each, since TorchRec reserves the largest."""
    return numbers * 0x1E3779B97F4A7C15 & 2**62 - 1


def stepper(tables: list[torch.nn.Module]) -> Step:
    model = bagjit.nn.EmbeddingBagCollection(tables)
    optimizer = bagjit.optim.Adagrad(model.parameters(), lr=ADAGRAD["lr"], eps=ADAGRAD["eps"])

    def step(indices: Tensor) -> None:
        model(indices, OFFSETS).backward(GRADIENT)
        optimizer.step()
        optimizer.zero_grad()

    return step


def fbgemm_stepper(rows: list[int]) -> Step:
    installed.require_vector_fbgemm()
    model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(count + 1, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for count in rows],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=ADAGRAD["lr"],
        eps=ADAGRAD["eps"],
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        device="cpu",
    )
    return lambda indices: model(indices, OFFSETS).backward(GRADIENT)


def full_table(rows: int, eviction: str) -> torch.nn.Module:
    table = bagjit.nn.DynamicEmbeddingBag(rows, WIDTH, mode="sum", eviction=eviction)
    with torch.no_grad():
        table(scattered(torch.arange(rows))[None])
    return table


def behind_torchrec(step: Step, rows: list[int], interval: int) -> Step:
    """Its last row is for the ids that have none. Evicted rows are not even restarted."""
    modules = []
    for count in rows:
        module = MCHManagedCollisionModule(
            count + 1, torch.device("cpu"), LRU_EvictionPolicy(), interval
        )
        module._mch_sorted_raw_ids[:count] = scattered(torch.arange(count)).sort().values
        modules.append(module)
    lengths = [torch.full((BAGS,), length) for length in BAG_LENGTHS]

    def run(ids: Tensor) -> None:
        remapped = []
        for module, own, own_lengths in zip(modules, ids.split(COUNTS), lengths, strict=True):
            remapped.append(module({"f": JaggedTensor(own, lengths=own_lengths)})["f"].values())
            module.evict()
        step(torch.cat(remapped))

    return run


def draw(rows: list[int], new_share: float) -> tuple[Tensor, Tensor]:
    """Uniform row numbers, and their ids. In the largest tables some ids are new instead."""
    numbers, ids = [], []
    for count, lookups in zip(rows, COUNTS, strict=True):
        numbers.append(torch.randint(count, (lookups,)))
        is_new = torch.rand(lookups) < (new_share if count == max(rows) else 0)
        ids.append(scattered(torch.randint(2**40, 2**60, (lookups,)).where(is_new, numbers[-1])))
    return torch.cat(numbers), torch.cat(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000, help="the cap on each table")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2 * LATE_INTERVAL)
    parser.add_argument("--eviction", default="recency", choices=["recency", "frequency"])
    parser.add_argument("--no-torchrec", action="store_true", help="leave out those rivals")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = [min(count, options.rows) for count in ROWS]

    numbered = stepper([bagjit.nn.EmbeddingBag(count + 1, WIDTH, mode="sum") for count in rows])
    on_ids = {"ours": stepper([full_table(count, options.eviction) for count in rows])}
    if not options.no_torchrec:
        fbgemm = fbgemm_stepper(rows)
        on_ids |= {
            "TorchRec": behind_torchrec(fbgemm, rows, 1),
            f"TorchRec, admitting every {LATE_INTERVAL} steps": behind_torchrec(
                fbgemm, rows, LATE_INTERVAL
            ),
            "TorchRec's map before our tables": behind_torchrec(numbered, rows, 1),
        }
    rivals = {name: lambda batch, step=step: step(batch[1]) for name, step in on_ids.items()}
    rivals["row numbers"] = lambda batch: numbered(batch[0])
    for rival in rivals.values():
        rival(draw(rows, 0))
    missed = False
    for share in 0, NEW_SHARE:
        samples = interleave(rivals, lambda share=share: draw(rows, share), options.rounds)
        ours = samples.pop("ours")
        cost = ratio(ours, samples.pop("row numbers"))
        ms = 1e3 * statistics.median(ours)
        print(f"{share:.0%} new ids: {ms:.1f} ms, {cost:.2f} times the step on row numbers")
        # Means, since one rival does most of its work in a few of its steps.
        gains = {
            name: statistics.mean(own) / statistics.mean(ours) for name, own in samples.items()
        }
        for name, gain in gains.items():
            print(f"  {gain:.1f} times as fast as {name}")
        missed |= cost > 1.3 or gains.get("TorchRec", 5) < 5
    sys.exit(missed)


main()
