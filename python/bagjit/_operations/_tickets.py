"""Brings sparse and recorded gradients out of a compiled graph.

A compiled backward graph can return dense tensors only. So under torch.compile a table of the other
kinds enters the graph detached, with a ticket as its kind of gradient, and a scalar anchor takes
its place in autograd. The graph hands its batch to `defer`, and the anchor's hook delivers the
gradients. An odd ticket, like SPARSE, is for a sparse table.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import library, ops
from bagjit._gradients._deposit import deposit, is_watched
from bagjit._gradients._holders import held, note_data_parallel, wants_record
from bagjit._gradients._hooks import after_hooks, has_multi_grad_hook, skip_hooks_without_gradient
from bagjit._operations._backward import Tensors, gradients, without_unread_tables
from bagjit._operations._leaves import with_accumulators
from bagjit._plan import DENSE, FIRST_TICKET, SPARSE, Feature, calls_in, decode
from bagjit._pytorch._torch_private import (
    accumulator_of,
    after_backward_pass,
    constant_when_compiled,
    current_backward_pass,
    gradient_hooks,
    has_node_hooks,
    hook_epoch,
    in_compiled_autograd,
    is_asked_for,
    is_distributed,
    is_reached,
    never_compiled,
    register_first_hook,
)

_ticket_numbers = itertools.count(FIRST_TICKET, 2)
_tickets: dict[int, "weakref.ref[Tensor]"] = {}
# By backward pass, and the id of the anchor or table whose hook they wait for.
_Key = tuple[int, int]
_deferred: dict[_Key, list[tuple[Tensor, Tensor]]] = {}


def with_tickets(
    tables: Sequence[Tensor], features: tuple[Feature, ...]
) -> tuple[list[Tensor], tuple[Feature, ...]]:
    """The tables and features as a graph should get them. The anchor, if any, is the last table."""
    inputs, has_tickets = list(tables), False
    kinds = {feature.table: feature.gradient for feature in features}
    if is_exporting():
        return inputs, features
    for at in list(kinds):
        table, sparse = tables[at], kinds[at] == SPARSE
        kinds[at] = DENSE
        trains = torch.is_grad_enabled() and table.is_leaf and table.requires_grad
        if trains and (sparse or (held and held.get(id(table)) is not None)):
            kinds[at] = _ticket(id(table), table, sparse)
            if kinds[at] != DENSE:
                inputs[at], has_tickets = table.detach(), True
    features = tuple(feature._replace(gradient=kinds[feature.table]) for feature in features)
    return [*inputs, _anchor] if has_tickets else inputs, features


def gradients_with_tickets(
    plan: str, tensors: Tensors, grads: Tensors, needed: Sequence[bool]
) -> list[Tensor | None]:
    """`gradients` of one call, with the anchor's."""
    found = list(gradients(plan, tensors, grads, needed))
    if _tickets_in(plan) and any(grad is not None for grad in grads):
        given = without_unread_tables(plan, tensors, grads, ())
        found[decode(plan).tables - 1] = ops.defer.default(given, list(grads), plan)
    return found


@constant_when_compiled
def is_exporting() -> bool:
    """Called and not traced, since PyTorch 2.10's compiler traces the answer as always true."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def _ticket(table_id: int, table: Tensor, sparse: bool) -> int:
    """Runs once, while compiling. Taking the id makes the graph specific to this parameter."""
    note_data_parallel(table)
    if not sparse and not wants_record(table):
        return DENSE
    ticket = next(_ticket_numbers) + sparse
    _tickets[ticket] = weakref.ref(table)
    return ticket


@functools.lru_cache(maxsize=256)
def _tickets_in(plans: str) -> dict[int, int]:
    """By position."""
    return {
        first + feature.table: feature.gradient
        for plan, first, _ in calls_in(plans)
        for block in plan.blocks
        for feature in block.features
        if feature.gradient >= FIRST_TICKET
    }


def _defer(tensors: Tensors, grads: Tensors, plans: str) -> Tensor:
    """Returns the anchor's gradient."""
    tensors, needed = list(tensors), [False] * len(tensors)
    for at, ticket in _tickets_in(plans).items():
        if ticket in _tickets and (table := _tickets[ticket]()) is not None:
            tensors[at], needed[at] = table, True
            if is_asked_for(table):
                raise NotImplementedError(
                    "under torch.compile, autograd.grad and backward(inputs=...) cannot reach a "
                    "table whose gradient is sparse or recorded: call a plain backward()"
                )
    found = gradients(plans, tensors, grads, needed, deposits=False)
    backward_pass, epoch = current_backward_pass(), hook_epoch()
    for at, ticket in _tickets_in(plans).items():
        if (table := tensors[at]) is None or (gradient := found[at]) is None:
            continue
        has_hooks = any(gradient_hooks(table))
        if has_hooks and (in_compiled_autograd() or has_multi_grad_hook(table)):
            raise NotImplementedError(
                "under torch.compile, a table whose gradient is sparse or recorded takes no "
                "multi-grad hook, and no hook with compiled autograd: look it up outside the graph"
            )
        if has_hooks and not table.requires_grad:  # frozen since forward
            skip_hooks_without_gradient([table])
        may_be_averaged = gradient.is_sparse and is_distributed()
        is_awaited = has_hooks or may_be_averaged or _has_hooked_accumulator(ticket, epoch)
        joins = is_awaited and is_reached(table)
        key = backward_pass, id(table if joins else _anchor)
        if key not in _deferred:
            # A pass that fails, or asks only for other gradients, never reaches the hook.
            _when_pass_is_gone(_deferred.pop, key, None)
            if joins:
                _join_before_hooks(table, key)
        _deferred.setdefault(key, []).append((table, gradient))
    return _anchor.new_zeros(())


