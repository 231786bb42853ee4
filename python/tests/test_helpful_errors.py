"""An error names the thing at fault, and how to mend it."""

import pytest
import torch
from torch import nn

import bagjit
from bagjit.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingBagCollection

IDS = torch.tensor([1, 2])


@pytest.mark.parametrize("rule", ["Adagrad", "RowwiseAdagrad", "Adam"])
def test_a_grown_table_with_old_optimizer_state(rule):
    model = bagjit.convert(nn.Sequential(nn.Embedding(9, 8)))
    weight = model[0].weight
    optimizer = getattr(bagjit.optim, rule)(model.named_parameters())
    model(IDS).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    weight.data = torch.ones(12, 8)
    model(IDS).sum().backward()
    with pytest.raises(RuntimeError, match=r"0.weight has shape \[12, 8\].*\[9.*del optimizer"):
        optimizer.step()
    assert (weight == 1).all()
    with pytest.raises(ValueError, match="If the table was resized since"):
        getattr(bagjit.optim, rule)([weight]).load_state_dict(optimizer.state_dict())

    state = optimizer.state[weight]
    for name in state.keys() - {"step"}:
        state[name] = torch.cat([state[name], torch.zeros_like(state[name][:3])])
    optimizer.step()
    assert state["step"] == 2
    del optimizer.state[weight]
    optimizer.step()
    assert optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("wrong", [torch.Tensor.tolist, torch.Tensor.numpy])
@pytest.mark.parametrize("kind", ["plain", "dynamic", "quantized", "quantized dynamic"])
def test_input_that_is_no_tensor(kind, wrong):
    tables = nn.ModuleList([bagjit.nn.Embedding(9, 32), bagjit.nn.EmbeddingBag(9, 32, mode="sum")])
    if "dynamic" in kind:
        tables = nn.ModuleList([DynamicEmbedding(9, 32), DynamicEmbeddingBag(9, 32, mode="sum")])
    rows, bags = bagjit.quantize(tables) if "quantized" in kind else tables
    both, starts, weights = EmbeddingBagCollection([rows, bags]), IDS - 1, torch.ones(2)
    for name, call in [
        ("input", lambda: rows(wrong(IDS))),
        ("input", lambda: bags(wrong(IDS[None]))),
        ("offsets", lambda: bags(IDS, wrong(starts))),
        ("per_sample_weights", lambda: bags(IDS, starts, wrong(weights))),
        ("input", lambda: rows.dot(wrong(IDS), torch.ones(32))),
        ("query", lambda: rows.dot(IDS, wrong(torch.ones(32)))),
        ("offsets", lambda: rows.dot(IDS, torch.ones(2, 32), wrong(starts))),
        ("indices", lambda: both(IDS[None].numpy())),
        ("indices[1]", lambda: both([IDS, wrong(IDS)])),
        ("offsets[1]", lambda: both([IDS, IDS], [None, wrong(starts)])),
        ("per_sample_weights[1]", lambda: both([IDS, IDS], None, [None, wrong(weights)])),
        ("per_sample_weights", lambda: both(IDS, torch.arange(3), wrong(weights))),
    ]:
        with pytest.raises(TypeError, match=r"must be a tensor, so pass .*as_tensor") as caught:
            call()
        assert str(caught.value).startswith(f"{name} is a ")
