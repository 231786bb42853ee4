"""One autograd node for the tables of a converted model, since a node costs more than a lookup.

A round runs from one backward pass to the next. Its first lookup makes a node with an output for
each module that the last round called, and each call then gives its own output its values. A call
that was not foreseen, or that somebody watches, gets a node of its own. The rounds and the work for
each call and table are in csrc/eager/siblings.cpp.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from bagjit import _C
from bagjit._extension._native import WATCHERS
from bagjit._gradients._holders import wants_record
from bagjit._gradients._hooks import GuardedHooks, skip_hooks_without_gradient, with_hooked_lookups
from bagjit._gradients._sparse import SparseDeposits
from bagjit._operations._backward import gradients
from bagjit._operations._pool import attach, this_thread
from bagjit._pytorch import _torch_private as private
from bagjit._pytorch._arguments import plan_of_table

_MOST_DENSE_BYTES = 1 << 16  # dense gradients are all made at once, and then leave the cache

# Its plan; its table, indices, bags and sample weights; and the sum of the last three's versions.
_Call = tuple[str, tuple[Tensor | None, ...], int]


def join(modules: Sequence[Module]) -> None:
    """They share a list, which copies and pickles keep while they leave its content behind."""
    shared = [_Rounds()]
    for module in modules:
        leave(module)
        if len(modules) > 1:
            vars(module)["_siblings"] = shared


def leave(module: Module) -> None:
    vars(module).pop("_siblings", None)


class _Rounds(threading.local):
    def __init__(self) -> None:
        self.round, self.deposits = _C.new_round(), SparseDeposits()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return set, ()  # a name that every unpickler knows


def _begin(rounds: _Rounds) -> bool:
    """Whether the round may have a node."""
    this_thread.before_backward.append(_untraced(_close, weakref.ref(rounds)))
    # A wrapper for several processes counts on each gradient's coming when PyTorch's would.
    is_wrapped = private.is_distributed() or private.has_global_hooks()
    return not (is_wrapped or torch.is_anomaly_enabled())


def _close(reference: "weakref.ref[_Rounds]") -> None:
    if (rounds := reference()) is not None:  # compiled autograd has no nodes to save
        _C.close_round(rounds.round, private.in_compiled_autograd())


def _is_small(module: Module, table: Tensor) -> bool:
    return bool(table.nbytes <= _MOST_DENSE_BYTES or module.sparse or wants_record(table))


def _new_node(
    rounds: _Rounds, outputs: tuple[Tensor, ...], tables: tuple[Tensor, ...]
) -> list[_Call | None]:
    calls: list[_Call | None] = [None] * len(outputs)
    attach(_untraced(_backward, rounds.deposits, calls, tables), outputs, *tables)
    node: Any = outputs[0].grad_fn
    node.siblings = tables
    private.keep_hooks_in(GuardedHooks, node)
    return calls


def _untraced(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """As `functools.partial`, for a function that compiled autograd must not look into."""

    def call(*rest: object) -> Any:
        return (_outside_graph if is_compiling() else _call)(function, *first, *rest)

    return call


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


_outside_graph = private.never_compiled(_call)


_NEEDS = SimpleNamespace(
    attach=attach,
    begin=_begin,
    is_small=_is_small,
    new_node=_new_node,
    plan_of_table=plan_of_table,
    Rounds=_Rounds,
    with_hooked_lookups=with_hooked_lookups,
)
# The usual call of an Embedding or an EmbeddingBag, outside the compiler. None leaves it to
# `bagjit.functional`.
look_up = functools.partial(_C.look_up, _NEEDS, WATCHERS, private.obstacles_to_sharing())


def _backward(
    deposits: SparseDeposits,
    calls: list[_Call | None],
    tables: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    plans, tensors, own = _C.reached_calls(calls, grads, private.keeps_graph())
    found: Sequence[Tensor | None] = ()
    if own:
        found = gradients(plans, tensors, own, (True, False, False, False) * len(own))[::4]
        found = _C.deposit_sparse(deposits, tensors[::4], found)
    if len(own) == len(calls):
        return found
    skip_hooks_without_gradient(tables)
    each = iter(found)
    return [None if grad is None else next(each) for grad in grads[: len(calls)]]
