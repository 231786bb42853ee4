"""Every public module, through every way that PyTorch captures a model.

A capture is replayed on other batch sizes and bag lengths. What each cell must do is read from the
manual's table.
"""

import copy
import functools
import io
import re

import pytest
import torch
import torch.distributed as dist
from support import ROOT, assert_same, leaf, random_bags
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune

import bagjit
from bagjit.nn import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    EmbeddingBag,
    EmbeddingBagCollection,
    InputBlock,
    QuantizedEmbeddingBag,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
ROWS, WIDTH = 9, 8
INPUTS = ["indices", "offsets", "weights", "ids", "x"]


def batch(bags, longest):
    """Two features of `bags` bags each, and `bags` sequences as ids and as vectors."""
    indices, offsets = random_bags(ROWS, 2 * bags, longest)
    ids = torch.randint(ROWS, (bags, longest))
    return indices, offsets, torch.rand(len(indices)), ids, torch.randn(bags, longest, WIDTH)


def awkward_batch():
    """Each feature starts and ends with an empty bag, and two lookups lie past the last offset."""
    indices = torch.tensor([2, 2, 1, 8, 2, 0, 5, 5, 7, 3])
    offsets = torch.tensor([0, 0, 2, 4, 4, 4, 5, 8, 8])
    return indices, offsets, torch.rand(10), *batch(4, 3)[3:]


def table(mode, **options):
    return nn.EmbeddingBag(ROWS, WIDTH, mode=mode, **options)


def quantized(mode, **options):
    return QuantizedEmbeddingBag.from_float(table(mode, **options), "int4")


def dynamic(mode, **options):
    return DynamicEmbeddingBag(ROWS, WIDTH, mode=mode, **options)


