"""A quantized table's bytes never pass for floats, and never come apart from what they mean.

fixtures/quantized_v0_2_0/ holds what 0.2.0 saved of `saved_tables()`, and quantized_state_v4.pt
their state now.
"""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import TESTS, assert_same
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection, QuantizedEmbeddingBag
from bagjit.nn._quantized_layout import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:torch.distributed is")
IDS = torch.tensor([[0, 1, 4], [2, 2, 3]])
OLD = TESTS / "fixtures" / "quantized_v0_2_0"


def packed(size=1.0, format="fp8_e4m3", mode="mean", **options):
    rows = size * (torch.arange(40.0).view(5, 8) * 7 % 23 - 11) / 8
    module = nn.EmbeddingBag.from_pretrained(rows, mode=mode)
    return QuantizedEmbeddingBag.from_float(module, format, **options)


def saved_tables(size=1.0):
    row_map = torch.tensor([4, -1, 0, 0, 3], dtype=torch.int32)
    tables = packed(size), packed(size, "int4"), packed(size, "int8", row_map=row_map)
    return EmbeddingBagCollection(tables)


class Pair(nn.Module):
    def __init__(self, *arguments, **options):
        super().__init__()
        self.first, self.second = packed(*arguments, **options), packed(*arguments, **options)

    def forward(self, ids):
        return torch.cat([self.first(ids), self.second(ids)], 1)


def reloaded(program):
    torch.jit.save(program, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def compiled(model):
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    return model


CAPTURES = {
    "eager": lambda model: model,
    "compile": compiled,
    "script": torch.jit.script,
    "saved script": lambda model: reloaded(torch.jit.script(model)),
    "trace": lambda model: torch.jit.trace(model, IDS),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: torch.export.export(model, (IDS,)).module(),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True).module(),
    "fused": lambda model: bagjit.fuse_lookups(torch.export.export(model, (IDS,))).module(),
}


def overwrite(model, source):
    for key, own in model.state_dict().items():
        own.data.copy_(source.state_dict()[key])


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_program_follows_the_scale_of_its_state(capture):
    program = CAPTURES[capture](Pair())
    assert_same(program(IDS), Pair()(IDS))
    program.load_state_dict(Pair(2).state_dict())
    assert_same(program(IDS), 2 * Pair()(IDS))
    overwrite(program, other := Pair(scale=0.3))
    assert_same(program(IDS), other(IDS))


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_program_refuses_a_state_of_other_settings(capture):
    program = CAPTURES[capture](Pair())
    for other in {"format": "fp8_e5m2"}, {"mode": "sum"}, {"padding_idx": 1}:
        overwrite(program, Pair(**other))
        with pytest.raises(RuntimeError, match="another format, width, mode"):
            program(IDS)


def test_a_script_can_be_copied_frozen_and_run_in_inference_mode():
    script = torch.jit.script(Pair().eval())
    for program in script, copy.deepcopy(script), reloaded(torch.jit.freeze(script)):
        with torch.inference_mode():
            for _ in range(3):  # the executor optimizes after the first calls
                assert_same(program(IDS), Pair()(IDS))
    state = safetensors.torch.load(safetensors.torch.save(script.state_dict()))
    assert_same(state, Pair().state_dict())


def test_everything_that_reads_a_table_follows_its_tensors(tmp_path):
    model, other = EmbeddingBagCollection([packed()]), EmbeddingBagCollection([packed(4)])
    assert_same(torch.func.functional_call(model, other.state_dict(), ([IDS],)), other([IDS]))
    overwrite(model, other)
    assert model.tables[0].scale == other.tables[0].scale
    assert_same(model.tables[0].dequantize(), other.tables[0].dequantize())
    bagjit.serving.save(tmp_path / "model", model)
    for way in model, copy.deepcopy(model), bagjit.serving.load(tmp_path / "model"):
        assert_same(way([IDS]), other([IDS]))
    overwrite(model, EmbeddingBagCollection([packed(mode="max")]))
    with pytest.raises(RuntimeError, match="mode='max'"):
        bagjit.serving.save(tmp_path / "model", model)


