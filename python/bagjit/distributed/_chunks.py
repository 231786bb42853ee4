"""Tells torch.distributed.checkpoint which rows of a whole table a tensor holds."""

import math

from torch import Tensor

# Loading reads a whole chunk at a time, so this bounds the memory that it needs.
CHUNK_BYTES = 16 << 20


def in_chunks(rows: Tensor, first_row: int, table_rows: int) -> Tensor:
    """An alias of `rows` with the fields of PyTorch's CheckpointableTensor."""
    alias = rows.detach()
    if table_rows == 0:
        return alias
    row_shape = tuple(rows.shape[1:])
    origin = (0,) * len(row_shape)
    step = max(1, CHUNK_BYTES // max(1, math.prod(row_shape) * rows.element_size()))
    starts = range(0, len(rows), step)
    vars(alias).update(
        global_shape=(table_rows, *row_shape),
        global_offsets=tuple((first_row + start, *origin) for start in starts),
        local_offsets=tuple((start, *origin) for start in starts),
        local_sizes=tuple((min(step, len(rows) - start), *row_shape) for start in starts),
    )
    return alias
