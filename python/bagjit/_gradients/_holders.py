"""Which parameters the live fused optimizers hold.

This is kept by id, apart from the parameters, so that their copies and pickles stay plain.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from bagjit._gradients._data_parallel import is_being_averaged
from bagjit._pytorch._handback import FP32_OR_LESS
from bagjit._pytorch._torch_private import running_data_parallel


@dataclass(slots=True)
class _Holding:
    optimizers: dict[int, "weakref.ref[Optimizer]"] = field(default_factory=dict)
    averaged: bool = False  # DistributedDataParallel exchanges its gradient
    looked_up: bool = False  # it has had a recorded gradient
    expects_dense: bool = False  # its last step had a dense gradient as well
    spare: Tensor | None = None  # an emptied gradient that nobody else has, for the next backward
    unwatched_in: int = -1  # the epoch of hooks in which its accumulator had none


# An optimizer keeps its parameters alive, so their ids stay theirs until it is released. That
# leaves None, since a collection may come while the compiler is walking through this dictionary.
held: dict[int, _Holding | None] = {}


def hold(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    for released in [key for key, holding in held.copy().items() if holding is None]:
        held.pop(released, None)
    new = []
    for parameter in parameters:
        holding = held[id(parameter)] = held.get(id(parameter)) or _Holding()
        optimizers = holding.optimizers
        if id(optimizer) not in optimizers:
            optimizers[id(optimizer)] = weakref.ref(optimizer)
            new.append(id(parameter))
    if new:
        weakref.finalize(optimizer, _release, id(optimizer), new)


def _release(optimizer_id: int, parameter_ids: list[int]) -> None:
    for parameter_id in parameter_ids:
        if holding := held[parameter_id]:
            del holding.optimizers[optimizer_id]
            if not holding.optimizers:
                held[parameter_id] = None


def group_by_id(parameter_id: int) -> dict[str, Any] | None:
    """The parameter's group in the newest optimizer that holds it."""
    holding = held.get(parameter_id)
    optimizer = holding and next(reversed(holding.optimizers.values()))()
    groups = optimizer.param_groups if optimizer else []
    return next((g for g in groups if parameter_id in map(id, g["params"])), None)


def note_data_parallel(*tables: Tensor | None) -> None:
    """Called in forward. DistributedDataParallel can only average ordinary gradients."""
    for table in tables if running_data_parallel() is not None else ():
        if table is not None and (holding := held.get(id(table))) and not holding.averaged:
            holding.averaged = is_being_averaged(table)


def is_averaged(table: Tensor) -> bool:
    holding = held.get(id(table))
    return holding is not None and holding.averaged


def is_looked_up(table: Tensor) -> bool:
    holding = held.get(id(table))
    return holding is not None and holding.looked_up


def wants_record(table: Tensor) -> bool:
    holding = held.get(id(table))
    return holding is not None and not holding.averaged and table.dtype in FP32_OR_LESS
