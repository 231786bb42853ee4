"""Adagrad's `initial_accumulator_value`, where sums come from another library.

Theirs are whole: they hold whatever they started at. Ours adds the setting as it reads them.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from bagjit.optim import _state
from bagjit.optim._settings import Group

State = dict[str, Tensor]
Key = TypeVar("Key")


def take_over(
    group: Group,
    loaded: Sequence[State],
    others: Mapping[Key, tuple[Tensor, State]],
    is_sharded: bool = False,
) -> tuple[float, dict[Key, State]]:
    """Makes the `loaded` sums ours, in place. Returns the setting, and new states for the `others`.

    Taking the setting out of a much smaller sum would lose that sum's digits. The setting then
    becomes 0, and goes into the sums of the group's other parameters. So it does in a sharded
    model, whose ranks must agree though each sees only its own sums.
    """
    initial = group["initial_accumulator_value"]
    sums = [state["second_moment"] for state in loaded]
    if not is_sharded and all(each.min() >= initial / 2 for each in sums if each.numel()):
        for each in sums:
            each.sub_(initial)
        return initial, {}
    started = {}
    for key, (parameter, state) in others.items():
        arrays = _state.arrays_of(group["rule"], group, parameter.dtype)
        started[key] = state | _state.lacking(group["rule"], parameter, state, arrays)
        started[key]["second_moment"] = started[key]["second_moment"] + initial
    return 0.0, started
