"""Small models with several lookups, and how many native calls each should make."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from support import BF16, FP16, FP64
from torch import nn

import bagjit
from bagjit.nn import Embedding, EmbeddingBag, QuantizedEmbeddingBag

ROWS = 11


class Model(nn.Module):
    def __init__(self, tables, function):
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.function = function

    def forward(self, ids):
        return self.function(self.tables, ids)


class Case(NamedTuple):
    tables: Callable  # takes `sparse`
    function: Callable  # of the tables, and [B, 6] indices
    forward_calls: int = 1
    cats: int = 0  # that are left


def draw(batch):
    return torch.randint(ROWS, (batch, 6))


def embeddings(*widths, **options):
    return lambda sparse: [Embedding(ROWS, w, sparse=sparse, **options) for w in widths]


def bags(sparse):
    return [
        EmbeddingBag(ROWS, 4, mode="sum", sparse=sparse),
        EmbeddingBag(ROWS + 1, 19, mode="mean", padding_idx=2, sparse=sparse),
        EmbeddingBag(ROWS + 2, 4, mode="sum", padding_idx=-3, sparse=sparse),
    ]


def columns(tables, ids):
    return [table(ids[:, at]) for at, table in enumerate(tables)]


def side_by_side(tables, ids):
    return (torch.cat(columns(tables, ids), 1),)


def dlrm(tables, ids):
    by_feature = ids.reshape(3, -1)
    starts = torch.stack([torch.arange(ids.shape[0]) * step for step in (2, 1, 0)])
    pooled = [table(by_feature[at], starts[at]) for at, table in enumerate(tables)]
    return (torch.cat([ids.float(), *pooled], 1),)


def deepfm(tables, ids):
    numbers = ids.float()
    rows = [table(numbers[:, at % 3 : at % 3 + 1].long()) for at, table in enumerate(tables)]
    return torch.cat(rows[:3], 1), torch.cat(rows[3:], -1)


def reused(tables, ids):
    rows = [table(part) for table, part in zip(tables, ids.split([2, 2, 2], 1), strict=True)]
    return torch.cat(rows, -1), rows[1], rows[2].view(-1)


def dependent(tables, ids):
    first, second, third, fourth = tables
    rows = first(ids[:, 0])
    after = second(rows.argmax(1))
    other = third(ids[:, 1])
    return rows, after, other, fourth(other.argmax(1))


def mixed_tables(sparse):
    return [Embedding(ROWS, 6, sparse=sparse, dtype=t) for t in (BF16, BF16, FP16, FP64)]


def mixed(tables, ids):
    first, second, third, fourth = tables
    narrow = ids.int()
    joined = torch.cat([first(narrow[:, 0]), second(narrow[:, -1])], 1)
    return joined, third(ids[1:].to(torch.uint8)), fourth(ids[0, 0])


def weighted_tables(sparse):
    return [*bags(sparse)[::2], EmbeddingBag(ROWS, 5, mode="max")]


def weighted(tables, ids):
    first, second, third = tables
    weights = (ids[:, :3] + 1) / 4
    pooled = first(ids[:, :3], None, weights), second(ids[:, 3:], None, weights), third(ids)
    return (torch.cat(pooled, 1),)


def quantized_tables(sparse):
    row_map = torch.tensor([3, -1, *range(ROWS - 2)], dtype=torch.int32)
    return [
        QuantizedEmbeddingBag.from_float(EmbeddingBag(ROWS, 8), "int8"),
        QuantizedEmbeddingBag.from_float(
            EmbeddingBag(ROWS, 8, mode="sum"), "int4", row_map=row_map
        ),
        EmbeddingBag(ROWS, 3, sparse=sparse),
    ]


def in_pairs(tables, ids):
    return (torch.cat([table(ids[:, at : at + 2]) for at, table in enumerate(tables)], 1),)


def with_collection(sparse):
    return [*embeddings(4, 4)(sparse), bagjit.nn.EmbeddingBagCollection(bags(sparse))]


def beside_collection(tables, ids):
    first, second, collection = tables
    pooled = collection(ids.flatten(), torch.arange(ids.shape[0] * 3 + 1) * 2)
    return (torch.cat([first(ids[:, 0]), second(ids[:, 1]), pooled], 1),)


def changed_in_place(tables, ids):
    rows = columns(tables, ids)
    rows[0].view(-1).mul_(2)
    return (torch.cat(rows, 1),)


CASES = {
    "dlrm": Case(bags, dlrm, cats=2),
    "deepfm": Case(embeddings(4, 4, 4, 1, 1, 1, padding_idx=0), deepfm),
    "stacked": Case(
        embeddings(4, 4, 4),
        lambda tables, ids: (torch.stack([t(c) for t, c in zip(tables, ids.unbind(1))], 1),),  # noqa: B905
    ),
    "one below another": Case(
        embeddings(4, 4), lambda tables, ids: (torch.cat(columns(tables, ids)),), cats=1
    ),
    "reused": Case(embeddings(2, 3, 4), reused),
    "unused": Case(embeddings(2, 3, 4), lambda tables, ids: tuple(columns(tables, ids)[::2])),
    "dependent": Case(embeddings(4, 4, 4, 4), dependent, forward_calls=2),
    "tied": Case(lambda sparse: embeddings(5)(sparse) * 4, side_by_side),
    "mixed types and sizes": Case(mixed_tables, mixed),
    "weighted and max": Case(weighted_tables, weighted, cats=1),
    "quantized": Case(quantized_tables, in_pairs),
    "by frequency": Case(embeddings(3, 3, scale_grad_by_freq=True), side_by_side),
    "collection": Case(with_collection, beside_collection, forward_calls=2, cats=1),
    "changed in place": Case(embeddings(3, 3), changed_in_place, cats=1),
}


def build(name, sparse=False):
    torch.manual_seed(1)
    return Model(CASES[name].tables(sparse), CASES[name].function)
