"""The tensor that stands in `.grad` for a table that a fused optimizer trains.

Being a tensor, it is accumulated, cleared and hooked by PyTorch like any gradient. The operations
of common training loops act on its record. Every other operation sees the dense gradient.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bagjit._handback import FP32_OR_LESS
from bagjit._lookups import Part, batch_of_rows
from bagjit._record import Record, Shard, record_of, shard_of

__all__ = ["RecordedGradient", "Shard", "from_parts", "from_rows"]

aten = torch.ops.aten

# A rule returns NotImplemented to leave a call to the dense gradient.
_RULES: dict[object, Callable[..., Any]] = {}


class RecordedGradient(Tensor):
    record: Record

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["RecordedGradient"],
        record: Record,
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> "RecordedGradient":
        gradient = Tensor._make_wrapper_subclass(cls, record.shape, strides, dtype=dtype)
        gradient.record = record
        return gradient

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = _RULES.get(func)
        result = NotImplemented if rule is None else rule(*args, **kwargs)
        return _run_dense(func, args, kwargs) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape or not value.is_cpu:
            raise RuntimeError("a recorded gradient keeps its shape and device: zero_grad() first")
        Tensor.data.__set__(self, RecordedGradient(self.record, value.dtype))  # type: ignore[attr-defined]
        if isinstance(value, RecordedGradient):
            self.record = value.record
        else:
            self.record = replace(self.record, dense=value.detach().to_dense())

    def to_dense(self, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self.record.to_dense(dtype or self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        return _expose(self).numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.to_dense().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RecordedGradient(size={self.record.shape}, dtype={self.dtype})"


def from_parts(table: Tensor, parts: list[Part]) -> RecordedGradient:
    record = Record((table.shape[0], table.shape[1]), shard_of(table), parts)
    return RecordedGradient(record, table.dtype)


def from_rows(table: Tensor, rows: Tensor, values: Tensor) -> RecordedGradient:
    return from_parts(table, [(batch_of_rows(rows, values), 0)])


def _expose(gradient: RecordedGradient) -> Tensor:
    gradient.record.dense = gradient.to_dense()
    return gradient.record.dense


def _run_dense(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An argument that is written or viewed keeps its dense form; the others only lend one."""

    def unwrap(argument: Any, value: Any) -> Any:
        to_dense = RecordedGradient.to_dense if argument.alias_info is None else _expose
        return tree_map_only(RecordedGradient, to_dense, value)

    schema = func._schema.arguments
    by_name = {argument.name: argument for argument in schema}
    return func(
        *map(unwrap, schema, args),
        **{name: unwrap(by_name[name], value) for name, value in kwargs.items()},
    )


def _rule(*overloads: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(overloads, rule))
        return rule

    return register


@_rule(aten.detach.default, aten.alias.default)
def _alias(gradient: RecordedGradient) -> Any:
    return RecordedGradient(gradient.record, gradient.dtype, gradient.stride())


@_rule(aten.clone.default)
def _clone(gradient: RecordedGradient, **options: object) -> Any:
    return RecordedGradient(gradient.record.copy(), gradient.dtype)


@_rule(aten._to_copy.default)
def _cast(gradient: RecordedGradient, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    dtype = dtype or gradient.dtype
    if dtype not in FP32_OR_LESS or device not in (None, gradient.device):
        return NotImplemented
    return RecordedGradient(gradient.record.copy(), dtype)


# Autograd clones a gradient that it cannot take over with this and `copy_`.
@_rule(aten.new_empty_strided.default)
def _new_empty(gradient: RecordedGradient, size: Any, strides: Any, **options: Any) -> Any:
    if tuple(size) != gradient.shape or options.get("dtype") not in (None, gradient.dtype):
        return NotImplemented
    empty = Record(gradient.record.shape, gradient.record.shard)
    return RecordedGradient(empty, gradient.dtype, strides)


@_rule(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, RecordedGradient) and isinstance(source, RecordedGradient)):
        return NotImplemented
    copied = source.record.copy()
    target.record.clear()
    target.record.add(copied)
    return target


@_rule(aten.zero_.default)
def _zero(gradient: RecordedGradient) -> Any:
    gradient.record.clear()
    return gradient


@_rule(aten._foreach_zero_.default)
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
    if not isinstance(gradient, RecordedGradient) or not _can_add(gradient, other, alpha):
        return NotImplemented
    is_recorded = isinstance(other, RecordedGradient)
    gradient.record.add(other.record if is_recorded else record_of(other.detach().clone()))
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
        return not isinstance(factor, Tensor) or factor.ndim == 0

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
    if gradient.record.dense is not None or (low or 0) > 0 or (high or 0) < 0:
        return NotImplemented
    rows, values = gradient.record.sums()
    gradient.record.clear()
    gradient.record.parts.append((batch_of_rows(rows, values.clamp_(low, high)), 0))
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
@_rule(aten._foreach_norm.Scalar)
def _norm_each(gradients: Sequence[Tensor], order: float = 2, dtype: Any = None) -> Any:
    return [torch.linalg.vector_norm(gradient, order, dtype=dtype) for gradient in gradients]


@_rule(aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)
def _scale_each(gradients: Sequence[Tensor], factor: Any) -> None:
    for gradient in gradients:
        gradient.mul_(factor)


# GradScaler
@_rule(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        if not isinstance(gradient, RecordedGradient):
            torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, inverse_scale)
            continue
        if not math.isfinite(gradient.record.norm(2)):
            found_inf.fill_(1)
        gradient.record.multiply(float(inverse_scale))
