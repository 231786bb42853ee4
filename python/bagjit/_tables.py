"""Finds the tables of a model, and the format that a caller wants for each."""

import math
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from bagjit._extension._ops import ops
from bagjit._pytorch._handback import is_table
from bagjit.nn._float_source import evaluated_weight
from bagjit.nn._members import MEMBERS, Member
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import FORMATS, codes_per_byte

# One for all tables, one for each by its path or the end of it, or a function of path and table.
Formats = str | Mapping[str, str | None] | Callable[[str, Module], str | None] | None
_Module = TypeVar("_Module", bound=Module)


def unwrapped(model: Module) -> Module:
    """So that the names are those of the plain model."""
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    return unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def modules_in(model: Module, left_out: Container[Module] = ()) -> dict[Module, list[str]]:
    """Each module, and every path to it. The wrappers of `torch.compile` are no part of a path."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}: must be a torch.nn.Module")
    found: dict[Module, list[str]] = {}

    def visit(module: Module | None, path: str) -> None:
        if (module := getattr(module, "_orig_mod", module)) is not None and module not in left_out:
            found.setdefault(module, []).append(path)
            for name, child in module._modules.items():  # `named_children` lists a tied one once
                visit(child, f"{path}.{name}" if path else name)

    visit(model, "")
    return found


def is_shard(module: Module) -> bool:
    return type(module).__module__ == "bagjit.distributed._table"  # which is slow to import


def tables_among(modules: Mapping[Module, list[str]], action: str) -> dict[Member, list[str]]:
    for module, (path, *_) in modules.items():
        if is_shard(module):
            raise ValueError(
                f"{path} is sharded: load its checkpoint into a plain model, and {action} that"
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{path or 'the model'} is scripted: {action} the original")
    return {module: paths for module, paths in modules.items() if isinstance(module, MEMBERS)}


def named_by(key: str, modules: Mapping[_Module, list[str]], argument: str) -> list[_Module]:
    """The module with this path, or with this end of one. A loaded table may be several."""
    matches = [module for module, paths in modules.items() if key in paths] or [
        module for module, paths in modules.items() if any(p.endswith(f".{key}") for p in paths)
    ]
    if len({modules[module][0] for module in matches}) != 1:
        names = [paths[0] for paths in modules.values()]
        raise ValueError(f"{argument} has the key {key!r}: must name exactly one of {names}")
    return matches


def formats_of(tables: Mapping[Member, list[str]], formats: Formats) -> dict[Member, str | None]:
    """None leaves a table as it is. A format that a mapping names is never dropped."""
    if isinstance(formats, Mapping):
        chosen: dict[Member, str | None] = {}
        for key, format in formats.items():
            for table in named_by(key, tables, "format"):
                if chosen.setdefault(table, format) != format:
                    name = tables[table][0]
                    raise ValueError(f"format names {name} twice, with different formats")
        return dict.fromkeys(tables) | chosen
    if formats is None or isinstance(formats, str):
        chosen = {table: formats if _shrinks(table, formats) else None for table in tables}
    elif callable(formats):
        chosen = {table: formats(paths[0], table) for table, paths in tables.items()}
    else:
        raise TypeError(f"format = {formats!r}: must be a name, a mapping or a function")
    for table, format in chosen.items():
        if _packs(format, table) and not _can_pack(table, format):
            name, width = tables[table][0] or "the table", table.embedding_dim
            message = f"{name} stays as it is: {format} cannot pack its rows, of width {width}"
            warnings.warn(message, stacklevel=3)
            chosen[table] = None
    return chosen


def _packs(format: str | None, table: Module) -> TypeGuard[str]:
    return format in FORMATS and not isinstance(table, QuantizedTable)


def _shrinks(table: Module, format: str | None) -> bool:
    """False only for rows that packing would make no smaller, since each gets a scale and bias."""
    if not _packs(format, table):
        return True
    weight = evaluated_weight(table)
    codes = math.ceil(weight.shape[1] / codes_per_byte(format))
    return bool(codes + ops.row_bytes(FORMATS[format], 0) < weight.shape[1] * weight.itemsize)


def _can_pack(table: Module, format: str) -> bool:
    weight = evaluated_weight(table)
    return is_table(weight, ValueError) and weight.shape[1] % codes_per_byte(format) == 0


def stored_weight(table: Module) -> Tensor | None:
    """None for one that is computed, since reading that may change the table."""
    return table._parameters.get("weight", table._buffers.get("weight"))


def place_of(weight: Tensor) -> object:
    """Equal for tied weights, which `load_state_dict(assign=True)` leaves as distinct objects."""
    address = weight.data_ptr() if type(weight) in (Tensor, Parameter) else 0
    return (address, weight.shape, weight.stride(), weight.dtype) if address else id(weight)


def shared_format(tied: Mapping[str, str | None]) -> str | None:
    """Of tables that share a weight, by their names."""
    formats = {format for format in tied.values() if format is not None}
    if len(formats) > 1:
        raise ValueError(f"{' and '.join(tied)} share a weight, so must share a format")
    return min(formats, default=None)


@contextmanager
def naming(path: str, kind: str = "table") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        name = f"{kind} {path!r}" if path else f"the {kind}"
        raise type(error)(f"{name}: {error}") from None
