"""Finds the regions of activation checkpointing around a call, which PyTorch does not tell.

A reentrant region is the context of an `autograd.Function`, and any other is a frame of
torch.utils.checkpoint. Each lives as long as it may be run again.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from bagjit._pytorch import _torch_private as private


def open_regions() -> list[object]:
    """Those that backward may run again. Inside one, gradients may be off and yet follow."""
    if private.is_forward_ad_enabled():  # PyTorch turns it off in a Function's forward
        return _open_frames()
    if torch.is_inference_mode_enabled():
        return []
    return [*_open_functions(), *_open_frames()]


def may_copy_saved_tensors() -> bool:
    """Whether hooks other than checkpointing's decide what autograd saves."""
    hooks = private.top_saved_tensors_hooks(False)
    return hooks is not None and not _is_checkpointings(hooks[0])


def _is_checkpointings(hook: object) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def is_reentrant(region: object) -> bool:
    return isinstance(region, BackwardCFunction)


def repeated_region() -> object | None:
    """The one that the backward pass is running again."""
    for caller in _callers("unpack_hook"):
        frame: object = caller.f_locals.get("frame")
        if _is_frame(frame):
            return frame
    node: object = private.running_node()
    return node if is_reentrant(node) else None


def _is_frame(value: object) -> bool:
    return type(value) is private.CheckpointFrame


def _callers(name: str) -> Iterator[FrameType]:
    caller = inspect.currentframe()
    while caller is not None:
        if caller.f_code.co_name == name:
            yield caller
        caller = caller.f_back


def _open_functions() -> Iterator[object]:
    for caller in _callers("forward"):
        first = caller.f_code.co_varnames[0] if caller.f_code.co_argcount else "self"
        context: Any = None if first == "self" else caller.f_locals.get(first)
        # Under `no_grad` it has no edges, and so no backward.
        if is_reentrant(context) and context.next_functions:
            yield context


def _open_frames() -> list[object]:
    """Each such region has put its hooks on a stack, of which only the top can be read."""
    if private.top_saved_tensors_hooks(False) is None:
        return []
    stack = []
    try:
        while (hooks := private.top_saved_tensors_hooks(False)) is not None:
            stack.append(hooks)
            private.pop_saved_tensors_hooks()
    finally:
        for hooks in reversed(stack):
            private.push_saved_tensors_hooks(*hooks)
    return [
        frame
        for pack, _ in stack
        if _is_checkpointings(pack)
        for frame in inspect.getclosurevars(pack).nonlocals.values()
        if _is_frame(frame)
    ]
