"""Tells an earlier copy of a weight, such as a moving average, from a constraint on its values.

Once a row has changed hands, such a copy holds the former id's values in it. Any copy that is stale
at all is stale in the row that changed hands last.
"""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import accumulate, chain

import torch
from torch import Tensor

REFUSAL = (
    "a dynamic table's weight was overwritten after rows went to other ids, and an earlier copy or "
    "a moving average would hold the former ids' values. Give it a whole state with "
    "load_state_dict, rows by id with assign, or a new start with reset_parameters"
)
_NOISE = 0.05
_ROUNDING = 0.2  # of the tolerance, and of a row's largest value
_SAMPLED_ROWS = 32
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


def tolerance_of(weight: Tensor) -> float:
    """By what part of its norm a row may change. It is less where all rows are much alike."""
    rows = weight.detach()[:_SAMPLED_ROWS].double()
    spread, size = 2 * float(rows.dist(rows.mean(0))), float(rows.norm())
    if len(rows) == 1 or not spread < size:
        return _NOISE
    return max(_NOISE * spread / size, least_tolerance(weight.dtype))


def least_tolerance(dtype: torch.dtype) -> float:
    return max(_CHANCE, torch.finfo(dtype).eps) / _ROUNDING


def only_adjusts(rows: Sequence[Pairs], width: int, tolerance: float) -> bool:
    """Whether each row keeps its direction, or its order as under `clamp_`."""
    turned = [row for row in rows if not _keeps_direction(row, tolerance, may_scale=width > 1)]
    if turned and width < _FEWEST_IN_ORDER:
        turned = [list(chain(*rows))]
    return all(
        _keeps_order(row, tolerance) or _keeps_order([(abs(a), b) for a, b in row], tolerance)
        for row in turned
    )


def may_keep_order_by_chance(row: Pairs) -> bool:
    return len(row) < _FEWEST_IN_ORDER


def lacks_witnesses(weight: Tensor) -> bool:
    """Whether it is so small that an earlier copy may look like a constraint by chance."""
    return len(weight) < _FEWEST_WITNESS_ROWS or weight.numel() < _FEWEST_WITNESS_VALUES


def is_constraint(row: Pairs, others: Pairs, weight: Tensor, tolerance: float) -> bool:
    if may_keep_order_by_chance(row):
        return is_borne_out(row, others, weight, tolerance)
    return only_adjusts([row], len(row), tolerance)


def is_borne_out(row: Pairs, others: Pairs, weight: Tensor, tolerance: float) -> bool:
    """Whether a row changed as the other watched values did, or as by a common constraint."""
    if _keeps_direction(row, tolerance, may_scale=False):
        return True
    old, new = zip(*row, strict=True)
    values, rounding = weight.detach(), 2 * torch.finfo(weight.dtype).eps
    is_signed = bool(values[:_SAMPLED_ROWS].min() < 0)
    expected = [min(_guesses(a, others, is_signed), key=lambda c: abs(c - b)) for a, b in row]
    slack = tolerance if len(others) >= _FEWEST_IN_ORDER else rounding
    if math.dist(expected, new) <= slack * math.hypot(*new):
        return True
    if _all_shrink(row) and _all_shrink(others) and sum(a != b for a, b in others) > 1:
        return True
    grid = _ROUNDING * tolerance * _largest(others)
    if any(a != b for a, b in others) and math.dist(old, new) <= grid:
        return True  # as by rounding to a grid
    if len(row) > 1 and any(old) and _keeps_direction(row, rounding, may_scale=True):
        is_no_chance = rounding ** (len(set(map(abs, old))) - 1) < _CHANCE
        return is_no_chance or any(_is_longest(new, values, p) for p in (2, 1, math.inf))
    return _are_bounded_or_rounded(row, others, values)


def _are_bounded_or_rounded(row: Pairs, others: Pairs, values: Tensor) -> bool:
    least, most = map(float, values.aminmax())
    grids = [grid_of(new, values.dtype) for _, new in others[:_FEWEST_IN_ORDER]]

    sample = values[:_SAMPLED_ROWS]
    is_shared = functools.cache(lambda bound: int((values == bound).sum()) > 1)

    def is_constrained(a: float, b: float) -> bool:
        bounded, grid = min(max(a, least), most), grid_of(b, values.dtype)
        if a == b or (values.itemsize > 2 and abs(a - b) <= min([grid, *grids])):
            return True
        if not grid:
            return b == bounded and is_shared(b)
        is_sign = a * b >= 0 and (sample.sign() * abs(b)).allclose(sample)
        return is_sign or math.isclose(b, bounded, rel_tol=_CHANCE)

    return all(is_constrained(a, b) for a, b in row)


def _largest(pairs: Pairs) -> float:
    return max((abs(new) for _, new in pairs), default=0)


def _is_longest(row: Sequence[float], values: Tensor, p: float) -> bool:
    """As after `renorm_`."""
    slack = max(4 * torch.finfo(values.dtype).eps, _CHANCE)
    longest = float(values.norm(p, dim=1).max()) * (1 - slack)
    return float(torch.tensor(row, dtype=torch.double, device="cpu").norm(p)) >= longest


def _all_shrink(pairs: Pairs) -> bool:
    return all(min(0, old) <= new <= max(0, old) for old, new in pairs)


def _guesses(value: float, others: Pairs, is_signed: bool) -> list[float]:
    """What a constraint may make of a value, given what it made of the nearest ones."""
    below = max((pair for pair in others if pair[0] <= value), default=None)
    above = min((pair for pair in others if pair[0] > value), default=None)
    guesses = [value, 0.0] if is_signed else [value, 0.0, abs(value)]
    for old, new in filter(None, (below, above)):
        if old != new or (new * value > 0 and sum(new == each for _, each in others) > 2):
            guesses += [new, -new, value + new - old, value * new / old if old else new]
    if below and above:
        part = (value - below[0]) / (above[0] - below[0])
        guesses.append(below[1] + part * (above[1] - below[1]))
    return guesses


def grid_of(value: float, dtype: torch.dtype) -> float:
    """The last place of a number that a constraint gives, and training hardly ever. Else 0."""
    if value == 0:
        return math.inf
    most_digits, most_bits = (1, 2) if dtype.itemsize == 2 else (3, 8)
    grids = [2.0**-bits for bits in range(most_bits + 1) if (value * 2**bits).is_integer()]
    for digits in range(1, most_digits + 1):
        written = Decimal(f"{value:.{digits - 1}e}")
        stored = torch.tensor(float(written), dtype=dtype, device="cpu")
        if math.isfinite(value) and math.isclose(stored, value, rel_tol=1e-6):
            grids.append(10.0 ** (written.adjusted() - digits + 1))
    return max(grids, default=0)


def _keeps_direction(pairs: Pairs, noise: float, may_scale: bool) -> bool:
    old, new = zip(*pairs, strict=True)
    before, after = math.hypot(*old), math.hypot(*new)
    if not math.isfinite(before + after):
        return True  # it tells nothing
    scale = after / before if may_scale and before else 1
    return math.dist([scale * value for value in old], new) <= noise * after


def _keeps_order(pairs: Pairs, tolerance: float) -> bool:
    """Equal values must stay equal."""
    new = [-negated for _, negated in sorted((old, -new) for old, new in pairs)]
    slack = _ROUNDING * tolerance * max(map(abs, new))
    return all(most - value <= slack for most, value in zip(accumulate(new, max), new, strict=True))
