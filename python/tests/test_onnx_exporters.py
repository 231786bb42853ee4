"""The converter on what PyTorch's two exporters really write."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("onnxscript")
from onnx_support import assert_same_outputs, converted, onnx, operators

NAMES = ["indices", "starts", "offsets", "weights", "ids", "id_weights"]
ROWS = 9


class Bags(nn.Module):
    def __init__(self, has_padding, dtype=torch.float32):
        super().__init__()
        settings = [
            {"mode": mode, "include_last_offset": last}
            for mode, last in (("sum", True), ("mean", False), ("mean", True), ("max", False))
        ]
        settings += [{"mode": "mean", "padding_idx": 3, "include_last_offset": True}] * has_padding
        settings += [{"mode": "max", "padding_idx": -1}] * has_padding
        self.bags = nn.ModuleList(nn.EmbeddingBag(ROWS, 4, **own) for own in settings)
        self.weighted, self.words = nn.EmbeddingBag(ROWS, 3, mode="sum"), nn.Embedding(ROWS, 5)
        self.to(dtype).eval()

    def forward(self, indices, starts, offsets, weights, ids, id_weights):
        pooled = [bag(indices, offsets if bag.include_last_offset else starts) for bag in self.bags]
        pooled += [self.weighted(indices, starts, weights), self.weighted(ids, None, id_weights)]
        kept = (ids != 0).unsqueeze(-1).to(weights.dtype)
        pooled.append((self.words(ids) * kept).sum(1) / kept.sum(1).clamp(min=1))
        return torch.cat([*pooled, self.words(ids[:, 1])], 1)


def batch(lengths, least=0, dtype=np.float32):
    draw = np.random.default_rng(len(lengths))
    offsets, shape = np.cumsum([0, *lengths]), (len(lengths), 5)
    indices, ids = (draw.integers(least, ROWS, size) for size in (offsets[-1], shape))
    weights, id_weights = (draw.random(size).astype(dtype) for size in (offsets[-1], shape))
    return dict(zip(NAMES, (indices, offsets[:-1], offsets, weights, ids, id_weights), strict=True))


def exported(folder, dynamo, is_dynamic=True, dtype=torch.float32, **options):
    arrays = tuple(map(torch.from_numpy, batch([2, 0, 5]).values()))
    arrays = tuple(array.to(dtype) if array.is_floating_point() else array for array in arrays)
    if is_dynamic and dynamo:
        options["dynamic_shapes"] = [{0: torch.export.Dim.DYNAMIC}] * len(NAMES)
    elif is_dynamic:
        sizes = "lookups", "bags", "bounds", "lookups", "bags", "bags"
        options["dynamic_axes"] = {name: {0: size} for name, size in zip(NAMES, sizes, strict=True)}
    path = folder / "exported.onnx"
    torch.onnx.export(
        Bags(dynamo, dtype), arrays, path, input_names=NAMES, dynamo=dynamo, **options
    )
    return onnx.load(path)


@pytest.fixture(scope="module", params=[False, True], ids=["traced", "default"])
def original(request, tmp_path_factory):
    return exported(tmp_path_factory.mktemp("exported"), request.param)


def test_every_bag_goes_into_one_node(original, tmp_path):
    new, report = converted(original, tmp_path)
    assert (operators(new), report.left) == (["Lookup"], {})
    lengths = [2, 0, 5], [1], [0, 0], [3, 9, 0], [*range(40)]
    batches = [batch(own, least) for own in lengths for least in (0, -ROWS)]
    assert_same_outputs(original, new, *batches)


def inner_nodes(graph):
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from attribute.g.node
                yield from inner_nodes(attribute.g)


def changes_of(node):
    """Each gives the node another meaning."""
    others = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul", "Not": "Identity"}
    others |= {"Less": "Greater", "Greater": "Less", "Equal": "Less"}
    others |= dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax"), "ReduceMin")
    if node.op_type in others:
        yield lambda node: setattr(node, "op_type", others[node.op_type])
    if node.op_type in ("Slice", "Less", "Concat"):
        yield lambda node: node.input.insert(-2 if len(node.input) == 2 else 1, node.input.pop())
    if node.op_type == "If":
        yield swap_branches
    if node.op_type == "Constant":
        yield add_one


def swap_branches(node):
    first, second = node.attribute
    first.name, second.name = second.name, first.name


def add_one(node):
    tensor = node.attribute[0].t
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(np.asarray(onnx.numpy_helper.to_array(tensor) + 1))
    )


def test_a_loop_that_differs_in_one_node_stays(original, tmp_path):
    nodes = enumerate(inner_nodes(original.graph))
    changes = [(position, change) for position, node in nodes for change in changes_of(node)]
    for position, change in random.Random(0).sample(changes, 25):
        model = copy.deepcopy(original)
        change(node := list(inner_nodes(model.graph))[position])
        new, report = converted(model, tmp_path)
        assert operators(new).count("Loop") == 1, node
        assert any("not a loop that PyTorch" in reason for reason in report.left.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dynamo", "options"),
    [
        *((dynamo, {"is_dynamic": False}) for dynamo in (False, True)),
        *((dynamo, {"dtype": torch.float16}) for dynamo in (False, True)),
        *((False, {"opset_version": opset}) for opset in (11, 13, 17)),
        *((True, {"opset_version": opset}) for opset in (18, 23)),
    ],
    ids=str,
)
def test_other_settings_of_the_exporters(dynamo, options, tmp_path):
    original = exported(tmp_path, dynamo, **options)
    new, report = converted(original, tmp_path)
    assert (operators(new).count("Lookup"), report.left) == (1, {})
    dtype, tolerance = (np.float16, 1e-2) if "dtype" in options else (np.float32, 1e-5)
    assert_same_outputs(original, new, batch([4, 3, 0], -ROWS, dtype), tolerance=tolerance)
