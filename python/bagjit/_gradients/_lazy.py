"""Tensors that stand for a table-sized one, and take its memory only when somebody needs it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from bagjit._pytorch._torch_private import arguments_of, is_in_compiler

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_FEWEST_VALUES_WARNED_OF = 1 << 20
_has_warned = False


class LazyTensor(Tensor):
    """An operation runs its rule. With none, or if that returns NotImplemented, it runs densely."""

    _rules: ClassVar[dict[object, Callable[..., Any]]]

    def __init_subclass__(cls) -> None:
        cls._rules = {}

    @classmethod
    def _rule(cls, *overloads: object) -> Callable[[_Rule], _Rule]:
        def register(rule: _Rule) -> _Rule:
            cls._rules.update(dict.fromkeys(overloads, rule))
            return rule

        return register

    @classmethod
    def _without_rule(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return NotImplemented

    def _is_dense(self) -> bool:
        """Whether it has a table's memory already."""
        raise NotImplementedError

    def _going_dense(self, cause: object) -> "LazyTensor":
        global _has_warned
        if not _has_warned and self.numel() >= _FEWEST_VALUES_WARNED_OF and not self._is_dense():
            _has_warned = True
            warnings.warn(
                f"{cause} needs the whole of a recorded gradient of shape {list(self.shape)}, "
                "which takes a table's memory and may cost many times the step. Norms, reductions, "
                "elementwise arithmetic and to_sparse() read only the rows that were looked up.",
                stacklevel=1,
            )
        return self

    def _lend(self) -> Tensor:
        """The dense form, to read."""
        raise NotImplementedError

    def _keep(self) -> Tensor:
        """The dense form, which from now on is this tensor's memory."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        rule = cls._rules.get(func)
        result = NotImplemented if rule is None else rule(*args, **kwargs)
        if result is NotImplemented:
            result = cls._without_rule(func, args, kwargs)
        return _run_densely(func, args, kwargs) if result is NotImplemented else result

    # These reach for the memory without the dispatcher. Whatever else does so gets an exception.

    def data_ptr(self) -> int:
        return self._going_dense("data_ptr")._keep().data_ptr()

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler asks for the storage of each parameter's gradient, only to learn its size.
        return Tensor.untyped_storage(self if is_in_compiler() else self._keep())

    def is_shared(self) -> bool:
        return self._lend().is_shared()  # type: ignore[no-any-return]

    def numpy(self, *, force: bool = False) -> Any:
        return self._going_dense("numpy")._keep().numpy(force=force)

    def __dlpack__(self, *args: Any, **options: Any) -> Any:
        return self._going_dense("DLPack")._keep().__dlpack__(*args, **options)

    def tolist(self) -> list[Any]:
        return self._lend().tolist()

    def to_dense(self, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        return self._lend().to(dtype or self.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._lend().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._lend())


def _run_densely(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An argument that is written or viewed keeps its dense form; the others only lend one."""
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], LazyTensor):
        raise RuntimeError(f"{func} cannot change a recorded gradient's shape or memory")

    def dense(argument: Any, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [dense(argument, element) for element in value]
        if not isinstance(value, LazyTensor):
            return value
        value._going_dense(func)
        return value._lend() if argument.alias_info is None else value._keep()

    arguments = arguments_of(func)
    by_name = {argument.name: argument for argument in arguments}
    return func(
        *map(dense, arguments, args),
        **{name: dense(by_name[name], value) for name, value in kwargs.items()},
    )
