"""Tells id maps of optimizers' steps, and restarts the state of rows that get a new id.

Our optimizers are known from their construction. Any other becomes known at its first step, and the
rows that were started before then wait for it.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bagjit._gradients._holders import held
from bagjit._ids._gradients import fill_rows
from bagjit._pytorch._torch_private import never_compiled, version_of

# The state in torch.optim that does not start at 0, and the setting that it starts at.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}


class Listener(Protocol):
    def _rows_started(self) -> list[Tensor]:
        """Since the last step."""

    def _before_step(self, weight: Tensor) -> None: ...

    def _before_other_step(self, parameters: list[Tensor]) -> None:
        """Of an optimizer that lacks the weight. These parameters are no table's with a map."""

    def _after_step(self) -> None: ...


class _Mark(NamedTuple):
    """An optimizer after its last step. A load replaces its groups, or fills its tensors."""

    groups: object
    versions: list[int]


# Other threads add to these, so they are read through `keyrefs`, which copies at once.
_known = weakref.WeakKeyDictionary[Optimizer, dict[int, _Mark]]()  # by the id of a weight
_listeners = weakref.WeakKeyDictionary[Listener, int]()  # with the id of each one's weight


@functools.cache
def watch_steps() -> None:
    """Must come before any forward, which may run in the closure of a step."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def tell_of_steps(listener: Listener, weight: Tensor) -> None:
    _listeners[listener] = id(weight)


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
        if mark.groups is optimizer.param_groups and mark.versions == _versions(optimizer, weight):
            _restart(optimizer, weight, rows)


@never_compiled
def _before_step(optimizer: Optimizer, *arguments: Any) -> None:
    is_new = optimizer not in _known
    parameters = _parameters_of(optimizer)
    listeners = dict(_each_listener())
    if outside := [listener for listener, key in listeners.items() if key not in parameters]:
        others = [parameters[key] for key in parameters.keys() - listeners.values()]
        for listener in outside:
            listener._before_other_step(others)
    for listener, weight_id in listeners.items():
        if (weight := parameters.get(weight_id)) is not None:
            listener._before_step(weight)
            for rows in listener._rows_started() if is_new else ():
                _restart(optimizer, weight, rows)
    if is_new:
        _known[optimizer] = {}


@never_compiled
def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    parameters = _parameters_of(optimizer)
    for listener, weight_id in _each_listener():
        if (weight := parameters.get(weight_id)) is not None:
            listener._after_step()
            mark = _Mark(optimizer.param_groups, _versions(optimizer, weight))
            _known.setdefault(optimizer, {})[weight_id] = mark


def _versions(optimizer: Optimizer, weight: Tensor) -> list[int]:
    tensors = _state_by_row(optimizer, weight).values()
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]


def _state_by_row(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    state, rows = getattr(optimizer, "state", {}).get(weight, {}), weight.shape[:1]
    return {n: t for n, t in state.items() if isinstance(t, Tensor) and t.shape[:1] == rows}


def _parameters_of(optimizer: Optimizer) -> dict[int, Tensor]:
    groups = optimizer.param_groups if _listeners else []
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _each_listener() -> Iterator[tuple[Listener, int]]:
    for reference in _listeners.keyrefs():
        if (listener := reference()) is not None:
            yield listener, _listeners.get(listener, 0)


def _restart(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    for name, state in _state_by_row(optimizer, weight).items():
        first = 0
        if name in _FIRST_VALUES:
            group = next(g for g in optimizer.param_groups if id(weight) in map(id, g["params"]))
            first = group.get(_FIRST_VALUES[name], 0)
        fill_rows(state.data, rows, first)  # no new version, which would pass for a load
