"""Keeps a schedule from rescaling FTRL's older form of state (see docs/training.md).

That form resumes with its bits, but stands for its weights only under the settings that wrote it.
The library notices a change between two steps. This also notices one before a save or after a load.
"""

from typing import Any

import torch
from torch import Tensor

from bagjit._pytorch._torch_private import never_compiled
from bagjit.optim import _settings, _state
from bagjit.optim._fused import FusedOptimizer

_SCALES = "lr", "beta", "l1", "l2", "initial_accumulator_value"
_VALUES_AT_ONCE = 1 << 20


class FtrlForms(FusedOptimizer):
    """Gives all elements the newer form when the settings first change."""

    _scales: tuple[tuple[float, ...], ...] = ()  # each group's, when it was last seen
    _renewed: frozenset[int] = frozenset()  # the ids of parameters with no older element

    def _step(self) -> None:
        self._follow_settings()
        super()._step()

    def _complete_state(self) -> None:
        self._follow_settings()  # whoever loads the state cannot tell that they have changed
        super()._complete_state()

    def __getstate__(self) -> dict[str, Any]:
        self._follow_settings()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._scales, self._renewed = self._current_scales(), frozenset()

    def _current_scales(self) -> tuple[tuple[float, ...], ...]:
        return tuple(tuple(float(group[name]) for name in _SCALES) for group in self.param_groups)

    @never_compiled
    def _follow_settings(self) -> None:
        try:
            scales = self._current_scales()
        except (KeyError, TypeError, ValueError):
            return  # a step names the bad setting
        for group, before, now in zip(self.param_groups, self._scales, scales, strict=False):
            if before != now:
                rounded = {id(p): p for p in group["params"] if _is_rounded(p, group)}
                for key in rounded.keys() - self._renewed:
                    _settings.check(group, self._rule)
                    if (sums := self.state.get(rounded[key], {}).get("second_moment")) is not None:
                        _renew(sums)
                self._renewed = self._renewed.difference(map(id, group["params"])).union(rounded)
        self._scales = scales


def _is_rounded(parameter: Tensor, group: _settings.Group) -> bool:
    is_exact = parameter.dtype == torch.float32 or group["rounding"] == "split"
    return not is_exact or group["max_row_norm"] is not None


def _renew(sums: Tensor) -> None:
    """With a negative sum, an element goes on from the table's weight. Unused pages stay unused."""
    _state.require_values(sums, "second_moment")
    for part in sums.data.view(-1).split(_VALUES_AT_ONCE):
        if (is_older := part > 0).any():
            part[is_older] *= -1