def test_a_pruned_state_is_not_read_without_its_map():
    table, pruned = packed(format="int8"), saved_tables().tables[2]
    state = pruned.state_dict()
    del state["row_map"]
    with pytest.raises(RuntimeError, match="lacks its row_map"):
        table.load_state_dict(state, strict=False)
    overwrite(table, pruned)
    with pytest.raises(RuntimeError, match="row_map"):
        table(IDS)


def test_the_scale_outlasts_the_meta_device_and_inference_mode():
    assert packed(scale=0.5).to("meta").to_empty(device="cpu").scale == 0.5
    with torch.inference_mode():
        table = packed()
    table.scale *= 2
    assert_same(table(IDS), packed(2)(IDS))


@pytest.mark.parametrize("format", FORMATS)
def test_packed_and_float_states_do_not_load_into_each_other(format):
    for width in 4, 8, 16:
        floats = nn.EmbeddingBag(5, width)
        table, before = QuantizedEmbeddingBag.from_float(floats, format), copy.deepcopy(floats)
        state = safetensors.torch.load(safetensors.torch.save(table.state_dict()))
        with pytest.raises(RuntimeError, match="size mismatch"):
            floats.load_state_dict(state, strict=False)
        assert_same(floats.weight, before.weight)
        with pytest.raises(RuntimeError, match="must be packed rows"):
            table.load_state_dict(floats.state_dict(), strict=False)


def test_from_pretrained_refuses_packed_rows(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 9}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    bagjit.quantize(model, "fp8_e4m3").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.BertModel.from_pretrained(tmp_path)


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.positions, self.read = nn.Embedding(5, 8), read

    def forward(self, x):
        return self.read(x, self.positions.weight)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "read",
    [
        lambda x, weight: x + weight[:3, :8].flatten(1)[:, :1],
        lambda x, weight: x.add_(weight.data[0, 0]),
        lambda x, weight: weight.float(),
        lambda x, weight: weight * 0.5,
        lambda x, weight: torch.as_tensor(weight, dtype=x.dtype),
        lambda x, weight: x + weight.flatten().max(0).values,
        lambda x, weight: x * weight.sum(),
        lambda x, weight: torch.cat([x.flatten(), weight.flatten()]),
        lambda x, weight: nn.functional.embedding(IDS, weight.flatten(1)).to(x.dtype),
        lambda x, weight: weight.detach().cpu().numpy(),
    ],
)
def test_a_model_cannot_compute_with_the_bytes(read, format):
    model = bagjit.quantize(Reader(read), {"positions": format})
    with pytest.raises(RuntimeError, match="packed bytes"):
        model(torch.ones(3, 8))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(5, 3)

    def forward(self, x):
        return x.float() + self.positions.weight[:2]


@pytest.mark.parametrize("capture", CAPTURES)
def test_nor_can_its_capture(capture):
    model = bagjit.quantize(Positions(), "fp8_e4m3")
    with pytest.raises(Exception, match=r"packed bytes|TorchScript interpreter"):
        CAPTURES[capture](model)(IDS)


@pytest.mark.parametrize("capture", ["compile", "export"])
def test_a_capture_may_ask_for_the_weights_device(capture):
    class Moves(Pair):
        def forward(self, ids):
            return self.first(ids.to(self.first.weight.device) % self.first.weight.size(0))

    assert_same(CAPTURES[capture](Moves())(IDS), packed()(IDS))


