"""One autograd node for the tables of a converted model, since a node costs more than a lookup.

A round runs from one backward pass to the next. Its first lookup makes a node with an output for
each module that the last round called, and each call then gives its own output its values. A call
that was not foreseen, or that somebody watches, gets a node of its own.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Module

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._gradients._holders import wants_record
from bagjit._operations._backward import gradients, keep_coalesced
from bagjit._operations._pool import attach, this_thread
from bagjit._pytorch import _torch_private as private
from bagjit._pytorch._arguments import plan_of_table
from bagjit._pytorch._torch_private import may_share_node

# Outputs stay until backward, and dense gradients are all made at once, so they leave the cache.
_MOST_OUTPUT_BYTES, _MOST_DENSE_BYTES = 1 << 22, 1 << 16

# Its plan, the sum of its inputs' versions, its table, and its indices, bags and sample weights.
_Call = tuple[str, int, Tensor, Tensor, Tensor | None, Tensor | None]
# Its number in the node, its output and its table.
_Slot = tuple[int, Tensor, Tensor]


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
        # By id: each module, and a tensor of one element with its output's shape and type.
        self.expected: dict[int, tuple[weakref.ref[Module], Tensor]] = {}
        self.free: dict[int, _Slot] = {}
        self.calls: list[_Call | None] = []
        self.shapes: dict[int, torch.Size] = {}  # of the node's tables, by id
        self.outputs: Sequence[Tensor] = []  # kept for their hooks, which outlive them in the node

    def open(self, module: Module, output: Tensor) -> None:
        self.is_open = True
        this_thread.before_backward.append(_untraced(_close, weakref.ref(self)))
        # A wrapper for several processes counts on each gradient's coming when PyTorch's would.
        is_wrapped = private.is_distributed() or private.has_global_hooks()
        if len(self.expected) < 2 or is_wrapped or torch.is_anomaly_enabled():
            return
        own = self.expected.get(id(module))
        if own is not None and own[1].shape != output.shape:
            self._resize(own[1].shape[:-1], output.shape[:-1])
        members = {}
        for key, (reference, like) in list(self.expected.items()):
            member = reference()
            table = None if member is None else private.parameters_of(member).get("weight")
            # Autograd would run whatever made a table that is no leaf, even if nothing used it.
            if table is None or not (table.requires_grad and table.is_leaf):
                del self.expected[key]
            else:
                members[id(table)] = key, like.data, table
        if len(members) < 2:
            return
        keys, likes, tables = zip(*members.values(), strict=True)
        self.calls = [None] * len(keys)
        node = _untraced(_backward, self.calls, tables)
        self.outputs = attach(node, likes, *tables)
        # The node's first hook, and so the last moment to look at the others. Compiled autograd
        # needs its tensor to have a gradient, whose later hooks get a list of their own.
        references = list(map(weakref.ref, self.outputs))
        first = self.outputs[keys.index(id(module)) if id(module) in keys else 0]
        first.register_hook(_untraced(_guard_living, references))
        first._backward_hooks = None
        self.shapes = dict(zip(members, map(attrgetter("shape"), tables), strict=True))
        slots = zip(range(len(keys)), self.outputs, tables, strict=True)
        self.free = dict(zip(keys, slots, strict=True))

    def _resize(self, old: torch.Size, new: torch.Size) -> None:
        """The batch has changed, so the others' outputs will change as the first one has."""
        for key, (reference, like) in self.expected.items():
            shape = list(like.shape)
            for dim in range(min(len(old), len(new), len(shape) - 1)):
                shape[dim] = new[dim] if shape[dim] == old[dim] else shape[dim]
            self.expected[key] = reference, _like(like, shape)

    def expect(self, module: Module, table: Tensor, output: Tensor) -> None:
        is_small = table.nbytes <= _MOST_DENSE_BYTES or module.sparse or wants_record(table)
        if is_small and output.nbytes <= _MOST_OUTPUT_BYTES:
            self.expected[id(module)] = weakref.ref(module), _like(output, output.shape)

    def close(self) -> None:
        for key in self.free:
            self.expected.pop(key, None)
        if private.in_compiled_autograd():  # which has no nodes to save
            self.expected.clear()
        _guard_hooks(self.outputs)
        self.is_open, self.free, self.calls, self.shapes, self.outputs = False, {}, [], {}, []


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


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.new_empty_strided(shape, [0] * len(shape))


