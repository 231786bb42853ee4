"""Whether the values that were written to a weight are a copy or an average of another table's."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from bagjit._ids._state import LiveState

if TYPE_CHECKING:
    from bagjit._ids._tracker import Tracker

_CHANCE = 1e-9  # that unrelated values pass for an average
_TELLING = 16  # values


class Change:
    """The watched values that were written."""

    def __init__(
        self,
        weight: Tensor,
        windows: tuple[slice, ...],
        seen: tuple[bytes, ...],
        dtype: torch.dtype,
        own: "Tracker",
    ) -> None:
        old = as_tensor(b"".join(seen), dtype).tolist()
        every, size = range(weight.numel()), dtype.itemsize
        places = [at for each in windows for at in every[each.start // size : each.stop // size]]
        by_place = dict(zip(places, old, strict=True))  # windows may overlap
        at = torch.tensor(list(by_place), device="cpu")
        before = torch.tensor(list(by_place.values()), dtype=torch.double, device="cpu")
        now = weight.detach().view(-1)[at]
        changed = now != before.to(now.dtype)
        self._at, self._old, self._new = at[changed], before[changed], now[changed]
        self._shape, self._rows, self._own = weight.shape, self._at // weight.shape[1], own
        is_free = self._rows >= own.state.used
        self._is_first_fill = not self._old[is_free if is_free.any() else slice(None)].any()
        was_applied = own.training.step_version is None and own.training.was_stepped
        self._may_be_update = own.training.has_trained and weight.requires_grad and not was_applied
        self._last_step = own.training.last_step(own.state)

    def comes_from(self, weight: Tensor, theirs: "Tracker") -> bool:
        """Tables that train side by side, or were initialized with one seed, are alike too."""
        own, state = self._own, theirs.state
        if not (usable := self._rows < state.used).any():
            return False
        has_other_id = self._has_other_id(state)
        values = weight.detach().view(-1)[self._at.where(usable, 0)]
        may_be_seeded = self._may_be_seeded_like(state)
        mixed = usable & has_other_id if own.training.has_trained else usable
        copied = mixed if theirs.training.has_trained else usable
        if is_copy(self._new[copied], values[copied]):
            return not (may_be_seeded and state.step == 1)
        parts = self._new, self._old, values
        if may_be_seeded or not _is_mix(*(each[mixed] for each in parts)):
            return False
        # A gradient that is applied by hand moves a user's row towards an item's, too.
        if not (self._may_be_update and weight.requires_grad):
            return not self._may_be_update
        steps = own.state.last_steps()[self._rows]
        unused = mixed & ((self._rows >= own.state.used) | (steps < self._last_step))
        is_average = _is_average(*(each[mixed].double() for each in parts))
        return is_average or _is_mix(*(each[unused] for each in parts))

    def averaged_among(self, tables: list[tuple[Tensor, "Tracker"]]) -> list[LiveState]:
        """Those that the values are a mean of. Each of many explains too little on its own."""
        tables = [each for each in tables if each[0].shape == self._shape]
        if not tables or (self._may_be_update and not self._old.any()):
            return []
        theirs = torch.stack([weight.detach().view(-1)[self._at].double() for weight, _ in tables])
        new, old = self._new.double(), self._old
        if (theirs.to(self._new.dtype) == self._new).all(1).any():
            return []  # a copy, on which `comes_from` has the last word
        shares = _shares_in_mean(new, old, theirs, torch.finfo(self._new.dtype).eps)
        may_be_seeded = any(self._may_be_seeded_like(own.state) for _, own in tables)
        if may_be_seeded and shares and not old.any() and not 0.95 < sum(shares) < 1.05:
            return []  # one seed, and another deviation
        if shares is None and len(tables) > 1 and _is_median(new, old, theirs):
            shares = [1.0] * len(tables)
        elif shares is None and len(tables) > 1 and not (self._may_be_update or may_be_seeded):
            is_mean = any(  # for more tables than values, or a robust mean
                _is_mix(new, old, mean) and (new - mean).norm() < 0.5 * (old - mean).norm()
                for mean in (theirs.mean(0), theirs.median(0).values)
            )
            shares = [float(is_mean)] * len(tables)
        return [own.state for (_, own), share in zip(tables, shares or (), strict=False) if share]

    def lacks_ids_of(self, state: LiveState) -> bool:
        """Ids that the other table has gained since the write do not count."""
        shared = min(state.used, self._own.state.used)
        is_prefix = state.row_ids()[:shared].equal(self._own.state.row_ids()[:shared])
        return not is_prefix or bool(self._has_other_id(state).any())

    def _may_be_seeded_like(self, state: LiveState) -> bool:
        return state.start is not None and (self._own.training.was_stepped or self._is_first_fill)

    def _has_other_id(self, state: LiveState) -> Tensor:
        own, rows = self._own.state, self._rows
        differs = (rows < own.used) != (rows < state.used)
        shared = rows < min(own.used, state.used)
        differs[shared] = own.row_ids()[rows[shared]] != state.row_ids()[rows[shared]]
        return differs


def as_tensor(values: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(values), dtype=dtype)


def is_copy(new: Tensor, theirs: Tensor) -> bool:
    """Constraints such as `clamp_` and `sign_` give all tables the same few values."""
    return new.equal(theirs.to(new.dtype)) and len(new.abs().unique()) >= 3


def has_rows_past(used: int, weight: Tensor) -> bool:
    """Whether it has values for more ids, and then blank rows, as only a dynamic table has."""
    free = weight.detach()[used:].view(-1)
    first, last = free[:_TELLING].tolist(), free[-_TELLING:].tolist()
    is_blank = len(free) > _TELLING and all(v == 0 and math.copysign(1, v) < 0 for v in last)
    return is_blank and len({abs(v) for v in first if abs(v) > 0}) >= 3


def _is_mix(new: Tensor, old: Tensor, theirs: Tensor) -> bool:
    """Whether `theirs` explains what no shift or scaling of the old values does."""
    if len(new) < 4 or len(new.abs().unique()) < 3:
        return False
    old, both = old - old.mean(), torch.stack([new.double(), theirs.double()])
    rest = both - both.mean(1, keepdim=True)
    rest -= (rest @ old)[:, None] * old / max(float(old @ old), 1e-300)
    sizes = rest.norm(dim=1)
    correlation = min(float(rest[0] @ rest[1] / sizes.prod()), 1.0)
    if not correlation > 0.5 or (sizes < 1e-12 * both.norm(dim=1)).any():
        return False
    return bool((1 - correlation**2) ** ((len(new) - 3) / 2) < _CHANCE)


def _shares_in_mean(new: Tensor, old: Tensor, theirs: Tensor, eps: float) -> list[float] | None:
    """Each table's, if the old values have gone towards a weighted mean of theirs, or past it."""
    moved, ways = new - old, theirs - old
    spare = len(new.abs().unique()) - len(ways)
    if spare < 1 or not (ways.isfinite().all() and moved.isfinite().all()):
        return None
    shares = torch.linalg.lstsq(ways.T, moved[:, None], rcond=eps, driver="gelsd").solution[:, 0]
    rounding = 2 * eps * float(new.norm())
    if (moved - shares @ ways).norm() > rounding or shares.min() < -0.05:
        return None
    # What a scaling of the old values explains is no evidence, and with none, any scale would fit.
    unexplained = float((moved - old * (moved @ old) / max(float(old @ old), 1e-300)).norm())
    if unexplained <= rounding or (rounding / unexplained) ** spare > 1e3 * _CHANCE:
        return None
    return list(shares.where(shares * ways.norm(dim=1) > rounding, 0).tolist())


def _is_median(new: Tensor, old: Tensor, theirs: Tensor) -> bool:
    """Only values in which the tables differ count, as those that one seed gave do not."""
    differ = theirs.sort(0).values.diff(dim=0).ne(0).double().mean(0) > 0.5
    medians = (each.median(0).values for each in (theirs, torch.cat([theirs, old[None]])))
    return int(differ.sum()) >= 8 and any(is_copy(new[differ], each[differ]) for each in medians)


def _is_average(new: Tensor, old: Tensor, theirs: Tensor) -> bool:
    """Whether each value has gone the same part of the way to theirs."""
    moved, way = new - old, theirs - old
    rest = moved - way * (moved @ way) / (way @ way)
    return bool(old.any() and rest.norm() < 1e-3 * moved.norm())
