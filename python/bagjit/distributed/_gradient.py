"""The ordinary gradient of a shard, as `torch.optim` gets it.

It holds this rank's rows. Its norm, and GradScaler's search for overflow, cover the whole table, so
that all ranks clip by one factor and skip the same steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._pytorch import _torch_private as private
from bagjit.distributed._table import TableShard


class ShardGradient(Tensor):
    """What is computed from it is a plain tensor."""

    _all_reduce: Callable[[Tensor, str], object]
    _is_split: bool

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _RULES.get(getattr(func, "__name__", ""), _locally)(func, *args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def mark_after_backward(tables: Sequence[TableShard]) -> None:
    """Autograd keeps no subclass that it is given, but adds into one that it finds."""

    def mark() -> None:
        for table in tables:
            if not table._layout.replicated and type(grad := table.weight.grad) is Tensor:
                _mark(grad, table._exchange.all_reduce, table._layout.split)

    private.after_backward_pass(mark)


def _mark(rows: Any, all_reduce: Callable[[Tensor, str], object], is_split: bool) -> None:
    rows.__class__ = ShardGradient  # `as_subclass` takes no sparse tensor
    rows._all_reduce, rows._is_split = all_reduce, is_split


def _locally(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return Tensor.__torch_function__(func, (), args, kwargs)


def _keeping_the_mark(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    result, gradient = _locally(func, *args, **kwargs), (*args, *kwargs.values())[0]
    _mark(result, gradient._all_reduce, gradient._is_split)
    return result


def _without_the_mark(func: Any, gradient: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return func(_locally(Tensor.detach, gradient), *args, **kwargs)


def _norm(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input", "ord", "dim"), args, strict=False)) | kwargs
    gradient, order, dims = given.get("input"), given.get("ord", given.get("p")), given.get("dim")
    if not isinstance(gradient, ShardGradient):
        return _locally(func, *args, **kwargs)
    dims = [dims] if isinstance(dims, int) else dims or range(gradient.ndim)
    if all(dim % gradient.ndim for dim in dims):
        return _locally(func, *args, **kwargs)
    is_entrywise = order in (None, "fro") or func is not torch.linalg.norm
    order = 2 if order in (None, "fro") else order
    if len(dims) < gradient.ndim or not is_entrywise or order == "nuc" or order <= 0:
        if not gradient._is_split:
            return _locally(func, *args, **kwargs)
        raise NotImplementedError(
            "this norm of a row-wise table's gradient would cover only one rank's rows. "
            "For an optimizer that needs it, shard the table table-wise"
        )

    # PyTorch refuses the infinity norm of no rows.
    rows = _locally(Tensor.detach, gradient)
    rows = rows if rows.numel() else rows.new_zeros([1] * rows.ndim)
    norm = func(rows, *args[1:], **{k: v for k, v in kwargs.items() if k != "input"})
    total = norm.to(torch.float64, copy=True)
    if order == math.inf:
        both = torch.stack([total, total.isnan()])  # a maximum across ranks may drop a NaN
        gradient._all_reduce(both, "max")
        return norm.copy_(both[0].where(both[1] == 0, math.nan))
    gradient._all_reduce(total.pow_(order), "sum")
    return norm.copy_(total.pow_(1 / order))


def _norm_each(func: Any, gradients: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return [torch.linalg.vector_norm(each, *args, **kwargs) for each in gradients]


def _unscale(func: Any, gradients: Sequence[Tensor], found_inf: Tensor, /, *args: Any) -> None:
    _locally(func, gradients, found_inf, *args)
    marked = (each for each in gradients if isinstance(each, ShardGradient))
    for all_reduce in dict.fromkeys(each._all_reduce for each in marked):
        all_reduce(found_inf, "max")


# By name, which a function shares with its method and its twin in torch.linalg.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    "_foreach_norm": _norm_each,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **dict.fromkeys(("detach", "coalesce", "_values"), _keeping_the_mark),
    **dict.fromkeys(("to_dense", "__deepcopy__", "__reduce_ex__"), _without_the_mark),
}