def look_up(
    module: Module, pools: bool, indices: Tensor, bags: Tensor | None, weights: Tensor | None
) -> Tensor | None:
    """The usual call of an Embedding or an EmbeddingBag. None leaves it to `bagjit.functional`."""
    if is_watched():
        return None
    own = module.__dict__  # since each attribute of a module is slow to read
    try:
        if own["max_norm"] is not None:
            return None
        table, has_hooks = own["_parameters"]["weight"], own["_backward_hooks"]
        mode, last = (own["mode"], own["include_last_offset"]) if pools else (..., False)
        padding, sparse, by_freq = own["padding_idx"], own["sparse"], own["scale_grad_by_freq"]
    except KeyError:
        return None
    plan = plan_of_table(mode, bags is not None, last, padding, sparse, by_freq)
    shares = (
        is_grad_enabled()
        and "_siblings" in own
        and getattr(table, "requires_grad", False)
        and not (mode == "max" or has_hooks or getattr(weights, "requires_grad", None) is True)
        and may_share_node()
    )
    results = _C.pool(plan, (table, indices, bags, weights), None if shares else attach)
    if plan is None or results is None or not shares:
        return None if results is None else results[0]

    shared, (found,) = own["_siblings"], results
    if type(shared[0]) is not _Rounds:
        shared[0] = _Rounds()
    current: _Round = shared[0].round
    shape = table.shape
    if current.shapes.get(id(table), shape) != shape:
        current.close()  # while its node lives, autograd expects the table's former shape
    if not current.is_open:
        current.open(module, found)
    if slot := current.free.pop(id(module), None):
        number, output, expected = slot
        if expected is table and output.shape == found.shape and output.dtype is found.dtype:
            try:
                version = indices._version + (0 if bags is None else bags._version)
                version += 0 if weights is None else weights._version
            except RuntimeError:  # it was made in inference mode, and must be copied
                pass
            else:
                current.calls[number] = plan, version, table, indices, bags, weights
                output.data = found
                return output
        current.expected.pop(id(module), None)
    known = current.expected.get(id(module))
    if known is None or known[0]() is not module:
        current.expect(module, table, found)
    return attach(plan, results, table, indices, bags, weights)[0]


def _backward(
    calls: list[_Call | None], tables: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """Autograd would free every call's inputs at once, so this keeps and checks them itself."""
    reached = list(map(is_not, grads[: len(calls)], repeat(None)))
    own: list[Any] = list(compress(calls, reached))
    if None in own:
        raise RuntimeError(
            "Trying to backward through the graph a second time: a lookup's saved tensors have "
            "been freed. Specify retain_graph=True in the first call."
        )
    found: Sequence[Tensor | None] = ()
    if own:
        plans, versions, *columns = zip(*own, strict=True)
        if sum(map(getattr, chain(*columns[1:]), repeat("_version"), repeat(0))) != sum(versions):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: the indices, offsets or sample weights of a lookup"
            )
        tensors = tuple(chain.from_iterable(zip(*columns, strict=True)))
        needed = (True, False, False, False) * len(own)
        found = gradients(";".join(plans), tensors, list(compress(grads, reached)), needed)[::4]
        keep_coalesced(columns[0], found)
    if not private.keeps_graph():
        calls[:] = [None if done else call for call, done in zip(calls, reached, strict=True)]
    if len(own) == len(calls):
        return found
    _guard_hooks(tables)
    each = iter(found)
    return [next(each) if is_reached else None for is_reached in reached]


def _guard_living(references: Sequence["weakref.ref[Tensor]"], gradient: object) -> None:
    _guard_hooks(map(weakref.ref.__call__, references))


def _guard_hooks(tensors: Iterable[Tensor | None]) -> None:
    """With a node for each lookup, the hooks of a tensor that gets no gradient are not called."""
    for hooks in filter(None, map(getattr, tensors, repeat("_backward_hooks"), repeat(None))):
        for key, hook in list(hooks.items()):
            is_pytorchs = str(getattr(hook, "__module__", "")).startswith("torch.autograd")
            if not is_pytorchs and getattr(hook, "func", None) is not _unless_none:
                hooks[key] = functools.partial(_unless_none, hook)


def _unless_none(hook: Callable[[Tensor], object], gradient: Tensor | None) -> object:
    return None if gradient is None else hook(gradient)
