"""What must follow a row to its new id: the gradients on their way, and the optimizers' state."""

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from bagjit._ids import _copies, _optimizers
from bagjit._ids._gradients import PendingCalls, clear_gradient, note_changed_rows
from bagjit._ids._moves import Moves
from bagjit._ids._reuse import Reuse
from bagjit._ids._reuse_guard import ReuseGuard
from bagjit._ids._state import LiveState
from bagjit._ids._strays import Watch
from bagjit._pytorch._torch_private import version_of

_MOST_LISTS = 64


class Training:
    """One table's. No copy or pickle of the table has it."""

    def __init__(self) -> None:
        self.pending = PendingCalls()
        self.step_version: int | None = None  # the weight's, while a step is under way
        self.started: list[Tensor] = []  # rows whose state an optimizer yet unknown may hold
        self.loaded: Moves | None = None  # from a checkpoint's capacity, until the next step
        self.freed = range(0)  # rows that moves freed before the first step since a load
        self._is_newly_loaded = True
        self.has_trained = False  # it was called with gradients
        self.was_stepped = False
        self._reloaded: list[Tensor] = []  # rows that `.grad` may hold for another id
        self._stepped_ids: LiveState | None = None  # the map before a load, which optimizers fit
        self._reuses = ReuseGuard(self.pending)
        self._witness: _copies.Witness | None = None
        self._has_drawn_rows = False  # since the witness
        self._cleared = weakref.WeakKeyDictionary[Optimizer, set[int]]()  # these are no copies

    def require_own_values(
        self, weight: Tensor, watch: Watch, is_before_step: bool, trains: bool
    ) -> None:
        self._reuses.check(weight, watch, is_before_step, trains, self.step_version is not None)

    def clear_reloaded(self, weight: Tensor) -> None:
        while self._reloaded:
            clear_gradient(weight, self._reloaded.pop())

    def was_updated(self, weight: Tensor) -> bool:
        """In place, since the step's last lookup."""
        return self.step_version is not None and self.step_version != version_of(weight)

    def note_update(self) -> None:
        self._reuses.end_step_by_write()

    def last_step(self, state: LiveState) -> int:
        """The one under way, or else the one that has ended."""
        return state.step - (self.step_version is None)

    def before_admission(self, weight: Tensor, state: LiveState) -> None:
        self.follow_load(weight, state)
        self.has_trained = True
        if self.step_version is None and not self._reuses.has_optimizer:
            self._witness, self._has_drawn_rows = _copies.witness_of(weight), False

    def restart(self, weight: Tensor, rows: Tensor, drawn: bool, reuse: Reuse | None) -> None:
        """For rows that have a new id. `drawn` is whether any has new values."""
        self._has_drawn_rows |= drawn
        if reuse is not None:
            self.pending.forget(reuse.rows)
            clear_gradient(weight, reuse.rows)
            self._reuses.add(reuse)
        _optimizers.restart_known(weight, rows)
        self.started.append(rows)
        if len(self.started) > _MOST_LISTS:
            self.started = [torch.cat(self.started).unique()]

    def note_assigned(self, weight: Tensor, rows: Tensor) -> None:
        self.pending.renumber(rows, None)
        clear_gradient(weight, rows)
        self._reuses.forget()
        self.restart(weight, rows, False, None)
        self._note_write(weight)

    def note_renorm(self, weight: Tensor) -> None:
        self._reuses.note_renorm(weight)
        self._keep_step(weight)

    def _note_write(self, weight: Tensor) -> None:
        note_changed_rows(weight)
        self._keep_step(weight)

    def _keep_step(self, weight: Tensor) -> None:
        """After a write that was no update."""
        if self.step_version is not None:
            self.step_version = version_of(weight)

    def follow(self, weight: Tensor, moves: Moves) -> None:
        self._note_write(weight)
        self.pending.renumber(*moves.changed_rows())
        self.started = [rows[rows >= 0] for rows in map(moves.renumbered, self.started)]
        self._reuses.forget()
        self.loaded = None
        if moves.resizes:  # a state that is loaded late then has the wrong shape
            self.freed = range(0)
        elif self._is_newly_loaded and not self.freed:
            self.freed = range(moves.used, moves.used_before)

    def end_step(self) -> None:
        self.step_version = None
        self.pending.end_step()

    def note_other_ids(self, former: LiveState, state: LiveState, is_load: bool) -> None:
        """A loader that fills tensors in place may have filled the optimizers' too, unseen."""
        self.end_step()
        self._forget_step()
        self.freed, self._is_newly_loaded = range(0), True
        if former.used and len(changed := state.rows_changed_since(former)):
            self.pending.forget(changed)
            self._reloaded.append(changed)
        if not is_load:
            self._stepped_ids = None
        elif self.was_stepped and self._stepped_ids is None:
            self._stepped_ids = former

    def follow_load(self, weight: Tensor, state: LiveState) -> None:
        """This waits for training, since the optimizers or the former ids may yet be loaded."""
        self.fit_optimizers(weight)
        if self.freed:
            _optimizers.require_followed(weight, self.freed)
        if self._stepped_ids is not None:
            _optimizers.restart_unless_loaded(weight, state.rows_changed_since(self._stepped_ids))
            self._stepped_ids = None

    def fit_optimizers(self, weight: Tensor) -> None:
        """Those that were loaded at the checkpoint's capacity."""
        if (moves := self.loaded) is not None:
            _optimizers.follow(weight, moves, _optimizers.rooms_for_state(weight, moves))

    def may_have_copy(self) -> bool:
        return self._witness is not None and self._has_drawn_rows

    def require_no_copy(self, optimizer: Optimizer, trained: dict[int, Tensor]) -> None:
        """Before the step of an optimizer that lacks the weight, and trains these, by their ids.

        A copy equals the weight before every step, so one look at each parameter is enough.
        """
        cleared = self._cleared.setdefault(optimizer, set())
        if (new := trained.keys() - cleared) and (witness := self._witness) is not None:
            _copies.require_no_copy(map(trained.__getitem__, new), witness)
            cleared |= new

    def note_own_optimizer(self) -> None:
        self.was_stepped = self._reuses.has_optimizer = True
        self.freed, self._is_newly_loaded = range(0), False
        self._forget_step()

    def _forget_step(self) -> None:
        self.started, self._witness, self.loaded = [], None, None
        self._reuses.forget()
