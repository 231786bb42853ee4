"""A Python program written against bagjit 0.3.0. Never edit it: see README.md."""

import tempfile
from pathlib import Path

import torch
from torch import tensor

import bagjit
from bagjit import functional, nn, optim, serving


def rows():
    return tensor([[1.0], [2], [4], [8], [16]])


def table():
    return nn.EmbeddingBag.from_pretrained(rows(), freeze=False, mode="sum")


def rank():
    pool = nn.EmbeddingBagCollection({"films": table()}, {"history": "films", "film": "films"})
    assert pool.feature_names == ("history", "film")
    assert list(pool.state_dict()) == ["tables.films.weight"]
    inputs = {"history": tensor([[0, 1]]), "film": tensor([2, 3, 4])}
    assert pool(inputs, shared={"history": True}).tolist() == [[3, 4], [3, 8], [3, 16]]
    inputs["history"] = tensor([[0], [1]])
    output = pool(inputs, shared={"history": tensor([0, 0, 1])})
    assert output[:, 0].tolist() == [1, 1, 2]
    output.sum().backward()
    assert pool.get_parameter("tables.films.weight").grad.flatten().tolist() == [2, 1, 1, 1, 1]


def score():
    films, query = table(), tensor([[3.0]], requires_grad=True)
    scores = films.dot(tensor([[4, 1]]), query)
    scores.sum().backward()
    assert (scores.tolist(), query.grad.item()) == ([[48, 6]], 18)
    assert films.weight.grad.flatten().tolist() == [0, 3, 0, 0, 3]
    ragged = functional.embedding_dot(tensor([0, 1, 2]), rows(), rows()[:2], tensor([0, 1]))
    assert ragged.tolist() == [1, 4, 8]
    served = nn.QuantizedEmbeddingBag.from_float(films, "fp8_e4m3")
    assert served.dot(None, tensor([2.0])).tolist() == [2, 4, 8, 16, 32]


def change_ids():
    users = nn.DynamicEmbedding(2, 1, eviction="frequency", half_life=100, expire_after=50)
    optimizer = optim.SGD(users.parameters(), 0.5)
    users.assign(tensor([70, 71]), rows()[:2])
    for ids in [70, 70, 70], [71], [72]:
        optimizer.zero_grad()
        users(tensor(ids)).sum().backward()
        optimizer.step()
    assert users.id_map.evicted().tolist() == [71]
    usage = users.id_map.usage()
    assert (usage.ids.tolist(), usage.counts.tolist()) == ([70, 72], [4, 1])
    assert (usage.last_steps.tolist(), usage.step) == ([1, 3], 4)

    users.remove(tensor([72]))
    users.resize(8)
    assert (users.capacity, users.id_map.ids().tolist()) == (8, [70])
    other = nn.DynamicEmbedding(3, 1, admit_after=2).eval()
    other.load_state_dict(users.state_dict())
    assert other.dot(tensor([[70, 72]]), tensor([[2.0]])).tolist() == [[-1, 0]]


def train():
    model = torch.nn.Sequential(table(), torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.ones_(model[1].weight)
    tables, rest = optim.split_parameters(model)
    optimizer = optim.Combined(optim.SGD(tables, 1.0, foreach=True), torch.optim.SGD(rest, 0.5))
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    model(tensor([[2]])).backward()
    optimizer.step()
    assert (model[0].weight[2].item(), model[1].weight.item()) == (3.5, 0)
    assert len(optimizer.optimizers) == len(optimizer.param_groups) == 2


def load_quantized():
    def build():
        return bagjit.quantize(torch.nn.Sequential(torch.nn.Embedding(9, 16)), "int8")

    saved = build()
    with torch.device("meta"):
        empty = build()
    assert bagjit.load_quantized(empty, saved.state_dict())(tensor(8)).equal(saved(tensor(8)))


def refusal(base, *deltas):
    try:
        serving.load(base, deltas)
    except ValueError as error:
        return type(error)


def serve(folder):
    history = nn.Embedding.from_pretrained(rows())
    model = torch.nn.ModuleDict({"film": table(), "history": history, "unused": table()})
    exporter = serving.Exporter(model, leave_out=["unused"], sequences=["history"])
    base, first, second = (folder / name for name in ("base", "first", "second"))
    exporter.save(base, attachments={"mlp": b"one", "notes": b""})
    model["film"].weight.data[1] = 3
    exporter.save_delta(first)
    exporter.save_delta(second, attachments={"mlp": b"two", "notes": None})
    assert refusal(base, second) is serving.TooEarly
    assert refusal(base, first, first) is serving.AlreadyApplied

    loaded = serving.load(base, [first, second], huge_pages=False)
    assert loaded.attachments == {"mlp": b"two"}
    film, sequence = loaded.features()
    assert (film.name, film.table, film.pooling, film.keys) == ("film", "film", "sum", "rows")
    assert (film.rows, film.first, film.width, film.weighted) == (5, 0, 1, True)
    assert sequence.sequence
    pooled, sequences = loaded({"film": tensor([[0, 1]]), "history": tensor([[4, 2]])})
    assert (pooled.item(), sequences["history"].tolist()) == (4, [[[16], [4]]])


def serve_from_disk(folder):
    large = nn.EmbeddingBag.from_pretrained(torch.arange(2.0**19)[:, None], mode="sum")
    exporter = serving.Exporter(torch.nn.ModuleDict({"large": large}))
    exporter.save(folder / "large")
    indices = [tensor([[3, 500_000]])]
    assert serving.OnnxTables(folder / "large", memory_limit=1 << 20)(indices).item() == 500_003
    model = serving.load(folder / "large", memory_limit=1 << 20)
    assert isinstance(model, serving.LimitedModel)
    model.prefetch(indices)
    assert model(indices).item() == 500_003
    counts = model.cache_counts()
    assert (counts.hits, counts.misses, counts.changed_share) == (0, 2, 0)
    assert counts.bytes_read > 0
    large.weight[3] = 7
    exporter.save_delta(folder / "change")
    model.update(folder / "change")
    assert model.version == exporter.version
    assert model.dot("large", tensor([[3]]), tensor([[2.0]])).item() == 14


rank()
score()
change_ids()
train()
load_quantized()
with tempfile.TemporaryDirectory() as name:
    serve(Path(name))
    serve_from_disk(Path(name))
