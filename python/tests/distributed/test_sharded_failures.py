"""Bad input and misuse raise the same error on every rank, and change nothing."""

import copy
import os
import pickle
import signal
import time

import pytest
import ranks
import torch
import torch.distributed as dist
import workloads
from torch.nn.parallel import DistributedDataParallel
from workloads import SHARDINGS, collection, shard, single

import bagjit
from bagjit.distributed import ShardedEmbeddingBagCollection

GOOD = {"indices": torch.arange(5) % 3, "offsets": torch.arange(6)}
BAD = [
    (
        {"indices": torch.tensor([0, 0, 0, 0, 3])},
        IndexError,
        r"indices\[4\] = 3: must be in \[0, 3\)",
    ),
    ({"indices": torch.tensor([0, -1, 0, 0, 0])}, IndexError, r"indices\[1\] = -1"),
    (
        {"indices": torch.tensor([2**32 + 1, 0, 0, 0, 0])},
        RuntimeError,
        r"indices\[0\] = 4294967297",
    ),
    ({"indices": torch.zeros(5)}, Exception, "indices"),
    ({"indices": None}, TypeError, "indices is None: must be a tensor"),
    ({"offsets": torch.tensor([0, 3, 1, 3, 4, 5])}, RuntimeError, r"offsets\[2\] = 1"),
    ({"offsets": torch.tensor([0, 1, 2, 3, 4, 6])}, RuntimeError, r"offsets\[5\] = 6"),
    ({"offsets": torch.arange(5)}, ValueError, "offsets has 5 elements"),
    ({"offsets": None, "lengths": torch.tensor([1, -1, 1, 1, 1])}, RuntimeError, r"\[1\] = -1"),
    ({"per_sample_weights": torch.ones(4)}, ValueError, "per_sample_weights has shape"),
]


def bad_input_on_rank_one():
    messages = []
    for sharding in SHARDINGS:
        # With max_norm even a forward call would change the tables.
        plain = collection(max_norm=None if sharding == "replicated" else 0.5)
        sharded = shard(plain, sharding)
        optimizer = bagjit.optim.Adam(sharded.parameters())
        for change, kind, message in BAD:
            with pytest.raises(kind, match=f"^rank 1: .*{message}") as caught:
                sharded(**GOOD | (change if dist.get_rank() == 1 else {}))
            messages.append((caught.type, str(caught.value)))
            optimizer.step()
        workloads.compare_tables(sharded, plain)
        assert not any(state["step"] for state in optimizer.state.values())
        torch.testing.assert_close(sharded(**GOOD), plain(**GOOD))
    return messages


def test_bad_input_on_one_rank():
    first, *others = ranks.run(3, bad_input_on_rank_one)
    assert others == [first, first]


def misuse():
    rank = dist.get_rank()
    sharded = shard(collection(), "row_wise")
    with (
        torch.set_grad_enabled(rank == 1),
        pytest.raises(RuntimeError, match="rank 1 needs gradients and rank 0 does not"),
    ):
        sharded(**GOOD)
    with pytest.raises(ValueError, match="ranks 0 and 1 have different collections or plans"):
        shard(collection(), SHARDINGS[rank])
    with pytest.raises(ValueError, match="rank 1: the plan is for 3 ranks, and the group has 2"):
        ShardedEmbeddingBagCollection(collection(), bagjit.distributed.plan(collection(), 2 + rank))
    with pytest.raises(ValueError, match="the plan is for tables of shapes"):
        ShardedEmbeddingBagCollection(single(torch.nn.EmbeddingBag(2, 2)), sharded.plan)
    with pytest.raises(TypeError, match="sharded already"):
        ShardedEmbeddingBagCollection(sharded)
    with pytest.raises(RuntimeError, match="rank 1: division by zero"):
        shard(collection(device="meta"), "replicated", init=lambda table, block: 1 / (1 - rank))

    even = shard(single(torch.nn.EmbeddingBag(8, 2)), "row_wise")
    with pytest.raises(
        RuntimeError, match=r"wrap the model with bagjit\.distributed\.data_parallel"
    ):
        DistributedDataParallel(copy.deepcopy(even))(**GOOD)


def differ_in_a_setting():
    message, rank = "ranks 0 and 1 have different collections or plans", dist.get_rank()
    with pytest.raises(ValueError, match=message):
        shard(collection(max_norm=1.0 + rank), "row_wise")
    table = bagjit.nn.QuantizedEmbeddingBag(8, 4, ["int8", "int4"][rank])
    with pytest.raises(ValueError, match=message):
        shard(single(table), "row_wise")


def change_the_tables_on_one_rank():
    for change in (lambda bags: bags.tables[1].requires_grad_(False), torch.nn.Module.bfloat16):
        sharded = shard(collection(), workloads.MIXED)
        if dist.get_rank() == 1:
            change(sharded)
        with pytest.raises(RuntimeError, match="ranks 0 and 1 differ in their tables' types or"):
            sharded(**GOOD)
        change(sharded)
        sharded(**GOOD).sum().backward()


