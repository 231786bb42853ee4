"""Tells an earlier copy of a weight, such as a moving average, from a constraint on its values.

Once a row has changed hands, such a copy holds the former id's values in it.
"""

import torch
from torch import Tensor

REFUSAL = (
    "a dynamic table's weight was overwritten after rows went to other ids, and an earlier copy or "
    "a moving average would hold the former ids' values. Give it a whole state with "
    "load_state_dict, rows by id with assign, or a new start with reset_parameters"
)
_NOISE = 0.05  # of a row's norm
_FEWEST_IN_ORDER = 4  # values. Fewer keep their order by chance, so narrower rows are joined.


def only_adjusts(old: Tensor, new: Tensor, width: int) -> bool:
    """Whether each row keeps its order, as under `clamp_` and normalizing, or barely moves.

    The values begin with a row, and may end within the first.
    """
    length = min(width, len(old)) if width >= _FEWEST_IN_ORDER else len(old)
    old, new = old.double().view(-1, length), new.double().view(-1, length)
    is_near = (new - old).norm(dim=1) <= _NOISE * old.norm(dim=1)
    return bool((is_near | _keeps_order(old, new) | _keeps_order(old.abs(), new)).all())


def _keeps_order(old: Tensor, new: Tensor) -> Tensor:
    swapped = torch.logical_and(old[:, :, None] <= old[:, None], new[:, :, None] > new[:, None])
    return ~swapped.flatten(1).any(1)
