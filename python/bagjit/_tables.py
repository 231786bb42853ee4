"""Finds the tables of a model, and the format that a caller wants for each."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from bagjit.nn._members import MEMBERS

# One for all tables, one for each by its path or the end of it, or a function of path and table.
Formats = str | Mapping[str, str | None] | Callable[[str, Module], str | None] | None


def tables_in(model: Module, action: str) -> dict[Any, list[str]]:
    """Each table, and every path to it. The wrappers of `torch.compile` are no part of a path."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}: must be a torch.nn.Module")
    found: dict[Any, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        path = ".".join(name for name in path.split(".") if name != "_orig_mod")
        if type(module).__module__ == "bagjit.distributed._table":  # which is slow to import
            raise ValueError(
                f"{path} is sharded: load its checkpoint into a plain model, and {action} that"
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{path or 'the model'} is scripted: {action} the original")
        if isinstance(module, MEMBERS):
            found.setdefault(module, []).append(path)
    return found


def formats_of(tables: Mapping[Any, list[str]], formats: Formats) -> dict[Any, str | None]:
    """None leaves a table as it is."""
    if formats is None or isinstance(formats, str):
        return dict.fromkeys(tables, formats)
    if not isinstance(formats, Mapping):
        if not callable(formats):
            raise TypeError(f"format = {formats!r}: must be a name, a mapping or a function")
        return {table: formats(paths[0], table) for table, paths in tables.items()}
    chosen: dict[Any, str | None] = {}
    for key, format in formats.items():
        matches = [table for table, paths in tables.items() if key in paths] or [
            table for table, paths in tables.items() if any(p.endswith(f".{key}") for p in paths)
        ]
        if len({tables[table][0] for table in matches}) != 1:
            names = [paths[0] for paths in tables.values()]
            raise ValueError(f"format has the key {key!r}: must name exactly one of {names}")
        for table in matches:
            if chosen.setdefault(table, format) != format:
                raise ValueError(f"format names {tables[table][0]} twice, with different formats")
    return dict.fromkeys(tables) | chosen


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
def naming(table: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise type(error)(f"{table or 'the table'}: {error}") from None