def fail_while_pooling():
    def no_memory(*args, **options):
        raise MemoryError("no memory")

    plain = collection()
    sharded = shard(plain, workloads.MIXED)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(bagjit.distributed._serving, "run", no_memory)
        with pytest.raises(RuntimeError, match="rank 1: no memory"):
            sharded(**GOOD)
    torch.testing.assert_close(sharded(**GOOD), plain(**GOOD))


def unpickle_on_another_rank():
    plain = collection()
    pickles = [None, None]
    dist.all_gather_object(pickles, pickle.dumps(shard(plain, "row_wise")))
    with pytest.raises(
        RuntimeError, match="this is rank 1 of 2, and the shards are those of rank 0"
    ):
        pickle.loads(pickles[0])(**GOOD)
    torch.testing.assert_close(pickle.loads(pickles[dist.get_rank()])(**GOOD), plain(**GOOD))


def train_copies_in_smaller_groups():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    bags = ShardedEmbeddingBagCollection(collection(), group=alone)
    model = torch.nn.Sequential(bags, torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"0\.tables\.0 is sharded over 1 of the 2 ranks"):
        bagjit.distributed.data_parallel(model)
    bagjit.distributed.data_parallel(model, process_group=alone)
    bags.requires_grad_(False)
    bagjit.distributed.data_parallel(model)


MISUSES = (
    misuse,
    differ_in_a_setting,
    change_the_tables_on_one_rank,
    fail_while_pooling,
    unpickle_on_another_rank,
    train_copies_in_smaller_groups,
)


def test_misuse():
    ranks.run_each(2, dict.fromkeys(MISUSES, ()))


def test_an_unused_init_is_refused():
    plain = collection()
    with pytest.raises(ValueError, match="init would be unused"):
        ShardedEmbeddingBagCollection(plain, init=lambda table, block: block.zero_())


def test_a_weights_gradient_hook_is_not_dropped():
    plain = collection()
    plain.tables[1].weight.register_hook(torch.zeros_like)
    with pytest.raises(ValueError, match="has gradient hooks"):
        ShardedEmbeddingBagCollection(plain)


@pytest.mark.parametrize("make_optimizer", [torch.optim.SGD, bagjit.optim.SGD])
def test_an_optimizer_from_before_sharding_refuses_its_step(make_optimizer):
    model = torch.nn.ModuleList([collection()])
    early = make_optimizer(model.parameters(), lr=1)
    bagjit.distributed.shard(model)
    model[0](**GOOD).sum().backward()
    with pytest.raises(RuntimeError, match="build optimizers after sharding"):
        early.step()


def test_a_plain_twin_may_go_on_training():
    plain = collection()
    optimizer = torch.optim.SGD(plain.parameters(), lr=1)
    sharded = ShardedEmbeddingBagCollection(plain)
    for model in sharded, plain:
        model(**GOOD).sum().backward()
    optimizer.step()
    torch.optim.SGD(sharded.parameters(), lr=1).step()
    workloads.compare_tables(sharded, plain)


def test_sharding_resets_only_what_was_on_the_meta_device():
    layer = torch.nn.Linear(2, 2)
    layer.bias = torch.nn.Parameter(torch.empty(2, device="meta"))
    pretrained = layer.weight.detach().clone()
    bagjit.distributed.shard(torch.nn.ModuleList([collection(), layer]))
    assert layer.bias.is_cpu
    assert torch.equal(layer.weight, pretrained)


def tie_a_table_to_a_layer():
    table, head = torch.nn.EmbeddingBag(5, 2), torch.nn.Linear(2, 5)
    head.weight = table.weight
    bags = ShardedEmbeddingBagCollection(workloads.single(table))
    with pytest.raises(ValueError, match=r"bags\.tables\.0 was tied to head\.weight"):
        bagjit.distributed.data_parallel(torch.nn.ModuleDict({"bags": bags, "head": head}))


def test_a_table_and_a_layer_that_share_a_weight_do_not_train_apart():
    ranks.run(2, tie_a_table_to_a_layer)


def test_a_row_wider_than_a_block_is_drawn():
    wide = single(torch.nn.EmbeddingBag(2, 2**20 + 1, device="meta"))
    sharded = ShardedEmbeddingBagCollection(wide, init=lambda table, block: block.fill_(3))
    assert (sharded.tables[0].weight == 3).all()


def freeze_rank_one():
    sharded = shard(collection(), workloads.MIXED)
    output = sharded(**GOOD)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    output.sum().backward()


def test_a_frozen_rank_fails_the_others_by_the_timeout():
    start = time.monotonic()
    results = ranks.outcomes(3, freeze_rank_one, timeout=3, frozen=[1])
    assert [how for how, _ in results] == ["raised", "died", "raised"]
    assert any("Timed out" in str(what) for _, what in results)
    assert time.monotonic() - start < 50  # the group's first timeout was 60 s
