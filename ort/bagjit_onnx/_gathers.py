"""Follows the rows of a Gather through weights, masks, pooling and changes of shape."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from bagjit_onnx._files import Source
from bagjit_onnx._graphs import FLOATS, INTEGERS, Shape
from bagjit_onnx._lookup import Declined, Lookup, require_table
from bagjit_onnx._terms import OMITTED, REDUCTIONS, Term, Terms

_VIEWS = "Squeeze", "Unsqueeze", "Flatten", "Reshape"
_COUNTS = *FLOATS, *INTEGERS


def is_gather_of_rows(term: Term) -> bool:
    """Of anything that may be a table, as opposed to a shape or the model's activations."""
    if term.op != "Gather" or term.attributes.get("axis", 0) not in (0, -2):
        return False
    table = term.args[0]
    return table.rank == 2 and table.dtype in (*FLOATS, TensorProto.DOUBLE)


class Gathers:
    def __init__(self, source: Source, terms: Terms, lookups: dict[Term, Lookup]) -> None:
        self._source, self._make, self._lookups = source, terms.make, lookups
        self._range = functools.cache(self._range_of)

    def follow(self, term: Term) -> Lookup | None:
        """What `term` is, given the lookups among its arguments."""
        if is_gather_of_rows(term):
            return _gathered(*term.args)
        found = [self._lookups.get(arg) for arg in term.args]
        if term.op == "Mul":
            for position, lookup in enumerate(found):
                if lookup and lookup.pooling == "none":
                    return self._weighted(lookup, term.args[1 - position])
        elif term.op == "Where":
            for position in 1, 2:
                if (lookup := found[position]) and lookup.pooling == "none":
                    return self._masked(lookup, term, position)
        elif found and (lookup := found[0]):
            if term.op in REDUCTIONS and lookup.pooling == "none":
                return self._pooled(lookup, term)
            if term.op == "Div":
                return _averaged(lookup, term.args[1], self._per_index)
            if term.op == "Cast":
                return _cast(lookup, term.dtype)
            if term.op in _VIEWS and (rank := _rank_of_view(lookup, term)):
                return replace(lookup, rank=rank)
        return None

    def _range_of(self, table: Term) -> tuple[float, float]:
        """The least and the greatest value, or NaN."""
        assert table.tensor is not None
        ends = np.array([(rows.min(), rows.max()) for rows in self._source.rows(table.tensor)])
        return float(ends.min()), float(ends.max())

    def _per_index(self, term: Term) -> Term:
        """Drops a last axis of size 1."""
        if _adds_last_axis(term):
            return term.args[0]
        if term.op in ("Cast", "Not") or (term.op == "Equal" and term.args[1].rank == 0):
            inner = self._per_index(term.args[0])
            dropped = self._make(term.op, inner, *term.args[1:], **term.attributes)
        else:
            dropped = self._make("Squeeze", term, [-1])
        if dropped.shape is None and term.shape is not None:
            dropped.shape = term.shape[:-1]
        return dropped

    def _beside_rows(self, lookup: Lookup, other: Term) -> tuple[Term, Shape]:
        """`other` as one value for each index, and the shape that both then have."""
        _require_plain_rows(lookup)
        if not other.shape or other.shape[-1] != 1 or len(other.shape) > lookup.rank:
            raise Declined("its weights or its mask are not known to be one for each index")
        # Along an axis of size 1, the indices may be repeated to fit.
        sizes = (*[1] * lookup.rank, *other.shape)[-lookup.rank : -1]
        dims = tuple(
            own if size in (1, own) else size if own == 1 else None
            for own, size in zip(lookup.dims, sizes, strict=True)
        )
        return self._per_index(other), dims

    def _weighted(self, lookup: Lookup, weights: Term) -> Lookup:
        if lookup.keep is not None:
            raise Declined("its weights come after a mask")
        weights, dims = self._beside_rows(lookup, weights)
        if lookup.weights is not None:
            both = (self._make("Cast", w, to=TensorProto.FLOAT) for w in (lookup.weights, weights))
            weights = self._make("Mul", *both)
        return replace(lookup, weights=weights, dims=dims)

    def _masked(self, lookup: Lookup, where: Term, position: int) -> Lookup:
        fill = where.args[3 - position]
        if lookup.keep is not None or fill.only() is None or (fill.rank or 0) > lookup.rank:
            raise Declined("it has two masks, or one that fills in more than a constant")
        mask, dims = self._beside_rows(lookup, where.args[0])
        keep = mask if position == 1 else self._make("Not", mask)
        keep.shape = keep.shape or mask.shape
        return replace(lookup, keep=keep, empty=float(fill.only()), dims=dims)

    def _pooled(self, lookup: Lookup, term: Term) -> Lookup:
        _require_plain_rows(lookup)
        if not lookup.dims or term.axis(lookup.rank) != lookup.rank - 2:
            raise Declined("it is not reduced along just the last axis of its indices")
        pooling, weights, keep, empty = REDUCTIONS[term.op], lookup.weights, lookup.keep, 0.0
        if pooling == "max":
            empty = self._max_of_nothing(lookup)
        elif keep is not None and (pooling == "mean" or lookup.empty != 0):
            raise Declined("what its mask fills in counts in its pooling")
        mask = _truths_in(weights) if pooling == "sum" and weights and keep is None else None
        if mask and all(map(math.isfinite, self._range(lookup.table))):  # so 0 times a row is 0
            weights, keep = None, mask
        rank = lookup.rank - 1 + term.attributes.get("keepdims", 1)
        pooled = replace(lookup, pooling=pooling, form="last_axis", dims=lookup.dims[:-1])
        return replace(pooled, rank=rank, weights=weights, keep=keep, empty=empty)

    def _max_of_nothing(self, lookup: Lookup) -> float:
        if lookup.weights is not None:
            raise Declined("it takes the max of weighted rows")
        if lookup.keep is None or lookup.empty == -math.inf:
            return -math.inf
        length = lookup.dims[-1]
        if isinstance(length, int) and length > 0 and lookup.empty <= self._range(lookup.table)[0]:
            return lookup.empty
        raise Declined("what its mask fills in may change its max")


