"""A model file holds all that a model looks up, or the save names what it cannot hold."""

import copy

import pytest
import torch
from support import assert_same
from test_serving import from_cpp
from torch import nn

import bagjit
from bagjit import serving
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._quantized_layout import FORMATS


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class ShiftedCollection(EmbeddingBagCollection):
    def forward(self, indices):
        return super().forward(indices + 1)


class ParallelEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(5, 4))


def hooked(module):
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] % 5)
    return module


UNSERVABLE = {
    "hooked table": lambda: hooked(nn.Embedding(5, 4)),
    "hooked collection": lambda: hooked(EmbeddingBagCollection([nn.Embedding(5, 4)])),
    "own forward": lambda: ShiftedCollection([nn.Embedding(5, 4)]),
    "another class": ParallelEmbedding,
    "torch.ao": lambda: torch.ao.nn.quantized.EmbeddingBag(5, 4),
    "fx": lambda: torch.fx.symbolic_trace(bagjit.nn.Embedding(5, 4)),
    "fx of bytes": lambda: torch.fx.symbolic_trace(bagjit.nn.QuantizedEmbedding(5, 4)),
    "export": lambda: torch.export.export(bagjit.nn.Embedding(5, 4), (torch.arange(2),)).module(),
    "script": lambda: torch.jit.script(nn.Embedding(5, 4)),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("kind", UNSERVABLE)
def test_a_module_that_no_file_stands_for_is_refused_or_left_out(kind, tmp_path):
    tower = nn.ModuleDict({"odd": UNSERVABLE[kind]()})
    model = nn.ModuleDict({"films": nn.Embedding(5, 4), "tower": tower})
    with pytest.raises(ValueError, match=r"^tower\.odd "):
        serving.save("model", model)
    assert not list(tmp_path.iterdir())
    for key in "odd", "tower.odd", "tower":
        serving.Exporter(model, leave_out=[key]).save("model")
        assert serving.load("model").table_names == ("films",)


def test_a_member_that_is_left_out_takes_its_features_along():
    model = EmbeddingBagCollection([nn.EmbeddingBag(5, 4), nn.EmbeddingBag(5, 2)], [0, 1, 0])
    serving.save("model", model, leave_out=["tables.0"])
    loaded, ids = serving.load("model"), torch.tensor([[1, 2]])
    assert loaded.feature_names == ("features.1",)
    assert_same(loaded([ids]), model.tables[1](ids).detach())
    with pytest.raises(ValueError, match="leave_out has the key 'flims'"):
        serving.save("model", model, leave_out=["flims"])
    with pytest.raises(TypeError, match="must be a list"):
        serving.save("model", model, leave_out="tables.0")


@pytest.mark.parametrize("format", FORMATS)
def test_an_embedding_beside_a_bag_has_the_bits_of_quantize(format):
    model, ids = nn.ModuleList([nn.Embedding(99, 20), nn.EmbeddingBag(99, 8)]), torch.arange(99)
    serving.save("model", model, format)
    rows, bags = bagjit.quantize(model, format)
    expected = torch.cat([rows(ids), bags(ids[:, None])], 1)
    assert_same(serving.load("model")([ids, ids]), expected)
    request = {"indices": ids.repeat(2), "offsets": torch.arange(2 * 99 + 1)}
    if format == "int8":
        assert_same(from_cpp(request, "model"), expected)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_saving_or_quantizing_does_not_advance_a_spectral_norm(norm):
    table, ids = norm(nn.Embedding(30, 24, padding_idx=1)), torch.arange(30)
    table(ids)
    before = copy.deepcopy(table.state_dict())
    serving.save("model", table)
    quantized = bagjit.quantize(table, report=lambda _: None)
    assert_same(table.state_dict(), before)
    assert table.training
    expected = table.eval()(ids).detach()
    assert_same(serving.load("model")([ids]), expected)
    assert_same(quantized(ids), bagjit.quantize(nn.Embedding.from_pretrained(expected))(ids))
