"""Restarts the optimizer state of rows that get a new id, in whichever optimizers hold it.

Ours are known from their construction. Any other becomes known at its first step, and the rows that
were started before then wait for it.
"""

import functools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from bagjit._gradients._holders import held
from bagjit._pytorch._torch_private import never_compiled

# The state in torch.optim that does not start at 0, and the setting that it starts at.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}


class Listener(Protocol):
    def _before_step(self) -> list[Tensor]:
        """Returns the rows that were started since the last step."""


_known = weakref.WeakSet[Optimizer]()
_listeners = weakref.WeakKeyDictionary[Listener, int]()  # with the id of each one's weight


def call_before_step(listener: Listener, weight: Tensor) -> None:
    _register()
    _listeners[listener] = id(weight)


def restart_known(weight: Tensor, rows: Tensor) -> None:
    holding = held.get(id(weight))
    ours = [reference() for reference in holding.optimizers.values()] if holding else []
    for optimizer in {*ours, *_known}:
        if optimizer is not None:
            _restart(optimizer, weight, rows)


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)


@never_compiled
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    is_new = optimizer not in _known
    _known.add(optimizer)
    if not _listeners:
        return
    weights = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    for listener, weight_id in list(_listeners.items()):
        if weight_id in weights:
            del _listeners[listener]
            for rows in listener._before_step():
                if is_new:
                    _restart(optimizer, weights[weight_id], rows)


def _restart(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    for name, state in getattr(optimizer, "state", {}).get(weight, {}).items():
        if not isinstance(state, Tensor) or state.shape[:1] != weight.shape[:1]:
            continue
        if state.is_sparse:
            state.copy_(state.coalesce())
            state.values()[torch.isin(state.indices()[0], rows)] = 0
            continue
        first = 0
        if name in _FIRST_VALUES:
            group = next(g for g in optimizer.param_groups if id(weight) in map(id, g["params"]))
            first = group.get(_FIRST_VALUES[name], 0)
        state.index_fill_(0, rows, first)
