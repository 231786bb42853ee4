"""A model's tables and features, as csrc/owned/model_files.cpp takes them."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from bagjit import _torchrec
from bagjit._ids._maps import Hashing, IdMap, as_int64, keys_of
from bagjit._operations._lookups import NO_POOLING, SUM, UNPACKED
from bagjit._pytorch._arguments import padding_of, pooling_of
from bagjit._pytorch._handback import FLOATS
from bagjit._pytorch._torch_private import forward_hooks, forward_pre_hooks
from bagjit._tables import Formats, formats_of, naming, place_of, shared_format, tables_in
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._float_source import served_weight
from bagjit.nn._members import MEMBERS, has_bags, rows_of
from bagjit.nn._plain import WEIGHT_HOOKS, has_own_forward
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import FORMATS
from bagjit.serving._load import LoadedModel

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


class Feature(NamedTuple):
    name: bytes
    table: int
    pooling: int
    padding_idx: int | None
    weighted: bool


def contents_of(model: Module, format: Formats) -> tuple[tuple[Table, ...], tuple[Feature, ...]]:
    model = _unwrapped(model)
    paths = tables_in(model, "save")
    if not paths:
        raise ValueError("the model has no Embedding or EmbeddingBag to save")
    if isinstance(model, LoadedModel):
        paths = {table: [name] for table, name in zip(model.tables, model.table_names, strict=True)}
    formats = formats_of(paths, format)
    groups: dict[object, list[Any]] = {}
    for module, (path, *_) in paths.items():
        _require_servable(module, path or "the table")
        groups.setdefault(_identity(module), []).append(module)

    tables = []
    positions: dict[Module, int] = {}
    for position, tied in enumerate(groups.values()):
        positions |= dict.fromkeys(tied, position)
        name = paths[tied[0]][0]
        own_format = shared_format({paths[module][0]: formats[module] for module in tied})
        with naming(name):
            tables.append(_table(name, tied[0], own_format))

    found = list(_features(model, ""))
    uses = Counter(name for name, _, _ in found)
    return tuple(tables), tuple(
        _feature(name if uses[name] == 1 else full_name, positions[module], module)
        for name, full_name, module in found
    )


def _unwrapped(model: Any) -> Any:
    """So that the names are those of the plain model."""
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


def _require_servable(module: Module, name: str) -> None:
    if has_own_forward(module):
        raise ValueError(f"{name} has its own forward, which no server would run")
    hooks = *forward_pre_hooks(module), *forward_hooks(module)
    if not all(isinstance(hook, WEIGHT_HOOKS) for hook, _ in hooks):
        warnings.warn(f"{name} has hooks, which no server will run", stacklevel=1)


def _identity(module: Any) -> object:
    """Equal for modules that serve the same rows by the same keys."""
    stored = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    if "weight" not in stored:  # it is computed
        return module
    keys = keys_of(module)
    place, row_map = place_of(stored["weight"]), stored.get("row_map")
    settings = map(vars(module).get, ("_packing", "embedding_dim", "max_norm", "norm_type"))
    return place, id(row_map), Hashing if isinstance(keys, Hashing) else keys, *settings


def _table(name: str, module: Any, format: str | None) -> Table:
    if format is not None and format not in _CODES:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(_CODES)}")
    weight, packing, row_map = served_weight(module, packs=format in FORMATS), UNPACKED, None
    if isinstance(module, QuantizedTable):
        if format not in (None, module.format):
            raise ValueError(f"it is quantized to {module.format}, so cannot be saved as {format}")
        packing, row_map = module._packing, module.row_map
    elif weight.dtype not in FLOATS:
        raise ValueError(f"its weight has type {weight.dtype}: must be a float type")
    keys = keys_of(module)
    return Table(
        name.encode(),
        weight,
        packing,
        module.embedding_dim,
        row_map,
        keys._handle if isinstance(keys, IdMap) else None,
        isinstance(keys, Hashing),
        None if format is None else _CODES[format],
    )


def _features(module: Any, path: str) -> Iterator[tuple[str, str, Any]]:
    """Each one's name, a longer one in case that is taken, and its table; in the model's order."""
    module = getattr(module, "_orig_mod", module)
    prefix = f"{path}." if path else ""
    if isinstance(module, EmbeddingBagCollection):
        for number, position in enumerate(module.features):
            name = f"{prefix}features.{number}"
            if isinstance(module, LoadedModel):
                name = module.feature_names[number]
            yield name, prefix + name, module.tables[position]
    elif _torchrec.class_of(module) is not None:
        configs, tables = _torchrec.configs_of(module), _torchrec.tables_of(module)
        uses = Counter(name for config in configs for name in config.feature_names)
        for config in configs:
            for name in config.feature_names:
                name = name if uses[name] == 1 else f"{name}@{config.name}"  # as TorchRec has it
                yield name, prefix + name, tables[config.name]
    elif isinstance(module, MEMBERS):
        yield path, path, module
    else:
        for name, child in module._modules.items():  # `named_children` lists a tied one once
            if child is not None:
                yield from _features(child, prefix + name)


def _feature(name: str, table: int, module: Any) -> Feature:
    pooling = pooling_of(module.mode) if has_bags(module) else NO_POOLING
    padding = module.padding_idx
    if padding is not None:
        is_raw = keys_of(module) is not None
        padding = (
            as_int64(padding, "padding_idx") if is_raw else padding_of(padding, rows_of(module))
        )
    return Feature(name.encode(), table, pooling, padding, pooling in (SUM, NO_POOLING))
