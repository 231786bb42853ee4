"""Tells torch.distributed.checkpoint which rows of a whole table a tensor holds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._pytorch._packed_rows import as_rows

try:
    from torch.distributed.checkpoint.protocol import CheckpointableTensor
except ImportError as error:
    raise ImportError(
        f"bagjit.distributed needs PyTorch 2.14 or later, and this is {torch.__version__}"
    ) from error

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
        _chunking=(first_row, step),
    )
    return alias


def as_matrix(packed: Tensor) -> Tensor:
    """Packed rows in two dimensions, with their place in the table if they have one."""
    fields = vars(packed)
    if "_chunking" not in fields:
        return as_rows(packed)
    return in_chunks(as_rows(packed), fields["_chunking"][0], fields["global_shape"][0])


def has_plain_values(value: object) -> bool:
    """Whether it is a tensor that can be read into another piece by piece."""
    if not isinstance(value, Tensor):
        return False
    is_special = value.layout != torch.strided or value.is_quantized or value.is_nested
    return not is_special


def whole_in_chunks(tensor: Tensor) -> Tensor:
    """A plain table is stored in chunks too: a rank that loads part of it reads only that part."""
    plain = type(tensor) is Tensor and not isinstance(tensor, CheckpointableTensor)
    if plain and has_plain_values(tensor) and tensor.dim() > 0 and tensor.numel() > 0:
        return in_chunks(tensor, 0, len(tensor))
    return tensor


def chunk_at(entry: object, offset: Sequence[int] | None) -> Tensor | None:
    """One chunk, if `in_chunks` made the entry. PyTorch would go through all to find each."""
    if not isinstance(entry, Tensor) or offset is None or "_chunking" not in vars(entry):
        return None
    first_row, step = vars(entry)["_chunking"]
    return entry[offset[0] - first_row :][:step]
