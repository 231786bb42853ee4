"""A graph's values as expressions, in one spelling. Equal expressions are the same object.

Exporters and opsets write one thing in many ways. Here constants are folded, what changes nothing
is dropped, and axes are always an argument. A pattern is built through the same rules, so comparing
it with a graph takes `is`.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto

from bagjit_onnx._files import Source
from bagjit_onnx._graphs import FLOATS, INTEGERS, Shape, is_standard

Array = NDArray[Any]
END = 2**63 - 1  # of a Slice
REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}

_MOST_VALUES = 1 << 20  # of a constant that is read
_READABLE = *INTEGERS, TensorProto.BOOL, TensorProto.FLOAT, TensorProto.FLOAT16
_WITH_AXES = {"Squeeze", "Unsqueeze", "ReduceProd", *REDUCTIONS}
_KEEPS_TYPE = _WITH_AXES | {
    *("Add", "Clip", "Concat", "Div", "Expand", "Flatten", "Gather", "Max", "Mul", "Range"),
    *("Reshape", "ScatterElements", "Slice", "Split", "Sub"),
}
_GIVES = dict.fromkeys(("Shape", "Size"), TensorProto.INT64)
_GIVES |= dict.fromkeys(("Equal", "Greater", "Less", "Not"), TensorProto.BOOL)
# Any other operator gives a value that equals no other, as a random one must.
_UNDERSTOOD = {*_KEEPS_TYPE, *_GIVES, "Cast", "CastLike", "Identity", "Where", "If", "Loop"}
_UNDERSTOOD |= {"SequenceEmpty", "SequenceInsert", "ConcatFromSequence"}
_DEFAULTS: dict[str, object] = {"keepdims": 1, "saturate": 1, "reduction": b"none"}
_DEFAULTS |= dict.fromkeys(("noop_with_empty_axes", "allowzero", "new_axis", "start"), 0)
# Earlier opsets have these arguments as attributes.
_ONCE_ATTRIBUTES = {
    "Slice": ("starts", "ends", "axes"),
    "Clip": ("min", "max"),
    "Split": ("split",),
}
_ONCE_ATTRIBUTES |= dict.fromkeys(_WITH_AXES, ("axes",))


def _sliced(data: Array, start: Array, end: Array, axes: Array, steps: Array) -> Array:
    if data.ndim != 1 or axes.tolist() != [0] or steps.tolist() != [1]:
        raise ValueError
    return data[start.item() : end.item()]


_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Less": np.less,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
    "Slice": _sliced,
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(axes)),
    "Reshape": lambda data, shape, allowzero=0: data.reshape(shape),
}


@dataclass(eq=False, repr=False)
class Term:
    op: str  # ONNX's name; or "Constant", "Variable" of a loop, "Omitted" or "Unknown"
    args: tuple["Term", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    dtype: int = TensorProto.UNDEFINED
    shape: Shape | None = None
    value: Array | None = None  # of a small constant
    tensor: TensorProto | None = None  # of an initializer of the main graph
    name: str = ""  # its first in the main graph
    loops: frozenset[int] = frozenset()  # the depths of the loops whose variables it uses

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def only(self) -> Any:
        """The value of a constant with one element, or None."""
        return self.value.item() if self.value is not None and self.value.size == 1 else None

    def axis(self, rank: int | None) -> int | None:
        """The one axis that its second argument names, counted from the front."""
        axis = self.args[1].only() if len(self.args) > 1 else None
        return None if axis is None or not rank or not -rank <= axis < rank else int(axis % rank)

    def inside(self) -> Iterator["Term"]:
        """What a loop computes from its variables."""
        seen, left = set(), list(self.args)
        while left:
            if (term := left.pop()).loops and term not in seen:
                seen.add(term)
                left += term.args
                yield term


OMITTED = Term("Omitted")
Operand = Term | int | list[int]


class Terms:
    def __init__(self, source: Source, types: dict[str, tuple[int, Shape | None]]) -> None:
        self._source, self._types = source, types
        self._known: dict[Hashable, Term] = {}
        self.values: ChainMap[str, Term] = ChainMap()  # of the main graph, by name
        graph = source.model.graph
        for value in *graph.input, *(tensor.values for tensor in graph.sparse_initializer):
            self._name(value.name, Term("Unknown"))
        for tensor in graph.initializer:
            if tensor.name not in self.values:  # a run may replace one that is an input too
                self.values[tensor.name] = term = self._tensor(tensor)
                if not term.name:
                    term.name, term.tensor = tensor.name, tensor

    def add(self, node: NodeProto) -> None:
        """Takes the main graph's next node."""
        for name, term in zip(node.output, self._outputs(node, self.values, 0), strict=True):
            self._name(name, term)

    def _name(self, name: str, term: Term) -> None:
        self.values[name] = term
        if term.op == "Constant" and term.value is None:  # too large to read, or of another type
            term.name = term.name or name
        elif term.op != "Constant" and not term.name:
            dtype, term.shape = self._types.get(name, (term.dtype, None))
            term.name, term.dtype = name, dtype or term.dtype

    def constant(self, value: object, dtype: int = TensorProto.INT64) -> Term:
        array = np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(dtype))
        term = Term("Constant", dtype=dtype, shape=array.shape, value=array)
        return self._known.setdefault((dtype, array.shape, array.tobytes()), term)

    def _tensor(self, tensor: TensorProto) -> Term:
        dtype, shape = tensor.data_type, tuple(tensor.dims)
        may_be_table = dtype in FLOATS and len(shape) == 2 and shape[0] > 1
        if may_be_table or dtype not in _READABLE or math.prod(shape) > _MOST_VALUES:
            return Term("Constant", dtype=dtype, shape=shape)
        return self.constant(self._source.array(tensor), dtype)

    def variable(self, depth: int, position: int, dtype: int) -> Term:
        term = Term("Variable", dtype=dtype, loops=frozenset([depth]))
        return self._known.setdefault((depth, position, dtype), term)

    def loop(
        self, depth: int, inputs: Sequence[Operand], body: Sequence[Term], output: int
    ) -> Term:
        """One output of a loop, whose body gives the condition first."""
        term = self.make("Loop", *inputs, *body, inputs=len(inputs), output=output)
        term.loops -= {depth}
        term.dtype = body[output + 1].dtype
        return term

    def make(self, op: str, *operands: Operand, **attributes: Any) -> Term:
        args = [given if isinstance(given, Term) else self.constant(given) for given in operands]
        while args and args[-1] is OMITTED:
            args.pop()
        defaults = _DEFAULTS | ({"axis": 0} if op in ("Gather", "ScatterElements", "Split") else {})
        attributes = {key: value for key, value in attributes.items() if defaults.get(key) != value}
        if op == "Slice":  # whose axes and steps are optional
            defaults_of_one_axis = self.constant([0]), self.constant([1])
            if args[1].only() is not None or args[0].rank == 1 or args[1].loops:
                args += defaults_of_one_axis[len(args) - 3 :]
        if simpler := self._simpler(op, args, attributes) or self._folded(op, args, attributes):
            return simpler
        dtype = attributes.get("to", args[0].dtype if op in _KEEPS_TYPE else _GIVES.get(op, 0))
        dtype = args[1].dtype if op in ("If", "Where") else dtype
        loops = frozenset[int]().union(*(arg.loops for arg in args))
        key = op, tuple(args), repr(sorted(attributes.items()))
        return self._known.setdefault(key, Term(op, tuple(args), attributes, dtype, loops=loops))

    def _simpler(self, op: str, args: list[Term], attributes: dict[str, Any]) -> Term | None:
        if not args:
            return None
        first = args[0]
        if op == "CastLike" and args[1].dtype:
            return self.make("Cast", first, to=args[1].dtype)
        if op == "Identity" or (op == "Cast" and attributes["to"] == first.dtype):
            return first
        if op == "Not" and first.op == "Not":
            return first.args[0]
        if op == "Reshape" and args[1].only() == -1:
            if first.rank == 1:
                return first
            if attributes:
                return self.make(op, *args)
        if op == "Shape" and first.shape is not None:
            sizes = first.shape[attributes.get("start") : attributes.get("end")]
            if all(isinstance(size, int) for size in sizes):
                return self.constant(sizes)
            if attributes and len(sizes) == first.rank:
                return self.make(op, first)
        if op == "Size" and (shape := self.make("Shape", first).value) is not None:
            return self.constant(shape.prod())
        return None

    def _folded(self, op: str, args: list[Term], attributes: dict[str, Any]) -> Term | None:
        values = [arg.value for arg in args if arg.value is not None]
        if not args or len(values) != len(args):
            return None
        if op == "Cast" and attributes["to"] in _READABLE and values[0].dtype.kind in "bi":
            return self.constant(values[0], attributes["to"])
        if op in _FOLDS and all(arg.dtype in INTEGERS and (arg.rank or 0) < 2 for arg in args):
            with contextlib.suppress(ValueError, IndexError, TypeError):
                dtype = _GIVES.get(op, args[0].dtype)
                return self.constant(_FOLDS[op](*values, **attributes), dtype)
        return None

    def _outputs(self, node: NodeProto, scope: ChainMap[str, Term], depth: int) -> list[Term]:
        op, positions = node.op_type, range(len(node.output))
        unknown = [Term("Unknown", loops=frozenset(range(depth))) for _ in positions]
        if not is_standard(node) or (op not in _UNDERSTOOD and op != "Constant"):
            return unknown
        given = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        if op == "Constant":
            ((kind, value),) = given.items()
            if kind.startswith(("value_int", "value_float")):
                return [self._listed(value)]
            return [self._tensor(value)] if kind == "value" else unknown
        args = [scope.get(name, Term("Unknown")) if name else OMITTED for name in node.input]
        if op == "If":
            sides = (self._body(given[f"{s}_branch"], [], scope, depth) for s in ("then", "else"))
            return [self.make(op, args[0], *pair) for pair in zip(*sides, strict=True)]
        if op == "Loop":
            return self._loop_outputs(given["body"], args, scope, depth)[: len(positions)]
        if any(key in given for key in _ONCE_ATTRIBUTES.get(op, ())):
            keys = _ONCE_ATTRIBUTES[op]
            args += [self._listed(given.pop(key)) if key in given else OMITTED for key in keys]
        if op == "Split":
            return [self.make(op, *args, **given, output=i, of=len(positions)) for i in positions]
        return [self.make(op, *args, **given)]

    def _loop_outputs(
        self, graph: GraphProto, args: list[Term], scope: ChainMap[str, Term], depth: int
    ) -> list[Term]:
        """An exporter's order of the carried values varies. Here those that start constant lead."""
        args = [*args, OMITTED, OMITTED][: max(len(args), 2)]
        order = sorted(range(len(args) - 2), key=lambda i: args[i + 2].op != "Constant")
        inputs = [*args[:2], *(args[i + 2] for i in order)]
        variables = [self.variable(depth, 0, TensorProto.INT64)]
        variables.append(self.variable(depth, 1, TensorProto.BOOL))
        for i, start in enumerate(args[2:]):
            variables.append(self.variable(depth, order.index(i) + 2, start.dtype))
        condition, *results = self._body(graph, variables, scope, depth + 1)
        order += range(len(order), len(results))
        body = [condition, *(results[i] for i in order)]
        return [self.loop(depth, inputs, body, order.index(i)) for i in range(len(results))]

    def _listed(self, value: object) -> Term:
        is_float = np.size(value) != 0 and np.asarray(value).dtype.kind == "f"  # type: ignore[arg-type]
        return self.constant(value, TensorProto.FLOAT if is_float else TensorProto.INT64)

    def _body(
        self, graph: GraphProto, variables: list[Term], outer: ChainMap[str, Term], depth: int
    ) -> list[Term]:
        scope = outer.new_child({tensor.name: self._tensor(tensor) for tensor in graph.initializer})
        scope.update(zip((value.name for value in graph.input), variables, strict=False))
        for node in graph.node:
            scope.update(zip(node.output, self._outputs(node, scope, depth), strict=True))
        return [scope.get(value.name, Term("Unknown")) for value in graph.output]
