"""Gradients of lookups: a light function for eager calls, and the formula of `bagjit::pool`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from bagjit._extension import _native
from bagjit._extension._native import is_watched
from bagjit._extension._ops import ops
from bagjit._gradients._deposit import deposit, recorded
from bagjit._gradients._holders import held, note_data_parallel, wants_record
from bagjit._operations._backward import sample_weights_gradient
from bagjit._operations._forward import pool
from bagjit._operations._gradient_kinds import DENSE, SPARSE, routed_gradients
from bagjit._operations._lookups import (
    MAX,
    NO_PADDING,
    UNPACKED,
    Batch,
    Feature,
    Form,
    Lookups,
    features_of,
    gradient_padding,
)
from bagjit._operations._packed_backward import packed_weights_gradient
from bagjit._operations._saving import save_for_backward
from bagjit._pytorch import _handback
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._torch_private import bound_function, call_backward_directly, is_batched

_MOST_COPIED = 1 << 18  # values
_pool_one: Callable[..., Tensor] = bound_function(ops.pool_one.default)
_pool_one_with_winners = bound_function(ops.pool_one_with_winners.default)


def lookup(
    table: Tensor,
    indices: Tensor,
    bags: Tensor | None,
    sample_weights: Tensor | None,
    form: int,
    pooling: int,
    padding_idx: int,
    sparse: bool,
    by_freq: bool,
) -> Tensor:
    """Pools one float table."""
    if is_compiling():
        feature = Feature(0, pooling, padding_idx, table.shape[1])
        lookups = Lookups(indices, bags, sample_weights, form, (feature,))
        return pool([table], lookups, table.dtype, sparse=[sparse], by_freq=by_freq)[0]
    settings = (padding_idx * 4 + pooling) * 4 + form  # see Settings in csrc/batches.hpp
    trains = is_grad_enabled() and (
        table.requires_grad or (sample_weights is not None and sample_weights.requires_grad)
    )
    try:
        if trains and pooling == MAX:
            output, winners = _pool_one_with_winners(table, indices, settings, bags)
        else:
            output, winners = _pool_one(table, indices, settings, bags, sample_weights), None
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    done = output, indices, bags, winners, settings, sparse, by_freq
    result: Tensor = _Lookup.apply(table, sample_weights, done) if trains else output
    return result


class _Lookup(torch.autograd.Function):
    """Gives its gradient to an output that is already computed."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, done: tuple[Any, ...]) -> Any:
        output, indices, bags, winners, settings, sparse, by_freq = done
        if held:
            note_data_parallel(table)
        # Only the sample weights' gradient reads the table, which may otherwise change meanwhile.
        read = table if weights is not None and weights.requires_grad else None
        save_for_backward(ctx, indices, bags, weights, winners, read)
        ctx.call = table, settings, sparse, by_freq
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        table, settings, sparse, by_freq = ctx.call
        indices, bags, weights, winners, read = ctx.saved_tensors
        if read is None and not (is_watched() or is_grad_enabled() or is_batched(grad_output)):
            if not (held and wants_record(table)):
                found = _native.table_gradient(
                    table, grad_output, indices, bags, weights, winners, settings, sparse, by_freq
                )
                if found is not None:
                    # Autograd forgets that a gradient is coalesced unless it has to copy it, and
                    # a small copy costs less than the sort that Adagrad would then repeat.
                    if sparse and (count := indices.numel()) > 1:
                        ctx.kept = found if count * table.shape[1] <= _MOST_COPIED else None
                    return found, None, None
            elif type(grad_output) is Tensor:
                layout = settings & 3, 1, 0, settings >> 2 & 3, settings >> 4, table.shape[1]
                arrays = indices, bags, weights, winners, grad_output
                deposit([table], left := recorded([table], arrays, layout, by_freq))
                return left[0], None, None
        feature = Feature(0, settings >> 2 & 3, settings >> 4, table.shape[1])
        lookups = Lookups(indices, bags, weights, settings & 3, (feature,))
        batch = Batch(lookups, grad_output, winners)
        needed, routes = ctx.needs_input_grad[:2], [SPARSE if sparse else DENSE]
        return *gradients_of([table], batch, needed, routes, by_freq)[:2], None


