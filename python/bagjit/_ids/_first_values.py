"""Finds out whether the user has initialized a dynamic table's weight, as with `torch.nn.init`."""

import math

import torch
from torch import Tensor

from bagjit._ids._state import Start

_MOST_MEASURED = 1 << 20  # values


def make_blank(weight: Tensor) -> None:
    """Negative zeros, since zeros are an initialization too, and `.data` hides the write."""
    weight.detach().fill_(-0.0)


def is_blank(rows: Tensor) -> bool:
    sample = _sample_of(rows)
    return rows.is_cpu and bool(sample.signbit().all() and not sample.any())


def measured(free_rows: Tensor) -> Start | None:
    """None if they hold no usable values, as in memory that was never written."""
    sample = _sample_of(free_rows).double()
    if sample.numel() == 0:
        return None
    deviation, mean = (float(value.float()) for value in torch.std_mean(sample, correction=0))
    return Start(mean, deviation) if math.isfinite(mean + deviation) else None


def _sample_of(rows: Tensor) -> Tensor:
    return rows[:: max(1, rows.numel() // _MOST_MEASURED)]
