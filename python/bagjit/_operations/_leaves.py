"""Keeps an `autograd.Function` from a deadlock with another thread's use of the same leaf.

`apply` takes each leaf's mutex while it holds the interpreter's lock. An operator that makes the
leaf's accumulator takes the two in the other order. So an operator goes first.
"""

import selectors
import threading
from _thread import _count as other_threads
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from bagjit import _C
from bagjit._pytorch._torch_private import current_frames

# Where the threads of a data loader or a progress bar spend their time.
_WAITS = threading.Condition.wait.__code__, selectors.DefaultSelector.select.__code__


def with_accumulators(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_safely(*arguments: object) -> Any:
        if other_threads():
            _kept = [
                each.view_as(each)
                for each in arguments
                if isinstance(each, Tensor) and each.requires_grad and each.is_leaf
            ]
        return apply(*arguments)

    return apply_safely


def with_accumulators_if_needed(apply: Callable[..., Any]) -> Callable[..., Any]:
    """For an `apply` that runs no Python before it takes the mutexes, so that no thread wakes."""
    ways = other_threads, current_frames, _WAITS, apply, with_accumulators(apply)
    return partial(_C.call_by_threads, *ways)
