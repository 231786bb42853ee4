"""TorchRec's wrappers, unusual members and inputs, and the memory of its tables."""

import copy
from pathlib import Path

import pytest
import torch
from support import run_python
from torch import nn
from torchrec_cases import (
    ROWS,
    Model,
    assert_close,
    batch,
    converted,
    loss_of,
    simple,
    torchrec,
    with_position_weights,
)

import bagjit

KJT = torchrec.KeyedJaggedTensor


def quantized_by_torchrec(collection=None):
    from torchrec.inference.modules import quantize_inference_model

    return quantize_inference_model(Model(collection or simple(width=16))).sparse


def fused():
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs = simple().embedding_bag_configs()
    return FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 0.1}, device=None)


def with_its_own_forward():
    collection = simple()
    collection.forward = print
    return collection


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (quantized_by_torchrec, "cannot save"),
        (fused, "cannot save"),
        (with_its_own_forward, "own forward"),
    ],
)
def test_saving_refuses_what_a_file_lacks(build, reason, tmp_path):
    model = nn.ModuleDict({"words": nn.Embedding(5, 4), "sparse": build()})
    with pytest.raises(ValueError, match=f"^sparse .*{reason}"):
        bagjit.serving.save(tmp_path / "model", model)
    bagjit.serving.save(tmp_path / "model", model, leave_out=["sparse"])
    assert bagjit.serving.load(tmp_path / "model").feature_names == ("words",)


def test_a_collection_beside_a_weighted_one_is_served_without_weights(tmp_path):
    model = nn.ModuleList([simple(is_weighted=True), simple()])
    bagjit.serving.save(tmp_path / "model", model)
    features = batch(0, list("abc"), weighted=True)
    each = [features[key] for key in "abcabc"]
    arrays = zip(*((own.values(), own.offsets(), own.weights()) for own in each), strict=True)
    expected = torch.cat([collection(features).values() for collection in model], 1)
    torch.testing.assert_close(bagjit.serving.load(tmp_path / "model")(*arrays), expected)


@pytest.mark.parametrize("hashed", [True, False])
@pytest.mark.parametrize("prepare", [bagjit.convert, lambda collection: collection])
def test_torchrecs_quantizer_refuses_raw_ids(prepare, hashed):
    collection = prepare(simple(width=16))
    collection.embedding_bags["t1"] = bagjit.nn.DynamicEmbeddingBag(
        ROWS + 7, 16, mode="sum", include_last_offset=True, hashed=hashed
    )
    with pytest.raises(NotImplementedError, match="t1 is keyed by raw ids"):
        quantized_by_torchrec(collection)
    assert "embedding_bags.t1.weight" in collection.state_dict()


class WithOwnState(bagjit.nn.DynamicEmbeddingBag):
    def state_dict(self, *arguments, **options):
        return super().state_dict(*arguments, **options)


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore")  # TorchRec's own
@pytest.mark.parametrize("hashed", [True, False])
def test_torchrecs_sharders_refuse_raw_ids_in_a_collection_but_not_beside_it(hashed):
    def sharded(**modules):
        model, cpu = nn.ModuleDict(modules), torch.device("cpu")
        return torchrec.distributed.DistributedModelParallel(model, device=cpu)

    bags, table = simple(), WithOwnState(ROWS, 8, include_last_offset=True, hashed=hashed)
    bags.embedding_bags["t1"] = table
    config = torchrec.EmbeddingConfig(ROWS, 8, "t1", feature_names=["a"])
    rows = torchrec.EmbeddingCollection([config])
    rows.embeddings["t1"] = bagjit.nn.DynamicEmbedding(ROWS, 8, hashed=hashed)
    for collection in bags, rows:
        with pytest.raises(NotImplementedError, match="t1 is keyed by raw ids"):
            sharded(sparse=collection)
    assert "beside.weight" in sharded(sparse=simple(), beside=table).state_dict()


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize("hooked", ["t0", "t1"])
@pytest.mark.parametrize("cls", [bagjit.nn.DynamicEmbeddingBag, nn.EmbeddingBag, nn.Embedding])
def test_a_hook_changes_nothing_for_a_member_without_a_last_offset(cls, hooked, variable):
    model, features, seen = bagjit.convert(simple()), batch(2, size=4, variable=variable), []
    model.embedding_bags["t1"] = cls(ROWS, 8)
    expected = model(features)
    model.embedding_bags[hooked].register_forward_hook(lambda *_: seen.append(hooked))
    assert_close(model(features), expected, 0)
    assert seen


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_capture_of_torchrecs_loop_refuses_such_a_member():
    from torchrec.fx import symbolic_trace

    model = bagjit.convert(simple())
    model.embedding_bags["t1"] = nn.EmbeddingBag(ROWS, 8)
    with pytest.raises(NotImplementedError, match=r"'t1' .*include_last_offset=True"):
        symbolic_trace(Model(model))


