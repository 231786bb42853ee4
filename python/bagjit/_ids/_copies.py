"""Refuses training through a copy of a dynamic table's weight, such as fp32 master weights.

A copy does not see a row start afresh, and writing it back gives the new id the old one's values.
PyTorch does not tell what was copied where, so the values must.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_ADVICE = (
    "a copy, such as fp32 master weights, does not follow its rows to new ids. Let the optimizer "
    "hold the table's own weight: bagjit.optim's rounding='split' trains bfloat16 as fp32 would"
)


class Reuse(NamedTuple):
    """The rows that one call took from other ids, and the bytes of the first few."""

    rows: Tensor
    before: bytearray
    after: bytearray


def require_own_values(weight: Tensor, reuse: Reuse) -> None:
    """Refuses rows that are back at the evicted ids' values, or in 16 bits, a step from them."""
    before, start = (
        torch.frombuffer(values, dtype=weight.dtype).view(-1, weight.shape[1]).double()
        for values in (reuse.before, reuse.after)
    )
    now = weight.detach()[reuse.rows[: len(start)]].double()
    moved, sizes = float(now.dist(start)), (float(before.norm()), float(start.norm()))
    # An ordinary step must be unable to get this near by chance.
    nearest_other = min(moved, *sizes)
    share = min(0.5, 1e-4 ** (1 / now.numel())) if weight.dtype.itemsize == 2 else 0
    is_back = nearest_other > 0 and now.dist(before) <= share * nearest_other
    # Constraints such as `clamp_` and `sign_` give every id the same few values.
    if is_back and start.min() < start.max() and before.abs().unique().count_nonzero() >= 3:
        raise RuntimeError(
            f"a dynamic table's new ids got the values of those that they evicted: {_ADVICE}"
        )


class Witness(NamedTuple):
    """A few rows of a weight before a step, by which a copy of it can be recognized."""

    shape: torch.Size
    values: Tensor


def witness_of(weight: Tensor) -> Witness:
    return Witness(weight.shape, _spread(weight.detach()).clone())


def require_no_copy(parameters: Iterable[Tensor], witness: Witness) -> None:
    if any(_holds_copy(other, witness) for other in parameters):
        raise RuntimeError(f"the optimizer holds a copy of a dynamic table's weight: {_ADVICE}")


def _holds_copy(other: Tensor, witness: Witness) -> bool:
    """A flat buffer may hold it at any offset."""
    shape, own = witness
    is_flat = other.ndim == 1 and other.numel() >= shape.numel()
    if not (is_flat or other.shape == shape) or other.grad is None or not other.is_cpu:
        return False
    if not (own.any() or own.signbit().any()):  # plain zeros could be anybody's
        return False
    other = other.detach()
    places = other.unfold(0, shape.numel(), 1).unflatten(1, shape) if is_flat else other[None]
    places, fits = _spread(places), torch.ones(len(places), dtype=torch.bool, device="cpu")
    for row, column in itertools.product(*map(range, own.shape)):
        theirs, value = places[:, row, column].to(own.dtype), own[row, column]
        fits &= (theirs == value) & (theirs.signbit() == value.signbit())
        if not fits.any():
            return False
    return True


def _spread(tables: Tensor) -> Tensor:
    return tables[..., :: max(1, tables.shape[-2] // 8), :8]
