"""The operator by itself: its errors, and nodes that no converter wrote."""

import numpy as np
import pytest
from onnx_support import Graph, converted, session_of, table_of

TABLE = table_of(9, 4)
INPUTS = {"ids": np.array([1, 2, 3, 4]), "bags": np.array([0, 1])}


def node(table=TABLE, **changes):
    graph = Graph()
    inputs = graph.input(np.int64, None, name="ids"), graph.input(np.int64, None, name="bags")
    attributes = {"format": "fp32", "width": [4], "pooling": "sum", "form": "starts"}
    attributes |= {"table": [0], "indices": [1], "bags": [2]} | changes.pop("of", {}) | changes
    given = {name: value for name, value in attributes.items() if value is not None}
    return graph.model(graph.Lookup(table, *inputs, domain="ai.bagjit", **given))


@pytest.mark.parametrize("bad", [9, -10, 2**40, -(2**63)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_bad_index_names_the_node_and_the_session_goes_on(bad, is_masked, tmp_path):
    graph = Graph()
    ids = graph.input(np.int64, "batch", 2, name="ids")
    rows = graph.Gather(graph.constant(TABLE, "items"), ids)
    if is_masked:
        rows = graph.Where(graph.Unsqueeze(graph.Equal(ids, 0), axes=[2]), np.float32(0), rows)
    original = graph.model(graph.ReduceSum(rows, axes=[1], keepdims=0))
    session = session_of(converted(original, tmp_path)[0])
    message = rf"'{original.graph.node[-1].name}'.*index {bad} must be in \[-9, 9\): 'ids'.*'items'"
    with pytest.raises(Exception, match=message):
        session.run(None, {"ids": np.array([[-1, 2], [3, bad]])})
    assert np.array_equal(session.run(None, {"ids": np.array([[1, 2]])})[0][0], TABLE[1] + TABLE[2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"of": {"table": [1]}}, "'ids' must be an initializer"),
        ({"of": {"table": [3]}}, "table holds 3"),
        ({"indices": [-1]}, "indices holds -1"),
        ({"indices": None}, "indices has 0 values"),
        ({"indices": [1, 1], "bags": [2, 2], "form": "starts starts"}, "one for each of 1"),
        ({"width": [5]}, "no fp32 table of width 5"),
        ({"format": "int8"}, "no int8 table"),
        ({"table": np.zeros((9, 11), np.uint8), "format": "int8"}, "no int8 table"),
        ({"format": "int3"}, "format holds int3"),
        ({"pooling": "sum sum"}, "pooling has 2 values"),
        ({"bags": None}, "needs an input in bags"),
        ({"form": "each"}, "takes no input in bags"),
        ({"padding_idx": [9]}, "padding_idx = 9"),
        ({"padding_idx": 1}, "padding_idx must be a list"),
        ({"row_map": [0]}, "must be a list of int32"),
        ({"row_shape": [-2, -2]}, "out of range"),
        ({"row_shape": [3]}, "must hold 4 values"),
        ({"batch_rank": -1}, "batch_rank"),
    ],
)
def test_a_wrong_node_is_refused_as_the_model_loads(changes, message):
    with pytest.raises(Exception, match=message):
        session_of(node(**changes))


@pytest.mark.parametrize(
    ("changes", "inputs", "message"),
    [
        ({}, {"bags": [1, 2]}, r"offsets\[0\] = 1"),
        ({}, {"bags": [0, 5]}, "must not pass"),
        ({}, {"ids": [1, -1]}, r"index -1 must be in \[0, 9\)"),
        ({"form": "offsets"}, {"bags": []}, "must hold the last offset"),
        ({"form": "all_offsets"}, {}, "must end at 4"),
        ({"form": "lengths"}, {"bags": [2, 3]}, "the indices left"),
        ({"column": [0]}, {}, "must have a column 0"),
        ({"weights": [1]}, {}, "must be float32"),
        ({"batch_rank": 0}, {}, "must have the size 1"),
    ],
)
def test_wrong_inputs_are_errors_of_the_run(changes, inputs, message):
    given = INPUTS | {name: np.array(values, np.int64) for name, values in inputs.items()}
    with pytest.raises(Exception, match=message):
        session_of(node(**changes)).run(None, given)


def test_batches_of_joined_features_must_agree(tmp_path):
    graph = Graph()
    rows = [graph.Gather(TABLE, graph.input(np.int64, None, name=name)) for name in INPUTS]
    new, _ = converted(graph.model(graph.Concat(*rows, axis=1)), tmp_path)
    with pytest.raises(Exception, match=r"'bags' have the shape \[2\]: must have \[4\]"):
        session_of(new).run(None, INPUTS)


def test_threads_change_no_bit():
    random = np.random.default_rng(0)
    lengths = random.integers(30, size=3000)
    inputs = {"ids": random.integers(9, size=lengths.sum()), "bags": lengths}
    model = node(form="lengths", pooling="max", empty=[-7.0])
    alone, together = (session_of(model, threads).run(None, inputs)[0] for threads in (1, 3))
    bags = np.split(inputs["ids"], lengths.cumsum()[:-1])
    assert np.array_equal(alone, [TABLE[bag].max(0, initial=-7) for bag in bags])
    assert np.array_equal(alone, together)
