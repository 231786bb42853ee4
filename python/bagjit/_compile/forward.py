"""Merges the plans of each group of independent lookups into one call."""

import itertools
import operator
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Graph, Node

from bagjit._compile.calls import Call, is_lookup
from bagjit._compile.graphs import add_call, aten, erase_unused, sibling_groups, stretch_around
from bagjit._compile.joins import Join, joins_of
from bagjit._compile.pieces import pieces_of
from bagjit._extension._ops import ops
from bagjit._plan import ABSENT, Array, Block, Input, Plan, encode


def fuse_forward(graph: Graph, with_gradients: bool) -> None:
    """`with_gradients` is for a graph that autograd has yet to see."""
    groups = sibling_groups(
        graph, lambda node: is_lookup(node) or None, lambda node: [Call(node).table]
    )
    for group in groups:
        calls = [Call(node, with_gradients) for node in group]
        stretch = stretch_around(group[0])
        blocks, joins = _arrange(calls, joins_of(calls, stretch))
        with graph.inserting_before(group[0]):
            fused = add_call(group[0], ops.pool.default, *_arguments(blocks, stretch))
            _replace_results(fused, blocks, joins)


def _arrange(calls: list[Call], joins: list[Join]) -> tuple[list[list[Call]], list[Join]]:
    """The calls of each block, and the joins that are a whole block. The longest choose first."""
    block_of: dict[Call, list[Call]] = {}
    kept = []
    for join in sorted(joins, key=lambda join: -len(join.calls)):
        if len(set(join.calls) - block_of.keys()) == len(join.calls):
            block_of.update(dict.fromkeys(join.calls, join.calls))
        if block_of.get(join.calls[0]) == join.calls:
            kept.append(join)
    blocks = (block_of.get(call, [call]) for call in calls)
    return list({block[0]: block for block in blocks}.values()), kept


def _arguments(blocks: list[list[Call]], stretch: Container[Node]) -> tuple[list[Node], str]:
    # Each lookup has a position of its own for what may get a gradient. The last comes first, which
    # is the order in which autograd sums the gradients of a tied table in eager mode.
    calls = sorted(itertools.chain(*blocks), key=lambda call: -call.number)
    pieces = pieces_of(
        (n for call in calls[::-1] for n in call.arrays[:2] if n is not None), stretch
    )
    tensors: list[Node] = []
    shared: dict[Node, int] = {}

    def add(node: Node | None) -> int:
        if node is None:
            return ABSENT
        tensors.append(node)
        return len(tensors) - 1

    def array(node: Node | None) -> Array:
        if node is None:
            return Array()
        whole, *part = pieces[node]
        if whole not in shared:
            shared[whole] = add(whole)
        return Array(shared[whole], *part)

    features, inputs = {}, {}
    for call in calls:
        own = call.feature
        table, layout, row_map = (
            add(call.tensor(at)) for at in (own.table, own.layout, own.row_map)
        )
        features[call] = own._replace(
            table=table, layout=layout, row_map=row_map, number=call.number
        )
    tables = len(tensors)
    for call in calls:
        indices, bags, weights = call.arrays
        inputs[call] = Input(array(indices), array(bags), add(weights), call.input.form)
    planned = tuple(
        Block(
            own[0].dtype,
            tuple(features[c] for c in own),
            tuple(inputs[c] for c in own),
            own[0].keeps_winners,
        )
        for own in blocks
    )
    return tensors, encode(Plan(len(tensors), tables, planned))


def _replace_results(fused: Node, blocks: list[list[Call]], joins: list[Join]) -> None:
    """Each replacement is contiguous and shares no memory with another, like what it replaces."""
    winners = itertools.count(len(blocks))
    replaced: list[Node] = []

    def replace(nodes: list[Node], new: Node) -> None:
        for node in nodes:
            node.replace_all_uses_with(new)
        replaced.extend([*nodes, new])

    def copy(node: Node) -> Node:
        return add_call(fused, aten.clone.default, node, memory_format=torch.contiguous_format)

    joined: dict[Node, list[tuple[Join, Node]]] = {}
    for position, block in enumerate(blocks):
        result = add_call(fused, operator.getitem, fused, position)
        if len(block) == 1:
            replace(block[0].outputs, result)
            if block[0].keeps_winners:
                replace(block[0].winners, add_call(fused, operator.getitem, fused, next(winners)))
            continue
        for number, join in enumerate(join for join in joins if join.calls == block):
            own = result if number == 0 else copy(result)
            if join.shape is not None:
                own = add_call(fused, aten.reshape.default, own, join.shape)
            joined.setdefault(join.cat, []).append((join, own))
        start = 0
        for call in block:
            end = start + call.width
            replace(call.outputs, copy(add_call(fused, aten.slice.Tensor, result, -1, start, end)))
            start = end

    for cat, runs in joined.items():
        inputs: Any = cat.args[0]
        replaced += inputs
        inputs = list(inputs)
        for join, node in sorted(runs, key=lambda run: -run[0].start):
            inputs[join.start : join.start + len(join.calls)] = [node]
        cat.update_arg(0, inputs)
        cat.meta.pop("eager_input_vals", None)
        if len(inputs) == 1:
            replace([cat], inputs[0])
    calls = list(itertools.chain(*blocks))
    erase_unused([*replaced, *(node for call in calls for node in (*call.node.users, call.node))])
