"""Training on tensors that were made in `inference_mode`."""

import copy

import pytest
import torch
from torch import nn

import bagjit
from bagjit.nn import EmbeddingBagCollection, InputBlock


def frozen_in_inference_mode(rows):
    with torch.inference_mode():
        return nn.Embedding(rows, 4).requires_grad_(False)


def weighted_bag(module, ids):
    return module(ids, per_sample_weights=ids / 2)


# A module, its input, and how to call it.
TRAINED = {
    "RMSNorm": (lambda: nn.RMSNorm(4), [[1.0, 2, 3, 4]], None),
    "LayerNorm": (lambda: nn.LayerNorm(4), [[1.0, 2, 3, 4]], None),
    "Embedding": (lambda: nn.Embedding(5, 4), [[1, 2]], None),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(5, 4, mode="sum"), [[1, 2]], weighted_bag),
    "collection": (
        lambda: EmbeddingBagCollection([nn.EmbeddingBag(5, 4, max_norm=9)]),
        [1, 2],
        lambda module, ids: module(ids, torch.tensor([0, 2])),
    ),
    "input block": (
        lambda: InputBlock(nn.Embedding(5, 4), nn.Embedding(2, 4), norm=nn.RMSNorm(4)),
        [[1, 2]],
        None,
    ),
    "frozen input block": (
        lambda: InputBlock(*map(frozen_in_inference_mode, (5, 2)), norm=nn.RMSNorm(4)),
        [[1, 2]],
        None,
    ),
}


@pytest.mark.parametrize("name", TRAINED)
def test_trains_on_an_input_that_was_made_in_inference_mode(name):
    build, values, call = TRAINED[name]
    call = call or (lambda module, input: module(input))
    module = build()
    expected = copy.deepcopy(module)
    call(expected, torch.tensor(values)).square().sum().backward()
    with torch.inference_mode():
        input = torch.tensor(values)
    output = call(bagjit.convert(module), input)
    with torch.inference_mode():
        input.zero_()  # autograd cannot see this
    output.square().sum().backward()
    gradients = [[p.grad for p in m.parameters() if p.requires_grad] for m in (module, expected)]
    torch.testing.assert_close(*gradients)
