"""Checks a collection's input, and brings it into the flat layout that the operators take.

No shape here depends on a tensor's values, so every capture can hold these steps. Lookups are left
out by moving them past the last offset, where they belong to no bag.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as pytorch

from bagjit._plan import SUM, Feature, Form, Lookups, count_of_bags
from bagjit._pytorch._arguments import check_sample_weights, require_integers, require_tensor
from bagjit._pytorch._handback import can_run
from bagjit.nn._shared import flat_choices, joined_choices, largest, place

# A call's arguments in this order, in any layout, as the caller gave them.
ARGUMENTS = "indices", "offsets", "lengths", "per_sample_weights", "shared"
Given = Sequence[Any]
NO_LIMIT = 2**62


class Flat(NamedTuple):
    indices: Tensor
    offsets: Tensor | None = None
    lengths: Tensor | None = None
    weights: Tensor | None = None
    choices: Tensor | None = None  # [F, N]. Empty bags then give all features equally many


def lookups_of(flat: Flat, features: tuple[Feature, ...]) -> Lookups:
    bags = bags_of(flat, len(features))
    if flat.weights is not None:
        require_tensor("per_sample_weights", flat.weights)
        poolings = [feature.pooling for feature in features]
        check_sample_weights(flat.weights, flat.indices, SUM if SUM in poolings else poolings[0])
    form = Form.LENGTHS if flat.offsets is None else Form.OFFSETS
    return Lookups(flat.indices, bags, flat.weights, form, features)


def flattened(given: Given, poolings: Sequence[int], last_offsets: Sequence[bool]) -> Flat:
    """`poolings` and `last_offsets` have an entry for each feature."""
    indices, offsets, lengths, weights, shared = given
    if isinstance(indices, list | tuple):
        return _joined(given, poolings, last_offsets)
    require_tensor("indices", indices)
    require_tensor("per_sample_weights", weights, True)
    count = len(poolings)
    choices = None if shared is None else flat_choices(shared, count)
    if offsets is not None or lengths is not None or indices.ndim != 2:
        return Flat(indices, offsets, lengths, weights, choices)
    if indices.shape[1] != count:
        raise ValueError(
            f"indices has shape {list(indices.shape)}: must be [B, {count}] for {count} features"
        )
    if weights is not None:
        check_sample_weights(weights, indices, SUM)
        weights = weights.t().reshape(-1)
    flat = indices.t().reshape(-1)
    return Flat(flat, bounds_of(flat, None, Form.FIXED), None, weights, choices)


def without_bad_indices(flat: Flat, rows: Sequence[int], skipped: Tensor | None) -> Flat:
    """`rows` has an entry for each feature. Adds the number that it leaves out to `skipped`."""
    indices, offsets, _, weights, choices = flat
    bags = bags_of(flat, len(rows))
    require_integers(indices, bags)
    if weights is not None:
        check_sample_weights(weights, indices, SUM)
    offsets = bounds_of(indices, bags, Form.LENGTHS if offsets is None else Form.OFFSETS)
    count, device = indices.shape[0], indices.device
    bounds = offsets.clamp(min=0).minimum(offsets.new_full((), count))

    # Each lookup's feature is the number of features that end at it or before.
    samples = (offsets.shape[0] - 1) // len(rows)
    ends = bounds[torch.arange(1, len(rows) + 1, device=device) * samples]
    owners = bounds.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]
    limits = torch.tensor([*rows, NO_LIMIT], device=device)[owners]
    bad = (owners < len(rows)) & (limits != NO_LIMIT) & ((indices < 0) | (indices >= limits))

    # Faulty offsets stay as they are, for the operator to refuse.
    sound = (offsets[0] == 0) & (offsets[-1] <= count) & (offsets[1:] >= offsets[:-1]).all()
    bad = bad & sound
    before = pytorch.pad(bad.long().cumsum(0), (1, 0))
    if skipped is not None:
        skipped.add_(before[-1])
    indices, weights = _moved_to_the_end(bad, indices, weights)
    return Flat(indices, offsets - before[bounds], None, weights, choices)


def bags_of(flat: Flat, features: int) -> Tensor:
    indices, offsets, lengths, *_ = flat
    bags = lengths if offsets is None else offsets
    if bags is None or (offsets is not None and lengths is not None):
        raise ValueError("give either offsets or lengths")
    name, extra = ("lengths", 0) if offsets is None else ("offsets", 1)
    if not isinstance(bags, Tensor):
        raise TypeError(f"{name} is a {type(bags).__name__}: must be a tensor, as indices is")
    if indices.ndim != 1 or bags.ndim != 1:
        raise ValueError(f"indices and {name} must have 1 dimension each")
    count = bags.shape[0]
    if count < extra or (count - extra) % features != 0:
        raise ValueError(
            f"{name} has {count} elements: must have {features} * B + {extra} "
            f"for {features} features of B bags"
        )
    return bags


def _joined(given: Given, poolings: Sequence[int], last_offsets: Sequence[bool]) -> Flat:
    require_lists(given, len(poolings))
    indices, offsets, lengths, weights, shared = given
    name, bags = (
        "offsets" if lengths is None else "lengths",
        offsets or lengths or [None] * len(indices),
    )
    forms = [
        Form.LENGTHS if lengths is not None else Form.OFFSETS if last else Form.STARTS
        for last in last_offsets
    ]
    counts = _counts_of_bags(indices, name, bags, forms, are_equal=shared is None)
    pieces = [own if own.ndim == 1 else own.reshape(-1) for own in indices]
    flat, flat_weights = torch.cat(pieces), _joined_weights(weights or (), indices, poolings)
    if shared is None and all(
        b is None and i.ndim == 1 for b, i in zip(bags, indices, strict=True)
    ):
        return Flat(flat, bounds_of(flat, None, Form.FIXED), None, flat_weights)

    each, choices = [bounds_of(*own) for own in zip(indices, bags, forms, strict=True)], None
    if shared is not None:
        choices = joined_choices(shared, counts, each[0])
        steps = torch.arange(largest(counts) + 1, device=flat.device)
        each = [own[steps.clamp(max=count)] for own, count in zip(each, counts, strict=True)]
    bounds = torch.stack(each)
    sizes = torch.stack([bounds.new_full((), piece.shape[0]) for piece in pieces])
    ends, lengths = bounds[:, -1], bounds[:, 1:] - bounds[:, :-1]
    sound = (bounds[:, 0] == 0) & (ends <= sizes) & (lengths >= 0).all(1)
    is_eager = can_run(bounds) and not torch.compiler.is_compiling()
    if is_eager and not sound.all():
        position = sound.tolist().index(False)
        at = place(position, len(indices))
        raise RuntimeError(
            f"{name}{at}: its bags must start at 0, never run backwards, and end within "
            f"the {sizes[position]} of indices{at}"
        )
    may_have_more = any(
        b is not None and f != Form.STARTS for b, f in zip(bags, forms, strict=True)
    )
    if may_have_more and not (is_eager and ends.equal(sizes)):
        places = [torch.arange(piece.shape[0], device=flat.device) for piece in pieces]
        outside = torch.cat([own >= ends[position] for position, own in enumerate(places)])
        flat, flat_weights = _moved_to_the_end(outside, flat, flat_weights)
    # A captured graph cannot raise, so it hands the operator a length to refuse.
    lengths = lengths.masked_fill(~sound[:, None], -1).reshape(-1)
    return Flat(flat, None, lengths, flat_weights, choices)


def require_lists(given: Given, features: int) -> None:
    if given[1] is not None and given[2] is not None:
        raise ValueError("give either offsets or lengths")
    for name, own in zip(ARGUMENTS, given, strict=True):
        if own is not None and not isinstance(own, list | tuple):
            kind = type(own).__name__
            raise TypeError(f"{name} is a {kind}: must be a list or tuple, as indices is")
        if own is not None and len(own) != features:
            raise ValueError(f"{name} has {len(own)} entries: must have {features}, one a feature")


def _counts_of_bags(
    indices: Sequence[Tensor],
    name: str,
    bags: Sequence[Tensor | None],
    forms: Sequence[int],
    are_equal: bool,
) -> list[int]:
    counts: list[int] = []
    for position, (own, own_bags, form) in enumerate(zip(indices, bags, forms, strict=True)):
        at = place(position, len(indices))
        require_tensor(f"indices{at}", own)
        require_tensor(f"{name}{at}", own_bags, True)
        if not isinstance(own, Tensor) or own.is_nested:
            raise TypeError(f"indices{at}: must be a tensor that is not nested")
        require_integers(own, own_bags)
        if not (own.ndim in (1, 2) if own_bags is None else own.ndim == own_bags.ndim == 1):
            raise ValueError(
                f"indices{at} has {own.ndim} dimensions: must have 1 or 2, or 1 with "
                f"{name}{at} of 1"
            )
        samples = count_of_bags(own, own_bags, form)
        counts.append(samples)
        if (are_equal and samples != counts[0]) or samples < 0:
            raise ValueError(
                f"feature {position} has {samples} bags: must have {counts[0]}, as feature 0 has"
            )
    return counts


def bounds_of(indices: Tensor, bags: Tensor | None, form: int) -> Tensor:
    """One feature's B + 1 offsets, in int64."""
    if bags is None:
        steps = torch.arange(indices.shape[0] + 1, device=indices.device)
        return steps if indices.ndim == 1 else steps * indices.shape[1]
    if form == Form.LENGTHS:
        return pytorch.pad(bags.cumsum(0), (1, 0))
    bags = bags.long()
    return (
        bags if form == Form.OFFSETS else torch.cat([bags, bags.new_full((1,), indices.shape[0])])
    )


def _joined_weights(
    weights: Sequence[Tensor | None], indices: Sequence[Tensor], poolings: Sequence[int]
) -> Tensor | None:
    given = [own for own in weights if own is not None]
    if not given:
        return None
    for position, own in enumerate(weights):
        require_tensor(f"per_sample_weights{place(position, len(weights))}", own, True)
    pieces = []
    for own, own_indices, pooling in zip(weights, indices, poolings, strict=True):
        if own is None:
            own = torch.ones_like(own_indices, dtype=given[0].dtype)
        else:
            check_sample_weights(own, own_indices, pooling)
        pieces.append(own.reshape(-1))
    return torch.cat(pieces)


def _moved_to_the_end(
    chosen: Tensor, indices: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The others keep their order."""
    count = indices.shape[0]
    moved = chosen.long().cumsum(0)
    places = torch.where(chosen, count - moved, torch.arange(count, device=chosen.device) - moved)
    if weights is not None:
        weights = torch.zeros_like(weights).scatter(0, places, weights)
    return torch.zeros_like(indices).scatter(0, places, indices), weights
