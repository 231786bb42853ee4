"""A collection as one node of ONNX, if it has a quantized table, for which ONNX has no operator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bagjit._plan import UNPOOLED, Form, count_of_bags
from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._onnx_node import Node
from bagjit._pytorch._packed_rows import table_of
from bagjit.nn._layouts import Given
from bagjit.nn._members import Member, feature_of, has_bags, takes_last_offset
from bagjit.nn._packed_lookup import add_packed_table
from bagjit.nn._plain import are_plain
from bagjit.nn._quantized import QuantizedTable

_FLOAT_FORMATS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def is_one_node(modules: Sequence[Member]) -> bool:
    floats = [module for module in modules if not isinstance(module, QuantizedTable)]
    if len(floats) == len(modules) or not in_onnx_export() or not are_plain(modules):
        return False
    return all(m.max_norm is None and m.weight.dtype in _FLOAT_FORMATS for m in floats)


def held_in_onnx(tables: Sequence[Member], given: Given, dtype: torch.dtype) -> Tensor:
    """`tables` has each feature's."""
    node, width = Node("Lookup"), 0
    for table in tables:
        rows = table_of(table)
        if isinstance(table, QuantizedTable):
            own_width = table.embedding_dim
            add_packed_table(node, rows, table.row_map, table.layout, table._code)
        else:
            own_width = int(rows.shape[1])
            node.add(table=rows, format=_FLOAT_FORMATS[rows.dtype], row_map=None, layout=None)
        padding = feature_of(0, table).padding_idx if has_bags(table) else None
        node.add(width=own_width, pooling=getattr(table, "mode", UNPOOLED), padding_idx=padding)
        width += own_width
    sums = [getattr(table, "mode", "sum") in ("sum", UNPOOLED) for table in tables]
    batch = add_inputs(node, given, [takes_last_offset(table) for table in tables], sums)
    return node.output((batch, width), dtype)


def add_inputs(
    node: Node, given: Given, last_offsets: Sequence[bool], weighted: Sequence[bool]
) -> int:
    """Takes a collection's input in the layout that it has. Returns the size of the batch."""
    indices, offsets, lengths, weights, _ = given
    count, bags = len(weighted), offsets if lengths is None else lengths
    if isinstance(indices, Tensor) and (
        (offsets is not None and lengths is not None) or indices.ndim != (2 if bags is None else 1)
    ):
        raise ValueError(
            "indices must be [B, F], or have 1 dimension and either offsets or lengths"
        )
    if isinstance(weights, Tensor) and not any(weighted):
        raise ValueError("per_sample_weights: no feature takes them")
    form = Form.OFFSETS if lengths is None else Form.LENGTHS
    if isinstance(indices, Tensor) and bags is not None:
        node.add_input(form, indices, bags, weights)
        return count_of_bags(indices, bags, form) // count
    if isinstance(indices, Tensor):
        for at, is_weighted in enumerate(weighted):
            column = weights[:, at] if weights is not None and is_weighted else None
            node.add_input(Form.COLUMNS, indices, None, column, at)
        return indices.shape[0]
    for at, own in enumerate(indices):
        own_bags, own_weights = (None if each is None else each[at] for each in (bags, weights))
        own_form = form if lengths is not None or last_offsets[at] else Form.STARTS
        if own_bags is None:
            own_form = Form.COLUMNS if own.ndim == 1 else Form.FIXED
        node.add_input(own_form, own, own_bags, own_weights)
    return count_of_bags(own, own_bags, own_form)
