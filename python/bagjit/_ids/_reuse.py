"""Refuses a write that gives a step's new ids the values of those that they evicted.

The rows of a step may be updated by hand, so only their own former values can tell.
"""

import ctypes
import enum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from bagjit._ids import _copies, _stale
from bagjit._ids._gradients import gradient_of_rows
from bagjit._ids._strays import Watch, is_readable

_LEAST_PULL, _MOST_PULL = 0.05, 1.05  # of the way from a row's start to the evicted values
_CHANCE = 1e-7  # that an innocent write is refused
_ROUGHLY = 0.3  # how far off that way a rounded or averaged copy may lead


class Write(enum.Enum):
    """What a change to a step's rows can be, by when it is found."""

    UPDATE = enum.auto()  # no optimizer's step is due
    PERTURBATION = enum.auto()  # as by SAM, which undoes it before the step
    SETTING = enum.auto()


class Reuse(NamedTuple):
    """The rows that one call took from other ids, and the bytes of the first few."""

    rows: Tensor
    before: bytearray
    after: bytearray
    dtype: torch.dtype  # of those bytes. The table may have been cast since.

    def values(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of the first few rows: before, after, and now."""
        before, after = (
            torch.frombuffer(each, dtype=self.dtype).view(-1, weight.shape[1])
            for each in (self.before, self.after)
        )
        return before, after, weight.detach()[self.rows[: len(after)]]

    def is_untouched(self, weight: Tensor) -> bool:
        """A quick look at the first row that got other values, which an earlier copy undoes."""
        size = weight.shape[1] * weight.itemsize
        if type(weight) is not Parameter or not is_readable(weight):
            return False
        at = 0
        while at + size < len(self.after) and self.before.startswith(
            self.after[at : at + size], at
        ):
            at += size
        row = int(self.rows[at // size])
        return row < len(weight) and (
            ctypes.string_at(weight.data_ptr() + row * size, size) == self.after[at : at + size]
        )

    def note_own_write(self, weight: Tensor) -> None:
        _, start, now = self.values(weight)
        start.copy_(now)


def require_own_values(
    weight: Tensor, reuse: Reuse, write: Write, is_in_step: bool, watch: Watch
) -> None:
    rows = _Rows(weight, reuse.rows, *(each.double() for each in reuse.values(weight)))
    is_stale = (rows.are_back(write) or rows.are_pulled_back(write)) and not rows.follow_gradient()
    if write is Write.UPDATE:
        if is_stale and rows.are_telling():
            cause = "a dynamic table's new ids got the values of those that they evicted"
            raise RuntimeError(f"{cause}: {_copies.ADVICE}")
        return
    is_exact, is_tiny = rows.now.equal(rows.before), _stale.lacks_witnesses(weight)
    if is_stale:
        others = [] if is_exact or is_tiny else watch.changes_beside(reuse.rows, weight)
        if (is_exact and rows.are_telling()) or not rows.are_constrained(others, exactly=True):
            raise RuntimeError(_stale.REFUSAL)
    elif is_tiny and is_in_step and not rows.are_constrained([], exactly=False):
        raise RuntimeError(_stale.REFUSAL)


class _Rows(NamedTuple):
    weight: Tensor
    numbers: Tensor
    before: Tensor
    start: Tensor
    now: Tensor

    def are_back(self, write: Write) -> bool:
        """At the evicted values, or a step from them. No other write gets so near by chance."""
        nearest_other = min(float(self.now.dist(self.start)), float(self.before.norm()))
        if write is Write.UPDATE:
            nearest_other = min(nearest_other, float(self.start.norm()))
        chance = 1e-4 if self.weight.itemsize == 2 else 0 if write is Write.UPDATE else _CHANCE
        share = min(0.5, chance ** (1 / self.now.numel()))
        return nearest_other > 0 and bool(self.now.dist(self.before) <= share * nearest_other)

    def are_pulled_back(self, write: Write) -> bool:
        """Part of the way to those values, as by a moving average."""
        way = self.before - self.start
        pull, aside = self._move_along(way)
        if not _LEAST_PULL <= pull <= _MOST_PULL:
            return False
        share = min(0.5, _CHANCE ** (1 / (way.numel() - 1))) if way.numel() > 1 else 0
        size = min(float(way.norm()), float(self.before.norm()))
        if write is Write.SETTING:
            return aside < max(share, _ROUGHLY) * pull * size
        # All ids may train in one direction, which would not undo a random start.
        if aside >= share * pull * min(size, float(self.start.norm())):
            return False
        # An update does, if they have one target. Only its gradient tells that from an average.
        return write is Write.PERTURBATION or bool(self._gradient().any())

    def follow_gradient(self) -> bool:
        """No worse than they follow the way back. One value has no direction to tell by."""
        if self.now.numel() == 1 or self.now.equal(self.before):
            return False
        rounding = torch.finfo(self.weight.dtype).eps * float(self.now.norm())
        slack = max(self._move_along(self.before - self.start)[1], rounding)
        gradient = self._gradient()
        return any(self._move_along(way)[1] <= slack for way in (gradient, gradient.sign()))

    def are_telling(self) -> bool:
        """Constraints such as `clamp_` and `sign_` give every id the same few values.

        So do equal gradients from an equal start.
        """
        is_drawn = self.start.min() < self.start.max()
        return bool(is_drawn and self.before.abs().unique().count_nonzero() >= 3)

    def are_constrained(self, others: _stale.Pairs, exactly: bool) -> bool:
        """Or hardly changed. `others` are the same writes' changes to other rows."""
        tolerance = _stale.tolerance_of(self.weight)
        if self.now.dist(self.start) <= tolerance * self.now.norm():
            return True
        if exactly:
            tolerance = _stale.least_tolerance(self.weight.dtype)
        rows = torch.stack([self.start, self.now], 2).tolist()
        return all(
            _stale.is_constraint(list(map(tuple, row)), others, self.weight, tolerance)
            for row in rows
        )

    def _gradient(self) -> Tensor:
        return gradient_of_rows(self.weight, self.numbers[: len(self.now)])

    def _move_along(self, way: Tensor) -> tuple[float, float]:
        """How many times `way` they have gone, and how far aside. NaN if there is no way."""
        move = self.now - self.start
        times = (move * way).sum() / way.square().sum()
        return float(times), float(move.dist(times * way))
