"""`bagjit.quantize`, FP8 tables and QuantizedEmbedding."""

import copy

import pytest
import torch
from support import BF16, ROOT, TESTS, assert_same
from torch import nn

import bagjit
from bagjit.nn import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    EmbeddingBagCollection,
    QuantizedEmbedding,
    QuantizedEmbeddingBag,
)

FLOAT8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
CODES = torch.arange(256, dtype=torch.uint8).view(16, 16)


@pytest.mark.parametrize("format", FLOAT8)
@pytest.mark.parametrize("scale", [1, 0.3])
def test_every_fp8_code_is_pytorchs(format, scale):
    table = QuantizedEmbedding.from_packed(CODES, format, scale=scale)
    expected = CODES.view(FLOAT8[format]).float() * scale
    assert_same(table(torch.arange(16)), expected)
    assert_same(table.dequantize(), expected)
    assert table.weight.data_ptr() == CODES.data_ptr()


def test_fbgemms_variant_has_480_in_place_of_nan():
    expected = CODES.view(torch.float8_e4m3fn).float().flatten()
    expected[[127, 255]] = torch.tensor([480.0, -480.0])
    assert_same(QuantizedEmbedding.from_packed(CODES, "fp8_tbe").dequantize().flatten(), expected)


@pytest.mark.parametrize("format", FLOAT8)
def test_fp8_rounds_as_pytorch_does_under_the_least_scale(format):
    source = nn.EmbeddingBag.from_pretrained(torch.randn(50, 20) / 100)
    table = QuantizedEmbeddingBag.from_float(source, format)
    largest = torch.finfo(FLOAT8[format]).max
    assert largest / 2 < source.weight.abs().max() / table.scale <= largest
    codes = (source.weight / table.scale).to(FLOAT8[format]).view(torch.uint8)
    assert_same(table.weight, codes[..., None])
    with pytest.raises(RuntimeError, match="row 0"):
        QuantizedEmbeddingBag.from_float(source, format, scale=2.0**-40)


def test_the_scale_reaches_every_way_of_calling():
    ids = torch.tensor([[0, 1], [2, 2]])
    table = QuantizedEmbeddingBag.from_packed(CODES[:3].clone(), "fp8_e4m3", mode="sum")
    collection, plain = EmbeddingBagCollection([table]), table(ids)
    compiled = torch.compile(table, backend="aot_eager", fullgraph=True)
    for table.scale in 1.0, 0.5, 4.0:
        loaded = QuantizedEmbeddingBag(3, 16, "fp8_e4m3", scale=8)
        loaded.load_state_dict(table.state_dict())
        fused = bagjit.fuse_lookups(torch.export.export(table, (ids,))).module()
        for way in table, loaded, compiled, fused, torch.jit.script(table), copy.deepcopy(table):
            assert_same(way(ids), plain * table.scale)
        assert_same(collection([ids]), plain * table.scale)


@pytest.mark.parametrize(("format", "scale"), [("int8", 2), ("fp8_e4m3", 0), ("fp8_tbe", 1e38)])
def test_a_bad_scale_is_named(format, scale):
    with pytest.raises(ValueError, match="scale = "):
        QuantizedEmbeddingBag(2, 4, format, scale=scale)


def test_the_saved_forms_of_version_3_load():
    saved = torch.load(TESTS / "fixtures/quantized_state_v3.pt", weights_only=False)
    rebuilt = QuantizedEmbedding(3, 4, "fp8_e4m3")
    rebuilt.load_state_dict(saved["state"])
    for table in rebuilt, saved["module"]:
        assert_same(table(torch.arange(3)), saved["rows"])
        assert table.padding_idx == 1


def test_pooled_and_unpooled_states_do_not_mix():
    bags, rows = QuantizedEmbeddingBag(2, 4, mode="sum"), QuantizedEmbedding(2, 4)
    with pytest.raises(RuntimeError, match="mode"):
        rows.load_state_dict(bags.state_dict())
    with pytest.raises(RuntimeError, match="mode"):
        QuantizedEmbeddingBag(2, 4).load_state_dict(rows.state_dict())


@pytest.mark.parametrize(
    "source",
    [
        lambda: nn.EmbeddingBag(6, 4),
        lambda: QuantizedEmbeddingBag(7, 4, "fp8_e4m3", mode="max", scale=4),
        lambda: QuantizedEmbeddingBag(7, 4, "fp8_e4m3", row_map=torch.zeros(9, dtype=torch.int32)),
    ],
)
def test_a_state_that_does_not_fit_leaves_the_table(source):
    table, ids = QuantizedEmbeddingBag.from_packed(CODES[:6, :4].clone(), "fp8_e4m3"), torch.eye(2)
    before = copy.deepcopy(table)
    with pytest.raises(RuntimeError, match=r"size mismatch|saved as torch.float32"):
        table.load_state_dict(source().state_dict())
    assert_same(table.state_dict(), before.state_dict())
    assert_same(table(ids.long()), before(ids.long()))


