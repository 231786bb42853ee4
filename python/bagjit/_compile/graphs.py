"""Finds the calls of a graph that can run together, and edits the graph around them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from bagjit._pytorch._torch_private import may_write

aten = torch.ops.aten

_ALIASES = aten.alias.default, aten.detach.default
# Which module and line a node comes from.
_ORIGIN = "stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack", "custom"


def value(node: Node) -> Any:
    """The fake tensor that stands for the node's result."""
    return node.meta["val"]


def add_call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's point of insertion."""
    node = origin.graph.call_function(target, args, kwargs)
    node.meta.update({key: origin.meta[key] for key in _ORIGIN if key in origin.meta})
    node.meta["val"] = target(*map_arg(args, value), **kwargs)
    return node


def erase_unused(nodes: Iterable[Node]) -> None:
    """Also what only they used."""
    waiting, erased = list(nodes), set()
    while waiting:
        node = waiting.pop()
        if node.op == "call_function" and not (node.users or node in erased or node.is_impure()):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)


def writes(node: Node) -> bool:
    return node.op == "call_function" and may_write(node.target)


def stretch_around(node: Node) -> dict[Node, None]:
    """The nodes, in order, between the write before this one and the write after it."""
    while node.prev.op != "root" and not writes(node.prev):
        node = node.prev
    stretch: dict[Node, None] = {}
    while node.op != "root" and not writes(node):
        stretch[node] = None
        node = node.next
    return stretch


def sibling_groups(
    graph: Graph,
    kind_of: Callable[[Node], Hashable | None],
    tables_of: Callable[[Node], Iterable[Node]] = lambda node: (),
) -> Iterator[list[Node]]:
    """Calls of one kind, of which none needs another's result. Other nodes have the kind None.

    When a group is yielded, all its inputs come before its first call, and the caller replaces it.
    """
    kinds = {node: kind for node in graph.nodes if (kind := kind_of(node)) is not None}
    while kinds:
        first = next(node for node in graph.nodes if node in kinds)
        group = _siblings_of(first, kinds, tables_of)
        for node in group:
            del kinds[node]
        _hoist_inputs(group)
        yield group


def _siblings_of(
    first: Node, kinds: dict[Node, Hashable], tables_of: Callable[[Node], Iterable[Node]]
) -> list[Node]:
    group, tables = [first], set(map(_unaliased, tables_of(first)))
    stays = {first}  # after the group's call
    node = first.next
    while node.op != "root" and not writes(node):
        inputs = node.all_input_nodes
        if not stays.isdisjoint(inputs) or node.is_impure():
            stays.add(node)
        elif kinds.get(node) == kinds[first]:
            group.append(node)
            stays.add(node)
            tables.update(map(_unaliased, tables_of(node)))
        elif node.target not in _ALIASES and not tables.isdisjoint(map(_unaliased, inputs)):
            # It may stand for a change in place. Ahead of the call, that would copy the table.
            stays.add(node)
        node = node.next
    return group


def _unaliased(node: Any) -> Any:
    while node.target in _ALIASES:
        node = node.args[0]
    return node


def _hoist_inputs(group: list[Node]) -> None:
    needed, hoisted = set(group), []
    node = group[-1]
    while node is not group[0]:
        if node in needed:
            needed.update(node.all_input_nodes)
            hoisted.append(node)
        node = node.prev
    members = set(group)
    for node in reversed(hoisted):
        if node not in members:
            group[0].prepend(node)
