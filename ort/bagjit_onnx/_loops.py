"""The loops that PyTorch's two exporters write for an EmbeddingBag.

A loop's arrays are guessed from a glance. The whole loop is then built from them as the exporter
would, and it counts only if that gives the very same expression.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from bagjit_onnx._files import Source
from bagjit_onnx._graphs import INTEGERS, Dim
from bagjit_onnx._lookup import Declined, Lookup, require_table
from bagjit_onnx._terms import END, OMITTED, REDUCTIONS, Term, Terms

INT64, FLOAT, BOOL = TensorProto.INT64, TensorProto.FLOAT, TensorProto.BOOL


class Loops:
    def __init__(self, source: Source, terms: Terms) -> None:
        self._source, self._terms, self._make = source, terms, terms.make

    def follow(self, term: Term) -> Lookup | None:
        if term.op == "Loop":
            found = next(self._traced(term), None)
        elif term.op == "ConcatFromSequence" and term.attributes == {"axis": 0}:
            found = next(self._exported(term.args[0]), None)
        else:
            return None
        if found is None:
            return None
        require_table(found.table)
        for array in filter(None, (found.indices, found.bags, found.weights)):
            if array.rank != 1 or not (array.name or array.value is not None):
                raise Declined("its indices, offsets or weights are not known to have one axis")
        return self._with_fixed_bags(found)

    def _bags(self, table: Term, indices: Term, bounds: Term, dtype: int) -> Lookup:
        """`bounds` are the B + 1 offsets that a loop reads."""
        make = self._make
        counts = (
            make("Shape", indices),
            make("Reshape", make("Size", indices), [-1]),
            make("Unsqueeze", make("Gather", make("Shape", indices), 0), [0]),
        )
        form, args = "offsets", bounds.args
        if bounds.op == "Concat" and len(args) == 2 and args[1] in counts:
            form, bounds = "starts", args[0]
        elif bounds.op == "ScatterElements" and args[1].only() == -1 and args[2] in counts:
            form, bounds = (form, bounds) if bounds.attributes else ("all_offsets", args[0])
        return Lookup(table, indices, (None,), 2, dtype, form=form, bags=bounds)

    def _traced(self, loop: Term) -> Iterator[Lookup]:
        """With `dynamo=False`, the exporter gathers and reduces one slice each turn."""
        make, turn = self._make, self._terms.variable(0, 0, INT64)
        reduction = loop.args[-1]
        if reduction.op not in REDUCTIONS:
            return
        rows, weights = reduction.args[0], None
        if rows.op == "Mul" and reduction.op == "ReduceSum":
            rows, weights = rows.args[0], _first_below(rows.args[1], 2)
        if rows.op != "Gather" or (part := rows.args[1]).op != "Slice":
            return
        table, indices, bounds = rows.args[0], part.args[0], _first_below(part.args[1], 2)
        ends = make("Slice", bounds, [1], [END])
        bag = [make("Unsqueeze", make("Gather", array, turn), [0]) for array in (bounds, ends)]
        rows = make("Gather", table, make("Slice", indices, *bag))
        if weights is not None:
            rows = make("Mul", rows, make("Unsqueeze", make("Slice", weights, *bag), [1]))
        true = self._terms.constant(True, BOOL)
        turns = [make("Gather", make("Shape", ends), 0)]
        if bounds.shape and isinstance(bounds.shape[0], int):
            turns.append(self._terms.constant(bounds.shape[0] - 1))
        body = true, make(reduction.op, rows, [0], keepdims=0)
        if any(loop is self._terms.loop(0, (count, true), body, 0) for count in turns):
            pooling = REDUCTIONS[reduction.op]
            empty = -math.inf if pooling == "max" else 0.0
            found = self._bags(table, indices, bounds, table.dtype)
            yield replace(found, pooling=pooling, weights=weights, empty=empty)

    def _exported(self, loop: Term) -> Iterator[Lookup]:
        """The default exporter gathers all rows first, and appends a bag's to a list each turn."""
        if loop.op != "Loop":
            return
        make = self._make
        read = {t.args[0] for t in loop.inside() if t.op in ("Slice", "Gather")}
        arrays = [term for term in read if not term.loops]
        for rows in (term for term in arrays if term.dtype == FLOAT):
            if (parts := self._parts_of(rows)) is None:
                continue
            table, indices, weights = parts
            for bounds in (term for term in arrays if term.dtype in INTEGERS):
                bags = replace(self._bags(table, indices, bounds, FLOAT), weights=weights)
                assert bags.bags is not None
                count = make("Size", bags.bags)
                count = count if bags.form == "starts" else make("Sub", count, 1)
                yield from self._poolings(loop, bags, rows, bounds, count)

    def _poolings(
        self, loop: Term, bags: Lookup, rows: Term, bounds: Term, count: Term
    ) -> Iterator[Lookup]:
        zeros = self._terms.constant(np.zeros((1, bags.width)), FLOAT)
        paddings = {term.args[1].only() for term in loop.inside() if term.op == "Equal"} - {None}
        for pooling in ("sum",) if bags.weights else REDUCTIONS.values():
            found = replace(bags, pooling=pooling)
            if loop is self._listing(count, self._bag(found, rows, bounds, count, zeros)):
                # This exporter counts what follows the last offset into the last mean or max.
                is_open = found.form == "offsets" and pooling != "sum"
                yield replace(found, form="all_offsets") if is_open else found
            for padding in paddings:
                found = replace(found, padding_idx=padding)
                if loop is self._listing(count, self._padded_bag(found, rows, bounds, zeros)):
                    yield found

    def _parts_of(self, rows: Term) -> tuple[Term, Term, Term | None] | None:
        """The table, the indices and the weights."""
        weights = None
        if rows.op == "Cast":
            rows = rows.args[0]
        if rows.op == "Mul":
            rows, factor = rows.args
            if not self._is_ones(factor):
                if factor.op != "Unsqueeze" or factor.axis(2) != 1:
                    return None
                weights = factor.args[0]
        if rows.op != "Gather" or rows.attributes:
            return None
        require_table(rows.args[0])
        return rows.args[0], rows.args[1], weights

    def _is_ones(self, term: Term) -> bool:
        if term.rank != 2 or not term.shape or term.shape[1] != 1:
            return False
        while term.op in ("Unsqueeze", "Cast", "Expand"):
            term = term.args[0]
        values = term.value if term.tensor is None else self._source.array(term.tensor)
        return values is not None and bool(np.all(values == 1))

    def _listing(self, count: Term, bag: Callable[[Term], Term]) -> Term:
        make, terms = self._make, self._terms
        number, listed = terms.variable(0, 2, INT64), terms.variable(0, 3, TensorProto.UNDEFINED)
        following = make("Add", number, 1)
        inputs = OMITTED, make("Less", 0, count), terms.constant(0), make("SequenceEmpty")
        body = (
            make("Less", following, count),
            following,
            make("SequenceInsert", listed, bag(number)),
        )
        return terms.loop(0, inputs, body, 1)

    def _bag(
        self, found: Lookup, rows: Term, bounds: Term, count: Term, zeros: Term
    ) -> Callable[[Term], Term]:
        make, size = self._make, self._make("Shape", found.indices)

        def bag(number: Term) -> Term:
            at = make("Reshape", number, [-1])
            start = make("Slice", bounds, at, make("Add", at, 1))
            end = make("Slice", bounds, make("Add", at, 1), make("Add", at, 2))
            own, is_last = (
                make("Slice", rows, start, end),
                make("Equal", number, make("Sub", count, 1)),
            )
            pooled = make("ReduceSum", own, [0])
            if found.pooling == "mean":
                left = make("Sub", size, start)
                quotient = make("Div", pooled, make("Cast", left, to=FLOAT))
                last = make("If", make("Greater", left, 0), quotient, pooled)
                pooled = make("If", is_last, last, make("ReduceMean", own, [0]))
            elif found.pooling == "max":
                own = make("If", is_last, make("Slice", rows, start, size), own)
                pooled = make("ReduceMax", own, [0])
            return make("If", make("Equal", start, end), zeros, pooled)

        return bag

    def _padded_bag(
        self, found: Lookup, rows: Term, bounds: Term, zeros: Term
    ) -> Callable[[Term], Term]:
        """With a padding_idx, an inner loop lists the positions that count."""
        make, terms = self._make, self._terms
        assert found.table.tensor is not None
        table_rows = found.table.tensor.dims[0]

        def bag(number: Term) -> Term:
            if not 0 <= found.padding_idx < table_rows:
                return OMITTED
            start, end = (
                make("Gather", bounds, number),
                make("Gather", bounds, make("Add", number, 1)),
            )
            listed, at = terms.variable(1, 2, INT64), terms.variable(1, 3, INT64)
            index = make("Gather", found.indices, at)
            row = make("If", make("Less", index, 0), make("Add", index, table_rows), index)
            counts = make("Not", make("Equal", row, found.padding_idx))
            longer = make("Concat", listed, make("Reshape", at, [-1]), axis=0)
            following = make("Add", at, 1)
            body = make("Less", following, end), make("If", counts, longer, listed), following
            kept = terms.loop(1, (OMITTED, make("Less", start, end), [], start), body, 0)
            reduction = next(op for op, name in REDUCTIONS.items() if name == found.pooling)
            pooled = make(reduction, make("Gather", rows, kept), [0])
            return make("If", make("Equal", make("Size", kept), 0), zeros, pooled)

        return bag

    def _with_fixed_bags(self, found: Lookup) -> Lookup:
        """PyTorch flattens indices of two axes, and makes offsets for them."""
        matrix, bags = _unflattened(found.indices), found.bags
        weights = found.weights and _unflattened(found.weights)
        if not matrix or not matrix.shape or not bags or None in matrix.shape:
            return found
        if found.weights and (not weights or weights.shape != matrix.shape):
            return found
        batch, length = matrix.shape
        if bags.value is not None and isinstance(batch, int) and isinstance(length, int):
            is_regular = np.array_equal(
                bags.value, np.arange(batch + (found.form != "starts")) * length
            )
        elif bags.op == "Range" and found.form == "starts":
            first, total, step = bags.args
            is_regular = (
                first.only() == 0 and _size(step) == length and self._is_size(total, matrix)
            )
        else:
            is_regular = False
        if not is_regular:
            return found
        return replace(
            found, indices=matrix, weights=weights, form="last_axis", bags=None, dims=(batch,)
        )

    def _is_size(self, total: Term, matrix: Term) -> bool:
        if total is self._make("ReduceProd", self._make("Shape", matrix), keepdims=0):
            return True
        sizes = tuple(map(_size, total.args))
        return total.op == "Mul" and matrix.shape in (sizes, sizes[::-1])


def _first_below(term: Term, depth: int) -> Term:
    for _ in range(depth):
        term = term.args[0] if term.args else term
    return term


def _unflattened(term: Term) -> Term | None:
    is_flattened = term.op == "Reshape" and term.args[1].only() is not None
    return term.args[0] if is_flattened and term.args[0].rank == 2 else None


def _size(term: Term) -> Dim:
    """The size of some axis, if that is what a scalar holds."""
    if term.value is not None:
        size: int | None = term.only()
        return size
    if term.op not in ("Gather", "Squeeze") or (shape := term.args[0]).op != "Shape":
        return None
    sizes = (shape.args[0].shape or ())[shape.attributes.get("start") : shape.attributes.get("end")]
    axis = term.axis(len(sizes)) if term.op == "Gather" else 0 if len(sizes) == 1 else None
    return None if axis is None else sizes[axis]
