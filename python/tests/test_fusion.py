"""Independent lookups become one call in a compiled or exported graph."""

import copy
import io
import random
from collections import Counter

import pytest
import torch
from functorch.compile import make_boxed_func
from sibling_models import CASES, ROWS, Model, build, columns, draw, embeddings, side_by_side
from support import BF16, FP32, assert_same, operators_run_by, run_python
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphPass

import bagjit
from bagjit._compile import inductor
from bagjit._pytorch import _torch_private

FORWARD = "pool", "pool_forward"
BACKWARD = ("pool_backward",)
# Inductor takes seconds for each C++ loop of its own, so most tests run our pass without it.
BACKENDS = ["pass alone", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="pass alone", graphs=None, **options):
    def fuse(module, inputs):
        custom_backend_passes["cpu"](module)
        module.graph.lint()
        module.recompile()
        if graphs is not None:
            graphs.append(module.graph)
        return make_boxed_func(module)

    if backend == "pass alone":
        backend = aot_autograd(fw_compiler=fuse, keep_inference_input_mutations=True)
    return torch.compile(model, backend=backend, **({"fullgraph": True} | options))


def calls_in(function, names):
    calls = Counter(operators_run_by(function))
    return sum(calls[f"bagjit::{name}"] for name in names)


def cats_in(graph):
    return sum(
        n.target in (torch.ops.aten.cat.default, torch.ops.aten.stack.default) for n in graph.nodes
    )


def backward(outputs):
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(o.shape, generator=generator).to(o.dtype) for o in outputs]
    torch.autograd.backward(outputs, gradients)


def assert_same_outputs(actual, expected):
    assert_same(actual, expected)
    assert [output.is_contiguous() for output in actual] == [o.is_contiguous() for o in expected]
    memory = [output.untyped_storage().data_ptr() for output in actual if output.numel()]
    assert len(set(memory)) == len(memory)


def assert_same_gradients(model, reference):
    for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert type(own.grad) is type(theirs.grad)
        if own.grad is not None:
            assert own.grad.layout == theirs.grad.layout
            assert_same(own.grad.to_dense(), theirs.grad.to_dense())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_inference_at_any_batch_size(name, backend):
    model, graphs = build(name), []
    fused = compiled(model, backend, graphs, dynamic=True)
    with torch.no_grad():
        fused(draw(5))
        with torch.compiler.set_stance("fail_on_recompile"):
            for ids in draw(4), draw(700):
                assert_same_outputs(fused(ids), model(ids))
        watched = []  # under the profiler, a call goes through the dispatcher
        assert calls_in(lambda: watched.extend(fused(ids)), FORWARD) == CASES[name].forward_calls
        assert_same_outputs(tuple(watched), model(ids))
    assert all(cats_in(graph) == CASES[name].cats for graph in graphs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["dense", "sparse", "recorded"])
@pytest.mark.parametrize("name", CASES)
def test_training(name, kind, backend):
    model, reference = (build(name, kind == "sparse") for _ in range(2))
    optimizers = [
        bagjit.optim.SGD([p for p in each.parameters() if p.dtype != torch.float64], lr=0.5)
        for each in ((model, reference) if kind == "recorded" else ())
    ]
    fused, ids = compiled(model, backend), draw(9)
    for _ in range(2):
        outputs, expected = fused(ids), reference(ids)
        assert_same_outputs(outputs, expected)
        calls = Counter(operators_run_by(lambda outputs=outputs: backward(outputs)))
        backward(expected)
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad(), reference.zero_grad()
    assert_same(model.state_dict(), reference.state_dict())
    assert calls["bagjit::defer"] == (kind != "dense")
    has_both = kind == "sparse" and name == "weighted and max"  # max's gradient is dense
    assert kind == "recorded" or calls["bagjit::pool_backward"] == 1 + has_both


@pytest.mark.parametrize("name", CASES)
def test_an_exported_program(name):
    model, sparse = build(name, name == "dlrm"), name == "dlrm"
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(build(name, sparse), (draw(5),), dynamic_shapes=shapes)
    assert bagjit.fuse_lookups(program) is program
    assert cats_in(program.graph) == CASES[name].cats
    fused, ids = program.module(), draw(8)
    assert calls_in(lambda: fused(ids), FORWARD) in (
        CASES[name].forward_calls,
        2 * CASES[name].forward_calls,  # the profiler may see it above autograd and below
    )
    outputs, expected = fused(ids), model(ids)
    assert_same_outputs(outputs, expected)
    calls = calls_in(lambda: backward(outputs), BACKWARD)
    assert calls == CASES[name].forward_calls
    backward(expected)
    assert_same_gradients(fused, model)


