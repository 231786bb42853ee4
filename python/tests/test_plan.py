"""The one plan: every layout and kind of table in one call, by both ways in."""

import contextlib
import gc
import random

import pytest
import torch
from support import FP64, MODES, assert_same, leaf, operators_run_by, python_calls
from torch import nn
from torch.testing import assert_close

import bagjit
from bagjit.nn import DynamicEmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag

ROWS = 7
LAYOUTS = ["offsets", "lengths", "columns", "list"]


def random_table(draw):
    width, padding_idx = draw.choice([1, 3, 20]), draw.choice([None, 2])
    kind = draw.choice([*MODES, "rows", "quantized"])
    sparse = kind != "max" and draw.random() < 0.5
    if kind == "rows":
        return nn.Embedding(
            ROWS, width, padding_idx, sparse=sparse, _weight=torch.randn(ROWS, width)
        )
    mode = "sum" if kind == "quantized" else kind
    table = nn.EmbeddingBag(ROWS, width, mode=mode, padding_idx=padding_idx, sparse=sparse)
    return QuantizedEmbeddingBag.from_float(table) if kind == "quantized" else table


def arguments(layout, indices, lengths, weights):
    """From each feature's indices and weights, and the [F, B] lengths."""
    if layout == "list":
        return {"indices": indices, "lengths": list(lengths), "per_sample_weights": weights}
    if layout == "columns":
        return {"indices": torch.stack(indices, 1), "per_sample_weights": torch.stack(weights, 1)}
    bags = lengths.flatten()
    if layout == "offsets":
        bags = nn.functional.pad(bags.cumsum(0), (1, 0))
    return {"indices": torch.cat(indices), layout: bags, "per_sample_weights": torch.cat(weights)}


def in_pytorch(table, exact, indices, lengths, weights):
    padding_idx, mode = table.padding_idx, getattr(table, "mode", "sum")
    if isinstance(table, nn.Embedding):
        exact = nn.functional.embedding(indices, exact, padding_idx)
        indices, padding_idx = torch.arange(len(indices)), None
    weights = weights.double() if mode == "sum" else None
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": padding_idx}
    return nn.functional.embedding_bag(indices, exact, lengths.cumsum(0) - lengths, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(10))
def test_a_weighted_mix_of_tables_has_pytorchs_gradients_by_both_ways_in(seed, layout):
    draw = random.Random(seed)
    tables = [nn.EmbeddingBag(ROWS, 2, mode="sum"), *(random_table(draw) for _ in range(3))]
    features = [*draw.choices(range(4), k=4), 0]
    draw.shuffle(features)
    collection, batch = EmbeddingBagCollection(tables, features), draw.choice([1, 5])
    lengths = torch.randint(*(1, 2) if layout == "columns" else (0, 4), (5, batch))
    lengths[:, 0] += layout != "columns"
    indices = [torch.randint(ROWS, (int(own.sum()),)) for own in lengths]
    weights = [leaf(torch.rand(len(own))) for own in indices]
    sums = [getattr(tables[at], "mode", "sum") == "sum" for at in features]
    given = [w if s or layout != "list" else None for w, s in zip(weights, sums, strict=True)]
    floats = [at for at in set(features) if not isinstance(tables[at], QuantizedEmbeddingBag)]
    trained_weights = [own for own, is_sum in zip(weights, sums, strict=True) if is_sum]
    grad = torch.randn(batch, sum(tables[at].embedding_dim for at in features))

    def results(output, matrices):
        found = torch.autograd.grad(output, matrices + trained_weights, grad.to(output.dtype))
        return [output, *(own.to_dense() for own in found)]

    found = []
    for watcher in contextlib.nullcontext(), torch.profiler.profile():
        with watcher:
            output = collection(**arguments(layout, indices, lengths, given))
            found.append(results(output, [tables[at].weight for at in floats]))
    assert_same(*found)

    exact = [leaf(t.dequantize() if hasattr(t, "dequantize") else t.weight, FP64) for t in tables]
    calls = zip(features, indices, lengths, weights, strict=True)
    output = torch.cat([in_pytorch(tables[at], exact[at], *call) for at, *call in calls], 1)
    expected = results(output, [exact[at] for at in floats])
    assert_close(found[0], expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layout", ["offsets", "lengths", "columns"])
def test_a_weighted_step_runs_no_python_for_each_table(layout):
    def calls_with(count):
        tables = [nn.EmbeddingBag(ROWS, 2, mode="sum", sparse=True) for _ in range(count)]
        collection, lengths = (
            EmbeddingBagCollection(tables),
            torch.ones(count, 3, dtype=torch.int64),
        )
        given = arguments(layout, list(lengths), lengths, list(torch.rand(count, 3)))
        given["per_sample_weights"].requires_grad_()
        collection(**given).sum().backward()
        return python_calls(lambda: collection(**given).sum().backward())

    assert calls_with(2) == calls_with(40)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_table_that_an_optimizer_has_released_costs_no_more_python(weighted):
    table, other = (bagjit.nn.EmbeddingBag(ROWS, 2, mode="sum") for _ in range(2))
    bagjit.optim.SGD(table.parameters())
    gc.collect()
    given = torch.tensor([[1]]), None, leaf(torch.ones(1, 1)) if weighted else None
    calls = [python_calls(lambda m=m: m(*given).sum().backward()) for m in (other, table, other)]
    assert calls[1] == calls[2]


def test_raw_ids_take_the_direct_call(monkeypatch):
    table, ids = DynamicEmbeddingBag(ROWS, 2, mode="sum"), torch.tensor([[2**40, -5]])
    hashed = DynamicEmbeddingBag(ROWS, 2, hashed=True)
    collection = EmbeddingBagCollection([table, hashed])
    crossings = "bagjit::put", "bagjit::take"  # by which an older PyTorch hands tensors over
    watched = [name for name in operators_run_by(lambda: table(ids)) if name not in crossings]
    assert watched == ["bagjit::pool_forward"]
    monkeypatch.setattr(bagjit._operations._pool, "_dispatched", None)
    monkeypatch.setattr(bagjit._operations._backward, "ops", None)
    (table(ids).sum() + collection([ids, ids]).sum()).backward()
    assert table.weight.grad.sum() == 8
    assert hashed.weight.grad.sum() == 2


def test_a_collection_whose_first_call_is_traced_by_fx_runs_afterwards(monkeypatch):
    monkeypatch.setattr(bagjit.nn._members, "_known", {})
    table, ids = nn.EmbeddingBag(ROWS, 2), torch.tensor([[1], [5]])
    model = nn.Sequential(EmbeddingBagCollection([table]))
    assert_same([torch.fx.symbolic_trace(model)(ids), model(ids)], [table(ids)] * 2)
