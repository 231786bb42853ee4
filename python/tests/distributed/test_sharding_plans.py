"""The planner."""

import random

import pytest
import ranks
import torch
import torch.distributed as dist
from workloads import single

import bagjit
from bagjit.distributed import Placement, ShardedEmbeddingBagCollection, _costs, plan

MIB = 2**20


def tables(*rows, width=64, **options):
    return single(
        *(torch.nn.EmbeddingBag(count, width, device="meta", **options) for count in rows)
    )


def shardings(result):
    return [placement.sharding for placement in result.placements]


def imbalance(loads):
    return max(loads) * len(loads) / sum(loads)


def test_small_tables_are_replicated_huge_ones_split_and_the_rest_whole():
    result = plan(tables(10, 10**8, 10**5, 10**5), 2)
    assert shardings(result) == ["replicated", "row_wise", "table_wise", "table_wise"]
    assert result.placements[2].ranks != result.placements[3].ranks


def test_a_table_with_most_of_the_lookups_is_split():
    result = plan(tables(*[10**6] * 4), 4, bag_lengths=[100, 1, 1, 1])
    assert shardings(result)[0] == "row_wise"
    assert imbalance(result.lookups) <= 1.1


@pytest.mark.parametrize("seed", range(30))
def test_random_collections_are_balanced_and_fit(seed):
    draw = random.Random(seed)
    rows = [int(10 ** draw.uniform(0, 8)) for _ in range(draw.randint(1, 40))] + [10**8]
    lengths = [draw.choice([0.3, 1, 1, 5, 100]) for _ in rows]
    count = draw.choice([1, 2, 3, 8, 64])
    total = sum(rows) * (64 * 4 + 4)
    result = plan(
        tables(*rows),
        count,
        memory_budget=1.02 * total / count,
        optimizer=bagjit.optim.RowwiseAdagrad,
        bag_lengths=lengths,
    )
    held = [0] * count
    for size, placement in zip(rows, result.placements, strict=True):
        block = -(-size // len(placement.ranks))
        for position, rank in enumerate(placement.ranks):
            split = placement.sharding == "row_wise"
            held[rank] += (min(block, size - position * block) if split else size) * 260
    assert list(result.memory) == held
    assert max(held) <= 1.02 * total / count
    assert imbalance(result.lookups) <= 1.1 + 1e-3


def test_a_table_is_cut_no_finer_than_needed():
    result = plan(tables(*[10**6] * 4), 16)
    assert sorted(rank for at in result.placements for rank in at.ranks) == list(range(16))


def test_optimizer_state_counts():
    half = tables(1000, dtype=torch.bfloat16)
    sizes = {
        "SGD": 128,
        "RowwiseAdagrad": 132,
        "Adagrad": 384,
        "PartialRowwiseAdam": 388,
        "LAMB": 640,
    }
    for name, row_bytes in sizes.items():
        assert plan(half, 1, optimizer=getattr(bagjit.optim, name)).memory == (1000 * row_bytes,)
    assert plan(half.requires_grad_(False), 1, optimizer=bagjit.optim.Adam).memory == (128_000,)


def test_a_tight_budget_gives_up_replicas():
    assert shardings(plan(tables(256), 4)) == ["replicated"]
    assert plan(tables(256), 4, memory_budget=64 * 256).memory == (64 * 256,) * 4


def test_the_work_for_a_table_does_not_grow_with_their_number(monkeypatch):
    """Each of these tables starts replicated, and the budget allows few replicas."""

    def placements_tried(count):
        tried.clear()
        budget = 1.1 * count * 16 * 256 / 4
        assert max(plan(tables(*[16] * count), 4, memory_budget=budget).memory) <= budget
        return len(tried)

    tried, add = [], _costs.Loads.add
    monkeypatch.setattr(_costs.Loads, "add", lambda *args: tried.append(add(*args)))
    assert placements_tried(400) < 15 * placements_tried(40)


def test_overrides_are_kept_and_the_rest_goes_around_them():
    pinned = {0: Placement("table_wise", [1])}
    result = plan(tables(4096, 8192), 3, memory_budget=MIB, overrides=pinned)
    assert result.placements == (pinned[0], Placement("row_wise", [0, 2]))


def test_nothing_fits():
    with pytest.raises(
        ValueError,
        match=r"no plan fits in 1.00 MiB a rank on 2 rank\(s\): tables and optimizer state take "
        r"5.00 MiB, which needs at least 5 ranks, or 2.50 MiB a rank",
    ):
        plan(tables(10240), 2, memory_budget=MIB, optimizer=bagjit.optim.Adagrad)
    with pytest.raises(ValueError, match=r"with these overrides, rank 0 needs 1.50 MiB"):
        plan(tables(6144), 2, memory_budget=MIB, overrides={0: "replicated"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world_size = 0"),
        ({"memory_budget": float("nan")}, "memory_budget = nan"),
        ({"bag_lengths": [1]}, "one for each of the 2 features"),
        ({"bag_lengths": -1}, "from 0 up"),
        ({"optimizer": torch.optim.Adam}, "must be a class in bagjit.optim"),
        ({"overrides": {2: "row_wise"}}, r"key 2: must be in \[0, 2\)"),
        ({"overrides": {0: "column_wise"}}, "must be one of"),
        ({"overrides": {0: Placement("row_wise", [0, 2])}}, r"must be in \[0, 2\)"),
        ({"overrides": {0: Placement("replicated", [0])}}, "on every rank"),
        ({"overrides": {0: "replicated"}}, "max_norm"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(tables(10, 10, max_norm=1.0), **{"world_size": 2} | options)


def test_what_cannot_be_sharded():
    table = torch.nn.EmbeddingBag(4, 4)
    with pytest.raises(ValueError, match="tables 0 and 1 share a weight"):
        plan(single(table, table))
    pruned = bagjit.nn.QuantizedEmbeddingBag(4, 4, row_map=torch.zeros(9, dtype=torch.int32))
    with pytest.raises(ValueError, match="table 0 is pruned"):
        plan(single(pruned))


def count_bytes(overrides):
    """What this rank hands to gloo in one step, and what the plan expects."""
    rows, lengths, size = (30_000, 30_000, 50), (4, 9, 2), 2000
    bags = single(
        *(
            torch.nn.EmbeddingBag(count, 16, mode=mode, dtype=torch.bfloat16)
            for count, mode in zip(rows, ("max", "mean", "sum"), strict=True)
        )
    )
    result = plan(bags, bag_lengths=lengths, batch_size=size, overrides=overrides)
    sharded = ShardedEmbeddingBagCollection(bags, result)
    sent, count = [], dist.get_world_size()
    all_to_all, all_reduce = dist.all_to_all_single, dist.all_reduce

    def counted_all_to_all(output, input, *args, **kwargs):
        sent.append(input.nbytes)
        all_to_all(output, input, *args, **kwargs)

    def counted_all_reduce(tensor, *args, **kwargs):
        sent.append(2 * tensor.nbytes * (count - 1) / count)
        all_reduce(tensor, *args, **kwargs)

    dist.all_to_all_single, dist.all_reduce = counted_all_to_all, counted_all_reduce
    indices = torch.cat([torch.randint(r, (size * n,)) for r, n in zip(rows, lengths, strict=True)])
    sharded(indices, lengths=torch.tensor(lengths).repeat_interleave(size)).sum().backward()
    return sum(sent), result.sent[dist.get_rank()], len(sent)


@pytest.mark.parametrize("large", ["row_wise", "table_wise"])
def test_the_plan_predicts_the_bytes_sent(large):
    for sent, expected, calls in ranks.run(4, count_bytes, {0: large, 1: large, 2: "replicated"}):
        assert sent == pytest.approx(expected, rel=0.02)
        assert calls == 5
