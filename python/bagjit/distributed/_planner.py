"""Turns a collection and what is known of its use into a plan."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch.optim import Optimizer

from bagjit._ids._maps import IdMap, keys_of
from bagjit.distributed._costs import Workload, bytes_sent
from bagjit.distributed._exchange import Exchange
from bagjit.distributed._placing import Placer
from bagjit.distributed._plan import Layout, Placement, Plan, Sharding
from bagjit.nn import EmbeddingBagCollection
from bagjit.nn._members import BagTable, dtype_of, has_bags, promoted
from bagjit.optim._fused import FusedOptimizer
from bagjit.optim._state import row_bytes

_ID_MAP_BYTES = 32  # for each row, at most


def plan(
    collection: EmbeddingBagCollection,
    world_size: int | None = None,
    *,
    memory_budget: float | None = None,
    optimizer: Callable[..., Optimizer] | None = None,
    bag_lengths: float | Sequence[float] = 1,
    batch_size: int = 1024,
    overrides: Mapping[int, Placement | Sharding] | None = None,
) -> Plan:
    """Places the tables so that each rank has a like share of memory and of lookups.

    Args:
        collection: Its tables may be on the meta device.
        world_size: The number of ranks. With it, no process group is needed.
        memory_budget: The most bytes of tables and optimizer state on one rank. Leave room for
            batches and dense layers. If nothing fits, a ValueError says how many ranks or bytes
            would.
        optimizer: The class in `bagjit.optim` whose state to count, in a `functools.partial` if
            `momentum` or `rounding` add to it.
        bag_lengths: The mean length, for all features or for each.
        batch_size: That of one rank.
        overrides: For some tables, by position: a sharding, or a `Placement` that also names ranks.
    """
    world_size = Exchange(None).size if world_size is None else world_size
    budget = math.inf if memory_budget is None else memory_budget
    sizes = {"world_size": world_size, "memory_budget": budget, "batch_size": batch_size}
    for name, value in sizes.items():
        if not value >= 1:
            raise ValueError(f"{name} = {value}: must be at least 1")
    tables = _workloads(collection, optimizer, bag_lengths, batch_size)
    fixed = {
        number: _checked_override(number, override, tables, world_size)
        for number, override in (overrides or {}).items()
    }
    placements, loads = Placer(tables, world_size, budget, fixed).search()
    layouts = [Layout.of(table.rows, at) for table, at in zip(tables, placements, strict=True)]
    sent = bytes_sent(zip(tables, layouts, strict=True), world_size)
    return Plan(
        shapes=shapes_of(collection),
        placements=tuple(placements),
        memory=tuple(loads.memory),
        lookups=tuple(map(round, loads.lookups)),
        sent=tuple(map(round, sent)),
    )


def shapes_of(collection: EmbeddingBagCollection) -> tuple[tuple[int, int], ...]:
    return tuple((len(table.weight), table.embedding_dim) for table in tables_of(collection))


def tables_of(collection: EmbeddingBagCollection) -> list[BagTable]:
    """Refuses what cannot be sharded."""
    if not isinstance(collection, EmbeddingBagCollection):
        raise TypeError(
            f"collection is a {type(collection).__name__}: not an EmbeddingBagCollection"
        )
    if getattr(collection, "_treats_features_apart", False):
        raise ValueError(
            "a loaded model with position weights, sequences or features that ignore sample "
            "weights cannot be sharded"
        )
    tables = cast(list[BagTable], list(collection.tables))
    first_use: dict[int, int] = {}
    for number, table in enumerate(tables):
        if not has_bags(table):
            raise TypeError(
                f"table {number} is an Embedding, and cannot be sharded: use an EmbeddingBag "
                "with mode='sum'"
            )
        if not isinstance(table, BagTable):
            raise TypeError("the collection is sharded already")
        if getattr(table, "row_map", None) is not None:
            raise ValueError(f"table {number} is pruned, and cannot be sharded")
        if getattr(keys_of(table), "_has_default_row", False):
            raise ValueError(f"table {number} has a default row, and cannot be sharded")
        if (first := first_use.setdefault(id(table.weight), number)) != number:
            raise ValueError(
                f"tables {first} and {number} share a weight: list it once, and use `features`"
            )
    return tables


def _workloads(
    collection: EmbeddingBagCollection,
    optimizer: Callable[..., Optimizer] | None,
    bag_lengths: float | Sequence[float],
    batch_size: int,
) -> list[Workload]:
    tables, features = tables_of(collection), collection.features
    lengths = [bag_lengths] * len(features) if isinstance(bag_lengths, int | float) else bag_lengths
    if len(lengths) != len(features) or not all(0 <= length < math.inf for length in lengths):
        raise ValueError(
            f"bag_lengths = {bag_lengths}: must be one number from 0 up, "
            f"or one for each of the {len(features)} features"
        )
    lengths_of_table: list[list[float]] = [[] for _ in tables]
    for number, length in zip(features, lengths, strict=True):
        lengths_of_table[number].append(float(length))

    output = collection.output_dtype or promoted([dtype_of(own, own.weight) for own in tables])
    workloads = []
    for table, its_lengths in zip(tables, lengths_of_table, strict=True):
        weight, width = table.weight, table.embedding_dim
        state = _state_bytes(optimizer, weight.dtype, width) if weight.requires_grad else 0
        keys = keys_of(table)
        state += _ID_MAP_BYTES if isinstance(keys, IdMap) else 0
        workloads.append(
            Workload(
                rows=len(weight),
                width=width,
                row_bytes=weight.shape[1] * weight.element_size() + state,
                mode=table.mode,
                trained=weight.requires_grad,
                replicable=getattr(table, "max_norm", None) is None and keys is None,
                bag_lengths=tuple(its_lengths),
                batch_size=batch_size,
                output_bytes=output.itemsize,
                sum_bytes=max(4, output.itemsize, weight.element_size()),
                whole=keys is not None,
            )
        )
    return workloads


def _state_bytes(optimizer: Callable[..., Optimizer] | None, dtype: torch.dtype, width: int) -> int:
    """Of one row."""
    if optimizer is None:
        return 0
    cls, settings = optimizer, {}
    if isinstance(optimizer, functools.partial):
        cls, settings = optimizer.func, optimizer.keywords
    if not (isinstance(cls, type) and issubclass(cls, FusedOptimizer)):
        raise TypeError(
            f"optimizer = {optimizer!r}: must be a class in bagjit.optim, or a partial of one"
        )
    return row_bytes(cls._rule, settings, dtype, width)


def _checked_override(
    number: int, override: Placement | Sharding, tables: Sequence[Workload], world_size: int
) -> Placement:
    if number not in range(len(tables)):
        raise ValueError(f"overrides has the key {number!r}: must be in [0, {len(tables)})")
    placement = override if isinstance(override, Placement) else Placement(override)
    if not all(rank in range(world_size) for rank in placement.ranks):
        raise ValueError(
            f"overrides[{number}] has the ranks {placement.ranks}: must be in [0, {world_size})"
        )
    if tables[number].whole and placement.sharding != "table_wise":
        raise ValueError(f"overrides[{number}]: a table keyed by raw ids is whole on one rank")
    if placement.sharding == "replicated":
        if len(placement.ranks) not in (0, world_size):
            raise ValueError(f"overrides[{number}]: a replicated table is on every rank")
        if not tables[number].replicable:
            raise ValueError(f"overrides[{number}]: max_norm would make the replicas differ")
    return placement
