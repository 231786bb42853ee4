"""The tensor that stands in `.grad` for a table that a fused optimizer trains.

Being a tensor, it is accumulated, cleared and hooked by PyTorch like any gradient. The operations
of common training loops act on its record, and logging reads its rows. Every other operation sees
the dense gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bagjit._C import part_of_rows
from bagjit._gradients._by_rows import ByRows, Rows, viewed_shape
from bagjit._gradients._terms import Record, record_of
from bagjit._pytorch import _torch_private as private
from bagjit._pytorch._handback import FP32_OR_LESS

aten = torch.ops.aten


class _OfRecord(ByRows):
    record: Record

    def _is_dense(self) -> bool:
        return self.record.every_row or self.record.dense is not None

    def _rows(self) -> Rows | None:
        if self._is_dense():
            return None
        rows, values = self.record.sums()
        return Rows.among_zeros(rows, values.to(self.dtype), self.record.shape[0])

    def _lend(self) -> Tensor:
        return self.record.to_dense(self.dtype).view(self.shape)

    def _keep(self) -> Tensor:
        return self.record.make_dense(self.dtype).view(self.shape)


class _RecordView(_OfRecord):
    """A recorded gradient in another shape."""


class RecordedGradient(_OfRecord):
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape or not value.is_cpu:
            raise RuntimeError("a recorded gradient keeps its shape and device: zero_grad() first")
        Tensor.data.__set__(self, as_tensor(self.record, value.dtype))  # type: ignore[attr-defined]
        if isinstance(value, RecordedGradient):
            self.record = value.record
        else:
            dense = value.detach().to_dense()
            parts = list(self.record.parts)
            self.record = replace(self.record, parts=parts, ordinary=None, dense=dense)

    def to_dense(self, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self.record.to_dense(dtype or self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RecordedGradient(size={tuple(self.shape)}, dtype={self.dtype})"


_rule = RecordedGradient._rule


def as_tensor(
    record: Record, dtype: torch.dtype, strides: Sequence[int] | None = None
) -> RecordedGradient:
    gradient: RecordedGradient = private.tensor_without_memory(
        RecordedGradient, record.shape, strides, dtype
    )
    gradient.record = record
    return gradient


@_rule(aten.detach.default, aten.alias.default)
def _alias(gradient: RecordedGradient) -> Any:
    return as_tensor(gradient.record, gradient.dtype, gradient.stride())


@_rule(aten.view.default)
@_RecordView._rule(aten.view.default, aten.detach.default)
def _view(gradient: _OfRecord, shape: Sequence[int] | None = None) -> Any:
    shape = gradient.shape if shape is None else viewed_shape(gradient, shape)
    cls = RecordedGradient if shape == gradient.record.shape else _RecordView
    view = private.tensor_without_memory(cls, shape, None, gradient.dtype)
    view.record = gradient.record
    return view


@_rule(aten.clone.default)
def _clone(gradient: RecordedGradient, **options: object) -> Any:
    return as_tensor(gradient.record.copy(), gradient.dtype)


@_rule(private.to_copy)
def _cast(gradient: RecordedGradient, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    dtype = dtype or gradient.dtype
    if dtype not in FP32_OR_LESS or device not in (None, gradient.device):
        return NotImplemented
    return as_tensor(gradient.record.copy(), dtype)


# Autograd clones a gradient that it cannot take over with this and `copy_`.
@_rule(aten.new_empty_strided.default)
def _new_empty(gradient: RecordedGradient, size: Any, strides: Any, **options: Any) -> Any:
    if tuple(size) != gradient.shape or options.get("dtype") not in (None, gradient.dtype):
        return NotImplemented
    empty = Record(gradient.shape, [], gradient.record.shard, gradient.record.table_id)
    return as_tensor(empty, gradient.dtype, strides)


@_rule(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, RecordedGradient) and isinstance(source, RecordedGradient)):
        return NotImplemented
    if target.shape != source.shape:
        return NotImplemented
    copied = source.record.copy()
    target.record.clear()
    target.record.add(copied)
    return target


@_rule(aten.zero_.default)
def _zero(gradient: RecordedGradient) -> Any:
    gradient.record.clear()
    return gradient


@_rule(private.foreach_zero)
def _zero_each(gradients: Sequence[Tensor]) -> None:
    for gradient in gradients:
        gradient.zero_()


def _can_add(gradient: Tensor, other: object, alpha: float) -> bool:
    return (
        isinstance(other, Tensor)
        and (other.shape, other.dtype, alpha) == (gradient.shape, gradient.dtype, 1)
        and other.is_cpu
    )


@_rule(aten.add_.Tensor)
def _accumulate(gradient: Tensor, other: Any, alpha: float = 1) -> Any:
    if not _can_add(gradient, other, alpha):
        return NotImplemented
    if not isinstance(gradient, RecordedGradient):
        if gradient.layout != torch.strided or not isinstance(other, RecordedGradient):
            return NotImplemented
        other.record.add_to(gradient)
    elif isinstance(other, RecordedGradient):
        gradient.record.add(other.record)
    elif other.layout == torch.strided:
        gradient.record.add_ordinary(other.to_dense())
    else:
        gradient.record.add(record_of(other.detach().clone()))
    return gradient


@_rule(aten.add.Tensor)
def _add(first: Tensor, second: Any, alpha: float = 1) -> Any:
    if not _can_add(first, second, alpha):
        return NotImplemented
    if not isinstance(first, RecordedGradient):
        first, second = second, first
    return _accumulate(first.clone(), second)


def _register_scaling(in_place: Any, out_of_place: Any, power: int) -> None:
    def can_scale(factor: Any) -> bool:
        if isinstance(factor, Tensor):
            return factor.ndim == 0 and not factor.is_complex()
        return not isinstance(factor, complex)

    @_rule(in_place.Tensor, in_place.Scalar)
    def scale(gradient: Any, factor: Any) -> Any:
        if not can_scale(factor) or (power < 0 and factor == 0):
            return NotImplemented
        gradient.record.multiply(float(factor) ** power)
        return gradient

    @_rule(out_of_place.Tensor, out_of_place.Scalar)
    def scaled(gradient: Any, factor: Any) -> Any:
        if power > 0 and isinstance(factor, RecordedGradient):
            gradient, factor = factor, gradient
        return scale(gradient.clone(), factor) if can_scale(factor) else NotImplemented


_register_scaling(aten.mul_, aten.mul, 1)
_register_scaling(aten.div_, aten.div, -1)


@_rule(aten.clamp_.default)
def _clamp(gradient: RecordedGradient, low: Any = None, high: Any = None) -> Any:
    record = gradient.record
    if gradient._is_dense() or (low or 0) > 0 or (high or 0) < 0:
        return NotImplemented
    rows, values = record.sums()
    values.clamp_(low, high)
    record.clear()
    record.parts.append(part_of_rows(rows, values))
    return gradient


@_rule(aten.linalg_vector_norm.default)
def _norm(
    gradient: RecordedGradient,
    order: float = 2,
    dim: object = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if order <= 0 or dim is not None or keepdim:
        return NotImplemented
    return gradient.record.norm(order).to(dtype or gradient.dtype)


# `clip_grad_norm_(foreach=True)`
@_rule(private.foreach_norm)
def _norm_each(gradients: Sequence[Tensor], order: float = 2, dtype: Any = None) -> Any:
    return [torch.linalg.vector_norm(gradient, order, dtype=dtype) for gradient in gradients]


@_rule(*private.foreach_mul)
def _scale_each(gradients: Sequence[Tensor], factor: Any) -> None:
    for gradient in gradients:
        gradient.mul_(factor)


# GradScaler
@_rule(private.unscale)
def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if not isinstance(gradient, RecordedGradient):
            private.unscale([gradient], found_inf, inverse_scale)
            continue
        if not math.isfinite(gradient.record.norm(2)):
            found_inf.fill_(1)
        gradient.record.multiply(float(inverse_scale))


# Still a gradient, so that an optimizer that is given it updates the same rows.
@_rule(aten.abs.default)
def _abs(gradient: RecordedGradient) -> Any:
    if gradient._is_dense():
        return NotImplemented
    like, (rows, values) = gradient.record, gradient.record.sums()
    parts = [part_of_rows(rows, values.abs_())]
    return as_tensor(Record(like.shape, parts, like.shard, like.table_id), gradient.dtype)
