"""What a quantized table's saved state says about its bytes: three integers.

They are the version, the format and the width. From version 2 the format's upper bits hold the
settings, because loaders that read in place, such as torch.distributed.checkpoint, need the same
keys and shapes in every version. Version 3 is for FP8, and has the scale above the width.
Version 4 is for a pruned table, and one whose weight has three dimensions. Each lookup reads the
layout, in csrc/call.cpp, so it follows whatever copies a state in place.
"""

import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bagjit._plan import MODES, NO_PADDING

# The values of bagjit::Format.
FORMATS = {"int8": 4, "int4": 5, "int2": 6, "int8_tbe": 7, "int4_tbe": 8, "int2_tbe": 9}
FORMATS |= {"fp8_e4m3": 10, "fp8_e5m2": 11, "fp8_tbe": 12}
_NEWEST = 4
_PRUNED = 1 << 13


def format_of(code: int) -> str:
    return next((name for name in FORMATS if FORMATS[name] == code & 255), f"format {code & 255}")


def is_fp8(format: str) -> bool:
    return format.startswith("fp8")


def codes_per_byte(format: str) -> int:
    return 1 if is_fp8(format) else 8 // int(format[len("int")])


def packing_of(format: str, scale: float = 1.0) -> int:
    """The format and the scale, for rows with no layout: see Packing in csrc/tensors.hpp."""
    if format not in FORMATS:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(FORMATS)}")
    if scale == 1:
        return FORMATS[format]
    if not is_fp8(format):
        raise ValueError(f"scale = {scale}: only an FP8 table has one, and this is {format}")
    if not 2.0**-100 <= scale <= 2.0**100:
        raise ValueError(f"scale = {scale}: must be in [2^-100, 2^100]")
    return FORMATS[format] | int.from_bytes(struct.pack("<f", scale), "little") << 8


def code_of(format: str, pooling: int, last_offset: bool, padding: int, pruned: bool) -> int:
    settings = pooling << 8 | bool(last_offset) << 12 | _PRUNED * pruned | (padding + 1) << 16
    return FORMATS[format] | settings


def layout_of(code: int, width: int, packing: int, dimensions: int) -> list[int]:
    """With the earliest version that can say it. `dimensions` are the weight's."""
    version = 3 if code & 255 >= FORMATS["fp8_e4m3"] else 2
    return [4 if dimensions == 3 or code & _PRUNED else version, code, width | packing >> 8 << 32]


def scale_in(layout: list[int]) -> float:
    bits = layout[-1] >> 32 & 0xFFFFFFFF
    return struct.unpack("<f", bits.to_bytes(4, "little"))[0] if bits else 1.0


def settings_of(layout: list[int]) -> dict[str, Any]:
    version, code, _ = layout
    if version == 1:
        return {}
    padding = (code >> 16) - 1
    return {
        "mode": dict(enumerate(MODES)).get(code >> 8 & 15),
        "include_last_offset": bool(code >> 12 & 1),
        "padding_idx": None if padding == NO_PADDING else padding,
    }


def saved_settings(state: Mapping[str, Any], prefix: str, own: list[int]) -> dict[str, Any]:
    """Refuses rows of another format or width. A state with no layout is taken to have `own`'s."""
    dtype = getattr(state.get(prefix + "weight"), "dtype", torch.uint8)
    if dtype != torch.uint8:
        raise RuntimeError(
            f"{prefix}weight was saved as {dtype}: must be packed rows of uint8, so load a float "
            "model before you quantize it"
        )
    if prefix + "layout" not in state:
        return {}
    saved = state[prefix + "layout"].tolist()
    if len(saved) != len(own) or not 1 <= saved[0] <= _NEWEST or _rows(saved) != _rows(own):
        raise RuntimeError(
            f"{prefix}weight was saved as {_describe(saved)}: must be {_describe(own)} or earlier"
        )
    if saved[1] & _PRUNED and not own[1] & _PRUNED and prefix + "row_map" not in state:
        raise RuntimeError(f"{prefix}weight was saved pruned, and the state lacks its row_map")
    return settings_of(saved)


def require_settings(saved: Mapping[str, Any], own: Mapping[str, Any], prefix: str) -> None:
    for name, value in own.items():
        if saved.get(name, value) != value:
            raise RuntimeError(
                f"{prefix}weight was saved with {name}={saved[name]!r}, but the module has "
                f"{name}={value!r}: build it with the saved value, and assign another after loading"
            )


def require_layout(state: dict[str, Any], prefix: str, own: list[int]) -> list[int]:
    """For a module with fixed settings. Leaves `own` in the state, with the saved scale."""
    require_settings(saved_settings(state, prefix, own), settings_of(own), prefix)
    if prefix + "layout" in state:
        own = [*own[:2], int(state[prefix + "layout"][2])]
    state[prefix + "layout"] = torch.tensor(own, device="cpu")
    return own


def _rows(layout: list[int]) -> tuple[int, int]:
    return layout[1] & 255, layout[2] & 0xFFFFFFFF


def _describe(layout: list[int]) -> str:
    if len(layout) != 3:
        return f"layout {layout}"
    code, width = _rows(layout)
    return f"{format_of(code)} of width {width}, state version {layout[0]}"


def pack_like_pytorch(quantized: Tensor) -> Tensor:
    """Their state holds the codes, the scales and the zero points apart."""
    scales = quantized.q_per_channel_scales().float()
    tail = torch.stack([scales, -scales * quantized.q_per_channel_zero_points().float()], dim=1)
    rows, row_bytes = quantized.shape
    if quantized.dtype == torch.quint4x2:
        tail, row_bytes = tail.half(), row_bytes // 2
    codes = quantized.int_repr().flatten()[: rows * row_bytes].view(rows, row_bytes)
    return torch.cat([codes, tail.view(torch.uint8)], dim=1)
