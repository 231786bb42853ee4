"""The embedding tables of MLPerf's DLRM-v2."""

import torch

import bagjit

# fmt: off
ROWS = (
    40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2209, 11938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12973, 108, 36,
)
# fmt: on
BAG_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
WIDTH = 128
ADAGRAD = {"lr": 0.005, "eps": 1e-8}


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
