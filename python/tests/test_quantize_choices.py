"""Which tables `quantize` packs, what it reports, and gradients that pass a packed table."""

import copy

import pytest
import torch
from support import TESTS, assert_same, random_bags
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection, QuantizedEmbedding, QuantizedEmbeddingBag
from bagjit.nn._quantized_layout import FORMATS


def tables_of(widths, dtype=torch.float32):
    return nn.ModuleList(nn.Embedding(6, width, dtype=dtype) for width in widths)


@pytest.mark.filterwarnings("ignore:.*cannot pack")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_format_for_all_packs_just_the_tables_that_it_shrinks(format, dtype, tmp_path):
    model = tables_of(range(1, 13), dtype)
    version = bagjit.serving.save(tmp_path / "model", model, format)
    for before, after in zip(model, bagjit.quantize(copy.deepcopy(model), format), strict=True):
        try:
            size = QuantizedEmbedding.from_float(before, format).weight.nbytes
        except RuntimeError:
            size = before.weight.nbytes
        assert after.weight.nbytes == min(size, before.weight.nbytes)
        assert isinstance(after, QuantizedEmbedding) == (size < before.weight.nbytes)
    assert bagjit.serving.save(tmp_path / "model", bagjit.quantize(model, format)) == version


def test_a_format_for_one_table_is_honoured_or_named():
    assert bagjit.quantize(tables_of([1]), {"0": "int8"})[0].format == "int8"
    assert bagjit.quantize(tables_of([1]), lambda *_: "int8")[0].format == "int8"
    with pytest.raises(RuntimeError, match=r"table '0': .*width"):
        bagjit.quantize(tables_of([1]), {"0": "int4"})
    with pytest.warns(UserWarning, match="0 stays as it is: int4 cannot pack"):
        assert bagjit.quantize(tables_of([9, 8]), "int4")[1].format == "int4"


def test_a_function_continues_the_narrow_tables_that_0_2_0_packed(tmp_path):
    """0.2.0 saved the fixture from `tables_of([1, 16])`, with the format "int8"."""
    old = torch.load(TESTS / "fixtures" / "narrow_int8_v0_2_0.pt")
    quantized = bagjit.quantize(tables_of([1, 16]), lambda path, table: "int8")
    quantized.load_state_dict(old["state"])
    assert_same([table(torch.arange(6)) for table in quantized], old["rows"])

    model = tables_of([1, 16])
    model.load_state_dict(old["floats"])
    exporter = bagjit.serving.Exporter(model, lambda path, table: "int8")
    exporter.save(tmp_path / "model")
    assert f"{exporter.version:x}" == old["version"]


def test_the_report_counts_lost_rows():
    rows, reports = torch.full((50, 8), 0.01), []
    rows[0, 0], rows[1] = 1e4, 0
    for format in "fp8_e4m3", "int8":
        bagjit.quantize(nn.Embedding.from_pretrained(rows), format, report=reports.append)
    assert [report.rows_lost for report in reports] == [48, 0]
    assert ["rows lost: 48" in str(report) for report in reports] == [True, False]


def weights_gradient(model, *arguments):
    weights = arguments[-1].clone().requires_grad_()
    output = model(*arguments[:-1], weights)
    (output * torch.arange(output.numel()).view_as(output).cos()).sum().backward()
    return output, weights.grad


def packed_and_dequantized(model, format):
    packed = bagjit.quantize(copy.deepcopy(model), format)
    for name, table in packed.named_modules():
        if hasattr(table, "dequantize"):
            model.get_submodule(name).weight.data = table.dequantize()
    return packed, bagjit.convert(model)


@pytest.mark.parametrize("format", ["int8", "int4_tbe", "fp8_e4m3"])
def test_sample_weights_get_their_gradient_over_packed_tables(format):
    tables = [
        nn.EmbeddingBag(9, 8, mode="sum", padding_idx=2),
        nn.EmbeddingBag(9, 4, mode="max"),
        nn.Embedding(9, 12, padding_idx=1),
        bagjit.nn.DynamicEmbeddingBag(7, 8, mode="sum", hashed=True, padding_idx=3),
        nn.EmbeddingBag(9, 3, mode="sum"),
    ]
    formats = {f"tables.{position}": format for position in range(4)}
    packed, floats = packed_and_dequantized(EmbeddingBagCollection(tables), formats)
    for _ in range(5):
        indices, offsets = random_bags(9, 5 * 4)
        call = torch.cat([indices, indices[:2]]), offsets, torch.randn(len(indices) + 2)
        torch.testing.assert_close(weights_gradient(packed, *call), weights_gradient(floats, *call))
    torch.testing.assert_close(packed.tables[4].weight.grad, floats.tables[4].weight.grad)


@pytest.mark.parametrize("way", ["eager", "compiled", "fused"])
def test_so_they_do_over_one_table(way):
    table = nn.EmbeddingBag(9, 8, mode="sum", padding_idx=2)
    packed, floats = packed_and_dequantized(table, "fp8_e4m3")
    call = torch.randint(9, (6, 3)), None, torch.randn(6, 3)
    if way == "compiled":
        packed = torch.compile(packed, backend="aot_eager", fullgraph=True)
    elif way == "fused":
        packed = bagjit.fuse_lookups(torch.export.export(packed, call)).module()
    torch.testing.assert_close(weights_gradient(packed, *call), weights_gradient(floats, *call))


def test_and_over_a_sharded_table():
    packed = EmbeddingBagCollection([bagjit.quantize(nn.EmbeddingBag(9, 8, mode="sum"), "fp8_tbe")])
    indices, offsets = random_bags(9)
    call = indices, offsets, torch.randn(len(indices))
    sharded = bagjit.distributed.shard(copy.deepcopy(packed))
    assert_same(weights_gradient(sharded, *call), weights_gradient(packed, *call))


@pytest.mark.parametrize("width", [1, 7, 40, 300])
def test_a_collection_sums_the_rows_that_an_int8_embedding_returns(width):
    rows = QuantizedEmbedding.from_float(nn.Embedding(30, width))
    bags = QuantizedEmbeddingBag.from_packed(rows.weight, mode="sum")
    floats = bagjit.nn.Embedding.from_pretrained(rows(torch.arange(30)))
    for others in [], [bags]:
        indices, offsets = random_bags(30, 12)
        ours, expected = (EmbeddingBagCollection([own, *others]) for own in (rows, floats))
        for weights in None, torch.randn(len(indices)):
            assert_same(ours(indices, offsets, weights), expected(indices, offsets, weights))
            with torch.profiler.profile():  # through the operator
                assert_same(ours(indices, offsets, weights), expected(indices, offsets, weights))
