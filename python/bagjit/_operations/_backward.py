"""Computes gradients from batches, with no autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._operations._lookups import Batch, Part, encode


def ordinary_gradients(
    tables: Sequence[Tensor],
    batch: Batch,
    positions: Sequence[int],
    sparse: Sequence[bool],
    by_freq: bool,
) -> dict[int, Tensor]:
    """The dense or sparse gradients of the tables at `positions`.

    A call reads every feature of the batch, so all the tables of one kind share one.
    """
    kinds: dict[tuple[torch.dtype, bool], list[int]] = {}
    for position in positions:
        kinds.setdefault((tables[position].dtype, sparse[position]), []).append(position)
    gradients: dict[int, Tensor] = {}
    for (dtype, is_sparse), members in kinds.items():
        layout = batch.layout({position: place for place, position in enumerate(members)})
        shapes = [size for position in members for size in tables[position].shape]
        call = batch.arrays(), layout, shapes, dtype, by_freq
        if not is_sparse:
            gradients.update(zip(members, ops.dense_gradients.default(*call), strict=True))
            continue
        found = zip(members, *ops.sparse_gradients.default(*call), strict=True)
        for position, rows, values, count in found:
            gradients[position] = torch.sparse_coo_tensor(
                rows[None, :count],
                values[:count],
                tables[position].shape,
                check_invariants=False,
                is_coalesced=True,
            )
    return gradients


def sparse_gradient(
    shape: Sequence[int],
    parts: Sequence[Part],
    dtype: torch.dtype = torch.float32,
    by_freq: bool = False,
) -> tuple[Tensor, Tensor]:
    """The distinct rows in ascending order, and their gradients."""
    if not parts:
        return torch.empty(0, dtype=torch.int64), torch.empty(0, shape[1], dtype=dtype)
    (rows,), (values,), (count,) = ops.sparse_gradients.default(
        *encode([parts]), shape, dtype, by_freq
    )
    return rows[:count], values[:count]


def sample_weights_gradient(tables: Sequence[Tensor], batch: Batch) -> Tensor:
    gradient: Tensor = ops.sample_weights_gradient.default(tables, batch.arrays(), batch.layout())
    return gradient
