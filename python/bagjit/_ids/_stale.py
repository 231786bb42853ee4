"""Tells an earlier copy of a weight, such as a moving average, from a constraint on its values.

Once a row has changed hands, such a copy holds the former id's values in it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain

REFUSAL = (
    "a dynamic table's weight was overwritten after rows went to other ids, and an earlier copy or "
    "a moving average would hold the former ids' values. Give it a whole state with "
    "load_state_dict, rows by id with assign, or a new start with reset_parameters"
)
_NOISE = 0.05  # of a row's norm
_ROUNDING = 0.01  # of its largest value
_FEWEST_IN_ORDER = 8  # values. Fewer keep their order by chance, so narrower rows are joined.

_Pairs = Sequence[tuple[float, float]]  # each value before and after the write


def only_adjusts(pairs: _Pairs, first: int, width: int, is_excused: Callable[[int], bool]) -> bool:
    """Whether each row keeps its direction, or its order as under `clamp_`.

    The values begin at the weight's element `first`.
    """
    rows = [
        pairs[max(0, row * width - first) : (row + 1) * width - first]
        for row in range(first // width, math.ceil((first + len(pairs)) / width))
        if not is_excused(row)
    ]
    turned = [row for row in rows if not _keeps_direction(row, may_scale=width > 1)]
    if turned and width < _FEWEST_IN_ORDER:
        turned = [list(chain(*rows))]
    return all(_keeps_order(row) or _keeps_order([(abs(a), b) for a, b in row]) for row in turned)


def _keeps_direction(pairs: _Pairs, may_scale: bool) -> bool:
    old, new = zip(*pairs, strict=True)
    before, after = math.hypot(*old), math.hypot(*new)
    if not math.isfinite(before + after):
        return True  # it tells nothing
    scale = after / before if may_scale and before else 1
    return math.dist([scale * value for value in old], new) <= _NOISE * after


def _keeps_order(pairs: _Pairs) -> bool:
    """Equal values must stay equal."""
    new = [-negated for _, negated in sorted((old, -new) for old, new in pairs)]
    slack = _ROUNDING * max(map(abs, new))
    return all(most - value <= slack for most, value in zip(accumulate(new, max), new, strict=True))
