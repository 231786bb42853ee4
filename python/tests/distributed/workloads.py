"""A small collection that uses every option, its batches, and its sharded twin."""

import copy
from typing import NamedTuple

import torch
import torch.distributed as dist

import bagjit
from bagjit.distributed import ShardedEmbeddingBagCollection

SHARDINGS = ("table_wise", "row_wise", "replicated")
MIXED = ("row_wise", "replicated", "row_wise", "table_wise")
# Rows, width, mode and padding. The last table has fewer rows than some tests have ranks.
TABLES = ((101, 19, "sum", 60), (37, 8, "mean", 0), (23, 5, "max", 22), (3, 33, "sum", None))
FEATURES = (0, 1, 2, 0, 3)


class Batch(NamedTuple):
    indices: list  # by feature, as are the next two
    lengths: list
    weights: list
    target: torch.Tensor

    def call(self, module):
        indices, lengths, weights = map(torch.cat, self[:3])
        return module(indices, per_sample_weights=weights, lengths=lengths)


def collection(dtype=torch.float32, seed=0, output_dtype=None, **options):
    torch.manual_seed(seed)
    tables = [
        torch.nn.EmbeddingBag(rows, width, mode=mode, padding_idx=padding, dtype=dtype, **options)
        for rows, width, mode, padding in TABLES
    ]
    return bagjit.nn.EmbeddingBagCollection(tables, FEATURES, output_dtype=output_dtype)


def single(*modules, features=None):
    return bagjit.nn.EmbeddingBagCollection(modules, features)


def shard(plain, shardings, **options):
    """`shardings` is one for all tables, or one for each."""
    if isinstance(shardings, str):
        shardings = [shardings] * len(plain.tables)
    plan = bagjit.distributed.plan(plain, overrides=dict(enumerate(shardings)))
    return ShardedEmbeddingBagCollection(copy.deepcopy(plain), plan, **options)


def batch(step, rank, size=None):
    """Sizes differ between ranks and steps, and are sometimes 0."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    size = (3 * step + 5 * rank) % 11 if size is None else size
    lengths = [torch.randint(7, (size,), generator=generator) for _ in FEATURES]
    indices = [
        torch.randint(TABLES[table][0], (int(own.sum()),), generator=generator)
        for table, own in zip(FEATURES, lengths, strict=True)
    ]
    weights = [torch.rand(len(own), generator=generator) - 0.25 for own in indices]
    width = sum(TABLES[table][1] for table in FEATURES)
    return Batch(indices, lengths, weights, torch.randn(size, width, generator=generator))


def joined(batches):
    """The batches one after another, as one."""
    fields = [
        [
            torch.cat(of_feature)
            for of_feature in zip(*(each[field] for each in batches), strict=True)
        ]
        for field in range(3)
    ]
    return Batch(*fields, torch.cat([each.target for each in batches]))


def batches(step):
    """This rank's batch, all ranks' batches as one, and this rank's samples in that."""
    every = [batch(step, rank) for rank in range(dist.get_world_size())]
    first = sum(len(each.target) for each in every[: dist.get_rank()])
    own = every[dist.get_rank()]
    return own, joined(every), slice(first, first + len(own.target))


def own_rows(whole, shard):
    return whole[shard.rows.start : shard.rows.stop]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    as_integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    same = actual.detach().view(as_integer) == expected.detach().view(as_integer)
    assert (same | (actual.isnan() & expected.isnan())).all(), f"{actual}\n!=\n{expected}"


def compare_tables(sharded, plain, optimizers=None, compare=assert_same_bits):
    """Compares this rank's rows, and their state in the (sharded, plain) optimizers."""
    for ours, theirs in zip(sharded.tables, plain.tables, strict=True):
        compare(ours.weight, own_rows(theirs.weight, ours))
        if optimizers:
            state, whole = optimizers[0].state[ours.weight], optimizers[1].state[theirs.weight]
            assert state.keys() == whole.keys()
            for name, value in whole.items():
                compare(state[name], own_rows(value, ours) if value.ndim else value)
