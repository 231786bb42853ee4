"""The result of `isfinite` and its like on a recorded gradient, without a table's memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit._gradients._lazy import LazyTensor
from bagjit._pytorch._torch_private import is_any_true, tensor_without_memory

aten = torch.ops.aten


@dataclass
class _Rows:
    numbers: Tensor
    values: Tensor
    elsewhere: Tensor  # the one value of all other rows
    dense: Tensor | None = None  # replaces the rest, once somebody needs the memory


class RowMask(LazyTensor):
    _rows: _Rows

    def _lend(self) -> Tensor:
        rows = self._rows
        if rows.dense is not None:
            return rows.dense
        dense = rows.elsewhere.expand(self.shape).clone(memory_format=torch.contiguous_format)
        return dense.index_copy_(0, rows.numbers, rows.values)

    def _keep(self) -> Tensor:
        self._rows.dense = self._lend()
        return self._rows.dense

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._lend())


def row_mask(shape: torch.Size, numbers: Tensor, values: Tensor, elsewhere: Tensor) -> RowMask:
    mask: RowMask = tensor_without_memory(RowMask, shape, None, torch.bool)
    mask._rows = _Rows(numbers, values, elsewhere)
    return mask


def _elementwise(func: Any) -> Callable[..., Any]:
    def rule(*masks: Any) -> Any:
        if not all(isinstance(m, RowMask) and m._rows.dense is None for m in masks):
            return NotImplemented
        shape, rows = masks[0].shape, [mask._rows for mask in masks]
        if masks[-1].shape != shape or not torch.equal(rows[0].numbers, rows[-1].numbers):
            return NotImplemented
        values, elsewhere = func(*(r.values for r in rows)), func(*(r.elsewhere for r in rows))
        return row_mask(shape, rows[0].numbers, values, elsewhere)

    return rule


def _reduction(func: Any) -> Callable[..., Any]:
    def rule(mask: RowMask, **options: Any) -> Any:
        rows = mask._rows
        if rows.dense is not None or options.get("dtype") is not None:
            return NotImplemented
        others = rows.elsewhere * (mask.numel() - rows.values.numel())
        if func is aten.sum.default:
            return rows.values.sum() + others
        if len(rows.numbers) == len(mask):
            return func(rows.values)
        return func(torch.stack([func(rows.values), rows.elsewhere]))

    return rule


for _func in (
    aten.logical_not.default,
    aten.logical_and.default,
    aten.logical_or.default,
    aten.bitwise_not.default,
    aten.bitwise_and.Tensor,
    aten.bitwise_or.Tensor,
    aten.mul.Tensor,
):
    RowMask._rule(_func)(_elementwise(_func))
for _func in (aten.all.default, aten.any.default, aten.sum.default, is_any_true):
    RowMask._rule(_func)(_reduction(_func))
