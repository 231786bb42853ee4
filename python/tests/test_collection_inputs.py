"""A collection's layouts of input, its Embeddings and its skipping of bad indices.

A call runs whole in C++ or goes through the operators. Each test takes both ways, with gradients
and without.
"""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from support import BF16, FP32, MODES, assert_same, leaf, random_bags
from torch import nn

import bagjit
from bagjit.nn import Embedding, EmbeddingBag, EmbeddingBagCollection, QuantizedEmbeddingBag

ROWS = 9


@pytest.fixture(params=["inference", "training", "inference by operators", "training by operators"])
def trains(request, monkeypatch):
    if "operators" in request.param:
        monkeypatch.setattr(bagjit._C, "pool", lambda *arguments: None)
    with torch.set_grad_enabled("training" in request.param):
        yield torch.is_grad_enabled()


def powers(cls=EmbeddingBag, **options):
    return cls.from_pretrained(2.0 ** torch.arange(5.0)[:, None], freeze=False, **options)


def tensors(*lists):
    return [None if values is None else torch.tensor(values) for values in lists]


def random_table(draw, dtype):
    options = {"padding_idx": draw.choice([None, 2]), "freeze": False}
    weight = torch.randn(ROWS, draw.choice([1, 8, 20]), dtype=dtype)
    if (mode := draw.choice([*MODES, None])) is None:
        return Embedding.from_pretrained(weight, sparse=draw.random() < 0.5, **options)
    last = draw.random() < 0.5
    return EmbeddingBag.from_pretrained(weight, mode=mode, include_last_offset=last, **options)


def random_call(draw, table, samples, index_type):
    """What the table itself would be called with."""
    if isinstance(table, Embedding):
        return torch.randint(ROWS, (samples,), dtype=index_type), None, None
    indices, offsets = (t.to(index_type) for t in random_bags(ROWS, samples))
    if draw.random() < 0.3:
        indices, offsets = torch.randint(ROWS, (3, samples), dtype=index_type).t(), None
    elif table.include_last_offset:  # with lookups that belong to no bag
        indices = torch.cat([indices, indices.new_full((draw.randrange(3),), 99)])
    else:
        offsets = offsets[:-1]
    weighted = table.mode == "sum" and draw.random() < 0.5
    return indices, offsets, leaf(torch.randn(indices.shape)) if weighted else None


def gradients(output, inputs):
    grad = torch.linspace(-1, 1, output.numel(), dtype=output.dtype).view(output.shape)
    found = torch.autograd.grad(output, inputs, grad, allow_unused=True)
    return [None if g is None else g.to_dense() for g in found]


@pytest.mark.parametrize("seed", range(30))
def test_a_tensor_for_each_feature_matches_the_tables_one_by_one(seed, trains):
    draw = random.Random(seed)
    dtype, samples = draw.choice([FP32, BF16]), draw.choice([0, 1, 2, 70])
    tables = [random_table(draw, dtype) for _ in range(draw.randint(1, 5))]
    types = [torch.int32, torch.int64][: draw.randint(1, 2)]
    calls = [random_call(draw, table, samples, draw.choice(types)) for table in tables]
    indices, offsets, weights = zip(*calls, strict=True)
    found = EmbeddingBagCollection(tables)(
        indices, offsets, weights if any(w is not None for w in weights) else None
    )
    pairs = zip(tables, calls, strict=True)
    expected = torch.cat([t(c[0]) if isinstance(t, Embedding) else t(*c) for t, c in pairs], 1)
    assert_same(found, expected)
    if trains:
        inputs = [table.weight for table in tables] + [w for w in weights if w is not None]
        assert_same(gradients(found, inputs), gradients(expected, inputs))


