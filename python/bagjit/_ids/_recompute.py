"""Gives a call that activation checkpointing repeats the rows that it had the first time.

By then a later call may have admitted an id that the first had no row for.
"""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from bagjit._pytorch._checkpointing import repeated_region
from bagjit._pytorch._torch_private import current_backward_pass


class _Call(NamedTuple):
    maps: tuple[int, ...]  # their identities
    ids: Tensor
    rows: Tensor  # they follow their ids, and turn negative for one that loses its row
    without_row: int
    changes: int  # of its tables, by `assign`, `remove` and the like


@dataclass
class _Calls:
    first_run: list[_Call] = field(default_factory=list)
    backward_pass: int = -1
    to_repeat: list[_Call] = field(default_factory=list)  # in that pass


_calls = weakref.WeakKeyDictionary[object, _Calls]()


def remember(
    regions: list[object], maps: tuple[int, ...], ids: Tensor, rows: Tensor, changes: int
) -> None:
    call = _Call(maps, ids.clone(), rows, int((rows < 0).sum()), changes)
    for region in regions:
        _calls.setdefault(region, _Calls()).first_run.append(call)


def rows_of_first_run(maps: tuple[int, ...], ids: Tensor, changes: int) -> Tensor | None:
    region = repeated_region()
    calls = None if region is None else _calls.get(region)
    if calls is None:
        return None
    if calls.backward_pass != current_backward_pass():
        calls.backward_pass, calls.to_repeat = current_backward_pass(), list(calls.first_run)
    for position, call in enumerate(calls.to_repeat):
        if call.maps == maps and torch.equal(call.ids, ids):
            if changes != call.changes and int((call.rows < 0).sum()) != call.without_row:
                raise RuntimeError(
                    "activation checkpointing cannot repeat a dynamic table's call, since one of "
                    "its ids was removed or assigned meanwhile: run backward before that"
                )
            return calls.to_repeat.pop(position).rows
    return None
