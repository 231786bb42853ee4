"""Packs a table with bagjit's own quantizer, some rows at a time."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from bagjit_onnx._files import Source
from bagjit_onnx._library import call

FORMATS = "bf16", "fp16", "int8", "int4", "int2", "fp8_e4m3", "fp8_e5m2"
FORMAT_OF = {TensorProto.FLOAT: "fp32", TensorProto.BFLOAT16: "bf16", TensorProto.FLOAT16: "fp16"}
_INFINITY_IN = {"fp16": 0x7C00, "bf16": 0x7F80}


def row_bytes(format: str, width: int) -> int:
    size = ctypes.c_int64()
    call("private_row_bytes", format.encode(), ctypes.c_int64(width), ctypes.byref(size))
    return size.value


@dataclass
class Packed:
    table: TensorProto
    format: str
    scale: float

    @classmethod
    def of(cls, source: Source, table: TensorProto, format: str) -> "Packed":
        scale = ctypes.c_float(1)
        if format.startswith("fp8"):
            peak = np.max([np.abs(rows).max() for rows in source.rows(table)])
            if np.isfinite(peak):  # otherwise packing names the row
                call(
                    "private_fp8_scale", format.encode(), ctypes.c_float(peak), ctypes.byref(scale)
                )
        return cls(table, format, scale.value)

    def header(self, name: str) -> TensorProto:
        rows, width = self.table.dims
        for dtype, format in FORMAT_OF.items():
            if format == self.format:
                return TensorProto(name=name, data_type=dtype, dims=[rows, width])
        dims = [rows, row_bytes(self.format, width)]
        return TensorProto(name=name, data_type=TensorProto.UINT8, dims=dims)

    def pieces(self, source: Source) -> Iterator[bytes]:
        first = 0
        for rows in source.rows(self.table):
            packed = np.empty((len(rows), row_bytes(self.format, rows.shape[1])), np.uint8)
            arguments = *map(ctypes.c_int64, rows.shape), ctypes.c_float(self.scale), packed.ctypes
            try:
                call("private_pack", self.format.encode(), rows.ctypes, *arguments)
                if (infinity := _INFINITY_IN.get(self.format)) and np.any(
                    (packed.view("<u2") & 0x7FFF == infinity) & ~np.isinf(rows)
                ):
                    raise ValueError(f"a value is too large for {self.format}")
            except ValueError as error:
                where = f", counting from its row {first}" * (first != 0)
                raise ValueError(f"cannot quantize {self.table.name!r}{where}: {error}") from None
            first += len(rows)
            yield packed.tobytes()
