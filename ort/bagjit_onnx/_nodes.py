"""Writes lookups as a node of the operator, with the few nodes that it needs around it."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bagjit_onnx._graphs import INTEGERS, INVENTED
from bagjit_onnx._lookup import Lookup
from bagjit_onnx._quantize import FORMAT_OF, Packed
from bagjit_onnx._terms import Term, Terms

DOMAIN = "ai.bagjit"
_NOT_MASKED = 2**63 - 1
_ABSENT = {"column": -1, "bags": -1, "weights": -1, "padding_idx": -1, "masked": _NOT_MASKED}
_ABSENT |= {"empty": 0, "scale": 1}


def without_widening(indices: Term) -> Term:
    is_widened = indices.op == "Cast" and indices.args[0].dtype == TensorProto.INT32
    return indices.args[0] if is_widened and indices.dtype == TensorProto.INT64 else indices


def _one_column(term: Term) -> tuple[Term, int] | None:
    """For `array[:, k : k + 1]`."""
    if term.op not in ("Slice", "Split") or not (shape := term.args[0].shape) or len(shape) < 2:
        return None
    if not isinstance(columns := shape[1], int):
        return None
    if term.op == "Split":
        sizes = term.args[1].value if len(term.args) > 1 else np.ones(1)
        is_even = sizes is not None and np.all(sizes == 1) and term.attributes["of"] == columns
        if is_even and term.attributes.get("axis", 0) % len(shape) == 1:
            return term.args[0], term.attributes["output"]
    elif len(term.args) == 5 and None not in (bounds := [arg.only() for arg in term.args[1:]]):
        start, end, axis, step = bounds
        if axis % len(shape) == 1 and step == 1 and len(taken := range(columns)[start:end]) == 1:
            return term.args[0], taken[0]
    return None


def _column_of(indices: Term, may_lose_last_axis: bool) -> tuple[Term, int]:
    """The operator picks `array[:, k]` by itself, faster than a node for each feature would."""
    found = None
    if indices.op == "Gather" and indices.args[1].rank == 0 and (rank := indices.args[0].rank):
        column = indices.args[1].only()
        if indices.attributes.get("axis", 0) % rank == 1 and column is not None and column >= 0:
            found = indices.args[0], column
    elif indices.op == "Squeeze" and indices.axis(indices.args[0].rank) == 1:
        found = _one_column(indices.args[0])
    elif may_lose_last_axis and indices.rank == 2:
        found = _one_column(indices)
    array, column = found or (indices, -1)
    return without_widening(array), column


class Writer:
    def __init__(
        self,
        terms: Terms,
        opset: int,
        taken: set[str],
        positions: Mapping[str, int],
        packed: Mapping[Term, Packed],
    ) -> None:
        self._terms, self._opset, self._taken = terms, opset, set(taken)
        self._positions, self._packed = positions, packed
        self.constants: dict[Term, TensorProto] = {}
        self.shapes: list[ValueInfoProto] = []
        # They go before the graph's node at this position.
        self._nodes: list[NodeProto] = []
        self._position = 0
        self._written: dict[Term, str] = {}

    def fresh(self, wanted: str) -> str:
        names = itertools.chain([wanted], (f"{wanted}_{i}" for i in itertools.count(1)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def write(
        self, lookups: Sequence[Lookup], axis: int, name: str, output: str, position: int
    ) -> list[NodeProto]:
        """The nodes that give the lookups' concatenation along `axis`."""
        self._nodes, self._position, self._written = [], position, {}
        inputs: list[str] = []
        features = [self._feature(lookup, inputs) for lookup in lookups]
        attributes: dict[str, object] = {}
        for key in features[0]:
            values = [feature[key] for feature in features]
            if isinstance(values[0], str):
                attributes[key] = " ".join(map(str, values))
            elif any(value != _ABSENT.get(key) for value in values):
                attributes[key] = values
        first = lookups[0]
        row_shape = [sum(lookup.width for lookup in lookups)]
        if axis != first.rank - 1:
            row_shape = [len(lookups), *[1] * (first.rank - axis - 2), first.width]
        attributes |= {"wraps": 1, "batch_rank": axis, "row_shape": row_shape}
        sums = output if first.dtype == TensorProto.FLOAT else self.fresh(f"{output}_float32")
        node = helper.make_node("Lookup", inputs, [sums], name, None, DOMAIN, **attributes)  # type: ignore[arg-type]
        self._nodes.append(node)
        if sums != output:
            self._nodes.append(helper.make_node("Cast", [sums], [output], to=first.dtype))
        # ONNX Runtime needs them for its own fusions, and cannot infer them.
        batch = [None if str(size).startswith(INVENTED) else size for size in first.batch(axis)]
        shape = [*batch, *row_shape]
        self.shapes.append(helper.make_tensor_value_info(sums, TensorProto.FLOAT, shape))
        return self._nodes

    def _feature(self, lookup: Lookup, inputs: list[str]) -> dict[str, int | float | str]:
        def place(term: Term | None) -> int:
            if term is None:
                return -1
            if (name := self._name_of(term)) not in inputs:
                inputs.append(name)
            return inputs.index(name)

        indices, masked = self._masked(lookup)
        indices, column = _column_of(indices, lookup.form == "each" and lookup.weights is None)
        weights = lookup.weights and self._terms.make("Cast", lookup.weights, to=TensorProto.FLOAT)
        packed = self._packed.get(lookup.table)
        return {
            "table": place(lookup.table),
            "format": packed.format if packed else FORMAT_OF[lookup.table.dtype],  # type: ignore[index]
            "width": lookup.width,
            "scale": packed.scale if packed else 1.0,
            "pooling": lookup.pooling,
            "indices": place(indices),
            "column": column,
            "form": lookup.form,
            "bags": place(lookup.bags and without_widening(lookup.bags)),
            "weights": place(weights),
            "padding_idx": lookup.padding_idx,
            "masked": masked,
            "empty": lookup.empty,
        }

    def _masked(self, lookup: Lookup) -> tuple[Term, int]:
        """The indices, and the value among them that is left out."""
        indices, keep = without_widening(lookup.indices), lookup.keep
        if keep is None:
            return indices, _NOT_MASKED
        if keep.op == "Not" and (equal := keep.args[0]).op == "Equal":
            left, right = equal.args
            is_plain = right.only() not in (None, _NOT_MASKED) and not right.rank
            if is_plain and without_widening(left) is indices and right.dtype in INTEGERS:
                return indices, right.only()
        mark = int(np.iinfo(helper.tensor_dtype_to_np_dtype(lookup.indices.dtype)).min)
        marks = self._terms.constant(mark, lookup.indices.dtype)
        return self._terms.make("Where", keep, lookup.indices, marks), mark

    def _name_of(self, term: Term) -> str:
        if term.tensor is None and term.value is not None:
            if term not in self.constants:
                self.constants[term] = numpy_helper.from_array(term.value, self.fresh("constant"))
            return self.constants[term].name
        if term.name and self._positions.get(term.name, -1) < self._position:
            return term.name
        if term not in self._written:  # a step that the patterns added
            args, attributes = term.args, term.attributes
            if term.op == "Squeeze" and self._opset < 13:
                args, attributes = args[:1], {"axes": [(args[0].rank or 0) - 1]}
            inputs = [self._name_of(arg) for arg in args]
            self._written[term] = output = self.fresh(f"{inputs[0]}_{term.op}")
            self._nodes.append(helper.make_node(term.op, inputs, [output], **attributes))
        return self._written[term]
