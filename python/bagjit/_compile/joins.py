"""Finds lookups that a graph concatenates or stacks, and which can write that result directly."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from bagjit._compile.calls import Call
from bagjit._compile.graphs import add_call, aten, value

_CATS = aten.cat.default, aten.concat.default, aten.concatenate.default
# These keep the order of the elements.
_RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten.flatten.using_ints,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)


class Join(NamedTuple):
    """Neighbours among the inputs of `cat`, from `start` on, that are rows side by side."""

    cat: Node
    start: int
    calls: list[Call]
    shape: list[int] | None  # of them all, with -1 for a symbol; None if it is the block's own


def joins_of(calls: list[Call], stretch: Iterable[Node]) -> list[Join]:
    """Turns stacks of the calls' results into concatenations. `stretch` is where to look."""
    by_output = {output: call for call in calls if call.kind() for output in call.outputs}

    def call_behind(node: Any) -> Call | None:
        while node.target in _RESHAPES:
            node = node.args[0]
        return by_output.get(node)

    joins: list[Join] = []
    for node in stretch:
        inputs: Any = node.args and node.args[0]
        if node.target is aten.stack.default and sum(bool(call_behind(n)) for n in inputs) > 1:
            node = _as_cat(node)
            inputs = node.args[0]
        if node.target in _CATS:
            joins += _joins_in(node, list(map(call_behind, inputs)))
    return joins


def _dim_of(cat: Any) -> int:
    dim: int = cat.args[1] if len(cat.args) > 1 else cat.kwargs.get("dim", 0)
    return dim % int(value(cat).ndim)


def _as_cat(stack: Any) -> Node:
    dim = _dim_of(stack)
    with stack.graph.inserting_before(stack):
        inputs = [add_call(stack, aten.unsqueeze.default, node, dim) for node in stack.args[0]]
    stack.target, stack.args, stack.kwargs = aten.cat.default, (inputs, dim), {}
    return stack  # type: ignore[no-any-return]


def _joins_in(cat: Any, calls: list[Any]) -> Iterator[Join]:
    dim, whole = _dim_of(cat), value(cat).shape
    shapes = [value(node).shape for node in cat.args[0]]

    def kind_at(position: int) -> object:
        call, row = calls[position], shapes[position][dim:]
        if call is None or len(shapes[position]) != len(whole):
            return None
        is_row = all(isinstance(n, int) for n in row) and math.prod(row) == call.width
        return call.kind() if is_row else None

    for kind, run in itertools.groupby(range(len(calls)), kind_at):
        positions = list(run)
        if kind is None or len(positions) == 1:
            continue
        own = [calls[position] for position in positions]
        shape = [size if isinstance(size, int) else -1 for size in shapes[positions[0]]]
        shape[dim] = sum(shapes[position][dim] for position in positions)
        if dim == len(whole) - 1 and all(cat.args[0][p] in calls[p].outputs for p in positions):
            yield Join(cat, positions[0], own, None)
        elif shape.count(-1) <= 1 and 0 not in shape:
            yield Join(cat, positions[0], own, shape)
