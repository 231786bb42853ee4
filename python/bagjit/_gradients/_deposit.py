"""Makes a table's recorded gradient in backward, and brings it to `.grad`."""

import functools

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, increment_version

from bagjit._gradients._grad_tensor import RecordedGradient, as_tensor
from bagjit._gradients._holders import expect_dense, held
from bagjit._gradients._snapshot import snapshot
from bagjit._gradients._terms import Record, shard_of
from bagjit._operations._lookups import Feature, Part
from bagjit._pytorch._torch_private import (
    current_backward_pass,
    has_gradient_hooks,
    has_node_hooks,
    may_write_grad,
    running_node,
)


def recorded_gradient(table: Tensor, part: Part) -> RecordedGradient:
    """For a table that a fused optimizer holds."""
    return as_tensor(Record(table.shape, [part], shard_of(table), id(table)), _gradient_type(table))


def _gradient_type(table: Tensor) -> torch.dtype:
    """Only a leaf has a `grad_dtype`, which may be None, and not in older PyTorch."""
    return (getattr(table, "grad_dtype", None) if table.is_leaf else None) or table.dtype


def record_lookup(
    table: Tensor,
    indices: Tensor,
    bags: Tensor | None,
    weights: Tensor | None,
    winners: Tensor | None,
    grad_output: Tensor,
    settings: int,
) -> Tensor | None:
    """Backward of one eager lookup in a table that `wants_record`. `settings` is `pool_one`'s."""
    shape = table.shape
    features = _features(settings, shape[1])
    batch = snapshot(indices, bags, weights, settings & 3, features, grad_output, winners)
    record = Record(shape, [(batch, 0)], shard_of(table), id(table))
    return deposit(table, as_tensor(record, _gradient_type(table)), is_first_input=True)


@functools.lru_cache(maxsize=4096)
def _features(settings: int, width: int) -> tuple[Feature, ...]:
    return (Feature(0, settings >> 2 & 3, settings >> 4, width),)


def deposit(table: Tensor, gradient: Tensor | None, is_first_input: bool = False) -> Tensor | None:
    """Adds a recorded gradient to `.grad` if nobody can tell. Returns what is left for autograd.

    Autograd's own way takes a trip through the dispatcher that costs more than a small lookup.
    `is_first_input` says that the table is the first input of the node that is running.
    """
    if type(gradient) is not RecordedGradient or (holding := held.get(id(table))) is None:
        return gradient
    holding.looked_up = True
    if has_gradient_hooks(table) or not table.requires_grad:
        return gradient
    if not may_write_grad():
        return gradient
    if holding.watched is None:
        holding.watched = _is_watched(table)
    if holding.watched:
        return gradient
    earlier = table.grad
    if earlier is None and holding.expects_dense and is_first_input:
        _deposit_after_dense(table, gradient)
    elif earlier is None:
        table.grad = gradient
    elif type(earlier) is RecordedGradient:
        earlier.record.add(gradient.record)
        increment_version(earlier)
    else:
        return gradient
    return None


def _deposit_after_dense(table: Tensor, gradient: RecordedGradient) -> None:
    """Autograd takes a dense gradient into an empty `.grad` with no copy, so it goes first."""
    own_pass = current_backward_pass()

    def join(*_: object) -> None:
        if current_backward_pass() != own_pass:  # ours has failed, or is another thread's
            return
        handle.remove()
        earlier = table.grad
        if earlier is None:
            expect_dense(table, False)
        elif type(earlier) is Tensor and earlier.layout == torch.strided:
            gradient.record.ordinary, gradient.record.every_row = earlier, True
        elif type(earlier) is RecordedGradient:
            earlier.record.add(gradient.record)
            return
        else:
            gradient.add_(earlier)
        table.grad = gradient

    handle = running_node().next_functions[0][0].register_hook(join)


def _is_watched(table: Tensor) -> bool:
    """Whether a hook on one of autograd's nodes expects the gradient. Too slow to ask each time."""
    if not table.is_leaf:
        return True
    accumulator, lookup = get_gradient_edge(table).node, running_node()
    return any(map(has_node_hooks, [accumulator.register_prehook, accumulator.register_hook])) or (
        lookup is not None and has_node_hooks(lookup.register_hook)
    )
