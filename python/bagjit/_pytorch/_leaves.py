"""Keeps an `autograd.Function` from a deadlock with another thread's use of the same leaf.

`apply` takes each leaf's mutex while it holds the interpreter's lock. An operator that makes the
leaf's accumulator takes the two in the other order. So an operator goes first.
"""

from _thread import _count as other_threads
from collections.abc import Callable
from typing import Any

from torch import Tensor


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
