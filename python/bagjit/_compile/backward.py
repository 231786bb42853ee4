"""Makes one call of a backward graph's dense gradients, and one of those that it defers."""

import operator
from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from bagjit._compile.gradients import renumbered, split_layouts, tables_in
from bagjit._compile.graphs import add_call, aten, erase_unused, sibling_groups
from bagjit._extension._ops import ops


def fuse_backward(graph: Graph) -> None:
    """A tied table keeps a gradient for each lookup, so that they are summed as in eager mode."""
    for group in sibling_groups(graph, _kind_of):
        if len(group) > 1:
            with graph.inserting_before(group[0]):
                (_fuse_deferred if group[0].target is ops.defer.default else _fuse_dense)(group)


def _kind_of(node: Node) -> Hashable | None:
    is_dense = node.target is ops.dense_gradients.default
    if is_dense and not all(user.target is operator.getitem for user in node.users):
        return None
    if (is_dense or node.target is ops.defer.default) and not node.kwargs:
        return node.target, *node.args[3:]
    return None


def _joined_arguments(group: list[Any], per_table: int) -> tuple[list[Any], list[Any], list[Any]]:
    """The arrays, the layouts, and the list that has `per_table` integers for each table."""
    arrays, layouts = [], []
    tables: list[Any] = []
    for node in group:
        arrays += node.args[0]
        for layout in split_layouts(node.args[1]):
            first = len(tables) // per_table
            layouts += renumbered(layout, {t: first + t for t in tables_in(layout) if t >= 0})
        tables += node.args[2]
    return arrays, layouts, tables


def _fuse_dense(group: list[Any]) -> None:
    arguments = *_joined_arguments(group, 2), *group[0].args[3:]
    fused = add_call(group[0], ops.dense_gradients.default, *arguments)
    first = 0
    for node in group:
        for user in list(node.users):
            user.args = fused, first + user.args[1]
        first += len(node.args[2]) // 2
    erase_unused(group)


def _fuse_deferred(group: list[Any]) -> None:
    arguments = *_joined_arguments(group, 1), *group[0].args[3:]
    fused = add_call(group[0], ops.defer_many.default, *arguments)
    for node in group:
        node.replace_all_uses_with(fused)
    erase_unused(group)
    # The anchor's gradient is always zero, so its sums need no code.
    while sums := [n for n in fused.users if (n.target, n.args) == (aten.add.Tensor, (fused,) * 2)]:
        for node in sums:
            node.replace_all_uses_with(fused)
        erase_unused(sums)
