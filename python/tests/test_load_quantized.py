"""A quantized model is built on the meta device, and takes the saved tensors as its own."""

import pytest
import safetensors.torch
import torch
from support import assert_same

import bagjit


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(50, 32, padding_idx=3)
        self.bags = torch.nn.EmbeddingBag(50, 32, mode="max")
        self.bags.weight = self.words.weight
        self.users = bagjit.nn.DynamicEmbedding(20, 32)
        self.first, self.second = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.rand(32), persistent=False)

    def forward(self, ids):
        rows = (self.words(ids) + self.users(ids * 10**12)).sum(1) + self.bags(ids)
        return self.second(self.first(rows + self.shift))


IDS = torch.tensor([[1, 3, 49], [7, 7, 2]])


def saved_and_empty(format="int8"):
    model = Model()
    model(IDS)
    model = bagjit.quantize(model, format).eval()
    with torch.device("meta"):
        return model, bagjit.quantize(Model(), format).eval()


@pytest.mark.parametrize("format", ["int8", "int4_tbe", "int2", "fp8_e4m3"])
def test_it_has_the_saved_outputs_and_memory(format, tmp_path):
    model, empty = saved_and_empty(format)
    assert empty.words.weight.is_meta
    torch.save(model.state_dict() | dict(model.named_buffers()), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    assert bagjit.load_quantized(empty, state) is empty
    assert_same(empty(IDS), model(IDS))
    assert empty.first.weight is empty.second.weight
    for name in "words", "bags", "users", "first":
        assert getattr(empty, name).weight.data_ptr() == state[f"{name}.weight"].data_ptr()
    assert "shift" not in empty.state_dict()


def test_tied_weights_may_be_saved_once(tmp_path):
    model, empty = saved_and_empty("fp8_e5m2")
    safetensors.torch.save_model(model, tmp_path / "state")
    state = safetensors.torch.load_file(tmp_path / "state")
    assert len(state) == len(model.state_dict()) - 2
    with pytest.raises(ValueError, match="shift is on the meta device"):
        bagjit.load_quantized(empty, state)
    assert empty.first.weight.is_meta
    assert_same(bagjit.load_quantized(empty, state | {"shift": model.shift})(IDS), model(IDS))


def test_floats_take_the_types_of_the_model():
    model, empty = saved_and_empty()
    bagjit.load_quantized(empty.bfloat16(), model.state_dict() | {"shift": model.shift})
    assert_same(empty(IDS), model.bfloat16()(IDS))


def test_another_format_is_refused():
    model, _ = saved_and_empty("int4")
    state = model.state_dict() | {"shift": model.shift}
    with pytest.raises(RuntimeError, match="saved as int4"):
        bagjit.load_quantized(saved_and_empty("int8")[1], state)
    with torch.device("meta"):
        floats = Model().requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"mismatch for words\.weight"):
        bagjit.load_quantized(floats, state)


def test_a_table_with_no_values_has_no_report():
    with pytest.raises(ValueError, match="meta device"):
        bagjit.quantize(torch.nn.Embedding(9, 32, device="meta"), report=print)


def test_a_saved_buffer_replaces_one_that_has_values():
    model, empty = saved_and_empty()
    empty.shift = torch.zeros(32)  # as under accelerate's init_empty_weights
    bagjit.load_quantized(empty, model.state_dict() | dict(model.named_buffers()))
    assert_same(empty(IDS), model(IDS))
