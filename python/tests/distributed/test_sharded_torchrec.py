"""TorchRec models on two ranks follow one process."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec_cases import (
    Model,
    assert_close,
    batch,
    configs,
    converted,
    loss_of,
    simple,
    torchrec,
)

import bagjit
from bagjit.distributed import shard

SHARDINGS = ["table_wise", "row_wise", "replicated"]
META = torch.device("meta")


def assert_holds_its_rows(sharded, whole):
    for name, weight in sharded.named_parameters():
        expected = whole.get_parameter(name)
        if rows := getattr(sharded.get_submodule(name.rpartition(".")[0]), "rows", None):
            expected = expected[rows.start : rows.stop]
        if len(weight):
            torch.testing.assert_close(weight, expected, atol=2e-5, rtol=1e-4)


def step_both(ours, theirs, their_optimizer, step, our_optimizer=None, **options):
    """`theirs` takes both ranks' batches, and the mean of their gradients."""
    inputs = [batch(2 * step + rank, **options) for rank in range(2)]
    own = batch(2 * step + dist.get_rank(), **options)
    actual, expected = ours(own), [theirs(each) for each in inputs]
    assert_close(actual, expected[dist.get_rank()], 1e-4)
    loss_of(actual).backward()
    (sum(map(loss_of, expected)) / 2).backward()
    if options.get("weighted"):
        torch.testing.assert_close(own.weights().grad, 2 * inputs[dist.get_rank()].weights().grad)
    for optimizer in filter(None, (our_optimizer, their_optimizer)):
        optimizer.step()
        optimizer.zero_grad()


