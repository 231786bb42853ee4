"""Refuses rows that came without their ids, from another dynamic table or from this one's past.

PyTorch tells nobody of a write through `.data`, nor where any values came from. So each table
watches a few of its values. If the user has changed them, it looks for a table that they came from.
"""

import ctypes
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from bagjit._ids import _stale
from bagjit._ids._data_parallel import MIXED_RANKS, may_have_replicas
from bagjit._ids._lock import changing
from bagjit._ids._origins import Change, as_tensor, has_rows_past, is_copy
from bagjit._ids._state import LiveState

if TYPE_CHECKING:
    from bagjit._ids._tracker import Tracker

_REFUSAL = (
    "a dynamic table was given another's rows without their ids, as by copying or averaging "
    "parameters(). Give it a whole state with load_state_dict, or rows by id with assign"
)
_PARTLY_SET = (
    "a dynamic table's weight has values in only some of its rows without an id, as another's "
    "saved weight has. Give it a whole state with load_state_dict, rows by id with assign, or "
    "first values for every row"
)
_WINDOW = 64  # values, which every call reads. A table without ids has four times as many.
# Updates by hand and constraints write at every step, and a search costs as much as a small step.
_FIRST_SEARCHES, _SEARCHED_EVERY = 8, 64
_FOR_INTERRUPTED_STEP = 5  # times the usual tolerance, since its momentum may have moved any row
_ORIGINALS = ("weight_orig", "weight_v", *(f"parametrizations.weight.original{n}" for n in ("", 1)))


_Values = tuple[bytes, ...]

_tables = weakref.WeakKeyDictionary[Module, None]()
newcomers = weakref.WeakKeyDictionary[Module, None]()  # since any table last trained
# The collector has cleared the weak references of these. `_dying` is used under `changing`.
_awaiting_death: list[Module] = []
_dying: list[Module] = []


