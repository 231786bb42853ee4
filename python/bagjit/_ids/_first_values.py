"""Finds out whether the user has initialized a dynamic table's weight, as with `torch.nn.init`."""

import ctypes
import math

import torch
from torch import Tensor

from bagjit._ids._moves import Moves
from bagjit._ids._state import LiveState, Start

_MOST_MEASURED = 1 << 20  # values
_MOST_TELLING = 8  # rows


def make_blank(weight: Tensor) -> None:
    """Negative zeros, since zeros are an initialization too, and `.data` hides the write."""
    weight.detach().fill_(-0.0)


def follow_moves(
    weight: Tensor, moves: Moves, state: LiveState, seed: int, room: Tensor | None = None
) -> Tensor:
    """Rows that become free are blank, or else get values like the user's for their next ids."""
    moved = moves.follow(weight, -0.0, room)
    if state.start is not None:
        generator = torch.Generator().manual_seed(
            seed ^ (state.evictions << 31 | moves.capacity) % 2**63
        )
        for part in moves.free_parts(moved.data):
            part.normal_(*state.start, generator=generator)
    return moved


def is_blank(rows: Tensor) -> bool:
    sample = _sample_of(rows)
    return rows.is_cpu and bool(sample.signbit().all() and not sample.any())


def tail_of(weight: Tensor) -> bytes | None:
    """A few of its last bytes. While they stay the same, `learn_start` would find nothing new."""
    if not weight.is_contiguous():
        return None
    size = min(weight.nbytes, 32)
    return ctypes.string_at(weight.data_ptr() + weight.nbytes - size, size)


def learn_start(weight: Tensor, state: LiveState, was_blank: bool) -> None:
    """Rows that no id has had yet hold anything but zeros only if the user has set them."""
    used, capacity = state.used, state.capacity
    is_untouched = was_blank and used == 0
    if used == capacity or (state.start is not None and not is_untouched):
        return
    if was_blank:
        is_set = not is_blank(weight.data if is_untouched else weight.data[-1:])
    elif used == 0:
        is_set = bool(weight.data[-1:].any())
    else:  # one value for all is what a constraint leaves, such as `clamp_(min=0.01)`
        values = weight.data[max(used, capacity - _MOST_TELLING) :, :1].tolist()
        is_set = bool(values) and min(values) < max(values)
    if is_set and (start := _measured(weight.data[used:])) is not None:
        state.set_start(start)


def _measured(free_rows: Tensor) -> Start | None:
    """None if they hold no usable values, as in memory that was never written."""
    sample = _sample_of(free_rows).double()
    if sample.numel() == 0:
        return None
    deviation, mean = (float(value.float()) for value in torch.std_mean(sample, correction=0))
    return Start(mean, deviation) if math.isfinite(mean + deviation) else None


def _sample_of(rows: Tensor) -> Tensor:
    return rows[:: max(1, rows.numel() // _MOST_MEASURED)]
