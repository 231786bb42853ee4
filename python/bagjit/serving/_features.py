"""The features that read a model's tables, in the model's order."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from bagjit import _torchrec
from bagjit._tables import unwrapped
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._members import MEMBERS, has_bags
from bagjit.serving._loaded import LoadedModel
from bagjit.serving._torchrec_wrappers import Wrappers


class Found(NamedTuple):
    name: str
    full_name: str  # in case the name is taken
    table: Module
    pools: bool
    is_weighted: bool = True
    position_weights: Tensor | None = None
    sequence: bool = False
    # As TorchRec's do: it takes a request's sample weights unless another collection is weighted,
    # and is a sequence wherever it would otherwise be summed.
    adapts: bool = False


def features_of(
    model: Module, left_out: Container[Module], wrappers: Wrappers, sequences: Sequence[str]
) -> list[Found]:
    """With distinct names."""
    found = [
        each for each in _found_in(model, "", left_out, wrappers) if each.table not in left_out
    ]
    uses = Counter(each.name for each in found)
    found = [each._replace(name=each.full_name) if uses[each.name] > 1 else each for each in found]
    _require_unpooled(sequences, {each.name: each for each in found})
    has_weights = any(each.adapts and each.is_weighted for each in found)
    has_others = any(each.pools for each in found) or bool(sequences)
    return [
        each._replace(
            is_weighted=each.is_weighted or (each.adapts and not has_weights),
            sequence=each.sequence
            or each.name in sequences
            or (each.adapts and has_others and not each.pools),
        )
        for each in found
    ]


def _require_unpooled(sequences: Sequence[str], features: Mapping[str, Found]) -> None:
    for name in sequences:
        if name not in features:
            raise ValueError(
                f"sequences has {name!r}: must be one of the features {list(features)}"
            )
        if features[name].pools:
            raise ValueError(f"sequences has {name!r}, which pools: must be an Embedding's feature")


def _found_in(
    module: Module, path: str, left_out: Container[Module], wrappers: Wrappers
) -> Iterator[Found]:
    module = getattr(module, "_orig_mod", module)
    prefix = f"{path}." if path else ""
    if module in left_out:
        return
    if isinstance(module, EmbeddingBagCollection):
        yield from _of_collection(module, prefix)
    elif _torchrec.class_of(module) is not None:
        yield from _of_torchrec(module, prefix, wrappers)
    elif isinstance(module, MEMBERS):
        yield Found(path, path, module, has_bags(module))
    else:
        for name, child in module._modules.items():  # `named_children` lists a tied one once
            if child is not None:
                yield from _found_in(child, prefix + name, left_out, wrappers)


def _of_collection(collection: EmbeddingBagCollection, prefix: str) -> Iterator[Found]:
    for f, position in enumerate(collection.features):
        names, table = collection.feature_names, unwrapped(collection.tables[position])
        name = f"{prefix}features.{f}" if names is None else names[f]
        found = Found(name, prefix + name, table, has_bags(table))
        if isinstance(collection, LoadedModel):
            found = found._replace(
                is_weighted=f not in collection._unweighted,
                position_weights=collection._position_weights.get(f),
                sequence=f in collection._sequences,
            )
        yield found


def _of_torchrec(collection: Any, prefix: str, wrappers: Wrappers) -> Iterator[Found]:
    configs, tables = _torchrec.configs_of(collection), _torchrec.tables_of(collection)
    uses = Counter(name for config in configs for name in config.feature_names)
    pools = _torchrec.pools(collection)
    for config in configs:
        table = unwrapped(tables[config.name])
        for key in config.feature_names:
            name = key if uses[key] == 1 else f"{key}@{config.name}"  # as TorchRec has it
            if (collection, key) in wrappers.position_weights:
                weights = wrappers.position_weights[collection, key]
                yield Found(name, prefix + name, table, pools, False, weights)
            else:
                is_weighted = pools and collection.is_weighted()
                yield Found(name, prefix + name, table, pools, is_weighted, adapts=True)
