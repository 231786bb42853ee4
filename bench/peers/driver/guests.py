"""The peers that only Python can call, set up on a cell's own memory."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Guest:
    peer: str
    setting: str
    call: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of indices and offsets
    environment: dict[str, str] = field(default_factory=dict)


def borrow(address: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


class Cell:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.format: str = fields["format"]
        self.output: str = fields["output"]
        self.width: int = fields["width"]
        self.pooled: bool = fields["pooled"]
        calls, lookups = fields["calls"], fields["lookups"]
        self.bytes = borrow(fields["table"], torch.uint8, fields["rows"], fields["row_bytes"])
        indices = borrow(fields["indices"], torch.int32, calls, lookups)
        offsets = borrow(fields["offsets"], torch.int32, calls, fields["bags"] + 1)
        self.batches = list(zip(indices, offsets, strict=True))
        self.weights = None
        if fields["weighted"]:
            self.weights = borrow(fields["weights"], torch.float32, lookups)


def pytorch(cell: Cell) -> Iterator[Guest]:
    quantized = {
        "int8": torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default,
        "int4": torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default,
        "int2": torch.ops.quantized.embedding_bag_2bit_rowwise_offsets.default,
    }
    weights = cell.weights
    if operator := quantized.get(cell.format):
        yield Guest(
            "pytorch",
            "",
            lambda indices, offsets: operator(
                cell.bytes, indices, offsets, False, 0, False, weights, None, True
            ),
        )
    elif cell.format == cell.output:
        table = cell.bytes.view(FLOATS[cell.format])
        weights = None if weights is None else weights.to(table.dtype)

        # The operators under torch.nn.functional, without its checks in Python.
        def call(indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            if not cell.pooled:
                return torch.embedding(table, indices)
            return torch.embedding_bag(table, indices, offsets, False, 0, False, weights, True)[0]

        yield Guest("pytorch", "", call)


def table_batched(cell: Cell) -> Iterator[Guest]:
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
        BoundsCheckMode,
        EmbeddingLocation,
    )
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    if not cell.pooled or not (cell.format in ("fp32", "fp16") or cell.format.endswith("_tbe")):
        return
    kind = SparseType(cell.format.removesuffix("_tbe"))
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", len(cell.bytes), cell.width, kind, EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=SparseType(cell.output),
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    # What initialize_weights does, without allocating a second table.
    module.initialize_logical_weights_placements_and_offsets()
    module.weights_host = cell.bytes.view(-1)
    module.weight_initialized = True
    yield Guest(
        "fbgemm-gpu-cpu",
        "",
        lambda indices, offsets: module.forward(indices, offsets, cell.weights),
    )


def zentorch(cell: Cell) -> Iterator[Guest]:
    options = (False, 0, False, cell.weights, True, -1)
    # It has no fp16, and refuses bf16 on a processor without instructions for it.
    floats = ("fp32", "bf16") if torch.cpu._is_avx512_bf16_supported() else ("fp32",)
    if cell.format == cell.output and cell.format in floats and cell.pooled:
        table = cell.bytes.view(FLOATS[cell.format])
        operator = torch.ops.zentorch.zentorch_embedding_bag.default
    elif cell.format == "int4" and cell.width % 8 == 0:
        table = cell.bytes.view(torch.int32)
        operator = torch.ops.zentorch.zentorch_quant_embedding_bag.default
        options = (4, torch.float32, *options)
    else:
        return
    for setting, algorithm in (("native", "1"), ("fbgemm", "2")):
        yield Guest(
            "zentorch",
            setting,
            lambda indices, offsets: operator(table, indices, offsets, *options),
            {"ZENDNNL_EMBAG_ALGO": algorithm},
        )
