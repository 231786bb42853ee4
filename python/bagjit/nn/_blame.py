"""Finds the feature at fault, after a named collection has refused a call.

It checks each feature alone against a stand-in, so it runs no hook and changes no table.
"""

from collections.abc import Sequence

from torch import Tensor

from bagjit import _C
from bagjit._ids._maps import keys_of, signed
from bagjit._ids._translate import translated
from bagjit._operations._checks import check_bags, check_lookups
from bagjit._plan import SUM, Feature
from bagjit._pytorch._captured import is_capturing
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._torch_private import forward_pre_hooks
from bagjit.nn._by_feature import BadBagsError, by_feature
from bagjit.nn._layouts import NO_LIMIT, Given, flattened, lookups_of
from bagjit.nn._members import Member, feature_of, rows_of, takes_last_offset
from bagjit.nn._plain import has_own_forward
from bagjit.nn._table_names import FAULTS, reword


def blame(
    error: Exception,
    names: Sequence[str],
    tables: Sequence[Member],
    limits: Sequence[int],
    given: Given,
) -> None:
    """Raises the first fault of one feature, if there is any.

    Each feature has a name, a table and a limit on its indices.
    """
    is_listed = isinstance(given[0], list | tuple)
    arrays = [own for each in given for own in (each if isinstance(each, list | tuple) else [each])]
    try:
        if any(map(is_capturing, arrays)):
            return
        if not can_run(*(own for own in arrays if isinstance(own, Tensor))):
            return
        inputs = by_feature(names, given)
    except BadBagsError as fault:
        raise fault from None
    except FAULTS:
        return
    first: tuple[str, int] | None = None
    for f, (name, table) in enumerate(zip(names, tables, strict=True)):
        own, pooling = inputs.of([f]), feature_of(0, table).pooling
        if not is_listed and pooling != SUM:
            own = own._replace(weights=None)
        if keys_of(table):
            own = own._replace(indices=[signed(own.indices[0])])
        try:
            flat = flattened(own, [pooling], [takes_last_offset(table)])
            lookups = lookups_of(flat, (Feature(0, pooling),))
            may_map = has_own_forward(table) or bool(forward_pre_hooks(table))
            if limits[f] == NO_LIMIT or forward_pre_hooks(table):
                samples = len(check_bags(lookups, flat.choices))
            else:
                samples = len(check_lookups([limits[f]], lookups, flat.choices))
            if isinstance(error, _C.TooLarge) and keys_of(table) and not may_map:
                translated([table], [rows_of(table)], lookups, only_checks=True)
        except FAULTS as fault:
            reword(fault, f"feature {name!r}: ")
            raise fault from None
        if (shared := own.shared and own.shared[0]) is not True:
            first = first or (name, samples)
            if samples != first[1]:
                kind = "choices" if isinstance(shared, Tensor) else "bags"
                raise ValueError(
                    f"feature {name!r} has {samples} {kind}: must have {first[1]}, "
                    f"as feature {first[0]!r} has"
                ) from None
