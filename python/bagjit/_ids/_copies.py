"""Refuses training through a copy of a dynamic table's weight, such as fp32 master weights.

A copy does not see a row start afresh, and writing it back gives the new id the old one's values.
PyTorch does not tell what was copied where, so the values must.
"""

from collections.abc import Sequence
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
    tolerance = nearest_other / 2 if weight.dtype.itemsize == 2 and now.numel() >= 4 else 0
    if nearest_other > 0 and now.dist(before) <= tolerance and start.min() < start.max():
        raise RuntimeError(
            f"a dynamic table's new ids got the values of those that they evicted: {_ADVICE}"
        )


class Witness(NamedTuple):
    """A few rows of a weight before a step, by which a copy of it can be recognized."""

    shape: torch.Size
    values: Tensor


def witness_of(weight: Tensor) -> Witness:
    return Witness(weight.shape, _spread_rows(weight).clone())


def require_no_copy(parameters: Sequence[Tensor], witness: Witness) -> None:
    own = witness.values
    if not (own.any() or own.signbit().any()):  # plain zeros could be anybody's
        return
    for other in parameters:
        if other.shape != witness.shape or other.grad is None or not other.is_cpu:
            continue
        theirs = _spread_rows(other).to(own.dtype)
        if theirs.equal(own) and theirs.signbit().equal(own.signbit()):
            raise RuntimeError(f"the optimizer holds a copy of a dynamic table's weight: {_ADVICE}")


def _spread_rows(weight: Tensor) -> Tensor:
    return weight.detach()[:: max(1, len(weight) // 8)]
