"""The classes of torch.optim whose step on a row depends on other rows."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Adafactor, Muon, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bagjit._gradients._terms import shard_of
from bagjit._pytorch._step_hooks import StepArguments, once_gradients_exist
from bagjit.distributed._table import RowsOfTable

_hidden = weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor | None]]]()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments | None:
    if not isinstance(optimizer, (LBFGS, Adafactor, Muon)):
        return None
    needs_all = isinstance(optimizer, LBFGS)  # it takes products over all its parameters
    for _, rows in _shards_in(optimizer):
        if rows.is_spread if needs_all else rows.is_split:
            raise NotImplementedError(
                f"{type(optimizer).__name__} would see only one rank's rows of a table: "
                + ("replicate the table" if needs_all else "shard the table table-wise")
            )
    if not isinstance(optimizer, Adafactor):
        return None
    return once_gradients_exist(lambda: _hide_empty_gradients(optimizer), args, kwargs)


def _hide_empty_gradients(optimizer: Optimizer) -> None:
    """Adafactor divides by a parameter's size."""
    _hidden[optimizer] = [(each, each.grad) for each, _ in _shards_in(optimizer) if not len(each)]
    for weight, _ in _hidden[optimizer]:
        weight.grad = None


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Every rank needs its gradient back, to take part in a norm."""
    if isinstance(optimizer, Adafactor):
        for weight, gradient in _hidden.pop(optimizer, ()):
            weight.grad = gradient


def _shards_in(optimizer: Optimizer) -> Iterator[tuple[Tensor, RowsOfTable]]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.requires_grad and isinstance(rows := shard_of(weight), RowsOfTable):
                yield weight, rows
