"""A Python program written against bagjit 0.1.0. Never edit it: see README.md."""

import re

import torch

import bagjit
from bagjit import functional, nn, optim

indices = torch.tensor([0, 2, 2, 4])
starts = torch.tensor([0, 2])


def rows(width=1):
    return torch.tensor([[1.0], [2], [4], [8], [16]]).repeat(1, width)


def table(width=1):
    return nn.EmbeddingBag.from_pretrained(rows(width), freeze=False, mode="sum")


def pool():
    assert functional.embedding_bag(indices, rows(), starts).tolist() == [[2.5], [10]]
    assert functional.embedding(indices, rows()).tolist() == [[1], [4], [4], [16]]

    theirs = torch.nn.EmbeddingBag.from_pretrained(rows(), freeze=False, mode="max")
    model = bagjit.convert(torch.nn.ModuleDict({"bag": theirs}))
    assert isinstance(model["bag"], nn.EmbeddingBag)
    model["bag"](indices, starts).sum().backward()
    assert model["bag"].weight.grad.flatten().tolist() == [0, 0, 1, 0, 1]

    both = nn.EmbeddingBagCollection([table(), table(2)], features=[1, 0])
    assert both(indices, lengths=torch.tensor([2, 2])).tolist() == [[5, 5, 20]]


def train():
    bag = table()
    optimizer = optim.SGD(bag.parameters(), lr=0.5, rounding="nearest", seed=1, clip=10.0)
    bag(indices, starts).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert bag.weight.flatten().tolist() == [0.5, 2, 3, 8, 15.5]

    for rule in (
        optim.Adagrad,
        optim.RowwiseAdagrad,
        optim.Adam,
        optim.PartialRowwiseAdam,
        optim.LAMB,
        optim.PartialRowwiseLAMB,
        optim.LARS,
    ):
        bag = table()
        optimizer = rule(bag.parameters(), lr=0.1, weight_decay=0.01, max_row_norm=100.0)
        bag(indices, starts).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert (bag.weight < rows()).flatten().tolist() == [True, False, True, False, True]


def quantize():
    packed = nn.QuantizedEmbeddingBag.from_float(table(2), format="int4")
    assert packed(indices, starts).tolist() == [[5, 5], [20, 20]]
    again = nn.QuantizedEmbeddingBag.from_packed(packed.weight, format="int4", mode="sum")
    assert torch.equal(again.dequantize(), rows(2))


def normalize():
    row = torch.tensor([[1.0, 5]])
    assert functional.layer_norm(row, [2], eps=12).tolist() == [[-0.5, 0.5]]
    assert functional.rms_norm(row, [2], eps=3).tolist() == [[0.25, 1.25]]
    assert nn.RMSNorm(2, eps=3)(row).tolist() == [[0.25, 1.25]]

    tokens = nn.Embedding.from_pretrained(row)
    positions = nn.Embedding.from_pretrained(torch.ones(1, 2))
    block = nn.InputBlock(tokens, positions, norm=nn.LayerNorm(2, eps=12))
    assert block(torch.tensor([[0]])).tolist() == [[[-0.5, 0.5]]]


assert re.fullmatch(r"\d+\.\d+\.\d+", bagjit.__version__)
pool()
train()
quantize()
normalize()