class Watch:
    """Four windows on a weight, as bagjit or an optimizer left it.

    They show the first ids, which are the most frequent; the rows that a table which began as this
    one gives out next, the first free ones and the next to be evicted; and the row that last
    changed hands.

    Other tables' threads look at it too, under `changing`. It changes only under that lock.
    """

    def __init__(self) -> None:
        self.stepping_thread: int | None = None  # whose optimizer began a step that has not ended
        self._windows = (slice(0, 0),) * 4
        self.forget()

    def forget(self) -> None:
        """For a table with other ids, or another capacity."""
        self._place: tuple[int, int] | None = None
        self._seen: _Values | None = None
        # The same, before any writes by the user that it has accepted since.
        self._own: tuple[tuple[slice, ...], _Values, torch.dtype] | None = None
        self._refused: tuple[_Values, str] | None = None
        self._unmatched: _Values | None = None  # no living table explains them
        self._used = self._oldest = self._handed = -1
        self.handed_in_step = -1  # it is watched once the step ends, and may be updated until then
        self.first_unapplied = -1  # the step after the last one that an optimizer ended
        self._innocent_writes, self._written_in_step = 0, -1

    def note(self, weight: Tensor, state: LiveState, handed: int | None = None) -> None:
        """Takes the weight as it is for right. `handed` is a row that its id has just left."""
        with changing:
            if handed is not None:
                self._used, self._handed, self.handed_in_step = -1, handed, -1
            if type(weight) is Parameter:
                self._note_values(weight, state)

    def _note_values(self, weight: Tensor, state: LiveState) -> None:
        if (weight.data_ptr(), weight.nbytes) != self._place:
            self._seen, self._used = None, -1
            if not self._aim(weight):
                return
        windows = self._windows
        if (used := state.used) != self._used or self._handed < 0 <= self.handed_in_step:
            if self._oldest < 0:
                self._oldest, self.first_unapplied = state.next_to_evict(), state.step
            if self._handed < 0 and used and state.evictions:  # the first, or before a load
                self._handed = int(state.last_steps()[:used].argmax())
            size = self._dtype.itemsize * (_WINDOW if used else 4 * _WINDOW)
            free, oldest = max(0, used * self._row - size // 2), self._oldest * self._row
            handed = self._handed * self._row
            windows = (
                slice(0, size),
                slice(free, free + size),
                slice(oldest, oldest + size),
                slice(handed, handed + size) if handed >= 0 else slice(0, 0),
            )
        # All at once, so that Ctrl-C cannot part the windows from their values.
        self._seen, self._windows, self._used = self._read(windows), windows, used
        self._own, self._refused, self._unmatched = (windows, self._seen, self._dtype), None, None

    def end_step(self) -> None:
        if self.handed_in_step >= 0:
            self._used, self._handed, self.handed_in_step = -1, self.handed_in_step, -1

    def _aim(self, weight: Tensor) -> bool:
        self._place = None
        if not is_readable(weight):
            return False
        self._shape, self._dtype = weight.shape, weight.dtype
        self._row = weight.shape[1] * weight.itemsize
        self._memory = _memory_of(weight)  # PyTorch would take ten times as long
        self._place = weight.data_ptr(), weight.nbytes  # last, since it vouches for the memory
        return True

    def _read(self, windows: tuple[slice, ...]) -> _Values:
        memory, (first, free, oldest, handed) = self._memory, windows
        return memory[first], memory[free], memory[oldest], memory[handed]  # type: ignore[return-value]

    def has_no_values(self) -> bool:
        return self._seen is None

    def is_as_noted(self, weight: Tensor) -> bool:
        _kept = weight.untyped_storage()  # since the weight's own thread may give it other memory
        is_in_place = (weight.data_ptr(), weight.nbytes) == self._place
        return is_in_place and self._read(self._windows) == self._seen

    def was_seen_in(self, weight: Tensor) -> bool:
        """Whether that holds what this table held, as after the two have swapped their values."""
        if self._seen is None or (weight.shape, weight.dtype) != (self._shape, self._dtype):
            return False
        if _values_at(weight, self._windows, self._dtype) != self._seen:
            return False
        first = as_tensor(self._seen[0], self._dtype)
        return is_copy(first, first)

    def is_written_by_hand(self, weight: Tensor, step: int) -> bool:
        return step <= self._written_in_step + 1 or not self.is_as_noted(weight)

    def refusal(self, weight: Tensor, own: "Tracker") -> str | None:
        """Why the table cannot be used with what was written to its weight."""
        if type(weight) is not Parameter or self.is_as_noted(weight):
            return None
        with changing:
            if self.is_stepped_elsewhere():
                return None  # that thread notes the weight when it has written it
            if self._seen is not None and weight.shape == self._shape and is_readable(weight):
                values = _values_at(weight, self._windows, self._dtype)
                if self._refused is not None and values == self._refused[0]:
                    return self._refused[1]  # their table may have trained on, or died
                if cause := self._cause_in(weight, values, own):
                    self._refused = values, cause
                    return cause
            elif own.state.evictions:  # as after a load, when a step may come before any lookup
                own.follow_steps(weight)
            if not _dying:  # others may be dying with it, unseen until their turn
                before = self._own
                self.note(weight, own.state)
                self._own = before or self._own
        return None

    def changes_beside(self, rows: Tensor, weight: Tensor) -> _stale.Pairs:
        """What the user's writes have made of the watched values of other rows."""
        if self._own is None or not is_readable(weight):
            return []
        windows, seen, dtype = self._own
        is_excused = set(rows.tolist()).__contains__
        watched: dict[int, _stale.Pairs] = {}
        for window, old, new in zip(windows, seen, _values_at(weight, windows, dtype), strict=True):
            if old:
                watched |= _rows_in(window, as_tensor(old, dtype), new, weight, is_excused)
        return list(chain(*watched.values()))

    def _cause_in(self, weight: Tensor, values: _Values, own: "Tracker") -> str | None:
        assert self._seen is not None
        if values != self._seen and self._came_from_other(weight, values, own):
            return _REFUSAL
        if self._got_rows_without_ids(weight, own):
            return _PARTLY_SET
        if self._handed >= 0:
            cause = _stale.REFUSAL
        elif own.training.has_trained and own.state.step > 1 and may_have_replicas(weight):
            cause = MIXED_RANKS
        else:
            return None
        if self.is_in_optimizer():  # LBFGS calls a table between its writes
            return None
        return cause if self._replaces(weight, values, own) else None

    def _got_rows_without_ids(self, weight: Tensor, own: "Tracker") -> bool:
        """An update may reach free rows too, if a model samples rows by their numbers."""
        assert self._seen is not None
        if own.training.has_trained and not own.training.was_stepped:
            return False
        free = self._seen[1][max(0, own.state.used * self._row - self._windows[1].start) :]
        were_blank = bool(free) and not as_tensor(free, self._dtype).any()
        return were_blank and has_rows_past(own.state.used, weight) and not self.is_in_optimizer()

    def is_stepped_elsewhere(self) -> bool:
        return self.stepping_thread != threading.get_ident() and self.is_in_optimizer()

    def is_in_optimizer(self) -> bool:
        """No hook tells of a step that has raised, so the thread's stack must."""
        thread = self.stepping_thread
        if thread is None:
            return False
        # This frame must not refer to itself, or its callers' tensors would await a collection.
        is_own = thread == threading.get_ident()
        top = sys._getframe(1) if is_own else sys._current_frames().get(thread)
        return top is not None and any(
            frame.f_code.co_name in ("step", "wrapper")
            and isinstance(frame.f_locals.get("self"), Optimizer)
            for frame, _ in traceback.walk_stack(top)
        )

    def _replaces(self, weight: Tensor, values: _Values, own: "Tracker") -> bool:
        """Whether the write is more than an update or a constraint."""
        assert self._seen is not None
        state, width = own.state, self._shape[1]
        step, used = own.training.last_step(state), state.used
        last_steps = state.last_steps() if step >= self.first_unapplied else None

        def is_excused(row: int) -> bool:
            """It has no id, or may have had a gradient applied by hand."""
            if row >= used:
                return row != self._handed
            return last_steps is not None and int(last_steps[row]) >= step

        watched: dict[int, _stale.Pairs] = {}
        tolerance = _stale.tolerance_of(weight)
        if self.stepping_thread is not None:
            tolerance *= _FOR_INTERRUPTED_STEP
        for window, seen, now in zip(self._windows, self._seen, values, strict=True):
            if seen != now or (seen and values[-1] != self._seen[-1]):
                rows = _rows_in(window, as_tensor(seen, self._dtype), now, weight, is_excused)
                if seen != now and not _stale.only_adjusts([*rows.values()], width, tolerance):
                    return True
                watched |= rows
        handed = watched.pop(self._handed, None)
        if handed is None or not _stale.may_keep_order_by_chance(handed):
            return False
        return not _stale.is_borne_out(handed, list(chain(*watched.values())), weight, tolerance)

    def _came_from_other(self, weight: Tensor, values: _Values, own: "Tracker") -> bool:
        assert self._seen is not None
        is_repeat = bool(_dying) and values == self._unmatched  # as a model's tables die in turn
        self._innocent_writes += not is_repeat
        self._written_in_step = own.state.step if own.state.used else -1
        is_habit = self._innocent_writes > _FIRST_SEARCHES and (
            own.state.used == own.state.capacity or values[1][-8:] == self._seen[1][-8:]
        )
        if is_habit and self._innocent_writes % _SEARCHED_EVERY:
            return False
        others = list(_others(own, weight.shape[1], only_dying=is_repeat))
        for rows, theirs in others:
            has_left = theirs.training.has_trained and not theirs.watch.is_as_noted(rows)
            is_swap = has_left and theirs.watch.was_seen_in(weight)
            is_shared = has_left and own.training.was_stepped and self._met(values, rows, theirs)
            if (is_swap or is_shared) and not own.state.row_ids().equal(theirs.state.row_ids()):
                return True
        if own.state.used and own.training.has_trained:
            # Equal gradients, and one update or constraint by hand, may have made those equal.
            others = [(w, t) for w, t in others if not t.watch.is_written_by_hand(w, t.state.step)]
        if not others:
            return False
        change = Change(weight, self._windows, self._seen, self._dtype, own)
        lacks_ids, self._unmatched = False, values
        for rows, theirs in (other for other in others if change.comes_from(*other)):
            self._innocent_writes, self._unmatched = 0, None
            if change.lacks_ids_of(theirs.state):
                lacks_ids = True
            elif theirs.watch.is_as_noted(rows):  # and no second copy of the same table
                return False
        if lacks_ids or self._unmatched is None:
            return lacks_ids
        return any(map(change.lacks_ids_of, change.averaged_among(others)))

    def _met(self, values: _Values, weight: Tensor, theirs: "Tracker") -> bool:
        """Whether both tables held other values, and were given the same, such as their mean."""
        assert self._seen is not None
        their_seen, first = theirs.watch._seen, values[0]
        if their_seen is None or their_seen[0] == self._seen[0] or weight.dtype != self._dtype:
            return False
        if first == self._seen[0] or _values_at(weight, self._windows[:1], self._dtype)[0] != first:
            return False
        new = as_tensor(first, self._dtype)
        return is_copy(new, new)


def is_readable(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.ndim == 2 and weight.numel() and weight.is_contiguous()):
        return False
    offset = int(weight.storage_offset()) * weight.itemsize
    if not weight.is_floating_point() or weight.data_ptr() <= offset:  # a zero tensor has no memory
        return False
    return weight.untyped_storage().nbytes() >= offset + weight.nbytes


def _rows_in(
    window: slice, old: Tensor, new: bytes, weight: Tensor, is_excused: Callable[[int], bool]
) -> dict[int, _stale.Pairs]:
    pairs = list(zip(old.tolist(), as_tensor(new, weight.dtype).tolist(), strict=True))
    return _stale.rows_in(pairs, window.start // old.itemsize, weight.shape[1], is_excused)


def _memory_of(weight: Tensor) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())


def _values_at(weight: Tensor, windows: tuple[slice, ...], dtype: torch.dtype) -> _Values:
    """`windows` count the bytes of a weight of that type."""
    weight = weight.detach()  # which keeps its memory, as in `is_as_noted`
    memory, size = _memory_of(weight), dtype.itemsize
    bounds = [
        (w.start // size * weight.itemsize, w.stop // size * weight.itemsize) for w in windows
    ]
    return tuple(memory[start:stop] for start, stop in bounds)  # type: ignore[misc]


def _parts_of(table: Module | None) -> tuple[Tensor, "Tracker"] | None:
    if table is None:
        return None
    weight, keys = vars(table).get("_parameters", {}).get("weight"), vars(table).get("id_map")
    tracker: Tracker | None = getattr(keys, "_tracker", None)
    return None if weight is None or tracker is None else (weight, tracker)


def _others(own: "Tracker", width: int, only_dying: bool) -> Iterator[tuple[Tensor, "Tracker"]]:
    living = [] if only_dying else [reference() for reference in _tables.keyrefs()]
    for table in [*living, *_dying, *_awaiting_death]:
        if (parts := _parts_of(table)) and parts[1] is not own and parts[1].state.used:
            weight, tracker = parts
            fits = type(weight) is Parameter and weight.shape == (tracker.state.capacity, width)
            if fits and is_readable(weight) and not tracker.state.was_overwritten():
                yield parts


def look_at(table: Module | None) -> None:
    """It remembers any refusal for its next use, and raises nothing."""
    if (parts := _parts_of(table)) and not parts[1].state.was_overwritten():
        parts[1].watch.refusal(*parts)


def require_no_strays(table: Module) -> None:
    if parts := _parts_of(table):
        parts[1].require_own_rows(parts[0])
    else:
        require_no_strays_in_original(table)


def require_no_strays_in_original(table: Module) -> None:
    """For callers that settle the weight, which shows nothing if it is computed."""
    if (original := original_of(table)) is not None:
        tracker: Tracker = vars(table)["id_map"]._tracker
        tracker.tables.add(table)
        tracker.follow_steps(original)
        tracker.require_own_rows(original)


def original_of(table: Module) -> Tensor | None:
    """The rows from which pruning or a parametrization computes a dynamic table's weight."""
    tracker = getattr(vars(table).get("id_map"), "_tracker", None)
    if tracker is None or "weight" in table._parameters:
        return None
    parameters = dict(table.named_parameters())
    shape = tracker.state.capacity, table.embedding_dim
    found = (parameters[name] for name in _ORIGINALS if name in parameters)
    return next((each for each in found if each.shape == shape), None)


def watch(table: Module) -> None:
    if parts := _parts_of(table):
        parts[1].tables.add(table)
        if table not in _tables:
            _tables[table] = newcomers[table] = None
    look_at(table)


def look_before_training() -> None:
    """Before any table trains on: a new one may have been initialized, or copied from it."""
    if not (newcomers or _awaiting_death):
        return
    with changing:
        _look_before_deaths()
        for reference in newcomers.keyrefs():
            if (table := reference()) is not None:
                newcomers.pop(table, None)
                look_at(table)


def look_before_death_of(table: Module) -> None:
    """Afterwards nothing could tell that values were its own.

    A collection may come while its thread holds any lock, so this waits for none. The table then
    lives on until another one trains or dies.
    """
    if (parts := _parts_of(table)) and parts[1].state.used:
        _awaiting_death.append(table)
        if changing.acquire(blocking=False):
            try:
                _look_before_deaths()
            finally:
                changing.release()


def _look_before_deaths() -> None:
    while _awaiting_death:
        _dying.append(table := _awaiting_death.pop())
        try:
            for reference in _tables.keyrefs():
                look_at(reference())
        finally:
            _dying.remove(table)


def is_table(tensor: Tensor) -> bool:
    return any((p := _parts_of(each())) and p[0] is tensor for each in _tables.keyrefs())
