"""Reads a graph's call of `bagjit::pool`."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from bagjit._compile.graphs import value
from bagjit._extension._ops import ops
from bagjit._operations._gradient_kinds import SPARSE
from bagjit._operations._lookups import MAX, NO_PADDING, NO_POOLING, SUM, UNPACKED, Feature


def is_lookup(node: Node) -> bool:
    """Whether it pools one feature. A collection's call is already one for all its tables."""
    if node.target is not ops.pool.default or node.kwargs:
        return False
    codes: Any = node.args[5]
    if len(codes) != len(Feature._fields) or not all(isinstance(code, int) for code in codes[:3]):
        return False
    if codes[2] < NO_PADDING:  # see `read_padding`
        return False
    if not all(user.target is operator.getitem for user in node.users):
        return False
    packing: Any = node.args[6]
    keeps_winners = node.args[9] and codes[1] == MAX
    if not all(isinstance(code, int) for code in packing):
        return False
    if codes[1] == SUM and packing and packing[2 * codes[0]] >> 8 & 15 == NO_POOLING:
        return False  # a collection's QuantizedEmbedding, which sums whole values
    return bool(keeps_winners or not any(user.users for user in _results(node, 1)))


def _results(node: Node, position: int) -> list[Node]:
    return [user for user in node.users if user.args[1] == position]


@dataclass(eq=False)
class Call:
    node: Node
    table: Node
    row_map: Node | None
    layout: Node | None
    packing: tuple[int, int]
    indices: Node
    bags: Node | None
    sample_weights: Node | None
    form: int
    feature: Feature
    dtype: torch.dtype
    keeps_winners: bool
    sparse: bool
    by_freq: bool

    @staticmethod
    def of(node: Node, with_gradients: bool = False) -> "Call":
        arguments: Any = node.args
        tables, indices, bags, weights, form, codes, packing, companions, dtype = arguments[:9]
        keeps_winners, routes, by_freq = arguments[9:12]
        feature = Feature(*codes)
        at = feature.table
        is_packed = packing and packing[2 * at] != UNPACKED
        row_map, layout = companions[2 * at : 2 * at + 2] if is_packed else (None, None)
        needs_winners = with_gradients or any(user.users for user in _results(node, 1))
        return Call(
            node,
            tables[at],
            row_map,
            layout,
            (packing[2 * at], packing[2 * at + 1]) if packing else (UNPACKED, 0),
            indices,
            bags,
            weights if feature.pooling == SUM else None,
            form,
            feature._replace(width=value(node)[0].shape[-1]),
            dtype,
            keeps_winners and needs_winners and feature.pooling == MAX,
            routes[at] == SPARSE,
            by_freq,
        )

    @property
    def number(self) -> int:
        """Tracing names the calls pool, pool_1 and so on, and later passes may reorder them."""
        suffix = self.node.name.rpartition("_")[2]
        return int(suffix) if suffix.isdigit() else 0

    @property
    def outputs(self) -> list[Node]:
        return _results(self.node, 0)

    @property
    def winners(self) -> list[Node]:
        return _results(self.node, 1)

    def kind(self) -> Hashable | None:
        """What lookups that write into one result must share. None needs a result of its own."""
        strides, shape = value(self.table).stride(), value(self.table).shape
        sizes = *strides, shape[1], self.feature.width
        if self.keeps_winners or not all(isinstance(size, int) for size in sizes):
            return None
        if strides[1] != 1 or not 0 < shape[1] <= strides[0]:
            return None
        arrays = self.indices, self.bags or self.indices, self.sample_weights
        types = [None if array is None else value(array).dtype for array in arrays]
        rows = str(value(self.node)[0].shape[:-1])  # comparing symbols would add a guard
        return self.dtype, rows, self.feature.pooling == NO_POOLING, *types
