"""Moves the sparse gradients of a shared node to an empty `.grad` where nobody can tell.

Autograd would build each anew, which costs as much as making it, and forget that it is coalesced.
Any later use of a table runs its backward before that node, so their sum has the same bits.
csrc/eager/sparse_gradients.cpp does the work for each table.
"""

import torch
from torch import Tensor

from bagjit._gradients._deposit import is_watched
from bagjit._pytorch import _torch_private as private


class SparseDeposits:
    """One model's. What it knows holds until a hook is next registered."""

    private = private

    def __init__(self) -> None:
        self._epoch = -1
        self.is_unseen: dict[int, bool] = {}  # by the address of a table that has been examined

    def may_deposit(self) -> bool:
        if private.is_distributed() or torch.is_anomaly_enabled():
            return False
        if (epoch := private.hook_epoch()) != self._epoch:
            self._epoch, self.is_unseen = epoch, {}
            return False  # examining would not repay a program that registers a hook at every step
        return private.may_write_grad() and not private.is_running_node_hooked()

    def examine(self, table: Tensor, address: int, gradient: Tensor) -> None:
        """A table with other terms is left to autograd, which adds them in place."""
        is_unseen = self.is_unseen
        is_unseen[address] = False
        if private.has_gradient_hooks(table) or is_watched(table):
            return
        memory = private.sparse_entries(gradient)[1].untyped_storage()

        def see_if_sole_term() -> None:
            if (kept := table.grad) is not None and kept.is_sparse:
                is_unseen[address] = private.sparse_entries(kept)[1].data_ptr() == memory.data_ptr()

        private.after_backward_pass(see_if_sole_term)
