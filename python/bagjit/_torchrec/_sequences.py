"""Looks up rows in several tables in one call, with no pooling."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._gradients._holders import note_data_parallel
from bagjit._operations._autograd import gradients_of
from bagjit._operations._gradient_kinds import DENSE, SPARSE
from bagjit._operations._lookups import MAX_WIDTH, batch_of_rows
from bagjit._operations._saving import save_for_backward
from bagjit._pytorch._arguments import padding_of
from bagjit._pytorch._handback import FP32_OR_LESS, can_run
from bagjit.nn._plain import are_plain


def can_look_up(modules: Iterable[Any]) -> bool:
    modules, widths = list(modules), set()
    if not are_plain(modules):
        return False
    for module in modules:
        if not isinstance(module, torch.nn.Embedding):
            return False
        weight = module.weight
        if module.max_norm is not None or module.scale_grad_by_freq:
            return False
        if not can_run(weight) or weight.dtype not in FP32_OR_LESS:
            return False
        widths.add(weight.shape[-1])
    return len(widths) == 1 and max(widths) <= MAX_WIDTH


def look_up(
    modules: Iterable[Any], features: Sequence[int], indices: Tensor, lookups: list[int]
) -> Sequence[Tensor]:
    """Each feature's rows in fp32. `features` gives its table, and `lookups` its number of rows."""
    modules = list(modules)
    rows: Sequence[Tensor] = _LookUp.apply(
        (modules, features, lookups), indices, *[module.weight for module in modules]
    )
    return rows


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, indices: Tensor, *tables: Tensor) -> Any:
        modules, features, lookups = call
        rows = ops.look_up_many.default(tables, indices, features, lookups)
        if any(ctx.needs_input_grad):
            for table in tables:
                note_data_parallel(table)
            ctx.set_materialize_grads(False)
            save_for_backward(ctx, indices)
            settings = [(padding_of(m.padding_idx, m.num_embeddings), m.sparse) for m in modules]
            ctx.call = tables, features, lookups, settings
        # Autograd does not take these for views, so each may be changed in place.
        outputs = rows.unsafe_split_with_sizes(lookups)
        frozen = [
            own for own, at in zip(outputs, features, strict=True) if not tables[at].requires_grad
        ]
        ctx.mark_non_differentiable(*frozen)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        tables, features, lookups, settings = ctx.call
        by_table: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for at, own, grad in zip(features, ctx.saved_tensors[0].split(lookups), grads, strict=True):
            if grad is not None and ctx.needs_input_grad[2 + at]:
                by_table.setdefault(at, []).append((own, grad))
        result: list[Tensor | None] = [None] * len(tables)
        for at, parts in by_table.items():
            own, grad = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
            padding_idx, sparse = settings[at]
            batch, route = batch_of_rows(own, grad, padding_idx), SPARSE if sparse else DENSE
            result[at] = gradients_of([tables[at]], batch, [True, False], [route], False)[0]
        return None, None, *result
