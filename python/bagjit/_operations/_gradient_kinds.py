"""Gives each table its kind of gradient: dense, sparse, or recorded for a fused optimizer.

A compiled backward graph can return dense tensors only. So under torch.compile a table of the other
kinds enters the graph detached, with a ticket as its route, and a scalar anchor takes its place in
autograd. The graph hands the batch to `defer`, and the anchor's hook delivers the gradients.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import library, ops
from bagjit._gradients._deposit import deposit, recorded
from bagjit._gradients._holders import group_of, held, note_data_parallel, wants_record
from bagjit._operations._backward import ordinary_gradients
from bagjit._operations._lookups import Batch, Lookups, features_of
from bagjit._pytorch._torch_private import (
    after_backward_pass,
    constant_when_compiled,
    current_backward_pass,
    in_compiled_autograd,
    never_compiled,
)

__all__ = ["group_of", "is_exporting", "plan_routes", "routed_gradients", "table_gradients"]

DENSE, SPARSE, _FIRST_TICKET = range(3)

_ticket_numbers = itertools.count(_FIRST_TICKET)
_tickets: dict[int, tuple["weakref.ref[Tensor]", bool]] = {}
# By backward pass: the tables and the gradients that wait for the anchor's hook.
_deferred: dict[int, list[tuple[Tensor, Tensor]]] = {}


def table_gradients(
    tables: Sequence[Tensor],
    batch: Batch,
    needed: Sequence[bool],
    sparse: Sequence[bool],
    by_freq: bool = False,
) -> list[Tensor | None]:
    """What a backward function returns for the tables of `batch`."""
    used = {feature.table for feature in batch.lookups.features}
    wanted = [p for p in sorted(used) if needed[p]]
    ordinary = [p for p in wanted if not wants_record(tables[p])]
    gradients: list[Tensor | None] = [None] * len(tables)
    if len(ordinary) < len(wanted):
        own = [table if need else None for table, need in zip(tables, needed, strict=False)]
        gradients = recorded(own, batch.arrays(), batch.layout(), by_freq)
    for position, found in ordinary_gradients(tables, batch, ordinary, sparse, by_freq).items():
        gradients[position] = found
    return gradients


def plan_routes(
    tables: Sequence[Tensor], sparse: Sequence[bool]
) -> tuple[list[Tensor], list[int], Tensor | None]:
    """The tables as an operator should get them, their routes, and the anchor if it is needed."""
    inputs, routes, anchor = list(tables), [SPARSE if s else DENSE for s in sparse], None
    if not torch.compiler.is_compiling():
        for table in tables:
            note_data_parallel(table)
    elif torch.is_grad_enabled() and not is_exporting():
        for position, table in enumerate(tables):
            if not (table.is_leaf and table.requires_grad):
                routes[position] = DENSE
            elif sparse[position] or (held and held.get(id(table)) is not None):
                routes[position] = _ticket(id(table), table, sparse[position])
                if routes[position] != DENSE:
                    inputs[position], anchor = table.detach(), _anchor
    return inputs, routes, anchor


def routed_gradients(
    tables: Sequence[Tensor],
    batch: Batch,
    needed: Sequence[bool],
    routes: Sequence[int],
    by_freq: bool,
) -> tuple[list[Tensor | None], Tensor | None]:
    """The gradients of the tables and of the anchor."""
    gradients = table_gradients(tables, batch, needed, [r == SPARSE for r in routes], by_freq)
    if max(routes) < _FIRST_TICKET:
        deposit(tables, gradients)
        return gradients, None
    return gradients, ops.defer.default(batch.arrays(), batch.layout(), routes, by_freq)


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
    ticket = next(_ticket_numbers)
    _tickets[ticket] = weakref.ref(table), sparse
    return ticket


def _defer(
    arrays: Sequence[Any], layout: Sequence[int], routes: list[int], by_freq: bool
) -> Tensor:
    indices, bags, sample_weights, winners, grad_output = arrays
    lookups = Lookups(indices, bags, sample_weights, layout[0], features_of(layout[2:]))
    tables, sparse = redeem(routes)
    batch, needed = Batch(lookups, grad_output, winners), [table is not None for table in tables]
    return leave_for_anchor(tables, table_gradients(tables, batch, needed, sparse, by_freq))


def redeem(routes: Sequence[int]) -> tuple[list[Any], list[bool]]:
    """Each ticket's table, or None for another route, and whether its gradient is sparse."""
    tickets = [_tickets.get(route, (lambda: None, False)) for route in routes]
    return [reference() for reference, _ in tickets], [sparse for _, sparse in tickets]


def leave_for_anchor(tables: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Tensor:
    """Returns the anchor's gradient."""
    backward_pass = current_backward_pass()
    waiting = _deferred.setdefault(backward_pass, [])
    waiting += [(t, g) for t, g in zip(tables, gradients, strict=True) if g is not None]
    # A pass that asks only for other gradients never reaches the hook.
    after_backward_pass(lambda: _deferred.pop(backward_pass, None))
    return _anchor.new_zeros(())


@never_compiled  # a `backward()` inside a compiled function would trace it anew for each pass
def _deliver(grad_anchor: Tensor) -> None:
    waiting = _deferred.pop(current_backward_pass(), [])
    exposed = {t for t, _ in waiting if t.grad is None} if in_compiled_autograd() else ()
    tables = [table for table, _ in waiting]
    left: list[Tensor | None] = [gradient for _, gradient in waiting]
    deposit(tables, left)
    waiting[:] = [(t, g) for t, g in zip(tables, left, strict=True) if g is not None]
    del left
    if waiting:
        with torch.enable_grad():
            root = _Delivery.apply(waiting, *(table for table, _ in waiting))
        if root.requires_grad:
            root.backward(grad_anchor)
    if exposed:
        # Compiled autograd calls no callback, but it drops them when its pass ends.
        def marker() -> None:
            pass

        weakref.finalize(marker, _restore, [(table, table.grad) for table in exposed])
        after_backward_pass(marker)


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
        gradients = [gradient for _, gradient in ctx.waiting]
        ctx.waiting.clear()
        return None, *gradients


with torch.inference_mode(False):
    _anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
_anchor.register_hook(_deliver)

library.define(
    "defer(Tensor?[] arrays, SymInt[] layout, int[] routes, bool scale_grad_by_freq) -> Tensor"
)
library.impl("defer", _defer, "CPU")
torch.library.register_fake(
    "bagjit::defer", lambda arrays, *settings: arrays[0].new_empty((), dtype=torch.float32)
)
