"""Answers arithmetic and reductions on a recorded gradient from the rows that it touches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bagjit._gradients._lazy import LazyTensor
from bagjit._pytorch import _torch_private as private

aten = torch.ops.aten


@dataclass
class Rows:
    """A matrix of which all rows are the same, but for those in `numbers`."""

    numbers: Tensor  # ascending
    values: Tensor  # their rows; then, if there are other rows, one for them all
    count: int

    @classmethod
    def among_zeros(cls, numbers: Tensor, values: Tensor, count: int) -> "Rows":
        zeros = values.new_zeros(int(len(numbers) < count), values.shape[1])
        return cls(numbers, torch.cat([values, zeros]), count)

    def spread(self, values: Tensor) -> Tensor:
        """For each row of the matrix, its own of `values`."""
        whole = values[-1:].expand(self.count, *values.shape[1:])
        whole = whole.clone(memory_format=torch.contiguous_format)
        return whole.index_copy_(0, self.numbers, values[: len(self.numbers)])

    def total(self, values: Tensor, dims: list[int]) -> Tensor:
        """The sum of `spread(values)` over dimensions that include the first."""
        own, others = values[: len(self.numbers)], values[len(self.numbers) :]
        return own.sum(dims) + others.sum(dims) * (self.count - len(own))


class ByRows(LazyTensor):
    """It has the shape of its `Rows`, or is a view of them as a whole."""

    def _rows(self) -> Rows | None:
        """None once it is dense."""
        raise NotImplementedError

    @classmethod
    def _without_rule(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if private.may_write(func) or torch.Tag.nondeterministic_seeded in func.tags:
            return NotImplemented
        if torch.Tag.pointwise in func.tags or func is private.to_copy:
            return _pointwise(func, args, kwargs)
        reduce = _REDUCTIONS.get(func.overloadpacket)
        if reduce is None or not isinstance(args[0], ByRows) or not args[0].numel():
            return NotImplemented
        names = [argument.name for argument in private.arguments_of(func)]
        options = dict(zip(names[1:], args[1:], strict=False)) | kwargs
        return _reduction(func, reduce, args[0], options)

    def to_sparse(self, *args: Any, **options: Any) -> Tensor:
        rows = self._rows()
        if rows is not None and self.shape == (rows.count, rows.values.shape[1]):
            found = rows.values.to_sparse(*args, **options)
            if found.is_sparse and not rows.values[len(rows.numbers) :].any():
                indices = found.indices().clone()
                indices[0] = rows.numbers[indices[0]]
                return torch.sparse_coo_tensor(
                    indices, found.values(), self.shape, check_invariants=False, is_coalesced=True
                )
        return self._going_dense("to_sparse")._lend().to_sparse(*args, **options)


@dataclass
class _Memory:
    rows: Rows
    dense: Tensor | None = None  # replaces them, once somebody needs the memory


class RowResult(ByRows):
    """The result of arithmetic on a recorded gradient, without a table's memory."""

    _memory: _Memory

    def _rows(self) -> Rows | None:
        return None if self._is_dense() else self._memory.rows

    def _is_dense(self) -> bool:
        return self._memory.dense is not None

    def _lend(self) -> Tensor:
        rows, dense = self._memory.rows, self._memory.dense
        return (rows.spread(rows.values) if dense is None else dense).view(self.shape)

    def _keep(self) -> Tensor:
        self._memory.dense = self._lend()
        return self._lend()


def _result(memory: _Memory, shape: Sequence[int]) -> RowResult:
    dtype = memory.rows.values.dtype
    result: RowResult = private.tensor_without_memory(RowResult, shape, None, dtype)
    result._memory = memory
    return result


def viewed_shape(tensor: Tensor, shape: Sequence[int]) -> torch.Size:
    return torch.empty(tensor.shape, device="meta").view(shape).shape


@RowResult._rule(aten.view.default, aten.detach.default)
def _view(result: RowResult, shape: Sequence[int] | None = None) -> RowResult:
    return _result(result._memory, result.shape if shape is None else viewed_shape(result, shape))