def _gathered(table: Term, indices: Term) -> Lookup:
    require_table(table)
    if indices.shape is None or indices.dtype not in INTEGERS:
        raise Declined("the rank or the type of its indices is not known")
    return Lookup(table, indices, indices.shape, len(indices.shape) + 1, table.dtype)


def _adds_last_axis(term: Term) -> bool:
    return term.op == "Unsqueeze" and term.axis(term.rank) == (term.rank or 0) - 1


def _require_plain_rows(lookup: Lookup) -> None:
    if lookup.rank != len(lookup.dims) + 1:
        raise Declined("its rows are reshaped before they are weighted or pooled")
    if lookup.dtype not in (lookup.table.dtype, TensorProto.FLOAT):
        raise Declined("its rows are rounded before they are weighted or pooled")


def _cast(lookup: Lookup, dtype: int) -> Lookup | None:
    """The operator rounds only at its end, so no cast may have narrowed the values so far."""
    is_as_stored = lookup.pooling == "none" and lookup.dtype == lookup.table.dtype
    is_exact = lookup.dtype == TensorProto.FLOAT or is_as_stored
    return replace(lookup, dtype=dtype) if is_exact and dtype in FLOATS else None


def _truths_in(numbers: Term) -> Term | None:
    """The booleans that were cast to these zeros and ones."""
    while numbers.op == "Cast":
        numbers = numbers.args[0]
    return numbers if numbers.dtype == TensorProto.BOOL else None


def _averaged(lookup: Lookup, divisor: Term, per_index: Callable[[Term], Term]) -> Lookup | None:
    """A masked sum over the count of its mask is a mean."""
    keep, indices = lookup.keep, lookup.indices.shape
    if lookup.pooling != "sum" or keep is None or lookup.weights is not None:
        return None
    if not keep.shape or not indices or keep.shape[-1] is None or keep.shape[-1] != indices[-1]:
        return None  # a mask that is repeated along the bag has another count
    if not divisor.shape or divisor.rank != lookup.rank or divisor.shape[-1] != 1:
        return None
    empty, is_truncated = math.nan, False
    while True:
        is_truncated |= divisor.dtype in INTEGERS
        if math.isnan(empty) and _only_lifts_zero(divisor):
            if is_truncated and divisor.args[1].only() != 1:
                return None  # a cast makes it 0 again
            empty = 0.0
        elif not _adds_last_axis(divisor) and not (
            divisor.op == "Cast" and divisor.dtype in _COUNTS
        ):
            break
        divisor = divisor.args[0]
    if divisor.op != "ReduceSum" or divisor.dtype not in _COUNTS:
        return None
    counted = divisor.args[0]
    if divisor.axis(counted.rank) != len(lookup.dims) or keep.rank != len(lookup.dims) + 1:
        return None
    if counted.shape and counted.rank == keep.rank + 1 and counted.shape[-1] == 1:
        counted = per_index(counted)
    return replace(lookup, pooling="mean", empty=empty) if _truths_in(counted) is keep else None


def _only_lifts_zero(term: Term) -> bool:
    """Whether it makes a count of 0 positive, and leaves the others."""
    most = {"Clip": 1, "Max": 1, "Add": 2**-24}.get(term.op)
    if most is None or len(term.args) < 2 or term.args[1] is OMITTED or term.args[1].rank:
        return False
    if len(term.args) > 2 and (term.op != "Clip" or (term.args[2].only() or 0) < 2**31):
        return False
    return bool(0 < (term.args[1].only() or 0) <= most)


def _rank_of_view(lookup: Lookup, view: Term) -> int | None:
    """If only axes of size 1 come or go, just before the row's."""
    outer, rank = lookup.outer, lookup.rank
    if view.op in ("Squeeze", "Unsqueeze"):
        change = 1 if view.op == "Unsqueeze" else -1
        longer = max(rank, rank + change)
        axis = view.axis(longer)
        return rank + change if axis is not None and outer <= axis < longer - 1 else None
    if view.op == "Flatten":
        axis = view.attributes.get("axis", 1)
        return 2 if outer <= 1 and outer <= axis + rank * (axis < 0) < rank else None
    shape = view.shape
    if not shape or len(shape) <= outer or shape[-1] != lookup.width or set(shape[outer:-1]) - {1}:
        return None
    # The number of values is the same, which settles one size.
    pairs = zip(shape[:outer], lookup.dims, strict=False)
    return len(shape) if sum(new is None or new != old for new, old in pairs) <= 1 else None
