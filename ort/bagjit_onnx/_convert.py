"""Finds a model's lookups, and replaces those that gain by it."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import NodeProto, helper

from bagjit_onnx import _files, _graphs
from bagjit_onnx._files import Source, size_of
from bagjit_onnx._gathers import Gathers, is_gather_of_rows
from bagjit_onnx._graphs import label_of, reads
from bagjit_onnx._lookup import Declined, Lookup
from bagjit_onnx._loops import Loops
from bagjit_onnx._nodes import DOMAIN, Writer
from bagjit_onnx._quantize import Packed, row_bytes
from bagjit_onnx._terms import REDUCTIONS, Term, Terms

_OLDEST_OPSET = 9
_POOLS = *REDUCTIONS, "Div", "Loop", "ConcatFromSequence"
_MOST_JOINS = 2  # each pools the bags again, so past this a copy is faster


@dataclass
class Report:
    found: list[Lookup]  # replaced or not
    replaced: dict[str, list[Lookup]] = field(default_factory=dict)  # by the new node's name
    left: dict[str, str] = field(default_factory=dict)  # why, by the name of a node or table
    quantized: dict[str, tuple[int, int]] = field(default_factory=dict)  # bytes before and after
    written: tuple[Path, ...] = ()


@dataclass
class _Rewrite:
    writer: Writer
    nodes: list[NodeProto] = field(default_factory=list)
    kept: list[NodeProto] = field(default_factory=list)
    replaced: dict[str, list[Lookup]] = field(default_factory=dict)


class _Converter:
    def __init__(self, source: Source) -> None:
        self._source, model = source, source.model
        self._opset = _graphs.opset_of(model)
        if self._opset < _OLDEST_OPSET:
            raise ValueError(
                f"the model has opset {self._opset}: must have {_OLDEST_OPSET} or later"
            )
        _graphs.tidy(model)
        self._graph = model.graph
        self._terms = Terms(source, _graphs.inferred_types(model))
        self._values = self._terms.values
        self._lookups: dict[Term, Lookup] = {}
        self._reasons: dict[Term, str] = {}  # by a Gather or a loop's result
        self._find()
        joined = (name for node in self._graph.node if _is_concat(node) for name in node.input)
        self._joins = Counter(self._values.get(name) for name in joined)

    def _find(self) -> None:
        gathers = Gathers(self._source, self._terms, self._lookups)
        loops = Loops(self._source, self._terms)
        origins: dict[Term, Term] = {}
        for node in self._graph.node:
            self._terms.add(node)
            term = self._values[node.output[0]] if node.output else None
            if term is None or term.name != node.output[0]:
                continue
            earlier = (origins[arg] for arg in term.args if arg in origins)
            origin = term if is_gather_of_rows(term) else next(earlier, term)
            try:
                if lookup := loops.follow(term) or gathers.follow(term):
                    self._lookups[term], origins[term] = lookup, origin
            except Declined as reason:
                self._reasons.setdefault(origin, str(reason))
                self._reasons.setdefault(term.args[0] if term.op in _POOLS else term, str(reason))

    def _lookup_at(self, name: str) -> Lookup | None:
        return self._lookups.get(self._values[name]) if name in self._values else None

    def _rewritten(self, packed: dict[Term, Packed]) -> _Rewrite:
        """From the outputs back, so that only what is still needed stays."""
        nodes = list(self._graph.node)
        positions = {name: position for position, node in enumerate(nodes) for name in node.output}
        taken = _graphs.names_in(self._graph)
        result = _Rewrite(Writer(self._terms, self._opset, taken, positions, packed))
        needed = {value.name for value in self._graph.output}
        for position, node in reversed(list(enumerate(nodes))):
            if needed.isdisjoint(node.output):
                continue
            lookup = self._lookup_at(node.output[0])
            if lookup and (
                node.op_type in _POOLS or (node.op_type == "Gather" and lookup.table in packed)
            ):
                new = _write(result, [lookup], lookup.rank - 1, node, node.output[0], position)
            elif _is_concat(node):
                new = self._joined(result, node, position)
            else:
                new = [node]
                result.kept.append(node)
            result.nodes += reversed(new)
            needed.update(*map(reads, new))
        result.nodes.reverse()
        return result

    def _joinable(self, name: str, axis: int) -> bool:
        if (lookup := self._lookup_at(name)) is None:
            return False
        if lookup.pooling != "none" and self._joins[self._values[name]] > _MOST_JOINS:
            return False
        return -lookup.rank <= axis < lookup.rank and lookup.outer <= axis % lookup.rank

    def _joined(self, result: _Rewrite, concat: NodeProto, position: int) -> list[NodeProto]:
        """One node for each run of lookups among its inputs."""
        axis = helper.get_node_attr_value(concat, "axis")
        nodes, inputs = [], []
        for joins, run in itertools.groupby(concat.input, lambda name: self._joinable(name, axis)):
            names = list(run)
            if not joins or len(names) == 1:
                inputs += names
                continue
            lookups = [self._lookups[self._values[name]] for name in names]
            is_whole = len(names) == len(concat.input)
            output = concat.output[0]
            inputs.append(output if is_whole else result.writer.fresh(f"{output}_lookups"))
            nodes += _write(result, lookups, axis % lookups[0].rank, concat, inputs[-1], position)
            if is_whole:
                return nodes
        rest = NodeProto()
        rest.CopyFrom(concat)
        rest.input[:] = inputs
        result.kept.append(rest)
        return [*nodes, rest]

    def _to_pack(self, format: str, patterns: Sequence[str], report: Report) -> dict[Term, Packed]:
        """A table that `patterns` names is packed, or it is an error."""
        tables = dict.fromkeys(lookup.table for lookup in self._lookups.values())
        for pattern in patterns:
            if not any(_is_named(table, [pattern]) for table in tables):
                known = ", ".join(repr(table.name) for table in tables) or "none"
                raise ValueError(f"no table matches {pattern!r}. The model has: {known}")
        for name in self._converted_tables():
            report.left[name] = "it is not quantized, since it is converted: use the original model"
        chosen = {
            table: Packed(table.tensor, format, 1.0)
            for table in tables
            if table.tensor is not None and (not patterns or _is_named(table, patterns))
        }
        rewrite = self._rewritten(chosen)
        readers = dict.fromkeys((v.name for v in self._graph.output), "the graph's outputs")
        readers |= {name: repr(label_of(node)) for node in rewrite.kept for name in reads(node)}
        used = {lookup.table for lookups in rewrite.replaced.values() for lookup in lookups}
        packed = {}
        for table, plan in chosen.items():
            rows, width = plan.table.dims
            try:
                if table.name in readers or table in self._weights_and_masks():
                    raise ValueError(f"it is read by {readers.get(table.name, 'a lookup')} too")
                sizes = size_of(plan.table), rows * row_bytes(format, width)
                if sizes[1] >= sizes[0] and not patterns:
                    raise ValueError(f"{format} would not make it smaller")
            except ValueError as reason:
                if patterns:
                    raise ValueError(f"cannot quantize {table.name!r}: {reason}") from None
                report.left[table.name] = f"it is not quantized, since {reason}"
                continue
            if table in used:
                packed[table] = Packed.of(self._source, plan.table, format)
                report.quantized[table.name] = sizes
        return packed

    def _converted_tables(self) -> list[str]:
        """Those of floats that an earlier conversion gave to the operator."""
        nodes = (n for n in self._graph.node if (n.domain, n.op_type) == (DOMAIN, "Lookup"))
        names = (n.input[at] for n in nodes for at in helper.get_node_attr_value(n, "table"))
        return [name for name in names if self._values[name].dtype in _graphs.FLOATS]

    def _weights_and_masks(self) -> set[Term]:
        """The constants that a node reads as they are, and what its added steps read."""
        found: set[Term] = set()
        left = [lookup.weights for lookup in self._lookups.values() if lookup.weights]
        left += [lookup.keep for lookup in self._lookups.values() if lookup.keep]
        while left:
            found.add(term := left.pop())
            left += () if term.name else term.args
        return found

    def _why_left(self, node: NodeProto) -> str | None:
        term = self._values[node.output[0]]
        if is_gather_of_rows(term) and node.op_type == "Gather":
            table = term.args[0]
            if table.op not in ("Constant", "Unknown") and term not in self._lookups:
                return None
            plain = "its rows are needed as they are, and only quantizing would gain on that"
            return self._reasons.get(term, plain)
        is_function = any(
            (node.domain, node.op_type) == (function.domain, function.name)
            for function in self._source.model.functions
        )
        if not is_function and next(_graphs.subgraphs(node), None) is None:
            return None
        tables = (self._values[name] for name in reads(node) if name in self._values)
        if not any(t in self._lookups or (t.tensor is not None and t.rank == 2) for t in tables):
            return None
        for name in node.output:
            if name in self._values and self._values[name] in self._reasons:
                return self._reasons[self._values[name]]
        if node.op_type == "Loop":
            return "it is not a loop that PyTorch's exporters write for a bag"
        return "lookups inside a subgraph or a function are not converted"

    def convert(self, format: str | None, patterns: Sequence[str], path: Path) -> Report:
        report = Report(list(self._lookups.values()))
        packed = self._to_pack(format, patterns, report) if format else {}
        rewrite = self._rewritten(packed)
        report.replaced = dict(reversed(rewrite.replaced.items()))
        for node in reversed(rewrite.kept):
            if reason := self._why_left(node):
                report.left[label_of(node)] = reason
        contents = {table.name: plan.pieces(self._source) for table, plan in packed.items()}
        if rewrite.replaced:
            self._apply(rewrite, packed.values())
        report.written = _files.save(self._source, contents, path)
        return report

    def _apply(self, rewrite: _Rewrite, packed: Iterable[Packed]) -> None:
        graph, model = self._graph, self._source.model
        _graphs.set_nodes(graph, rewrite.nodes)
        ends = {value.name for value in (*graph.input, *graph.output)}
        live = ends.union(*map(reads, graph.node), *(node.output for node in graph.node))
        headers = [plan.header(plan.table.name) for plan in packed]
        retyped = {tensor.name for tensor in headers}
        shapes = [value for value in rewrite.writer.shapes if value.name not in ends]
        for values, dropped in (
            (graph.initializer, retyped),
            (graph.value_info, retyped | {value.name for value in shapes}),
        ):
            for position in reversed(range(len(values))):
                if values[position].name not in live or values[position].name in dropped:
                    del values[position]
        graph.initializer.extend([*headers, *rewrite.writer.constants.values()])
        graph.value_info.extend(shapes)
        if all(opset.domain != DOMAIN for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(DOMAIN, 1))


def _write(
    result: _Rewrite, lookups: list[Lookup], axis: int, old: NodeProto, output: str, position: int
) -> list[NodeProto]:
    """A node that gives the old one's output takes its name too."""
    name = old.name if old.name and output == old.output[0] else ""
    name = name or result.writer.fresh(f"{label_of(old)}/Lookup")
    result.replaced[name] = lookups
    return result.writer.write(lookups, axis, name, output, position)


def _is_concat(node: NodeProto) -> bool:
    return node.op_type == "Concat" and _graphs.is_standard(node)


def _is_named(table: Term, patterns: Sequence[str]) -> bool:
    return any(table.name == p or fnmatch.fnmatchcase(table.name, p) for p in patterns)


def convert(
    original: Path, converted: Path, format: str | None = None, tables: Sequence[str] = ()
) -> Report:
    source = Source(original)
    _files.require_other_files(source, converted)
    return _Converter(source).convert(format, tables, converted)
