"""Optimizers in a checkpoint: their settings in the header, and their state by parameter name."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.optim import Optimizer

from bagjit._extension._ops import ops
from bagjit._gradients._terms import shard_of
from bagjit.distributed._chunks import in_chunks, whole_in_chunks
from bagjit.distributed._table import RowsOfTable


class Room(NamedTuple):
    """For one item of a parameter's state."""

    optimizer: Optimizer
    param: Tensor
    name: str
    tensor: Tensor | None  # None for an object

    def holding(self, read: object) -> object:
        """With no version, which would tell our optimizers that a load is still under way."""
        return read if self.tensor is None else self.tensor.data


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """All of its state_dict but the state of its parameters."""
    rest = dict(optimizer.state_dict())
    groups = rest.pop("param_groups")
    numbers = {number for group in groups for number in group["params"]}
    rest["state"] = {key: value for key, value in rest["state"].items() if key not in numbers}
    return {"class": type(optimizer).__name__, "groups": groups, "rest": rest}


def describe(settings: list[dict[str, Any]]) -> list[str]:
    """What must match for state to be loaded. Some of ours have the names of PyTorch's."""
    return [
        f"{each['class']} of {[len(group['params']) for group in each['groups']]} parameters"
        + (" from bagjit.optim" if any("rule" in group for group in each["groups"]) else "")
        for each in settings
    ]


def load_settings(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Leaves the parameters with no state: `load_state_dict` would make a copy of it."""
    optimizer.load_state_dict(
        {"state": {}, "param_groups": saved["groups"]} | saved.get("rest", {})
    )


def state_entries(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, Any]:
    entries = {}
    for prefix, (optimizer, param) in _trained(model, optimizers).items():
        shard = shard_of(param)
        is_part = isinstance(shard, RowsOfTable) and len(param) < shard.table_rows
        if is_part and len(param) == 0:
            continue  # the ranks that have rows save the state
        for name, value in optimizer.state.get(param, {}).items():
            key = f"{prefix}.{name}"
            if not isinstance(name, str):
                raise ValueError(f"cannot save {key}: the names of a state must be strings")
            if is_part and isinstance(value, Tensor) and value.shape[:1] not in ((), (len(param),)):
                raise ValueError(
                    f"cannot save {key}: it is not divided by rows, so each rank has its own. "
                    f"Shard the table table-wise to train it with {type(optimizer).__name__}"
                )
            entries[key] = state_entry(value, param) if isinstance(value, Tensor) else value
    return entries


def state_entry(value: Tensor, param: Tensor) -> Tensor:
    shard = shard_of(param)
    if value.is_sparse:  # such as SGD's momentum, which could not be divided by rows
        value = value.to_dense()
    if isinstance(shard, RowsOfTable) and value.shape[:1] == param.shape[:1]:
        return in_chunks(value, shard.first_row, shard.table_rows)
    return whole_in_chunks(value)


def rooms_for_state(
    model: nn.Module, optimizers: list[Optimizer], metadata: Metadata
) -> dict[str, Room]:
    """Its tensors take no memory until they are read into, when the old state is gone."""
    trained, rooms = _trained(model, optimizers), {}
    for key, stored in metadata.state_dict_metadata.items():
        if not optimizers or not key.startswith("optimizer."):
            continue
        prefix = key
        while prefix and prefix not in trained:  # a state's name may have dots too
            prefix = prefix.rpartition(".")[0]
        if not prefix:
            raise ValueError(f"the checkpoint has {key}, and that optimizer lacks the parameter")
        optimizer, param = trained[prefix]
        tensor = None
        if isinstance(stored, TensorStorageMetadata):
            shape, shard = tuple(stored.size), shard_of(param)
            # A dynamic table may have been saved with another capacity.
            if (
                isinstance(shard, RowsOfTable)
                and shape
                and (shape[0] == shard.table_rows or not len(param))
            ):
                shape = (len(param), *shape[1:])
            device = param.device if shape else "cpu"
            tensor = torch.empty(shape, dtype=stored.properties.dtype, device=device)
            if param.is_cpu:
                ops.advise_huge_pages(tensor)
        rooms[key] = Room(optimizer, param, key[len(prefix) + 1 :], tensor)
    return rooms


def _trained(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, tuple[Optimizer, Tensor]]:
    """Each parameter that an optimizer trains, by the prefix of its state's keys."""
    names = {param: name for name, param in model.named_parameters()}
    trained = {}
    for number, optimizer in enumerate(optimizers):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param not in names:
                raise ValueError(f"optimizer {number} has a parameter that is not in the model")
            trained[f"optimizer.{number}.{names[param]}"] = optimizer, param
    return trained