call_backward_directly(_Lookup)
# `apply` without its checks for `torch.func`, which `is_watched` has made.
attach: Callable[..., Tensor] = super(torch.autograd.Function, _Lookup).apply


class Pooled(torch.autograd.Function):
    """`_Lookup` for a collection's output. `saved` has flat indices, offsets and winners."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *tables: Tensor) -> Any:
        output, saved, features, sparse = done
        for table in tables if held else ():
            note_data_parallel(table)
        ctx.save_for_backward(*saved)
        ctx.call = tables, features, [SPARSE if own else DENSE for own in sparse]
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        tables, features, routes = ctx.call
        indices, offsets, winners = ctx.saved_tensors
        batch = Batch(Lookups(indices, offsets, None, Form.OFFSETS, features), grad_output, winners)
        needed = [*ctx.needs_input_grad[1:], False]
        return None, *gradients_of(tables, batch, needed, routes, False)[: len(tables)]


def gradients_of(
    tables: Sequence[Tensor],
    batch: Batch,
    needed: Sequence[bool],
    routes: Sequence[int],
    by_freq: bool,
) -> list[Tensor | None]:
    """Of each table, the sample weights and the anchor. `needed` covers all but the last."""
    if _handback.can_run_backward(batch.grad_output):
        gradients, grad_anchor = routed_gradients(tables, _padded(batch), needed, routes, by_freq)
        grad_weights = sample_weights_gradient(tables, batch) if needed[-1] else None
        return [*gradients, grad_weights, grad_anchor]

    def in_pytorch(*inputs: Any) -> Tensor:
        lookups = batch.lookups._replace(sample_weights=inputs[-1])
        return _handback.pool(inputs[:-1], lookups, [r == SPARSE for r in routes], by_freq)

    inputs = [*tables, batch.lookups.sample_weights]
    return [*_handback.gradients(in_pytorch, inputs, needed, batch.grad_output), None]


def _padded(batch: Batch) -> Batch:
    """With each padding row that forward has read as an ordinary one."""
    features = batch.lookups.features
    if all(feature.padding_idx >= NO_PADDING for feature in features):
        return batch
    features = tuple(f._replace(padding_idx=gradient_padding(f.padding_idx)) for f in features)
    return batch._replace(lookups=batch.lookups._replace(features=features))


def _setup_pool(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    tables, indices, bags, weights, form, codes, packing, companions, _, keep_winners, *rest = (
        inputs
    )
    trains_weights = weights is not None and weights.requires_grad
    ctx.packing = packing if trains_weights and any(c != UNPACKED for c in packing[::2]) else []
    read = [*tables, *(companions if ctx.packing else ())] if trains_weights else []
    winners = output[1] if keep_winners else None
    save_for_backward(ctx, indices, bags, weights, winners, *read)
    ctx.call = tables, form, features_of(codes), *rest[:2]


def _pool_backward(ctx: Any, grad_output: Tensor, grad_winners: object) -> tuple[Any, ...]:
    tables, form, features, routes, by_freq = ctx.call
    indices, bags, weights, winners, *read = ctx.saved_tensors
    tables, companions = read[: len(tables)] or tables, read[len(tables) :]
    batch = Batch(Lookups(indices, bags, weights, form, features), grad_output, winners)
    needed = [*ctx.needs_input_grad[0], ctx.needs_input_grad[3] and not ctx.packing]
    packed = ctx.packing and packed_weights_gradient(tables, batch, ctx.packing, companions)
    *grad_tables, grad_weights, grad_anchor = gradients_of(tables, batch, needed, routes, by_freq)
    if ctx.packing:
        grad_weights = packed
    result = no_gradients(ctx)
    result[0], result[3], result[-1] = grad_tables, grad_weights, grad_anchor
    return tuple(result)


def no_gradients(ctx: Any) -> list[Any]:
    """None for each input of an operator, in the nesting that its lists of tensors need."""
    return [[None] * len(need) if isinstance(need, list) else None for need in ctx.needs_input_grad]


torch.library.register_autograd("bagjit::pool", _pool_backward, setup_context=_setup_pool)