def test_a_fused_program_is_saved_and_compiled():
    model, ids, file = build("deepfm"), draw(5), io.BytesIO()
    torch.export.save(bagjit.fuse_lookups(torch.export.export(model, (ids,))), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same(loaded(ids), model(ids))
    outputs = compiled(loaded)(ids)
    assert calls_in(lambda: backward(outputs), BACKWARD) == 1
    backward(model(ids))
    assert_same_gradients(loaded, model)


def test_the_sample_weights_of_a_fused_program_get_their_gradient():
    def function(tables, weights):
        return (torch.cat([table(ids, None, weights) for table in tables], 1),)

    ids, gradients = draw(4), []
    model = Model([bagjit.nn.EmbeddingBag(ROWS, 3, mode="sum") for _ in range(3)], function)
    program = bagjit.fuse_lookups(torch.export.export(model, (torch.rand(4, 6),)))
    for each in model, program.module():
        weights = torch.ones(4, 6, requires_grad=True)
        backward(each(weights))
        gradients.append(weights.grad)
    assert_same(*gradients)
    with pytest.raises(NotImplementedError, match=r"without bagjit\.fuse_lookups"):
        torch.autograd.grad(each(weights)[0].sum(), weights, create_graph=True)


def test_what_cannot_be_fused_is_refused():
    model = build("stacked")
    with pytest.raises(TypeError, match="program is a Model"):
        bagjit.fuse_lookups(model)
    program = torch.export.export(model, (draw(3),), preserve_module_call_signature=("tables.0",))
    with pytest.raises(ValueError, match="preserve_module_call_signature"):
        bagjit.fuse_lookups(program)


def between_lookups(tables, ids):
    before = tables[0](ids[:, 0])
    tables[0].weight[1:].mul_(2)
    return torch.cat([before, tables[0](ids[:, 0]), tables[1](ids[:, 1])], 1), before


CHANGES = {
    "max_norm": (lambda: embeddings(4, 4, 4, max_norm=0.5)(False), side_by_side, 1),
    "tied max_norm": (lambda: embeddings(4, max_norm=0.5)(False) * 2, side_by_side, 2),
    "in place": (lambda: embeddings(4, 4)(False), between_lookups, 2),
}


@pytest.mark.parametrize("backend", [*BACKENDS, "export"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_table_that_changes_between_lookups(name, backend):
    tables, function, calls = CHANGES[name]
    model, ids = Model(tables(), function).requires_grad_(False), draw(4)
    reference = copy.deepcopy(model)
    if backend == "export":
        fused = bagjit.fuse_lookups(torch.export.export(model, (ids,))).module()
    else:
        fused = compiled(model, backend)
    assert_same(fused(ids), reference(ids))
    assert_same(list(model.parameters()), list(reference.parameters()))
    if backend != "export":
        assert calls_in(lambda: fused(ids), FORWARD) == calls


def test_each_side_of_a_graph_break_is_one_call():
    def function(tables, ids):
        first = side_by_side(tables[:2], ids)
        torch._dynamo.graph_break()
        return *first, torch.cat([tables[2](ids[:, 2]), tables[3](ids[:, 3])], 1)

    model, ids = Model(embeddings(2, 3, 4, 5)(True), function), draw(4)
    reference, fused = copy.deepcopy(model), compiled(model, fullgraph=False)
    backward(fused(ids)), backward(reference(ids))
    assert_same_gradients(model, reference)
    assert calls_in(lambda: fused(ids), FORWARD) == 2


def test_one_graph_follows_its_tables_and_copies_their_bits():
    first, second = (Model(embeddings(2, 3)(False), side_by_side) for _ in range(2))
    second.tables[0].weight.data[:] = torch.tensor([-0.0, 1e-42])
    run, ids = compiled(lambda model, ids: model(ids)[0]), draw(4)
    with torch.no_grad():
        for model in first, second, first, second:
            assert torch.equal(run(model, ids).view(torch.int32), model(ids)[0].view(torch.int32))
            first.tables[1].weight.data = torch.randn(ROWS, 3)


@pytest.mark.parametrize("function", [side_by_side, columns])
def test_a_bad_index_names_its_lookup(function):
    tables = [bagjit.nn.Embedding(ROWS + extra, 4) for extra in range(3)]
    fused, ids = compiled(Model(tables, function)), draw(4)
    ids[3, 1] = 12
    message = (
        r"lookup 1 of the graph, in a table of 12 x 4: indices\[3\] = 12: must be in \[0, 12\)"
    )
    with pytest.raises(IndexError, match=message):
        fused(ids)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    rng = random.Random(seed)
    tables = [
        rng.choice([bagjit.nn.Embedding, bagjit.nn.EmbeddingBag])(
            ROWS, rng.choice([1, 4, 17]), dtype=rng.choice([FP32, FP32, BF16])
        )
        for _ in range(4)
    ]
    steps = [(rng.randrange(4), rng.randrange(6), rng.random() < 0.2) for _ in range(8)]
    joined = [rng.choices(range(8), k=3), sorted(rng.sample(range(8), 6)), list(range(8))]

    def function(tables, ids):
        rows = []
        for table, column, depends in steps:
            own = rows[-1][:, :1].gt(0).long() if depends and rows else ids[:, column, None]
            rows.append(tables[table](own).flatten(1))
        return tuple(torch.cat([rows[at] for at in chosen], 1) for chosen in joined)

    model, ids = Model(tables, function).requires_grad_(False), draw(rng.choice([0, 1, 70]))
    assert_same_outputs(compiled(model)(ids), model(ids))
    program = bagjit.fuse_lookups(torch.export.export(model, (ids,)))
    assert_same_outputs(program.module()(ids), model(ids))


@pytest.mark.parametrize("operator", FORWARD)
def test_a_saved_plan_of_version_2_runs(operator):
    """Column 1 of the indices in one table, beside the mean of each row's pair in another."""
    plan = (
        "2 3 2 0 0 1 0 2 0 0 -1 0 0 0 0 0 -1 -1 -1 0 1 1 -1 0 0 0 0 0 -1 -1 -1 1 "
        "2 2 1 1 1 -1 -1 0 -1 -1 3 2 -1 0 -1 -1 -1 0 -1 -1 3 0"
    )
    tables = torch.tensor([[1.0], [2.0]]), torch.tensor([[10.0], [30.0]])
    ids = torch.tensor([[0, 1], [0, 0]])
    (output,) = getattr(torch.ops.bagjit, operator).default([*tables, ids], plan)
    assert output.tolist() == [[2, 20], [1, 10]]


@pytest.mark.parametrize(
    "plan", ["", "3 0", "1 1 0 -1 0", "2 1 1 0 0", "2 1 1 0 0 9", "2 1 1 0 0 1 0 1 5"]
)
def test_a_plan_of_another_version_is_refused(plan):
    with pytest.raises(RuntimeError, match="capture the model again"):
        torch.ops.bagjit.pool([torch.zeros(1)], plan)


class CountingPass(CustomGraphPass):
    def __init__(self):
        self.seen = []

    def __call__(self, graph):
        self.seen.append(sum(node.target is torch.ops.bagjit.pool.default for node in graph.nodes))

    def uuid(self):
        return "counting"


def test_inductor_fuses_beside_a_users_pass_and_its_caches_know_our_version(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, ids, theirs = Model(embeddings(2, 3, 4)(True), side_by_side), draw(4), CountingPass()

    def step():
        torch.compiler.reset()
        fused = torch.compile(model, options={"post_grad_custom_post_pass": theirs})
        with torch.no_grad():
            assert_same(fused(ids), model(ids))
            assert operators_run_by(lambda: fused(ids)) == ["bagjit::pool_forward"]

    step(), step()
    assert theirs.seen == [3]
    monkeypatch.setattr(inductor, "_fingerprint", lambda: "another version")
    step()
    assert theirs.seen == [3, 3]
    assert config.post_grad_custom_post_pass is None


def test_another_librarys_pass_for_the_cpu_still_runs(monkeypatch):
    class Theirs(list):
        __call__ = list.append
        uuid = list.__len__

    monkeypatch.setitem(custom_backend_passes, "cpu", theirs := Theirs())
    inductor.install()
    key = custom_backend_passes["cpu"].uuid()
    with torch.no_grad():
        compiled(build("stacked"))(draw(3))
    assert len(theirs) == 1
    assert custom_backend_passes["cpu"].uuid() != key


def test_this_pytorch_has_inductors_private_names():
    _torch_private.inductor_device_passes()
    assert not _torch_private.missing


def test_importing_bagjit_leaves_the_compiler_unloaded():
    code = "import sys, bagjit; print({'torch._inductor', 'torch._dynamo'} & set(sys.modules))"
    assert run_python("-c", code).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("name", ["dlrm", "deepfm", "quantized"])
def test_aot_inductor(name, fuses_first, tmp_path):
    model, shapes = build(name), ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (draw(5),), dynamic_shapes=shapes)
    program = bagjit.fuse_lookups(program) if fuses_first else program
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    loaded, ids = torch._inductor.aoti_load_package(path), draw(9)
    assert_same(tuple(loaded(ids)), model(ids))
    assert operators_run_by(lambda: loaded(ids)) == ["bagjit::pool_forward"]
