"""A table's gradient, kept as the batches that make it up."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bagjit import _C
from bagjit._gradients._holders import group_by_id
from bagjit._pytorch._torch_private import sparse_entries

# Backward may run in several threads.
_adding = threading.RLock()


@dataclass(frozen=True)
class Shard:
    """A parameter's place in a table that several processes hold."""

    first_row: int = 0
    table_id: int | None = None  # default: the parameter's position in its optimizer
    # Combines a fp64 scalar in place across the table's shards, by "sum" or "max".
    all_reduce: Callable[[Tensor, str], object] | None = None
    clamped: bool = False  # `clip` was applied before the gradient got here
    clamps_in_backward: bool = False  # to the bags at least, so before any later scaling


_WHOLE_TABLE = Shard()


def shard_of(parameter: Tensor) -> Shard:
    return getattr(parameter, "_bagjit_shard", _WHOLE_TABLE)


@dataclass(eq=False)
class Record:
    """The gradient is `scale` times the sum of `parts` and `ordinary`.

    Once somebody needs its memory, for a view or a write, it is `dense` instead, and the parts only
    tell which rows were looked up. The parts are C++ objects, and csrc/record/ makes, extends and
    applies the usual record by itself.
    """

    shape: Sequence[int]
    parts: list[object]
    shard: Shard = _WHOLE_TABLE
    table_id: int = 0  # the `id` of its parameter
    scale: float = 1.0
    ordinary: Tensor | None = None  # the sum of the dense gradients that were added
    every_row: bool = False  # there was one
    dense: Tensor | None = None
    folded: bool = False  # some bags have been summed, so `clip` can no longer act on each
    old_parts: int = 0  # how many were there after the last `fold`

    def copy(self) -> "Record":
        ordinary, dense = (None if t is None else t.clone() for t in (self.ordinary, self.dense))
        return replace(self, parts=list(self.parts), ordinary=ordinary, dense=dense)

    def clear(self) -> None:
        self.parts, self.scale, self.ordinary = [], 1.0, None
        self.every_row = self.folded = False
        self.old_parts = 0
        if self.dense is not None:
            self.dense.zero_()

    def multiply(self, factor: float) -> None:
        group = group_by_id(self.table_id) if self.shard.clamps_in_backward else None
        if group and group["clip"] is not None:
            raise RuntimeError(
                f"clip = {group['clip']} has already been applied to the gradient of a replicated "
                "table or a row-wise mean, so GradScaler or clip_grad_norm_ cannot scale it first: "
                "shard the table table-wise"
            )
        if self.dense is None:
            self.scale *= factor
        else:
            self.dense.mul_(factor)

    def add(self, other: "Record") -> None:
        """Takes none of the other's memory that may change."""
        with _adding:
            if self.dense is not None:
                other.add_to(self.dense)
            else:
                other = other.unscaled()
                self._apply_scale()
                if other.ordinary is not None:
                    self.add_ordinary(other.ordinary)
            self.every_row |= other.every_row
            self.folded |= other.folded
            self.parts += other.parts
            if _C.is_due_to_fold(self):
                self.fold()

    def add_ordinary(self, gradient: Tensor) -> None:
        gradient = gradient.detach() if gradient.requires_grad else gradient
        with _adding:
            self._apply_scale()
            if self.dense is not None:
                self.dense.add_(gradient)
            elif self.ordinary is None:
                self.ordinary = gradient.clone(memory_format=torch.contiguous_format)
            else:
                self.ordinary = self.ordinary.float().add_(gradient)
            self.every_row = True

    def _apply_scale(self) -> None:
        if self.scale != 1 and self.dense is None:
            own = self.unscaled()
            self.parts, self.ordinary, self.old_parts, self.scale = own.parts, own.ordinary, 0, 1.0

    def fold(self) -> None:
        """Sums the parts into one. Another thread may append more meanwhile."""
        with _adding:
            self.old_parts = count = len(self.parts)
            # `clip` acts on each bag, at a scale that GradScaler may yet change.
            if (group_by_id(self.table_id) or {}).get("clip") is None:
                sums = _C.sum_parts(self.parts[:count], *self.shape)
                self.parts[:count], self.old_parts, self.folded = [_C.part_of_rows(*sums)], 1, True

    def add_to(self, dense: Tensor) -> None:
        if self.every_row:
            dense.add_(self.to_dense(torch.float32))
        else:
            rows, values = self.sums()
            dense.index_add_(0, rows, values.to(dense.dtype))

    def unscaled(self) -> "Record":
        """The same gradient, with no `scale` and no `dense`. It may share this one's memory."""
        if self.dense is None and self.scale == 1:
            return self
        record = Record(self.shape, [], self.shard, every_row=self.every_row, folded=self.folded)
        if self.every_row:
            record.ordinary = self.to_dense(torch.float32)
        else:
            record.parts.append(_C.part_of_rows(*self.sums()))
        return record

    def sums(self) -> tuple[Tensor, Tensor]:
        """The touched rows, and their gradients in fp32, to read."""
        if self.every_row:
            return torch.arange(self.shape[0], device="cpu"), self.to_dense(torch.float32)
        rows, values = _C.sum_parts(self.parts, *self.shape)
        if self.dense is None:
            return rows, values if self.scale == 1 else values.mul_(self.scale)
        rows = self.dense.any(dim=1).index_fill_(0, rows, True).nonzero().squeeze(1)
        return rows, self.dense[rows].float()

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """A new tensor, or `dense`."""
        if self.dense is not None:
            return self.dense.to(dtype)
        if self.ordinary is None:
            rows, values = self.sums()
            return values.new_zeros(self.shape, dtype=dtype).index_copy_(0, rows, values.to(dtype))
        total = self.ordinary.to(torch.float32, copy=True)
        if self.parts:
            _C.add_parts(self.parts, total)
        return (total if self.scale == 1 else total.mul_(self.scale)).to(dtype)

    def make_dense(self, dtype: torch.dtype) -> Tensor:
        self.dense = self.to_dense(dtype)
        self.ordinary, self.scale = None, 1.0
        return self.dense

    def norm(self, order: float) -> Tensor:
        """Of the whole table, in fp64, for an order above 0."""
        is_ordinary = self.ordinary is not None and not self.parts and self.scale == 1
        values = self.ordinary if is_ordinary else self.sums()[1]
        norm = torch.zeros((), dtype=torch.float64, device="cpu")
        if values is not None and values.numel():
            norm = torch.linalg.vector_norm(values, order, dtype=torch.float64)
        if self.shard.all_reduce is None:
            return norm
        if order == math.inf:
            self.shard.all_reduce(norm, "max")
            return norm
        self.shard.all_reduce(norm.pow_(order), "sum")
        return norm.pow_(1 / order)


def record_of(gradient: Tensor, shard: Shard = _WHOLE_TABLE) -> Record:
    """Of an ordinary 2-D gradient. A dense one touches every row, and is not copied."""
    _C.require_values(gradient)
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        rows, values = sparse_entries(gradient)
        return Record(gradient.shape, [_C.part_of_rows(rows[0], values)], shard)
    return Record(gradient.shape, [], shard, ordinary=gradient.to_dense(), every_row=True)
