"""TorchRec's modules that change a collection's lookups in a way that a model file can hold."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from bagjit import _torchrec
from bagjit._ids._maps import keys_of
from bagjit._pytorch._torch_private import forward_hooks, forward_pre_hooks
from bagjit._tables import naming

# By exact class, since a subclass may do anything. None needs to be imported.
_WEIGHTED = "fp_embedding_modules.FeatureProcessedEmbeddingBagCollection"
_WEIGHTS = "feature_processor_.PositionWeightedModule"
_ALL_WEIGHTS = "feature_processor_.PositionWeightedModuleCollection"
_MAPPED = (
    "mc_embedding_modules.ManagedCollisionEmbeddingBagCollection",
    "mc_embedding_modules.ManagedCollisionEmbeddingCollection",
)
_ALL_MAPS = "mc_modules.ManagedCollisionCollection"
_MAP = "mc_modules.MCHManagedCollisionModule"
_FREE_SLOT = torch.iinfo(torch.int64).max


@dataclasses.dataclass
class Wrappers:
    understood: set[Module] = dataclasses.field(default_factory=set)
    maps: dict[Module, Module] = dataclasses.field(default_factory=dict)  # by table
    # By collection and feature. None is for a feature whose lookups all weigh 1.
    position_weights: dict[tuple[Module, str], Tensor | None] = dataclasses.field(
        default_factory=dict
    )


def wrappers_among(modules: Mapping[Module, list[str]]) -> Wrappers:
    """Any other wrapper is left for the refusals to name."""
    found = Wrappers()
    for module, paths in modules.items():
        if _is_exactly(module, _WEIGHTED):
            collection, read = module.get_submodule("_embedding_bag_collection"), _read_weights
        elif _is_exactly(module, *_MAPPED):
            collection, read = module.get_submodule("_embedding_module"), _read_maps
        else:
            continue
        if collection not in modules:  # it is left out, so the wrapper changes nothing saved
            found.understood.update(module.modules())
        elif _torchrec.class_of(collection) is not None:
            with naming(paths[0], "module"):
                if len(modules[collection]) != len(paths):
                    raise ValueError("its collection is also used without it")
                parts = read(module, collection, found, modules)
            if parts and all(part in modules for part in parts):
                found.understood.update((module, *parts))
    return found


def _is_exactly(module: Module, *names: str) -> bool:
    name = f"{type(module).__module__}.{type(module).__name__}".removeprefix("torchrec.modules.")
    is_plain = not (forward_pre_hooks(module) or forward_hooks(module) or "forward" in vars(module))
    return name in names and is_plain


def _read_weights(
    wrapper: Any, collection: Module, found: Wrappers, _modules: Mapping[Module, list[str]], /
) -> list[Module]:
    """Returns the modules that it has read, or none if one is of another kind."""
    processors = wrapper._feature_processors
    if _is_exactly(processors, _ALL_WEIGHTS):
        parts, weights = [processors], dict(processors.position_weights_dict)
    elif isinstance(processors, torch.nn.ModuleDict):
        parts = list(processors.values())
        if not all(_is_exactly(part, _WEIGHTS) for part in parts):
            return []
        weights = {name: part.position_weight for name, part in processors.items()}
    else:
        return []
    if any(getattr(part, "_pre_processed", False) for part in parts):
        raise ValueError("it reads its positions from a request's weights, which no server does")
    for config in _torchrec.configs_of(collection):
        for name in config.feature_names:
            own = weights[name].detach().float().cpu().contiguous() if name in weights else None
            found.position_weights[collection, name] = own
    return parts


def _read_maps(
    wrapper: Any, collection: Module, found: Wrappers, modules: Mapping[Module, list[str]]
) -> list[Module]:
    holder = wrapper._managed_collision_collection
    if not _is_exactly(holder, _ALL_MAPS):
        return []
    # TorchRec pairs them by position, and not by name.
    maps = list(holder._managed_collision_modules.values())
    if not all(_is_exactly(each, _MAP) for each in maps):
        return []
    if _torchrec.is_sharded(collection):
        raise ValueError("its tables are sharded, and each rank has maps of its own")
    for (name, table), zch in zip(_torchrec.tables_of(collection).items(), maps, strict=True):
        if table not in modules:
            continue
        if zch._input_hash_func is not None:
            raise ValueError(f"the map of {name} has an input_hash_func, which no server would run")
        if zch._output_global_offset or zch._zch_size != table.num_embeddings:
            raise ValueError(f"the map of {name} covers other rows than its table has")
        if keys_of(table) or getattr(table, "row_map", None) is not None:
            raise ValueError(f"{name} has a map of its own too")
        if table.padding_idx is not None or len(modules[table]) != len(modules[collection]):
            raise ValueError(f"{name} has a padding_idx, or is also used without its map")
        found.maps[table] = zch
    return [holder, *maps]


def mapped_rows(zch: Any, weight: Tensor) -> tuple[Callable[[int, int], Tensor], Tensor]:
    """The rows that have an id, moved together in their order, and their ids.

    The last row is that of all other ids.
    """
    ids, rows = zch._mch_sorted_raw_ids.cpu(), zch._mch_remapped_ids_mapping.cpu()
    # The id that marks a free slot finds the first of them. The last slot is never used.
    used = min(int((ids != _FREE_SLOT).sum()) + 1, len(ids) - 1)
    rows, order = rows[:used].sort()
    stored = torch.cat([rows, rows.new_full([len(ids) - used], len(ids) - 1)])
    return lambda first, count: weight[stored[first : first + count]], ids[order]
