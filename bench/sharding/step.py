"""Times DLRM-v2's embedding step (forward, backward, Adagrad) on several ranks, beside TorchRec."""

import argparse
import os
import statistics
import sys
from pathlib import Path

import dlrm_v2
import launch
import torch
import torch.distributed as dist

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from timing import Stopwatch

START = 0.01  # every weight's first value, so that the contenders' outputs can be compared
WARM_UP = 2
# Both contenders keep freed memory and get huge pages, which TorchRec does not ask for itself.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "THP_MEM_ALLOC_ENABLE": "1",
}


class Ours:
    def __init__(self, cap: int, batch_size: int) -> None:
        tables = dlrm_v2.collection(cap)
        plan = dlrm_v2.plan(tables, dist.get_world_size(), batch_size)
        self.tables = bagjit.distributed.ShardedEmbeddingBagCollection(
            tables, plan, init=lambda table, block: block.fill_(START)
        )
        self.optimizer = bagjit.optim.Adagrad(self.tables.parameters(), **dlrm_v2.ADAGRAD)
        self.exchanging = 0.0
        exchange = type(self.tables._exchange)  # each step makes its own
        exchange.all_to_all = self._timed(exchange.all_to_all)
        exchange.all_reduce = self._timed(exchange.all_reduce)

    def _timed(self, function):
        def timed(*args):
            watch = Stopwatch()
            result = function(*args)
            self.exchanging += watch.seconds()
            return result

        return timed

    def __call__(self, indices, lengths, grad):
        self.exchanging = 0.0
        output = self.tables(indices, lengths=lengths)
        output.backward(grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return output.split(dlrm_v2.WIDTH, dim=1)


def measure(args: argparse.Namespace) -> None:
    import torchrec_rival

    ours = Ours(args.max_rows, args.batch_size)
    rival = torchrec_rival.build(args.max_rows, args.batch_size, START, args.plan == "balanced")
    times = {ours: [], rival: []}
    exchanging = []
    for number in range(WARM_UP + args.steps):
        indices, lengths = dlrm_v2.batch(args.max_rows, args.batch_size)
        # The same for every table, so that TorchRec may keep its own order of columns.
        grad = torch.randn(args.batch_size, dlrm_v2.WIDTH).repeat(1, len(dlrm_v2.ROWS))
        outputs = []
        for contender in (ours, rival) if number % 2 else (rival, ours):
            dist.barrier()
            watch = Stopwatch()
            outputs.append(contender(indices, lengths, grad))
            dist.barrier()
            times[contender].append(watch.seconds())
        exchanging.append(ours.exchanging)
    first, second = (torch.cat(by_table).detach() for by_table in outputs)
    error = ((first - second).norm() / first.norm()).item()
    assert error < 1e-4, f"the outputs differ by {error:.1e} of their norm"

    assert min(exchanging) > 0, "no exchange was timed"

    def median_ms(seconds):
        return 1e3 * statistics.median(seconds[WARM_UP:])

    ratios = sorted([t / o for o, t in zip(times[ours], times[rival], strict=True)][WARM_UP:])
    by_rank = launch.gather(median_ms(exchanging))
    if dist.get_rank() == 0:
        print(ours.tables.plan, end="\n\n")
        print(f"bagjit    {median_ms(times[ours]):7.1f} ms a step")
        for rank, exchange in enumerate(by_rank):
            compute = median_ms(times[ours]) - exchange
            print(f"  rank {rank}: {compute:.1f} ms computing, {exchange:.1f} ms exchanging")
        print(f"TorchRec  {median_ms(times[rival]):7.1f} ms a step, on the {args.plan} plan")
        print(f"ratio     {statistics.median(ratios):7.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
        print(f"after the last step the outputs differ by {error:.1e} of their norm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--max-rows", type=int, default=200_000, help="of one table")
    parser.add_argument("--batch-size", type=int, default=2048, help="of each rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--plan", choices=["balanced", "own"], default="balanced", help="TorchRec's"
    )
    parser.add_argument("--allocator", choices=["tuned", "default"], default="tuned")
    arguments = parser.parse_args()
    # Otherwise FBGEMM, beside conda-forge's PyTorch, sees no AVX2 and runs scalar code.
    os.environ["LD_PRELOAD"] = str(Path(torch.__file__).parent / "lib/libc10.so")
    os.environ.update(TUNED_ALLOCATOR if arguments.allocator == "tuned" else {})
    launch.on_ranks(arguments.ranks, measure, arguments)
