"""A Python program written against bagjit 0.2.0. Never edit it: see README.md."""

import tempfile
from pathlib import Path

import torch

import bagjit
from bagjit import functional, nn, optim, serving

BIG = 8_412_776_301_554


def rows(width=1):
    return torch.tensor([[1.0], [2], [4], [8], [16]]).repeat(1, width)


def table(width=1):
    return torch.nn.EmbeddingBag.from_pretrained(rows(width), freeze=False, mode="sum")


def convert_and_capture():
    model = bagjit.convert(torch.nn.Sequential(table()), on_skip=print)
    ids = torch.tensor([[0, 2], [4, 4]])
    program = bagjit.fuse_lookups(torch.export.export(model, (ids,)))
    assert program.module()(ids).tolist() == [[5], [32]]
    assert type(bagjit.revert(model, everything=True)[0]) is torch.nn.EmbeddingBag


def collect():
    members = table(), torch.nn.Embedding.from_pretrained(rows(2))
    both, skipped = nn.EmbeddingBagCollection(members, skip_bad_indices=True), torch.tensor(0)
    assert both(torch.tensor([[1, 3], [9, 0]]), skipped=skipped).tolist() == [[2, 8, 8], [0, 1, 1]]
    assert skipped == 1
    each = [torch.tensor([0, 1]), torch.tensor([2])]
    assert both(each, lengths=[torch.tensor([2]), None]).tolist() == [[3, 4, 4]]


def quantize():
    model = torch.nn.ModuleDict(
        {"bags": table(2), "rows": torch.nn.Embedding.from_pretrained(rows())}
    )
    reports = []
    bagjit.quantize(model, {"bags": "int4", "rows": "fp8_e4m3"}, report=reports.append)
    first = reports[0]
    assert (first.name, first.format, first.bytes_before, first.bytes_after) == (
        "bags",
        "int4",
        40,
        25,
    )
    assert first.relative_error == first.max_error == 0
    assert isinstance(model["rows"], nn.QuantizedEmbedding)
    assert (model["rows"].scale, model["rows"](torch.tensor(3)).item()) == (1 / 16, 8)
    codes = rows().to(torch.float8_e5m2).view(torch.uint8)
    halved = nn.QuantizedEmbeddingBag.from_packed(codes, "fp8_e5m2", scale=0.5, mode="max")
    assert halved(torch.tensor([[0, 2]])).item() == 2
    assert bagjit.quantize(table(), lambda name, module: "fp8_tbe").format == "fp8_tbe"


def raw_ids():
    bags = nn.DynamicEmbeddingBag(
        capacity=2,
        embedding_dim=4,
        mode="sum",
        padding_idx=-1,
        admit_after=2,
        admission_counters=64,
        seed=7,
        init_std=0.5,
    )
    bags(torch.tensor([[BIG, BIG, 5, -1]]))
    bags.id_map.end_step()
    assert (bags.capacity, bags.id_map.ids().tolist()) == (2, [BIG])
    counts = bags.id_map.counts()
    assert (counts.hits, counts.misses, counts.admissions, counts.evictions) == (0, 3, 1, 0)
    assert bags.id_map.find(torch.tensor([5, BIG])).tolist() == [-1, 0]
    unpooled = nn.DynamicEmbedding(capacity=9, embedding_dim=4, seed=7, init_std=0.5)
    assert unpooled(torch.tensor(BIG)).equal(bags.weight[0])

    assert functional.hash_ids(torch.tensor([0]), rows=1000).item() == 883
    hashed = nn.DynamicEmbedding(1000, 4, hashed=True)
    assert hashed(torch.tensor(0)).equal(hashed.weight[883])


def serve(folder):
    model = torch.nn.ModuleDict({"films": table()})
    exporter = serving.Exporter(model, format="bf16")
    exporter.save(folder / "base")
    model["films"].weight.data[1] = 3
    assert exporter.save_delta(folder / "delta") == 1
    loaded = serving.load(
        folder / "base", deltas=[folder / "delta"], huge_pages=True, output_dtype=torch.float32
    )
    assert isinstance(loaded, serving.LoadedModel)
    assert loaded.feature_names == loaded.table_names == ("films",)
    assert loaded.version == exporter.version == serving.save(folder / "new", model, format="bf16")
    assert loaded(torch.tensor([[1]])).item() == 3


def train():
    for rule, options in (
        (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.1}),
        (optim.AdamW, {"weight_decay": 0.1}),
        (optim.SparseAdam, {"rounding": "split"}),
        (optim.FTRL, {"beta": 1.0, "l1": 0.01, "l2": 0.01}),
    ):
        bag = bagjit.convert(table()).bfloat16()
        optimizer = rule(bag.parameters(), lr=0.5, **options)
        bag(torch.tensor([[0, 2]])).sum().backward()
        optimizer.step()
        assert (bag.weight < rows()).flatten().tolist() == [True, False, True, False, False]

    bag = bagjit.convert(table())
    theirs = torch.optim.SGD(bag.parameters(), lr=0.5, momentum=0.5, maximize=True)
    ours = optim.SGD(bag.parameters(), lr=0.5, momentum=0.5, maximize=True)
    ours.load_state_dict(theirs.state_dict())
    bag(torch.tensor([[0]])).sum().backward()
    ours.step()
    theirs.load_state_dict(ours.torch_state_dict())
    assert (bag.weight[0].item(), theirs.state[bag.weight]["momentum_buffer"][0].item()) == (
        1.5,
        -1,
    )


def shard():
    if torch.__version__ >= "2.14":
        model = nn.EmbeddingBagCollection([table()])
        model = bagjit.distributed.shard(model, batch_size=8, overrides={"tables.0": "table_wise"})
        assert model(torch.tensor([[2]])).item() == 4


convert_and_capture()
collect()
quantize()
raw_ids()
with tempfile.TemporaryDirectory() as name:
    serve(Path(name))
train()
shard()
