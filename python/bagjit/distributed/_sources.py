"""The weights that shards were cut from. Whatever still trains one does not train its shard."""

import functools
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from bagjit._pytorch._instances import instances_of
from bagjit.distributed._table import TableShard

_sources: weakref.WeakKeyDictionary[TableShard, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()
_unused: weakref.WeakSet[TableShard] = weakref.WeakSet()  # never yet looked up for training


def note_source(shard: TableShard, weight: Tensor) -> None:
    _sources[shard] = weakref.ref(weight)
    _unused.add(shard)


def _source_of(shard: TableShard) -> Tensor | None:
    return _sources[shard]() if shard in _sources else None


def require_untied(model: nn.Module, shards: dict[str, TableShard]) -> None:
    trained = {id(each): path for path, each in model.named_parameters() if each.requires_grad}
    for name, shard in shards.items():
        if path := trained.get(id(_source_of(shard))):
            raise ValueError(
                f"{name} was tied to {path}, which stays whole, so the two would train apart"
            )


def watch_earlier_optimizers(shards: Sequence[TableShard]) -> None:
    """An optimizer that holds a source, while none holds its shard, will refuse its step."""
    if not _unused:
        return
    first_used = [each for each in shards if each in _unused and _source_of(each) is not None]
    _unused.difference_update(shards)
    if not first_used:
        return
    # No parameter knows its optimizers. A source has usually been freed, so this search is rare.
    holders = {
        id(parameter): each
        for each in instances_of(Optimizer)
        for group in vars(each).get("param_groups", ())
        for parameter in group["params"]
    }
    for shard in first_used:
        if id(shard.weight) not in holders and (holder := holders.get(id(_source_of(shard)))):
            holder.register_step_pre_hook(functools.partial(_refuse_step, weakref.ref(shard)))


def _refuse_step(reference: weakref.ref[TableShard], optimizer: Optimizer, *_: object) -> None:
    if (shard := reference()) is None or (source := _source_of(shard)) is None:
        return
    if source.grad is None and shard.weight.grad is not None:
        raise RuntimeError(
            f"this {type(optimizer).__name__} holds a table as it was before it was sharded, and "
            "would not train the shards: build optimizers after sharding"
        )