def _pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each operand must be a scalar, or have the same rows as the others."""
    tensors = [t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)]
    whole = {id(t): t for t in tensors if t.ndim or isinstance(t, LazyTensor)}
    is_plain = kwargs.get("device") in (None, tensors[0].device)
    if not (is_plain and kwargs.get("layout") in (None, torch.strided)):
        return NotImplemented
    lazy = {key: t for key, t in whole.items() if isinstance(t, ByRows)}
    if len(lazy) < len(whole) or len(shapes := {t.shape for t in lazy.values()}) != 1:
        return NotImplemented
    found = {key: rows for key, t in lazy.items() if (rows := t._rows()) is not None}
    if len(found) < len(lazy):
        return NotImplemented
    first, *others = found.values()
    if not all(r.count == first.count and torch.equal(r.numbers, first.numbers) for r in others):
        return NotImplemented

    def own(value: object) -> object:
        return found[id(value)].values if id(value) in found else value

    values = func(*map(own, args), **{name: own(value) for name, value in kwargs.items()})
    if not isinstance(values, Tensor):
        return NotImplemented
    return _result(_Memory(Rows(first.numbers, values, first.count)), shapes.pop())


# Takes the rows, the operator's result on their values, the dimensions, and the other arguments.
_Reduce = Callable[[Rows, Any, list[int], dict[str, Any]], Any]


def _reduction(func: Any, reduce: _Reduce, tensor: ByRows, options: dict[str, Any]) -> Any:
    if any(isinstance(value, Tensor) for value in options.values()) or not tensor.ndim:
        return NotImplemented
    given = options.get("dim")
    listed = [given] if isinstance(given, int) else given or ()
    dims = {dim % tensor.ndim for dim in listed}
    is_whole = len(dims) in (0, tensor.ndim)
    if given == [] or (rows := tensor._rows()) is None:
        return NotImplemented
    if tensor.shape != (rows.count, rows.values.shape[1]) and (dims or options.get("keepdim")):
        return NotImplemented
    is_one_for_many = len(rows.values) == 1 < rows.count  # of which `var` would warn
    part = func(rows.values.expand(2, -1) if is_one_for_many else rows.values, **options)
    if not isinstance(part, Tensor):
        return NotImplemented
    if dims == {1}:
        return rows.spread(part)
    result = reduce(rows, part, [0, 1] if is_whole else [0], options)
    return result if result is NotImplemented else result.to(part.dtype).reshape(part.shape)


def _wide(rows: Rows, options: dict[str, Any]) -> Tensor:
    values = rows.values.to(options.get("dtype") or rows.values.dtype)
    return values.double() if values.is_floating_point() else values


def _sum(rows: Rows, part: Tensor, dims: list[int], options: dict[str, Any]) -> Tensor:
    return rows.total(_wide(rows, options), dims)


def _mean(rows: Rows, part: Tensor, dims: list[int], options: dict[str, Any]) -> Tensor:
    return _sum(rows, part, dims, options) / (rows.count * rows.values.shape[1] // part.numel())


def _variance(rows: Rows, part: Tensor, dims: list[int], options: dict[str, Any]) -> Tensor:
    squares = (_wide(rows, options) - _mean(rows, part, dims, options)).abs().square()
    correction = options.get("correction", options.get("unbiased"))
    count = rows.count * rows.values.shape[1] // part.numel()
    return rows.total(squares, dims) / max(count - (1 if correction is None else correction), 0)


def _norm(rows: Rows, part: Tensor, dims: list[int], options: dict[str, Any]) -> Any:
    order = options.get("ord", 2)
    if math.isinf(order) or not rows.values[len(rows.numbers) :].any():
        return part
    if order == 0:
        return rows.total(rows.values != 0, dims)
    return rows.total(_wide(rows, options).abs() ** order, dims) ** (1 / order)


_REDUCTIONS: dict[object, _Reduce] = {
    aten.sum: _sum,
    aten.mean: _mean,
    aten.var: _variance,
    aten.std: lambda *arguments: _variance(*arguments).sqrt(),
    aten.linalg_vector_norm: _norm,
    aten.count_nonzero: lambda rows, part, dims, options: rows.total(rows.values != 0, dims),
    # One row counts as much as many of the same.
    **dict.fromkeys(
        (aten.max, aten.min, aten.amax, aten.amin, aten.any, aten.all, private.is_any_true),
        lambda rows, part, dims, options: part,
    ),
}
