"""Small graphs, and running them before and after conversion."""

import itertools
import os

import numpy as np
import pytest

try:
    import onnx
    import onnxruntime
    from onnx import helper, numpy_helper

    import bagjit_onnx
    from bagjit_onnx._convert import convert
except ImportError as error:
    if os.environ.get("BAGJIT_REQUIRE_ONNX"):
        raise
    pytest.skip(f"{error}: see docs/onnx.md", allow_module_level=True)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """`graph.Add(a, b)` adds a node, and gives its output's name. Arrays become initializers."""

    def __init__(self, opset=18):
        self.opset = opset
        self.nodes, self.inputs, self.constants = [], [], []
        self._numbers = itertools.count()

    def input(self, dtype, *shape, name=None):
        name = name or f"input{next(self._numbers)}"
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def constant(self, value, name=None):
        name = name or f"constant{next(self._numbers)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def __getattr__(self, op):
        def add(*inputs, axes=None, outputs=1, **attributes):
            since = 18 if op in ("ReduceMean", "ReduceMax") else 13
            if axes is not None and self.opset >= since:
                inputs += (np.array(axes),)
            elif axes is not None:
                attributes["axes"] = axes
            names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
            name = f"{op}{next(self._numbers)}"
            made = [f"{name}.{i}" for i in range(outputs)]
            self.nodes.append(helper.make_node(op, names, made, name, **attributes))
            return made if outputs > 1 else made[0]

        return add

    def model(self, *outputs, dtype=np.float32):
        ends = [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ends, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain for node in self.nodes):
            opsets.append(helper.make_opsetid("ai.bagjit", 1))
        return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def session_of(model, threads=1, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.register_custom_ops_library(bagjit_onnx.library_path())
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])


def converted(model, folder, *options):
    """The new model, and the report."""
    onnx.save(model, folder / "in.onnx")
    report = convert(folder / "in.onnx", folder / "out.onnx", *options)
    return onnx.load(folder / "out.onnx"), report


def operators(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def assert_same_outputs(original, new, *all_inputs, tolerance=1e-5):
    sessions = session_of(original, optimized=False), session_of(new)
    for inputs in all_inputs:
        for wanted, got in zip(*(session.run(None, inputs) for session in sessions), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def table_of(rows, width, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width)).astype(dtype)
