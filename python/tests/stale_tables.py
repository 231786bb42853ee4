"""A full dynamic table and some constraints, for the tests of writes to its weight."""

import copy

import torch
from torch import nn

from bagjit.nn import DynamicEmbedding

STALE = "after rows went to other ids"
CAPACITY = 300


def step(table, ids, optimizer=torch.optim.SGD):
    optimizer = optimizer(table.parameters(), lr=0.1)
    rows = table(torch.tensor(list(ids)))
    (rows - torch.randn_like(rows)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def full(width=8, **options):
    torch.manual_seed(0)
    table = DynamicEmbedding(CAPACITY, width, **options)
    step(table, range(CAPACITY))
    step(table, (id for id in range(CAPACITY) if id != 177))
    return table


def read(table):
    with torch.no_grad():
        return copy.copy(table).eval()(table.id_map.ids())


CONSTRAINTS = {
    "clamp": lambda w: w.clamp(-0.1, 0.2),
    "decay": lambda w: 0.5 * w,
    "sign": torch.sign,
    "abs": torch.abs,
    "zero": torch.zeros_like,
    "pruning": lambda w: w * (w.abs() > 0.5),
    "tanh": torch.tanh,
    "rounding": lambda w: (8 * w).round() / 8,
    "noise": lambda w: w * (1 + 0.005 * torch.randn_like(w)),
    "normalize": nn.functional.normalize,
    "renorm": lambda w: w.renorm(2, 0, 0.3),
    "both": lambda w: nn.functional.normalize(w.clamp(min=0) if w.shape[1] >= 8 else w),
}
