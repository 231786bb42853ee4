"""Refuses the kinds of data parallelism that would part a table's ids from its rows."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from bagjit._gradients._data_parallel import is_being_averaged
from bagjit._gradients._terms import shard_of
from bagjit._pytorch._torch_private import is_distributed

MAP_BUFFER = "_id_map_state"
MIXED_RANKS = (
    "a dynamic table's trained weight was overwritten in a job of several ranks, and another "
    "rank's rows belong to other ids. Shard the table with bagjit.distributed, build it with "
    "hashed=True, or give it a whole state with load_state_dict"
)


def may_have_replicas(weight: Tensor) -> bool:
    """Whose rows a broadcast or a mean may bring, unseen."""
    has_ranks = is_distributed() and torch.distributed.get_world_size() > 1
    return has_ranks and shard_of(weight).all_reduce is None


def require_same_map(wrapper: DistributedDataParallel, table: Module, admits: bool) -> None:
    """For a call in the wrapper's forward."""
    if wrapper.process_group.size() == 1:
        return
    weight, buffer = table._parameters.get("weight"), table._buffers.get(MAP_BUFFER)
    if weight is None:
        return
    if admits and is_being_averaged(weight):
        raise RuntimeError(
            "under DistributedDataParallel each rank would give an id another row: shard the table "
            "with bagjit.distributed, or build it with hashed=True"
        )
    ignored = wrapper.parameters_to_ignore
    if buffer is None or not (ignored and wrapper.broadcast_buffers) or is_being_averaged(weight):
        return
    for name, other in wrapper.module.named_buffers():
        if other is buffer and name not in ignored:
            raise RuntimeError(
                "DistributedDataParallel ignores a dynamic table's weight, but would give every "
                f"rank the ids of the first: let it ignore the buffer {name} too"
            )