def test_a_quantized_model_with_position_weights_runs_and_trains_them():
    floats = with_position_weights()
    packed = bagjit.quantize(copy.deepcopy(floats))
    for name, table in packed.named_modules():
        if hasattr(table, "dequantize"):
            floats.get_submodule(name).weight.data = table.dequantize()
    outputs = [model(batch(1, list("abc"))) for model in (packed, floats)]
    assert_close(*outputs)
    for output in outputs:
        loss_of(output).backward()
    for name, own in packed.named_parameters():
        torch.testing.assert_close(own.grad, floats.get_parameter(name).grad)


def padded(seed, keys):
    lengths = torch.randint(3, (len(keys), 4), generator=torch.manual_seed(seed))
    spans = (lengths.sum(1) + torch.randint(3, (len(keys),))).tolist()
    values, weights = torch.randint(ROWS, (sum(spans),)), torch.randn(sum(spans))
    return KJT(list(keys), values, weights, lengths.flatten(), length_per_key=spans)


@pytest.mark.parametrize("keys", ["abc", "cxba"])
@pytest.mark.parametrize("options", [{}, {"is_weighted": True}, {"pooled": False}])
def test_an_input_that_is_padded_through_length_per_key(options, keys):
    theirs = simple(**options)
    for ours in converted(theirs), bagjit.distributed.shard(converted(theirs)):
        for seed in range(8):
            assert_close(ours(padded(seed, keys)), theirs(padded(seed, keys)))


@pytest.mark.parametrize("keys", ["abc", "cxba"])
def test_a_padded_input_is_right_when_compiled(keys):
    torch.compiler.reset()
    theirs = simple(is_weighted=True)
    ours = torch.compile(converted(theirs), backend="aot_eager", fullgraph=True)
    for seed in range(2):
        assert_close(ours(padded(seed, keys)), theirs(padded(seed, keys)))


def test_lengths_past_their_length_per_key_are_named():
    features = KJT(
        list("abc"), torch.arange(6), lengths=torch.tensor([1, 3, 1]), length_per_key=[2, 2, 2]
    )
    with pytest.raises(RuntimeError, match="feature 'b' add up to 3, past its length_per_key"):
        converted(simple())(features)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_key_that_comes_twice_has_its_last_values(pooled):
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    cls = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
    theirs = cls([config(ROWS, 4, name, feature_names=["a"]) for name in ("t0", "t1")])
    for keys in "aa", "aba":
        assert_close(converted(theirs)(batch(3, list(keys))), theirs(batch(3, list(keys))))


PRIVATE_BYTES = """
import os, re, sys, torch, torchrec, bagjit
torch.set_num_threads(1)

def build(**options):
    config = torchrec.EmbeddingBagConfig(100_000, 128, "large")
    return torchrec.EmbeddingBagCollection([config], **options)

def private():
    return int(re.search(r"Private_Dirty: *(\\d+)", open("/proc/self/smaps_rollup").read())[1])

def report(model):
    before = private()
    bagjit.convert(model)
    print((private() - before) * 1024 / (100_000 * 128 * 4), flush=True)

bagjit.convert(build(device=torch.device("meta")))
model, mapped = build(), build(device=torch.device("meta"))
torch.save(model.state_dict(), sys.argv[1])
mapped.load_state_dict(torch.load(sys.argv[1], mmap=True), assign=True)
report(mapped)
if os.fork() == 0:
    report(model)
    os._exit(0)
os.wait()
"""


def test_convert_leaves_shared_pages_shared(tmp_path):
    if not Path("/proc/self/smaps_rollup").exists():
        pytest.skip("the system does not count private pages")
    mapped, forked = map(float, run_python("-c", PRIVATE_BYTES, tmp_path / "state").split())
    assert mapped < 0.1
    assert forked < 0.1
