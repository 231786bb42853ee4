"""Hard numbers, and the options of a collection, under each kind of sharding."""

import copy
import math

import pytest
import ranks
import torch
import torch.distributed as dist
import workloads
from torch.nn import EmbeddingBag
from workloads import SHARDINGS, assert_same_bits, collection, own_rows, shard, single

import bagjit
from bagjit.distributed import Placement, ShardedEmbeddingBagCollection

BF16, FP16 = torch.bfloat16, torch.float16


def column(values, dtype, mode, sharding):
    weight = torch.tensor(values, dtype=dtype)[:, None]
    return shard(single(EmbeddingBag.from_pretrained(weight, freeze=False, mode=mode)), sharding)


def one_bag(module, indices):
    return module(torch.tensor(indices), torch.tensor([0, len(indices)]))


def rounding_happens_once(sharding):
    # Each shard's own sum is a tie that would round down to 1.
    assert one_bag(column([1, 2**-8, 0, 2**-8], BF16, "sum", sharding), [0, 1, 3]) == 1 + 2**-7
    assert one_bag(column([1, 2**-8], BF16, "sum", sharding), [0, 1]) == 1
    assert one_bag(column([2**-130] * 2, BF16, "sum", sharding), [0, 1]).float() == 2**-129
    assert one_bag(column([40000] * 4, FP16, "mean", sharding), [0, 1, 2, 3]) == 40000
    assert one_bag(column([1, 1], BF16, "mean", sharding), [0] * 200 + [1] * 57) == 1


def a_hot_row_sums_in_fp32(sharding):
    module = column([0, 0], BF16, "sum", sharding)
    optimizer = bagjit.optim.SGD(module.parameters(), lr=1, rounding="nearest")
    one_bag(module, [1] * 10_000).backward()
    optimizer.step()
    assert one_bag(module, [1]) == -9984


def maxima_tie_to_the_earliest(sharding):
    generator = torch.Generator().manual_seed(0)
    values = torch.tensor([-math.inf, -1, -0.0, 0.0, 1, 1, math.nan])
    weight = values[torch.randint(len(values), (12, 40), generator=generator)]
    plain = single(EmbeddingBag.from_pretrained(weight, False, mode="max", padding_idx=5))
    sharded = shard(plain, sharding)
    lengths = torch.randint(6, (60,), generator=generator)
    indices = torch.randint(12, (int(lengths.sum()),), generator=generator)
    grad = 3 * torch.randint(1, 9, (60, 40), generator=generator).float()  # all sums are exact
    output, expected = sharded(indices, lengths=lengths), plain(indices, lengths=lengths)
    assert_same_bits(output, expected)
    output.backward(grad)
    expected.backward(grad)
    table = sharded.tables[0]
    assert_same_bits(table.weight.grad, own_rows(plain.tables[0].weight.grad, table))


def nan_in_the_padding_row_stays_there(sharding):
    weight = torch.tensor([[1.0], [2.0], [math.nan]])
    for mode, expected in ("sum", 3), ("mean", 1.5), ("max", 2):
        module = shard(
            single(EmbeddingBag.from_pretrained(weight, mode=mode, padding_idx=2)), sharding
        )
        assert (one_bag(module, [2, 0, 1, 2]), one_bag(module, [2])) == (expected, 0)


def every_form_of_input(sharding):
    plain = collection()
    sharded = shard(plain, sharding)
    indices, lengths, weights = map(torch.cat, workloads.batch(1, dist.get_rank())[:3])
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    # Lookups past the last offset belong to no bag.
    indices, weights = torch.cat([indices, indices[:2] + 10**6]), torch.cat([weights, weights[:2]])
    strided = indices.repeat_interleave(2)[::2]
    torch.testing.assert_close(sharded(strided, offsets.int()), plain(indices, offsets))
    with torch.inference_mode():
        torch.testing.assert_close(sharded(indices.int(), offsets), plain(indices, offsets))

    # Ranks 0, 1 and 2 give no weights, fixed ones and trained ones.
    given = [weights.clone().requires_grad_(dist.get_rank() == 2) for _ in range(2)]
    given = given if dist.get_rank() else [None, None]
    output, expected = sharded(indices, offsets, given[0]), plain(indices, offsets, given[1])
    torch.testing.assert_close(output, expected)
    indices.zero_()  # a loader may refill its buffers before backward
    output.sum().backward()
    if dist.get_rank() == 2:
        plain(strided, offsets, given[1]).sum().backward()
        assert_same_bits(given[0].grad, given[1].grad)


def other_types_of_table(sharding):
    own = workloads.batch(1, dist.get_rank())
    double = collection(torch.float64)
    torch.testing.assert_close(
        own.call(shard(double, sharding)), own.call(double), rtol=0, atol=1e-13
    )

    mixed = collection()
    mixed.tables[0] = bagjit.nn.QuantizedEmbeddingBag.from_float(mixed.tables[0])
    mixed.tables[1] = bagjit.nn.QuantizedEmbeddingBag.from_float(mixed.tables[1], "int4")
    mixed.tables[2].half().requires_grad_(False)
    sharded = shard(mixed, sharding)
    output = own.call(sharded)
    torch.testing.assert_close(output, own.call(mixed))
    output.sum().backward()
    assert [table.grad is not None for table in sharded.parameters()] == [False, True]


