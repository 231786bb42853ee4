"""torch.compile, torch.export and the registration of the operators."""

import copy
import gc
import io

import pytest
import torch
from support import BF16, assert_same, leaf, operators_run_by
from torch import nn

import bagjit
from bagjit._operations import _tickets
from bagjit._plan import MAX, MEAN, NO_POOLING, SUM, Feature, Form, Lookups, call_of

ops = torch.ops.bagjit


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # These caches would keep graphs that an older backward formula made.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def operator_calls():
    table, other, vector = (leaf(torch.randn(shape)) for shape in [(5, 4), (6, 4), (4,)])
    indices, offsets = torch.tensor([0, 4, 4, 1]), torch.tensor([0, 1, 4])

    def pool(tables, bags, weights, form, features):
        lookups = Lookups(indices, bags, weights, form, tuple(Feature(*own) for own in features))
        plan, tensors = call_of(tables, lookups, torch.float32, winners=True)
        return ops.pool, (tensors, plan)

    block = [table, other], [indices, offsets[[0, 1, 2, 2]]], 0, vector, None, 1e-5
    return {
        "weighted": pool([table], offsets, leaf(torch.rand(4)), Form.STARTS, [(0, SUM, 1)]),
        "no pooling": pool([table], None, None, Form.FIXED, [(0, NO_POOLING)]),
        "many": pool([table, other], offsets, None, Form.OFFSETS, [(1, MAX), (0, MEAN)]),
        "renorm": (ops.renorm_, (table.detach(), indices, None, Form.FIXED, 1.0, 2.0)),
        "norm": (ops.norm, (table, 1, 0, vector, leaf(vector), 1e-5)),
        "input block": (ops.input_block, (*block, [0, -1], [0, 0], [False, False], None)),
    }


@pytest.mark.parametrize("name", operator_calls())
def test_opcheck(name):
    operator, arguments = operator_calls()[name]
    torch.library.opcheck(operator.default, arguments)


class Everything(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag = bagjit.nn.EmbeddingBag(9, 8, mode="sum", padding_idx=0, **options)
        self.block = bagjit.nn.InputBlock(
            nn.Embedding(9, 8, **options), nn.Embedding(9, 8), norm=nn.LayerNorm(8)
        )
        tables = [nn.EmbeddingBag(9, 3, mode="max"), nn.EmbeddingBag(9, 5, **options)]
        self.collection = bagjit.nn.EmbeddingBagCollection(tables)
        self.quantized = bagjit.nn.QuantizedEmbeddingBag.from_float(self.bag, "int4")
        self.norm = bagjit.nn.RMSNorm(8)

    def forward(self, ids, weights):
        lengths = torch.ones_like(ids[:, :2]).flatten()
        return (
            self.norm(self.bag(ids, None, weights)),
            self.block(ids),
            self.collection(ids.flatten(), lengths=lengths),
            self.quantized(ids),
        )


def inputs(bags=4):
    return torch.randint(9, (bags, 3)), leaf(torch.rand(bags, 3))


def outputs_and_gradients(model, forward, ids, weights):
    torch.manual_seed(1)
    model.zero_grad()
    weights = leaf(weights)
    outputs = forward(ids, weights)
    torch.autograd.backward(outputs[:3], [torch.randn_like(output) for output in outputs[:3]])
    return outputs, weights.grad, {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("options", [{}, {"sparse": True}])
def test_compiled_model_gives_the_same_bits_at_any_batch_size(options):
    model = Everything(**options)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in inputs(4), inputs(7):
        assert_same(*(outputs_and_gradients(model, f, *batch) for f in (compiled, model)))


def test_inductor_trains_with_a_fused_optimizer():
    def trained(model, compile):
        torch.manual_seed(1)
        optimizer = bagjit.optim.Adam(model.parameters(), lr=0.1, weight_decay=0.1)
        forward = compile(model)
        for _ in range(3):
            outputs_and_gradients(model, forward, torch.randint(9, (2, 3)), torch.rand(2, 3))
            optimizer.step()
        assert type(model.bag.weight.grad) is not torch.Tensor
        return model.state_dict()

    model = Everything().to(BF16)
    assert_same(
        trained(copy.deepcopy(model), lambda m: torch.compile(m, fullgraph=True)),
        trained(model, lambda m: m),
    )


def test_compiled_table_records_only_when_its_gradient_is_asked_for():
    tables = [bagjit.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False) for _ in range(2)]
    optimizer = bagjit.optim.SGD([table.weight for table in tables], lr=1)
    scale = leaf(torch.tensor(1.0))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(table, ids):
        return (scale * table(ids)).sum() + table.weight[0].sum()

    for row, table in enumerate(tables, 1):
        torch.autograd.grad(loss(table, torch.tensor([row])), scale)
        assert table.weight.grad is None
        loss(table, torch.tensor([row])).backward()
    optimizer.step()
    assert [table.weight.flatten().tolist() for table in tables] == [[0, 0, 1], [0, 1, 0]]


def test_compiled_max_norm():
    module = bagjit.nn.EmbeddingBag(9, 8, max_norm=1.0)
    twin, (ids, _) = copy.deepcopy(module), inputs()
    assert_same(torch.compile(module, fullgraph=True, backend="aot_eager")(ids), twin(ids))
    assert_same(module.weight, twin.weight)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_saves_runs_and_trains(strict):
    model, saved = Everything(), io.BytesIO()
    bags = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, inputs(), dynamic_shapes=(bags, bags), strict=strict)
    torch.export.save(program, saved)
    loaded, batch = torch.export.load(io.BytesIO(saved.getvalue())).module(), inputs(7)
    assert_same(*(outputs_and_gradients(m, m, *batch) for m in (loaded, model)))
    assert "bagjit::pool" in operators_run_by(lambda: loaded(*batch))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_penalized", [False, True])
