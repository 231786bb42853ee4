"""Keeps an id map up with what others do: writes to its state or its weight, and optimizers."""

import threading
import weakref
from collections.abc import Callable

from torch import Tensor
from torch.nn import Module

from bagjit import _C
from bagjit._ids import _optimizers, _strays
from bagjit._ids._evicted import Evicted
from bagjit._ids._first_values import follow_moves, learn_start, tail_of
from bagjit._ids._gradients import moved_gradient, replace_values
from bagjit._ids._lock import changing, wait_for_changes_at_fork
from bagjit._ids._moves import Moves
from bagjit._ids._state import LiveState, Rules, adopted
from bagjit._ids._training import Training
from bagjit._pytorch._interrupts import without_interruption


class Tracker:
    def __init__(self, state: Tensor, rules: Rules, expire_after: int | None, seed: Tensor) -> None:
        self.state = LiveState(adopted(state))  # `current` first looks for writes to it
        self.rules = rules
        self.training = Training()
        self.evicted = Evicted()
        self.watch = _strays.Watch()
        # Of the weight that it was last trained with. A reference would keep that alive, or forbid
        # `swap_tensors`. Another tensor may take the id once `tables` have died.
        self._trained_id = 0
        self.weight_id = 0  # the same, or 0 while the table has another weight
        self.tables = weakref.WeakSet[Module]()
        self.stepping_weight: Tensor | None = None  # that weight, while a step is under way
        self.was_blank = False  # its weight was, and has had no gradient since
        self._expire_after, self._seed = expire_after, seed
        self._settings = self.state.settings()
        self._has_searched = False  # for optimizers, since the last load
        _optimizers.watch_steps()
        wait_for_changes_at_fork()

    def current(self) -> LiveState:
        if self.state.was_overwritten():
            with changing:
                if self.state.was_overwritten():  # and not by another thread's admission
                    self.take(self._overwritten_state(), is_load=False)
        return self.state

    def require_own_rows(
        self, weight: Tensor, is_before_step: bool = False, trains: bool = False
    ) -> LiveState:
        """`current`, after a look at the user's writes. `trains` is for a lookup with gradients."""
        state = self.current()
        if refusal := self.watch.refusal(weight, self):
            raise RuntimeError(refusal)
        self.training.require_own_values(weight, self.watch, is_before_step, trains)
        return state

    def settle(
        self, weight: Tensor, is_before_step: bool = False, trains: bool = False
    ) -> LiveState:
        """The same, and it ends the step if the weight has changed."""
        state = self.require_own_rows(weight, is_before_step, trains)
        self.training.clear_reloaded(weight)
        if self.training.was_updated(weight):
            with changing:  # an expiry would move rows under another thread's optimizer
                if self.training.was_updated(weight) and not self.watch.is_stepped_elsewhere():
                    self.training.note_update()
                    self.end_step()
        return state

    def end_step(self) -> None:
        with changing:
            state = self.current()
            _C.end_step(state.handle)
            state.note_own_change()
            if self._expire_after is not None and self.stepping_weight is not None:
                self._expire(self.stepping_weight, self._expire_after)
            self.stepping_weight = None
            self.evicted.complete()
            self.watch.end_step()
            self.training.end_step()

    def notice_start(self, weight: Tensor) -> None:
        """Looks whether the user has initialized the weight."""
        state = self.state
        if self.was_blank:
            learn_start(weight, state, was_blank=True)
        elif state.may_learn_start and not ((tail := tail_of(weight)) and tail == state.tail):
            learn_start(weight, state, was_blank=False)
            state.tail = tail

    def release_unneeded(self, weight: Tensor) -> Callable[[], None]:
        """Takes the rows with no gradient to come out of the step. Returns what undoes that."""
        before = self.state.last_steps().clone()
        released = ~self.training.pending.rows_in_need(weight)
        self.state = self.state.with_last_steps(self.state.steps_without(released))

        def undo() -> None:
            self.state = self.state.with_last_steps(before)

        return undo

    # Rows that move

    def before_change(self, weight: Tensor) -> LiveState:
        state = self.settle(weight)
        if self.training.step_version is None:
            self.notice_start(weight)
        return state

    def follow(self, weight: Tensor, moves: Moves | None) -> None:
        """Moves the weight's rows and all that belongs to them, one array after another."""
        if moves is None:
            return
        room, states = moves.room_for(weight), _optimizers.rooms_for_state(weight, moves)
        weight.grad, gradient = None, moved_gradient(weight, moves)
        moved = follow_moves(weight, moves, self.state, int(self._seed), room)
        if moves.resizes:
            replace_values(weight, moved)
        weight.grad = gradient
        _optimizers.follow(weight, moves, states)
        self.training.follow(weight, moves)
        if moves.resizes:
            self.watch.forget()
        else:
            left = int(moves.targets[0]) if len(moves.targets) else moves.used
            self.watch.note(weight, self.state, left)

    def fit_loaded_optimizers(self, weight: Tensor) -> None:
        """After a checkpoint of another capacity. Training would do it too, at its first step."""
        if self.training.loaded is not None:
            with changing:
                _optimizers.search(weight)
                self.training.fit_optimizers(weight)

    def take_resized(self, state: LiveState, rules: Rules) -> None:
        self.state, self.rules, self._settings = state, rules, state.settings()

    def _expire(self, weight: Tensor, steps: int) -> None:
        if not self._has_searched:
            _optimizers.search(weight)
            self._has_searched = True
        with without_interruption():
            if moves := self.state.moves(_C.expire_ids(self.state.handle, steps)):
                self.follow(weight, moves)
                self.evicted.add(moves.evicted)

    # Other states

    def take(self, state: LiveState, is_load: bool) -> None:
        with changing:
            former, self.state = self.state, state
            self.stepping_weight, self._has_searched, self.evicted = None, False, Evicted()
            self.watch.forget()
            self.training.note_other_ids(former, state, is_load)

    def overwrite(self, values: Tensor, is_load: bool) -> None:
        """In place, so that an earlier `state_dict` follows as its weight does."""
        with changing:
            self.state.tensor.copy_(values)
            self.take(self.state.read_again(), is_load)

    def fitted(self, state: LiveState) -> tuple[LiveState, Moves | None]:
        """A loaded state under this map's own rules, and the moves if its capacity was another."""
        if state.settings() == self._settings:
            return state, None
        state, moves = state.converted(self.rules)
        return state, moves if moves.resizes else None

    def _overwritten_state(self) -> LiveState:
        advice = "Give the table a whole state with load_state_dict"
        if self.state.has_evictions_from_buffer():
            raise RuntimeError(
                "a dynamic table was given the buffers of one that has evicted ids, as by "
                "AveragedModel or DistributedDataParallel, so a row may hold the average of two "
                f"ids. {advice}"
            )
        try:
            state = self.state.read_again()
        except ValueError as error:
            raise RuntimeError(
                f"a dynamic table's id map was overwritten in place, as by averaging it: {error}. "
                f"{advice}"
            ) from None
        fitted, moves = self.fitted(state)
        if moves is not None:
            raise RuntimeError(
                f"the id_map that was loaded in place has capacity={state.capacity}. {advice}"
            )
        if fitted is not state:
            state.tensor.copy_(fitted.tensor)
            return state.read_again()
        return state

    # Optimizers' steps

    def follow_steps(self, weight: Tensor) -> None:
        if self.weight_id != id(weight):
            _optimizers.tell_of_steps(self)
            self.weight_id = self._trained_id = id(weight)

    def note_other_weight(self, weight: object) -> None:
        self.weight_id = self._trained_id if self._trained_id == id(weight) else 0

    def before_step(self, weight: Tensor) -> None:
        self.training.follow_load(weight, self.settle(weight, is_before_step=True))
        self.watch.stepping_thread = threading.get_ident()

    def after_step(self, weight: Tensor) -> None:
        self.watch.end_step()  # first, so that a row that changed hands is noted too
        self.watch.note(weight, self.state)
        self.training.note_own_optimizer()
        if self.training.step_version is not None:
            self.end_step()
        self.watch.stepping_thread, self.watch.first_unapplied = None, self.state.step
