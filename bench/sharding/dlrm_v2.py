"""The embedding tables of MLPerf's DLRM-v2."""

import sys
from pathlib import Path

import torch

import bagjit

sys.path.append(str(Path(__file__).parents[1] / "common"))
from dlrm_sizes import ADAGRAD as ADAGRAD
from dlrm_sizes import BAG_LENGTHS, ROWS, WIDTH


def capped_rows(cap: int) -> list[int]:
    return [min(rows, cap) for rows in ROWS]


def collection(cap: int, dtype: torch.dtype = torch.float32) -> bagjit.nn.EmbeddingBagCollection:
    return bagjit.nn.EmbeddingBagCollection(
        bagjit.nn.EmbeddingBag(rows, WIDTH, mode="sum", device="meta", dtype=dtype)
        for rows in capped_rows(cap)
    )


def plan(
    tables: bagjit.nn.EmbeddingBagCollection, ranks: int, batch_size: int
) -> bagjit.distributed.Plan:
    return bagjit.distributed.plan(
        tables,
        ranks,
        optimizer=bagjit.optim.Adagrad,
        bag_lengths=BAG_LENGTHS,
        batch_size=batch_size,
    )


def batch(cap: int, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Uniform indices and the lengths of their bags."""
    tables = zip(capped_rows(cap), BAG_LENGTHS, strict=True)
    indices = torch.cat([torch.randint(rows, (batch_size * length,)) for rows, length in tables])
    return indices.int(), torch.tensor(BAG_LENGTHS).repeat_interleave(batch_size).int()
