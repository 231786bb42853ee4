"""Opens a model file as modules, whose tables lie where the file was read to."""

import ctypes
import os
from collections.abc import Iterable
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from bagjit import _C, nn
from bagjit._extension._ops import ops
from bagjit._ids._maps import Hashing, IdMap
from bagjit._plan import MODES, NO_POOLING, SUM
from bagjit.nn._members import Member
from bagjit.nn._quantized_layout import FORMATS
from bagjit.serving._limited import FLOATS, LimitedModel
from bagjit.serving._loaded import FeatureInfo, Features, LoadedModel, as_served


class AlreadyApplied(ValueError):
    """The model has taken this delta before."""


class TooEarly(ValueError):
    """The model has never had the version that this delta starts from."""


class _Feature(NamedTuple):
    name: str
    table: int
    pooling: int
    padding: int | None
    weighted: bool
    include_last_offset: bool
    position_weights: list[float]
    sequence: bool


class _Use(NamedTuple):
    """A way to read a table. Each needs a module of its own."""

    table: int
    pooling: int = SUM
    padding: int | None = None
    include_last_offset: bool = False


class _Table(NamedTuple):
    name: str
    format: str
    width: int
    scale: float
    weight: Tensor
    row_map: Tensor | None
    keys: IdMap | Hashing | None


@overload
def load(
    path: str | os.PathLike[str],
    deltas: Iterable[str | os.PathLike[str]] = (),
    *,
    huge_pages: bool = True,
    output_dtype: torch.dtype | None = None,
    memory_limit: None = None,
) -> LoadedModel: ...
@overload
def load(
    path: str | os.PathLike[str],
    deltas: Iterable[str | os.PathLike[str]] = (),
    *,
    huge_pages: bool = True,
    output_dtype: torch.dtype | None = None,
    memory_limit: int,
) -> LimitedModel: ...
def load(
    path: str | os.PathLike[str],
    deltas: Iterable[str | os.PathLike[str]] = (),
    *,
    huge_pages: bool = True,
    output_dtype: torch.dtype | None = None,
    memory_limit: int | None = None,
) -> LoadedModel | LimitedModel:
    """Reads the file, applies the deltas in their order, and checks every hash. No file changes.

    Args:
        path: A whole model.
        deltas: Those that follow it. One that is repeated raises `AlreadyApplied`, and one after a
            gap `TooEarly`.
        huge_pages: False maps the file instead, to share its pages with other processes. Nobody
            may then write into that file.
        output_dtype: The default is the type that the tables' types promote to.
        memory_limit: In bytes. Tables that do not fit stay in the file, whose pieces are checked as
            they are read, and the result is a `LimitedModel`.
    """
    if isinstance(deltas, str | bytes | os.PathLike):
        raise TypeError("deltas is one path: must be a list of them")
    paths = tuple(map(os.fsencode, (path, *deltas)))
    for each in paths:
        os.stat(each)  # which raises the usual subclass of OSError
    if memory_limit is not None:
        if not huge_pages:
            raise ValueError("memory_limit: must not be set for a model that is mapped")
        limited = LimitedModel(paths[0], memory_limit, output_dtype)
        for each in paths[1:]:
            limited.update(os.fsdecode(each))
        return limited
    owner, version, stored, listed, attachments = _C.open_model_file(paths, huge_pages)
    tables = [_table(owner, *fields) for fields in stored]
    features = [_Feature(*fields) for fields in listed]

    uses = [
        _Use(each.table, each.pooling, each.padding, each.include_last_offset) for each in features
    ]
    unread = set(range(len(tables))) - {use.table for use in uses}
    kinds = sorted(dict.fromkeys([*uses, *map(_Use, unread)]), key=lambda use: use.table)
    positions = {kind: position for position, kind in enumerate(kinds)}
    modules = [_module(tables[kind.table], kind) for kind in kinds]
    weights: dict[int, Tensor] = {}
    for kind, module in zip(kinds, modules, strict=True):
        module.weight = weights.setdefault(kind.table, module.weight)
    model = LoadedModel(modules, [positions[use] for use in uses], output_dtype=output_dtype)
    model.version, model.attachments = version, attachments
    model.features = Features(model.features)
    model.features.described = as_served(_described(each, tables[each.table]) for each in features)
    model.feature_names = tuple(feature.name for feature in features)
    model._sequences = tuple(f for f, each in enumerate(features) if each.sequence)
    model._unweighted = tuple(
        f
        for f, each in enumerate(features)
        if each.pooling in (SUM, NO_POOLING) and not each.weighted
    )
    model._position_weights = {
        f: torch.tensor(each.position_weights, dtype=torch.float32, device="cpu")
        for f, each in enumerate(features)
        if each.position_weights
    }
    model.table_names = tuple(tables[kind.table].name for kind in kinds)
    return model.requires_grad_(False).eval()


def _described(feature: _Feature, table: _Table) -> FeatureInfo:
    keys = {IdMap: "ids", Hashing: "hashed", type(None): "rows"}[type(table.keys)]
    rows = len(table.weight if table.row_map is None else table.row_map)
    fields = MODES[feature.pooling], keys, rows, 0, table.width, feature.weighted, feature.sequence
    return FeatureInfo._make((feature.name, table.name, *fields))


def _view(owner: object, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory: Any = (ctypes.c_char * size).from_address(address)
    memory.owner = owner  # the tensor keeps this buffer alive
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _table(
    owner: object,
    name: str,
    format: str,
    address: int,
    rows: int,
    width: int,
    scale: float,
    map_memory: tuple[int, int] | None,
    id_state: Tensor | None,
    hashed: bool,
    default_row: bool,
) -> _Table:
    columns = width if format in FLOATS else ops.row_bytes(FORMATS[format], width)
    weight = _view(owner, address, (rows, columns), FLOATS.get(format, torch.uint8))
    row_map = None
    if map_memory is not None:
        row_map = _view(owner, map_memory[0], map_memory[1:], torch.int32)
        if format in FLOATS:  # no float module has a row map
            weight, row_map = torch.nn.functional.pad(weight, (0, 0, 0, 1))[row_map], None
    keys: IdMap | Hashing | None = Hashing(rows, 0, 1.0) if hashed else None
    if id_state is not None:
        keys = IdMap(rows, seed=0, _state=id_state)
        keys._has_default_row = default_row
    return _Table(name, format, width, scale, weight, row_map, keys)


def _module(table: _Table, use: _Use) -> Member:
    options: dict[str, Any] = {"padding_idx": use.padding}
    is_bag = use.pooling != NO_POOLING
    if is_bag:
        options |= {"mode": MODES[use.pooling], "include_last_offset": use.include_last_offset}
    if table.format in FORMATS:
        options |= {"scale": table.scale, "row_map": table.row_map, "_id_map": table.keys}
        packed = nn.QuantizedEmbeddingBag if is_bag else nn.QuantizedEmbedding
        return packed.from_packed(table.weight, table.format, table.width, **options)
    if table.keys is None:
        plain = nn.EmbeddingBag if is_bag else nn.Embedding
        return plain(len(table.weight), table.width, _weight=table.weight, **options)
    dynamic = nn.DynamicEmbeddingBag if is_bag else nn.DynamicEmbedding
    module = dynamic(
        len(table.weight), table.width, hashed=True, seed=0, _weight=table.weight, **options
    )
    module.id_map = table.keys
    return module
