"""An error names the thing at fault, and how to mend it."""

import pytest
import torch
from torch import nn

import bagjit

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
