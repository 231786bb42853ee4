"""What a collection reads from each kind of table."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from bagjit import _C
from bagjit._ids._gradients import saving_rows
from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._translate import translated
from bagjit._operations._checks import after_checks, check_bags, check_lookups, renorm
from bagjit._operations._pool import pool
from bagjit._plan import NO_PADDING, SUM, Feature, Lookups
from bagjit._pytorch._arguments import padding_of, pooling_of
from bagjit._pytorch._handback import FLOATS, features_apart
from bagjit._pytorch._packed_rows import table_of
from bagjit.nn import _drop_in
from bagjit.nn._plain import are_plain, is_plain_class
from bagjit.nn._quantized import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedTable

FloatTable = torch.nn.EmbeddingBag | torch.nn.Embedding
BagTable = torch.nn.EmbeddingBag | QuantizedEmbeddingBag
Member = FloatTable | QuantizedTable
MEMBERS = torch.nn.EmbeddingBag, torch.nn.Embedding, QuantizedEmbeddingBag, QuantizedEmbedding

# For `_C.read_tables`: the dictionary with a table's weight, its other tensors there, and all the
# settings on which `Members` depends. A quantized table's code stands for most of its own.
_SETTINGS = "mode", "padding_idx", "include_last_offset", "max_norm", "scale_grad_by_freq", "sparse"
_FLOAT_READING = "_parameters", (), _SETTINGS
_PACKED_READING = "_buffers", ("layout", "row_map"), ("_code", "embedding_dim", "output_dtype")
_OWN_ATTRIBUTES = frozenset((*_SETTINGS, "weight", *_PACKED_READING[1], *_PACKED_READING[2]))
_STANDARD = frozenset((*MEMBERS, _drop_in.EmbeddingBag, _drop_in.Embedding))
_MOST_KNOWN = 256


class Members(NamedTuple):
    """Of tables that one call can pool. It refers to none of them, and they never change it."""

    features: tuple[Feature, ...]  # one for each table
    last_offsets: tuple[bool, ...]
    dtype: torch.dtype  # that their outputs promote to
    keys: set[type]  # the classes of their id maps
    capped: list[int]  # the tables with a `max_norm` and no id map
    plans: dict[object, str]  # that collections have made for them


_known: dict[object, Members] = {}


def members_of(
    modules: Sequence[Member], weights: Sequence[Tensor] = ()
) -> tuple[Members, Sequence[Tensor]] | None:
    """With the tables, and then their layouts and row maps. None if one has to be called."""
    # `scale_grad_by_freq` may be set after a collection is built, and its counts are a feature's.
    floats = {at: m for at, m in enumerate(modules) if not isinstance(m, QuantizedTable)}
    if not are_plain(modules, or_keyed=True) or any(m.scale_grad_by_freq for m in floats.values()):
        return None
    tensors, features = list(weights) or [table_of(module) for module in modules], []
    dtype = promoted([dtype_of(module, tensors[at]) for at, module in enumerate(modules)])
    for at, module in enumerate(modules):
        feature = feature_of(at, module)
        if isinstance(module, QuantizedTable):
            features.append(module._packed(feature, tensors))
        else:
            features.append(feature._replace(gradient=bool(module.sparse)))
    keys = {type(keys_of(module)) for module in modules if keys_of(module)}
    capped = [at for at, m in floats.items() if m.max_norm is not None and not keys_of(m)]
    last_offsets = tuple(takes_last_offset(module) for module in modules)
    return Members(tuple(features), last_offsets, dtype, keys, capped, {}), tensors


def known_members(modules: Iterable[Member]) -> tuple[Members, Sequence[Tensor]] | None:
    """`members_of` with no Python for each table, after the first call with the same settings."""
    if (read := _C.read_tables(modules, _reading_of)) is None:
        return None
    settings, tensors = read
    if (members := _known.get(settings)) is not None:
        return members, tensors
    listed = list(modules)
    found = members_of(listed, tensors[: len(listed)])  # under fx, an attribute would be a proxy
    again = _C.read_tables(listed, _reading_of)
    # A negative padding_idx depends on the rows, and another thread may be changing the settings.
    is_settled = all(keys_of(m) or (m.padding_idx or 0) >= 0 for m in listed)
    if found is not None and is_settled and again is not None and again[0] == settings:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[settings] = found[0]
    return found


def _reading_of(cls: type[Module]) -> tuple[str, tuple[str, ...], tuple[str, ...]] | None:
    """None unless such a module's `__dict__` tells all that it does."""
    if not is_plain_class(cls):
        return None
    if cls not in _STANDARD:
        known = Module.__getattr__, QuantizedTable.__getattr__
        if not issubclass(cls, MEMBERS) or cls.__getattr__ not in known:
            return None
        if any(not _OWN_ATTRIBUTES.isdisjoint(vars(base)) for base in cls.__mro__):
            return None
    return _PACKED_READING if issubclass(cls, QuantizedTable) else _FLOAT_READING


def pool_members(
    modules: Sequence[Member],
    members: Members,
    tables: Sequence[Tensor],
    lookups: Lookups,
    dtype: torch.dtype,
    choices: Tensor | None = None,
) -> Tensor:
    if dtype not in FLOATS:  # before any table changes
        raise RuntimeError(f"output_dtype = {dtype}: must be a float type")
    if members.keys or members.capped:
        rows = [tables[max(own.table, own.row_map)].shape[0] for own in members.features]
    has_norm = choices is not None and any(vars(m).get("max_norm") is not None for m in modules)
    if choices is not None and (has_norm or IdMap in members.keys):
        choices = after_checks(choices, [check_bags(lookups, choices)])
    if members.keys:
        lookups = translated(modules, rows, lookups)
    if members.capped:
        check = check_lookups(rows, lookups)
        lookups = lookups._replace(indices=after_checks(lookups.indices, [check]))
        for indices, offsets, _, form, ((at, *_),) in features_apart(lookups):
            if at in members.capped:
                module = cast(FloatTable, modules[at])
                max_norm = cast(float, module.max_norm)
                renorm(tables[at], indices, offsets, form, max_norm, module.norm_type)
    if IdMap in members.keys:
        saved = lookups.indices, lookups.sample_weights
        return saving_rows(*saved, lambda: pool(tables, lookups, dtype, choices)[0])
    return pool(tables, lookups, dtype, choices)[0]


def feature_of(position: int, module: Member) -> Feature:
    """Its pooling and padding."""
    padding, is_keyed = module.padding_idx, bool(keys_of(module))
    if padding is None or is_keyed:
        padding = NO_PADDING
    elif padding < 0:
        padding = padding_of(padding, rows_of(module))
    if isinstance(module, torch.nn.Embedding) or not has_bags(module):
        return Feature(position, SUM, padding, translated=is_keyed, reads_padding=True)
    return Feature(position, pooling_of(module.mode), padding, translated=is_keyed)


def has_bags(module: Module) -> bool:
    return not isinstance(module, torch.nn.Embedding | QuantizedEmbedding)


def takes_last_offset(module: Module) -> bool:
    return getattr(module, "include_last_offset", False)


def dtype_of(module: Module, table: Tensor) -> torch.dtype:
    return module.output_dtype if isinstance(module, QuantizedTable) else table.dtype


def promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def rows_of(module: Module) -> int:
    row_map = getattr(module, "row_map", None)
    rows: int = (table_of(module) if row_map is None else row_map).shape[0]
    return rows
