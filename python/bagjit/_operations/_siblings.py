"""One autograd node for the tables of a converted model, since a node costs more than a lookup.

A round runs from one backward pass to the next. Its first lookup makes a node with an output for
each module that the last round called, and each call then gives its own output its values. A call
that was not foreseen, or that somebody watches, gets a node of its own. The work for each
call and table is in csrc/eager/siblings.cpp.
"""

import functools
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._gradients._holders import wants_record
from bagjit._operations._backward import gradients, keep_coalesced
from bagjit._operations._pool import attach, this_thread
from bagjit._pytorch import _torch_private as private
from bagjit._pytorch._arguments import plan_of_table

# The outputs are all made at once, and so are dense gradients, which then leave the cache.
_MOST_OUTPUT_BYTES, _MOST_DENSE_BYTES = 1 << 22, 1 << 16

# Its plan; its table, indices, bags and sample weights; and the sum of the last three's versions.
_Call = tuple[str, tuple[Tensor | None, ...], int]
# Its number in the node, its output, its table and the table's shape.
_Slot = tuple[int, Tensor, Tensor, torch.Size]
# A module, and its output's shape and type.
_Expected = tuple["weakref.ref[Module]", tuple[int, ...], torch.dtype]
_Hook = Callable[[Tensor], object]


def join(modules: Sequence[Module]) -> None:
    """They share a list, which copies and pickles keep while they leave its content behind."""
    shared = [_Rounds()]
    for module in modules:
        leave(module)
        if len(modules) > 1:
            vars(module)["_siblings"] = shared


def leave(module: Module) -> None:
    vars(module).pop("_siblings", None)


class _Round:
    def __init__(self) -> None:
        self.is_open = False
        self.expected: dict[int, _Expected] = {}  # by the module's id
        self.free: dict[int, _Slot] = {}
        self.calls: list[_Call | None] = []
        self.shapes: dict[int, torch.Size] = {}  # of the node's tables, by id

    def slot_for(self, module: Module, table: Tensor, output: Tensor) -> _Slot | None:
        """For a call that found none to fit. `output` has the shape and the type that it needs."""
        if self.shapes.get(id(table), table.shape) != table.shape:
            self.close()  # while its node lives, autograd expects the table's former shape
        if not self.is_open:
            self._open(module, output)
        if slot := self.free.get(id(module)):
            if slot[2] is table and (slot[1].shape, slot[1].dtype) == (output.shape, output.dtype):
                return slot
            del self.free[id(module)]
            self.expected.pop(id(module), None)
        known = self.expected.get(id(module))
        is_small = table.nbytes <= _MOST_DENSE_BYTES or module.sparse or wants_record(table)
        if is_small and (known is None or known[0]() is not module):
            self._expect(id(module), weakref.ref(module), output.shape, output.dtype)
        return None

    def _open(self, module: Module, output: Tensor) -> None:
        self.is_open = True
        this_thread.before_backward.append(_untraced(_close, weakref.ref(self)))
        # A wrapper for several processes counts on each gradient's coming when PyTorch's would.
        is_wrapped = private.is_distributed() or private.has_global_hooks()
        if len(self.expected) < 2 or is_wrapped or torch.is_anomaly_enabled():
            return
        own = self.expected.get(id(module))
        if own is not None and own[1] != output.shape:
            self._resize(own[1][:-1], output.shape[:-1])
        free, shapes, outputs, tables = _C.new_slots(self.expected)
        if len(free) < 2:
            return
        self.calls = [None] * len(free)
        attach(_untraced(_backward, self.calls, tables), tuple(outputs), *tables)
        private.keep_hooks_in(_GuardedHooks, outputs[0].grad_fn)
        self.free, self.shapes = free, shapes

    def _resize(self, old: Sequence[int], new: Sequence[int]) -> None:
        """The batch has changed, so the others' outputs will change as the first one has."""
        for key, (reference, former, dtype) in list(self.expected.items()):
            shape = list(former)
            for dim in range(min(len(old), len(new), len(shape) - 1)):
                shape[dim] = new[dim] if shape[dim] == old[dim] else shape[dim]
            del self.expected[key]
            self._expect(key, reference, shape, dtype)

    def _expect(
        self, key: int, module: "weakref.ref[Module]", shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        if math.prod(shape) * dtype.itemsize <= _MOST_OUTPUT_BYTES:
            self.expected[key] = module, tuple(shape), dtype

    def close(self) -> None:
        for key in self.free:
            self.expected.pop(key, None)
        if private.in_compiled_autograd():  # which has no nodes to save
            self.expected.clear()
        self.is_open, self.free, self.calls, self.shapes = False, {}, [], {}


def _close(reference: "weakref.ref[_Round]") -> None:
    if (ended := reference()) is not None:
        ended.close()


class _Rounds(threading.local):
    def __init__(self) -> None:
        self.round = _Round()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return set, ()  # a name that every unpickler knows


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
    may_share_node=private.may_share_node,
    plan_of_table=plan_of_table,
    Rounds=_Rounds,
)


def look_up(
    module: Module, pools: bool, indices: Tensor, bags: Tensor | None, weights: Tensor | None
) -> Tensor | None:
    """The usual call of an Embedding or an EmbeddingBag. None leaves it to `bagjit.functional`."""
    return None if is_watched() else _C.look_up(_NEEDS, module, pools, indices, bags, weights)


def _backward(
    calls: list[_Call | None], tables: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    plans, tensors, own = _C.reached_calls(calls, grads, private.keeps_graph())
    found: Sequence[Tensor | None] = ()
    if own:
        found = gradients(plans, tensors, own, (True, False, False, False) * len(own))[::4]
        keep_coalesced(tensors[::4], found)
    if len(own) == len(calls):
        return found
    for hooks in filter(None, map(attrgetter("_backward_hooks"), tables)):
        hooks.update({key: _guarded(hook) for key, hook in hooks.items()})
    each = iter(found)
    return [None if grad is None else next(each) for grad in grads[: len(calls)]]


class _GuardedHooks(OrderedDict[int, _Hook]):
    """With a node for each lookup, the hooks of a tensor that gets no gradient are not called."""

    def __setitem__(self, key: int, hook: _Hook) -> None:
        super().__setitem__(key, _guarded(hook))


def _guarded(hook: _Hook) -> _Hook:
    is_pytorchs = str(getattr(hook, "__module__", "")).startswith("torch.autograd")
    is_done = is_pytorchs or getattr(hook, "func", None) is _unless_none
    return hook if is_done else functools.partial(_unless_none, hook)


def _unless_none(hook: _Hook, gradient: Tensor | None) -> object:
    return None if gradient is None else hook(gradient)
