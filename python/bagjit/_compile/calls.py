"""Reads a graph's call of `bagjit::pool`."""

import operator
from collections.abc import Hashable
from typing import cast

from torch.fx import Node

from bagjit._compile.graphs import value
from bagjit._extension._ops import ops
from bagjit._plan import ABSENT, NO_POOLING, decode


def is_lookup(node: Node) -> bool:
    """Whether it pools one feature. A collection's call is already one for all its tables."""
    if node.target is not ops.pool.default or node.kwargs:
        return False
    plan = decode(cast(str, node.args[1]))
    block, *others = plan.blocks
    is_alone = not others and len(block.features) == 1 and block.features[0].number == ABSENT
    is_alone = is_alone and not block.choices and not plan.scores
    return is_alone and all(user.target is operator.getitem for user in node.users)


class Call:
    """`with_gradients` is for a graph that autograd has yet to see."""

    def __init__(self, node: Node, with_gradients: bool = False) -> None:
        self.node, self._tensors = node, cast(list[Node], node.args[0])
        (block,) = decode(cast(str, node.args[1])).blocks
        (self.feature,), (self.input,) = block.features, block.inputs
        self.table = self._tensors[self.feature.table]
        self.dtype, self.width = value(node)[0].dtype, value(node)[0].shape[-1]
        needs_winners = with_gradients or any(user.users for user in self.winners)
        self.keeps_winners = block.keeps_winners and block.has_max and needs_winners
        # Tracing names the calls pool, pool_1 and so on, and later passes may reorder them.
        suffix = node.name.rpartition("_")[2]
        self.number = int(suffix) if suffix.isdigit() else 0

    def tensor(self, position: int) -> Node | None:
        return None if position == ABSENT else self._tensors[position]

    @property
    def arrays(self) -> list[Node | None]:
        """Its indices, bags and sample weights."""
        indices, bags, weights, _ = self.input
        return [self.tensor(at) for at in (indices.tensor, bags.tensor, weights)]

    @property
    def outputs(self) -> list[Node]:
        return [user for user in self.node.users if user.args[1] == 0]

    @property
    def winners(self) -> list[Node]:
        return [user for user in self.node.users if user.args[1] == 1]

    def kind(self) -> Hashable | None:
        """What lookups that write into one result must share. None needs a result of its own."""
        strides, shape = value(self.table).stride(), value(self.table).shape
        sizes = *strides, shape[1], self.width
        if self.keeps_winners or not all(isinstance(size, int) for size in sizes):
            return None
        if strides[1] != 1 or not 0 < shape[1] <= strides[0]:
            return None
        indices, bags, weights = self.arrays
        arrays = indices, bags or indices, weights
        types = [None if array is None else value(array).dtype for array in arrays]
        rows = str(value(self.node)[0].shape[:-1])  # comparing symbols would add a guard
        return self.dtype, rows, self.feature.pooling == NO_POOLING, *types
