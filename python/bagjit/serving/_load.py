"""Opens a model file as modules, whose tables lie where the file was read to."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bagjit import _C, nn
from bagjit._extension._ops import ops
from bagjit._ids._maps import Hashing, IdMap
from bagjit._plan import NO_POOLING, POOLINGS, SUM
from bagjit.nn._collection import Arrays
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


class _PartlyWeighted(LoadedModel):
    """Of a file in which a feature sums without sample weights, as no collection's does."""

    _unweighted: tuple[int, ...]

    def forward(
        self,
        indices: Tensor | Sequence[Tensor],
        offsets: Arrays | None = None,
        per_sample_weights: Arrays | None = None,
        *,
        lengths: Arrays | None = None,
        skipped: Tensor | None = None,
    ) -> Tensor:
        weights = per_sample_weights
        if isinstance(weights, Tensor):
            raise ValueError(
                f"feature {self.feature_names[self._unweighted[0]]!r} takes no sample weights: "
                "give the indices and the weights as lists, with an entry for each feature"
            )
        if weights is not None:
            weights = [None if f in self._unweighted else each for f, each in enumerate(weights)]
        return super().forward(indices, offsets, weights, lengths=lengths, skipped=skipped)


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


def load(
    path: str | os.PathLike[str],
    deltas: Iterable[str | os.PathLike[str]] = (),
    *,
    huge_pages: bool = True,
    output_dtype: torch.dtype | None = None,
) -> LoadedModel:
    """Reads the file, applies the deltas in their order, and checks every hash. No file changes.

    With `huge_pages=False` it maps the file instead, to share its pages with other processes.
    Nobody may then write into that file.
    """
    if isinstance(deltas, str | bytes | os.PathLike):
        raise TypeError("deltas is one path: must be a list of them")
    paths = tuple(map(os.fsencode, (path, *deltas)))
    for each in paths:
        os.stat(each)  # which raises the usual subclass of OSError
    owner, version, stored, features = _C.open_model_file(paths, huge_pages)
    tables = [_table(owner, *fields) for fields in stored]

    uses = [_Use(table, pooling, padding, last) for _, table, pooling, padding, _, last in features]
    unread = set(range(len(tables))) - {use.table for use in uses}
    kinds = sorted(dict.fromkeys([*uses, *map(_Use, unread)]), key=lambda use: use.table)
    positions = {kind: position for position, kind in enumerate(kinds)}
    modules = [_module(tables[kind.table], kind) for kind in kinds]
    weights: dict[int, Tensor] = {}
    for kind, module in zip(kinds, modules, strict=True):
        module.weight = weights.setdefault(kind.table, module.weight)
    unweighted = tuple(
        f
        for f, (_, _, pooling, _, weighted, _) in enumerate(features)
        if pooling in (SUM, NO_POOLING) and not weighted
    )
    model = (_PartlyWeighted if unweighted else LoadedModel)(
        modules, [positions[use] for use in uses], output_dtype=output_dtype
    )
    if isinstance(model, _PartlyWeighted):
        model._unweighted = unweighted
    model.version = version
    model.feature_names = tuple(feature[0] for feature in features)
    model.table_names = tuple(tables[kind.table].name for kind in kinds)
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
    keys: IdMap | Hashing | None = Hashing(rows, 0, 1.0) if hashed else None
    if id_state is not None:
        keys = IdMap(rows, seed=0, _state=id_state)
    return _Table(name, format, width, scale, weight, row_map, keys)


def _module(table: _Table, use: _Use) -> Any:
    options: dict[str, Any] = {"padding_idx": use.padding}
    is_bag = use.pooling != NO_POOLING
    if is_bag:
        options |= {"mode": _MODES[use.pooling], "include_last_offset": use.include_last_offset}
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
