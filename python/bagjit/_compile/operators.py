"""The operators of a fused graph: their shapes, their gradients, and `defer_many`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._C import pool_many
from bagjit._compile.gradients import gradients_of
from bagjit._compile.plan import ABSENT, Lookup, Plan, decode
from bagjit._extension._native import is_watched
from bagjit._extension._ops import library, ops, register_shapes
from bagjit._gradients._holders import note_data_parallel
from bagjit._operations._backward import sample_weights_gradient
from bagjit._operations._gradient_kinds import leave_for_anchor, redeem
from bagjit._operations._lookups import NO_POOLING, Batch, Feature, Form, Lookups
from bagjit._operations._packed_backward import packed_weights_gradient
from bagjit._operations._saving import save_for_backward
from bagjit._pytorch._handback import can_run_backward
from bagjit._pytorch._torch_private import bound_function, rebind

_dispatched = bound_function(ops.pool_many.default)


def _directly_if_unwatched(tensors: list[Tensor], plan: str) -> Any:
    """The dispatcher spends more on each tensor than a small lookup takes."""
    return (None if is_watched() else pool_many(tensors, plan)) or _dispatched(tensors, plan)


rebind(ops.pool_many.default, _directly_if_unwatched)
library.impl("pool_many", torch.library.fallthrough_kernel, "Autograd")


def _lookups_of(lookup: Lookup, plan: Plan, tensors: Sequence[Tensor], width: int) -> Lookups:
    def array(position: int) -> Tensor:
        return plan.arrays[position].within(tensors[plan.arrays[position].tensor])

    return Lookups(
        array(lookup.indices),
        None if lookup.bags == ABSENT else array(lookup.bags),
        None if lookup.sample_weights == ABSENT else tensors[lookup.sample_weights],
        lookup.form,
        (Feature(0, lookup.pooling, lookup.padding_idx, width),),
    )


@register_shapes("bagjit::pool_many")
@register_shapes("bagjit::pool_many_with_gradients")
def _pool_many(tensors: Sequence[Tensor], text: str) -> list[Tensor]:
    from bagjit._compile.inductor import install

    install()
    plan, results = decode(text), []
    for dtype, keeps_winners, lookups in plan.blocks:
        width = sum(lookup.width_in(tensors[lookup.table]) for lookup in lookups)
        indices, bags, _, form, _ = _lookups_of(lookups[0], plan, tensors, width)
        if lookups[0].pooling == NO_POOLING:
            rows = list(indices.shape)
        else:
            rows = [indices.shape[0] if bags is None else bags.numel() - int(form == Form.OFFSETS)]
        results.append(indices.new_empty([*rows, width], dtype=dtype))
        if keeps_winners:
            results.append(indices.new_empty([*rows, width], dtype=torch.int32))
    return results


def _setup(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    tensors, plan = inputs[0], decode(inputs[1])
    lookups = [lookup for block in plan.blocks for lookup in block.lookups]
    read = {array.tensor for array in plan.arrays}
    for lookup in lookups:
        note_data_parallel(tensors[lookup.table])
        if lookup.sample_weights == ABSENT:
            continue
        read.add(lookup.sample_weights)
        if tensors[lookup.sample_weights].requires_grad:
            read |= {lookup.table, lookup.row_map, lookup.layout}  # which may otherwise change
    winners = [result for result in output if not result.is_floating_point()]
    save_for_backward(ctx, *(t if at in read else None for at, t in enumerate(tensors)), *winners)
    ctx.call = plan, {lookup.table: tensors[lookup.table] for lookup in lookups}
    ctx.set_materialize_grads(False)


def _batches(ctx: Any, grad_results: Sequence[Tensor | None]) -> Iterator[tuple[Lookup, Batch]]:
    (plan, tables), saved = ctx.call, ctx.saved_tensors
    grads, all_winners = iter(grad_results), iter(saved[len(ctx.needs_input_grad[0]) :])
    for block in plan.blocks:
        grad, winners = next(grads), None
        if block.keeps_winners:
            _, winners = next(grads), next(all_winners)
        if grad is None:
            continue
        widths = [lookup.width_in(tables[lookup.table]) for lookup in block.lookups]
        own_grads = grad.flatten(0, -2) if grad.ndim > 1 else grad[None]
        for lookup, own in zip(block.lookups, own_grads.split(widths, 1), strict=True):
            yield lookup, Batch(_lookups_of(lookup, plan, saved, own.shape[1]), own, winners)


def _weights_gradient(lookup: Lookup, tensors: Sequence[Tensor], batch: Batch) -> Tensor:
    tables = [tensors[lookup.table]]
    if lookup.format == ABSENT:
        return sample_weights_gradient(tables, batch)
    companions = [None if at == ABSENT else tensors[at] for at in (lookup.row_map, lookup.layout)]
    return packed_weights_gradient(tables, batch, [lookup.format, lookup.width], companions)


def _backward(ctx: Any, grad_results: Sequence[Tensor | None]) -> tuple[list[Any], None]:
    tables, needed = ctx.call[1], ctx.needs_input_grad[0]
    # The last lookup first, which is the order in which autograd sums a tied table's gradients.
    batches = sorted(_batches(ctx, grad_results), key=lambda pair: -pair[0].number)
    if not all(can_run_backward(batch.grad_output) for _, batch in batches):
        raise NotImplementedError(
            "the gradients of fused lookups can be neither differentiated nor batched: "
            "use the program without bagjit.fuse_lookups"
        )
    terms: list[tuple[int, int, Tensor | None]] = []
    for by_freq in (False, True):
        own = [pair for pair in batches if needed[pair[0].table] and pair[0].by_freq == by_freq]
        gradients = gradients_of(
            [tables[lookup.table] for lookup, _ in own],
            [bool(lookup.sparse) for lookup, _ in own],
            [array for _, batch in own for array in batch.arrays()],
            [code for at, (_, batch) in enumerate(own) for code in batch.layout({0: at})],
            by_freq,
        )
        terms += [(one.number, one.table, g) for (one, _), g in zip(own, gradients, strict=True)]
    for lookup, batch in batches:
        if lookup.sample_weights != ABSENT and needed[lookup.sample_weights]:
            gradient = _weights_gradient(lookup, ctx.saved_tensors, batch)
            terms.append((lookup.number, lookup.sample_weights, gradient))

    sums: list[Any] = [None] * len(needed)
    for _, at, term in sorted(terms, key=lambda term: -term[0]):
        if sums[at] is None or term is None:
            sums[at] = term if sums[at] is None else sums[at]
        else:  # PyTorch adds a sparse tensor to a dense one, and not the other way round
            sums[at] = term + sums[at] if sums[at].is_sparse else sums[at] + term
    return sums, None


torch.library.register_autograd("bagjit::pool_many_with_gradients", _backward, setup_context=_setup)


def _defer_many(
    arrays: Sequence[Any], layouts: Sequence[int], routes: list[int], by_freq: bool
) -> Tensor:
    """`bagjit::defer` for any number of batches."""
    tables, sparse = redeem(routes)
    return leave_for_anchor(tables, gradients_of(tables, sparse, arrays, layouts, by_freq))


library.define(
    "defer_many(Tensor?[] arrays, SymInt[] layouts, int[] routes, bool scale_grad_by_freq) "
    "-> Tensor"
)
library.impl("defer_many", _defer_many, "CPU")
torch.library.register_fake(
    "bagjit::defer_many", lambda arrays, *settings: arrays[0].new_empty((), dtype=torch.float32)
)
