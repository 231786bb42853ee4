"""Restarts the optimizer state of rows that get a new id, in whichever optimizers hold it.

Ours are known from their construction. Any other becomes known at its first step, and the rows that
were started before then wait for it.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bagjit._gradients._holders import held
from bagjit._pytorch._torch_private import never_compiled

# The state in torch.optim that does not start at 0, and the setting that it starts at.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}


class Listener(Protocol):
    _started: list[Tensor]  # the rows that were started since the last step

    def _after_step(self) -> None: ...


# Other threads add to these, so they are read through `keyrefs`, which copies at once.
_known = weakref.WeakKeyDictionary[Optimizer, None]()
_listeners = weakref.WeakKeyDictionary[Listener, int]()  # with the id of each one's weight


@functools.cache
def watch_steps() -> None:
    """Must come before any forward, which may run in the closure of a step."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def call_after_step(listener: Listener, weight: Tensor) -> None:
    _listeners[listener] = id(weight)


def restart_known(weight: Tensor, rows: Tensor) -> None:
    holding = held.get(id(weight))
    ours = list(holding.optimizers.values()) if holding else []
    for optimizer in {reference() for reference in (*ours, *_known.keyrefs())}:
        if optimizer is not None:
            _restart(optimizer, weight, rows)


@never_compiled
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    if optimizer not in _known:
        _known[optimizer] = None
        for listener, weight in _listeners_of(optimizer):
            for rows in listener._started:
                _restart(optimizer, weight, rows)


@never_compiled
def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    for listener, _ in _listeners_of(optimizer):
        _listeners.pop(listener, None)
        listener._after_step()


def _listeners_of(optimizer: Optimizer) -> Iterator[tuple[Listener, Tensor]]:
    if not _listeners:
        return
    weights = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    for reference in _listeners.keyrefs():
        if (listener := reference()) and (weight_id := _listeners.get(listener, 0)) in weights:
            yield listener, weights[weight_id]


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
