import copy
import pickle

import pytest
import torch
from support import BF16, FP16, MODES, assert_rounded_once, assert_same, random_bags
from torch import nn

from bagjit.nn import QuantizedEmbeddingBag

PYTORCH_NAMES = {"int8": "byte", "int4": "4bit", "int2": "2bit"}
FORMATS = [name + layout for name in PYTORCH_NAMES for layout in ("", "_tbe")]


def pytorch_operator(format, action):
    return getattr(torch.ops.quantized, f"embedding_bag_{PYTORCH_NAMES[format]}_{action}")


def quantized(table, format, **options):
    module = nn.EmbeddingBag.from_pretrained(table, **options)
    return QuantizedEmbeddingBag.from_float(module, format)


def rows_of(kind, format, width):
    random = torch.randn(300, width)
    if kind == "random":
        return random * 10 ** torch.empty(300, 1).uniform_(-3, 3)
    if kind == "constant":
        return torch.cat([random[:, :1], torch.zeros(1, 1)]).repeat(1, width)
    if kind == "halfway":
        return torch.randint(0, 511, (300, width)) / 2
    if kind == "tiny":
        return random * 10 ** torch.linspace(-44, -4, 300)[:, None]
    return random.clamp(-3, 3) * (5e37 if format == "int8" else 2e4)


@pytest.mark.parametrize("format", PYTORCH_NAMES)
@pytest.mark.parametrize("kind", ["random", "constant", "halfway", "tiny", "huge"])
@pytest.mark.parametrize("width", [4, 12, 64, 100, 1028])
def test_bytes_equal_pytorchs_prepack(format, kind, width):
    table = rows_of(kind, format, width)
    assert_same(quantized(table, format).weight, pytorch_operator(format, "prepack")(table))


@pytest.mark.parametrize("format", PYTORCH_NAMES)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_16_bit_tables_pack_as_their_values_do(format, dtype):
    table = torch.randn(50, 24).to(dtype)
    assert_same(quantized(table, format).weight, pytorch_operator(format, "prepack")(table.float()))


@pytest.mark.parametrize("format", PYTORCH_NAMES)
def test_pytorchs_packed_weights_are_used_as_they_are(format):
    packed = pytorch_operator(format, "prepack")(torch.randn(20, 16))
    module = QuantizedEmbeddingBag.from_packed(packed, format, mode="sum")
    indices, offsets = random_bags(20)
    expected = pytorch_operator(format, "rowwise_offsets")(packed, indices, offsets[:-1])
    assert (module.weight.data_ptr(), module.embedding_dim) == (packed.data_ptr(), 16)
    torch.testing.assert_close(module(indices, offsets[:-1]), expected)
    torch.testing.assert_close(module.dequantize(), pytorch_operator(format, "unpack")(packed))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("format", "suffix"), [("int8", ""), ("int4", "_4bit")])
def test_loads_the_state_of_pytorchs_quantized_module(format, suffix):
    table = nn.EmbeddingBag(20, 16, mode="sum", include_last_offset=True)
    table.qconfig = getattr(torch.ao.quantization, "float_qparams_weight_only_qconfig" + suffix)
    theirs = torch.ao.nn.quantized.EmbeddingBag.from_float(table)
    ours = QuantizedEmbeddingBag(20, 16, format, mode="sum", include_last_offset=True)
    nn.Sequential(ours).load_state_dict(nn.Sequential(theirs).state_dict())
    batch = random_bags(20)
    torch.testing.assert_close(ours(*batch), theirs(*batch))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_pools_the_dequantized_table(format, mode, dtype):
    options = {"mode": mode, "padding_idx": -2, "include_last_offset": True}
    module = quantized(torch.randn(20, 36), format, **options)
    module.output_dtype = dtype
    exact = nn.EmbeddingBag.from_pretrained(module.dequantize().double(), **options)
    indices, offsets = random_bags(20)
    weights = torch.rand(len(indices)) if mode == "sum" else None
    output = module(indices, offsets, weights)
    assert output.dtype == dtype
    expected = exact(indices, offsets, None if weights is None else weights.double())
    assert_rounded_once(output, expected, terms=20)


def test_pruned_rows_read_as_zeros():
    packed = quantized(torch.tensor([[2.0] * 4, [6.0] * 4]), "int8").weight
    row_map = torch.tensor([1, -1, 0, 7], dtype=torch.int32)
    module = QuantizedEmbeddingBag.from_packed(packed, row_map=row_map)
    assert module(torch.tensor([[0, 1], [2, 0]]))[:, 0].tolist() == [3, 4]
    with pytest.raises(IndexError, match="row_map"):
        module(torch.tensor([[3]]))


def test_padded_rows_and_copies():
    module = quantized(torch.randn(5, 6), "int4_tbe")
    padded = nn.functional.pad(module.weight, (0, 9), value=255)
    fresh = QuantizedEmbeddingBag(5, 6, "int4_tbe")
    fresh.load_state_dict(module.state_dict())
    twins = [fresh, copy.deepcopy(module).half().float(), pickle.loads(pickle.dumps(module))]
    indices = torch.tensor([[0, 4], [2, 2]])
    for twin in [*twins, QuantizedEmbeddingBag.from_packed(padded, "int4_tbe", 6)]:
        assert_same(twin(indices), module(indices))


def test_output_has_the_float_modules_type():
    assert quantized(torch.ones(2, 4, dtype=BF16), "int8")(torch.tensor([[0]])).dtype == BF16


# Version 1 of the state: one row of 4-bit codes, with a scale and a bias of 1.
STATE_V1 = {
    "weight": torch.tensor([[0x10, 0x42, 0xF4, 0x00, 0x3C, 0x00, 0x3C]], dtype=torch.uint8),
    "layout": torch.tensor([1, 5, 6]),
}


@pytest.mark.parametrize("state", [STATE_V1, {"weight": STATE_V1["weight"]}])
def test_saved_state_and_bare_bytes_load(state):
    module = QuantizedEmbeddingBag(1, 6, "int4", mode="sum")
    module.load_state_dict(state)
    assert module.dequantize().tolist() == [[1, 2, 3, 5, 5, 16]]
    assert_same(dict(module.state_dict()), STATE_V1 | {"layout": torch.tensor([2, 5, 6])})


@pytest.mark.parametrize(
    ("width", "format", "version"), [(6, "int4_tbe", 1), (12, "int2", 1), (6, "int4", 5)]
)
def test_state_of_another_layout_with_the_same_row_size_is_refused(width, format, version):
    module = QuantizedEmbeddingBag(1, width, format)
    with pytest.raises(RuntimeError, match=f"saved as int4 of width 6, state version {version}"):
        module.load_state_dict(STATE_V1 | {"layout": torch.tensor([version, 5, 6])})
    assert not module.weight.any()


def test_bad_arguments():
    with pytest.raises(ValueError, match="format = 'int3'"):
        QuantizedEmbeddingBag(5, 4, "int3")
    with pytest.raises(RuntimeError, match="width"):
        quantized(torch.ones(5, 3), "int4")
    with pytest.raises(ValueError, match="must be 2-D and uint8"):
        QuantizedEmbeddingBag.from_packed(torch.ones(5, 12))
    with pytest.raises(ValueError, match="rows of 7 bytes: int8 needs 8"):
        QuantizedEmbeddingBag.from_packed(torch.zeros(5, 7, dtype=torch.uint8))
