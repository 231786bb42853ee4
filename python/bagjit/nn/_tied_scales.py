"""Finds the FP8 tables that share their bytes. Each has a scale of its own, which must follow."""

import weakref
from typing import Any

from torch import Tensor
from torch.nn import Module

from bagjit._pytorch._packed_rows import table_of

_tables: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def note_table(table: Module) -> None:
    _tables[id(table)] = table


def tables_holding(rows: Tensor) -> list[Any]:
    if not (address := _address_of(rows)):
        return []
    tables = (reference() for reference in _tables.valuerefs())  # a copy, as threads may add some
    return [each for each in tables if each is not None and _address_of(table_of(each)) == address]


def _address_of(rows: Tensor) -> int:
    return rows.data_ptr() if type(rows) is Tensor else 0
