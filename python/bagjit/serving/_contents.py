"""A model's tables and features, as csrc/owned/model_files.cpp takes them."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from bagjit._ids._maps import Hashing, IdMap, as_int64, keys_of
from bagjit._plan import NO_POOLING, SUM, UNPACKED
from bagjit._pytorch._arguments import padding_of, pooling_of
from bagjit._pytorch._handback import FLOATS
from bagjit._tables import (
    Formats,
    formats_of,
    modules_in,
    named_by,
    naming,
    place_of,
    shared_format,
    tables_among,
)
from bagjit.nn._float_source import evaluated_weight, served_weight
from bagjit.nn._members import takes_last_offset
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import FORMATS
from bagjit.serving._features import Found, features_of, unwrapped
from bagjit.serving._loaded import LoadedModel
from bagjit.serving._refusals import require_servable
from bagjit.serving._sources import Source
from bagjit.serving._torchrec_wrappers import mapped_rows, wrappers_among

# The values of bagjit::Format.
_CODES = {"fp32": 0, "bf16": 1, "fp16": 2} | FORMATS


class Table(NamedTuple):
    name: bytes
    weight: Tensor
    packing: int
    width: int
    row_map: Tensor | None
    id_map: object | None
    hashed: bool
    saved_as: int | None
    ids: Tensor | None = None  # in place of `id_map`: the id of each of the first rows, as int64
    default_row: bool = False  # whether an unknown id reads the last row
    # From a first row and a count to those rows. `weight` then gives only its shape and type.
    read_rows: Callable[[int, int], Tensor] | None = None


class Feature(NamedTuple):
    name: bytes
    table: int
    pooling: int
    padding_idx: int | None
    weighted: bool
    include_last_offset: bool
    position_weights: Tensor | None = None  # fp32
    sequence: bool = False


class Choices(NamedTuple):
    """What the user says of a save."""

    format: Formats
    leave_out: tuple[str, ...]
    sequences: tuple[str, ...]


class Selection:
    """The modules of a model that a file is to stand for, with their paths."""

    def __init__(self, model: Module, leave_out: Iterable[str]) -> None:
        self.model = unwrapped(model)
        paths = _paths_in(self.model, ())
        self.left_out = {each for key in leave_out for each in named_by(key, paths, "leave_out")}
        self.modules = _paths_in(self.model, self.left_out) if self.left_out else paths


def contents_of(
    selection: Selection, choices: Choices, wholes: Mapping[Module, tuple[Module, Source]]
) -> tuple[tuple[Table, ...], tuple[Feature, ...]]:
    """`wholes` has for each shard a whole table on the meta device, and the way to its rows."""
    wrappers = wrappers_among(selection.modules)
    standing = {shard: whole for shard, (whole, _) in wholes.items()}
    modules = {standing.get(each, each): paths for each, paths in selection.modules.items()}
    paths = tables_among(modules, "save")
    for module, (path, *_) in modules.items():
        if module not in wrappers.understood:
            require_servable(module, path)
    if not paths:
        raise ValueError("the model has no Embedding or EmbeddingBag to save")
    formats = formats_of(paths, choices.format)
    groups: dict[object, list[Any]] = {}
    for module in paths:
        groups.setdefault((_identity(module), wrappers.maps.get(module)), []).append(module)

    tables = []
    positions: dict[Module, int] = {}
    sources = dict(wholes.values())
    for position, (first, *others) in enumerate(groups.values()):
        positions |= dict.fromkeys([first, *others], position)
        name = paths[first][0]
        format = shared_format({paths[each][0]: formats[each] for each in (first, *others)})
        with naming(name):
            tables.append(_table(name, first, format, sources.get(first)))
            if first in wrappers.maps:
                source = mapped_rows(wrappers.maps[first], tables[-1].weight)
                tables[-1] = tables[-1]._replace(**source._asdict())

    features = []
    for found in features_of(selection.model, selection.left_out, wrappers, choices.sequences):
        if (module := standing.get(found.table, found.table)) not in positions:
            raise ValueError(
                f"feature {found.full_name} reads a {type(module).__name__}, which is no table "
                "that bagjit can save: name it in leave_out"
            )
        position = positions[module]
        features.append(_feature(found._replace(table=module), position, tables[position]))
    return tuple(tables), tuple(features)


def _paths_in(model: Module, left_out: Container[Module]) -> dict[Any, list[str]]:
    paths = modules_in(model, left_out)
    if isinstance(model, LoadedModel):
        names = zip(model.tables, model.table_names, strict=True)
        paths |= {table: [name] for table, name in names if table in paths}
    return paths


def _identity(module: Any) -> object:
    """Equal for modules that serve the same rows by the same keys."""
    stored = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    if "weight" not in stored:  # it is computed
        return module
    keys = keys_of(module)
    place, row_map = place_of(stored["weight"]), stored.get("row_map")
    packing = module._packing() if isinstance(module, QuantizedTable) else UNPACKED
    settings = map(vars(module).get, ("embedding_dim", "max_norm", "norm_type"))
    return place, id(row_map), packing, Hashing if isinstance(keys, Hashing) else keys, *settings


def _table(name: str, module: Any, format: str | None, source: Source | None) -> Table:
    if format is not None and format not in _CODES:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(_CODES)}")
    packs, packing, row_map = format in FORMATS, UNPACKED, None
    weight = served_weight(module, packs) if source is None else evaluated_weight(module)
    if isinstance(module, QuantizedTable):
        if format not in (None, module.format):
            raise ValueError(f"it is quantized to {module.format}, so cannot be saved as {format}")
        packing, row_map = module._packing(), module.row_map
    elif weight.dtype not in FLOATS:
        raise ValueError(f"its weight has type {weight.dtype}: must be a float type")
    keys = keys_of(module)
    table = Table(
        name.encode(),
        weight,
        packing,
        module.embedding_dim,
        row_map,
        keys._handle if isinstance(keys, IdMap) else None,
        isinstance(keys, Hashing),
        None if format is None else _CODES[format],
        default_row=isinstance(keys, IdMap) and keys._has_default_row,
    )
    if source is None:
        return table
    dtype = torch.float32 if packs and weight.dtype == torch.float64 else weight.dtype
    return table._replace(
        weight=weight.to(dtype),
        id_map=None,
        ids=source.ids,
        read_rows=lambda first, count: source.read_rows(first, count).to(dtype),
    )


def _feature(found: Found, position: int, table: Table) -> Feature:
    module = found.table
    pooling = pooling_of(module.mode) if found.pools else NO_POOLING
    padding = module.padding_idx
    if padding is not None:
        is_raw = keys_of(module) is not None
        rows = len(table.weight if table.row_map is None else table.row_map)
        padding = as_int64(padding, "padding_idx") if is_raw else padding_of(padding, rows)
    return Feature(
        found.name.encode(),
        position,
        pooling,
        padding,
        pooling in (SUM, NO_POOLING) and bool(found.is_weighted),
        takes_last_offset(module),
        found.position_weights,
        bool(found.sequence),
    )
