"""Trains a click model whose tables are spread over several processes. Start it with torchrun:

torchrun --standalone --nproc-per-node 3 examples/sharded_training.py --checkpoint ckpt
torchrun --standalone --nproc-per-node 3 examples/sharded_training.py --check
torchrun --standalone --nproc-per-node 3 examples/sharded_training.py --input F --output F
"""

import argparse
import contextlib
import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn

import bagjit
from bagjit.distributed import ShardedEmbeddingBagCollection

WIDTH = 16
MODES = ("sum", "mean", "max", "sum", "mean", "max")
BAG_LENGTHS = (20, 8, 4, 3, 1, 2)
ROWS = (2_000_000, 100_000, 50_000, 20_000, 100, 12)
CHECK_ROWS = (5_000, 1_001, 300, 200, 100, 12)
CHECK_SHARDINGS = ("row_wise", "row_wise", "row_wise", "table_wise", "replicated", "table_wise")
CHECK_TOLERANCE = 1e-4


class ClickModel(nn.Module):
    def __init__(self, rows: tuple[int, ...], device: str) -> None:
        super().__init__()
        self.bags = bagjit.nn.EmbeddingBagCollection(
            bagjit.nn.EmbeddingBag(count, WIDTH, mode=mode, padding_idx=0, device=device)
            for count, mode in zip(rows, MODES, strict=True)
        )
        self.top = nn.Sequential(nn.Linear(len(rows) * WIDTH, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, indices: Tensor, lengths: Tensor, clicked: Tensor) -> Tensor:
        logits = self.top(self.bags(indices, lengths=lengths)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, clicked)


def make_batch(rows: tuple[int, ...], size: int, step: int, rank: int) -> tuple[Tensor, ...]:
    """Random bags. A sample is a click if its last bag has an odd row."""
    generator = torch.Generator().manual_seed(step * 65_536 + rank)
    lengths = [torch.randint(2 * mean + 1, (size,), generator=generator) for mean in BAG_LENGTHS]
    indices = [
        torch.randint(count, (int(own.sum()),), generator=generator)
        for count, own in zip(rows, lengths, strict=True)
    ]
    odd = torch.repeat_interleave(lengths[-1])[indices[-1] % 2 == 1]
    return torch.cat(indices), torch.cat(lengths), torch.zeros(size).index_fill_(0, odd, 1)


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(steps: int, batch_size: int, checkpoint: str | None) -> None:
    model = ClickModel(ROWS, device="meta")  # no rank ever holds a whole large table
    plan = bagjit.distributed.plan(
        model.bags,
        optimizer=bagjit.optim.RowwiseAdagrad,
        bag_lengths=BAG_LENGTHS,
        batch_size=batch_size,
    )
    say(plan)
    model.bags = ShardedEmbeddingBagCollection(
        model.bags, plan, init=lambda table, block: block.uniform_(-0.05, 0.05)
    )
    parallel = bagjit.distributed.data_parallel(model)
    optimizer = bagjit.optim.RowwiseAdagrad(parallel.parameters(), lr=0.02)

    done = 0
    if checkpoint:
        with contextlib.suppress(FileNotFoundError):
            done = bagjit.distributed.load(checkpoint, parallel, optimizer)["step"]
            say(f"resumed after step {done}")
    for step in range(done + 1, steps + 1):
        optimizer.zero_grad()
        loss = parallel(*make_batch(ROWS, batch_size, step, dist.get_rank()))
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == steps:
            say(f"step {step}: loss {loss.item():.4f}")
            if checkpoint:
                bagjit.distributed.save(checkpoint, parallel, optimizer, extra={"step": step})


def check(steps: int = 50) -> None:
    """Every rank also trains the plain model on all ranks' batches, and compares its own rows."""
    ranks = dist.get_world_size()
    plain, model = ClickModel(CHECK_ROWS, "cpu"), ClickModel(CHECK_ROWS, "cpu")
    model.load_state_dict(plain.state_dict())
    plan = bagjit.distributed.plan(model.bags, overrides=dict(enumerate(CHECK_SHARDINGS)))
    say(plan)
    model.bags = ShardedEmbeddingBagCollection(model.bags, plan)
    parallel = bagjit.distributed.data_parallel(model)
    # SGD, because Adagrad would hide a wrong scale of the gradients.
    optimizers = [bagjit.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]

    for step in range(steps):
        batches = [make_batch(CHECK_ROWS, 16 + 5 * rank, step, rank) for rank in range(ranks)]
        (sum(plain(*batch) for batch in batches) / ranks).backward()
        parallel(*batches[dist.get_rank()]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    pairs = [*zip(model.top.parameters(), plain.top.parameters(), strict=True)]
    for shard, table in zip(model.bags.tables, plain.bags.tables, strict=True):
        pairs.append((shard.weight, table.weight[shard.rows.start : shard.rows.stop]))
    differences = torch.cat([(ours - theirs).detach().abs().flatten() for ours, theirs in pairs])
    worst = differences.nan_to_num(nan=torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    report = (
        f"after {steps} steps on {ranks} rank(s), weights are within {worst:.1e} of one process"
    )
    if worst > CHECK_TOLERANCE:
        sys.exit(f"MISMATCH: {report}; the tolerance is {CHECK_TOLERANCE}")
    say(f"OK: {report}")


def read_workload(path: str) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The table, indices, B + 1 offsets and sample weights. The file is mapped, not read."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    indices, offsets = tensors.get("indices"), tensors.get("offsets")
    if offsets is None and indices is not None and indices.ndim == 2:
        offsets = torch.arange(len(indices) + 1) * indices.shape[1]
    if (
        indices is None
        or offsets is None
        or indices.is_floating_point()
        or offsets.is_floating_point()
    ):
        raise ValueError(f"{path} must hold the integer tensors `indices` and `offsets`")
    indices, offsets = indices.long().flatten(), offsets.long()
    if offsets.ndim != 1 or offsets[:1].tolist() != [0] or offsets[-1] > len(indices):
        raise ValueError(f"`offsets` must be B + 1 positions, from 0 to at most {len(indices)}")
    for position in (offsets.diff() < 0).nonzero()[:1, 0].tolist():
        raise ValueError(f"offsets[{position + 1}] must not be below offsets[{position}]")

    table, weights = tensors.get("weight"), tensors.get("per_sample_weights")
    if table is None:
        rows = int(indices.max()) + 1 if len(indices) else 1
        table = torch.empty(max(rows, 1), 128, dtype=torch.bfloat16, device="meta")
    if table.ndim != 2 or not table.is_floating_point():
        raise ValueError("`weight` must be a matrix of floats")
    if weights is not None and weights.numel() != len(indices):
        raise ValueError("`per_sample_weights` must have one value for each index")
    return table, indices, offsets, None if weights is None else weights.flatten()


def pool_file(input_path: str, output_path: str) -> None:
    from safetensors.torch import save_file

    rank, ranks = dist.get_rank(), dist.get_world_size()
    table, indices, offsets, weights = read_workload(input_path)
    bags = bagjit.nn.EmbeddingBagCollection([nn.EmbeddingBag.from_pretrained(table, mode="sum")])
    plan = bagjit.distributed.plan(bags, overrides={0: "row_wise"})
    bags = ShardedEmbeddingBagCollection(bags, plan)

    shares = [len(share) for share in offsets[1:].tensor_split(ranks)]
    own = offsets[sum(shares[:rank]) :][: shares[rank] + 1]
    lookups = slice(int(own[0]), int(own[-1]))
    sums = bags(indices[lookups], own - own[0], None if weights is None else weights[lookups])

    arriving = shares if rank == 0 else [0] * ranks
    output = sums.new_empty(sum(arriving), sums.shape[1])
    dist.all_to_all_single(output, sums, arriving, [len(sums)] + [0] * (ranks - 1))
    if rank == 0:
        save_file({"output": output}, output_path)
        say(f"{output_path}: {len(output)} sums of width {output.shape[1]}, from {ranks} rank(s)")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="compare with one process")
    mode.add_argument("--input", help="sum the bags of a file for `bagjit-bench forward`")
    mode.add_argument("--checkpoint", help="a directory to save to, and to resume from")
    parser.add_argument("--output", help="the file for the sums of --input")
    parser.add_argument("--steps", type=int, default=200, help="of training")
    parser.add_argument("--batch-size", type=int, default=256, help="of each rank, in training")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a rank")
    args = parser.parse_args()
    if (args.input is None) != (args.output is None):
        parser.error("--input and --output go together")
    if args.input and os.path.realpath(args.input) == os.path.realpath(args.output):
        parser.error("--output must not be the input")
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=args.timeout))
    torch.manual_seed(0)
    try:
        if args.check:
            check()
        elif args.input:
            pool_file(args.input, args.output)
        else:
            train(args.steps, args.batch_size, args.checkpoint)
        dist.barrier()
    except (ValueError, IndexError) as error:
        sys.exit(f"error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