def test_the_bytes_can_be_asked_for_copied_and_replaced():
    table, other = packed(format="int8"), packed(2, "int8")
    plain = table.weight.view(torch.uint8)
    assert (type(plain), plain.data_ptr()) == (torch.Tensor, table.weight.data_ptr())
    assert_same(pickle.loads(pickle.dumps(table.weight)), plain)
    assert_same(torch.ops.quantized.embedding_bag_byte_unpack(table.weight), table.dequantize())
    table.weight.data = other.weight.clone()
    assert_same(table(IDS), other(IDS))
    with pytest.raises(TypeError, match="must be packed rows"):
        table.weight = nn.Parameter(torch.ones(5, 16))


def test_a_subclass_may_have_a_buffer_named_id_map():
    class Mapped(QuantizedEmbeddingBag):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.register_buffer("id_map", torch.arange(5).flip(0))

        def forward(self, ids):
            return super().forward(self.id_map[ids])

    table = Mapped(5, 8, "fp8_e4m3")
    table.load_state_dict(packed().state_dict() | {"id_map": table.id_map})
    assert_same(table(IDS), packed()(4 - IDS))


def test_a_hook_never_reads_our_scale_for_its_own():
    module = nn.EmbeddingBag(5, 8)
    module.scale = 2
    module.register_forward_hook(lambda module, _, output: output * module.scale)
    with pytest.raises(ValueError, match="attribute 'scale'"):
        QuantizedEmbeddingBag.from_float(module, "fp8_e4m3")


def test_the_state_is_the_newest_fixture():
    assert_same(saved_tables().state_dict(), torch.load(TESTS / "fixtures/quantized_state_v4.pt"))


def tied_tables(size):
    first, second = nn.EmbeddingBag.from_pretrained(torch.full((5, 8), size)), nn.Embedding(5, 8)
    second.weight = first.weight
    return bagjit.quantize(nn.ModuleList([first, second]), "fp8_e4m3")


@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("loaded", [0, 1, "safetensors"])
def test_tied_tables_all_take_the_scale_of_rows_that_are_loaded_once(loaded, prepare, tmp_path):
    model, saved, apart = prepare(tied_tables(1.0)), tied_tables(2.0), tied_tables(1.0)
    if loaded == "safetensors":
        safetensors.torch.save_model(saved, tmp_path / "model")
        safetensors.torch.load_model(model, tmp_path / "model")
    else:
        model[loaded].load_state_dict(saved[loaded].state_dict())
    assert [table(IDS).unique().item() for table in (*model, *apart)] == [2, 2, 1, 1]


def test_an_assigned_weight_brings_its_scale():
    table, other = packed(1.0), packed(4.0)
    table.weight = other.weight
    assert_same(table(IDS), other(IDS))


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w.data, lambda w: w[1:]])
def test_bytes_are_not_copied_without_their_scale(part):
    table, other = packed(1.0), packed(4.0)
    with pytest.raises(RuntimeError, match="format or scale"):
        part(table.weight).copy_(part(other.weight))
    assert_same(table(IDS), packed(1.0)(IDS))
    alike = packed(1.0)
    part(table.weight).copy_(part(alike.weight))


def test_no_float_is_written_as_a_byte():
    table = packed()
    with pytest.raises(RuntimeError, match="packed bytes"):
        nn.init.constant_(table.weight, 1.5)
    assert_same(table(IDS), packed()(IDS))


def test_what_0_2_0_saved_gives_the_same_bits(tmp_path):
    old = torch.load(OLD / "saved.pt", weights_only=False)
    loaded, read, restored = saved_tables(8), saved_tables(8), saved_tables(8)
    loaded.load_state_dict(old["state"])
    dcp.save(old["state"], checkpoint_id=tmp_path)
    state = {key: t.squeeze(2) if t.ndim == 3 else t for key, t in read.state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path)
    read.load_state_dict(state)
    bagjit.distributed.load(OLD, restored)
    for model in old["module"], loaded, read, restored:
        assert_same(model([IDS] * 3), old["output"])
        assert_same(model.state_dict(), saved_tables().state_dict())
    assert_same(old["sharded"]([IDS] * 2), old["output"][:, :16])
