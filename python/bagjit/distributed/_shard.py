"""Shards every collection in a model, ours and TorchRec's, with one plan."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bagjit import _torchrec
from bagjit._ids._maps import keys_of
from bagjit._pytorch._torch_private import apply_optimizers_in_backward, optimizers_in_backward
from bagjit.distributed import _planner
from bagjit.distributed._collection import ShardedEmbeddingBagCollection
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._initializers import depends_on_rows
from bagjit.distributed._plan import Placement, Plan, Sharding
from bagjit.distributed._table import TableShard, require_plain, rows_per_seed
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._members import Member, has_bags

Model = TypeVar("Model", bound=nn.Module)
_Override = Placement | Sharding


@dataclasses.dataclass
class _Found:
    module: nn.Module
    collection: EmbeddingBagCollection  # the module, or one over the tables of TorchRec's
    tables: list[Member]  # as the model holds them
    table_names: list[str]
    feature_names: list[str | None]
    init: Callable[[int, Tensor], object] | None = None


def shard(
    model: Model,
    *,
    group: dist.ProcessGroup | None = None,
    memory_budget: float | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    bag_lengths: float | Mapping[str, float] = 1,
    batch_size: int = 1024,
    overrides: Mapping[str, Placement | Sharding] | None = None,
) -> Model:
    """Spreads the tables of each collection in `model` over the ranks, in place, and returns it.

    Every rank must call it, and before it builds its optimizers. The keys of the `state_dict` stay.
    TorchRec's collections keep their class, and draw a table on the meta device with its `init_fn`.

    Args:
        model: All its collections get one plan.
        group: The process group, if it is not the default one.
        memory_budget: As in `plan`.
        optimizer: As in `plan`.
        bag_lengths: As in `plan`, or a mapping from the names of TorchRec's features.
        batch_size: As in `plan`.
        overrides: As in `plan`, but by the names of tables, or the ends of their paths.
    """
    exchange = Exchange(group)
    with exchange.together():
        found = _collections_in(model)
        others = _others_on_meta(model, found)
        whole = _planner.plan(
            _joined(found),
            exchange.size,
            memory_budget=memory_budget,
            optimizer=optimizer,
            bag_lengths=_by_feature(bag_lengths, found),
            batch_size=batch_size,
            overrides=_by_position(overrides or {}, found),
        )
    if rank := exchange.first_to_differ(repr([each.table_names for each in found])):
        raise ValueError(f"ranks 0 and {rank} have different collections")

    # The model changes only once nothing can fail.
    built = [
        ShardedEmbeddingBagCollection(each.collection, plan, group=group, init=each.init)
        for each, plan in zip(found, _plans_apart(whole, found), strict=True)
    ]
    kept = _real_values(others, found)
    for each, sharded in zip(found, built, strict=True):
        for table, own in zip(each.tables, sharded._shards, strict=True):
            apply_optimizers_in_backward(optimizers_in_backward(table.weight), own.weight)
        if each.module is each.collection:
            model = _replaced(model, each.module, sharded)
        else:
            tables = _torchrec.tables_of(each.module)
            tables.update(dict(zip(tables, sharded.tables, strict=True)))
            vars(each.module)["_device"] = torch.device("cpu")
            _torchrec.convert(each.module, sharded)
    for module in others:
        _materialize(module)
    for tensor, values in kept.items():
        tensor.detach().copy_(values)
    return model


def _collections_in(model: nn.Module) -> list[_Found]:
    found = []
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, TableShard):
            raise ValueError(f"{name} is sharded already")
        if isinstance(module, EmbeddingBagCollection):
            tables = list(module._members)
            names = [f"{prefix}tables.{name}" for name in module.tables._modules]
            features: list[str | None] = [*(module.feature_names or [None] * len(module.features))]
            found.append(_Found(module, module, tables, names, features))
        elif _torchrec.class_of(module) is not None and not _torchrec.is_sharded(module):
            found.append(_from_torchrec(prefix, module))
    if not found:
        raise ValueError(
            "the model has no EmbeddingBagCollection, nor TorchRec's EmbeddingCollection"
        )

    _check_tables(model, found)
    return found


def _check_tables(model: nn.Module, found: Sequence[_Found]) -> None:
    names: dict[int, str] = {}
    weights = [table.weight for each in found for table in each.tables]
    for name, weight in zip((n for each in found for n in each.table_names), weights, strict=True):
        if (first := names.setdefault(id(weight), name)) != name:
            raise ValueError(f"{first} and {name} share a weight: list it once, with both features")
    collections = {id(each.module) for each in found}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in names:
            continue
        name = names[id(parameter)]
        if id(model.get_submodule(".".join(path.split(".")[:-3]))) not in collections:
            raise ValueError(f"{name} is also {path}, which would stay whole: it cannot be sharded")
        for cls, _ in optimizers_in_backward(parameter):
            if cls.__module__ == "torchrec.optim.optimizers":
                raise ValueError(
                    f"{name} has torchrec.optim.{cls.__name__} in backward, which only "
                    "TorchRec's sharders can run: use the class from bagjit.optim"
                )


def _from_torchrec(prefix: str, module: nn.Module) -> _Found:
    if _torchrec.has_own_forward(module):
        raise ValueError(
            f"{prefix[:-1] or 'the model'} has its own forward, which shards cannot run"
        )
    by_name, configs = _torchrec.tables_of(module), _torchrec.configs_of(module)
    tables = list(by_name.values())
    features = [number for number, config in enumerate(configs) for _ in config.feature_names]
    collection = EmbeddingBagCollection(map(_as_bags, tables), features, output_dtype=torch.float32)
    prefix += "embedding_bags." if _torchrec.pools(module) else "embeddings."
    drawn = [table.weight.is_meta and table.weight.is_floating_point() for table in tables]
    for name, config in itertools.compress(zip(by_name, configs, strict=True), drawn):
        _require_drawable(prefix + name, config)
    return _Found(
        module,
        collection,
        tables,
        [prefix + name for name in by_name],
        [name for config in configs for name in config.feature_names],
        (lambda number, block: configs[number].init_fn(block)) if any(drawn) else None,
    )


def _require_drawable(name: str, config: Any) -> None:
    rows = rows_per_seed(config.embedding_dim)
    if config.num_embeddings > rows and depends_on_rows(config.init_fn, rows, config.embedding_dim):
        raise ValueError(
            f"{name} is drawn {rows} rows at a time, and its init_fn depends on the number or the "
            "places of its rows: give it fixed bounds, or build the table on the CPU"
        )


def _as_bags(table: Member) -> Member:
    """An EmbeddingCollection's lookups travel as bags of one."""
    if has_bags(table):
        return table
    require_plain(table)
    if keys_of(table) or not table.weight.is_floating_point():
        raise ValueError(f"a {type(table).__name__} cannot be sharded: use the pooled class")
    if table.padding_idx is not None:
        raise ValueError("an Embedding with a padding_idx cannot be sharded")
    rows, width = table.weight.shape
    settings = {name: getattr(table, name) for name in ("max_norm", "norm_type", "sparse")}
    bags = nn.EmbeddingBag(rows, width, mode="sum", device="meta", **settings)
    bags.scale_grad_by_freq = bool(table.scale_grad_by_freq)
    bags.weight = nn.Parameter(table.weight.detach(), table.weight.requires_grad)
    return bags


