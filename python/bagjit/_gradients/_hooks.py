"""Keeps hooks as they are with PyTorch's node for each lookup, where autograd has other nodes."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from bagjit._pytorch import _torch_private as private

_Hook = Callable[[Tensor], object]
_SHARED = (
    "this grad_fn is shared by the lookups of a converted model, so its hook would get the other "
    "tables' gradients too. From the next step on, each has its own. Or hook the output itself"
)

# The ids of the tables that share no node, since a lookup's `grad_fn` has had a hook.
with_hooked_lookups: set[int] = set()


def before_node_hook(node: Any, hook: Callable[..., Any]) -> None:
    """PyTorch's hooks and ours assume nothing about a node's inputs and outputs."""
    if _home_of(hook).startswith(("torch.", "bagjit.")):
        return
    shared = getattr(node, "siblings", ())
    for table in shared or (() if callable(node.call) else node.call[1]):
        if type(table) is Parameter and id(table) not in with_hooked_lookups:
            with_hooked_lookups.add(id(table))
            weakref.finalize(table, with_hooked_lookups.discard, id(table))
    if shared:
        raise RuntimeError(_SHARED)


def _home_of(hook: object) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def skip_hooks_without_gradient(tables: Sequence[Tensor]) -> None:
    """For the running backward pass, in which a node may give these None."""
    for hooks in filter(None, map(attrgetter("_backward_hooks"), tables)):
        hooks.update({key: _guarded(hook) for key, hook in hooks.items()})
    for table in filter(attrgetter("_post_accumulate_grad_hooks"), tables):
        if table.requires_grad:
            private.skip_late_hooks_without_gradient(table)


def has_multi_grad_hook(table: Tensor) -> bool:
    return any(_home_of(hook).startswith("torch.autograd") for hook in _hooks_of(table))


def after_hooks(table: Tensor, gradient: Tensor) -> Tensor:
    for hook in _hooks_of(table):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


def _hooks_of(table: Any) -> list[Callable[[Tensor], Any]]:
    return list((table._backward_hooks or {}).values())


class GuardedHooks(OrderedDict[int, _Hook]):
    """A tensor's hooks, which are not called if it gets no gradient."""

    def __setitem__(self, key: int, hook: _Hook) -> None:
        super().__setitem__(key, _guarded(hook))


def _guarded(hook: _Hook) -> _Hook:
    is_done = _home_of(hook).startswith(("torch.autograd", "bagjit."))
    return hook if is_done else functools.partial(_unless_none, hook)


def _unless_none(hook: _Hook, gradient: Tensor | None) -> object:
    return None if gradient is None else hook(gradient)
