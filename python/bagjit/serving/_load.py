"""Opens a model file as modules, whose tables are the file's own memory."""

import ctypes
import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit import _C, nn
from bagjit._extension._ops import ops
from bagjit._ids._maps import Hashing, IdMap, Keys
from bagjit._operations._lookups import NO_POOLING, POOLINGS, SUM
from bagjit.nn._quantized_layout import FORMATS

_FLOATS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
_MODES = {pooling: mode for mode, pooling in POOLINGS.items()}


class LoadedModel(nn.EmbeddingBagCollection):
    """The collection of a model file's features, frozen and in eval mode."""

    version: int
    feature_names: tuple[str, ...]
    table_names: tuple[str, ...]  # of `tables`, which lists one again for each other pooling


class _Table(NamedTuple):
    name: str
    format: str
    width: int
    scale: float
    weight: Tensor
    row_map: Tensor | None
    keys: Keys | None


def load(
    path: str | os.PathLike[str],
    deltas: Iterable[str | os.PathLike[str]] = (),
    *,
    huge_pages: bool = False,
    output_dtype: torch.dtype | None = None,
) -> LoadedModel:
    """Maps the file without a copy, and applies the deltas in their order. No file changes.

    With `huge_pages` it reads the whole file instead, and checks every row.
    """
    if isinstance(deltas, str | bytes | os.PathLike):
        raise TypeError("deltas is one path: must be a list of them")
    paths = tuple(map(os.fsencode, (path, *deltas)))
    for each in paths:
        os.stat(each)  # which raises the usual subclass of OSError
    owner, version, stored, features = _C.open_model_file(paths, huge_pages)
    tables = [_table(owner, *fields) for fields in stored]

    uses: list[dict[tuple[int, int | None], None]] = [{} for _ in tables]
    for name, table, pooling, padding, weighted in features:
        uses[table][pooling, padding] = None
        if pooling == SUM and not weighted:
            warnings.warn(
                f"feature {name!r} takes sample weights here, but not in C++", stacklevel=2
            )
    kinds = [(table, *use) for table, own in enumerate(uses) for use in own or [(SUM, None)]]
    positions = {kind: position for position, kind in enumerate(kinds)}
    modules = [_module(tables[table], pooling, padding) for table, pooling, padding in kinds]
    weights: dict[int, Tensor] = {}
    for (table, _, _), module in zip(kinds, modules, strict=True):
        module.weight = weights.setdefault(table, module.weight)
    model = LoadedModel(
        modules, [positions[feature[1:4]] for feature in features], output_dtype=output_dtype
    )
    model.version = version
    model.feature_names = tuple(feature[0] for feature in features)
    model.table_names = tuple(tables[table].name for table, _, _ in kinds)
    return model.requires_grad_(False).eval()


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
) -> _Table:
    columns = width if format in _FLOATS else ops.row_bytes(FORMATS[format], width)
    weight = _view(owner, address, (rows, columns), _FLOATS.get(format, torch.uint8))
    row_map = None
    if map_memory is not None:
        row_map = _view(owner, map_memory[0], map_memory[1:], torch.int32)
        if format in _FLOATS:  # no float module has a row map
            weight, row_map = torch.nn.functional.pad(weight, (0, 0, 0, 1))[row_map], None
    keys: Keys | None = Hashing(rows, 0, 1.0) if hashed else None
    if id_state is not None:
        keys = IdMap(rows, seed=0)
        keys._handle = _C.load_id_map(id_state)
    return _Table(name, format, width, scale, weight, row_map, keys)


def _module(table: _Table, pooling: int, padding: int | None) -> Any:
    options: dict[str, Any] = {"padding_idx": padding}
    is_bag = pooling != NO_POOLING
    if is_bag:
        options["mode"] = _MODES[pooling]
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
    vars(module)["id_map"] = table.keys
    return module
