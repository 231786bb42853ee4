"""A Python program written against bagjit_onnx 0.3.0. Never edit it: see README.md."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import bagjit_onnx

MODELS = Path(__file__).resolve().parents[1] / "fixtures/models"
BAGS = """
<ir_version: 8, opset_import: ["" : 17]>
bags (int64[batch, length] ids) => (float[batch, 2] sums)
<float[3, 2] films = {1, 2, 4, 8, 16, 32}, int64[1] axes = {1}> {
  rows = Gather(films, ids)
  sums = ReduceSum<keepdims = 0>(rows, axes)
}
"""
LIVE = """
<ir_version: 8, opset_import: ["" : 17, "ai.bagjit" : 1]>
live (int64[batch, length] bags) => (float[batch, 1] sums) {
  sums = ai.bagjit.ModelLookup
    <path = "tables.safetensors", form = "last_axis", indices = [0], width = [1]>(bags)
}
"""


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(bagjit_onnx.library_path())
    return onnxruntime.InferenceSession(model, options)


def convert():
    onnx.save(onnx.parser.parse_model(BAGS), "model.onnx")
    command = "convert model.onnx fast.onnx --quantize bf16 --table fil* --compare --batch 2"
    subprocess.run([sys.executable, "-m", "bagjit_onnx", *command.split()], check=True)
    assert [node.domain for node in onnx.load("fast.onnx").graph.node] == ["ai.bagjit"]
    (sums,) = session_of("fast.onnx").run(None, {"ids": np.array([[0, 1], [2, -1]])})
    assert sums.tolist() == [[5, 10], [32, 64]]


def update():
    """Row 3 of the table is NaN at first, and then 8."""
    shutil.copy(MODELS / "nan.safetensors", "tables.safetensors")
    session = session_of(onnx.parser.parse_model(LIVE).SerializeToString())
    feed = {"bags": np.array([[1, 3]])}
    assert np.isnan(session.run(None, feed)[0].item())
    bagjit_onnx.update("tables.safetensors", MODELS / "finite.safetensors")
    assert session.run(None, feed)[0].item() == 10


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    convert()
    update()