def _when_pass_is_gone(function: Callable[..., object], *arguments: object) -> None:
    """A pass that fails, or is compiled, calls no callback. But every pass drops them."""

    def marker() -> None:
        pass

    weakref.finalize(marker, function, *arguments)
    after_backward_pass(marker)


@functools.lru_cache(maxsize=4096)
def _has_hooked_accumulator(ticket: int, epoch: int) -> bool:
    table = _tickets[ticket]()
    return table is not None and table.requires_grad and is_watched(table)


def _join_before_hooks(table: Tensor, key: _Key) -> None:
    """They expect one gradient, of all the table's uses. The graph itself gives it None."""
    accumulator: Any = accumulator_of(table)
    has_prehooks = has_node_hooks(accumulator.register_prehook)

    def join(others: Tensor | None) -> Tensor | None:
        if current_backward_pass() != key[0]:
            return None
        handle.remove()
        waiting = _deferred.pop(key)
        if others is not None:
            return functools.reduce(torch.add, (own for _, own in waiting), others)
        if has_prehooks:
            _send_through_autograd(waiting)
            skip_hooks_without_gradient([table])
        else:  # a hook after the accumulator, such as a wrapper's, must run only once
            accumulator(after_hooks(table, functools.reduce(torch.add, (g for _, g in waiting))))
        return None

    skip_hooks_without_gradient([table])
    handle = register_first_hook(table, join)
    _when_pass_is_gone(handle.remove)


@never_compiled  # a `backward()` inside a compiled function would trace it anew for each pass
def _deliver(grad_anchor: Tensor) -> None:
    waiting = _deferred.pop((current_backward_pass(), id(_anchor)), [])
    exposed = {t for t, _ in waiting if t.grad is None} if in_compiled_autograd() else ()
    tables = [table for table, _ in waiting]
    left: list[Tensor | None] = [gradient for _, gradient in waiting]
    deposit(tables, left)
    waiting[:] = [(t, g) for t, g in zip(tables, left, strict=True) if g is not None]
    del left
    if waiting:
        _send_through_autograd(waiting)
    if exposed:
        _when_pass_is_gone(_restore, [(table, table.grad) for table in exposed])


def _send_through_autograd(waiting: list[tuple[Tensor, Tensor]]) -> None:
    with torch.enable_grad():
        root = _apply_delivery(waiting, *(table for table, _ in waiting))
    if root.requires_grad:
        root.backward(_anchor.detach())


@never_compiled
def _restore(delivered: list[tuple[Tensor, Tensor | None]]) -> None:
    """Brings back each gradient that compiled autograd has replaced with that of other uses."""
    for table, gradient in delivered:
        if gradient is not None and table.grad is not gradient:
            table.grad = gradient if table.grad is None else table.grad + gradient


class _Delivery(torch.autograd.Function):
    """Gives up its gradients, so that autograd keeps them as `.grad` and need not copy them."""

    @staticmethod
    def forward(ctx: Any, waiting: list[tuple[Tensor, Tensor]], *tables: Tensor) -> Any:
        ctx.waiting = waiting
        return _anchor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad_root: Tensor) -> Any:
        found = [gradient for _, gradient in ctx.waiting]
        ctx.waiting.clear()
        return None, *found


_apply_delivery = with_accumulators(_Delivery.apply)
with torch.inference_mode(False):
    _anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
_anchor.register_hook(_deliver)

library.define("defer(Tensor?[] tensors, Tensor?[] grads, str plans) -> Tensor")
library.impl("defer", _defer, "CPU")


@torch.library.register_fake("bagjit::defer")
def _shape(tensors: object, grads: Tensors, plans: str) -> Tensor:
    return next(grad for grad in grads if grad is not None).new_empty((), dtype=torch.float32)
