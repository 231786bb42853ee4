"""The asking side of one feature: which rank serves which lookups, and joining their replies."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bagjit.distributed._plan import Layout

_ROW_BITS = 32  # row numbers are below 2**32
_NO_ROW = 2**_ROW_BITS - 1  # a winner of -1, read as unsigned


class Bags(NamedTuple):
    indices: Tensor
    lengths: Tensor
    weights: Tensor | None = None


class Route(NamedTuple):
    """The lookups of one feature that one rank serves."""

    request: Bags  # with the rows numbered from the shard's first
    bags: Tensor | slice  # the bags of the batch that it has lookups of
    positions: Tensor | slice  # where in the feature those lookups are


def route(bags: Bags, layout: Layout, own_rank: int, drop: int | None) -> dict[int, Route]:
    """Splits bags by the rank that holds each row, in order, leaving out lookups of row `drop`.

    A shard hears nothing of a bag that has no row in it, so that a short bag costs the same on any
    number of ranks.
    """
    if not layout.split:
        rank = own_rank if layout.replicated else layout.ranks[0]
        return {rank: Route(bags, slice(None), slice(None))}
    shards = len(layout.ranks)
    # Narrow keys sort several times faster.
    shard = (bags.indices // layout.block).to(torch.uint8 if shards < 256 else torch.int32)
    if drop is not None:
        shard.masked_fill_(bags.indices == drop, shards)
    by_shard = shard.argsort(stable=True).split(shard.bincount(minlength=shards + 1).tolist())
    bag_of_lookup = torch.repeat_interleave(bags.lengths)
    routes = {}
    for rank, positions in zip(layout.ranks, by_shard, strict=False):
        kept, lengths = bag_of_lookup[positions].unique_consecutive(return_counts=True)
        indices = bags.indices[positions] - layout.rows_of(rank).start
        weights = None if bags.weights is None else bags.weights[positions]
        routes[rank] = Route(Bags(indices, lengths.int(), weights), kept, positions)
    return routes


def divisors(bags: Bags, padding_idx: int | None) -> Tensor:
    """What the mean divides each bag by."""
    counts = bags.lengths
    if padding_idx is not None:
        padded = torch.repeat_interleave(bags.lengths)[bags.indices == padding_idx]
        counts = counts - padded.bincount(minlength=len(counts))
    return counts.clamp(min=1).int()


def join_sums(routes: dict[int, Route], partials: Sequence[Tensor], batch_size: int) -> Tensor:
    """Adds the shards' partial sums, in the order of their rows."""
    total = partials[0].new_zeros(batch_size, partials[0].shape[1])
    for each, partial in zip(routes.values(), partials, strict=True):
        if len(partial) == batch_size:
            total += partial
        else:
            total[each.bags] += partial
    return total


def join_maxima(
    bags: Bags, layout: Layout, routes: dict[int, Route], replies: Sequence[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The greatest of the shards' (maxima, winners), and the rank that each element came from."""
    best = replies[0][0].new_zeros(len(bags.lengths), replies[0][0].shape[1])
    best_row = torch.full(best.shape, -1)
    bag_numbers = torch.arange(len(best))
    keys, positions = (
        (torch.repeat_interleave(bags.lengths).long() << _ROW_BITS) + bags.indices
    ).sort(stable=True)

    def first_position(bag: Tensor, row: Tensor) -> Tensor:
        return positions[torch.searchsorted(keys, (bag << _ROW_BITS) + row)]

    for (rank, each), (value, winners) in zip(routes.items(), replies, strict=True):
        held, held_row = best[each.bags], best_row[each.bags]
        row = winners.long() & _NO_ROW
        offered = row != _NO_ROW
        row += layout.rows_of(rank).start
        wins = offered & ((held_row < 0) | (value > held) | (value.isnan() & ~held.isnan()))
        tied = offered & (held_row >= 0) & ((value == held) | (value.isnan() & held.isnan()))
        bag = bag_numbers[each.bags][tied.nonzero()[:, 0]]
        wins[tied] = first_position(bag, row[tied]) < first_position(bag, held_row[tied])
        best[each.bags] = value.where(wins, held)
        best_row[each.bags] = row.where(wins, held_row)
    return best, torch.tensor(layout.ranks)[best_row.clamp(min=0) // layout.block]