@pytest.mark.parametrize("index_type", [torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("samples", [0, 1, 130])
def test_a_matrix_has_one_index_for_each_sample_and_feature(samples, index_type, trains):
    quantized = QuantizedEmbeddingBag.from_float(nn.EmbeddingBag(ROWS, 8, mode="sum"))
    tables = [nn.Embedding(ROWS, 3), quantized, nn.EmbeddingBag(ROWS, 2, mode="max")]
    module = EmbeddingBagCollection(tables, [0, 1, 2, 0])
    wide = torch.randint(ROWS, (samples, 8), dtype=index_type)
    for ids in wide[:, ::2], wide[:, :4].contiguous(), wide[:, 4:].t().contiguous().t():
        flat = ids.t().flatten(), torch.arange(4 * samples + 1)
        weights = torch.randn(samples, 4)
        assert_same(module(ids), module(*flat))
        assert_same(module(ids, None, weights), module(*flat, weights.t().flatten()))
        assert_same(module(ids)[:, :3], tables[0](ids[:, 0].long()))


def test_lengths_for_each_feature(trains):
    module = EmbeddingBagCollection([powers(mode="sum"), powers(Embedding)], [0, 1, 1])
    indices = tensors([0, 1, 2, 99], [3, 4], [1, 0])
    output = module(indices, lengths=tensors([2, 1], [0, 2], None))
    assert output.tolist() == [[3, 0, 2], [4, 24, 1]]


@pytest.mark.parametrize("way", ["plain", "hooked", "create_graph", "compiled", "fused"])
def test_an_embeddings_padding_row_is_read_and_gets_no_gradient(way):
    tables = [powers(nn.Embedding, padding_idx=2), powers(mode="sum", padding_idx=2)]
    module, ids = EmbeddingBagCollection(tables), torch.tensor([[2, 2], [1, 1]])
    with torch.no_grad():
        assert module(ids).tolist() == [[4, 0], [2, 2]]
    (gradient,) = torch.autograd.grad(module(ids).sum(), tables[0].weight)
    assert gradient.flatten().tolist() == [0, 1, 0, 0, 0]
    if way == "hooked":
        tables[0].register_forward_hook(lambda *_: None)
    optimizer = (bagjit if way == "fused" else torch).optim.SGD(module.parameters(), lr=1)
    if way == "compiled":
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    weights = leaf(torch.ones(2, 2))
    output = module(ids, None, weights)
    assert output.tolist() == [[4, 0], [2, 2]]
    inputs = [weights, *(table.weight for table in tables)]
    if way == "create_graph":
        found = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        for tensor, gradient in zip(inputs, found, strict=True):
            tensor.grad = gradient.detach()
    else:
        output.sum().backward()
    optimizer.step()
    assert weights.grad.tolist() == [[4, 0], [2, 2]]
    assert [table.weight.flatten().tolist() for table in tables] == [[1, 1, 4, 8, 16]] * 2


BAD_CALLS = {
    "indices has 1 entries: must have 2": [tensors([0])],
    "offsets has 1 entries": [tensors([0], [0]), tensors([0])],
    "offsets is a Tensor: must be a list": [tensors([0], [0]), torch.tensor([0])],
    "offsets is a list: must be a tensor": [torch.tensor([0]), tensors([0], [0])],
    "feature 1 has 2 bags: must have 1": [tensors([0], [0, 1])],
    r"indices\[1\] has 3 dimensions": [tensors([0], [[[0]]])],
    r"indices\[1\] is None: must be a tensor": [tensors([0], None)],
    r"offsets\[0\]: its bags": [tensors([0, 1], [0, 1]), tensors([0, 3], [0, 1])],
    r"offsets\[1\]: its bags must start": [tensors([0, 1], [0, 1]), tensors([0, 1], [1, 1])],
    "must be integers": [tensors([0], [True])],
    r"must be \[B, 2\]": [torch.zeros(2, 3, dtype=int)],
    "give either offsets or lengths": [torch.zeros(2, dtype=int)],
    "only supported for mode='sum'": [tensors([0], [0]), None, tensors(None, [1.0])],
    "per_sample_weights has shape": [tensors([0], [0]), None, tensors([1.0, 2.0], None)],
    "= 5": [tensors([0], [5])],
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_refuses_bad_input(message, trains):
    module = EmbeddingBagCollection([powers(mode="sum"), powers(mode="mean")])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        module(*BAD_CALLS[message])


def test_compiled_collection_refuses_offsets_that_reach_into_the_next_feature():
    module = EmbeddingBagCollection([powers(include_last_offset=True), powers()])
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="lengths"):
        compiled(tensors([0, 1], [2, 3]), tensors([0, 3], [0]))


def skipping(*modes, **options):
    tables = [powers(mode=mode, **options) for mode in modes]
    return EmbeddingBagCollection(tables, skip_bad_indices=True)


@pytest.mark.parametrize("way", ["plain", "hooked", "compiled", "copied", "sharded"])
def test_skips_and_counts_bad_indices(way, trains):
    module = skipping("sum", "mean", "max")
    if way == "hooked":
        module.tables[1].register_forward_hook(lambda *_: None)
    if way == "sharded":
        if torch.__version__ < "2.14":
            pytest.skip("sharding needs PyTorch 2.14")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        module = bagjit.distributed.ShardedEmbeddingBagCollection(module)
    run = module = copy.deepcopy(module) if way == "copied" else module
    if way == "compiled":
        torch.compiler.reset()
        run = torch.compile(module, fullgraph=True, backend="aot_eager")
    indices = torch.tensor([0, 5, 1, -1, 1, 2**40, 3, 4, 7, 2, 9, 99])
    offsets, skipped = torch.tensor([0, 3, 4, 7, 8, 9, 11]), torch.tensor(10)
    weights, before = torch.arange(1.0, 13), indices.clone()
    try:
        output = run(indices, offsets, weights, skipped=skipped)
        assert (output.tolist(), skipped.item()) == ([[7, 5, 0], [0, 16, 4]], 15)
        assert_same(indices, before)
        if trains:
            output.sum().backward()
            found = [table.weight.grad.to_dense().flatten().tolist() for table in module.tables]
            assert found == [[1, 3, 0, 0, 0], [0, 0.5, 0, 0.5, 1], [0, 0, 1, 0, 0]]
        if way != "compiled":
            assert run(torch.tensor([[5, 1, -3]]), skipped=skipped).tolist() == [[0, 2, 0]]
            assert run(tensors([[5, 0]], [1], [-3])).tolist() == [[1, 2, 0]]
            assert skipped == 17
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.mark.parametrize("offsets", [[0, 2, 1], [1, 1, 2], [0, 1, 4], [0, -1, 2]])
def test_skipping_still_refuses_bad_offsets(offsets, trains):
    skipped = torch.tensor(0)
    with pytest.raises(RuntimeError, match="offsets"):
        skipping("sum")(torch.tensor([0, 9, 9]), torch.tensor(offsets), skipped=skipped)
    assert skipped == 0


def test_max_norm_passes_over_skipped_indices():
    assert skipping("sum", max_norm=3.0)(tensors([[4, 5]])).item() == pytest.approx(3)


def test_refuses_a_counter_that_it_would_not_fill(trains):
    ids = torch.tensor([[0]])
    with pytest.raises(ValueError, match="skip_bad_indices=False"):
        EmbeddingBagCollection([powers()])(ids, skipped=torch.tensor(0))
    with pytest.raises(TypeError, match="int64"):
        skipping("sum")(ids, skipped=torch.tensor(0.0))


@pytest.mark.parametrize("grad_mode", [False, True])
def test_every_layout_runs_whole_in_cpp(grad_mode, monkeypatch):
    class Mine(nn.Embedding):
        pass

    quantized = QuantizedEmbeddingBag.from_float(powers(), "int8_tbe")
    module = EmbeddingBagCollection([powers(Mine), powers(nn.EmbeddingBag), quantized])
    module.requires_grad_(grad_mode)
    monkeypatch.setattr(module, "_flat", None)
    ids = torch.tensor([[0, 1, 2], [3, 4, 0]])
    outputs = [module(ids), module(ids.unbind(1)), module(ids.t().flatten(), torch.arange(7))]
    outputs.append(module(ids.unbind(1), lengths=[torch.ones(2, dtype=int)] * 3))
    assert [output.tolist() for output in outputs] == [[[1, 2, 4], [8, 16, 1]]] * 4
    if grad_mode:
        sum(outputs).sum().backward()
        found = [table.weight.grad.flatten().tolist() for table in module.tables[:2]]
        assert found == [[4, 0, 0, 4, 0], [0, 4, 0, 0, 4]]