def _joined(found: Sequence[_Found]) -> EmbeddingBagCollection:
    tables: list[nn.Module] = []
    features: list[int] = []
    for each in found:
        features += [len(tables) + number for number in each.collection.features]
        tables += each.collection.tables
    return EmbeddingBagCollection(tables, features, output_dtype=found[0].collection.output_dtype)


def _plans_apart(whole: Plan, found: Sequence[_Found]) -> list[Plan]:
    """Each keeps the whole model's loads."""
    ends = list(itertools.accumulate(len(each.tables) for each in found))
    return [
        dataclasses.replace(whole, shapes=whole.shapes[at], placements=whole.placements[at])
        for at in map(slice, [0, *ends], ends)
    ]


def _by_feature(
    lengths: float | Mapping[str, float], found: Sequence[_Found]
) -> float | list[float]:
    if not isinstance(lengths, Mapping):
        return lengths
    names = [name for each in found for name in each.feature_names]
    if unknown := lengths.keys() - set(names):
        raise ValueError(f"bag_lengths has the key {min(unknown)!r}, which names no feature")
    return [1 if name is None else lengths.get(name, 1) for name in names]


def _by_position(
    overrides: Mapping[str, _Override], found: Sequence[_Found]
) -> dict[int, _Override]:
    paths = [name for each in found for name in each.table_names]
    by_position = {}
    for key, placement in overrides.items():
        matches = [n for n, path in enumerate(paths) if f".{path}".endswith(f".{key}")]
        if len(matches) != 1:
            raise ValueError(f"overrides has the key {key!r}: must name exactly one of {paths}")
        by_position[matches[0]] = placement
    return by_position


def _others_on_meta(model: nn.Module, found: Sequence[_Found]) -> list[nn.Module]:
    """Such as position weights, which are built on the tables' device."""
    tables = {id(table) for each in found for table in each.tables}
    others = []
    for name, module in model.named_modules():
        if id(module) not in tables and any(p.is_meta for p in module.parameters(recurse=False)):
            owner = module
            if isinstance(module, nn.ParameterDict | nn.ParameterList):
                owner = model.get_submodule(name.rpartition(".")[0])
            if not hasattr(owner, "reset_parameters"):
                raise ValueError(
                    f"{name or 'the model'} is on the meta device, and has no reset_parameters: "
                    "build it on the CPU"
                )
            others += [module] if owner is module else [module, owner]
    return others


def _real_values(modules: Sequence[nn.Module], found: Sequence[_Found]) -> dict[Tensor, Tensor]:
    """`reset_parameters` also resets the tensors that were not on the meta device."""
    tables = {id(table.weight) for each in found for table in each.tables}
    tensors = (each for module in modules for each in (*module.parameters(), *module.buffers()))
    return {t: t.detach().clone() for t in tensors if not t.is_meta and id(t) not in tables}


def _materialize(module: nn.Module) -> None:
    for name, old in list(module.named_parameters(recurse=False)):
        if old.is_meta:
            new = nn.Parameter(torch.zeros_like(old, device="cpu"), old.requires_grad)
            setattr(module, name, new)
            apply_optimizers_in_backward(optimizers_in_backward(old), new)
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.is_meta:
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    if reset := getattr(module, "reset_parameters", None):
        reset()


def _replaced(model: Model, old: nn.Module, new: nn.Module) -> Model:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old and path:
            model.set_submodule(path, new)
    return cast(Model, new) if model is old else model
