"""A model's tables and features, as csrc/owned/model_files.cpp takes them."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from bagjit import _torchrec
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
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._float_source import served_weight
from bagjit.nn._members import MEMBERS, has_bags, takes_last_offset
from bagjit.nn._quantized import QuantizedTable
from bagjit.nn._quantized_layout import FORMATS
from bagjit.serving._loaded import LoadedModel
from bagjit.serving._refusals import require_servable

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


class _Found(NamedTuple):
    name: str
    full_name: str  # in case the name is taken
    table: Any
    is_weighted: bool | None = None  # only TorchRec's collections say


def contents_of(
    model: Module, format: Formats, leave_out: Iterable[str]
) -> tuple[tuple[Table, ...], tuple[Feature, ...]]:
    model = _unwrapped(model)
    everything = _paths_in(model, ())
    left_out = {module for key in leave_out for module in named_by(key, everything, "leave_out")}
    modules = _paths_in(model, left_out) if left_out else everything
    paths = tables_among(modules, "save")
    for module, (path, *_) in modules.items():
        require_servable(module, path)
    if not paths:
        raise ValueError("the model has no Embedding or EmbeddingBag to save")
    formats = formats_of(paths, format)
    groups: dict[object, list[Any]] = {}
    for module in paths:
        groups.setdefault(_identity(module), []).append(module)

    tables = []
    positions: dict[Module, int] = {}
    for position, tied in enumerate(groups.values()):
        positions |= dict.fromkeys(tied, position)
        name = paths[tied[0]][0]
        own_format = shared_format({paths[module][0]: formats[module] for module in tied})
        with naming(name):
            tables.append(_table(name, tied[0], own_format))

    found = [each for each in _features(model, "", left_out) if each.table not in left_out]
    uses, features = Counter(each.name for each in found), []
    # A request then carries weights, which TorchRec's other collections ignore.
    has_weighted_collection = any(each.is_weighted for each in found)
    for name, full_name, module, is_weighted in found:
        if module not in positions:
            raise ValueError(
                f"feature {full_name} reads a {type(module).__name__}, which is no table that "
                "bagjit can save: name it in leave_out"
            )
        position = positions[module]
        name = name if uses[name] == 1 else full_name
        feature = _feature(name, position, tables[position], module)
        ignores_weights = has_weighted_collection and is_weighted is False
        features.append(feature._replace(weighted=False) if ignores_weights else feature)
    if isinstance(model, LoadedModel):
        features = [_as_loaded(feature, model) for feature in features]
    return tuple(tables), tuple(features)


def _as_loaded(feature: Feature, model: LoadedModel) -> Feature:
    f = model.feature_names.index(feature.name.decode())
    return feature._replace(
        weighted=feature.weighted and f not in model._unweighted,
        position_weights=model._position_weights.get(f),
        sequence=f in model._sequences,
    )


def _paths_in(model: Module, left_out: Container[Module]) -> dict[Any, list[str]]:
    paths = modules_in(model, left_out)
    if isinstance(model, LoadedModel):
        names = zip(model.tables, model.table_names, strict=True)
        paths |= {table: [name] for table, name in names if table in paths}
    return paths


def _unwrapped(model: Any) -> Any:
    """So that the names are those of the plain model."""
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel) else model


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


def _table(name: str, module: Any, format: str | None) -> Table:
    if format is not None and format not in _CODES:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(_CODES)}")
    weight, packing, row_map = served_weight(module, packs=format in FORMATS), UNPACKED, None
    if isinstance(module, QuantizedTable):
        if format not in (None, module.format):
            raise ValueError(f"it is quantized to {module.format}, so cannot be saved as {format}")
        packing, row_map = module._packing(), module.row_map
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
        default_row=isinstance(keys, IdMap) and keys._has_default_row,
    )


def _features(module: Any, path: str, left_out: Container[Module]) -> Iterator[_Found]:
    """In the model's order."""
    module = getattr(module, "_orig_mod", module)
    prefix = f"{path}." if path else ""
    if module in left_out:
        return
    if isinstance(module, EmbeddingBagCollection):
        for number, position in enumerate(module.features):
            name = f"{prefix}features.{number}"
            if module.feature_names is not None:
                name = module.feature_names[number]
            yield _Found(name, prefix + name, _unwrapped(module.tables[position]))
    elif _torchrec.class_of(module) is not None:
        configs, tables = _torchrec.configs_of(module), _torchrec.tables_of(module)
        uses = Counter(name for config in configs for name in config.feature_names)
        is_weighted = _torchrec.pools(module) and bool(module.is_weighted())
        for config in configs:
            for name in config.feature_names:
                name = name if uses[name] == 1 else f"{name}@{config.name}"  # as TorchRec has it
                yield _Found(name, prefix + name, _unwrapped(tables[config.name]), is_weighted)
    elif isinstance(module, MEMBERS):
        yield _Found(path, path, module)
    else:
        for name, child in module._modules.items():  # `named_children` lists a tied one once
            if child is not None:
                yield from _features(child, prefix + name, left_out)


def _feature(name: str, position: int, table: Table, module: Any) -> Feature:
    pooling = pooling_of(module.mode) if has_bags(module) else NO_POOLING
    padding = module.padding_idx
    if padding is not None:
        is_raw = keys_of(module) is not None
        rows = len(table.weight if table.row_map is None else table.row_map)
        padding = as_int64(padding, "padding_idx") if is_raw else padding_of(padding, rows)
    weighted = pooling in (SUM, NO_POOLING)
    return Feature(name.encode(), position, pooling, padding, weighted, takes_last_offset(module))
