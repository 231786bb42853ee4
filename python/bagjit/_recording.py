"""Makes a table's recorded gradient in backward, and brings it to `.grad`."""

from torch import Tensor
from torch.autograd.graph import get_gradient_edge, increment_version

from bagjit._holders import held
from bagjit._lookups import Part
from bagjit._record import Record, shard_of
from bagjit._recorded import RecordedGradient, as_tensor
from bagjit._torch_private import (
    current_backward_pass,
    has_gradient_hooks,
    has_node_hooks,
    reaches_every_leaf,
    running_node,
)


def recorded_gradient(table: Tensor, part: Part) -> RecordedGradient:
    """For a table that a fused optimizer holds."""
    return as_tensor(Record(table.shape, [part], shard_of(table), id(table)), table.dtype)


def deposit(table: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Adds a recorded gradient to `.grad` if nobody can tell. Returns what is left for autograd.

    Autograd's own way takes a trip through the dispatcher that costs more than a small lookup.
    """
    if type(gradient) is not RecordedGradient or (holding := held.get(id(table))) is None:
        return gradient
    holding.looked_up = True
    if has_gradient_hooks(table) or not table.requires_grad:
        return gradient
    if not reaches_every_leaf() or current_backward_pass() < 0:
        return gradient
    if holding.watched is None:
        holding.watched = _is_watched(table)
    if holding.watched:
        return gradient
    earlier = table.grad
    if earlier is None:
        table.grad = gradient
    elif type(earlier) is RecordedGradient:
        earlier.record.add(gradient.record)
        increment_version(earlier)
    else:
        return gradient
    return None


def _is_watched(table: Tensor) -> bool:
    """Whether a hook on one of autograd's nodes expects the gradient. Too slow to ask each time."""
    if not table.is_leaf:
        return True
    accumulator, lookup = get_gradient_edge(table).node, running_node()
    return has_node_hooks(accumulator.register_prehook) or (
        lookup is not None and has_node_hooks(lookup.register_hook)
    )