def test_a_users_own_scale_and_id_map_stay_theirs():
    source, ids = nn.EmbeddingBag(6, 4, padding_idx=1), torch.tensor([[1, 2]])
    expected = QuantizedEmbeddingBag.from_float(source)(ids)
    source.scale, source.id_map = 2, {"film": 2}
    source.register_forward_hook(lambda module, _, output: output * module.scale)
    table = QuantizedEmbeddingBag.from_float(source)
    table.load_state_dict(table.state_dict())
    assert_same(table(ids), expected * 2)
    assert table.id_map == {"film": 2}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8, padding_idx=1)
        self.tags = bagjit.nn.EmbeddingBag(20, 8, mode="sum")
        self.tags.weight = self.words.weight
        self.again = self.words
        self.block = bagjit.nn.InputBlock(nn.Embedding(20, 8), nn.Embedding(3, 8))
        tables = nn.EmbeddingBag(20, 4, mode="max"), self.words, DynamicEmbeddingBag(9, 4)
        self.sparse = EmbeddingBagCollection(tables)
        self.users = DynamicEmbedding(9, 4, padding_idx=2)

    def forward(self, ids):
        outputs = (
            self.again(ids),
            self.tags(ids),
            self.block(ids),
            self.sparse(ids),
            self.users(ids),
        )
        return torch.cat([output.flatten(1) for output in outputs], 1)


@pytest.mark.parametrize("format", ["int8", "int4_tbe", "int2", "fp8_e4m3", "fp8_e5m2", "fp8_tbe"])
def test_every_table_is_replaced_and_ties_stay(format):
    model, ids = Model(), torch.randint(20, (6, 3))
    model(ids[:3])
    original, reports = copy.deepcopy(model.eval()), []
    assert bagjit.quantize(model, format, report=reports.append) is model
    assert not list(model.parameters())
    assert model.again is model.words is model.sparse.tables[1]
    assert model.tags.weight is model.words.weight
    assert len(reports) == 6
    for report in reports:
        weight, table = original.get_submodule(report.name).weight, model.get_submodule(report.name)
        errors = table.dequantize() - weight
        assert report.relative_error == pytest.approx((errors.norm() / weight.norm()).item(), 1e-4)
        assert report.max_error == pytest.approx(errors.abs().max().item(), 1e-4)
        assert (report.bytes_before, report.bytes_after) == (weight.nbytes, table.weight.nbytes)
        weight.detach().copy_(table.dequantize())
    torch.testing.assert_close(model.train()(ids), original(ids))

    fresh = bagjit.quantize(Model(), format)
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh(ids), model(ids))


def test_formats_by_name_or_by_function():
    model = bagjit.quantize(Model(), {"tags": "int4", "tables.0": "fp8_e4m3", "users": None})
    formats = {
        name: table.format for name, table in model.named_modules() if hasattr(table, "format")
    }
    assert formats == {"words": "int4", "tags": "int4", "sparse.tables.0": "fp8_e4m3"}
    model = bagjit.quantize(Model(), lambda _, table: "int8" if len(table.weight) > 9 else None)
    assert (model.words.format, type(model.users)) == ("int8", DynamicEmbedding)
    assert bagjit.quantize(nn.Embedding(4, 4, dtype=BF16))(torch.tensor(1)).dtype == BF16


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ({"words": "int8", "tags": "int4"}, "share a weight"),
        ({"wrods": "int8"}, "the key 'wrods'"),
        ({"words": "int8", "again": "int4"}, "names words twice"),
        (torch.int8, "must be a name"),
        ("int3", "table 'words': format = 'int3'"),
        ("int8", "table 'users': .*row 0"),
    ],
)
def test_after_an_error_nothing_has_changed(format, message):
    model = Model()
    model.users.weight.detach()[0] = torch.nan
    before = list(model.modules())
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        bagjit.quantize(model, format)
    assert list(model.modules()) == before


def test_a_report_that_fails_replaces_nothing():
    model = Model()
    with pytest.raises(TypeError):
        bagjit.quantize(model, report=True)
    assert type(model.words) is nn.Embedding


def test_a_table_that_was_compiled_by_itself_is_replaced():
    table, ids = nn.Embedding(5, 4), torch.arange(5)
    expected, compiled = bagjit.quantize(table)(ids), torch.compile(table, backend="eager")
    assert_same(bagjit.quantize(compiled)(ids), expected)
    assert_same(bagjit.quantize(nn.Sequential(compiled), {"0": "int8"})(ids), expected)


def test_a_tie_outlasts_a_load_that_assigns():
    model = Model()
    model.load_state_dict(model.state_dict(), assign=True)
    bagjit.quantize(model)
    assert model.tags.weight is model.words.weight


def test_a_table_that_needs_its_floats_is_left_with_a_warning():
    model = nn.Sequential(
        nn.Embedding(5, 4), nn.Linear(4, 5), nn.Embedding(5, 4), nn.Embedding(5, 4)
    )
    model[1].weight = model[0].weight
    model[2].forward = lambda ids: ids
    with pytest.warns(UserWarning, match="shares its weight with 1|has its own forward") as caught:
        bagjit.quantize(model)
    assert len(caught) == 2
    assert [type(table) for table in model[2:]] == [nn.Embedding, QuantizedEmbedding]
    assert model[1].weight is model[0].weight
    with pytest.raises(ValueError, match="0 shares its weight"):
        bagjit.quantize(model, {"0": "int8"})


def test_a_real_word_table_moves_the_outputs_little(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import hf_quantize

    try:
        model, tokenizer = hf_quantize.load(hf_quantize.DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    text = (ROOT / "LICENSE").read_text()
    results = hf_quantize.compare(model, tokenizer, text, ["int8", "fp8_e4m3", "int2"])
    assert 1 > results["int8"].cosine > results["fp8_e4m3"].cosine > 0.999 > results["int2"].cosine
