"""The one backward, for calls that are joined as `_plan.calls_in` describes."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._extension._ops import ops, register_shapes
from bagjit._gradients._deposit import deposit, recorded
from bagjit._gradients._holders import held
from bagjit._plan import SPARSE, calls_in
from bagjit._pytorch import _handback

Tensors = Sequence[Tensor | None]


def save_for_backward(ctx: FunctionCtx, *tensors: Tensor | None) -> None:
    """Copies those made in `inference_mode`, which autograd refuses: it cannot see them change."""
    kept = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
    ctx.save_for_backward(*kept)  # type: ignore[arg-type]


def gradients(
    plans: str, tensors: Tensors, grads: Tensors, needed: Sequence[bool], deposits: bool = True
) -> Sequence[Tensor | None]:
    """What a backward function returns, for each position in `needed`.

    A table that a fused optimizer holds gets a record. With `deposits`, that may go to `.grad`.
    """
    if not _handback.can_run_backward(*grads):
        return _handback.lookup_gradients(plans, tensors, grads, needed)
    if not held or not any(map(held.get, map(id, compress(tensors, needed)))):
        return ordinary_gradients(plans, tensors, grads, needed)
    records, needed = recorded(plans, tensors, grads, needed)
    if deposits:
        deposit(tensors, records)
    if True not in needed:
        return records
    found = zip(ordinary_gradients(plans, tensors, grads, needed), records, strict=True)
    return [own if own is not None else record for own, record in found]


def ordinary_gradients(
    plans: str, tensors: Tensors, grads: Tensors, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    if not is_watched() and (found := _C.pool_backward(plans, tensors, grads, needed)) is not None:
        return found
    reached: set[int] = set()
    for plan, first, first_grad in calls_in(plans):
        for block, grad in zip(plan.blocks, grads[first_grad:], strict=False):
            for feature, own in block.pairs() if grad is not None else ():
                reached.update(first + at for at in (feature.table, own.sample_weights) if at >= 0)
    wanted = [at for at in sorted(reached) if needed[at]]
    by_position = {}
    if wanted:
        arguments = without_unread_tables(plans, tensors, grads, needed), list(grads), plans, wanted
        by_position = dict(zip(wanted, ops.pool_backward.default(*arguments), strict=True))
    return [by_position.get(at) for at in range(len(needed))]


def without_unread_tables(
    plans: str, tensors: Tensors, grads: Tensors, needed: Sequence[bool]
) -> list[Tensor | None]:
    """A compiled graph would save each, and then refuse one that has changed since forward."""
    given, like = list(tensors), next(grad for grad in grads if grad is not None)
    for plan, first, _ in calls_in(plans):
        if True in needed[first + plan.tables : first + plan.tensors]:
            continue
        given[first : first + plan.tables] = [None] * plan.tables
        for at in {first + feature.table for block in plan.blocks for feature in block.features}:
            if (table := tensors[at]) is not None:
                given[at] = stand_in(like, table.shape, table.dtype)
    return given


def stand_in(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Tells backward a table's shape and type, and has no elements."""
    return like.new_empty((shape[0], shape[1], 0), dtype=dtype)


@register_shapes("bagjit::pool_backward")
def _shapes(
    tensors: Sequence[Tensor], grads: object, plans: str, wanted: list[int]
) -> list[Tensor]:
    for plan, first, _ in calls_in(plans):
        for feature in (feature for block in plan.blocks for feature in block.features):
            if feature.gradient == SPARSE and first + feature.table in wanted:
                raise NotImplementedError(
                    "a compiled graph cannot return the sparse gradient of an exported table: "
                    "compile the model itself, or export it with sparse=False"
                )
    return [tensors[at].new_empty(tensors[at].shape[:2]) for at in wanted]
