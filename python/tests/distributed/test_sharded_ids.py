"""Tables keyed by raw ids, and FP8 tables, under bagjit.distributed."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from support import assert_same
from torch import nn

import bagjit
from bagjit import distributed
from bagjit.nn import DynamicEmbeddingBag, EmbeddingBagCollection

SAMPLES = 4


def build(device=None):
    torch.manual_seed(0)
    tables = [
        DynamicEmbeddingBag(20, 8, mode="sum", seed=1, device=device),
        DynamicEmbeddingBag(12, 4, padding_idx=-(2**40), admit_after=2, seed=2, device=device),
        DynamicEmbeddingBag(10, 4, mode="max", hashed=True, seed=3, device=device),
        nn.EmbeddingBag.from_pretrained(torch.linspace(-1, 1, 160).view(40, 4), freeze=False),
    ]
    return EmbeddingBagCollection(tables, [0, 1, 2, 3, 0])


def batch(step):
    ids = torch.randint(40, (2 * SAMPLES, 5), generator=torch.Generator().manual_seed(step))
    return ids * torch.tensor([2**45, -(2**40), 77, 1, 2**45])


def train(model, optimizer, steps):
    """The mean of two ranks' losses, on one rank or two."""
    is_sharded = isinstance(model, distributed.ShardedEmbeddingBagCollection)
    for step in steps:
        optimizer.zero_grad()
        ids = batch(step).split(SAMPLES)[dist.get_rank()] if is_sharded else batch(step)
        (model(ids).square().sum() / (1 if is_sharded else 2)).backward()
        optimizer.step()


def starts_ids_by_init():
    model = distributed.ShardedEmbeddingBagCollection(
        build("meta"), init=lambda table, block: block.fill_(3)
    )
    for step in range(12):
        output = model(batch(step).split(SAMPLES)[dist.get_rank()])
        assert (output[:, [0, 7, 12, 15]] == 3).all()  # of a map, and of a hashed table
        model.tables[0].id_map.end_step()
        model.tables[1].id_map.end_step()


def with_optimizer(model):
    return model, bagjit.optim.Adam(model.parameters(), lr=0.1)


def takes_tables_that_have_evicted_ids():
    model = build()
    train(*with_optimizer(model), range(12))
    ids = batch(11).split(SAMPLES)[dist.get_rank()]
    expected = model.eval()(ids)
    assert_same(distributed.ShardedEmbeddingBagCollection(model).eval()(ids), expected)


def trains_as_one_process_and_resumes_on_other_ranks(path):
    plain = with_optimizer(build())
    train(*plain, range(12))
    assert plain[0].tables[0].id_map.counts().evictions > 0
    for first, steps in (0, range(7)), (1, range(7, 12)):
        owners = [first, 1 - first, first, 1]
        overrides = {n: distributed.Placement("table_wise", (r,)) for n, r in enumerate(owners)}
        source = build("meta")
        plan = distributed.plan(source, overrides=overrides)
        sharded = with_optimizer(distributed.ShardedEmbeddingBagCollection(source, plan))
        if first:
            distributed.load(path, *sharded)
        train(*sharded, steps)
        distributed.save(path, *sharded)
    loaded = with_optimizer(build())
    distributed.load(path, *loaded)
    assert_same(loaded[0].state_dict(), plain[0].state_dict())
    assert_same(loaded[1].state_dict()["state"], plain[1].state_dict()["state"])


def changes_as_one_process():
    def build_expiring():
        model = build()
        model.tables[0] = DynamicEmbeddingBag(
            20, 8, mode="sum", seed=1, eviction="frequency", half_life=3, expire_after=2
        )
        return model

    outputs = []
    for model in build_expiring(), distributed.shard(build_expiring()):
        _, optimizer = with_optimizer(model)
        train(model, optimizer, range(4))
        model.tables[0].remove(batch(3)[:3, 0])
        model.tables[0].assign(batch(5)[:2, 0], torch.ones(2, 8))
        train(model, optimizer, range(4, 8))
        outputs.append(model.eval()(batch(6)))
    assert_same(*outputs)
    with pytest.raises(NotImplementedError, match="sharded table cannot resize"):
        model.tables[0].resize(40)


def too_many_ids_change_no_rank():
    model = distributed.shard(
        build(),
        overrides={
            "tables.0": distributed.Placement("table_wise", (0,)),
            "tables.1": distributed.Placement("table_wise", (1,)),
        },
    )
    before = {key: value.clone() for key, value in model.state_dict().items()}
    ids = torch.zeros(7, 5, dtype=torch.int64)
    ids[:, 1] = torch.arange(7) + 7 * dist.get_rank()
    with pytest.raises(RuntimeError, match="14 distinct ids"):
        model(ids)
    assert_same(dict(model.state_dict()), before)
    with pytest.raises(ValueError, match="is sharded"):
        bagjit.quantize(model)


def quantized_tables_keep_their_ids_and_scales(path):
    plain = with_optimizer(build())
    train(*plain, range(3))
    quantized = bagjit.quantize(plain[0], "fp8_e4m3")
    distributed.save(path, distributed.shard(copy.deepcopy(quantized)))
    loaded = distributed.shard(bagjit.quantize(build(), "fp8_e4m3"))
    distributed.load(path, loaded)
    assert_same(loaded(batch(1)), quantized(batch(1)))


def data_parallel_refuses_a_map_and_takes_hashing():
    ids = torch.tensor([[5 + dist.get_rank()]])
    with pytest.raises(RuntimeError, match="each rank would give an id another row"):
        nn.parallel.DistributedDataParallel(DynamicEmbeddingBag(4, 2))(ids)
    hashed = nn.parallel.DistributedDataParallel(DynamicEmbeddingBag(1000, 2, hashed=True))
    hashed(ids).sum().backward()
    assert hashed.module.weight.grad.count_nonzero() == 4


