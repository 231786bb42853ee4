"""A model's tables and features, as csrc/owned/model_files.cpp takes them."""

from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from bagjit._ids._maps import Hashing, IdMap, as_int64, keys_of
from bagjit._plan import NO_POOLING, SUM, UNPACKED
from bagjit._pytorch._arguments import padding_of
from bagjit._pytorch._handback import FLOATS
from bagjit._tables import (
    Formats,
    formats_of,
    modules_in,
    named_by,
    naming,
    place_of,
    shared_format,
    stored_weight,
    tables_among,
    unwrapped,
)
from bagjit.nn._float_source import evaluated_weight, served_weight
from bagjit.nn._members import Member, feature_of, takes_last_offset
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import FORMATS
from bagjit.serving._features import Found, features_of
from bagjit.serving._loaded import LoadedModel
from bagjit.serving._refusals import require_servable
from bagjit.serving._torchrec_wrappers import mapped_rows, wrappers_among

if TYPE_CHECKING:
    from bagjit.distributed._export import ShardedExport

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


class Selection:
    """The modules of a model that a file is to stand for, with their paths."""

    def __init__(
        self, model: Module, format: Formats, leave_out: Iterable[str], sequences: Iterable[str]
    ) -> None:
        for argument, names in ("leave_out", leave_out), ("sequences", sequences):
            if isinstance(names, str):
                raise TypeError(f"{argument} is one name: must be a list of them")
        self.model, self.format = unwrapped(model), format
        self.leave_out, self.sequences = tuple(leave_out), tuple(sequences)
        paths = _paths_in(self.model, ())
        self.left_out = {m for key in self.leave_out for m in named_by(key, paths, "leave_out")}
        self.modules = _paths_in(self.model, self.left_out) if self.left_out else paths


def contents_of(
    selection: Selection, export: "ShardedExport | None" = None
) -> tuple[list[Table], list[Feature]]:
    wrappers = wrappers_among(selection.modules)
    standing = {} if export is None else export.whole_tables
    shards = {whole: shard for shard, whole in standing.items()}
    modules = {standing.get(each, each): paths for each, paths in selection.modules.items()}
    paths = tables_among(modules, "save")
    for module, (path, *_) in modules.items():
        if module not in wrappers.understood:
            require_servable(module, path)
    if not paths:
        raise ValueError("the model has no Embedding or EmbeddingBag to save")
    formats = formats_of(paths, selection.format)
    groups: dict[object, list[Member]] = {}
    for module in paths:
        groups.setdefault((_identity(module), wrappers.maps.get(module)), []).append(module)

    tables = []
    positions: dict[Module, int] = {}
    for position, (first, *others) in enumerate(groups.values()):
        positions |= dict.fromkeys([first, *others], position)
        name = paths[first][0]
        format = shared_format({paths[each][0]: formats[each] for each in (first, *others)})
        with naming(name):
            table = _table(name, first, format, first in shards)
            if export is not None and first in shards:
                table = _streamed(table, export, shards[first])
            if first in wrappers.maps:
                read_rows, ids = mapped_rows(wrappers.maps[first], table.weight)
                table = table._replace(read_rows=read_rows, ids=ids, default_row=True)
        tables.append(table)

    features = []
    for found in features_of(selection.model, selection.left_out, wrappers, selection.sequences):
        if (module := standing.get(found.table, found.table)) not in positions:
            raise ValueError(
                f"feature {found.full_name} reads a {type(module).__name__}, which is no table "
                "that bagjit can save: name it in leave_out"
            )
        position = positions[module]
        features.append(_feature(found._replace(table=module), position, tables[position]))
    return tables, features


def _paths_in(model: Module, left_out: Container[Module]) -> dict[Module, list[str]]:
    paths = modules_in(model, left_out)
    if isinstance(model, LoadedModel):
        names = zip(model.tables, model.table_names, strict=True)
        paths |= {table: [name] for table, name in names if table in paths}
    return paths


def _identity(module: Member) -> object:
    """Equal for modules that serve the same rows by the same keys."""
    if (weight := stored_weight(module)) is None:
        return module
    keys, place, row_map = keys_of(module), place_of(weight), module._buffers.get("row_map")
    packing = module._packing() if isinstance(module, QuantizedTable) else UNPACKED
    settings = map(vars(module).get, ("embedding_dim", "max_norm", "norm_type"))
    return place, id(row_map), packing, Hashing if isinstance(keys, Hashing) else keys, *settings


def _table(name: str, module: Member, format: str | None, is_sharded: bool) -> Table:
    if format is not None and format not in _CODES:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(_CODES)}")
    packs, packing, row_map = format in FORMATS, UNPACKED, None
    weight = evaluated_weight(module) if is_sharded else served_weight(module, packs)
    if isinstance(module, QuantizedTable):
        if format not in (None, module.format):
            raise ValueError(f"it is quantized to {module.format}, so cannot be saved as {format}")
        packing, row_map = module._packing(), module.row_map
    elif weight.dtype not in FLOATS:
        raise ValueError(f"its weight has type {weight.dtype}: must be a float type")
    keys = keys_of(module)
    return Table(
        name.encode(),
        weight.float() if packs and weight.dtype == torch.float64 else weight,
        packing,
        module.embedding_dim,
        row_map,
        keys._handle if isinstance(keys, IdMap) else None,
        isinstance(keys, Hashing),
        None if format is None else _CODES[format],
        default_row=isinstance(keys, IdMap) and keys._has_default_row,
    )


def _streamed(table: Table, export: "ShardedExport", shard: Module) -> Table:
    def read_rows(first: int, count: int) -> Tensor:
        return export.rows(shard, first, count).to(table.weight.dtype)

    return table._replace(id_map=None, ids=export.ids(shard), read_rows=read_rows)


def _feature(found: Found, position: int, table: Table) -> Feature:
    module = cast(Member, found.table)
    pooling = feature_of(0, module).pooling if found.pools else NO_POOLING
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
        pooling in (SUM, NO_POOLING) and found.is_weighted,
        takes_last_offset(module),
        found.position_weights,
        found.sequence,
    )
