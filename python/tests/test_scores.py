"""`embedding_dot` and the tables' `dot`, against gathered rows in fp64."""

import copy
import io
import random

import pytest
import torch
from support import (
    BF16,
    FP16,
    FP32,
    FP64,
    assert_rounded_once,
    assert_same,
    leaf,
    operators_run_by,
    random_bags,
)
from torch import nn
from torch.nn import functional as pytorch
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import bagjit
from bagjit.functional import embedding_dot


def gathered(input, weight, query, offsets=None, **options):
    """With B + 1 offsets."""
    if input is None:
        return query @ pytorch.embedding(torch.arange(len(weight)), weight, **options).T
    queries = query[..., None, :] if offsets is None else query.repeat_interleave(offsets.diff(), 0)
    return (pytorch.embedding(input.long(), weight, **options) * queries).sum(-1)


def results(function, input, weight, query, offsets, grad, **options):
    weight, query = leaf(weight), leaf(query)
    scores = function(input, weight, query, offsets, **options)
    scores.backward(grad.to(scores.dtype))
    return scores.detach(), weight.grad.to_dense(), query.grad


@pytest.mark.parametrize("seed", range(60))
def test_scores_and_gradients_are_rounded_once(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    rows, width = pick([1, 5, 40]), pick([1, 7, 16, 33, 64, 130])
    front, offsets = pick([(), (0,), (6,), (2, 3)]), None
    input = torch.randint(
        rows, (*front, pick([0, 1, 5, 9])), dtype=pick([torch.int32, torch.int64])
    )
    if seed % 3 == 1:
        (input, offsets), front = random_bags(rows, longest=9), (6,)
    elif seed % 6 == 2:
        input = None
    weight = torch.randn(rows, width).to(pick([FP32, BF16, FP16, FP64]))
    query = torch.randn(*front, 2 * width).to(pick([FP32, BF16, weight.dtype]))[..., ::2]
    grad = torch.randn((*front, rows) if input is None else input.shape).to(query.dtype)
    options = {"padding_idx": pick([None, 0, -1])}
    ours = options | {"sparse": pick([False, True]), "include_last_offset": True}

    def exact(change):
        wide = [change(each.double()) for each in (weight, query, grad)]
        return results(gathered, input, wide[0], wide[1], offsets, wide[2], **options)

    actual = results(embedding_dot, input, weight, query, offsets, grad, **ours)
    assert [each.dtype for each in actual] == [query.dtype, weight.dtype, query.dtype]
    for own, right, terms in zip(actual, exact(torch.clone), exact(torch.abs), strict=True):
        assert_rounded_once(own, right, terms)


def test_offsets_are_starts_unless_the_last_is_included():
    weight, query = torch.tensor([[1.0], [2], [4], [8], [16]]), torch.tensor([[1.0], [3]])
    input = torch.tensor([4, 0, 1, 2])
    assert embedding_dot(input, weight, query, torch.tensor([0, 1])).tolist() == [16, 3, 6, 12]
    table = bagjit.nn.EmbeddingBag.from_pretrained(weight, include_last_offset=True)
    assert table.dot(input, query, torch.tensor([0, 1, 3])).tolist() == [16, 3, 6, 0]
    jagged = torch.nested.nested_tensor([input[:1], input[1:]], layout=torch.jagged)
    scores = table.dot(jagged, query)
    assert scores.shape == jagged.shape
    assert [own.tolist() for own in scores.unbind()] == [[16], [3, 6, 12]]


@pytest.mark.parametrize("every_row", [False, True])
@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_a_table_keeps_its_settings(options, every_row):
    theirs = nn.Embedding(9, 8, padding_idx=2, **options)
    nn.init.normal_(theirs.weight)  # the padding row too
    ours = bagjit.convert(copy.deepcopy(theirs))
    input = torch.arange(9).expand(4, 9) if every_row else torch.randint(9, (4, 5))
    query = torch.randn(4, 8)
    expected = (theirs(input.contiguous()) * query[:, None]).sum(-1)
    actual = ours.dot(None if every_row else input, query)
    (expected.sum() + actual.sum()).backward()
    torch.testing.assert_close((actual, ours.weight), (expected, theirs.weight))
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("format", ["int8", "int4", "int2", "int4_tbe", "fp8_e4m3"])
@pytest.mark.parametrize("pruned", [False, True])
def test_a_quantized_table_scores_its_values(format, pruned):
    row_map = torch.tensor([3, -1, 0, 8, 3, 1, 2], dtype=torch.int32) if pruned else None
    table = bagjit.nn.QuantizedEmbeddingBag.from_float(
        nn.EmbeddingBag(9, 40), format, row_map=row_map
    )
    weight = table.dequantize()
    if pruned:
        weight = weight[row_map] * (row_map >= 0)[:, None]
    for input in torch.randint(7, (3, 6)), None:
        query = torch.randn(3, 40, requires_grad=True)
        actual, expected = table.dot(input, query), gathered(input, weight, query)
        grads = [torch.autograd.grad(each.square().sum(), query) for each in (actual, expected)]
        torch.testing.assert_close((actual, grads[0]), (expected, grads[1]), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("hashed", [False, True])
def test_a_dynamic_table_admits_and_trains_as_its_lookups_do(hashed):
    tables = [bagjit.nn.DynamicEmbedding(24, 8, 5, hashed=hashed, seed=1) for _ in range(2)]
    optimizers = [bagjit.optim.Adagrad(table.parameters(), lr=0.1) for table in tables]
    for step in range(6):
        query = torch.randn(3, 8, requires_grad=True)
        calls = [torch.randint(10 * step, 10 * step + 20, (3, 4)) for _ in range(2)]
        calls[0][0, 0] = 5
        actual = torch.cat([tables[0].dot(ids, query) for ids in calls])
        expected = torch.cat([(tables[1](ids) * query[:, None]).sum(-1) for ids in calls])
        grads = []
        for scores, optimizer in zip((actual, expected), optimizers, strict=True):
            query.grad = None
            scores.sigmoid().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            grads.append(query.grad)
        torch.testing.assert_close((actual, grads[0]), (expected, grads[1]))
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


def test_every_row_of_a_dynamic_table_is_in_the_order_of_its_ids():
    table, query = bagjit.nn.DynamicEmbedding(50, 8), torch.randn(2, 8)
    table(torch.tensor([7 << 40, -3, 12]))
    ids = table.id_map.ids().expand(2, 3)
    expected = table.dot(ids, query)
    assert_same(table.dot(None, query), expected)
    table.dot(None, query).sum().backward()
    assert_same(table.weight.grad[:3], query.sum(0).expand(3, 8))
    with torch.no_grad():
        assert_same(table.dot(None, query), expected)
    quantized = bagjit.nn.QuantizedEmbedding.from_float(table)
    assert_same(quantized.dot(None, query), quantized.dot(ids, query))
    assert quantized.dot(torch.tensor([99]), query[0]).tolist() == [0]


class Towers(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.users = bagjit.nn.Embedding(7, 16, sparse=sparse)
        self.items = bagjit.nn.Embedding(30, 16, sparse=sparse, padding_idx=0)

    def forward(self, users, items):
        return self.items.dot(items, self.users(users))


def batch(size):
    return torch.randint(7, (size,)), torch.randint(30, (size, 5))


def test_a_fused_optimizer_gets_a_record_and_no_tensor_holds_the_rows():
    ours = Towers()
    theirs = copy.deepcopy(ours)
    optimizers = bagjit.optim.Adagrad(ours.parameters()), torch.optim.Adagrad(theirs.parameters())
    users, items = batch(50)
    with torch.profiler.profile(profile_memory=True) as profile:
        ours(users, items).tanh().sum().backward()
    assert (
        0 < max(event.self_cpu_memory_usage for event in profile.events()) < items.numel() * 16 * 4
    )
    assert type(ours.items.weight.grad) is not torch.Tensor
    gathered(items, theirs.items.weight, theirs.users(users), padding_idx=0).tanh().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", ["dense", "sparse", "recorded"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_training_has_the_eager_bits(kind, backend):
    torch.compiler.reset()
    eager = Towers(sparse=kind == "sparse")
    models = eager, copy.deepcopy(eager)
    rule = bagjit.optim.SGD if kind == "recorded" else torch.optim.SGD
    optimizers = [rule(model.parameters(), lr=0.1) for model in models]
    compiled = torch.compile(models[1], backend=backend, fullgraph=True, dynamic=True)
    for size in 4, 9:
        inputs, grad = batch(size), torch.randn(size, 5)
        for model, optimizer in zip((eager, compiled), optimizers, strict=True):
            optimizer.zero_grad()
            model(*inputs).backward(grad)
            optimizer.step()
        grads = [model.items.weight.grad for model in models]
        assert (type(grads[0]), grads[0].layout) == (type(grads[1]), grads[1].layout)
    assert_same(models[1].state_dict(), eager.state_dict())


@pytest.mark.parametrize("quantized", [False, True])
def test_an_exported_program_takes_any_batch_and_trains(quantized):
    class Both(Towers):
        def forward(self, users, items):
            return super().forward(users, items), self.items.dot(None, self.users(users))

    model = Both()
    if quantized:
        model.items = bagjit.nn.QuantizedEmbedding.from_float(model.items, "int4")
    size = {0: torch.export.Dim("size")}
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, batch(4), dynamic_shapes=(size, size)), file)
    program, inputs = torch.export.load(file).module(), batch(11)
    assert_same(program(*inputs), model(*inputs))
    for each in program, model:
        sum(scores.sum() for scores in each(*inputs)).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(program.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("form", ["fixed", "offsets", "every row"])
def test_what_the_kernels_cannot_run_goes_to_pytorch(form):
    input, offsets = torch.tensor([[0, 3, 3], [2, 1, 0]]), None
    if form != "fixed":
        input, offsets = (
            (input.flatten(), torch.tensor([0, 4, 5])) if form == "offsets" else (None, None)
        )
    weight, query = (torch.randn(rows, 3, dtype=FP64, requires_grad=True) for rows in (4, 2))

    def score(weight, query):
        return embedding_dot(input, weight, query, offsets, include_last_offset=True)

    assert "bagjit::pool_forward" in operators_run_by(lambda: score(weight, query))
    assert torch.autograd.gradgradcheck(score, (weight, query))
    expected = score(weight, query)
    torch.testing.assert_close(torch.vmap(score, (None, 0))(weight, query[None])[0], expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(score)(weight, query), expected)
    if offsets is None:
        assert embedding_dot(None, weight.to("meta"), query.to("meta")).shape == (2, 4)


def test_backward_refuses_a_table_that_changed_only_if_it_reads_it():
    table, input = bagjit.nn.Embedding(5, 4), torch.tensor([[1, 2]])
    fixed, trained = (table.dot(input, torch.ones(1, 4, requires_grad=on)) for on in (False, True))
    with torch.no_grad():
        table.weight.zero_()
    fixed.sum().backward()
    assert table.weight.grad.sum(1).tolist() == [0, 4, 4, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained.sum().backward()


@pytest.mark.parametrize(
    ("input", "shape", "offsets", "error", "message"),
    [
        ([[0, 1], [5, 2]], (2, 4), None, IndexError, r"indices\[2\] = 5"),
        ([0, 1, 2], (3, 4), [0, 2, 1], RuntimeError, r"offsets\[2\] = 1"),
        ([0, 1, 2], (2, 4), [0, 1, 3], ValueError, "a row for each of the 3 bags"),
        ([0, 1], (2, 4), None, ValueError, r"\[\.\.\., K\] and"),
        ([[0, 1]], (1, 3), None, ValueError, "must end in 4"),
        ([[0.0, 1.0]], (1, 4), None, RuntimeError, "indices"),
        (None, (1, 4), [0], ValueError, "offsets must be None"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(input, shape, offsets, error, message):
    table = bagjit.nn.Embedding(5, 4, max_norm=0.1)
    before = table.weight.clone()
    input, offsets = (each and torch.tensor(each) for each in (input, offsets))
    with pytest.raises(error, match=message):
        embedding_dot(input, before, torch.ones(shape), offsets)
    with pytest.raises(error, match=message):
        table.dot(input, torch.ones(shape), offsets)
    assert_same(table.weight, before)


def test_a_weight_that_a_hook_computes_is_refused():
    table = prune.random_unstructured(bagjit.nn.Embedding(5, 4), "weight", 0.5)
    with pytest.raises(RuntimeError, match="dot runs no hooks"):
        table.dot(None, torch.ones(4))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_one_converted_table_is_looked_up_and_scored_under_checkpointing(reentrant):
    theirs = nn.ModuleList([nn.Embedding(30, 16), nn.Embedding(30, 16)])
    ours = bagjit.convert(copy.deepcopy(theirs))
    optimizers = bagjit.optim.SGD(ours.parameters(), lr=1), torch.optim.SGD(theirs.parameters(), 1)
    for _ in range(3):
        users, items = batch(6)
        query = ours[0](users) + ours[1](users)
        if reentrant is None:
            scores = ours[0].dot(items, query)
        else:
            scores = checkpoint(ours[0].dot, items, query, use_reentrant=reentrant)
        expected = gathered(items, theirs[0].weight, theirs[0](users) + theirs[1](users))
        for own, optimizer in zip((scores, expected), optimizers, strict=True):
            optimizer.zero_grad()
            own.mean().backward()
            optimizer.step()
        assert ours[0].weight.grad.record.ordinary is None
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", ["quantized", "hashed", "mapped"])
def test_other_tables_compile(kind):
    torch.compiler.reset()
    table = bagjit.nn.DynamicEmbedding(40, 16, hashed=kind != "mapped")
    items, query = batch(4)[1], torch.randn(4, 16, requires_grad=True)
    table(items)
    if kind == "quantized":
        table = bagjit.nn.QuantizedEmbedding.from_float(table)

    def both():
        return torch.cat([table.dot(items, query), table.dot(None, query)], dim=1)

    outputs = both(), torch.compile(both, backend="aot_eager", fullgraph=kind != "mapped")()
    trained = [query, *table.parameters()]
    assert_same(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), trained) for each in outputs))


def test_a_bag_whose_weights_train_is_recorded_under_checkpointing_too():
    table = bagjit.nn.EmbeddingBag(30, 16, mode="sum")
    optimizer, before = bagjit.optim.AdamW(table.parameters()), table.weight.clone()
    weights = torch.ones(1, 2, requires_grad=True)
    checkpoint(table, torch.tensor([[3, 7]]), None, weights, use_reentrant=False).sum().backward()
    optimizer.step()
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [3, 7]
