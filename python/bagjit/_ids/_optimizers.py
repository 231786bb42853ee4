"""Tells id maps of optimizers' steps, and restarts the state of rows that get a new id.

Our optimizers are known from their construction. Any other becomes known at its first step, and the
rows that were started before then wait for it. Moves cannot wait, so they search for the others.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim import LBFGS
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bagjit._gradients._holders import held
from bagjit._ids._gradients import fill_rows
from bagjit._ids._lock import changing
from bagjit._ids._moves import Moves
from bagjit._pytorch._instances import instances_of
from bagjit._pytorch._torch_private import never_compiled, sparse_entries, version_of

if TYPE_CHECKING:
    from bagjit._ids._tracker import Tracker

# The state in torch.optim that does not start at 0, and the setting that it starts at.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"}
_BY_COLUMN = ("col_var",)  # Adafactor's, which has the shape of a table of one row


# An optimizer's groups and its state's versions after its last step. A load changes either.
_Mark = tuple[object, list[int]]

# Other threads add to these, so they are read through `keyrefs`, which copies at once.
_known = weakref.WeakKeyDictionary[Optimizer, dict[int, _Mark]]()  # by the id of a weight
_found = weakref.WeakKeyDictionary[Optimizer, None]()  # these may not have stepped yet
_listeners = weakref.WeakKeyDictionary["Tracker", None]()


@functools.cache
def watch_steps() -> None:
    """Must come before any forward, which may run in the closure of a step."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def tell_of_steps(listener: "Tracker") -> None:
    _listeners[listener] = None


def restart_known(weight: Tensor, rows: Tensor) -> None:
    for optimizer in _known_optimizers(weight):
        _restart(optimizer, weight, rows)


def _known_optimizers(weight: Tensor, *others: weakref.ref[Optimizer]) -> list[Optimizer]:
    holding = held.get(id(weight))
    ours = list(holding.optimizers.values()) if holding else []
    living = {reference() for reference in (*ours, *_known.keyrefs(), *others)}
    return [optimizer for optimizer in living if optimizer is not None]


def search(weight: Tensor) -> None:
    """Finds the optimizers with state for the weight. PyTorch tells of none before its step."""
    for optimizer in instances_of(Optimizer):
        if isinstance(optimizer, LBFGS) and optimizer.state and _group_of(optimizer, weight):
            raise NotImplementedError("LBFGS's state cannot follow a table's rows: build it anew")
        if _own_state(optimizer, weight):
            _found[optimizer] = None


def is_held(weight: Tensor) -> bool:
    return any(_group_of(optimizer, weight) for optimizer in instances_of(Optimizer))


class Room(NamedTuple):
    """For one array of an optimizer's state, after some moves."""

    optimizer: Optimizer
    name: str
    tensor: Tensor


def rooms_for_state(weight: Tensor, moves: Moves) -> list[Room]:
    rooms, seen = [], set()
    for optimizer in _known_optimizers(weight, *_found.keyrefs()):
        state = _own_state(optimizer, weight)
        for name, array in _by_row(state, moves.capacity_before):
            # Wrappers share a state, and two optimizers that loaded the same one share its arrays.
            is_in_place = not (moves.resizes or array.is_sparse)
            if (key := array.data_ptr() if is_in_place else (id(state), name)) not in seen:
                seen.add(key)
                rooms.append(Room(optimizer, name, moves.room_for(array)))
    return rooms


def follow(weight: Tensor, moves: Moves, rooms: list[Room]) -> None:
    for optimizer, name, room in rooms:
        state, marks = _own_state(optimizer, weight), _known.get(optimizer, {})
        array, mark = state[name], marks.get(id(weight))
        is_as_stepped = mark is not None and mark[1] == _versions(optimizer, weight)
        assert isinstance(array, Tensor)
        state[name] = moves.follow(array, _first_value(optimizer, weight, name), room)
        if mark is not None and is_as_stepped:  # a new array would pass for a load
            marks[id(weight)] = mark[0], _versions(optimizer, weight)


def require_followed(weight: Tensor, freed: range, *others: Optimizer) -> None:
    """A state that has followed holds first values in the rows that became free."""
    for optimizer in _known_optimizers(weight, *map(weakref.ref, others)):
        for name, array in _by_row(_own_state(optimizer, weight), len(weight)):
            if array.is_sparse:
                rows = sparse_entries(array)[0][0]
                is_stale = ((rows >= freed.start) & (rows < freed.stop)).any()
            else:
                values = array[freed.start : freed.stop]
                is_stale = values.min() < values.max() if name in _FIRST_VALUES else values.any()
            if is_stale:
                raise RuntimeError(
                    f"an optimizer's {name} is from before a dynamic table's rows moved: load the "
                    "table, then the optimizer, and only then remove ids"
                )


def fitted_state(weight: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
    """One of our optimizers' saved state, at the capacity of the table that was loaded with it."""
    for listener in _living_listeners():
        if listener.weight_id == id(weight) and (moves := listener.training.loaded):
            arrays = _by_row(saved, moves.capacity_before)
            return saved | {name: moves.follow(array) for name, array in arrays}
    return saved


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
    outside = [listener.training for listener in listeners if listener.weight_id not in parameters]
    if unsure := [training for training in outside if training.may_have_copy()]:
        tables = {listener.weight_id for listener in listeners}
        trained = {i: p for i, p in parameters.items() if i not in tables and p.grad is not None}
        for training in unsure:
            training.require_no_copy(optimizer, trained)
    is_new = optimizer not in _known
    if inside := [listener for listener in listeners if listener.weight_id in parameters]:
        with changing:
            _found[optimizer] = None
            for listener in inside:
                listener.before_step(weight := parameters[listener.weight_id])
                if freed := listener.training.freed:
                    require_followed(weight, freed, optimizer)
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
                listener.after_step(weight := parameters[listener.weight_id])
                marks[listener.weight_id] = optimizer.param_groups, _versions(optimizer, weight)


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


def _living_listeners() -> list["Tracker"]:
    return [own for reference in _listeners.keyrefs() if (own := reference()) and own.tables]


def _own_state(optimizer: Optimizer, weight: Tensor) -> dict[str, object]:
    """Empty for a wrapper that only shows another's."""
    state: dict[str, object] = vars(optimizer).get("state", {}).get(weight, {})
    return state


def _by_row(state: dict[str, object], rows: int) -> Iterator[tuple[str, Tensor]]:
    for name, value in list(state.items()):
        if isinstance(value, Tensor) and value.shape[:1] == (rows,) and name not in _BY_COLUMN:
            yield name, value


def _group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    groups = getattr(optimizer, "param_groups", ())  # its constructor may have raised
    return next((g for g in groups if id(weight) in map(id, g["params"])), {})


def _first_value(optimizer: Optimizer, weight: Tensor, name: str) -> float:
    setting = _FIRST_VALUES.get(name)
    return 0 if setting is None else float(_group_of(optimizer, weight).get(setting, 0))


def _restart(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    for name, state in _by_row(_state_of(optimizer, weight), weight.shape[0]):
        # No new version, which would pass for a load.
        fill_rows(state.data, rows, _first_value(optimizer, weight, name))
