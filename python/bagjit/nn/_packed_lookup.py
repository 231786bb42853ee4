"""A lookup in one quantized table, by whichever way the caller allows."""

from typing import Any

import torch
from torch import Tensor

from bagjit._extension import _native
from bagjit._extension._ops import library, ops
from bagjit._operations._forward import pool
from bagjit._operations._lookups import NO_PADDING
from bagjit._pytorch._arguments import padding_of
from bagjit._pytorch._captured import in_onnx_export
from bagjit._pytorch._handback import can_run
from bagjit._pytorch._packed_rows import PackedRows, as_rows, unguarded
from bagjit.nn._calls import UNPOOLED, lookups_in, over_values


def padding_in(padding_idx: int | None, weight: Tensor, row_map: Tensor | None) -> int:
    """A module's attribute is negative only if it was assigned after the module was built."""
    if padding_idx is None:
        return NO_PADDING
    if padding_idx >= 0:
        return padding_idx
    return padding_of(padding_idx, len(weight if row_map is None else row_map))


def pool_or_record(*arguments: Any) -> Tensor:
    if not _native.is_watched():
        if type(arguments[3]) is PackedRows:  # fx took the weight from its module
            arguments = unguarded(arguments)
        if (output := _native.lookup_packed(*arguments)) is not None:
            return output
    if not can_run(arguments[0]):
        if in_onnx_export():
            raise NotImplementedError(
                "ONNX has no operator for the packed rows of a quantized table: export an "
                "Embedding or EmbeddingBag.from_pretrained(table.dequantize()) with its settings"
            )
        if torch.jit.is_tracing():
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
    weight = as_rows(unguarded(weight))
    padding = padding_in(padding_idx, weight, row_map)

    def look_up(indices: Tensor) -> Tensor:
        call = lookups_in(
            indices, offsets, sample_weights, mode, include_last_offset, padding, width
        )
        companions = row_map, layout
        return pool([weight], call, dtype, False, packing=(code, width), companions=companions)[0]

    return over_values(look_up, input) if mode == UNPOOLED else look_up(input)


# For TorchScript, whose tracer cannot record the lists that `bagjit::pool` takes.
library.define(
    "pool_packed(Tensor input, Tensor? offsets, Tensor? sample_weights, Tensor weight, "
    "Tensor? row_map, Tensor layout, int code, int width, str mode, bool include_last_offset, "
    "int? padding_idx, ScalarType dtype) -> Tensor"
)
library.impl("pool_packed", _pool_packed, "CompositeImplicitAutograd")
