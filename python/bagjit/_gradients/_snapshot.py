"""The copy of a batch that a recorded gradient keeps, and how the operators get it."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from bagjit._extension import _native
from bagjit._operations._lookups import Batch, Feature, Form, Lookups, Part

_new_tuple = tuple.__new__  # a named tuple's own constructor is a call of Python


class Snapshot(Batch):
    @cached_property
    def by_table(self) -> dict[int, list[Batch]]:
        """Each feature as a batch, so that work on one table of many need not read them all."""
        (indices, bags, weights, form, features), grad_output, winners = self
        count = len(grad_output)
        if bags is None:
            bounds = [number * count for number in range(len(features) + 1)]
        else:
            bags = bags.reshape(-1)
            bags = bags.diff() if form == Form.OFFSETS else bags
            bags, form = bags.view(len(features), count), Form.LENGTHS
            bounds = [0, *bags.sum(1).cumsum(0).tolist()]
        apart: dict[int, list[Batch]] = {}
        columns = slice(0, 0)
        for number, feature in enumerate(features):
            span = slice(bounds[number], bounds[number + 1])
            columns = slice(columns.stop, columns.stop + feature.width)
            lookups = Lookups(
                indices[span],
                None if bags is None else bags[number],
                None if weights is None else weights[span],
                form,
                (feature,),
            )
            own_winners = None if winners is None else winners[:, columns]
            batch = Batch(lookups, grad_output[:, columns], own_winners)
            apart.setdefault(feature.table, []).append(batch)
        return apart

    @cached_property
    def table_count(self) -> int:
        return len({feature.table for feature in self.lookups.features})


def snapshot(
    indices: Tensor,
    bags: Tensor | None,
    weights: Tensor | None,
    form: int,
    features: tuple[Feature, ...],
    grad_output: Tensor,
    winners: Tensor | None,
) -> Snapshot:
    """Later changes to the caller's tensors do not reach it. Needs gradients to be off."""
    bags = None if bags is None else _copy(bags)
    weights = None if weights is None else _copy(weights)
    winners = None if winners is None else _copy(winners)
    lookups = _new_tuple(Lookups, (_copy(indices), bags, weights, form, features))
    return _new_tuple(Snapshot, (lookups, _copy(grad_output), winners))


def _copy(tensor: Tensor) -> Tensor:
    copied = _native.copy(tensor)
    return tensor.clone() if copied is None else copied


def own_parts(parts: Sequence[Part]) -> list[Part]:
    """The same gradient, without the features of other tables."""
    own: list[Part] = []
    for batch, table in parts:
        if isinstance(batch, Snapshot) and len(batch.lookups.features) > 1:
            own += [(piece, table) for piece in batch.by_table[table]]
        else:
            own.append((batch, table))
    return own


def encode_tables(
    parts_by_table: Sequence[Sequence[Part]],
) -> tuple[list[Tensor | None], list[int]]:
    """The arrays and layouts of one call. A batch of several tables stays whole if it can."""
    arrays: list[Tensor | None] = []
    layouts: list[int] = []
    whole = None
    for position, parts in enumerate(parts_by_table):
        if not parts:
            continue
        if len(parts) > 1 or len(parts[0][0].lookups.features) > 1:
            if whole is None:
                whole = _whole_batches(parts_by_table)
                for batch, positions in whole[0]:
                    arrays += batch.arrays()
                    layouts += batch.layout(positions)
            if position in whole[1]:
                continue
            parts = _of_one_type(own_parts(parts))
        for ((indices, bags, weights, form, (feature,)), grad_output, winners), _ in parts:
            arrays += indices, bags, weights, winners, grad_output
            layouts += form, 1, position, feature[1], feature[2], feature[3]
    return arrays, layouts


def _whole_batches(
    parts_by_table: Sequence[Sequence[Part]],
) -> tuple[list[tuple[Batch, dict[int, int]]], set[int]]:
    """The batches that can stay whole, with their tables' positions; and all those positions.

    All of their tables are in the call, with the same batches in the same order.
    """
    families: dict[tuple[int, ...], list[int]] = {}
    for position, parts in enumerate(parts_by_table):
        families.setdefault(tuple([id(batch) for batch, _ in parts]), []).append(position)
    batches, covered = [], set()
    for members in families.values():
        found = [
            (batch, {parts_by_table[member][number][1]: member for member in members})
            for number, (batch, _) in enumerate(parts_by_table[members[0]])
        ]
        if len({batch.grad_output.dtype for batch, _ in found}) == 1 and all(
            isinstance(batch, Snapshot)
            and len(batch.lookups.features) > 1
            and batch.table_count == len(positions) == len(members)
            for batch, positions in found
        ):
            batches += found
            covered.update(members)
    return batches, covered


def _of_one_type(parts: list[Part]) -> list[Part]:
    """The library wants one type for all the gradients of a table."""
    if len({batch.grad_output.dtype for batch, _ in parts}) == 1:
        return parts
    return [(Batch(b.lookups, b.grad_output.to(torch.float32), b.winners), t) for b, t in parts]
