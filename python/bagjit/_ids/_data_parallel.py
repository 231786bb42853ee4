"""Refuses the uses of DistributedDataParallel that would part a table's ids from its rows."""

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from bagjit._gradients._data_parallel import is_being_averaged

MAP_BUFFER = "_id_map_state"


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
