"""Tells an earlier copy of a weight, such as a moving average, from a constraint on its values.

Once a row has changed hands, such a copy holds the former id's values in it. Any copy that is stale
at all is stale in the row that changed hands last.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

REFUSAL = (
    "a dynamic table's weight was overwritten after rows went to other ids, and an earlier copy or "
    "a moving average would hold the former ids' values. Give it a whole state with "
    "load_state_dict, rows by id with assign, or a new start with reset_parameters"
)
_NOISE = 0.05  # of a row's norm
_ROUNDING = 0.01  # of its largest value
_CHANCE = 1e-5  # that another id's row has the same direction
_FEWEST_IN_ORDER = 8  # values. Fewer keep their order by chance, so other rows must bear them out.
_FEWEST_WITNESS_ROWS, _FEWEST_WITNESS_VALUES = 8, 64

Pairs = Sequence[tuple[float, float]]  # each value before and after the write


def rows_in(
    pairs: Pairs, first: int, width: int, is_excused: Callable[[int], bool]
) -> dict[int, Pairs]:
    """The values begin at the weight's element `first`."""
    return {
        row: pairs[max(0, row * width - first) : (row + 1) * width - first]
        for row in range(first // width, math.ceil((first + len(pairs)) / width))
        if not is_excused(row)
    }


def only_adjusts(rows: Sequence[Pairs], width: int) -> bool:
    """Whether each row keeps its direction, or its order as under `clamp_`."""
    turned = [row for row in rows if not _keeps_direction(row, may_scale=width > 1)]
    if turned and width < _FEWEST_IN_ORDER:
        turned = [list(chain(*rows))]
    return all(_keeps_order(row) or _keeps_order([(abs(a), b) for a, b in row]) for row in turned)


def may_keep_order_by_chance(row: Pairs) -> bool:
    return len(row) < _FEWEST_IN_ORDER


def lacks_witnesses(weight: Tensor) -> bool:
    """Whether it is so small that an earlier copy may look like a constraint by chance."""
    return len(weight) < _FEWEST_WITNESS_ROWS or weight.numel() < _FEWEST_WITNESS_VALUES


def is_constraint(row: Pairs, weight: Tensor) -> bool:
    """By what the row shows on its own."""
    if may_keep_order_by_chance(row):
        return is_borne_out(row, [], weight)
    return only_adjusts([row], len(row))


def is_borne_out(row: Pairs, others: Pairs, weight: Tensor) -> bool:
    """Whether a row changed as the other watched values did, or as by a common constraint."""
    if _keeps_direction(row, may_scale=False):
        return True
    old, new = zip(*row, strict=True)
    expected = [min(_guesses(a, others), key=lambda guess: abs(guess - b)) for a, b in row]
    values, rounding = weight.detach(), 2 * torch.finfo(weight.dtype).eps
    slack = _NOISE if len(others) >= _FEWEST_IN_ORDER else rounding
    if math.dist(expected, new) <= slack * math.hypot(*new):
        return True
    if _all_shrink(row) and _all_shrink(others) and sum(a != b for a, b in others) > 1:
        return True
    if any(a != b for a, b in others) and math.dist(old, new) <= _ROUNDING * _largest(others):
        return True  # as by rounding to a grid
    if len(row) > 1 and any(old) and _keeps_direction(row, may_scale=True, noise=rounding):
        is_no_chance = rounding ** (len(set(map(abs, old))) - 1) < _CHANCE
        return is_no_chance or any(_is_longest(new, values, p) for p in (2, 1, math.inf))
    least, most = map(float, values.aminmax())

    def is_constrained(a: float, b: float) -> bool:
        is_clamped = b == min(max(a, least), most)
        is_sign = abs(b) == 1 and values.sign().equal(values)
        is_rounded = a * b >= 0 and (values.itemsize > 2 or is_sign)
        if a == b or ((is_clamped or is_rounded) and _is_round(b, values.dtype)):
            return True
        return is_clamped and int((values == b).sum()) > 1

    return all(is_constrained(a, b) for a, b in row)


def _largest(pairs: Pairs) -> float:
    return max(abs(new) for _, new in pairs)


def _is_longest(row: Sequence[float], values: Tensor, p: float) -> bool:
    """As after `renorm_`."""
    slack = max(4 * torch.finfo(values.dtype).eps, _CHANCE)
    longest = float(values.norm(p, dim=1).max()) * (1 - slack)
    return float(torch.tensor(row, dtype=torch.double, device="cpu").norm(p)) >= longest


def _all_shrink(pairs: Pairs) -> bool:
    return all(min(0, old) <= new <= max(0, old) for old, new in pairs)


def _guesses(value: float, others: Pairs) -> list[float]:
    """What a constraint may make of a value, given what it made of the nearest ones."""
    below = max((pair for pair in others if pair[0] <= value), default=None)
    above = min((pair for pair in others if pair[0] > value), default=None)
    guesses = [value, abs(value), 0.0]
    for old, new in filter(None, (below, above)):
        if old != new or (new * value > 0 and sum(new == each for _, each in others) > 2):
            guesses += [new, -new, value + new - old, value * new / old if old else new]
    if below and above:
        part = (value - below[0]) / (above[0] - below[0])
        guesses.append(below[1] + part * (above[1] - below[1]))
    return guesses


def _is_round(value: float, dtype: torch.dtype) -> bool:
    """A number that a constraint gives, and training hardly ever."""
    digits, steps = (1, 4) if dtype.itemsize == 2 else (3, 256)
    written = torch.tensor(float(f"{value:.{digits}g}"), dtype=dtype, device="cpu")
    return math.isclose(written, value, rel_tol=1e-6) or (value * steps).is_integer()


def _keeps_direction(pairs: Pairs, may_scale: bool, noise: float = _NOISE) -> bool:
    old, new = zip(*pairs, strict=True)
    before, after = math.hypot(*old), math.hypot(*new)
    if not math.isfinite(before + after):
        return True  # it tells nothing
    scale = after / before if may_scale and before else 1
    return math.dist([scale * value for value in old], new) <= noise * after


def _keeps_order(pairs: Pairs) -> bool:
    """Equal values must stay equal."""
    new = [-negated for _, negated in sorted((old, -new) for old, new in pairs)]
    slack = _ROUNDING * max(map(abs, new))
    return all(most - value <= slack for most, value in zip(accumulate(new, max), new, strict=True))
