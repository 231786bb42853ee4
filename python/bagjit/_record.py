"""A table's gradient, kept as the batches that make it up."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bagjit._backward import sparse_gradient
from bagjit._lookups import Batch, Part, batch_of_rows


@dataclass(frozen=True)
class Shard:
    """A parameter's place in a table that several processes hold."""

    first_row: int = 0
    table_id: int | None = None  # default: the parameter's position in its optimizer
    # Combines a fp64 scalar in place across the table's shards, by "sum" or "max".
    all_reduce: Callable[[Tensor, str], object] | None = None
    clamped: bool = False  # `clip` was applied before the gradient got here


_WHOLE_TABLE = Shard()


def shard_of(parameter: Tensor) -> Shard:
    return getattr(parameter, "_bagjit_shard", _WHOLE_TABLE)


@dataclass
class Record:
    """The gradient is `scale` times the sum of `parts`.

    Once somebody needs its memory, for a view or a write, it is `dense` instead, and the parts only
    tell which rows were looked up.
    """

    shape: tuple[int, int]
    shard: Shard = _WHOLE_TABLE
    parts: list[Part] = field(default_factory=list)
    scale: float = 1.0
    dense: Tensor | None = None

    def copy(self) -> "Record":
        dense = None if self.dense is None else self.dense.clone()
        return replace(self, parts=list(self.parts), dense=dense)

    def clear(self) -> None:
        self.parts, self.scale = [], 1.0
        if self.dense is not None:
            self.dense.zero_()

    def multiply(self, factor: float) -> None:
        if self.dense is None:
            self.scale *= factor
        else:
            self.dense.mul_(factor)

    def add(self, other: "Record") -> None:
        if self.dense is not None:
            rows, values = other.sums()
            self.dense.index_add_(0, rows, values.to(self.dense.dtype))
            self.parts = self.parts + other.parts
        else:
            self.parts = _merge_ordinary(self._unscaled_parts() + other._unscaled_parts())
            self.scale = 1.0

    def terms(self) -> tuple[list[Part], float]:
        """Parts and a scale that are the gradient, in either state."""
        if self.dense is None:
            return self.parts, self.scale
        return self._unscaled_parts(), 1.0

    def sums(self) -> tuple[Tensor, Tensor]:
        """The touched rows, and their gradients in fp32."""
        rows, values = sparse_gradient(self.shape, self.parts)
        if self.dense is None:
            return rows, values if self.scale == 1 else values.mul_(self.scale)
        rows = self.dense.any(dim=1).index_fill_(0, rows, True).nonzero().squeeze(1)
        return rows, self.dense[rows].float()

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        if self.dense is not None:
            return self.dense.to(dtype)
        rows, values = self.sums()
        return values.new_zeros(self.shape, dtype=dtype).index_copy_(0, rows, values.to(dtype))

    def norm(self, order: float) -> Tensor:
        """Of the whole table, in fp64, for an order above 0."""
        values = self.sums()[1]
        norm = values.new_zeros((), dtype=torch.float64)
        if values.numel():
            norm = torch.linalg.vector_norm(values, order, dtype=torch.float64)
        if self.shard.all_reduce is None:
            return norm
        if order == math.inf:
            self.shard.all_reduce(norm, "max")
            return norm
        self.shard.all_reduce(norm.pow_(order), "sum")
        return norm.pow_(1 / order)

    def _unscaled_parts(self) -> list[Part]:
        if self.dense is None and self.scale == 1:
            return self.parts
        return [(batch_of_rows(*self.sums()), 0)]


def record_of(gradient: Tensor, shard: Shard = _WHOLE_TABLE) -> Record:
    """A view of an ordinary 2-D gradient. A dense one touches every row."""
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        batch = batch_of_rows(gradient._indices()[0], gradient._values())
    else:
        batch = _ordinary(gradient.to_dense())
    return Record((gradient.shape[0], gradient.shape[1]), shard, [(batch, 0)])


class _Ordinary(Batch):
    """An ordinary dense gradient, as a batch that looks up each row once."""


def _ordinary(gradient: Tensor) -> Batch:
    return _Ordinary(*batch_of_rows(torch.arange(len(gradient), device="cpu"), gradient))


def _merge_ordinary(parts: list[Part]) -> list[Part]:
    """Accumulating into a tied table must not keep a table's worth of memory for each backward."""
    dense = [batch.grad_output for batch, _ in parts if isinstance(batch, _Ordinary)]
    if len(dense) < 2:
        return parts
    others = [part for part in parts if not isinstance(part[0], _Ordinary)]
    return [*others, (_ordinary(sum(dense[1:], dense[0].float())), 0)]
