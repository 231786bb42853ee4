"""What a quantized table's saved state says about its bytes: three integers.

They are the version, the format and the width. From version 2 the format's upper bits hold the
settings, because loaders that read in place, such as torch.distributed.checkpoint, need the same
keys and shapes in every version. Version 3 is for FP8, and has the scale above the width.
"""

import struct
from collections.abc import Mapping
from typing import Any

import torch

from bagjit._operations._lookups import NO_PADDING, NO_POOLING, POOLINGS
from bagjit.nn._calls import UNPOOLED

# The values of bagjit::Format.
FORMATS = {"int8": 4, "int4": 5, "int2": 6, "int8_tbe": 7, "int4_tbe": 8, "int2_tbe": 9}
FORMATS |= {"fp8_e4m3": 10, "fp8_e5m2": 11, "fp8_tbe": 12}
_FP8_VERSION = 3
_MODES = {pooling: mode for mode, pooling in POOLINGS.items()} | {NO_POOLING: UNPOOLED}


def is_fp8(format: str) -> bool:
    return format.startswith("fp8")


def packing_of(format: str, scale: float = 1.0) -> int:
    """The format and the scale as the operators take them: see Packing in csrc/tensors.hpp."""
    if format not in FORMATS:
        raise ValueError(f"format = {format!r}: must be one of {', '.join(FORMATS)}")
    if scale == 1:
        return FORMATS[format]
    if not is_fp8(format):
        raise ValueError(f"scale = {scale}: only an FP8 table has one, and this is {format}")
    if not 2.0**-100 <= scale <= 2.0**100:
        raise ValueError(f"scale = {scale}: must be in [2^-100, 2^100]")
    return FORMATS[format] | int.from_bytes(struct.pack("<f", scale), "little") << 8


def layout_of(packing: int, width: int, pooling: int, last_offset: bool, padding: int) -> list[int]:
    code = packing & 255 | pooling << 8 | bool(last_offset) << 12 | (padding + 1) << 16
    return [_version_for(code), code, width | packing >> 8 << 32]


def saved_scale(state: Mapping[str, Any], prefix: str, own: float) -> float:
    """The scale goes with the bytes, so it is always the saved one."""
    if prefix + "layout" not in state or prefix + "weight" not in state:
        return own
    bits = int(state[prefix + "layout"][-1]) >> 32 & 0xFFFFFFFF
    return struct.unpack("<f", bits.to_bytes(4, "little"))[0] if bits else 1.0


def settings_of(layout: list[int]) -> dict[str, Any]:
    version, code, _ = layout
    if version == 1:
        return {}
    padding = (code >> 16) - 1
    return {
        "mode": _MODES.get(code >> 8 & 15),
        "include_last_offset": bool(code >> 12 & 1),
        "padding_idx": None if padding == NO_PADDING else padding,
    }


def saved_settings(state: Mapping[str, Any], prefix: str, own: list[int]) -> dict[str, Any]:
    """Refuses rows of another format or width. A state with no layout is taken to have `own`'s."""
    newest = _version_for(own[1])
    dtype = getattr(state.get(prefix + "weight"), "dtype", torch.uint8)
    if newest == _FP8_VERSION and dtype != torch.uint8:  # only there would floats have the shape
        raise RuntimeError(
            f"{prefix}weight was saved as {dtype}: must be packed rows of uint8, so load a float "
            "model before you quantize it"
        )
    if prefix + "layout" not in state:
        return {}
    saved = state[prefix + "layout"].tolist()
    if len(saved) != len(own) or not 1 <= saved[0] <= newest or _rows(saved) != _rows(own):
        raise RuntimeError(
            f"{prefix}weight was saved as {_describe(saved)}: must be {_describe(own)} or earlier"
        )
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


def packing_in(layout: list[int]) -> int:
    return layout[1] & 255 | layout[2] >> 32 << 8


def _version_for(code: int) -> int:
    return _FP8_VERSION if code & 255 >= FORMATS["fp8_e4m3"] else 2


def _rows(layout: list[int]) -> tuple[int, int]:
    return layout[1] & 255, layout[2] & 0xFFFFFFFF


def _describe(layout: list[int]) -> str:
    if len(layout) != 3:
        return f"layout {layout}"
    code, width = _rows(layout)
    format = next((name for name in FORMATS if FORMATS[name] == code), f"format {code}")
    return f"{format} of width {width}, state version {layout[0]}"
