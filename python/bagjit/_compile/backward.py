"""Makes one call of a backward graph's dense gradients, and one of those that it defers."""

import operator
from typing import Any

from torch.fx import Graph, Node

from bagjit._compile.graphs import add_call, aten, erase_unused, sibling_groups
from bagjit._extension._ops import ops


def fuse_backward(graph: Graph) -> None:
    """A tied table keeps a gradient for each lookup, so that they are summed as in eager mode."""
    for group in sibling_groups(graph, _kind_of):
        if len(group) > 1:
            with graph.inserting_before(group[0]):
                (_fuse_deferred if group[0].target is ops.defer.default else _fuse_dense)(group)


def _kind_of(node: Node) -> object:
    is_dense = node.target is ops.pool_backward.default
    if is_dense and not all(user.target is operator.getitem for user in node.users):
        return None
    return (
        node.target if (is_dense or node.target is ops.defer.default) and not node.kwargs else None
    )


def _joined_calls(group: list[Any]) -> tuple[list[Node | None], list[Node | None], str]:
    tensors, grads = ([each for node in group for each in node.args[at]] for at in (0, 1))
    return tensors, grads, ";".join(node.args[2] for node in group)


def _fuse_dense(group: list[Any]) -> None:
    wanted: list[int] = []
    first_results, first_tensor = [], 0
    for node in group:
        first_results.append(len(wanted))
        wanted += [first_tensor + position for position in node.args[3]]
        first_tensor += len(node.args[0])
    fused = add_call(group[0], ops.pool_backward.default, *_joined_calls(group), wanted)
    for node, first in zip(group, first_results, strict=True):
        for user in list(node.users):
            user.args = fused, first + user.args[1]
    erase_unused(group)


def _fuse_deferred(group: list[Node]) -> None:
    fused = add_call(group[0], ops.defer.default, *_joined_calls(group))
    for node in group:
        node.replace_all_uses_with(fused)
    erase_unused(group)
    # The anchor's gradient is always zero, so its sums need no code.
    while sums := [n for n in fused.users if (n.target, n.args) == (aten.add.Tensor, (fused,) * 2)]:
        for node in sums:
            node.replace_all_uses_with(fused)
        erase_unused(sums)
