"""The one lookup: its two ways in, its shapes, and its definition for autograd."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._extension._ops import ops, register_shapes
from bagjit._gradients._holders import held, note_data_parallel
from bagjit._gradients._hooks import before_node_hook
from bagjit._operations._backward import gradients, save_for_backward
from bagjit._operations._leaves import with_accumulators, with_accumulators_if_needed
from bagjit._operations._tickets import gradients_with_tickets, is_exporting, with_tickets
from bagjit._plan import (
    ABSENT,
    MAX_LOOKUPS,
    NO_POOLING,
    UNPACKED,
    Block,
    Form,
    Lookups,
    call_of,
    count_of_bags,
    decode,
    encode,
    lookups_in,
    scored_in,
)
from bagjit._pytorch import _handback
from bagjit._pytorch._arguments import BadIndexError
from bagjit._pytorch._torch_private import (
    bound_function,
    call_backward_directly,
    has_dispatch_mode,
    has_function_mode,
    has_pre_dispatch_mode,
    hear_of_node_hooks,
    rebind,
    version_of,
)

_MOST_COPIED = 1 << 18  # values
_dispatched = bound_function(ops.pool_forward.default)
when_traced: list[Callable[[], None]] = []  # each is called whenever a capture meets a lookup

# Given the gradients of the outputs, it returns those of the tables.
SharedBackward = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.before_backward: list[Callable[[], None]] = []  # each is called once


this_thread = _ThisThread()


def pool(
    tables: Sequence[Tensor],
    lookups: Lookups,
    dtype: torch.dtype | None = None,
    choices: Tensor | None = None,
) -> Sequence[Tensor]:
    """One block's results, of which the first is its output. `choices` is [F, N]."""
    if is_compiling():
        tables, features = with_tickets(tables, lookups.features)
        lookups = lookups._replace(features=features)
    return run(*call_of(tables, lookups, dtype, torch.is_grad_enabled() or is_exporting(), choices))


