"""What a graph reads, its order and its shapes."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

Dim = int | str | None
Shape = tuple[Dim, ...]

FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
INTEGERS = TensorProto.INT32, TensorProto.INT64
INVENTED = "unk__"  # how shape inference starts the name of a size


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {output.name for output in graph.output}.union(*map(reads, graph.node))
        names |= used - _defined_in(graph)
    return names - {""}


def _defined_in(graph: GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names |= {tensor.values.name for tensor in graph.sparse_initializer}
    return names.union(*(node.output for node in graph.node))


def names_in(graph: GraphProto) -> set[str]:
    """Of its values and nodes, at any depth."""
    inner = (names_in(subgraph) for node in graph.node for subgraph in subgraphs(node))
    return _defined_in(graph).union((node.name for node in graph.node), *inner)


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def label_of(node: NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def opset_of(model: ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def tidy(model: ModelProto) -> None:
    """Sorts the nodes, which some optimizers do not, and makes each table an initializer."""
    graph = model.graph
    if model.ir_version < 4:  # where each initializer is listed as an input, and is still constant
        constants = {tensor.name for tensor in graph.initializer}
        for position in reversed(range(len(graph.input))):
            if graph.input[position].name in constants:
                del graph.input[position]
        model.ir_version = 4
    nodes = []
    for node in graph.node:
        is_constant = node.op_type == "Constant" and is_standard(node)
        if is_constant and len((tensor := node.attribute[0].t).dims) == 2:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    set_nodes(graph, _sorted(nodes))


def _sorted(nodes: list[NodeProto]) -> list[NodeProto]:
    makers = {name: position for position, node in enumerate(nodes) for name in node.output}
    waiting = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for position, earlier in enumerate(waiting):
        for maker in earlier:
            readers[maker].append(position)
    ready, order = [position for position, earlier in enumerate(waiting) if not earlier], []
    while ready:
        order.append(nodes[done := heapq.heappop(ready)])
        for position in readers[done]:
            waiting[position].remove(done)
            if not waiting[position]:
                heapq.heappush(ready, position)
    if len(order) != len(nodes):
        raise ValueError("the graph has a cycle")
    return order


def type_of(value: ValueInfoProto) -> tuple[int, Shape | None]:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return tensor.elem_type, None
    return tensor.elem_type, tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def inferred_types(model: ModelProto) -> dict[str, tuple[int, Shape | None]]:
    """Of the main graph's values, from a copy without the large tensors."""
    graph = model.graph
    light = ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for field in "node", "input", "output", "value_info":
        getattr(light.graph, field).extend(getattr(graph, field))
    for value in light.graph.input:  # a name lets a size be recognized later on
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.dim_param and (not dim.HasField("dim_value") or dim.dim_value < 0):
                dim.dim_param = f"{INVENTED}{value.name}_{axis}"
    inputs = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name in inputs:
            continue
        if math.prod(tensor.dims) <= 64:
            light.graph.initializer.append(tensor)
        else:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(info)
    noted = _inferred(light)
    for value in *light.graph.value_info, *light.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    fresh = _inferred(light)
    # Whoever frees an input's size after the export leaves the old one in the graph's other notes.
    free = {dim.dim_param for v in light.graph.input for dim in v.type.tensor_type.shape.dim}
    is_stale = any(
        isinstance(old, int) and new in free
        for name in noted.keys() & fresh.keys()
        for old, new in zip(noted[name][1] or (), fresh[name][1] or (), strict=False)
    )
    return fresh if is_stale else noted


def _inferred(light: ModelProto) -> dict[str, tuple[int, Shape | None]]:
    try:
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(f"the model's shapes do not agree: {error}") from error
    values = *light.graph.value_info, *light.graph.output, *light.graph.input
    return {value.name: type_of(value) for value in values}
