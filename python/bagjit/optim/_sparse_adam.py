"""Lets `torch.optim.SparseAdam` step a table that a fused optimizer also holds.

PyTorch's other optimizers read a recorded gradient as a dense one. This one must have a sparse one.
"""

import functools
from typing import Any

import torch
from torch.optim import Optimizer, SparseAdam
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bagjit._gradients._grad_tensor import RecordedGradient
from bagjit._pytorch._step_hooks import StepArguments, once_gradients_exist


@functools.cache
def register() -> None:
    register_optimizer_step_pre_hook(before_step)


def before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments | None:
    if not isinstance(optimizer, SparseAdam):
        return None
    return once_gradients_exist(lambda: _make_gradients_sparse(optimizer), args, kwargs)


def _make_gradients_sparse(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for table in group["params"]:
            if isinstance(table.grad, RecordedGradient) and not table.grad.record.every_row:
                rows, values = table.grad.record.sums()
                table.grad = torch.sparse_coo_tensor(
                    rows[None],
                    values.to(table.grad.dtype),
                    table.shape,
                    check_invariants=False,
                    is_coalesced=True,
                )