def follow_one_process():
    for seed in range(12):
        pooled, weighted, variable = seed % 3 > 0, seed % 3 == 2, seed % 2 == 1
        tables = configs(seed, pooled, weighted, half=False)
        if pooled:
            theirs = torchrec.EmbeddingBagCollection(tables, weighted)
        else:
            theirs = torchrec.EmbeddingCollection(tables, need_indices=True)
        ours, optimizer = converted(theirs), None
        if in_backward := seed % 4 < 2:
            apply_in_backward(bagjit.optim.RowwiseAdagrad, ours.parameters(), {"lr": 0.1})
        overrides = {t.name: SHARDINGS[(seed // 3 + n) % 3] for n, t in enumerate(tables)}
        assert shard(ours, overrides=overrides) is ours
        assert type(ours) is type(theirs)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        if not in_backward:
            optimizer = bagjit.optim.RowwiseAdagrad(ours.parameters(), lr=0.1)
        reference = torchrec.optim.RowWiseAdagrad(theirs.parameters(), lr=0.1)
        for step in range(3):
            step_both(
                ours, theirs, reference, step, optimizer, weighted=weighted, variable=variable
            )
        assert_holds_its_rows(ours, theirs)


def table_wise_has_the_same_bits():
    whole = converted(simple())
    ours = shard(copy.deepcopy(whole), overrides={"t0": "table_wise", "t1": "table_wise"})
    assert_close(ours(batch(dist.get_rank())), whole(batch(dist.get_rank())), 0)
    compiled = torch.compile(Model(ours), backend="aot_eager")
    assert compiled(batch(0)).equal(Model(whole)(batch(0)))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def meta_tables_are_never_whole(folder):
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

    def build(device):
        table = torchrec.EmbeddingBagConfig(
            150_000, 16, "big", feature_names=["a"], weight_init_min=2, weight_init_max=3
        )
        pooled = torchrec.EmbeddingBagCollection([table], True, device)
        positions = PositionWeightedModuleCollection({"a": 5}, device)
        return nn.ModuleDict(
            {
                "pooled": FeatureProcessedEmbeddingBagCollection(pooled, positions),
                "sequences": simple(pooled=False, device=device),
            }
        )

    ours, whole = bagjit.convert(build(META)), build(None)
    with LargestTensor() as largest:
        shard(ours, memory_budget=6e6, optimizer=bagjit.optim.RowwiseAdagrad, bag_lengths={"a": 3})
    assert largest.elements == 150_000 * 16 // 2
    collection = ours["pooled"]._embedding_bag_collection
    assert collection.device.type == "cpu"
    weight = collection.embedding_bags["big"].weight
    assert 2 <= weight.min() < 2.01
    assert 2.99 < weight.max() <= 3

    bagjit.distributed.save(folder, ours)
    bagjit.distributed.load(folder, whole)  # plain TorchRec
    for name in ours:
        features = batch(dist.get_rank())
        actual, expected = ours[name](features), whole[name](features)
        assert_close(actual, expected)
        loss_of(actual).backward()
        loss_of(expected).backward()
    name = "pooled._feature_processors.position_weights.a"
    assert ours.get_parameter(name).eq(1).all()
    torch.testing.assert_close(ours.get_parameter(name).grad, whole.get_parameter(name).grad)


def dlrm_under_data_parallel():
    from torchrec.models.dlrm import DLRM

    theirs = DLRM(simple(), 2, [8], [4, 1])
    ours = shard(converted(theirs))
    wrapped = bagjit.distributed.data_parallel(ours)
    optimizers = bagjit.optim.SGD(ours.parameters(), 0.1), torch.optim.SGD(theirs.parameters(), 0.1)
    for step in range(10):
        inputs = [(torch.randn(6, 2), batch(2 * step + rank, size=6)) for rank in range(2)]
        wrapped(*inputs[dist.get_rank()]).square().mean().backward()
        torch.cat([theirs(*each) for each in inputs]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_holds_its_rows(ours, theirs)


def a_fault_on_one_rank_is_raised_on_all():
    for pooled in (True, False):
        ours = shard(simple(pooled))
        good, bad_index = batch(0, ["a", "b", "c"], 9), batch(0, ["a", "b", "c"], 9)
        bad_index.values()[-1] = 99
        for features, error, message in [
            (batch(0, ["a", "c"]), KeyError, "rank 1: .*feature 'b' is missing"),
            (bad_index, IndexError, "rank 1: feature 'c' has the index 99"),
            (good.values(), TypeError, "rank 1: features is a Tensor"),
        ]:
            with pytest.raises(error, match=message):
                ours(features if dist.get_rank() else good)
        ours(good)


def torchrec_shards_it_and_we_take_over():
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
    from torchrec.distributed.types import ShardingPlan

    settings = {"lr": 0.1, "eps": 1e-8}
    model = bagjit.convert(Model(simple(device=META)))
    apply_in_backward(torchrec.optim.RowWiseAdagrad, model.parameters(), dict(settings))
    places, sharder = {f"t{n}": table_wise(rank=n) for n in (0, 1)}, EmbeddingBagCollectionSharder()
    plan = construct_module_sharding_plan(model.sparse, places, sharder, 2, device_type="cpu")
    theirs = DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    assert type(theirs.module.sparse).__name__ == "ShardedEmbeddingBagCollection"

    def train(model, seeds):
        for seed in seeds:
            features = batch(2 * seed + dist.get_rank(), ["a", "b", "c"], 5)
            features = torchrec.KeyedJaggedTensor(  # TorchRec needs the same types on all ranks
                features.keys(), features.values().long(), lengths=features.lengths().long()
            )
            model(features).sin().sum().backward()

    def held(tensors):
        return tensors[f"sparse.embedding_bags.t{dist.get_rank()}.weight"]

    def on_the_same_ranks(order):
        ours = Model(simple(device=META))
        apply_in_backward(bagjit.optim.RowwiseAdagrad, ours.parameters(), settings)
        at = [bagjit.distributed.Placement("table_wise", [rank]) for rank in order]
        return shard(ours, overrides={"t0": at[0], "t1": at[1]})

    train(theirs, range(3))
    ours = on_the_same_ranks([0, 1])
    weight = held(dict(ours.named_parameters())).detach()
    weight.copy_(held(theirs.state_dict()).local_tensor())
    bagjit.optim.load_torchrec_state(theirs.fused_optimizer.state_dict(), ours)
    with pytest.raises(ValueError, match="has no optimizer state for"):
        bagjit.optim.load_torchrec_state(
            theirs.fused_optimizer.state_dict(), on_the_same_ranks([1, 0])
        )
    train(theirs, range(3, 6))
    train(ours, range(3, 6))
    torch.testing.assert_close(weight, held(theirs.state_dict()).local_tensor())


def whole_state_reaches_row_wise_shards():
    torch.manual_seed(1)
    theirs = simple()
    reference = torchrec.optim.RowWiseAdagrad(theirs.parameters(), lr=0.1)
    loss_of(theirs(batch(9, size=30))).backward()
    reference.step()
    reference.zero_grad()
    ours = shard(simple(device=META), overrides={"t0": "row_wise", "t1": "table_wise"})
    ours.load_state_dict(theirs.state_dict())
    optimizer = bagjit.optim.RowwiseAdagrad(ours.parameters(), lr=0.1)
    bagjit.optim.load_torchrec_state(reference.state_dict(), ours, optimizer)
    step_both(ours, theirs, reference, 0, optimizer)
    assert_holds_its_rows(ours, theirs)


def sharded_state_must_have_this_ranks_rows():
    from torch.distributed._shard import sharded_tensor, sharding_spec

    def state(order):
        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in order])
        sums = {"t0": sharded_tensor.rand(spec, 23), "t1": sharded_tensor.rand(spec, 30)}
        return {f"{name}.weight": {f"{name}.momentum1": own} for name, own in sums.items()}

    ours = shard(simple(), overrides={"t0": "row_wise", "t1": "row_wise"})
    optimizer, saved = bagjit.optim.RowwiseAdagrad(ours.parameters()), state([0, 1])
    bagjit.optim.load_torchrec_state({"state": saved}, ours, optimizer)
    _, sums = optimizer.state[ours.embedding_bags["t0"].weight].values()
    assert sums.equal(saved["t0.weight"]["t0.momentum1"].local_tensor())
    with pytest.raises(ValueError, match="this rank lacks rows"):
        bagjit.optim.load_torchrec_state({"state": state([1, 0])}, ours, optimizer)


def test_two_ranks(tmp_path):
    calls = {
        follow_one_process: (),
        table_wise_has_the_same_bits: (),
        meta_tables_are_never_whole: (tmp_path,),
        dlrm_under_data_parallel: (),
        a_fault_on_one_rank_is_raised_on_all: (),
        torchrec_shards_it_and_we_take_over: (),
        whole_state_reaches_row_wise_shards: (),
        sharded_state_must_have_this_ranks_rows: (),
    }
    ranks.run_each(2, calls)


def test_our_own_collections_are_sharded_too():
    whole = bagjit.nn.EmbeddingBagCollection([nn.EmbeddingBag(5, 2), nn.EmbeddingBag(5, 3)])
    model = shard(nn.Sequential(copy.deepcopy(whole), simple()), overrides={"tables.1": "row_wise"})
    assert model[0].plan.placements[1].sharding == "row_wise"
    indices = torch.tensor([[1, 2], [3, 4]])
    assert model[0](indices).equal(whole(indices))
    assert isinstance(shard(whole), bagjit.distributed.ShardedEmbeddingBagCollection)


def test_a_sharded_model_survives_convert_revert_and_deepcopy():
    theirs = simple()
    ours = copy.deepcopy(bagjit.revert(bagjit.convert(shard(copy.deepcopy(theirs)))))
    loss_of(actual := ours(batch(0))).backward()
    assert_close(actual, theirs(batch(0)))
    assert all(parameter.grad is not None for parameter in ours.parameters())


def test_what_cannot_be_sharded_is_refused_and_left_whole():
    def refused(model, message, **options):
        before = list(model.modules())
        with pytest.raises(ValueError, match=message):
            shard(model, **options)
        assert list(model.modules()) == before

    refused(nn.Linear(1, 1), "has no EmbeddingBagCollection")
    refused(shard(simple()), "embedding_bags.t0 is sharded already")
    refused(simple(), "overrides has the key 't9'", overrides={"t9": "row_wise"})
    refused(simple(), "bag_lengths has the key 'z'", bag_lengths={"z": 2})
    refused(nn.ModuleList([simple(), simple()]), "no plan fits", memory_budget=2000)
    tied = Model(simple())
    tied.head = nn.Linear(8, 23)
    tied.head.weight = tied.sparse.embedding_bags["t0"].weight
    refused(tied, "is also head.weight")
    placeholder = simple()
    apply_in_backward(torchrec.optim.LAMB, placeholder.parameters(), {"lr": 0.1})
    refused(placeholder, "torchrec.optim.LAMB in backward")
