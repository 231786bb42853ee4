"""Replaces a model's tables with quantized ones."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

import torch
from torch.nn import Module

from bagjit import _torchrec
from bagjit._extension._ops import ops
from bagjit._ids._maps import keys_of
from bagjit._pytorch._packed_rows import table_of
from bagjit._tables import (
    Formats,
    formats_of,
    modules_in,
    naming,
    place_of,
    shared_format,
    stored_weight,
    tables_among,
)
from bagjit.nn._float_source import served_weight
from bagjit.nn._members import Member, has_bags
from bagjit.nn._plain import has_own_forward
from bagjit.nn._quantized import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedTable
from bagjit.nn._table_names import name_table

Model = TypeVar("Model", bound=Module)
_VALUES_COMPARED_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class TableReport:
    name: str
    format: str
    bytes_before: int
    bytes_after: int
    relative_error: float  # the norm of the change, over the norm of the table
    max_error: float
    rows_lost: int  # those whose change is as large as they were, as if they had become zeros

    def __str__(self) -> str:
        table = f"table {self.name!r}" if self.name else "the table"
        return (
            f"{table}: {self.format}, {self.bytes_before:,} to "
            f"{self.bytes_after:,} bytes, relative error {self.relative_error:.3g}, "
            f"largest {self.max_error:.3g}"
        ) + f", rows lost: {self.rows_lost:,}" * (self.rows_lost > 0)


def quantize(
    model: Model, format: Formats = "int8", *, report: Callable[[TableReport], object] | None = None
) -> Model:
    """Replaces each Embedding and EmbeddingBag in `model` with a quantized one, and returns it.

    After an error nothing has changed.

    Tables that share a weight go on sharing one, so a format for one of them is for all. A table
    stays, with a warning, if it shares its weight with another kind of layer, has its own
    `forward`, has another quantized format or has a width that cannot be packed. If a mapping names
    it, that is an error. A sharded or scripted model is refused.

    Paths leave out `torch.compile`'s wrappers, and a table that was compiled by itself loses its
    wrapper. A TorchRec collection with a quantized table becomes converted.

    Args:
        model: It may be on the meta device, for `load_quantized`.
        format: One for all the tables that it would shrink. Or a mapping from tables' paths, or the
            ends of them, or a function of a path and its table. A table with no format stays.
        report: Gets an object for each table, and may be `print`. That has `name`, `format`,
            `bytes_before`, `bytes_after`, `max_error`, `relative_error` (the norm of the change
            over the table's) and `rows_lost` (the count of rows that changed by their own size).
    """
    tables = tables_among(modules_in(model), "quantize")
    formats = formats_of(tables, format)
    owners = _owners(model)
    replacements: dict[Member, QuantizedTable] = {}
    reports = []
    for tied in _by_weight(tables):
        name = tables[tied[0]][0]
        own_format = shared_format({tables[table][0]: formats[table] for table in tied})
        if own_format is None:
            continue
        if reason := _reason_to_leave(tied, own_format, owners):
            if isinstance(format, Mapping):
                raise ValueError(f"{name or 'the table'} {reason}")
            warnings.warn(f"bagjit.quantize left {name or 'the table'}: it {reason}", stacklevel=2)
        elif not isinstance(tied[0], QuantizedTable):
            with naming(name):
                replacements |= _quantized(tied, own_format)
            if report is not None:
                reports.append(_report(name, tied[0], replacements[tied[0]]))
    if not tables:
        warnings.warn("bagjit.quantize found no Embedding or EmbeddingBag", stacklevel=2)
    if report is not None:
        for each in reports:
            report(each)

    result: Module = model
    for table, replacement in replacements.items():
        name_table(replacement, tables[table][0])
        for path in tables[table]:
            if path:
                model.set_submodule(path, replacement)
            else:
                result = replacement
    for module in model.modules():
        # TorchRec's own forward would cast sample weights to the type of the packed rows.
        is_plain = _torchrec.class_of(module) is not None and "forward" not in vars(module)
        if is_plain and not _torchrec.has_own_forward(module) and _has_packed_table(module):
            _torchrec.convert(module)
    return cast(Model, result)


def _has_packed_table(collection: Module) -> bool:
    return any(isinstance(t, QuantizedTable) for t in _torchrec.tables_of(collection).values())


def _owners(model: Module) -> dict[int, dict[Module, str]]:
    """By the id of a parameter or buffer: the modules that hold it, with their paths."""
    owners: dict[int, dict[Module, str]] = {}
    for path, module in model.named_modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owners.setdefault(id(tensor), {})[module] = path
    return owners


def _by_weight(tables: Iterable[Member]) -> list[list[Member]]:
    groups: dict[object, list[Member]] = {}
    for table in tables:
        stored = None if isinstance(table, QuantizedTable) else stored_weight(table)
        groups.setdefault(table if stored is None else place_of(stored), []).append(table)
    return list(groups.values())


def _reason_to_leave(
    tied: list[Member], format: str, owners: Mapping[int, Mapping[Module, str]]
) -> str | None:
    first = tied[0]
    if isinstance(first, QuantizedTable):
        return None if first.format == format else f"is quantized already, to {first.format}"
    if any(map(has_own_forward, tied)):
        return "has its own forward, which a quantized table would not run"
    for table in tied:
        for module, path in owners.get(id(stored_weight(table)), {}).items():
            if module not in tied:
                return f"shares its weight with {path or 'the model'}, which needs floats"
    if len({(table.max_norm, table.max_norm and table.norm_type) for table in tied}) > 1:
        return "shares its weight with a table of another max_norm"
    return None


def _quantized(tied: list[Member], format: str) -> dict[Member, QuantizedTable]:
    def class_for(table: Module) -> type[QuantizedTable]:
        return QuantizedEmbeddingBag if has_bags(table) else QuantizedEmbedding

    first = class_for(tied[0]).from_float(tied[0], format)
    made = {tied[0]: first}
    for table in tied[1:]:
        keys = keys_of(first) if keys_of(table) is keys_of(tied[0]) else keys_of(table)
        made[table] = class_for(table)._in_place_of(
            table, first.weight, format, scale=first._fp8_scale(), _id_map=keys
        )
    return {table: quantized.train(table.training) for table, quantized in made.items()}


def _report(name: str, table: Module, quantized: QuantizedTable) -> TableReport:
    weight, width = served_weight(table, packs=False), quantized.embedding_dim
    step = max(1, _VALUES_COMPARED_AT_ONCE // max(1, width))
    packing, change, size, largest, lost = quantized._packing(), 0.0, 0.0, 0.0, 0
    for rows, packed in zip(weight.split(step), table_of(quantized).split(step), strict=True):
        if rows.numel():
            errors = ops.dequantize(packed, packing, width, torch.float32).double() - rows
            changes, sizes = errors.norm(dim=1), rows.double().norm(dim=1)
            change = math.hypot(change, changes.norm().item())
            size = math.hypot(size, sizes.norm().item())
            largest = max(largest, errors.abs().max().item())
            lost += int(((changes >= sizes) & (sizes > 0)).sum())
    nbytes, relative = (weight.nbytes, quantized.weight.nbytes), change / size if size else 0.0
    return TableReport(name, quantized.format, *nbytes, relative, largest, lost)
