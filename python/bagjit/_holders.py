"""Which parameters the live fused optimizers hold.

This is kept by id, apart from the parameters, so that their copies and pickles stay plain.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


@dataclass
class _Holding:
    optimizers: dict[int, "weakref.ref[Optimizer]"] = field(default_factory=dict)
    averaged: bool = False  # DistributedDataParallel exchanges its gradient


# An optimizer keeps its parameters alive, so their ids stay theirs until it is released.
held: dict[int, _Holding] = {}


def hold(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    new = []
    for parameter in parameters:
        optimizers = held.setdefault(id(parameter), _Holding()).optimizers
        if id(optimizer) not in optimizers:
            optimizers[id(optimizer)] = weakref.ref(optimizer)
            new.append(id(parameter))
    if new:
        weakref.finalize(optimizer, _release, id(optimizer), new)


def _release(optimizer_id: int, parameter_ids: list[int]) -> None:
    for parameter_id in parameter_ids:
        del held[parameter_id].optimizers[optimizer_id]
        if not held[parameter_id].optimizers:
            del held[parameter_id]


def group_of(parameter: Tensor) -> dict[str, Any] | None:
    """The parameter's group in the newest optimizer that holds it."""
    holding = held.get(id(parameter))
    optimizer = holding and next(reversed(holding.optimizers.values()))()
    groups = optimizer.param_groups if optimizer else []
    return next((g for g in groups if any(p is parameter for p in g["params"])), None)


def note_data_parallel(table: Tensor) -> None:
    """Called in forward. DistributedDataParallel can only average ordinary gradients."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is not None and (holding := held.get(id(table))) and not holding.averaged:
        holding.averaged = any(table is parameter for parameter in wrapper._module_parameters)


def is_averaged(table: Tensor) -> bool:
    holding = held.get(id(table))
    return holding is not None and holding.averaged


def wants_record(table: Tensor) -> bool:
    holding = held.get(id(table))
    return holding is not None and not holding.averaged