def sparse_gradients(sharding):
    plain = single(EmbeddingBag(9, 2, mode="sum", sparse=True), EmbeddingBag(4, 2), features=[0])
    sharded = shard(plain, sharding)
    one_bag(sharded, [dist.get_rank(), 8]).sum().backward()
    used, unused = sharded.tables
    expected = torch.tensor([1 / 3] * 3 + [0] * 5 + [1])[:, None].expand(9, 2)
    assert used.weight.grad.is_sparse
    torch.testing.assert_close(used.weight.grad.to_dense(), own_rows(expected, used))
    assert unused.weight.grad is None


def max_norm(sharding):
    if sharding != "replicated":
        plain = collection(max_norm=0.5)
        for table in plain.tables:
            table.weight.data[table.padding_idx or 0] = 3
        sharded = shard(plain, sharding)
        own, whole, samples = workloads.batches(1)
        torch.testing.assert_close(own.call(sharded), whole.call(plain)[samples])
        workloads.compare_tables(sharded, plain, compare=torch.testing.assert_close)


@pytest.mark.parametrize(
    "check",
    [
        rounding_happens_once,
        a_hot_row_sums_in_fp32,
        maxima_tie_to_the_earliest,
        nan_in_the_padding_row_stays_there,
        every_form_of_input,
        other_types_of_table,
        sparse_gradients,
        max_norm,
    ],
)
def test_under_each_sharding(check):
    ranks.run(3, under_each_sharding, check)


def under_each_sharding(check):
    for sharding in SHARDINGS:
        check(sharding)


def drawn(sharding, seed):
    """Tables from the meta device, whose shards end inside the blocks that are drawn at once."""
    torch.manual_seed(seed)
    tables = [EmbeddingBag(5000, 512, padding_idx=4000, device="meta") for _ in range(2)]
    return shard(
        single(*tables), sharding, init=lambda table, block: block.uniform_(table, table + 1)
    )


def drawn_rows():
    sharded = drawn([Placement("row_wise", [2, 0, 1]), "replicated"], seed=dist.get_rank())
    return [(table.rows, table.weight.detach()) for table in sharded.tables]


def test_meta_tables_are_drawn_alike_under_any_plan():
    whole = [table.weight.detach() for table in drawn("table_wise", seed=0).tables]
    assert [round(table.mean().item(), 1) for table in whole] == [0.5, 1.5]
    assert len(whole[0][:, :4].unique(dim=0)) == 5000
    assert not whole[0][4000].any()
    results = ranks.run(3, drawn_rows)
    assert [tables[0][0] for tables in results] == [
        range(1667, 3334),
        range(3334, 5000),
        range(1667),
    ]
    for tables in results:
        for (rows, weight), expected in zip(tables, whole, strict=True):
            assert_same_bits(weight, expected[rows.start : rows.stop])


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        plain, own = collection(), workloads.batch(1, dist.get_rank())
        plan = bagjit.distributed.plan(plain, 2, overrides=dict(enumerate(workloads.MIXED)))
        output = own.call(copy.deepcopy(ShardedEmbeddingBagCollection(plain, plan, group=group)))
        torch.testing.assert_close(output, own.call(plain))
        output.sum().backward()


def test_a_group_other_than_the_world():
    ranks.run(3, in_a_subgroup)


def copies_and_state_dicts():
    plain, own = collection(), workloads.batch(1, dist.get_rank())
    sharded = copy.deepcopy(shard(collection(seed=1), "row_wise"))
    assert sharded.state_dict().keys() == plain.state_dict().keys()
    sharded.load_state_dict(plain.state_dict())
    sharded.load_state_dict(sharded.state_dict())
    workloads.compare_tables(sharded, plain)
    compiled = torch.compile(lambda batch: batch.call(sharded) * 2, backend="eager")
    assert_same_bits(compiled(own), own.call(sharded) * 2)

    of_first = [sharded.state_dict()]
    dist.broadcast_object_list(of_first)
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="starts at row 0, and this rank's shard at row 51"):
            sharded.load_state_dict(of_first[0])


def test_deepcopy_compile_and_state_dicts():
    ranks.run(2, copies_and_state_dicts)


def beyond_32_bit_rows():
    rows = 2**31 + 10
    packed = bagjit.nn.EmbeddingBag(rows, 0, mode="max", device="meta")
    sharded = shard(single(packed), "row_wise")
    assert one_bag(sharded, [rows - 1, 0]).shape == (1, 0)
    with pytest.raises(IndexError, match=f"= {rows}: must be in"):
        one_bag(sharded, [rows])


def test_row_numbers_beyond_31_bits():
    ranks.run(2, beyond_32_bit_rows)
