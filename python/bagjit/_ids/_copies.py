"""Refuses training through a copy of a dynamic table's weight, such as fp32 master weights.

A copy does not see a row start afresh, and writing it back gives the new id the old one's values.
PyTorch does not tell what was copied where, so the values must.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bagjit._ids._strays import is_table

_RUNS = _LONGEST_RUN = 64
_PLACES_AT_ONCE = 1 << 22
_MOST_COMPARED = 256
ADVICE = (
    "a copy, such as fp32 master weights, does not follow its rows to new ids. Let the optimizer "
    "hold the table's own weight: bagjit.optim's rounding='split' trains bfloat16 as fp32 would"
)


class Witness(NamedTuple):
    """Runs of a weight's values before a step, by which any rank's part of a copy is known."""

    shape: torch.Size
    runs: Tensor


def witness_of(weight: Tensor) -> Witness:
    """Each run begins a row."""
    (rows, width), values = weight.shape, weight.detach()
    length = min(_LONGEST_RUN, max(weight.numel() // 4, min(weight.numel(), 4)))
    runs = (
        values.view(-1).unfold(0, length, width) if values.is_contiguous() else values[:, :length]
    )
    return Witness(weight.shape, runs[:: max(1, rows // _RUNS)].clone())


def require_no_copy(parameters: Iterable[Tensor], witness: Witness) -> None:
    if any(_holds_copy(other, witness) and not is_table(other) for other in parameters):
        raise RuntimeError(f"the optimizer holds a copy of a dynamic table's weight: {ADVICE}")


def _holds_copy(other: Tensor, witness: Witness) -> bool:
    """It may have some of the rows or columns, or be a flat buffer with any piece at any offset."""
    shape, runs = witness
    is_flat, length = other.ndim == 1, runs.shape[1]
    if other.numel() < length or not (is_flat or _is_even_part(other.shape, shape)):
        return False
    if not other.is_cpu or other.layout != torch.strided or not other.is_floating_point():
        return False
    # Plain zeros could be anybody's, and so could a short piece of one value.
    is_blank = runs.signbit().all(1) & ~runs.any(1)
    is_telling = runs.any(1) if other.numel() >= shape.numel() else runs.amin(1) < runs.amax(1)
    runs = _bits(runs[is_blank | is_telling], runs.dtype).unique(dim=0)
    places = other.detach().reshape(-1).unfold(0, length, 1 if is_flat else other.shape[1])
    if other.shape == shape:
        places = places[:: max(1, shape[0] // _RUNS)]
    for part in places.split(_PLACES_AT_ONCE) if len(runs) else ():
        left = torch.arange(len(part), device="cpu")
        for column in range(length):
            values = _bits(part[left, column] if column else part[:, 0], witness.runs.dtype)
            if not len(left := left[torch.isin(values, runs[:, column])]):
                break
        else:
            found = _bits(part[left[:_MOST_COMPARED]], witness.runs.dtype)
            if (found[:, None] == runs).all(2).any():
                return True
    return False


def _is_even_part(part: torch.Size, whole: torch.Size) -> bool:
    """As by `chunk`, whose last part is smaller. This saves a search of most other tables."""
    if len(part) != 2 or (part[0] != whole[0] and part[1] != whole[1]):
        return False
    ranks = round(whole.numel() / part.numel())
    cut = int(part[0] == whole[0])
    return part[cut] <= whole[cut] and abs(part[cut] * ranks - whole[cut]) <= min(ranks, _RUNS) ** 2


def _bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    """After rounding to that type. They tell a blank row's negative zeros from others."""
    return values.to(dtype).float().view(torch.int32)
