"""The gradients of many calls' tables, with one native call for each kind of gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bagjit._extension._ops import ops
from bagjit._gradients._holders import wants_record
from bagjit._operations._gradient_kinds import table_gradients
from bagjit._operations._lookups import Batch, Feature, Lookups, features_of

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


@functools.lru_cache(maxsize=256)
def _parsed(layouts: tuple[int, ...]) -> list[tuple[list[int], list[int], tuple[Feature, ...]]]:
    """Each batch's layout, its tables' positions, and its features, which count those tables."""
    batches = []
    for layout in split_layouts(layouts):
        positions = list(dict.fromkeys(tables_in(layout)))
        own = renumbered(layout, {position: place for place, position in enumerate(positions)})
        batches.append((layout, positions, features_of(own[2:])))
    return batches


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
    for number, (layout, positions, features) in enumerate(_parsed(tuple(map(int, layouts)))):
        own_arrays = arrays[_ARRAYS * number : _ARRAYS * (number + 1)]
        position = positions[0]
        table, is_alone = tables[position], layout[1] == 1
        if is_alone and table is not None and not wants_record(table):
            members, call_arrays, call_layouts = calls.setdefault(
                (table.dtype, sparse[position]), ([], [], [])
            )
            call_arrays += own_arrays
            call_layouts += *layout[:2], len(members), *layout[3:]
            members.append(position)
            continue
        # A record computes nothing yet, and a collection's tables already share a call.
        indices, bags, weights, winners, grad_output = own_arrays
        own = [tables[position] for position in positions]
        found = table_gradients(
            own,
            Batch(Lookups(indices, bags, weights, layout[0], features), grad_output, winners),
            [table is not None for table in own],
            [sparse[position] for position in positions],
            by_freq,
        )
        for position, gradient in zip(positions, found, strict=True):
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
