"""Tells id maps of optimizers' steps, and restarts the state of rows that get a new id.

Our optimizers are known from their construction. Any other becomes known at its first step, and the
rows that were started before then wait for it.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bagjit._gradients._holders import held
from bagjit._ids._gradients import fill_rows
from bagjit._ids._lock import changing
from bagjit._pytorch._torch_private import never_compiled, version_of

# The state in torch.optim that does not start at 0, and the setting that it starts at.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}


class _Training(Protocol):
    started: list[Tensor]  # rows, since the last step

    def require_no_copy(self, parameters: Iterable[Tensor]) -> None: ...


class Listener(Protocol):
    weight_id: int

    @property
    def training(self) -> _Training: ...

    def before_step(self, weight: Tensor) -> None: ...

    def after_step(self) -> None: ...


# An optimizer's groups and its state's versions after its last step. A load changes either.
_Mark = tuple[object, list[int]]

# Other threads add to these, so they are read through `keyrefs`, which copies at once.
_known = weakref.WeakKeyDictionary[Optimizer, dict[int, _Mark]]()  # by the id of a weight
_listeners = weakref.WeakKeyDictionary[Listener, None]()


@functools.cache
def watch_steps() -> None:
    """Must come before any forward, which may run in the closure of a step."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def tell_of_steps(listener: Listener) -> None:
    _listeners[listener] = None


def restart_known(weight: Tensor, rows: Tensor) -> None:
    holding = held.get(id(weight))
    ours = list(holding.optimizers.values()) if holding else []
    for optimizer in {reference() for reference in (*ours, *_known.keyrefs())}:
        if optimizer is not None:
            _restart(optimizer, weight, rows)


def restart_unless_loaded(weight: Tensor, rows: Tensor) -> None:
    """After the table has loaded other ids. An optimizer that was loaded too has their state."""
    for reference in _known.keyrefs():
        optimizer = reference()
        if optimizer is None or (mark := _known.get(optimizer, {}).get(id(weight))) is None:
            continue
        if mark[0] is optimizer.param_groups and mark[1] == _versions(optimizer, weight):
            _restart(optimizer, weight, rows)


@never_compiled
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    listeners = _living_listeners()
    parameters = _parameters_of(optimizer)
    if outside := [listener for listener in listeners if listener.weight_id not in parameters]:
        tables = {listener.weight_id for listener in listeners}
        for listener in outside:
            listener.training.require_no_copy(p for p in parameters.values() if id(p) not in tables)
    is_new = optimizer not in _known
    if inside := [listener for listener in listeners if listener.weight_id in parameters]:
        with changing:
            for listener in inside:
                listener.before_step(weight := parameters[listener.weight_id])
                for rows in listener.training.started if is_new else ():
                    _restart(optimizer, weight, rows)
    if is_new:
        _known[optimizer] = {}


@never_compiled
def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    parameters, marks = _parameters_of(optimizer), _known.get(optimizer, {})
    if inside := [listener for listener in _living_listeners() if listener.weight_id in parameters]:
        with changing:
            for listener in inside:
                listener.after_step()
                versions = _versions(optimizer, parameters[listener.weight_id])
                marks[listener.weight_id] = optimizer.param_groups, versions


def _versions(optimizer: Optimizer, weight: Tensor) -> list[int]:
    values = _state_of(optimizer, weight).values()
    return [version_of(t) for t in values if isinstance(t, Tensor) and not t.is_inference()]


def _state_of(optimizer: Optimizer, weight: Tensor) -> dict[str, object]:
    state: dict[str, object] = getattr(optimizer, "state", {}).get(weight, {})
    return state


def _parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    is_heard = _listeners and not hasattr(optimizer, "_steps_others")
    groups = optimizer.param_groups if is_heard else []
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _living_listeners() -> list[Listener]:
    return [listener for reference in _listeners.keyrefs() if (listener := reference())]


def _restart(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    for name, state in _state_of(optimizer, weight).items():
        if not (isinstance(state, Tensor) and state.ndim and state.shape[0] == weight.shape[0]):
            continue
        first = 0
        if name in _FIRST_VALUES:
            groups = [g for g in optimizer.param_groups if id(weight) in map(id, g["params"])]
            first = groups[0].get(_FIRST_VALUES[name], 0)
        fill_rows(state.data, rows, first)  # no new version, which would pass for a load
