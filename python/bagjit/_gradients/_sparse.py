"""Moves new sparse gradients to an empty `.grad` where nobody can tell.

Autograd would build each anew, which costs as much as making it, and forget that it is coalesced.
csrc/eager/sparse_gradients.cpp does the work for each table.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import Parameter

from bagjit import _C
from bagjit._gradients._deposit import is_watched
from bagjit._pytorch import _torch_private as private


class _Epoch:
    """What holds until a hook is next registered, even for a new table that takes an old id."""

    def __init__(self, number: int, first_pass: int) -> None:
        self.number, self.first_pass = number, first_pass
        self.is_unseen: dict[int, bool] = {}  # by the id of a table that has been examined

    def examine(self, table: Tensor, gradient: Tensor) -> None:
        """A table with other terms is left to autograd, which adds them in place and in order."""
        self.is_unseen[id(table)] = False
        if private.has_gradient_hooks(table) or is_watched(table):
            return
        memory = gradient.values().untyped_storage()

        def see_if_sole_term() -> None:
            if (kept := table.grad) is not None and kept.is_sparse:
                values = private.sparse_entries(kept)[1]
                self.is_unseen[id(table)] = values.data_ptr() == memory.data_ptr()

        private.after_backward_pass(see_if_sole_term)


_latest = SimpleNamespace(epoch=_Epoch(-1, -1))


def _epoch() -> _Epoch | None:
    """None if this node's gradients must go through autograd."""
    if private.engine_code is None or private.is_distributed() or torch.is_anomaly_enabled():
        return None
    if not private.may_write_grad() or private.is_running_node_hooked():
        return None
    epoch: _Epoch = _latest.epoch
    number, running = private.hook_epoch(), private.current_backward_pass()
    if number != epoch.number:
        epoch = _latest.epoch = _Epoch(number, running)
    # Examining would not repay a program that registers a hook at every step.
    return None if running == epoch.first_pass else epoch


_NEEDS = SimpleNamespace(
    Parameter=Parameter,
    current_frames=sys._current_frames,
    engine_code=private.engine_code,
    epoch=_epoch,
)
# Takes tables and their gradients, and returns those that are left for autograd.
deposit_sparse = partial(_C.deposit_sparse, _NEEDS)
