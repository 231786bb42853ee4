"""Runs the blocks of docs/onnx.md in order. Without PyTorch, it stops where that is needed."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from onnx_support import Graph, onnx, table_of

from bagjit_onnx.__main__ import main

PAGE = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """Those of the first example, after the command has converted a model for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bagjit_onnx._compare._SECONDS", 0)
    graph = Graph()
    rows = graph.Gather(table_of(9, 4), graph.input(np.int64, "batch", "length", name="ids"))
    onnx.save(graph.model(graph.ReduceSum(rows, axes=[1], keepdims=0)), "model.onnx")
    main(shlex.split(re.search(r"^python -m bagjit_onnx (.*)", PAGE, re.MULTILINE)[1]))
    exec(BLOCKS[0], names := {})
    return names


def test_the_first_example(names):
    wanted = table_of(9, 4)[[[3, 1, 4], [1, 5, -1]]].sum(1)
    np.testing.assert_allclose(names["pooled"], wanted, rtol=1e-6)


def test_the_examples_with_pytorch(names):
    for module in "bagjit", "onnxscript":
        pytest.importorskip(module)
    for block in BLOCKS[1:]:
        exec(block, names)
    (pooled,) = names["onnxruntime"].InferenceSession("int4.onnx", names["options"]).get_outputs()
    assert pooled.shape == ["batch", 16]
