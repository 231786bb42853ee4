"""A collection's arrays with an entry for each feature, from any of its layouts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bagjit._plan import SUM, Feature, Form
from bagjit._pytorch._arguments import require_integers
from bagjit.nn._layouts import Given, flattened, lookups_of, require_lists


class BadBagsError(RuntimeError):
    """In flat offsets or lengths. It names the first feature that they fail."""


class Inputs(NamedTuple):
    indices: Sequence[Tensor]
    offsets: Sequence[Tensor | None] | None
    lengths: Sequence[Tensor | None] | None
    weights: Sequence[Tensor | None] | None
    shared: Sequence[Tensor | bool | None] | None

    def of(self, features: Sequence[int]) -> "Inputs":
        return Inputs._make(None if each is None else [each[f] for f in features] for each in self)


def by_feature(names: Sequence[str], given: Given) -> Inputs:
    count = len(names)
    if isinstance(given[0], list | tuple):
        require_lists(given, count)
        return Inputs(*given)
    flat = flattened(given, [SUM] * count, ())
    indices, bags, weights, form, _ = lookups_of(flat, (Feature(0, SUM),) * count)
    choices = None if flat.choices is None else flat.choices.unbind()
    if given[0].ndim == 2:
        lengths, sizes = None, [len(given[0])] * count
    else:
        assert bags is not None
        by_row = _lengths_by_feature(names, len(indices), bags, form == Form.OFFSETS)
        lengths, sizes = by_row.unbind(), by_row.sum(1).tolist()
    pieces = None if weights is None else weights[: sum(sizes)].split(sizes)
    return Inputs(indices[: sum(sizes)].split(sizes), None, lengths, pieces, choices)


def _lengths_by_feature(
    names: Sequence[str], count: int, bags: Tensor, are_offsets: bool
) -> Tensor:
    """[F, B], for `count` indices."""
    require_integers(bags)
    own = bags.long().diff() if are_offsets else bags.long()
    is_bad = (own < 0) | (own > count) | (own.cumsum(0) > count)
    starts_late = are_offsets and bags[0] != 0
    if starts_late or is_bad.any():
        feature = 0 if starts_late else int(is_bad.nonzero()[0]) // (len(own) // len(names))
        raise BadBagsError(
            f"feature {names[feature]!r}: {'offsets' if are_offsets else 'lengths'}: its bags must "
            f"start at 0, never run backwards, and end within the {count} indices"
        )
    return own.view(len(names), len(own) // len(names))