def run(plan: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The plan's results, whose outputs have gradients. It keeps its winners if they may."""
    results: Sequence[Tensor] | None
    try:
        # These may keep the call, and train it later.
        if (
            is_compiling()
            or has_dispatch_mode()
            or (has_function_mode() and has_pre_dispatch_mode())
        ):
            results = ops.pool.default(list(tensors), plan)
        elif is_watched() or (results := _C.pool(plan, tensors, attach)) is None:
            results = tuple(_dispatched(tensors, plan))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                results = apply_pool(plan, results, *tensors)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    assert results is not None
    return results


def _directly_if_unwatched(tensors: list[Tensor], plan: str) -> list[Tensor]:
    """For compiled graphs: the dispatcher spends more on each tensor than a small lookup takes."""
    results = None if is_watched() else _C.pool(plan, tensors, None)
    return list(results or _dispatched(tensors, plan))


rebind(ops.pool_forward.default, _directly_if_unwatched)


@register_shapes("bagjit::pool")
@register_shapes("bagjit::pool_forward")
def _shapes(tensors: Sequence[Tensor], plan: str) -> list[Tensor]:
    for notify in when_traced:
        notify()
    if decode(plan).scores:
        indices, _, _, feature = scored_in(decode(plan).blocks[0], tensors)
        rows, queries = tensors[max(feature.table, feature.row_map)].shape[0], tensors[-1]
        return [queries.new_empty((queries.shape[0], rows) if indices is None else indices.shape)]
    outputs, winners = [], []
    for block in decode(plan).blocks:
        indices, bags, _, form, features = lookups_in(block, tensors)[0]
        shape = list(indices.shape)
        if features[0].pooling != NO_POOLING:
            shape = [count_of_bags(indices, bags, form) // len(features)]
        if block.choices:  # a capture sees only those of the flat layout
            shape = [tensors[block.choices[0]].shape[-1]]
        shape.append(
            sum(
                tensors[f.table].shape[1] if f.code == UNPACKED else f.width for f in block.features
            )
        )
        dtype = block.dtype or tensors[features[0].table].dtype
        outputs.append(indices.new_empty(shape, dtype=dtype))
        if block.keeps_winners and block.has_max:
            winners.append(indices.new_empty(shape, dtype=torch.int32))
    return outputs + winners


def _save(
    ctx: Any,
    text: str,
    tensors: Sequence[Tensor | None],
    results: Sequence[Tensor],
    needed: Sequence[bool],
) -> None:
    _, count, blocks, _, scores = decode(text)
    if held:
        note_data_parallel(*tensors[:count])
    # Only the gradient of weights or queries reads the tables, which may otherwise change.
    unsaved, outputs = 0 if True in needed[count:] else count, len(blocks)
    ctx.call = text, tuple(tensors[:unsaved]), outputs, scores
    if not unsaved:
        own = [(at, t) for at, t in enumerate(tensors[:count]) if t is not None and held.get(id(t))]
        ctx.held = [(at, table, version_of(table)) for at, table in own]
    if len(results) == 1:
        save_for_backward(ctx, *tensors[unsaved:])
        return
    save_for_backward(ctx, *tensors[unsaved:], *results[outputs:])
    ctx.set_materialize_grads(False)
    pairs = zip(results, blocks, strict=False) if outputs > 1 else ()
    ctx.mark_non_differentiable(*(own for own, block in pairs if _is_frozen(block, needed)))


def _saved_with_tables(ctx: Any) -> tuple[Any, ...]:
    """A hook such as checkpointing's gives back a stand-in, which no fused optimizer would know."""
    saved = list(ctx.saved_tensors)
    for at, table, version in ctx.held:
        if version_of(table) == version:
            saved[at] = table
    return tuple(saved)


def _gradients_of_scores(
    text: str, tensors: Sequence[Tensor], grads: Sequence[Any], needed: Sequence[bool]
) -> list[Tensor | None]:
    """With the scores' gradient as its weights, the plan's sum is the queries' gradient.

    That sum's backward from the queries is the table's.
    """
    _, count, (block,), *_ = decode(text)
    scored, queries, (grad,) = scored_in(block, tensors), tensors[-1], grads
    found: list[Tensor | None] = [None] * len(needed)
    if scored.feature.code == UNPACKED and not _handback.can_run_backward(grad):
        again, wanted = functools.partial(_handback.dot_in_pytorch, scored), (needed[0], needed[-1])
        found[0], found[-1] = _handback.gradients(again, (tensors[0], queries), wanted, grad)
        return found

    if scored.indices is not None:
        plan, given = _as_sum(text, queries.dtype), [*tensors[:-1], grad.contiguous()]
    elif not is_compiling() and grad.numel() > MAX_LOOKUPS:
        raise RuntimeError(f"{grad.numel()} scores: at most {MAX_LOOKUPS} can have a gradient")
    else:
        rows = torch.arange(grad.shape[1], dtype=torch.int32, device="cpu").expand(grad.shape)
        every_row = Lookups(rows.contiguous(), None, grad.contiguous(), Form.FIXED, block.features)
        plan, given = call_of(tensors[:count], every_row, queries.dtype)
    if True in needed[:count]:
        flags = [*needed[:count], *[False] * (len(given) - count)]
        found[:count] = gradients_with_tickets(plan, given, (queries,), flags)[:count]
    if needed[-1]:
        found[-1] = run(plan, given)[0]
    return found


@functools.lru_cache(maxsize=1024)
def _as_sum(text: str, dtype: torch.dtype) -> str:
    plan = decode(text)
    return encode(plan._replace(blocks=(plan.blocks[0]._replace(dtype=dtype),), scores=False))


def _is_frozen(block: Block, needed: Sequence[bool]) -> bool:
    used = [at for feature, own in block.pairs() for at in (feature.table, own.sample_weights)]
    return not any(needed[at] for at in used if at != ABSENT)


class Pool(torch.autograd.Function):
    """Gives their gradients to results that are already computed, or that siblings will fill.

    In place of a plan, a node of many calls or ranks brings its own backward.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: str | SharedBackward, results: tuple[Tensor, ...], *tensors: Tensor | None
    ) -> Any:
        if isinstance(plan, str):
            _save(ctx, plan, tensors, results, ctx.needs_input_grad[2:])
        else:
            ctx.call = plan
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        while this_thread.before_backward:
            this_thread.before_backward.pop()()
        if callable(ctx.call):
            return None, None, *ctx.call(grads)
        plan, tables, blocks, scores = ctx.call
        tensors = tables + ctx.saved_tensors if tables else _saved_with_tables(ctx)
        if scores:
            return None, None, *_gradients_of_scores(plan, tensors, grads, ctx.needs_input_grad[2:])
        found = gradients(plan, tensors, grads[:blocks], ctx.needs_input_grad[2:])
        # Autograd forgets that a gradient is coalesced unless it has to copy it, and a small copy
        # costs less than the sort that Adagrad would then repeat.
        if len(tables) == 1 and type(first := found[0]) is Tensor and first.is_sparse:
            count = tensors[1].numel()
            ctx.kept = first if count > 1 and count * first.shape[1] <= _MOST_COPIED else None
        return None, None, *found


call_backward_directly(Pool)
hear_of_node_hooks(Pool, before_node_hook)
apply_pool = with_accumulators(Pool.apply)
# `apply` without its checks for `torch.func`, which `is_watched` has made.
attach = with_accumulators_if_needed(super(torch.autograd.Function, Pool).apply)


def _save_for_operator(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    tensors, plan = inputs
    _save(ctx, plan, tensors, output, [tensor.requires_grad for tensor in tensors])


def _backward_of_operator(ctx: Any, grads: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    plan, tables, blocks, scores = ctx.call
    tensors = tables + ctx.saved_tensors if tables else _saved_with_tables(ctx)
    backward = _gradients_of_scores if scores else gradients_with_tickets
    return backward(plan, tensors, grads[:blocks], ctx.needs_input_grad[0]), None


torch.library.register_autograd(
    "bagjit::pool", _backward_of_operator, setup_context=_save_for_operator
)
