"""Knows which reused rows to look at, and what a write to them may be at this point of a step."""

import threading
from functools import partial

import torch
from torch import Tensor

from bagjit._ids import _optimizers
from bagjit._ids._gradients import PendingCalls, gradient_of_rows
from bagjit._ids._lock import changing
from bagjit._ids._reuse import Reuse, Write, require_own_values
from bagjit._ids._strays import Watch


class ReuseGuard:
    def __init__(self, pending: PendingCalls) -> None:
        self._pending = pending
        self.has_optimizer = False  # one that holds the weight ended the last step
        self._is_held: bool | None = None  # by any optimizer, once that has been looked up
        self._last: Reuse | None = None
        self._thread = 0  # that made it
        self._written: Reuse | None = None  # an optimizer's step must not find it pulled back
        self._was_perturbed = False  # that write came between an optimizer's steps

    def add(self, reuse: Reuse) -> None:
        if self._written is not None and torch.isin(self._written.rows, reuse.rows).any():
            self._written = None
        self._last, self._thread = reuse, threading.get_ident()

    def forget(self) -> None:
        self._last = self._written = None

    def note_renorm(self, weight: Tensor) -> None:
        if self._last is not None and self._last is not self._written:
            self._last.note_own_write(weight)

    def end_step_by_write(self) -> None:
        if self.has_optimizer:
            self._is_held = None
        self._last, self.has_optimizer = None, False

    def check(
        self, weight: Tensor, watch: Watch, is_before_step: bool, trains: bool, is_in_step: bool
    ) -> None:
        last, written = self._last, self._written
        is_final = is_before_step or (self._was_perturbed and not trains)
        earlier = _if_touched(written, weight) if is_final and written is not last else None
        touched = _if_touched(last, weight)
        if earlier is None and touched is None:
            return
        with changing:
            if last is not self._last or written is not self._written:
                return  # another thread has gone on
            if watch.is_stepped_elsewhere() if is_before_step else watch.is_in_optimizer():
                return  # these are its writes, between which LBFGS calls the table
            # PyTorch crashes if a thread reads `.grad` while another one replaces it.
            is_trainer = is_before_step or threading.get_ident() == self._thread
            judge = partial(require_own_values, weight, watch=watch, knows_gradient=is_trainer)
            if earlier is not None:
                judge(earlier, Write.SETTING if is_trainer else Write.PERTURBATION, False)
            if touched is not None:
                is_due = is_trainer and not trains and self._awaits_optimizer(weight, touched)
                write = Write.SETTING if is_before_step or is_due else self._passing_write()
                judge(touched, write, is_in_step)
                if written is None or not self._was_perturbed:
                    self._written, self._was_perturbed = touched, self.has_optimizer

    def _passing_write(self) -> Write:
        is_early = self.has_optimizer or self._pending.awaits_first_backward()
        return Write.PERTURBATION if is_early else Write.UPDATE

    def _awaits_optimizer(self, weight: Tensor, reuse: Reuse) -> bool:
        """Also in the first step after a load, or after a constraint in place has ended a step."""
        if self.has_optimizer or weight.grad is None:
            return self.has_optimizer
        if self._is_held is None:  # the search is slow
            self._is_held = _optimizers.is_held(weight)
        return self._is_held and bool(gradient_of_rows(weight, reuse.rows[:1]).any())


def _if_touched(reuse: Reuse | None, weight: Tensor) -> Reuse | None:
    return None if reuse is None or not weight.is_cpu or reuse.is_untouched(weight) else reuse
