"""Computes gradients from batches, with no autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._lookups import Batch, Part, encode
from bagjit._ops import ops


def dense_gradient(
    shape: Sequence[int], parts: Sequence[Part], dtype: torch.dtype, by_freq: bool = False
) -> Tensor:
    gradient: Tensor = ops.dense_gradient.default(*encode([parts]), *shape, dtype, by_freq)
    return gradient


def sparse_gradient(
    shape: Sequence[int],
    parts: Sequence[Part],
    dtype: torch.dtype = torch.float32,
    by_freq: bool = False,
) -> tuple[Tensor, Tensor]:
    """The distinct rows in ascending order, and their gradients."""
    if not parts:
        return torch.empty(0, dtype=torch.int64), torch.empty(0, shape[1], dtype=dtype)
    rows, values, count = ops.sparse_gradient.default(*encode([parts]), *shape, dtype, by_freq)
    return rows[:count], values[:count]


def sample_weights_gradient(tables: Sequence[Tensor], batch: Batch) -> Tensor:
    gradient: Tensor = ops.sample_weights_gradient.default(tables, batch.arrays(), batch.layout())
    return gradient
