"""Keeps a quantized table's bytes from passing for floats, in a state and in a model's code."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

if TYPE_CHECKING:
    from bagjit.nn._quantized import QuantizedTable

_READERS_OF_PACKED_ROWS = "bagjit.", "fbgemm.", "quantized."  # namespaces of operators
_TO_NUMBERS = frozenset(("numpy", "tolist", "item", "__array__", "__dlpack__", "__float__"))


def stored_form(rows: Tensor, width: int) -> Tensor:
    """Rows with the float table's shape get a third dimension, so that no loader casts them."""
    return rows.unsqueeze(2) if rows.shape[1:] == (width,) else rows


def as_rows(stored: Tensor) -> Tensor:
    return stored.squeeze(2) if stored.ndim == 3 else stored


def unguarded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(unguarded, value))
    return value.stored if type(value) is PackedRows else value


class PackedRows(Tensor):
    """Stands for the bytes `stored`, in every operation that takes and gives no floats."""

    stored: Tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "copy_":
            _require_one_meaning([*args, *(kwargs or {}).values()])
        args = unguarded(args)
        kwargs = {key: unguarded(value) for key, value in (kwargs or {}).items()}
        is_explicit = name == "view" and isinstance(kwargs.get("dtype", args[-1]), torch.dtype)
        reads_no_bytes = name.startswith("new_") or name.endswith("_like")
        if is_explicit or reads_no_bytes or str(func).startswith(_READERS_OF_PACKED_ROWS):
            return func(*args, **kwargs)
        if name in _TO_NUMBERS or _has_floats([args, list(kwargs.values())]):
            _refuse(name)
        result = func(*args, **kwargs)
        if _has_floats(result):
            _refuse(name)
        return result if name == "__reduce_ex__" else _guarded(result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """For what calls an operator from C++, as `torch.as_tensor` and TorchScript do."""
        return cls.__torch_function__(func, types, args, kwargs)


class _Described:
    """What a capture sees of the bytes: compilers cannot follow a PackedRows."""

    def __init__(self, stored: Tensor) -> None:
        self.shape, self.dtype, self.device = stored.shape, stored.dtype, stored.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, index: object) -> NoReturn:
        _refuse("indexing")


class HoldsPackedRows(Module):
    """Its buffer `weight` is a plain tensor, which reading the attribute wraps."""

    def _meaning_of_bytes(self) -> tuple[str, float]:
        """The format and the scale."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name != "weight" or not isinstance(value, Tensor):
            return value
        if torch.compiler.is_compiling():
            return _Described(value)
        guard = _kept[self] = _guarded(value)
        return guard


def table_of(module: Module) -> Tensor:
    """The matrix that the kernels read, of a table of any kind."""
    if isinstance(module, HoldsPackedRows):
        return as_rows(module._buffers["weight"])  # type: ignore[arg-type]
    return module.weight  # type: ignore[return-value]


# A weight is always the same object, also in the modules that share it.
_by_id: weakref.WeakValueDictionary[int, PackedRows] = weakref.WeakValueDictionary()
_kept: weakref.WeakKeyDictionary[HoldsPackedRows, PackedRows] = weakref.WeakKeyDictionary()
# The FP8 tables. Those that share their bytes each have a scale of their own, which must follow.
scaled_tables: weakref.WeakValueDictionary[int, "QuantizedTable"] = weakref.WeakValueDictionary()


def tables_holding(rows: Tensor) -> list["QuantizedTable"]:
    if not (address := _address_of(rows)):
        return []
    tables = (
        reference() for reference in scaled_tables.valuerefs()
    )  # a copy, as threads may add some
    return [each for each in tables if each is not None and _address_of(table_of(each)) == address]


def _address_of(rows: Tensor) -> int:
    return rows.data_ptr() if type(rows) is Tensor else 0


def keeping_types(
    fn: Callable[[Tensor], Tensor], buffers: Sequence[Tensor | None]
) -> Callable[[Tensor], Tensor]:
    """`fn`, except that where it would cast one of `buffers`, it only moves it."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is buffer for buffer in buffers):
            return fn(tensor)
        sample = fn(tensor.new_empty(0))
        return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

    return apply


def _guarded(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        return type(value)([_guarded(each) for each in value])
    if type(value) is not Tensor or value.dtype == torch.bool:
        return value
    if (guard := _by_id.get(id(value))) is None:
        guard = _by_id[id(value)] = value.as_subclass(PackedRows)
        guard.stored = value
    return guard


def _require_one_meaning(operands: Sequence[object]) -> None:
    """Bytes that are copied between tables leave their format and scale behind."""
    storages = [each.stored.untyped_storage() for each in operands if type(each) is PackedRows]
    meanings = {
        table._meaning_of_bytes()
        for table, guard in list(_kept.items())
        if any(guard.stored.untyped_storage() is storage for storage in storages)
    }
    if len(meanings) > 1:
        raise RuntimeError(
            "copy_ would read one quantized table's bytes in another's format or scale: "
            "use load_state_dict, which copies those too"
        )


def _has_floats(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_floats, value))
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _refuse(operation: str) -> NoReturn:
    raise RuntimeError(  # an arithmetic operator would replace a TypeError with its own
        f"{operation} would take the packed bytes of a quantized table's weight for its values: "
        "call the table or its dequantize(), or leave it out of bagjit.quantize. "
        "weight.view(torch.uint8) gives the bytes"
    )
