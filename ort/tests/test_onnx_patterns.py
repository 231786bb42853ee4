"""Seeded random graphs keep their outputs, and near misses stay as they are."""

import numpy as np
import pytest
from onnx_support import (
    Graph,
    assert_same_outputs,
    converted,
    onnx,
    onnx_type,
    operators,
    table_of,
)

ROWS, COLUMNS = 9, 3


class RandomGraph:
    """Features of the shape [batch, width], joined in one of several ways."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.graph = Graph(self.pick(11, 13, 17, 18))
        self.dtype = self.pick(np.float32, np.float32, np.float32, np.float16)
        self.batch, self.length = self.pick("batch", "batch", 1, 4), self.pick("length", 1, 5)
        self.makers, self.tables, self.side_outputs = {}, [], []
        self.plain = 0  # features that gain nothing by themselves

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def input(self, dtype, shape, least=0, end=None):
        def make(sizes):
            size = [sizes.get(dim, dim) for dim in shape]
            if end is None:
                return self.random.standard_normal(size).astype(dtype)
            return self.random.integers(least, end, size).astype(dtype)

        name = self.graph.input(dtype, *shape)
        self.makers[name] = make
        return name

    def inputs(self, batch, length):
        return {
            name: make({"batch": batch, "length": length}) for name, make in self.makers.items()
        }

    def table(self, width):
        known = [name for name, own in self.tables if own == width]
        if known and self.pick(True, False):
            return self.pick(known[0], self.graph.Identity(known[0]))
        values = table_of(ROWS, width, self.dtype, self.random.integers(99))
        self.tables.append((self.graph.constant(values), width))
        return self.tables[-1][0]

    def indices(self, *bag):
        graph, dtype = self.graph, self.pick(np.int64, np.int32)
        draw = {"least": self.pick(0, -ROWS), "end": ROWS}
        way, column = self.pick("own", "own", "gather", "slice", "split"), self.pick(0, 2)
        if way == "own":
            name = self.input(dtype, (self.batch, *bag), **draw)
        else:
            whole = self.input(dtype, (self.batch, COLUMNS, *bag), **draw)
            if way == "gather":
                name = graph.Gather(whole, np.array(column), axis=1)
            elif way == "slice":
                name = graph.Squeeze(graph.Slice(whole, [column], [column + 1], [1]), axes=[1])
            else:
                count = {"num_outputs": COLUMNS} if graph.opset >= 18 else {}
                parts = graph.Split(whole, axis=1, outputs=COLUMNS, **count)
                name = graph.Squeeze(parts[column], axes=[1])
        if dtype == np.int32 and self.pick(True, False):
            return graph.Cast(name, to=onnx_type(np.int64)), np.int64
        return name, dtype

    def weights(self):
        batch, length = self.batch, self.length
        shape = self.pick((batch, length), (batch, length), (1, length), (length,), (batch, 1))
        if self.pick(True, False):
            return self.input(self.dtype, (*shape, 1))
        return self.graph.Unsqueeze(self.input(self.dtype, shape), axes=[self.pick(-1, len(shape))])

    def mask(self, indices, dtype):
        """Of the shape [batch, length, 1], and true for what counts."""
        graph, way = self.graph, self.pick("padding", "padding", "positive", "input")
        if way == "input":
            keep = self.input(np.bool_, (self.batch, self.length), end=2)
        elif way == "positive":
            keep = graph.Greater(indices, np.array(0, dtype))
        else:
            keep = graph.Not(graph.Equal(indices, np.array(self.pick(0, 3, -1), dtype)))
        return graph.Unsqueeze(keep, axes=[2])

    def pooled(self, width):
        graph, (indices, index_type) = self.graph, self.indices(self.length)
        rows = graph.Gather(self.table(width), indices)
        kind = self.pick("plain", "weighted", "where", "times mask", "masked mean", "masked max")
        op, number = "ReduceSum", self.dtype
        if kind == "plain":
            op = self.pick("ReduceSum", "ReduceMean", "ReduceMax")
        elif kind == "weighted":
            op = self.pick("ReduceSum", "ReduceMean")
            for _ in range(self.pick(1, 1, 2)):
                rows = graph.Mul(*self.random.permutation([rows, self.weights()]).tolist())
        elif kind == "where":
            rows = graph.Mul(rows, self.weights()) if self.pick(True, False) else rows
            drop = graph.Not(self.mask(indices, index_type))
            rows = graph.Where(drop, number(0), rows)
        elif kind == "masked max":
            fill = -np.inf if self.length == "length" else self.pick(-np.inf, -1e4)
            op, rows = "ReduceMax", graph.Where(self.mask(indices, index_type), rows, number(fill))
        else:
            ones = graph.Cast(self.mask(indices, index_type), to=onnx_type(number))
            rows = graph.Mul(rows, ones)
        keeps = {"keepdims": self.pick(0, 1)}
        # ONNX Runtime's own reductions overlook a negative axis if their input is empty.
        axis = 1 if self.length == "length" or self.batch == "batch" else self.pick(1, -2)
        result = getattr(graph, op)(rows, axes=[axis], **keeps)
        if kind == "masked mean":
            count = graph.ReduceSum(ones, axes=[1], **keeps)
            if self.pick(True, True, False):
                count = graph.Max(count, number(self.pick(1, 1e-3)))
            result = graph.Div(result, count)
        return self.without_axis(result, width) if keeps["keepdims"] else result

    def without_axis(self, name, width):
        way = self.pick("Squeeze", "Flatten", "Reshape")
        if way == "Reshape":
            return self.graph.Reshape(name, [-1, width])
        return self.graph.Squeeze(name, axes=[1]) if way == "Squeeze" else self.graph.Flatten(name)

    def feature(self, width):
        kind = self.pick("pooled", "pooled", "pooled", "row", "row of one", "dense")
        if kind == "dense":
            return self.input(self.dtype, (self.batch, width))
        if kind == "pooled":
            result = self.pooled(width)
        else:
            self.plain += 1
            result = self.graph.Gather(self.table(width), self.indices(*[1] * (kind != "row"))[0])
            if kind != "row":
                result = self.without_axis(result, width)
            elif self.pick(True, False):
                result = self.graph.Mul(result, self.input(self.dtype, (self.batch, 1)))
        if self.pick(True, False, False, False):
            self.side_outputs.append(self.pick(result, self.graph.Neg(result)))
        return result

    def model(self):
        graph, join = (
            self.graph,
            self.pick("side by side", "side by side", "stack", "rows", "apart"),
        )
        width = self.pick(1, 4, 19)
        widths = [self.pick(1, 4, 19) if join == "side by side" else width for _ in range(6)]
        features = [self.feature(width) for width in widths[: self.pick(1, 2, 4, 6)]]
        if join == "stack":
            features = [graph.Unsqueeze(name, axes=[1]) for name in features]
        if join == "apart":
            outputs = [graph.Identity(name) for name in features]
        else:
            features += features[:1] * self.pick(0, 1)
            axis = {"side by side": self.pick(1, -1), "stack": self.pick(1, -2), "rows": 0}[join]
            outputs = [graph.Concat(*features, axis=axis)]
        if self.tables and self.pick(True, False):
            outputs.append(graph.Abs(self.tables[0][0]))
        if self.pick(True, False):
            graph.nodes.reverse()
        return graph.model(*outputs, *self.side_outputs, dtype=self.dtype)


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_random_graphs_keep_their_outputs(first, tmp_path):
    for seed in range(first, first + 20):
        print("seed", seed)
        graph = RandomGraph(seed)
        original = graph.model()
        new, report = converted(original, tmp_path)
        assert not any(op.startswith("Reduce") or op == "Div" for op in operators(new))
        assert len(report.left) <= graph.plain
        sizes = (3, 4), (1, 1), (0, 2), (2, 0), (40, 7)
        tolerance = 1e-5 if graph.dtype == np.float32 else 2e-2
        assert_same_outputs(original, new, *(graph.inputs(*s) for s in sizes), tolerance=tolerance)


def test_concatenated_lookups_become_one_node(tmp_path):
    graph = Graph()
    columns, bags = (
        graph.input(np.int32, "b", 2, name="x"),
        graph.input(np.int64, "b", "n", name="y"),
    )
    rows = [graph.Gather(table_of(9, 4), graph.Gather(columns, i, axis=1)) for i in (0, 1)]
    ones = graph.Cast(graph.Unsqueeze(graph.Not(graph.Equal(bags, 0)), axes=[2]), to=1)
    total = graph.ReduceSum(graph.Mul(graph.Gather(table_of(9, 4), bags), ones), axes=[1])
    mean = graph.Div(total, graph.Clip(graph.ReduceSum(ones, axes=[1]), np.float32(1)))
    stack = graph.Concat(*(graph.Unsqueeze(row, axes=[1]) for row in rows), mean, axis=1)
    original = graph.model(stack)
    new, _ = converted(original, tmp_path)
    assert operators(new) == ["Lookup"]
    inputs = {"x": np.int32([[1, -2], [8, 0]]), "y": np.array([[0, 0, 0], [-9, 0, 5]])}
    assert_same_outputs(original, new, inputs)


def test_one_history_takes_the_weights_of_many_candidates(tmp_path):
    graph = Graph()
    history = graph.input(np.int64, "a", "b", name="history")
    weights = graph.input(np.float32, "c", "d", 1, name="weights")
    rows = graph.Mul(graph.Gather(table_of(9, 4), history), weights)
    original = graph.model(graph.ReduceSum(rows, axes=[1], keepdims=0))
    new, _ = converted(original, tmp_path)
    assert "ReduceSum" not in operators(new)
    shapes = ((1, 3), (5, 3)), ((5, 1), (1, 3)), ((1, 1), (2, 4)), ((1, 3), (0, 3))
    inputs = [
        {"history": np.arange(a * b).reshape(a, b), "weights": table_of(*own)[..., None]}
        for (a, b), own in shapes
    ]
    assert_same_outputs(original, new, *inputs)


def test_zero_times_an_infinite_row_stays_nan(tmp_path):
    graph, table = Graph(), table_of(9, 4)
    table[0] = np.inf
    ids = graph.input(np.int64, "b", "n", name="ids")
    ones = graph.Cast(graph.Unsqueeze(graph.Not(graph.Equal(ids, 0)), axes=[2]), to=1)
    original = graph.model(graph.ReduceSum(graph.Mul(graph.Gather(table, ids), ones), axes=[1]))
    new, report = converted(original, tmp_path)
    assert report.replaced
    assert_same_outputs(original, new, {"ids": np.array([[0, 1], [2, 3]])})


def summed(graph, rows, axes=(1,)):
    return graph.ReduceSum(rows, axes=list(axes))


def keep(graph):
    return graph.input(np.bool_, 3, 4, 1)


def floats(graph, *shape):
    return graph.input(np.float32, *shape)


def overridable(graph):
    graph.constant(table_of(9, 4), "given")
    return graph.input(np.float32, 9, 4, name="given")


def narrowed(graph, rows):
    return graph.Cast(graph.Cast(rows, to=onnx_type(np.float16)), to=1)


# Each gets the graph, the gathered rows of the shape [3, 4, 4], and their indices.
NEAR_MISSES = {
    "along the batch": (lambda g, rows, _: summed(g, rows, [0]), "last axis"),
    "along the row": (lambda g, rows, _: summed(g, rows, [2]), "last axis"),
    "along two axes": (lambda g, rows, _: summed(g, rows, [0, 1]), "last axis"),
    "along all axes": (lambda g, rows, _: g.ReduceSum(rows), "last axis"),
    "along no axis": (lambda g, rows, _: g.ReduceSum(rows, noop_with_empty_axes=1), "last axis"),
    "along a given axis": (lambda g, rows, _: g.ReduceSum(rows, g.input(np.int64, 1)), "last axis"),
    "min": (lambda g, rows, _: g.ReduceMin(rows, axes=[1]), "as they are"),
    "after Relu": (lambda g, rows, _: summed(g, g.Relu(rows)), "as they are"),
    "transposed": (lambda g, rows, _: summed(g, g.Transpose(rows, perm=[0, 2, 1])), "as they are"),
    "reshaped": (lambda g, rows, _: summed(g, g.Reshape(rows, [6, 2, 4])), "as they are"),
    "rounded": (lambda g, rows, _: summed(g, narrowed(g, rows)), "as they are"),
    "added to": (lambda g, rows, _: summed(g, g.Add(rows, floats(g, 3, 4, 1))), "as they are"),
    "column weights": (lambda g, rows, _: summed(g, g.Mul(rows, floats(g, 4))), "each index"),
    "maybe those": (lambda g, rows, _: summed(g, g.Mul(rows, floats(g, 3, 4, "n"))), "each index"),
    "more axes": (lambda g, rows, _: summed(g, g.Mul(rows, floats(g, 2, 3, 4, 1))), "each index"),
    "weighted max": (
        lambda g, rows, _: g.ReduceMax(g.Mul(rows, floats(g, 3, 4, 1)), axes=[1]),
        "weighted rows",
    ),
    "filled with 1": (
        lambda g, rows, _: summed(g, g.Where(keep(g), rows, np.float32(1))),
        "fills in",
    ),
    "filled with an input": (
        lambda g, rows, _: summed(g, g.Where(keep(g), rows, floats(g, 1))),
        "fills in",
    ),
    "max with zeros": (
        lambda g, rows, _: g.ReduceMax(g.Where(keep(g), rows, np.float32(0)), axes=[1]),
        "fills in",
    ),
    "mean with zeros": (
        lambda g, rows, _: g.ReduceMean(g.Where(keep(g), rows, np.float32(0)), axes=[1]),
        "fills in",
    ),
    "columns": (lambda g, _, ids: summed(g, g.Gather(table_of(4, 9), ids, axis=1)), None),
    "table is an input": (lambda g, _, ids: summed(g, g.Gather(floats(g, 9, 4), ids)), "an input"),
    "table may be given": (lambda g, _, ids: summed(g, g.Gather(overridable(g), ids)), "an input"),
    "table of doubles": (
        lambda g, _, ids: g.Cast(summed(g, g.Gather(table_of(9, 4, np.float64), ids)), to=1),
        "float32",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_with_a_reason(name, tmp_path):
    build, reason = NEAR_MISSES[name]
    graph = Graph()
    ids = graph.input(np.int64, 3, 4)
    original = graph.model(build(graph, graph.Gather(table_of(9, 4), ids), ids))
    new, report = converted(original, tmp_path)
    assert new == original
    assert reason in " ".join(report.left.values()) if reason else not report.left


@pytest.mark.parametrize(
    "divisor",
    [
        lambda g, ones: g.Max(summed(g, ones), np.float32(2)),
        lambda g, ones: g.Add(summed(g, ones), np.float32(1e-3)),
        lambda g, ones: g.Clip(summed(g, ones), np.float32(1), np.float32(2)),
        lambda g, ones: summed(g, ones, [0]),
        lambda g, ones: summed(g, g.Sub(np.float32(1), ones)),
    ],
)
def test_another_divisor_makes_no_mean(divisor, tmp_path):
    graph = Graph()
    ids = graph.input(np.int64, 3, 3, name="ids")
    ones = graph.Cast(graph.Unsqueeze(graph.Not(graph.Equal(ids, 0)), axes=[2]), to=1)
    total = summed(graph, graph.Mul(graph.Gather(table_of(9, 4), ids), ones))
    original = graph.model(graph.Div(total, divisor(graph, ones)))
    new, _ = converted(original, tmp_path)
    assert {"Lookup", "Div"} <= set(operators(new))
    assert_same_outputs(original, new, {"ids": np.array([[0, 0, 1], [2, 3, 4], [0, 5, 6]])})


def test_constant_indices_and_a_table_in_a_branch(tmp_path):
    graph, inner = Graph(), Graph()
    table = graph.constant(table_of(9, 4), "table")
    pooled = summed(graph, graph.Gather(table, [[1, -2], [0, 0]]))
    inner.Gather(table, inner.constant([3], "row"))
    inner.nodes[0].output[0] = "inner"
    branch = inner.model("inner").graph
    chosen = graph.If(graph.input(np.bool_, name="c"), then_branch=branch, else_branch=branch)
    original = graph.model(graph.Add(pooled, chosen))
    new, report = converted(original, tmp_path, "int8")
    assert operators(new) == ["Lookup", "If", "Add"]
    assert sorted("too" in why or "subgraph" in why for why in report.left.values()) == [True] * 2
    assert_same_outputs(original, new, {"c": np.array(True)})


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_weights_from_a_constant_node_of_any_type(dtype, tmp_path):
    graph = Graph()
    rows = graph.Gather(table_of(9, 4), graph.input(np.int64, "b", 3, name="ids"))
    weights = graph.Constant(value=onnx.numpy_helper.from_array(dtype([[[2], [0], [1]]])))
    original = graph.model(summed(graph, graph.Mul(rows, graph.Cast(weights, to=1))))
    new, _ = converted(original, tmp_path)
    assert "ReduceSum" not in operators(new)
    assert_same_outputs(original, new, {"ids": np.array([[0, 1, -1]])})


def test_a_count_that_is_cast_back_to_zero_stays_zero(tmp_path):
    graph = Graph()
    ids = graph.input(np.int64, "b", 2, name="ids")
    ones = graph.Cast(graph.Unsqueeze(graph.Not(graph.Equal(ids, 0)), axes=[2]), to=1)
    total = summed(graph, graph.Mul(graph.Gather(table_of(9, 4), ids), ones))
    count = graph.Cast(graph.Max(summed(graph, ones), np.float32(0.5)), to=onnx_type(np.int64))
    original = graph.model(graph.Div(total, graph.Cast(count, to=1)))
    assert_same_outputs(original, converted(original, tmp_path)[0], {"ids": [[0, 0], [0, 1]]})


def test_a_batch_that_was_freed_after_the_export(tmp_path):
    graph = Graph()
    ids = graph.Abs(graph.input(np.int64, 1, 3, name="ids"))
    sums = [summed(graph, graph.Gather(table_of(9, 4, seed=seed), ids)) for seed in (0, 1)]
    original = onnx.shape_inference.infer_shapes(graph.model(graph.Concat(*sums, axis=0)))
    for value in *original.graph.input, *original.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = f"{value.name}_0"
    new, _ = converted(original, tmp_path)
    assert "ReduceSum" not in operators(new)
    assert_same_outputs(original, new, {"ids": np.arange(9).reshape(3, 3)})