def test_a_compiled_tables_hooks_are_called_once_with_its_whole_gradient(sparse, is_penalized):
    table, late = bagjit.nn.Embedding(3, 1, sparse=sparse), []
    optimizer = (torch.optim if sparse else bagjit.optim).SGD(table.parameters())
    table.weight.register_hook(lambda gradient: gradient * gradient)
    table.weight.register_post_accumulate_grad_hook(lambda weight: late.append(weight.grad))
    compiled = torch.compile(lambda ids: 2 * table(ids).sum(), backend="aot_eager", fullgraph=True)
    for step in range(1, 4):
        loss = compiled(torch.tensor([1]))
        (loss + table.weight.sum() if is_penalized else loss).backward()
        expected = [[1], [9], [1]] if is_penalized else [[0], [4], [0]]
        assert table.weight.grad.to_dense().tolist() == expected
        assert len(late) == step
        optimizer.zero_grad()


def test_a_hook_after_a_compiled_tables_accumulator_runs_once():
    table, seen = bagjit.nn.Embedding(2, 1, sparse=True), []
    compiled = torch.compile(lambda ids: table(ids).sum(), backend="aot_eager")
    compiled(torch.tensor([0])).backward()
    accumulator = torch.autograd.graph.get_gradient_edge(table.weight).node
    accumulator.register_hook(lambda *_: seen.append(table.weight.grad.to_dense().tolist()))
    compiled(torch.tensor([1])).backward()
    assert seen == [[[1], [1]]]


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_backward_that_fails_leaves_no_gradient_or_hook_behind(has_hook):
    table, scale = bagjit.nn.Embedding(3, 1, sparse=True), torch.ones((), requires_grad=True)
    if has_hook:
        table.weight.register_hook(torch.square)
    compiled = torch.compile(lambda ids: table(ids).sum(), backend="aot_eager")
    loss = compiled(torch.tensor([1])) * scale
    loss.grad_fn.next_functions[0][0].register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    gc.collect()
    assert not _tickets._deferred
    assert len(table.weight._backward_hooks or ()) == has_hook


def test_a_compiled_table_refuses_a_hook_that_would_get_a_part_of_its_gradient():
    table = bagjit.nn.Embedding(3, 1, sparse=True)
    compiled = torch.compile(lambda ids: table(ids).sum(), backend="aot_eager")
    with torch.autograd.graph.register_multi_grad_hook([table.weight], print):
        loss = compiled(torch.tensor([1]))
        with pytest.raises(NotImplementedError, match="multi-grad hook"):
            loss.backward()
    table.weight.register_hook(torch.square)
    loss = compiled(torch.tensor([1])) + table.weight.sum()
    autograd = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with autograd, pytest.raises(NotImplementedError, match="compiled autograd"):
        loss.backward()
    assert table.weight.grad is None


@pytest.mark.parametrize("compiles_wrapper", [False, True])
def test_a_compiled_sparse_table_trains_under_data_parallel(compiles_wrapper, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        table = bagjit.nn.Embedding(3, 1, sparse=True)
        wrap, compile = (
            torch.nn.parallel.DistributedDataParallel,
            torch.compile(backend="aot_eager"),
        )
        model = compile(wrap(table)) if compiles_wrapper else wrap(compile(table))
        for step in 1, 2:
            model(torch.tensor([1, 1])).sum().backward()
            assert table.weight.grad.to_dense().tolist() == [[0], [2 * step], [0]]
    finally:
        torch.distributed.destroy_process_group()


def test_compiling_leaves_an_earlier_gradient_recorded():
    table = bagjit.nn.EmbeddingBag(5, 4, mode="sum")
    _optimizer = bagjit.optim.SGD(table.parameters())
    for forward in table, torch.compile(table, backend="aot_eager", fullgraph=True):
        forward(torch.tensor([[1]])).sum().backward()
    assert table.weight.grad.record.dense is None
    assert table.weight.grad.tolist()[1] == [2] * 4


def test_backward_inside_a_compiled_step_compiles_nothing_again():
    table = bagjit.nn.EmbeddingBag(5, 2, mode="sum", sparse=True)
    step = torch.compile(lambda ids: table(ids).sum().backward(), backend="aot_eager")
    step(torch.tensor([[1]]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(3):
            step(torch.tensor([[1]]))
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 4, 0, 0, 0]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_pass_that_would_miss_a_tables_gradient_is_refused(sparse):
    model = torch.nn.Sequential(bagjit.nn.EmbeddingBag(4, 2, sparse=sparse), torch.nn.Linear(2, 1))
    parameters, ids = list(model.parameters()), torch.tensor([[1]])
    optimizer = torch.optim.SGD(parameters) if sparse else bagjit.optim.SGD(parameters)
    compiled = torch.compile(model, backend="aot_eager")
    for named in parameters, parameters[:1]:
        with pytest.raises(NotImplementedError, match="plain backward"):
            compiled(ids).backward(inputs=named)
        with pytest.raises(NotImplementedError, match="plain backward"):
            torch.autograd.grad(compiled(ids), named, allow_unused=True)
    assert all(parameter.grad is None for parameter in parameters)
    compiled(ids).backward(inputs=parameters[1:])
    assert [parameter.grad is None for parameter in parameters] == [True, False, False]
    optimizer.step()
