"""`max_norm`, and the checks that come before it, so that bad input changes no table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._extension._ops import library, ops
from bagjit._operations._pool import run
from bagjit._plan import NO_POOLING, SUM, Feature, Lookups, call_of
from bagjit._pytorch._arguments import BadIndexError


def check_lookups(rows: Sequence[int], lookups: Lookups, choices: Tensor | None = None) -> Tensor:
    """Raises what `pool` would over tables of these rows. The stand-ins take no memory.

    Returns zeros, for `after_checks`.
    """
    zero = torch.zeros(1, 1, dtype=torch.float32, device="cpu")
    pooling = NO_POOLING if lookups.features[0].pooling == NO_POOLING else SUM
    features = tuple(Feature(f.table, pooling, translated=f.translated) for f in lookups.features)
    stand_ins = [zero.expand(count, 1) for count in rows]
    weights = None if lookups.sample_weights is None else lookups.sample_weights.detach()
    narrow = lookups._replace(sample_weights=weights, features=features)
    return run(*call_of(stand_ins, narrow, torch.float32, choices=choices))[0]


def check_bags(lookups: Lookups, choices: Tensor | None) -> Tensor:
    """Raises for a bad offset or choice, before any table changes."""
    any_rows = lookups._replace(indices=torch.zeros_like(lookups.indices))
    return check_lookups([1] * (1 + max(f.table for f in lookups.features)), any_rows, choices)


def after_checks(integers: Tensor, checks: Sequence[Tensor]) -> Tensor:
    """The same integers. A compiler drops a check that nothing uses, so here they wait for each."""
    if torch.compiler.is_compiling():
        for zeros in checks:
            integers = integers + zeros.sum().to(integers.dtype)
    return integers


def renorm(
    table: Tensor, indices: Tensor, bags: Tensor | None, form: int, max_norm: float, p: float
) -> None:
    """Shrinks, in place, the rows that are looked up and whose p-norm is above `max_norm`."""
    try:
        ops.renorm_.default(table.detach(), indices, bags, form, max_norm, p)
    except IndexError as error:
        raise BadIndexError(*error.args) from None
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)


def _renorm_negated(table: Tensor, indices: Tensor, bags: Tensor | None, *settings: object) -> None:
    """PyTorch's own kernel for such tensors corrupts the heap if an operator returns nothing."""
    rows = table.resolve_neg()
    bags = None if bags is None else bags.resolve_neg()
    ops.renorm_.default(rows, indices.resolve_neg(), bags, *settings)
    if table.is_neg():
        table.copy_(rows)


library.impl("renorm_", _renorm_negated, "Negative")
