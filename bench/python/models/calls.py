"""Single calls of inference, where Python's share of the time is largest."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import dlrm_sizes
import torch
from networks import CLICK_ROWS, FIELDS, WIDTH, zipf
from torch import Tensor, nn

import bagjit

# The width and the bags' lengths.
INT8_SHAPES = {
    "dlrm": (WIDTH, (1,) * FIELDS),
    "dlrm-v2": (dlrm_sizes.WIDTH, dlrm_sizes.BAG_LENGTHS),
}


class Contest(NamedTuple):
    ours: Callable[[Any], Tensor]
    theirs: Callable[[Any], Tensor]
    draw: Callable[[], Any]


def embedding(count: int) -> Contest:
    theirs = nn.Embedding(max(CLICK_ROWS), WIDTH).requires_grad_(False)
    ours = bagjit.convert(copy.deepcopy(theirs))
    return Contest(ours, theirs, lambda: zipf(theirs.num_embeddings, count))


@functools.lru_cache(1)
def int8_tables(width: int) -> tuple[nn.Module, nn.Module]:
    """Ours and fbgemm-gpu-cpu's, with the same bytes. Theirs does not check indices."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    tables = [
        bagjit.nn.QuantizedEmbeddingBag.from_float(
            nn.EmbeddingBag(rows, width, mode="sum"), "int8_tbe"
        )
        for rows in CLICK_ROWS
    ]
    theirs = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, width, tbe.SparseType.INT8, tbe.EmbeddingLocation.HOST) for rows in CLICK_ROWS],
        device="cpu",
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        output_dtype=tbe.SparseType.FP32,
        weight_lists=[(table.weight[:, 4:], table.weight[:, :4]) for table in tables],
    )
    return bagjit.nn.EmbeddingBagCollection(tables), theirs


def int8(shape: str, size: int) -> Contest:
    width, lengths = INT8_SHAPES[shape]
    ours, theirs = int8_tables(width)
    offsets = torch.tensor([0, *(n for n in lengths for _ in range(size))]).cumsum(0).int()

    def draw() -> Tensor:
        pairs = zip(CLICK_ROWS, lengths, strict=True)
        return torch.cat([zipf(rows, size * length) for rows, length in pairs]).int()

    return Contest(lambda ids: ours(ids, offsets), lambda ids: theirs(ids, offsets), draw)