def data_parallel_keeps_a_frozen_tables_ids_with_its_rows():
    table, ids = DynamicEmbeddingBag(2, 2, seed=7), torch.tensor([[3], [4], [5]])
    for batch in ids:  # the last evicts
        table(batch[None])
        table.id_map.end_step()
    table.requires_grad_(False)
    expected = table(ids)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(table, nn.Linear(2, 1)))
    for _ in range(3):
        assert_same(output := model(ids), model.module[1](expected))
        output.sum().backward()
        if dist.get_rank() == 0:
            model.state_dict()  # which writes this rank's counts into the map's state


def data_parallel_ignores_a_table_only_with_its_ids():
    def wrapped(*ignored):
        model = nn.Sequential(DynamicEmbeddingBag(4, 2), nn.Linear(2, 1))
        wrapper = nn.parallel.DistributedDataParallel
        wrapper._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return wrapper(model)

    ids = torch.tensor([[5 + dist.get_rank()]])
    with pytest.raises(RuntimeError, match=r"ignore the buffer 0\._id_map_state too"):
        wrapped("0.weight")(ids)
    model = wrapped("0.weight", "0._id_map_state")
    for _ in range(2):
        model(ids).sum().backward()
    assert_same(model.module[0].id_map.ids(), ids[0])


def test_on_two_ranks(tmp_path):
    calls = {
        starts_ids_by_init: (),
        takes_tables_that_have_evicted_ids: (),
        trains_as_one_process_and_resumes_on_other_ranks: (tmp_path / "trained",),
        changes_as_one_process: (),
        too_many_ids_change_no_rank: (),
        quantized_tables_keep_their_ids_and_scales: (tmp_path / "quantized",),
        data_parallel_refuses_a_map_and_takes_hashing: (),
        data_parallel_keeps_a_frozen_tables_ids_with_its_rows: (),
        data_parallel_ignores_a_table_only_with_its_ids: (),
    }
    ranks.run_each(2, calls)


def test_the_planner_keeps_such_a_table_whole():
    model = EmbeddingBagCollection([DynamicEmbeddingBag(1000, 8), nn.EmbeddingBag(10, 8)])
    assert distributed.plan(model, 4).placements[0].sharding == "table_wise"
    for sharding in "row_wise", "replicated":
        with pytest.raises(ValueError, match="whole on one rank"):
            distributed.plan(model, 4, overrides={0: sharding})
    with pytest.raises(ValueError, match="keyed by raw ids whole on a rank"):
        distributed.plan(model, 4, memory_budget=40_000)


def mixes_unsharded_tables(how):
    table = DynamicEmbeddingBag(8, 8)
    optimizer, ids = torch.optim.SGD(table.parameters(), lr=0.1), torch.arange(8)[:, None]
    nn.init.normal_(table.weight)
    dist.broadcast(table.weight.data, 0)  # it has no ids yet
    for _ in range(2):
        table(ids + 8 * dist.get_rank()).square().sum().backward(inputs=[table.weight])
        table.weight.grad += 10 * torch.randn(2, 8, 8)[dist.get_rank()]
        optimizer.step()
        table.weight.data.clamp_(-3, 3)
    own = copy.deepcopy(table.state_dict())
    if how == "mean":
        dist.all_reduce(table.weight.data.div_(2))
    else:
        dist.broadcast(table.weight.data, 0)
    if how == "mean" or dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="another rank's rows belong to other ids"):
            table(ids)
        table.load_state_dict(own)
    assert_same(table.eval()(ids + 8 * dist.get_rank()), own["weight"])


@pytest.mark.parametrize("how", ["mean", "broadcast"])
def test_another_ranks_rows_are_refused(how):
    ranks.run(2, mixes_unsharded_tables, how)


def restores_a_sharded_snapshot():
    table = DynamicEmbeddingBag(8, 8, seed=1)
    model = distributed.ShardedEmbeddingBagCollection(EmbeddingBagCollection([table]))
    optimizer, ids = torch.optim.SGD(model.parameters(), lr=1), torch.arange(8)[:, None]
    snapshot, expected = [], None
    for _ in range(3):
        optimizer.zero_grad()
        output = model(ids)
        snapshot, expected = [p.detach().clone() for p in model.parameters()], output.detach()
        output.backward(torch.randn_like(output))
        optimizer.step()
    for parameter, earlier in zip(model.parameters(), snapshot, strict=True):
        parameter.data.copy_(earlier)
    assert_same(model(ids).detach(), expected)


def test_a_sharded_table_has_no_other_ranks_rows_to_fear():
    ranks.run(2, restores_a_sharded_snapshot)


def exports_a_stale_snapshot(folder):
    table = DynamicEmbeddingBag(8, 8, seed=1)
    model = distributed.ShardedEmbeddingBagCollection(EmbeddingBagCollection([table]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.arange(16).view(2, 8, 1):
        snapshot = [p.detach().clone() for p in model.parameters()]
        model(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter, earlier in zip(model.parameters(), snapshot, strict=True):
        parameter.data.copy_(earlier)
    with pytest.raises(RuntimeError, match="after rows went to other ids"):
        bagjit.serving.save(f"{folder}/model", model)


def test_every_rank_refuses_to_export_the_evicted_ids_rows(tmp_path):
    ranks.run(2, exports_a_stale_snapshot, str(tmp_path))
    assert not list(tmp_path.iterdir())
