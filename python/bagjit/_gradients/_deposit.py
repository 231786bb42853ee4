"""Makes tables' recorded gradients in backward, and brings them to `.grad`.

csrc/record/record.cpp does the work for each table, with the names in `_NEEDS`.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from torch import Tensor, is_inference_mode_enabled
from torch.autograd.graph import increment_version

from bagjit import _C
from bagjit._gradients._data_parallel import has_wrappers
from bagjit._gradients._grad_tensor import RecordedGradient
from bagjit._gradients._holders import held
from bagjit._gradients._terms import Record
from bagjit._pytorch import _torch_private as private


def recorded(
    plans: str,
    tensors: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> tuple[list[Tensor | None], Sequence[bool]]:
    """By position: the gradients of the tables that a fused optimizer holds, and what is left."""
    return _C.record(_NEEDS, plans, tensors, grads, needed)


def deposit(tables: Sequence[Tensor | None], gradients: list[Tensor | None]) -> None:
    """Moves new recorded gradients to `.grad` where nobody can tell. Autograd gets those that stay.

    Autograd's own way takes a trip through the dispatcher that costs more than a small lookup.
    """
    # A wrapper's hook would average a dense gradient before a waiting record had joined it.
    waiting: list[Tensor | None] = [] if has_wrappers() else [None] * len(tables)
    may_write = private.may_write_grad() and not private.is_running_node_hooked()
    if _C.deposit(_NEEDS, tables, gradients, may_write, waiting):
        private.after_backward_pass(partial(_deposit_late, tables, waiting))


def _deposit_late(tables: Sequence[Tensor | None], waiting: list[Tensor | None]) -> None:
    _C.deposit(_NEEDS, tables, waiting, True, None)
    for table, left in zip(tables, waiting, strict=True):
        if left is not None and table is not None and table.requires_grad:
            cast(Any, private.accumulator_of(table))(left)  # which holds autograd's own lock


def is_watched(table: Tensor) -> bool:
    """Whether a hook on its accumulator expects the gradient. Too slow to ask each time."""
    if not table.is_leaf:
        return True
    node = private.accumulator_of(table)
    return any(map(private.has_node_hooks, (node.register_prehook, node.register_hook)))


_NEEDS = SimpleNamespace(
    held=held,
    private=private,
    Record=Record,
    RecordedGradient=RecordedGradient,
    in_inference_mode=is_inference_mode_enabled,
    is_watched=is_watched,
    hook_epoch=private.hook_epoch,
    increment_version=increment_version,
    has_grad_dtype=hasattr(Tensor, "grad_dtype"),
)
clear_gradients = partial(_C.clear_gradients, _NEEDS)