def with_random_parameters(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


class Bags(nn.Module):
    def __init__(self, make, padding_idx=None):
        super().__init__()
        self.sum = make("sum", include_last_offset=True, padding_idx=padding_idx)
        self.max = make("max", padding_idx=padding_idx)
        self.mean = make("mean", include_last_offset=True, padding_idx=padding_idx)

    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        return (
            self.sum(indices, offsets, weights),
            self.max(indices, offsets[:-1]),
            self.mean(indices, offsets[:-1]),
            self.mean(ids),
        )


class OfIds(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        return self.first(ids), self.second(ids[0])


class OfVectors(OfIds):
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        return self.first(x), self.second(x[0])


class Blocks(OfIds):
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        return self.first(ids), self.second(ids), self.second(ids, ids.flip(1), ids % 2)


class Collections(OfIds):
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        lengths = offsets[1:] - offsets[:-1]
        return self.first(indices, offsets), self.second(indices, None, weights, lengths=lengths)


class Layouts(OfIds):
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        starts, ends = offsets[:-1:2], offsets[::2].clamp(max=3)
        each = [indices, indices, ids, ids[:, 0]], [starts, ends, None, None]
        pairs = torch.stack([ids[:, 0], ids[:, 1]], 1)
        return self.first(*each, [weights, None, None, None]), self.second(pairs)


class Skipping(OfIds):
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor, ids: Tensor, x: Tensor):
        skipped = indices.new_zeros(())
        first = self.first(2 * indices - 3, offsets, weights, skipped=skipped)
        return first, self.second([ids + 4, ids[:, 0]]), skipped


class PlusFour(EmbeddingBag):
    def forward(self, input, offsets=None, per_sample_weights=None):
        return super().forward(input, offsets, per_sample_weights) + 4


def collections(first, second, make=lambda collection: collection):
    return Collections(*(make(EmbeddingBagCollection(tables)) for tables in (first, second)))


def plain_collections(**options):
    return collections([table("sum"), table("max")], [table("mean"), table("sum")], **options)


def customized_collections():
    hooked, pruned = table("sum"), prune.l1_unstructured(table("sum"), "weight", 0.5)
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    return collections([PlusFour(ROWS, WIDTH), hooked], [table("mean"), pruned])


def layouts():
    rows = nn.Embedding.from_pretrained(torch.randn(ROWS, WIDTH), padding_idx=2)
    first = table("sum"), table("max", include_last_offset=True), table("mean"), rows
    return Layouts(EmbeddingBagCollection(first), EmbeddingBagCollection([rows, table("sum")]))


def skipping():
    pairs = [table("sum"), table("mean")], [table("max"), nn.Embedding(ROWS, WIDTH)]
    return Skipping(*(EmbeddingBagCollection(pair, skip_bad_indices=True) for pair in pairs))


def blocks():
    def embeddings(count):
        return [nn.Embedding(ROWS, WIDTH) for _ in range(count)]

    norm = with_random_parameters(nn.LayerNorm(WIDTH))
    return Blocks(InputBlock(*embeddings(2)), InputBlock(*embeddings(3), norm))


def norms(cls):
    return with_random_parameters(OfVectors(cls(WIDTH), cls(WIDTH, 0.1, elementwise_affine=False)))


# By their rows in the manual.
MODELS = {
    "`EmbeddingBag`": lambda: bagjit.convert(Bags(table)),
    "with `padding_idx`": lambda: bagjit.convert(Bags(table, 2)),
    "`Embedding`": lambda: OfIds(*(bagjit.nn.Embedding(ROWS, WIDTH, pad) for pad in (None, 2))),
    "`LayerNorm`": lambda: norms(bagjit.nn.LayerNorm),
    "`RMSNorm`": lambda: norms(bagjit.nn.RMSNorm),
    "`InputBlock`": blocks,
    "`QuantizedEmbeddingBag`": lambda: Bags(quantized, 2),
    "`QuantizedEmbedding`": lambda: bagjit.quantize(MODELS["`Embedding`"](), "fp8_e4m3"),
    "`DynamicEmbeddingBag`": lambda: Bags(dynamic, 2),
    "`DynamicEmbedding`": lambda: OfIds(*(DynamicEmbedding(ROWS, WIDTH, pad) for pad in (None, 2))),
    "either with `hashed=True`": lambda: Bags(functools.partial(dynamic, hashed=True), 2),
    "`EmbeddingBagCollection`": plain_collections,
    "with a quantized table": lambda: collections(
        [quantized("max"), table("sum")], [table("mean"), quantized("sum")]
    ),
    "with a list of features, or [B, F]": layouts,
    "with `skip_bad_indices`": skipping,
    "with a hook or own `forward`": customized_collections,
    "`ShardedEmbeddingBagCollection`": lambda: plain_collections(
        make=bagjit.distributed.ShardedEmbeddingBagCollection
    ),
}


def dynamic_shapes(example):
    free = torch.export.Dim.DYNAMIC
    return tuple({0: free, 1: free} if tensor.ndim > 1 else {0: free} for tensor in example)


def compiled(model, example, backend="aot_eager"):
    whole = not any(
        hasattr(m, "plan") or hasattr(getattr(m, "id_map", None), "counts") for m in model.modules()
    )
    function = torch.compile(model, fullgraph=whole, dynamic=True, backend=backend)
    function(*example)
    return function


def exported(model, example, strict=False):
    program = torch.export.export(
        model, example, dynamic_shapes=dynamic_shapes(example), strict=strict
    )
    saved = io.BytesIO()
    torch.export.save(program, saved)
    return torch.export.load(io.BytesIO(saved.getvalue())).module()


def ahead_of_time(model, example):
    program = torch.export.export(model, example, dynamic_shapes=dynamic_shapes(example))
    package = torch._inductor.aoti_compile_and_package(program, package_path="model.pt2")
    return torch._inductor.aoti_load_package(package)


def reloaded(script):
    saved = io.BytesIO()
    torch.jit.save(script, saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def in_onnx(model, example, dynamo=True):
    from onnx_support import session_of

    shapes = dynamic_shapes(example)
    axes = {name: list(shape) for name, shape in zip(INPUTS, shapes, strict=True)}
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(model.eval(), example, "m.onnx", input_names=INPUTS, dynamo=dynamo, **options)
    session = session_of("m.onnx")

    def run(*inputs):
        feed = {i.name: inputs[INPUTS.index(i.name)].numpy() for i in session.get_inputs()}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


def way(column, capture, name=None, slow=False):
    return pytest.param(column, capture, id=name or column, marks=[pytest.mark.slow] * slow)


WAYS = [
    way("compile", compiled),
    way("compile", lambda *call: compiled(*call, backend="inductor"), "inductor", slow=True),
    way("export", exported),
    way("export", lambda *call: exported(*call, strict=True), "strict export", slow=True),
    way("AOTInductor", ahead_of_time, slow=True),
    way("script", lambda model, _: reloaded(torch.jit.script(model))),
    way("trace", lambda model, example: reloaded(torch.jit.trace(model, example))),
    way("fx", lambda model, _: torch.fx.symbolic_trace(model)),
    way("ONNX", in_onnx, slow=True),
    way("traced ONNX", lambda *call: in_onnx(*call, dynamo=False), slow=True),
]
# What a refusal says, by a word of its row.
NO_RAW_IDS = "raw ids cannot be scripted|no exported graph can hold an id map"
CAUSES = {
    "Dynamic": NO_RAW_IDS,
    "hashed": NO_RAW_IDS,
    "padding_idx": "embedding_bag with padding_idx",
    "RMSNorm": "aten::rms_norm' to ONNX",
    "Sharded": "ShardedEmbeddingBagCollection exchanges data",
}
NO_SCRIPT = r"torch\.jit\.script cannot compile the \w*EmbeddingBagCollection"


def manual():
    lines = re.search(r"^\| Module \|.*?\n\n", (ROOT / "docs/capture.md").read_text(), re.M | re.S)
    (_, *columns), _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in lines[0].split("\n")[:-2]
    )
    return {row: dict(zip(columns, cells, strict=True)) for row, *cells in rows}


def assert_replays(capture, model, example):
    captured = capture(model, example)
    for inputs in example, batch(5, 7), batch(2, 2), awkward_batch():
        torch.testing.assert_close(tuple(captured(*inputs)), model(*inputs))


@pytest.fixture(autouse=True)
def _fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_manual_has_every_module_and_way():
    public = {name: getattr(bagjit.nn, name) for name in bagjit.nn.__all__}
    public |= {name: getattr(bagjit.distributed, name) for name in bagjit.distributed.__all__}
    modules = [n for n, c in public.items() if isinstance(c, type) and issubclass(c, nn.Module)]
    assert {f"`{name}`" for name in modules} <= set(MODELS) == set(manual())
    for cells in manual().values():
        assert set(cells) == {way.values[0] for way in WAYS}
        assert set(cells.values()) <= {"yes", "refused"}


@pytest.mark.parametrize(("column", "capture"), WAYS)
@pytest.mark.parametrize("row", MODELS)
def test_gives_eagers_result_or_refuses(row, column, capture):
    if "Sharded" in row:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, example = MODELS[row](), batch(3, 4)
    if manual()[row][column] == "refused":
        causes = (CAUSES[word] for word in CAUSES if word in row)
        cause = next(causes) if column != "script" else f"{NO_SCRIPT}|{NO_RAW_IDS}"
        with pytest.raises(Exception, match=cause):
            capture(model, example)
        return
    assert_replays(capture, model, example)


def powers(**options):
    return EmbeddingBag.from_pretrained(2.0 ** torch.arange(5.0)[:, None], mode="sum", **options)


def test_traced_collection_takes_another_batch():
    example = torch.tensor([0, 1, 2]), torch.tensor([0, 1, 3])
    traced = torch.jit.trace(EmbeddingBagCollection([powers(), powers()]), example)
    assert traced(torch.arange(4), torch.arange(5)).tolist() == [[1, 4], [2, 8]]
    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        traced(torch.arange(3), torch.arange(4))


def test_traced_collection_leaves_out_lookups_past_the_last_offset():
    example = torch.arange(4), torch.tensor([0, 2])
    assert torch.jit.trace(EmbeddingBagCollection([powers()]), example)(*example).item() == 3


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_lookup_and_not_its_result(pre_dispatch):
    table = bagjit.nn.Embedding(9, 4)
    graph = make_fx(table, pre_dispatch=pre_dispatch)(torch.tensor([1]))
    assert graph(torch.tensor([5])).equal(table.weight[5:6])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_refuses_an_id_map(pre_dispatch):
    with pytest.raises(NotImplementedError, match="raw ids"):
        make_fx(bagjit.nn.DynamicEmbedding(9, 4).eval(), pre_dispatch=pre_dispatch)(
            torch.tensor([1])
        )


def test_a_collection_compiles_whole_after_one_with_an_id_map():
    ids = [torch.tensor([[1, 2]])] * 2
    for kind, is_whole in (bagjit.nn.DynamicEmbeddingBag, False), (bagjit.nn.EmbeddingBag, True):
        model = bagjit.nn.EmbeddingBagCollection([kind(9, 4), bagjit.nn.EmbeddingBag(9, 4)])
        assert torch.compile(model, backend="eager", fullgraph=is_whole)(ids).equal(model(ids))


def test_fx_keeps_the_optional_arguments_of_a_root_module():
    indices, offsets, weights, ids, _ = batch(3, 4)
    calls = [
        (plain_collections().second, [(indices, offsets), (indices, offsets, weights)]),
        (quantized("sum"), [(ids,), (indices, offsets[:-1], weights)]),
        (blocks().second, [(ids,), (ids, ids, ids % 2)]),
    ]
    for module, inputs in calls:
        graph = copy.deepcopy(torch.fx.symbolic_trace(module))
        torch.testing.assert_close([graph(*i) for i in inputs], [module(*i) for i in inputs])


@pytest.mark.parametrize(
    ("column", "capture"), [w for w in WAYS if w.id in ("compile", "export", "trace", "fx")]
)
def test_captured_collection_applies_max_norm(column, capture):
    def model():
        torch.manual_seed(1)
        return collections(*([table("sum", max_norm=1.0), table("mean")] for _ in range(2)))

    captured, inputs = capture(model(), batch(2, 2)), batch(5, 7)
    torch.testing.assert_close(captured(*inputs), model()(*inputs))


def test_compiled_lookup_gives_a_plain_tensor_a_sparse_gradient():
    weight = leaf(torch.ones(5, 1))
    lookup = torch.compile(bagjit.functional.embedding, fullgraph=True, backend="aot_eager")
    lookup(torch.tensor([4, 1, 4]), weight, sparse=True).sum().backward()
    assert weight.grad.is_sparse
    assert_same(weight.grad.to_dense().flatten(), torch.tensor([0.0, 1, 0, 0, 2]))


def test_compiler_takes_a_table_that_goes_back_to_pytorch():
    wide, ids = EmbeddingBag(2, 65_537), torch.tensor([[0, 1]])
    assert_same(torch.compile(wide, fullgraph=True, backend="eager")(ids), wide(ids))


def test_exported_operators_get_no_empty_list():
    """AOTInductor passes one as None."""
    program = torch.export.export(powers(), (torch.tensor([[0, 1]]),))
    (call,) = program.graph.find_nodes(op="call_function", target=torch.ops.bagjit.pool.default)
    assert [] not in call.args
