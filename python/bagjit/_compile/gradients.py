"""The gradients of many calls' tables, with one native call for each kind of gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._gradients._holders import wants_record
from bagjit._operations._gradient_kinds import table_gradients
from bagjit._operations._lookups import Batch, Lookups, features_of

_ARRAYS = 5  # of a batch
_CODES = 4  # of a feature


def split_layouts(layouts: Sequence[Any]) -> list[list[Any]]:
    """Each batch's layout: its form, its number of features, and their codes."""
    apart, start = [], 0
    while start < len(layouts):
        end = start + 2 + _CODES * layouts[start + 1]
        apart.append(list(layouts[start:end]))
        start = end
    return apart


def tables_in(layout: Sequence[int]) -> Sequence[int]:
    return layout[2::_CODES]


def renumbered(layout: Sequence[Any], positions: dict[int, int]) -> list[Any]:
    """Leaves out the tables that `positions` lacks."""
    result = list(layout)
    result[2::_CODES] = [positions.get(table, -1) for table in tables_in(layout)]
    return result


def gradients_of(
    tables: Sequence[Any],
    sparse: Sequence[bool],
    arrays: Sequence[Any],
    layouts: Sequence[int],
    by_freq: bool,
) -> list[Tensor | None]:
    """A position among `tables` belongs to one batch, and holds None if it needs no gradient."""
    gradients: list[Tensor | None] = [None] * len(tables)
    # By kind: the tables' positions, and the arrays and layouts of the call.
    calls: dict[tuple[torch.dtype, bool], tuple[list[int], list[Any], list[int]]] = {}
    for number, layout in enumerate(split_layouts(layouts)):
        own_arrays = arrays[_ARRAYS * number : _ARRAYS * (number + 1)]
        position = layout[2]
        if layout[1] == 1 and tables[position] is not None and not wants_record(tables[position]):
            kind = tables[position].dtype, sparse[position]
            members, call_arrays, call_layouts = calls.setdefault(kind, ([], [], []))
            layout[2] = len(members)
            members.append(position)
            call_arrays += own_arrays
            call_layouts += layout
            continue
        # A record computes nothing yet, and a collection's tables already share a call.
        own = [p for p in dict.fromkeys(tables_in(layout)) if tables[p] is not None]
        layout = renumbered(layout, {p: place for place, p in enumerate(own)})
        indices, bags, weights, winners, grad_output = own_arrays
        lookups = Lookups(indices, bags, weights, layout[0], features_of(layout[2:]))
        found = table_gradients(
            [tables[p] for p in own],
            Batch(lookups, grad_output, winners),
            [True] * len(own),
            [sparse[p] for p in own],
            by_freq,
        )
        for position, gradient in zip(own, found, strict=True):
            gradients[position] = gradient

    for (dtype, is_sparse), (members, *call) in calls.items():
        shapes = [tables[position].shape for position in members]
        arguments = *call, [size for shape in shapes for size in shape], dtype, by_freq
        if is_sparse:
            found = list(map(_coalesced, shapes, *ops.sparse_gradients.default(*arguments)))
        else:
            found = ops.dense_gradients.default(*arguments)
        for position, gradient in zip(members, found, strict=True):
            gradients[position] = gradient
    return gradients


def _coalesced(shape: torch.Size, rows: Tensor, values: Tensor, count: int) -> Tensor:
    rows, values = rows.resize_(1, count), values.resize_(count, shape[1])  # cheaper than views
    return torch.sparse_coo_tensor(rows, values, shape, check_invariants=False, is_coalesced=True)
