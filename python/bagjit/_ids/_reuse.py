"""Refuses a write that gives a step's new ids the values of those that they evicted.

The rows of a step may be updated by hand, so only their own former values can tell.
"""

import ctypes
import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from bagjit._ids import _copies, _stale
from bagjit._ids._gradients import gradient_of_rows
from bagjit._ids._strays import Watch, is_readable

_LEAST_PULL, _MOST_PULL = 0.05, 1.05  # of the way from a row's start to the evicted values
_CHANCE = 1e-7  # that an innocent write is refused
_OTHER_ROWS = 32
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
        if type(weight) is not Parameter or weight.dtype != self.dtype or not is_readable(weight):
            return False
        at, last = 0, len(self.after) - size
        while at < last and self.before[at : at + size] == self.after[at : at + size]:
            at += size
        row = int(self.rows[at // size])
        return row < len(weight) and (
            ctypes.string_at(weight.data_ptr() + row * size, size) == self.after[at : at + size]
        )

    def note_own_write(self, weight: Tensor) -> None:
        _, start, now = self.values(weight)
        start.copy_(now)


def require_own_values(
    weight: Tensor, reuse: Reuse, write: Write, is_in_step: bool, watch: Watch, knows_gradient: bool
) -> None:
    before, start, now = (each.double() for each in reuse.values(weight))
    rows = _Rows(weight, reuse.rows[: len(now)], before, start, now)
    if not math.isfinite(before.sum()):
        if write is not Write.UPDATE and not (before.isfinite() | now.isfinite()).all():
            raise RuntimeError(_stale.REFUSAL)
        if not (is_finite := before.isfinite().all(1)).any():
            return
        rows = _Rows(weight, *(each[is_finite] for each in rows[1:]))
    is_stale = rows.head_back() and (rows.are_back(write) or rows.are_pulled_back(write))
    is_stale = is_stale and not (knows_gradient and rows.follow_gradient())
    if write is Write.UPDATE:
        if is_stale and (rows.are_telling() or rows.are_back_to_the_bit()):
            cause = "a dynamic table's new ids got the values of those that they evicted"
            raise RuntimeError(f"{cause}: {_copies.ADVICE}")
        return
    is_tiny = _stale.lacks_witnesses(weight)
    if is_stale:
        is_exact = rows.now.equal(rows.before)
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

    def head_back(self) -> bool:
        """Within about 30 degrees. Most writes need no closer look than this."""
        move, way = self.now - self.start, self.before - self.start
        return float((move * way).sum()) > 0.85 * float(move.norm()) * float(way.norm())

    def are_back(self, write: Write) -> bool:
        """At the evicted values, or a step from them. No other write gets so near by chance."""
        nearest_other = min(float(self.now.dist(self.start)), float(self.before.norm()))
        if write is Write.UPDATE:
            nearest_other = min(nearest_other, float(self.start.norm()))
        chance = 1e-4 if self.weight.itemsize == 2 else _CHANCE
        share = min(0.5, chance ** (1 / self.now.numel()))
        distance = float(self.now.dist(self.before))
        if not (nearest_other > 0 and distance <= share * nearest_other):
            return False
        return write is Write.SETTING or not distance or distance < share * self._individuality()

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
        return aside < share * pull * min(size, float(self.start.norm()), self._individuality())

    def are_back_to_the_bit(self) -> bool:
        """At values that no other id has, and that no constraint or label would give."""
        if self.weight.itemsize == 2 or not self.now.equal(self.before):
            return False
        values = self.now.view(-1).tolist()
        is_round = all(_stale.grid_of(value, self.weight.dtype) for value in values)
        return not is_round and bool(self._distances_to_others().all())

    def _individuality(self) -> float:
        """How far the evicted values lay from other ids', which may all have one target."""
        distances = self._distances_to_others().sort().values
        if not (count := distances.shape[1]):
            return math.inf
        is_near_by_chance = self.weight.shape[1] < 4
        return float(distances[:, count // 4 if is_near_by_chance else 0].norm())

    def _distances_to_others(self) -> Tensor:
        """From each evicted row to a sample of the others."""
        stride = max(1, len(self.weight) // _OTHER_ROWS)
        others = torch.arange(0, len(self.weight), stride, device="cpu")
        values = self.weight.detach()[others[~torch.isin(others, self.numbers)]]
        return (self.before[:, None] - values).square().sum(2).sqrt().nan_to_num(math.inf)

    def follow_gradient(self) -> bool:
        """No worse than they follow the way back. One value has no direction to tell by."""
        if self.now.numel() == 1 or self.now.equal(self.before):
            return False
        rounding = torch.finfo(self.weight.dtype).eps * float(self.now.norm())
        slack = max(self._move_along(self.before - self.start)[1], rounding)
        gradient = gradient_of_rows(self.weight, self.numbers)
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
        # A constant row keeps any order, but a clamp to it would have changed the others too.
        is_alone = exactly and all(old == new for old, new in others)
        holds = _stale.is_borne_out if is_alone else _stale.is_constraint
        return all(holds(list(map(tuple, row)), others, self.weight, tolerance) for row in rows)

    def _move_along(self, way: Tensor) -> tuple[float, float]:
        """How many times `way` they have gone, and how far aside. NaN if there is no way."""
        move = self.now - self.start
        times = (move * way).sum() / way.square().sum()
        return float(times), float(move.dist(times * way))
