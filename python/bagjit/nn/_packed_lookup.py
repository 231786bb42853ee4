"""A lookup in one quantized table, by whichever way the caller allows."""

from typing import Any

import torch
from torch import Tensor

from bagjit import _C
from bagjit._extension._native import is_watched
from bagjit._extension._ops import library, ops
from bagjit._operations._pool import attach, pool
from bagjit._plan import (
    MODES,
    NO_PADDING,
    NO_POOLING,
    UNPOOLED,
    Feature,
    Form,
    Lookups,
    append,
    count_of_bags,
)
from bagjit._pytorch._arguments import (
    lookups_of_table,
    over_values,
    padding_of,
    plan_of_table,
    pooling_in,
)
from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._onnx_node import Node
from bagjit._pytorch._packed_rows import PackedRows, as_rows, unguarded
from bagjit.nn._quantized_layout import format_of, is_fp8


def padding_in(padding_idx: int | None, weight: Tensor, row_map: Tensor | None) -> int:
    """A module's attribute is negative only if it was assigned after the module was built."""
    if padding_idx is None:
        return NO_PADDING
    if padding_idx >= 0:
        return padding_idx
    return padding_of(padding_idx, len(weight if row_map is None else row_map))


def pool_or_record(*arguments: Any) -> Tensor:
    """Takes the arguments of `_pool_packed`."""
    if not is_watched():
        input, offsets, weights, weight, row_map, layout, code, width, mode, last, pad, dtype = (
            arguments
        )
        mode, packed = ... if mode == UNPOOLED else mode, (code, width, dtype)
        plan = plan_of_table(mode, offsets is not None, last, pad, False, False, packed)
        if type(weight) is PackedRows:  # fx took the weight from its module
            weight = weight.stored
        if results := _C.pool(plan, (weight, layout, row_map, input, offsets, weights), attach):
            return results[0]
    if torch.jit.is_tracing() and not in_onnx_export():
        return ops.pool_packed.default(*arguments)  # type: ignore[no-any-return]
    return _pool_packed(*arguments)


def _pool_packed(
    input: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    weight: Tensor,
    row_map: Tensor | None,
    layout: Tensor,
    code: int,
    width: int,
    mode: str,
    include_last_offset: bool,
    padding_idx: int | None,
    dtype: torch.dtype,
) -> Tensor:
    tables = [as_rows(unguarded(weight)), layout]
    padding, map_at = padding_in(padding_idx, tables[0], row_map), append(tables, row_map)
    feature = Feature(0, pooling_in(mode), padding, width, code=code, layout=1, row_map=map_at)

    def look_up(indices: Tensor) -> Tensor:
        call = lookups_of_table(feature, indices, offsets, sample_weights, include_last_offset)
        if not can_run(indices) and in_onnx_export():
            return _in_onnx(call, unguarded(weight), row_map, layout, dtype)
        return pool(tables, call, dtype)[0]

    return over_values(look_up, input) if mode == UNPOOLED else look_up(input)


def add_packed_table(
    node: Node, weight: Tensor, row_map: Tensor | None, layout: Tensor, code: int
) -> None:
    """An exporter cannot read a tensor, so an FP8 table's scale stays in its layout."""
    format = format_of(code)
    node.add(
        table=weight, format=format, row_map=row_map, layout=layout if is_fp8(format) else None
    )


def _in_onnx(
    call: Lookups, weight: Tensor, row_map: Tensor | None, layout: Tensor, dtype: torch.dtype
) -> Tensor:
    indices, bags, weights, form, (feature,) = call
    node, pools = Node("Lookup"), feature.pooling != NO_POOLING
    add_packed_table(node, weight, row_map, layout, feature.code)
    padding = int(feature.padding_idx) if pools else NO_PADDING
    node.add(width=feature.width, pooling=MODES[feature.pooling], padding_idx=padding)
    node.add_input(form if pools else Form.COLUMNS, indices, bags, weights)
    shape = [count_of_bags(indices, bags, form)] if pools else indices.shape
    return node.output((*shape, feature.width), dtype)


# For TorchScript, whose tracer cannot record the lists that `bagjit::pool` takes.
library.define(
    "pool_packed(Tensor input, Tensor? offsets, Tensor? sample_weights, Tensor weight, "
    "Tensor? row_map, Tensor layout, int code, int width, str mode, bool include_last_offset, "
    "int? padding_idx, ScalarType dtype) -> Tensor"
)
library.impl("pool_packed", _pool_packed, "CompositeImplicitAutograd")
